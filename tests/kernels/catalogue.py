"""Kernels that between them take every path through the passes, each with arguments and NumPy's answer."""

from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

import rocroller as rr

_TOLERANCES = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 2e-5, "float64": 1e-12}


def sample(shape, dtype=np.float32, seed=0):
    """Normal floats, small integers or coin flips."""
    rng = np.random.default_rng([seed, *np.atleast_1d(shape)])
    if dtype == np.bool_:
        return rng.random(shape) < 0.5
    if np.issubdtype(dtype, np.integer):
        return rng.integers(max(np.iinfo(dtype).min, -100), 100, shape).astype(dtype)
    return rng.standard_normal(shape).astype(dtype)


def widened(x):
    return x.astype(np.float64) if isinstance(x, np.ndarray) and x.dtype.name in _TOLERANCES else x


def assert_matches(actual, expected):
    """Integers exactly; floats to their type's precision, relative to the largest of them."""
    for got, wanted in zip(*(x if isinstance(x, tuple) else (x,) for x in (actual, expected)), strict=True):
        got, wanted = np.asarray(got), np.asarray(wanted)
        assert got.shape == wanted.shape
        if got.dtype.name in _TOLERANCES:
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(widened(got), wanted, rtol=0, atol=_TOLERANCES[got.dtype.name] * scale)
        else:
            np.testing.assert_array_equal(got, wanted)


def saxpby(a, x, b, y):
    return a * x + b * y


def linear(x, w, bias):
    return np.maximum(x @ w.T + bias, 0)


def matmul(a, b):
    out = rr.empty((a.shape[0], b.shape[1]), a.dtype)
    for m, n in rr.grid(out.shape, (128, 128)):
        acc = rr.zeros((m, n), rr.float32)
        for k in rr.tiles(a.shape[1], 64):
            acc += a[m, k] @ b[k, n]
        out[m, n] = acc
    return out


def softmax(x, axis=-1):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def layer_norm(x, residual, weight):
    h = x + residual
    return (h - h.mean(-1, keepdims=True)) / np.sqrt(h.var(-1, keepdims=True) + 1e-5) * weight, h


def attention(q, k, v):
    heads, length, depth = q.shape
    out = rr.empty(q.shape, q.dtype)
    for h, m in rr.grid((heads, length), (1, None)):
        queries = q[h.start, m, :]
        peak, total = rr.full((m, 1), -np.inf, rr.float32), rr.zeros((m, 1), rr.float32)
        acc = rr.zeros((m, depth), rr.float32)
        for n in rr.tiles(m.stop):
            s = (queries @ k[h.start, n, :].T) * depth**-0.5
            s = np.where(n.index[None, :] <= m.index[:, None], s, -np.inf)
            higher = np.maximum(peak, s.max(1, keepdims=True))
            p, fade = np.exp(s - higher), np.exp(peak - higher)
            total[...] = total * fade + p.sum(1, keepdims=True)
            acc[...] = acc * fade + p.astype(v.dtype) @ v[h.start, n, :]
            peak[...] = higher
        out[h.start, m, :] = acc / total
    return out


def plain_attention(q, k, v):
    scores = q @ k.swapaxes(1, 2) * q.shape[2] ** -0.5
    return softmax(np.where(np.tri(q.shape[1], dtype=bool), scores, -np.inf)) @ v


def tiled_product(tile, depth):
    def product(a, b):
        out = rr.empty((a.shape[0], b.shape[1]), rr.float32)
        for m, n in rr.grid(out.shape, tile):
            acc = rr.zeros((m, n), rr.float32)
            for k in rr.tiles(a.shape[1], depth):
                acc += (a[m, k] + 1) @ b[k, n]
            out[m, n] = acc
        return out

    return product


def batches_in_a_tile(a, b):
    out = rr.empty((*a.shape[:2], b.shape[2]), a.dtype)
    for batch in rr.grid(a.shape[0], 3):
        out[batch] = a[batch] @ b[batch]
    return out


