"""Loads, stores and atomics of a selection."""

from __future__ import annotations

from typing import Any

import numpy as np

from rocroller.frontend import formulas, sizes, tile_access, values
from rocroller.frontend.selection import Selection
from rocroller.frontend.state import current
from rocroller.frontend.tensor import Tensor
from rocroller.ir import dtypes, expr, ops
from rocroller.ir.expr import Index
from rocroller.ir.nodes import Buffer, Node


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
    if x.cell.packed is not None:
        return values.usable(x.cell.packed.load(x, selection))
    in_registers = x.cell.buffer is None and (
        x.cell.tiled or x.cell.formula is not None or x.cell.scope is current().scope
    )
    if not selection.has_data:
        result: Any = values.gathered(x, selection.dims, selection.coordinates, selection.when)
        if selection.when != 1 and in_registers:
            result = np.where(selection.present, result, result.dtype.type(0))
        return values.usable(result)
    if x.cell.tiled:
        return tile_access.gather(x, selection)
    buffer, offset, dynamic = _address(x, selection)
    return values.from_node(current().load(buffer, selection.dims, offset, selection.when, dynamic), x.dtype, x.weak)


def store(x: Tensor, selection: Selection, value: Tensor) -> None:
    cell, trace = x.cell, current()
    if cell.packed is not None:
        cell.packed.store(x, selection, value)
        return None
    is_value = cell.buffer is None and (cell.tiled or cell.scope is trace.scope)
    if is_value and _is_everything(x, selection):
        if formulas.is_index(x) and formulas.is_index(value) and value.dtype == x.dtype:
            return values.assign(cell, None, values.formula_of(value, sizes.stretching(value.dims, x.dims)))
        return values.assign(cell, values.converted(value, x.dtype, x.dims))
    if cell.tiled:
        return tile_access.update(x, selection, value)
    buffer, offset, dynamic = _address(x, selection)
    trace.store(buffer, _written(x, value, selection, buffer), offset, selection.when, dynamic)
    return None


def atomic(kind: str, x: Tensor, selection: Selection, *operands: Tensor) -> Tensor:
    buffer, offset, dynamic = _address(x, selection)
    args = (*[_written(x, value, selection, buffer) for value in operands], *dynamic)
    kind = "or" if kind == "add" and x.dtype == dtypes.bool_ else kind
    attributes = {"buffer": buffer, "offset": offset, "when": selection.when, "kind": kind}
    return values.from_node(current().emit(ops.ATOMIC, args, buffer.dtype, selection.dims, **attributes), x.dtype)


def _is_everything(x: Tensor, selection: Selection) -> bool:
    whole = expr.positions(x.ndim)
    return (
        (x.coordinates is None or (x.coordinates == whole and x.dims == x.cell.dims))
        and (selection.dims, tuple(selection.coordinates), selection.when) == (x.dims, whole, 1)
        and not selection.has_data
    )
