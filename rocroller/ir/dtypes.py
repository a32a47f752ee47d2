"""Element types. They are NumPy's own dtypes, so this module only names and classifies them."""

from __future__ import annotations

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, Any]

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

SIGNED = frozenset({int8, int16, int32, int64})
UNSIGNED = frozenset({uint8, uint16, uint32, uint64})
INTEGERS = SIGNED | UNSIGNED
NARROW_FLOATS = frozenset({float16, bfloat16})  # stored and multiplied as they are, otherwise carried in float32
FLOATS = NARROW_FLOATS | {float32, float64}
SUPPORTED = INTEGERS | FLOATS | {bool_}

UNSIGNED_OF_SIZE = {dtype.itemsize: dtype for dtype in UNSIGNED}
SIGNED_OF_SIZE = {dtype.itemsize: dtype for dtype in SIGNED}
BY_NAME = {dtype.name: dtype for dtype in SUPPORTED}


def accumulator_of(operand: DType) -> DType:
    """The type in which a matrix product of such operands is summed."""
    if operand.itemsize >= 4:
        return operand
    return float32 if operand in FLOATS else int32


def convert(value: Any, dtype: DType) -> Any:
    """A number or an array as `dtype`, wrapping and overflowing silently, as a device does."""
    if type(value) is int and dtype in INTEGERS:
        value = np.uint64(value % 2**64)
    with np.errstate(all="ignore"):
        return np.asarray(value).astype(dtype)[()]


def bits_of(value: float, dtype: DType) -> int:
    """The bit pattern of a constant."""
    if dtype in INTEGERS or dtype == bool_:
        return int(value) % (1 << 8 * dtype.itemsize)
    return int.from_bytes(convert(value, dtype).tobytes(), "little")
