"""Cutting a tile into smaller ones, where the work on it is element by element."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import product
from math import gcd, prod
from typing import Any, NamedTuple

from rocroller.ir import expr, ops
from rocroller.ir.expr import Expr, Index, Var
from rocroller.ir.nodes import Node
from rocroller.passes.aliasing import Aliasing

_WIDEST = 128
_WITHOUT_NEIGHBOURS = (ops.PARAMETER, ops.CONSTANT, ops.NUMBER, ops.VIEW, ops.LOAD, ops.STORE, ops.ATOMIC)


class Axis(NamedTuple):
    start: Var
    stop: Index
    step: int


class Subtiles:
    """Parts of about `budget` elements of a tile, as far as the separable axes allow."""

    def __init__(self, tile: Node, axes: Mapping[Index, Axis], budget: int, variable: Callable[[], Var]) -> None:
        self.elements = prod(most for most, size in zip(tile.sizes, tile.shape, strict=True) if size not in axes)
        self.within: dict[Index, Axis] = {}  # by the tile's size
        self.sizes: dict[Index, Index] = {}
        self._moved: dict[Var, Index] = {}
        for size in (size for size in reversed(tile.shape) if size in axes):
            start, stop, whole = axes[size]
            step = gcd(whole, 1 << min(max(budget // self.elements, 1), _WIDEST).bit_length() - 1)
            self.within[size] = Axis(offset := variable(), whole, step)
            self.sizes[size], self._moved[start] = expr.minimum(step, stop - start - offset), start + offset
            self.elements *= step

    def change(self, x: Any) -> Any:
        """An expression about the tile, as one about the subtile."""
        return self.sizes[x] if x in self.sizes else expr.substitute(x, self._moved)

    def starts(self, tile: Node) -> list[Index]:
        return [self.within[size].start if size in self.within else 0 for size in tile.shape]


def separable_axes(grid: Node, nodes: Sequence[Node], aliasing: Aliasing) -> dict[Index, Axis]:
    """The axes along which these nodes would do the same on smaller tiles, by the tile's size."""
    if not all(node.op.arity or node.op in _WITHOUT_NEIGHBOURS for node in nodes) or _meet_in_memory(nodes, aliasing):
        return {}
    axes: dict[Index, Axis] = {}
    for start, stop, step in zip(*(grid.attrs[name] for name in ("variables", "stops", "steps")), strict=True):
        size = expr.minimum(step, stop - start)
        if isinstance(size, Expr) and isinstance(step, int) and all(_is_separable(x, start, size) for x in nodes):
            axes[size] = Axis(start, stop, step)
    return axes


def _is_separable(node: Node, start: Var, size: Index) -> bool:
    """Whether the node knows of the axis only each element's index in the whole array."""
    along = [axis for axis, length in enumerate(node.shape) if start in expr.free_variables([length])]
    if len(along) > 1 or any(node.shape[axis] != size for axis in along):
        return False
    at = expr.position(along[0]) if along else None
    others = [x for x in node.attrs.values() if isinstance(x, Expr)]
    for index, length in zip(node.attrs["index"], node.args[0].shape, strict=True) if node.op is ops.VIEW else ():
        if index != at if length == size else not expr.free_variables([index]).isdisjoint((start, at)):
            return False
    if at is None:
        return node.op.effect is not ops.Effect.WRITES and start not in expr.free_variables(others)
    return all(x == expr.substitute(x, {start: start + at, at: 0}) for x in others)


def _meet_in_memory(nodes: Sequence[Node], aliasing: Aliasing) -> bool:
    """Whether one element's write could touch what another element reads or writes."""
    accesses = [node for node in nodes if "buffer" in node.attrs]
    for write, other in product((node for node in accesses if node.op is not ops.LOAD), accesses):
        places = [(node.attrs["buffer"], node.attrs["offset"]) for node in (write, other)]
        if write is not other and aliasing.may_overlap(places[0][0], places[1][0]):
            is_plain = write.shape == other.shape and all(len(x.args) == x.value_count for x in (write, other))
            if not (is_plain and aliasing.same_elements(*places[0], *places[1])):
                return True
    return False
