"""Causal attention, forward and backward, as in FlashAttention: the scores never reach memory."""

import numpy as np

import rocroller as rr


def scores(q, k, m, n):
    s = (q @ k.T) * q.shape[1] ** -0.5
    return np.where(n.index[None, :] <= m.index[:, None], s, -np.inf)


@rr.kernel
def forward(q, k, v):  # (heads, length, depth)
    heads, length, depth = q.shape
    out, log_total = np.empty_like(q), rr.empty((heads, length, 1), rr.float32)
    for h, m in rr.grid((heads, length), (1, None)):
        queries = q[h.start, m]
        peak, total = rr.full((m, 1), -np.inf, rr.float32), rr.zeros((m, 1), rr.float32)
        acc = rr.zeros((m, depth), rr.float32)
        for n in rr.tiles(m.stop):  # stop at the diagonal
            s = scores(queries, k[h.start, n], m, n)
            higher = np.maximum(peak, s.max(1, keepdims=True))
            p, fade = np.exp(s - higher), np.exp(peak - higher)
            total[...] = total * fade + p.sum(1, keepdims=True)
            acc[...] = acc * fade + p.astype(v.dtype) @ v[h.start, n]
            peak[...] = higher
        out[h.start, m], log_total[h.start, m] = acc / total, peak + np.log(total)
    return out, log_total


@rr.kernel
def backward(dout, q, k, v, out, log_total):
    heads, length, depth = q.shape
    dq, dk, dv = np.empty_like(q), np.empty_like(k), np.empty_like(v)
    overlap = (dout.astype(rr.float32) * out).sum(2, keepdims=True)

    def weights(h, m, n):
        """The probabilities again, and the gradient of the scores."""
        p = np.exp(scores(q[h, m], k[h, n], m, n) - log_total[h, m])
        return p.astype(q.dtype), (p * (dout[h, m] @ v[h, n].T - overlap[h, m]) * depth**-0.5).astype(q.dtype)

    for h, n in rr.grid((heads, length), (1, 64)):
        keys, values = rr.zeros((n, depth), rr.float32), rr.zeros((n, depth), rr.float32)
        for m in rr.tiles(length, 64, start=n.start):
            p, ds = weights(h.start, m, n)
            values += p.T @ dout[h.start, m]
            keys += ds.T @ q[h.start, m]
        dk[h.start, n], dv[h.start, n] = keys, values
    for h, m in rr.grid((heads, length), (1, 64)):
        queries = rr.zeros((m, depth), rr.float32)
        for n in rr.tiles(m.stop, 64):
            queries += weights(h.start, m, n)[1] @ k[h.start, n]
        dq[h.start, m] = queries
    return dq, dk, dv


def main():
    inputs = np.random.default_rng(0).normal(size=(4, 2, 75, 32)).astype(np.float16)
    out, log_total = forward(*inputs[1:])
    gradients = backward(*inputs, out, log_total)

    dout, q, k, v = inputs.astype(np.float64)
    p = np.tril(np.exp(q @ k.mT / np.sqrt(32)))
    p /= p.sum(2, keepdims=True)
    dp = dout @ v.mT
    ds = p * (dp - (p * dp).sum(2, keepdims=True)) / np.sqrt(32)
    np.testing.assert_allclose([out, *gradients], [p @ v, ds @ k, ds.mT @ q, p.mT @ dout], rtol=2e-3, atol=3e-3)


if __name__ == "__main__":
    main()
    print("The results match NumPy.")
