"""Folding the factors around a softmax of a product's results, so that each exponential costs one other instruction.

exp(d * c - h) becomes exp2(fma(d, k, -b)) with k and b for each row. That changes d by a few ULP, as the order of the
product's own sum does. Where so few ULP could overflow the result, k is a power of two, which makes d * k exact."""

from __future__ import annotations

from math import e, inf, log2
from typing import NamedTuple

from rocroller.ir import expr, ops
from rocroller.ir.builder import Rewriter
from rocroller.ir.dtypes import float32, uint32
from rocroller.ir.nodes import Node, Program
from rocroller.passes.context import Context
from rocroller.passes.expansions.accuracy import needing_full_accuracy
from rocroller.passes.simplify import drop_dead_nodes

_LOG2E = log2(e)
_HUGE, _LOWEST = 2.0**22, -(2 - 2.0**-23) * 2.0**127
_SMALLEST_FACTOR = 2.0**-20
_EXPONENT_BITS = 0x7F80_0000


class _Scores(NamedTuple):
    """A product's result, times a positive number, and with -inf wherever one of the masks says."""

    product: Node
    factor: float | expr.Expr
    masks: tuple[Node, ...]  # the WHEREs


def fold_softmax_factors(program: Program, context: Context) -> Program:
    """Applies where only a narrow float's accuracy is needed, as in attention."""
    nodes = list(program.body.walk())
    if context.config.math == "exact" or not {ops.DOT, ops.TABLE["exp"]} <= {node.op for node in nodes}:
        return program
    strict = set() if context.config.math == "fast" else needing_full_accuracy(nodes)
    maxima = {node.args[0]: node for node in nodes if _is_row_maximum(node)}
    folds: dict[Node, tuple[Node, _Scores]] = {}
    for node in nodes:
        if node.op is ops.TABLE["exp"] and node not in strict and node.args[0].op is ops.SUBTRACT:
            tile, shift = node.args[0].args
            is_by_row = shift.op is ops.VIEW and expr.position(1) not in expr.free_variables(
                [*shift.attrs["index"], shift.attrs["when"]]
            )
            if is_by_row and tile in maxima and (scores := _scores(tile, context)):
                folds[node] = maxima[tile], scores
    return drop_dead_nodes(_Folder(folds).run(program), context) if folds else program


def _is_row_maximum(node: Node) -> bool:
    if node.op is not ops.REDUCE or len(node.args) > 1 or len(node.args[0].shape) != 2 or node.attrs["axes"] != (1,):
        return False
    return [(x.op, set(x.args)) for x in node.regions[0].body] == [(ops.MAXIMUM, set(node.regions[0].params))]


def _scores(tile: Node, context: Context) -> _Scores | None:
    masks, facts = [], context.facts
    while tile.op is ops.WHERE and any(x.op is ops.CONSTANT and x.attrs["value"] == -inf for x in tile.args[1:]):
        masks.append(tile)
        tile = next((x for x in tile.args[1:] if x.op is not ops.CONSTANT), tile.args[1])
    factor = 1.0
    if tile.op is ops.MULTIPLY:
        tile, other = sorted(tile.args, key=lambda x: x.op is not ops.DOT)
        if other.op not in (ops.CONSTANT, ops.NUMBER) or not facts.is_host(factor := other.attrs["value"]):
            return None
    if tile.op is not ops.DOT or tile.dtype != float32 or tile.args[0].dtype.itemsize > 2:
        return None
    bounds = expr.call("le", _SMALLEST_FACTOR, factor, lo=0, hi=1), expr.call("le", factor, 1, lo=0, hi=1)
    is_moderate = facts.holds(expr.all_of(bounds), "the scale of a softmax is positive and at most 1")
    return _Scores(tile, factor, tuple(reversed(masks))) if is_moderate else None


class _Folder(Rewriter):
    def __init__(self, folds: dict[Node, tuple[Node, _Scores]]) -> None:
        super().__init__()
        self.folds, self.maxima = folds, dict(folds.values())
        self.unscaled: dict[Node, tuple[Node, Node]] = {}  # by maximum: the masked product, and its own maximum

    def visit(self, old: Node) -> None:
        self.line = old.line
        if old in self.maxima:
            self.new[old.results[0]] = self.maximum(old, self.maxima[old])
        elif old in self.folds and self.folds[old][0] in self.unscaled:
            self.new[old] = self.exponential(self.new[old.args[0].args[1]], *self.folds[old])
        else:
            super().visit(old)

    def maximum(self, old: Node, scores: _Scores) -> Node:
        """Rounding keeps order, so scaling the maximum gives the maximum of the scaled."""
        tile = self.new[scores.product]
        for mask in scores.masks:
            arms = [self.new[x] if x.op is ops.CONSTANT else tile for x in mask.args[1:]]
            tile = self.apply(ops.WHERE, self.new.get(mask.args[0], mask.args[0]), *arms)
        (most,) = self.reduce([tile], (1,), self.rewrite_region(old.regions[0]), old.attrs["identity"])
        self.unscaled[old] = tile, most
        return self.apply(ops.MULTIPLY, most, self.number(scores.factor, float32, most.shape))

    def exponential(self, shift: Node, maximum: Node, scores: _Scores) -> Node:
        (tile, most), apply = self.unscaled[maximum], self.apply
        high = self.view(shift.args[0], most.shape, shift.attrs["index"], shift.attrs["when"])
        factor = self.number(scores.factor, float32, most.shape)
        usual = apply(ops.MULTIPLY, factor, _LOG2E)
        power = self.bitcast(apply(ops.AND, self.bitcast(usual, uint32), _EXPONENT_BITS), float32)
        most = apply(ops.FMAX, most, _LOWEST)  # a row may be all masked
        above = apply(ops.MULTIPLY, apply(ops.SUBTRACT, self.new[maximum.results[0]], high), _LOG2E)
        above = apply(ops.FMAX, above, _LOWEST)
        size = apply(ops.FMA, high, 0.0, apply(ops.ABSOLUTE, high))  # NaN if infinite: the usual way is right then
        is_huge = apply(ops.LESS, _HUGE, size)
        exact = apply(ops.SUBTRACT, above, apply(ops.MULTIPLY, most, power))
        choices = (power, usual), (exact, apply(ops.MULTIPLY, high, -_LOG2E))
        rows = [self.view(apply(ops.WHERE, is_huge, *pair), tile.shape, expr.positions(1)) for pair in choices]
        return apply(ops.TABLE["exp2"], apply(ops.FMA, tile, *rows))
