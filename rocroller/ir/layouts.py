"""Where a tile's elements live: spread over lanes' registers, or arranged in shared memory."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np

from rocroller.ir.coordinates import CoordinateGraph, Edge, Merge, Split, Xor, axis_names
from rocroller.ir.dtypes import Array


class Digit(NamedTuple):
    """A digit of a slot's or a thread's number, which counts `stride` elements along an axis.

    With no axis, the threads that differ in it hold the same elements."""

    axis: int | None
    size: int
    stride: int = 0


def _merged(digits: Iterable[Digit]) -> tuple[Digit, ...]:
    """The same numbering in the fewest digits, so that equal layouts compare equal."""
    merged: list[Digit] = []
    for digit in digits:
        if merged and merged[-1].axis == digit.axis and merged[-1].size * merged[-1].stride == digit.stride:
            merged[-1] = Digit(digit.axis, merged[-1].size * digit.size, merged[-1].stride)
        elif digit.size > 1:
            merged.append(digit)
    return tuple(merged)


@dataclass(frozen=True)
class Layout:
    """Which element each thread holds in each of its slots. Digits are listed fastest first.

    It is the normal form of a coordinate graph that splits "slot" and "thread" and merges the digits into axes. Its
    shape is the padded one. Make one with `Layout.of`."""

    rank: int
    slots: tuple[Digit, ...]
    threads: tuple[Digit, ...]

    @staticmethod
    def of(rank: int, slots: Iterable[Digit], threads: Iterable[Digit]) -> Layout:
        return Layout(rank, _merged(slots), _merged(threads))

    def __repr__(self) -> str:
        def spell(digits: tuple[Digit, ...]) -> str:
            return " ".join(f"{d.size}" + ("*" if d.axis is None else f"@{d.axis}:{d.stride}") for d in digits)

        return f"slots({spell(self.slots)}) threads({spell(self.threads)})"

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(prod(d.size for d in self.slots + self.threads if d.axis == axis) for axis in range(self.rank))

    @cached_property
    def slot_count(self) -> int:
        return prod(digit.size for digit in self.slots)

    @cached_property
    def thread_count(self) -> int:
        return prod(digit.size for digit in self.threads)

    @cached_property
    def graph(self) -> CoordinateGraph:
        edges: list[Edge] = []
        named: dict[str, Digit] = {}
        for source, digits in (("slot", self.slots), ("thread", self.threads)):
            names = tuple(f"{source}{place}" for place in range(len(digits)))
            edges.append(Split((source,), names, tuple(digit.size for digit in digits)))
            named.update(zip(names, digits, strict=True))
        for axis, result in enumerate(axis_names(self.rank)):
            along = {name: digit.stride for name, digit in named.items() if digit.axis == axis}
            edges.append(Merge(tuple(along), (result,), tuple(along.values())))
        return CoordinateGraph(tuple(edges), axis_names(self.rank))

    def element(self, thread: Any, slot: Any) -> tuple[Any, ...]:
        return self.graph({"thread": thread, "slot": slot})

    @cached_property
    def offsets(self) -> list[tuple[int, ...]]:
        """For each slot, how far its element is from that of the same thread's first slot."""
        offsets = [(0,) * self.rank]
        for axis, size, stride in self.slots:
            assert axis is not None
            offsets = [(*o[:axis], o[axis] + i * stride, *o[axis + 1 :]) for i in range(size) for o in offsets]
        return offsets

    @cached_property
    def slot_at(self) -> dict[tuple[int, ...], int]:
        return {offset: slot for slot, offset in enumerate(self.offsets)}

    @cached_property
    def table(self) -> tuple[Array, ...]:
        """For each axis, the elements' indices by thread and slot."""
        shape = self.thread_count, self.slot_count
        indices = self.element(np.arange(shape[0])[:, None], np.arange(shape[1]))
        return tuple(np.broadcast_to(index, shape) for index in indices)

    def run(self, axis: int, across_threads: int = 1) -> int:
        """How many adjacent elements along an axis one thread holds, or the first few threads with one run each."""
        neighbours, covered, length = [], 1, 1
        for digit in self.threads:
            neighbours.append(digit._replace(size=min(digit.size, max(across_threads // covered, 1))))
            covered *= digit.size
        for digits in (self.slots, neighbours):
            for digit in sorted(digits, key=lambda digit: digit.stride):
                if digit.axis == axis and digit.stride == length:
                    length *= digit.size
        return length

    def runs(self, axis: int, length: int) -> list[list[int]]:
        """The slots, in groups of `length` adjacent elements along an axis."""
        if length == 1:
            return [[slot] for slot in range(self.slot_count)]
        firsts = [offset for offset in self.offsets if offset[axis] % length == 0]
        return [[self.slot_at[(*o[:axis], o[axis] + i, *o[axis + 1 :])] for i in range(length)] for o in firsts]

    def rescaled(self, axis: int, up: int, down: int) -> Layout | None:
        """The layout of a tile with `up` elements along an axis for every `down` of this one's, each beside those.

        If `up` is 1, those may lie in several threads, which then hold copies."""
        if self.run(axis) % down == 0:
            unit = [] if any(d.axis == axis and d.stride == 1 for d in self.slots) else [Digit(axis, 1, 1)]

            def moved(d: Digit, is_slot: bool) -> Digit:
                if d.axis != axis:
                    return d
                return (
                    Digit(axis, d.size * up // down, 1)
                    if is_slot and d.stride == 1
                    else Digit(axis, d.size, d.stride * up // down)
                )

            if all(d.size % down == 0 for d in self.slots if d.axis == axis and d.stride == 1):
                slots = [moved(d, True) for d in (*unit, *self.slots)]
                return Layout.of(self.rank, slots, [moved(d, False) for d in self.threads])
        split = self.split(axis, down) if up == 1 else None
        return split and split.with_axes([n for n in range(self.rank + 1) if n != axis + 1])

    def split(self, axis: int, length: int) -> Layout | None:
        """The layout of the tile with an axis made into two, of which the second has this length."""

        def parts(d: Digit) -> list[Digit]:
            if d.axis != axis:
                return [d._replace(axis=d.axis + 1) if d.axis is not None and d.axis > axis else d]
            below = min(max(length // d.stride, 1), d.size)
            return [Digit(axis + 1, below, d.stride), Digit(axis, d.size // below, d.stride * below // length)]

        split = Layout.of(
            self.rank + 1, *[[x for d in digits for x in parts(d)] for digits in (self.slots, self.threads)]
        )
        whole, rest = divmod(self.shape[axis], length)
        return split if not rest and split.shape[axis : axis + 2] == (whole, length) and split.is_dense else None

    def merged(self, axis: int) -> Layout:
        """The reverse of `split`."""

        def moved(d: Digit) -> Digit:
            if d.axis == axis:
                return d._replace(stride=d.stride * self.shape[axis + 1])
            return d._replace(axis=d.axis - 1) if d.axis is not None and d.axis > axis else d

        return Layout.of(self.rank - 1, map(moved, self.slots), map(moved, self.threads))

    @property
    def is_dense(self) -> bool:
        """Whether the digits of each axis count through it with no gap and no overlap."""
        covered = [1] * self.rank
        for axis, size, stride in sorted(self.slots + self.threads, key=lambda digit: digit.stride):
            if axis is not None:
                covered[axis] *= size if stride == covered[axis] else 0
        return all(covered)

    def with_axes(self, sources: Sequence[int | None]) -> Layout:
        """The layout of a tile whose axis i is this one's `sources[i]`, or is new and of size 1.

        Threads that differed only along a dropped axis now hold copies."""
        moved = {source: axis for axis, source in enumerate(sources) if source is not None}
        slots = [d._replace(axis=moved[d.axis]) for d in self.slots if d.axis in moved]
        threads = [d._replace(axis=moved[d.axis]) if d.axis in moved else Digit(None, d.size) for d in self.threads]
        return Layout.of(len(sources), slots, threads)


@dataclass(frozen=True)
class Arrangement:
    """A tile in shared memory: rows along the first axis of `order`, cut into chunks that a swizzle permutes.

    The place of a chunk in row r is xored with r // period % phases, for each of the periods. A swizzled tile is
    stored in panels, each of them `phases` chunks wide. Where that is only half of the banks, a row can change to the
    other half too: its place is xored with r // swap % 2."""

    shape: tuple[int, ...]
    order: tuple[int, ...]  # the axes, fastest first
    chunk: int = 1
    phases: int = 1
    periods: tuple[int, ...] = ()
    swap: int = 0  # even, or 0 for none

    def __repr__(self) -> str:
        swizzle = f" xor({self.chunk}x{self.phases} by {list(self.periods)})" if self.periods else ""
        return f"{list(self.shape)} order{list(self.order)}{swizzle}{f' swap({self.swap})' * bool(self.swap)}"

    @property
    def span(self) -> int:
        return self.chunk * self.phases

    @cached_property
    def _swizzle(self) -> CoordinateGraph:
        """From a row and an index along it to the offset, in elements."""
        length, span = self.shape[self.order[0]] if self.shape else 1, self.span
        if not self.periods:
            return CoordinateGraph((Merge(("along", "row"), ("offset",), (1, length)),), ("offset",))
        edges: list[Edge] = [Split(("along",), ("item", "place0", "panel"), (self.chunk, self.phases, length // span))]
        for n, period in enumerate(self.periods):
            edges.append(Split(("row",), (f"repeat{n}", f"phase{n}", f"cycle{n}"), (period, self.phases, 1)))
            edges.append(Xor((f"place{n}", f"phase{n}"), (f"place{n + 1}",)))
        if self.swap:
            edges += Split(("row",), ("near", "side", "far"), (self.swap, 2, 1)), Xor(("row", "side"), ("swapped",))
        digits = "item", f"place{len(self.periods)}", "swapped" if self.swap else "row", "panel"
        edges.append(Merge(digits, ("offset",), (1, self.chunk, span, self.size // length * span)))
        return CoordinateGraph(tuple(edges), ("offset",))

    @cached_property
    def graph(self) -> CoordinateGraph:
        """From the axes to the offset, in elements."""
        names = tuple(axis_names(len(self.shape))[axis] for axis in self.order)
        sizes = [self.shape[axis] for axis in self.order[1:]]
        along = Merge(names[:1], ("along",), (1,) * len(names[:1]))
        row = Merge(names[1:], ("row",), tuple(prod(sizes[:i]) for i in range(len(sizes))))
        return CoordinateGraph((along, row), ("along", "row")).then(self._swizzle)

    def offset(self, index: Sequence[Any]) -> Any:
        return self.graph(dict(zip(axis_names(len(self.shape)), index, strict=True)))[0]

    def element_at(self, offset: Any) -> list[Any]:
        """The reverse of `offset`. Past the end it gives an index that is outside the shape."""
        length = self.shape[self.order[0]]
        along, row = offset % length, offset // length
        if self.periods:
            rows, place = self.size // length, offset // self.chunk % self.phases
            row = offset // self.span % rows
            row = row ^ row // self.swap % 2 if self.swap else row
            for period in self.periods:
                place ^= row // period % self.phases
            along = offset % self.chunk + place * self.chunk + offset // (self.span * rows) * self.span
        names = tuple(axis_names(len(self.shape))[axis] for axis in self.order)
        split = Split(("row",), names[1:], tuple(self.shape[axis] for axis in self.order[1:]))
        return list(CoordinateGraph((split,), axis_names(len(self.shape)))({"row": row, names[0]: along}))

    def swizzled(self, offset: Any) -> Any:
        """Where the swizzle moves the element that would otherwise be at this offset."""
        row, along = divmod(offset, self.shape[self.order[0]])
        return self._swizzle({"along": along, "row": row})[0]

    @property
    def size(self) -> int:
        return prod(self.shape)
