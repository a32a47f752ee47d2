"""Indexing of tiles, which have no addresses.

Where an index is data, a gather goes through shared memory. Otherwise, and from a tile that is too large for that, each
element of the result compares itself with all those that it might come from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from rocroller.frontend import sizes, values
from rocroller.frontend.promotion import carrier, common_type
from rocroller.frontend.selection import Selection
from rocroller.frontend.state import current
from rocroller.frontend.tensor import Tensor
from rocroller.ir import dtypes, expr, ops
from rocroller.ir.dtypes import DType
from rocroller.ir.expr import Index
from rocroller.ir.nodes import Node, Shape

_MOST_PAIRS = 4096  # that are compared at once; more take a loop
MOST_TABLE_BYTES = 16 << 10
_FEW_CANDIDATES = 4  # for each element, which are cheaper to compare with than to look up

_Pairs = Callable[[Shape, Sequence[Index]], Any]  # given the pairs' shape, and their indices along the folded axes


def _bound(size: Index) -> int:
    return max(int(expr.highest(sizes.pinned(size))), 1)


def _folded(ufunc: np.ufunc, dtype: DType, kept: Shape, folded: Shape, pairs: _Pairs) -> Any:
    """Reduce values of shape `kept + folded` over the folded axes, starting from zero."""
    total = values.from_node(current().constant(0, dtype, kept))
    room = max(_MOST_PAIRS // prod(map(_bound, kept)), 1)
    steps: list[int | None] = []  # None for an axis that fits whole
    for size in reversed(folded):
        steps.insert(0, None if _bound(size) <= room else 1 << room.bit_length() - 1)
        room = max(room // _bound(size), 1)

    def fold(dims: Shape, indices: Sequence[Index]) -> None:
        axis, at = len(indices), expr.position(len(dims))
        if axis == len(folded):
            axes = tuple(range(len(kept), len(dims)))
            ufunc(total, ufunc.reduce(pairs(dims, indices), axes, dtype, initial=0), out=(total,))
        elif (step := steps[axis]) is None:
            fold((*dims, folded[axis]), (*indices, at))
        else:
            for start in current().trips_of_loop(folded[axis], step):
                fold((*dims, expr.minimum(step, folded[axis] - start)), (*indices, start + at))

    fold(kept, ())
    return total


def _bits(x: Tensor) -> Tensor:
    node = values.read(x, dtypes.uint8 if x.dtype == dtypes.bool_ else carrier(x.dtype))
    return values.from_node(current().bitcast(node, dtypes.UNSIGNED_OF_SIZE[node.dtype.itemsize]))


def _from_bits(bits: Tensor, like: Tensor) -> Tensor:
    convert = current().cast if like.dtype == dtypes.bool_ else current().bitcast
    return values.from_node(convert(values.read(bits), carrier(like.dtype)), like.dtype, like.weak)


def _hits(selection: Selection, dims: Shape, selected: Sequence[Index], own: Sequence[Index]) -> Any:
    """Whether the selection's element at one index is the tile's at another."""
    same = [
        expr.equal(values.moved(at, selected), to)
        for at, data, to in zip(selection.coordinates, selection.data, own, strict=True)
        if data is None
    ]
    hits: Any = values.from_formula(expr.all_of([*same, values.moved(selection.when, selected)]), dims, dtypes.bool_)
    for data, to in zip(selection.data, own, strict=True):
        if data is not None:
            hits = hits & (_at(data.astype(dtypes.int32), selection, dims, selected) == values.from_formula(to, dims))
    return hits if selection.mask is None else hits & _at(selection.mask, selection, dims, selected)


def _at(y: Tensor, selection: Selection, dims: Shape, selected: Sequence[Index]) -> Tensor:
    """The elements at an index, of a tensor that broadcasts to the selection."""
    return values.gathered(y, dims, [values.moved(at, selected) for at in sizes.stretching(y.dims, selection.dims)])


def look_up(x: Tensor, index: Sequence[Tensor], dims: Shape) -> Tensor:
    """A tile's elements at an index along each axis. Those that are out of range are unspecified."""
    table, places = values.read(_bits(x)), [values.read(at, dtypes.int32, dims) for at in index]
    return _from_bits(values.from_node(current().emit(ops.LOOK_UP, (table, *places), table.dtype, dims)), x)


