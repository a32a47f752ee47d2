"""Pipelining through registers, which serves any load and any arithmetic on it."""

from __future__ import annotations

from collections.abc import Sequence

from rocroller.ir import expr, ops
from rocroller.ir.builder import substituting
from rocroller.ir.expr import Index, Var
from rocroller.ir.nodes import Node, parameters_like
from rocroller.passes.pipelining.base import Pipeline


def through_registers(job: Pipeline) -> bool:
    """A trip reads the ring, refills it from registers, and loads into those registers a later trip's tiles."""
    b, variable, step, count = job.b, job.variable, job.step, len(job.loop.args)
    ahead = (job.context.config.stages or _stages(job)) - 1
    needed = list(dict.fromkeys(node for cone in job.cones.values() for node in cone))
    loads = [node for node in needed if node.op is ops.LOAD]
    rings = {copy: job.ring(copy, copy.attrs["arrangement"], 1, copy.attrs["shared_bytes"]) for copy in job.cones}
    # A compute unit can await only so many bytes, so half of the loads are made as the next trip begins.
    early = loads[: -(-len(loads) // 2)] if ahead == 1 else loads
    late = loads[len(early) :]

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
            b.emit(ops.FILL, (ring, copier.new[copy.args[0]]))

    def trip(start: Index, values: Sequence[Node]) -> list[Node]:
        waiting = *values[count:], *load(start + step, late)
        yields = job.consume(rings, values[:count], copier=None if ahead == 1 else substituting({variable: start}))
        job.barrier()
        fill(start + step, waiting)
        latest = load(start + (ahead + 1) * step, early)
        job.barrier()
        return [*yields, *waiting[len(loads) :], *latest]

    def parameters(start: Index) -> tuple[Node, ...]:
        tiles = [job.of_trip(node, start + (later + 1) * step) for later in range(ahead) for node in early]
        return (job.body.params if ahead == 1 else parameters_like(job.body.params)) + parameters_like(tiles)

    def unrolled(*values: Node) -> Sequence[Node]:
        for later in range(ahead):
            values = tuple(trip(group + later * step, values))
        return values

    fill(0, load(0, loads))
    initial: Sequence[Node] = [*job.loop.args, *(x for later in range(ahead) for x in load((later + 1) * step, early))]
    job.barrier()
    done: Index = 0
    if ahead > 1:  # unrolled, each trip's tiles stay in the registers that they were loaded into
        group, done = Var(f"{variable}_group", 0), expr.maximum(job.stop, 0) // (ahead * step) * ahead * step
        body = b.record(parameters(group), unrolled)
        attrs = {"variable": group, "stop": done, "step": ahead * step, "is_unrolled": True}
        initial = b.nest(ops.LOOP, initial, [body], parameters(done), **attrs)
    body = b.record(parameters(done + variable), lambda *values: trip(done + variable, values))
    job.finish(initial, body, stop=job.stop - done, **({"is_unrolled": True} if ahead > 1 else {}))
    job.note(f"loads {ahead + 1} trips ahead, through registers.")
    return True


def _stages(job: Pipeline) -> int:
    """More than two cost registers and code, so they are only for loops that would otherwise wait."""
    ahead = job.trips_to_hide_latency()
    fitting = job.context.target.shared_bytes // sum(copy.attrs["shared_bytes"] for copy in job.cones)
    return 1 + (ahead if ahead > 1 and not job.context.shrink and job.is_starved(fitting) else 1)
