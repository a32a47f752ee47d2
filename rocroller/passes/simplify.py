"""Tidying: shared subexpressions, views folded away, dead nodes dropped."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from rocroller.ir import dtypes, expr, ops
from rocroller.ir.builder import Rewriter, writes
from rocroller.ir.expr import Index, Var
from rocroller.ir.limits import is_deep
from rocroller.ir.nodes import Buffer, Node, Program, Region, Role
from rocroller.ir.ops import Effect
from rocroller.passes.aliasing import Aliasing
from rocroller.passes.context import Context


def simplify(program: Program, context: Context) -> Program:
    """Merge equal values, fold views into their sources, and reuse what was just loaded or stored."""
    read = {node.attrs["buffer"] for node in program.body.walk() if node.op is ops.LOAD or node.op is ops.ATOMIC}
    unread = {buffer for buffer in program.buffers if buffer.role is Role.TEMPORARY and buffer not in read}
    return drop_dead_nodes(_Simplifier(Aliasing(context.facts), unread).run(program), context)


def through(view: Node, x: Index) -> Index:
    """An expression in the positions of a view's operand, in the positions of the view."""
    index = view.attrs["index"]
    return expr.substitute(x, dict(zip(expr.positions(len(index)), index, strict=True)))  # type: ignore[no-any-return]


def axis_map(view: Node) -> list[int | None] | None:
    """If a view only permutes, adds and drops axes: for each axis of its operand, the axis that it becomes."""
    axes: dict[Index, int] = {at: axis for axis, at in enumerate(expr.positions(len(view.shape)))}
    targets: list[int | None] = []
    for at, size in zip(view.attrs["index"], view.args[0].shape, strict=True):
        if expr.highest(size) <= 1:
            targets.append(None)
        elif at in axes and expr.highest(view.shape[axes[at]]) == expr.highest(size):
            targets.append(axes.pop(at))
        else:
            return None
    return targets


def as_load(tile: Node) -> Node | None:
    """One load that gives a tile, if the tile is only a load with its axes moved."""
    if tile.op is ops.LOAD:
        return tile
    axes = axis_map(tile) if tile.op is ops.VIEW else None
    load = as_load(tile.args[0]) if axes is not None else None
    if axes is None or load is None or load.shape != tuple(1 if axis is None else tile.shape[axis] for axis in axes):
        return None
    moved = {name: through(tile, load.attrs[name]) for name in ("offset", "when")}
    return load.copy(shape=tile.shape, attrs=load.attrs | moved)


def _key(op: ops.Op, node: Node, args: Sequence[Node], dtype: dtypes.DType) -> Hashable:
    attrs = repr(node.attrs["value"]) if op is ops.CONSTANT else tuple(node.attrs.values())  # -0.0 is not 0.0
    return op, tuple(args), dtype, node.shape, attrs, *map(_region_key, node.regions)


def _region_key(region: Region) -> Hashable:
    """Equal for combining functions that do the same."""
    places: dict[Node, Any] = {node: place for place, node in enumerate((*region.params, *region.body))}
    body = [_key(node.op, node, [places.get(arg, arg) for arg in node.args], node.dtype) for node in region.body]
    return *body, *(places.get(value, value) for value in region.yields)


