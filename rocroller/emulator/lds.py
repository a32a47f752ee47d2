"""A batch's LDS, with the checks of bounds and of races.

Each kind of access leaves its time in a table with a place for every wave and cell. A later access that conflicts
with it is ordered only if that time is one that the later wave knows to be complete: by its own wait, or by the
other wave's wait and then a barrier. So a race is found whichever order the emulator happened to run the two in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rocroller.amdgpu.isa.rows import Counter
from rocroller.emulator.counters import IN_ORDER, NEVER, Progress, advance
from rocroller.emulator.findings import Array, Finding, at_lane, first_lane, refuse
from rocroller.emulator.storage import Atomic, GroupBytes, PrivateMemory, alignment, compress, expand
from rocroller.emulator.waves import ZERO, Word, any_within, narrowed

_TIME_BYTES = 4


class Kind(NamedTuple):
    name: str
    counter: Counter


READ, WRITE = Kind("read", Counter.LDS), Kind("write", Counter.LDS)
ATOMIC, FILL = Kind("atomic", Counter.LDS), Kind("load to LDS", Counter.VM)
_CONFLICTS = {
    READ: (WRITE, FILL, ATOMIC),
    WRITE: (READ, WRITE, FILL, ATOMIC),
    FILL: (READ, WRITE, FILL, ATOMIC),
    ATOMIC: (READ, WRITE, FILL),
}


class Access(NamedTuple):
    kind: Kind
    at: Array
    size: int
    mask: Array | None
    time: int


class Lds:
    def __init__(self, size: int, shape: tuple[int, int, int], progress: Progress, cite: Callable[[int], str]) -> None:
        self.size = size
        self.shape = shape
        self.memory = PrivateMemory(size)
        self.progress = progress
        self.cite = cite  # names the instruction that ran at a time
        self.cell = 4  # bytes; it shrinks at the first narrower access
        self.times: dict[Kind, GroupBytes] = {}  # over (cell, wave)
        self.latest: dict[Kind, Array] = {}
        self.wave = np.arange(shape[1]).reshape(1, -1, 1)

    def load(self, at: Array, size: int, mask: Array | None, time: int) -> list[Word]:
        access = self._admit(READ, at, size, mask, time)
        self._check(access)
        self._record(access)
        return self.memory.load(access.at, size, None)

    def store(self, kind: Kind, at: Array, size: int, words: Sequence[Word], mask: Array | None, time: int) -> None:
        access = self._admit(kind, at, size, mask, time)
        self._check(access, words)
        self.memory.store(access.at, size, words, mask)
        self._record(access)
        if self.shape[1] > 1:  # waves that run in lockstep may just have overwritten each other
            self._check_against(access, kind, words)

    def atomic(self, atomic: Atomic, at: Array, operands: Sequence[Array], mask: Array | None, time: int) -> Array:
        access = self._admit(ATOMIC, at, atomic.size, mask, time)
        self._check(access)
        self._record(access)
        for _, doubt in self.memory.load(access.at, atomic.size, None):
            if doubt is not None:
                refuse(doubt, mask, "updates LDS at {:#x}, which is undefined", access.at)
        bits, shape = self.memory.bits, self.shape
        bits.separate(shape[0])
        mask = None if mask is None else np.broadcast_to(mask, shape)
        flat = [compress(operand, shape, mask) for operand in operands]
        return expand(atomic.apply(bits.data, compress(bits.origins + access.at, shape, mask), flat), shape, mask)

    def _admit(self, kind: Kind, at: Array, size: int, mask: Array | None, time: int) -> Access:
        """Check the bounds. Disabled lanes are given address 0."""
        at = narrowed(at if mask is None else np.where(mask, at, 0)).astype(np.int64)
        access = Access(kind, at, size, mask, time)
        if at.max() + size > self.size:
            cause = f"touches {size} bytes of LDS at {{:#x}}, outside the {self.size} that the workgroup has"
            refuse(at + size > self.size, mask, cause, at)
        if kind is ATOMIC:
            refuse(at % size, mask, "updates LDS at {:#x}, which is misaligned", at)
        if (cell := alignment(at, size)) < self.cell:
            self._shrink_cells(cell)
        return access

    def _shrink_cells(self, cell: int) -> None:
        factor, self.cell = self.cell // cell, cell
        for times in self.times.values():
            by_cell = times.data.reshape(-1, self.shape[1] * _TIME_BYTES)
            times.data = np.repeat(by_cell, factor, axis=0).reshape(-1)
            times.size, times.origins = times.size * factor, times.origins * factor

    def _places(self, access: Access) -> list[Array]:
        """Where the times of each cell of an access start in a table."""
        row = self.shape[1] * _TIME_BYTES
        first = access.at // self.cell * row
        return [first + cell * row for cell in range(access.size // self.cell)]

    def _record(self, access: Access) -> None:
        kind = access.kind
        if kind not in self.times:
            self.times[kind] = GroupBytes(self.memory.bits.size // self.cell * self.shape[1] * _TIME_BYTES)
        for place in self._places(access):
            self.times[kind].store(place + self.wave * _TIME_BYTES, _TIME_BYTES, [ZERO + access.time], access.mask)
        waves = None if access.mask is None else np.asarray(access.mask.any(axis=2, keepdims=True))
        self.latest[kind] = advance(self.latest.get(kind, NEVER), access.time, waves)

    def _check(self, access: Access, words: Sequence[Word] = ()) -> None:
        for kind in _CONFLICTS[access.kind]:
            if kind in self.times and (self.latest[kind] > self.progress.published[kind.counter]).any():
                self._check_against(access, kind, words)

    def _check_against(self, access: Access, kind: Kind, words: Sequence[Word]) -> None:
        """Look for an unfinished access of `kind` to the same cells."""
        table, waves = self.times[kind], self.shape[1]
        in_order = kind.counter is access.kind.counter
        done, published = self.progress.done[kind.counter], self.progress.published[kind.counter]
        # The axes are (workgroup, this wave, lane, earlier wave).
        itself = np.eye(waves, dtype=bool)[:, None, :]
        own_limit = access.time if in_order else done[..., None]
        limit = np.where(itself, own_limit, published[:, None, None, :, 0])
        by_cell = table.data.view(np.uint32).reshape(-1, waves)
        for cell, place in enumerate(self._places(access)):
            times = by_cell.take((table.origins + place) // (waves * _TIME_BYTES), axis=0)
            unfinished = times > limit
            if not unfinished.any():
                continue
            racing = np.asarray(unfinished.any(axis=3))
            if words:
                racing = racing & self._changes(access, cell, words)
            elif kind is WRITE:  # a wave may read back what it wrote, since other writers had to write the same
                racing = racing & ((times * itself).max(axis=3) <= self.progress.last_barrier)
            if any_within(racing, access.mask):
                self._report(access, kind, racing, times * unfinished)

    def _changes(self, access: Access, cell: int, words: Sequence[Word]) -> Array:
        """The lanes whose store would change a cell. Storing what is there already harms nobody."""
        dword, byte = divmod(cell * self.cell, 4)
        ((present, doubt),) = self.memory.load(access.at + cell * self.cell, self.cell, None)
        bits, unsure = words[dword]
        wrong = present ^ bits >> 8 * byte
        if doubt is not None and unsure is None:
            wrong = wrong | doubt
        changed: Array = wrong & (1 << 8 * self.cell) - 1 != 0
        return changed

    def _report(self, access: Access, kind: Kind, racing: Array, times: Array) -> None:
        guilty = racing if access.mask is None else racing & access.mask
        place = first_lane(guilty)
        wave, time = at_lane(times.argmax(axis=3), place), at_lane(times.max(axis=3), place)
        wait = f"s_waitcnt {IN_ORDER[kind.counter]}"
        whose, cure = ("its own", wait) if wave == place[1] else (f"wave {wave}'s", f"{wait} there and then s_barrier")
        cause = f"LDS race: this {access.kind.name} at {at_lane(access.at, place):#x} meets {whose} {kind.name}"
        raise Finding(f"{cause} {self.cite(time)}, with no {cure} between them", place)
