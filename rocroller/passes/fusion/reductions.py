"""Reductions of arrays, restated so that they take fewer kernels or fewer passes over memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from math import inf, log, prod

from rocroller.ir import expr, ops
from rocroller.ir.builder import Rewriter, substituting
from rocroller.ir.dtypes import bool_, float32, float64
from rocroller.ir.expr import Index, Var
from rocroller.ir.facts import spoken
from rocroller.ir.nodes import Node, Program, Region, parameter
from rocroller.passes.context import Context
from rocroller.passes.fusion.axes import longest_resident
from rocroller.passes.fusion.cuts import is_inline
from rocroller.passes.fusion.emit import Spreader
from rocroller.passes.tiling import LONGEST_RESIDENT_ROW, at_most, is_large

_MOST_UNROLLED = 16  # elements, where the shape is constant
_MOST_FOLLOWING = 256  # nodes looked at after a reduction, or a long chain of them would take quadratic time
_ALIGNED_ROW = 8  # elements
_WRAPPED_ROWS, _FEWEST_WRAPS = (64, 8), 128  # enough for whole cache lines, or at least whole vectors
_EXACT_LENGTHS, _MASKED_LENGTH = (2, 3, 4, 8), 8  # of an axis that varies; few, since each is a compile of its own


def restate_reductions(program: Program, context: Context) -> Program:
    """Write short reductions out element by element, and take one pass for a long row's mean and variance, or for its
    maximum and sum of exponentials."""
    restater = _Restater(list(_outside_grids(program.body)), context)
    program = restater.run(program) if restater.reductions else program
    return substituting(restater.known).run(program) if restater.known else program


def _outside_grids(region: Region) -> Iterator[Node]:
    for node in region.body:
        yield node
        for inner in node.regions if node.op is not ops.GRID else ():
            yield from _outside_grids(inner)


def _reduces_with(node: Node, op: ops.Op, identity: float) -> bool:
    return (
        node.op is ops.REDUCE and [x.op for x in node.regions[0].body] == [op] and node.attrs["identity"] == (identity,)
    )


def _is_sum(node: Node) -> bool:
    return _reduces_with(node, ops.ADD, 0)


class _Restater(Rewriter):
    def __init__(self, nodes: Sequence[Node], context: Context) -> None:
        super().__init__()
        self.context, self.facts = context, context.facts
        self.reductions = {node for node in nodes if node.op is ops.REDUCE}
        self.users: defaultdict[Node, list[Node]] = defaultdict(list)
        for node in nodes:
            for arg in node.args:
                self.users[arg].append(node)
        self.moments: dict[Node, Sequence[Node]] = {}  # for a sum of squared deviations: those of x and x * x
        self.known: dict[Var, int] = {}  # the sizes that unrolling has specialised on
        self.taken: dict[Node, Sequence[Node]] = {}  # sums of exponentials that came with their maxima

    def visit(self, old: Node) -> None:
        self.line = old.line
        ways = (self.taken.get, self.from_moments, self.unrolled, self.summed, self.with_exponentials, self.wrapped)
        if old in self.reductions and (results := next(filter(None, (way(old) for way in ways)), None)):
            self.new.update(zip(old.results, results, strict=True))
        else:
            super().visit(old)

    def current(self, old: Node) -> Node:
        return self.new.get(old, old)

    def following(self, reduction: Node) -> list[Node]:
        """The elementwise work on its results, and the nodes where that ends."""
        found = dict.fromkeys(user for result in reduction.results for user in self.users[result])
        for node in (pending := list(found)):
            if len(found) > _MOST_FOLLOWING:
                break
            fresh = [user for user in self.users[node] if user not in found] if is_inline(node) else []
            found |= dict.fromkeys(fresh)
            pending += fresh
        return list(found)

    # Short reductions

    def is_better_unrolled(self, node: Node) -> bool:
        """A kernel reduces over one set of axes, and its lanes had better share a row only if that is contiguous."""
        shape, axes, following = node.args[0].shape, node.attrs["axes"], self.following(node)
        if any(x.op is ops.REDUCE and (x.args[0].shape, x.attrs["axes"]) != (shape, axes) for x in following):
            return any(size != 1 for size in node.results[0].shape)
        is_row = isinstance(shape[axes[0]], expr.Expr) and all(size == 1 for size in shape[axes[0] + 1 :])
        return not is_row and not any(x.shape == shape for x in following) and bool(node.results[0].shape)

    def unrolled_lengths(self, node: Node) -> list[int] | None:
        extents = [node.args[0].shape[axis] for axis in node.attrs["axes"]]
        lengths, varying = [x for x in extents if isinstance(x, int)], [x for x in extents if not isinstance(x, int)]
        if not varying:
            return lengths if 0 < prod(lengths) <= _MOST_UNROLLED and self.is_better_unrolled(node) else None
        extent, reason = extents[0], f"{spoken(extents[0])}, which is reduced, is"
        if len(extents) > 1 or node.attrs["identity"] is None or not self.is_better_unrolled(node):
            return None
        if not self.facts.holds(expr.at_most(extent, _MASKED_LENGTH), f"{reason} at most {_MASKED_LENGTH}"):
            return None
        exact = next((n for n in _EXACT_LENGTHS if self.facts.holds(expr.equal(extent, n), f"{reason} {n}")), None)
        if exact and type(extent) is Var:
            self.known[extent] = exact
        return [exact or _MASKED_LENGTH]

    def unrolled(self, node: Node) -> Sequence[Node]:
        if (lengths := self.unrolled_lengths(node)) is None:
            return ()
        axes, shape, region = node.attrs["axes"], node.results[0].shape, self.rewrite_region(node.regions[0])
        extent = node.args[0].shape[axes[0]]
        is_masked = self.facts.example(extent) != lengths[0]

        def elements(places: tuple[int, ...]) -> Sequence[Node]:
            kept, index = iter(expr.positions(len(shape))), dict(zip(axes, places, strict=True))
            at = [index[axis] if axis in index else next(kept) for axis in range(len(shape) + len(axes))]
            when = expr.less(places[0], extent) if is_masked else 1
            values = [self.view(self.current(x), shape, at, when) for x in node.args]
            if when == 1:
                return values
            pairs = zip(values, node.attrs["identity"], strict=True)
            return [self.apply(ops.WHERE, self.number(when, bool_, shape), *pair) for pair in pairs]

        def combined(left: Sequence[Node], right: Sequence[Node]) -> Sequence[Node]:
            return Spreader(self, shape).spread(region, [*left, *right])

        items = list(map(elements, product(*map(range, lengths))))
        if _is_sum(node) and len(items) > 4:  # so that a target can add two neighbours with one instruction
            items = [reduce(combined, items[first::2]) for first in range(2)]
        return reduce(combined, items)

    # Columns

    def is_of_dense_rows(self, node: Node) -> bool:
        """Whether all that a reduction takes comes from rows that follow one another, and has no other use."""
        rows, cone = expr.position(0) * node.args[0].shape[1] + expr.position(1), list(dict.fromkeys(node.args))
        gaps = []
        for x in cone:
            if x.op is ops.LOAD and not x.args and x.attrs["when"] == 1:
                gaps += [expr.slope(x.attrs["offset"] - rows, at) for at in expr.positions(2)]
            elif x.op.arity and len(cone) < _MOST_FOLLOWING:
                cone += [arg for arg in dict.fromkeys(x.args) if arg not in cone and arg.op is not ops.CONSTANT]
            else:
                return False
        if not {node, *cone}.issuperset(user for x in cone for user in self.users[x]):
            return False
        conditions = [0 if gap is None or not self.facts.is_host(gap) else expr.zero(gap) for gap in gaps]
        return self.facts.prefers(expr.all_of(conditions), "the rows of each array follow one another in memory")

    def wrapped(self, node: Node) -> Sequence[Node]:
        """Long columns of misaligned rows. Several rows at a time are one aligned row, so those are reduced first."""
        shape, identity, facts = node.args[0].shape, node.attrs["identity"], self.facts
        if len(shape) != 2 or node.attrs["axes"] != (0,) or identity is None or not all(map(facts.is_host, shape)):
            return ()
        height, width = shape
        if width == 1 or not is_large(height * width, self.context) or not self.is_of_dense_rows(node):
            return ()
        if not facts.prefers(expr.less(0, width % _ALIGNED_ROW), "rows are ragged"):
            return ()
        count = next((n for n in _WRAPPED_ROWS if not at_most(height, n * _FEWEST_WRAPS, self.context)), None)
        if count is None:
            return ()
        values, (p0, p1, p2) = [self.current(x) for x in node.args], expr.positions(3)

        def region() -> Region:
            return substituting({}).rewrite_region(self.rewrite_region(node.regions[0]))

        wraps = [self.view(x, (height // count, count, width), (p0 * count + p1, p2)) for x in values]
        totals, few = self.reduce(wraps, (0,), region(), identity), (count, width)
        is_left = expr.less(p0, height % count)
        rests = [self.view(x, few, (height // count * count + p0, p1), is_left) for x in values]
        rests = [self.apply(ops.WHERE, self.number(is_left, bool_, few), *x) for x in zip(rests, identity, strict=True)]
        return self.reduce(Spreader(self, few).spread(region(), [*totals, *rests]), (0,), region(), identity)

    # Variances

    def summed(self, node: Node) -> Sequence[Node]:
        """A sum whose rows would be read again for their deviations. Squares are exact in float64, and its 29 spare
        bits lose less to cancellation than float32 loses in rounding the mean."""
        if not _is_sum(node) or node.args[0].dtype != float32 or self.context.config.math == "exact":
            return ()
        (x,), axes = node.args, node.attrs["axes"]
        spreads = [later for later in self.following(node) if _is_sum(later) and _is_of_deviations(later, x, axes)]
        limit = longest_resident(len(x.shape) - 1 not in axes, True, self.context)
        count = expr.product(x.shape[axis] for axis in axes)
        if not spreads or not self.facts.prefers(expr.less(limit, count), "the rows are long"):
            return ()
        wide = self.cast(self.current(x), float64)
        add = self.record([parameter(float64), parameter(float64)], lambda a, b: [self.apply(ops.ADD, a, b)])
        sums = [self.reduce([y], axes, add, (0,))[0] for y in (wide, self.apply(ops.MULTIPLY, wide, wide))]
        self.moments |= dict.fromkeys(spreads, sums)
        return [self.cast(sums[0], float32)]

    def from_moments(self, node: Node) -> Sequence[Node]:
        if node not in self.moments:
            return ()
        (first, second), axes, shape = self.moments[node], node.attrs["axes"], node.results[0].shape
        x, broadcast = node.args[0].args[0].args
        kept = [at for axis, at in enumerate(expr.positions(len(x.shape))) if axis not in axes]
        moved = dict(zip(kept, expr.positions(len(shape)), strict=True))
        index: list[Index] = [expr.substitute(at, moved) for at in broadcast.attrs["index"]]
        centre = self.cast(self.view(self.current(broadcast.args[0]), shape, index), float64)
        count = self.number(expr.product(x.shape[axis] for axis in axes), float64, shape)
        slope = self.apply(ops.FMA, count, centre, self.apply(ops.MULTIPLY, first, -2.0))
        return [self.cast(self.apply(ops.MAXIMUM, self.apply(ops.FMA, centre, slope, second), 0.0), float32)]

    # Sums of exponentials

    def with_exponentials(self, node: Node) -> Sequence[Node]:
        """A maximum whose rows would be read again, or held, only for sum(exp(x - maximum))."""
        x, axes = node.args[0], node.attrs["axes"]
        if not _reduces_with(node, ops.MAXIMUM, -inf) or x.dtype != float32 or self.context.config.math == "exact":
            return ()
        total = next((later for later in self.following(node) if _is_of_exponentials(later, node)), None)
        if total is None:
            return ()
        limit = longest_resident(len(x.shape) - 1 not in axes, True, self.context)
        if all(len(self.users[value]) == 1 for value in (total.args[0], total.args[0].args[0])):
            limit = min(limit, LONGEST_RESIDENT_ROW)
        if not self.facts.prefers(expr.less(limit, expr.product(x.shape[axis] for axis in axes)), "the rows are long"):
            return ()
        region = self.record([parameter(float32) for _ in range(4)], self.rescaled)
        peak, faded = self.reduce([self.current(x), self.constant(1.0, float32, x.shape)], axes, region, (-inf, 0.0))
        self.taken[total] = [
            self.apply(ops.ADD, faded, self.apply(ops.SUBTRACT, peak, peak))
        ]  # NaN unless it is finite
        return [peak]

    def rescaled(self, peak: Node, total: Node, other_peak: Node, other_total: Node) -> Sequence[Node]:
        """Each total is relative to its peak. The exponential may flush to zero, since it is added to at least 1; and
        fmin rids it of the NaN that two infinite peaks give."""
        apply = self.apply
        gap = apply(ops.FMIN, apply(ops.ABSOLUTE, apply(ops.SUBTRACT, peak, other_peak)), 100.0)
        octaves = apply(ops.MULTIPLY, gap, -1 / log(2))
        rough, lost = apply(ops.NATIVE_EXP2, octaves), apply(ops.FMA, octaves, -log(2), apply(ops.NEGATIVE, gap))
        fade = apply(ops.FMA, rough, lost, rough)
        rises = apply(ops.LESS, peak, other_peak)
        lower, higher = apply(ops.WHERE, rises, total, other_total), apply(ops.WHERE, rises, other_total, total)
        return apply(ops.MAXIMUM, peak, other_peak), apply(ops.FMA, lower, fade, higher)


def _is_of_exponentials(total: Node, peak: Node) -> bool:
    """Whether a sum is that of exp(x - peak), where `peak` reduces the same rows of x."""
    axes = peak.attrs["axes"]
    if not _is_sum(total) or total.attrs["axes"] != axes or total.args[0].op is not ops.TABLE["exp"]:
        return False
    (shifted,) = total.args[0].args
    if shifted.op is not ops.SUBTRACT or shifted.args[0] is not peak.args[0]:
        return False
    centre, own = shifted.args[1], zip(expr.positions(len(shifted.shape)), shifted.shape, strict=True)
    kept = tuple(0 if size == 1 else at for axis, (at, size) in enumerate(own) if axis not in axes)
    return centre.op is ops.VIEW and centre.args == peak.results and centre.attrs == {"index": kept, "when": 1}


def _is_of_deviations(total: Node, x: Node, axes: tuple[int, ...]) -> bool:
    """Whether a sum is that of (x - c) ** 2 along the axes, with one c for each row."""
    (square,) = total.args
    if total.attrs["axes"] != axes or square.op not in (ops.MULTIPLY, ops.TABLE["square"]):
        return False
    deviation = square.args[0]
    if square.args[-1] is not deviation or deviation.op is not ops.SUBTRACT or deviation.args[0] is not x:
        return False
    centre = deviation.args[1]
    if centre.op is not ops.VIEW or centre.attrs["when"] != 1:
        return False
    return expr.free_variables(centre.attrs["index"]).isdisjoint(map(expr.position, axes))
