"""The device's address space: a copy of each argument, at an address far from every other.

Arrays that overlap on the host share a region. A region holds only the stretches that its arrays occupy, so a sparse
view costs what its elements cost, and the host's memory between them is never touched."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.lib.array_utils import byte_bounds

from rocroller.emulator.findings import Array
from rocroller.emulator.storage import UNSIGNED, gather

GAP, READABLE, WRITABLE = 0, 1, 3
_PAGE = 4096  # a region keeps its host address modulo this, and splits at gaps longer than this
_MARGIN = 64  # the widest access
_FIRST_ADDRESS, _SPACING = 0x10 << 40, 1 << 32
T = TypeVar("T")


@dataclass(frozen=True)
class Blank:
    """A stand-in for an array of `nbytes`: it reads as zeros, and stores to it vanish."""

    nbytes: int


def _merged[T](spans: Iterable[tuple[int, int, T]], slack: int) -> list[tuple[int, int, list[T]]]:
    """Join the spans that start less than `slack` past another's end."""
    groups: list[tuple[int, int, list[T]]] = []
    for low, high, item in sorted(spans, key=lambda span: span[0]):
        if groups and low < groups[-1][1] + slack:
            start, end, items = groups.pop()
            items.append(item)
            groups.append((start, max(end, high), items))
        else:
            groups.append((low, high, [item]))
    return groups


def _pointer(array: Array) -> int:
    return int(array.ctypes.data)


def _stretches(array: Array) -> Iterator[Array]:
    """Views that cover an array, each without long gaps."""
    raw = np.atleast_1d(array).view(UNSIGNED.get(array.itemsize, f"V{array.itemsize}"))
    raw = raw[tuple(slice(None) if stride else slice(1) for stride in raw.strides)]
    raw = raw.transpose(sorted(range(raw.ndim), key=lambda axis: -abs(raw.strides[axis])))
    extent, outer = raw.itemsize, raw.ndim
    while outer and (raw.shape[outer - 1] == 1 or abs(raw.strides[outer - 1]) <= extent + _PAGE):
        outer -= 1
        extent += (raw.shape[outer] - 1) * abs(raw.strides[outer])
    return (raw[(*index, ...)] for index in np.ndindex(raw.shape[:outer]))


class Region:
    """Addresses `start` to `end`. Reads may stray to the end of a dword, as compilers widen them."""

    def __init__(self, name: str, start: int, end: int) -> None:
        self.name = name
        self.start, self.end = start, end
        self.data: Array | None = None  # None for a Blank

    def holds(self, at: Array | int, size: int) -> Array | bool:
        return (at >= self.start & -4) & (at + size <= self.end + 3 & -4)


