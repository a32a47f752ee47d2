"""Taking out of a loop what its trips do not need: invariant conversions, and masks."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from math import prod

from rocroller.ir import expr, ops
from rocroller.ir.builder import ExpressionRewriter, Rewriter, substituting, writes
from rocroller.ir.expr import Index, Var
from rocroller.ir.facts import Facts
from rocroller.ir.loop_costs import MANY_TRIPS, Trip, multiplying_cycles
from rocroller.ir.nodes import Node, Program, Region
from rocroller.ir.ops import Effect
from rocroller.ir.target import Target
from rocroller.passes.accesses import Indices
from rocroller.passes.context import Context
from rocroller.passes.grids import map_kernels


def variables_of(node: Node) -> frozenset[Var]:
    return expr.free_variables(node.expressions())


def trip_of(loop: Node, target: Target) -> Trip:
    """What the cost model knows of a loop."""
    nodes = list(loop.regions[0].walk())
    products = [(prod(x.sizes) * x.args[0].sizes[-1], x.args[0].dtype) for x in nodes if x.op is ops.DOT]
    cycles = sum(multiplying_cycles(count, dtype.itemsize, target.rates.multiply_adds) for count, dtype in products)
    loaded = [x for x in nodes if x.op is ops.LOAD]
    return Trip(cycles, *(sum(prod(x.sizes) * x.dtype.itemsize for x in tiles) for tiles in (loaded, loop.results)))


def is_long(loop: Node, facts: Facts) -> bool:
    """Whether it makes enough trips to be worth more code, as far as the host can tell."""
    surplus = loop.attrs.get("usual_stop", loop.attrs["stop"]) - MANY_TRIPS * loop.attrs["step"]
    return not facts.is_host(surplus) or facts.prefers(expr.at_most(0, surplus), "a loop makes many trips")


def merge_loops(program: Program, context: Context) -> Program:
    """Make one loop of a kernel's independent loops of products over the same range, so that they share their loads."""

    def merge(grid: Node, indices: Indices) -> Node:
        body = grid.regions[0].body
        loops = [x for x in body if x.op is ops.LOOP and any(inner.op is ops.DOT for inner in x.regions[0].body)]
        for first, second in pairwise(loops):
            start, end = body.index(first), body.index(second)
            users = _users(first, body[start + 1 : end + 1])
            if (
                all(first.attrs[name] == second.attrs[name] for name in ("stop", "step"))
                and not any(writes(x) or x.op is ops.BIND for x in body[start : end + 1])
                and second not in users
            ):
                renamed = substituting({second.attrs["variable"]: first.attrs["variable"]})
                own, other = first.regions[0], renamed.rewrite_region(second.regions[0])
                both = Region(own.params + other.params, own.body + other.body, own.yields + other.yields)
                loop = first.copy(
                    args=first.args + second.args, regions=(both,), results=first.results + second.results
                )
                earlier = [x for x in body[start + 1 : end] if x not in users]
                merged = Region(body=[*body[:start], *earlier, loop, *users, *body[end + 1 :]])
                return merge(grid.copy(regions=(merged,)), indices)
        return grid

    return map_kernels(program, context, merge)


def _users(node: Node, following: Sequence[Node]) -> list[Node]:
    """Those that need the node's results, directly or not."""
    needed, users = set(node.results), []
    for later in following:
        if not needed.isdisjoint(Region(body=[later]).outer_values()):
            users.append(later)
            needed.update((later, *later.results))
    return users


def has_loop_through_shared(program: Program) -> bool:
    loops = (node for node in program.body.walk() if node.op is ops.LOOP or node.op is ops.WHILE)
    return any(node.op is ops.TO_SHARED for loop in loops for node in loop.regions[0].body)


def hoist_invariants(program: Program, context: Context) -> Program:
    """Convert a tile's layout once, where a loop does not change the tile. Lanes' arithmetic is hoisted later."""
    return _Hoister().run(program) if has_loop_through_shared(program) and context.may_spend() else program


class _Hoister(Rewriter):
    def rule(self, node: Node) -> Node:
        if node.op is not ops.LOOP and node.op is not ops.WHILE:
            return self.keep(node)
        region = self.rewrite_region(node.regions[0])
        varying, variables, kept = set(region.params), set(node.bound_variables), []
        for inner in region.body:
            is_movable = inner.op.effect is Effect.PURE or inner.op in (ops.TO_SHARED, ops.FROM_SHARED)
            is_movable &= not inner.regions and inner.op is not ops.BIND
            if is_movable and varying.isdisjoint(inner.args) and variables.isdisjoint(variables_of(inner)):
                self.add(inner)
            else:
                kept.append(inner)
                varying.update((inner, *inner.results))
                variables.update(inner.bound_variables)
        return self.add(node.copy(regions=(Region(region.params, kept, region.yields),)))


def drop_ragged_trips(program: Program, context: Context) -> Program:
    """Where a loop of products has only whole tiles, say so, which takes every mask along its axis out of the loop."""

    def drop(grid: Node, indices: Indices) -> Node:
        whole: dict[Index, int] = {}
        for loop in grid.regions[0].walk():
            if loop.op is ops.LOOP and any(node.op is ops.DOT for node in loop.regions[0].body):
                variable, stop, step = (loop.attrs[name] for name in ("variable", "stop", "step"))
                if isinstance(step, int) and indices.is_multiple(stop, step):
                    whole[expr.minimum(step, stop - variable)] = step
        return ExpressionRewriter(lambda x: whole.get(x, x)).keep(grid) if whole else grid

    return map_kernels(program, context, drop)
