"""Inline constants and literals: how a constant's bits depend on the type of its operand."""

from __future__ import annotations

import math
import struct
from functools import cache

LITERAL = 255  # the operand code that says: the constant is in the next dword
FLOATS = dict(enumerate((0.5, -0.5, 1.0, -1.0, 2.0, -2.0, 4.0, -4.0, 1 / (2 * math.pi)), 240))
INTEGERS = {128 + n: n for n in range(65)} | {192 + n: -n for n in range(1, 17)}
_WIDTHS = {"b16": 16, "i16": 16, "u16": 16, "f16": 16, "bf16": 16, "b64": 64, "i64": 64, "u64": 64, "f64": 64, "u4": 4}
_F64_INVERSE_TWO_PI = 0x3FC45F306DC9C882  # one unit below the nearest double


def width_of(type_: str) -> int:
    """The bits of a constant of this type. A packed f32 operand takes a single 32-bit constant."""
    return _WIDTHS.get(type_, 32)


def _float_bits(value: float, type_: str) -> int:
    if width_of(type_) == 64:
        return _F64_INVERSE_TWO_PI if value == FLOATS[248] else int.from_bytes(struct.pack("<d", value), "little")
    if type_ in ("f16", "pk_f16"):
        return int.from_bytes(struct.pack("<e", value), "little")
    single = int.from_bytes(struct.pack("<f", value), "little")
    return single >> 16 if type_ in ("bf16", "pk_bf16") else single


@cache
def inline_values(type_: str) -> dict[int, int]:
    """The bits that each inline operand code stands for. A 16-bit integer has no use for the floats."""
    mask = (1 << width_of(type_)) - 1
    floats = {} if type_ in ("b16", "i16", "u16") else FLOATS
    return {code: n & mask for code, n in INTEGERS.items()} | {c: _float_bits(x, type_) for c, x in floats.items()}


@cache
def inline_codes(type_: str) -> dict[int, int]:
    """The operand code of each inline constant, whether its bits are given as unsigned or as signed."""
    codes = {bits: code for code, bits in inline_values(type_).items()}
    width = width_of(type_)
    return codes | {bits - (1 << width): code for bits, code in codes.items() if bits >> width - 1}


def is_inline(bits: int, type_: str) -> bool:
    return bits in inline_codes(type_)


def literal_for(bits: int, type_: str) -> int | None:
    """The dword that stands for these bits, if one does."""
    width = width_of(type_)
    if not -(1 << width - 1) <= bits < 1 << width:
        return None
    bits &= (1 << width) - 1
    literal = bits >> 32 if type_ == "f64" else bits & 0xFFFFFFFF
    return literal if literal_value(literal, type_) == bits else None


def literal_value(literal: int, type_: str) -> int:
    """A double takes the literal as its high half; a 64-bit integer extends it."""
    if type_ == "f64":
        return literal << 32
    if type_ == "i64" and literal >> 31:
        return literal | 0xFFFFFFFF << 32
    return literal & (1 << width_of(type_)) - 1
