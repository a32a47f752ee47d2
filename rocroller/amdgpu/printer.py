"""One instruction as text that LLVM assembles to the same bytes."""

from __future__ import annotations

from collections.abc import Iterator

from rocroller.amdgpu.encode import assemble
from rocroller.amdgpu.features import Feature
from rocroller.amdgpu.isa.constants import FLOATS, INTEGERS, inline_codes, literal_for, width_of
from rocroller.amdgpu.isa.rows import Encoding, Slot, Unit
from rocroller.amdgpu.machine import NO_WAIT, Instruction
from rocroller.amdgpu.targets import has

_SELECTS = ("BYTE_0", "BYTE_1", "BYTE_2", "BYTE_3", "WORD_0", "WORD_1", "DWORD", "7")
_UNUSED = ("UNUSED_PAD", "UNUSED_SEXT", "UNUSED_PRESERVE", "3")
_OUTPUT_SCALES = ("", "mul:2", "mul:4", "div:2")
_OLD_CACHE_NAMES = {"sc0": "glc", "nt": "slc", "sc1": "scc"}
_DPP_SHIFTS = {0x100: "row_shl", 0x110: "row_shr", 0x120: "row_ror", 0x150: "row_newbcast"}
_DPP_PATTERNS = {
    0x130: "wave_shl:1",
    0x134: "wave_rol:1",
    0x138: "wave_shr:1",
    0x13C: "wave_ror:1",
    0x140: "row_mirror",
    0x141: "row_half_mirror",
    0x142: "row_bcast:15",
    0x143: "row_bcast:31",
}


def instruction_text(instruction: Instruction, processor: str) -> str:
    row = instruction.row
    suffix = "" if row.unit is Unit.BRANCH else assemble(instruction)[2].suffix
    operands = [_operand(instruction, slot, n) for n, slot in enumerate(row.slots)]
    if row.unit is Unit.SMEM and row.slots[-1:] and row.slots[-1].field == "soffset":
        offset = f"{instruction.modifier('offset'):#x}"
        if instruction.operands[-1] is None:
            operands[-1] = offset
        elif "offset" in instruction.modifiers:
            operands[-1] += f" offset:{offset}"
    words = [row.mnemonic + suffix, ", ".join(operands), *_modifiers(instruction, suffix, processor)]
    return " ".join(word for word in words if word)


def _constant(value: int, slot: Slot, forced_literal: bool) -> str:
    if slot.takes == "i":
        value &= (1 << width_of(slot.type)) - 1
        return str(value) if value <= 64 else hex(value)
    code = inline_codes(slot.type).get(value)
    if code is None or forced_literal:
        literal = hex(literal_for(value, slot.type) or 0)
        return f"lit({literal})" if forced_literal or slot.type == "f64" else literal
    if code in INTEGERS:
        return str(INTEGERS[code])
    if code == max(FLOATS):
        return "0.15915494309189532" if width_of(slot.type) == 64 else "0.15915494"
    return str(FLOATS[code])


def _operand(instruction: Instruction, slot: Slot, position: int) -> str:
    operand, row = instruction.operands[position], instruction.row
    if operand is None:
        return "off"
    bit = 1 << int(slot.field[3]) if slot.field.startswith("src") else 0
    is_constant = isinstance(operand, int)
    text = _constant(operand, slot, bool(instruction.modifier("literal") & bit)) if is_constant else repr(operand)
    if instruction.modifier("sext") & bit:
        text = f"sext({text})"
    if instruction.modifier("abs") & bit:
        text = f"|{text}|"
    if instruction.modifier("neg") & bit and (row.encoding is not Encoding.VOP3P or "mix" in row.traits):
        text = f"neg({text})" if is_constant else f"-{text}"
    return text


def _flags(name: str, value: int, bits: range | tuple[int, ...]) -> str:
    return f"{name}:[{','.join(str(value >> bit & 1) for bit in bits)}]"


