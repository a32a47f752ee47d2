"""Functions that rearrange one tensor's axes. Outside a grid they give views where NumPy does."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from rocroller.frontend import sizes, values
from rocroller.frontend.spans import Span, as_tuple, dims_of
from rocroller.frontend.state import current, refusal
from rocroller.frontend.tensor import Tensor, handles
from rocroller.ir import expr, limits
from rocroller.ir.errors import describe
from rocroller.ir.expr import Index
from rocroller.ir.nodes import Shape
from rocroller.ir.reshapes import Group, coordinates_of, flat_position, groups_of


def _rearranged(x: Tensor, axes: Sequence[int | None]) -> Tensor:
    """These of its axes, in this order. None is a new axis, and one that is left out has size 1."""
    limits.require_rank(len(axes))
    dims = tuple(1 if axis is None else x.dims[axis] for axis in axes)
    return values.viewed(x, dims, [expr.position(axes.index(axis)) if axis in axes else 0 for axis in range(x.ndim)])


@handles(np.transpose)
def _transpose(a: Any, axes: Any = None) -> Tensor:
    x = values.usable(a)
    order = range(x.ndim)[::-1] if axes is None else sizes.axes_of(axes, x.ndim)
    if len(order) != x.ndim:
        raise ValueError(describe(f"The axes {axes} do not match a tensor of dimension {x.ndim}."))
    return _rearranged(x, order)


@handles(np.swapaxes)
def _swap_axes(a: Any, axis1: Any, axis2: Any) -> Tensor:
    x = values.usable(a)
    first, second = sizes.axis_of(axis1, x.ndim), sizes.axis_of(axis2, x.ndim)
    return _rearranged(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])


handles(np.matrix_transpose)(lambda x: _swap_axes(x, -1, -2))


@handles(np.moveaxis)
def move_axis(a: Any, source: Any, destination: Any) -> Tensor:
    x = values.usable(a)
    moved, places = sizes.axes_of(source, x.ndim), sizes.axes_of(destination, x.ndim)
    if len(moved) != len(places):
        raise ValueError(describe("`source` and `destination` must have the same number of axes."))
    others = (axis for axis in range(x.ndim) if axis not in moved)
    return _rearranged(x, [moved[places.index(at)] if at in places else next(others) for at in range(x.ndim)])


@handles(np.expand_dims)
def expand_dims(a: Any, axis: Any) -> Tensor:
    x = values.usable(a)
    rank, own = x.ndim + len(as_tuple(axis)), iter(range(x.ndim))
    new = sizes.axes_of(axis, rank)
    return _rearranged(x, [None if at in new else next(own) for at in range(rank)])


@handles(np.squeeze)
def _squeeze(a: Any, axis: Any = None) -> Tensor:
    x = values.usable(a)
    named = sizes.axes_of(axis, x.ndim)
    ones = [each for each in named if sizes.is_one(x.dims[each])]
    if axis is not None and len(ones) < len(named):
        raise sizes.mismatch(f"Axis {axis} of shape {{}} cannot be squeezed out: its size is not one.", x.dims)
    return _rearranged(x, [each for each in range(x.ndim) if each not in ones])


@handles(np.broadcast_to)
def _broadcast_to(array: Any, shape: Any) -> Tensor:
    x, dims = values.operand(array), dims_of(shape)
    if len(dims) < x.ndim:
        raise sizes.mismatch("Could not broadcast shape {} to {}.", x.dims, dims)
    result = values.viewed(x, dims, sizes.stretching(x.dims, dims))
    result.writeable = result.cell.tiled
    return result


@handles(np.flip)
def _flip(m: Any, axis: Any = None) -> Tensor:
    x = values.operand(m)
    axes, own = sizes.axes_of(axis, x.ndim), enumerate(zip(expr.positions(x.ndim), x.dims, strict=True))
    return values.viewed(x, x.dims, [size - 1 - at if each in axes else at for each, (at, size) in own])


# Reshaping


def _offset(x: Tensor, new: Shape, groups: Sequence[Group], skips_ones: bool) -> Index | None:
    """That of a view with the new shape, if each group's axes follow one another in memory."""
    strides = values.strides_of(x)
    offset = values.moved(values.offset_of(x), [0] * x.ndim)
    for ours, theirs in groups:
        axes = [axis for axis in ours if not (skips_ones and sizes.is_one(x.dims[axis]))]
        follows = expr.all_of(expr.equal(strides[a], strides[b] * x.dims[b]) for a, b in pairwise(axes))
        if not sizes.is_host(follows) or not sizes.decide(
            follows, "the rows of an array that is reshaped are adjacent"
        ):
            return None
        offset += flat_position(new, theirs) * (strides[axes[-1]] if axes else 0)
    return offset  # type: ignore[no-any-return]


