"""Pipelining by a copy engine, which fetches a whole tile at one thread's word."""

from __future__ import annotations

from collections.abc import Container, Sequence

from rocroller.ir import expr, ops
from rocroller.ir.expr import Index
from rocroller.ir.layouts import Arrangement
from rocroller.ir.nodes import Node, Region
from rocroller.ir.plan import TensorMap
from rocroller.ir.target import GroupScheme
from rocroller.passes.accesses import contiguous_axis
from rocroller.passes.lanes.rings import SIGNAL_BYTES
from rocroller.passes.layouts.moves import panelled
from rocroller.passes.pipelining.base import Pipeline
from rocroller.passes.pipelining.tensor_maps import box_of
from rocroller.passes.simplify import count_uses

_MOST_STAGES = 8


def by_engine(job: Pipeline) -> bool:
    """A trip waits for its stage, uses it, and has the engine refill the oldest stage that nothing still reads."""
    loads = job.plain_loads() if job.context.target.has_copy_engine else {}
    boxes = {copy: box for copy, load in loads.items() if (box := _box(job, copy, load))}
    if len(boxes) < len(job.cones):
        return False
    b, variable, step = job.b, job.variable, job.step
    sizes = {copy: box[0].size * copy.dtype.itemsize for copy, box in boxes.items()}
    half, whole = (job.stages_that_fit(sum(sizes.values()), workgroups) for workgroups in (2, 1))
    deferred = _deferrable_products(job.body, boxes)
    # Two workgroups on a compute unit fill each other's gaps. A product in the background holds on to one more stage.
    is_shared = half >= 2 + bool(deferred) and not job.is_starved(2)
    stages = job.context.config.stages or min(half if is_shared else max(whole, 2), _MOST_STAGES)
    rings = {copy: job.ring(copy, box[0], stages, sizes[copy], SIGNAL_BYTES) for copy, box in boxes.items()}
    # Without a product in the background, a stage to spare lets waves drift a trip apart and fill each other's gaps.
    ahead, leader = stages - (bool(deferred) or stages > 2), next(iter(rings.values()))

    def fetch(start: Index, trip: Index) -> None:
        for copy, (_, array, first) in boxes.items():
            index, when = tuple(expr.substitute(at, {variable: start}) for at in first), expr.less(start, job.stop)
            b.emit(ops.FETCH, (rings[copy],), trip=trip, buffer=array.buffer, array=array, index=index, when=when)

    def trip(*carried: Node) -> Sequence[Node]:
        yields = job.consume(rings, carried, deferred=deferred)
        if deferred:
            b.emit(ops.AWAIT_PRODUCTS, pending=len(deferred))
        read, is_read = (job.trip + stages - 1, expr.less(0, variable)) if deferred else (job.trip, 1)
        b.emit(ops.RELEASE, (leader,), trip=read, when=is_read)
        b.emit(ops.RECLAIM, (leader,), trip=job.trip + ahead, when=expr.less(variable + ahead * step, job.stop))
        fetch(variable + ahead * step, job.trip + ahead)
        return yields

    for number in range(ahead):
        fetch(number * step, number)
    job.start_early()
    job.barrier()
    job.finish(job.loop.args, b.record(job.body.params, trip))
    if deferred:
        b.emit(ops.AWAIT_PRODUCTS, pending=0)
    b.emit(ops.CLOSE, list(rings.values()))
    job.note(f"the copy engine fills {stages} stages.")
    return True


def _box(job: Pipeline, copy: Node, load: Node) -> tuple[Arrangement, TensorMap, tuple[Index, ...]] | None:
    axis = contiguous_axis(load.attrs["offset"], load.shape)
    if axis is None or len(load.shape) != 2:
        return None
    arrangement = copy.attrs["arrangement"]
    if not copy.attrs.get("is_fixed"):
        arrangement = panelled(load.sizes, axis, copy.dtype.itemsize)
    if arrangement.shape != load.sizes or arrangement.order[0] != axis:
        return None
    box = box_of(load, arrangement, job.loop, job.indices)
    return box and (arrangement, *box)


def _deferrable_products(region: Region, rings: Container[Node]) -> list[Node]:
    """The body's products, if each may still be running when the next trip begins."""
    products, uses = [node for node in region.walk() if node.op is ops.DOT], count_uses(region)
    carried = dict(zip(region.yields, region.params, strict=True))
    is_deferrable = all(
        isinstance(node.attrs["scheme"], GroupScheme)
        and all(operand in rings for operand in node.args[:2])
        and carried.get(node) is node.args[2]
        and uses[node] == uses[node.args[2]] == 1
        for node in products
    )
    return products if is_deferrable else []
