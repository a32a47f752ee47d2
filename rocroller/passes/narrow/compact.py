"""Loading each element once, where a tile repeats elements or takes every few.

Packed elements share bytes and blocks share scales, so their loads index by `position // n`; packing takes the even and
the odd elements. Neither is a vector access. A dense load is, and a view of it costs nothing once layouts agree."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from math import gcd
from typing import Any, NamedTuple

from rocroller.ir import expr, ops
from rocroller.ir.builder import ExpressionRewriter, Rewriter, writes
from rocroller.ir.expr import Call, Expr, Index, Var
from rocroller.ir.nodes import Node, Program, Region, Shape
from rocroller.passes.accesses import Indices
from rocroller.passes.context import Context
from rocroller.passes.grids import map_kernels

_LONGEST_STEP = 4  # between the elements of interleaved loads


class Rate(NamedTuple):
    """An index that moves `up` for every `down` positions."""

    up: int
    down: int


def rate_of(index: Index, at: Var) -> Rate | None:
    """That of `(up * at + c) // down + d`, or `up * at + d`, for constants c and d."""
    moving, rest = expr.partition(index, bool)
    down = 1
    if type(moving) is Call and moving.function == "floordiv" and type(moving.args[1]) is int:
        dividend, down = moving.args
        moving = expr.partition(dividend, bool)[0]
    up = expr.slope(moving, at)
    if type(up) is not int or min(up, down) < 1 or moving != at * up or not isinstance(rest, int):
        return None
    return Rate(up // gcd(up, down), down // gcd(up, down))


def is_steady(offset: Index, at: Var) -> bool:
    """Whether it moves at one rate along a position, as those of plain and packed elements and of scales do."""
    moving = [atom for atoms in expr.terms_of(offset) for atom in atoms if at in atom.free]
    return expr.slope(offset, at) is not None or (len(moving) == 1 and rate_of(moving[0], at) is not None)


def scaled(size: Index, rate: Rate, indices: Indices) -> Index:
    """`size * up / down`, rounded up, in the form that a ragged tile's size has."""
    if type(size) is Call and size.function == "min":
        return expr.minimum(*[scaled(bound, rate, indices) for bound in size.args])
    whole, rest = expr.partition(size, lambda atoms: _is_multiple(size, atoms, rate.down, indices))
    return _exactly(whole, rate.down) * rate.up + expr.cdiv(rest * rate.up, rate.down)


def _is_multiple(x: Index, atoms: tuple[Expr, ...], factor: int, indices: Indices) -> bool:
    """Whether one term of a sum is. The host's own terms are left for it to divide."""
    term = expr.from_terms({atoms: expr.terms_of(x)[atoms]})
    return not indices.facts.is_host(term) and indices.is_multiple(term, factor)


