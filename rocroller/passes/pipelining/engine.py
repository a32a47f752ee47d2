"""Pipelining by a copy engine, which fetches a whole tile at one thread's word."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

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
from rocroller.passes.pipelining.base import Pipeline
from rocroller.passes.pipelining.persistence import Rounds
from rocroller.passes.pipelining.tensor_maps import box_of
from rocroller.passes.simplify import count_uses

_MOST_STAGES, _FEWEST_STAYING_STAGES = 8, 3

type _Box = tuple[Arrangement, TensorMap, tuple[Index, ...]]


def by_engine(job: Pipeline) -> bool:
    """A trip waits for its stage, uses it, and has the engine refill the oldest stage that nothing still reads."""
    loads = job.plain_loads() if job.context.target.has_copy_engine else {}
    boxes = {copy: box for copy, load in loads.items() if (box := _box(job, copy, load))}
    if len(boxes) < len(job.cones):
        return False
    if not (deferred := _deferrable_products(job.body, boxes)):
        _Feed(job, boxes, ()).build()
    elif job.sums_in_pieces:
        _CoarseFeed(job, boxes, deferred[-1:]).build()
    else:
        _TrailingFeed(job, boxes, deferred).build()
    return True


class _Feed:
    """A loop that has done with its stage before the refill. Subclasses leave `deferred` products running."""

    def __init__(self, job: Pipeline, boxes: Mapping[Node, _Box], deferred: Sequence[Node]) -> None:
        self.job, self.b, self.boxes, self.deferred = job, job.b, boxes, deferred
        self.trips = expr.cdiv(job.stop, job.step)
        sizes = {copy: box[0].size * copy.dtype.itemsize for copy, box in boxes.items()}
        half, whole = (job.stages_that_fit(sum(sizes.values()), workgroups) for workgroups in (2, 1))
        # Two workgroups on a compute unit fill each other's gaps. A product in the background holds one more stage.
        is_shared = half >= 2 + bool(deferred) and not job.is_starved(2)
        stages = job.context.config.stages or min(half if is_shared else max(whole, 2), _MOST_STAGES)
        if deferred and not is_shared and (staying := _stages_if_staying(job, sum(sizes.values()), stages)):
            job.rounds = Rounds(job.grid, job.context.target.compute_units, self.trips)
            stages, job.trip = staying, job.trip + job.rounds.first_trip
        self.rings = {copy: job.ring(copy, box[0], stages, sizes[copy], SIGNAL_BYTES) for copy, box in boxes.items()}
        # With no product in the background, a stage to spare lets waves drift a trip apart and fill each other's gaps.
        self.stages, self.ahead = stages, stages - (bool(deferred) or stages > 2)
        self.leader = next(iter(self.rings.values()))  # whose signals say that all the rings' stages have been read

    def build(self) -> None:
        job = self.job
        for number in range(self.ahead):
            self.fetch({job.variable: number * job.step}, number, expr.less(number * job.step, job.stop))
        job.start_early()
        job.barrier()
        job.finish(job.loop.args, self.b.record(job.body.params, self.trip))
        if self.deferred:
            self.b.emit(ops.AWAIT_PRODUCTS, pending=0)
        self.end_tile()
        if not job.rounds:
            job.barrier()  # the signals must outlive every wave's last release
        self.b.emit(ops.CLOSE, list(self.rings.values()))
        job.note(f"the copy engine fills {self.stages} stages{', for tile after tile' * bool(job.rounds)}.")

    def trip(self, *carried: Node) -> Sequence[Node]:
        yields = self.job.consume(self.rings, carried, deferred=self.deferred)
        self.end_trip()
        return yields

    def end_trip(self) -> None:
        self.release(self.job.trip)
        self.refill()

    def end_tile(self) -> None:
        pass

    def release(self, trip: Index, when: Index = 1) -> None:
        self.b.emit(ops.RELEASE, (self.leader,), trip=trip, when=when)

    def refill(self) -> None:
        job = self.job
        start = job.variable + self.ahead * job.step
        moved, when = {job.variable: start}, expr.less(start, job.stop)
        if job.rounds:  # past the end are the next tile's first trips
            moved = {job.variable: expr.select(when, start, start - self.trips * job.step)}
            moved |= job.rounds.of_next_if(expr.not_(when))
            when = expr.any_of([when, job.rounds.has_next])
        self.b.emit(ops.RECLAIM, (self.leader,), trip=job.trip + self.ahead, when=when)
        self.fetch(moved, job.trip + self.ahead, when)

    def fetch(self, moved: dict[Var, Index], trip: Index, when: Index) -> None:
        for copy, (_, array, first) in self.boxes.items():
            ring, index = self.rings[copy], tuple(expr.substitute(at, moved) for at in first)
            self.b.emit(ops.FETCH, (ring,), trip=trip, buffer=array.buffer, array=array, index=index, when=when)


class _TrailingFeed(_Feed):
    """A trip's products run on into the next, which releases their stage."""

    def end_trip(self) -> None:
        self.b.emit(ops.AWAIT_PRODUCTS, pending=len(self.deferred))
        self.release(self.job.trip + self.stages - 1, expr.less(0, self.job.variable))
        self.refill()

    def end_tile(self) -> None:
        if self.job.rounds:
            self.release(self.job.rounds.first_trip + self.trips + self.stages - 1)


class _CoarseFeed(_Feed):
    """A product that is summed in pieces must end within its own trip. Its first piece hides the refill."""

    def end_trip(self) -> None:
        self.refill()
        self.b.emit(ops.AWAIT_PRODUCTS, pending=0)
        self.release(self.job.trip)


def _stages_if_staying(job: Pipeline, stage_bytes: int, usual: int) -> int | None:
    """If workgroups should stay for further tiles: the stages that fit beside all else that uses shared memory."""
    grid, facts, body = job.grid, job.context.facts, job.grid.regions[0].body
    loops = [node for node in grid.regions[0].walk() if node.op is ops.LOOP or node.op is ops.WHILE]
    if len(loops) > 1 or loops[0] not in body or not facts.is_host(job.stop) or not job.is_first():
        return None
    others = Region(body=[node for node in body if node is not loops[0]]).walk()
    stages = min(job.stages_that_fit(stage_bytes, 1, others), usual)
    if stages < (job.context.config.stages or _FEWEST_STAYING_STAGES):
        return None
    tiles, units = expr.product(tile_counts(grid)), job.context.target.compute_units
    needs = [
        expr.less(stages * job.step, job.stop),
        *(expr.less(x, 2**30) for x in (tiles * job.stop // units, *grid.attrs["stops"])),
    ]
    stays = facts.prefers(expr.less(units, tiles), "there are more tiles than compute units")
    return stages if stays and facts.holds(expr.all_of(needs), "a product's loop is longer than its pipeline") else None


def _box(job: Pipeline, copy: Node, load: Node) -> _Box | None:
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
