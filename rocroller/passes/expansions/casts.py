"""Conversions that a target lacks, bit for bit as NumPy and ml_dtypes make them: rounding once."""

from __future__ import annotations

from rocroller.ir.dtypes import (
    INTEGERS,
    MINIFLOATS,
    NARROW_FLOATS,
    NIBBLES,
    DType,
    bfloat16,
    bool_,
    float32,
    float64,
    float_format,
    int4,
    int32,
    uint8,
    uint16,
    uint32,
)
from rocroller.passes.expansions.minifloats import decoded, encoded, low_field
from rocroller.passes.expansions.values import Value, floor, fma, halves, isnan, joined, trunc, where, word_like


def cast(x: Value, dtype: DType) -> Value:
    source = x.dtype
    if source == bool_:
        return where(x, x.site.number(1, dtype), 0)
    if source in MINIFLOATS and dtype == float32:
        return decoded(x)
    if source in NIBBLES:
        return low_field(x, 4, signed=source == int4).astype(dtype)
    if source in NARROW_FLOATS:
        return x.astype(float32).astype(dtype)
    if source in INTEGERS and source.itemsize < 4:
        return x.astype(int32).astype(float32 if dtype in NARROW_FLOATS else dtype).astype(dtype)
    if dtype == bool_:
        return x != 0
    if dtype in INTEGERS and dtype.itemsize < 4:
        return x.astype(int32).astype(dtype)
    if dtype in NIBBLES:
        whole, least = x.astype(int32), -8 * (dtype == int4)
        if source not in INTEGERS:  # integers wrap, but a float that is out of range gives zero
            whole = where((x > least - 1) & (x < least + 16), whole, 0)
        return (whole & 15).astype(uint8).view(dtype)
    if source == float32 and dtype in NARROW_FLOATS:
        return _to_bfloat16(x) if dtype == bfloat16 else encoded(x, dtype)
    if dtype in NARROW_FLOATS and source in INTEGERS:
        if float_format(dtype).largest < 2**24:  # an integer in its range is a float32
            return x.astype(float32).astype(dtype)
        if x.width == 32:
            return where(abs(x.astype(float32)) >= 2.0**24, _sticky(x, 8), x).astype(float32).astype(dtype)
    if dtype in INTEGERS:
        return _to_long(x.astype(float64), dtype)
    wide = _from_long(x, sticky=dtype != float64) if source in INTEGERS and x.width == 64 else x.astype(float64)
    return (_rounded_to_odd(wide) if dtype in NARROW_FLOATS else wide).astype(dtype)


def _to_bfloat16(x: Value) -> Value:
    bits = x.unsigned
    nearest_even = bits + ((bits >> 16) & 1) + 0x7FFF
    return (where(isnan(x), (bits & 0x8000_0000) | 0x7FC0_0000, nearest_even) >> 16).astype(uint16).view(bfloat16)


def _rounded_to_odd(x: Value) -> Value:
    """A float32 whose last bit is set if it is inexact, so that rounding it further is like rounding once."""
    nearest = x.astype(float32)
    back = nearest.astype(float64)
    toward_zero = where(abs(back) > abs(x), nearest.unsigned - 1, nearest.unsigned)
    return where(back == x, toward_zero, toward_zero | 1).view(float32)


def _sticky(word: Value, count: int) -> Value:
    """With its lowest bits gathered into the next one."""
    mask = (1 << count) - 1
    return (word | ((word & mask) + mask)) & ~mask


def _to_long(x: Value, dtype: DType) -> Value:
    whole = trunc(x)
    high = floor(whole * 2.0**-32)
    return joined(high.astype(word_like(dtype)), fma(high, -(2.0**32), whole).astype(uint32)).view(dtype)


def _from_long(x: Value, sticky: bool) -> Value:
    """A float64. With `sticky` it is fit to be rounded again: what it cannot hold is gathered into one bit."""
    high, low = halves(x)
    upper = high.astype(float64)
    if sticky:
        low = where(abs(upper) >= 2.0**21, _sticky(low, 11), low)
    return fma(upper, 2.0**32, low.astype(float64))
