"""Bytes seen as the 4- or 6-bit elements that are packed in them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from rocroller.frontend import memory, sizes, values
from rocroller.frontend.promotion import supported
from rocroller.frontend.selection import Selection
from rocroller.frontend.state import current, enter, refusal
from rocroller.frontend.tensor import Cell, Tensor
from rocroller.ir import dtypes, expr, ops, packing
from rocroller.ir.dtypes import PACKED_WIDTHS, DType
from rocroller.ir.errors import describe
from rocroller.ir.expr import Index
from rocroller.ir.nodes import Node, Shape


def packed(bytes: Any, dtype: Any) -> Tensor:
    """The last axis of a uint8 tensor as packed 4- or 6-bit elements, low bits first.

    It is a view: assigning to it changes the bytes. What is assigned must fill whole bytes."""
    trace = enter()
    source, dtype = values.usable(bytes), supported(dtype)
    if dtype not in PACKED_WIDTHS:
        names = ", ".join(each.name for each in PACKED_WIDTHS)
        raise TypeError(describe(f"rr.packed unpacks {names}; not {dtype}.", fix="use `.view` for whole bytes"))
    if source.dtype != dtypes.uint8:
        raise TypeError(describe(f"rr.packed takes uint8, not {source.dtype}.", fix="write `.view(rr.uint8)`"))
    if not source.dims:
        raise ValueError(describe("rr.packed takes a tensor with at least one axis, and this is a scalar."))
    (count, size), length = packing.group_of(dtype), source.dims[-1]
    if sizes.is_host(length) and not sizes.same_size(length % size, 0):
        problem = (
            f"{count} elements of {dtype} take {size} bytes, so bytes of shape {{}} should have a shape like {{}}."
        )
        raise sizes.mismatch(problem, source.dims, (*source.dims[:-1], expr.cdiv(length, size) * size))
    cell = Cell(trace.scope, (*source.dims[:-1], length // size * count), dtype)
    cell.tiled, cell.packed = source.cell.tiled, Packed(source, dtype)
    view = Tensor(cell, dtype)
    view.writeable = source.writeable
    return view


class Packed(NamedTuple):
    """What stands in for the memory of a cell of packed elements."""

    bytes: Tensor
    dtype: DType

    def read(self, dims: Shape, coordinates: values.Coordinates, when: Index) -> Node:
        trace, (*leading, last) = current(), coordinates
        first, final, shift = packing.place_of(last, self.dtype)
        ends = [values.read(self.bytes, None, dims, (*leading, at), when) for at in dict.fromkeys((first, final))]
        return trace.emit(ops.FIELD, (ends[0], ends[-1], trace.number(shift, dtypes.uint32, dims)), self.dtype, dims)

    def load(self, x: Tensor, selection: Selection) -> Tensor:
        """A selection from a view of the cell."""
        selection = _in_cell(x, selection)
        (*leading, last), (*others, data), dims = selection.coordinates, selection.data, selection.dims
        if data is None:
            first, final, shift = packing.place_of(last, self.dtype)
            ends = [replace(selection, coordinates=[*leading, at]) for at in dict.fromkeys((first, final))]
            place = current().number(shift, dtypes.uint32, dims)
        else:
            element: Any = data + values.from_formula(last, dims)
            *indices, shifts = packing.place_of(element, self.dtype)
            ends = [replace(selection, coordinates=[*leading, 0], data=[*others, values.usable(at)]) for at in indices]
            place = values.read(values.usable(shifts), dtypes.uint32, dims)
        loaded = [values.read(memory.load(self.bytes, end)) for end in ends]
        return values.from_node(current().emit(ops.FIELD, (loaded[0], loaded[-1], place), self.dtype, dims))

    def store(self, x: Tensor, selection: Selection, value: Tensor) -> None:
        selection = _in_cell(x, selection)
        (*leading, last), dims = selection.coordinates, selection.dims
        at = expr.positions(len(dims))
        axis = next((axis for axis, each in enumerate(at) if expr.slope(last, each) == 1), None)
        if (
            axis is None
            or selection.data[-1] is not None
            or at[axis] in expr.free_variables([*leading, last - at[axis]])
        ):
            raise self.split_bytes()
        first = last - at[axis]
        self.require_whole(first, dims[axis])

        def of_group(y: Tensor | None) -> Tensor | None:
            """Indices and masks hold for a whole row of elements, or they might split a byte."""
            if y is not None and y.ndim >= len(dims) - axis and y.dims[axis - len(dims)] != 1:
                raise self.split_bytes()
            return y

        # Of the bounds along the axis, only the tensor's own ends are sure to lie between bytes.
        bounds = {expr.at_most(0, last), expr.less(last, x.cell.dims[-1])}
        parts = [part for part in expr.conjuncts(selection.when) if at[axis] in expr.free_variables([part])]
        if not bounds.issuperset(parts):
            raise self.split_bytes()
        byte = packing.bytes_in(first, self.dtype) + at[axis]
        inside = [expr.at_most(0, byte), expr.less(byte, self.bytes.dims[-1])] if parts else []
        when = expr.all_of([*inside, *(part for part in expr.conjuncts(selection.when) if part not in parts)])
        data, mask = [of_group(y) for y in selection.data], of_group(selection.mask)
        node = packing.pack(current(), values.converted(value, self.dtype, dims), axis)
        memory.store(self.bytes, Selection(node.shape, [*leading, byte], data, when, mask), values.from_node(node))

    def require_whole(self, first: Index, length: Index) -> None:
        count, span = packing.group_of(self.dtype)[0], current().spans.get(length)
        ends = [first, length]
        if span is not None and span.first == first and span.extent is not None and span.limit is not None:
            ends = [sizes.pinned(span.tile, count), span.extent, span.limit]
        whole = expr.all_of(expr.zero(end % count) for end in ends)
        if not sizes.is_host(whole):
            problem = f"Packed {self.dtype} is assigned in whole groups of {count} elements."
            current().report("KernelAssertionError", problem, (), expr.not_(whole))
        elif not sizes.decide(whole, "packed elements fill whole bytes"):
            raise self.split_bytes()

    def split_bytes(self) -> Exception:
        count = packing.group_of(self.dtype)[0]
        return refusal(
            f"This would assign to part of a byte of packed {self.dtype}.",
            f"assign to a slice or a span of the packed axis whose start and size are multiples of {count}",
        )


def _in_cell(x: Tensor, selection: Selection) -> Selection:
    """A selection from a view, as one from the whole cell."""
    if x.coordinates is None:
        return selection
    data: list[Tensor | None] = []
    for at in x.coordinates:
        terms = []
        for position, index in zip(expr.positions(x.ndim), selection.data, strict=True):
            if index is not None and (step := expr.slope(at, position)) != 0:
                if step is None:
                    raise refusal("Packed elements cannot be indexed after this reshape.", "reshape the bytes")
                terms.append(index * values.for_user(step))
        data.append(sum(terms[1:], terms[0]) if terms else None)
    return replace(selection, coordinates=[values.moved(at, selection.coordinates) for at in x.coordinates], data=data)
