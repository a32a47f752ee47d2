"""A matrix product with its own tiles, and a linear layer whose tiles the compiler chooses."""

import numpy as np

import rocroller as rr


@rr.kernel
def matmul(a, b):
    out = rr.empty((a.shape[0], b.shape[1]), a.dtype)
    for m, n in rr.grid(out.shape, (128, 128)):
        acc = rr.zeros((m, n), rr.float32)
        for k in rr.tiles(a.shape[1], 64):
            acc += a[m, k] @ b[k, n]
        out[m, n] = acc
    return out


@rr.kernel
def linear(x, w, bias):
    return np.maximum(x @ w.T + bias, 0)


def main():
    generator = np.random.default_rng(0)
    a, b, bias = (generator.normal(size=shape).astype(np.float16) for shape in [(137, 72), (72, 136), 136])
    product = a.astype(np.float64) @ b
    np.testing.assert_allclose(matmul(a, b), product, rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(linear(a, b.T, bias), np.maximum(product + bias, 0), rtol=1e-3, atol=1e-4)


if __name__ == "__main__":
    main()
    print("The results match NumPy.")
