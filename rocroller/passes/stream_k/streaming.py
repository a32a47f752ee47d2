"""The pass that rewrites a grid with a sum loop as two: one makes the trips, and one finishes the tiles that were cut.

No workgroup waits for another, so they need not be resident together, and sums are added in a fixed order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from rocroller.ir import expr, ops
from rocroller.ir.builder import Builder, ExpressionRewriter, substituting
from rocroller.ir.dtypes import bool_, int32, int64
from rocroller.ir.expr import Expr, Index, Var
from rocroller.ir.nodes import Buffer, Node, Program, Region, Role, Shape, contiguous_strides, parameter
from rocroller.passes.aliasing import Aliasing
from rocroller.passes.context import Context
from rocroller.passes.engine_loads import fetched_bytes, suits_engine
from rocroller.passes.grids import tile_bindings, tile_counts
from rocroller.passes.loops import trip_of
from rocroller.passes.simplify import drop_dead_nodes
from rocroller.passes.stream_k.shares import Shares
from rocroller.passes.stream_k.subtiles import Axis, Subtiles, separable_axes
from rocroller.passes.stream_k.sums import SumLoop, find_sum_loop

_PARTS_AT_ONCE = (2, 8, 32, 128)
_ADDED_AT_ONCE = 8192  # elements of partial sums, by one workgroup
_SMALLEST_SUBTILE, _LARGEST_SUBTILE = 64, 2048


def stream_sums(program: Program, context: Context) -> Program:
    """Share sum loops among workgroups, as the options ask or where the tiles would not fill the GPU."""
    if context.config.stream_k == "off":
        return program
    buffers = list(program.buffers)

    def visit(region: Region) -> Region:
        b = Builder()
        for node in region.body:
            if node.op is not ops.GRID:
                b.add(node.copy(regions=(visit(node.regions[0]),)))
            elif (found := find_sum_loop(node, context.facts)) and (shares := _choose(node, found, context)):
                _Streamer(b, node, found, shares, buffers, context).emit()
            else:
                b.add(node)
        return b.region

    body = visit(program.body)
    if len(buffers) == len(program.buffers):
        return program
    return drop_dead_nodes(replace(program, buffers=tuple(buffers), body=body), context)


def _choose(grid: Node, found: SumLoop, context: Context) -> Shares | None:
    config, facts, target = context.config, context.facts, context.target
    tiles, units = expr.product(tile_counts(grid)), config.workgroups or target.compute_units
    trips = expr.maximum(expr.cdiv(found.loop.attrs["stop"], found.loop.attrs["step"]), 1)
    if not facts.is_host(tiles):
        return None
    if config.stream_k:
        return Shares.of_form(config.stream_k, tiles, trips, units)
    if "fills_gpu" in found.loop.attrs:
        return None
    if any(node.op.effect is ops.Effect.NESTED for node in found.before):  # each sharer would repeat it
        return None
    is_separable = bool(_separable(grid, found, context))
    products = [node for node in found.loop.regions[0].body if node.op is ops.DOT]
    chip = target.chip(suits_engine(products, context))._replace(units=units)
    multiplying, loaded, summed, _ = trip_of(found.loop, target)
    fetched, spared = fetched_bytes(found.loop, grid, facts) if chip.has_engine else (loaded, 0)
    plan = expr.call("best_sharing", tiles, trips, multiplying, fetched, summed, spared, int(is_separable), *chip)
    choice = facts.example(plan)
    facts.prefers(expr.equal(plan, choice), "the same sharing of a sum's trips suits the sizes")
    if not choice:
        return None
    # Only the tiles that would not fill a last round are streamed, which leaves the least to add up.
    is_one_round = facts.holds(expr.less(tiles, units), "there are fewer tiles than compute units")
    return Shares.of_plan(choice, tiles, trips, tiles if is_one_round else tiles % units, units)


def _separable(grid: Node, found: SumLoop, context: Context) -> dict[Index, Axis]:
    return separable_axes(grid, [*found.loop.results, *found.epilogue()], Aliasing(context.facts))


class _Streamer:
    def __init__(
        self, builder: Builder, grid: Node, found: SumLoop, shares: Shares, buffers: list[Buffer], context: Context
    ) -> None:
        self.b, self.grid, self.found, self.shares, self.context = builder, grid, found, shares, context
        self.stem, self.variables = f"stream{len(buffers)}", 0
        self.partials = [
            Buffer.allocated(f"{self.stem}_sums{place}", Role.TEMPORARY, total.dtype, (shares.slots, *total.sizes))
            for place, total in enumerate(found.loop.results)
        ]
        buffers += self.partials

    def emit(self) -> None:
        shares, example = self.shares, self.context.facts.example
        self.b.line = self.found.loop.line
        self.kernel([(self.variable(), shares.workgroups, 1)], self.make_trips, keeps_order=True)
        self.finish_cut_tiles()
        self.context.notes.append(
            f"{self.b.line}: Stream-K shares the trips of {example(shares.streamed)} of {example(shares.tiles)} tiles "
            f"among {example(shares.sharers)} workgroups, and a second kernel adds up their sums."
        )

    # Building blocks

    def variable(self) -> Var:
        self.variables += 1
        return Var(f"{self.stem}_{self.variables}", 0)

    def kernel(self, bounds: Sequence[tuple[Var, Index, int]], body: Callable[..., None], **hints: Any) -> None:
        variables, stops, steps = zip(*bounds, strict=True)
        region = self.b.record((), lambda: body(*variables))
        self.b.nest(ops.GRID, (), [region], variables=variables, stops=stops, steps=steps, **hints)

    def named(self, x: Index, stop: Index, step: int = 1, variable: Var | None = None) -> Var:
        """A variable for a multiple of `step` from 0 to `stop`, so that what is built on it stays short."""
        variable = self.variable() if variable is None else variable
        is_small = self.context.facts.holds(expr.less(stop, 2**30), "indices fit in 32 bits")
        self.b.bind(variable, x, stop, step, int32 if is_small else int64)
        return variable

    def enter(self, tile: Index) -> None:
        """Give the grid's variables their values in a tile."""
        for variable, start, stop, step in tile_bindings(self.grid, tile):
            self.named(start, stop, step, variable)

    def branch(self, condition: Index, taken: Callable[[], None], other: Callable[[], None] = lambda: None) -> None:
        if not isinstance(condition, Expr):
            return taken() if condition else other()
        arms = [self.b.record((), arm) for arm in (taken, other)]
        self.b.nest(ops.BRANCH, [self.b.number(condition, bool_)], arms)

    def copy(self, copier: ExpressionRewriter, nodes: Sequence[Node]) -> None:
        copier.region = self.b.region
        for node in nodes:
            copier.visit(node)

    def is_every_tile_cut(self) -> bool:
        parts = self.shares.parts
        return parts is not None and self.context.facts.holds(
            expr.less(1, parts), "workgroups share each streamed tile"
        )

    # The first kernel

    def make_trips(self, workgroup: Var) -> None:
        shares, trips = self.shares, self.shares.trips
        sharer = self.named(shares.sharer(workgroup, self.context.target.chiplets), shares.workgroups)
        first, end = (self.named(x, shares.tiles * trips) for x in shares.span(sharer, self.context.target.chiplets))
        tile = self.named(first // trips, shares.tiles)
        if shares.parts is not None:
            self.make_segment(sharer, tile, first, end)
            return
        later = self.variable()
        count = self.named(expr.cdiv(end, trips) - tile, shares.tiles)
        self.b.loop(later, count, 1, (), lambda: self.make_segment(sharer, tile + later, first, end))

    def make_segment(self, sharer: Index, tile: Index, first: Index, end: Index) -> None:
        """Those of a workgroup's trips that belong to one tile."""
        b, shares, (before, loop, after) = self.b, self.shares, self.found
        variable, stop, step = (loop.attrs[name] for name in ("variable", "stop", "step"))
        longest, base = shares.trips * step, tile * shares.trips
        start = self.named(expr.maximum(first - base, 0) * step, longest, step)
        length = self.named(expr.minimum(end - base, shares.trips) * step - start, longest, step)
        self.enter(tile)
        copier = substituting({variable: start + variable})
        self.copy(copier, before)
        initial = [self.initial(copier.new[x], start) for x in loop.args]
        own_stop = expr.minimum(length, stop - start)
        usual = stop * shares.tiles // expr.maximum(shares.workgroups, 1)
        sums = b.loop(
            variable, own_stop, step, initial, lambda *x: _inlined(copier, b, loop.regions[0], x), usual_stop=usual
        )
        copier.new.update(zip(loop.results, sums, strict=True))

        def leave_sums() -> None:
            for buffer, total in zip(self.partials, sums, strict=True):
                padded = b.view(total, _padded(total), expr.positions(len(total.shape)), _is_real(total))
                b.store(buffer, padded, _offset(buffer, shares.slot(sharer, tile), expr.positions(len(total.shape))))

        is_whole = 0 if shares.tiles == shares.streamed and self.is_every_tile_cut() else expr.equal(length, longest)
        self.branch(is_whole, lambda: self.copy(copier, after), leave_sums)

    def initial(self, value: Node, start: Index) -> Node:
        """What a sum starts from: only the segment with the tile's first trip counts the loop's own start."""
        if value.op is ops.CONSTANT and value.attrs["value"] == 0:
            return value
        return self.b.apply(ops.WHERE, self.b.number(expr.zero(start), bool_, value.shape), value, 0)

    # The second kernel

    def finish_cut_tiles(self) -> None:
        shares, facts, results = self.shares, self.context.facts, self.found.loop.results
        parts = expr.cdiv(shares.sharers, expr.maximum(shares.streamed, 1))
        largest = max(results, key=lambda total: prod(total.sizes))
        classes = (n for n in _PARTS_AT_ONCE if facts.prefers(expr.at_most(parts, n), f"a tile has at most {n} parts"))
        at_once = next(classes, _PARTS_AT_ONCE[-1])
        budget = min(max(_ADDED_AT_ONCE // at_once, _SMALLEST_SUBTILE), _LARGEST_SUBTILE)
        subtiles = Subtiles(largest, _separable(self.grid, self.found, self.context), budget, self.variable)
        at_once, copier = max(min(at_once, _ADDED_AT_ONCE // subtiles.elements), 1), ExpressionRewriter(subtiles.change)

        def finish(tile: Var, first: Index, count: Index) -> None:
            for buffer, total in zip(self.partials, results, strict=True):
                like, starts = total.map_expressions(subtiles.change), subtiles.starts(total)
                copier.new[total] = self.added_up(buffer, like, starts, shares.slot(first, tile), count, at_once)
            self.copy(copier, self.found.epilogue())

        def body(tile: Var, *_: Var) -> None:
            self.enter(tile)
            first, count = (self.named(x, shares.sharers) for x in shares.owners(tile))
            is_cut = 1 if self.is_every_tile_cut() else expr.less(1, count)
            is_there = [expr.less(0, size) for size in subtiles.sizes.values()]
            self.branch(expr.all_of([is_cut, *is_there]), lambda: finish(tile, first, count))

        self.kernel([(self.variable(), shares.streamed, 1), *reversed(subtiles.within.values())], body)

    def added_up(
        self, buffer: Buffer, like: Node, starts: Sequence[Index], slot: Index, count: Index, at_once: int
    ) -> Node:
        b, rank, part = self.b, len(like.shape), self.variable()
        index = [start + at for start, at in zip(starts, expr.positions(rank + 1)[1:], strict=True)]
        offset = _offset(buffer, slot + part + expr.position(0), index)
        addition = b.record([parameter(like.dtype) for _ in range(2)], lambda x, y: [b.apply(ops.ADD, x, y)])

        def trip(total: Node) -> list[Node]:
            parts = b.load(buffer, (expr.minimum(at_once, count - part), *total.shape), offset)
            return [b.apply(ops.ADD, total, b.reduce([parts], (0,), addition, (0,))[0])]

        (total,) = b.loop(part, count, at_once, [b.constant(0, like.dtype, _padded(like))], trip)
        return b.view(total, like.shape, expr.positions(rank))


def _inlined(copier: ExpressionRewriter, into: Builder, region: Region, arguments: Sequence[Node]) -> Sequence[Node]:
    copier.region = into.region
    return copier.inline(region, arguments)


def _padded(tile: Node) -> Shape:
    """Partial sums have whole rows, which move as vectors whatever the array's width."""
    return *tile.shape[:-1], *tile.sizes[-1:]


def _is_real(tile: Node) -> Index:
    return expr.less(expr.position(len(tile.shape) - 1), tile.shape[-1]) if tile.shape else 1


def _offset(buffer: Buffer, slot: Index, index: Sequence[Index]) -> Index:
    return expr.total(at * stride for at, stride in zip((slot, *index), contiguous_strides(buffer.shape), strict=True))
