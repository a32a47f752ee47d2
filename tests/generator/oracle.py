"""The language in plain NumPy, sharing nothing with the compiler.

It refuses any run whose floats could depend on rounding or on the order of sums, so results compare exactly."""

import itertools
from contextlib import contextmanager
from contextvars import ContextVar

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
PACKED_BITS = {"float4_e2m1fn": 4, "float6_e2m3fn": 6, "float6_e3m2fn": 6, "int4": 4}
_LARGEST = 1 << 14  # with steps of 1/4, a thousand such add up exactly in float32
_DEFAULT_TILE = 16
_may_round = ContextVar("may_round", default=False)
_METHODS = "sum prod max min any all argmax argmin cumsum cumprod copy swapaxes ravel squeeze"


class Inexact(Exception):
    """The language allows more than one result."""


@contextmanager
def rounding(is_allowed):
    """If it is allowed, floats are computed in float64 and round only when cast or stored."""
    token = _may_round.set(is_allowed)
    try:
        yield
    finally:
        _may_round.reset(token)


def is_float(dtype):
    return dtype.kind not in "iub"


def _mapped(change, tree):
    if isinstance(tree, (tuple, list)):
        return type(tree)(_mapped(change, item) for item in tree)
    return change(tree)


def plain(tree):
    return _mapped(lambda x: x.array if isinstance(x, Exact) else x.slice if isinstance(x, Span) else x, tree)


def _converted(x, dtype):
    x, dtype = np.asarray(x), np.dtype(dtype)
    if dtype.kind == "b" or _may_round.get() or not (is_float(x.dtype) or is_float(dtype)):
        return x.astype(dtype)
    wide = x.astype(np.float64)
    result, finite = wide.astype(dtype), wide[np.isfinite(wide)]
    expected = wide if is_float(dtype) else np.trunc(wide)
    if (abs(finite) > _LARGEST).any() or (finite % 0.25).any():
        raise Inexact
    if not np.array_equal(result.astype(np.float64), expected, equal_nan=True):
        raise Inexact
    return result


def _computed(function, args, kwargs):
    """bfloat16 promotes as float16 does, and floats are computed without rounding."""
    seen = set()

    def stand_in(x):
        seen.add(getattr(x, "dtype", None))
        return x.astype(np.float16) if getattr(x, "dtype", None) == BFLOAT16 else x

    def widened(x):
        return x.astype(np.float64) if isinstance(x, np.ndarray) and is_float(x.dtype) else x

    args = plain(args)
    result = np.asarray(function(*_mapped(stand_in, args), **kwargs))
    if not is_float(result.dtype):
        return Exact(result)
    dtype = result.dtype
    if dtype == np.float16 and BFLOAT16 in seen:
        dtype = np.float32 if np.dtype(np.float16) in seen else BFLOAT16
    return Exact(_converted(function(*_mapped(widened, args), **kwargs), np.float64 if _may_round.get() else dtype))


class Exact(np.lib.mixins.NDArrayOperatorsMixin):
    """A tensor or a tile. A scalar is one too, so that it can be assigned in place."""

    def __init__(self, array):
        self.array = np.asarray(array)

    shape = property(lambda self: self.array.shape)
    dtype = property(lambda self: self.array.dtype)
    T = property(lambda self: Exact(self.array.T))

    def __getattr__(self, name):
        if name not in _METHODS.split():
            raise AttributeError(name)
        return lambda *args, **kwargs: _computed(getattr(np, name), (self, *args), kwargs)

    def reshape(self, *shape):
        return Exact(self.array.reshape(*shape))

    def transpose(self, *axes):
        return Exact(self.array.transpose(*axes))

    def view(self, dtype):
        if is_float(self.dtype):
            raise Inexact  # the signs of zeros and the bits of NaNs are not fixed
        return Exact(self.array.view(dtype))

    def astype(self, dtype):
        return Exact(_converted(self.array, dtype))

    def __index__(self):
        return self.array.__index__()

    def __bool__(self):
        return bool(self.array)

    def __getitem__(self, key):
        return Exact(self.array[plain(key)])

    def __setitem__(self, key, value):
        self.array[plain(key)] = _converted(plain(value), self.dtype)

    def __array_function__(self, function, types, args, kwargs):
        return _computed(function, args, kwargs)

    def __array_ufunc__(self, ufunc, method, *inputs, out=None, **kwargs):
        if method == "at":
            return _update(ufunc, *plain(inputs))
        if ufunc is np.matmul and all(x.dtype.itemsize == 1 for x in inputs):
            if any(x.dtype.kind == "b" for x in inputs):
                raise Inexact
            inputs = [x.astype("float32" if is_float(x.dtype) else "int32") for x in inputs]
        result = _computed(getattr(ufunc, method), inputs, kwargs)
        if out is None:
            return result
        kinds = [np.float16 if x.dtype == BFLOAT16 else x.dtype for x in (result, out[0])]
        if not np.can_cast(*kinds, "same_kind") or result.shape != out[0].shape:
            raise TypeError
        out[0][...] = result
        return out[0]


