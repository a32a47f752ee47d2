"""The part of a lane program that a producer wave can run by itself, ahead of the waves that compute."""

from __future__ import annotations

from dataclasses import replace

from rocroller.ir import ops
from rocroller.ir.nodes import Node, Region
from rocroller.ir.plan import Launch

_BOUND_TO_A_LANE = (ops.WORKITEM_ID, ops.MMA, ops.SHUFFLE, ops.SHUFFLE_XOR)


def computing_part(kernel: Node) -> Launch:
    """A KERNEL's launch, without the producers."""
    launch: Launch = kernel.attrs["launch"]
    return replace(launch, workgroup=launch.workgroup - kernel.attrs.get("producers", 0))


def signal_counts(signals: Node, waves: int) -> dict[int, int]:
    """The arrivals that flip each of a SIGNALS node's, where so many waves read the stages."""
    return dict.fromkeys(signals.attrs["of_copies"], 1) | dict.fromkeys(signals.attrs["of_waves"], waves)


def is_producers(node: Node) -> bool:
    """Whether it starts a copy, or waits for the room that one needs."""
    return node.op is ops.BULK_LOAD or (node.op is ops.AWAIT_SIGNAL and len(node.args) > 2)


def producer_part(body: Region) -> Region | None:
    """The copies, and the opening of their signals, with all that they need. None if that takes other waves' work."""
    needed = {x for x in body.walk() if is_producers(x) or (x.op is ops.SIGNALS and x.attrs["is_opening"])}
    duties, count = set(needed), 0
    while count < len(needed):  # a loop's end may need more of its start
        count, part = len(needed), _sliced(body, needed)
    return part if duties and all(node in duties or _is_independent(node) for node in part.walk()) else None


def _is_independent(node: Node) -> bool:
    if node.op is ops.GLOBAL_LOAD:
        return bool(node.attrs.get("is_constant"))
    return bool(node.regions) or (node.op.effect is ops.Effect.PURE and node.op not in _BOUND_TO_A_LANE)


def _sliced(region: Region, needed: set[Node]) -> Region:
    kept = []
    for node in reversed(region.body):
        if node.regions and not needed.isdisjoint((*node.results, *(x for r in node.regions for x in r.walk()))):
            node = _sliced_control(node, needed)
        elif node not in needed:
            continue
        needed.update(node.args)
        kept.append(node)
    return Region(body=kept[::-1])


def _sliced_control(node: Node, needed: set[Node]) -> Node:
    """A WHILE's operands and yields begin with its condition, as a BRANCH's operands do."""
    params, skipped = node.regions[0].params, int(node.op is ops.WHILE)
    places = [at for at, result in enumerate(node.results) if not needed.isdisjoint((result, *params[at : at + 1]))]

    def picked(values: tuple[Node, ...], first: int = 0) -> tuple[Node, ...]:
        return *values[:first], *(values[first + at] for at in places if values[first:])

    regions = []
    for region in node.regions:
        needed.update(yields := picked(region.yields, skipped))
        regions.append(Region(picked(region.params), _sliced(region, needed).body, yields))
    return node.copy(args=picked(node.args, 1), regions=tuple(regions), results=picked(node.results))
