"""Where the elements of an array go when it is reshaped in C order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from rocroller.ir import expr
from rocroller.ir.expr import Index
from rocroller.ir.nodes import Shape, contiguous_strides

type Group = tuple[list[int], list[int]]  # consecutive old axes, and the new ones that hold the same elements


def groups_of(old: Shape, new: Shape, equal: Callable[[Index, Index], bool]) -> Iterator[Group]:
    """The finest groups whose sizes are known to match. Axes of size 1 are in none, and an empty array has one."""
    ours, theirs = ([axis for axis, size in enumerate(dims) if size != 1] for dims in (old, new))
    while ours or theirs:
        cuts = ((i, j) for i in range(1, len(ours)) for j in range(1, len(theirs)) if 0 not in old)
        for i, j in cuts:
            if any(
                equal(expr.product(old[axis] for axis in ours[left]), expr.product(new[axis] for axis in theirs[right]))
                for left, right in ((slice(i), slice(j)), (slice(i, None), slice(j, None)))
            ):
                break
        else:
            i, j = len(ours), len(theirs)
        yield ours[:i], theirs[:j]
        ours, theirs = ours[i:], theirs[j:]


def flat_position(dims: Shape, axes: Sequence[int]) -> Index:
    strides = contiguous_strides(tuple(dims[axis] for axis in axes))
    return expr.total(expr.position(axis) * stride for axis, stride in zip(axes, strides, strict=True))


def coordinates_of(old: Shape, new: Shape, groups: Sequence[Group]) -> list[Index]:
    """An element's index in the old shape, from its position in the new."""
    coordinates: list[Index] = [0] * len(old)
    for ours, theirs in groups:
        rest = flat_position(new, theirs)
        for axis in reversed(ours):
            size = expr.maximum(old[axis], 1)
            rest, coordinates[axis] = (0, rest) if axis == ours[0] else (rest // size, rest % size)
    return coordinates
