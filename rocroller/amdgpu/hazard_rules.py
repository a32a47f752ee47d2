"""The wait states that software owes the hardware, which does not check and would read stale data.

A wait state is one instruction issued by the same wave between the two; `s_nop n` is n + 1 of them. The figures are
those of AMD's instruction set guides (sections 4.5 and 7) and of LLVM's hazard recogniser. Where the two differ, or
hardware has proved both wrong, a rule marked `safe` satisfies them all: our code follows it, LLVM's need not."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from rocroller.amdgpu.features import Feature
from rocroller.amdgpu.flow import Step
from rocroller.amdgpu.isa.rows import Encoding, Row, Unit
from rocroller.amdgpu.machine import WHOLE_DWORD, Instruction
from rocroller.amdgpu.registers import END_OF_REGISTERS, EXEC, EXECZ, M0, SCALAR_MASK, VCC, VCCZ, VECTOR_MASK, Register
from rocroller.amdgpu.targets import has

# The kinds that an instruction may be of. They are plain ints because enum.Flag is slow.
(
    VALU,
    MFMA,
    VMEM,
    LDS,
    WRITES_SCALAR,  # VALU only
    DPP,
    PARTIAL,
    SAFE_PARTIAL,
    PACKED,
    TRANS,
    NOT_TRANS,
    DOT,
    READS_LANE,
    SELECTS_LANE,
    SWAP,
    DIV_FMAS,
    WIDE_STORE,
    WRITES_M0,
    NEEDS_M0,
    SETREG,
    GETREG,
    F64_MFMA,
    F64_FMA,
    TO_LDS,
) = (1 << n for n in range(24))
MEMORY = VMEM | LDS
SHARED_HARDWARE = 1 << END_OF_REGISTERS  # in a mask of registers, stands for what two instructions share beside them

_BY_UNIT = {Unit.VALU: VALU, Unit.MATRIX: MFMA, Unit.VMEM: VMEM, Unit.LDS: LDS}
_BY_TRAIT = {
    "trans": TRANS,
    "dot": DOT,
    "swap": SWAP,
    "partial": SAFE_PARTIAL,
    "to_lds": NEEDS_M0 | TO_LDS,
    "relative": NEEDS_M0,
}
_BY_PREFIX = {
    "v_readlane": READS_LANE | SELECTS_LANE,
    "v_readfirstlane": READS_LANE,
    "v_writelane": SELECTS_LANE,
    "v_div_fmas": DIV_FMAS,
    "v_mfma_f64": F64_MFMA,
    "v_fma_f64": F64_FMA,
    "v_fmac_f64": F64_FMA,
    "ds_read_addtid": NEEDS_M0,
    "ds_write_addtid": NEEDS_M0,
    "s_setreg": SETREG,
    "s_getreg": GETREG,
}


@cache
def kind_of_row(row: Row) -> int:
    """Without modifiers."""
    kind = _BY_UNIT.get(row.unit, 0)
    kind |= sum(_BY_TRAIT.get(trait, 0) for trait in row.traits)
    kind |= sum(bits for prefix, bits in _BY_PREFIX.items() if row.name.startswith(prefix))
    if row.unit is Unit.SALU:
        kind |= WRITES_M0 * bool(row.writes or M0 in row.implicit_writes)
    elif row.unit is Unit.VMEM:
        kind |= WIDE_STORE * any(slot.field == "data" and slot.dwords > 2 for slot in row.slots)
    elif row.unit is Unit.VALU:
        kind |= WRITES_SCALAR * any(row.slots[n].takes == "s" for n in row.writes) | NOT_TRANS * (not kind & TRANS)
        kind |= PACKED * (row.encoding is Encoding.VOP3P and row.slots[1].type.startswith("pk_"))
        kind |= PARTIAL * ("pk_fp4" in row.name)
    return kind


def kind_with_modifiers(instruction: Instruction, kind: int) -> int:
    """Of a VALU instruction."""
    modifiers, row = instruction.modifiers, instruction.row
    if row.encoding is Encoding.VOP3P:
        if "op_sel_hi" in modifiers and (kind & PACKED or "mix" in row.traits):
            kind = kind & ~PACKED | PACKED * (modifiers["op_sel_hi"] & 1)
        return kind
    selects_result = modifiers.get("op_sel", 0) & (12 if "byte_sel" in row.traits else 8)
    partial = selects_result or modifiers.get("dst_sel", WHOLE_DWORD) != WHOLE_DWORD
    return kind | PARTIAL * bool(partial) | DPP * ("dpp" in modifiers)


def _reads(step: Step) -> int:
    return step[1]


def _writes(step: Step) -> int:
    return step[2]


def _touches(step: Step) -> int:
    return step[1] | step[2]


def _writes_of(registers: int) -> Callable[[Step], int]:
    return lambda step: step[2] & registers


def _always(registers: int) -> Callable[[Step], int]:
    return lambda _: registers


def _operands(*fields: str) -> Callable[[Step], int]:
    def registers(step: Step) -> int:
        mask = 0
        for slot, operand in zip(step[0].row.slots, step[0].operands, strict=True):
            if slot.field in fields and isinstance(operand, Register):
                mask |= operand.mask
        return mask

    return registers


_sources, _accumulator = _operands("src0", "src1", "src2"), _operands("src2")
_factors = _operands("src0", "src1", "src3", "src4")  # with the scales


def _data(step: Step) -> int:
    """What a VALU instruction reads, less the EXEC that merely masks it."""
    return _sources(step) | step[0].row.implicit_read_mask & ~EXEC.mask


def _zero_flags(step: Step) -> int:
    return VCC.mask * bool(step[1] & VCCZ.mask) | EXEC.mask * bool(step[1] & EXECZ.mask)


def _store_data(soffset_in_register: bool) -> Callable[[Step], int]:
    data = _operands("data")

    def registers(step: Step) -> int:
        store = step[0]
        in_register = store.row.encoding is Encoding.MUBUF and isinstance(store.operands[-1], Register)
        return data(step) if in_register == soffset_in_register else 0

    return registers


States = Callable[[Instruction, Instruction, str], int]


def _same_hardware_register(first: Instruction, second: Instruction, _: str) -> int:
    numbers = [next(operand for operand in i.operands if isinstance(operand, int)) & 63 for i in (first, second)]
    return 2 * (numbers[0] == numbers[1])


def _unless_accumulating(first: Instruction, second: Instruction, _: str) -> int:
    """A chain of one dot product through its accumulator is free."""
    return 0 if second.row is first.row and not _factors((second, 0, 0)) & first.operands[0].mask else 3


def _inputs(mfma: Instruction, processor: str) -> str:
    """Which part of the matrix unit it runs on: f64, f32 or xdl."""
    inputs = mfma.row.matrix.a if mfma.row.matrix else ""
    return inputs if inputs == "f64" or (inputs == "f32" and not has(processor, Feature.F32_ON_XDL)) else "xdl"


def _by_f64_shape(mfma: Instruction, small: int, large: int, large_at_half_rate: int) -> int:
    return {4: small, 8: large, 16: large_at_half_rate}[mfma.passes]


def _until_result(mfma: Instruction, _: Instruction, processor: str) -> int:
    inputs, passes = _inputs(mfma, processor), mfma.passes
    if inputs == "f64":
        return _by_f64_shape(mfma, 6, 11, 19)
    return passes + 2 if inputs == "f32" else passes + 3 + (has(processor, Feature.LATE_XDL_RESULTS) and passes > 2)


def _until_overwritten(mfma: Instruction, second: Instruction, processor: str) -> int:
    states = _until_result(mfma, second, processor)
    return min(states, 11) if _inputs(mfma, processor) == "f64" else states


def _until_stored(mfma: Instruction, second: Instruction, processor: str) -> int:
    return (
        _by_f64_shape(mfma, 9, 18, 18) if _inputs(mfma, processor) == "f64" else _until_result(mfma, second, processor)
    )


def _until_accumulator_is_read(mfma: Instruction, _: Instruction, processor: str) -> int:
    return mfma.passes - 1 if _inputs(mfma, processor) == "xdl" else 0


def _variety(mfma: Instruction) -> tuple[Row, int, int]:
    return mfma.row, mfma.modifier("cbsz"), mfma.modifier("blgp")


def _chained(first: Instruction, processor: str) -> int:
    if _inputs(first, processor) == "f64":
        return _by_f64_shape(first, 4, 0, 0)
    return 2 if first.passes == 2 and has(processor, Feature.CDNA3_MFMA) else 0


def _until_accumulated(first: Instruction, second: Instruction, processor: str) -> int:
    """The guides forward sums between MFMAs of equal length, but gfx950 only between those of one opcode and format
    (LLVM pull request 218363)."""
    inputs, passes = _inputs(first, processor), first.passes
    if second.operands[3] is first.operands[0] and _variety(second) == _variety(first):
        return _chained(first, processor)
    if inputs == "f64":
        return _by_f64_shape(first, 4, 9, 17)
    if has(processor, Feature.CDNA2_MFMA):
        return passes + (_inputs(second, processor) == "f64")
    return passes if inputs == "f32" else passes + 1 + has(processor, Feature.LATE_XDL_RESULTS)


def _until_accumulated_in_llvm(first: Instruction, second: Instruction, processor: str) -> int:
    inputs, reader = _inputs(first, processor), _inputs(second, processor)
    if second.operands[3] is first.operands[0]:
        return _chained(first, processor) if inputs != "f64" or second.row is first.row else 0
    if inputs != "xdl" and reader == "xdl":
        return 0
    two_passes_sooner = has(processor, Feature.LATE_XDL_RESULTS) and inputs == "xdl" != reader and first.passes == 2
    return _until_accumulated(first, second, processor) - two_passes_sooner


class Rule(NamedTuple):
    """It applies where the first and the second instruction are of the given kinds and their registers overlap."""

    cause: str
    first: int
    first_registers: Callable[[Step], int]
    second: int
    second_registers: Callable[[Step], int]
    states: int | States  # or a function of the pair
    safe: bool = False
    needs: Feature | None = None


_scalars, _vectors = _writes_of(SCALAR_MASK), _writes_of(VECTOR_MASK)
_exec, _m0, _any_exec, _unit = _writes_of(EXEC.mask), _writes_of(M0.mask), _always(EXEC.mask), _always(SHARED_HARDWARE)
_ACROSS_LANES = READS_LANE | SELECTS_LANE | SWAP
_FORWARDED = VALU | MFMA | TO_LDS  # LLVM counts a load to LDS as VALU
_CDNA3 = Feature.FORWARDING_HAZARDS

# fmt: off
RULES = (
    Rule("VALU writes a scalar that vector memory reads", WRITES_SCALAR, _scalars, VMEM, _reads, 5),
    Rule("VALU writes a scalar that VALU reads", WRITES_SCALAR, _scalars, VALU, _data, 2, needs=_CDNA3),
    Rule("VALU writes a lane select", WRITES_SCALAR, _scalars, SELECTS_LANE, _operands("src1"), 4),
    Rule("VALU writes the VCC of v_div_fmas", WRITES_SCALAR, _scalars, DIV_FMAS, _always(VCC.mask), 4),
    Rule("VALU changes VCCZ or EXECZ, which VALU reads", WRITES_SCALAR, _scalars, VALU, _zero_flags, 5, True),
    Rule("VALU writes EXEC before DPP", WRITES_SCALAR, _exec, DPP, _any_exec, 5),
    Rule("VALU writes EXEC before an MFMA", WRITES_SCALAR, _exec, MFMA, _any_exec, 4),
    Rule("VALU writes EXEC before a lane operation", WRITES_SCALAR, _exec, _ACROSS_LANES, _any_exec, 4, needs=_CDNA3),
    Rule("DPP reads a register just written", VALU | MEMORY, _vectors, DPP, _reads, 2),
    Rule("VALU writes an operand of an MFMA", VALU, _vectors, MFMA, _reads, 2),
    Rule("VALU writes a register whose lane is read", VALU, _vectors, READS_LANE, _reads, 1, needs=_CDNA3),
    Rule("VALU writes an operand of a lane swap", VALU, _vectors, SWAP, _reads, 2),
    Rule("VALU reads a transcendental's result", TRANS, _vectors, NOT_TRANS | TO_LDS, _reads, 1, needs=_CDNA3),
    Rule("VALU uses a register written in part", PARTIAL, _vectors, _FORWARDED, _touches, 1, needs=_CDNA3),
    Rule("VALU uses a register written in part", SAFE_PARTIAL, _vectors, _FORWARDED, _touches, 1, True, _CDNA3),
    Rule("VALU uses a packed result", PACKED, _vectors, _FORWARDED, _touches, 1, needs=_CDNA3),
    Rule("a dot product's result is used", DOT, _vectors, VALU | MEMORY, _touches, _unless_accumulating),
    Rule("a dot product's result is used", DOT, _vectors, MFMA, _touches, 3, True),
    Rule("a wide store's data is overwritten", WIDE_STORE, _store_data(False), VALU | MFMA, _writes, 1),
    Rule("a wide store's data is overwritten", WIDE_STORE, _store_data(False), VALU | MFMA, _writes, 2, needs=_CDNA3),
    # The guides and LLVM 22 say 0, but corruption was reproduced on an MI350X (LLVM pull request 197267).
    Rule("a wide store's data is overwritten", WIDE_STORE, _store_data(True), VALU | MFMA, _writes, 1, True, _CDNA3),
    Rule("SALU writes an M0 that is used as an address", WRITES_M0, _m0, NEEDS_M0, _reads, 1, needs=_CDNA3),
    Rule("SALU writes an M0 that is used as an address", WRITES_M0, _m0, NEEDS_M0, _reads, 1, True),
    Rule("a hardware register was just set", SETREG, _unit, SETREG | GETREG, _unit, _same_hardware_register),
    Rule("an f64 FMA follows an f64 MFMA", F64_MFMA, _unit, F64_FMA, _unit, 2),
    Rule("MFMAs overlap in D and C", MFMA, _writes, MFMA, _accumulator, _until_accumulated_in_llvm),
    Rule("MFMAs overlap in D and C", MFMA, _writes, MFMA, _accumulator, _until_accumulated, True),
    Rule("an MFMA multiplies an MFMA's result", MFMA, _writes, MFMA, _factors, _until_result),
    Rule("VALU reads an MFMA's result", MFMA, _writes, VALU, _reads, _until_result),
    Rule("an MFMA's result is stored", MFMA, _writes, MEMORY, _reads, _until_stored),
    Rule("an MFMA's result is overwritten", MFMA, _writes, VALU | MEMORY, _writes, _until_overwritten),
    Rule("an MFMA's result is overwritten", F64_MFMA, _writes, VALU, _writes, _until_result, True),
    Rule("an MFMA's result is overwritten", F64_MFMA, _writes, MEMORY, _writes, _until_stored, True),  # d16 loads read
    Rule("an MFMA's C is overwritten", MFMA, _accumulator, VALU | MEMORY, _writes, _until_accumulator_is_read),
)
# fmt: on


@cache
def rules_between(first: int, second: int, processor: str, strict: bool) -> tuple[Rule, ...]:
    """The rules for two kinds of instruction on this processor."""
    found = [rule for rule in RULES if first & rule.first and second & rule.second and (strict or not rule.safe)]
    return tuple(rule for rule in found if rule.needs is None or has(processor, rule.needs))


@cache
def reach(kind: int, passes: int) -> int:
    """The most wait states that any rule asks for after such an instruction."""
    if kind & MFMA:
        return 19 if kind & F64_MFMA else passes + 4
    return max((r.states if isinstance(r.states, int) else 3 for r in RULES if kind & r.first), default=0)
