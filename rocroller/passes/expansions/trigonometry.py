"""The circular functions and their inverses.

Angles of any size are reduced as Payne and Hanek do: of 2 / pi, only the bits that decide the fraction of a turn are
multiplied. With no memory to index, selects pick them."""

from __future__ import annotations

import math

from rocroller.ir.dtypes import float32, float64, uint32, uint64
from rocroller.passes.expansions.coefficients import ARCSIN, ARCTAN, COS, HALF_PI, SIN, TURNS_PER_RADIAN, TWO_OVER_PI
from rocroller.passes.expansions.floats import FORMATS, head_and_tail, odd_series, polynomial
from rocroller.passes.expansions.values import (
    Table,
    Value,
    copysign,
    fma,
    halves,
    isfinite,
    multiply_high,
    signbit,
    sqrt,
    where,
)

TABLE = Table()


def _reduce_float32(x: Value) -> tuple[Value, Value]:
    wide, rounder = x.astype(float64), FORMATS[float64].rounder
    head, tail = map(wide.like, TWO_OVER_PI[0])
    for exponent, window in list(TWO_OVER_PI.items())[1:]:
        beyond = x >= 2.0**exponent
        head, tail = where(beyond, window[0], head), where(beyond, window[1], tail)
    rounded = fma(wide, head, rounder)
    fraction = fma(wide, tail, fma(wide, head, rounder - rounded))
    return rounded.unsigned.astype(uint32), (fraction * HALF_PI[0]).astype(float32)


def _bits_of_turns(start: Value) -> list[Value]:
    """Three words of 1 / (2 * pi), from `start` bits after a leading word of zeros."""
    words = [start.site.number(word, uint64) for word in (0, *TURNS_PER_RADIAN)]
    for step in (16, 8, 4, 2, 1):
        further = (start & 64 * step) != 0
        moved = [where(further, later, word) for word, later in zip(words[: step + 3], words[step:], strict=False)]
        words = moved + words[len(moved) : step + 3]
    shift = (start & 63).astype(uint64)
    return [(words[at] << shift) | (words[at + 1] >> 1 >> (shift ^ 63)) for at in range(3)]


def _reduce_float64(x: Value) -> tuple[Value, Value]:
    bits = x.unsigned
    mantissa = (bits & 2**52 - 1) | 2**52
    first, second, third = _bits_of_turns((bits >> 52).astype(uint32) - (1023 + 52 - 64))
    # The fraction of a turn, to 128 bits.
    partial = mantissa * second
    low = partial + multiply_high(mantissa, third)
    high = mantissa * first + multiply_high(mantissa, second) + (low < partial).astype(uint64)
    quadrant = ((high + 2**61) >> 62).astype(uint32)
    # What is left, in units of 2**-64 quadrants, as the sum of two floats.
    upper, lower = (word.astype(float64) for word in halves(((high << 2) | (low >> 62)).signed))
    head = fma(upper, 2.0**32, lower)
    tail = fma((low << 2).astype(float64), 2.0**-64, fma(upper, 2.0**32, -head) + lower)
    unit, unit_tail = (part * 2.0**-64 for part in HALF_PI)
    angle = fma(head, unit, fma(head, unit_tail, tail * unit))
    small = x < math.pi / 4
    return where(small, 0, quadrant), where(small, x, where(isfinite(x), angle, math.nan))


def _in_quadrant(x: Value) -> tuple[Value, Value, Value]:
    """The uint32 count of right angles nearest to |x|, and the sine and cosine of what is left."""
    quadrant, angle = (_reduce_float32 if x.dtype == float32 else _reduce_float64)(abs(x))
    square = angle * angle
    return quadrant, odd_series(angle, SIN), fma(square, polynomial(square, COS[x.dtype]), 1)


def _sine(quadrant: Value, sine: Value, cosine: Value) -> Value:
    value = where((quadrant & 1) != 0, cosine, sine)
    return where((quadrant & 2) != 0, -value, value)


def _with_parity_of(x: Value, of_magnitude: Value) -> Value:
    return where(signbit(x), -of_magnitude, of_magnitude)


@TABLE.of("sin")
def _sin(x: Value) -> Value:
    return _with_parity_of(x, _sine(*_in_quadrant(x)))


@TABLE.of("cos")
def _cos(x: Value) -> Value:
    quadrant, sine, cosine = _in_quadrant(x)
    return _sine(quadrant + 1, sine, cosine)


@TABLE.of("tan")
def _tan(x: Value) -> Value:
    quadrant, sine, cosine = _in_quadrant(x)
    odd = (quadrant & 1) != 0
    return _with_parity_of(x, where(odd, -cosine, sine) / where(odd, sine, cosine))


def _subtracted_from(right_angles: int, angle: Value) -> Value:
    head, tail = head_and_tail(HALF_PI, angle)
    return right_angles * head - (angle - right_angles * tail)


def _small_arcsin(x: Value) -> tuple[Value, Value]:
    """Whether |x| is above a half. If so, half of arccos(|x|), and otherwise arcsin(x)."""
    steep = abs(x) > 0.5
    return steep, odd_series(where(steep, sqrt(fma(abs(x), -0.5, 0.5)), x), ARCSIN)


@TABLE.of("arcsin")
def _arcsin(x: Value) -> Value:
    steep, angle = _small_arcsin(x)
    return copysign(where(steep, _subtracted_from(1, angle + angle), angle), x)


@TABLE.of("arccos")
def _arccos(x: Value) -> Value:
    steep, angle = _small_arcsin(x)
    twice = angle + angle
    return where(steep, where(x < 0, _subtracted_from(2, twice), twice), _subtracted_from(1, angle))


def _first_quadrant_angle(steep: Value, slope: Value) -> Value:
    angle = odd_series(slope, ARCTAN)
    return where(steep, _subtracted_from(1, angle), angle)


@TABLE.of("arctan")
def _arctan(x: Value) -> Value:
    size = abs(x)
    return copysign(_first_quadrant_angle(size > 1, where(size > 1, 1 / size, size)), x)


@TABLE.of("arctan2")
def _arctan2(y: Value, x: Value) -> Value:
    rise, run = abs(y), abs(x)
    steep = rise > run
    slope = where(steep, run, rise) / where(steep, rise, run)
    angle = _first_quadrant_angle(steep, where(rise == run, where(run == 0, run, 1), slope))  # for zeros and infinities
    return copysign(where(signbit(x), _subtracted_from(2, angle), angle), y)
