"""A whole launch, from a few traced workgroups and one simulated compute unit."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rocroller.amdgpu import costs
from rocroller.amdgpu.machine import Code, Instruction, Kernel
from rocroller.amdgpu.targets import TARGETS
from rocroller.amdgpu.timing.chips import CHIPS, Occupancy
from rocroller.amdgpu.timing.compute_unit import CAUSES, WAITS, ComputeUnit, Wave
from rocroller.amdgpu.timing.lds import BankMap
from rocroller.amdgpu.timing.work import MATRIX, Integers, Work

_OPERATIONS_SIMULATED = 100_000  # or as many as the fewest workgroups that will do have
_SATURATED = 0.6  # a unit busier than this is named as the bound; below it, latency is


class Timeline(NamedTuple):
    """One simulated wave. Each array has an item for each instruction that it executed."""

    workgroup: int
    wave: int  # of the workgroup
    simd: int
    addresses: Integers
    starts: Integers
    issue: Integers  # cycles
    stalls: Integers  # cycles lost just before the start
    causes: Integers  # of the stalls, as positions in CAUSES
    matrix: Integers  # cycles of the matrix unit
    conflicts: Integers


class Traffic(NamedTuple):
    """Bytes, for the whole launch, in whole lines at the L1 and whole sectors beyond it."""

    l1: int  # all that waves ask for
    l2: int  # each workgroup fetches a sector once
    memory: int  # the launch fetches a sector once


class InstructionProfile(NamedTuple):
    """Means over the simulated waves."""

    instruction: Instruction
    executions: float
    issue: float
    stalls: float
    cause: str  # of most of the stalls
    conflicts: float


@dataclass(frozen=True, eq=False)
class Sample:
    """A launch, and what a few of its workgroups did."""

    kernel: Kernel
    code: Code  # with the functions that it called, in the order of their addresses
    processor: str
    workgroups: int
    workgroup_size: int
    lds_bytes: int
    occupancy: Occupancy
    works: Sequence[Work]
    mean_length: float  # of all the launch's workgroups, in instructions
    bank_maps: dict[int, BankMap]  # each LDS instruction's worst, by its address
    arrays: Sequence[tuple[int, int]]  # the extents of the memory that they may touch
    skipped_waits: bool  # a workgroup waited for one that was not traced, and was let through
    follows_blanks: bool  # an address or a branch may depend on an array whose contents were not given


@dataclass(frozen=True, eq=False)
class KernelProfile(Sample):
    """The model's account of one launch of one kernel. Every figure is modelled, none measured."""

    cycles: int  # from the first workgroup's start to the last one's end
    matrix_utilization: float  # in the hot loop, or in the whole kernel if no loop has an MFMA
    hot_loop: tuple[int, int] | None  # the addresses of its first and last instructions
    bank_conflicts: int  # cycles of LDS lost on the busiest compute unit
    stalls: dict[str, float]  # the share of the waves' time lost to each cause
    utilization: dict[str, float]  # the share of the launch for which each resource is busy
    traffic: Traffic
    instructions: list[InstructionProfile]
    timelines: list[Timeline]

    @property
    def bound(self) -> str:
        """The resource that limits the launch, or the stall that does if none is near its limit."""
        busiest = max(self.utilization, key=self.utilization.__getitem__)
        if self.utilization[busiest] >= _SATURATED:
            return busiest
        waits = {cause: self.stalls[cause] for cause in WAITS}
        return f"latency ({max(waits, key=waits.__getitem__)})" if sum(waits.values()) > 0.5 else "instruction issue"


def _traffic(works: Sequence[Work], workgroups: int, arrays: Sequence[tuple[int, int]]) -> Traffic:
    """The caches are taken to be perfect, so an array is read at most once and written at most once."""
    scale = costs.SECTOR * workgroups / len(works)
    l2 = memory = 0.0
    for sectors in (np.concatenate([getattr(work, name) for work in works]) for name in ("loaded", "stored")):
        l2 += len(sectors) * scale
        memory += len(sectors) * scale
        for start, end in arrays:
            first, last = start // costs.SECTOR, (end - 1) // costs.SECTOR
            asked = np.count_nonzero((sectors >= first) & (sectors <= last)) * scale
            memory -= max(asked - (last - first + 1) * costs.SECTOR, 0)
    return Traffic(round(sum(work.sectors for work in works) * scale), round(l2), round(memory))


