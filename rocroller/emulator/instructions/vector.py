"""Binds vector ALU instructions: an operation from the table, wrapped in whatever modifiers its encoding has."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from rocroller.amdgpu.isa.constants import inline_codes, inline_values
from rocroller.amdgpu.isa.rows import Encoding
from rocroller.amdgpu.machine import PRESERVE, WHOLE_DWORD, Instruction
from rocroller.amdgpu.registers import Register
from rocroller.emulator.batch import Execute
from rocroller.emulator.findings import Array, Unsupported, some
from rocroller.emulator.instructions import floats, indexing, integers, lanes, minifloats
from rocroller.emulator.instructions.operands import (
    DTYPES,
    Context,
    Operation,
    Operations,
    Read,
    dwords,
    evaluation,
    is_wide,
    low_bits,
    nothing,
    numbers,
    read_exec,
    reader,
    sdwa_field,
    select_sdwa,
    signed_by,
    source_operands,
    then,
    typed,
    typed_reader,
    written_numbers,
)
from rocroller.emulator.instructions.rounding import flushed, fma, quieted
from rocroller.emulator.waves import DX10_CLAMP, FP16_OVERFLOW, IEEE, MODE, Compute, Registers, lanes_to_mask, split

_OUTPUT_FACTORS = {1: 2.0, 2: 4.0, 3: 0.5}
_SIGN_EXTEND = 1  # of SDWA's dst_unused
_PACKED_PREFIX = "v_pk_"

Results = Callable[[Registers], Sequence[Array]]


@cache
def operations() -> Operations:
    table = Operations()
    integers.define_operations(table)
    floats.define_operations(table)
    return table


def bind(instruction: Instruction, context: Context) -> Execute:
    row, operands = instruction.row, instruction.operands
    if not row.writes:
        return nothing
    if context.indexing:
        return indexing.bind(context.indexing, instruction, context)
    if minifloats.converts(row.name):
        return minifloats.bind(instruction, context)
    sources = source_operands(instruction)
    reads = numbers(sources)
    if "mix" in row.traits:
        compute = _mixed(instruction, context)
    elif row.name.startswith(_PACKED_PREFIX):
        compute = _packed(instruction, context, sources)
    else:
        compute, keeps_old = _plain(instruction, context, sources)
        reads += numbers(operands[:1]) * keeps_old
    return evaluation(compute, reads, written_numbers(instruction))


def _source(instruction: Instruction, index: int, operand: Register | int, type_: str) -> Read:
    if type_ == "mask" or not instruction.modifiers:
        return typed_reader(operand, type_)
    read = reader(operand, is_wide(type_))
    modifier, width = instruction.modifier, 8 * DTYPES[type_].itemsize
    if index == 0 and "dpp" in instruction.modifiers:
        read = lanes.dpp_source(instruction, read)
    read = select_sdwa(instruction, index, read)
    if width == 16 and modifier("op_sel") >> index & 1:
        read = then(read, lambda bits: bits >> 16)
    return typed(signed_by(instruction, index, read, width), type_)


def _apply(instruction: Instruction, context: Context, operation: Operation, sources: Sequence[Read]) -> Results:
    """The operation's typed results, after the output modifiers and the float mode."""
    function, result = operation.function, operation.results[0]
    several, clamps = len(operation.results) > 1, instruction.modifier("clamp")
    if "bitop3" in instruction.row.traits:
        function = partial(function, instruction.modifier("bitop3"))
    elif clamps and result[0] in "iu":
        function = _saturating(function, DTYPES[result], several)
    has_floats = any(type_[0] == "f" for type_ in (result, *operation.sources))
    if has_floats and (clamps or not context.usual_mode):
        return partial(_under_mode, instruction, function, operation, sources)
    if several:
        return lambda registers: function(*[source(registers) for source in sources])
    return lambda registers: (function(*[source(registers) for source in sources]),)


