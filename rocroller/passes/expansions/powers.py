"""Powers and cube roots of floats."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from rocroller.ir import ops
from rocroller.ir.dtypes import float32, float64
from rocroller.passes.expansions.coefficients import ATANH_BEYOND_CUBE, LN2, THIRD
from rocroller.passes.expansions.exponentials import precise_exp, precise_exp2
from rocroller.passes.expansions.floats import is_ordinary, polynomial, power_of_two, split
from rocroller.passes.expansions.integers import power_by_squaring
from rocroller.passes.expansions.logarithms import LEAST_MANTISSA, with_special_logarithms
from rocroller.passes.expansions.values import (
    Table,
    Value,
    apply,
    copysign,
    fma,
    isfinite,
    isinf,
    native_exp2,
    native_log2,
    native_reciprocal,
    rsqrt,
    sqrt,
    trunc,
    where,
)

TABLE = Table()
_BY_EXPONENT: dict[float, Callable[[Value], Value]] = {
    0.5: sqrt,  # as NumPy does, though C's pow differs at -0.0 and -inf
    -0.5: lambda x: where(x == -math.inf, 0, rsqrt(x + 0.0)),
    -1: lambda x: 1 / x,
    -2: lambda x: power_by_squaring(1 / x, 2),
}


class _Pair(NamedTuple):
    """A number of twice a float's precision, as an unevaluated sum."""

    head: Value
    tail: Value

    def times(self, other: _Pair) -> _Pair:
        head = self.head * other.head
        return _Pair(head, fma(self.tail, other.head, fma(self.head, other.tail, fma(self.head, other.head, -head))))

    def plus(self, smaller: _Pair) -> _Pair:
        head = self.head + smaller.head
        return _Pair(head, (self.head - head) + smaller.head + (self.tail + smaller.tail))


def _long_log(x: Value) -> _Pair:
    """To about 2**-64, since an exponential magnifies its error up to 745 times."""
    mantissa, exponent = split(x, LEAST_MANTISSA)
    zero, above, below = x.like(0), mantissa - 1, mantissa + 1
    inverse = 1 / below
    ratio = above * inverse
    s = _Pair(ratio, fma(ratio, (below - 1) - mantissa, fma(-ratio, below, above)) * inverse)
    z = s.times(s)
    series = _Pair(*map(x.like, THIRD)).plus(_Pair(z.head * polynomial(z.head, ATANH_BEYOND_CUBE[float64]), zero))
    half = s.plus(s.times(z).times(series))
    octaves = _Pair(exponent.astype(float64), zero).times(_Pair(*map(x.like, LN2)))
    head, tail = octaves.plus(_Pair(2 * half.head, 2 * half.tail))
    return _Pair(with_special_logarithms(x, head), tail)


def _power_of_magnitude(x: Value, y: Value) -> Value:
    if x.dtype == float32:
        return precise_exp2(y.astype(float64) * apply(ops.TABLE["log2"], x.astype(float64))).astype(float32)
    return precise_exp(*_long_log(x).times(_Pair(y, y.like(0))))


@TABLE.of("power", "float_power")
def _power(x: Value, y: Value) -> Value:
    if y.constant in range(5):
        return power_by_squaring(x, int(y.constant))
    if y.constant in _BY_EXPONENT:
        return _BY_EXPONENT[y.constant](x)
    if x.constant == 2:
        return apply(ops.TABLE["exp2"], y)
    size = _power_of_magnitude(abs(x), y)
    whole = trunc(y) == y
    signed = where(whole & (trunc(y * 0.5) != y * 0.5), copysign(size, x), size)
    defined = where((x < 0) & isfinite(x) & ~whole, math.nan, signed)
    return where((x == 1) | (y == 0) | ((x == -1) & isinf(y)), 1, defined)


@TABLE.of("cbrt")
def _cbrt(x: Value) -> Value:
    mantissa, exponent = split(abs(x))
    third = exponent // 3
    cube = mantissa * power_of_two(exponent - third * 3, x.dtype)
    estimate = native_exp2(native_log2(cube.astype(float32)) * THIRD[0])
    slope = native_reciprocal(-3 * estimate * estimate).astype(x.dtype)
    root = estimate.astype(x.dtype)
    for _ in range(x.width // 32):  # each step of Newton's method gains 20 bits
        root = fma(fma(root * root, root, -cube), slope, root)
    return where(is_ordinary(x), copysign(root * power_of_two(third, x.dtype), x), x)
