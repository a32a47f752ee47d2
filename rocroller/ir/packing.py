"""Elements of 4 and 6 bits in bytes, low bits first: where each one lies, and the commands that pack them."""

from __future__ import annotations

from math import gcd

import numpy as np

from rocroller.ir import expr, ops
from rocroller.ir.builder import Builder
from rocroller.ir.dtypes import PACKED_WIDTHS, Array, DType, uint8, uint32
from rocroller.ir.expr import Index
from rocroller.ir.nodes import Node


def group_of(dtype: DType) -> tuple[int, int]:
    """The fewest elements that fill whole bytes, and how many bytes those are."""
    width = PACKED_WIDTHS[dtype]
    return 8 // gcd(width, 8), width // gcd(width, 8)


def bytes_in(elements: Index, dtype: DType) -> Index:
    """Those that whole groups of elements take."""
    count, size = group_of(dtype)
    return elements // count * size


def place_of(element: Index, dtype: DType) -> tuple[Index, Index, Index]:
    """The bytes of an element's first and last bits, and its first bit's place in its byte."""
    width, (count, size) = PACKED_WIDTHS[dtype], group_of(dtype)
    return element * size // count, (element * size + size - 1) // count, element * width % 8


def pack(b: Builder, x: Node, axis: int) -> Node:
    """The bytes of a value whose axis holds whole groups. Every byte takes bits from two neighbours."""
    width, (count, size), index = PACKED_WIDTHS[x.dtype], group_of(x.dtype), list[Index](expr.positions(len(x.shape)))
    shape = (*x.shape[:axis], bytes_in(x.shape[axis], x.dtype), *x.shape[axis + 1 :])
    first, taken = index[axis] * count // size, index[axis] * 8 % width

    def code(at: Index) -> Node:
        element = b.view(x, shape, (*index[:axis], at, *index[axis + 1 :]))
        return b.apply(ops.AND, b.cast(b.bitcast(element, uint8), uint32), (1 << width) - 1)

    both = b.apply(ops.OR, b.apply(ops.SHIFT_LEFT, code(first + 1), width), code(first))
    return b.cast(b.apply(ops.SHIFT_RIGHT, both, b.number(taken, uint32, shape)) if taken != 0 else both, uint8)


def fields(low: Array, high: Array, shift: Array, dtype: DType) -> Array:
    codes: Array = (low | high.astype(np.uint32) << 8) >> shift & (1 << PACKED_WIDTHS[dtype]) - 1
    return np.asarray(codes, np.uint8).view(dtype)


def unpacked(array: Array, dtype: DType, axis: int = -1) -> Array:
    """The elements of an array of bytes."""
    array = np.moveaxis(array, axis, -1)
    low, high, shift = place_of(np.arange(8 * array.shape[-1] // PACKED_WIDTHS[dtype]), dtype)  # type: ignore[arg-type]
    return np.moveaxis(fields(array[..., low], array[..., high], np.asarray(shift), dtype), -1, axis)  # type: ignore[index]
