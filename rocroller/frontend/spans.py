"""Spans: the stretches of an axis that loops yield, which index as slices do and give tiles their sizes."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np

from rocroller.frontend import sizes, values
from rocroller.frontend.state import current, enter, refusal
from rocroller.frontend.tensor import Number, Tensor, handles
from rocroller.ir import dtypes, expr, limits
from rocroller.ir.errors import describe
from rocroller.ir.expr import Expr, Index
from rocroller.ir.nodes import Shape


class Span:
    """Consecutive indices. One at the edge of its loop is shorter than the others."""

    __slots__ = ("anchor", "count", "extent", "first", "limit", "tile")

    def __init__(
        self, first: Index, count: Index, tile: Index, extent: Index | None = None, limit: Index | None = None
    ) -> None:
        """A loop's spans cover `extent` indices in all, up to `limit`."""
        self.first, self.count, self.tile, self.extent, self.limit = first, count, tile, extent, limit
        self.anchor = values.unset((), dtypes.int64)  # stands for the span where its scope is checked
        if isinstance(count, Expr):
            current().spans.setdefault(count, self)

    def __iter__(self) -> NoReturn:
        fix = "give `rr.grid` a size for each name, as in `for m, n in rr.grid((rows, columns), (64, 64))`"
        raise TypeError(describe("A span covers one axis, and cannot be unpacked or looped over.", fix=fix))

    def _field(self, value: Index) -> Any:
        enter()
        values.usable(self.anchor)
        return values.for_user(value)

    @property
    def start(self) -> Any:
        return self._field(self.first)

    @property
    def stop(self) -> Any:
        return self._field(self.first + self.count)

    @property
    def size(self) -> Any:
        return self._field(self.count)

    @property
    def index(self) -> Tensor:
        """The tile of its indices."""
        self._field(0)
        return values.from_formula(self.first + expr.position(0), (self.count,))

    def __index__(self) -> NoReturn:
        raise refusal(
            "Python needs an int here, and this is a span.",
            "make tiles with `rr.zeros` or `rr.full`, index tensors only, or use its `.start`, `.size` or `.index`",
        )

    def __repr__(self) -> str:
        trace = self.anchor.scope.trace
        if self.anchor.scope.open and trace.peek(self.anchor) is not None:
            return f"span({self.start}, {self.size})"
        line = self.anchor.cell.line
        return f"span of line {line.number}" if line else "span"


class SpanSize(Number):
    """A ragged axis in a tile's shape. It is its span, and in arithmetic that span's size."""

    __slots__ = ("span",)
    span: Span

    start = property(lambda self: self.span.start)
    stop = property(lambda self: self.span.stop)
    size = property(lambda self: self.span.size)
    index = property(lambda self: self.span.index)

    def __eq__(self, other: object) -> Any:
        count = other.count if isinstance(other, Span) else other.cell.formula if isinstance(other, Number) else None
        return True if count == self.span.count else False if isinstance(other, Span) else super().__eq__(other)

    __hash__ = Number.__hash__


def span(start: Any, size: Any, stop: Any = None) -> Span:
    """`size` indices from `start`, cut short at `stop`. Both of those may be device values."""
    enter()
    first, tile = values.index_of(start, "a span's start"), sizes.tile_axis(size_of(size))
    if stop is None:
        return Span(first, tile, tile)
    remaining = expr.maximum(values.index_of(stop, "a span's stop") - first, 0)
    count = expr.minimum(tile, remaining)
    return Span(first, sizes.tile_axis(count) if current().scope.tiled else count, tile)


def size_of(size: Any) -> Index:
    if isinstance(size, Span):
        values.usable(size.anchor)
        return size.count
    count = values.index_of(size, "a size")
    if sizes.is_host(count) and sizes.decide(expr.negative(count), "a size is not negative"):
        raise ValueError(describe("Negative dimensions are not allowed."))
    return count


def as_tuple(shape: Any) -> tuple[Any, ...]:
    return tuple(shape) if isinstance(shape, (tuple, list)) else (shape,)


def dims_of(shape: Any) -> Shape:
    """A shape as the user writes it, for a tile inside a grid and for a tensor outside."""
    dims = tuple(map(size_of, as_tuple(shape)))
    limits.require_rank(len(dims))
    return tuple(map(sizes.tile_axis, dims)) if current().scope.tiled else dims


@handles(np.shape)
def _shape(a: Tensor) -> tuple[Any, ...]:
    spans = current().spans
    shape = []
    for size in values.usable(a).dims:
        item = values.for_user(size)
        if size in spans:
            item = SpanSize(item.cell, item.dtype, weak=True)
            item.span = spans[size]
        shape.append(item)
    return tuple(shape)


@handles(np.size)
def _size(a: Tensor, axis: Any = None) -> Any:
    dims = values.usable(a).dims
    return values.for_user(expr.product(dims[each] for each in sizes.axes_of(axis, len(dims))))


@handles(np.ndim)
def _ndim(a: Tensor) -> int:
    return a.ndim
