"""What an instruction costs, in cycles. The scheduler and the cycle model both read these figures.

They depend on an instruction's row and modifiers alone, so its operands may still be virtual. The sources:

    guide       AMD's CDNA3 and CDNA4 instruction set guides
    calculator  AMD's Matrix Instruction Calculator
    Gluon       AMD's gfx950 Gluon tutorials
    LLVM        its scheduling model for these processors, whose unit is four cycles
    rocRoller   its LDS model, which AMD fitted to gfx950 profiler traces
    assumed     a round figure that no measurement of ours supports
"""

from __future__ import annotations

from functools import cache

from rocroller.amdgpu.features import Feature
from rocroller.amdgpu.isa.rows import Row, Unit
from rocroller.amdgpu.machine import Instruction
from rocroller.amdgpu.targets import PROCESSORS, has

ISSUE = 4  # guide: a SIMD of 16 lanes takes a wave's instruction in four cycles
BRANCH_TAKEN = 16  # assumed: refilling the instruction buffer
F64_TRANSCENDENTAL = 16  # LLVM: quarter rate
LDS_ROUND_TRIP = 40  # rocRoller
LDS_READ_BYTES, LDS_WRITE_BYTES = 128, 64  # rocRoller: the most that one wave moves in a cycle
SCALAR_LOAD_LATENCY = 80  # assumed: a scalar cache hit, with an allowance for the first miss
VECTOR_MEMORY_LATENCY = 1000  # Gluon: a load's round trip in a large product on gfx950
SECTOR = 64  # assumed: the bytes of one aligned piece of memory, of which the vector L1 serves one in a cycle

_LOAD_TO_LDS_BYTES = {"byte": 1, "short": 2, "dword": 4, "dwordx3": 12, "dwordx4": 16}
_PACKED_F32 = ("v_pk_add_f32", "v_pk_mul_f32", "v_pk_fma_f32")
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


def lds_data_dwords(row: Row) -> int:
    """What each lane sends to LDS beside its address."""
    return sum(slot.dwords for slot in row.slots if slot.field in ("data", "data1"))


@cache
def _row_cycles(row: Row) -> tuple[int, int, int]:
    """Issue, pipe and latency."""
    wave_bytes = 64 * max(access_bytes(row), 4) << ("two" in row.traits)
    if row.unit is Unit.LDS:
        issue = ISSUE + ISSUE * lds_data_dwords(row)  # rocRoller
        pipe = max(ISSUE, wave_bytes // (LDS_WRITE_BYTES if "store" in row.traits else LDS_READ_BYTES))
        return issue, pipe, issue + LDS_ROUND_TRIP + pipe
    if row.unit is Unit.VMEM:
        return ISSUE, wave_bytes // SECTOR, VECTOR_MEMORY_LATENCY + wave_bytes // SECTOR
    if row.unit is Unit.SMEM:
        return ISSUE, ISSUE, SCALAR_LOAD_LATENCY
    if "trans" in row.traits:
        cycles = (
            F64_TRANSCENDENTAL if row.slots[0].type == "f64" else PROCESSORS[row.processor].chip.transcendental_cycles
        )
    else:  # assumed for the conversions of 32 items: a pair of registers at a time
        cycles = ISSUE * max([1, *(slot.dwords // 2 for slot in row.slots if row.unit is Unit.VALU)])
    return cycles, cycles, cycles


def issue_cycles(instruction: Instruction) -> int:
    """Until the same wave can issue its next instruction."""
    if instruction.row.name == "s_nop":
        return int(ISSUE * (instruction.operands[0] % 16 + 1))
    return _row_cycles(instruction.row)[0]


def pipe_cycles(instruction: Instruction) -> int:
    """How long it holds its unit, without bank conflicts or scattered addresses."""
    return ISSUE * instruction.passes or _row_cycles(instruction.row)[1]


def vector_cycles(instruction: Instruction) -> int:
    """How long its SIMD can start no other VALU instruction. The rest of an MFMA's time can hide such work."""
    row = instruction.row
    if row.matrix is None:
        return pipe_cycles(instruction) if row.unit is Unit.VALU else 0
    inputs = row.matrix.a
    hides_nothing = inputs == "f64" or (inputs == "f32" and not has(row.processor, Feature.F32_ON_XDL))  # calculator
    return pipe_cycles(instruction) if hides_nothing else PROCESSORS[row.processor].chip.mfma_holds_valu


def excludes_mfma(row: Row) -> bool:
    """Whether a VALU instruction cannot run under an MFMA."""
    return row.name in _PACKED_F32 and has(row.processor, Feature.PACKED_F32_EXCLUDES_MFMA)


def latency(instruction: Instruction) -> int:
    """From its issue until any instruction can use its result. An MFMA that only accumulates onto the result need wait
    at most `pipe_cycles`."""
    if instruction.row.matrix:
        return ISSUE * (instruction.passes + 4)  # guide: its passes, and the wait states beyond them
    return _row_cycles(instruction.row)[2]
