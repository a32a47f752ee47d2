"""Making every kernel one grid whose size the host knows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from rocroller.ir import expr, ops
from rocroller.ir.builder import Builder, Rewriter, substituting, writes
from rocroller.ir.config import LARGEST_WORKGROUP
from rocroller.ir.coordinates import CoordinateGraph, Split
from rocroller.ir.expr import Index, Var
from rocroller.ir.nodes import Node, Program, Region
from rocroller.passes.accesses import Indices
from rocroller.passes.context import Context

_WORKERS_PER_UNIT = 8
_BAND = 8  # rows of tiles that a product finishes together, so that its operands stay in the L2 cache
_CHIPLET_RUN = 32  # tiles: about one for each of a chiplet's compute units


def tile_counts(grid: Node) -> list[Index]:
    bounds = zip(grid.attrs["stops"], grid.attrs["steps"], strict=True)
    return [expr.cdiv(expr.maximum(stop, 0), step) for stop, step in bounds]


def by_chiplet(workgroup: Index, count: Index, chiplets: int) -> Index:
    """Renumber workgroups, which are dealt to the chiplets in turn, so that each chiplet has runs of neighbours."""
    if chiplets == 1:
        return workgroup
    span = chiplets * _CHIPLET_RUN
    first, chiplet, turn = workgroup // span * span, workgroup % chiplets, workgroup % span // chiplets
    dealt = expr.maximum(expr.minimum(count - first, span), 0)
    return first + chiplet * (dealt // chiplets) + expr.minimum(chiplet, dealt % chiplets) + turn


def has_product(grid: Node) -> bool:
    return any(node.op is ops.DOT for node in grid.regions[0].walk())


def _is_banded(grid: Node) -> bool:
    return len(grid.attrs["steps"]) > 1 and 1 not in grid.attrs["steps"][-2:] and has_product(grid)


def alike_in_pairs(grid: Node) -> tuple[Index, tuple[Var, ...]]:
    """A condition, and the variables that then have the same values in tiles 2n and 2n + 1."""
    if not _is_banded(grid):
        return 0, ()
    *batches, _, across = grid.attrs["variables"]
    return expr.zero(tile_counts(grid)[-2] % 2), (*batches, across)


def tile_starts(grid: Node, number: Index, may_be_empty: bool = False) -> list[Index]:
    """The values of a grid's variables in its tile of this number."""
    counts = tile_counts(grid)
    if may_be_empty:  # a loop's prefetches ask where its first tiles would be
        counts = [expr.maximum(count, 1) for count in counts]
    banded = _is_banded(grid)
    sizes = [*counts[:-2], counts[-2] * counts[-1]] if banded else counts
    names = tuple(f"tile{axis}" for axis in range(len(sizes)))
    order = CoordinateGraph((Split(("number",), names[::-1], tuple(sizes[::-1])),), names)
    tiles = list(order({"number": number}))
    if banded:
        rows, columns = counts[-2:]
        band, within = tiles[-1] // (_BAND * columns), tiles[-1] % (_BAND * columns)
        is_whole, last = expr.less(band, rows // _BAND), rows % _BAND
        row = band * _BAND + expr.select(is_whole, within % _BAND, within % expr.maximum(last, 1))
        tiles[-1:] = row, expr.select(is_whole, within // _BAND, within // expr.maximum(last, 1))
    for axis in _lengthening(grid):  # the longest first, so that the launch ends on short ones
        tiles[axis] = expr.maximum(counts[axis] - 1 - tiles[axis], 0)
    return [tile * step for tile, step in zip(tiles, grid.attrs["steps"], strict=True)]


def tile_bindings(grid: Node, number: Index) -> Iterator[tuple[Var, Index, Index, int]]:
    """What `Builder.bind` needs to put each of a grid's variables in its tile of this number."""
    attrs = grid.attrs
    return zip(attrs["variables"], tile_starts(grid, number), attrs["stops"], attrs["steps"], strict=True)


def _lengthening(grid: Node) -> list[int]:
    """The axes along which later tiles make more trips, as in causal attention."""
    stops = [node.attrs["stop"] for node in grid.regions[0].walk() if node.op is ops.LOOP]
    growing = {atoms for stop in stops for atoms, factor in expr.terms_of(stop).items() if factor > 0}
    return [axis for axis, variable in enumerate(grid.attrs["variables"]) if (variable,) in growing]


def map_kernels(program: Program, context: Context, change: Callable[[Node, Indices], Node]) -> Program:
    """A flattened program with each grid changed."""

    def visit(node: Node, indices: Indices) -> Node:
        if node.op is ops.GRID:
            return change(node, indices)
        return node.copy(regions=(Region(body=[visit(inner, indices) for inner in node.regions[0].body]),))

    return replace(program, body=Region(body=[visit(node, Indices(node, context.facts)) for node in program.body.body]))


def flatten_grids(program: Program, context: Context) -> Program:
    """Leave nothing outside grids but host loops, and no grid inside another.

    Control flow that the device decides moves into the kernels. A nested grid, or one that the host cannot size or the
    chip cannot launch, becomes a loop that a fixed number of workgroups share."""
    return replace(program, body=_Flattener(context).host_region(program.body, []))


class _Flattener:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.variables = 0

    def variable(self) -> Var:
        self.variables += 1
        return Var(f"flat{self.variables}", 0)

    def host_region(self, region: Region, scalars: list[Node]) -> Region:
        """`scalars` are loads from temporaries and the BINDs of them, which each kernel repeats."""
        builder, scalars = Builder(), list(scalars)
        for node in region.body:
            builder.line = node.line
            if not node.regions:
                scalars.append(node)
            elif node.op is ops.LOOP and self.is_host(node.attrs["stop"], node.attrs["step"]) and _is_parallel(node):
                builder.add(node.copy(regions=(self.host_region(node.regions[0], scalars),)))
            elif node.op is ops.BRANCH and all(inner.op is ops.GRID for arm in node.regions for inner in arm.body):
                for taken, arm in enumerate(node.regions):
                    for grid in arm.body:
                        arms = (Region(body=[grid]), Region())[:: -1 if taken else 1]
                        self.kernel(builder, _around([node.copy(regions=arms)]), scalars)
            else:
                self.kernel(builder, node if node.op is ops.GRID else _around([node]), scalars)
        return builder.region

    def is_host(self, *sizes: Index) -> bool:
        return all(map(self.context.facts.is_host, sizes))

    def kernel(self, builder: Builder, grid: Node, scalars: list[Node]) -> None:
        target, attrs = self.context.target, grid.attrs
        count = expr.product(tile_counts(grid))
        fits = expr.at_most(count, min(target.most_workitems // LARGEST_WORKGROUP, 2**31 - 1))
        if not self.is_host(count) or not self.context.facts.holds(fits, "the grid is within the chip's limit"):
            grid, count = _around([grid]), 1
        attrs, body = grid.attrs, grid.regions[0]
        nested = [node for node in body.walk() if node.op is ops.GRID]
        if not nested and not scalars:
            builder.add(grid)
            return
        worker: Index = 0
        workers: Index = 1
        if len(nested) == 1 and _only_the_inner_grid_writes(body):
            worker = self.variable()
            workers = expr.cdiv(_WORKERS_PER_UNIT * target.compute_units, expr.maximum(count, 1))
            extra = {"variables": worker, "stops": workers, "steps": 1}
            attrs = {name: (*attrs[name], extra[name]) for name in extra}
        region = _Serialiser(self, worker, workers).rewrite_region(Region(body=scalars + body.body))
        builder.add(grid.copy(attrs=attrs, regions=(substituting({}).rewrite_region(region),)))


def _around(body: list[Node]) -> Node:
    """A grid of one tile."""
    attrs = {"variables": (), "stops": (), "steps": ()}
    return Node(ops.GRID, attrs=attrs, line=body[-1].line, regions=(Region(body=body),))


def _is_parallel(loop: Node) -> bool:
    return any(node.op is ops.GRID and expr.product(tile_counts(node)) != 1 for node in loop.regions[0].walk())


def _only_the_inner_grid_writes(region: Region) -> bool:
    """If so, and nothing repeats the inner grid, several workgroups may each do all the rest."""
    return all(
        node.op is ops.GRID or (node.op is ops.BRANCH and all(map(_only_the_inner_grid_writes, node.regions)))
        for node in region.body
        if writes(node)
    )


class _Serialiser(Rewriter):
    """Turns each grid into a loop over one worker's share of its tiles."""

    def __init__(self, flattener: _Flattener, worker: Index, workers: Index) -> None:
        super().__init__()
        self.flattener, self.worker, self.workers = flattener, worker, workers

    def rule(self, node: Node) -> Node | Sequence[Node]:
        if node.op is not ops.GRID:
            return self.keep(node)
        body, count = self.rewrite_region(node.regions[0]), expr.product(tile_counts(node))
        variable = self.flattener.variable()
        starts = tile_starts(node, variable + self.worker, may_be_empty=True)
        body = substituting(dict(zip(node.attrs["variables"], starts, strict=True))).rewrite_region(body)
        self.nest(ops.LOOP, (), [body], variable=variable, stop=count - self.worker, step=self.workers)
        return ()
