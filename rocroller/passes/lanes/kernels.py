"""The pass that turns each grid into a lane program and its launch."""

from __future__ import annotations

import re

from rocroller.ir import expr, ops
from rocroller.ir.dtypes import FLOATS, int32, int64
from rocroller.ir.expr import Var
from rocroller.ir.nodes import Buffer, Node, Program, Region
from rocroller.ir.plan import Launch, Scalar, TensorMap
from rocroller.ir.producers import producer_part
from rocroller.passes.accesses import Indices
from rocroller.passes.aliasing import written_by
from rocroller.passes.context import Context
from rocroller.passes.grids import by_chiplet, has_product, map_kernels, tile_bindings, tile_counts
from rocroller.passes.lanes.graph import LaneBuilder
from rocroller.passes.lanes.indices import IndexLowering
from rocroller.passes.lanes.tiles import TileLowering
from rocroller.passes.layouts.workgroups import Team

_LONGEST_NAME = 64


def lower_to_lanes(program: Program, context: Context) -> Program:
    """Write each kernel as what one lane does."""
    grids = [node for node in program.body.walk() if node.op is ops.GRID]
    stem = "rr_" + re.sub(r"[^A-Za-z0-9]+", "_", program.name).strip("_")[:_LONGEST_NAME]

    def lower(grid: Node, indices: Indices) -> Node:
        return _kernel(grid, indices, context, f"{stem}_{grids.index(grid)}" if len(grids) > 1 else stem)

    return map_kernels(program, context, lower)


def _kernel(grid: Node, indices: Indices, context: Context, name: str) -> Node:
    team = Team(grid.attrs["workgroup"], grid.attrs["cluster"])
    body, b = grid.regions[0], LaneBuilder(context.target)
    b.line = grid.line
    index = IndexLowering(b, indices, team)
    index.variables |= {variable: b.number(variable, int64) for variable in indices.ranges}  # host loops' stay so
    count, tile = expr.product(tile_counts(grid)), index.tile
    if has_product(grid) and "keeps_order" not in grid.attrs and context.target.chiplets > 1:
        tile = Var("tile", 0, 2**31 - 2)
        index.variables[tile] = index.value(by_chiplet(index.tile, count, context.target.chiplets), int32)
    for variable, start, _, step in tile_bindings(grid, tile):
        dtype = index.type_for(variable)
        index.variables[variable] = b.pure(
            ops.MULTIPLY, (index.value(start // step, dtype), index.value(step, dtype)), dtype
        )
    TileLowering(index, team.threads, body).run(body)
    if team.cluster > 1:  # shared memory must outlive its readers
        b.emit(ops.CLUSTER_BARRIER, orders_global=False)
    region, arguments = b.region, _take_arguments(b.region)
    hints = {"resident": grid.attrs["resident"]} if "resident" in grid.attrs else {}
    if hints.get("resident") == 1 and (producers := context.target.producers(team.workgroup)) and producer_part(region):
        hints["producers"] = producers
    launch = Launch(
        kernel=name,
        workgroups=count * team.cluster,
        workgroup=team.workgroup + hints.get("producers", 0),
        cluster=team.cluster,
        arguments=arguments,
        shared_bytes=grid.attrs["shared_total"],
        written=frozenset(written_by(body.body)),
        wave=context.target.wave,
        device_only=_beyond_pcie(body) if context.target.loses_fine_grained_atomics else (),
    )
    return Node(ops.KERNEL, attrs={"launch": launch} | hints, line=grid.line, regions=(region,))


def _beyond_pcie(body: Region) -> tuple[Buffer, ...]:
    """The buffers with atomics other than the three that PCIe carries: exchange, compare-and-swap and integer add."""
    found: dict[Buffer, None] = {}
    for node in body.walk():
        if node.op is ops.ATOMIC:
            kind, buffer = node.attrs["kind"], node.attrs["buffer"]
            if kind not in ("exchange", "cas") and (kind != "add" or buffer.dtype in FLOATS):
                found[buffer] = None
    return tuple(found)


def _take_arguments(region: Region) -> tuple[TensorMap | Buffer | Scalar, ...]:
    """Make each number that the host computes an argument. The widest come first, so that none needs padding."""
    nodes, kinds = list(region.walk()), ("array", "edge", "buffer")
    buffers = dict.fromkeys(node.attrs[kind] for kind in kinds for node in nodes if kind in node.attrs)
    numbers = sorted((node for node in nodes if node.op is ops.NUMBER), key=lambda x: -x.dtype.itemsize)
    scalars: dict[Scalar, int] = {}
    for node in numbers:
        place = scalars.setdefault(Scalar(node.attrs["value"], node.dtype), len(buffers) + len(scalars))
        node.op, node.attrs = ops.ARGUMENT, {"index": place}
    return *buffers, *scalars
