"""The pass that gives tiles their layouts, and converts between layouts where neighbours disagree."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from rocroller.ir import dtypes, expr, ops
from rocroller.ir.builder import Rewriter
from rocroller.ir.errors import ResourceError
from rocroller.ir.expr import Index
from rocroller.ir.layouts import Arrangement, Layout
from rocroller.ir.nodes import Node, Program, Role, Shape, parameter
from rocroller.ir.target import GroupScheme
from rocroller.passes.accesses import SECTOR_BYTES, VECTOR_BYTES, Indices
from rocroller.passes.context import Context
from rocroller.passes.grids import map_kernels
from rocroller.passes.layouts.choice import ACCESSES, LayoutChoice, fastest_axis, kept_axes
from rocroller.passes.layouts.exchanges import scratch_bytes
from rocroller.passes.layouts.moves import choose_arrangement, panelled, register_move
from rocroller.passes.layouts.schemes import blocked, operand_layouts, replicated
from rocroller.passes.simplify import axis_map

_MOST_DETOUR_BYTES = 64 << 10


def assign_layouts(program: Program, context: Context) -> Program:
    """Choose each kernel's workgroup size, and which threads hold which elements."""

    def assign(grid: Node, indices: Indices) -> Node:
        choice = LayoutChoice(grid, indices, context)
        body = _Assigner(choice, context).rewrite_region(grid.regions[0])
        if choice.team.cluster > 1 and any("shared_bytes" in x.attrs and not x.regions for x in body.walk()):
            raise ResourceError.at("These rows are too long to move between threads.", grid.line)
        return grid.copy(attrs=grid.attrs | choice.team._asdict(), regions=(body,))

    return map_kernels(program, context, assign)


def is_zero_past_end(tile: Node, axis: int) -> bool:
    """Whether a tile's padding along an axis is known to be zero bits, as a load leaves it."""
    if tile.op is ops.CAST and dtypes.float8_e8m0fnu in (tile.dtype, tile.args[0].dtype):  # which has no zero
        return False
    if tile.op is ops.CAST or tile.op is ops.BITCAST:
        return is_zero_past_end(tile.args[0], axis)
    if tile.op is ops.VIEW and axis in (axes := axis_map(tile) or ()):
        source, along = tile.args[0], axes.index(axis)
        same_padding = tile.layout and source.layout and tile.layout.shape[axis] == source.layout.shape[along]
        return bool(same_padding) and source.shape[along] == tile.shape[axis] and is_zero_past_end(source, along)
    return tile.op is ops.LOAD and "shared_bytes" not in tile.attrs


