"""Float arithmetic that NumPy lacks: fused multiply-add, the division helpers, and hardware's edge cases."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from functools import cache

import numpy as np

from rocroller.emulator.findings import Array, some
from rocroller.emulator.storage import UNSIGNED

_SPLITTER = 2.0**27 + 1
_TINY_F32 = float(np.finfo(np.float32).tiny)


def bits_of(value: Array) -> Array:
    return value.view(UNSIGNED[value.itemsize])


def flushed(value: Array) -> Array:
    """Denormals become zeros of their sign."""
    small = abs(value) < np.finfo(value.dtype).tiny
    return np.where(small, value * 0, value) if some(small) else value


def _quiet_bit(value: Array) -> int:
    return 1 << np.finfo(value.dtype).nmant - 1


def is_signalling(value: Array) -> Array:
    signalling: Array = np.isnan(value) & (bits_of(value) & _quiet_bit(value) == 0)
    return signalling


def quieted(value: Array) -> Array:
    return np.where(np.isnan(value), (bits_of(value) | _quiet_bit(value)).view(value.dtype), value)


def extremum(greatest: bool, ignores_nan: bool, a: Array, b: Array) -> Array:
    """The larger or smaller, with -0 below +0. Only a quiet NaN can be ignored."""
    result: Array = np.maximum(a, b) if greatest else np.minimum(a, b)
    if some(result == 0):
        zero = bits_of(a) & bits_of(b) if greatest else bits_of(a) | bits_of(b)
        result = np.where(a == b, zero.view(a.dtype), result)
    if some(unordered := np.isnan(result)):
        result = quieted(result)
        if ignores_nan:
            other = np.where(np.isnan(a), b, a)
            result = np.where(unordered & ~is_signalling(a) & ~is_signalling(b), other, result)
    return result


def _sum_and_error(a: Array, b: Array) -> tuple[Array, Array]:
    total = a + b
    taken = total - a
    return total, (a - (total - taken)) + (b - taken)


def _sum_to_odd(a: Array, b: Array) -> Array:
    """A sum of doubles that has its last bit set if it is inexact, so that rounding it again does no harm."""
    total, error = _sum_and_error(a, b)
    inexact = (abs(error) > 0) & (bits_of(total) & 1 == 0)
    return np.where(inexact, np.nextafter(total, error * np.inf), total)


def fma(a: Array, b: Array, c: Array, scale: Array | None = None) -> Array:
    """(a * b + c) * 2**scale, rounded once."""
    if a.dtype == np.float64:
        return _fma_f64(a, b, c, scale)
    product = a.astype(np.float64) * b  # exact
    if a.dtype == np.float32 and scale is None:
        total = product + c
        result: Array = total.astype(np.float32)
        halfway = bits_of(total).astype(np.uint32) << 3 == 1 << 31
        if not some(halfway) and not some((abs(result) <= _TINY_F32) & (total != 0)):
            return result
    total = _sum_to_odd(product, c.astype(np.float64))
    return (total if scale is None else np.ldexp(total, scale)).astype(a.dtype)


def _halves(value: Array) -> tuple[Array, Array]:
    spread = value * _SPLITTER
    high = spread - (spread - value)
    return high, value - high


def _fma_f64(a: Array, b: Array, c: Array, scale: Array | None) -> Array:
    """Boldo and Melquiond's emulation where nothing can overflow or underflow, and exact fractions elsewhere."""
    a, b, c, scale = np.broadcast_arrays(a, b, c, 0 if scale is None else scale)
    product = a * b
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    product_error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total, error = _sum_and_error(c, product)
    fused = total + _sum_to_odd(error, product_error)
    finite = np.isfinite(a) & np.isfinite(b)
    ordinary = finite & np.isfinite(c) & (a != 0) & (b != 0)
    result = np.ldexp(np.where(ordinary, fused, np.where(finite & np.isinf(c), c, product + c)), scale)
    extreme = ordinary & (~np.isfinite(fused) | (abs(product) < 2.0**-900) | (scale != 0))
    for lane in zip(*extreme.nonzero(), strict=True):
        exact = (Fraction(a[lane]) * Fraction(b[lane]) + Fraction(c[lane])) * Fraction(2) ** int(scale[lane])
        try:
            result[lane] = float(exact)
        except OverflowError:
            result[lane] = np.inf if exact > 0 else -np.inf
    return np.asarray(result)