class ArrayRegion(Region):
    data: Array

    def __init__(self, name: str, start: int, arrays: Sequence[Array]) -> None:
        bounds = [byte_bounds(array) for array in arrays]
        low, high = min(low for low, _ in bounds), max(high for _, high in bounds)
        super().__init__(name, start, start + high - low)
        self.shift = start - low
        stretches = [(*byte_bounds(view), view) for array in arrays for view in _stretches(array)]
        segments = _merged(stretches, slack=4 * _MARGIN)
        # A segment is padded with gap on both sides, and its offset agrees with its address modulo the margin.
        self.starts = np.array([low + self.shift & -_MARGIN for low, _, _ in segments]) - _MARGIN
        self.ends = np.array([high + self.shift + _MARGIN - 1 & -_MARGIN for _, high, _ in segments])
        lengths = self.ends - self.starts + _MARGIN
        self.offsets = np.cumsum(lengths) - lengths
        self.data = np.zeros(lengths.sum(), np.uint8)
        self.rights = np.zeros(len(self.data), np.uint8)
        self.copies = [
            (view, _pointer(view) + self.shift - int(start) + int(offset))
            for (_, _, views), start, offset in zip(segments, self.starts, self.offsets, strict=True)
            for view in views
        ]
        for view, offset in sorted(self.copies, key=lambda copy: copy[0].flags.writeable):
            self._alike(view, offset, self.data)[...] = view
            right = np.full(view.itemsize, WRITABLE if view.flags.writeable else READABLE, np.uint8)
            self._alike(view, offset, self.rights)[...] = right.view(view.dtype)[0]
        first, last = self.locate(np.array([self.start, self.end - 1]))
        self.least_right = int(self.rights[first : last + 1].min())
        self.writable = any(array.flags.writeable for array in arrays)
        self.changed = False

    @staticmethod
    def _alike(view: Array, offset: int, pool: Array) -> Array:
        return np.ndarray(view.shape, view.dtype, pool, offset, view.strides)

    def locate(self, at: Array) -> Array:
        """The offsets in `data` of addresses. Those between segments get one that is all gap."""
        if len(self.starts) == 1:
            return at - int(self.starts[0])
        segment = np.searchsorted(self.starts, at, side="right") - 1
        start, end, offset = self.starts[segment], self.ends[segment], self.offsets[segment]
        is_inside, moved = at < end, at - start + offset
        located: Array = np.where(is_inside, moved, 0)
        return located

    def lacking(self, right: int, offsets: Array, size: int) -> list[Array]:
        """For each dword of the accesses, a mask of the bits on which `right` is not held."""
        bit, low_bits = right.bit_length() - 1, 0x01010101 >> 8 * max(4 - size, 0)
        return [(~rights >> bit & low_bits) * 0xFF for rights in gather(self.rights, offsets, size)]

    def copy_back(self) -> None:
        for view, offset in self.copies if self.changed else ():
            if view.flags.writeable:
                view[...] = self._alike(view, offset, self.data)


class Memory:
    def __init__(self) -> None:
        self.regions: list[Region] = []
        self.starts: list[int] = []

    def _next_start(self, size: int, host_address: int) -> int:
        """A region lies across a multiple of 2**32 if it can, so that a lost carry in an address shows."""
        free = self.regions[-1].end if self.regions else _FIRST_ADDRESS
        border = (free + size + 2 * _SPACING) & -_SPACING
        return border - (size // 2 & -_PAGE) + host_address % _PAGE

    def _add(self, region: Region) -> None:
        self.regions.append(region)
        self.starts.append(region.start & -4)

    def add_bytes(self, name: str, content: bytes, writable_from: int | None = None) -> int:
        """Map a copy of some bytes at the start of a page, and give their address."""
        start, array = self._next_start(len(content), 0), np.frombuffer(bytearray(content), np.uint8)
        fixed = array[:writable_from]
        fixed.flags.writeable = False
        self._add(ArrayRegion(name, start, [part for part in (fixed, array[len(fixed) :]) if part.size]))
        return start

    def add_arguments(self, arguments: dict[int, Array | Blank]) -> dict[int, int]:
        """Map the arguments, given by position, and give the address of each one's first element."""
        pointers, spans = {}, []
        for position, argument in arguments.items():
            if isinstance(argument, np.ndarray) and argument.size:
                spans.append((*byte_bounds(argument), (position, argument)))
            else:
                pointers[position] = start = self._next_start(argument.nbytes, 0)
                self._add(Region(f"argument {position}", start, start + argument.nbytes))
        for low, high, members in _merged(spans, slack=0):
            name = "argument " + " or ".join(map(str, sorted(position for position, _ in members)))
            region = ArrayRegion(name, self._next_start(high - low, low), [array for _, array in members])
            self._add(region)
            pointers.update({position: _pointer(array) + region.shift for position, array in members})
        return pointers

    def before(self, address: int) -> Region:
        return self.regions[max(bisect_right(self.starts, address) - 1, 0)]

    def describe(self, address: int) -> str:
        """An address, in terms of the nearest region."""
        region = min(self.regions, key=lambda region: max(region.start - address, address - region.end))
        if not region.start - _SPACING < address < region.end + _SPACING:
            return f"address {address & (1 << 64) - 1:#x}"
        return f"byte {address - region.start} of {region.name}, which spans {region.end - region.start} bytes"

    def copy_back(self) -> None:
        for region in self.regions:
            if isinstance(region, ArrayRegion):
                region.copy_back()
