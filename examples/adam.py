"""An Adam step, in place. It compiles once: the step and the rate are run-time numbers, and the host does the
arithmetic on them at each call."""

import numpy as np

import rocroller as rr


def update(parameter, gradient, mean, square, step, rate, beta1=0.9, beta2=0.999, epsilon=1e-8):
    mean[...] = beta1 * mean + (1 - beta1) * gradient
    square[...] = beta2 * square + (1 - beta2) * gradient**2
    parameter -= rate / (1 - beta1**step) * mean / (np.sqrt(square / (1 - beta2**step)) + epsilon)


adam = rr.kernel(update)


def main():
    generator = np.random.default_rng(0)
    ours, numpys = np.zeros((3, 1004), np.float32), np.zeros((3, 1004))
    for step in range(1, 11):
        gradient, rate = generator.normal(size=1004).astype(np.float32), 0.1 / step
        adam(ours[0], gradient, ours[1], ours[2], step, rate)
        update(numpys[0], gradient, numpys[1], numpys[2], step, rate)
    np.testing.assert_allclose(ours, numpys, atol=1e-6)


if __name__ == "__main__":
    main()
    print("The results match NumPy.")
