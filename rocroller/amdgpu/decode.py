"""Bytes to instructions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from rocroller.amdgpu.encode import assemble
from rocroller.amdgpu.isa import formats, table
from rocroller.amdgpu.isa.constants import LITERAL, inline_values, is_inline, literal_value, width_of
from rocroller.amdgpu.isa.formats import Field, Format, formats_of, varying_dwords
from rocroller.amdgpu.isa.rows import Encoding, Row, Slot, Unit
from rocroller.amdgpu.machine import NO_MODIFIERS, Code, Instruction, Label
from rocroller.amdgpu.registers import FIRST_AGPR, FIRST_VGPR, VCC, register
from rocroller.ir.errors import CodeObjectError, CompilerBug

# The leading bits of a first dword and how many they are, the encoding, and the width of its opcode. Longest first.
_PREFIXES = (
    (0b101111101, 9, Encoding.SOP1, 8),
    (0b101111110, 9, Encoding.SOPC, 7),
    (0b101111111, 9, Encoding.SOPP, 7),
    (0b110100111, 9, Encoding.VOP3P, 7),
    (0b0111111, 7, Encoding.VOP1, 8),
    (0b0111110, 7, Encoding.VOPC, 8),
    (0b110000, 6, Encoding.SMEM, 8),
    (0b110100, 6, Encoding.VOP3, 10),
    (0b110110, 6, Encoding.DS, 8),
    (0b110111, 6, Encoding.FLAT, 7),
    (0b111000, 6, Encoding.MUBUF, 7),
    (0b1011, 4, Encoding.SOPK, 5),
    (0b10, 2, Encoding.SOP2, 7),
    (0b0, 1, Encoding.VOP2, 6),
)
_SEGMENTS = {0: Encoding.FLAT, 1: Encoding.SCRATCH, 2: Encoding.GLOBAL}
_SHORT_VECTOR = (Encoding.VOP1, Encoding.VOP2, Encoding.VOPC)
_FIRST_REGISTER = {"s": 0, "v": FIRST_VGPR, "a": FIRST_AGPR}
_ALWAYS_SHOWN = ("dpp", "src0_sel")  # because their presence selects the format


@cache
def _rows_by_opcode(processor: str) -> dict[tuple[Encoding, int], list[Row]]:
    rows: dict[tuple[Encoding, int], list[Row]] = {}
    for row in table(processor).values():
        encoding = Encoding.VOP3P if row.encoding is Encoding.MFMA else row.encoding
        rows.setdefault((encoding, row.opcode), []).append(row)
        if encoding in _SHORT_VECTOR and "plain" not in row.traits:
            rows[Encoding.VOP3, row.opcode + formats.LONG_OPCODES[encoding]] = [row]
    return rows


@cache
def _encoding(leading_bits: int) -> tuple[Encoding, int] | None:
    return next(((e, width) for prefix, n, e, width in _PREFIXES if leading_bits >> 9 - n == prefix), None)


def _identify(bits: int, processor: str) -> tuple[Row, str] | None:
    """The row, and the name of its format."""
    if (found := _encoding(bits >> 23 & 511)) is None:
        return None
    encoding, opcode_width = found
    opcode_shift = formats.BY_ENCODING[encoding].opcode_shift
    if scaled := bits & 0xFFFF0000 == formats.SCALE_PREFIX:
        opcode_shift = formats.SCALED_MFMA.opcode_shift
    if encoding is Encoding.FLAT:
        encoding = _SEGMENTS.get(bits >> 14 & 3, encoding)
    # A variant comes after its plain row in the table, and has more fixed bits.
    for row in reversed(_rows_by_opcode(processor).get((encoding, bits >> opcode_shift & (1 << opcode_width) - 1), ())):
        name = "own"
        if row.encoding in _SHORT_VECTOR:
            extension = {formats.DPP_CODE: "dpp", formats.SDWA_CODE: "sdwa"}.get(bits & 511, "own")
            name = "long" if encoding is Encoding.VOP3 else extension
        elif "register" in formats_of(row) and bits & formats.SMEM.fixed != formats.SMEM.fixed:
            name = "register"
        form = formats_of(row).get(name)
        if form and bits & form.fixed == form.fixed and scaled == ("scaled" in row.traits):
            return row, name
    return None


@cache
def _known_bits(row: Row, name: str) -> int:
    """The bits that mean something to us. Any other bit that is set asks for a feature that we lack."""
    form = formats_of(row)[name]
    known = form.fixed | row.opcode + form.opcode_offset << form.opcode_shift
    for field in form.fields.values():
        known |= (1 << field.width) - 1 << field.shift
        for _, mark in field.marks:
            known |= mark
    for modifier in form.modifiers.values():
        known |= sum((1 << width) - 1 << shift for shift, width in modifier.runs)
    return known


def _operand(bits: int, field: Field, slot: Slot, dwords: int) -> Any:
    """A branch's label is left as its distance."""
    present = [(mark, kind) for kind, mark in field.marks if kind in slot.takes and bits & mark == mark]
    if not present:
        if field.implies_vcc:
            return VCC
        raise ValueError(f"{slot.field} is in the wrong register file")
    kind = max(present)[1]
    number = (bits >> field.shift & (1 << field.width) - 1) << field.dropped
    if kind == "-" or dwords == 0:
        return None
    if kind in "il":
        return number & (1 << width_of(slot.type)) - 1
    if kind in "sck":
        if number == LITERAL:
            return literal_value(bits >> 32 & 0xFFFFFFFF, slot.type)
        if number in inline_values(slot.type):
            return inline_values(slot.type)[number]
        kind = "s"
    if dwords < 0 or number + dwords > 256 + (kind == "s"):
        raise ValueError(f"{slot.field} does not fit in its register file")
    return register(_FIRST_REGISTER[kind] + number, dwords)