class _Simplifier(Rewriter):
    def __init__(self, aliasing: Aliasing, unread: set[Buffer]) -> None:
        super().__init__()
        self.aliasing, self.unread = aliasing, unread
        self.known: dict[Hashable, Node] = {}
        self.written: list[Buffer] = []
        self.in_memory: dict[Hashable, tuple[Node, int]] = {}  # what a load gave, and after how many writes

    def loaded(self, load: Node) -> Node | None:
        """What it would give now, if that is at hand. Only then is it worth a guard that arguments are apart."""
        value, count = self.in_memory.get(_key(ops.LOAD, load, load.args, load.dtype), (None, 0))
        later, buffer = dict.fromkeys(self.written[count:] if value else ()), load.attrs["buffer"]
        return None if buffer in later or self.aliasing.may_overlap_any(buffer, later) else value

    def rewrite_region(self, region: Region) -> Region:
        count, in_memory, self.in_memory = len(self.known), self.in_memory, {}
        rewritten = super().rewrite_region(region)
        while len(self.known) > count:
            self.known.popitem()
        self.in_memory = in_memory
        return rewritten

    def add(self, node: Node) -> Node:
        if node.op is ops.LOAD:
            value = self.loaded(node) or super().add(node)
            self.in_memory[_key(ops.LOAD, node, node.args, node.dtype)] = value, len(self.written)
            return value
        if node.op.effect is not Effect.PURE or node.op is ops.BIND:
            return super().add(node)
        key = _key(node.op, node, node.args, node.dtype)
        if key not in self.known:
            self.known[key] = super().add(node)
        return self.known[key]

    def rule(self, node: Node) -> Node:
        if node.op is ops.STORE and node.attrs["buffer"] in self.unread:  # as when a called kernel's result is not used
            return node
        if node.op is ops.VIEW:
            return self.fold_view(node)
        if node.op is ops.STORE or node.op is ops.ATOMIC:
            buffer = node.attrs["buffer"]
            self.written.append(buffer)
            if node.op is ops.STORE and len(node.args) == 1 and node.attrs["when"] == 1:
                self.in_memory[_key(ops.LOAD, node, (), buffer.dtype)] = node.args[0], len(self.written)
        return self.keep(node)

    def fold_view(self, view: Node) -> Node:
        source, when = view.args[0], view.attrs["when"]
        if "is_staged" in view.attrs or any(map(is_deep, source.expressions())):
            return self.add(view)
        if source.op is ops.CONSTANT or source.op is ops.NUMBER:
            return self.number(through(view, source.attrs["value"]), view.dtype, view.shape)
        if source.op is ops.VIEW:
            index = [through(view, at) for at in source.attrs["index"]]
            return self.view(
                source.args[0], view.shape, index, expr.all_of([when, through(view, source.attrs["when"])])
            )
        load = source.args[0] if source.op is ops.CAST else source
        if load.op is ops.LOAD and not load.args:
            buffer, offset = load.attrs["buffer"], load.attrs["offset"]
            if (same := as_load(view)) and self.loaded(load) is load:
                tile = self.loaded(same) or self.view(source, view.shape, view.attrs["index"], when)
                self.in_memory[_key(ops.LOAD, same, (), load.dtype)] = tile, len(self.written)
                return tile
            if axis_map(view) is None and self.loaded(load) is load:  # reading again beats moving data between lanes
                when = expr.all_of([when, through(view, load.attrs["when"])])
                return self.cast(self.load(buffer, view.shape, through(view, offset), when), view.dtype)
        return self.view(source, view.shape, view.attrs["index"], when)


def drop_dead_nodes(program: Program, context: Context) -> Program:
    """Drop what no write depends on."""
    return replace(program, body=live_part(program.body))


def live_part(region: Region) -> Region:
    return _live_part(region, set(), set())


def _live_part(region: Region, live: set[Node], variables: set[Var]) -> Region:
    live.update(region.yields)
    kept = []
    for node in reversed(region.body):
        needed = node.attrs["variable"] in variables if node.op is ops.BIND else node in live
        if needed or not live.isdisjoint(node.results) or writes(node):
            if node.regions:
                node = node.copy(regions=tuple(_live_part(inner, live, variables) for inner in node.regions))
            live.update(node.args)
            for x in node.expressions():
                variables |= x.free
            kept.append(node)
    return Region(region.params, kept[::-1], region.yields)


def count_uses(region: Region) -> Counter[Node]:
    uses = Counter(region.yields)
    for node in region.walk():
        uses.update(node.args)
        for inner in node.regions:
            uses.update(inner.yields)
    return uses
