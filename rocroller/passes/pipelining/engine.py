"""Pipelining by a copy engine, which fetches a whole tile at one thread's word."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rocroller.ir import expr, ops
from rocroller.ir.expr import Index, Var
from rocroller.ir.layouts import Arrangement
from rocroller.ir.nodes import Node, Region
from rocroller.ir.plan import TensorMap
from rocroller.passes.accesses import contiguous_axis
from rocroller.passes.grids import tile_counts
from rocroller.passes.lanes.rings import SIGNAL_BYTES
from rocroller.passes.layouts.moves import panelled
from rocroller.passes.loops import is_long
from rocroller.passes.pipelining.base import Pipeline
from rocroller.passes.pipelining.pairs import common_to_pairs
from rocroller.passes.pipelining.persistence import Rounds
from rocroller.passes.pipelining.tensor_maps import box_of

_MOST_STAGES, _FEWEST_STAYING_STAGES = 8, 3
_LEAST_STAYING_BYTES = 16 << 10  # of a stage; smaller trips do not keep a lone workgroup busy

type _Box = tuple[Arrangement, TensorMap, tuple[Index, ...]]


def by_engine(job: Pipeline) -> bool:
    """A trip waits for its stage, uses it, and has the engine refill the oldest stage that nothing still reads."""
    loads = job.plain_loads() if job.context.target.has_copy_engine else {}
    boxes = {copy: box for copy, load in loads.items() if (box := _box(job, copy, load))}
    if len(boxes) < len(job.cones):
        return False
    deferred = job.deferrable_products()
    (_TrailingFeed if deferred else _Feed)(job, boxes, deferred).build()
    return True


class _Feed:
    """A loop that has done with its stage before the refill. A subclass leaves `deferred` products running."""

    def __init__(self, job: Pipeline, boxes: Mapping[Node, _Box], deferred: Sequence[Node]) -> None:
        self.job, self.b, self.boxes, self.deferred = job, job.b, boxes, deferred
        self.trips = expr.cdiv(job.stop, job.step)
        sizes = {copy: box[0].size * copy.dtype.itemsize for copy, box in boxes.items()}
        self.stages = self.plan(sum(sizes.values()))
        self.rings = {x: job.ring(x, box[0], self.stages, sizes[x], SIGNAL_BYTES) for x, box in boxes.items()}
        # A producer runs on until the rings are full, through any number of tiles. Otherwise a stage to spare lets
        # waves drift a trip apart, unless a product in the background holds it.
        self.ahead = 1 if job.rounds else self.stages - (bool(deferred) or self.stages > 2)
        self.common = common_to_pairs(job, {copy: box[2] for copy, box in boxes.items()})
        self.edges = {copy: _edge(job, copy, *box[:2]) for copy, box in boxes.items()}
        self.leader = next(iter(self.rings.values()))  # whose signals say that all the rings' stages have been read

    def plan(self, stage_bytes: int) -> int:
        """Gives the stages. Workgroups stay for further tiles; or else two share a compute unit and fill each other's
        gaps; or else one has it to itself."""
        job, asked = self.job, self.job.context.config.stages
        half, whole = (job.stages_that_fit(stage_bytes, workgroups) for workgroups in (2, 1))
        is_shared = half >= 2 + bool(self.deferred) and job.fits_twice() and not _is_mostly_alone(job)
        may_stay = (self.deferred or job.sums_in_pieces) and (stage_bytes >= _LEAST_STAYING_BYTES or not is_shared)
        if may_stay and (stages := _stages_if_staying(job, stage_bytes)):
            job.rounds = Rounds(job.grid, job.context.target.compute_units, self.trips)
            job.resident, job.trip = 1, job.trip + job.rounds.first_trip
            return stages
        job.resident = 1 + is_shared
        return asked or min(half if is_shared else max(whole, 2), _MOST_STAGES)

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
            attrs: dict[str, Any] = {
                "buffer": array.buffer,
                "array": array,
                "index": index,
                "is_common": copy in self.common,
            }
            self.b.emit(ops.FETCH, (ring,), trip=trip, when=when, **attrs, **self.edges[copy])


class _TrailingFeed(_Feed):
    """A trip's products run on into the next, which releases their stage."""

    def end_trip(self) -> None:
        self.b.emit(ops.AWAIT_PRODUCTS, pending=len(self.deferred))
        self.release(self.job.trip + self.stages - 1, expr.less(0, self.job.variable))
        self.refill()

    def end_tile(self) -> None:
        if self.job.rounds:
            self.release(self.job.rounds.first_trip + self.trips + self.stages - 1)


