"""Keeping a ragged edge from slowing the tiles that are whole."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from rocroller.ir import expr, ops
from rocroller.ir.builder import ExpressionRewriter, Rewriter
from rocroller.ir.dtypes import bool_
from rocroller.ir.expr import Call, Expr, Index
from rocroller.ir.nodes import Node, Program, Region, parameters_like
from rocroller.passes.accesses import Indices, contiguous_axis
from rocroller.passes.context import Context
from rocroller.passes.grids import map_kernels

_FEWEST_ELEMENTS = 256  # of an access that is worth a second copy of the code


def separate_edges(program: Program, context: Context) -> Program:
    """Where only an axis's length keeps accesses from being vectors, give whole tiles a branch of their own."""

    def separate(grid: Node, indices: Indices) -> Node:
        separator = _Separator(indices)
        nodes = list(grid.regions[0].walk())
        if any(node.op is ops.DOT for node in nodes):
            return grid
        separator.sizes = [size for node in nodes if (size := separator.obstacle(node)) is not None]
        return separator.rule(grid) if separator.sizes else grid

    return map_kernels(program, context, separate)


def _whole(size: Index) -> Index:
    return int(expr.highest(size))


class _Separator(Rewriter):
    def __init__(self, indices: Indices) -> None:
        super().__init__()
        self.indices = indices
        self.sizes: list[Expr] = []
        # What each variable stays below, and so does the remainder of each loop.
        self.limits: dict[Index, Index] = {variable: stop for variable, (stop, _) in indices.ranges.items()}
        loops = [node.attrs for node in indices.nodes if node.op is ops.LOOP]
        self.limits |= {loop["stop"] - loop["variable"]: loop["stop"] + 1 for loop in loops}

    def obstacle(self, node: Node) -> Expr | None:
        if node.op not in (ops.LOAD, ops.STORE) or prod(node.sizes) < _FEWEST_ELEMENTS:
            return None
        axis = contiguous_axis(node.attrs["offset"], node.shape)
        if axis is None or self.indices.facts.is_host(size := node.shape[axis]) or self.indices.widest(node, axis) > 1:
            return None
        whole = node.copy(shape=(*node.shape[:axis], _whole(size), *node.shape[axis + 1 :]))
        would_gain = self.indices.widest(whole, axis) > 1 and not self.is_never_whole(size)
        return size if isinstance(size, Expr) and would_gain else None

    def is_never_whole(self, size: Index) -> bool:
        """As in a loop that is shorter than its step, or a tile with room for more earlier totals than there are."""
        bounds = size.args if type(size) is Call and size.function == "min" else ()
        return any(x in self.limits and self.indices.is_below(self.limits[x], _whole(size) + 1) for x in bounds)

    def rule(self, node: Node) -> Node:
        node = self.keep(node)
        if node.op is not ops.GRID and node.op is not ops.LOOP:
            return node
        region = node.regions[0]
        inner = {variable for x in region.walk() for variable in x.bound_variables}
        own = {size for size in self.sizes if size.free.isdisjoint(inner) and size.free & set(node.bound_variables)}
        if own:
            node.regions = (self.record(region.params, lambda *_: self.branch(region, own)),)
        return node

    def branch(self, region: Region, sizes: set[Expr]) -> Sequence[Node]:
        def as_whole(x: Any) -> Any:
            return _whole(x) if x in sizes else x

        ragged = Region((), region.body, region.yields)
        whole = _Shapes(as_whole).rewrite_region(ragged)
        is_whole = self.number(expr.all_of(expr.less(_whole(size) - 1, size) for size in sizes), bool_)
        return self.nest(ops.BRANCH, [is_whole], [whole, ragged], parameters_like(region.yields))


class _Shapes(ExpressionRewriter):
    """Views the tiles that come from outside at their new shapes."""

    def rule(self, node: Node) -> Node | Sequence[Node] | None:
        shapes = [tuple(map(self.change, arg.shape)) for arg in node.args]
        args = [self.view(x, shape, expr.positions(len(shape))) for x, shape in zip(node.args, shapes, strict=True)]
        return super().rule(node.copy(args=tuple(args)))
