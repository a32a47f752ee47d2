"""What a check raises. The scheduler adds the instruction and turns it into a `KernelFault`."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
LANES = 64


class Finding(Exception):
    """A fault's cause, with the place in the batch: (workgroup, wave, lane), where a lane of None is the whole wave."""

    def __init__(self, cause: str, place: tuple[int, int, int | None] | None = None) -> None:
        super().__init__(cause)
        self.cause = cause
        self.place = place


class Unsupported(Exception):
    """Valid code whose meaning the emulator does not know. It becomes a `CodeObjectError`."""


def some(values: Array) -> bool:
    """`values.any()`, at a quarter of its cost on small arrays."""
    return bool(np.count_nonzero(values))


def refuse(wrong: Array, mask: Array | None, cause: str, at: Array | None = None) -> None:
    """Raise a finding if something is wrong in a lane of `mask`. That lane's `at` fills the {} in the cause."""
    guilty = wrong if mask is None else np.logical_and(wrong, mask)
    if some(guilty):
        place = first_lane(guilty)
        raise Finding(cause if at is None else cause.format(at_lane(at, place)), place)


def first_lane(guilty: Array) -> tuple[int, int, int]:
    """The first true element of a mask over (workgroup, wave, lane)."""
    group, wave, lane = np.unravel_index(guilty.argmax(), guilty.shape)
    return int(group), int(wave), int(lane)


def first_wave(waves: Array | None) -> tuple[int, int, None]:
    group, wave, _ = (0, 0, 0) if waves is None else first_lane(waves)
    return group, wave, None


def lowest_bit(mask: int) -> int:
    return max((mask & -mask).bit_length() - 1, 0)


def at_lane(values: Array, place: tuple[int, ...]) -> int:
    """One lane's element of an array that may be broadcast along any axis."""
    return int(values[tuple(index if size > 1 else 0 for index, size in zip(place, values.shape, strict=True))])
