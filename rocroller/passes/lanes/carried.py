"""Tiles that cross a loop's or a branch's edge, packed as the instructions that make them leave them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rocroller.ir import ops
from rocroller.ir.dtypes import DType, bool_, uint32
from rocroller.ir.layouts import Layout
from rocroller.ir.nodes import Node, parameter
from rocroller.ir.target import MatrixInstruction
from rocroller.passes.accesses import Indices, contiguous_axis
from rocroller.passes.lanes.graph import LaneBuilder
from rocroller.passes.lanes.memory import Tile
from rocroller.passes.lanes.words import from_words, join, joined_type, split, to_words


class Packing(NamedTuple):
    dtype: DType
    groups: list[list[int]]  # the slots in each carried value

    @property
    def is_loose(self) -> bool:
        """Whether each scalar takes a word that it does not fill."""
        return self.dtype == bool_ or len(self.groups[0]) * self.dtype.itemsize < 4

    def parameters(self) -> list[Node]:
        carrier = (uint32, ()) if self.is_loose else joined_type(self.dtype, len(self.groups[0]))
        return [parameter(*carrier) for _ in self.groups]

    def pack(self, b: LaneBuilder, tile: Tile) -> list[Node]:
        if self.is_loose:
            return [to_words(b, tile[group[0]])[0] for group in self.groups]
        return [join(b, [tile[slot] for slot in group]) for group in self.groups]

    def unpack(self, b: LaneBuilder, carried: Iterator[Node]) -> Tile:
        tile: dict[int, Node] = {}
        for group, value in zip(self.groups, carried, strict=False):
            items = [from_words(b, [value], self.dtype)] if self.is_loose else split(b, value, self.dtype, len(group))
            tile.update(zip(group, items, strict=True))
        return [tile[slot] for slot in range(len(tile))]


def packing_of(sources: Sequence[Node], layout: Layout, origins: dict[Node, Node], indices: Indices) -> Packing:
    """`sources` are the tiles that flow in. `origins` gives, for a nested node's result, a tile that it yields."""
    dtype, slots = sources[0].dtype, range(layout.slot_count)
    groups = [[slot] for slot in slots]
    for source in sources:
        while source in origins:
            source = origins[source]
        if source.op is ops.DOT and (instruction := source.attrs["scheme"].instruction):
            count = instruction.d.slot_count if isinstance(instruction, MatrixInstruction) else len(slots)
            groups = [list(slots[first : first + count]) for first in slots[::count]]
        elif source.op is ops.LOAD and (axis := contiguous_axis(source.attrs["offset"], source.shape)) is not None:
            width = indices.widest(source, axis, layout.run(axis))
            groups = layout.runs(axis, width) if dtype != bool_ and width * dtype.itemsize >= 4 else groups
    return Packing(dtype, groups)