def _is_mostly_alone(job: Pipeline) -> bool:
    """Under Stream-K, a workgroup that has a whole tile outlasts the sharer beside it."""
    return is_long(job.loop, job.context.facts) if "keeps_order" in job.grid.attrs else job.is_starved(2)


def _stages_if_staying(job: Pipeline, stage_bytes: int) -> int | None:
    """If workgroups should stay for further tiles: the stages that fit beside all else that uses shared memory."""
    grid, facts, body = job.grid, job.context.facts, job.grid.regions[0].body
    if not (job.is_only_loop() and facts.is_host(job.stop) and job.is_first()):
        return None
    if not job.context.target.producers(grid.attrs["workgroup"]):
        return None
    others = Region(body=[node for node in body if node.op is not ops.LOOP]).walk()
    stages = min(job.stages_that_fit(stage_bytes, 1, others), job.context.config.stages or _MOST_STAGES)
    if stages < (job.context.config.stages or _FEWEST_STAYING_STAGES):
        return None
    tiles, units = expr.product(tile_counts(grid)), job.context.target.compute_units
    needs = [
        expr.less(0, job.stop),
        *(expr.less(x, 2**30) for x in (tiles * job.stop // units, *grid.attrs["stops"])),
    ]
    stays = facts.prefers(expr.less(units, tiles), "there are more tiles than compute units")
    return stages if stays and facts.holds(expr.all_of(needs), "a product's loop makes a trip or more") else None


def _edge(job: Pipeline, copy: Node, arrangement: Arrangement, array: TensorMap) -> dict[str, Any]:
    """What a FETCH may leave out, along the axis of an operand that products do not sum.

    The engine takes about five times as long to fill a row with zeros as to fetch it."""
    users, (span, rows, *others) = [node for node in job.body.walk() if copy in node.args], array.box

    def needs_no_zeros(axis: int) -> bool:
        return all(node.op is ops.DOT and node.args[1 - axis] is not copy for node in users)

    if needs_no_zeros(arrangement.order[0]):
        return {"skips_panels": True}
    is_ragged = expr.less(0, array.extents[1] % rows)
    if needs_no_zeros(arrangement.order[1]) and job.context.facts.prefers(is_ragged, "the last tile is not whole"):
        return {"edge": array._replace(box=(span, (array.extents[1] - 1) % rows + 1, *others))}
    return {}


def _padding_is_summed(job: Pipeline, copy: Node) -> bool:
    """Whether a product's fragments reach past the tile. Lanes would leave zeros there, and the engine does not."""
    operands = ((x, 1 - side) for node in job.body.walk() if node.op is ops.DOT for side, x in enumerate(node.args[:2]))
    return any(copy in x.args and x.layout and x.layout.shape[summed] > x.sizes[summed] for x, summed in operands)


def _box(job: Pipeline, copy: Node, load: Node) -> _Box | None:
    axis = contiguous_axis(load.attrs["offset"], load.shape)
    if axis is None or len(load.shape) != 2:
        return None
    arrangement = copy.attrs.get("read_as") or panelled(load.sizes, axis, copy.dtype.itemsize)
    if arrangement.shape != load.sizes or arrangement.order[0] != axis or _padding_is_summed(job, copy):
        return None
    box = box_of(load, arrangement, job.loop, job.indices)
    return box and (arrangement, *box)
