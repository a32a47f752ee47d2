"""Moving work between a loop's trips: out of the loop altogether, or into an earlier trip."""

from __future__ import annotations

from collections.abc import Sequence

from rocroller.ir import expr, ops
from rocroller.ir.builder import Rewriter
from rocroller.ir.expr import Index, Var
from rocroller.ir.nodes import Node, Program, Region, parameters_like
from rocroller.ir.ops import Effect
from rocroller.passes.aliasing import Aliasing, written_by
from rocroller.passes.context import Context

_STAGES = 2


def _variables(node: Node) -> frozenset[Var]:
    return expr.free_variables(node.expressions())


def _has_loop_through_shared(program: Program) -> bool:
    loops = (node for node in program.body.walk() if node.op is ops.LOOP or node.op is ops.WHILE)
    return any(node.op is ops.TO_SHARED for loop in loops for node in loop.regions[0].body)


def hoist_invariants(program: Program, context: Context) -> Program:
    """Convert a tile's layout once, where a loop does not change the tile. Lanes' arithmetic is hoisted later."""
    return _Hoister().run(program) if _has_loop_through_shared(program) else program


class _Hoister(Rewriter):
    def rule(self, node: Node) -> Node:
        if node.op is not ops.LOOP and node.op is not ops.WHILE:
            return self.keep(node)
        region = self.rewrite_region(node.regions[0])
        varying, variables, kept = set(region.params), set(node.bound_variables), []
        for inner in region.body:
            is_movable = inner.op.effect is Effect.PURE or inner.op in (ops.TO_SHARED, ops.FROM_SHARED)
            is_movable &= not inner.regions and inner.op is not ops.BIND
            if is_movable and varying.isdisjoint(inner.args) and variables.isdisjoint(_variables(inner)):
                self.add(inner)
            else:
                kept.append(inner)
                varying.update((inner, *inner.results))
                variables.update(inner.bound_variables)
        return self.add(node.copy(regions=(Region(region.params, kept, region.yields),)))


def prefetch(program: Program, context: Context) -> Program:
    """Load a loop's tiles some trips before they go to shared memory, so that the wait for them overlaps other work."""
    ahead = (context.config.stages or _STAGES) - 1
    return (
        _Prefetcher(ahead, Aliasing(context.facts)).run(program)
        if ahead and _has_loop_through_shared(program)
        else program
    )


def predictable_loads(loop: Node, aliasing: Aliasing) -> list[Node]:
    """The loads in a loop's body that an earlier trip could make."""
    body = loop.regions[0].body
    written = written_by(body)
    bound = {variable for node in body for variable in node.bound_variables}
    return [
        node
        for node in body
        if node.op is ops.LOAD
        and not node.args
        and bound.isdisjoint(_variables(node))
        and not aliasing.may_overlap_any(node.attrs["buffer"], written)
    ]


def load_of_trip(load: Node, loop: Node, start: Index) -> Node:
    """The load as the trip with this start makes it. If there is no such trip, it touches nothing."""
    variable, stop, step = (loop.attrs[name] for name in ("variable", "stop", "step"))
    if expr.minimum(step, stop - variable) not in load.shape or step == 1:
        load = load.with_attrs(when=expr.all_of([load.attrs["when"], expr.less(variable, stop)]))
    return load.map_expressions(lambda x: expr.substitute(x, {variable: start})).copy()


class _Prefetcher(Rewriter):
    def __init__(self, ahead: int, aliasing: Aliasing) -> None:
        super().__init__()
        self.ahead, self.aliasing = ahead, aliasing

    def rule(self, node: Node) -> Node | Sequence[Node]:
        if node.op is not ops.LOOP:
            return self.keep(node)
        loop = node.copy(regions=(self.rewrite_region(node.regions[0]),))
        refills = self.refills(loop)
        loads = [load for freed in refills.values() for load in freed]
        if not loads:
            return self.add(loop)
        region, variable, step = loop.regions[0], loop.attrs["variable"], loop.attrs["step"]
        first = [self.add(load_of_trip(load, loop, trip * step)) for trip in range(self.ahead) for load in loads]
        waiting = parameters_like(loads * self.ahead)
        copier, latest = Rewriter(), {}
        copier.new.update(zip(loads, waiting, strict=False))
        for inner in region.body:
            if inner not in loads:
                copier.visit(inner)
            for load in refills.get(inner, ()):
                latest[load] = copier.add(load_of_trip(load, loop, variable + self.ahead * step))
        yields = *(copier.new.get(x, x) for x in region.yields), *waiting[len(loads) :], *map(latest.__getitem__, loads)
        body = Region(region.params + waiting, copier.region.body, yields)
        self.add(loop.copy(args=(*loop.args, *first), regions=(body,), results=loop.results + parameters_like(first)))
        return loop.results

    def refills(self, loop: Node) -> dict[Node, list[Node]]:
        """For each copy to shared memory, the loads whose registers it frees."""
        sources = {load: [load] for load in predictable_loads(loop, self.aliasing)}
        refills: dict[Node, list[Node]] = {}
        taken: set[Node] = set()
        for node in loop.regions[0].body:
            behind = list(dict.fromkeys(load for arg in node.args for load in sources.get(arg, ())))
            if node.op is ops.TO_SHARED:
                refills[node] = [load for load in behind if load not in taken]
                taken.update(behind)
            elif behind and node.op is not ops.DOT:
                sources[node] = behind
        return refills
