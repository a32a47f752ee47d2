"""The Mandelbrot set. Each tile iterates until all of its points have escaped."""

import numpy as np

import rocroller as rr


@rr.kernel
def mandelbrot(xs, ys, limit):
    out = rr.empty((ys.shape[0], xs.shape[0]), rr.int32)
    for m, n in rr.grid(out.shape, (16, 16)):
        x, y = rr.zeros((m, n), xs.dtype), rr.zeros((m, n), xs.dtype)
        counts, running = rr.zeros((m, n), rr.int32), rr.full((m, n), limit > 0)
        for _ in rr.while_(running.any):
            x[...], y[...] = x * x - y * y + xs[n], 2 * x * y + ys[m, None]
            counts += running
            running &= (x * x + y * y <= 4) & (counts < limit)
        out[m, n] = counts
    return out


def main():
    xs, ys = np.linspace(-2.01, 0.6, 45), np.linspace(-1.2, 1.2, 29)
    z, expected = np.zeros((29, 45), complex), np.zeros((29, 45), int)
    for _ in range(20):
        running = abs(z) <= 2
        z[running] = (z * z + xs + 1j * ys[:, None])[running]
        expected += running
    np.testing.assert_array_equal(mandelbrot(xs, ys, 20), expected)


if __name__ == "__main__":
    main()
    print("The results match NumPy.")
