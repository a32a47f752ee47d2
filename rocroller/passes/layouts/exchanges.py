"""The steps by which a reduction or a scan combines the elements along some axes: one for each digit of the layout."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import gcd
from typing import Literal, NamedTuple

from rocroller.ir import ops
from rocroller.ir.layouts import Layout
from rocroller.ir.nodes import Node

_FEW = 4  # values that each thread may as well fetch all of


class Step(NamedTuple):
    """Combines the values whose slot's or thread's number differs in one digit."""

    among: Literal["slots", "lanes", "threads"]  # lanes swap by shuffles, and threads through shared memory
    axis: int
    stride: int  # of the digit, along the axis
    size: int
    place: int = 0  # of the digit, in a thread's number
    by_lanes: bool = False  # each lane fetches one of the values, which the next steps combine


def _digits(layout: Layout, axes: Sequence[int], wave: int, workgroup: int) -> Iterator[Step]:
    for axis, size, stride in layout.slots:
        if axis is not None and axis in axes:
            yield Step("slots", axis, stride, size)
    place = 1
    for axis, size, stride in layout.threads:
        if axis is not None and axis in axes:
            shuffled = gcd(size, wave // place) if wave % place == 0 else 1
            for bit in range(shuffled.bit_length() - 1):
                yield Step("lanes", axis, stride << bit, 2, place << bit)
            local = max(min(size, workgroup // place), 1)  # the rest is in other workgroups of a cluster
            for low, high in ((shuffled, local), (local, size)):
                if high > low:
                    yield Step("threads", axis, stride * low, high // low, place * low)
        place *= size


def is_ordered(node: Node) -> bool:
    return node.op is ops.SCAN or node.attrs["identity"] is None


def steps_of(node: Node, layout: Layout, wave: int, workgroup: int) -> list[Step]:
    """Where the order is free, cheap steps go first, and adjacent slots meet last of those; else neighbours first."""
    steps = list(
        _digits(layout, node.attrs["axes"] if node.op is ops.REDUCE else [node.attrs["axis"]], wave, workgroup)
    )
    if is_ordered(node):
        return sorted(steps, key=lambda step: (-step.axis, step.stride))
    shuffles = {step.place: step for step in steps if step.among == "lanes"}
    planned = [step for step in steps if step.among == "slots"][::-1] + list(shuffles.values())
    for step in steps:
        if step.among == "threads":
            places = [1 << bit for bit in range(step.size.bit_length() - 1)]
            by_lanes = step.size > _FEW and step.size.bit_count() == 1 and shuffles.keys() >= set(places)
            planned += [step._replace(by_lanes=True), *map(shuffles.__getitem__, places)] if by_lanes else [step]
    return planned


def scratch_bytes(node: Node, layout: Layout, wave: int, workgroup: int) -> int:
    """Every exchange through shared memory has room of its own, so one barrier serves it."""
    words = sum(max(arg.dtype.itemsize // 4, 1) for arg in node.args) + (node.attrs["identity"] is None)
    values, total = layout.slot_count, 0
    for step in steps_of(node, layout, wave, workgroup):
        if step.among == "slots":
            values //= step.size
        elif step.among == "threads":
            total += 4 * words * values * workgroup
    return total
