"""Dropout that stores no mask: the same seed gives the same one again, so the backward pass is the same kernel."""

import numpy as np

import rocroller as rr


@rr.kernel
def dropout(x, p, seed):
    keep = rr.random.uniform(seed, rr.arange(x.size).reshape(x.shape)) >= p
    return np.where(keep, x / (1 - p), 0)


def main():
    x, gradient = np.random.default_rng(0).uniform(1, 2, (2, 50, 101)).astype(np.float32)
    y = dropout(x, 0.25, seed=7)
    kept = y != 0
    assert abs(kept.mean() - 0.75) < 0.02
    np.testing.assert_allclose(y, x * kept / 0.75, rtol=1e-6)
    np.testing.assert_allclose(dropout(gradient, 0.25, seed=7), gradient * kept / 0.75, rtol=1e-6)
    assert ((dropout(x, 0.25, seed=8) != 0) != kept).any()


if __name__ == "__main__":
    main()
    print("The results match NumPy.")