def reverse_rows_in_place(x):
    out = x + 0
    for m in rr.grid(x.shape[0], 4):
        out[m, :] = out[m, :][:, ::-1]
        out[m, :] = out[m, :] + out[m, :][:, ::-1] * 2
    return out


def last_positive(x):
    """An associative function that does not commute."""
    return rr.reduce(lambda a, b: np.where(b > 0, b, a), x, -1)


def recurrence(a, b):
    return rr.scan(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (a, b), -1)[1]


def plain_recurrence(a, b):
    out = b.copy()
    for i in range(1, a.shape[-1]):
        out[..., i] += a[..., i] * out[..., i - 1]
    return out


def scatter(i):
    """Many workgroups store to each element, and any of them may win."""
    out = rr.zeros((10,), rr.int64)
    out[i] = i * 3
    return out


def halvings(x):
    out = rr.empty(x.shape, rr.int32)
    for i in rr.grid(x.shape[0], 100):
        value, count = np.abs(x[i]), rr.zeros((i,), rr.int32)
        for _ in rr.while_(lambda: (value > 0).any()):  # noqa: B023
            count += value > 0
            value[...] = value // 2
        out[i] = count
    return out


def powers(a, times):
    out = a + 0
    for _ in rr.range(times):
        out[...] = out @ a
    return out


class Case(NamedTuple):
    function: Callable
    args: tuple
    reference: Callable | None = None  # the function itself, on NumPy's arrays
    options: dict = {}  # noqa: RUF012

    def expected(self):
        return (self.reference or self.function)(*map(widened, self.args))


def _product(a, b):
    return a @ b


def _exact_product(a, b):
    return a.astype(np.int32) @ b.astype(np.int32)


def _pair(m, n, k, dtype=np.float16):
    return sample((m, k), dtype), sample((k, n), dtype, 1)


def _three(shape, dtype=np.float16):
    return tuple(sample(shape, dtype, seed) for seed in range(3))


_half, _brain = np.float16, ml_dtypes.bfloat16
_rows = sample((9, 1000))

