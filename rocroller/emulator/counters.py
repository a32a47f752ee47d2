"""The memory operations that waves have issued and not yet waited for.

The emulator moves data at issue. What it keeps here is when the kernel may rely on that: the queues of a set of waves
that run together, and for each wave the times up to which its operations are known to be complete."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from rocroller.amdgpu.isa.rows import Counter
from rocroller.amdgpu.machine import NO_WAIT, Instruction
from rocroller.emulator.findings import Array, lowest_bit, some
from rocroller.emulator.waves import both, uniform

NEVER = uniform(0, np.int64)  # the launch's clock starts at 1
IN_ORDER = {Counter.VM: "vmcnt", Counter.LDS: "lgkmcnt"}


class Load(NamedTuple):
    instruction: Instruction
    results: int  # a mask of registers
    waves: Array | None  # that issued it


class Obstacle(NamedTuple):
    """A register that some waves may not touch yet, the load that writes it, and the wait that they lack."""

    register: int
    waves: Array | None
    load: Instruction
    wait: str


class Flight(NamedTuple):
    """An operation in flight. Waves that came by different paths may each have another in this place of the queue."""

    time: int | Array
    loads: tuple[Load, ...]


_NOTHING = Flight(0, ())


class Queues:
    def __init__(self) -> None:
        self.flights: dict[Counter, list[Flight]] = {Counter.VM: [], Counter.LDS: [], Counter.SCALAR: []}
        self.pending = 0  # the registers that some flight will write

    def copy(self) -> Queues:
        twin = Queues()
        twin.flights = {counter: flights.copy() for counter, flights in self.flights.items()}
        twin.pending = self.pending
        return twin

    def issue(self, counter: Counter, time: int, load: Load) -> None:
        flights = self.flights[counter]
        flights.append(Flight(time, (load,) if load.results else ()))
        self.pending |= load.results
        if len(flights) > NO_WAIT["vmcnt"] + 1:  # no wait can tell the oldest two apart
            oldest, second = flights[:2]
            flights[:2] = [_together(second.time, oldest.loads + second.loads)]

    def retire(self, counter: Counter, limit: int) -> int | Array:
        """Leave `limit` operations in flight, and give the time of the last that is now complete."""
        flights = self.flights[counter]
        count = len(flights) - limit
        if count <= 0 or (limit and not self._counts_in_order(counter)):
            return 0
        time = flights[count - 1].time
        del flights[:count]
        self.pending = 0
        for queue in self.flights.values():
            for flight in queue:
                for load in flight.loads:
                    self.pending |= load.results
        return time

    def _counts_in_order(self, counter: Counter) -> bool:
        """Scalar loads return in any order, and share their counter with LDS."""
        return counter is Counter.VM or not self.flights[Counter.SCALAR]

    def merge(self, other: Queues, others_waves: Array) -> None:
        """Take in waves that came by another path. Waits count from the young end, so that is where queues align."""
        for counter, flights in self.flights.items():
            pairs = zip_longest(reversed(flights), reversed(other.flights[counter]), fillvalue=_NOTHING)
            flights[:] = [mine if mine is theirs else _chosen(others_waves, theirs, mine) for mine, theirs in pairs][
                ::-1
            ]
        self.pending |= other.pending

    def obstacle(self, reads: int, writes: int, counter: Counter | None, running: Array | None) -> Obstacle | None:
        """What stands in an instruction's way. A load may overwrite one that completes before it."""
        counter = Counter.VM if counter is Counter.FLAT else counter
        for queue, flights in self.flights.items():
            touched = reads if queue is counter and queue in IN_ORDER else reads | writes
            for younger, flight in enumerate(reversed(flights)):
                for instruction, results, issuers in flight.loads:
                    if (clash := results & touched) and ((waves := both(issuers, running)) is None or some(waves)):
                        field = IN_ORDER.get(queue, "lgkmcnt")
                        limit = min(younger, NO_WAIT[field] - 1) if self._counts_in_order(queue) else 0
                        return Obstacle(lowest_bit(clash), waves, instruction, f"{field}({limit})")
        return None


def _chosen(waves: Array, first: Flight, second: Flight) -> Flight:
    """The first flight for some waves, and the second for the rest."""
    loads = [load._replace(waves=both(load.waves, waves)) for load in first.loads]
    loads += [load._replace(waves=both(load.waves, ~waves)) for load in second.loads]
    return _together(np.where(waves, first.time, second.time), loads)


def _together(time: int | Array, every_load: Iterable[Load]) -> Flight:
    """An instruction is listed once, so that a loop cannot make the list grow."""
    loads: dict[Instruction, Load] = {}
    for load in every_load:
        twin = loads.setdefault(load.instruction, load)
        waves = None if twin.waves is None or load.waves is None else twin.waves | load.waves
        loads[load.instruction] = load._replace(waves=waves)
    return Flight(time, tuple(loads.values()))


def advance(times: Array, time: int | Array, waves: Array | None) -> Array:
    """`times`, brought forward to `time` for the given waves."""
    later: Array = np.maximum(times, time)
    return later if waves is None else np.where(waves, later, times)


class Progress:
    """Times, for each wave of a batch: what was issued at or before them is complete."""

    def __init__(self) -> None:
        self.done = dict.fromkeys(IN_ORDER, NEVER)  # as the wave itself knows
        self.published = dict.fromkeys(IN_ORDER, NEVER)  # as the other waves of its workgroup know
        self.last_barrier = NEVER

    def pass_barrier(self, groups: Array | None, time: int) -> None:
        self.published = {counter: advance(self.published[counter], self.done[counter], groups) for counter in IN_ORDER}
        self.last_barrier = advance(self.last_barrier, time, groups)
