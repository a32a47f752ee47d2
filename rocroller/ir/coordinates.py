"""Coordinate graphs: the one algebra for layouts, swizzles and the order of tiles.

A graph's edges derive the indices of some named dimensions from those of others. Indices may be ints, NumPy arrays or
expressions, so one graph gives a table for analysis and a formula for code. Sizes are of any radix, and may be
expressions. Lists of dimensions put the fastest first."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rocroller.ir.expr import Expr, Index, weighted_total

type Indices = dict[str, Any]


def _can_shift(index: Any, size: Index) -> bool:
    """NumPy divides integers many times slower than it shifts them."""
    return type(index) is np.ndarray and type(size) is int and size > 0 and size.bit_count() == 1


def remainder(index: Any, size: Any) -> Any:
    return index & size - 1 if _can_shift(index, size) else index % size


def quotient(index: Any, size: Any) -> Any:
    return index >> size.bit_length() - 1 if _can_shift(index, size) else index // size


class Split(NamedTuple):
    """One dimension into digits. The last takes all that is left. A digit that no edge uses is a broadcast."""

    sources: tuple[str]
    results: tuple[str, ...]
    sizes: tuple[Index, ...]

    def derive(self, index: Any) -> list[Any]:
        digits = []
        for size in self.sizes[:-1]:
            digits.append(remainder(index, size))
            index = quotient(index, size)
        return [*digits, index][: len(self.results)]


class Merge(NamedTuple):
    """Digits into one dimension, each with its stride. The order of the strides is a permutation of the digits."""

    sources: tuple[str, ...]
    results: tuple[str]
    strides: tuple[Index, ...]

    def derive(self, *digits: Any) -> list[Any]:
        if any(isinstance(x, Expr) for x in digits):
            return [weighted_total(digits, self.strides)]
        return [sum(digit * stride for digit, stride in zip(digits, self.strides, strict=True))]


class Xor(NamedTuple):
    """One dimension permuted by another. It is its own inverse."""

    sources: tuple[str, str]
    results: tuple[str]

    def derive(self, index: Any, key: Any) -> list[Any]:
        return [index ^ key]


type Edge = Split | Merge | Xor


class CoordinateGraph(NamedTuple):
    edges: tuple[Edge, ...]  # each after those that give its sources
    outputs: tuple[str, ...]

    def __call__(self, inputs: Mapping[str, Any]) -> tuple[Any, ...]:
        known = dict(inputs)
        for edge in self.edges:
            known.update(zip(edge.results, edge.derive(*[known[name] for name in edge.sources]), strict=True))
        return tuple(known[name] for name in self.outputs)

    def then(self, other: CoordinateGraph) -> CoordinateGraph:
        """This graph feeding another, whose inputs it names."""
        return CoordinateGraph(self.edges + other.edges, other.outputs)


def axis_names(rank: int) -> tuple[str, ...]:
    return tuple(f"axis{axis}" for axis in range(rank))
