"""A kernel's tile operations as one lane's: a tile becomes a list of scalars, one for each slot of its layout."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rocroller.ir import expr, ops
from rocroller.ir.dtypes import FLOATS, bool_
from rocroller.ir.layouts import Layout
from rocroller.ir.nodes import Node, Region, parameter
from rocroller.passes.lanes import products, rings
from rocroller.passes.lanes.carried import Packing, packing_of
from rocroller.passes.lanes.combining import Combiner
from rocroller.passes.lanes.folding import constant_of
from rocroller.passes.lanes.graph import forget_after
from rocroller.passes.lanes.indices import Frame, IndexLowering
from rocroller.passes.lanes.memory import MemoryLowering, Tile
from rocroller.passes.lanes.spans import SpanAccess
from rocroller.passes.lanes.words import shuffled, zero_bits
from rocroller.passes.layouts.schemes import replicated


class TileLowering:
    """Each operation that is not elementwise has a method of its name."""

    def __init__(self, index: IndexLowering, threads: int, body: Region) -> None:
        self.index, self.b, self.memory, self.threads = index, index.b, MemoryLowering(index), threads
        self.tiles: dict[Node, Tile] = {}
        self.free: dict[tuple[Node, object], Tile] = {}  # by what identifies the frame
        self.origins = {
            result: value
            for node in body.walk()
            if node.op.effect is ops.Effect.NESTED
            for result, value in zip(node.results[::-1], node.regions[0].yields[::-1], strict=False)
        }
        self.copies_meet = any(map(_writes_copies_to_shared, body.walk()))

    def layout_of(self, node: Node) -> Layout:
        return node.layout or replicated(len(node.shape), self.threads)

    def run(self, region: Region, arguments: Sequence[Tile] = ()) -> None:
        self.tiles.update(zip(region.params, arguments, strict=True))
        for node in region.body:
            self.b.line = node.line
            if node.op is ops.CONSTANT or node.op is ops.NUMBER or node.op.arity or node.op is ops.VIEW:
                if node.layout or node.is_single:
                    self.tiles[node] = self.computed(node, self.layout_of(node))
            elif (tile := getattr(self, "_" + node.op.name)(node)) is not None:
                self.tiles[node] = tile

    # Values

    def tile(self, node: Node, layout: Layout) -> Tile:
        tile = self.tiles.get(node)
        if tile is None:
            return self.free_tile(node, self.index.frame(layout), layout)
        return tile if node.layout else tile * layout.slot_count

    def operands(self, node: Node, layout: Layout) -> list[Tile]:
        return [self.tile(arg, layout) for arg in node.args]

    def scalar(self, node: Node) -> Node:
        return self.tiles[node][0]

    def computed(self, node: Node, layout: Layout) -> Tile:
        if node.op.arity:
            return self.elementwise(node, self.operands(node, layout))
        if "slots" in node.attrs:
            source, mask = self.tiles[node.args[0]], node.attrs["lane_mask"]
            return [shuffled(self.b, source[slot], mask) for slot in node.attrs["slots"]]
        frame = self.index.frame(layout)
        if node.op is ops.VIEW:
            return self.free_tile(node.args[0], _through(node, frame), (node, layout))
        return self.numbers(node, frame)

    def elementwise(self, node: Node, operands: Sequence[Tile]) -> Tile:
        pure, op, dtype = self.b.pure, node.op, node.dtype
        return [pure(op, args, dtype) for args in zip(*operands, strict=True)]

    def numbers(self, node: Node, frame: Frame) -> Tile:
        if not isinstance(value := node.attrs["value"], expr.Expr):
            return [self.b.constant(bool(value) if node.dtype == bool_ else value, node.dtype)] * len(frame.offsets)
        if node.dtype == bool_ and not self.index.is_host(value):
            return self.memory.masks(value, frame)
        each = frame.each(value)
        lowered = {x: self.index.number(x, node.dtype) for x in dict.fromkeys(each)}
        return [lowered[x] for x in each]

    def free_tile(self, wanted: Node, frame: Frame, name: object) -> Tile:
        """A tile that has no layout, at the indices that its user wants."""
        line, pending = self.b.line, [wanted]
        while pending:
            node = pending[-1]
            key = node, name
            if key in self.free:
                pending.pop()
            elif node in self.tiles:
                self.free[key] = self.tiles[node] * len(frame.offsets)
            elif node.op is ops.VIEW:
                self.free[key] = self.free_tile(node.args[0], _through(node, frame), key)
            elif waiting := [arg for arg in node.args if (arg, name) not in self.free]:
                pending += waiting
            else:
                self.b.line = node.line
                operands = [self.free[arg, name] for arg in node.args]
                self.free[key] = self.elementwise(node, operands) if operands else self.numbers(node, frame)
        self.b.line = line
        return self.free[wanted, name]

    def _bind(self, node: Node) -> None:
        self.index.variables[node.attrs["variable"]] = self.scalar(node.args[0])

    def _fill_padding(self, node: Node) -> Tile:
        axis, layout, zero = node.attrs["axis"], self.layout_of(node), zero_bits(self.b, node.dtype)
        masks = self.memory.masks(expr.less(expr.position(axis), node.shape[axis]), self.index.frame(layout))
        return [
            self.b.compute(ops.WHERE, *pair, zero) for pair in zip(masks, self.tile(node.args[0], layout), strict=True)
        ]

    # Memory

    def _load(self, node: Node) -> Tile:
        layout = self.layout_of(node)
        operands = self.operands(node, layout)
        if "address" in node.attrs and node.op is not ops.ATOMIC:
            span = SpanAccess(self.memory, node, layout)
            return span.store(operands[0]) if operands else span.load()
        return self.memory.access(node, layout, operands)

    _store = _atomic = _load

    def _to_shared(self, node: Node) -> None:
        self.memory.to_shared(node, self.layout_of(node.args[0]), self.tiles[node.args[0]])

    def _from_shared(self, node: Node) -> Tile:
        return self.memory.from_shared(node, self.layout_of(node))

    def _look_up(self, node: Node) -> Tile:
        return self.memory.look_up(node.args[0], [self.tile(at, self.layout_of(node)) for at in node.args[1:]])

    def _barrier(self, node: Node) -> None:
        self.b.emit(ops.BARRIER if self.index.team.cluster == 1 else ops.CLUSTER_BARRIER, **node.attrs)

    def _fill(self, node: Node) -> None:
        self.memory.to_shared(node, self.layout_of(node.args[1]), self.tiles[node.args[1]])

    def _copy(self, node: Node) -> None:
        rings.start_copy(node, self.memory)

    def _put(self, node: Node) -> None:
        rings.put(node, self.memory)

    def _await_puts(self, node: Node) -> None:
        self.b.emit(ops.AWAIT_PUTS, **node.attrs)

    def _ring(self, node: Node) -> None:
        rings.lower(node, self.memory)

    _stage = _fetch = _release = _reclaim = _close = _ring

    # Products, reductions and scans

    def _dot(self, node: Node) -> Tile:
        return products.lower(node, self.tile, self.memory)

    def _await_products(self, node: Node) -> None:
        self.b.emit(ops.AWAIT_PRODUCTS, pending=node.attrs["pending"])

    def _reduce(self, node: Node) -> None:
        region, layout = node.regions[0], self.layout_of(node if node.layout else node.args[0])

        def function(values: Tile) -> Tile:
            self.run(region, [[value] for value in values])
            return [self.scalar(value) for value in region.yields]

        combiner = Combiner(node, layout, self.memory, function, self.copies_meet)
        results = (combiner.reduce if node.op is ops.REDUCE else combiner.scan)(self.operands(node, layout))
        self.tiles.update(zip(node.results, results, strict=True))

    _scan = _reduce

    # Control flow

    def packings(self, node: Node) -> list[Packing]:
        flows = [region.yields[len(region.yields) - len(node.results) :] for region in node.regions]
        return [
            packing_of(sources, self.layout_of(result), self.origins, self.index.indices)
            for result, *sources in zip(node.results, *flows, strict=True)
        ]

    def packed(self, node: Node, packings: Sequence[Packing], values: Sequence[Node]) -> list[Node]:
        triples = zip(packings, values[len(values) - len(packings) :], node.results, strict=True)
        return [
            x for packing, value, like in triples for x in packing.pack(self.b, self.tile(value, self.layout_of(like)))
        ]

    def unpacked(self, packings: Sequence[Packing], values: Sequence[Node]) -> list[Tile]:
        remaining = iter(values)
        return [packing.unpack(self.b, remaining) for packing in packings]

    def record(self, params: Sequence[Node], body: Callable[..., Sequence[Node]], hoists: bool) -> Region:
        line, count = self.b.line, len(self.free)
        with self.index.scope():
            region = self.b.record(params, body, hoists)
        forget_after(self.free, count)
        self.b.line = line
        return region

    def nest(
        self, node: Node, op: ops.Op, args: Sequence[Node], regions: Sequence[Region], packings: list[Packing]
    ) -> None:
        carried = regions[0].yields[op is ops.WHILE :]
        results = self.b.nest(op, args, regions, [parameter(value.dtype, value.shape) for value in carried])
        self.tiles.update(zip(node.results, self.unpacked(packings, results), strict=True))

    def _branch(self, node: Node) -> None:
        condition, packings = self.scalar(node.args[0]), self.packings(node)

        def arm(region: Region) -> Sequence[Node]:
            self.run(region)
            return self.packed(node, packings, region.yields)

        if (known := constant_of(condition)) is not None:
            self.tiles.update(zip(node.results, self.unpacked(packings, arm(node.regions[not known])), strict=True))
            return
        arms = [self.record((), lambda: arm(region), hoists=False) for region in node.regions]  # noqa: B023
        self.nest(node, ops.BRANCH, [condition], arms, packings)

    def _while(self, node: Node) -> None:
        region, packings = node.regions[0], self.packings(node)

        def trip(*carried: Node) -> Sequence[Node]:
            self.run(region, self.unpacked(packings, carried))
            return self.scalar(region.yields[0]), *self.packed(node, packings, region.yields)

        args = self.scalar(node.args[0]), *self.packed(node, packings, node.args)
        body = self.record([x for packing in packings for x in packing.parameters()], trip, hoists=True)
        self.nest(node, ops.WHILE, args, [body], packings)

    def _loop(self, node: Node) -> None:
        b, index, region, packings = self.b, self.index, node.regions[0], self.packings(node)
        variable, stop, step = (node.attrs[name] for name in ("variable", "stop", "step"))
        dtype = index.type_for(stop + step)

        def trip(*carried: Node) -> Sequence[Node]:
            index.variables[variable], index.loop_variable = carried[-1], variable
            self.run(region, self.unpacked(packings, carried))
            following = index.value(variable + step, dtype)
            again = b.pure(ops.LESS, (following, index.value(stop, dtype)), bool_)
            return again, *self.packed(node, packings, region.yields), following

        args = index.value(expr.less(0, stop), bool_), *self.packed(node, packings, node.args), b.constant(0, dtype)
        params = [*(x for packing in packings for x in packing.parameters()), parameter(dtype)]
        self.nest(node, ops.WHILE, args, [self.record(params, trip, hoists=True)], packings)


def _writes_copies_to_shared(node: Node) -> bool:
    """Whether several threads hold each element of a float tile, and all write it to one place."""
    if node.op not in (ops.TO_SHARED, ops.FILL) and not (node.op is ops.STORE and "address" in node.attrs):
        return False
    tile = node.args[node.op is ops.FILL]
    return tile.dtype in FLOATS and tile.has_copies


def _through(view: Node, frame: Frame) -> Frame:
    """Where a view's operand is wanted."""
    along = [frame.each(at) for at in view.attrs["index"]]
    return Frame((0,) * len(along), list(zip(*along, strict=True)) if along else [()] * len(frame.offsets))
