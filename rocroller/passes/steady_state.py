"""Keeping masks out of the steady state of a loop of products.

It follows pipelining, so the trips that need masks carry on with the same rings, and nothing drains in between."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from rocroller.ir import expr, ops
from rocroller.ir.builder import ExpressionRewriter, Rewriter, substituting
from rocroller.ir.expr import Call, Index, Var
from rocroller.ir.nodes import Node, Program
from rocroller.passes.accesses import Indices
from rocroller.passes.context import Context
from rocroller.passes.grids import map_kernels
from rocroller.passes.loops import is_long

_MASKED_BY_SHAPE = (ops.LOAD, ops.COPY, ops.FILL_PADDING)


def peel_masks(program: Program, context: Context) -> Program:
    """Split a long loop where its masks begin to matter, as at a ragged end or a causal diagonal."""

    class Peeler(Rewriter):
        def rule(self, node: Node) -> Node | Sequence[Node]:
            masks = _masks(node) if node.op is ops.LOOP and "is_unrolled" not in node.attrs else {}
            if not masks or context.shrink or not is_long(node, context.facts):
                return self.keep(node)
            variable, stop, step = (node.attrs[name] for name in ("variable", "stop", "step"))
            steady, rest = stop, Var(f"{variable}_masked", 0)
            for limit in sorted({limit for _, limit in masks.values()}, key=repr):
                steady = expr.minimum(steady, limit)
            done = expr.cdiv(expr.maximum(steady, 0), step) * step

            def unmasked(x: Any) -> Any:
                return masks[x][0] if x in masks else x

            first = _copied(ExpressionRewriter(unmasked), node, self, stop=steady)
            later = node.copy(args=first.results)
            context.notes.append(f"{node.line}: only the last trips apply masks.")
            return _copied(substituting({variable: done + rest}), later, self, variable=rest, stop=stop - done)

    def peel(grid: Node, indices: Indices) -> Node:
        return Peeler().keep(grid) if any(_masks(x) for x in grid.regions[0].walk() if x.op is ops.LOOP) else grid

    return map_kernels(program, context, peel)


def _copied(copier: ExpressionRewriter, loop: Node, into: Rewriter, **attrs: Any) -> Node:
    body, results = copier.rewrite_region(loop.regions[0]), tuple(result.copy() for result in loop.results)
    return into.add(loop.copy(attrs=loop.attrs | attrs, regions=(body,), results=results))


def _masks(loop: Node) -> dict[Any, tuple[Index, Index]]:
    """The sizes and conditions that are constant on early trips: each one's value then, and the variable's limit."""
    body, variable = loop.regions[0].body, loop.attrs["variable"]
    if not isinstance(loop.attrs["step"], int) or not any(node.op is ops.DOT for node in body):
        return {}
    inner = {each for node in loop.regions[0].walk() for each in node.bound_variables}
    masks: dict[Any, tuple[Index, Index]] = {}
    for node in body:
        for x, value, excess in _candidates(node):
            slopes = [expr.slope(excess, at) for at in (variable, *expr.positions(len(node.shape)))]
            if all(type(n) is int for n in slopes) and expr.lowest(slopes[0] or 0) > 0 and inner.isdisjoint(x.free):
                axes = zip(expr.positions(len(node.shape)), node.sizes, slopes[1:], strict=True)
                worst = {at: size - 1 if expr.lowest(slope or 0) > 0 else 0 for at, size, slope in axes}
                limit = expr.cdiv(-expr.substitute(excess, worst | {variable: 0}), slopes[0] or 1)
                masks[x] = value, limit if x not in masks else expr.minimum(limit, masks[x][1])
    return masks


def _candidates(node: Node) -> Iterator[tuple[Call, Index, Index]]:
    """Expressions that have a known value while some other is negative."""
    if node.op is ops.NUMBER and type(x := node.attrs["value"]) is Call and x.function == "negative":
        yield x, 1, x.args[0]
    shape = node.shape if node.op in _MASKED_BY_SHAPE else node.args[0].shape if node.op is ops.REDUCE else ()
    for size in shape:
        if type(size) is Call and size.function == "min" and size.hi in size.args:
            yield size, int(size.hi), int(size.hi) - 1 - size.args[size.args[0] == size.hi]