def _modifiers(instruction: Instruction, suffix: str, processor: str) -> Iterator[str]:
    row = instruction.row
    if row.name == "s_waitcnt":
        waits = [f"{name}({n})" for name in NO_WAIT if (n := instruction.modifier(name)) != NO_WAIT[name]]
        yield from waits or [f"vmcnt({NO_WAIT['vmcnt']})"]
    elif row.unit is Unit.MATRIX:
        yield from _matrix_modifiers(instruction, processor)
    elif row.unit is Unit.VALU:
        yield from _arithmetic_modifiers(instruction)
        if suffix == "_dpp":
            yield from _dpp_modifiers(instruction)
        elif suffix == "_sdwa":
            yield from _sdwa_modifiers(instruction)
    elif row.counter:
        yield from _memory_modifiers(instruction, processor)


def _arithmetic_modifiers(instruction: Instruction) -> Iterator[str]:
    row, modifier = instruction.row, instruction.modifier
    sources = range(sum(slot.field.startswith("src") for slot in row.slots))
    if modifier("bitop3"):
        yield f"bitop3:{modifier('bitop3'):#x}"
    if row.encoding is Encoding.VOP3P:
        if modifier("op_sel"):
            yield _flags("op_sel", modifier("op_sel"), sources)
        if "op_sel_hi" in instruction.modifiers:
            yield _flags("op_sel_hi", modifier("op_sel_hi"), sources)
        for name, spelling in (("neg", "neg_lo"), ("neg_hi", "neg_hi")):
            if modifier(name) and "mix" not in row.traits:
                yield _flags(spelling, modifier(name), sources)
    elif modifier("op_sel"):
        yield _flags("op_sel", modifier("op_sel"), range(4) if "byte_sel" in row.traits else (*sources, 3))
    yield "clamp" * modifier("clamp")
    yield _OUTPUT_SCALES[modifier("omod")]


def _dpp_modifiers(instruction: Instruction) -> Iterator[str]:
    control = instruction.modifier("dpp")
    if control < 0x100:
        yield f"quad_perm:[{','.join(str(control >> shift & 3) for shift in (0, 2, 4, 6))}]"
    elif control & ~15 in _DPP_SHIFTS:
        yield f"{_DPP_SHIFTS[control & ~15]}:{control & 15}"
    else:
        yield _DPP_PATTERNS.get(control, f"dpp:{control:#x}")
    yield f"row_mask:{instruction.modifier('row_mask'):#x} bank_mask:{instruction.modifier('bank_mask'):#x}"
    yield "bound_ctrl:1" * instruction.modifier("bound_ctrl")


def _sdwa_modifiers(instruction: Instruction) -> Iterator[str]:
    row, modifier = instruction.row, instruction.modifier
    if row.encoding is not Encoding.VOPC and "no_dst_sel" not in row.traits:
        yield f"dst_sel:{_SELECTS[modifier('dst_sel')]} dst_unused:{_UNUSED[modifier('dst_unused')]}"
    yield f"src0_sel:{_SELECTS[modifier('src0_sel')]}"
    if row.encoding is not Encoding.VOP1:
        yield f"src1_sel:{_SELECTS[modifier('src1_sel')]}"


def _matrix_modifiers(instruction: Instruction, processor: str) -> Iterator[str]:
    modifier = instruction.modifier
    if "scaled" in instruction.row.traits:
        yield from (_flags(name, modifier(name), range(3)) for name in ("op_sel", "op_sel_hi"))
    yield from (f"{name}:{modifier(name)}" for name in ("cbsz", "abid") if modifier(name))
    if modifier("blgp"):
        negates = instruction.row.slots[0].type == "f64" and has(processor, Feature.CDNA3_MFMA)
        yield _flags("neg", modifier("blgp"), range(3)) if negates else f"blgp:{modifier('blgp')}"


def _memory_modifiers(instruction: Instruction, processor: str) -> Iterator[str]:
    row, modifier = instruction.row, instruction.modifier
    yield from (name for name in ("idxen", "offen") if modifier(name))
    if row.unit is not Unit.SMEM:
        yield from (f"{name}:{modifier(name)}" for name in ("offset", "offset0", "offset1") if modifier(name))
    old_names = has(processor, Feature.GLC) or row.unit is Unit.SMEM
    for name, old_name in _OLD_CACHE_NAMES.items():
        if modifier(name) or (name == "sc0" and "returns" in row.traits):
            yield old_name if old_names else name
    if row.encoding is Encoding.MUBUF and "to_lds" in row.traits:
        yield "lds"
