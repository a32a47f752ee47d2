"""What the waves of some workgroups executed, reduced to what their timing depends on."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rocroller.amdgpu import costs
from rocroller.amdgpu.isa.rows import Unit
from rocroller.amdgpu.machine import Instruction
from rocroller.amdgpu.targets import WAVE
from rocroller.amdgpu.timing.chips import CHIPS
from rocroller.amdgpu.timing.lds import Access, BankMap, bank_map

Integers = NDArray[np.integer[Any]]
_SECTORS_BETWEEN_MERGES = 1 << 22

# How the compute unit treats an operation.
VALU, MATRIX, SCALAR, SCALAR_LOAD, LDS, VECTOR_MEMORY, WAIT, BARRIER, PRIORITY, BRANCH, IDLE = range(11)
_BY_UNIT = {
    Unit.VALU: VALU,
    Unit.MATRIX: MATRIX,
    Unit.SALU: SCALAR,
    Unit.SMEM: SCALAR_LOAD,
    Unit.LDS: LDS,
    Unit.VMEM: VECTOR_MEMORY,
    Unit.BRANCH: BRANCH,
}
_BY_NAME = {"s_waitcnt": WAIT, "s_barrier": BARRIER, "s_setprio": PRIORITY}


class Operation(NamedTuple):
    """`first` and `second` depend on the kind:

    VALU, MATRIX      cycles of the vector unit; cycles of the matrix unit
    LDS               cycles of the bus; cycles of the banks
    VECTOR_MEMORY     sectors of the lines that it touches; cycles of the LDS banks, for a load to LDS
    WAIT              the limits of vmcnt and lgkmcnt
    PRIORITY          the priority
    """

    kind: int
    issue: int
    first: int
    second: int
    data_dwords: int  # that each lane sends
    conflicts: int  # cycles of the banks beyond the fewest possible
    address: int


def _operation(instruction: Instruction) -> Operation:
    """As far as the instruction alone decides."""
    row = instruction.row
    kind = _BY_UNIT.get(row.unit, _BY_NAME.get(row.name, IDLE))
    first = second = 0
    if kind in (VALU, MATRIX):
        first = costs.vector_cycles(instruction)
        second = costs.pipe_cycles(instruction) if kind == MATRIX or costs.excludes_mfma(row) else 0
    elif kind == LDS:
        first = costs.pipe_cycles(instruction)
    elif kind == VECTOR_MEMORY and "to_lds" in row.traits:
        second = WAVE * max(costs.access_bytes(row), 4) // costs.LDS_READ_BYTES
    elif kind == WAIT:
        first, second = instruction.modifier("vmcnt"), instruction.modifier("lgkmcnt")
    elif kind == PRIORITY:
        first = instruction.operands[0] & 3
    data_dwords = costs.lds_data_dwords(row) if kind in (LDS, VECTOR_MEMORY) else 0
    return Operation(kind, costs.issue_cycles(instruction), first, second, data_dwords, 0, instruction.address)


@dataclass(frozen=True, eq=False)
class Work:
    """One workgroup. `loaded` and `stored` are the distinct sectors of memory that it touches, by number."""

    operations: Sequence[Operation]  # shared by the workgroups of a recording
    waves: list[Integers]  # what each wave executed, as positions in `operations`
    sectors: int  # that it asks of the L1, repeats included
    loaded: Integers
    stored: Integers

    @property
    def length(self) -> int:
        return sum(map(len, self.waves))

    @cached_property
    def programs(self) -> list[list[Operation]]:
        return [[self.operations[n] for n in wave.tolist()] for wave in self.waves]


class _Sectors:
    """A set of sectors for each workgroup."""

    def __init__(self, groups: int) -> None:
        self._groups = groups
        self._keys: list[Integers] = [np.zeros(0, np.int64)]
        self._fresh = 0

    def add(self, sectors: Integers, chosen: NDArray[np.bool_]) -> None:
        self._keys.append((sectors * self._groups + np.arange(self._groups)[:, None, None])[chosen])
        self._fresh += len(self._keys[-1])
        if self._fresh > max(len(self._keys[0]), _SECTORS_BETWEEN_MERGES):
            self._merge()

    def _merge(self) -> None:
        keys = np.sort(np.concatenate(self._keys))
        self._keys, self._fresh = [keys[np.diff(keys, prepend=-1) > 0]], 0

    def by_group(self) -> list[Integers]:
        self._merge()
        sectors, groups = np.divmod(self._keys[0], self._groups)
        return [sectors[groups == group] for group in range(self._groups)]


class Recorder:
    """Notes the instructions of some workgroups whose waves take them together, and then makes a `Work` of each.

    Arrays lie over (workgroup, wave, lane), and may have length 1 along any axis on which they do not vary."""

    def __init__(self, groups: int, waves: int) -> None:
        self.bank_maps: dict[int, BankMap] = {}  # the worst of each LDS instruction, by its address
        self._shape = groups, waves
        self._numbers: dict[Operation, int] = {}
        self._plain = cache(_operation)
        # A variant is an instruction with one pattern of costs. It has the number of an operation for each wave.
        self._variants: list[Integers] = []
        self._variant_of: dict[Hashable, int] = {}
        self._steps: list[int] = []  # the variants, in the order that they ran
        self._turns: list[tuple[int, Any]] = [(0, True)]  # from each of these steps on, the waves that ran
        self._loaded, self._stored = _Sectors(groups), _Sectors(groups)
        self._waiting_loops: set[tuple[int, int]] = set()

    def __len__(self) -> int:
        return len(self._steps)

    def executions(self) -> int:
        """Of instructions, by all the waves."""
        turns = pairwise([*self._turns, (len(self._steps), True)])
        return sum((end - start) * int(np.broadcast_to(waves, self._shape).sum()) for (start, waves), (end, _) in turns)

    def select(self, waves: NDArray[np.bool_] | None) -> None:
        """The waves that take the next instructions: None for all."""
        self._turns.append((len(self._steps), True if waves is None else waves[:, :, 0]))

    def add_waiting_loop(self, head: int, latch: int) -> None:
        """The trips of this loop only show the order in which the waves were run, so one stands for them all."""
        self._waiting_loops.add((head, latch))

    def plain(self, instruction: Instruction) -> None:
        if instruction not in self._variant_of:
            self._add_variant(instruction, np.zeros(1, int), lambda _: self._plain(instruction))
        self._steps.append(self._variant_of[instruction])

    def lds(self, instruction: Instruction, accesses: Sequence[Access]) -> None:
        key = instruction, *((part.shape, hash(part.tobytes())) for access in accesses for part in access)
        if key not in self._variant_of:
            plain, banks = self._plain(instruction), bank_map(instruction.row, accesses)
            cycles, phases = banks.cycles, len(banks.lanes)
            self._add_variant(key, cycles, lambda cycles: plain._replace(second=cycles, conflicts=cycles - phases))
            worst, before = np.unravel_index(cycles.argmax(), cycles.shape), self.bank_maps.get(instruction.address)
            if before is None or cycles[worst] > before.cycles:
                self.bank_maps[instruction.address] = banks.of_wave(worst)
        self._steps.append(self._variant_of[key])

    def memory(self, instruction: Instruction, accesses: Sequence[Access], size: int) -> None:
        """Each lane of each access moves `size` bytes."""
        firsts = [np.where(active, at // costs.SECTOR, -1) for at, active in accesses]
        lasts = [
            np.where(active, (at + size - 1) // costs.SECTOR, -1)
            for at, active in accesses
            if (at & costs.SECTOR - 1).max() + size > costs.SECTOR
        ]
        sectors = np.concatenate([np.broadcast_to(each, (*self._shape, WAVE)) for each in firsts + lasts], axis=2)
        sectors.sort()
        distinct = np.diff(sectors, prepend=-1) > 0
        for touched, trait in (self._loaded, "load"), (self._stored, "store"):
            if trait in instruction.row.traits:
                touched.add(sectors, distinct)
        in_a_line = CHIPS[instruction.row.processor].line // costs.SECTOR
        lines = np.count_nonzero(np.diff(sectors // in_a_line, prepend=-1), axis=2)
        self._through_l1(instruction, lines * in_a_line)

    def scratch(self, instruction: Instruction) -> None:
        """The hardware interleaves the lanes' scratch, so an access is taken to be contiguous and to stay in the L1."""
        self._through_l1(instruction, np.array([costs.pipe_cycles(instruction)]))

    def _through_l1(self, instruction: Instruction, sectors: Integers) -> None:
        key = instruction, sectors.tobytes()
        if key not in self._variant_of:
            self._add_variant(key, sectors, lambda count: self._plain(instruction)._replace(first=count))
        self._steps.append(self._variant_of[key])

    def _number(self, operation: Operation) -> int:
        return self._numbers.setdefault(operation, len(self._numbers))

    def _add_variant(self, key: Hashable, figures: Integers, operation_of: Callable[[int], Operation]) -> None:
        numbers = {figure: self._number(operation_of(figure)) for figure in set(figures.ravel().tolist())}
        variant = np.empty(self._shape, np.int32)
        for figure, number in numbers.items():
            np.copyto(variant, number, where=figures == figure)
        self._variant_of[key] = len(self._variants)
        self._variants.append(variant)

    def works(self) -> list[Work]:
        if_taken = np.array([self._number(_taken(operation)) for operation in list(self._numbers)])
        operations, variants, steps = list(self._numbers), np.stack(self._variants), np.array(self._steps)
        addresses = np.array([operation.address for operation in operations])
        sectors = np.array([operation.first * (operation.kind == VECTOR_MEMORY) for operation in operations])
        turn_lengths = np.diff([*(start for start, _ in self._turns), len(steps)])
        running = np.stack([np.broadcast_to(waves, self._shape) for _, waves in self._turns])

        def executed(group: int, wave: int) -> Integers:
            numbers: Integers = variants[:, group, wave][steps[np.repeat(running[:, group, wave], turn_lengths)]]
            numbers[:-1] = np.where(np.diff(addresses[numbers]) == 4, numbers[:-1], if_taken[numbers[:-1]])
            for head, latch in self._waiting_loops:
                numbers = numbers[_last_trips(addresses[numbers], head, latch)]
            return numbers

        works = []
        for group, (loaded, stored) in enumerate(zip(self._loaded.by_group(), self._stored.by_group(), strict=True)):
            waves = [executed(group, wave) for wave in range(self._shape[1])]
            works.append(Work(operations, waves, sum(int(sectors[wave].sum()) for wave in waves), loaded, stored))
        return works


def _taken(operation: Operation) -> Operation:
    return operation._replace(issue=costs.BRANCH_TAKEN) if operation.kind == BRANCH else operation


def _last_trips(addresses: Integers, head: int, latch: int) -> NDArray[np.bool_]:
    """Which of a wave's instructions remain when each stay in a loop is cut to its last trip."""
    outside = (addresses < head) | (addresses > latch)
    borders = np.flatnonzero(outside | (addresses == head))
    following = borders[np.minimum(np.searchsorted(borders, np.arange(len(addresses)), "right"), len(borders) - 1)]
    kept: NDArray[np.bool_] = outside | outside[following]
    return kept
