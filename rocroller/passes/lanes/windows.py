"""Loads that are not whole vectors, made with fewer instructions than one for each element.

Shifted, strided and interleaved elements are picked out of the aligned vectors that hold them, which neighbouring loads
then share. A run of elements that a division maps to one address is loaded once."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd
from typing import TYPE_CHECKING

from rocroller.ir import expr, ops
from rocroller.ir.dtypes import bool_
from rocroller.ir.expr import Index
from rocroller.ir.layouts import Layout
from rocroller.ir.nodes import Node
from rocroller.passes.accesses import VECTOR_BYTES, Indices
from rocroller.passes.lanes.words import zero_bits

if TYPE_CHECKING:
    from rocroller.passes.lanes.memory import MemoryLowering, Tile

_WIDEST_STEP = 2  # between a lane's elements; beyond it, most of a vector would be fetched for nothing


def repeated_run(load: Node, layout: Layout, indices: Indices) -> tuple[int, int] | None:
    """An axis, and a length of the runs along it whose elements are all the same."""
    offset, when = load.attrs["offset"], load.attrs["when"]
    for axis, size in enumerate(load.shape):
        run = gcd(layout.run(axis), VECTOR_BYTES)
        is_divided = run > 1 and expr.slope(offset, expr.position(axis)) is None and indices.is_multiple(size, run)
        if is_divided and all(indices.step_within(x, axis, run) == 0 for x in (offset, when)):
            return axis, run
    return None


def run_starts(offsets: Sequence[tuple[Index, ...]], axis: int, run: int) -> list[tuple[Index, ...]]:
    return [tuple(n - n % run if each == axis else n for each, n in enumerate(at)) for at in offsets]


def from_aligned_vectors(load: Node, layout: Layout, memory: MemoryLowering) -> Tile | None:
    index, b, buffer = memory.index, memory.b, load.attrs["buffer"]
    indices, offset, width = index.indices, load.attrs["offset"], VECTOR_BYTES // buffer.dtype.itemsize
    steps = [expr.slope(offset, at) for at in expr.positions(layout.rank)]
    near = {axis: abs(step) for axis, step in enumerate(steps) if type(step) is int and abs(step) <= _WIDEST_STEP}
    axis = next((axis for axis, step in near.items() if layout.run(axis) * step >= width), None)
    if None in steps or (axis is None and not indices.has_neighbour(load, width)):
        return None
    frame = index.frame(layout)
    offsets = frame.each(offset)
    items = [expr.terms_of(x).get((), 0) % width for x in offsets]
    starts = [x - item for x, item in zip(offsets, items, strict=True)]
    if not all(indices.is_multiple(x, width) for x in dict.fromkeys(starts)) or not indices.may_read_all(buffer, width):
        return None

    run = 1 if axis is None else layout.run(axis)
    firsts = run_starts(layout.offsets, axis or 0, run)
    is_real = expr.all_of(map(expr.less, expr.positions(layout.rank), load.shape))
    runs_are_whole = axis is None or indices.is_multiple(load.shape[axis], run)
    kept = memory.masks(expr.all_of([load.attrs["when"], runs_are_whole or is_real]), frame)
    wanted, size = memory.masks(is_real, frame._replace(offsets=firsts)), expr.product(buffer.shape)

    is_inside = runs_are_whole and load.attrs["when"] == 1  # as each element that is wanted is

    def vector(start: Index, is_wanted: Node) -> Tile:
        if (key := (buffer, start, is_wanted)) not in index.vectors:
            inside = index.value(
                1 if is_inside else expr.all_of([expr.at_most(0, start), expr.less(start, size)]), bool_
            )
            *address, immediate = memory.address(load, start * buffer.dtype.itemsize, None)
            active = b.pure(ops.AND, (is_wanted, inside), bool_)
            index.vectors[key] = memory.move(load, (*address, active), immediate, [], width)
        return index.vectors[key]

    elements = [vector(start, mask)[item] for start, mask, item in zip(starts, wanted, items, strict=True)]
    return [b.compute(ops.WHERE, *pair, zero_bits(b, buffer.dtype)) for pair in zip(kept, elements, strict=True)]
