"""Rotary position embedding: the halves of each head turn, as complex numbers, by angles that grow with position."""

import numpy as np

import rocroller as rr


@rr.kernel
def rotate(x, positions, base=10_000.0):  # x: (tokens, heads, depth)
    real, imaginary = np.split(x, 2, axis=-1)
    half = real.shape[-1]
    angles = positions[:, None, None].astype(rr.float32) * base ** (rr.arange(half, dtype=rr.float32) / -half)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.concatenate([real * cos - imaginary * sin, imaginary * cos + real * sin], axis=-1).astype(x.dtype)


def main():
    generator = np.random.default_rng(0)
    x, positions = generator.normal(size=(23, 3, 48)).astype(np.float16), generator.integers(0, 500, 23, np.int32)
    turned = (x[..., :24] + 1j * x[..., 24:]) * np.exp(1j * positions[:, None, None] * 1e4 ** (np.arange(24) / -24))
    np.testing.assert_allclose(rotate(x, positions), np.dstack([turned.real, turned.imag]), rtol=1e-3, atol=1e-3)


if __name__ == "__main__":
    main()
    print("The results match NumPy.")
