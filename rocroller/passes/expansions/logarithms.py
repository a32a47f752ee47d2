"""Logarithms, and the functions that are made of them."""

from __future__ import annotations

import math
from collections.abc import Callable

from rocroller.ir.dtypes import float32
from rocroller.passes.expansions.coefficients import ATANH, LN2, LOG1P, LOG2_E, LOG10_2, LOG10_E
from rocroller.passes.expansions.exponentials import decay, precise_exp2
from rocroller.passes.expansions.floats import head_and_tail, polynomial, power_of_two, split, split_normal
from rocroller.passes.expansions.values import Table, Value, copysign, fma, fmax, native_reciprocal, sqrt, where

LEAST_MANTISSA = math.sqrt(0.5)  # which centres mantissas on 1
_ONE = (1.0, 0.0)
_HUGE = 2.0**30  # from here on, 1 is nothing beside x * x

TABLE = Table(
    log=lambda x: _logarithm(x, _ONE, LN2),
    log2=lambda x: _logarithm(x, LOG2_E, _ONE),
    log10=lambda x: _logarithm(x, LOG10_E, LOG10_2),
    logaddexp=lambda x, y: _log_of_sum(x, y, decay, 1),
    logaddexp2=lambda x, y: _log_of_sum(x, y, lambda gap: precise_exp2(-abs(gap)), LOG2_E[0]),
)


def _from_parts(f: Value, exponent: Value, log_e: tuple[float, float], log_2: tuple[float, float]) -> Value:
    """The logarithm of (1 + f) * 2**exponent, in the base in which e and 2 have the logarithms given."""
    s = f * native_reciprocal(f + 2) if f.dtype == float32 else f / (f + 2)
    z = s * s
    # ln(1 + f) = 2 * atanh(s), and 2 * s = f - s * f, so the error of s stays out of the leading term.
    excess = s * fma(z, polynomial(z, [2 * coefficient for coefficient in ATANH[f.dtype]]), -f)
    terms = [(f, *head_and_tail(log_e, f)), (exponent.astype(f.dtype), *head_and_tail(log_2, f))]
    total = excess * log_e[0]
    for value, _, tail in terms:
        total = fma(value, tail, total) if tail else total
    for value, head, _ in terms:
        total = fma(value, head, total)
    return total


def with_special_logarithms(x: Value, ordinary: Value) -> Value:
    """`ordinary` where x is positive and finite, and elsewhere x's logarithm."""
    return where(x > 0, where(x < math.inf, ordinary, x), where(x == 0, x.like(-math.inf), math.nan))


def _logarithm(x: Value, log_e: tuple[float, float], log_2: tuple[float, float]) -> Value:
    mantissa, exponent = split(x, LEAST_MANTISSA)
    return with_special_logarithms(x, _from_parts(mantissa - 1, exponent, log_e, log_2))


@TABLE.of("log1p")
def _log1p(x: Value) -> Value:
    total = 1 + x
    mantissa, exponent = split_normal(total, LEAST_MANTISSA)
    scale = power_of_two(-exponent, x.dtype)
    f = where(x < _HUGE, fma(x, scale, scale - 1), mantissa - 1)  # the first has what the sum rounded away
    return where(x == 0, x, with_special_logarithms(total, _from_parts(f, exponent, _ONE, LN2)))


def log1p_of_fraction(x: Value) -> Value:
    """For x from 0 to 1, or NaN."""
    return fma(x * x, polynomial(x, LOG1P[float32]), x) if x.dtype == float32 else _log1p(x)


def _log_of_sum(x: Value, y: Value, fading: Callable[[Value], Value], log_e: float) -> Value:
    gap = where(x == y, 0, x - y)  # for equal infinities
    return fma(log1p_of_fraction(fading(gap)), log_e, fmax(x, y))


def _log1p_unless_huge(x: Value, moderate: Value) -> Value:
    """log1p(moderate), or for a huge x, log(2 * x)."""
    huge = x > _HUGE
    return _log1p(where(huge, x - 1, moderate)) + where(huge, x.like(LN2[0]), 0)


@TABLE.of("arcsinh")
def _arcsinh(x: Value) -> Value:
    size = abs(x)
    return copysign(_log1p_unless_huge(size, fma(size, size / (1 + sqrt(fma(x, x, 1))), size)), x)


@TABLE.of("arccosh")
def _arccosh(x: Value) -> Value:
    t = x - 1
    return where(x < 1, math.nan, _log1p_unless_huge(x, t + sqrt(fma(t, t, t + t))))


@TABLE.of("arctanh")
def _arctanh(x: Value) -> Value:
    size = abs(x)
    return copysign(0.5 * _log1p((size + size) / (1 - size)), x)