def _modifiers(bits: int, form: Format) -> dict[str, int]:
    found = {}
    for name, modifier in form.modifiers.items():
        value = modifier.gather(bits)
        if value != modifier.default or name in _ALWAYS_SHOWN or (form is formats.SMEM and name == "offset"):
            found[name] = value
    return found


def _literal_sources(bits: int, row: Row, form: Format) -> list[int]:
    """The positions of the operands that are literals."""
    found = []
    for n, slot in enumerate(row.slots):
        field = form.fields[slot.field]
        if "k" in slot.takes and ("k", 0) in field.marks:
            vector_mark = dict(field.marks).get("v", 0)
            if bits >> field.shift & 255 == LITERAL and not bits & vector_mark:
                found.append(n)
    return found


def _instruction(bits: int, row: Row, name: str) -> tuple[Instruction, int]:
    form = formats_of(row)[name]
    if bits & (1 << 8 * form.size) - 1 & ~_known_bits(row, name):
        raise ValueError("it sets bits that have no known meaning")
    modifiers = _modifiers(bits, form)
    operands: list[Any] = [
        _operand(bits, form.fields[slot.field], slot, slot.dwords) if slot.dwords else None for slot in row.slots
    ]
    for n, slot in enumerate(row.slots):
        if not slot.dwords:
            operands[n] = _operand(bits, form.fields[slot.field], slot, varying_dwords(row, slot, operands, modifiers))
    for n in _literal_sources(bits, row, form):
        if is_inline(operands[n], row.slots[n].type):
            modifiers["literal"] = modifiers.get("literal", 0) | 1 << int(row.slots[n].field[3])
    instruction = Instruction(row, tuple(operands), modifiers or NO_MODIFIERS)
    if row.unit is Unit.BRANCH:
        return instruction, form.size
    size = assemble(instruction)[1]  # which also checks alignment and the constant bus
    if name == "long" and size == 4:
        instruction.modifiers, size = {**modifiers, "e64": 1}, 8
    return instruction, size


def decode_one(data: bytes, address: int, processor: str) -> tuple[Instruction, int]:
    """The instruction at an address, and its size. A branch's operand is its 16-bit distance, not yet a label."""
    if not 0 <= address <= len(data) - 4:
        raise CodeObjectError(f"Control reaches {address:#x}, which is outside the kernel's {len(data)} bytes of code.")
    bits = int.from_bytes(data[address : address + 16], "little")
    place = f"The instruction {bits & 0xFFFFFFFF:#010x} at {address:#x}"
    if (found := _identify(bits, processor)) is None:
        raise CodeObjectError(f"{place} is not one of the {processor} instructions that rocroller knows.")
    try:
        instruction, size = _instruction(bits, *found)
    except (ValueError, CompilerBug) as error:
        reason = error if isinstance(error, ValueError) else "its operands cannot go together"
        raise CodeObjectError(f"{place} is not a valid {found[0].mnemonic}: {reason}.") from None
    if address + size > len(data):
        raise CodeObjectError(f"{place} is cut short by the end of the code.")
    instruction.address = address
    return instruction, size


def decode(data: bytes, processor: str, entries: Iterable[int] = (0,)) -> Code:
    """The instructions that can be reached from the entries, in address order, with a label at each branch target."""
    found: dict[int, tuple[Instruction, int]] = {}
    labels: dict[int, Label] = {}
    pending = list(entries)
    while pending:
        address = pending.pop()
        if address in found:
            continue
        instruction, size = found[address] = decode_one(data, address, processor)
        traits = instruction.row.traits
        if "branch" in traits:
            target = address + 4 + 4 * ((instruction.operands[0] ^ 0x8000) - 0x8000)
            instruction.operands = (labels.setdefault(target, Label(f".L{target:x}")),)
            pending.append(target)
        if "jump" not in traits and "end" not in traits:
            pending.append(address + size)
    return _in_order(found, labels)


def _in_order(found: Mapping[int, tuple[Instruction, int]], labels: Mapping[int, Label]) -> Code:
    code: Code = []
    end = 0
    for address in sorted(found):
        if address < end:
            raise CodeObjectError(f"A branch goes to {address:#x}, which is in the middle of an instruction.")
        instruction, size = found[address]
        if address in labels:
            code.append(labels[address])
        code.append(instruction)
        end = address + size
    return code
