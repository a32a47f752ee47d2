"""Functions for the runtime's tests. Each test makes its own kernel of one, so that it starts cold."""

import numpy as np

import rocroller as rr


def saxpby(x, y, out, alpha, beta):
    out[...] = alpha * x + beta * y


def increment(x):
    return x + 1


def assign(destination, source):
    destination[...] = source


def linear(x, w, bias):
    return np.maximum(x @ w.T + bias, 0)


def gather(x, index):
    return x[index]


def staged(x):
    """Two GPU kernels, with a temporary between them."""
    doubled = rr.empty(x.shape, x.dtype)
    for i in rr.grid(x.shape[0], 64):
        doubled[i] = x[i] * 2
    return doubled[::-1] + x


def floats(*shape, dtype=np.float32, seed=0):
    """Small whole numbers, so that sums and products are exact."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(dtype)


def count_general_calls(monkeypatch):
    """A list that grows with each call that is not warm."""
    from rocroller.runtime.call import Call

    calls, run = [], Call.run
    monkeypatch.setattr(Call, "run", lambda *args: calls.append(None) or run(*args))
    return calls
