"""What the ways of pipelining a loop have in common."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any

from rocroller.ir import expr, ops
from rocroller.ir.builder import Builder, Rewriter, writes
from rocroller.ir.expr import Index, Var
from rocroller.ir.layouts import Arrangement
from rocroller.ir.loop_costs import TRIP_BYTES, trips_ahead
from rocroller.ir.nodes import Node, Region, parameters_like
from rocroller.ir.target import GroupScheme
from rocroller.passes.accesses import Indices
from rocroller.passes.aliasing import Aliasing, written_by
from rocroller.passes.context import Context
from rocroller.passes.grids import tile_counts
from rocroller.passes.loops import is_long, trip_of, variables_of
from rocroller.passes.pipelining.persistence import Rounds
from rocroller.passes.simplify import as_load, count_uses

_MOST_SUMS = 0.3  # of the registers, with which a second workgroup still fits
_OTHER_REGISTERS = 32  # of a lane, at the least
_RESERVED_BYTES = 3 << 10  # of shared memory, for alignment and a workgroup's small needs


class Pipeline:
    """One loop, and the builder of what replaces it.

    `cones` has the copies to shared memory that an earlier trip could make, each with the nodes that it needs."""

    def __init__(self, builder: Builder, loop: Node, grid: Node, indices: Indices, context: Context) -> None:
        self.b, self.loop, self.grid, self.indices, self.context = builder, loop, grid, indices, context
        self.body, self.aliasing = loop.regions[0], Aliasing(context.facts)
        self.variable: Var = loop.attrs["variable"]
        self.stop: Index = loop.attrs["stop"]
        self.step: Index = loop.attrs["step"]
        self.first = len(builder.region.body)  # the place of the first node that is built
        self.rounds: Rounds | None = None  # if its workgroups are to stay for further tiles
        self.resident: int | None = None  # the workgroups on a compute unit, for which the stages leave room
        self.trip = self.variable // self.step
        self.sums_in_pieces = any("longest_sum" in node.attrs for node in self.body.body)
        self.predictable = self._predictable()
        self.cones = {
            node: list(cone)[:-1]
            for node, cone in self.predictable.items()
            if node.op is ops.TO_SHARED and any(x.op is ops.LOAD for x in cone)
        }

    def _predictable(self) -> dict[Node, dict[Node, None]]:
        written, unknown = written_by(self.body.body), set(self.body.params)
        bound = {variable for node in self.body.body for variable in node.bound_variables}
        tables = {node.args[0] for node in self.body.walk() if node.op is ops.LOOK_UP}  # which are read at one address
        cones: dict[Node, dict[Node, None]] = {}
        for node in self.body.body:
            if node.op is ops.LOAD:
                is_known = not node.args and not self.aliasing.may_overlap_any(node.attrs["buffer"], written)
            else:
                is_pure = node.op.effect is ops.Effect.PURE and node.op is not ops.DOT
                is_known = is_pure or (node.op is ops.TO_SHARED and node not in tables)
            if is_known and not node.regions and unknown.isdisjoint(node.args) and bound.isdisjoint(variables_of(node)):
                cones[node] = {x: None for arg in node.args for x in cones.get(arg, ())} | {node: None}
            else:
                unknown.update((node, *node.results))
        return cones

    def plain_loads(self) -> dict[Node, Node]:
        """Each copy's load, if all are only loads. Barriers do not order a background copy after a store, so the kernel
        must not write what they read."""
        loads = {copy: load for copy in self.cones if (load := as_load(copy.args[0]))}
        if len(loads) < len(self.cones) or self.grid.attrs["workgroup"] % self.context.target.wave:
            return {}
        written = written_by([self.grid])
        return {} if any(self.aliasing.may_overlap_any(x.attrs["buffer"], written) for x in loads.values()) else loads

    def deferrable_products(self) -> list[Node]:
        """The body's products, if each reads only rings and may still be running when its trip's other work is done."""
        products, uses = [node for node in self.body.walk() if node.op is ops.DOT], count_uses(self.body)
        carried = dict(zip(self.body.yields, self.body.params, strict=True))
        is_deferrable = all(
            isinstance(node.attrs["scheme"], GroupScheme)
            and all(operand in self.cones for operand in node.args[:2])
            and carried.get(node) is node.args[2]
            and uses[node] == uses[node.args[2]] == 1
            for node in products
        )
        return products if is_deferrable and not self.sums_in_pieces else []

    def stages_that_fit(
        self, stage_bytes: int, workgroups: int, beside: Iterable[Node] = (), reserved: int = _RESERVED_BYTES
    ) -> int:
        """With so many workgroups on a compute unit, if the nodes `beside` cannot reuse the rings' place."""
        fixed = [x for x in self.grid.regions[0].body if x.op is ops.TO_SHARED and "read_as" in x.attrs]
        others: int = sum(x.attrs["shared_bytes"] for x in {*fixed, *self.body.body, *beside} if self._stays_shared(x))
        return (self.context.target.shared_bytes // workgroups - reserved - others) // stage_bytes

    def _stays_shared(self, node: Node) -> bool:
        return "shared_bytes" in node.attrs and node not in self.cones

    def fits_twice(self) -> bool:
        """Whether two workgroups' registers hold their products' results, as a back end may then be told to ensure."""
        results = sum(prod(node.sizes) for node in self.body.walk() if node.op is ops.DOT)
        return bool(
            2 * (results + _OTHER_REGISTERS * self.grid.attrs["workgroup"]) <= self.context.target.unit_registers
        )

    def is_starved(self, workgroups: int) -> bool:
        return is_long(self.loop, self.context.facts) and self.is_alone(workgroups)

    def is_alone(self, workgroups: int) -> bool:
        """Whether too few other workgroups work while the loop waits, where so many fit on a compute unit."""
        facts, count = self.context.facts, expr.product(tile_counts(self.grid))
        target = self.context.target
        trip = trip_of(self.loop, target)
        copies = 1 + self.sums_in_pieces  # of the sums
        fills_registers = copies * trip.summed > _MOST_SUMS * 4 * target.unit_registers
        most = target.compute_units * max(TRIP_BYTES // max(trip.loaded, 1), 1)
        is_alone = 1 if workgroups < 2 or fills_registers else expr.at_most(count, most)
        return facts.prefers(is_alone, "few workgroups share each compute unit")

    def trips_to_hide_latency(self) -> int:
        target = self.context.target
        return trips_ahead(trip_of(self.loop, target), target.rates.load_bytes)

    def ring(self, copy: Node, arrangement: Arrangement, stages: int, stage_bytes: int, signal_bytes: int = 0) -> Node:
        attrs = {"arrangement": arrangement, "stages": stages, "stage_bytes": stage_bytes}
        attrs |= {"has_signals": bool(signal_bytes), "shared_bytes": stages * (stage_bytes + signal_bytes)}
        return self.b.emit(ops.RING, (), copy.dtype, arrangement.shape, **attrs)

    def of_trip(self, load: Node, start: Index) -> Node:
        """The load as the trip with this start makes it. If there is no such trip, it touches nothing."""
        moved = load.map_expressions(lambda x: expr.substitute(x, {self.variable: start}))
        if isinstance(size := expr.minimum(self.step, self.stop - self.variable), expr.Expr) and size in load.shape:
            return moved.copy()
        # Of `start`, since the variable's own bounds may say that it is always below the stop.
        return moved.with_attrs(when=expr.all_of([moved.attrs["when"], expr.less(start, self.stop)]))

    def consume(
        self,
        rings: Mapping[Node, Node],
        carried: Sequence[Node],
        deferred: Sequence[Node] = (),
        copier: Rewriter | None = None,
    ) -> list[Node]:
        """The loop's body, with its copies read from rings. Gives what it yields."""
        copier = copier or Rewriter()
        copier.region = self.b.region
        copier.new.update(zip(self.body.params, carried, strict=True))
        for node in self.body.body:
            if node in rings:
                attrs = {"trip": self.trip, "arrangement": rings[node].attrs["arrangement"]}
                copier.visit(stage := node.copy(op=ops.STAGE, args=(rings[node],), attrs=attrs))
                copier.new[node] = copier.new[stage]
            elif node in deferred:
                copier.visit(marked := node.with_attrs(is_deferred=True))
                copier.new[node] = copier.new[marked]
            else:
                copier.visit(node)
        return [copier.new.get(value, value) for value in self.body.yields]

    def is_only_loop(self) -> bool:
        """Whether the kernel has no other loop, and this one is under no condition."""
        region = self.grid.regions[0]
        loops = [node for node in region.walk() if node.op is ops.LOOP or node.op is ops.WHILE]
        return len(loops) == 1 and loops[0] in region.body

    def is_first(self) -> bool:
        """Whether `start_early` would reach the start of the region."""
        return all(map(_may_be_passed, self.b.region.body[: self.first]))

    def start_early(self) -> None:
        """Move what has been built so far ahead of the loads and arithmetic before it, which it does not need."""
        body, at = self.b.region.body, self.first
        while at and _may_be_passed(body[at - 1]):
            at -= 1
        body[at:] = body[self.first :] + body[at : self.first]

    def barrier(self, **attrs: Any) -> None:
        self.b.emit(ops.BARRIER, orders_global=False, **attrs)

    def finish(self, initial: Sequence[Node], body: Region) -> None:
        """The new loop, whose first results are the old one's."""
        results = self.loop.results + parameters_like(initial[len(self.loop.results) :])
        self.b.add(self.loop.copy(args=tuple(initial), regions=(body,), results=results))

    def note(self, text: str) -> None:
        self.context.notes.append(f"{self.loop.line}: {text}")


def _may_be_passed(node: Node) -> bool:
    """Passing a brief user of shared memory would keep the rings from reusing its place."""
    is_brief = node.op is ops.FROM_SHARED or ("shared_bytes" in node.attrs and "read_as" not in node.attrs)
    return not (is_brief or node.op is ops.BIND or node.regions or writes(node))
