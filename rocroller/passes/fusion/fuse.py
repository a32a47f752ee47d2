"""The pass that turns the array level into grids."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from rocroller.ir import ops
from rocroller.ir.builder import Builder, Rewriter
from rocroller.ir.dtypes import DType
from rocroller.ir.expr import Var
from rocroller.ir.nodes import Buffer, Node, Program, Region, Role, Shape
from rocroller.passes.aliasing import Aliasing
from rocroller.passes.context import Context
from rocroller.passes.fusion.axes import choose_tiling
from rocroller.passes.fusion.emit import Emitter
from rocroller.passes.fusion.merging import merge_axes
from rocroller.passes.fusion.partition import Partition
from rocroller.passes.fusion.terms import Fused


def fuse(program: Program, context: Context) -> Program:
    """Group statements on whole arrays into the fewest kernels that pay, and write each as a grid of tiles.

    Outside grids there remain control flow, and the scalars that it needs, loaded from temporaries."""
    has_product, tile = any(node.op is ops.DOT for node in program.body.walk()), context.config.tile_shape
    fuser = _Fuser(context, () if has_product and len(tile) == 3 else tile)
    body = fuser.fuse(program.body)
    return replace(program, buffers=(*program.buffers, *fuser.buffers), body=body)


class _Fuser:
    def __init__(self, context: Context, tile: tuple[int, ...]) -> None:
        self.context, self.aliasing = context, Aliasing(context.facts)
        self.tile = tile  # the option, for kernels without products, unless it is a product's (m, n, k)
        self.buffers: list[Buffer] = []
        self.stored: dict[Node, Buffer] = {}
        self.variables = 0

    def temporary(self, dtype: DType, shape: Shape) -> Buffer:
        self.buffers.append(Buffer.allocated(f"between{len(self.buffers)}", Role.TEMPORARY, dtype, shape))
        return self.buffers[-1]

    def variable(self) -> Var:
        self.variables += 1
        return Var(f"fused{self.variables}", 0)

    def fetch(self, builder: Builder, values: Sequence[Node]) -> list[Node]:
        """Array-level values again, for use outside the kernels that computed them."""
        return [
            builder.load(self.stored[x], x.shape, self.stored[x].whole) if x in self.stored else builder.add(x.copy())
            for x in values
        ]

    def localised(self, builder: Builder, region: Region) -> Region:
        """The region, using values that are fetched just before it."""
        outer = region.outer_values()
        rewriter = Rewriter()
        rewriter.new.update(zip(outer, self.fetch(builder, outer), strict=True))
        return rewriter.rewrite_region(region) if outer else region

    def self_contained(self, region: Region) -> Region:
        builder = Builder()
        inner = self.localised(builder, region)
        return Region(inner.params, builder.region.body + inner.body, inner.yields)

    def fuse(self, region: Region) -> Region:
        partition = Partition(region, self.aliasing, self.temporary)
        self.stored |= partition.temporaries
        builder = Builder()
        for step in partition.steps:
            if isinstance(step, Fused):
                self.emit(builder, step)
                continue
            regions = [self.self_contained(inner) for inner in step.regions]
            if step.op is not ops.GRID:
                regions = [self.fuse(inner) for inner in regions]
            builder.line = step.line
            builder.add(step.copy(args=tuple(self.fetch(builder, step.args)), regions=tuple(regions)))
        builder.region.yields = tuple(self.fetch(builder, region.yields))
        return builder.region

    def emit(self, builder: Builder, kernel: Fused) -> None:
        if len(self.tile) < 2 or kernel.product:  # the user's tile speaks of the axes as they are
            merge_axes(kernel, self.context)
        extents, tiling = list(kernel.extents), choose_tiling(kernel, self.tile, self.context)
        for copier in tiling.shift.copy_shared(bool(tiling.looped), self.temporary) if tiling.shift else ():
            Emitter(builder, self, copier, choose_tiling(copier, (), self.context)).emit()
        Emitter(builder, self, kernel, tiling).emit()
        lines = sorted({term.node.line.number for term in kernel.terms if term.node.line})
        work = sorted({term.op.name for term in kernel.terms} - {"view", "parameter", "constant", "number"})
        tiles = " by ".join(f"{size} of {extents[axis]}" for axis, size in sorted(tiling.sizes.items()))
        rows = ", looping over rows too long for registers" if tiling.looped else ""
        split = ", split among workgroups since there are few" if tiling.split else ""
        self.context.notes.append(f"Fused {', '.join(work)} from lines {lines}, in tiles of {tiles or 1}{rows}{split}.")
