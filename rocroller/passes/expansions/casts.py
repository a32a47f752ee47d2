"""Conversions that a target lacks, bit for bit as NumPy and ml_dtypes make them.

NumPy's round once. ml_dtypes rounds to float32 first."""

from __future__ import annotations

from rocroller.ir.dtypes import (
    INTEGERS,
    MINIFLOATS,
    NARROW_FLOATS,
    NIBBLES,
    DType,
    bfloat16,
    bool_,
    float16,
    float32,
    float64,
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
        whole = x.astype(int32) if source in INTEGERS else where(abs(x) < 2.0**31, x.astype(int32), 0)
        return (whole & 15).astype(uint8).view(dtype)
    if source == float32 and dtype in NARROW_FLOATS:
        return _to_bfloat16(x) if dtype == bfloat16 else encoded(x, dtype)
    if dtype in NARROW_FLOATS and (source, dtype) != (float64, float16):  # an integer that float16 holds stays exact
        return x.astype(float32).astype(dtype)
    if dtype in INTEGERS:
        return _to_long(x.astype(float64), dtype)
    wide = _from_long(x, sticky=dtype != float64) if source in INTEGERS and x.width == 64 else x.astype(float64)
    return (_rounded_to_odd(wide) if dtype == float16 else wide).astype(dtype)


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


def _to_long(x: Value, dtype: DType) -> Value:
    whole = trunc(x)
    high = floor(whole * 2.0**-32)
    return joined(high.astype(word_like(dtype)), fma(high, -(2.0**32), whole).astype(uint32)).view(dtype)


def _from_long(x: Value, sticky: bool) -> Value:
    """A float64. With `sticky` it is fit to be rounded again: what it cannot hold is gathered into one bit."""
    high, low = halves(x)
    upper = high.astype(float64)
    if sticky:
        low = where(abs(upper) >= 2.0**21, (low | ((low & 0x7FF) + 0x7FF)) & ~0x7FF, low)
    return fma(upper, 2.0**32, low.astype(float64))
