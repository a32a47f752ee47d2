"""Integer arithmetic: the bit tricks that both ALUs share, and the vector ALU's table."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from rocroller.emulator.findings import Array
from rocroller.emulator.instructions.operands import Operations, low_bits
from rocroller.emulator.storage import UNSIGNED
from rocroller.emulator.waves import LANE, ONES, ZERO, join

_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)
_LANES_BELOW = (np.uint64(1) << LANE.astype(np.uint64)) - 1


def _count(value: Array, count: Array) -> Array:
    """A shift count, as hardware wraps it, in the type of the value."""
    wrapped: Array = (count & 8 * value.itemsize - 1).astype(value.dtype, copy=False)
    return wrapped


def shift_left(value: Array, count: Array) -> Array:
    return value << _count(value, count)


def shift_right(value: Array, count: Array) -> Array:
    return value >> _count(value, count)


def wide(value: Array) -> Array:
    return value.astype(np.int64)


def high_product(a: Array, b: Array) -> Array:
    product: Array = a.astype(np.int64 if a.dtype.kind == "i" else np.uint64) * b
    return product >> 32


def with_carry(exact: Array) -> tuple[Array, Array]:
    return exact, exact >> 32 != 0


def reversed_bits(value: Array) -> Array:
    return _REVERSED_BYTES[np.ascontiguousarray(value).byteswap().view(np.uint8)].view(value.dtype)


def first_set_bit(value: Array) -> Array:
    return np.where(value == 0, ONES, np.bitwise_count(~value & value - 1))


def leading_zeros(value: Array) -> Array:
    return first_set_bit(reversed_bits(value))


def leading_sign_bits(value: Array) -> Array:
    return leading_zeros(np.where(value < 0, ~value, value).view(UNSIGNED[value.itemsize]))


def bit_field(value: Array, offset: Array, width: Array) -> Array:
    spare = (8 * value.itemsize - np.minimum(width, 8 * value.itemsize)).astype(value.dtype)
    return np.where(width == 0, 0, shift_right(value, offset) << spare >> spare)


def bit_mask(width: Array, offset: Array, dtype: type = np.uint32) -> Array:
    return shift_left(shift_left(np.ones_like(width, dtype), width) - 1, offset)


def median(a: Array, b: Array, c: Array) -> Array:
    low, high = np.minimum(a, b), np.maximum(a, b)
    capped = np.minimum(high, c)
    middle: Array = np.maximum(low, capped)
    return middle


def items(value: Array, width: int) -> list[Array]:
    """The fields of `width` bits in a register, lowest first."""
    return [low_bits(value >> shift, width) for shift in range(0, 32, width)]


def truth_table(table: int, a: Array, b: Array, c: Array) -> Array:
    terms = [(a if n & 4 else ~a) & (b if n & 2 else ~b) & (c if n & 1 else ~c) for n in range(8) if table >> n & 1]
    return reduce(operator.or_, terms, np.zeros_like(a))


def _permute_bytes(a: Array, b: Array, selectors: Array) -> Array:
    pool, result = join(b, a), ZERO
    for position, selector in enumerate(items(selectors, 8)):
        byte = (pool >> 8 * (selector & 7)).astype(np.uint32) & 0xFF
        if (selector > 7).any():
            sign = (pool >> 16 * (selector & 3) + 15).astype(np.uint32) & 1
            byte = np.where(selector < 8, byte, np.where(selector < 12, sign, selector > 12) * 0xFF)
        result = result | byte << 8 * position
    return result


def _multiply_add_64(a: Array, b: Array, c: Array) -> tuple[Array, Array]:
    """The sum, and bit 64 of its exact value."""
    product = a.astype(c.dtype) * b
    total = product + c
    carry = total.view(np.uint64) < c.view(np.uint64)
    return total, carry ^ (product < 0) ^ (c < 0)


def _dot(width: int, a: Array, b: Array, c: Array) -> Array:
    return sum((wide(x) * y for x, y in zip(items(a, width), items(b, width), strict=True)), wide(c))


def _differences(width: int, a: Array, b: Array, c: Array) -> Array:
    return sum((abs(wide(x) - y) for x, y in zip(items(a, width), items(b, width), strict=True)), wide(c))


def _masked_differences(a: Array, reference: Array, c: Array) -> Array:
    return sum((abs(wide(x) - y) * (y != 0) for x, y in zip(items(a, 8), items(reference, 8), strict=True)), wide(c))


def _byte_means(a: Array, b: Array, round_up: Array) -> Array:
    """Half of a ^ b is added to what the bytes share, with the bit that halving loses where they round up."""
    means: Array = (a & b) + ((a ^ b) >> 1 & 0x7F7F7F7F) + ((a ^ b) & round_up & 0x01010101)
    return means


def _product_24(a: Array, b: Array) -> Array:
    return wide(low_bits(a, 24)) * low_bits(b, 24)


def _saturated_pair(low: int, high: int, width: int, a: Array, b: Array) -> Array:
    first, second = (np.clip(wide(value), low, high) & (1 << width) - 1 for value in (a, b))
    packed: Array = first | second << width
    return packed


def _reversed(function: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    return lambda a, b: function(b, a)


def _multiply_add(a: Array, b: Array, c: Array) -> Array:
    return np.asarray(a * b + c)


_subtract_from = _reversed(operator.sub)
WRAPPING = (operator.add, operator.sub, _subtract_from, operator.mul, _multiply_add)  # exact only on wider operands
RELATIONS: dict[str, Callable[[Array, Array], Array]] = {
    "lt": operator.lt,
    "eq": operator.eq,
    "le": operator.le,
    "gt": operator.gt,
    "ne": operator.ne,
    "ge": operator.ge,
    "f": lambda a, b: np.zeros((1, 1, 1), bool),
    "t": lambda a, b: np.ones((1, 1, 1), bool),
}


def define_operations(table: Operations) -> None:
    _define_arithmetic(table)
    _define_bit_operations(table)
    for type_ in ("i16", "u16", "i32", "u32", "i64", "u64"):
        for name, relation in RELATIONS.items():
            table.define(f"v_cmp_{name}_{type_}", f"mask = {type_} {type_}", relation)


def _define_arithmetic(table: Operations) -> None:
    define = table.define
    for type_ in ("i16", "u16", "i32", "u32"):
        binary = {"v_add_{}": operator.add, "v_sub_{}": operator.sub, "v_subrev_{}": _subtract_from}
        table.alike(type_, 2, binary | {"v_mul_lo_{}": operator.mul, "v_min_{}": np.minimum, "v_max_{}": np.maximum})
        ternary = {
            "v_min3_{}": lambda a, b, c: np.minimum(np.minimum(a, b), c),
            "v_max3_{}": lambda a, b, c: np.maximum(np.maximum(a, b), c),
            "v_med3_{}": median,
            "v_mad_{} v_mad_legacy_{}": _multiply_add,
        }
        table.alike(type_, 3, ternary)
    for sign in "iu":
        half, word, long = f"{sign}16", f"{sign}32", f"{sign}64"
        two, three = f"{word} = {word} {word}", f"{word} = {word} {word} {word}"
        define(f"v_mul_hi_{word}", two, high_product)
        define(f"v_mul_{word}_{sign}24", two, _product_24)
        define(f"v_mul_hi_{word}_{sign}24", two, lambda a, b: _product_24(a, b) >> 32)
        define(f"v_mad_{word}_{sign}24", three, lambda a, b, c: _product_24(a, b) + c)
        define(f"v_mad_{word}_{half}", f"{word} = {half} {half} {word}", lambda a, b, c: wide(a) * b + c)
        define(f"v_mad_{long}_{word}", f"{long} mask = {word} {word} {long}", _multiply_add_64)
        for count in (2, 4, 8):
            suffix = f"{word}_{sign}{32 // count}"
            define(f"v_dot{count}_{suffix} v_dot{count}c_{suffix}", three, partial(_dot, 32 // count))
    define("v_add_co_u32", "u32 mask = u32 u32", lambda a, b: with_carry(wide(a) + b))
    define("v_sub_co_u32", "u32 mask = u32 u32", lambda a, b: with_carry(wide(a) - b))
    define("v_subrev_co_u32", "u32 mask = u32 u32", lambda a, b: with_carry(wide(b) - a))
    define("v_addc_co_u32", "u32 mask = u32 u32 mask", lambda a, b, carry: with_carry(wide(a) + b + carry))
    define("v_subb_co_u32", "u32 mask = u32 u32 mask", lambda a, b, borrow: with_carry(wide(a) - b - borrow))
    define("v_subbrev_co_u32", "u32 mask = u32 u32 mask", lambda a, b, borrow: with_carry(wide(b) - a - borrow))
    define("v_lshl_add_u64", "u64 = u64 u32 u64", lambda a, count, c: (a << (count & 7)) + c)
    for width in (8, 16, 32):
        define(f"v_sad_u{width}", "u32 = u32 u32 u32", partial(_differences, width))
    define("v_sad_hi_u8", "u32 = u32 u32 u32", lambda a, b, c: (_differences(8, a, b, ZERO) << 16) + c)
    define("v_msad_u8", "u32 = u32 u32 u32", _masked_differences)
    define("v_lerp_u8", "u32 = u32 u32 u32", _byte_means)
    define("v_prng_b32", "u32 = u32", lambda a: a << 1 ^ (a >> 31) * 197)
    define("v_cvt_pk_u16_u32", "u32 = u32 u32", partial(_saturated_pair, 0, 0xFFFF, 16))
    define("v_cvt_pk_i16_i32", "u32 = i32 i32", partial(_saturated_pair, -0x8000, 0x7FFF, 16))
    define("v_sat_pk_u8_i16", "u32 = i32", lambda a: _saturated_pair(0, 0xFF, 8, *items(a, 16)))
    for name, low, high in (("v_ashr_pk_i8_i32", -0x80, 0x7F), ("v_ashr_pk_u8_i32", 0, 0xFF)):
        pack = partial(_saturated_pair, low, high, 8)
        define(name, "u16 = i32 i32 u32", lambda a, b, n, pack=pack: pack(shift_right(a, n), shift_right(b, n)))


def _define_bit_operations(table: Operations) -> None:
    define = table.define
    unary: dict[str, Callable[..., Array]] = {
        "v_mov_b32 v_accvgpr_read_b32 v_accvgpr_write_b32 v_accvgpr_mov_b32": lambda a: a,
        "v_not_b32": operator.invert,
        "v_bfrev_b32": reversed_bits,
        "v_ffbh_u32": leading_zeros,
        "v_ffbl_b32": first_set_bit,
    }
    binary: dict[str, Callable[..., Array]] = {
        "v_and_b32": operator.and_,
        "v_or_b32": operator.or_,
        "v_xor_b32": operator.xor,
        "v_xnor_b32": lambda a, b: ~(a ^ b),
        "v_bfm_b32": bit_mask,
        "v_bcnt_u32_b32": lambda a, b: np.bitwise_count(a) + b,
        "v_mbcnt_lo_u32_b32": lambda a, b: np.bitwise_count(a & _LANES_BELOW) + b,
        "v_mbcnt_hi_u32_b32": lambda a, b: np.bitwise_count(a & _LANES_BELOW >> 32) + b,
    }
    ternary: dict[str, Callable[..., Array]] = {
        "v_bfi_b32": lambda mask, a, b: mask & a | ~mask & b,
        "v_alignbit_b32": lambda a, b, count: join(b, a) >> (count & 31),
        "v_alignbyte_b32": lambda a, b, count: join(b, a) >> 8 * (count & 3),
        "v_perm_b32": _permute_bytes,
        "v_xad_u32": lambda a, b, c: (a ^ b) + c,
        "v_lshl_add_u32": lambda a, count, c: shift_left(a, count) + c,
        "v_add_lshl_u32": lambda a, b, count: shift_left(a + b, count),
        "v_add3_u32": lambda a, b, c: a + b + c,
        "v_lshl_or_b32": lambda a, count, c: shift_left(a, count) | c,
        "v_and_or_b32": lambda a, b, c: a & b | c,
        "v_or3_b32": lambda a, b, c: a | b | c,
    }
    for sources, functions in enumerate((unary, binary, ternary), 1):
        table.alike("u32", sources, functions)
    define("v_bfe_u32", "u32 = u32 u32 u32", lambda a, offset, width: bit_field(a, offset, width & 31))
    define("v_bfe_i32", "i32 = i32 u32 u32", lambda a, offset, width: bit_field(a, offset, width & 31))
    define("v_ffbh_i32", "u32 = i32", leading_sign_bits)
    define("v_mov_b64", "u64 = u64", lambda a: a)
    define("v_cndmask_b32", "u32 = u32 u32 mask", lambda a, b, mask: np.where(mask, b, a))
    for bits in (16, 32, 64):
        count = "u16" if bits == 16 else "u32"
        define(f"v_lshlrev_b{bits}", f"u{bits} = {count} u{bits}", _reversed(shift_left))
        define(f"v_lshrrev_b{bits}", f"u{bits} = {count} u{bits}", _reversed(shift_right))
        define(f"v_ashrrev_i{bits}", f"i{bits} = {count} i{bits}", _reversed(shift_right))
        define(f"v_bitop3_b{bits}", f"u{bits} = u{bits} u{bits} u{bits}", truth_table)
