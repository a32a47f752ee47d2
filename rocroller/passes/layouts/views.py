"""The layouts in which a view costs nothing: how that of one side follows from that of the other."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import prod
from typing import NamedTuple

from rocroller.ir import expr
from rocroller.ir.expr import Index
from rocroller.ir.layouts import Layout
from rocroller.ir.nodes import Node
from rocroller.passes.narrow.compact import Rate, rate_of
from rocroller.passes.simplify import axis_map

type Following = Callable[[Layout], Layout | None]


class Link(NamedTuple):
    leader: Node
    follower: Node
    how: Following
    thinning: tuple[int, Rate] | None = None  # an axis along which the follower has fewer elements, and by how much


def links(view: Node) -> Iterator[Link]:
    source = view.args[0]
    if "is_staged" in view.attrs:
        return
    if (axes := axis_map(view)) is not None:
        yield Link(view, source, lambda layout: layout.with_axes(axes))
        if prod(view.sizes) == prod(source.sizes):
            back = [axes.index(n) if n in axes else None for n in range(len(view.shape))]
            yield Link(source, view, lambda layout: layout.with_axes(back))
    elif reshape := _reshape(view):
        whole, parts, axis = reshape
        length = parts.sizes[axis + 1]
        yield Link(whole, parts, lambda layout: layout.split(axis, length))
        yield Link(parts, whole, lambda layout: layout.merged(axis) if layout.shape[axis + 1] == length else None)
    elif link := _resampling(view):
        yield link


def _reshape(view: Node) -> tuple[Node, Node, int] | None:
    """If a view splits an axis in two or merges two: the tile with the one, the tile with the two, and the first."""
    source, at = view.args[0], expr.positions(len(view.shape))
    whole, parts = sorted((source, view), key=lambda tile: len(tile.shape))
    for axis in range(len(whole.shape)) if len(parts.shape) == len(whole.shape) + 1 else ():
        length = parts.shape[axis + 1]
        if isinstance(length, int) and length > 1:
            if parts is view:
                index: tuple[Index, ...] = *at[:axis], at[axis] * length + at[axis + 1], *at[axis + 2 :]
            else:
                index = *at[:axis], at[axis] // length, at[axis] % length, *at[axis + 1 :]
            if index == view.attrs["index"]:
                return whole, parts, axis
    return None


def _resampling(view: Node) -> Link | None:
    """Where a view repeats its operand's elements along some axes, or takes every few, the larger tile leads."""
    source, at = view.args[0], expr.positions(len(view.shape))
    axes: list[int | None] = []
    rates: dict[int, Rate] = {}
    for place, (index, size) in enumerate(zip(view.attrs["index"], source.sizes, strict=True)):
        axes.append(next((axis for axis, each in enumerate(at) if each in expr.free_variables([index])), None))
        if (axis := axes[-1]) is None and size == 1:
            continue
        if axis is None or axis in axes[:-1] or (rate := rate_of(index, at[axis])) is None:
            return None
        if rate != (1, 1):
            rates[place] = rate
        elif index != at[axis]:
            return None

    def rescaled(layout: Layout | None, is_reversed: bool) -> Layout | None:
        for axis, rate in rates.items():
            layout = layout and layout.rescaled(axis, *rate[:: -1 if is_reversed else 1])
        return layout

    keeps_axes = (
        len(rates) == 1 and all(axis in (None, place) for place, axis in enumerate(axes)) and len(axes) == len(at)
    )
    if rates and all(rate.up < rate.down for rate in rates.values()):
        thinning = next(iter(rates.items())) if keeps_axes else None
        return Link(view, source, lambda layout: rescaled(layout.with_axes(axes), False), thinning)
    if keeps_axes:
        ((axis, rate),) = rates.items()
        return Link(source, view, lambda layout: rescaled(layout, True), (axis, Rate(rate.down, rate.up)))
    return None
