"""Races on global memory, and the cache controls that data needs to pass between workgroups.

Each cell of a writable array remembers its last write and its first and last plain reads. A conflicting access by
another workgroup is ordered only if, in this order:

1. the earlier access completed and, where each XCD has its own L2, a plain store was written back;
2. its workgroup then signalled, with an atomic or a device-scope store;
3. the later workgroup then observed, with a returning atomic or a device-scope load;
4. before a plain load, it also invalidated its cache.

A barrier carries each step from one wave of a workgroup to the others. Which address carried the signal is not
compared, so that a chain of flags or a shared counter needs no bookkeeping."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rocroller.amdgpu.isa.rows import Counter
from rocroller.emulator.counters import NEVER, Progress, advance
from rocroller.emulator.findings import Array, some
from rocroller.emulator.memory import ArrayRegion
from rocroller.emulator.storage import WIDEST_CELL, alignment, cells_of
from rocroller.emulator.waves import narrowed

# A stamp records an access: the time, then the wave's number in the launch, then these flags.
COHERENT, ATOMIC, SHARED = 1, 2, 4  # SHARED: other waves wrote the cell too
_WAVE_SHIFT, _TIME_SHIFT = 3, 34
MOST_WAVES = 1 << _TIME_SHIFT - _WAVE_SHIFT


def _wave(stamps: Array) -> Array:
    return stamps >> _WAVE_SHIFT & MOST_WAVES - 1


class Race(Exception):
    """`lane` indexes the flat list of accesses."""

    def __init__(self, lane: int, cause: str) -> None:
        self.lane, self.cause = lane, cause


class Shadow:
    """The stamps of one region, by table ("write", "first read", "last read") and cell. Tables appear on first use."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.cell = WIDEST_CELL
        self.tables: dict[str, Array] = {}

    def cells(self, offsets: Array, size: int) -> Array:
        """The cells that accesses touch, over (cell, lane)."""
        if (cell := alignment(offsets, size)) < self.cell:
            self.tables = {name: np.repeat(table, self.cell // cell) for name, table in self.tables.items()}
            self.cell = cell
        return cells_of(offsets, size, self.cell)

    def table(self, name: str) -> Array:
        if name not in self.tables:
            self.tables[name] = np.zeros(self.size // self.cell, np.int64)
        return self.tables[name]


class Release(NamedTuple):
    """As of a signal at `time`: for each wave of a batch, how far its accesses are complete, and written back."""

    time: int
    complete: Array
    written_back: Array


@dataclass
class History:
    """What all the batches of a launch have done to global memory."""

    waves_per_group: int
    waves_per_batch: int
    split_l2: bool
    strict: bool  # a barrier alone does not complete the stores of the waves that meet there
    retries_atomics: bool  # compare-and-swap loops start from a plain load, which may harmlessly be stale
    observes: bool  # some instruction can see a signal, so that signals are worth recording
    cite: Callable[[int], str]
    shadows: dict[ArrayRegion, Shadow] = field(default_factory=dict)
    releases: dict[int, list[Release]] = field(default_factory=dict)

    def shadow(self, region: ArrayRegion) -> Shadow:
        if region not in self.shadows:
            self.shadows[region] = Shadow(len(region.data))
        return self.shadows[region]

    def released(self, stamps: Array, by: Array, written_back: bool) -> Array:
        """Which accesses were covered by a signal no later than `by`."""
        batches, waves = np.divmod(_wave(stamps), self.waves_per_batch)
        covered = np.zeros(len(stamps), bool)
        for batch in np.unique(batches).tolist():
            for release in self.releases.get(batch, ()):
                reach = (release.written_back if written_back else release.complete).take(waves, mode="clip")
                covered |= (batches == batch) & (release.time <= by) & (stamps >> _TIME_SHIFT <= reach)
        return covered


class Ordering:
    """One batch's part in the protocol. `waves` arguments are the batch's own wave numbers, one for each access."""

    def __init__(self, history: History, batch: int, shape: tuple[int, int], progress: Progress) -> None:
        self.history = history
        self.batch = batch
        self.first_wave = batch * history.waves_per_batch
        self.shape = (*shape, 1)
        self.progress = progress
        self.polled = self.observed = self.acquired = self.scalars_fresh = NEVER
        self.flushing = self.flush_reach = NEVER  # when each wave last asked for a write-back; what those cover

    def observe(self, waves: Array | None, time: int) -> None:
        self._settle()
        self.polled = advance(self.polled, time, waves)

    def invalidate(self, waves: Array | None) -> None:
        self._settle()
        self.acquired = advance(self.acquired, self.observed, waves)

    def invalidate_scalars(self, waves: Array | None) -> None:
        complete = np.maximum(self.progress.done[Counter.VM], self.progress.last_barrier)
        self.scalars_fresh = advance(self.scalars_fresh, complete, waves)

    def write_back(self, waves: Array | None, time: int) -> None:
        self.flushing = advance(self.flushing, time, waves)
        self.flush_reach = np.maximum(self.flush_reach, self._reach(waves, time))

    def signal(self, waves: Array | None, time: int) -> None:
        if not self.history.observes:
            return
        done = self.progress.done[Counter.VM]
        waited = self.progress.published[Counter.VM] >= self.flushing
        waited = waited | (done >= self.flushing) & (True if waves is None else waves)
        flushed = (waited & (self.flushing > 0)).any(axis=1, keepdims=True)
        reaches = [self._reach(waves, done), np.where(flushed, self.flush_reach, 0)]
        flat = [np.broadcast_to(reach, self.shape).reshape(-1) for reach in reaches]
        releases = self.history.releases.setdefault(self.batch, [])
        before = releases[-1][1:] if releases else (0, 0)
        if any((now > then).any() for now, then in zip(flat, before, strict=True)):
            releases.append(Release(time, *map(np.maximum, flat, before)))

    def pass_barrier(self, groups: Array | None) -> None:
        if self.polled is not NEVER:
            self._settle()
            self.observed = advance(self.observed, self.observed.max(axis=1, keepdims=True), groups)
            self.acquired = advance(self.acquired, self.acquired.max(axis=1, keepdims=True), groups)

    def _settle(self) -> None:
        """A poll counts as an observation once its result has been waited for."""
        self.observed = advance(self.observed, self.polled, self.progress.done[Counter.VM] >= self.polled)

    def _reach(self, waves: Array | None, own: int | Array) -> Array:
        """How far an action by `waves` covers each wave: itself up to `own`, and its workgroup up to the barrier."""
        acting = np.broadcast_to(True if waves is None else waves, self.shape)
        others_act = acting.sum(axis=1, keepdims=True) > acting
        met = self.progress.published[Counter.VM] if self.history.strict else self.progress.last_barrier
        return narrowed(np.maximum(np.where(acting, own, 0), np.where(others_act, met, 0)))

    def _of(self, times: Array, waves: Array) -> Array:
        own: Array = np.broadcast_to(times, self.shape).reshape(-1)[waves]
        return own

    def _stamps(self, waves: Array, time: int, flags: int) -> Array:
        return (waves << _WAVE_SHIFT) + (time << _TIME_SHIFT | self.first_wave << _WAVE_SHIFT | flags)

    def _by_others(self, earlier: Array, waves: Array) -> tuple[Array, Array, Array] | None:
        """The cells' stamps that other waves left, the lanes that meet them, and which are of other workgroups."""
        if not some(earlier):
            return None
        others = (earlier != 0) & (_wave(earlier) != waves + self.first_wave)
        if not some(others):
            return None
        stamps, lanes = earlier[others], others.nonzero()[1]
        size = self.history.waves_per_group
        return stamps, lanes, _wave(stamps) // size != (waves[lanes] + self.first_wave) // size

    def read_scalar(self, region: ArrayRegion, offsets: Array, size: int, waves: Array, time: int, flags: int) -> None:
        """The scalar cache sees no store, not even its own wave's, until it is invalidated."""
        shadow = self.history.shadow(region)
        cells = shadow.cells(offsets, size)
        if "write" in shadow.tables:
            stamps = shadow.tables["write"][cells].max(axis=0)
            stale = (stamps >> _TIME_SHIFT > self._of(self.scalars_fresh, waves)) & ~self._may_be_stale(stamps)
            self._refuse(stale, stamps, np.arange(len(waves)), "wrote", "the scalar cache does not see stores")
        self.read(region, offsets, size, waves, time, flags)

    def _may_be_stale(self, stamps: Array) -> Array:
        return np.asarray((stamps & ATOMIC != 0) & self.history.retries_atomics)

    def read(self, region: ArrayRegion, offsets: Array, size: int, waves: Array, time: int, flags: int) -> None:
        shadow = self.history.shadow(region)
        cells = shadow.cells(offsets, size)
        if "write" in shadow.tables and (met := self._by_others(shadow.tables["write"][cells], waves)):
            self._check_read(*met, waves, flags)
        if not flags:
            stamps, first = self._stamps(waves, time, flags), shadow.table("first read")
            shadow.table("last read")[cells] = stamps
            earlier = first[cells]
            if np.count_nonzero(earlier) < earlier.size:  # backwards, since the last of several stores to a cell wins
                first[cells.ravel()[::-1].copy()] = np.where(earlier, earlier, stamps).ravel()[::-1].copy()

    def _check_read(self, stamps: Array, lanes: Array, foreign: Array, waves: Array, flags: int) -> None:
        history, times, readers = self.history, stamps >> _TIME_SHIFT, waves[lanes]
        coherent = stamps & COHERENT != 0
        harmless = (coherent | (not history.split_l2)) if flags else self._may_be_stale(stamps)
        no_barrier = (times > self._of(self.progress.last_barrier, readers)) & (stamps & SHARED == 0)
        self._refuse(~foreign & no_barrier & ~harmless, stamps, lanes, "wrote", _NO_BARRIER)
        foreign = foreign & ~harmless
        if not some(foreign):
            return
        self._settle()
        observed = self._of(self.observed, readers)
        sent = np.where(coherent, times <= observed, history.released(stamps, observed, written_back=False))
        self._refuse(foreign & ~sent, stamps, lanes, "wrote", _UNORDERED)
        if history.split_l2:
            stuck = ~coherent & ~history.released(stamps, observed, written_back=True)
            self._refuse(foreign & stuck, stamps, lanes, "wrote", _NOT_WRITTEN_BACK)
        if not flags:
            acquired = self._of(self.acquired, readers)
            fresh = np.where(coherent, times <= acquired, history.released(stamps, acquired, history.split_l2))
            invalidate = "buffer_inv sc1" if history.split_l2 else "buffer_wbinvl1_vol"
            why = f"this workgroup's cache may be stale: it needs {invalidate} after the wait for the flag"
            self._refuse(foreign & ~fresh, stamps, lanes, "wrote", why)

    def write(
        self,
        region: ArrayRegion,
        offsets: Array,
        size: int,
        waves: Array,
        time: int,
        flags: int,
        differs: Callable[[], Array],
        perform: Callable[[], None],
    ) -> None:
        """Check a write and `perform` it. `differs` marks the lanes whose data is not what memory holds."""
        shadow = self.history.shadow(region)
        cells = shadow.cells(offsets, size)
        written, stamps = shadow.table("write"), self._stamps(waves, time, flags)
        for name, table in shadow.tables.items():
            if met := self._by_others(table[cells], waves):
                earlier, lanes, foreign = met
                if some(foreign):
                    self._check_write(name, earlier, lanes, foreign & differs()[lanes], waves, flags)
                if name == "write":
                    stamps[lanes[~differs()[lanes]]] |= SHARED
                elif not (flags & ATOMIC and self.history.retries_atomics):
                    last_barrier = self._of(self.progress.last_barrier, waves[lanes])
                    if some(no_barrier := ~foreign & (earlier >> _TIME_SHIFT > last_barrier)):
                        self._refuse(no_barrier & differs()[lanes], earlier, lanes, "read", _NO_BARRIER)
        perform()
        written[cells] = stamps
        winners = written[cells]
        if some(winners != stamps) and (met := self._by_others(winners, waves)):
            earlier, lanes, foreign = met
            if not flags:
                self._refuse(foreign & differs()[lanes], earlier, lanes, "wrote", _UNORDERED)
            if not flags & ATOMIC:
                written[cells[:, lanes]] |= SHARED

    def _check_write(self, table: str, stamps: Array, lanes: Array, racing: Array, waves: Array, flags: int) -> None:
        history = self.history
        self._settle()
        observed = self._of(self.observed, waves[lanes])
        if table != "write":
            if not (flags & ATOMIC and history.retries_atomics):
                unordered = ~history.released(stamps, observed, written_back=False)
                self._refuse(racing & unordered, stamps, lanes, "read", _UNORDERED)
            return
        coherent, seen = stamps & COHERENT != 0, stamps >> _TIME_SHIFT <= observed
        if history.split_l2:
            ordered = np.where(coherent, seen | bool(flags), history.released(stamps, observed, written_back=True))
        else:  # gfx90a sets its flags with plain stores
            ordered = seen | coherent | bool(flags)
        self._refuse(racing & ~ordered, stamps, lanes, "wrote", _UNORDERED)

    def _refuse(self, guilty: Array, stamps: Array, lanes: Array, verb: str, why: str) -> None:
        if some(guilty):
            first = guilty.argmax()
            group, wave = divmod(int(_wave(stamps[first])), self.history.waves_per_group)
            where = self.history.cite(int(stamps[first]) >> _TIME_SHIFT)
            raise Race(int(lanes[first]), f"wave {wave} of workgroup number {group} {verb} it {where}, and {why}")


_NO_BARRIER = "no barrier lies between them"
_UNORDERED = "nothing orders the two"
_NOT_WRITTEN_BACK = "that may still be in another L2: it needs buffer_wbl2 sc1, and a wait, before the flag is set"
