"""Matrix instructions. A layout is a table from an item of a lane to its place in a matrix."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from rocroller.amdgpu.isa.rows import Matrix
from rocroller.amdgpu.machine import Instruction
from rocroller.amdgpu.registers import Register
from rocroller.amdgpu.targets import TARGETS
from rocroller.emulator.batch import Batch, Execute
from rocroller.emulator.findings import LANES, Array, Finding, Unsupported
from rocroller.emulator.instructions import minifloats
from rocroller.emulator.instructions.operands import DTYPES, Context, dwords, numbers, reader, typed_reader
from rocroller.emulator.instructions.rounding import flushed
from rocroller.emulator.storage import UNSIGNED
from rocroller.emulator.waves import Registers, all_lanes

_F8F6F4 = ("fp8", "bf8", "fp6", "bf6", "fp4")
_SCALE_BLOCK = 32
_SMALLEST_NORMAL = {"f16": 2.0**-14, "bf16": 2.0**-126}
_XF32_BITS = 0xFFFFE000
_LANE = np.arange(LANES)


def input_layout(matrix: Matrix, two_runs: bool = False) -> tuple[Array, Array, Array]:
    """The block, the row of A (or column of B) and the k of each (item, lane). 8-bit f8f6f4 has two runs of k."""
    count = matrix.k * matrix.m * matrix.blocks // LANES
    item, group = np.arange(count)[:, None], _LANE // (matrix.m * matrix.blocks)
    k = 16 * group + item % 16 + matrix.k // 2 * (item // 16) if two_runs else count * group + item
    block, row, k = np.broadcast_arrays(_LANE // matrix.m % matrix.blocks, _LANE % matrix.m, k)
    return block, row, k


def result_layout(matrix: Matrix) -> tuple[Array, Array, Array]:
    """The block, row and column of each (item, lane) of C and D."""
    size = matrix.m
    item, group = np.arange(size * size * matrix.blocks // LANES)[:, None], _LANE // size
    if matrix.result == "f64":
        block, row = (0 * item, 4 * item + group) if size == 16 else (group % 4 + item, group // 4)
    elif size == 4:
        block, row = group, item
    else:
        block, within = np.divmod(item, size * size // LANES)
        row = within // 4 * (4 * LANES // size) + 4 * group + within % 4
    block, row, column = np.broadcast_arrays(block, row, _LANE % size)
    return block, row, column


@cache
def _row_order(matrix: Matrix) -> Array:
    """An order for the rows of A that makes a single block's product come out as its registers hold it."""
    return result_layout(matrix)[1][:, :: matrix.n].ravel() if matrix.blocks == 1 else np.arange(matrix.m)


def _arranged(order: Array, matrix: Matrix, side: int) -> Array:
    """A table over (block, row of A or column of B, k), as that side enters the product."""
    return np.ascontiguousarray(order.swapaxes(1, 2) if side else order[:, _row_order(matrix)])


@cache
def _input_order(matrix: Matrix, two_runs: bool, side: int) -> Array:
    """For each place in the stack of matrices, which (lane, item) fills it."""
    block, row, k = (part.T for part in input_layout(matrix, two_runs))
    order = np.empty((matrix.blocks, matrix.m, matrix.k), np.intp)
    order[block, row, k] = np.arange(order.size).reshape(block.shape)
    return _arranged(order, matrix, side)


@cache
def _result_order(matrix: Matrix) -> Array | None:
    """For each (item, lane), its place in the stack of products; None where they are in that order already."""
    shape = (matrix.blocks, matrix.m, matrix.n)
    return None if matrix.blocks == 1 else np.asarray(np.ravel_multi_index(result_layout(matrix), shape))


def _side_by_side(words: list[Array], axis: int) -> Array:
    """Registers over (workgroup, wave, lane), with their own axis at position 2 or 3."""
    shape = [*np.broadcast(*words).shape[:2], LANES]
    shape.insert(axis, len(words))
    stack = np.empty(shape, words[0].dtype)
    by_word = stack.swapaxes(2, axis)
    for position, word in enumerate(words):
        by_word[:, :, position] = word
    return stack


