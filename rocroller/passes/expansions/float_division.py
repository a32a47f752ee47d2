"""Remainders and floored quotients of floats. The remainder is exact however large the quotient is."""

from __future__ import annotations

import math

from rocroller.ir.dtypes import float32, float64
from rocroller.passes.expansions.floats import is_ordinary, power_of_two, scaled, split
from rocroller.passes.expansions.values import Table, Value, copysign, floor, fma, isfinite, rint, where

TABLE = Table()
_SQUARINGS = {float32: 2, float64: 5}  # enough to bring any difference of exponents below 70


class _Modulo:
    """Exact arithmetic on float64s that are multiples of the last place of a modulus in [1, 2).

    A number stands for that multiple, and results are those nearest zero."""

    def __init__(self, modulus: Value) -> None:
        self.modulus, self.inverse = modulus, 1 / modulus

    def reduced(self, x: Value) -> Value:
        """For a quotient of at most 2**51."""
        return fma(-rint(x * self.inverse), self.modulus, x)

    def product(self, x: Value, y: Value, factor: Value) -> Value:
        """x * y * factor, where the factor is 1 or 2."""
        count = y * 2.0**52
        head = x * count
        return self.reduced((self.reduced(self.reduced(head)) + fma(x, count, -head)) * factor)


@TABLE.of("fmod")
def _fmod(x: Value, y: Value) -> Value:
    """The mantissa of x, times two to the difference of the exponents, modulo the mantissa of y."""
    (dividend, above), (divisor, below) = split(abs(x)), split(abs(y))
    modulo, gap, squarings = _Modulo(divisor.astype(float64)), above - below, _SQUARINGS[x.dtype]
    power = modulo.reduced(power_of_two((gap >> squarings) - 52, float64))
    for bit in reversed(range(squarings)):
        power = modulo.product(power, power, where((gap & 1 << bit) != 0, power.like(2), 1))
    rest = modulo.product(power, modulo.reduced(dividend.astype(float64)), power.like(1))
    rest = where(rest < 0, rest + modulo.modulus, rest).astype(x.dtype)
    ordinary = where(isfinite(x) & is_ordinary(y), copysign(scaled(rest, below), x), math.nan)
    return where(abs(x) < abs(y), x, ordinary)


def _falls_short(rest: Value, y: Value) -> Value:
    """Whether truncation and flooring give different quotients."""
    return (rest != 0) & ((rest < 0) ^ (y < 0))


@TABLE.of("remainder")
def _remainder(x: Value, y: Value) -> Value:
    rest = _fmod(x, y)
    return copysign(where(_falls_short(rest, y), rest + y, rest), y)


@TABLE.of("floor_divide")
def _floor_divide(x: Value, y: Value) -> Value:
    """In the steps that Python and NumPy take, so that huge quotients round alike."""
    rest = where(y == 0, 0, _fmod(x, y))
    truncated = (x - rest) / y
    quotient = where(_falls_short(rest, y), truncated - 1, truncated)
    whole = floor(quotient)
    return copysign(where(quotient - whole > 0.5, whole + 1, whole), (x.unsigned ^ y.unsigned).view(x.dtype))
