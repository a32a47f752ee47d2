"""What the passes know of gfx90a, gfx942 and gfx950. Importing this builds no instruction table."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from itertools import product
from typing import Any

from rocroller.ir import dtypes, ops
from rocroller.ir.dtypes import DType
from rocroller.ir.layouts import Digit, Layout
from rocroller.ir.target import (
    BASE_ATOMICS,
    BASE_CASTS,
    BASE_PRIMITIVES,
    SCALE_BLOCK,
    BankPhases,
    MatrixInstruction,
    Rates,
    SharedRead,
    Target,
    lanes_in_runs,
)

WAVE = 64
SIMDS = 4  # on a compute unit
TYPE_NAMES = {
    dtypes.float16: "f16",
    dtypes.bfloat16: "bf16",
    dtypes.int8: "i8",
    dtypes.int32: "i32",
    dtypes.uint32: "u32",
    dtypes.int64: "i64",
    dtypes.uint64: "u64",
    dtypes.float32: "f32",
    dtypes.float64: "f64",
    # The same opcodes mean FNUZ on gfx942 and OCP on gfx950.
    **dict(zip(dtypes.FNUZ_FLOAT8 + dtypes.OCP_FLOAT8, ("fp8", "bf8") * 2, strict=True)),
}

# By their numbers in an f8f6f4 instruction.
F8F6F4 = (*dtypes.OCP_FLOAT8, dtypes.float6_e2m3fn, dtypes.float6_e3m2fn, dtypes.float4_e2m1fn)


def _mfma(operand: DType, side: int, k: int) -> MatrixInstruction:
    """The side x side x k product. Each group of `side` lanes holds a share of k, and of the result's rows."""
    groups = WAVE // side
    items = k // groups
    a = Layout.of(2, [Digit(1, items, 1)], [Digit(0, side, 1), Digit(1, groups, items)])
    slot_rows, group_rows = (4, 1) if operand == dtypes.float64 else (1, 4)
    slots = [Digit(0, 4, slot_rows), Digit(0, side // (4 * groups), 4 * groups)]
    d = Layout.of(2, slots, [Digit(1, side, 1), Digit(0, groups, group_rows)])
    name = f"v_mfma_{TYPE_NAMES[dtypes.accumulator_of(operand)]}_{side}x{side}x{k}_{TYPE_NAMES[operand]}"
    return MatrixInstruction(name, operand, a, a.with_axes((1, 0)), d)


def _matrix_instructions(half_depth: int, byte_depth: int) -> tuple[MatrixInstruction, ...]:
    halves = (dtypes.float16, dtypes.bfloat16)
    depths = dict.fromkeys(halves, half_depth) | {dtypes.int8: byte_depth, dtypes.float32: 4, dtypes.float64: 4}
    small = [_mfma(operand, 16, k) for operand, k in depths.items()]
    return (*small, *(_mfma(operand, 32, half_depth // 2) for operand in halves))


def _float8_instructions(types: tuple[DType, ...]) -> tuple[MatrixInstruction, ...]:
    first = [_mfma(operand, 16, 32) for operand in types]
    return tuple(one._replace(name=f"{one.name}_{TYPE_NAMES[b]}", second=b) for one in first for b in types)


def _f8f6f4_instructions() -> tuple[MatrixInstruction, ...]:
    """A lane holds one block of a 6- or 4-bit operand, but halves of two blocks of an 8-bit one."""
    one, rows = _mfma(dtypes.float8_e5m2, 16, 4 * SCALE_BLOCK), Digit(0, 16, 1)
    halves = Layout.of(2, [Digit(1, 16, 1), Digit(1, 2, 64)], [rows, Digit(1, 4, 16)])
    a = {dtype: one.a if dtype in dtypes.PACKED_WIDTHS else halves for dtype in F8F6F4}
    b = {dtype: layout.with_axes((1, 0)) for dtype, layout in a.items()}
    name, scales = "v_mfma_f32_16x16x128_f8f6f4", Layout.of(2, (), [rows, Digit(1, 4, 1)])
    return tuple(MatrixInstruction(name, x, a[x], b[y], one.d, y, scales) for x, y in product(F8F6F4, repeat=2))


def _float8_casts(types: Iterable[DType]) -> frozenset[tuple[DType, DType]]:
    return frozenset(pair for each in types for pair in ((each, dtypes.float32), (dtypes.float32, each)))


def _transposed_halves(lane: Any, item: Any) -> tuple[Any, Any]:
    return lane // 16 * 16 + 4 * item + lane % 16 // 4, lane % 4


def _in_fours(*groups: Iterable[int]) -> tuple[tuple[int, ...], ...]:
    """Groups of lanes, given the first lane of each four. The upper half of the wave repeats the lower."""
    return tuple(tuple(half + first + n for first in group for n in range(4)) for half in (0, 32) for group in groups)


_IN_RUNS = {size: BankPhases(32, lanes_in_runs(WAVE, 128 // size)) for size in (4, 8, 16)}

_GFX90A = Target(
    name="gfx90a",
    wave=WAVE,
    compute_units=110,
    rates=Rates(512, 28, 941),
    shared_bytes=64 << 10,
    lane_registers=512,
    unit_registers=512 * WAVE * SIMDS,
    most_workitems=(1 << 32) - 1,
    matrix_instructions=_matrix_instructions(16, 16),
    shared_reads=(),
    read_phases=_IN_RUNS | {16: BankPhases(32, _in_fours((0, 20), (4, 16), (8, 28), (12, 24)))},
    write_phases=_IN_RUNS,
    primitives=BASE_PRIMITIVES | {(ops.MINIMUM, dtypes.float32), (ops.MAXIMUM, dtypes.float32)},
    casts=BASE_CASTS,
    atomics=BASE_ATOMICS,
    loses_fine_grained_atomics=True,
    flushes_halves=True,
    scales_in_turns=True,
)
_GFX942 = replace(
    _GFX90A,
    name="gfx942",
    compute_units=304,
    matrix_instructions=_matrix_instructions(16, 32) + _float8_instructions(dtypes.FNUZ_FLOAT8),
    casts=BASE_CASTS | _float8_casts(dtypes.FNUZ_FLOAT8),
    rates=Rates(1024, 44, 2524),
    chiplets=8,
    loses_fine_grained_atomics=False,
    flushes_halves=False,
)
_GFX950 = replace(
    _GFX942,
    name="gfx950",
    compute_units=256,
    has_direct_copies=True,
    rates=Rates(2048, 44, 3333),
    shared_bytes=160 << 10,
    matrix_instructions=_matrix_instructions(32, 64) + _float8_instructions(dtypes.OCP_FLOAT8) + _f8f6f4_instructions(),
    shared_reads=(SharedRead("ds_read_b64_tr_b16", 2, 4, 4, _transposed_halves),),
    read_phases={
        4: _IN_RUNS[4],
        8: BankPhases(64, lanes_in_runs(WAVE, 32)),
        16: BankPhases(64, _in_fours((0, 12, 20, 24), (4, 8, 16, 28))),
    },
    casts=BASE_CASTS
    | _float8_casts(dtypes.OCP_FLOAT8)
    | {(dtypes.float32, dtypes.bfloat16)}
    | {(narrow, dtypes.float32) for narrow in (dtypes.float4_e2m1fn, dtypes.float8_e8m0fnu)},
)

TARGETS: dict[str, Target] = {target.name: target for target in (_GFX90A, _GFX942, _GFX950)}
