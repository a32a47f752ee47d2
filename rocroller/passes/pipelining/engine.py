"""Pipelining by a copy engine, which fetches a whole tile at one thread's word."""

from __future__ import annotations

from collections.abc import Sequence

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

_MOST_STAGES, _FEWEST_GOOD_STAGES = 8, 3


def by_engine(job: Pipeline) -> bool:
    """A trip waits for its stage, uses it, and has the engine refill the oldest stage that nothing still reads."""
    loads = job.plain_loads() if job.context.target.has_copy_engine else {}
    boxes = {copy: box for copy, load in loads.items() if (box := _box(job, copy, load))}
    if len(boxes) < len(job.cones):
        return False
    b, variable, step = job.b, job.variable, job.step
    sizes = {copy: box[0].size * copy.dtype.itemsize for copy, box in boxes.items()}
    # As many stages as fit; but if two workgroups could share a compute unit and still have enough, as fit in half.
    half, whole = (job.stages_that_fit(sum(sizes.values()), workgroups) for workgroups in (2, 1))
    stages = job.context.config.stages or min(half if half >= _FEWEST_GOOD_STAGES else max(whole, 2), _MOST_STAGES)
    rings = {copy: job.ring(copy, box[0], stages, sizes[copy], SIGNAL_BYTES) for copy, box in boxes.items()}
    deferred = _deferrable_products(job.body, rings)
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
        if __import__("os").environ.get("LOCK"):
            job.barrier()
        else:
            b.emit(ops.RELEASE, (leader,), trip=job.trip + (stages - 1 if deferred else 0), when=expr.less(0, variable) if deferred else 1)
            b.emit(ops.RECLAIM, (leader,), trip=job.trip + ahead, when=expr.less(variable + ahead * step, job.stop))
        fetch(variable + ahead * step, job.trip + ahead)
        return yields

    for number in range(ahead):
        fetch(number * step, number)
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


def _deferrable_products(region: Region, rings: dict[Node, Node]) -> list[Node]:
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