def _refuse_ragged(old: Shape, new: Shape, group: Group) -> None:
    """A ragged axis may only be split, by a constant that divides every tile's size."""
    ours, theirs = ([dims[axis] for axis in axes] for dims, axes in zip((old, new), group, strict=True))
    if ours == theirs or all(map(sizes.is_host, ours + theirs)):
        return
    if len(ours) > 1:
        raise refusal(
            "A ragged axis of a tile cannot be merged with another: edge tiles are shorter.", "keep the axes apart"
        )
    factor = expr.product(size for size in theirs if isinstance(size, int))
    span = current().spans.get(ours[0]) if ours else None
    if (
        not isinstance(factor, int)
        or not factor
        or [n for n in theirs if not isinstance(n, int)] != [expr.product(ours) // factor]
    ):
        raise sizes.mismatch("Cannot reshape {} into {}. Write -1 for the ragged part.", old, new)
    known = span is not None and span.extent is not None and sizes.is_host(span.extent)
    if span is None or span.extent is None or not known:
        return current().report(
            "KernelAssertionError", f"A tile cannot be split by {factor}.", (), expr.less(0, ours[0] % factor)
        )
    divides = expr.all_of(expr.zero(size % factor) for size in (sizes.pinned(span.tile, factor), span.extent))
    if not sizes.decide(divides, f"{factor} divides an axis and its tile"):
        raise ValueError(
            describe(f"A ragged axis can be split by {factor} only if that divides its tile and its extent.")
        )


def reshaped(x: Tensor, new: Shape) -> Tensor:
    old = x.dims
    groups = list(groups_of(old, new, lambda a, b: a == b))
    if x.cell.tiled:
        for group in groups:
            _refuse_ragged(old, new, group)
    for group in groups:
        totals = [expr.product(dims[axis] for axis in axes) for dims, axes in zip((old, new), group, strict=True)]
        if (not x.cell.tiled or all(map(sizes.is_host, totals))) and not sizes.same_size(*totals):
            raise sizes.mismatch("Cannot reshape {} into {}.", old, new)
    if x.cell.tiled or not old:
        return values.viewed(x, new, coordinates_of(old, new, groups))
    offset = _offset(x, new, groups, skips_ones=False)
    if offset is None and sizes.surely(expr.product(old) - 1):  # NumPy still finds a view where sizes happen to match
        groups = list(groups_of(old, new, sizes.same_size))
        offset = _offset(x, new, groups, skips_ones=True)
    coordinates = coordinates_of(old, new, groups)
    return values.gathered(x, new, coordinates) if offset is None else values.viewed(x, new, coordinates, offset)


def _quotient(old: Shape, given: Sequence[Index]) -> Index:
    """The size that -1 stands for. Sizes that both shapes have cancel."""
    remaining, divisors = list(old), []
    for size in given:
        if size in remaining and size != 0:
            remaining.remove(size)
        else:
            divisors.append(size)
    divisor = expr.product(divisors)
    if sizes.is_host(divisor) and sizes.decide(expr.zero(divisor), "no size beside -1 is zero"):
        raise ValueError(describe("A size of -1 cannot be inferred beside a size of zero."))
    dividend = expr.product(remaining)
    for factor in sorted(expr.free_variables([divisor]), key=repr):
        over, under = expr.slope(dividend, factor), expr.slope(divisor, factor)
        if over is not None and under is not None and (over * factor, under * factor) == (dividend, divisor):
            dividend, divisor = over, under
    return dividend // divisor


@handles(np.reshape)
def _reshape(a: Any, shape: Any, order: str = "C") -> Tensor:
    if order != "C":
        raise refusal("In a kernel, reshape works in C order only.", "transpose before and after")
    x = values.operand(a) if current().scope.tiled else values.usable(a)
    given = as_tuple(shape)
    open_axes = [axis for axis, size in enumerate(given) if _is_minus_one(size)]
    if len(open_axes) > 1:
        raise ValueError(describe("Only one size can be -1."))
    dims = dims_of([size for axis, size in enumerate(given) if axis not in open_axes])
    for axis in open_axes:
        dims = (*dims[:axis], _quotient(x.dims, dims), *dims[axis:])
    return reshaped(x, dims)


def _is_minus_one(size: Any) -> bool:
    count = 0 if isinstance(size, Span) else values.index_of(size, "a size")
    return sizes.is_host(count) and sizes.decide(expr.negative(count), "a size is not -1")


@handles(np.ravel)
def ravel(a: Any) -> Tensor:
    return _reshape(a, -1)


handles("flatten")(lambda a: values.copied(ravel(a)))
