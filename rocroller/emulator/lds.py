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
from rocroller.emulator.findings import Array, Finding, at_lane, first_lane, refuse, some
from rocroller.emulator.storage import WIDEST_CELL, Atomic, PrivateMemory, alignment, cells_of, compress, expand
from rocroller.emulator.waves import Word, narrowed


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
    cells: Array  # over (cell, workgroup, wave, lane)


class Meeting(NamedTuple):
    """Earlier accesses of one kind to the cells of an access, over (cell, workgroup, wave, lane, earlier wave)."""

    kind: Kind
    times: Array
    unfinished: Array


class Lds:
    def __init__(self, size: int, shape: tuple[int, int, int], progress: Progress, cite: Callable[[int], str]) -> None:
        self.size = size
        self.shape = shape
        self.memory = PrivateMemory(size)
        self.progress = progress
        self.cite = cite  # names the instruction that ran at a time
        self.cell = WIDEST_CELL
        self.times: dict[Kind, Array] = {}  # over (workgroup, cell, wave); one workgroup stands for all while it can
        self.latest: dict[Kind, Array] = {}
        self.wave = np.arange(shape[1]).reshape(1, -1, 1)
        self.itself = self.wave[..., None] == self.wave.ravel()

    def load(self, at: Array, size: int, mask: Array | None, time: int) -> list[Word]:
        access = self._admit(READ, at, size, mask, time)
        for kind, times, unfinished in self._meetings(access):
            if kind is WRITE:  # a wave may read back what it wrote, since other writers had to write the same
                own = (times * self.itself).max(axis=4, keepdims=True)
                unfinished = unfinished & (own <= self.progress.last_barrier[..., None])
            self._refuse(access, kind, times * unfinished)
        self._record(access)
        return self.memory.load(access.at, size, None)

    def store(self, kind: Kind, at: Array, size: int, words: Sequence[Word], mask: Array | None, time: int) -> None:
        access = self._admit(kind, at, size, mask, time)
        for other, times, unfinished in self._meetings(access):
            self._refuse(access, other, times * (unfinished & self._changes(access, words)))
        self.memory.store(access.at, size, words, mask)
        self._record(access)
        for _, times, unfinished in self._meetings(access, [kind]):  # waves in lockstep may have overwritten each other
            self._refuse(access, kind, times * (unfinished & self._changes(access, words)))

    def atomic(
        self, atomic: Atomic, at: Array, operands: Sequence[Array], mask: Array | None, time: int
    ) -> tuple[Array, bool]:
        """The bits that each lane found, and whether LDS changed."""
        refuse(at % atomic.size, mask, "updates LDS at {:#x}, which is misaligned", at)
        access = self._admit(ATOMIC, at, atomic.size, mask, time)
        for kind, times, unfinished in self._meetings(access):
            self._refuse(access, kind, times * unfinished)
        self._record(access)
        for _, doubt in self.memory.load(access.at, atomic.size, None):
            if doubt is not None:
                refuse(doubt, mask, "updates LDS at {:#x}, which is undefined", access.at)
        bits, shape = self.memory.bits, self.shape
        bits.separate(shape[0])
        mask = None if mask is None else np.broadcast_to(mask, shape)
        flat = [compress(operand, shape, mask) for operand in operands]
        old, changed = atomic.apply(bits.data, compress(bits.origins + access.at, shape, mask), flat)
        return expand(old, shape, mask), changed

    def _admit(self, kind: Kind, at: Array, size: int, mask: Array | None, time: int) -> Access:
        """Check the bounds. Disabled lanes are given address 0."""
        at = narrowed(at if mask is None else np.where(mask, at, 0))
        if some(outside := at > self.size - size):
            cause = f"touches {size} bytes of LDS at {{:#x}}, outside the {self.size} that the workgroup has"
            refuse(outside, mask, cause, at)
        if (cell := alignment(at, size)) < self.cell:
            self.times = {each: np.repeat(table, self.cell // cell, axis=1) for each, table in self.times.items()}
            self.cell = cell
        return Access(kind, at, size, mask, time, cells_of(at, size, self.cell))

    def _record(self, access: Access) -> None:
        kind, mask = access.kind, None if access.mask is None else narrowed(access.mask)
        if (table := self.times.get(kind)) is None:
            table = np.zeros((1, self.memory.bits.size // self.cell, self.shape[1]), np.uint32)
        if len(table) < max(len(access.at), 1 if mask is None else len(mask)):
            table = np.repeat(table, self.shape[0], axis=0)
        self.times[kind] = table
        places = _rows(table, access.cells) * self.shape[1] + self.wave
        if mask is not None:
            places, taking_part = np.broadcast_arrays(places, mask)
            places = places[taking_part]
        table.reshape(-1)[places] = access.time
        waves = None if mask is None else np.asarray(mask.any(axis=2, keepdims=True))
        self.latest[kind] = advance(self.latest.get(kind, NEVER), access.time, waves)

    def _meetings(self, access: Access, kinds: Sequence[Kind] = ()) -> list[Meeting]:
        """The conflicting accesses to the same cells that are not known to be complete."""
        found, waves = [], self.shape[1]
        for kind in kinds or _CONFLICTS[access.kind]:
            in_order, published = kind.counter is access.kind.counter, self.progress.published[kind.counter]
            if kind not in self.times or (in_order and waves == 1) or not some(self.latest[kind] > published):
                continue
            own_limit = access.time if in_order else self.progress.done[kind.counter][..., None]
            limit = np.where(self.itself, own_limit, published[:, None, None, :, 0]).astype(np.uint32)
            times = self.times[kind].reshape(-1, waves).take(_rows(self.times[kind], access.cells), axis=0)
            if some(unfinished := times > limit):
                found.append(Meeting(kind, times, unfinished))
        return found

    def _changes(self, access: Access, words: Sequence[Word]) -> Array:
        """The cells that a store would change, shaped as in a meeting. Storing what is there already harms nobody."""
        by_byte = self.memory.changes(access.at, access.size, words, None)
        by_cell = by_byte.reshape(*by_byte.shape[:3], -1, self.cell).any(axis=4, keepdims=True)
        return np.moveaxis(np.asarray(by_cell), 3, 0)

    def _refuse(self, access: Access, kind: Kind, times: Array) -> None:
        """Raise a finding if a lane of the access races with an earlier one. `times` is zero where none does."""
        if access.mask is not None:
            times = times * access.mask[..., None]
        if not some(times):
            return
        times = times.max(axis=0)
        place = first_lane(np.asarray(times.any(axis=3)))
        wave, time = at_lane(times.argmax(axis=3), place), at_lane(times.max(axis=3), place)
        wait = f"s_waitcnt {IN_ORDER[kind.counter]}"
        whose, cure = ("its own", wait) if wave == place[1] else (f"wave {wave}'s", f"{wait} there and then s_barrier")
        cause = f"LDS race: this {access.kind.name} at {at_lane(access.at, place):#x} meets {whose} {kind.name}"
        raise Finding(f"{cause} {self.cite(time)}, with no {cure} between them", place)


def _rows(table: Array, cells: Array) -> Array:
    """Where some cells are in a table whose first two axes are taken as one."""
    groups, count, _ = table.shape
    return cells if groups == 1 else cells + np.arange(0, groups * count, count).reshape(-1, 1, 1)
