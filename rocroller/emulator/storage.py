"""Gathers and scatters on bytes, shared by global memory, LDS and scratch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rocroller.emulator.findings import Array, some
from rocroller.emulator.waves import ZERO, Word

UNSIGNED = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint64}
WIDEST_CELL = 16  # bytes that the race checks treat as one, until a narrower access comes
_LONG_RUN = 32


def alignment(at: Array, size: int) -> int:
    """The largest power of two, up to `WIDEST_CELL`, that divides the size and every address."""
    bits = int(np.bitwise_or.reduce(at, axis=None)) | size | WIDEST_CELL
    return bits & -bits


def cells_of(at: Array, size: int, cell: int) -> Array:
    """The cells that aligned accesses touch, along a new first axis."""
    first = (at >> cell.bit_length() - 1)[None]
    return first if size == cell else first + np.arange(size // cell).reshape(-1, *(1,) * at.ndim)


def _pieces(data: Array, at: Array, size: int) -> tuple[list[Array], Array]:
    """A view of `data` for each dword of the accesses (or their one byte or short), and their index into every view."""
    unit = min(size, 4)
    view: Array
    if alignment(at, unit) < unit:
        view, step = np.ndarray((len(data) - unit + 1,), UNSIGNED[unit], data, strides=(1,)), unit
    else:
        view, step, at = data.view(UNSIGNED[unit]), 1, at >> unit.bit_length() - 1
    return [view[item * step :] for item in range(size // unit)], at


def gather(data: Array, at: Array, size: int) -> list[Array]:
    """The dwords of `size` bytes at each address; a byte or a short is zero-extended."""
    views, index = _pieces(data, at, size)
    return [view[index].astype(np.uint32, copy=False) for view in views]


def scatter(data: Array, at: Array, size: int, dwords: Sequence[Array]) -> None:
    views, index = _pieces(data, at, size)
    for view, dword in zip(views, dwords, strict=True):
        view[index] = dword


def compress(values: Array, shape: tuple[int, ...], mask: Array | None) -> Array:
    """The values of the lanes in `mask`, which has the full shape, as a flat array."""
    if values.shape != shape:
        values = np.broadcast_to(values, shape)
    return values.reshape(-1) if mask is None else values[mask]


def expand(values: Array, shape: tuple[int, ...], mask: Array | None) -> Array:
    """The reverse of `compress`, with zeros in the other lanes."""
    if mask is None:
        return values.reshape(shape)
    full = np.zeros(shape, values.dtype)
    full[mask] = values
    return full


class Atomic(NamedTuple):
    """`combine(old, *operands)` is what an atomic leaves in memory, all seen as `dtype`."""

    combine: Callable[..., Array]
    dtype: type
    flush: Callable[[Array], Array] | None = None  # is applied to the operands, and to memory before and after

    @property
    def size(self) -> int:
        return np.dtype(self.dtype).itemsize

    def apply(self, data: Array, at: Array, operands: Sequence[Array]) -> tuple[Array, bool]:
        """Update memory for each lane in turn. Gives the bits that each lane found, and whether memory changed."""
        memory: Array = data.view(self.dtype)
        index = at // self.size
        operands = [operand.view(self.dtype) for operand in operands]
        if self.flush:
            operands, memory[index] = list(map(self.flush, operands)), self.flush(memory[index])
        found: Array = np.empty(len(at), self.dtype)
        order = np.argsort(index, kind="stable")
        starts = np.flatnonzero(np.diff(index[order], prepend=-1))
        ends = np.append(starts[1:], len(at))
        if isinstance(self.combine, np.ufunc):
            long = ends - starts > _LONG_RUN
            for start, end in zip(starts[long], ends[long], strict=True):
                lanes = order[start:end]
                cell = index[lanes[0]]
                first, rest = memory[cell : cell + 1], operands[0][lanes]
                terms = np.concatenate([first, rest])
                history = self.combine.accumulate(terms, dtype=self.dtype)
                found[lanes], memory[cell] = history[:-1], history[-1]
            starts, ends = starts[~long], ends[~long]
        while len(starts):  # the next lane of every address at once
            lanes = order[starts]
            cells = index[lanes]
            found[lanes] = old = memory[cells]
            memory[cells] = self.combine(old, *(operand[lanes] for operand in operands))
            more = starts + 1 < ends
            starts, ends = starts[more] + 1, ends[more]
        if self.flush:
            memory[index] = self.flush(memory[index])
        found = found.view(UNSIGNED[self.size])
        return found, some(memory[index].view(found.dtype) != found)


class GroupBytes:
    """`size` bytes for each workgroup of a batch. They share one copy until they store different things."""

    def __init__(self, size: int, fill: int = 0) -> None:
        self.size = size + -size % 16 or 16
        self.data = np.full(self.size, fill, np.uint8) if fill else np.zeros(self.size, np.uint8)
        self.origins = np.zeros((1, 1, 1), np.int64)

    def separate(self, groups: int) -> None:
        if groups > len(self.origins):
            self.data = np.tile(self.data, groups)
            self.origins = np.arange(groups).reshape(-1, 1, 1) * self.size

    def load(self, at: Array, size: int) -> list[Array]:
        return gather(self.data, self.origins + at, size)

    def store(self, at: Array, size: int, dwords: Sequence[Array], mask: Array | None) -> None:
        shape = np.broadcast(self.origins, at, True if mask is None else mask, *dwords).shape
        self.separate(shape[0])
        at = self.origins + at
        if mask is not None:
            mask = np.broadcast_to(mask, shape)
            at, dwords = compress(at, shape, mask), [compress(dword, shape, mask) for dword in dwords]
        elif at.shape != shape:
            at = np.broadcast_to(at, shape)
        scatter(self.data, at, size, dwords)


class PrivateMemory:
    """LDS or scratch: bytes that start undefined, and that may be given undefined values."""

    def __init__(self, size: int) -> None:
        self.bits = GroupBytes(size)
        self.doubts = GroupBytes(size, fill=0xFF)

    def load(self, at: Array, size: int, mask: Array | None) -> list[Word]:
        if mask is not None:
            at = np.where(mask, at, 0)
        doubts = self.doubts.load(at, size)
        return list(zip(self.bits.load(at, size), [doubt if some(doubt) else None for doubt in doubts], strict=True))

    def changes(self, at: Array, size: int, words: Sequence[Word], mask: Array | None) -> Array:
        """The bytes that a store would change, along a new last axis."""
        wrong = []
        for (present, doubt), (bits, unsure) in zip(self.load(at, size, mask), words, strict=True):
            differing = present ^ bits if doubt is None or unsure is not None else present ^ bits | doubt
            wrong.append(differing if mask is None else differing * mask)
        return np.stack(np.broadcast_arrays(*wrong), axis=3).view(np.uint8)[..., :size]

    def store(self, at: Array, size: int, words: Sequence[Word], mask: Array | None) -> None:
        self.bits.store(at, size, [bits for bits, _ in words], mask)
        self.doubts.store(at, size, [ZERO if doubt is None else doubt for _, doubt in words], mask)
