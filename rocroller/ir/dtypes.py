"""Element types. They are NumPy's own dtypes, so this module only names and classifies them."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

type DType = np.dtype[Any]
type Array = np.ndarray[Any, Any]

bool_: DType = np.dtype(np.bool_)
int8: DType = np.dtype(np.int8)
int16: DType = np.dtype(np.int16)
int32: DType = np.dtype(np.int32)
int64: DType = np.dtype(np.int64)
uint8: DType = np.dtype(np.uint8)
uint16: DType = np.dtype(np.uint16)
uint32: DType = np.dtype(np.uint32)
uint64: DType = np.dtype(np.uint64)
float16: DType = np.dtype(np.float16)
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float32: DType = np.dtype(np.float32)
float64: DType = np.dtype(np.float64)

# Each of these takes a byte, whose low bits it fills.
float8_e4m3fn: DType = np.dtype(ml_dtypes.float8_e4m3fn)
float8_e5m2: DType = np.dtype(ml_dtypes.float8_e5m2)
float8_e4m3fnuz: DType = np.dtype(ml_dtypes.float8_e4m3fnuz)
float8_e5m2fnuz: DType = np.dtype(ml_dtypes.float8_e5m2fnuz)
float8_e8m0fnu: DType = np.dtype(ml_dtypes.float8_e8m0fnu)
float6_e2m3fn: DType = np.dtype(ml_dtypes.float6_e2m3fn)
float6_e3m2fn: DType = np.dtype(ml_dtypes.float6_e3m2fn)
float4_e2m1fn: DType = np.dtype(ml_dtypes.float4_e2m1fn)
int4: DType = np.dtype(ml_dtypes.int4)
uint4: DType = np.dtype(ml_dtypes.uint4)

OCP_FLOAT8 = (float8_e4m3fn, float8_e5m2)
FNUZ_FLOAT8 = (float8_e4m3fnuz, float8_e5m2fnuz)
PACKED_WIDTHS = {float6_e2m3fn: 6, float6_e3m2fn: 6, float4_e2m1fn: 4, int4: 4, uint4: 4}  # in bits

SIGNED = frozenset({int8, int16, int32, int64})
UNSIGNED = frozenset({uint8, uint16, uint32, uint64})
INTEGERS = SIGNED | UNSIGNED
NIBBLES = frozenset({int4, uint4})  # stored as they are, otherwise carried in int8
MINIFLOATS = frozenset({*OCP_FLOAT8, *FNUZ_FLOAT8, float8_e8m0fnu, *PACKED_WIDTHS}) - NIBBLES
NARROW_FLOATS = MINIFLOATS | {float16, bfloat16}  # stored and multiplied as they are, otherwise carried in float32
FLOATS = NARROW_FLOATS | {float32, float64}
SUPPORTED = INTEGERS | NIBBLES | FLOATS | {bool_}

UNSIGNED_OF_SIZE = {dtype.itemsize: dtype for dtype in UNSIGNED}
SIGNED_OF_SIZE = {dtype.itemsize: dtype for dtype in SIGNED}
BY_NAME = {dtype.name: dtype for dtype in SUPPORTED}


class FloatFormat(NamedTuple):
    width: int  # in bits
    fraction: int  # its bits
    least_exponent: int  # of a normal number
    lowest: float  # the ends of the finite range
    largest: float
    has_nan: bool
    has_infinity: bool
    has_negative_zero: bool


@cache
def float_format(dtype: DType) -> FloatFormat:
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    nan, infinity, zero = convert([np.nan, np.inf, -0.0], dtype).tolist()
    specials = nan != nan, infinity == np.inf, str(zero) == "-0.0"
    return FloatFormat(info.bits, info.nmant, info.minexp, float(info.min), float(info.max), *specials)


def accumulator_of(operand: DType) -> DType:
    """The type in which a matrix product of such operands is summed."""
    if operand.itemsize >= 4:
        return operand
    return float32 if operand in FLOATS else int32


def convert(value: Any, dtype: DType) -> Any:
    """A number or an array as `dtype`, wrapping and overflowing silently, as a device does."""
    if type(value) is int and (dtype in INTEGERS or dtype in NIBBLES):
        value = np.uint64(value % 2**64)
    with np.errstate(all="ignore"):
        array = np.asarray(value)
        if array.dtype != dtype and not np.can_cast(array.dtype, dtype, "unsafe"):  # ml_dtypes lacks some pairs
            array = array.astype(float32)
        return array.astype(dtype)[()]


def bits_of(value: float, dtype: DType) -> int:
    """The bit pattern of a constant."""
    if dtype in INTEGERS or dtype == bool_:
        return int(value) % (1 << 8 * dtype.itemsize)
    return int.from_bytes(convert(value, dtype).tobytes(), "little")
