"""Heat flow on a plate with fixed edges. As in NumPy, each statement reads all of the plate before it writes any."""

import numpy as np

import rocroller as rr


def flow(u, rate):
    inner = u[1:-1, 1:-1]
    inner += rate * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * inner)


@rr.kernel
def diffuse(u, rate, steps):
    for _ in rr.range(steps):
        flow(u, rate)


def main():
    plate = np.random.default_rng(0).uniform(size=(45, 67)).astype(np.float32)
    expected = plate.astype(np.float64)
    diffuse(plate, 0.2, 5)
    for _ in range(5):
        flow(expected, 0.2)
    np.testing.assert_allclose(plate, expected, rtol=1e-5)


if __name__ == "__main__":
    main()
    print("The results match NumPy.")
