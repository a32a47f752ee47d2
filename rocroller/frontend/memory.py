"""Loads, stores and atomics of a selection, and their counterparts on tiles, which have no addresses."""

from __future__ import annotations

from typing import Any

import numpy as np

from rocroller.frontend import formulas, sizes, values
from rocroller.frontend.promotion import carrier, common_type
from rocroller.frontend.selection import Selection
from rocroller.frontend.state import current
from rocroller.frontend.tensor import Tensor
from rocroller.ir import dtypes, expr, ops
from rocroller.ir.expr import Index
from rocroller.ir.nodes import Buffer, Node, contiguous_strides


def _address(x: Tensor, selection: Selection) -> tuple[Buffer, Index, tuple[Node, ...]]:
    """The buffer, the offset, and the operands for what depends on data."""
    buffer, offset = values.in_memory(x), values.moved(values.offset_of(x), selection.coordinates)
    if not selection.has_data:
        return buffer, offset, ()
    steps = zip(selection.data, values.strides_of(x), strict=True)
    terms = [data if stride == 1 else data * values.for_user(stride) for data, stride in steps if data is not None]
    added = sum(terms[1:], terms[0]) if terms else values.usable(0)
    mask = values.usable(True if selection.mask is None else selection.mask)
    return (
        buffer,
        offset,
        tuple(values.read(y, t, selection.dims) for y, t in ((added, dtypes.int64), (mask, dtypes.bool_))),
    )


def _written(x: Tensor, value: Tensor, selection: Selection, buffer: Buffer) -> Node:
    return current().cast(values.converted(value, x.dtype, selection.dims), buffer.dtype)


def load(x: Tensor, selection: Selection) -> Tensor:
    """A copy of the elements. Those that are left out are zero."""
    in_registers = x.cell.buffer is None and (
        x.cell.tiled or x.cell.formula is not None or x.cell.scope is current().scope
    )
    if not selection.has_data:
        result: Any = values.gathered(x, selection.dims, selection.coordinates, selection.when)
        if selection.when != 1 and in_registers:
            result = np.where(present(selection), result, result.dtype.type(0))
        return values.usable(result)
    if x.cell.tiled:
        return _chosen(_hits(x, selection), x, tuple(range(-x.ndim, 0)))
    buffer, offset, dynamic = _address(x, selection)
    return values.from_node(current().load(buffer, selection.dims, offset, selection.when, dynamic), x.dtype, x.weak)


def present(selection: Selection) -> Any:
    """Which elements are not left out."""
    known = values.from_formula(selection.when, selection.dims, dtypes.bool_)
    return known if selection.mask is None else known & selection.mask


def store(x: Tensor, selection: Selection, value: Tensor) -> None:
    cell, trace = x.cell, current()
    is_value = cell.buffer is None and (cell.tiled or cell.scope is trace.scope)
    if is_value and _is_everything(x, selection):
        if formulas.is_index(x) and formulas.is_index(value) and value.dtype == x.dtype:
            return values.assign(cell, None, values.formula_of(value, sizes.stretching(value.dims, x.dims)))
        return values.assign(cell, values.converted(value, x.dtype, x.dims))
    if cell.tiled:
        return _update_tile(x, selection, value)
    buffer, offset, dynamic = _address(x, selection)
    trace.store(buffer, _written(x, value, selection, buffer), offset, selection.when, dynamic)
    return None


def atomic(kind: str, x: Tensor, selection: Selection, *operands: Tensor) -> Tensor:
    buffer, offset, dynamic = _address(x, selection)
    args = (*[_written(x, value, selection, buffer) for value in operands], *dynamic)
    attributes = {"buffer": buffer, "offset": offset, "when": selection.when, "kind": kind}
    return values.from_node(current().emit(ops.ATOMIC, args, buffer.dtype, selection.dims, **attributes), x.dtype)


def _is_everything(x: Tensor, selection: Selection) -> bool:
    whole = expr.positions(x.ndim)
    return (
        (x.coordinates is None or (x.coordinates == whole and x.dims == x.cell.dims))
        and (selection.dims, tuple(selection.coordinates), selection.when) == (x.dims, whole, 1)
        and not selection.has_data
    )


