"""What an instruction costs, in cycles. The scheduler and the cycle model both read these figures.

They depend on an instruction's row and modifiers alone, so its operands may still be virtual. The sources:

    guide       AMD's CDNA3 and CDNA4 instruction set guides
    calculator  AMD's Matrix Instruction Calculator
    LLVM        the scheduling models of gfx90a, gfx942 and gfx950 (SISchedule.td), whose unit is four cycles
    rocRoller   its LDS model, which AMD fitted to gfx950 profiler traces
    assumed     a round figure that no measurement of ours supports
"""

from __future__ import annotations

from functools import cache

from rocroller.amdgpu.isa.rows import Row, Unit
from rocroller.amdgpu.machine import Instruction

ISSUE = 4  # guide: a SIMD of 16 lanes takes a wave's instruction in four cycles
BRANCH_TAKEN = 16  # assumed: refilling the instruction buffer
TRANSCENDENTAL = 16  # LLVM: quarter rate
LDS_ROUND_TRIP = 40  # rocRoller
LDS_BYTES_PER_CYCLE = 128  # guide: 32 banks of 4 bytes; gfx950 doubles it for wide reads
SCALAR_LOAD_LATENCY = 80  # assumed: a scalar cache hit, with an allowance for the first miss
VECTOR_MEMORY_LATENCY = 500  # assumed: between an L2 hit and HBM, on a busy chip
L1_BYTES_PER_CYCLE = 64  # AMD's CDNA2 white paper: the vector L1 of a compute unit
ADDRESS_CYCLES = 4  # ROCm Compute Profiler's manual: the address unit takes 16 lanes a cycle, at best

_LOAD_TO_LDS_BYTES = {"byte": 1, "short": 2, "dword": 4, "dwordx3": 12, "dwordx4": 16}
_NARROW_BYTES = {"b8": 1, "b16": 2}


@cache
def access_bytes(row: Row) -> int:
    """The bytes that one lane moves at one address: 0 where the row touches no memory."""
    if "to_lds" in row.traits:
        return next(size for name, size in _LOAD_TO_LDS_BYTES.items() if row.mnemonic.endswith(name))
    if not row.traits & {"load", "store"}:
        return 0
    slot = next(slot for slot in row.slots if slot.field in ("dst", "data"))
    halved = ("two" in row.traits and slot.field == "dst") or ("cmpswap" in row.name and slot.field == "data")
    return _NARROW_BYTES.get(slot.type, 4 * slot.dwords) >> halved


def lane_bytes(row: Row) -> int:
    """The bytes that one lane moves in all."""
    return access_bytes(row) << ("two" in row.traits)


@cache
def _row_cycles(row: Row) -> tuple[int, int, int]:
    """Issue, pipe and latency."""
    wave_bytes = 64 * max(lane_bytes(row), 4)
    if row.unit is Unit.LDS:
        issue = ISSUE + ISSUE * sum(slot.dwords for slot in row.slots if slot.field in ("data", "data1"))  # rocRoller
        pipe = wave_bytes // LDS_BYTES_PER_CYCLE
        return issue, pipe, issue + LDS_ROUND_TRIP + pipe
    if row.unit is Unit.VMEM:
        pipe = max(ADDRESS_CYCLES, wave_bytes // L1_BYTES_PER_CYCLE)
        return ISSUE, pipe, VECTOR_MEMORY_LATENCY + pipe
    if row.unit is Unit.SMEM:
        return ISSUE, ISSUE, SCALAR_LOAD_LATENCY
    if "trans" in row.traits:
        return TRANSCENDENTAL, TRANSCENDENTAL, TRANSCENDENTAL
    cycles = ISSUE * max([1, *(slot.dwords // 2 for slot in row.slots if row.unit is Unit.VALU)])  # assumed
    return cycles, cycles, cycles


def issue_cycles(instruction: Instruction) -> int:
    """Until the same wave can issue its next instruction."""
    if instruction.row.name == "s_nop":
        return int(ISSUE * (instruction.operands[0] % 16 + 1))
    return _row_cycles(instruction.row)[0]


def pipe_cycles(instruction: Instruction) -> int:
    """How long it holds its unit, without bank conflicts or cache misses."""
    return ISSUE * instruction.passes or _row_cycles(instruction.row)[1]


def latency(instruction: Instruction) -> int:
    """From its issue until any instruction can use its result. An MFMA that only accumulates onto the result need wait
    no longer than `pipe_cycles`."""
    if instruction.row.matrix:
        return ISSUE * (instruction.passes + 4)  # guide: its passes, and the wait states beyond them
    return _row_cycles(instruction.row)[2]
