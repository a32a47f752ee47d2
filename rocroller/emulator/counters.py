"""The memory operations that waves have issued and not yet waited for.

The emulator moves data at issue. What it keeps here is when the kernel may rely on that: the queues of a set of waves
that run together, and for each wave the times up to which its operations are known to be complete."""

from __future__ import annotations

from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from rocroller.amdgpu.isa.rows import Counter
from rocroller.amdgpu.machine import NO_WAIT, Instruction
from rocroller.emulator.findings import Array
from rocroller.emulator.waves import uniform

NEVER = uniform(0, np.int64)  # the launch's clock starts at 1
IN_ORDER = {Counter.VM: "vmcnt", Counter.LDS: "lgkmcnt"}


class Flight(NamedTuple):
    """An operation in flight. Waves that came by different paths may each have another in this place of the queue."""

    time: int | Array
    results: int  # a mask of registers
    loads: tuple[Instruction, ...]


_NOTHING = Flight(0, 0, ())


class Queues:
    def __init__(self) -> None:
        self.flights: dict[Counter, list[Flight]] = {Counter.VM: [], Counter.LDS: [], Counter.SCALAR: []}
        self.pending = 0  # the registers that some flight will write

    def copy(self) -> Queues:
        twin = Queues()
        twin.flights = {counter: flights.copy() for counter, flights in self.flights.items()}
        twin.pending = self.pending
        return twin

    def issue(self, counter: Counter, time: int, results: int, instruction: Instruction) -> None:
        flights = self.flights[counter]
        flights.append(Flight(time, results, (instruction,) if results else ()))
        self.pending |= results
        if len(flights) > NO_WAIT["vmcnt"] + 1:  # no wait can tell the oldest two apart
            oldest, second = flights[:2]
            flights[:2] = [_either(second.time, oldest, second)]

    def retire(self, counter: Counter, limit: int) -> int | Array:
        """Leave `limit` operations in flight, and give the time of the last that is now complete."""
        flights = self.flights[counter]
        count = len(flights) - limit
        if count <= 0:
            return 0
        time = flights[count - 1].time
        del flights[:count]
        self.pending = 0
        for queue in self.flights.values():
            for flight in queue:
                self.pending |= flight.results
        return time

    def merge(self, other: Queues, others_waves: Array) -> None:
        """Take in waves that came by another path. Waits count from the young end, so that is where queues align."""
        for counter, flights in self.flights.items():
            pairs = zip_longest(reversed(flights), reversed(other.flights[counter]), fillvalue=_NOTHING)
            flights[:] = [
                mine if mine is theirs else _either(np.where(others_waves, theirs.time, mine.time), mine, theirs)
                for mine, theirs in pairs
            ][::-1]
        self.pending |= other.pending

    def obstacle(self, reads: int, writes: int, counter: Counter | None) -> tuple[int, Instruction, str] | None:
        """A register that an instruction may not touch yet, the load that writes it, and the wait that is missing."""
        counter = Counter.VM if counter is Counter.FLAT else counter
        for queue, flights in self.flights.items():
            touched = reads if queue is counter and queue in IN_ORDER else reads | writes
            for younger, flight in enumerate(reversed(flights)):
                if clash := flight.results & touched:
                    number = (clash & -clash).bit_length() - 1
                    load = next(load for load in flight.loads if _writes(load, number))
                    field = IN_ORDER.get(queue, "lgkmcnt")
                    limit = min(younger, NO_WAIT[field] - 1) if queue in IN_ORDER else 0
                    return number, load, f"{field}({limit})"
        return None


def _either(time: int | Array, first: Flight, second: Flight) -> Flight:
    return Flight(time, first.results | second.results, tuple(dict.fromkeys(first.loads + second.loads)))


def _writes(load: Instruction, number: int) -> bool:
    return any(load.operands[position].mask >> number & 1 for position in load.row.writes)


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
