"""LDS: what the banks make of a wave's addresses, and the queues on the way to them.

The queues are those of rocRoller's model. The banks serve the groups of lanes that AMD documents, and broadcast."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rocroller.amdgpu import costs
from rocroller.amdgpu.isa.rows import Row
from rocroller.amdgpu.targets import PAIRED_FOURS, TARGETS
from rocroller.amdgpu.timing.chips import CHIPS
from rocroller.ir.target import BankPhases

COMMAND_QUEUE = 8  # rocRoller: the instructions that may wait at a port


class Access(NamedTuple):
    """Each lane's byte address and whether it takes part. The last axis is the lane; any others are waves."""

    at: NDArray[Any]
    active: NDArray[Any]


class BankMap(NamedTuple):
    """What the banks make of an instruction. A phase takes as many cycles as its busiest bank has requests."""

    requests: NDArray[np.int64]  # over (..., phase, bank)
    lanes: NDArray[np.int64]  # over (phase, dword): the lane that wants each dword
    banks: NDArray[np.int64]  # over (..., phase, dword): the bank that has it, or -1 if the lane is idle
    misaligned: NDArray[np.int64]  # over (...): the lanes of misaligned accesses. Gluon: they go one at a time

    @property
    def cycles(self) -> Any:
        busiest = self.requests.max(axis=-1)
        total = np.maximum(busiest, 1).sum(axis=-1)
        return np.maximum(total, self.misaligned)

    @property
    def conflicts(self) -> Any:
        return self.cycles - len(self.lanes)

    def of_wave(self, wave: tuple[Any, ...]) -> BankMap:
        return BankMap(self.requests[wave], self.lanes, self.banks[wave], self.misaligned[wave])


def _phases(row: Row) -> BankPhases:
    size, target = max(costs.access_bytes(row), 4), TARGETS[row.processor]
    if "store" in row.traits:
        return target.write_phases[16 if size == 12 else size]
    return PAIRED_FOURS if size == 12 else target.read_phases[size]


def bank_map(row: Row, accesses: Sequence[Access]) -> BankMap:
    """ds_read2 and ds_write2 make two accesses. Lanes that want the same dword share a request, except in an atomic."""
    phases, size = _phases(row), costs.access_bytes(row)
    width = max(size // 4, 1)
    lanes = np.repeat(phases.groups, width, axis=1)
    within = np.arange(lanes.shape[1]) % width
    dwords = np.concatenate([np.where(on[..., lanes], at[..., lanes] // 4 + within, -1) for at, on in accesses], -2)
    asked = np.sort(dwords)
    counts = asked >= 0 if "atomic" in row.traits else np.diff(asked, prepend=-1) > 0
    origins = phases.banks * np.arange(asked[..., 0].size).reshape(*asked.shape[:-1], 1)
    requests = np.bincount((origins + asked % phases.banks)[counts], minlength=origins.size * phases.banks)
    banks = np.where(dwords < 0, -1, dwords % phases.banks)
    alignment = 16 if size == 12 else size
    misaligned = np.asarray(sum(((at % alignment != 0) & on).any(axis=-1) * on.sum(axis=-1) for at, on in accesses))
    return BankMap(requests.reshape(*asked.shape[:-1], -1), np.tile(lanes, (len(accesses), 1)), banks, misaligned)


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
        self.data_places = CHIPS[processor].lds_data_queue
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
