"""The narrow types, and their awkward values."""

import ml_dtypes
import numpy as np

import rocroller as rr
from rocroller.ir import dtypes

MINIFLOATS = sorted(dtypes.MINIFLOATS, key=str)
NARROW = MINIFLOATS + sorted(dtypes.NIBBLES, key=str)


def briefly(function, each=1):
    """A kernel with few elements for each lane, whose code the judges read quickly."""
    return rr.kernel(function).configure(tile=64 * each, workgroup=64)


def width(dtype):
    return dtypes.PACKED_WIDTHS.get(np.dtype(dtype), 8)


def every_code(dtype):
    return np.arange(1 << width(dtype), dtype=np.uint8).view(dtype)


def finite_values(dtype):
    """In order, as float64."""
    values = every_code(dtype).astype(np.float64)
    return np.unique(values[np.isfinite(values)])


def boundaries(*types):
    """float32s: each value, each tie between two and beyond the ends, their neighbours, and the specials."""
    parts = [[0, np.inf, np.nan, 1e-45, 2.0**-128, 1e-9, 3e9, 1e30, ml_dtypes.finfo(np.float32).max]]
    for dtype in types:
        values = finite_values(dtype)
        values = np.append(values, [2 * values[-1] - values[-2], 2 * values[-1]])
        parts += values, (values[1:] + values[:-1]) / 2
    with np.errstate(over="ignore"):
        x = np.unique(abs(np.concatenate(parts).astype(np.float32)))
        x = np.concatenate([x, np.nextafter(x, np.float32(0)), np.nextafter(x, np.float32(np.inf))])
    return np.concatenate([x, -x, np.uint32([0x7F800001, 0xFF800001, 0x7FFFFFFF]).view(np.float32)])


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(actual.view(np.uint8), expected.view(np.uint8), str(expected.dtype))


def assert_same_values(actual, expected):
    """Zeros' signs count. NaNs' bits do not."""
    assert actual.dtype == expected.dtype
    wide = [x.astype(np.float64) for x in (actual, expected)]
    np.testing.assert_array_equal(*wide, str(expected.dtype))
    np.testing.assert_array_equal(*[np.signbit(x) & (x == 0) for x in wide], str(expected.dtype))


def packed_bytes(x):
    """The last axis, low bits first, by NumPy's own packing of bits."""
    bits = np.unpackbits(x.view(np.uint8)[..., None], axis=-1, bitorder="little")[..., : width(x.dtype)]
    return np.packbits(bits.reshape(*x.shape[:-1], -1), axis=-1, bitorder="little")


def any_values(dtype, shape, seed=0):
    """Drawn from all the finite values of a narrow type; for a wider one, near 1."""
    random = np.random.default_rng(seed)
    if np.dtype(dtype).itemsize > 1:
        return random.normal(size=shape).astype(dtype)
    return random.choice(finite_values(dtype), shape).astype(dtype)


def any_scales(dtype, shape, seed=0):
    return (2.0 ** np.random.default_rng(seed).uniform(-5, 5, shape)).astype(dtype)


def scaled(data, scales, *blocks):
    """In float64. The blocks are those of the last axes."""
    factors = scales.astype(np.float64)
    for axis, block in enumerate(blocks, -len(blocks)):
        factors = factors.repeat(block, axis).take(range(data.shape[axis]), axis)
    return data.astype(np.float64) * factors


def assert_product(result, a, b, tolerance=2.0**-20, expected=None):
    """`a @ b.T` of float64s, or what the hardware makes of it, within what the order of a float32 sum explains."""
    error, size = abs(result.astype(np.float64) - (a @ b.mT if expected is None else expected)), abs(a) @ abs(b.mT)
    assert (error <= tolerance * size).all(), f"{np.nanmax(error / size)} of the terms' size, or NaN"
