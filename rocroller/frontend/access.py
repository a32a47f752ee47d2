"""Indexing, assignment, and the explicit loads, stores and atomics."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rocroller.frontend import grid_sums, memory, sizes, tile_access, values
from rocroller.frontend.elementwise import astype, operate, where
from rocroller.frontend.promotion import is_same_kind
from rocroller.frontend.selection import Selection, select
from rocroller.frontend.spans import Span
from rocroller.frontend.state import current, enter, refusal
from rocroller.frontend.tensor import Number, Tensor, handles
from rocroller.ir import dtypes, expr
from rocroller.ir.errors import describe


class _Update(NamedTuple):
    """Python runs `x[key] += addend` as a read, an addition to what was read, and a write. This ties them together."""

    x: Tensor
    key: Any
    selection: Selection
    addend: Tensor | None = None


def _everything(x: Tensor) -> Selection:
    dims = tuple(map(sizes.tile_axis, x.dims)) if current().scope.tiled and not x.cell.tiled else x.dims
    return Selection(dims, list(expr.positions(x.ndim)), [None] * x.ndim)


def _is_mask(key: Any) -> bool:
    return isinstance(key, (Tensor, np.ndarray)) and key.dtype == dtypes.bool_


def _is_same_key(read: Any, written: Any) -> bool:
    """For `x[a:b] += y`, Python makes one slice for the read and another for the write."""
    if type(read) is type(written) is slice:
        return read.start is written.start and read.stop is written.stop and read.step is written.step
    return read is written


@handles(operator.getitem)
def getitem(tensor: Any, key: Any) -> Tensor:
    x = values.usable(tensor)
    selection = _everything(x) if key is Ellipsis else select(x, key)
    if not current().scope.tiled:
        return (
            values.viewed(x, selection.dims, selection.coordinates) if selection.is_view else memory.load(x, selection)
        )
    result = memory.load(x, selection)
    if not x.cell.tiled:
        result.cell.update = _Update(x, key, selection)
        grid_sums.note_access(x, selection)
    return result


@handles(operator.setitem)
def setitem(tensor: Any, key: Any, new: Any) -> None:
    x, value = values.usable(tensor), values.operand(new)
    values.require_writeable(x)
    if _is_mask(key):
        mask = values.operand(key)
        if value.dims:
            raise refusal("Only a scalar can be assigned through a mask.", "write `x[...] = np.where(mask, value, x)`")
        aligned = values.gathered(mask, mask.dims + (1,) * (x.ndim - mask.ndim), expr.positions(mask.ndim))
        key, value = ..., where(aligned, values.from_node(values.converted(value, x.dtype)), x)
    update = value.cell.update
    if update is not None and update.x is x and _is_same_key(update.key, key):
        selection = update.selection
        if update.addend is not None and grid_sums.add_across_grid(x, selection, update.addend):
            return
    else:
        selection = _everything(x) if key is Ellipsis else select(x, key)
    is_alike = value.cell is x.cell and not x.cell.tiled and selection.is_view and value.dims == selection.dims
    if is_alike and values.offset_of(value) == values.moved(values.offset_of(x), selection.coordinates):
        return  # the last step of `x[key] += y`, on a view that is updated already
    _store(x, selection, value)


def _store(x: Tensor, selection: Selection, value: Tensor) -> None:
    if not x.cell.tiled:
        grid_sums.refuse_race(selection)
        grid_sums.note_access(x, selection)
    memory.store(x, selection, value)


@handles("fill")
def _fill(x: Tensor, value: Any) -> None:
    setitem(x, ..., value)


@handles(np.copyto)
def _copy_to(dst: Any, src: Any, where: Any = True) -> None:
    _write_result(dst, src if where is True else np.where(where, src, dst))


@handles("out")
def _write_result(out: Any, result: Any) -> Any:
    target, value = values.usable(out), values.operand(result)
    if not target.writeable and not isinstance(out, Tensor):
        raise refusal(
            "A NumPy array made in a kernel is a constant.", "make it with `rr.zeros`, `rr.full` or `rr.empty`"
        )
    if not is_same_kind(value.dtype, target.dtype) and not (
        value.weak and target.dtype in dtypes.INTEGERS and value.dtype != dtypes.float64
    ):
        raise TypeError(describe(f"A result of {value.dtype} cannot be written in place to {target.dtype}."))
    if value.ndim > target.ndim:
        raise sizes.mismatch("A result of shape {} cannot be written in place to shape {}.", value.dims, target.dims)
    setitem(target, ..., value)
    return out


@handles("in place")
def _in_place(ufunc: np.ufunc, python_name: str, x: Tensor, other: Any) -> Any:
    if isinstance(x, Number):
        return operate(ufunc, python_name, x, other)
    if current().scope.tiled and not values.usable(x).cell.tiled:
        setitem(x, ..., _in_place(ufunc, python_name, getitem(x, ...), other))
        return x
    update, y = x.cell.update, values.operand(other)
    _write_result(x, operate(ufunc, python_name, x, y))
    if update is not None and update.addend is None and ufunc in (np.add, np.subtract):
        addend = (
            values.copied(y) if ufunc is np.add else np.negative(y if y.dtype in dtypes.FLOATS else astype(y, x.dtype))
        )
        x.cell.update = update._replace(addend=addend)
    return x


# Explicit accesses


def _masked(x: Tensor, index: Any, where: Any, *others: Tensor) -> Selection:
    condition = values.operand(where)
    if condition.dtype != dtypes.bool_:
        condition = values.operand(condition != 0)
    selection = select(x, index, skips=True).widened(condition.dims, *(other.dims for other in others))
    selection.require(condition)
    return selection


def load(x: Any, index: Any, where: Any = True, other: Any = 0) -> Tensor:
    """`x[index]`, with `other` where `where` is false or the index is outside `[0, size)`."""
    trace = enter()
    tensor = values.usable(x)
    selection = _masked(tensor, index, where)
    result = memory.load(tensor, selection)
    if type(other) is int and other == 0:
        return result
    filler = values.from_node(values.converted(values.operand(other), tensor.dtype, selection.dims))
    chosen: Any = np.where(selection.present, result, filler)
    return values.from_node(trace.cast(values.read(chosen), values.read(result).dtype), tensor.dtype)


def store(x: Any, index: Any, value: Any, where: Any = True) -> None:
    """`x[index] = value`, skipping the elements where `where` is false or the index is outside `[0, size)`."""
    enter()
    tensor = values.usable(x)
    values.require_writeable(tensor)
    _store(tensor, _masked(tensor, index, where), values.operand(value))


def _atomic(kind: str, x: Any, index: Any, where: Any, *inputs: Any) -> Tensor:
    enter()
    tensor, operands = values.usable(x), [values.operand(value) for value in inputs]
    values.require_writeable(tensor)
    if tensor.cell.tiled:
        raise TypeError(describe("An atomic updates a tensor in memory, and this is a tile.", fix="assign to it"))
    if kind in ("and", "or", "xor") and tensor.dtype in dtypes.FLOATS:
        raise TypeError(describe(f"rr.atomic_{kind} is not defined for {tensor.dtype}."))
    return memory.atomic(kind, tensor, _masked(tensor, index, where, *operands), *operands)


def _atomic_function(kind: str, effect: str) -> Callable[..., Tensor]:
    def function(x: Any, index: Any, value: Any, where: Any = True) -> Tensor:
        return _atomic(kind, x, index, where, value)

    function.__name__ = function.__qualname__ = f"atomic_{kind}"
    function.__doc__ = f"Atomically set `x[index]` to {effect}, and give what it held. It skips what `store` skips."
    return function


atomic_add = _atomic_function("add", "itself plus `value`")
atomic_max = _atomic_function("max", "the greater of itself and `value`")
atomic_min = _atomic_function("min", "the lesser of itself and `value`")
atomic_and = _atomic_function("and", "itself & `value`")
atomic_or = _atomic_function("or", "itself | `value`")
atomic_xor = _atomic_function("xor", "itself ^ `value`")
atomic_exchange = _atomic_function("exchange", "`value`")


def atomic_cas(x: Any, index: Any, expected: Any, value: Any, where: Any = True) -> Tensor:
    """Atomically set `x[index]` to `value` where it holds `expected`, and give what it held."""
    return _atomic("cas", x, index, where, value, expected)


def _update_at(kind: str, sign: int = 1) -> Callable[..., None]:
    def update(a: Any, indices: Any, b: Any) -> None:
        x, value = values.usable(a), values.operand(b)
        values.require_writeable(x)
        value = value if sign > 0 else values.operand(-value)
        if not x.cell.tiled:
            memory.atomic(kind, x, select(x, indices), value)
        elif kind == "add":
            tile_access.add(x, select(x, indices), value)
        else:
            raise refusal("On a tile, only np.add.at and np.subtract.at are supported.")

    return update


for _ufunc, _kind in {np.add: "add", np.maximum: "max", np.minimum: "min"}.items():
    handles((_ufunc, "at"))(_update_at(_kind))
handles((np.subtract, "at"))(_update_at("add", -1))


def _indices(indices: Any) -> Tensor:
    return values.operand(indices.index if isinstance(indices, Span) else indices)


@handles(np.take)
def take(a: Any, indices: Any, axis: Any = None, mode: str = "raise") -> Tensor:
    x: Any = values.usable(a) if axis is not None else np.ravel(values.usable(a))
    axis = sizes.axis_of(axis or 0, x.ndim)
    index: Any = _indices(indices)
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(describe(f"The mode is 'raise', 'wrap' or 'clip', not {mode!r}."))
    if mode != "raise":
        size = values.for_user(x.dims[axis])
        index = index if index.weak else astype(index, dtypes.int64)
        index = index % size if mode == "wrap" else np.clip(index, 0, size - 1)
    return memory.load(x, select(x, (slice(None),) * axis + (index,)))


@handles(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Tensor:
    x: Any = values.usable(arr) if axis is not None else np.ravel(values.usable(arr))
    index = values.operand(indices)
    if index.ndim != x.ndim:
        raise ValueError(describe("`indices` and `arr` must have the same number of dimensions."))
    axis = sizes.axis_of(axis or 0, x.ndim)
    node = x.cell.node
    is_computed = node is not None and node.op.arity and not x.cell.tiled and x.cell.scope is current().scope
    if picks := is_computed and sizes.is_one(index.dims[axis]):
        index = values.gathered(
            index, sizes.replaced(index.dims, axis, 1), sizes.replaced(expr.positions(x.ndim), axis, 0)
        )
    dims = _everything(x).dims if x.ndim > 1 else x.dims
    key = [
        index if each == axis else values.from_formula(expr.position(each), sizes.replaced((1,) * x.ndim, each, size))
        for each, size in enumerate(dims)
    ]
    selection = select(x, tuple(key))
    if picks and selection.has_data and all(map(sizes.same_size, selection.dims, sizes.replaced(x.dims, axis, 1))):
        return tile_access.pick(x, selection, axis)
    return memory.load(x, selection)
