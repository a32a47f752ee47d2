"""Moving a tile that is one stretch of memory, but not whole vectors, through shared memory.

The stretch lies in shared memory at the alignment that it has in global memory. So all of it but its two ends moves as
vectors, whatever the rows' length, and each thread picks its own elements from the copy."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from rocroller.ir import expr, ops
from rocroller.ir.dtypes import bool_, int32
from rocroller.ir.expr import Index
from rocroller.ir.layouts import Layout
from rocroller.ir.nodes import Node
from rocroller.passes.accesses import VECTOR_BYTES, contiguous_axis, span_of
from rocroller.passes.lanes.memory import MemoryLowering, Tile
from rocroller.passes.lanes.words import join, joined_type, split


class _Piece(NamedTuple):
    place: Index  # in the copy, in elements
    width: int
    is_wanted: Index


class SpanAccess:
    def __init__(self, memory: MemoryLowering, node: Node, layout: Layout) -> None:
        self.memory, self.index, self.b, self.node, self.layout = memory, memory.index, memory.b, node, layout
        self.dtype = node.attrs["buffer"].dtype
        self.width = VECTOR_BYTES // self.dtype.itemsize
        start, self.flat = span_of(node)
        self.shift = start % self.width
        self.origin = start // self.width * self.width
        self.end = self.index.named(expr.product(expr.maximum(size, 0) for size in node.shape) + self.shift)
        self.spare = node.attrs["shared_bytes"] // self.dtype.itemsize - layout.thread_count

    def pieces(self) -> Iterator[_Piece]:
        thread, threads, width, end = self.index.thread, self.layout.thread_count, self.width, self.end
        for first in range(0, int(expr.highest(end)) // width, threads):
            place = (first + thread) * width
            yield _Piece(place, width, expr.all_of([expr.at_most(self.shift, place), expr.at_most(place + width, end)]))
        # The first threads take the elements of the first vector, and the next those of the last, if they are partial.
        is_head, last = expr.less(thread, width), end // width * width
        place = self.index.named(expr.select(is_head, thread, last + thread % width))
        is_partial = expr.select(is_head, expr.all_of([expr.less(0, self.shift), expr.less(0, last)]), 1)
        inside = expr.less(thread, 2 * width), expr.at_most(self.shift, place), expr.less(place, end)
        yield _Piece(place, 1, expr.all_of([is_partial, *inside]))

    def shared(self, place: Index, is_wanted: Index = 1, spare: Index = 0) -> tuple[Node, int]:
        """An address and its immediate. What is not wanted goes to a spare place."""
        itemsize, index = self.dtype.itemsize, self.index
        if is_wanted != 1:
            addresses = (index.value(at * itemsize, int32) for at in (place, spare))
            return self.b.compute(ops.WHERE, index.value(is_wanted, bool_), *addresses), self.node.attrs["address"]
        constant = expr.terms_of(place).get((), 0)
        return index.value((place - constant) * itemsize, int32), self.node.attrs["address"] + constant * itemsize

    def read(self, place: Index, width: int) -> Tile:
        address, immediate = self.shared(place)
        kind = joined_type(self.dtype, width)
        loaded = self.b.emit(ops.SHARED_LOAD, (address,), *kind, immediate=immediate, instruction=None)
        return split(self.b, loaded, self.dtype, width)

    def write(self, items: Tile, place: Index, is_wanted: Index, spare: Index) -> None:
        address, immediate = self.shared(place, is_wanted, spare)
        self.b.emit(ops.SHARED_STORE, (address, join(self.b, items)), immediate=immediate)

    def move(self, piece: _Piece, values: list[Tile]) -> Tile:
        is_wanted = self.index.value(expr.all_of([piece.is_wanted, self.node.attrs["when"]]), bool_)
        *address, immediate = self.memory.address(self.node, (self.origin + piece.place) * self.dtype.itemsize, None)
        return self.memory.move(self.node, (*address, is_wanted), immediate, values, piece.width)

    def load(self) -> Tile:
        for piece, items in [(piece, self.move(piece, [])) for piece in self.pieces()]:
            self.write(items, piece.place, piece.is_wanted, self.spare)  # all that go to the spare place are zeros
        self.b.emit(ops.BARRIER, orders_global=False)
        return [self.read(place, 1)[0] for place in self.index.frame(self.layout).each(self.flat + self.shift)]

    def store(self, tile: Tile) -> Tile:
        frame, shape = self.index.frame(self.layout), self.node.shape
        # Padding at the end of a row would land on the next row. Any other lands past the end.
        along = contiguous_axis(self.flat, shape) or 0
        is_real = 1 if self.flat == expr.position(along) else expr.less(expr.position(along), shape[along])
        for item, place, is_wanted in zip(tile, frame.each(self.flat + self.shift), frame.each(is_real), strict=True):
            self.write([item], place, is_wanted, self.spare + self.index.thread)
        self.b.emit(ops.BARRIER, orders_global=False)
        for piece in self.pieces():
            self.move(piece, [self.read(piece.place, piece.width)])
        return []
