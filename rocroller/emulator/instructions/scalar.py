"""The scalar ALU, and the control instructions that do not steer waves."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from rocroller.amdgpu.isa.rows import Counter
from rocroller.amdgpu.machine import Instruction
from rocroller.emulator.batch import Batch, Execute
from rocroller.emulator.counters import IN_ORDER
from rocroller.emulator.findings import Array, Finding, Unsupported
from rocroller.emulator.instructions import indexing, integers
from rocroller.emulator.instructions.integers import RELATIONS, bit_field, shift_left, shift_right, wide, with_carry
from rocroller.emulator.instructions.operands import (
    Context,
    Operations,
    dwords,
    evaluation,
    low_bits,
    nothing,
    numbers,
    reader,
    source_operands,
    typed_reader,
    written_numbers,
)
from rocroller.emulator.waves import MODE, Registers, split, uniform

Function = Callable[..., Any]

_MODE_ID = 1  # of s_getreg and s_setreg
_LOGIC: dict[str, Function] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "andn1": lambda a, b: ~a & b,
    "andn2": lambda a, b: a & ~b,
    "orn1": lambda a, b: ~a | b,
    "orn2": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
}


def _nonzero(function: Function) -> Function:
    """SCC says whether the result is not zero."""
    return lambda *values: ((result := function(*values)), result != 0)


def _with_overflow(exact: Array) -> tuple[Array, Array]:
    return exact, exact != exact.astype(np.int32)


def _choose(prefers_first: Function) -> Function:
    return lambda a, b: (np.where(first := prefers_first(a, b), a, b), first)


def _set_exec(combine: Function, saves: bool, a: Array, old: Array) -> tuple[Array, Array, Array]:
    new = combine(a, old)
    return old if saves else new, new, new != 0


def _bit(like: Array, index: Array) -> Array:
    return shift_left(np.ones_like(like), index)


def _whole_quads(a: Array) -> Array:
    pairs = a | a >> 1
    return np.asarray(((pairs | pairs >> 2) & np.iinfo(a.dtype).max // 15) * 15)


def _doubled_bits(a: Array) -> Array:
    return np.asarray(sum((a.astype(np.uint64) >> bit & 1) * 3 << 2 * bit for bit in range(32)))


@cache
def operations() -> Operations:
    table = Operations()
    _define_arithmetic(table.define)
    for bits in (32, 64):
        _define_bit_operations(table.define, bits)
    return table


def _define_arithmetic(define: Callable[[str, str, Function], None]) -> None:
    two, three = "u32 u32 = u32 u32", "u32 u32 = u32 u32 u32"
    define("s_add_u32", two, lambda a, b: with_carry(wide(a) + b))
    define("s_sub_u32", two, lambda a, b: with_carry(wide(a) - b))
    define("s_addc_u32", three, lambda a, b, carry: with_carry(wide(a) + b + carry))
    define("s_subb_u32", three, lambda a, b, borrow: with_carry(wide(a) - b - borrow))
    define("s_add_i32", "i32 u32 = i32 i32", lambda a, b: _with_overflow(wide(a) + b))
    define("s_sub_i32", "i32 u32 = i32 i32", lambda a, b: _with_overflow(wide(a) - b))
    define("s_addk_i32", "i32 u32 = i16 i32", lambda a, b: _with_overflow(wide(a) + b))
    define("s_mul_i32", "u32 = u32 u32", operator.mul)
    define("s_mulk_i32", "i32 = i16 i32", operator.mul)
    define("s_abs_i32", "i32 u32 = i32", _nonzero(abs))
    define("s_absdiff_i32", "i32 u32 = i32 i32", _nonzero(lambda a, b: abs(a - b)))
    define("s_movk_i32 s_sext_i32_i16", "i32 = i16", lambda a: a)
    define("s_cmovk_i32", "i32 = i16 i32 u32", lambda a, old, scc: np.where(scc, a, old))
    define("s_sext_i32_i8", "i32 = i32", lambda a: low_bits(a, 8))
    define("s_set_gpr_idx_on", "u32 = u32 u32 u32", lambda a, mode, m0: m0 & 0xFFFF0F00 | mode << 12 | a & 0xFF)
    define("s_bitreplicate_b64_b32", "u64 = u32", _doubled_bits)
    define("s_pack_ll_b32_b16", "u32 = u32 u32", lambda a, b: a & 0xFFFF | b << 16)
    define("s_pack_lh_b32_b16", "u32 = u32 u32", lambda a, b: a & 0xFFFF | b & 0xFFFF0000)
    define("s_pack_hh_b32_b16", "u32 = u32 u32", lambda a, b: a >> 16 | b & 0xFFFF0000)
    for count in range(1, 5):
        define(f"s_lshl{count}_add_u32", two, lambda a, b, count=count: with_carry((wide(a) << count) + b))
    for type_ in ("i32", "u32", "u64"):
        define(f"s_min_{type_}", f"{type_} u32 = {type_} {type_}", _choose(operator.lt))
        define(f"s_max_{type_}", f"{type_} u32 = {type_} {type_}", _choose(operator.ge))
        define(f"s_mul_hi_{type_}", f"{type_} = {type_} {type_}", integers.high_product)
        for name, relation in (RELATIONS | {"lg": operator.ne}).items():
            define(f"s_cmp_{name}_{type_}", f"u32 = {type_} {type_}", relation)
            define(f"s_cmpk_{name}_{type_}", f"u32 = {type_} {type_[0]}16", relation)


def _define_bit_operations(define: Callable[[str, str, Function], None], bits: int) -> None:
    b, u, i = f"b{bits}", f"u{bits}", f"i{bits}"
    for name, combine in _LOGIC.items():
        define(f"s_{name}_{b}", f"{u} u32 = {u} {u}", _nonzero(combine))
        define(f"s_{name}_saveexec_{b}", f"{u} {u} u32 = {u} {u}", partial(_set_exec, combine, True))
        define(f"s_{name}_wrexec_{b}", f"{u} {u} u32 = {u} {u}", partial(_set_exec, combine, False))
    define(f"s_mov_{b}", f"{u} = {u}", lambda a: a)
    define(f"s_cselect_{b} s_cmov_{b}", f"{u} = {u} {u} u32", lambda a, b, scc: np.where(scc, a, b))
    define(f"s_not_{b}", f"{u} u32 = {u}", _nonzero(operator.invert))
    define(f"s_wqm_{b}", f"{u} u32 = {u}", _nonzero(_whole_quads))
    define(f"s_lshl_{b}", f"{u} u32 = {u} u32", _nonzero(shift_left))
    define(f"s_lshr_{b}", f"{u} u32 = {u} u32", _nonzero(shift_right))
    define(f"s_ashr_{i}", f"{i} u32 = {i} u32", _nonzero(shift_right))
    for type_ in (u, i):
        define(f"s_bfe_{type_}", f"{type_} u32 = {type_} u32", _nonzero(lambda a, b: bit_field(a, b, b >> 16 & 0x7F)))
    define(f"s_bfm_{b}", f"{u} = u32 u32", partial(integers.bit_mask, dtype=np.dtype(f"u{bits // 8}").type))
    define(f"s_brev_{b}", f"{u} = {u}", integers.reversed_bits)
    define(f"s_bcnt0_i32_{b}", f"u32 u32 = {u}", _nonzero(lambda a: np.bitwise_count(~a)))
    define(f"s_bcnt1_i32_{b}", f"u32 u32 = {u}", _nonzero(np.bitwise_count))
    define(f"s_ff0_i32_{b}", f"u32 = {u}", lambda a: integers.first_set_bit(~a))
    define(f"s_ff1_i32_{b}", f"u32 = {u}", integers.first_set_bit)
    define(f"s_flbit_i32_{b}", f"u32 = {u}", integers.leading_zeros)
    define("s_flbit_i32" + "_i64" * (bits == 64), f"u32 = {i}", integers.leading_sign_bits)
    define(f"s_bitset0_{b}", f"{u} = u32 {u}", lambda index, old: old & ~_bit(old, index))
    define(f"s_bitset1_{b}", f"{u} = u32 {u}", lambda index, old: old | _bit(old, index))
    define(f"s_bitcmp0_{b}", f"u32 = {u} u32", lambda a, index: a & _bit(a, index) == 0)
    define(f"s_bitcmp1_{b}", f"u32 = {u} u32", lambda a, index: a & _bit(a, index) != 0)


def bind(instruction: Instruction, context: Context) -> Execute:
    row = instruction.row
    if row.name in _SPECIAL:
        return _SPECIAL[row.name](instruction, context)
    results, types, function = operations().find(row.name)
    operands = source_operands(instruction)
    sources = [typed_reader(operand, type_) for operand, type_ in zip(operands, types, strict=True)]

    def compute(registers: Registers) -> list[Array]:
        values = function(*[source(registers) for source in sources])
        if len(results) == 1:
            return dwords(values, results[0])
        return [word for value, type_ in zip(values, results, strict=True) for word in dwords(value, type_)]

    return evaluation(compute, numbers(operands), written_numbers(instruction), across_lanes=True)


def _get_pc(instruction: Instruction, context: Context) -> Execute:
    def execute(batch: Batch) -> None:
        following = split(uniform(batch.device.image_address + context.address + 4, np.uint64))
        batch.waves.evaluate(lambda registers: following, (), numbers(instruction.operands), across_lanes=True)

    return execute


def _mode_field(selector: int) -> tuple[int, int]:
    """The shift and the mask of the bits that s_getreg or s_setreg names."""
    if selector & 63 != _MODE_ID:
        raise Unsupported("hardware registers other than MODE")
    shift = selector >> 6 & 31
    return shift, (2 << (selector >> 11)) - 1 << shift & 0xFFFFFFFF


def _get_mode(instruction: Instruction, context: Context) -> Execute:
    result, selector = instruction.operands
    shift, field = _mode_field(selector)
    return evaluation(lambda registers: [(registers[MODE] & field) >> shift], [MODE], [result.first], True)


def _set_mode(instruction: Instruction, context: Context) -> Execute:
    selector, source = instruction.operands
    (shift, field), read = _mode_field(selector), reader(source)

    def compute(registers: Registers) -> list[Array]:
        return [registers[MODE] & (0xFFFFFFFF ^ field) | read(registers) << shift & field]

    return evaluation(compute, [MODE, *numbers([source])], [MODE], across_lanes=True)


_SPECIAL: dict[str, Callable[[Instruction, Context], Execute]] = {
    "s_getpc_b64": _get_pc,
    "s_getreg_b32": _get_mode,
    "s_setreg_b32": _set_mode,
    "s_setreg_imm32_b32": _set_mode,
    "s_movrels_b32": partial(indexing.bind, indexing.SOURCE),
    "s_movreld_b32": partial(indexing.bind, indexing.RESULT),
}
_WITHOUT_EFFECT = frozenset({"s_nop", "s_sleep", "s_wakeup", "s_setprio", "s_icache_inv", "s_set_gpr_idx_off"})


def _trap(batch: Batch) -> None:
    raise Finding("the kernel traps")


def bind_control(instruction: Instruction, context: Context) -> Execute:
    name, modifier = instruction.row.name, instruction.modifier
    if name in _WITHOUT_EFFECT:
        return nothing
    if name == "s_trap":
        return _trap
    if name != "s_waitcnt":
        raise Unsupported("this instruction")
    limits = [(counter, modifier(field)) for counter, field in IN_ORDER.items()]  # LLVM relies on the largest too
    if modifier("lgkmcnt") == 0:
        limits.append((Counter.SCALAR, 0))

    def wait(batch: Batch) -> None:
        for counter, limit in limits:
            batch.wait(counter, limit)

    return wait
