"""Pipelining by a copy engine, which fetches a whole tile at one thread's word."""

from __future__ import annotations

from collections.abc import Container, Sequence

from rocroller.ir import expr, ops
from rocroller.ir.expr import Index, Var
from rocroller.ir.layouts import Arrangement
from rocroller.ir.nodes import Node, Region
from rocroller.ir.plan import TensorMap
from rocroller.ir.target import GroupScheme
from rocroller.passes.accesses import contiguous_axis
from rocroller.passes.grids import tile_counts
from rocroller.passes.lanes.rings import SIGNAL_BYTES
from rocroller.passes.layouts.moves import panelled
from rocroller.passes.pipelining.base import RESERVED_BYTES, Pipeline
from rocroller.passes.pipelining.persistence import Rounds
from rocroller.passes.pipelining.tensor_maps import box_of
from rocroller.passes.simplify import count_uses

_MOST_STAGES, _FEWEST_STAYING_STAGES = 8, 3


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
    is_coarse = any("longest_sum" in node.attrs for node in deferred)  # then it must end within its own trip
    deferred = deferred[-1:] if is_coarse else deferred
    # Two workgroups on a compute unit fill each other's gaps. A product in the background holds on to one more stage.
    is_shared = half >= 2 + bool(deferred) and not job.is_starved(2)
    stages = job.context.config.stages or min(half if is_shared else max(whole, 2), _MOST_STAGES)
    rounds, trips = None, expr.cdiv(job.stop, step)
    if deferred and not is_shared and (staying := _stages_if_staying(job, sum(sizes.values()), stages)):
        rounds = job.rounds = Rounds(job.grid, job.context.target.compute_units, trips)
        stages, job.trip = staying, job.trip + rounds.first_trip
    rings = {copy: job.ring(copy, box[0], stages, sizes[copy], SIGNAL_BYTES) for copy, box in boxes.items()}
    # Without a product in the background, a stage to spare lets waves drift a trip apart and fill each other's gaps.
    ahead, leader = stages - (bool(deferred) or stages > 2), next(iter(rings.values()))

    def fetch(moved: dict[Var, Index], trip: Index, when: Index) -> None:
        for copy, (_, array, first) in boxes.items():
            index = tuple(expr.substitute(at, moved) for at in first)
            b.emit(ops.FETCH, (rings[copy],), trip=trip, buffer=array.buffer, array=array, index=index, when=when)

    def release(trip: Index, when: Index) -> None:
        b.emit(ops.RELEASE, (leader,), trip=trip, when=when)

    def trip(*carried: Node) -> Sequence[Node]:
        yields = job.consume(rings, carried, deferred=deferred)
        if not deferred:
            release(job.trip, 1)
        elif not is_coarse:
            b.emit(ops.AWAIT_PRODUCTS, pending=len(deferred))
            release(job.trip + stages - 1, expr.less(0, variable))
        start = variable + ahead * step
        moved, when = {variable: start}, expr.less(start, job.stop)
        if rounds:  # past the end are the next tile's first trips
            moved = {variable: expr.select(when, start, start - trips * step), **rounds.of_next_if(expr.not_(when))}
            when = expr.any_of([when, rounds.has_next])
        b.emit(ops.RECLAIM, (leader,), trip=job.trip + ahead, when=when)
        fetch(moved, job.trip + ahead, when)
        if is_coarse:  # its first piece has hidden the refill
            b.emit(ops.AWAIT_PRODUCTS, pending=0)
            release(job.trip, 1)
        return yields

    for number in range(ahead):
        fetch({variable: number * step}, number, expr.less(number * step, job.stop))
    job.start_early()
    job.barrier()
    job.finish(job.loop.args, b.record(job.body.params, trip))
    if deferred:
        b.emit(ops.AWAIT_PRODUCTS, pending=0)
    if rounds and not is_coarse:
        release(rounds.first_trip + trips + stages - 1, 1)
    if not rounds:
        job.barrier()  # the signals must outlive every wave's last release
    b.emit(ops.CLOSE, list(rings.values()))
    job.note(f"the copy engine fills {stages} stages{', for tile after tile' * bool(rounds)}.")
    return True


def _stages_if_staying(job: Pipeline, stage_bytes: int, usual: int) -> int | None:
    """If workgroups should stay for further tiles: the stages that fit beside all else that uses shared memory."""
    grid, facts, body = job.grid, job.context.facts, job.grid.regions[0].body
    loops = [node for node in grid.regions[0].walk() if node.op is ops.LOOP or node.op is ops.WHILE]
    if len(loops) > 1 or loops[0] not in body or not facts.is_host(job.stop) or not job.is_first():
        return None
    others = sum(
        node.attrs.get("shared_bytes", 0) for top in body if top is not loops[0] for node in Region(body=[top]).walk()
    )
    stages = min((job.context.target.shared_bytes - RESERVED_BYTES - others) // stage_bytes, usual)
    if stages < (job.context.config.stages or _FEWEST_STAYING_STAGES):
        return None
    tiles, units = expr.product(tile_counts(grid)), job.context.target.compute_units
    needs = [
        expr.less(stages * job.step, job.stop),
        *(expr.less(x, 2**30) for x in (tiles * job.stop // units, *grid.attrs["stops"])),
    ]
    stays = facts.prefers(expr.less(units, tiles), "there are more tiles than compute units")
    return stages if stays and facts.holds(expr.all_of(needs), "a product's loop is longer than its pipeline") else None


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
