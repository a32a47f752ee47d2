"""Workgroups that stay for tile after tile, so that one tile's results leave while the next one's operands arrive."""

from __future__ import annotations

from typing import Any

from rocroller.ir import expr, ops
from rocroller.ir.builder import Builder, substituting
from rocroller.ir.dtypes import int32
from rocroller.ir.expr import Index, Var
from rocroller.ir.nodes import Node, Region
from rocroller.passes.grids import tile_bindings, tile_counts, tile_starts


class Rounds:
    """A worker takes one tile in each round. Its rings count trips on through all rounds."""

    def __init__(self, grid: Node, workers: int, trips: Index) -> None:
        self.grid, self.workers, self.tiles = grid, workers, expr.product(tile_counts(grid))
        self.worker, self.number = Var("worker", 0, workers - 1), Var("round", 0)
        self.tile = self.worker + self.number * workers
        self.first_trip = self.number * trips
        self.has_next = expr.less(self.tile + workers, self.tiles)
        self.next_starts = {start: Var(f"{start}_next", 0) for start in grid.attrs["variables"]}

    def of_next_if(self, condition: Index) -> dict[Var, Any]:
        return {own: expr.select(condition, later, own) for own, later in self.next_starts.items()}

    def wrap(self, grid: Node) -> Node:
        """The pipelined grid, whose body begins by opening its rings, as a grid of workers."""
        body, b = grid.regions[0].body, Builder(line=grid.line)
        opening = next(place for place, node in enumerate(body) if node.op not in (ops.RING, ops.FETCH))
        rest = [node for node in body[opening:] if node.op is not ops.CLOSE]
        first = substituting(dict(zip(self.next_starts, tile_starts(self.grid, self.worker), strict=True)))
        b.region.body += [node.map_expressions(first.change) for node in body[:opening]]
        b.emit(ops.BARRIER, orders_global=False)
        rest.remove(next(node for node in rest if node.op is ops.BARRIER))
        awaits = [node for node in rest if node.op is ops.AWAIT_PUTS]
        is_deferred = len(awaits) == 1 == sum("shared_bytes" in node.attrs for node in Region(body=rest).walk())

        def one_round() -> None:
            following = expr.minimum(self.tile + self.workers, expr.maximum(self.tiles - 1, 0))
            for variable, start, stop, step in tile_bindings(self.grid, self.tile):
                b.bind(variable, start, stop, step, int32)
            for variable, start, stop, step in tile_bindings(self.grid, following):
                b.bind(self.next_starts[variable], start, stop, step, int32)
            for node in rest:
                if is_deferred and node is awaits[0].args[0]:  # nothing else uses that memory, so the wait can be late
                    b.emit(ops.AWAIT_PUTS)
                    b.emit(ops.BARRIER, orders_global=False)
                if not (is_deferred and node is awaits[0]):
                    b.add(node)

        b.loop(self.number, expr.cdiv(self.tiles - self.worker, self.workers), 1, (), one_round)
        if is_deferred:
            b.emit(ops.AWAIT_PUTS)
        b.emit(ops.BARRIER, orders_global=False)  # the signals must outlive every wave's last release
        b.region.body += [node for node in body if node.op is ops.CLOSE]
        attrs = {"variables": (self.worker,), "stops": (expr.minimum(self.workers, self.tiles),), "steps": (1,)}
        return grid.copy(attrs=grid.attrs | attrs, regions=(b.region,))
