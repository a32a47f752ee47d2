"""What the waves of one workgroup executed, reduced to what their timing depends on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rocroller.amdgpu import costs
from rocroller.amdgpu.isa.rows import Unit
from rocroller.amdgpu.machine import Instruction
from rocroller.amdgpu.timing.lds import BankMap, bank_map

Accesses = list[tuple[NDArray[Any], NDArray[Any]]]  # each lane's byte address, and whether it takes part
WaveTrace = Sequence[tuple[Instruction, Accesses]]

# How the compute unit treats an operation.
VALU, MATRIX, SCALAR, SCALAR_LOAD, LDS, VECTOR_MEMORY, WAIT, BARRIER, PRIORITY, IDLE = range(10)
_BY_UNIT = {Unit.VALU: VALU, Unit.MATRIX: MATRIX, Unit.SALU: SCALAR, Unit.SMEM: SCALAR_LOAD, Unit.LDS: LDS}
_BY_NAME = {"s_waitcnt": WAIT, "s_barrier": BARRIER, "s_setprio": PRIORITY}


class Operation(NamedTuple):
    """`first` and `second` depend on the kind:

    VALU, MATRIX      cycles of the vector unit; cycles of the matrix unit
    LDS               cycles of the bus; cycles of the banks
    VECTOR_MEMORY     sectors touched; cycles of the LDS banks, for a load to LDS
    WAIT              the limits of vmcnt and lgkmcnt
    PRIORITY          the priority
    """

    kind: int
    issue: int
    first: int
    second: int
    data_dwords: int  # that it sends to LDS
    conflicts: int  # cycles of the banks beyond the fewest possible
    address: int


def _operation(instruction: Instruction) -> Operation:
    """As far as the instruction alone decides."""
    row = instruction.row
    kind = VECTOR_MEMORY if row.unit is Unit.VMEM else _BY_UNIT.get(row.unit, _BY_NAME.get(row.name, IDLE))
    first = second = 0
    if kind in (VALU, MATRIX):
        first = costs.vector_cycles(instruction)
        second = costs.pipe_cycles(instruction) if kind == MATRIX or costs.excludes_mfma(row) else 0
    elif kind == LDS:
        first = costs.pipe_cycles(instruction)
    elif kind == VECTOR_MEMORY and "to_lds" in row.traits:
        second = 64 * max(costs.access_bytes(row), 4) // costs.LDS_READ_BYTES
    elif kind == WAIT:
        first, second = instruction.modifier("vmcnt"), instruction.modifier("lgkmcnt")
    elif kind == PRIORITY:
        first = instruction.operands[0] & 3
    data_dwords = costs.lds_data_dwords(row) if kind == LDS else 0
    return Operation(kind, costs.issue_cycles(instruction), first, second, data_dwords, 0, instruction.address)


class Work:
    """One workgroup. `loaded` and `stored` are the distinct sectors of memory that it touches, by number."""

    def __init__(self, traces: Sequence[WaveTrace]) -> None:
        self.worst_bank_maps: dict[int, BankMap] = {}  # by the instruction's address
        self._plain: dict[Instruction, Operation] = {}
        self._patterns: dict[tuple[object, ...], tuple[Operation, NDArray[np.int64]]] = {}
        self._touched: tuple[list[NDArray[np.int64]], list[NDArray[np.int64]]] = [], []
        self.waves = [self._reduce(trace) for trace in traces]
        self.loaded, self.stored = (np.unique(np.concatenate([_NO_SECTORS, *parts])) for parts in self._touched)
        self.sectors = sum(op.first for wave in self.waves for op in wave if op.kind == VECTOR_MEMORY)
        self.length = sum(map(len, self.waves))

    def _reduce(self, trace: WaveTrace) -> list[Operation]:
        operations: list[Operation] = []
        branch = None
        for instruction, accesses in trace:
            if branch is not None and instruction.address != branch.address + 4:
                operations[-1] = branch._replace(issue=costs.BRANCH_TAKEN)
            operation = self._plain.get(instruction) or self._plain.setdefault(instruction, _operation(instruction))
            if accesses and operation.kind == LDS:
                operation = self._in_lds(instruction, operation, accesses)
            elif accesses and operation.kind == VECTOR_MEMORY:
                operation = self._in_memory(instruction, operation, *accesses[0])
            operations.append(operation)
            branch = operation if instruction.row.unit is Unit.BRANCH else None
        return operations

    def _in_lds(self, instruction: Instruction, plain: Operation, accesses: Accesses) -> Operation:
        key = instruction, *(part.tobytes() for access in accesses for part in access)
        if key not in self._patterns:
            banks = bank_map(instruction.row, accesses)
            worst = self.worst_bank_maps.get(plain.address)
            if worst is None or banks.conflicts > worst.conflicts:
                self.worst_bank_maps[plain.address] = banks
            self._patterns[key] = plain._replace(second=banks.cycles, conflicts=banks.conflicts), _NO_SECTORS
        return self._patterns[key][0]

    def _in_memory(
        self, instruction: Instruction, plain: Operation, at: NDArray[Any], active: NDArray[Any]
    ) -> Operation:
        """A loop's accesses differ mostly by a whole number of sectors, so each pattern is worked out once."""
        row, addresses = instruction.row, at[active].astype(np.int64)
        if not len(addresses):
            return plain
        origin = int(addresses[0]) // costs.SECTOR
        addresses -= origin * costs.SECTOR
        key = instruction, addresses.tobytes()
        if key not in self._patterns:
            ends = addresses + costs.access_bytes(row) - 1
            sectors = np.union1d(addresses // costs.SECTOR, ends // costs.SECTOR)
            self._patterns[key] = plain._replace(first=len(sectors)), sectors
        operation, sectors = self._patterns[key]
        for parts, trait in zip(self._touched, ("load", "store"), strict=True):
            if trait in row.traits:
                parts.append(sectors + origin)
        return operation


_NO_SECTORS = np.zeros(0, np.int64)