def _timeline(wave: Wave, queue: Sequence[Work], operations: Integers) -> Timeline:
    """`operations` has a row for each field of an `Operation`."""
    group, number = divmod(wave.number, len(queue[0].waves))
    kinds, issue, _, second, _, conflicts, addresses = operations[:, queue[group].waves[number]]
    starts = np.array(wave.starts)
    stalls = starts - np.append(wave.born, (starts + issue)[:-1])
    matrix = second * (kinds == MATRIX)
    return Timeline(
        group, number, wave.simd, addresses, starts, issue, stalls, np.array(wave.causes), matrix, conflicts
    )


def _hot_loop(code: Sequence[Instruction], timelines: Sequence[Timeline]) -> tuple[int, int] | None:
    """The loop with the most matrix work of its own, apart from the loops within it; failing that, the most time."""
    branches = [instruction.address for instruction in code if "branch" in instruction.row.traits]
    latches: dict[int, int] = {}
    for timeline in timelines:
        at = timeline.addresses
        backward = (at[1:] <= at[:-1]) & np.isin(at[:-1], branches)
        ends = at[np.flatnonzero(np.diff(backward, prepend=False, append=False))]  # a long way back takes several hops
        for latch, head in set(map(tuple, ends.reshape(-1, 2).tolist())):
            if np.count_nonzero(at == head) > 1:
                latches[head] = max(latch, latches.get(head, 0))
    addresses, matrix, time = (
        np.concatenate(parts)
        for parts in zip(*((line.addresses, line.matrix, line.issue + line.stalls) for line in timelines), strict=True)
    )
    unclaimed = np.ones(len(addresses), bool)
    weights = {}
    for head, latch in sorted(latches.items(), key=lambda loop: loop[1] - loop[0]):
        own = unclaimed & (addresses >= head) & (addresses <= latch)
        weights[head, latch] = int(matrix[own].sum()), int(time[own].sum())
        unclaimed &= ~own
    hottest = max(weights, key=weights.__getitem__, default=None)
    return None if hottest and not weights[hottest][0] and matrix.any() else hottest


def _matrix_utilization(timelines: Sequence[Timeline], loop: tuple[int, int] | None, until: int) -> float:
    """Of the time before `until` for which SIMDs had a wave in the loop, the share that their matrix units worked."""
    head, latch = loop or (-math.inf, math.inf)
    busy = elapsed = 0.0
    for simd in {line.simd for line in timelines}:
        columns = [[t.starts, t.stalls, t.issue, t.matrix, t.addresses] for t in timelines if t.simd == simd]
        starts, stalls, issue, matrix, addresses = np.concatenate(columns, axis=1)
        inside = (addresses >= head) & (addresses <= latch) & (starts < until)
        order = np.argsort((starts - stalls)[inside])
        begins, ends = (starts - stalls)[inside][order], (starts + np.maximum(issue, matrix))[inside][order]
        ends = np.maximum.accumulate(ends)
        begins[1:] = np.maximum(begins[1:], ends[:-1])  # so that no spans overlap
        elapsed += (ends - begins).sum()
        if matrix.any():
            borders = np.sort(np.append(starts[matrix > 0], (starts + matrix)[matrix > 0]))
            worked = np.cumsum(np.diff(borders, prepend=0) * (np.arange(len(borders)) % 2))
            busy += (np.interp(ends, borders, worked) - np.interp(begins, borders, worked)).sum()
    return float(busy / max(elapsed, 1))


def _by_instruction(
    code: Sequence[Instruction], timelines: Sequence[Timeline]
) -> tuple[list[InstructionProfile], dict[str, float]]:
    """With the share of the waves' time that each cause of stalls takes."""
    size, addresses = len(code), np.array([instruction.address for instruction in code])
    totals, stalls = np.zeros((3, size)), np.zeros((size, len(CAUSES)))
    for line in timelines:
        places = np.searchsorted(addresses, line.addresses)
        totals += [np.bincount(places, weights, size) for weights in (None, line.issue, line.conflicts)]
        stalls += np.bincount(places * len(CAUSES) + line.causes, line.stalls, stalls.size).reshape(stalls.shape)
    shares = dict(zip(CAUSES, (stalls.sum(axis=0) / (stalls.sum() + totals[1].sum())).tolist(), strict=True))
    profiles = []
    for instruction, total, lost in zip(code, totals.T / len(timelines), stalls / len(timelines), strict=True):
        executions, issue, conflicts = total.tolist()
        cause = CAUSES[lost.argmax()] if lost.any() else ""
        profiles.append(InstructionProfile(instruction, executions, issue, float(lost.sum()), cause, conflicts))
    return profiles, shares


