"""The float operations that only compare, choose and move bits, and the tools that the other expansions share."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rocroller.ir import dtypes, ops
from rocroller.ir.dtypes import DType, float32, float64, int32
from rocroller.passes.expansions.values import (
    Table,
    Value,
    copysign,
    fma,
    isfinite,
    isinf,
    isnan,
    maximum,
    minimum,
    native_rsqrt,
    sqrt,
    where,
)


class Format(NamedTuple):
    fraction_bits: int
    bias: int

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def rounder(self) -> float:
        """Adding this rounds a smaller number to an integer, which the sum's low bits then hold."""
        return 1.5 * 2.0**self.fraction_bits


FORMATS = {float32: Format(23, 127), float64: Format(52, 1023)}

TABLE = Table(
    isnan=lambda x: x != x,
    isinf=lambda x: abs(x) == math.inf,
    isfinite=lambda x: abs(x) < math.inf,
    signbit=lambda x: x.signed < 0,
    fabs=abs,
    copysign=lambda x, y: (abs(x).unsigned | (y.unsigned & 1 << x.width - 1)).view(x.dtype),
    sign=lambda x: where(x > 0, 1, where(x < 0, -1, abs(x))),
    heaviside=lambda x, at_zero: where(x > 0, 1, where(x < 0, 0, where(x == 0, at_zero, x))),
    reciprocal=lambda x: 1 / x,
    spacing=lambda x: where(x == 0, x.unsigned.like(1).view(x.dtype), (x.unsigned + 1).view(x.dtype) - x),
    **dict.fromkeys(("deg2rad", "radians"), lambda x: x * (x.like(math.pi) / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: x * (180 / x.like(math.pi))),
)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """By Horner's rule. The constant term comes first."""
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def odd_series(x: Value, series: Mapping[DType, Sequence[float]]) -> Value:
    """x + x**3 * P(x**2). Negative zero may lose its sign."""
    square = x * x
    return fma(x * square, polynomial(square, series[x.dtype]), x)


def head_and_tail(number: tuple[float, float], like: Value) -> tuple[float, float]:
    """A constant given as the sum of two float64s, as the sum of two floats of a value's type."""
    head = like.like(number[0]).constant
    return head, number[0] - head + number[1]


def power_of_two(exponent: Value, dtype: DType) -> Value:
    """For an int32 exponent in the range of normal numbers."""
    form = FORMATS[dtype]
    biased = (exponent + form.bias).astype(dtypes.SIGNED_OF_SIZE[dtype.itemsize])
    return (biased << form.fraction_bits).view(dtype)


def scaled(x: Value, exponent: Value) -> Value:
    """x * 2**exponent, rounded once, for x near 1 and an exponent in twice the range of normal numbers."""
    half = exponent >> 1
    return x * power_of_two(half, x.dtype) * power_of_two(exponent - half, x.dtype)


def split_normal(x: Value, least: float = 1.0) -> tuple[Value, Value]:
    """m in [least, 2 * least) and an int32 k such that x = m * 2**k, for a positive normal x."""
    fraction_bits = FORMATS[x.dtype].fraction_bits
    exponent = (x.signed - x.like(least).signed) >> fraction_bits
    return (x.signed - (exponent << fraction_bits)).view(x.dtype), exponent.astype(int32)


def split(x: Value, least: float = 1.0) -> tuple[Value, Value]:
    """The same, for any positive finite x."""
    subnormal = x < FORMATS[x.dtype].smallest_normal
    mantissa, exponent = split_normal(where(subnormal, x * 2.0**64, x), least)
    return mantissa, where(subnormal, exponent - 64, exponent)


def is_ordinary(x: Value) -> Value:
    """Whether x is finite and not zero."""
    return isfinite(x) & (x != 0)


def is_never_subnormal(x: Value) -> bool:
    """Whether x is a sum such as `variance + epsilon`. What cancels a constant leaves zero or a normal number."""
    source = x.origin
    addends = source.args[-2:] if source.op is ops.ADD else source.args[2:] if source.op is ops.FMA else ()
    return any(addend.op is ops.CONSTANT and abs(addend.attrs["value"]) > 2.0**-70 for addend in addends)


@TABLE.of("minimum")
def _minimum(x: Value, y: Value) -> Value:
    x, y = (y, x) if x.constant is not None else (x, y)
    return where((x >= y) | isnan(y), y, x)


@TABLE.of("maximum")
def _maximum(x: Value, y: Value) -> Value:
    x, y = (y, x) if x.constant is not None else (x, y)
    return where((x <= y) | isnan(y), y, x)


@TABLE.of("nextafter")
def _nextafter(x: Value, toward: Value) -> Value:
    bits = x.signed
    neighbour = where((toward > x) ^ (x < 0), bits + 1, bits - 1).view(x.dtype)
    neighbour = where(x == 0, copysign(bits.like(1).view(x.dtype), toward), neighbour)
    return where(isnan(x), x, where((x == toward) | isnan(toward), toward, neighbour))


@TABLE.of("ldexp")
def _ldexp(x: Value, exponent: Value) -> Value:
    def clipped(n: Value, bound: int) -> Value:
        return minimum(maximum(n, -bound), bound)

    mantissa, own = split(abs(x))
    total = clipped(own + clipped(exponent, 2**14).astype(int32), 2 * FORMATS[x.dtype].bias - 2)
    return where(is_ordinary(x), copysign(scaled(mantissa, total), x), x)


@TABLE.of("rsqrt")
def _rsqrt(x: Value) -> Value:
    if x.dtype == float64:
        return 1 / sqrt(x)
    if is_never_subnormal(x):
        return native_rsqrt(x)
    scale = where(x < FORMATS[float32].smallest_normal, x.like(2.0**12), 1)
    return native_rsqrt(x * scale * scale) * scale


@TABLE.of("hypot")
def _hypot(x: Value, y: Value) -> Value:
    bias = FORMATS[x.dtype].bias
    limit, factor, size = 2.0 ** (bias * 2 // 5), 2.0 ** (bias * 3 // 4), abs(x) + abs(y)
    scale = where(size > limit, 1 / factor, where(size < 1 / limit, x.like(factor), 1))
    undo = where(size > limit, factor, where(size < 1 / limit, x.like(1 / factor), 1))
    a, b = x * scale, y * scale
    return where(isinf(x) | isinf(y), math.inf, sqrt(fma(a, a, b * b)) * undo)
