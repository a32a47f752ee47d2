"""Where each encoding keeps its fields. The encoder and the decoder both read this, and nothing else knows a bit.

An instruction is one little-endian integer, so its second dword starts at bit 32."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

from rocroller.amdgpu.isa.matrix import F8F6F4_DWORDS
from rocroller.amdgpu.isa.rows import Encoding, Row, Slot
from rocroller.amdgpu.registers import SPECIAL_SOURCES, Register


class Field(NamedTuple):
    """Where an operand goes: its number, less `dropped` low bits, takes `width` bits at `shift`.

    `marks` pairs each kind of operand that the field can hold (the letters of `Slot.takes`) with the further bits that
    announce it. With `implies_vcc`, leaving every bit clear stands for VCC."""

    shift: int
    width: int
    marks: tuple[tuple[str, int], ...]
    dropped: int = 0
    implies_vcc: bool = False


class Modifier(NamedTuple):
    runs: tuple[tuple[int, int], ...]  # (shift, width) of its pieces, lowest first
    default: int = 0
    signed: bool = False

    def scatter(self, value: int) -> int | None:
        """The value in its place, or None if it does not fit."""
        bits = 0
        for shift, width in self.runs:
            bits |= (value & (1 << width) - 1) << shift
            sign = value >> width - 1 & 1
            value >>= width
        return bits if value == (-sign if self.signed else 0) else None

    def gather(self, bits: int) -> int:
        value = filled = 0
        for shift, width in self.runs:
            value |= (bits >> shift & (1 << width) - 1) << filled
            filled += width
        return value - (value >> filled - 1 << filled) if self.signed else value


class Format(NamedTuple):
    suffix: str  # of the mnemonic, where a row has several formats
    size: int  # in bytes, without a literal
    fixed: int  # the bits that every instruction of this format has
    opcode_shift: int
    fields: Mapping[str, Field]
    modifiers: Mapping[str, Modifier] = {}
    opcode_offset: int = 0

    def extended(self, fixed: int = 0, fields: Mapping[str, Field] = {}, **modifiers: Modifier) -> Format:
        return self._replace(
            fixed=self.fixed | fixed, fields={**self.fields, **fields}, modifiers={**self.modifiers, **modifiers}
        )


def _field(shift: int, takes: str, width: int = 8, dropped: int = 0, **marks: int) -> Field:
    return Field(shift, width, tuple((letter, marks.get(letter, 0)) for letter in takes), dropped)


def _source(shift: int, takes: str = "vasc", agpr: int = 0) -> Field:
    """Nine bits, of which the highest says that the operand is a vector register."""
    return _field(shift, takes, v=256 << shift, a=256 << shift | agpr)


def _bits(shift: int, width: int = 1, default: int = 0) -> Modifier:
    return Modifier(((shift, width),), default)


def _spread(*shifts: int, default: int = 0) -> Modifier:
    return Modifier(tuple((shift, 1) for shift in shifts), default)


_VCC = Field(0, 0, (), implies_vcc=True)
_LITERAL = {"literal": _field(32, "i", 32)}
_SCALAR_RESULT, _IMMEDIATE = _field(16, "s", 7), _field(0, "il", 16)
_SCALAR_SOURCES = {"src0": _field(0, "sck"), "src1": _field(8, "scki")}

SOP1 = Format("", 4, 0xBE800000, 8, {"dst": _SCALAR_RESULT, "src0": _SCALAR_SOURCES["src0"]})
SOP2 = Format("", 4, 0x80000000, 23, {"dst": _SCALAR_RESULT, **_SCALAR_SOURCES})
SOPK = Format("", 4, 0xB0000000, 23, {"dst": _SCALAR_RESULT, "imm": _IMMEDIATE})
SOPC = Format("", 4, 0xBF000000, 16, _SCALAR_SOURCES)
SOPP = Format("", 4, 0xBF800000, 16, {"imm": _IMMEDIATE})
WAITCNT = SOPP.extended(vmcnt=Modifier(((0, 4), (14, 2)), 63), expcnt=_bits(4, 3, 7), lgkmcnt=_bits(8, 4, 15))

_HAS_OFFSET, _HAS_SOFFSET = 1 << 17, 1 << 14
_SMEM = Format("", 8, 0xC0000000, 18, {"dst": _field(6, "s", 7), "base": _field(0, "s", 6, 1)}, {"sc0": _bits(16)})
SMEM_REGISTER = _SMEM.extended(0, {"soffset": _field(32, "s", 7)})
SMEM = _SMEM.extended(
    _HAS_OFFSET, {"soffset": _field(57, "s-", 7, s=_HAS_SOFFSET)}, offset=Modifier(((32, 21),), signed=True)
)

_SHORT_SOURCES = {"src0": _source(0, "vasck"), "src1": _field(9, "v"), "src2": _VCC, "sdst": _VCC}
VOP1 = Format("_e32", 4, 0x7E000000, 9, {"dst": _field(17, "vas"), "src0": _SHORT_SOURCES["src0"]})
VOP2 = Format("_e32", 4, 0x00000000, 25, {"dst": _field(17, "v"), **_SHORT_SOURCES})
VOPC = Format("_e32", 4, 0x7C000000, 17, _SHORT_SOURCES)
SDWA_CODE, DPP_CODE = 249, 250  # in src0, they announce a second dword
LONG_OPCODES = {Encoding.VOPC: 0x000, Encoding.VOP2: 0x100, Encoding.VOP1: 0x140, Encoding.VOP3: 0x000}

_LONG_SOURCES = {"src0": _source(32), "src1": _source(41), "src2": _source(50)}
_VOP3 = Format("_e64", 8, 0xD0000000, 16, {"dst": _field(0, "vas"), **_LONG_SOURCES}, {"clamp": _bits(15)})
VOP3 = _VOP3.extended(
    0, {"sdst": _field(0, "s")}, abs=_bits(8, 3), op_sel=_bits(11, 4), omod=_bits(59, 2), neg=_bits(61, 3)
)
VOP3_CARRY = _VOP3.extended(0, {"sdst": _field(8, "s", 7)}, omod=_bits(59, 2), neg=_bits(61, 3))
BITOP3 = _VOP3.extended(op_sel=_bits(11, 4), bitop3=Modifier(((61, 3), (8, 3), (59, 2))))

_VOP3P = _VOP3.extended(0xD3800000, op_sel=_bits(11, 3), neg=_bits(61, 3))
VOP3P = _VOP3P.extended(neg_hi=_bits(8, 3), op_sel_hi=_spread(59, 60, 14, default=7))
MIX = _VOP3P.extended(abs=_bits(8, 3), op_sel_hi=_spread(59, 60, 14))

_MFMA_FIELDS = {
    "dst": _field(0, "va", a=1 << 15),
    "src0": _source(32, "va", 1 << 59),
    "src1": _source(41, "va", 1 << 60),
    "src2": _source(50, "vac", 1 << 15),
}
MFMA = Format("", 8, 0xD3800000, 16, _MFMA_FIELDS, {"cbsz": _bits(8, 3), "abid": _bits(11, 4), "blgp": _bits(61, 3)})
SCALE_PREFIX = 0xD3AC0000  # two dwords that load the scales, then an MFMA with the low bit of abid set
SCALED_MFMA = Format(
    "",
    16,
    (MFMA.fixed | 1 << 11) << 64 | SCALE_PREFIX,
    80,
    {
        **{
            name: field._replace(shift=field.shift + 64, marks=tuple((kind, bits << 64) for kind, bits in field.marks))
            for name, field in _MFMA_FIELDS.items()
        },
        "src3": _source(32, "v"),
        "src4": _source(41, "v"),
    },
    {"op_sel": _bits(11, 2), "op_sel_hi": _bits(59, 2), "cbsz": _bits(72, 3), "blgp": _bits(125, 3)},
)


def _data(agpr_bit: int, **shifts: int) -> dict[str, Field]:
    return {name: _field(shift, "va", a=1 << agpr_bit) for name, shift in shifts.items()}


_DS = Format("", 8, 0xD8000000, 17, {"addr": _field(32, "v"), **_data(25, data=40, data1=48, dst=56)})
DS = _DS.extended(offset=_bits(0, 16))
DS_TWO = _DS.extended(offset0=_bits(0, 8), offset1=_bits(8, 8))

MUBUF_TO_LDS = 1 << 16
MUBUF = Format(
    "",
    8,
    0xE0000000,
    18,
    {
        "addr": _field(32, "v-"),
        "base": _field(48, "s", 5, 2),
        "soffset": _field(56, "sc"),
        **_data(55, data=40, dst=40),
    },
    {
        "idxen": _bits(13),
        "offen": _bits(12),
        "offset": _bits(0, 12),
        "sc0": _bits(14),
        "nt": _bits(17),
        "sc1": _bits(15),
    },
)
FLAT = Format(
    "",
    8,
    0xDC000000,
    18,
    {"addr": _field(32, "v"), **_data(55, data=40, dst=56)},
    {"offset": _bits(0, 12), "sc0": _bits(16), "nt": _bits(17), "sc1": _bits(25)},
)
_BASE = {"base": Field(48, 7, (("s", 0), ("-", 0x7F << 48)))}
_SIGNED_OFFSET = Modifier(((0, 13),), signed=True)
SCRATCH = FLAT.extended(1 << 14, {"addr": _field(32, "v-", v=1 << 13), **_BASE}, offset=_SIGNED_OFFSET)
GLOBAL = FLAT.extended(2 << 14, _BASE, offset=_SIGNED_OFFSET)

BY_ENCODING = dict(
    zip(
        Encoding,
        (SOP1, SOP2, SOPK, SOPC, SOPP, SMEM, VOP1, VOP2, VOPC, VOP3, VOP3P, MFMA, DS, MUBUF, FLAT, SCRATCH, GLOBAL),
        strict=True,
    )
)
_BY_TRAIT = {"two": DS_TWO, "mix": MIX, "bitop3": BITOP3, "scaled": SCALED_MFMA}


@cache
def _dpp(encoding: Encoding) -> Format:
    return (
        BY_ENCODING[encoding]
        ._replace(suffix="_dpp", size=8)
        .extended(
            DPP_CODE,
            {"src0": _field(32, "v")},
            neg=_spread(52, 54),
            abs=_spread(53, 55),
            dpp=_bits(40, 9),
            row_mask=_bits(60, 4, 15),
            bank_mask=_bits(56, 4, 15),
            bound_ctrl=_bits(51),
        )
    )


@cache
def _sdwa(encoding: Encoding) -> Format:
    sources = {"src0": _field(32, "vsc", s=1 << 55, c=1 << 55), "src1": _field(9, "vsc", s=1 << 63, c=1 << 63)}
    form = BY_ENCODING[encoding]._replace(suffix="_sdwa", size=8)
    if encoding is Encoding.VOPC:
        form = form.extended(0, {"sdst": _field(40, "s", 7, s=1 << 47)._replace(implies_vcc=True)})
    else:
        form = form.extended(clamp=_bits(45), omod=_bits(46, 2), dst_sel=_bits(40, 3, 6), dst_unused=_bits(43, 2))
    form = form.extended(
        SDWA_CODE, sources, sext=_spread(51, 59), neg=_spread(52, 60), abs=_spread(53, 61), src0_sel=_bits(48, 3, 6)
    )
    return form if encoding is Encoding.VOP1 else form.extended(src1_sel=_bits(56, 3, 6))


def _own_format(row: Row) -> Format:
    """The format of the row's own encoding, with the bits that select the row's variant."""
    traits, fields = row.traits, [slot.field for slot in row.slots]
    form = next((_BY_TRAIT[trait] for trait in traits if trait in _BY_TRAIT), BY_ENCODING[row.encoding])
    if row.name == "s_waitcnt":
        return WAITCNT
    if "literal" in fields:
        return form._replace(size=8).extended(0, _LITERAL)
    if form is VOP3 and fields[:2] == ["dst", "sdst"]:
        return VOP3_CARRY
    if form is SMEM and "base" not in fields:
        return SMEM_REGISTER
    if "atomic" in traits and form is not DS:
        others = {name: modifier for name, modifier in form.modifiers.items() if name != "sc0"}
        return form._replace(modifiers=others).extended(("returns" in traits) << form.modifiers["sc0"].runs[0][0])
    return form.extended(MUBUF_TO_LDS) if form is MUBUF and "to_lds" in traits else form


@cache
def formats_of(row: Row) -> dict[str, Format]:
    """A row's formats by name: `own`, and perhaps `long`, `dpp`, `sdwa`, or (for a scalar load) `register`."""
    own, traits = _own_format(row), row.traits
    if own is SMEM:
        return {"own": own, "register": SMEM_REGISTER}
    if row.encoding not in (Encoding.VOP1, Encoding.VOP2, Encoding.VOPC) or "plain" in traits:
        return {"own": own._replace(suffix="")}
    long = VOP3_CARRY if len(row.writes) == 2 and row.slots[1].field == "sdst" else VOP3
    formats = {"own": own, "long": long._replace(opcode_offset=LONG_OPCODES[row.encoding])}
    wide = any(slot.dwords > 1 and slot.type not in ("mask", "pk_f32") for slot in row.slots)
    if "no_dpp" not in traits:
        formats["dpp"] = _dpp(row.encoding)
    if "no_sdwa" not in traits and not wide:
        formats["sdwa"] = _sdwa(row.encoding)
    return formats


def varying_dwords(row: Row, slot: Slot, operands: Sequence[object], modifiers: Mapping[str, int]) -> int:
    """The width of an operand whose slot leaves it open: 0 for `off`, and -1 for an unknown f8f6f4 format."""
    if row.encoding is Encoding.MUBUF:
        return modifiers.get("offen", 0) + modifiers.get("idxen", 0)
    if row.encoding is Encoding.GLOBAL:
        return 2 if operands[-1] is None else 1
    number = modifiers.get("cbsz" if slot.field == "src0" else "blgp", 0)
    return F8F6F4_DWORDS[number] if number < len(F8F6F4_DWORDS) else -1


def is_aligned(register: Register, slot: Slot) -> bool:
    if register.file == "s":
        return register.first % min(register.count, 4) == 0 or register.first in SPECIAL_SOURCES
    return register.count == 1 or register.first % 2 == 0 or slot.type == "fp6"
