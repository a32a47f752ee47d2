"""Writes that several tiles of a grid make to the same elements: `+=` is a sum over them, and `=` is a race."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from rocroller.frontend import memory, sizes, values
from rocroller.frontend.promotion import carrier
from rocroller.frontend.selection import Selection
from rocroller.frontend.state import Grid, PartialSums, current, refusal
from rocroller.frontend.tensor import Cell, Tensor
from rocroller.ir import dtypes, expr, ops
from rocroller.ir.expr import Index, Var
from rocroller.ir.nodes import Node

WORKERS = 64


def _influences(grid: Grid, indices: Iterable[Index], tensors: Iterable[Tensor | None]) -> set[Var]:
    """The variables that these may depend on."""
    sources = current().sources
    found: set[Var] = set()
    seen: set[Node] = set()
    pending: list[Any] = [*expr.free_variables(indices), *(x.cell.node for x in tensors if x is not None)]
    while pending:
        item = pending.pop()
        if isinstance(item, Var):
            found.add(item)
            pending.append(sources.get(item))
        elif item is not None and item not in seen:
            if item.op in (ops.PARAMETER, ops.ATOMIC):
                return set(grid.variables)
            seen.add(item)
            pending += [*item.args, *expr.free_variables(item.expressions())]
    return found


def _shared_axes(grid: Grid, influences: set[Var]) -> list[int]:
    """The grid's dimensions that are left out, and have more than one tile."""
    axes = []
    for axis, (variable, stop, step) in enumerate(zip(grid.variables, grid.stops, grid.steps, strict=True)):
        if variable not in influences:
            several = expr.less(step if isinstance(step, int) else 1, stop)
            if not sizes.is_host(several) or sizes.decide(several, "a dimension of a grid has several tiles"):
                axes.append(axis)
    return axes


def refuse_race(selection: Selection) -> None:
    """Refuse a store that several tiles surely make to the same elements."""
    scope = current().scope
    if scope.grid is None or scope.conditional:
        return
    indices = [*selection.coordinates, *selection.dims, selection.when]
    for axis in _shared_axes(scope.grid, _influences(scope.grid, indices, [*selection.data, selection.mask])):
        if sizes.is_host(scope.grid.stops[axis]):
            raise refusal(
                f"Every tile along dimension {axis} of the grid writes these same elements, which is a race.",
                "index with that dimension too, sum over it with `out[i] += t`, or use an atomic",
            )


def _elements(x: Tensor, selection: Selection) -> Any:
    return x.cell, values.offset_of(x), *selection.coordinates


def note_access(x: Tensor, selection: Selection) -> None:
    if (grid := current().scope.grid) and not selection.has_data:
        grid.touched[_elements(x, selection)] += 1


def add_across_grid(x: Tensor, selection: Selection, addend: Tensor) -> bool:
    """Do `x[selection] += addend` if that is a sum over some of the grid's dimensions, and say whether it was."""
    grid = current().scope.grid
    axes = _shared_axes(grid, _influences(grid, selection.coordinates, selection.data)) if grid else []
    if grid is None or not axes:
        return False
    if not selection.has_data:
        grid.touched[_elements(x, selection)] -= 1  # the read that Python makes for `+=`
        grid.summed[_elements(x, selection)] = current().line
    if x.dtype in dtypes.INTEGERS and x.itemsize >= 4:  # the order makes no difference
        memory.atomic("add", x, selection, addend)
        return True
    key = x.cell, x.dims, values.offset_of(x), tuple(axes)
    fills = key not in grid.sums and _covers(grid, x, selection)
    if key not in grid.sums:
        grid.sums[key] = _partial_sums(grid, axes, x, needs_zeros=not fills)
    partials = grid.sums[key].partials
    tile = [_slot(grid, axis) for axis in axes]
    own = replace(selection, coordinates=[*tile, *selection.coordinates], data=[None] * len(axes) + selection.data)
    memory.store(partials, own, addend if fills else memory.load(partials, own) + addend)
    return True


def _slot(grid: Grid, axis: int) -> Index:
    """Which partial sum a tile adds to: its own, or where the host cannot count the tiles, its worker's."""
    number = grid.variables[axis] // grid.steps[axis]
    if sizes.is_host(grid.stops[axis]):
        return number
    sizes.pinned(grid.steps[axis])
    current().shared_out.add(grid.variables[axis])
    return number % WORKERS


def _covers(grid: Grid, x: Tensor, selection: Selection) -> bool:
    """Whether the tiles of the other dimensions select each element once."""
    if current().scope.kind != "grid" or current().scope.conditional or selection.has_data or selection.when != 1:
        return False
    tiles: dict[Index, tuple[Index, Index | None]] = {
        variable: (stop, expr.minimum(step, stop - variable))
        for variable, stop, step in zip(grid.variables, grid.stops, grid.steps, strict=True)
    }
    if len(selection.dims) != x.ndim or not all(map(sizes.is_host, grid.stops)):
        return False
    for at, coordinate, count, size in zip(
        expr.positions(x.ndim), selection.coordinates, selection.dims, x.dims, strict=True
    ):
        start = coordinate - at
        stop, whole = (count, count) if start == 0 else tiles.pop(start, (0, None))
        if count != whole or not sizes.same_size(stop, size):
            return False
    return True


def _partial_sums(grid: Grid, axes: list[int], x: Tensor, needs_zeros: bool) -> PartialSums:
    trace = current()
    outside = trace.scope
    while outside.tiled and outside.outer is not None:
        outside = outside.outer
    counts = [expr.cdiv(expr.maximum(grid.stops[axis], 0), grid.steps[axis]) for axis in axes]
    dims = (
        *(count if sizes.is_host(grid.stops[axis]) else WORKERS for axis, count in zip(axes, counts, strict=True)),
        *x.dims,
    )
    buffer = trace.allocate(trace.temporary_name(), carrier(x.dtype), dims)
    values.in_memory(x)
    target = values.viewed(x, x.dims, expr.positions(x.ndim))
    target.scope = outside
    return PartialSums(target, Tensor(Cell(outside, dims, buffer.dtype, buffer=buffer), buffer.dtype), needs_zeros)


def clear_sums(sums: Iterable[PartialSums]) -> None:
    """What comes before the outermost grid."""
    trace = current()
    for _, partials, needs_zeros in sums:
        if needs_zeros:
            buffer = values.in_memory(partials)
            trace.store(buffer, trace.constant(0, buffer.dtype, buffer.shape), buffer.whole)


def finish_sums(sums: Iterable[PartialSums]) -> None:
    """What comes after it."""
    for target, partials, _ in sums:
        target += partials.sum(tuple(range(partials.ndim - target.ndim)), dtype=partials.dtype)
