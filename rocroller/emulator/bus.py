"""A batch's checked accesses to global memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from rocroller.emulator.findings import Array, Finding, some
from rocroller.emulator.memory import READABLE, WRITABLE, ArrayRegion, Memory
from rocroller.emulator.ordering import ATOMIC, COHERENT, Ordering, Race
from rocroller.emulator.storage import UNSIGNED, Atomic, compress, expand, gather, scatter
from rocroller.emulator.waves import ZERO, Word


class Request(NamedTuple):
    """`size` bytes at `at` for each lane in `mask`. A scalar load has one lane to a wave."""

    at: Array
    size: int
    mask: Array | None
    shape: tuple[int, int, int]
    time: int
    coherent: bool = False


class _Part(NamedTuple):
    """The lanes of a request that fall in one region, flattened."""

    region: ArrayRegion
    mask: Array | None
    offsets: Array
    waves: Array
    within: bool  # none strays past the region's ends
    refuse: Callable[[int, str], Finding]  # takes a place in these arrays, and a cause with {} for the address


class Bus:
    def __init__(self, memory: Memory, ordering: Ordering) -> None:
        self.memory = memory
        self.ordering = ordering
        groups, waves, _ = ordering.shape
        self.wave = np.arange(groups * waves).reshape(groups, waves, 1)

    def load(self, request: Request) -> list[Word]:
        """Lanes outside the mask get zeros, and bytes between the elements of a strided array are undefined."""
        size, shape = request.size, request.shape
        words: list[Word] = [(ZERO, None)] * -(-size // 4)
        read = self.ordering.read if shape[2] > 1 else self.ordering.read_scalar
        for number, part in enumerate(self._parts(request, "reads")):
            region = part.region
            if region.writable:
                self._ordered(read, part, request, COHERENT * request.coherent)
            gaps = self._lacking(READABLE, part, size)
            for index, dword in enumerate(gather(region.data, part.offsets, size)):
                bits, doubt = words[index]
                dword = expand(dword, shape, part.mask)
                if gaps and some(gaps[index]):
                    doubt = expand(gaps[index], shape, part.mask) | (0 if doubt is None else doubt)
                words[index] = (dword | bits if number else dword, doubt)
        return words

    def store(self, request: Request, dwords: Sequence[Array], compares: bool) -> bool:
        """Whether memory changed. Unless it `compares`, it says so anyway."""
        size, changed = request.size, not compares
        for part in self._writable_parts(request):
            flat = [compress(dword, request.shape, part.mask) for dword in dwords]
            differs = partial(_differs, part.region.data, part.offsets, size, flat)
            perform = partial(scatter, part.region.data, part.offsets, size, flat)
            changed = changed or some(differs())
            self._ordered(self.ordering.write, part, request, COHERENT * request.coherent, differs, perform)
        return changed

    def atomic(self, request: Request, atomic: Atomic, operands: Sequence[Array]) -> tuple[Array, bool]:
        """The bits that each lane found, and whether memory changed."""
        found: Array = np.zeros(request.shape, UNSIGNED[atomic.size])
        changed = False
        for part in self._writable_parts(request):
            data, offsets = part.region.data, part.offsets
            if (misaligned := offsets % atomic.size).any():
                raise part.refuse(int(misaligned.argmax()), "updates {}, which is misaligned")
            everyone = partial(np.ones, len(offsets), bool)
            self._ordered(self.ordering.write, part, request, COHERENT | ATOMIC, everyone, lambda: None)
            old, differs = atomic.apply(data, offsets, [compress(each, request.shape, part.mask) for each in operands])
            changed |= differs
            found |= expand(old, request.shape, part.mask)
        return found, changed

    def _ordered(self, check: Callable[..., None], part: _Part, request: Request, *details: object) -> None:
        try:
            check(part.region, part.offsets, request.size, part.waves, request.time, *details)
        except Race as race:
            raise part.refuse(race.lane, "race on {}: " + race.cause.replace("{", "{{").replace("}", "}}")) from None

    @staticmethod
    def _lacking(right: int, part: _Part, size: int) -> list[Array]:
        return (
            [] if part.within and part.region.least_right >= right else part.region.lacking(right, part.offsets, size)
        )

    def _writable_parts(self, request: Request) -> Iterator[_Part]:
        for part in self._parts(request, "writes"):
            unreadable = self._lacking(READABLE, part, request.size)
            for gaps in unreadable:
                if some(gaps):
                    raise part.refuse(int(gaps.argmax()), "writes outside the arguments' elements, at {}")
            for locked in self._lacking(WRITABLE, part, request.size):
                if some(locked):
                    raise part.refuse(int(locked.argmax()), "writes read-only memory, at {}")
            part.region.changed = True
            yield part

    def _parts(self, request: Request, verb: str) -> Iterator[_Part]:
        shape, size = request.shape, request.size
        left = None if request.mask is None else np.broadcast_to(request.mask, shape)
        while len(at := compress(request.at, shape, left)):
            low, high = int(at.min()), int(at.max())
            region, mask = self.memory.before(low), left
            if not region.holds(low, size):
                raise self._finding(
                    request, left, int(at.argmin()), f"{verb} {size} bytes outside the arguments, at {{}}"
                )
            last = region.holds(high, size)
            if not last:
                mask = expand(np.asarray(region.holds(at, size)), shape, left)
                at = compress(request.at, shape, mask)
                high = int(at.max())
            if isinstance(region, ArrayRegion):
                within = region.start <= low and high + size <= region.end
                refuse = partial(self._finding, request, mask)
                yield _Part(region, mask, region.locate(at), compress(self.wave, shape, mask), within, refuse)
            if last or mask is None:
                return
            left = ~mask if left is None else left & ~mask

    def _finding(self, request: Request, mask: Array | None, position: int, cause: str) -> Finding:
        flat = position if mask is None else np.flatnonzero(mask)[position]
        group, wave, lane = map(int, np.unravel_index(flat, request.shape))
        address = int(np.broadcast_to(request.at, request.shape)[group, wave, lane])
        place = (group, wave, lane if request.shape[2] > 1 else None)
        return Finding(cause.format(self.memory.describe(address)), place)


def _differs(data: Array, offsets: Array, size: int, dwords: Sequence[Array]) -> Array:
    kept = 0xFFFFFFFF >> 8 * max(4 - size, 0)
    pairs = zip(gather(data, offsets, size), dwords, strict=True)
    differs: Array = np.any([(present ^ dword) & kept for present, dword in pairs], axis=0)
    return differs
