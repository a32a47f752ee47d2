"""Pipelining by copies from global to shared memory that lanes start and that pass through no register."""

from __future__ import annotations

from collections.abc import Sequence

from rocroller.ir import ops
from rocroller.ir.expr import Index
from rocroller.ir.nodes import Node
from rocroller.passes.accesses import VECTOR_BYTES, contiguous_axis
from rocroller.passes.pipelining.base import Pipeline
from rocroller.passes.tiling import WAVES


def directly(job: Pipeline) -> bool:
    """A trip starts the copies of a later one, uses its own stage, and waits for the next, all with one barrier."""
    loads = job.plain_loads() if job.context.target.has_direct_copies else {}
    if not loads or not all(_is_whole_vectors(job, copy, load) for copy, load in loads.items()):
        return False
    b, piece_bytes = job.b, VECTOR_BYTES * job.grid.attrs["workgroup"]
    counts = {copy: -(-copy.attrs["shared_bytes"] // piece_bytes) for copy in loads}
    pieces = [(copy, number) for copy, count in counts.items() for number in range(count)]
    if not (stages := _stages(job, len(pieces) * piece_bytes)):
        return False
    job.resident = 1 + (job.fits_twice() and stages <= job.stages_that_fit(len(pieces) * piece_bytes, 2))
    rings = {x: job.ring(x, x.attrs["arrangement"], stages, count * piece_bytes) for x, count in counts.items()}
    deferred = job.deferrable_products()

    def start(at: Index, trip: Index) -> None:
        made = {copy: job.of_trip(load, at) for copy, load in loads.items()}
        for copy, number in pieces:
            attrs = {"trip": trip, "piece": number, "ends_group": (copy, number) == pieces[-1]}
            b.add(made[copy].with_attrs(**attrs).copy(op=ops.COPY, args=(rings[copy],), layout=None))

    def await_next() -> None:
        job.barrier(pending=((stages - 2) * len(pieces), stages - 2))

    def trip(*carried: Node) -> Sequence[Node]:
        later = job.variable + (stages - 1) * job.step, job.trip + stages - 1
        if deferred:  # they hide the copies' arithmetic
            yields = job.consume(rings, carried, deferred)
            start(*later)
            b.emit(ops.AWAIT_PRODUCTS, pending=0)
        else:
            start(*later)
            yields = job.consume(rings, carried)
        await_next()
        return yields

    for number in range(stages - 1):
        start(number * job.step, number)
    job.start_early()
    await_next()
    job.finish(job.loop.args, b.record(job.body.params, trip))
    job.barrier(pending=(0, 0))  # the copies for trips past the end write zeros
    b.emit(ops.CLOSE, list(rings.values()))
    job.note(f"copies straight into {stages} stages of shared memory.")
    return True


def _stages(job: Pipeline, stage_bytes: int) -> int | None:
    """Two do only where another workgroup fills the waits. Otherwise registers, which add a stage, do better."""
    half, whole = (job.stages_that_fit(stage_bytes, workgroups) for workgroups in (2, 1))
    if asked := job.context.config.stages:
        return asked if asked <= whole else None
    shared: int = 2 + (job.grid.attrs["workgroup"] > WAVES * job.context.target.wave)
    if half >= shared and not job.is_alone(2):
        return shared
    return min(whole, 1 + max(job.trips_to_hide_latency(), 2)) if whole > 2 else None


def _is_whole_vectors(job: Pipeline, copy: Node, load: Node) -> bool:
    arrangement, width = copy.attrs["arrangement"], VECTOR_BYTES // copy.dtype.itemsize
    axis = contiguous_axis(load.attrs["offset"], load.shape)
    return (
        axis is not None
        and axis == arrangement.order[0]
        and (arrangement.chunk if arrangement.periods else arrangement.shape[axis]) % width == 0
        and job.indices.widest(load, axis) == width
        and job.indices.is_small(load.attrs["buffer"])
    )
