"""Statements on whole arrays whose shapes only the device knows, such as `x[:count].sum()`.

The host sizes launches and temporaries, so each such size becomes its bound, and the excess is masked."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rocroller.frontend.state import refusal
from rocroller.ir import dtypes, expr, ops
from rocroller.ir.builder import Rewriter
from rocroller.ir.expr import Index
from rocroller.ir.nodes import Node, Region, Shape


def pad_to_bounds(body: Region, bounds: Mapping[Index, Index | None]) -> Region:
    """`bounds` has a host value for each of those sizes, or None where there is none."""
    return _Padder(bounds).rewrite_region(body)


class _Padder(Rewriter):
    def __init__(self, bounds: Mapping[Index, Index | None]) -> None:
        super().__init__()
        self.bounds = bounds
        self.true_shapes: list[Shape] = []  # of the operands of the node at hand

    def padded(self, shape: Shape) -> Shape:
        return tuple(size if (bound := self.bounds.get(size)) is None else bound for size in shape)

    def inside(self, shape: Shape, axes: Sequence[int]) -> Index:
        padded = [axis for axis in axes if self.bounds.get(shape[axis]) is not None]
        return expr.all_of(expr.less(expr.position(axis), shape[axis]) for axis in padded)

    def define(self, old: Node) -> Node:
        return old.copy(shape=self.padded(old.shape)) if old.shape else old

    def visit(self, old: Node) -> None:
        self.true_shapes = [arg.shape for arg in old.args]
        if old.op is ops.GRID:  # its tiles use no value from outside but through memory
            self.add(old)
        else:
            super().visit(old)

    def filled(self, node: Node, place: int, axes: Sequence[int], filler: Any) -> Node:
        """An operand, with a filler past its true end along the axes."""
        x, shape = node.args[place], self.true_shapes[place]
        inside = self.inside(shape, axes)
        if any(self.bounds.get(size, 0) is None for size in shape) or (inside != 1 and filler is None):
            raise refusal(
                "Outside a grid, this needs sizes that the host knows, or for NumPy's own functions can bound.",
                "loop over `rr.tiles` inside a grid",
                node.line,
            )
        if inside == 1:
            return x
        wide = self.cast(x, dtypes.float32) if x.dtype in dtypes.NARROW_FLOATS else x
        return self.cast(self.apply(ops.WHERE, self.number(inside, dtypes.bool_, x.shape), wide, filler), x.dtype)

    def rule(self, node: Node) -> Node:
        args, attrs, rank = node.args, node.attrs, len(node.shape)
        if node.op is ops.REDUCE or node.op is ops.SCAN:
            fillers = attrs["identity"] or [None] * len(args)
            args = tuple(self.filled(node, place, attrs.get("axes", ()), e) for place, e in enumerate(fillers))
        elif node.op is ops.DOT:
            args = self.filled(node, 0, [rank - 1], 0), self.filled(node, 1, [rank - 2], 0), args[2]
        elif "when" in attrs:
            attrs = attrs | {"when": expr.all_of([attrs["when"], self.inside(node.shape, range(rank))])}
        return self.keep(node.copy(args=args, attrs=attrs, shape=self.padded(node.shape)))
