"""Software pipelining: a loop's tiles reach shared memory during earlier trips, so that no trip waits for memory."""

from __future__ import annotations

from collections.abc import Sequence

from rocroller.ir import expr, ops
from rocroller.ir.builder import ExpressionRewriter, Rewriter, substituting
from rocroller.ir.expr import Index
from rocroller.ir.layouts import Arrangement
from rocroller.ir.nodes import Node, Program, Region, parameters_like
from rocroller.ir.plan import TensorMap
from rocroller.ir.target import GroupScheme
from rocroller.passes.accesses import Indices, contiguous_axis
from rocroller.passes.aliasing import Aliasing, written_by
from rocroller.passes.context import Context
from rocroller.passes.grids import map_kernels
from rocroller.passes.lanes.rings import SIGNAL_BYTES
from rocroller.passes.layouts.moves import panelled
from rocroller.passes.loops import has_loop_through_shared, variables_of
from rocroller.passes.simplify import as_load, count_uses, drop_dead_nodes
from rocroller.passes.tensor_maps import box_of

_REGISTER_STAGES = 2
_MOST_ENGINE_STAGES, _FEWEST_GOOD_STAGES = 8, 3
_RESERVED_BYTES = 8 << 10  # of shared memory, for alignment and a workgroup's small needs


def pipeline_loops(program: Program, context: Context) -> Program:
    """Fill rings in shared memory ahead of their use: by the copy engine if it can, else through registers."""
    if context.config.stages == 1 or not has_loop_through_shared(program):
        return program
    if context.config.stages is None and not context.may_spend():
        return program

    def pipeline(grid: Node, indices: Indices) -> Node:
        return _Pipeliner(grid, indices, context).keep(grid)

    return drop_dead_nodes(map_kernels(program, context, pipeline), context)