def _update(ufunc, array, index, value):
    wide = array.astype(np.float64) if is_float(array.dtype) else array
    ufunc.at(wide, index, _converted(value, array.dtype).astype(wide.dtype))
    array[...] = _converted(wide, array.dtype)


class Span:
    def __init__(self, start, stop):
        self.start, self.stop = start, max(start, stop)
        self.size, self.slice = self.stop - start, slice(start, self.stop)

    index = property(lambda self: Exact(np.arange(self.start, self.stop)))


def _inside(x, index, where):
    """Which indices are in range and not masked, and those indices."""
    *index, where = np.broadcast_arrays(*plain(index if isinstance(index, tuple) else (index,)), plain(where))
    for at, size in zip(index, x.shape, strict=True):
        where = where & (at >= 0) & (at < size)
    return where, tuple(at[where] for at in index)


def _atomic(ufunc):
    def atomic(self, x, index, value, where=True):
        active, index = _inside(x, index, where)
        _update(ufunc, x.array, index, np.broadcast_to(plain(value), active.shape)[active])

    return atomic


class Language:
    """Stands for `rocroller`. A rehearsal runs every body once, as tracing does, to see that it is well typed."""

    def __init__(self, rehearses=False):
        self.rehearses, self.program = rehearses, None

    def _trips(self, trips, stand_in):
        return list(trips)[:1] or [stand_in] if self.rehearses else trips

    def tiles(self, stop, size=None, start=0):
        stop, size = stop.__index__(), size or _DEFAULT_TILE
        starts = self._trips(range(start, stop, size), 0)
        return [Span(first, min(first + size, stop)) for first in starts]

    def grid(self, shape, tile):
        return itertools.product(*map(self.tiles, shape, tile))

    def span(self, start, size, stop):
        return Span(start, min(start + size, stop))

    def program_id(self, axis):
        return self.program[axis]

    def range(self, *bounds):
        return self._trips(range(*bounds), 0)

    def while_(self, condition):
        return self._trips(iter(lambda: bool(condition()), False), None) if not self.rehearses else [condition()]

    def do_while(self, condition):
        return self.while_(condition) if self.rehearses else itertools.chain([None], self.while_(condition))

    def when(self, condition):
        return lambda function: (bool(condition) or self.rehearses) and function()

    def cond(self, condition, then, otherwise):
        return np.where(bool(condition), then(), otherwise())

    def full(self, shape, value, dtype):
        shape = [size.size if isinstance(size, Span) else size for size in shape]
        return Exact(_converted(np.full(shape, plain(value)), dtype))

    def arange(self, stop):
        return Exact(np.arange(stop))

    def load(self, x, index, where=True, other=0):
        active, index = _inside(x, index, where)
        result = np.full(active.shape, other, x.dtype)
        result[active] = x.array[index]
        return Exact(result)

    def store(self, x, index, value, where=True):
        active, index = _inside(x, index, where)
        x[index] = np.broadcast_to(plain(value), active.shape)[active]

    atomic_add, atomic_max, atomic_min = map(_atomic, (np.add, np.maximum, np.minimum))
    atomic_and, atomic_or, atomic_xor = map(_atomic, (np.bitwise_and, np.bitwise_or, np.bitwise_xor))

    def packed(self, x, dtype):
        width = PACKED_BITS[dtype]
        bits = np.unpackbits(x.array, -1, bitorder="little")
        codes = np.packbits(bits.reshape(*x.shape[:-1], bits.shape[-1] // width, width), -1, bitorder="little")
        return Exact(codes[..., 0].view(dtype))

    def block_scale(self, data, scales, block, axis):
        if scales.shape[axis] < -(-data.shape[axis] // block):
            raise ValueError
        return data.astype("float32") * np.take(scales.astype("float32"), np.arange(data.shape[axis]) // block, axis)

    def scan(self, combine, x, axis):
        rows, reach = np.moveaxis(x, axis, 0).copy(), 1
        while reach < rows.shape[0]:
            rows[reach:], reach = combine(rows[:-reach], rows[reach:]), 2 * reach
        return np.moveaxis(rows, 0, axis)

    def reduce(self, combine, x, axis):
        if not x.shape[axis]:
            raise ValueError
        return np.take(self.scan(combine, x, axis), -1, axis)

    def topk(self, x, k, axis):
        if k > x.shape[axis]:
            raise ValueError
        order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, stable=True), axis)
        order = np.take(order, np.arange(k), axis)
        return np.take_along_axis(x, order, axis), order


def rough(x):
    """Leave exact arithmetic: what is made of this is compared within a tolerance."""
    return _converted(x.array, np.float32) if isinstance(x, Exact) else x.astype("float32")
