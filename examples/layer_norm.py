"""Layer norm, forward and backward. The weights' gradients are sums across the grid, which need no locks or atomics."""

import numpy as np

import rocroller as rr


@rr.kernel
def forward(x, weight, bias, epsilon=1e-5):
    mean = x.mean(1, keepdims=True)
    scale = rr.rsqrt(x.var(1, keepdims=True) + epsilon)
    return (x - mean) * scale * weight + bias, mean, scale


@rr.kernel
def backward(dy, x, weight, mean, scale):
    dx, dweight, dbias = np.empty_like(x), np.zeros_like(weight), np.zeros_like(weight)
    for m in rr.grid(x.shape[0], 8):
        normal, weighted = (x[m] - mean[m]) * scale[m], dy[m] * weight
        dx[m] = scale[m] * (weighted - weighted.mean(1)[:, None] - normal * (weighted * normal).mean(1)[:, None])
        dweight[:] += (dy[m] * normal).sum(0)
        dbias[:] += dy[m].sum(0)
    return dx, dweight, dbias


def expected(x, weight, bias):
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * weight + bias


def main():
    generator = np.random.default_rng(0)
    dy, *inputs = (generator.normal(size=shape).astype(np.float32) for shape in [(21, 75), (21, 75), 75, 75])
    y, mean, scale = forward(*inputs)
    np.testing.assert_allclose(y, expected(*inputs), atol=1e-5)
    for place, gradient in enumerate(backward(dy, *inputs[:2], mean, scale)):  # against finite differences
        step = 1e-6 * generator.normal(size=gradient.shape)
        ahead, behind = (
            [x + sign * step if i == place else x.astype(float) for i, x in enumerate(inputs)] for sign in (1, -1)
        )
        np.testing.assert_allclose(
            (gradient * step).sum(), (dy * (expected(*ahead) - expected(*behind))).sum() / 2, rtol=1e-4
        )


if __name__ == "__main__":
    main()
    print("The results match NumPy.")
