"""One sum at each of the three levels: arrays, tiles and an explicit launch."""

import numpy as np

import rocroller as rr


@rr.kernel
def add(x, y):
    return x + y


@rr.kernel
def add_in_tiles(x, y):
    out = np.empty_like(x)
    for m in rr.grid(x.shape[0], 1024):
        out[m] = x[m] + y[m]
    return out


@rr.kernel
def add_in_programs(x, y, out, block):
    i = rr.program_id(0) * block + rr.arange(block)
    rr.store(out, i, rr.load(x, i) + rr.load(y, i))


def main():
    x, y, out = np.random.default_rng(0).normal(size=(3, 2501)).astype(np.float32)
    add_in_programs[rr.cdiv(len(x), 1024)](x, y, out, 1024)
    for result in add(x, y), add_in_tiles(x, y), out:
        np.testing.assert_array_equal(result, x + y)


if __name__ == "__main__":
    main()
    print("The results match NumPy.")
