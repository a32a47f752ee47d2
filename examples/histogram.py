"""A histogram with atomics. They skip indices that are out of range, so values outside the bins need no test."""

import numpy as np

import rocroller as rr


@rr.kernel
def histogram(x, bins, low, high):
    counts = rr.zeros(bins, rr.int32)
    for m in rr.grid(x.shape[0]):
        rr.atomic_add(counts, np.floor((x[m] - low) * (bins / (high - low))).astype(rr.int32), 1)
    return counts


def main():
    x = np.random.default_rng(0).normal(size=5003).astype(np.float32)
    np.testing.assert_array_equal(histogram(x, 32, -2.0, 2.0), np.histogram(x, 32, (-2, 2))[0])


if __name__ == "__main__":
    main()
    print("The results match NumPy.")
