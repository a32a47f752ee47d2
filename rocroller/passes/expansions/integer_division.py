"""Division of 32- and 64-bit integers, which no GPU has. As in NumPy, dividing by zero gives zero.

A divisor that the compiler or the host knows becomes a multiplication (Granlund and Montgomery, "Division by Invariant
Integers using Multiplication"). Any other is inverted in floating point, and the quotient is then corrected."""

from __future__ import annotations

from rocroller.ir import expr, ops
from rocroller.ir.dtypes import SIGNED, float32, float64, uint32, uint64
from rocroller.ir.expr import Expr, Index
from rocroller.ir.host_functions import division_multiplier, division_shift
from rocroller.passes.expansions.integers import magnitude
from rocroller.passes.expansions.values import Table, Value, multiply_high, native_reciprocal, where

TABLE = Table()


@TABLE.of("floor_divide")
def _floor_divide(x: Value, y: Value) -> Value:
    return where(y == 0, 0, _floored_quotient(x, y))


@TABLE.of("remainder")
def _remainder(x: Value, y: Value) -> Value:
    if _is_power_of_two(y):
        return x & (y - 1)
    return where(y == 0, 0, x - _floored_quotient(x, y) * y)


@TABLE.of("fmod")
def _fmod(x: Value, y: Value) -> Value:
    if x.dtype not in SIGNED:
        return _remainder(x, y)
    rest = (magnitude(x) - _quotient_by_magnitude(magnitude(x), y, spare_bit=True) * magnitude(y)).signed
    return where(y == 0, 0, where(x < 0, -rest, rest))


def index_quotient(x: Value, y: Value) -> Value:
    """x // y, where x is not negative and y is positive, and a signed integer of their width holds both."""
    return _quotient(x.unsigned, y.unsigned, _known(y), spare_bit=True).view(x.dtype)


def _is_power_of_two(y: Value) -> bool:
    return y.constant is not None and y.constant > 0 and y.constant.bit_count() == 1


def _floored_quotient(x: Value, y: Value) -> Value:
    if _is_power_of_two(y):
        return x >> division_shift(y.constant)
    if x.dtype not in SIGNED:
        return _quotient_by_magnitude(x, y, spare_bit=False)
    # A negative quotient is ~((|x| - 1) // |y|).
    if y.constant is not None and y.constant > 0:
        flip = x >> x.width - 1
        dividend = x ^ flip
    else:
        flip = where(((x ^ y) < 0) & (x != 0), x.like(-1), 0)
        dividend = abs(x) + flip
    return _quotient_by_magnitude(dividend.unsigned, y, spare_bit=True).signed ^ flip


def _known(y: Value) -> Index | None:
    """The divisor as a constant or a host expression, before it wraps to its type."""
    if y.constant is not None:
        return int(y.constant)
    source = y.origin
    if source.op in (ops.CONSTANT, ops.NUMBER) and y.site.is_host(number := source.attrs["value"]):
        return expr.call("int", number)  # type: ignore[no-any-return]
    return None


def _quotient_by_magnitude(x: Value, y: Value, *, spare_bit: bool) -> Value:
    known = _known(y)
    if known is not None:
        offset = 2 ** (y.width - 1) if y.dtype in SIGNED else 0
        known = expr.call("abs", (known + offset) % 2**y.width - offset)
    return _quotient(x, magnitude(y) if known is None else y, known, spare_bit=spare_bit)


def _quotient(x: Value, y: Value, known: Index | None, *, spare_bit: bool) -> Value:
    """Unsigned division by `known`, else by y. With `spare_bit`, x is at most half its type's range."""
    if known is None:
        return _word_quotient(x, y) if x.width == 32 else _long_quotient(x, y)
    if isinstance(known, Expr):
        multiplier, shift = expr.call("division_multiplier", known, x.width), expr.call("division_shift", known, lo=0)
        return _by_wide_multiplier(x, multiplier, shift, spare_bit)
    shift = division_shift(known)
    if known.bit_count() <= 1:
        return x >> shift
    scale = 2 ** (x.width + shift - 1)
    if spare_bit or -scale % known <= 2 ** (shift - 1):  # a multiplier of x's width is close enough
        return multiply_high(x, scale // known + 1) >> shift - 1
    return _by_wide_multiplier(x, division_multiplier(known, x.width), shift, spare_bit)


def _by_wide_multiplier(x: Value, multiplier: Index, shift: Index, spare_bit: bool) -> Value:
    """The multiplier has one more bit, above those given, which adds x."""
    high = multiply_high(x, x.like(multiplier))
    if spare_bit:
        return (high + x) >> x.like(shift)
    first = expr.minimum(shift, 1)
    return (((x - high) >> x.like(first)) + high) >> x.like(shift - first)


def _corrected(quotient: Value, rest: Value, y: Value, shortfall: int) -> Value:
    for left in reversed(range(shortfall)):
        short = rest >= y
        quotient = where(short, quotient + 1, quotient)
        rest = where(short, rest - y, rest) if left else rest
    return quotient


def _word_quotient(x: Value, y: Value) -> Value:
    # 2**32 / y, biased so that it is never too large, then one step of Newton's method.
    inverse = (native_reciprocal(y.astype(float32)) * (2.0**32 - 2.0**11)).astype(uint32)
    inverse += multiply_high(inverse, -y * inverse)
    quotient = multiply_high(x, inverse)
    return _corrected(quotient, x - quotient * y, y, shortfall=2)


def _long_quotient(x: Value, y: Value) -> Value:
    # Biased likewise. The first estimate gives some 49 bits of the quotient, and the second gives the others.
    inverse = (1 - 2.0**-50) / y.astype(float64)
    quotient = (x.astype(float64) * inverse).astype(uint64)
    quotient += ((x - quotient * y).astype(float64) * inverse).astype(uint32).astype(uint64)
    return _corrected(quotient, x - quotient * y, y, shortfall=1)