def _matrices(words: list[Array], type_: str, processor: str, order: Array) -> Array:
    """The numbers that some registers hold, as floats."""
    width = 32 if type_ == "xf32" else minifloats.width_of(type_)
    if width < 8:
        items = _side_by_side(minifloats.unpacked(words, width, 32 * len(words) // width), 3)
    else:
        items = _side_by_side(words, 3).view(UNSIGNED[width // 8])
    bits = items.reshape(*items.shape[:2], -1).take(order, axis=2)
    if type_ == "f64":
        return bits.view(np.float64)
    if type_ == "i8":
        return bits.view(np.int8).astype(np.float32)
    if type_ == "xf32":
        return (bits & _XF32_BITS).view(np.float32)
    values = minifloats.decoded(bits, minifloats.dtype_of(type_, processor))
    if width == 16 and TARGETS[processor].flushes_halves:
        values *= ~(abs(values) < _SMALLEST_NORMAL[type_])
    return values


def _kept(batch: Batch, key: object, words: list[Array]) -> Array | None:
    """What was made of these very registers before. A fragment feeds several instructions, and a sum the next one."""
    kept = batch.fragments.get(key)
    return kept[1] if kept and all(map(operator.is_, words, kept[0])) else None


def _factor(instruction: Instruction, context: Context, side: int) -> Callable[[Batch, Registers], Array]:
    """Read A (side 0) or B (side 1) as a stack of matrices over (workgroup, wave, block)."""
    matrix = instruction.row.matrix
    assert matrix
    type_, any_format = (matrix.a, matrix.b)[side], matrix.a == "f8f6f4"
    if any_format:
        type_ = _F8F6F4[instruction.modifier(("cbsz", "blgp")[side])]
    order = _input_order(matrix, any_format and minifloats.width_of(type_) == 8, side)
    operand: Register = instruction.operands[1 + side]
    key = (operand, type_, side, instruction.row.name)

    def read(batch: Batch, registers: Registers) -> Array:
        words = registers[operand.first : operand.first + operand.count]
        if (matrices := _kept(batch, key, words)) is None:
            matrices = _matrices(words, type_, context.processor, order)
            batch.fragments[key] = (words, matrices)
        return matrices

    if "scaled" not in instruction.row.traits:
        return read
    scale = reader(instruction.operands[4 + side])
    shift = 8 * (instruction.modifier("op_sel") >> side & 1) + 16 * (instruction.modifier("op_sel_hi") >> side & 1)
    lanes = np.arange(matrix.m)[:, None] + np.arange(matrix.k) // _SCALE_BLOCK * matrix.m
    suppliers = _arranged(lanes[None], matrix, side)

    def read_scaled(batch: Batch, registers: Registers) -> Array:
        exponents = (scale(registers) >> shift & 0xFF).astype(np.int32)
        scales = np.where(exponents == 0xFF, np.nan, np.ldexp(1.0, exponents - 127))
        return np.asarray(read(batch, registers) * all_lanes(scales).take(suppliers, axis=2))

    return read_scaled


def _check_overlaps(instruction: Instruction) -> None:
    """The result may be written while the sources are still being read. LLVM does not always allow for that."""
    result, a, b, addend, *_ = instruction.operands
    if result.count > 4 and result.mask & (a.mask | b.mask):
        raise Finding("its result overlaps a factor, which only a result of up to four registers may")
    if isinstance(addend, Register) and addend is not result and addend.mask & result.mask:
        raise Finding("its result overlaps a part of its C")


def bind(instruction: Instruction, context: Context) -> Execute:
    matrix, (result, _, _, addend, *_) = instruction.row.matrix, instruction.operands
    assert matrix
    if matrix.a != "f8f6f4" and any(map(instruction.modifier, ("cbsz", "abid", "blgp"))):
        raise Unsupported("cbsz, abid and blgp on this instruction")
    if context.strict:
        _check_overlaps(instruction)
    read_a, read_b = (_factor(instruction, context, side) for side in (0, 1))
    type_, order = matrix.result, _result_order(matrix)
    dtype = DTYPES[type_]
    step, flushes = dtype.itemsize // 4, TARGETS[context.processor].flushes_halves and matrix.a in _SMALLEST_NORMAL
    reads, writes = numbers(instruction.operands[1:]), numbers([result])

    def read_c(batch: Batch, registers: Registers) -> Array:
        """Over (workgroup, wave, item, lane)."""
        if not isinstance(addend, Register) or addend.file == "s":
            return typed_reader(addend, type_)(registers)[..., None]
        items = _kept(batch, (addend, type_), registers[addend.first : addend.first + addend.count])
        if items is None:
            parts = [addend.part(first, step) for first in range(0, addend.count, step)]
            items = _side_by_side([typed_reader(part, type_)(registers) for part in parts], 2)
        return items

    def compute(batch: Batch, registers: Registers) -> list[Array]:
        products = read_a(batch, registers) @ read_b(batch, registers)
        waves = products.shape[:2]
        items = products.reshape(*waves, -1, LANES) if order is None else products.reshape(*waves, -1).take(order, 2)
        if type_ == "i32":  # the products of bytes are exact in f32
            items = items.astype(np.int32)
        items = (items + read_c(batch, registers)).astype(dtype, copy=False)
        if flushes:
            items = flushed(items)
        words = [word for item in zip(*dwords(items.transpose(2, 0, 1, 3), type_), strict=True) for word in item]
        batch.fragments[result, type_] = (words, items)
        return words

    return lambda batch: batch.waves.evaluate(partial(compute, batch), reads, writes, across_lanes=True)