def _exactly(x: Index, divisor: int) -> Index:
    """The quotient of a sum whose every term is a multiple."""
    terms = expr.terms_of(x).items()
    return expr.total(expr.from_terms({atoms: abs(c)}) // divisor * (1 if c > 0 else -1) for atoms, c in terms)


def compact_loads(program: Program, context: Context) -> Program:
    """Replace loads that repeat or skip elements by views of dense loads."""

    def compact(grid: Node, indices: Indices) -> Node:
        if "may_cluster" in grid.attrs or not any(map(_is_uneven, grid.regions[0].walk())):
            return grid
        return _Compacter(indices).keep(_Aligner(indices).keep(grid))

    return map_kernels(program, context, compact)


def _is_uneven(node: Node) -> bool:
    """Whether a node's index divides a position by a constant, or takes short steps."""
    if node.op not in (ops.LOAD, ops.NUMBER, ops.VIEW):
        return False
    at = expr.positions(len(node.shape))
    for x in node.expressions():
        for atoms, step in expr.terms_of(x).items():
            if len(atoms) == 1 and atoms[0] in at and 1 < step <= _LONGEST_STEP and node.op is ops.LOAD:
                return True
            if any(_is_division(atom) and not atom.free.isdisjoint(at) for atom in atoms):
                return True
    return False


def _is_division(x: Any) -> bool:
    return type(x) is Call and x.function in ("floordiv", "mod") and type(x.args[1]) is int and x.args[1] > 0


class _Aligner(ExpressionRewriter):
    """Takes a tile's start out of each division of its indices, where it is a multiple of the divisor."""

    def __init__(self, indices: Indices) -> None:
        super().__init__(self.aligned)
        self.indices = indices
        self.shape: Shape = ()

    def rule(self, node: Node) -> Node | Sequence[Node] | None:
        self.shape = node.shape
        return super().rule(node)

    def aligned(self, x: Any) -> Any:
        at = expr.positions(len(self.shape))
        if not isinstance(x, Expr) or type(x) is Var or x.free.isdisjoint(at):
            return x
        x = expr.rebuild(x, self.aligned)
        if not _is_division(x):
            return x
        dividend, divisor = x.args
        within, start = expr.partition(dividend, lambda atoms: not atoms or all(a.free <= set(at) for a in atoms))
        if not expr.free_variables([start]).isdisjoint(at):
            return x
        if self.indices.is_multiple(start, divisor):
            return _exactly(start, divisor) + within // divisor if x.function == "floordiv" else within % divisor
        if x.function == "floordiv" and within in at:  # a tile may lie inside one block
            size = expr.highest(self.shape[at.index(within)])
            if divisor % size == 0 and self.indices.is_multiple(start, int(size)):
                return start // divisor
        return x


class _Uneven(NamedTuple):
    """A load as `dense` at `place` along an axis."""

    dense: Node
    place: Index
    rate: Rate


class _Compacter(Rewriter):
    def __init__(self, indices: Indices) -> None:
        super().__init__()
        self.indices = indices
        self.plans: dict[Node, tuple[Hashable, Node, list[Index]]] = {}
        self.loaded: dict[Hashable, Node] = {}

    def rewrite_region(self, region: Region) -> Region:
        stretches: list[list[Node]] = [[]]  # of loads with no write between them
        for node in region.body:
            if writes(node):
                stretches.append([])
            elif node.op is ops.LOAD and not node.args:
                stretches[-1].append(node)
        for loads in stretches:
            self.plan(loads)
        return super().rewrite_region(region)

    def plan(self, loads: list[Node]) -> None:
        dense = {load: load for load in loads}
        index = {load: list[Index](expr.positions(len(load.shape))) for load in loads}
        for axis in range(max((len(load.shape) for load in loads), default=0)):
            families: defaultdict[Hashable, dict[Node, _Uneven]] = defaultdict(dict)
            for load in (load for load in loads if axis < len(load.shape)):
                shape, at = dense[load].shape, expr.position(axis)
                if expr.highest(shape[axis]) > 1 and at not in expr.free_variables(dense[load].attrs.values()):
                    once = *shape[:axis], expr.minimum(shape[axis], 1), *shape[axis + 1 :]
                    dense[load], index[load][axis] = dense[load].copy(shape=once), 0
                elif found := self.uneven(dense[load], axis):
                    families[_key(found.dense), found.rate][load] = found
            for family in families.values():
                for load, found in self.merged(family, axis).items():
                    dense[load], index[load][axis] = found.dense, found.place
        for load in loads:
            if dense[load] is not load:
                self.plans[load] = (loads[0], _key(dense[load])), dense[load], index[load]

    def uneven(self, load: Node, axis: int) -> _Uneven | None:
        at, offset, when = expr.position(axis), load.attrs["offset"], load.attrs["when"]
        moving, rest = expr.partition(offset, lambda atoms: any(at in atom.free for atom in atoms))
        if len(terms := expr.terms_of(moving)) != 1:
            return None
        ((atoms, stride),) = terms.items()
        index, *more = [atom for atom in atoms if at in atom.free]
        others = expr.product(atom for atom in atoms if atom != index)
        steps = stride if index == at and others == 1 and 1 < stride <= _LONGEST_STEP else 1
        rate = None if more else rate_of(index * steps, at)
        if rate is None or rate == (1, 1) or rate.up > _LONGEST_STEP * rate.down:
            return None
        constant = expr.terms_of(rest).get((), 0) if rate.up > rate.down and others * stride == steps else 0
        if at in expr.free_variables([when]):  # as that of a tile of scales which may be short
            when = expr.replaced(when, index, Var("dense", 0))
            if rate.up > 1 or at in expr.free_variables([when]):
                return None
            when = expr.substitute(when, {Var("dense"): at})
        attrs = {"offset": rest - constant + at * others * (stride // steps), "when": when}
        return _Uneven(load.with_attrs(**attrs), index * steps + constant, rate)

    def merged(self, family: dict[Node, _Uneven], axis: int) -> dict[Node, _Uneven]:
        """One dense load for them all, if between them they read exactly what it does."""
        at, (dense, _, rate) = expr.position(axis), next(iter(family.values()))
        size = dense.shape[axis]
        read = {expr.substitute(each.place, {at: n}) for each in family.values() for n in range(rate.down)}
        first = min(read)
        if read != set(range(first, first + rate.up)) or (first and rate.up <= rate.down):
            return {}
        if rate.up > 1 and not self.indices.is_multiple(size, rate.down):
            return {}
        shape = (*dense.shape[:axis], scaled(size, rate, self.indices), *dense.shape[axis + 1 :])
        dense = dense.copy(shape=shape).with_attrs(offset=dense.attrs["offset"] + first)
        return {load: _Uneven(dense, each.place - first, rate) for load, each in family.items()}

    def visit(self, old: Node) -> None:
        if old not in self.plans:
            return super().visit(old)
        key, dense, index = self.plans[old]
        self.line = old.line
        if key not in self.loaded:
            self.loaded[key] = self.add(dense.copy())
        self.new[old] = self.emit(ops.VIEW, (self.loaded[key],), old.dtype, old.shape, index=tuple(index), when=1)
        return None


def _key(load: Node) -> Hashable:
    return load.shape, *load.attrs.values()
