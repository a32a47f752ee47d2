"""What an index picks out of a tensor: NumPy's basic and advanced indexing, with spans, and checks of range."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rocroller.frontend import formulas, sizes, values
from rocroller.frontend.spans import Span, SpanSize
from rocroller.frontend.state import current, refusal
from rocroller.frontend.tensor import Tensor
from rocroller.ir import dtypes, expr, limits
from rocroller.ir.errors import SpanError, describe
from rocroller.ir.expr import Index
from rocroller.ir.nodes import Shape

_EVERYTHING = slice(None)


@dataclass(slots=True)
class Selection:
    """Along each axis of the source, an element is at a coordinate plus data. Tensors here broadcast to `dims`."""

    dims: Shape
    coordinates: list[Index]
    data: list[Tensor | None]
    when: Index = 1  # with `mask`, which elements are there at all
    mask: Tensor | None = None
    is_view: bool = True  # whether NumPy would give a view

    @property
    def has_data(self) -> bool:
        return self.mask is not None or any(item is not None for item in self.data)

    @property
    def present(self) -> Any:
        """Which elements are not left out."""
        known: Any = values.from_formula(self.when, self.dims, dtypes.bool_)
        return known if self.mask is None else known & self.mask

    def widened(self, *shapes: Shape) -> Selection:
        """The same elements, broadcast against these shapes."""
        dims = sizes.broadcast_dims([self.dims, *shapes])
        if dims == self.dims:
            return self
        back = sizes.stretching(self.dims, dims)
        coordinates = [values.moved(at, back) for at in self.coordinates]
        return replace(self, dims=dims, coordinates=coordinates, when=values.moved(self.when, back), is_view=False)

    def require(self, condition: Any) -> None:
        """Leave out the elements where a bool tensor, which broadcasts to `dims`, is false."""
        formula = formulas.as_formula(condition) if condition.dims or condition.cell.formula is not None else None
        if formula is None:
            self.mask = condition if self.mask is None else self.mask & condition
        else:
            self.when = expr.all_of([self.when, values.moved(formula, sizes.stretching(condition.dims, self.dims))])


def _item(item: Any) -> Any:
    """An item of a key as None, Ellipsis, a slice, a Span or an integer Tensor."""
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    if isinstance(item, (Span, SpanSize)):
        span = item if isinstance(item, Span) else item.span
        values.usable(span.anchor)
        return span
    index = None if isinstance(item, str) else values.operand(item)
    if index is not None and index.dtype == dtypes.bool_:
        raise refusal(
            "A mask picks a number of elements that is not known before the kernel runs.",
            "keep the shape with `np.where(mask, x, other)`, or use `where=` of `rr.load` and `rr.store`",
        )
    if index is None or index.dtype not in dtypes.INTEGERS:
        raise IndexError(describe("Only integers, slices, spans, None, ... and integer tensors are valid indices."))
    return index


def _end(value: Index, size: Index, low: int) -> Index:
    """One end of a slice, counted from the front."""
    if sizes.is_host(value):
        return expr.maximum(value + size, low) if sizes.decide(expr.negative(value), "a slice's sign") else value
    return value if sizes.surely(value) else expr.select(expr.negative(value), expr.maximum(value + size, low), value)


def _smaller(a: Index, b: Index) -> Index:
    return a if not (sizes.is_host(a) and sizes.is_host(b)) and sizes.surely(b - a) else expr.minimum(a, b)


def _slice(item: slice, size: Index) -> tuple[Index, Index, int]:
    """The first index, the count and the step."""
    if item.start is None and item.stop is None and item.step is None:
        return 0, size, 1
    step = 1 if item.step is None else sizes.specialised(values.index_of(item.step, "a step"), "a slice's step")
    if not step:
        raise ValueError(describe("A slice's step cannot be zero."))
    start, stop = (
        None if end is None else _end(values.index_of(end, "a slice's bound"), size, 0 if step > 0 else -1)
        for end in (item.start, item.stop)
    )
    if step > 0:
        first = 0 if start is None else start
        length = size - first if stop is None else _smaller(stop - first, size - first)
    else:
        first = size - 1 if start is None else _smaller(start, size - 1)
        length = first + 1 if stop is None else first - stop
    if sizes.is_host(length) or not sizes.surely(length):
        length = expr.maximum(length, 0)
    return first, expr.cdiv(length, abs(step)), step


class _Selector:
    """Builds a selection axis by axis. With `skips`, what is out of range is left out, and is no error."""

    def __init__(self, x: Tensor, dims: Shape, skips: bool) -> None:
        self.x, self.skips, self.trace = x, skips, current()
        self.selection = Selection(dims, [], [])

    def add(self, coordinate: Index, data: Tensor | None = None) -> None:
        self.selection.coordinates.append(coordinate)
        self.selection.data.append(data)

    @property
    def axis(self) -> int:
        return len(self.selection.coordinates)

    def _problem(self) -> str:
        name = self.x.cell.buffer.label if self.x.cell.buffer else ""
        return f"An index is out of range for axis {self.axis}{f' of `{name}`' if name else ''}."

    def _example(self, value: Index) -> Any:
        return self.trace.facts.example(value)

    def span(self, span: Span, coordinate: Index) -> None:
        size, limit, extent = self.x.dims[self.axis], span.limit, span.extent
        covers = limit is not None and sizes.is_host(limit) and sizes.is_host(size) and expr.lowest(span.first) >= 0
        if limit is None or extent is None or not covers or (self.skips and limit != size):
            self.formula(coordinate, wraps=False)
        elif sizes.decide(expr.at_most(limit, size), "a loop's spans stay inside the axis that they index"):
            self.add(coordinate)
        elif self.trace.scope.conditional or not sizes.decide(expr.less(0, extent), "a loop runs"):
            self.formula(coordinate, wraps=False)
        else:
            sizes_differ = f"The spans run up to {self._example(limit)}, and its size is {self._example(size)}."
            raise SpanError(describe(f"{self._problem()} {sizes_differ}", fix="check that the shapes match"))

    def formula(self, index: Index, wraps: bool = True) -> None:
        size, dims = self.x.dims[self.axis], self.selection.dims
        if self.skips:
            inside = [expr.at_most(0, index), expr.less(index, size)]
            self.selection.when = expr.all_of([self.selection.when, *inside])
            return self.add(index)
        given = index
        if wraps and sizes.is_host(index):
            index = index + size if sizes.decide(expr.negative(index), "an index's sign") else index
        elif wraps and not sizes.surely(index, dims):
            index = expr.select(expr.negative(index), index + size, index)
        inside = [expr.at_most(0, margin) for margin in (index, size - 1 - index) if not sizes.surely(margin, dims)]
        if inside:
            # A body that may never run cannot be blamed yet, unless the index could never be right.
            if sizes.is_host(index) and sizes.is_host(size) and (self.x.cell.tiled or self.trace.scope.outer is None):
                numbers = f"It is {self._example(given)}, and the size is {self._example(size)}."
                raise IndexError(describe(f"{self._problem()} {numbers}"))
            when = expr.all_of(inside)
            free = expr.free_variables([when])
            shape = tuple(n if expr.position(axis) in free else expr.minimum(n, 1) for axis, n in enumerate(dims))
            self.trace.report("IndexError", self._problem(), shape, expr.not_(when))
            self.selection.when = expr.all_of([self.selection.when, when])
            self.selection.is_view = False
        return self.add(index)

    def tensor(self, index: Any) -> None:
        """An index that broadcasts to the selection's shape."""
        is_data = not index.dims and index.cell.formula is None and not self.trace.scope.tiled
        if not is_data and (formula := formulas.as_formula(index)) is not None:
            return self.formula(values.moved(formula, sizes.stretching(index.dims, self.selection.dims)))
        size, signed = values.for_user(self.x.dims[self.axis]), index.dtype in dtypes.SIGNED
        index = index.astype(dtypes.int64)
        if signed and not self.skips:
            index = np.where(index < 0, index + size, index)
        inside = (index >= 0) & (index < size)
        if not self.skips:
            self.trace.report("IndexError", self._problem(), inside.dims, 1, values.read(~inside))
        self.selection.mask = inside if self.selection.mask is None else self.selection.mask & inside
        self.selection.is_view = False
        return self.add(0, index)


