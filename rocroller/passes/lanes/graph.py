"""Building a lane program in which pure values float.

A pure value is made once, folded if it can be, and placed only when something needs it: just before that, in the
outermost loop that has its operands. So no arithmetic is dead or repeated, and no loop holds an invariant."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from rocroller.ir import ops
from rocroller.ir.builder import Builder
from rocroller.ir.dtypes import DType, bool_
from rocroller.ir.nodes import NO_ATTRIBUTES, Node, Region, Shape
from rocroller.ir.ops import Effect, Op
from rocroller.ir.target import Target
from rocroller.passes.expansions import lower_elementwise
from rocroller.passes.lanes.folding import fold

_KEEP_THEIR_PLACE = (ops.MMA,)  # their order decides how long operands stay in registers
# A shared load may wait until after these.
_PASSED_BY_READS = (ops.MMA, ops.GLOBAL_LOAD, ops.GLOBAL_STORE, ops.GLOBAL_TO_SHARED)


def forget_after(table: dict[Any, Any], count: int) -> None:
    """Drop what a table has learned since it had this many entries."""
    while len(table) > count:
        table.popitem()


class LaneBuilder(Builder):
    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target
        self._open = [self.region]
        self._floor = 0  # the innermost branch: nothing is hoisted out of it
        self._depths: dict[Node, int] = {}
        self._placed: set[Node] = set()
        self._known: dict[Hashable, Node] = {}
        self._reads: list[Node] = []

    def depth(self, node: Node) -> int:
        """How many loops and branches enclose the value."""
        return self._depths[node]

    def pure(
        self, op: Op, args: tuple[Node, ...], dtype: DType, shape: Shape = (), attrs: dict[str, Any] = NO_ATTRIBUTES
    ) -> Node:
        if op is ops.CONSTANT:
            key: Hashable = repr(attrs["value"]), dtype  # -0.0 is not 0.0
        else:
            key = op, args, dtype, *attrs.values()
        node = self._known.get(key)
        if node is None:
            node = fold(self, op, args, dtype, attrs)
            if node is None:
                node = Node(op, args, dtype, shape, attrs, self.line)
                self._depths[node] = max([self._floor, *map(self._depths.__getitem__, args)]) if args else 0
            self._known[key] = node
        return node

    def compute(self, op: Op, *args: Node, dtype: DType | None = None) -> Node:
        """Any elementwise operation, whether or not the target has it."""
        if op is ops.CAST and args[0].dtype == dtype:
            return args[0]
        if dtype is None:
            assert op.result_type is not None
            dtype = op.result_type([arg.dtype for arg in args])
        if (op, args[-1].dtype) in self.target.primitives:
            return self.pure(op, args, dtype)
        if op is ops.WHERE and (chosen := fold(self, op, args, dtype, NO_ATTRIBUTES)):
            return chosen
        return lower_elementwise(self, op, args, dtype, self.target)

    def add(self, node: Node) -> Node:
        op = node.op
        if op.effect is Effect.PURE and op not in _KEEP_THEIR_PLACE:
            return self.pure(op, node.args, node.dtype, node.shape, node.attrs)
        depth = self._depths[node] = len(self._open) - 1
        if op is ops.SHARED_LOAD:
            self._reads.append(node)
            return node
        if op not in _PASSED_BY_READS:
            self._place_reads()
        self._place([node])
        self._define(node.results, depth)
        return node

    def record(self, params: Sequence[Node], body: Callable[..., Sequence[Node] | None], hoists: bool = True) -> Region:
        self._place_reads()
        floor, known, region = self._floor, len(self._known), Region(tuple(params))
        self._open.append(region)
        self._floor = floor if hoists else len(self._open) - 1
        self._define(params, len(self._open) - 1)
        region.yields = tuple(body(*params) or ())
        self._place(region.yields)
        self._place_reads()
        self._open.pop()
        self._floor = floor
        if not hoists:
            forget_after(self._known, known)
        return region

    def pinned(self, value: Node) -> Node:
        """Place a pure value here, rather than where it is first needed."""
        self._place([value])
        return value

    def flag(self, value: bool) -> Node:
        return self.constant(value, bool_)

    def _define(self, values: Sequence[Node], depth: int) -> None:
        self._depths.update(dict.fromkeys(values, depth))
        self._placed.update(values)

    def _place_reads(self) -> None:
        self._place(self._reads)
        self._reads.clear()

    def _place(self, values: Sequence[Node]) -> None:
        placed, pending = self._placed, list(reversed(values))
        while pending:
            node = pending[-1]
            waiting = [arg for arg in node.args if arg not in placed]
            if waiting:
                pending += reversed(waiting)
            elif pending.pop() not in placed:
                placed.add(node)
                self._open[self._depths[node]].body.append(node)