CASES = {
    "saxpby": Case(saxpby, (2.0, sample(5000), -0.5, sample(5000, seed=1))),
    "saxpby ragged": Case(saxpby, (2.0, sample(4099, _half), -0.5, sample(4099, _half, 1))),
    "saxpby reversed": Case(saxpby, (2.0, sample((30, 70))[::-1, ::2], sample(()), sample((35, 30)).T)),
    "broadcast": Case(lambda x, y, z: x * y[:, None] + z, (sample((33, 17)), sample(33), sample(17))),
    "bytes": Case(lambda x, y: (x + y, x > y), (sample(4096, np.int8), sample(4096, np.int8, 1))),
    "transpose": Case(lambda x: x.T + 0, (sample((130, 200), _half),)),
    "transpose flags": Case(lambda x: ~x.T, (sample((96, 80), np.bool_),)),
    "linear": Case(linear, (sample((70, 75), _half), sample((130, 75), _half), sample(130, _half))),
    "linear aligned": Case(linear, (sample((72, 136), _brain), sample((80, 136), _brain), sample(80, _brain))),
    "matmul": Case(matmul, _pair(136, 144, 200), _product),
    "matmul transposed": Case(matmul, (sample((72, 136), _half).T, sample((144, 72), _half).T), _product),
    "matmul float32": Case(_product, _pair(65, 70, 37, np.float32)),
    "matmul float64": Case(_product, _pair(40, 70, 36, np.float64)),
    "matmul int8": Case(_product, _pair(48, 80, 160, np.int8), _exact_product),
    "matmul int64": Case(_product, _pair(20, 30, 19, np.int64)),
    "matmul skinny": Case(_product, _pair(3, 200, 256)),
    "matmul deep": Case(linear, (sample((40, 3000), _half), sample((24, 3000), _half), sample(24, _half))),
    "matmul three stages": Case(_product, _pair(64, 64, 160), options={"stages": 3, "tile": (32, 32, 32)}),
    "matmul alone": Case(
        lambda a, b: np.abs(a) @ b, _pair(32, 32, 288), options={"stages": 3, "stream_k": "off", "tile": (32, 32, 32)}
    ),
    "tile 96 by 48": Case(tiled_product((96, 48), 24), _pair(100, 56, 56), lambda a, b: (a + 1).astype(_half) @ b),
    "tile 5 by 3": Case(tiled_product((5, 3), 7), _pair(11, 7, 16, np.float32), lambda a, b: (a + 1) @ b),
    "odd workgroup": Case(_product, _pair(30, 20, 24), options={"workgroup": 48, "tile": (16, 24, 8)}),
    "batched": Case(_product, (sample((3, 20, 24), _half), sample((3, 24, 40), _half))),
    "batches in a tile": Case(batches_in_a_tile, (sample((4, 8, 12)), sample((4, 12, 16))), _product),
    "gated": Case(lambda x, a, b: np.tanh(x @ a) * (x @ b), (*_pair(40, 48, 32), sample((32, 48), _half, 2))),
    "two products": Case(lambda x, a: (x @ a) @ a.T, _pair(40, 48, 32, np.float32)),
    "attention": Case(attention, _three((2, 150, 64)), plain_attention),
    "softmax": Case(softmax, (_rows,)),
    "softmax short": Case(softmax, (sample((300, 17), _half),)),
    "softmax ragged": Case(softmax, (sample((5, 4097), _half),)),
    "softmax of few": Case(softmax, (sample((700, 3)),)),
    "row sums ragged": Case(lambda x: x.sum(1), (sample((90, 101), np.int8),)),
    "softmax long": Case(softmax, (sample((2, 40001)),)),
    "softmax longer": Case(lambda x: softmax(x * 4), (sample((1, 140000), _half),)),
    "softmax columns": Case(lambda x: softmax(x, 0), (sample((50, 70)),)),
    "layer norm": Case(layer_norm, (_rows, sample((9, 1000), seed=1), sample(1000))),
    "layer norm odd workgroup": Case(layer_norm, (_rows, _rows[::-1], sample(1000)), options={"workgroup": 100}),
    "whole sum": Case(lambda x: x.sum(), (sample((300, 211)),)),
    "column sums": Case(lambda x: x.sum(0), (sample((700, 140), np.int32),)),
    "narrow column sums": Case(lambda x: x.sum(0), (sample((3001, 17), _half),)),
    "narrow transposes": Case(lambda x, y: (x.T + 0, y.T + 0), (sample((600, 17)), sample((5, 900), _half))),
    "middle axes": Case(lambda x: x.max((1, 2)), (sample((3, 5, 6, 7), np.float64),)),
    "argmax": Case(lambda x: (x.argmax(1), x.argmin(0)), (sample((20, 300), np.int8),)),
    "ordered reduction": Case(last_positive, (_rows,), lambda x: np.array([row[row > 0][-1] for row in x])),
    "cumsum": Case(lambda x: (x.cumsum(1), x.cumsum(0)), (sample((7, 900), np.int32),)),
    "cumsum long": Case(lambda x: x.cumsum(), (sample(40000, np.int64),)),
    "recurrence": Case(recurrence, (sample((3, 700)) / 2, sample((3, 700), seed=1)), plain_recurrence),
    "scatter with duplicates": Case(scatter, (np.arange(50000) % 10,), lambda i: np.arange(10) * 3),
    "gather": Case(lambda x, i: x[i], (sample((100, 64)), sample(37, np.int32))),
    "reshape": Case(lambda x: x.T.reshape(6, -1).sum(1), (sample((10, 12)),)),
    "order in a tile": Case(reverse_rows_in_place, (sample((6, 300)),), lambda x: x[:, ::-1] + 2 * x),
    "while": Case(halvings, (sample(250, np.int32),), lambda x: [abs(int(n)).bit_length() for n in x]),
    "host loop": Case(powers, (sample((20, 20)), 3), lambda a, n: np.linalg.matrix_power(a, n + 1)),
}