def _fixed_window(item: Any) -> Any:
    """A slice such as `start : start + 16` from a start in memory, as the span that it stands for."""
    length = values.fixed_distance(item.start, item.stop) if isinstance(item, slice) and item.step is None else None
    if length is None:
        return item
    count = max(sizes.specialised(length, "a tile's size"), 0)
    return Span(values.index_of(item.start), count, count)


def select(x: Tensor, key: Any, skips: bool = False) -> Selection:
    tiled = current().scope.tiled
    items = [_item(item) for item in (key if type(key) is tuple else (key,))]
    if tiled:
        items = [_fixed_window(item) for item in items]
    ellipses = [place for place, item in enumerate(items) if item is Ellipsis]
    spare = x.ndim - sum(item is not None for item in items) + len(ellipses)
    if len(ellipses) > 1:
        raise IndexError(describe("An index can have only one ellipsis."))
    if spare < 0:
        raise IndexError(describe(f"Too many indices: the tensor has {x.ndim} axes, and {x.ndim - spare} were given."))
    limits.require_rank(spare + sum(not isinstance(item, Tensor) and item is not Ellipsis for item in items))
    advanced = [place for place, item in enumerate(items) if isinstance(item, Tensor)]
    adjacent = not advanced or advanced[-1] - advanced[0] == len(advanced) - 1
    try:
        block = sizes.broadcast_dims([items[place].dims for place in advanced])
    except ValueError as error:
        raise IndexError(str(error).replace("Operands", "Indices")) from None
    gap = ellipses[0] if ellipses else len(items)
    items[gap : gap + 1] = [_EVERYTHING] * spare

    # The result's axes, and where each item's are among them.
    dims: list[Index] = [] if adjacent else list(block)
    block_end = None if adjacent else len(block)
    steps: list[tuple[Any, Index]] = []
    for item in items:
        at = expr.position(len(dims))
        if item is None:
            dims.append(1)
        elif isinstance(item, Tensor):
            if block_end is None:
                dims += block
                block_end = len(dims)
            steps.append((item, 0))
        elif isinstance(item, Span):
            dims.append(item.count)
            steps.append((item, item.first + at))
        else:
            first, count, step = _slice(item, x.dims[len(steps)])
            dims.append(sizes.tile_axis(count) if tiled else count)
            steps.append((item, first + at * step))

    selector = _Selector(x, tuple(dims), skips)
    for item, coordinate in steps:
        if isinstance(item, Tensor):
            if item.dims and (trailing := len(dims) - (block_end or 0)):
                item = values.gathered(item, item.dims + (1,) * trailing, expr.positions(item.ndim))
            selector.tensor(item)
        elif isinstance(item, Span):
            selector.span(item, coordinate)
        else:
            selector.add(coordinate)
    selector.selection.is_view &= not block and bool(dims or ellipses)
    return selector.selection