def _exponent(value: Array) -> Array:
    """The biased exponent field."""
    return (bits_of(abs(value)) >> np.finfo(value.dtype).nmant).astype(np.int32)


def _division_scale(value: Array) -> int:
    return 16 * value.itemsize


def div_scale(value: Array, denominator: Array, numerator: Array) -> tuple[Array, Array]:
    """Scale one side of a division away from the ends of the range; the mask says that the quotient changes."""
    limits, step = np.finfo(value.dtype), _division_scale(value)
    below, above = _exponent(denominator), _exponent(numerator)
    reach, top = limits.maxexp * 3 // 4, 2 * limits.maxexp - 3
    lowest = limits.nmant + (value.itemsize == 8)
    if min(below.min(), above.min()) > lowest and below.max() < top and abs(above - below).max() < reach:
        return value, np.zeros((1, 1, 1), bool)
    huge_denominator = abs(denominator) > 1 / limits.tiny
    tiny_quotient = abs(numerator / denominator) < limits.tiny
    cases = [  # the condition, the power of two for `value`, and whether the quotient changes
        (above - below >= reach, step * (value == denominator), True),
        (below == 0, step, False),
        (huge_denominator & tiny_quotient, -step * (value == denominator), True),
        (huge_denominator, -step, False),
        (tiny_quotient, step * (value == numerator), True),
        (above <= lowest, step, False),
    ]
    conditions, powers, changes = zip(*cases, strict=True)
    zero = (numerator == 0) | (denominator == 0)
    scaled = np.where(zero, np.nan, np.ldexp(value, np.select(conditions, powers).astype(np.int32)))
    return scaled, np.select(conditions, changes, False) & ~zero


def div_fmas(a: Array, b: Array, quotient: Array, scaled: Array) -> Array:
    if not some(scaled):
        return fma(a, b, quotient)
    step = _division_scale(a)
    return fma(a, b, quotient, np.where(scaled, np.where(abs(quotient) >= 2, step, -step), 0).astype(np.int32))


def div_fixup(quotient: Array, denominator: Array, numerator: Array) -> Array:
    """Give the quotient its sign, and settle zeros, infinities, NaNs, and what is far out of range."""
    exact = numerator / denominator
    settled = ~np.isfinite(exact) | (exact == 0)
    signed: Array = np.copysign(quotient, exact)
    return np.where(settled, exact, signed) if some(settled) else signed


@cache
def _two_over_pi(bits: int) -> int:
    """2 / pi as an integer with `bits` fraction bits, by Machin's formula."""
    one = 1 << bits + 64

    def arctan_of_inverse(n: int) -> int:
        return sum((-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(bits // 4))

    return (2 * one << bits) // (16 * arctan_of_inverse(5) - 4 * arctan_of_inverse(239))


def trig_preop(value: Array, segment: Array) -> Array:
    """The 53 bits of 2 / pi that matter for reducing an angle of this size."""
    exponent, known = _exponent(value), 1201
    shift = 53 * (segment & 31).astype(np.int32) + np.maximum(exponent - 1077, 0)
    chunk = np.vectorize(lambda by: float(_two_over_pi(known) << int(by) >> known - 53 & (1 << 53) - 1), [np.float64])
    return np.asarray(np.ldexp(chunk(shift), np.where(exponent >= 1968, 128, 0) - 53 - shift))


def to_integer(dtype: type, rounding: Callable[[Array], Array], value: Array) -> Array:
    """Conversions saturate, and take NaN to zero."""
    limits = np.iinfo(dtype)
    rounded = np.clip(rounding(value.astype(np.float64)), limits.min, limits.max)
    return np.where(np.isnan(rounded), 0, rounded).astype(dtype)


def to_bfloat16(value: Array) -> Array:
    """The bits of the nearest bfloat16, in a dword."""
    bits = bits_of(value)
    return np.where(np.isnan(value), bits >> 16 | 0x40, bits + 0x7FFF + (bits >> 16 & 1) >> 16)


def from_bfloat16(bits: Array) -> Array:
    return (bits.astype(np.uint32) << 16).view(np.float32)
