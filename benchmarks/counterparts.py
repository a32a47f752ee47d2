"""Our version of each of Triton's kernels in `peers`, on the same tile, with the arguments of a large launch."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import rocroller as rr


def saxpby(a, x, b, y):
    return a * x + b * y


def softmax(x):
    weights = np.exp(x - x.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


def gemm(tile, a, b):
    out = rr.empty((a.shape[0], b.shape[0]), a.dtype)
    for m, n in rr.grid(out.shape, (tile, tile)):
        acc = rr.zeros((m, n), rr.float32)
        for k in rr.tiles(a.shape[1], 64):
            acc += a[m, k] @ b[n, k].T
        out[m, n] = acc
    return out


def attention(q, k, v, causal=False):
    heads, length, depth = q.shape
    out = rr.empty(q.shape, q.dtype)
    for h, m in rr.grid((heads, length), (1, None)):
        queries = q[h.start, m, :]
        peak, total = rr.full((m, 1), -np.inf, rr.float32), rr.zeros((m, 1), rr.float32)
        acc = rr.zeros((m, depth), rr.float32)
        for n in rr.tiles(m.stop if causal else length):
            s = (queries @ k[h.start, n, :].T) * depth**-0.5
            if causal:
                s = np.where(n.index[None, :] <= m.index[:, None], s, -np.inf)
            higher = np.maximum(peak, s.max(1, keepdims=True))
            p, fade = np.exp(s - higher), np.exp(peak - higher)
            total[...] = total * fade + p.sum(1, keepdims=True)
            acc[...] = acc * fade + p.astype(v.dtype) @ v[h.start, n, :]
            peak[...] = higher
        out[h.start, m, :] = acc / total
    return out


class Counterpart(NamedTuple):
    function: Callable
    args: tuple

    def compile(self, target):
        """A new kernel remembers nothing of earlier ones."""
        return rr.kernel(self.function).compile(*self.args, target=target)


SIDE, ROWS, COLUMNS, HEADS, LENGTH, DEPTH = 8192, 32768, 4096, 64, 4096, 128
_vector, _matrix = rr.spec((SIDE * SIDE,), rr.float32), rr.spec((SIDE, SIDE), rr.float16)

COUNTERPARTS = {
    "saxpby": Counterpart(saxpby, (2.0, _vector, 3.0, _vector)),
    "softmax": Counterpart(softmax, (rr.spec((ROWS, COLUMNS), rr.float16),)),
    "gemm128": Counterpart(partial(gemm, 128), (_matrix, _matrix)),
    "gemm256": Counterpart(partial(gemm, 256), (_matrix, _matrix)),
    "attention": Counterpart(attention, (rr.spec((HEADS, LENGTH, DEPTH), rr.float16),) * 3),
}

# (m, n, k): skinny, deep, ragged, and just past a full round of tiles
AWKWARD = [
    *((1, 4096, 4096), (16, 8192, 8192), (64, 14336, 4096), (128, 1280, 8192), (65536, 48, 256)),
    *((256, 256, 65536), (128, 128, 131072), (512, 768, 32768), (64, 64, 16384), (1024, 1024, 16384)),
    *((4097, 4097, 4097), (1000, 1000, 1000), (2047, 2049, 1023), (1024, 50257, 768), (333, 5555, 777)),
    *((2304, 2304, 8192), (1536, 3072, 6144), (4352, 4352, 4096), (4608, 4608, 2048), (1152, 3840, 12288)),
]
