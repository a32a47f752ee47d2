"""Functions that join, cut, shift, repeat and pad tensors. Each element of a result names the one that it copies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from rocroller.frontend import access, formulas, memory, shapes, sizes, values
from rocroller.frontend.promotion import carrier, common_type, supported
from rocroller.frontend.selection import select
from rocroller.frontend.spans import as_tuple, dims_of
from rocroller.frontend.state import current, refusal
from rocroller.frontend.tensor import Tensor, handles
from rocroller.ir import dtypes, expr, ops
from rocroller.ir.errors import describe
from rocroller.ir.expr import Index

_MOST_CHOICES = 8  # pieces that each element chooses among; more are stored one by one


def _along(x: Tensor, axis: int, size: Index, source: Index) -> Tensor:
    """A copy with a new size along an axis, where `source` says which element to take."""
    size = sizes.tile_axis(size) if x.cell.tiled and sizes.is_host(size) else size
    return values.gathered(x, sizes.replaced(x.dims, axis, size), sizes.replaced(expr.positions(x.ndim), axis, source))


def _operands(arrays: Any) -> list[Tensor]:
    tensors = [values.operand(x) for x in arrays]
    if not tensors:
        raise ValueError(describe("At least one array is needed."))
    # NumPy makes arrays of its numbers first, so they are not weak.
    return [x.astype(x.dtype) if formulas.are_on_host([x]) else x for x in tensors]


@handles(np.concatenate)
def concatenate(arrays: Any, axis: Any = 0, *, dtype: Any = None) -> Tensor:
    trace, pieces = current(), [x if axis is not None else shapes.ravel(x) for x in _operands(arrays)]
    first, dtype = pieces[0], common_type(pieces) if dtype is None else supported(dtype)
    if not first.dims:
        raise ValueError(describe("Scalars cannot be concatenated.", fix="use `np.stack`"))
    axis = sizes.axis_of(axis or 0, first.ndim)
    for x in pieces:
        others = (sizes.replaced(each.dims, axis) for each in (first, x))
        if x.ndim != first.ndim or not all(map(sizes.same_size, *others)):
            raise sizes.mismatch(f"Shapes {{}} and {{}} cannot be joined along axis {axis}.", first.dims, x.dims)
    dims, held = sizes.replaced(first.dims, axis, expr.total(x.dims[axis] for x in pieces)), carrier(dtype)
    at, own = expr.position(axis), expr.positions(first.ndim)
    start: Index = 0
    if len(pieces) > _MOST_CHOICES and not trace.scope.tiled:
        result = values.unset(dims, held)
        for x in pieces:
            ends = values.for_user(start), values.for_user(start := start + x.dims[axis])
            memory.store(result, select(result, (slice(None),) * axis + (slice(*ends),)), x)
        return Tensor(result.cell, dtype)
    joined = None
    for place, x in enumerate(pieces):
        size = x.dims[axis]
        reached = expr.at_most(start, at)
        inside = expr.all_of([reached, place == len(pieces) - 1 or expr.less(at, start + size)])
        node = values.read(x, held, dims, sizes.replaced(own, axis, 0 if size == 1 else at - start), inside)
        joined = (
            node if joined is None else trace.apply(ops.WHERE, trace.number(reached, dtypes.bool_, dims), node, joined)
        )
        start += size
    assert joined is not None
    return values.from_node(joined, dtype)


@handles(np.stack)
def stack(arrays: Any, axis: Any = 0, *, dtype: Any = None) -> Tensor:
    pieces = _operands(arrays)
    for x in pieces:
        if x.ndim != pieces[0].ndim or not all(map(sizes.same_size, x.dims, pieces[0].dims)):
            raise sizes.mismatch("Only equal shapes can be stacked, not {} and {}.", pieces[0].dims, x.dims)
    return concatenate([shapes.expand_dims(x, axis) for x in pieces], axis, dtype=dtype)


def _split(ary: Any, sections: Any, axis: Any, evenly: bool) -> list[Tensor]:
    x = values.usable(ary)
    axis = sizes.axis_of(axis, x.ndim)
    if isinstance(sections, (tuple, list, range, np.ndarray)):
        ends = [None, *sections, None]
    else:
        count = sizes.specialised(values.index_of(sections, "a number of sections"), "a number of sections")
        if count < 1:
            raise ValueError(describe("The number of sections must be positive."))
        size = sizes.even_size(x.dims[axis])
        if evenly and not sizes.same_size(size % count, 0):
            raise sizes.mismatch(f"Axis {axis} of shape {{}} cannot be split into {count} equal parts.", x.dims)
        if evenly:
            own, part = expr.positions(x.ndim), size // count
            starts = [sizes.replaced(own, axis, own[axis] + part * place) for place in range(count)]
            x = values.operand(x)
            dims = sizes.replaced(x.dims, axis, sizes.tile_axis(part) if x.cell.tiled else part)
            return [values.viewed(x, dims, coordinates) for coordinates in starts]
        ends = [
            values.for_user(size // count * place + expr.minimum(place, size % count)) for place in range(count + 1)
        ]
    return [x[(slice(None),) * axis + (slice(start, stop),)] for start, stop in pairwise(ends)]


handles(np.split)(lambda ary, indices_or_sections, axis=0: _split(ary, indices_or_sections, axis, evenly=True))
handles(np.array_split)(lambda ary, indices_or_sections, axis=0: _split(ary, indices_or_sections, axis, evenly=False))


@handles(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> Tensor:
    x = values.operand(a)
    if axis is None:
        return shapes.reshaped(_roll(shapes.ravel(x), shift, 0), x.dims)
    shifts, axes = as_tuple(shift), as_tuple(axis)
    count = max(len(shifts), len(axes))
    if not {len(shifts), len(axes)} <= {1, count}:
        raise ValueError(describe("`shift` and `axis` must be scalars, or sequences of one length."))
    coordinates: list[Index] = list(expr.positions(x.ndim))
    for place in range(count):
        along = sizes.axis_of(axes[place % len(axes)], x.ndim)
        size = x.dims[along]
        moved = coordinates[along] - values.index_of(shifts[place % len(shifts)], "a shift") % expr.maximum(size, 1)
        coordinates[along] = expr.select(expr.negative(moved), moved + size, moved)
    return values.gathered(x, x.dims, coordinates)


@handles(np.repeat)
def _repeat(a: Any, repeats: Any, axis: Any = None) -> Tensor:
    x = values.operand(a) if axis is not None else shapes.ravel(a)
    axis = sizes.axis_of(axis or 0, x.ndim)
    if isinstance(repeats, (tuple, list, np.ndarray)) and np.ndim(repeats):
        places = np.arange(sizes.specialised(x.dims[axis], "the size of a repeated axis"))
        return access.take(x, np.repeat(places, repeats), axis)
    count = None if values.usable(repeats).dims else values.index_of(repeats, "a number of repeats")
    if count is None or not sizes.is_host(count):
        raise refusal(
            "np.repeat needs its counts on the host, since they give its result's size.", "gather with `x[i]`"
        )
    if sizes.decide(expr.negative(count), "a number of repeats is not negative"):
        raise ValueError(describe("A number of repeats cannot be negative."))
    count = sizes.tile_axis(count) if x.cell.tiled else count
    return _along(x, axis, x.dims[axis] * count, expr.position(axis) // expr.maximum(count, 1))


@handles(np.lib.stride_tricks.sliding_window_view)
def _windows(x: Any, window_shape: Any, axis: Any = None) -> Tensor:
    whole, lengths = values.operand(x), dims_of(window_shape)
    axes = range(whole.ndim) if axis is None else [sizes.axis_of(each, whole.ndim) for each in as_tuple(axis)]
    if len(axes) != len(lengths):
        raise ValueError(describe(f"A window along {len(axes)} axes needs as many sizes, not {len(lengths)}."))
    dims, coordinates = list(whole.dims), list[Index](expr.positions(whole.ndim))
    for along, length in zip(axes, lengths, strict=True):
        spare = dims[along] - length
        if sizes.is_host(spare) and sizes.decide(expr.negative(spare), "a window fits its array"):
            raise sizes.mismatch("A window of shape {} does not fit in shape {}.", lengths, whole.dims)
        coordinates[along] += expr.position(len(dims))
        dims[along] = expr.maximum(spare + 1, 0)
        dims.append(sizes.tile_axis(length) if whole.cell.tiled else length)
    result = values.viewed(whole, tuple(dims), coordinates)
    result.writeable = result.cell.tiled
    return result


def _bounced(at: Index, period: Index, turn: Index) -> Index:
    phase = at % expr.maximum(period, 1)
    return expr.minimum(phase, turn - phase)


_EDGES: dict[str, Callable[[Index, Index], Index]] = {  # where an index outside an axis of some size reads
    "edge": lambda at, size: expr.minimum(expr.maximum(at, 0), size - 1),
    "wrap": lambda at, size: at % expr.maximum(size, 1),
    "reflect": lambda at, size: _bounced(at, 2 * size - 2, 2 * size - 2),
    "symmetric": lambda at, size: _bounced(at, 2 * size, 2 * size - 1),
}


def _pairs(given: Any, rank: int) -> Sequence[Sequence[Any]]:
    """A value for before and for after each axis, broadcast as np.pad does."""
    items = as_tuple(given.tolist() if isinstance(given, np.ndarray) else given)
    rows = [as_tuple(row) for row in (items if isinstance(items[0], (tuple, list)) else [items])]
    if len(rows) not in (1, rank) or any(len(row) not in (1, 2) for row in rows):
        raise ValueError(describe(f"np.pad takes one value, a pair, or a pair for each of {rank} axes."))
    return [(row[0], row[-1]) for row in (rows * rank if len(rows) == 1 else rows)]


def _surrounded(x: Tensor, widths: Sequence[Sequence[Index]], fill: Any) -> Tensor:
    """With one mask for all the borders. A load gives zeros where it is masked, so those need no more."""
    trace, held = current(), carrier(x.dtype)
    dims = tuple(before + size + after for (before, after), size in zip(widths, x.dims, strict=True))
    coordinates = [at - before for at, (before, _) in zip(expr.positions(x.ndim), widths, strict=True)]
    ends = [expr.less(at, size) for at, size, (_, after) in zip(coordinates, x.dims, widths, strict=True) if after != 0]
    inside = expr.all_of([*(expr.at_most(0, at) for at in coordinates), *ends])
    node = values.read(x, None, dims, coordinates, inside)
    if node.op is ops.LOAD and x.cell.buffer and x.dtype.itemsize > 1 and type(fill) is int and fill == 0:
        return values.from_node(node, x.dtype)
    border = trace.cast(values.converted(values.operand(fill), x.dtype, dims), held)
    return values.from_node(
        trace.apply(ops.WHERE, trace.number(inside, dtypes.bool_, dims), trace.cast(node, held), border), x.dtype
    )


@handles(np.pad)
def _pad(array: Any, pad_width: Any, mode: Any = "constant", constant_values: Any = 0) -> Tensor:
    x = values.operand(array)
    if mode != "constant" and mode not in _EDGES:
        raise refusal(f"np.pad has no mode {mode!r} in a kernel.", f"use one of constant, {', '.join(_EDGES)}")
    all_widths, all_fills = _pairs(pad_width, x.ndim), _pairs(constant_values, x.ndim)
    if mode == "constant" and x.ndim and all(fill is all_fills[0][0] for pair in all_fills for fill in pair):
        return _surrounded(x, [dims_of(widths) for widths in all_widths], all_fills[0][0])
    x = values.copied(x)
    for axis, (widths, fills) in enumerate(zip(all_widths, all_fills, strict=True)):
        before, after = dims_of(widths)
        size = x.dims[axis]
        if (before, after) == (0, 0):
            continue
        if mode == "constant":
            borders = [
                values.from_node(values.converted(values.operand(fill), x.dtype, sizes.replaced(x.dims, axis, width)))
                for width, fill in zip((before, after), fills, strict=True)
            ]
            x = concatenate([each for each in (borders[0], x, borders[1]) if each.dims[axis] != 0], axis)
        elif sizes.is_host(size) and sizes.decide(expr.zero(size), "an axis that is padded is not empty"):
            raise ValueError(describe(f"The empty axis {axis} can be padded only with a constant."))
        else:
            x = _along(x, axis, before + size + after, _EDGES[mode](expr.position(axis) - before, size))
    return x


def _triangle(keeps: np.ufunc) -> Callable[..., Any]:
    def triangle(m: Any, k: Any = 0) -> Any:
        x = values.operand(m)
        if not x.dims:
            raise ValueError(describe("A scalar has no triangle."))
        diagonal = values.from_formula(expr.position(1) - expr.position(0), (x.dims * 2)[-2:])
        return np.where(keeps(diagonal, k), x, x.dtype.type(0))

    return triangle


handles(np.tril)(_triangle(np.less_equal))
handles(np.triu)(_triangle(np.greater_equal))