# Tiles


def _hits(x: Tensor, selection: Selection) -> Any:
    """For each selected element, then each element of the tile, whether they are the same one."""
    strides = contiguous_strides(x.dims)
    place: Any = values.from_formula(expr.total(map(_times, selection.coordinates, strides)), selection.dims)
    for data, stride in zip(selection.data, strides, strict=True):
        if data is not None:
            place = place + data * values.for_user(stride)
    place = np.where(present(selection), place, -1).astype(dtypes.int32)
    own = values.from_formula(expr.total(map(_times, expr.positions(x.ndim), strides)), x.dims)
    return _before(place, x) == own


def _times(a: Index, b: Index) -> Index:
    return a * b


def _before(y: Tensor, x: Tensor) -> Tensor:
    """With an axis of one for each of the tile's, after its own."""
    return values.gathered(y, y.dims + (1,) * x.ndim, expr.positions(y.ndim))


def _chosen(hits: Any, candidates: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The candidate that is hit along the axes, bit for bit, or zero."""
    trace = current()
    held = carrier(candidates.dtype) if candidates.dtype != dtypes.bool_ else dtypes.uint8
    bits = values.from_node(trace.bitcast(values.read(candidates, held), dtypes.UNSIGNED_OF_SIZE[held.itemsize]))
    found = trace.bitcast(values.read(np.where(hits, bits, 0).max(axes, initial=0)), held)  # type: ignore[call-overload]
    return values.from_node(trace.cast(found, carrier(candidates.dtype)), candidates.dtype, candidates.weak)


def _inverse(x: Tensor, selection: Selection) -> tuple[Index, list[Index]] | None:
    """For each element of the tile, whether it is selected and as which. None unless each axis is a slice or a scalar."""
    if selection.has_data:
        return None
    own = expr.positions(len(selection.dims))
    conditions: list[Index] = []
    back: list[Index] = [0] * len(own)
    for at, coordinate, size in zip(expr.positions(x.ndim), selection.coordinates, x.dims, strict=True):
        axes = [axis for axis, each in enumerate(own) if each in expr.free_variables([coordinate])]
        if not axes:
            conditions.append(expr.equal(at, coordinate))
            continue
        step = expr.slope(coordinate, own[axes[0]])
        if len(axes) > 1 or not isinstance(step, int) or back[axes[0]] != 0:
            return None
        distance = (at - expr.substitute(coordinate, {own[axes[0]]: 0})) * (1 if step > 0 else -1)
        back[axes[0]] = place = distance // abs(step)
        if (place, selection.dims[axes[0]]) != (at, size):
            inside = expr.at_most(0, distance), expr.less(place, selection.dims[axes[0]])
            conditions += [*inside, expr.zero(distance % abs(step))]
    return expr.all_of([*conditions, values.moved(selection.when, back)]), back


def _update_tile(x: Tensor, selection: Selection, value: Tensor) -> None:
    trace, held = current(), carrier(x.dtype)
    new = values.from_node(values.converted(value, x.dtype))
    if inverse := _inverse(x, selection):
        when, back = inverse
        coordinates = [values.moved(at, back) for at in sizes.stretching(new.dims, selection.dims)]
        hit, placed = trace.number(when, dtypes.bool_, x.dims), values.read(new, held, x.dims, coordinates, when)
    else:
        hits, axes = _hits(x, selection), tuple(range(len(selection.dims)))
        spread = _before(values.gathered(new, selection.dims, sizes.stretching(new.dims, selection.dims)), x)
        hit, placed = values.read(hits.any(axes), None, x.dims), values.read(_chosen(hits, spread, axes), held, x.dims)
    values.assign(x.cell, trace.apply(ops.WHERE, hit, placed, values.read(x, held)))


def add_to_tile(x: Tensor, selection: Selection, value: Tensor) -> None:
    """np.add.at on a tile."""
    axes = tuple(range(len(selection.dims)))
    spread = _before(values.gathered(value, selection.dims, sizes.stretching(value.dims, selection.dims)), x)
    x[...] = x + np.where(_hits(x, selection), spread, 0).sum(axes, common_type([x, value]))
