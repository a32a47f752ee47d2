"""Softmax over rows. It becomes one GPU kernel, which reads its input once."""

import numpy as np

import rocroller as rr


@rr.kernel
def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def main():
    x = np.random.default_rng(0).normal(-200, 3, (13, 781)).astype(np.float32)
    weights = np.exp(x.astype(np.float64))
    np.testing.assert_allclose(softmax(x), weights / weights.sum(-1, keepdims=True), rtol=1e-5)


if __name__ == "__main__":
    main()
    print("The results match NumPy.")
