"""A mixture of experts: route each token to its best experts, group the tokens, and multiply each group by its weights.

The groups' sizes are known on the device alone, so they size an inner grid."""

import numpy as np

import rocroller as rr


@rr.kernel
def route(logits, k):
    best, experts = rr.topk(logits, k)
    gates = np.exp(best - best[:, :1])
    order = np.argsort(experts.ravel().astype(rr.int32))
    starts = np.searchsorted(experts.ravel()[order], rr.arange(logits.shape[1] + 1))
    return gates / gates.sum(1, keepdims=True), order, starts


@rr.kernel
def experts_of(x, weights, gates, order, starts):
    k = gates.shape[1]
    out = rr.empty((order.shape[0], weights.shape[2]), x.dtype)
    for e in rr.grid(weights.shape[0], 1):
        first = starts[e.start]
        for m, n in rr.grid((starts[e.start + 1] - first, out.shape[1]), (32, 64)):
            slots = order[first + m.index]
            acc = rr.zeros((m, n), rr.float32)
            for d in rr.tiles(x.shape[1], 32):
                acc += x[slots // k, d] @ weights[e.start, d, n]
            out[slots, n] = acc
    return (out.reshape(x.shape[0], k, out.shape[1]) * gates[:, :, None]).sum(1)


def main():
    generator = np.random.default_rng(0)
    x, weights = (generator.normal(size=shape).astype(np.float16) for shape in [(53, 40), (5, 40, 72)])
    logits = generator.normal(size=(53, 5)).astype(np.float32)
    y = experts_of(x, weights, *route(logits, 2))

    gates = np.exp(logits) * (logits >= np.sort(logits)[:, -2:-1])
    expected = np.einsum("te,td,edn->tn", gates / gates.sum(1, keepdims=True), x.astype(float), weights)
    np.testing.assert_allclose(y, expected, rtol=1e-3, atol=1e-2)


if __name__ == "__main__":
    main()
    print("The results match NumPy.")
