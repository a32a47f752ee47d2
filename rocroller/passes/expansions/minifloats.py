"""Conversions between float32 and the floats of 8 bits and fewer, bit for bit as ml_dtypes makes them."""

from __future__ import annotations

from rocroller.ir import dtypes
from rocroller.ir.dtypes import DType, float16, float32, float_format, int32, uint8, uint16, uint32
from rocroller.passes.expansions.values import Value, fma, maximum, minimum, where

_FRACTION = 23  # float32's bits
_SIGN, _INFINITY = 0x8000_0000, 0x7F80_0000
_HALF_UNIT = 1 << _FRACTION - 1


def _bits(number: float) -> int:
    return dtypes.bits_of(number, float32)


def low_field(x: Value, width: int, signed: bool) -> Value:
    """The low bits of a byte of any type, extended to a word."""
    if width == 8:
        return x.signed.astype(int32) if signed else x.unsigned.astype(uint32)
    word = x.unsigned.astype(uint32)
    return (word << 32 - width).signed >> 32 - width if signed else word & (1 << width) - 1


def field(dtype: DType, low: Value, high: Value, shift: Value) -> Value:
    """A packed element. One of 4 bits never reaches into the next byte."""
    width = dtypes.PACKED_WIDTHS[dtype]
    bits = low.astype(uint32) if width == 4 else (high.astype(uint32) << 8) | low.astype(uint32)
    return ((bits >> shift) & (1 << width) - 1).astype(uint8).view(dtype)


def decoded(x: Value) -> Value:
    """The fields move to their places in a float32, and a product corrects the bias, for subnormals too."""
    if x.dtype == dtypes.float8_e5m2:
        return (x.unsigned.astype(uint32) << 8).astype(uint16).view(float16).astype(float32)
    if x.dtype == dtypes.float8_e8m0fnu:
        power = maximum(x.unsigned.astype(uint32) << _FRACTION, _HALF_UNIT).view(float32)
        return fma(power, 0, power)  # the last code stands for NaN, not infinity
    form = float_format(x.dtype)
    code, shift = low_field(x, form.width, signed=True), _FRACTION - form.fraction
    fields = (code.unsigned << shift) & (_SIGN | (1 << form.width - 1) - 1 << shift)
    value = fields.view(float32) * 2.0 ** (126 + form.least_exponent)
    if not form.has_nan:
        return value
    return where(abs(value) > form.largest if form.has_negative_zero else code == -128, float("nan"), value)


def encoded(x: Value, dtype: DType) -> Value:
    """Adding a float whose last place is the result's rounds the fraction, and leaves it in the sum's low bits."""
    if dtype == dtypes.float8_e8m0fnu:
        return _power_of_two(x.unsigned).astype(uint8).view(dtype)
    form = float_format(dtype)
    shift, sign_bit, least = _FRACTION - form.fraction, 1 << form.width - 1, _bits(2.0**form.least_exponent)
    unsigned = x.unsigned & _SIGN - 1
    # The code after the largest is NaN or infinity, in the formats that have either.
    magnitude = minimum(unsigned, _bits(form.largest) + (form.has_nan << shift))
    exponent = maximum(magnitude & _INFINITY, least)
    addend = exponent + ((shift << _FRACTION) + (-(least >> shift) & 0xFF))
    code = (magnitude.view(float32) + addend.view(float32)).unsigned + (exponent >> shift)
    sign = (x.unsigned >> 32 - form.width) & sign_bit
    if form.has_infinity:
        code = where(unsigned > _INFINITY, dtypes.bits_of(float("nan"), dtype), code)
    if not form.has_negative_zero:
        sign = sign & (code + (sign_bit - 1))
    code = code | sign if form.has_nan else where(unsigned > _INFINITY, sign ^ sign_bit, code | sign)
    return code.astype(uint8).view(dtype)


def _power_of_two(bits: Value) -> Value:
    """Ties go up. Zero and negative numbers have no code but NaN's."""
    nearest = where(bits < _HALF_UNIT * 3 // 2, 0, (bits + _HALF_UNIT) >> _FRACTION)
    return where(bits - 1 < _INFINITY, nearest, 0xFF)
