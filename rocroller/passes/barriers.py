"""Barriers, wherever two threads of a workgroup could otherwise meet at one address out of program order."""

from __future__ import annotations

from typing import NamedTuple

from rocroller.ir import expr, ops
from rocroller.ir.nodes import Node, Program, Region, Role
from rocroller.passes.accesses import Indices
from rocroller.passes.aliasing import Aliasing
from rocroller.passes.context import Context
from rocroller.passes.grids import map_kernels
from rocroller.passes.layouts.choice import ACCESSES
from rocroller.passes.shared_memory import storage_of

_ORDERED_BY_THEIR_PASS = (ops.FILL, ops.FETCH, ops.COPY, ops.RELEASE, ops.RECLAIM)
_COMMUTING = frozenset(ops.ATOMIC_KINDS) - {"exchange", "cas"}
_MOST_PENDING = 128  # accesses: each is compared with all the others, so then a barrier is cheaper to compile


class _Shared(NamedTuple):
    start: int
    end: int
    writes: bool

    def meets(self, other: _Shared) -> bool:
        return (self.writes or other.writes) and self.start < other.end and other.start < self.end


class _Global(NamedTuple):
    node: Node
    is_comparable: bool = True  # whether its offset still means what it did


Pending = dict[_Shared | _Global, None]  # the accesses since the last barrier that ordered them


def place_barriers(program: Program, context: Context) -> Program:
    """Order each access after the earlier ones that another thread may have made to the same place."""
    aliasing = Aliasing(context.facts)

    def place(grid: Node, indices: Indices) -> Node:
        return grid.copy(regions=(_Placer(aliasing).region(grid.regions[0], {})[0],))

    return map_kernels(program, context, place)


def _footprint(node: Node, writes: bool) -> _Shared:
    return _Shared(node.attrs["address"], node.attrs["address"] + node.attrs["shared_bytes"], writes)


def _without_shared(pending: Pending) -> Pending:
    return {access: None for access in pending if isinstance(access, _Global)}


class _Placer:
    def __init__(self, aliasing: Aliasing) -> None:
        self.aliasing = aliasing

    def region(self, region: Region, pending: Pending) -> tuple[Region, Pending]:
        body, pending = [], dict(pending)
        for node in region.body:
            if node.op.effect is ops.Effect.NESTED:
                node, pending = self.nested(node, pending)
                body.append(node)
                continue
            if node.op is ops.BARRIER:
                pending = _without_shared(pending)
            copies = [] if node.op in _ORDERED_BY_THEIR_PASS else [x for x in node.args if "arrangement" in x.attrs]
            shared = [_footprint(storage_of(copy), node.op is ops.CLOSE) for copy in copies]
            shared += [_footprint(node, True)] if "address" in node.attrs else []
            is_global = node.op in ACCESSES and node.attrs["buffer"].role is not Role.STATUS
            orders_global = is_global and (
                len(pending) > _MOST_PENDING or any(isinstance(x, _Global) and self.conflict(x, node) for x in pending)
            )
            if orders_global or any(isinstance(x, _Shared) and x.meets(y) for y in shared for x in pending):
                body.append(Node(ops.BARRIER, attrs={"orders_global": orders_global}, line=node.line))
                pending = {} if orders_global else _without_shared(pending)
            if "address" in node.attrs and "arrangement" not in node.attrs:  # it writes, waits and reads by itself
                pending, shared = _without_shared(pending), [_footprint(node, False)]
            pending.update(dict.fromkeys([*shared, _Global(node)] if is_global else shared))
            body.append(node)
        return Region(region.params, body, region.yields), pending

    def nested(self, node: Node, pending: Pending) -> tuple[Node, Pending]:
        if node.op is ops.BRANCH:
            (taken, after_taken), (other, after_other) = (self.region(arm, pending) for arm in node.regions)
            return node.copy(regions=(taken, other)), after_taken | after_other
        entering = pending
        while True:
            body, leaving = self.region(node.regions[0], entering)
            later = {_after_trip(x, node) if isinstance(x, _Global) else x: None for x in leaving}
            if later.keys() <= entering.keys():
                return node.copy(regions=(body,)), pending | later
            entering = entering | later

    def conflict(self, earlier: _Global, node: Node) -> bool:
        other = earlier.node
        if other.op is node.op is ops.LOAD:
            return False
        if other.op is node.op is ops.ATOMIC and other.attrs["kind"] == node.attrs["kind"] in _COMMUTING:
            return False
        if {other.attrs.get("stretch"), node.attrs.get("stretch")} == {"body", "ends"}:
            return False
        a, b = other.attrs["buffer"], node.attrs["buffer"]
        if not self.aliasing.may_overlap(a, b):
            return False
        if "address" in node.attrs or "address" in other.attrs:  # its threads are not those of its layout
            return True
        if node.layout is other.layout is None and ops.LOAD not in (node.op, other.op):
            return False  # thread 0 makes both
        return not (
            earlier.is_comparable
            and other.layout == node.layout
            and not (node.has_copies and ops.LOAD in (node.op, other.op))
            and all(len(x.args) == x.value_count for x in (node, other))
            and self.aliasing.same_elements(a, other.attrs["offset"], b, node.attrs["offset"])
        )


def _after_trip(access: _Global, loop: Node) -> _Global:
    """An access stays comparable if each trip has the same elements, or the next tile of them."""
    node, offset = access.node, access.node.attrs["offset"]
    changed = {
        variable for inner in loop.regions[0].walk() for variable in inner.bound_variables if inner.op is ops.BIND
    }
    is_comparable = access.is_comparable and changed.isdisjoint(expr.free_variables([offset]))
    if loop.op is ops.LOOP and (along := expr.slope(offset, loop.attrs["variable"])) != 0:
        is_comparable &= along is not None and any(
            expr.slope(offset, at) == along and size <= expr.lowest(loop.attrs["step"])
            for at, size in zip(expr.positions(len(node.shape)), node.sizes, strict=True)
        )
    return _Global(node, is_comparable)
