"""Attention whose scores never reach memory. Each group of query heads shares one head of keys and values."""

from __future__ import annotations

from typing import Any

import numpy as np

import rocroller as rr
from rocroller.ops.rows import kernel_with

_BACKWARD_TILE = 64
_HEADS_PER_DECODING_TILE = 16
_LOWEST_PEAK = -(2.0**126)  # finite even when scaled for exp2, so a row that sees nothing has weights of 0 and not NaN
_LEAST_TOTAL = 2.0**-64  # and a mean of 0; any other row's weights add up to about 1 or more


class _Average:
    """For each row, the mean of values weighted by the softmax of scores, which arrive a tile at a time."""

    def __init__(self, rows: Any, depth: Any) -> None:
        self.peak = rr.full((rows, 1), _LOWEST_PEAK, rr.float32)
        self.total, self.acc = rr.zeros((rows, 1), rr.float32), rr.zeros((rows, depth), rr.float32)

    def add(self, scores: Any, values: Any) -> None:
        higher = np.maximum(self.peak, scores.max(1, keepdims=True))
        weights, fade = np.exp(scores - higher), np.exp(self.peak - higher)
        self.total[...] = self.total * fade + weights.sum(1, keepdims=True)
        self.acc[...] = self.acc * fade + weights.astype(values.dtype) @ values
        self.peak[...] = higher

    def mean(self) -> Any:
        return self.acc / np.maximum(self.total, _LEAST_TOTAL)

    def log_total(self) -> Any:
        return self.peak + np.log(self.total)


class _Problem:
    """The shapes of a call, and which keys each query sees."""

    def __init__(self, q: Any, k: Any, v: Any, causal: bool, lengths: Any, scale: float | None) -> None:
        if (q.ndim, k.ndim, v.ndim) != (4, 4, 4) or k.shape[:3] != v.shape[:3] or q.shape[::3] != k.shape[::3]:
            raise ValueError("attention takes (batch, heads, length, depth) arrays, and as many keys as values.")
        self.group = _heads_per_key(q.shape[1], k.shape[1], q.dtype)
        self.scale = q.shape[3] ** -0.5 if scale is None else scale
        self._causal, self._lengths, self._keys = causal, lengths, k.shape[2]
        self._lead = k.shape[2] - q.shape[2]  # the last query stands at the last key

    def length(self, batch: Any) -> Any:
        return self._keys if self._lengths is None else np.clip(self._lengths[batch], 0, self._keys)

    def keys_seen(self, batch: Any, queries: Any) -> Any:
        if not self._causal:
            return self.length(batch)
        if self._lengths is None and self._lead == 0:  # then tiles of keys end only where a copy engine's boxes do
            return queries.stop
        return np.clip(queries.stop + self._lead, 0, self.length(batch))

    def first_query(self, keys: Any) -> Any:
        return np.maximum(keys.start - self._lead, 0) if self._causal else 0

    def scores(self, q: Any, k: Any, m: Any, n: Any) -> Any:
        scores = (q @ k.T) * self.scale  # a cast would round them to 16 bits first
        return np.where(n.index[None, :] <= m.index[:, None] + self._lead, scores, -np.inf) if self._causal else scores


