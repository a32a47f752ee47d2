"""A sparse matrix in compressed rows, times a vector. Each row's loop takes its bounds from memory."""

import numpy as np

import rocroller as rr


@rr.kernel
def matvec(starts, columns, entries, x):
    y = rr.empty(starts.shape[0] - 1, x.dtype)
    for row in rr.grid(y.shape[0], 1):
        total = rr.zeros((), x.dtype)
        for k in rr.tiles(starts[row.start + 1], 64, start=starts[row.start]):
            total += entries[k] @ x[columns[k]]
        y[row] = total
    return y


def main():
    generator = np.random.default_rng(0)
    dense = generator.normal(size=(29, 200)) * (generator.uniform(size=(29, 200)) < np.linspace(0, 1, 29)[:, None])
    x, (rows, columns) = generator.normal(size=200), dense.nonzero()
    starts = np.searchsorted(rows, np.arange(30))
    y = matvec(starts.astype(np.int32), columns.astype(np.int32), dense[rows, columns], x)
    np.testing.assert_allclose(y, dense @ x, atol=1e-12)


if __name__ == "__main__":
    main()
    print("The results match NumPy.")