def _saturating(function: Callable[..., Any], dtype: np.dtype[Any], several: bool) -> Callable[..., Any]:
    if dtype.itemsize == 8:
        raise Unsupported("clamp on a 64-bit integer")

    def saturated(*values: Array) -> Any:
        if function in integers.WRAPPING:
            values = tuple(map(integers.wide, values))
        value, *rest = function(*values) if several else (function(*values),)
        value = np.clip(integers.wide(value), np.iinfo(dtype).min, np.iinfo(dtype).max)
        return (value, *rest) if several else value

    return saturated


def _keeps_denormals(value: Array, mode: Array, of_results: bool) -> Array:
    keeps: Array = mode >> (4 if value.itemsize == 4 else 6) + of_results & 1 != 0
    return keeps


def _under_mode(
    instruction: Instruction,
    function: Callable[..., Any],
    operation: Operation,
    sources: Sequence[Read],
    registers: Registers,
) -> Sequence[Array]:
    """Apply a function of floats, with all that MODE and the output modifiers do to its sources and its result."""
    mode, name = registers[MODE], instruction.row.name
    if some(mode & 0xF):
        raise Unsupported("rounding other than to nearest even")

    def admitted(value: Array) -> Array:
        if value.dtype.kind != "f" or "fmas" in name or "class" in name:
            return value
        value = np.where(mode & IEEE, value, quieted(value))
        return np.where(_keeps_denormals(value, mode, False), value, flushed(value))

    values = [admitted(source(registers)) for source in sources]
    value, *rest = function(*values) if len(operation.results) > 1 else (function(*values),)
    if operation.results[0][0] != "f":
        return value, *rest
    value = value.astype(DTYPES[operation.results[0]])
    keeps = _keeps_denormals(value, mode, True)
    value = np.where(keeps, value, flushed(value))
    if factor := _OUTPUT_FACTORS.get(instruction.modifier("omod")):
        value = np.where(keeps | (mode & IEEE != 0), value, flushed(value * factor) + 0)
    if value.dtype == np.float16:
        finite = np.logical_and.reduce(np.broadcast_arrays(*map(np.isfinite, values), mode & FP16_OVERFLOW != 0))
        value = np.where(finite, np.clip(value, np.finfo(np.float16).min, np.finfo(np.float16).max), value)
    if instruction.modifier("clamp"):
        value = np.where((value > 0) | np.isnan(value) & (mode & DX10_CLAMP == 0), np.minimum(value, 1), 0)
    return value, *rest


def _plain(instruction: Instruction, context: Context, operands: Sequence[Any]) -> tuple[Compute, bool]:
    """The function of the registers, and whether it keeps part of the result register's old value."""
    row = instruction.row
    operation = operations().find(row.name.replace("v_cmpx_", "v_cmp_"))
    if "dot" in row.traits and row.encoding is Encoding.VOP3P:
        _refuse_swizzled_dot(instruction)
    sources = [_source(instruction, n, *pair) for n, pair in enumerate(zip(operands, operation.sources, strict=True))]
    results = _apply(instruction, context, operation, sources)
    first, copies = operation.results[0], 1 + len(row.implicit_writes)
    if first == "mask":
        return lambda registers: split(lanes_to_mask(results(registers)[0]) & read_exec(registers)) * copies, False
    place, keeps_old = _placement(instruction, first)
    target = instruction.operands[0].first
    enabled = lanes.dpp_writes(instruction) if "dpp" in instruction.modifiers else None
    if not place and not enabled and len(operation.results) == 1:
        return lambda registers: dwords(results(registers)[0], first), False

    def compute(registers: Registers) -> list[Array]:
        value, *masks = results(registers)
        words = dwords(value, first)
        if place:
            words = [place(words[0], registers[target])]
        if enabled:
            words = [np.where(enabled(registers), word, registers[target + n]) for n, word in enumerate(words)]
        return words + split(lanes_to_mask(masks[0]) & read_exec(registers)) if masks else words

    return compute, keeps_old or enabled is not None


