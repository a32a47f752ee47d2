"""Keeping a cluster's rows in shared memory while it reduces them.

A workgroup loads nothing while it waits for its cluster, so others on its compute unit must. More of them fit if a row
waits as it was loaded, and each step after a reduction works out again what it needs."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile
from math import prod

from rocroller.ir import expr, ops
from rocroller.ir.builder import Rewriter, writes
from rocroller.ir.nodes import Node, Program, Region
from rocroller.passes.accesses import Indices
from rocroller.passes.context import Context
from rocroller.passes.grids import map_kernels

_MOST_BYTES = 4  # for each element: as much as it would take in a register
_MOST_REPEATED = 12  # reads and primitives for each element, in all


def park_rows(program: Program, context: Context) -> Program:
    """It follows expansion, so that what is worked out again has the same bits."""

    def park(grid: Node, indices: Indices) -> Node:
        region = grid.regions[0]
        loads = _loaded_rows(region) if grid.attrs["cluster"] > 1 else []
        if not 0 < (size := sum(load.dtype.itemsize for load in loads)) <= _MOST_BYTES:
            return grid
        parker = _Parker(loads, grid.attrs["workgroup"])
        parked = parker.rewrite_region(_loading_early(region) if size < _MOST_BYTES else region)
        return grid.copy(regions=(parked,)) if 0 < parker.repeated <= _MOST_REPEATED else grid

    return map_kernels(program, context, park)


def _loaded_rows(region: Region) -> list[Node]:
    """The loads before the first of the largest reductions, of tiles like its own."""
    nested = [node for node in region.body if node.regions]
    if not nested or any(node.op is not ops.REDUCE for node in nested):
        return []
    first = max(nested, key=lambda node: prod(node.args[0].sizes))
    if (layout := first.layout) is None:
        return []
    earlier = region.body[: region.body.index(first)]
    is_shared_out = prod(layout.shape) == layout.slot_count * layout.thread_count
    return [node for node in earlier if node.op is ops.LOAD and node.layout == layout and is_shared_out]


def _loading_early(region: Region) -> Region:
    """Narrow rows leave registers free during the last reduction, so what is needed after it can be on its way."""
    last = max(place for place, node in enumerate(region.body) if node.regions)
    early = [x for x in takewhile(_only_reads, region.body[last:]) if x.op is ops.LOAD and not x.args]
    return Region(body=[*region.body[:last], *early, *(x for x in region.body[last:] if x not in early)])


def _only_reads(node: Node) -> bool:
    return not writes(node) and node.op is not ops.BIND


class _Parker(Rewriter):
    def __init__(self, loads: Sequence[Node], threads: int) -> None:
        super().__init__()
        self.loads, self.threads, self.repeated = loads, threads, 0
        self.copies: dict[Node, Node] = {}
        self.derived: set[Node] = set(loads)
        self.stale: set[Node] = set()

    def visit(self, old: Node) -> None:
        for arg in old.args:
            self.refresh(arg)
        super().visit(old)
        if old.op.arity and not self.derived.isdisjoint(old.args):
            self.derived.add(old)
        elif old.layout and old in self.loads:
            size = old.layout.slot_count * old.dtype.itemsize * self.threads
            attrs = {"arrangement": None, "shared_bytes": size}
            self.copies[old] = self.add(Node(ops.TO_SHARED, (self.new[old],), old.dtype, old.shape, attrs, old.line))
        elif old.op is ops.REDUCE and not self.derived.isdisjoint(old.args):
            self.stale |= self.derived

    def refresh(self, old: Node) -> None:
        if old not in self.stale or self.repeated > _MOST_REPEATED:
            return
        self.stale.remove(old)
        self.repeated += 1
        if old in self.copies:
            attrs = {"index": expr.positions(len(old.shape)), "when": 1}
            self.new[old] = self.add(old.copy(op=ops.FROM_SHARED, args=(self.copies[old],), attrs=attrs))
            return
        for arg in old.args:
            self.refresh(arg)
        self.new[old] = self.add(old.copy(args=tuple(self.new[arg] for arg in old.args)))