def _queue(works: Sequence[Work], share: int, resident: int) -> list[Work]:
    """As many of a compute unit's workgroups as are affordable, with the last round as full as the real last.

    They are spread evenly over the samples from the longest down, so one alone is the longest, and keep their order."""
    ranked = sorted(range(len(works)), key=lambda n: (-works[n].length, -works[n].sectors))
    longest, shortest = works[ranked[0]].length, works[ranked[-1]].length
    rounds = 3 if longest > 2 * shortest else 1  # in one round of unequal workgroups, the longest would run alone
    wanted = max(_OPERATIONS_SIMULATED // longest, rounds * resident)
    count = min(share, wanted + (share - wanted) % resident)
    margin = max(0.5 - len(works) / count / 2, 0)  # where samples repeat, those at the ends repeat as often
    ranks = np.linspace(-margin, len(works) - 1 + margin, count).round().astype(int)
    return [works[n] for n in sorted(ranked[rank] for rank in ranks)]


def model_launch(sample: Sample) -> KernelProfile:
    """The compute unit with the most workgroups decides.

    A long launch is simulated in part, and the rest goes at the pace that the unit kept while it was full."""
    works, workgroups = sample.works, sample.workgroups
    chip, units = CHIPS[sample.processor], TARGETS[sample.processor].compute_units
    share = -(-workgroups // units)
    traffic = _traffic(works, workgroups, sample.arrays)
    # What a sector asked of the L1 costs on average beyond it, in this compute unit's part of each bandwidth.
    l2_cycles = traffic.l2 / chip.l2_bandwidth
    memory_cycles = traffic.memory / chip.memory_bandwidth * workgroups / share
    sector_cycles = max(l2_cycles, memory_cycles) * costs.SECTOR / max(traffic.l1, 1)

    resident = sample.occupancy.workgroups
    queue, operations = _queue(works, share, resident), np.array(works[0].operations, np.int64).T
    unit = ComputeUnit(sample.processor, queue, resident, sector_cycles, traffic.l2 / max(traffic.l1, 1))
    timelines = [_timeline(wave, queue, operations) for wave in unit.waves]
    simulated = sum(len(line.starts) for line in timelines)
    is_complete = len(queue) == share
    scale = 1 if is_complete else max(share * sample.mean_length / simulated, 1)
    busy = {
        "matrix units": scale * max(simd.matrix_busy for simd in unit.simds),
        "vector units": scale * max(simd.vector_busy for simd in unit.simds),
        "LDS": scale * max(unit.banks.busy, *(port.busy for port in unit.ports)),
        "L1 cache": scale * unit.l1_busy,
        "loads in flight": scale * unit.in_flight_busy,
        "L2 bandwidth": l2_cycles * share / workgroups,
        "memory bandwidth": traffic.memory / chip.memory_bandwidth,
    }
    pace = unit.full_until / sum(int(np.searchsorted(line.starts, unit.full_until)) for line in timelines)
    cycles = math.ceil(max(unit.cycles + (scale - 1) * simulated * pace, *busy.values()))
    code = [item for item in sample.code if isinstance(item, Instruction)]
    hot_loop = _hot_loop(code, timelines)
    instructions, stalls = _by_instruction(code, timelines)
    return KernelProfile(
        **vars(sample),
        cycles=cycles,
        matrix_utilization=_matrix_utilization(timelines, hot_loop, unit.cycles if is_complete else unit.full_until),
        hot_loop=hot_loop,
        bank_conflicts=round(sum(int(line.conflicts.sum()) for line in timelines) * scale),
        stalls=stalls,
        utilization={name: time / cycles for name, time in busy.items()},
        traffic=traffic,
        instructions=instructions,
        timelines=timelines,
    )
