"""Arrays with awkward strides, offsets and values, inside buffers whose other elements must not change."""

from math import prod
from typing import NamedTuple

import numpy as np

from tests.generator.oracle import PACKED_BITS, is_float

INTEGERS = ("int8", "int16", "int32", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
FLOATS = ("float16", "bfloat16", "float32", "float32", "float64")
DTYPES = ("bool", *INTEGERS, *FLOATS, *FLOATS)
NARROW = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float6_e2m3fn", "float4_e2m1fn")
LAYOUTS = ("C",) * 7 + ("F", "F", "gaps", "reversed", "offset", "padded")
_MARGIN = 256  # bytes on each side, which keeps the alignment


class Argument(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    layout: str = "C"  # one of LAYOUTS, or "broadcast"
    has_extremes: bool = False
    overlaps: str | None = None  # the argument whose buffer it lies in, if it fits there
    packs: str | None = None  # the type of the elements that its bytes hold


def _geometry(shape, layout):
    """The first element's offset and the strides, in elements, and the length of all that they span."""
    order = list(range(len(shape)))[:: 1 if layout == "F" else -1]
    strides, extent = [0] * len(shape), 2 if layout == "gaps" else 1
    for place, axis in enumerate(order):
        if not (layout == "broadcast" and axis == 0):
            strides[axis] = extent
            extent *= max(shape[axis], 1) + (-shape[axis] % 16 if layout == "padded" and not place else 0)
    if layout == "reversed" and prod(shape):
        return extent - 1, [-stride for stride in strides], extent
    return int(layout == "offset"), strides, extent + 1


def _elements(generator, count, dtype, has_extremes):
    if dtype.kind == "b":
        return generator.random(count) < 0.5
    if dtype.name == "float8_e8m0fnu":
        return generator.choice([0.5, 1, 2], count).astype(dtype)
    x = generator.integers(0 if dtype.kind == "u" else -3, 4, count).astype(dtype)
    if has_extremes:
        if is_float(dtype):
            extremes = np.array([np.nan, np.inf, -np.inf, -0.0, 0.5], dtype)
        else:
            limits = np.iinfo(dtype)
            extremes = np.array([limits.min, limits.max, limits.max // 2 + 1, limits.max // 3, limits.min + 1], dtype)
        places = generator.integers(0, count, generator.choice([2, 1 + count // 50, 1 + count // 4]))
        x[places] = generator.choice(extremes, len(places))
    return x


def _packed(generator, count, dtype):
    codes = _elements(generator, 2 * count, np.dtype(dtype), has_extremes=False).view(np.uint8)
    bits = np.unpackbits(codes[:, None], 1, PACKED_BITS[dtype], bitorder="little")
    return np.packbits(bits, bitorder="little")[:count]


def make(arguments, seed):
    """The arrays, and the buffers that hold them."""
    arrays, buffers = [], {}
    for name, shape, dtype, layout, has_extremes, overlaps, packs in arguments:
        dtype, (first, strides, extent) = np.dtype(dtype), _geometry(shape, layout)
        margin, buffer = _MARGIN // dtype.itemsize, buffers.get(overlaps)
        if buffer is None or buffer.dtype != dtype or buffer.size < extent + margin:
            raw = np.empty(extent * dtype.itemsize + 3 * _MARGIN, np.uint8)
            buffer = buffers[name] = np.ndarray(extent + 2 * margin, dtype, raw, -raw.ctypes.data % _MARGIN)
            buffer[:] = np.nan if is_float(dtype) else 101
            generator = np.random.default_rng([seed, *name.encode()])
            buffer[margin:-margin] = (
                _packed(generator, extent, packs) if packs else _elements(generator, extent, dtype, has_extremes)
            )
        strides = [stride * dtype.itemsize for stride in strides]
        arrays.append(np.ndarray(shape, dtype, buffer, (margin + first) * dtype.itemsize, strides))
    return arrays, buffers
