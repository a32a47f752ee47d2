"""One step of decoding over a paged cache: a table lists each sequence's pages, and several heads share its keys."""

import numpy as np

import rocroller as rr


@rr.kernel
def decode(q, keys, values, tables, lengths):  # q: (sequences, heads, depth); the caches: (pages, page size, depth)
    out, page_size = np.empty_like(q), int(keys.shape[1])
    for s, h in rr.grid(q.shape[:2], (1, 16)):
        queries = q[s.start, h]
        peak, total = rr.full((h, 1), -np.inf, rr.float32), rr.zeros((h, 1), rr.float32)
        acc = rr.zeros(queries.shape, rr.float32)
        for n in rr.tiles(lengths[s.start], page_size):
            page, used = tables[s.start, n.start // page_size], rr.span(0, n.size)
            scores = (queries @ keys[page, used].T) * q.shape[2] ** -0.5
            higher = np.maximum(peak, scores.max(1, keepdims=True))
            p, fade = np.exp(scores - higher), np.exp(peak - higher)
            total[...] = total * fade + p.sum(1, keepdims=True)
            acc[...] = acc * fade + p.astype(q.dtype) @ values[page, used]
            peak[...] = higher
        out[s.start, h] = acc / total
    return out


def main():
    generator = np.random.default_rng(0)
    q, keys, values = (generator.normal(size=(*shape, 32)).astype(np.float16) for shape in [(3, 6), (9, 16), (9, 16)])
    tables, lengths = generator.permutation(9).reshape(3, 3).astype(np.int32), np.array([37, 1, 16], np.int32)
    for out, queries, table, length in zip(decode(q, keys, values, tables, lengths), q, tables, lengths, strict=True):
        k, v = (cache[table].reshape(-1, 32)[:length].astype(np.float64) for cache in (keys, values))
        p = np.exp(queries @ k.T / np.sqrt(32))
        np.testing.assert_allclose(out, p @ v / p.sum(1, keepdims=True), atol=2e-3)


if __name__ == "__main__":
    main()
    print("The results match NumPy.")
