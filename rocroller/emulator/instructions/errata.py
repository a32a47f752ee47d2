"""Single instructions that assemble, but that a processor gets wrong or AMD's guides forbid."""

from __future__ import annotations

from collections.abc import Iterator

from rocroller.amdgpu.features import Feature
from rocroller.amdgpu.flow import step_of
from rocroller.amdgpu.isa.rows import Unit
from rocroller.amdgpu.machine import Instruction
from rocroller.amdgpu.registers import Register, vgpr
from rocroller.amdgpu.targets import has
from rocroller.emulator.instructions.operands import Context

_WIDE_SHIFTS = ("v_lshlrev_b64", "v_lshrrev_b64", "v_ashrrev_i64")
_WIDENINGS = ("v_cvt_f32_fp8", "v_cvt_f32_bf8")
# The values of op_sel under which a source of the low result is sometimes read as zero, if an MFMA is running.
_BAD_SELECTS = {"v_pk_add_f32": (0b10,), "v_pk_mul_f32": (0b10,), "v_pk_fma_f32": range(0b10, 0b1000)}


def _in_vgpr(operand: object) -> bool:
    return isinstance(operand, Register) and operand.file == "v"


def defects(instruction: Instruction, context: Context) -> Iterator[str]:
    """Those that LLVM avoids, then those that only our kernels are held to."""
    name, operands, processor = instruction.row.name, instruction.operands, context.processor
    last = context.kernel.vgprs - 1
    shifts_by_last = name in _WIDE_SHIFTS and last % 8 == 7 and operands[1] is vgpr(last)
    if shifts_by_last and has(processor, Feature.MISREADS_SHIFT_COUNTS):
        yield f"{processor} misreads the count of a 64-bit shift from the last VGPR"
    if name in _WIDENINGS and not instruction.is_sdwa and has(processor, Feature.WIDENS_FLOAT8_ONLY_BY_SDWA):
        yield f"{processor} converts reliably only in the SDWA form"
    if not context.strict:
        return
    if has(processor, Feature.LOSES_HIGH_WORDS) and instruction.modifier("op_sel") in _BAD_SELECTS.get(name, ()):
        yield f"{processor} can lose the high word of a later source on its way to the low result"
    if name in ("v_minimum3_f32", "v_maximum3_f32") and context.kernel.dx10_clamp:
        yield "the guide has DX10_CLAMP turn its NaN into zero"
    if name.startswith("v_cvt_pk_") and name.endswith("_f32") and not all(map(_in_vgpr, operands)):
        yield "the guide allows it only VGPRs"
    if instruction.row.unit is Unit.SMEM:
        _, reads, writes = step_of(instruction)
        if reads & writes:
            yield "it overwrites its own address, which a page fault makes it read again"
