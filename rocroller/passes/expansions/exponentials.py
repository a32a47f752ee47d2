"""Exponentials, and the functions that are made of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from rocroller.ir import ops
from rocroller.ir.dtypes import DType, float32, float64, int32
from rocroller.passes.expansions.coefficients import ERF, ERFC, EXPM1, LN2, LOG2_E, SINH, TANH
from rocroller.passes.expansions.floats import FORMATS, head_and_tail, odd_series, polynomial, power_of_two, scaled
from rocroller.passes.expansions.values import (
    Table,
    Value,
    copysign,
    fma,
    fmax,
    fmin,
    maximum,
    minimum,
    native_exp2,
    native_reciprocal,
    rint,
    where,
)

TABLE = Table()


def _octaves(dtype: DType) -> int:
    """Beyond this many, either way, an exponential is zero or infinite."""
    return sum(FORMATS[dtype]) + 4


def _clipped(x: Value, low: float, high: float) -> Value:
    return minimum(maximum(x, low), high)


def _small_expm1(x: Value) -> Value:
    return fma(x * x, polynomial(x, EXPM1[x.dtype]), x)


def _reduced(x: Value) -> tuple[Value, Value]:
    """An int32 n and a small r such that x = n * ln(2) + r."""
    head, tail = head_and_tail(LN2, x)
    n = rint(x * LOG2_E[0])
    return n.astype(int32), fma(n, -tail, fma(n, -head, x))


def precise_exp(x: Value, tail: Value | None = None, halved: bool = False) -> Value:
    """exp(x + tail) within about 1 ULP, which leaves room for further steps."""
    bound = _octaves(x.dtype) * LN2[0]
    n, rest = _reduced(_clipped(x, -bound, bound))
    if tail is not None:
        rest += where(abs(x) < bound, tail, 0)
    return scaled(1 + _small_expm1(rest), n - 1 if halved else n)


def decay(x: Value) -> Value:
    """exp(-abs(x)) within about 1 ULP. In float32 it needs to be clipped and scaled on one side only."""
    if x.dtype == float64:
        return precise_exp(-abs(x))
    size, (head, tail) = minimum(abs(x), _octaves(float32) * LN2[0]), head_and_tail(LN2, x)
    zero = FORMATS[float32].rounder + 127 + 64
    biased = fma(size, -LOG2_E[0], zero)
    n = biased - zero
    small, scale = _small_expm1(fma(n, -tail, fma(n, -head, -size))), (biased.unsigned << 23).view(float32)
    return fma(small, scale, scale) * 2.0**-64


def precise_exp2(x: Value) -> Value:
    x = _clipped(x, -_octaves(x.dtype), _octaves(x.dtype))
    n = rint(x)
    return scaled(1 + _small_expm1((x - n) * LN2[0]), n.astype(int32))


@TABLE.of("exp")
def _exp(x: Value) -> Value:
    if x.dtype == float64:
        return precise_exp(x)
    if (negated := x.operands_of(ops.NEGATIVE)) and (inner := negated[0].operands_of(ops.ABSOLUTE)):
        return decay(inner[0])  # which a sigmoid beside it shares
    # Only n is clipped: what is then left for the hardware overflows, underflows or is NaN as it should.
    head, tail = head_and_tail(LOG2_E, x)
    zero = FORMATS[float32].rounder + 127
    biased = fmin(fmax(fma(x, head, zero), zero - 126), zero + 127)
    return native_exp2(fma(x, tail, fma(x, head, zero - biased))) * (biased.unsigned << 23).view(float32)


@TABLE.of("exp2")
def _exp2(x: Value) -> Value:
    if x.dtype == float64:
        return precise_exp2(x)
    tiny = x < -100
    return native_exp2(where(tiny, x + 64, x)) * where(tiny, x.like(2.0**-64), 1)


@TABLE.of("expm1")
def _expm1(x: Value) -> Value:
    form = FORMATS[x.dtype]
    n, rest = _reduced(_clipped(x, -40, (form.bias + 1.25) * LN2[0]))
    half = power_of_two(n - 1, x.dtype)  # the whole could overflow where the result does not
    return where(abs(x) < 2.0**-60, x, 2 * fma(half, _small_expm1(rest), half - 0.5))


def _odd_function(x: Value, series: Mapping[DType, Sequence[float]], beyond_one: Value) -> Value:
    return copysign(where(abs(x) < 1, odd_series(x, series), beyond_one), x)


def _reciprocal(x: Value) -> Value:
    """For a term that is a small part of the result."""
    return native_reciprocal(x) if x.dtype == float32 else 1 / x


def _minor_exp2(x: Value) -> Value:
    return native_exp2(x) if x.dtype == float32 else precise_exp2(x)


@TABLE.of("sinh")
def _sinh(x: Value) -> Value:
    half = precise_exp(abs(x), halved=True)
    return _odd_function(x, SINH, fma(_reciprocal(half), -0.25, half))


@TABLE.of("cosh")
def _cosh(x: Value) -> Value:
    half = precise_exp(abs(x), halved=True)
    return half + 0.25 / half


@TABLE.of("tanh")
def _tanh(x: Value) -> Value:
    return _odd_function(x, TANH, fma(_reciprocal(_minor_exp2(abs(x) * (2 * LOG2_E[0])) + 1), -2, 1))


@TABLE.of("sigmoid")
def _sigmoid(x: Value) -> Value:
    small = decay(x)
    top, bottom = where(x < 0, small, 1), 1 + small
    if x.dtype == float64:
        return top / bottom
    inverse = native_reciprocal(bottom)  # of a number from 1 to 2, so the quotient needs no scaling
    estimate = top * inverse
    return fma(fma(estimate, -bottom, top), inverse, estimate)


@TABLE.of("erf")
def _erf(x: Value) -> Value:
    beyond_one = fmin(abs(x), 4 if x.dtype == float32 else 6) - 1
    large = copysign(1 - _minor_exp2(polynomial(beyond_one, ERFC[x.dtype])), x)
    return where(abs(x) >= 1, large, fma(x, polynomial(x * x, ERF[x.dtype]), x))
