"""float32 functions in few instructions, for results that a 16-bit float will hold.

They are within 2**-16 relative, and right for special and subnormal operands. Results below 2**-126 may be zero."""

from __future__ import annotations

import math

from rocroller.ir import ops
from rocroller.ir.dtypes import float32
from rocroller.passes.expansions.coefficients import LN2, LOG2_E, LOG10_2, REDUCED_ERFC
from rocroller.passes.expansions.floats import FORMATS, is_never_subnormal, polynomial
from rocroller.passes.expansions.values import (
    Table,
    Value,
    copysign,
    fma,
    native_exp2,
    native_log2,
    native_reciprocal,
    rsqrt,
    where,
)

FORMS = Table(
    exp=lambda x: _exp(x, 1),
    exp2=native_exp2,
    sigmoid=lambda x: native_reciprocal(_exp(x, -1) + 1),
    sqrt=lambda x: native_reciprocal(rsqrt(x)),
    log=lambda x: _logarithm(x, LN2[0]),
    log2=lambda x: _logarithm(x, 1),
    log10=lambda x: _logarithm(x, LOG10_2[0]),
)
# 1 + f(x), as in GELU. The sum needs no care near zero, and keeps its accuracy where f(x) nears -1.
ONE_PLUS = Table(tanh=lambda x: native_reciprocal(fma(_exp(x, -2), 0.5, 0.5)))


def _is_moderate(constant: float | None) -> bool:
    return constant is not None and 2.0**-60 < abs(constant) < 2.0**60


def _times(x: Value, factor: float) -> Value:
    """With x's own sign change or constant factor folded in."""
    if negated := x.operands_of(ops.NEGATIVE):
        return _times(negated[0], -factor)
    factors = x.operands_of(ops.MULTIPLY)
    for scale, other in zip(factors, reversed(factors), strict=True):
        if _is_moderate(scale.constant) and _is_moderate(factor * scale.constant):
            return _times(other, factor * scale.constant)
    return x * factor


def _exp(x: Value, factor: float) -> Value:
    return native_exp2(_times(x, factor * LOG2_E[0]))


@FORMS.of("divide")
def _divide(x: Value, y: Value) -> Value:
    """The native reciprocal flushes, so a divisor at either end of the range is scaled first.

    What depends on y alone is computed once for a broadcast divisor, when the lane's equal scalars are merged."""
    if _is_moderate(y.constant):
        return _times(x, 1 / y.constant)
    if inverse := y.operands_of(ops.NATIVE_RECIPROCAL):
        return x * inverse[0]
    if y.origin.op is ops.NATIVE_RECIPROCAL:
        return x * native_reciprocal(y)
    if is_never_subnormal(y):
        if x.constant is not None and abs(x.constant) <= 1:
            return x * native_reciprocal(y)
        return x * (native_reciprocal(y * 0.125) * 0.125)
    scale = where(abs(y) > 2.0**96, 2.0**-32, where(abs(y) < 2.0**-96, y.like(2.0**32), 1))
    return x * scale * native_reciprocal(y * scale)


@FORMS.of("reciprocal")
def _reciprocal(x: Value) -> Value:
    return _divide(x.like(1), x)


def _logarithm(x: Value, log_2: float) -> Value:
    tiny = x < FORMATS[float32].smallest_normal
    octaves = native_log2(where(tiny, x * 2.0**32, x))
    # Near 1 the hardware's error is absolute.
    f = x - 1
    near_one = f * polynomial(f, [log_2 * LOG2_E[0] / term for term in (1, -2, 3)])
    return where(abs(f) < 2.0**-5, near_one, where(tiny, octaves - 32, octaves) * log_2)


@FORMS.of("tanh")
def _tanh(x: Value) -> Value:
    return where(abs(x) < 0.08, x * fma(x * x, -1 / 3, 1), fma(native_reciprocal(_exp(x, 2) + 1), -2, 1))


def _erfc_of_magnitude(x: Value) -> Value:
    return native_exp2(abs(x) * polynomial(abs(x), REDUCED_ERFC[float32]))


@FORMS.of("erf")
def _erf(x: Value) -> Value:
    slope = 2 / math.sqrt(math.pi)
    return where(abs(x) < 2.0**-4, x * fma(x * x, -slope / 3, slope), copysign(1 - _erfc_of_magnitude(x), x))


@ONE_PLUS.of("erf")
def _one_plus_erf(x: Value) -> Value:
    tail = _erfc_of_magnitude(x)
    return where(x < 0, tail, 2 - tail)
