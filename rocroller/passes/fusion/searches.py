"""Finding the place of a tile's greatest or least element."""

from __future__ import annotations

from collections.abc import Sequence

from rocroller.ir import dtypes, expr, ops
from rocroller.ir.builder import Rewriter
from rocroller.ir.nodes import Node, Program, parameter
from rocroller.passes.context import Context


def split_searches(program: Program, context: Context) -> Program:
    """Reduce a tile to its best value, then to the least place that has it.

    Each step of those two takes one instruction, where a step on pairs takes a dozen to settle ties and NaNs."""
    return _Splitter().run(program) if any("best" in node.attrs for node in program.body.walk()) else program


class _Splitter(Rewriter):
    def rule(self, node: Node) -> Node | Sequence[Node]:
        if "best" not in node.attrs:
            return self.keep(node)
        (x, places), axes, (worst, nowhere) = node.args, node.attrs["axes"], node.attrs["identity"]
        best = self.folded(ops.TABLE[node.attrs["best"]], x, axes, worst)
        kept = [at for axis, at in enumerate(expr.positions(len(x.shape))) if axis not in axes]
        is_best = self.apply(ops.EQUAL, x, self.view(best, x.shape, kept))
        if x.dtype in dtypes.FLOATS:
            is_best = self.apply(ops.OR, is_best, self.apply(ops.NOT_EQUAL, x, x))
        return best, self.folded(ops.MINIMUM, self.apply(ops.WHERE, is_best, places, nowhere), axes, nowhere)

    def folded(self, op: ops.Op, x: Node, axes: tuple[int, ...], identity: float) -> Node:
        combine = self.record([parameter(x.dtype), parameter(x.dtype)], lambda a, b: [self.apply(op, a, b)])
        return self.reduce([x], axes, combine, (identity,))[0]
