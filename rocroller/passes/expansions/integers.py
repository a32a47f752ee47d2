"""Integer arithmetic, other than division. It wraps, as NumPy's does."""

from __future__ import annotations

from rocroller.ir.dtypes import SIGNED, uint8, uint32, uint64
from rocroller.ir.ops import Op
from rocroller.passes.expansions.values import (
    Table,
    Value,
    apply,
    halves,
    joined,
    leading_zeros,
    maximum,
    minimum,
    multiply_high,
    where,
    word_like,
)

ON_WORDS = Table(
    minimum=lambda x, y: where(x < y, x, y),
    maximum=lambda x, y: where(x > y, x, y),
    fmin=minimum,
    fmax=maximum,
    absolute=lambda x: maximum(x, -x) if x.dtype in SIGNED else x,
    sign=lambda x: minimum(maximum(x, -1) if x.dtype in SIGNED else x, 1),
    reciprocal=lambda x: where(magnitude(x) == 1, x, 0),
    left_shift=lambda x, count: where(count.unsigned < x.width, x << (count & x.width - 1), 0),
)
ON_ANY_WIDTH = Table()  # where a narrow type takes fewer steps than a word would


def _widened(x: Value) -> Value:
    return x.astype(word_like(x.dtype)) if x.width < 32 else x


def in_words(op: Op, *args: Value) -> Value:
    """An operation on narrow integers, which are widened for it."""
    assert op.result_type is not None
    return apply(op, *map(_widened, args)).astype(op.result_type([arg.dtype for arg in args]))


def magnitude(x: Value) -> Value:
    """The absolute value, unsigned, so that the most negative number has one too."""
    return abs(x).unsigned


def compare_across_signs(op: Op, x: Value, y: Value) -> Value:
    """NumPy compares an int64 with a uint64 by value."""
    if x.dtype in SIGNED:
        return where(x < 0, apply(op, x.like(-1), 0), apply(op, x.unsigned, y))
    return where(y < 0, apply(op, y.like(0), -1), apply(op, x, y.unsigned))


@ON_WORDS.of("right_shift")
def _right_shift(x: Value, count: Value) -> Value:
    if x.dtype in SIGNED:
        return x >> minimum(count.unsigned, x.width - 1).signed
    return where(count < x.width, x >> (count & x.width - 1), 0)


@ON_WORDS.of("bitwise_count")
def _bitwise_count(x: Value) -> Value:
    ones = (1 << x.width) - 1
    pairs = magnitude(x)
    pairs -= (pairs >> 1) & ones // 3
    nibbles = (pairs & ones // 5) + ((pairs >> 2) & ones // 5)
    octets = (nibbles + (nibbles >> 4)) & ones // 17
    return (octets * (ones // 255) >> x.width - 8).astype(uint8)


@ON_ANY_WIDTH.of("multiply_high")
def _multiply_high(x: Value, y: Value) -> Value:
    if x.width < 32:
        return (_widened(x) * _widened(y) >> x.width).astype(x.dtype)
    if x.dtype in SIGNED:
        return multiply_high(x.unsigned, y.unsigned).signed - where(x < 0, y, 0) - where(y < 0, x, 0)
    (x_high, x_low), (y_high, y_low) = halves(x), halves(y)
    first = _long_product(x_high, y_low) + multiply_high(x_low, y_low).astype(uint64)
    second = _long_product(x_low, y_high) + (first & 0xFFFF_FFFF)
    return _long_product(x_high, y_high) + (first >> 32) + (second >> 32)


def _long_product(x: Value, y: Value) -> Value:
    return joined(multiply_high(x, y), x * y)


def power_by_squaring(x: Value, exponent: int) -> Value:
    if exponent == 0:
        return x.like(1)
    root = power_by_squaring(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


@ON_ANY_WIDTH.of("power")
def _power(x: Value, y: Value) -> Value:
    """NumPy refuses negative exponents. Here they give the true power, truncated."""
    square, exponent = _widened(x), _widened(y)
    if y.constant is not None and y.constant >= 0:
        return power_by_squaring(square, y.constant).astype(x.dtype)
    result = square.like(1)
    for bit in range(x.width):
        square = square * square if bit else square
        result = where((exponent & 1 << bit) != 0, result * square, result)
    if x.dtype in SIGNED:
        result = where((exponent < 0) & (magnitude(_widened(x)) != 1), 0, result)
    return result.astype(x.dtype)


def _trailing_zeros(x: Value) -> Value:
    """As a value of x's type. Zero gives the highest bit's place."""
    if x.width == 64:
        high, low = halves(x)
        count = _trailing_zeros(where(low == 0, high, low))
        return where(low == 0, count + 32, count).astype(uint64)
    marked = x | 1 << 31
    return 31 - leading_zeros(marked & -marked)


def _gcd_of_magnitudes(x: Value, y: Value, width: int) -> Value:
    """Stein's algorithm. Each step at least halves the sum of two odd numbers, until they are equal."""
    first, second = x >> _trailing_zeros(x), y >> _trailing_zeros(y)
    for bits_left in range(width, 0, -1):
        if bits_left == 31 and width == 64:  # words will do, unless the two are equal already
            settled, large = first == second, first
            first, second = first.astype(uint32), second.astype(uint32)
        first, difference = minimum(first, second), maximum(first, second)
        difference -= first
        second = where(difference == 0, first, difference >> _trailing_zeros(difference))
    odd = where(settled, large, first.astype(uint64)) if width == 64 else first
    return where((x == 0) | (y == 0), x | y, odd << _trailing_zeros(x | y))


@ON_ANY_WIDTH.of("gcd")
def _gcd(x: Value, y: Value) -> Value:
    return _gcd_of_magnitudes(magnitude(_widened(x)), magnitude(_widened(y)), x.width).astype(x.dtype)


@ON_ANY_WIDTH.of("lcm")
def _lcm(x: Value, y: Value) -> Value:
    first, second = magnitude(_widened(x)), magnitude(_widened(y))
    return (first // _gcd_of_magnitudes(first, second, x.width) * second).astype(x.dtype)
