"""The mean cross-entropy of logits against labels, and its gradient. Rows labelled -100 are ignored."""

import numpy as np

import rocroller as rr


@rr.kernel
def cross_entropy(logits, labels):
    counted = labels != -100
    shifted = logits - logits.max(1, keepdims=True)
    log_p = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    is_label = rr.arange(logits.shape[1]) == labels[:, None]
    share = counted / counted.sum(dtype=logits.dtype)
    losses = -np.where(is_label, log_p, 0).sum(1)
    return (losses * share).sum(), (np.exp(log_p) - is_label) * share[:, None]


def main():
    generator = np.random.default_rng(0)
    logits, labels = generator.normal(0, 3, (19, 1003)).astype(np.float32), generator.integers(0, 1003, 19)
    labels[::5] = -100
    loss, gradient = cross_entropy(logits, labels)

    rows = np.flatnonzero(labels >= 0)
    p = np.exp(logits.astype(np.float64))
    p /= p.sum(1, keepdims=True)
    np.testing.assert_allclose(loss, -np.log(p[rows, labels[rows]]).mean(), rtol=1e-5)
    p[rows, labels[rows]] -= 1
    np.testing.assert_allclose(gradient, p * (labels >= 0)[:, None] / len(rows), atol=1e-7)


if __name__ == "__main__":
    main()
    print("The results match NumPy.")