def _heads_per_key(heads: Any, key_heads: Any, dtype: Any) -> int:
    if dtype not in (rr.float16, rr.bfloat16, rr.float32):
        raise TypeError(f"attention takes float16, bfloat16 or float32, not {dtype}.")
    if key_heads == 0 or heads % key_heads != 0:
        raise ValueError("attention needs the keys' heads to divide the queries'.")
    return int(heads // key_heads)


@rr.kernel
def attention_backward(
    gradients: tuple[Any, Any],
    results: tuple[Any, Any],
    q: Any,
    k: Any,
    v: Any,
    causal: bool = False,
    lengths: Any = None,
    scale: float | None = None,
) -> tuple[Any, Any, Any]:
    """The gradients of q, k and v, given those of both results of `attention_forward`, and the results."""
    problem, (dout, dlog_total), (out, log_total) = _Problem(q, k, v, causal, lengths, scale), gradients, results
    overlap = (dout.astype(rr.float32) * out).sum(3, keepdims=True) - dlog_total
    dq, dk, dv = rr.empty(q.shape, q.dtype), rr.empty(k.shape, k.dtype), rr.empty(v.shape, v.dtype)
    if lengths is not None:
        dk[...], dv[...] = 0, 0

    def weights(b: Any, h: Any, m: Any, n: Any) -> tuple[Any, Any]:
        """The probabilities again, and the gradient of the scores."""
        scores = problem.scores(q[b, h, m], k[b, h // problem.group, n], m, n)
        p = np.where(scores == -np.inf, 0, np.exp(scores - log_total[b, h, m]))
        ds = p * (dout[b, h, m] @ v[b, h // problem.group, n].T - overlap[b, h, m]) * problem.scale
        return p.astype(q.dtype), ds.astype(q.dtype)

    for b, g, tile in rr.grid(k.shape[:3], (1, 1, _BACKWARD_TILE)):
        n = tile if lengths is None else rr.span(tile.start, _BACKWARD_TILE, problem.length(b.start))
        keys, values = rr.zeros((n, k.shape[3]), rr.float32), rr.zeros((n, v.shape[3]), rr.float32)
        for h in rr.range(g.start * problem.group, (g.start + 1) * problem.group):
            for m in rr.tiles(q.shape[2], _BACKWARD_TILE, start=problem.first_query(tile)):
                p, ds = weights(b.start, h, m, n)
                values += p.T @ dout[b.start, h, m]
                keys += ds.T @ q[b.start, h, m]
        dk[b.start, g.start, n], dv[b.start, g.start, n] = keys, values
    for b, h, m in rr.grid(q.shape[:3], (1, 1, _BACKWARD_TILE)):
        queries = rr.zeros((m, q.shape[3]), rr.float32)
        for n in rr.tiles(problem.keys_seen(b.start, m), _BACKWARD_TILE):
            queries += weights(b.start, h.start, m, n)[1] @ k[b.start, h.start // problem.group, n]
        dq[b.start, h.start, m] = queries
    return dq, dk, dv


def _attend(out: Any, log_total: Any, q: Any, k: Any, v: Any, problem: _Problem) -> None:
    for b, h, m in rr.grid(q.shape[:3], (1, 1, None)):
        queries, average, g = q[b.start, h.start, m], _Average(m, v.shape[3]), h.start // problem.group
        for n in rr.tiles(problem.keys_seen(b.start, m)):
            average.add(problem.scores(queries, k[b.start, g, n], m, n), v[b.start, g, n])
        out[b.start, h.start, m] = average.mean()
        if log_total is not None:
            log_total[b.start, h.start, m] = average.log_total()


@kernel_with(attention_backward)
def attention_forward(
    q: Any, k: Any, v: Any, causal: bool = False, lengths: Any = None, scale: float | None = None
) -> tuple[Any, Any]:
    """`attention`, and the logarithm of each query's sum of exponentiated scores."""
    problem = _Problem(q, k, v, causal, lengths, scale)
    out, log_total = rr.empty((*q.shape[:3], v.shape[3]), q.dtype), rr.empty((*q.shape[:3], 1), rr.float32)
    _attend(out, log_total, q, k, v, problem)
    return out, log_total


# The float32 logarithms would otherwise make every exponential right to 4 ULP, only for it to be rounded to 16 bits.
_forward_in_16_bits = attention_forward.configure(math="fast")


@rr.kernel
def _attention_into(out: Any, q: Any, k: Any, v: Any, causal: bool, lengths: Any, scale: float | None) -> None:
    problem = _Problem(q, k, v, causal, lengths, scale)
    if out.shape != (*q.shape[:3], v.shape[3]):
        raise ValueError("attention's `out` must have a row for each query, as long as a value.")
    _attend(out, None, q, k, v, problem)


def attention(
    q: Any, k: Any, v: Any, causal: bool = False, lengths: Any = None, scale: float | None = None, out: Any = None
) -> Any:
    """softmax(scale * q @ k.T) @ v, on arrays of (batch, heads, length, depth). `scale` defaults to depth ** -0.5.

    Only the first `lengths[b]` keys of a sequence are seen. With `causal`, the last query stands at the last key,
    and none sees a later one. A query that sees no key gives zeros. With `out`, there is no gradient."""
    if out is None:
        is_narrow = getattr(getattr(v, "dtype", None), "itemsize", None) == 2
        return (_forward_in_16_bits if is_narrow else attention_forward)(q, k, v, causal, lengths, scale)[0]
    _attention_into(out, q, k, v, causal, lengths, scale)
    return out


@rr.kernel
def paged_attention(q: Any, keys: Any, values: Any, tables: Any, lengths: Any, scale: float | None = None) -> Any:
    """One step of decoding. q is (sequences, heads, depth), and the caches are (pages, page size, heads, depth).

    `tables[s]` lists the pages that hold the `lengths[s]` keys of sequence s."""
    group, page_size = _heads_per_key(q.shape[1], keys.shape[2], q.dtype), int(keys.shape[1])
    out = rr.empty((*q.shape[:2], values.shape[3]), q.dtype)
    grouped_q, grouped_out = (x.reshape(q.shape[0], keys.shape[2], group, x.shape[2]) for x in (q, out))
    for s, g, h in rr.grid(grouped_q.shape[:3], (1, 1, _HEADS_PER_DECODING_TILE)):
        queries, average = grouped_q[s.start, g.start, h], _Average(h, values.shape[3])
        for n in rr.tiles(lengths[s.start], page_size):
            page, used = tables[s.start, n.start // page_size], rr.span(0, n.size)
            scores = queries @ keys[page, used, g.start].T
            average.add(scores * (q.shape[2] ** -0.5 if scale is None else scale), values[page, used, g.start])
        grouped_out[s.start, g.start, h] = average.mean()
    return out
