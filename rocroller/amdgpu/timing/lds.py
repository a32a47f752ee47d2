"""LDS: what the banks make of a wave's addresses, and the queues on the way to them.

The queues are those of rocRoller's model. The banks serve the groups of lanes that AMD documents, and broadcast."""

from __future__ import annotations

from collections import deque
from typing import Any, NamedTuple

from numpy.typing import NDArray

from rocroller.amdgpu import costs
from rocroller.amdgpu.isa.rows import Row
from rocroller.amdgpu.targets import TARGETS
from rocroller.ir.target import BankPhases

COMMAND_QUEUE = 8  # rocRoller
DATA_QUEUE = {"gfx90a": 16, "gfx942": 10, "gfx950": 10}  # rocRoller


class BankMap(NamedTuple):
    """For each phase of an access and each bank, the lanes that ask it for something; lanes that share a dword are in
    one list. A phase takes as many cycles as its busiest bank has lists."""

    phases: list[list[list[list[int]]]]

    @property
    def cycles(self) -> int:
        return sum(max(1, *map(len, banks)) for banks in self.phases)

    @property
    def conflicts(self) -> int:
        return self.cycles - len(self.phases)


def _phases(row: Row) -> BankPhases:
    size, target = max(costs.access_bytes(row), 4), TARGETS[row.processor]
    if "store" in row.traits:
        return target.write_phases[16 if size == 12 else size]
    # Three dwords are read as gfx942 reads four, on every processor.
    return TARGETS["gfx942"].read_phases[16] if size == 12 else target.read_phases[size]


def bank_map(row: Row, accesses: list[tuple[NDArray[Any], NDArray[Any]]]) -> BankMap:
    """`accesses` has each lane's byte address and whether it is active: twice for ds_read2 and ds_write2."""
    phases, dwords = _phases(row), max(costs.access_bytes(row) // 4, 1)
    shares = "atomic" not in row.traits
    found = []
    for addresses, active in accesses:
        first_dwords, is_active = (addresses // 4).tolist(), active.tolist()
        for group in phases.groups:
            banks: list[dict[int, list[int]]] = [{} for _ in range(phases.banks)]
            for lane in group:
                for dword in range(first_dwords[lane], first_dwords[lane] + dwords) if is_active[lane] else ():
                    banks[dword % phases.banks].setdefault(dword if shares else lane, []).append(lane)
            found.append([list(bank.values()) for bank in banks])
    return BankMap(found)


class Banks:
    """Shared by both ports. They work whenever anything waits, so only the backlog matters."""

    __slots__ = ("busy", "free")

    def __init__(self) -> None:
        self.free = self.busy = 0

    def serve(self, now: int, cycles: int) -> int:
        self.free = max(self.free, now) + cycles
        self.busy += cycles
        return self.free


class Port:
    """The path from a pair of SIMDs to the banks. Its queues hold the times at which their entries leave."""

    __slots__ = ("banks", "busy", "commands", "data", "data_places", "issue_free")

    def __init__(self, banks: Banks, processor: str) -> None:
        self.banks = banks
        self.data_places = DATA_QUEUE[processor]
        self.commands = deque([0] * COMMAND_QUEUE, COMMAND_QUEUE)
        self.data = deque([0] * self.data_places, self.data_places)
        self.issue_free = self.busy = 0

    def has_room_at(self, data_dwords: int) -> int:
        """An instruction takes a place for its command, one for its addresses and one for each dword of data."""
        return max(self.commands[0], self.data[data_dwords])

    def accept(self, now: int, data_dwords: int, bus_cycles: int, bank_cycles: int) -> int:
        """Queue an instruction whose issue ends now. Returns when its counter drops."""
        cycles = max(bus_cycles, bank_cycles)
        done = max(max(self.commands[-1], now) + cycles, self.banks.serve(now, bank_cycles))
        self.commands.append(done)
        if data_dwords:
            ahead = max(self.data[-1], now)
            self.data.extend([ahead] + [ahead + cycles] * data_dwords)
        else:
            self.data.append(done)
        self.issue_free = now
        self.busy += bus_cycles
        return done + costs.LDS_ROUND_TRIP
