"""Instructions to bytes.

Every operand contributes some bits, which depend only on the operand and its place, so each place remembers them. An
instruction is then the OR of a few look-ups. Bits above the instruction carry what must be checked afterwards."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

from rocroller.amdgpu.isa.constants import LITERAL, inline_codes, literal_for, width_of
from rocroller.amdgpu.isa.formats import Field, Format, formats_of, is_aligned, varying_dwords
from rocroller.amdgpu.isa.rows import Row, Slot, Unit
from rocroller.amdgpu.machine import Code, Instruction, Label
from rocroller.amdgpu.registers import M0, SGPRS, SPECIAL_SOURCES, VCC, Register
from rocroller.ir.errors import CompilerBug

BRANCH_REACH = 128 << 10  # bytes either way, from its end
_INSTRUCTION = (1 << 128) - 1
_MISFIT = 1 << 128  # this format cannot hold the operand
_SHARED_VGPR, _SHARED_AGPR = 1 << 129, 1 << 130  # of operands for which one bit chooses the register file
_LITERAL_0, _LITERAL_1 = 1 << 131, 1 << 132
_BUS = 133  # from here, one bit for each scalar value that a VALU instruction reads
_BUS_LITERAL = 1 << _BUS + 256
_HAS_LITERAL, _BOTH_FILES = _LITERAL_0 | _LITERAL_1, _SHARED_VGPR | _SHARED_AGPR
_FORM_SELECTORS = ("dpp", "src0_sel", "src1_sel", "dst_sel")
_NOT_ENCODED = ("e64", "literal")


class _Place(dict[Any, int]):
    """The bits of each operand that has been put in one field of one kind of slot."""

    def __init__(self, field: Field, slot: Slot, on_bus: bool) -> None:
        self.field = field
        self.slot = slot
        self.on_bus = on_bus
        self.marks = {kind: bits for kind, bits in field.marks if kind in slot.takes}
        self[None] = self.marks.get("-", _MISFIT)
        if slot.takes.startswith("va") and slot.field not in ("src0", "src1"):
            self.marks["v"] |= _SHARED_VGPR
            self.marks["a"] |= _SHARED_AGPR

    def __missing__(self, operand: object) -> int:
        if isinstance(operand, Register):
            bits = self[operand] = self._register(operand)
            return bits
        if isinstance(operand, int):
            return self._constant(operand)
        return self.marks.get("l", _MISFIT) if isinstance(operand, Label) else _MISFIT

    def _register(self, register: Register) -> int:
        field, slot, first = self.field, self.slot, register.first
        bus = 1 << _BUS + first if self.on_bus and register.file == "s" else 0
        if register is VCC and field.implies_vcc:
            return bus
        fits = register.file in self.marks and slot.dwords in (0, register.count) and is_aligned(register, slot)
        if register.file != "s":
            fits &= register.index + register.count <= 256
        elif first + register.count > SGPRS:
            named = first in SPECIAL_SOURCES or first < 108 or first in (126, 127)
            fits &= named and register.count <= (1 if first == M0.first else 2)
        if not fits or register.index >> field.dropped >> field.width:
            return _MISFIT
        return register.index >> field.dropped << field.shift | self.marks[register.file] | bus

    def _constant(self, value: int) -> int:
        type_ = self.slot.type
        if "i" in self.marks:
            width = width_of(type_)
            return (
                (value & (1 << width) - 1) << self.field.shift if -(1 << width - 1) <= value < 1 << width else _MISFIT
            )
        if "c" in self.marks and value in inline_codes(type_):
            bits = self[value] = inline_codes(type_)[value] << self.field.shift | self.marks["c"]
            return bits
        return self.literal(value)

    def literal(self, value: int) -> int:
        literal = literal_for(value, self.slot.type)
        if "k" not in self.marks or literal is None:
            return _MISFIT
        flag = _LITERAL_1 if self.field.shift else _LITERAL_0
        return LITERAL << self.field.shift | literal << 32 | flag | _BUS_LITERAL * self.on_bus


_place = cache(_Place)


class _Plan(NamedTuple):
    """One row in one of its formats."""

    bits: int  # with every modifier at its default
    places: tuple[_Place, ...]
    varying: tuple[int, ...]  # the positions of operands whose width depends on the others
    format: Format


@cache
def _plan(row: Row, name: str) -> _Plan:
    form = formats_of(row)[name]
    bits = form.fixed | row.opcode + form.opcode_offset << form.opcode_shift
    for modifier in form.modifiers.values():
        if modifier.default:
            bits |= modifier.scatter(modifier.default) or 0
    vector = row.unit is Unit.VALU
    places = (_place(form.fields[slot.field], slot, vector and n in row.reads) for n, slot in enumerate(row.slots))
    return _Plan(bits, tuple(places), tuple(n for n, slot in enumerate(row.slots) if not slot.dwords), form)


@cache
def _usual_plans(row: Row) -> tuple[_Plan, ...]:
    """Shortest first."""
    return tuple(_plan(row, name) for name in ("register", "own", "long") if name in formats_of(row))


def _plans_with_modifiers(instruction: Instruction) -> tuple[_Plan, ...]:
    row, modifiers = instruction.row, instruction.modifiers
    if row.unit is Unit.SMEM and "offset" in modifiers:
        name = "own"
    elif row.unit is not Unit.VALU:
        return _usual_plans(row)
    elif "dpp" in modifiers:
        name = "dpp"
    elif instruction.is_sdwa:
        name = "sdwa"
    else:
        return _usual_plans(row)[-1:] if modifiers.get("e64") else _usual_plans(row)
    return (_plan(row, name),) if name in formats_of(row) else ()


def _modifier_bits(instruction: Instruction, form: Format) -> int:
    """What to XOR with the defaults."""
    bits = 0
    for name, value in instruction.modifiers.items():
        modifier = form.modifiers.get(name)
        if modifier is not None:
            change = modifier.scatter(value ^ modifier.default)
            bits |= _MISFIT if change is None else change
        elif (value and name not in _NOT_ENCODED) or name in _FORM_SELECTORS:
            return _MISFIT
    return bits


def _passes_checks(instruction: Instruction, bits: int) -> bool:
    if bits & _MISFIT or bits & _BOTH_FILES == _BOTH_FILES:
        return False
    if bits & _HAS_LITERAL == _HAS_LITERAL and (instruction.operands[-1] - instruction.operands[-2]) % (1 << 32):
        return False
    scalars = (bits >> _BUS).bit_count()
    return scalars < 2 or (instruction.row.name == "v_writelane_b32" and instruction.operands[2] is M0)


def _widths_agree(instruction: Instruction, positions: tuple[int, ...]) -> bool:
    row, operands = instruction.row, instruction.operands
    for n in positions:
        expected = varying_dwords(row, row.slots[n], operands, instruction.modifiers)
        if expected != (0 if operands[n] is None else operands[n].count):
            return False
    return True


def assemble(instruction: Instruction) -> tuple[int, int, Format]:
    """An instruction's bits (a branch's distance left 0), its size in bytes, and the format that it takes."""
    modifiers, operands = instruction.modifiers, instruction.operands
    for bits, places, varying, form in (
        _plans_with_modifiers(instruction) if modifiers else _usual_plans(instruction.row)
    ):
        if len(operands) != len(places):
            break
        if modifiers:
            bits ^= _modifier_bits(instruction, form)
            if "literal" in modifiers:
                places = _with_literals(instruction, places)
        for place, operand in zip(places, operands):  # noqa: B905 (the lengths were compared, and strict is slow)
            bits |= place[operand]
        if bits <= _INSTRUCTION:
            if not varying or _widths_agree(instruction, varying):
                return bits, form.size, form
        elif _passes_checks(instruction, bits) and (not varying or _widths_agree(instruction, varying)):
            return bits & _INSTRUCTION, 8 if bits & _HAS_LITERAL else form.size, form
    raise CompilerBug.at(f"`{instruction!r}` has no encoding: its operands or modifiers do not fit.", instruction.line)


def _with_literals(instruction: Instruction, places: tuple[_Place, ...]) -> tuple[_Place, ...]:
    """Places that hold the marked sources as literals, though they could be inline."""
    forced = list(places)
    for n, place in enumerate(places):
        if place.slot.field[:3] == "src" and instruction.modifiers["literal"] >> int(place.slot.field[3]) & 1:
            forced[n] = _Place(place.field, place.slot, place.on_bus)
            forced[n][instruction.operands[n]] = place.literal(instruction.operands[n])
    return tuple(forced)


def encode(code: Code) -> bytes:
    """The bytes of a kernel's code. Sets each instruction's `address`."""
    data = bytearray()
    labels: dict[Label, int] = {}
    branches = []
    for item in code:
        if isinstance(item, Label):
            labels[item] = len(data)
            continue
        item.address = len(data)
        bits, size, _ = assemble(item)
        data += bits.to_bytes(size, "little")
        if item.row.unit is Unit.BRANCH:
            branches.append(item)
    for branch in branches:
        if branch.operands[0] not in labels:
            raise CompilerBug.at(f"`{branch!r}` goes to a label that is not in the kernel.", branch.line)
        distance = labels[branch.operands[0]] - branch.address - 4
        if not -BRANCH_REACH <= distance < BRANCH_REACH:
            raise CompilerBug.at(f"`{branch!r}` goes to a label that is out of its reach.", branch.line)
        data[branch.address : branch.address + 2] = (distance // 4).to_bytes(2, "little", signed=True)
    return bytes(data)
