"""Moving data between lanes: DPP, swizzles, permutes, and reading or writing a single lane."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from rocroller.amdgpu.isa.rows import Counter
from rocroller.amdgpu.machine import Instruction
from rocroller.emulator.batch import Batch, Execute
from rocroller.emulator.findings import LANES, Array, Unsupported
from rocroller.emulator.instructions.integers import first_set_bit
from rocroller.emulator.instructions.operands import (
    Context,
    Read,
    evaluation,
    numbers,
    read_enabled_lanes,
    read_exec,
    reader,
)
from rocroller.emulator.waves import LANE, Compute, Registers, all_lanes

_LANE = np.arange(LANES)
_ROW, _COLUMN, _NONE = _LANE & ~15, _LANE & 15, -1
_DPP_PATTERNS = {
    0x130: np.where(_LANE < 63, _LANE + 1, _NONE),
    0x134: (_LANE + 1) % LANES,
    0x138: _LANE - 1,
    0x13C: (_LANE - 1) % LANES,
    0x140: _LANE ^ 15,
    0x141: _LANE ^ 7,
    0x142: np.where(_LANE > 15, _ROW - 1, _LANE),
    0x143: np.where(_LANE > 31, 31, _LANE),
}


def _quad_permutation(control: int) -> Array:
    return _LANE & ~3 | control >> 2 * (_LANE & 3) & 3


def dpp_lanes(control: int) -> Array:
    """The lane that each lane reads, or -1."""
    family, n = control & ~15, control & 15
    if control < 0x100:
        return _quad_permutation(control)
    if family in (0x100, 0x110):
        column = _COLUMN + (n if family == 0x100 else -n)
        return np.where((column >= 0) & (column < 16), _ROW + column, _NONE)
    if family in (0x120, 0x150):
        return _ROW + ((_COLUMN - n) % 16 if family == 0x120 else n)
    if control not in _DPP_PATTERNS:
        raise Unsupported("this DPP control")
    return _DPP_PATTERNS[control]


def _pull(values: Array, lanes: Array) -> Array:
    return values if values.shape[2] == 1 else values.take(lanes, axis=2)


def _has_source(lanes: Array) -> Read:
    exists = lanes >= 0
    return lambda registers: _pull(read_enabled_lanes(registers), lanes) & exists


def _pulled(read: Read, lanes: Array) -> Read:
    """What each lane finds in another; zero if that is missing or disabled."""
    has_source = _has_source(lanes)
    return lambda registers: _pull(read(registers), lanes) * has_source(registers)


def dpp_source(instruction: Instruction, read: Read) -> Read:
    return _pulled(read, dpp_lanes(instruction.modifier("dpp")))


def dpp_writes(instruction: Instruction) -> Read | None:
    """Which lanes a DPP instruction writes, or None for all."""
    modifier = instruction.modifier
    chosen = (modifier("row_mask") >> LANE // 16 & modifier("bank_mask") >> LANE // 4 % 4 & 1).astype(bool)
    if modifier("bound_ctrl"):
        return None if chosen.all() else lambda registers: chosen
    has_source = _has_source(dpp_lanes(modifier("dpp")))
    return lambda registers: has_source(registers) & chosen


def _pick(values: Array, lanes: Array) -> Array:
    """Like `_pull`, where the lanes may differ from wave to wave."""
    if values.shape[2] == 1 or lanes.shape[:2] == (1, 1):
        return _pull(values, lanes[0, 0])
    return np.take_along_axis(values, lanes.astype(np.intp), axis=2)


def _read_lane(instruction: Instruction, context: Context) -> Execute:
    result, source, *chosen = instruction.operands
    read = reader(source)
    lane = reader(chosen[0]) if chosen else lambda registers: first_set_bit(read_exec(registers)) % 0xFFFFFFFF

    def compute(registers: Registers) -> list[Array]:
        return [_pick(read(registers), lane(registers) % LANES)]

    return evaluation(compute, numbers(instruction.operands[1:]), [result.first], across_lanes=True)


def _write_lane(instruction: Instruction, context: Context) -> Execute:
    old, value, lane = map(reader, instruction.operands)

    def compute(registers: Registers) -> list[Array]:
        return [np.where(lane(registers) % LANES == LANE, value(registers), old(registers))]

    return evaluation(compute, numbers(instruction.operands), numbers(instruction.operands[:1]), across_lanes=True)


def _swap(distance: int) -> Callable[[Instruction, Context], Execute]:
    """Trade the first register's upper lanes of each pair `distance` apart with the second's lower ones."""
    partner, upper = _LANE ^ distance, (_LANE & distance != 0) | (distance == 0)
    lower = upper[partner]

    def bind(instruction: Instruction, context: Context) -> Execute:
        both = first, second = numbers(instruction.operands)

        def compute(registers: Registers) -> list[Array]:
            a, b = registers[first], registers[second]
            return [np.where(upper, _pull(b, partner), a), np.where(lower, _pull(a, partner), b)]

        return evaluation(compute, both, both, across_lanes=distance > 0)

    return bind


def _through_lds(instruction: Instruction, compute: Compute) -> Execute:
    """These use the LDS crossbar and its counter, but no LDS memory."""
    result = instruction.operands[0]
    move = evaluation(compute, numbers(instruction.operands[1:]), [result.first])

    def execute(batch: Batch) -> None:
        move(batch)
        batch.issue(instruction, Counter.LDS, result.mask)

    return execute


def _swizzle(instruction: Instruction, context: Context) -> Execute:
    pattern = instruction.modifier("offset")
    if pattern >> 14 == 3:
        raise Unsupported("the rotating and FFT swizzles")
    within = (_LANE & pattern & 31 | pattern >> 5 & 31) ^ pattern >> 10 & 31
    read = _pulled(
        reader(instruction.operands[1]), _quad_permutation(pattern) if pattern >> 15 else _LANE & 32 | within
    )
    return _through_lds(instruction, lambda registers: [read(registers)])


def _permute(instruction: Instruction, context: Context) -> Execute:
    """ds_bpermute pulls from the lane that each names; ds_permute pushes to it, and the highest pusher wins."""
    _, address, data = map(reader, instruction.operands)
    offset, pulls = instruction.modifier("offset"), "bpermute" in instruction.row.name

    def compute(registers: Registers) -> list[Array]:
        lanes, enabled = (address(registers) + offset >> 2) % LANES, read_enabled_lanes(registers)
        if pulls:
            return [_pick(data(registers) * enabled, all_lanes(lanes))]
        lanes, values = np.broadcast_arrays(np.where(enabled, lanes, LANES), data(registers))
        received = np.zeros((*lanes.shape[:2], LANES + 1), np.uint32)
        np.put_along_axis(received, lanes.astype(np.intp), values, axis=2)
        return [received[..., :LANES]]

    return _through_lds(instruction, compute)


BINDERS = {
    "v_readlane_b32": _read_lane,
    "v_readfirstlane_b32": _read_lane,
    "v_writelane_b32": _write_lane,
    "v_swap_b32": _swap(0),
    "v_permlane16_swap_b32": _swap(16),
    "v_permlane32_swap_b32": _swap(32),
    "ds_swizzle_b32": _swizzle,
    "ds_permute_b32": _permute,
    "ds_bpermute_b32": _permute,
}
