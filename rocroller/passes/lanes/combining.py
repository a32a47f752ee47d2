"""Reductions and scans, one digit of the layout at a time: within a lane, by shuffles, then through shared memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rocroller.ir import expr, ops
from rocroller.ir.dtypes import FLOATS, bool_
from rocroller.ir.expr import Index
from rocroller.ir.layouts import Layout
from rocroller.ir.nodes import Node
from rocroller.passes.lanes.folding import constant_of
from rocroller.passes.lanes.memory import MemoryLowering, Tile
from rocroller.passes.lanes.words import shuffled
from rocroller.passes.layouts.assign import is_zero_past_end
from rocroller.passes.layouts.choice import kept_axes
from rocroller.passes.layouts.exchanges import Step, is_ordered, steps_of

Offset = tuple[int, ...]


class Item(NamedTuple):
    """What some elements combine to. Where there is no identity, `exists` says whether there were any."""

    exists: Node
    values: tuple[Node, ...]


class Combiner:
    """With `copies_meet`, the threads that hold one result must agree in every bit, a NaN's included."""

    def __init__(
        self, node: Node, layout: Layout, memory: MemoryLowering, function: Callable[[Tile], Tile], copies_meet: bool
    ) -> None:
        self.node, self.layout, self.memory, self.function = node, layout, memory, function
        self.keeps_order = is_ordered(node) or (copies_meet and node.args[0].dtype in FLOATS)
        self.b, self.index = memory.b, memory.index
        self.steps = steps_of(node, layout, memory.target.wave, memory.index.team.workgroup)
        self.address = node.attrs.get("address", 0)

    # Items

    def choose(self, condition: Node, if_true: Sequence[Node], if_false: Sequence[Node]) -> tuple[Node, ...]:
        return tuple(self.b.compute(ops.WHERE, condition, *pair) for pair in zip(if_true, if_false, strict=True))

    def only_where(self, condition: Node, item: Item) -> Item:
        identity = self.node.attrs["identity"]
        if identity is None:
            return Item(self.b.pure(ops.AND, (item.exists, condition), bool_), item.values)
        neutral = [self.b.constant(number, value.dtype) for number, value in zip(identity, item.values, strict=True)]
        return Item(item.exists, self.choose(condition, item.values, neutral))

    def combine(self, left: Item, right: Item) -> Item:
        values = tuple(self.function([*left.values, *right.values]))
        if constant_of(left.exists) is True and constant_of(right.exists) is True:
            return Item(left.exists, values)
        values = self.choose(right.exists, self.choose(left.exists, values, right.values), left.values)
        return Item(self.b.pure(ops.OR, (left.exists, right.exists), bool_), values)

    def fold(self, items: Sequence[Item]) -> Item:
        """As a tree, which is both shallower and more accurate than a chain."""
        half = len(items) // 2
        return self.combine(self.fold(items[:half]), self.fold(items[half:])) if half else items[0]

    def fold_by_parity(self, items: Sequence[Item]) -> Item:
        """Even and odd items meet last, so that a target can add two neighbours with one instruction."""
        return self.fold([self.fold(items[first::2]) for first in range(min(len(items), 2))])

    # Steps

    def digit(self, step: Step) -> Index:
        return self.index.thread // step.place % step.size

    def gather(self, step: Step, items: dict[Offset, Item]) -> dict[Offset, list[Item]]:
        """The items that a step combines, in order, under the offset of the first."""
        if step.among == "slots":
            groups = defaultdict(list)
            for offset in sorted(items):
                groups[_first_of(step, offset)].append(items[offset])
            return groups
        if step.among == "lanes":
            return {offset: self.pair(step, item) for offset, item in items.items()}
        first = self.index.thread - self.digit(step) * step.place
        distances = [n * step.place for n in range(step.size)]
        if step.by_lanes:
            first, distances = first + self.index.thread % step.size * step.place, [0]
        flat = [value for item in items.values() for value in (item.exists, *item.values)]
        fetched, self.address = self.memory.exchange(
            flat, self.address, first, distances, step.place >= self.index.team.workgroup
        )
        count = len(flat) // len(items)
        return {
            offset: [Item(tile[n * count], tuple(tile[n * count + 1 : (n + 1) * count])) for tile in fetched]
            for n, offset in enumerate(items)
        }

    def pair(self, step: Step, item: Item) -> list[Item]:
        own = [item.exists, *item.values]
        other = [shuffled(self.b, value, step.place) for value in own]
        sides: list[Sequence[Node]] = [own, other]
        if self.keeps_order:
            is_lower = self.index.value(expr.zero(self.digit(step)), bool_)
            sides = [self.choose(is_lower, own, other), self.choose(is_lower, other, own)]
        return [Item(side[0], tuple(side[1:])) for side in sides]

    # The two operations

    def reduce(self, tiles: Sequence[Tile]) -> list[Tile]:
        node, layout = self.node, self.layout
        is_zero = node.attrs["identity"] == (0,)
        axes = [axis for axis in node.attrs["axes"] if not (is_zero and is_zero_past_end(node.args[0], axis))]
        real = expr.all_of(expr.less(expr.position(axis), node.args[0].shape[axis]) for axis in axes)
        masks = self.memory.masks(real, self.index.frame(layout))
        items = {
            offset: self.only_where(mask, Item(self.b.flag(True), tuple(values)))
            for offset, mask, *values in zip(layout.offsets, masks, *tiles, strict=True)
        }
        for step in self.steps:
            fold = self.fold_by_parity if is_zero and step.among == "slots" else self.fold
            items = {offset: fold(group) for offset, group in self.gather(step, items).items()}
        kept = kept_axes(node)
        by_row = {tuple(offset[axis] for axis in kept): item for offset, item in items.items()}
        rows = [by_row[offset] for offset in layout.with_axes(kept).offsets]
        # Left until they are needed, the results would keep all of their operands in registers.
        return [[self.b.pinned(row.values[place]) for row in rows] for place in range(len(tiles))]

    def scan(self, tiles: Sequence[Tile]) -> list[Tile]:
        """Blocks of elements grow with each step. A thread's slots learn what precedes them only when the next slot
        digit or the end needs it, so a shuffle costs the same however many slots a block has."""
        offsets = self.layout.offsets
        sums = {o: Item(self.b.flag(True), tuple(values)) for o, *values in zip(offsets, *tiles, strict=True)}
        totals, members = dict(sums), {offset: [offset] for offset in offsets}
        before: dict[Offset, Item] = {}

        def settle() -> None:
            for block, item in before.items():
                sums.update({offset: self.combine(item, sums[offset]) for offset in members[block]})
            before.clear()

        for step in self.steps:
            groups = self.gather(step, totals)
            if step.among == "slots":
                settle()
                for block in sorted(totals):
                    if (first := _first_of(step, block)) != block:
                        before[block] = totals[first]
                        totals[first] = self.combine(totals[first], totals.pop(block))
                settle()
                for block in [block for block in members if block not in totals]:
                    members[_first_of(step, block)] += members.pop(block)
                continue
            precedes = [self.index.value(expr.less(n, self.digit(step)), bool_) for n in range(step.size - 1)]
            for block, group in groups.items():
                earlier = self.fold(list(map(self.only_where, precedes, group)))
                before[block] = self.combine(earlier, before[block]) if block in before else earlier
                totals[block] = self.fold(group)
        settle()
        return [[sums[offset].values[place] for offset in offsets] for place in range(len(tiles))]


def _first_of(step: Step, offset: Offset) -> Offset:
    """The offset with a slot's digit set to zero."""
    along = offset[step.axis]
    return *offset[: step.axis], along - along // step.stride % step.size * step.stride, *offset[step.axis + 1 :]
