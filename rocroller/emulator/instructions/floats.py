"""The vector ALU's float operations and conversions."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial

import numpy as np

from rocroller.emulator.findings import Array
from rocroller.emulator.instructions import rounding
from rocroller.emulator.instructions.integers import RELATIONS, items
from rocroller.emulator.instructions.operands import DTYPES, Operations, low_bits
from rocroller.emulator.instructions.rounding import bits_of, extremum, flushed, fma, from_bfloat16, to_integer

Function = Callable[..., Array]

_larger, _smaller = partial(extremum, True, True), partial(extremum, False, True)
_UNRELIABLE_F64_BITS = (1 << 24) - 2  # not the last: without it, refining can never round 1 / (2 - 2**-52) up


def _thrice(function: Function) -> Function:
    return lambda a, b, c: function(function(a, b), c)


def _median(a: Array, b: Array, c: Array) -> Array:
    middle = _larger(_smaller(a, b), _smaller(_larger(a, b), c))
    return np.where(np.isnan(a) | np.isnan(b) | np.isnan(c), _smaller(_smaller(a, b), c), middle)


def _fraction(a: Array) -> Array:
    one = a.dtype.type(1)
    part, most = a - np.floor(a), np.nextafter(one, 0 * one)
    return np.asarray(np.minimum(part, most))


def _unfused(a: Array, b: Array, c: Array) -> Array:
    return flushed(flushed(flushed(a) * flushed(b)) + flushed(c))


def _legacy_product(a: Array, b: Array) -> Array:
    return np.where((a == 0) | (b == 0), 0, a * b)


def _is_in_class(a: Array, classes: Array) -> Array:
    size = abs(a)
    rank = 1 * (size > 0) + (size >= np.finfo(a.dtype).tiny) + np.isinf(a)
    number = np.where(np.isnan(a), ~rounding.is_signalling(a), np.where(np.signbit(a), 5 - rank, 6 + rank))
    return np.asarray(classes >> number & 1 != 0)


def _of_turns(function: Function) -> Function:
    return lambda a: function(2 * np.pi * np.fmod(a.astype(np.float64), 1))


def _approximate(function: Function, a: Array) -> Array:
    """f32 transcendentals flush denormals. Those of f64 are only a first guess, which code must refine."""
    if a.dtype == np.float64:
        return np.asarray(bits_of(function(a)) & ~np.uint64(_UNRELIABLE_F64_BITS)).view(np.float64)
    if a.dtype == np.float32:
        return flushed(function(flushed(a)).astype(np.float32, copy=False))
    return function(a.astype(np.float32))


def _exponent(a: Array) -> Array:
    return np.where(np.isfinite(a), np.frexp(a)[1], 0)


def _pair(low: Array, high: Array) -> Array:
    return np.asarray(low.astype(np.uint32) | high.astype(np.uint32) << 16)


def _to_half(a: Array) -> Array:
    return bits_of(a.astype(np.float16))


def _to_half_truncated(a: Array) -> Array:
    nearest = a.astype(np.float16)
    return np.asarray(bits_of(nearest) - (abs(nearest) > abs(a)))


def _from_half(bits: Array) -> Array:
    return bits.astype(np.uint16).view(np.float16)


def _dot(widen: Function, a: Array, b: Array, c: Array) -> Array:
    return sum((widen(x).astype(np.float64) * widen(y) for x, y in zip(items(a, 16), items(b, 16), strict=True)), c)


def _insert_byte(a: Array, position: Array, bytes_: Array) -> Array:
    shift = 8 * (position & 3)
    return np.asarray(bytes_ & ~(0xFF << shift) | to_integer(np.uint8, np.rint, a) << shift)


_TRANSCENDENTALS: dict[str, Function] = {
    "v_exp_{}": np.exp2,
    "v_log_{}": np.log2,
    "v_rcp_{} v_rcp_iflag_{}": np.reciprocal,
    "v_rsq_{}": lambda a: 1 / np.sqrt(a.astype(np.float64)),
    "v_sqrt_{}": np.sqrt,
    "v_sin_{}": _of_turns(np.sin),
    "v_cos_{}": _of_turns(np.cos),
}
_UNARY: dict[str, Function] = {
    "v_trunc_{}": np.trunc,
    "v_ceil_{}": np.ceil,
    "v_floor_{}": np.floor,
    "v_rndne_{}": np.rint,
    "v_fract_{}": _fraction,
    "v_frexp_mant_{}": lambda a: np.frexp(a)[0],
    **{names: partial(_approximate, function) for names, function in _TRANSCENDENTALS.items()},
}
_BINARY: dict[str, Function] = {
    "v_add_{}": operator.add,
    "v_sub_{}": operator.sub,
    "v_subrev_{}": lambda a, b: b - a,
    "v_mul_{}": operator.mul,
    "v_mul_legacy_{}": _legacy_product,
    "v_min_{}": _smaller,
    "v_max_{}": _larger,
}
_TERNARY: dict[str, Function] = {
    "v_fma_{} v_fma_legacy_{} v_fmac_{} v_fmamk_{} v_fmaak_{}": fma,
    "v_mad_{} v_mad_legacy_{} v_mac_{} v_madmk_{} v_madak_{}": _unfused,
    "v_min3_{}": _thrice(_smaller),
    "v_max3_{}": _thrice(_larger),
    "v_med3_{}": _median,
    "v_minimum3_{}": _thrice(partial(extremum, False, False)),
    "v_maximum3_{}": _thrice(partial(extremum, True, False)),
    "v_div_fixup_{} v_div_fixup_legacy_{}": rounding.div_fixup,
}
_ORDERED: dict[str, Function] = {
    **{name: RELATIONS[name] for name in ("f", "lt", "eq", "le", "gt", "ge")},
    "lg": lambda a, b: (a < b) | (a > b),
    "o": lambda a, b: (a == a) & (b == b),
}
_OPPOSITES = {"f": "tru", "o": "u"}


def define_operations(table: Operations) -> None:
    define = table.define
    for type_ in ("f16", "f32", "f64"):
        for sources, functions in enumerate((_UNARY, _BINARY, _TERNARY), 1):
            table.alike(type_, sources, functions)
        integer, three = "i16" if type_ == "f16" else "i32", f" {type_}" * 3
        define(f"v_ldexp_{type_}", f"{type_} = {type_} {integer}", np.ldexp)
        define(f"v_frexp_exp_{integer}_{type_}", f"{integer} = {type_}", _exponent)
        define(f"v_div_scale_{type_}", f"{type_} mask = {three}", rounding.div_scale)
        define(f"v_div_fmas_{type_}", f"{type_} = {three} mask", rounding.div_fmas)
        define(f"v_cmp_class_{type_}", f"mask = {type_} u32", _is_in_class)
        for name, holds in _ORDERED.items():
            signature, opposite = f"mask = {type_} {type_}", _OPPOSITES.get(name, f"n{name}")
            define(f"v_cmp_{name}_{type_}", signature, holds)
            define(f"v_cmp_{opposite}_{type_}", signature, lambda a, b, holds=holds: ~holds(a, b))
    define("v_mad_legacy_f32", "f32 = f32 f32 f32", lambda a, b, c: flushed(flushed(_legacy_product(a, b)) + c))
    define("v_trig_preop_f64", "f64 = f64 u32", rounding.trig_preop)
    define("v_dot2_f32_f16 v_dot2c_f32_f16", "f32 = u32 u32 f32", partial(_dot, _from_half))
    define("v_dot2_f32_bf16 v_dot2c_f32_bf16", "f32 = u32 u32 f32", partial(_dot, from_bfloat16))
    _define_conversions(table)


def _define_conversions(table: Operations) -> None:
    define = table.define
    for result, dtype in DTYPES.items():
        for source in DTYPES:
            # A float result is rounded as it is written.
            convert = (lambda a: a) if dtype.kind == "f" else partial(to_integer, dtype.type, np.trunc)
            define(f"v_cvt_{result}_{source}", f"{result} = {source}", convert)
    define("v_cvt_flr_i32_f32", "i32 = f32", partial(to_integer, np.int32, np.floor))
    define("v_cvt_rpi_i32_f32", "i32 = f32", partial(to_integer, np.int32, lambda a: np.floor(a + 0.5)))
    define("v_cvt_off_f32_i4", "f32 = i32", lambda a: low_bits(a, 4) / 16)
    for byte in range(4):
        define(f"v_cvt_f32_ubyte{byte}", "f32 = u32", lambda a, shift=8 * byte: a >> shift & 0xFF)
    define("v_cvt_f32_bf16", "f32 = u16", from_bfloat16)
    define("v_cvt_pk_u8_f32", "u32 = f32 u32 u32", _insert_byte)
    define("v_pack_b32_f16", "u32 = f16 f16", lambda a, b: _pair(bits_of(a), bits_of(b)))
    narrowings: dict[str, Function] = {
        "v_cvt_pk_f16_f32": _to_half,
        "v_cvt_pkrtz_f16_f32": _to_half_truncated,
        "v_cvt_pk_bf16_f32": rounding.to_bfloat16,
        "v_cvt_pknorm_u16_f32": lambda a: to_integer(np.uint16, np.rint, np.clip(a, 0, 1) * np.float64(0xFFFF)),
        "v_cvt_pknorm_i16_f32": lambda a: bits_of(
            to_integer(np.int16, np.rint, np.clip(a, -1, 1) * np.float64(0x7FFF))
        ),
    }
    for name, narrow in narrowings.items():
        define(name, "u32 = f32 f32", lambda a, b, narrow=narrow: _pair(narrow(a), narrow(b)))