class _Assigner(Rewriter):
    def __init__(self, choice: LayoutChoice, context: Context) -> None:
        super().__init__()
        self.choice, self.context, self.target = choice, context, context.target
        self.old = Node(ops.PARAMETER)
        self.moves: dict[object, Node] = {}

    def visit(self, old: Node) -> None:
        self.old = old
        super().visit(old)

    def add(self, node: Node) -> Node:
        """Two products that take one tile share its copy."""
        if node.op is not ops.TO_SHARED and node.op is not ops.FROM_SHARED:
            return super().add(node)
        key = self.region, node.args, node.shape, node.layout, *node.attrs.values()
        if key not in self.moves:
            self.moves[key] = super().add(node)
        return self.moves[key]

    def define(self, old: Node) -> Node:
        return parameter(old.dtype, old.shape, self.choice[old])

    def rule(self, node: Node) -> Node | Sequence[Node]:
        layout = self.choice[self.old]
        if node.op is ops.VIEW and node.args[0].layout:
            return self.convert(node.args[0], layout, node.shape, node.attrs["index"], node.attrs["when"])
        if node.op is ops.DOT:
            return self.coerce(self.product(node), layout)
        if node.op is ops.LOOK_UP:
            return self.add(node.copy(args=(self.table(node.args[0]), *node.args[1:]), layout=layout))
        if node.op in ACCESSES:
            return self.access(node, layout)
        if layout and (node.op is ops.REDUCE or node.op is ops.SCAN):
            return self.combination(node, layout)
        return self.keep(node.copy(layout=layout) if layout else node)

    # Conversions

    def coerce(self, tile: Node, layout: Layout | None) -> Node:
        if tile.layout is None or tile.layout == layout:
            return tile
        return self.convert(tile, layout, tile.shape, expr.positions(len(tile.shape)))

    def convert(
        self,
        tile: Node,
        layout: Layout | None,
        shape: Shape,
        index: tuple[Index, ...],
        when: Index = 1,
        sizes: tuple[int, ...] | None = None,
    ) -> Node:
        """tile[index] in a layout, or as a single element. Only the elements within `sizes` need arrive."""
        assert tile.layout is not None
        view = Node(ops.VIEW, (tile,), tile.dtype, shape, {"index": index, "when": when}, self.line, layout=layout)
        wanted = layout or replicated(len(shape), self.choice.threads)
        if move := register_move(tile.layout, wanted, index, sizes or view.sizes, self.target.wave):
            return self.add(view.with_attrs(slots=tuple(move.slots), lane_mask=move.lane_mask))
        arrangement = choose_arrangement(tile.layout, wanted, index, tile.dtype.itemsize, self.target)
        size = arrangement.size * tile.dtype.itemsize
        copy = self.emit(ops.TO_SHARED, (tile,), tile.dtype, tile.shape, arrangement=arrangement, shared_bytes=size)
        return self.add(view.copy(op=ops.FROM_SHARED, args=(copy,)))

    # Operations

    def product(self, node: Node) -> Node:
        scheme, body = self.choice.schemes[self.old], self.region.body
        first = len(body)
        if isinstance(scheme, GroupScheme):
            operands = list(self.group_operands(node.args[0], node.args[1], scheme))
        else:
            tiles = zip((*node.args[:2], *node.args[3:]), operand_layouts(node, scheme), (1, 0, 1, 0), strict=False)
            operands = [self.operand(*each) for each in tiles]
            # All operands are written before any is read, so that one barrier serves them.
            body[first:] = sorted(body[first:], key=lambda x: x.op is ops.FROM_SHARED or x in operands)
        a, b, *scales = operands
        self.context.notes.append(f"{node.line}: multiplies {a.sizes} by {b.sizes} with {scheme}.")
        args = a, b, self.coerce(node.args[2], scheme.d), *scales
        return self.add(node.copy(args=args, attrs=node.attrs | {"scheme": scheme}, layout=scheme.d))

    def group_operands(self, a: Node, b: Node, scheme: GroupScheme) -> tuple[Node, Node]:
        """Copies in shared memory; but a stays in registers if it is there already."""
        (m, k), n = scheme.a.shape, scheme.d.shape[1]
        whole = expr.positions(2)
        if a.layout is None or register_move(a.layout, scheme.a, whole, (a.sizes[0], k), self.target.wave):
            a = self.operand(a, scheme.a, 1)
        else:
            a = self.panels(a, (m, k), 1, scheme.instruction.rows)
        return a, self.panels(b, (k, n), 0, scheme.columns)

    def panels(self, tile: Node, sizes: tuple[int, int], summed: int, unit: int) -> Node:
        layout = tile.layout
        if layout is None or layout.shape[summed] < sizes[summed]:
            layout = blocked(sizes, self.choice.threads, (summed, 1 - summed), {})
        tile = self.operand(tile, layout, summed, sizes[summed])
        tile = tile if tile.layout else self.filled(tile, summed, layout)
        along = max((summed, 1 - summed), key=lambda axis: (layout.run(axis), layout.run(axis, self.target.wave)))
        along = summed if tile.dtype.itemsize == 1 else along  # group instructions do not transpose bytes
        read, written = (  # lanes may write more than the instruction reads
            panelled(shape, along, tile.dtype.itemsize, 0 if along == summed else unit)
            for shape in (sizes, tuple(map(max, sizes, layout.shape)))
        )
        attrs = {"arrangement": written, "shared_bytes": written.size * tile.dtype.itemsize, "read_as": read}
        return self.emit(ops.TO_SHARED, (tile,), tile.dtype, tile.shape, **attrs)

    def operand(self, tile: Node, layout: Layout, summed: int, depth: int = 0) -> Node:
        """An operand's fragments, with zeros past its end along the axis that is summed."""
        depth = depth or layout.shape[summed]
        is_padded = tile.shape[summed] != depth
        fills_first = tile.layout is not None and tile.layout.shape[summed] >= depth
        if is_padded and fills_first and not is_zero_past_end(tile, summed):
            tile = self.filled(tile, summed, tile.layout)
        if tile.layout and tile.layout != layout:
            sizes = tuple(depth if axis == summed else size for axis, size in enumerate(tile.sizes))
            tile = self.convert(tile, layout, tile.shape, expr.positions(2), sizes=sizes)
        return self.filled(tile, summed, layout) if is_padded and not fills_first else tile

    def filled(self, tile: Node, axis: int, layout: Layout | None) -> Node:
        return self.add(
            Node(ops.FILL_PADDING, (tile,), tile.dtype, tile.shape, {"axis": axis}, self.line, layout=layout)
        )

    def table(self, tile: Node) -> Node:
        """A copy in shared memory, in C order."""
        order = tuple(reversed(range(len(tile.shape))))
        tile = tile if tile.layout else self.filled(tile, 0, blocked(tile.sizes, self.choice.threads, order, {}))
        assert tile.layout is not None
        arrangement = Arrangement(tile.layout.shape, order)
        size = arrangement.size * tile.dtype.itemsize
        return self.emit(ops.TO_SHARED, (tile,), tile.dtype, tile.shape, arrangement=arrangement, shared_bytes=size)

    def access(self, node: Node, layout: Layout | None) -> Node:
        itemsize = node.attrs["buffer"].dtype.itemsize
        is_replicated = layout is None or any(digit.axis is None for digit in layout.threads)
        if node.op is ops.ATOMIC and is_replicated and node.attrs["buffer"].role is not Role.STATUS:
            slots = layout.slot_count if layout else 1
            node = node.with_attrs(shared_bytes=8 * slots * self.choice.threads)  # for its owners to share the result
        elif layout and self.choice.is_staged(node, layout.shape):
            vectors = expr.cdiv(prod(layout.shape) * itemsize, VECTOR_BYTES * layout.thread_count) * layout.thread_count
            node = node.with_attrs(shared_bytes=(vectors + 2) * VECTOR_BYTES + layout.thread_count * itemsize)
        elif (
            layout and node.op is not ops.ATOMIC and len(node.args) == node.value_count and self.scatters(node, layout)
        ):
            # Half vectors on one side conflict in the banks unless the other side's are halves too.
            is_halved = layout.run(fastest_axis(node) or 0) * itemsize == VECTOR_BYTES // 2
            own = self.choice.streaming(node.sizes, [node], longest=VECTOR_BYTES // itemsize >> is_halved)
            moved = self.add(node.copy(args=tuple(self.coerce(arg, own) for arg in node.args), layout=own))
            return moved if node.op is ops.STORE else self.coerce(moved, layout)
        return self.add(node.copy(layout=layout))

    def scatters(self, access: Node, layout: Layout) -> bool:
        """Whether a wave would touch memory in such small pieces that a detour through shared memory pays."""
        axis, itemsize = fastest_axis(access), access.attrs["buffer"].dtype.itemsize
        elements = prod(access.sizes)
        if axis is None or elements < 2 * layout.thread_count:
            return False
        run = layout.run(axis)
        is_vector = run == 1 or not self.choice.schemes or self.choice.indices.widest(access, axis, run) > 1
        adjacent = layout.run(axis, self.target.wave) * itemsize if is_vector else itemsize
        # A product's rings are free by then, and a large one has its compute unit to itself anyway.
        room = self.target.shared_bytes // (1 if self.choice.schemes and access.op is ops.STORE else 2)
        return (
            adjacent < min(SECTOR_BYTES, access.sizes[axis] * itemsize)
            and elements * itemsize <= (room if self.choice.schemes else min(_MOST_DETOUR_BYTES, room))
            and self.context.may_spend()
        )

    def combination(self, node: Node, layout: Layout) -> Sequence[Node]:
        wanted = [self.choice[result] for result in node.results]
        own = layout.with_axes(kept_axes(node)) if node.op is ops.REDUCE else layout
        is_everywhere = all(digit.axis is None for digit in own.threads)  # not so where a product pads its one row
        results = tuple(
            parameter(x.dtype, x.shape, None if x.is_single and is_everywhere else own) for x in node.results
        )
        if size := scratch_bytes(node, layout, self.target.wave, self.choice.team.workgroup):
            node = node.with_attrs(shared_bytes=size)
        self.add(node.copy(regions=(self.rewrite_region(node.regions[0]),), results=results, layout=layout))
        return [self.coerce(result, layout) for result, layout in zip(results, wanted, strict=True)]