def _refuse_swizzled_dot(instruction: Instruction) -> None:
    modifier = instruction.modifier
    if modifier("op_sel") or modifier("op_sel_hi") & 3 != 3 or (modifier("neg") | modifier("neg_hi")) & 3:
        raise Unsupported("op_sel or neg on the factors of a dot product")


def _placement(instruction: Instruction, type_: str) -> tuple[Callable[[Array, Array], Array] | None, bool]:
    """How a narrow result goes into its register, given the old value, and whether any of that is kept."""
    select, unused = instruction.modifier("dst_sel"), instruction.modifier("dst_unused")
    if DTYPES[type_].itemsize == 2 and "op_sel" in instruction.row.traits:
        select, unused = 4 + (instruction.modifier("op_sel") >> 3), PRESERVE
    if select == WHOLE_DWORD:
        return None, False
    shift, width = sdwa_field(select)
    if unused == PRESERVE:
        field = (1 << width) - 1 << shift
        return lambda new, old: new << shift & field | old & (0xFFFFFFFF ^ field), True
    view = np.int32 if unused == _SIGN_EXTEND else np.uint32
    return lambda new, old: low_bits(new.view(view), width).view(np.uint32) << shift, False


def _half(operand: Register | int, high: int, width: int) -> Read:
    """One of the two items of a packed operand. A constant for 32-bit items is the low one."""
    if width == 16:
        return then(reader(operand), lambda bits: bits >> 16) if high else reader(operand)
    return reader(operand.part(high) if isinstance(operand, Register) else 0 if high else operand)


def _packed(instruction: Instruction, context: Context, operands: Sequence[Any]) -> Compute:
    name, modifier = instruction.row.name, instruction.modifier
    if name == "v_pk_mov_b32":
        moves = [_half(operand, modifier("op_sel") >> n & 1, 32) for n, operand in enumerate(operands)]
        return lambda registers: [move(registers) for move in moves]
    operation = operations().find(name.replace(_PACKED_PREFIX, "v_"))
    result = operation.results[0]
    width, halves = 8 * DTYPES[result].itemsize, []
    high_selects = modifier("op_sel_hi") if instruction.row.encoding is Encoding.VOP3P else 0b111
    for selects, negations in ((modifier("op_sel"), modifier("neg")), (high_selects, modifier("neg_hi"))):
        sources = []
        for n, (operand, type_) in enumerate(zip(operands, operation.sources, strict=True)):
            read = _half(operand, selects >> n & 1, width)
            sources.append(typed(then(read, lambda bits: bits ^ 1 << width - 1) if negations >> n & 1 else read, type_))
        halves.append(_apply(instruction, context, operation, sources))

    def compute(registers: Registers) -> list[Array]:
        low, high = (dwords(half(registers)[0], result)[0] for half in halves)
        return [low, high] if width == 32 else [low | high << 16]

    return compute


def _mixed(instruction: Instruction, context: Context) -> Compute:
    """An f32 fma whose sources may each be either half of a register, as f16."""
    result, *operands = instruction.operands
    sources = []
    for n, operand in enumerate(operands):
        if instruction.modifier("op_sel_hi") >> n & 1:
            sources.append(then(_source(instruction, n, operand, "f16"), lambda half: half.astype(np.float32)))
        elif isinstance(operand, Register):
            sources.append(_source(instruction, n, operand, "f32"))
        else:  # an inline constant, which the decoder gives as f16
            sources.append(_source(instruction, n, inline_values("f32")[inline_codes("f16")[operand]], "f32"))
    type_ = instruction.row.slots[0].type
    results = _apply(instruction, context, Operation((type_,), ("f32",) * 3, fma), sources)
    if type_ == "f32":
        return lambda registers: dwords(results(registers)[0], type_)
    shift = 16 * ("mixhi" in instruction.row.name)
    kept = 0xFFFF0000 >> shift
    return lambda registers: [dwords(results(registers)[0], type_)[0] << shift | registers[result.first] & kept]
