"""Pipelining through registers, which serves any load and any arithmetic on it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial
from math import prod

from rocroller.ir import expr, ops
from rocroller.ir.builder import substituting
from rocroller.ir.dtypes import PACKED_WIDTHS, bool_
from rocroller.ir.expr import Index, Var
from rocroller.ir.nodes import Node, Region, parameters_like
from rocroller.passes.loops import trip_of
from rocroller.passes.pipelining.base import Pipeline

_SMALL_SHARE = 8  # a load is small beside one of this many times its bytes


def through_registers(job: Pipeline) -> bool:
    """A trip reads the ring, refills it from registers, and loads into those registers a later trip's tiles.

    A ring of two stages is refilled while it is read, which saves one of a trip's two barriers."""
    b, variable, step, count = job.b, job.variable, job.step, len(job.loop.args)
    ahead = (job.context.config.stages or _stages(job)) - 1
    needed = list(dict.fromkeys(node for cone in job.cones.values() for node in cone))
    loads = [node for node in needed if node.op is ops.LOAD]
    stages = 2 if ahead > 1 and _has_room_for_two(job) else 1
    rings = {copy: job.ring(copy, copy.attrs["arrangement"], stages, copy.attrs["shared_bytes"]) for copy in job.cones}
    # A compute unit can await only so many bytes, so half of the loads are made as the next trip begins.
    late = _later_half(loads) if ahead == 1 and not _straddles_lines(job) else []
    early = [node for node in loads if node not in late]
    loads, copies = early + late, itertools.count()

    def load(start: Index, nodes: Sequence[Node]) -> list[Node]:
        return [b.add(job.of_trip(node, start)) for node in nodes]

    def fill(start: Index, loaded: Sequence[Node]) -> None:
        copier = substituting({variable: start})
        copier.region = b.region
        copier.new.update(zip(loads, loaded, strict=False))
        for node in needed:
            if node.op is not ops.LOAD:
                copier.visit(node)
        for copy, ring in rings.items():
            b.emit(ops.FILL, (ring, copier.new[copy.args[0]]), trip=start // step)

    def refill(start: Index, loaded: Sequence[Node]) -> None:
        if stages == 1:
            job.barrier()
        fill(start, loaded)

    def consume(start: Index, carried: Sequence[Node]) -> list[Node]:
        if ahead == 1:
            return job.consume(rings, carried)
        number, bound = next(copies), (x.attrs["variable"] for x in job.body.walk() if x.op is ops.BIND)
        own = {x: Var(f"{x}_{variable}_{number}", x.lo, x.hi) for x in bound}  # a variable has one value in its scope
        return job.consume(rings, carried, copier=substituting({variable: start} | own))

    def trip(start: Index, values: Sequence[Node]) -> list[Node]:
        waiting = *values[count:], *load(start + step, late)
        yields = consume(start, values[:count])
        refill(start + step, waiting)
        latest = load(start + (ahead + 1) * step, early)
        job.barrier()
        return [*yields, *waiting[len(loads) :], *latest]

    def in_flight(start: Index) -> tuple[Node, ...]:
        return parameters_like([job.of_trip(x, start + (later + 1) * step) for later in range(ahead) for x in early])

    fill(0, load(0, loads))
    initial = [*job.loop.args, *(x for later in range(ahead) for x in load((later + 1) * step, early))]
    job.barrier()
    job.note(f"loads {ahead + 1} trips ahead, through registers.")
    if ahead == 1:
        job.finish(initial, b.record(job.body.params + in_flight(variable), lambda *values: trip(variable, values)))
        return True

    # Unrolled, each trip's tiles stay in the registers that they were loaded into. The last, odd trips load nothing.
    def unrolled(*values: Node) -> Sequence[Node]:
        for later in range(ahead):
            values = tuple(trip(first + later * step, values))
        return values

    def odd_trip(later: int, carried: Sequence[Node]) -> list[Node]:
        if later:
            refill(done + later * step, results[count + (later - 1) * len(loads) :])
            job.barrier()
        return consume(done + later * step, carried)

    group, groups = Var(f"{variable}_group", 0), expr.cdiv(expr.maximum(job.stop, 0), step) // ahead
    first, done = group * ahead * step, groups * ahead * step
    body = b.record(parameters_like(job.body.params) + in_flight(first), unrolled)
    attrs = {"variable": group, "stop": groups, "step": 1, "is_unrolled": True}
    results = b.nest(ops.LOOP, initial, [body], parameters_like(job.body.params) + in_flight(done), **attrs)
    carried = results[:count]
    for later in range(ahead - 1):
        arms = b.record((), partial(odd_trip, later, carried)), Region(yields=carried)
        is_made = b.number(expr.less(done + later * step, job.stop), bool_)
        carried = b.nest(
            ops.BRANCH, [is_made], arms, job.loop.results if later == ahead - 2 else parameters_like(carried)
        )
    return True


def _has_room_for_two(job: Pipeline) -> bool:
    """Whether a second stage would take no other workgroup's place."""
    size = sum(copy.attrs["shared_bytes"] for copy in job.cones)
    fits = not job.context.shrink and job.stages_that_fit(size, 1, reserved=0) >= 2
    return fits and job.is_starved(job.context.target.shared_bytes // size)


def _straddles_lines(job: Pipeline) -> bool:
    """Whether an operand is 6-bit elements as they are packed. Its rows end within cache lines, so the cache takes
    longer over a trip's loads than the products do, and none of them can be late."""
    return any(PACKED_WIDTHS.get(dtype) == 6 for node in job.body.body for dtype in node.attrs.get("formats", ()))


def _later_half(loads: Sequence[Node]) -> list[Node]:
    """Small loads, such as those of scales, do not count."""
    sizes = {node: prod(node.sizes) * node.dtype.itemsize for node in loads}
    large = [node for node in loads if sizes[node] * _SMALL_SHARE > max(sizes.values())]
    return large[-(-len(large) // 2) :]


def _stages(job: Pipeline) -> int:
    """More than two cost registers and code, so they are only for loops that would otherwise wait."""
    target, size = job.context.target, sum(copy.attrs["shared_bytes"] for copy in job.cones)
    summed = trip_of(job.loop, target).summed
    if summed >= 2 * target.unit_registers:
        return 2  # the sums take half of the registers, so more would spill and shrink the tile
    half_the_registers = (target.lane_registers + 1) // 2 * 4 * job.grid.attrs["workgroup"]
    room = min(half_the_registers, (4 * target.unit_registers - summed) // 2)
    ahead, fitting = min(job.trips_to_hide_latency(), room // size), target.shared_bytes // size
    return 1 + (ahead if ahead > 1 and not job.context.shrink and job.is_starved(fitting) else 1)