class _Pipeliner(Rewriter):
    def __init__(self, grid: Node, indices: Indices, context: Context) -> None:
        super().__init__()
        self.grid, self.indices, self.context, self.aliasing = grid, indices, context, Aliasing(context.facts)

    def rule(self, node: Node) -> Node | Sequence[Node]:
        if node.op is not ops.LOOP:
            return self.keep(node)
        loop = node.copy(regions=(self.rewrite_region(node.regions[0]),))
        cones = self.predictable_copies(loop)
        if not cones:
            return self.add(loop)
        target = self.context.target
        has_engine = target.has_copy_engine and self.grid.attrs["workgroup"] % target.wave == 0
        boxes = {copy: self.box(copy, loop) for copy in cones if has_engine}
        if boxes and all(boxes.values()):
            return self.by_engine(loop, {copy: box for copy, box in boxes.items() if box})
        return self.through_registers(loop, cones)

    def predictable_copies(self, loop: Node) -> dict[Node, list[Node]]:
        """The copies to shared memory that an earlier trip could make, each with the body's nodes that it needs."""
        region = loop.regions[0]
        written, unknown = written_by(region.body), set(region.params)
        bound = {variable for node in region.body for variable in node.bound_variables}
        cones: dict[Node, dict[Node, None]] = {}
        for node in region.body:
            if node.op is ops.LOAD:
                is_known = not node.args and not self.aliasing.may_overlap_any(node.attrs["buffer"], written)
            else:
                is_known = node.op is ops.TO_SHARED or (node.op.effect is ops.Effect.PURE and node.op is not ops.DOT)
            if is_known and not node.regions and unknown.isdisjoint(node.args) and bound.isdisjoint(variables_of(node)):
                cones[node] = {x: None for arg in node.args for x in cones.get(arg, ())} | {node: None}
            else:
                unknown.update((node, *node.results))
        return {
            node: list(cone)[:-1]
            for node, cone in cones.items()
            if node.op is ops.TO_SHARED and any(x.op is ops.LOAD for x in cone)
        }

    def ring(self, copy: Node, arrangement: Arrangement, stages: int, has_signals: bool) -> Node:
        size = stages * (arrangement.size * copy.dtype.itemsize + has_signals * SIGNAL_BYTES)
        attrs = {"arrangement": arrangement, "stages": stages, "has_signals": has_signals, "shared_bytes": size}
        return self.emit(ops.RING, (), copy.dtype, arrangement.shape, **attrs)

    def consume(self, loop: Node, rings: dict[Node, Node], deferred: Sequence[Node] = ()) -> list[Node]:
        """The loop's body with its copies read from rings. Gives what it yields."""
        region, copier = loop.regions[0], Rewriter()
        copier.region = self.region
        for node in region.body:
            if node in rings:
                attrs = {"trip": _trip(loop), "arrangement": rings[node].attrs["arrangement"]}
                copier.new[node] = self.add(node.copy(op=ops.STAGE, args=(rings[node],), attrs=attrs))
            else:
                copier.visit(node.with_attrs(is_deferred=True) if node in deferred else node)
                if node in deferred:
                    copier.new[node] = self.region.body[-1]
        return [copier.new.get(value, value) for value in region.yields]

    def barrier(self) -> None:
        self.emit(ops.BARRIER, orders_global=False)

    def finish(self, loop: Node, body: Region, extra: Sequence[Node]) -> None:
        self.add(loop.copy(args=(*loop.args, *extra), regions=(body,), results=loop.results + parameters_like(extra)))

    # Through registers

    def through_registers(self, loop: Node, cones: dict[Node, list[Node]]) -> Sequence[Node]:
        """A trip reads the ring, refills it from registers, and loads into those registers a later trip's tiles."""
        variable, step = loop.attrs["variable"], loop.attrs["step"]
        ahead = (self.context.config.stages or _REGISTER_STAGES) - 1
        needed = list(dict.fromkeys(node for cone in cones.values() for node in cone))
        loads = [node for node in needed if node.op is ops.LOAD]
        rings = {copy: self.ring(copy, copy.attrs["arrangement"], 1, False) for copy in cones}

        def at(start: Index) -> ExpressionRewriter:
            copier = substituting({variable: start})
            copier.region = self.region
            return copier

        # A compute unit can await only so many bytes, so half of the loads are made as the next trip begins.
        early = loads[: -(-len(loads) // 2)] if ahead == 1 else loads
        late = loads[len(early) :]

        def load(start: Index, nodes: Sequence[Node]) -> list[Node]:
            return [self.add(_of_trip(node, loop, start)) for node in nodes]

        def fill(start: Index, loaded: Sequence[Node]) -> None:
            copier = at(start)
            copier.new.update(zip(loads, loaded, strict=False))
            for node in needed:
                if node.op is not ops.LOAD:
                    copier.visit(node)
            for copy, ring in rings.items():
                self.emit(ops.FILL, (ring, copier.new[copy.args[0]]))

        def trip(*params: Node) -> Sequence[Node]:
            waiting = *params[len(loop.args) :], *load(variable + step, late)
            yields = self.consume(loop, rings)
            self.barrier()
            fill(variable + step, waiting)
            latest = load(variable + (ahead + 1) * step, early)
            self.barrier()
            return *yields, *waiting[len(loads) :], *latest

        fill(0, load(0, loads))
        first = [node for later in range(ahead) for node in load((later + 1) * step, early)]
        self.barrier()
        waiting = parameters_like([_of_trip(node, loop, variable + step) for node in early] * ahead)
        self.finish(loop, self.record(loop.regions[0].params + waiting, trip), first)
        self.context.notes.append(f"{loop.line}: loads {ahead + 1} trips ahead, through registers.")
        return loop.results

    # By the copy engine

    def box(self, copy: Node, loop: Node) -> tuple[Arrangement, TensorMap, tuple[Index, ...]] | None:
        load = as_load(copy.args[0])
        axis = contiguous_axis(load.attrs["offset"], load.shape) if load else None
        if load is None or axis is None or len(load.shape) != 2:
            return None
        arrangement = copy.attrs["arrangement"]
        if not copy.attrs.get("is_fixed"):
            arrangement = panelled(load.sizes, axis, copy.dtype.itemsize)
        if arrangement.shape != load.sizes or arrangement.order[0] != axis:
            return None
        box = box_of(load, arrangement, loop, self.indices)
        return box and (arrangement, *box)

    def engine_stages(self, stage_bytes: int) -> int:
        """As many as fit; but if two workgroups could share a compute unit and still have enough, as fit in half."""
        target = self.context.target
        others = sum(
            node.attrs.get("shared_bytes", 0)
            for node in self.grid.regions[0].body
            if node.op is ops.TO_SHARED and _is_operand(node)
        )
        half, whole = ((target.shared_bytes // n - _RESERVED_BYTES - others) // stage_bytes for n in (2, 1))
        return min(half if half >= _FEWEST_GOOD_STAGES else max(whole, 2), _MOST_ENGINE_STAGES)

    def by_engine(
        self, loop: Node, boxes: dict[Node, tuple[Arrangement, TensorMap, tuple[Index, ...]]]
    ) -> Sequence[Node]:
        """A trip waits for its stage, uses it, and has the engine refill the oldest stage that nothing still reads."""
        variable, stop, step = (loop.attrs[name] for name in ("variable", "stop", "step"))
        stage_bytes = sum(box[0].size * copy.dtype.itemsize for copy, box in boxes.items())
        stages = self.context.config.stages or self.engine_stages(stage_bytes)
        rings = {copy: self.ring(copy, box[0], stages, True) for copy, box in boxes.items()}
        deferred = _deferrable_products(loop.regions[0], rings)
        ahead = stages - bool(deferred)

        def fetch(start: Index, trip: Index) -> None:
            for copy, (_, array, first) in boxes.items():
                index = tuple(expr.substitute(at, {variable: start}) for at in first)
                when = expr.less(start, stop)
                self.emit(
                    ops.FETCH, (rings[copy],), trip=trip, buffer=array.buffer, array=array, index=index, when=when
                )

        def trip(*params: Node) -> Sequence[Node]:
            yields = self.consume(loop, rings, deferred)
            if deferred:
                self.emit(ops.AWAIT_PRODUCTS, pending=len(deferred))
            self.barrier()
            fetch(variable + ahead * step, _trip(loop) + ahead)
            return yields

        for number in range(ahead):
            fetch(number * step, number)
        self.barrier()
        self.finish(loop, self.record(loop.regions[0].params, trip), ())
        if deferred:
            self.emit(ops.AWAIT_PRODUCTS, pending=0)
        self.emit(ops.CLOSE, list(rings.values()))
        self.context.notes.append(f"{loop.line}: the copy engine fills {stages} stages.")
        return loop.results


def _is_operand(copy: Node) -> bool:
    return bool(copy.attrs.get("is_fixed"))


def _trip(loop: Node) -> Index:
    return loop.attrs["variable"] // loop.attrs["step"]  # type: ignore[no-any-return]


def _of_trip(load: Node, loop: Node, start: Index) -> Node:
    """The load as the trip with this start makes it. If there is no such trip, it touches nothing."""
    variable, stop, step = (loop.attrs[name] for name in ("variable", "stop", "step"))
    if expr.minimum(step, stop - variable) not in load.shape:
        load = load.with_attrs(when=expr.all_of([load.attrs["when"], expr.less(variable, stop)]))
    return load.map_expressions(lambda x: expr.substitute(x, {variable: start})).copy()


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