def gather(x: Tensor, selection: Selection) -> Tensor:
    axes = [axis for axis, data in enumerate(selection.data) if data is not None]
    candidates, size = (
        prod(_bound(x.dims[axis]) for axis in axes),
        prod(map(_bound, x.dims)) * carrier(x.dtype).itemsize,
    )
    if candidates > _FEW_CANDIDATES and size <= MOST_TABLE_BYTES:
        parts = zip(selection.coordinates, selection.data, strict=True)
        index = [values.from_formula(at, selection.dims) if data is None else data for at, data in parts]
        found, is_there = look_up(x, index, selection.dims), selection.present
        return _from_bits(values.usable(np.where(is_there, _bits(found), 0)), x)
    bits = _bits(x)

    def pairs(dims: Shape, indices: Sequence[Index]) -> Any:
        own = [indices[axes.index(axis)] if axis in axes else at for axis, at in enumerate(selection.coordinates)]
        hits = _hits(selection, dims, expr.positions(len(selection.dims)), own)
        return np.where(hits, values.gathered(bits, dims, own, selection.when), 0)

    return _from_bits(_folded(np.maximum, bits.dtype, selection.dims, tuple(x.dims[axis] for axis in axes), pairs), x)


def pick(x: Tensor, selection: Selection, axis: int) -> Tensor:
    """One element of each row of a tensor not in memory. As a reduction, it joins the kernel that computes x."""
    own, trace, node, later = expr.positions(x.ndim), current(), values.read(x), []
    first = sizes.replaced(own, axis, 0)
    # Work with a row's constants is done after the pick, which then need not wait for them.
    while node.op.arity and len(varying := {arg for arg in node.args if _varies_along(arg, axis)}) == 1:
        later.append(node)
        (node,) = varying
    source = values.from_node(node)
    bits: Any = np.where(_hits(selection, x.dims, first, own), _bits(source), 0)
    picked = values.read(_from_bits(np.max(bits, axis, keepdims=True, initial=0), source), node.dtype)
    for step in reversed(later):
        args = [picked if arg is node else trace.view(arg, picked.shape, first) for arg in step.args]
        node, picked = step, trace.emit(step.op, args, step.dtype, picked.shape, **step.attrs)
    result: Any = values.from_node(picked, x.dtype, x.weak)
    return values.usable(result if selection.mask is None else np.where(selection.mask, result, x.dtype.type(0)))


def _varies_along(node: Node, axis: int) -> bool:
    is_plain = node.op in (ops.VIEW, ops.CONSTANT, ops.NUMBER)
    return not is_plain or expr.position(axis) in expr.free_variables(node.expressions())


def _scattered(ufunc: np.ufunc, dtype: DType, x: Tensor, selection: Selection, value: Tensor) -> Any:
    """For each element of the tile, the reduction of the values that the selection sends there."""
    own, selected = expr.positions(x.ndim), expr.positions(len(selection.dims))
    whole: dict[Index, Index] = {  # axes that are selected whole need no comparing
        at: to
        for at, to, size in zip(selection.coordinates, own, x.dims, strict=True)
        if at in selected and selection.dims[selected.index(at)] == size
    }

    def pairs(dims: Shape, indices: Sequence[Index]) -> Any:
        rest = iter(indices)
        index = [whole[at] if at in whole else next(rest) for at in selected]
        return np.where(_hits(selection, dims, index, own), _at(value, selection, dims, index), dtype.type(0))

    folded = tuple(size for at, size in zip(selected, selection.dims, strict=True) if at not in whole)
    return _folded(ufunc, dtype, x.dims, folded, pairs)


def _inverse(x: Tensor, selection: Selection) -> tuple[Index, list[Index]] | None:
    """For each element of the tile, whether it is selected and as which, if each index is a slice or a scalar."""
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


def update(x: Tensor, selection: Selection, value: Tensor) -> None:
    trace, held = current(), carrier(x.dtype)
    new = values.from_node(values.converted(value, x.dtype))
    if inverse := _inverse(x, selection):
        when, back = inverse
        coordinates = [values.moved(at, back) for at in sizes.stretching(new.dims, selection.dims)]
        hit, placed = trace.number(when, dtypes.bool_, x.dims), values.read(new, held, x.dims, coordinates, when)
    else:
        bits = _bits(new)
        hit = values.read(_scattered(np.logical_or, dtypes.bool_, x, selection, values.usable(True)))
        placed = values.read(_from_bits(_scattered(np.maximum, bits.dtype, x, selection, bits), x))
    values.assign(x.cell, trace.apply(ops.WHERE, hit, placed, values.read(x, held)))


def add(x: Tensor, selection: Selection, value: Tensor) -> None:
    """np.add.at."""
    x[...] = x + _scattered(np.add, carrier(common_type([x, value])), x, selection, value)
