"""Matrix instructions. A layout is a table from an item of a lane to its place in a matrix."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial

import numpy as np

from rocroller.amdgpu.isa.rows import Matrix
from rocroller.amdgpu.machine import Instruction
from rocroller.amdgpu.registers import Register
from rocroller.emulator.batch import Batch, Execute
from rocroller.emulator.findings import LANES, Array, Unsupported
from rocroller.emulator.instructions import minifloats
from rocroller.emulator.instructions.operands import DTYPES, Context, dwords, numbers, reader, typed
from rocroller.emulator.waves import Registers, all_lanes, join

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
def _input_order(matrix: Matrix, two_runs: bool, transposed: bool) -> Array:
    """For each place in the stack of matrices, which (item, lane) fills it."""
    block, row, k = input_layout(matrix, two_runs)
    order = np.empty((matrix.blocks, matrix.m, matrix.k), np.intp)
    order[block, row, k] = np.arange(order.size).reshape(block.shape)
    return np.ascontiguousarray(order.swapaxes(1, 2)) if transposed else order


@cache
def _result_order(matrix: Matrix) -> Array:
    return np.asarray(np.ravel_multi_index(result_layout(matrix), (matrix.blocks, matrix.m, matrix.n)))


def _items(words: list[Array], type_: str, processor: str) -> list[Array]:
    """The numbers that a lane holds, as floats."""
    if type_ == "f64":
        return [join(*words).view(np.float64)]
    width = minifloats.width_of(type_)
    items = minifloats.unpacked(words, width, 32 * len(words) // width)
    if type_ == "i8":
        return [bits.astype(np.int8).astype(np.float32) for bits in items]
    if type_ == "xf32":
        return [(bits & _XF32_BITS).view(np.float32) for bits in items]
    dtype = minifloats.dtype_of(type_, processor)
    values = [minifloats.decoded(bits, dtype) for bits in items]
    if processor == "gfx90a" and width == 16:  # it flushes denormal inputs
        return [value * ~(abs(value) < _SMALLEST_NORMAL[type_]) for value in values]
    return values


def _gathered(items: list[Array], order: Array) -> Array:
    side_by_side = np.concatenate(np.broadcast_arrays(*map(all_lanes, items)), axis=2)
    return side_by_side.take(order, axis=2)


def _factor(instruction: Instruction, context: Context, side: int) -> Callable[[Batch, Registers], Array]:
    """Read A (side 0) or B (side 1) as a stack of matrices over (workgroup, wave, block)."""
    matrix = instruction.row.matrix
    assert matrix
    type_, any_format = (matrix.a, matrix.b)[side], matrix.a == "f8f6f4"
    if any_format:
        type_ = _F8F6F4[instruction.modifier(("cbsz", "blgp")[side])]
    order = _input_order(matrix, any_format and minifloats.width_of(type_) == 8, transposed=side == 1)
    operand: Register = instruction.operands[1 + side]
    key = (operand, type_, side, matrix)

    def read(batch: Batch, registers: Registers) -> Array:
        """One fragment feeds several instructions, so it is kept while its registers are."""
        words = registers[operand.first : operand.first + operand.count]
        kept = batch.fragments.get(key)
        if kept is None or any(now is not then for now, then in zip(words, kept[0], strict=True)):
            kept = batch.fragments[key] = (words, _gathered(_items(words, type_, context.processor), order))
        return kept[1]

    if "scaled" not in instruction.row.traits:
        return read
    scale = reader(instruction.operands[4 + side])
    shift = 8 * (instruction.modifier("op_sel") >> side & 1) + 16 * (instruction.modifier("op_sel_hi") >> side & 1)
    suppliers = np.arange(matrix.m)[:, None] + np.arange(matrix.k) // _SCALE_BLOCK * matrix.m

    def read_scaled(batch: Batch, registers: Registers) -> Array:
        exponents = (scale(registers) >> shift & 0xFF).astype(np.int32)
        scales = np.where(exponents == 0xFF, np.nan, np.ldexp(1.0, exponents - 127))
        return np.asarray(read(batch, registers) * _gathered([scales], (suppliers.T if side else suppliers)[None]))

    return read_scaled


def bind(instruction: Instruction, context: Context) -> Execute:
    matrix, (result, _, _, addend, *_) = instruction.row.matrix, instruction.operands
    assert matrix
    if matrix.a != "f8f6f4" and any(map(instruction.modifier, ("cbsz", "abid", "blgp"))):
        raise Unsupported("cbsz, abid and blgp on this instruction")
    read_a, read_b = (_factor(instruction, context, side) for side in (0, 1))
    type_, order = matrix.result, _result_order(matrix)
    step = DTYPES[type_].itemsize // 4
    parts = [addend.part(step * n, step) if isinstance(addend, Register) else addend for n in range(len(order))]
    addends = [typed(reader(part, wide=step == 2), type_) for part in parts]
    reads, writes = numbers(instruction.operands[1:]), numbers([result])

    def compute(batch: Batch, registers: Registers) -> list[Array]:
        products = read_a(batch, registers) @ read_b(batch, registers)
        items = products.reshape(*products.shape[:2], -1).take(order, axis=2)
        if type_ == "i32":  # the products of bytes are exact in f32
            items = items.astype(np.int32)
        return [word for n, add in enumerate(addends) for word in dwords(items[:, :, n] + add(registers), type_)]

    return lambda batch: batch.waves.evaluate(partial(compute, batch), reads, writes, across_lanes=True)
