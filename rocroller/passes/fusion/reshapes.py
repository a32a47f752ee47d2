"""Keeping a reshape from ending a kernel.

A kernel that reduces or multiplies has the axes of that work. Where its result is reshaped, worked on element by
element and stored, the same is done in the shape that it had."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from operator import eq
from typing import Any

from rocroller.ir import expr, ops
from rocroller.ir.builder import Rewriter
from rocroller.ir.expr import Expr, Index
from rocroller.ir.facts import Facts
from rocroller.ir.nodes import Node, Program, Region, Shape
from rocroller.ir.reshapes import Group, coordinates_of, flat_position, groups_of
from rocroller.passes.context import Context
from rocroller.passes.fusion.cuts import is_inline
from rocroller.passes.fusion.merging import continues
from rocroller.passes.simplify import drop_dead_nodes

_MOST_FOLLOWING = 256  # nodes after a reshape, or a long chain of them would take quadratic time


@dataclass(frozen=True)
class _Reshape:
    old: Shape
    new: Shape
    groups: list[Group] = field(compare=False)

    def undone(self, x: Any, facts: Facts) -> Any:
        """An expression in the new shape's positions, in the old one's. It divides only where it must."""
        if not isinstance(x, Expr):
            return x
        inverse = coordinates_of(self.new, self.old, [(theirs, ours) for ours, theirs in self.groups])
        for ours, theirs in self.groups:
            if len(theirs) > 1 and self.runs_on(x, theirs, facts):
                for axis in theirs:
                    inverse[axis] = flat_position(self.old, ours) if axis == theirs[-1] else 0
        return expr.substitute(x, dict(zip(expr.positions(len(inverse)), inverse, strict=True)))

    def runs_on(self, x: Expr, axes: list[int], facts: Facts) -> bool:
        follows = (continues(x, outer, inner, self.new[inner], facts) for outer, inner in pairwise(axes))
        return facts.holds(expr.all_of(follows), "the rows of each array follow one another in memory")


def fold_reshapes(program: Program, context: Context) -> Program:
    """Store a reshaped result of a reduction, a scan or a product straight from the kernel that computes it."""
    costly: set[Node] = set()
    for node in program.body.body:
        if node.op in (ops.REDUCE, ops.SCAN, ops.DOT) or (is_inline(node) and not costly.isdisjoint(node.args)):
            costly.update(node.results or (node,))
    views = {x: how for x in program.body.body if x in costly and (how := _reshape_of(x, context.facts))}
    if not views:
        return program
    return drop_dead_nodes(_Folder(program.body, costly, views, context.facts).run(program), context)


def _reshape_of(view: Node, facts: Facts) -> _Reshape | None:
    if view.op is not ops.VIEW or view.attrs["when"] != 1:
        return None
    old, new = view.args[0].shape, view.shape
    if not all(map(facts.is_host, (*old, *new))) or facts.example(expr.product(old) - expr.product(new)):
        return None
    evident = list(groups_of(old, new, eq))
    if all(max(map(len, group)) <= 1 for group in evident):
        return None
    if list(view.attrs["index"]) != coordinates_of(old, new, evident):
        return None
    finest = list(groups_of(old, new, lambda a, b: facts.holds(expr.equal(a, b), "two sizes are equal")))
    same = (expr.equal(_count(old, ours), _count(new, theirs)) for ours, theirs in (*evident, *finest))
    return _Reshape(old, new, finest) if facts.holds(expr.all_of(same), "a reshape keeps all the elements") else None


def _count(shape: Shape, axes: list[int]) -> Index:
    return expr.product(shape[axis] for axis in axes)


class _Folder(Rewriter):
    def __init__(self, region: Region, costly: set[Node], views: dict[Node, _Reshape], facts: Facts) -> None:
        super().__init__()
        self.costly, self.views, self.facts = costly, views, facts
        self.users: defaultdict[Node, list[Node]] = defaultdict(list)
        for node in region.body:
            for value in (*node.args, *(x for inner in node.regions for x in inner.outer_values())):
                self.users[value].append(node)
        self.twins: defaultdict[Node, dict[_Reshape, Node]] = defaultdict(dict)  # in the old shapes
        for view, reshape in views.items():
            for node in self.cone(self.stores_after(view), reshape):
                self.twins[node][reshape] = node

    def stores_after(self, view: Node) -> list[Node]:
        """If all that uses a view is elementwise, and ends in stores of whole arrays."""
        found = {view: None}
        for node in (pending := [view]):
            fresh = [user for user in self.users[node] if user not in found]
            if len(found) > _MOST_FOLLOWING or not all(x.op.arity or _is_plain_store(x) for x in fresh):
                return []
            found |= dict.fromkeys(fresh)
            pending += dict.fromkeys(fresh)
        return [node for node in found if node.op is ops.STORE]

    def cone(self, stores: list[Node], reshape: _Reshape) -> list[Node]:
        """The stores and what they need of their shape, if all of it costs as little in the old one."""
        found = dict.fromkeys(stores)
        for node in (pending := list(stores)):
            if node.op.arity or node.op is ops.STORE:
                pending += [arg for arg in dict.fromkeys(node.args) if arg not in found]
                found |= dict.fromkeys(node.args)
            elif self.views.get(node) != reshape and (node in self.costly or not _is_indexed(node)):
                return []
            if len(found) > _MOST_FOLLOWING:
                return []
        return list(found)

    def visit(self, old: Node) -> None:
        twins = self.twins.get(old, {})
        if not twins or old.op is not ops.STORE:
            super().visit(old)
        for reshape in twins:
            twins[reshape] = self.twin(old, reshape)

    def twin(self, old: Node, reshape: _Reshape) -> Node:
        if self.views.get(old) == reshape:
            return self.new.get(old.args[0], old.args[0])
        args = [self.new.get(x, x) if old.op is ops.VIEW else self.twins[x][reshape] for x in old.args]
        moved = old.map_expressions(lambda x: reshape.undone(x, self.facts))
        return self.add(moved.copy(args=tuple(args), shape=reshape.old))


def _is_plain_store(node: Node) -> bool:
    return node.op is ops.STORE and len(node.args) == 1 and node.attrs["when"] == 1


def _is_indexed(node: Node) -> bool:
    """Whether expressions alone say where a value's elements come from."""
    return node.op in (ops.VIEW, ops.CONSTANT, ops.NUMBER) or (node.op is ops.LOAD and not node.args)
