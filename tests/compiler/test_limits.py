"""Beyond each limit there is a clear error at the user's line; just within it, the right result."""

import functools

import numpy as np
import pytest

import rocroller as rr
from rocroller.ir import limits

pytestmark = pytest.mark.usefixtures("_on_an_emulator")
X = np.arange(8, dtype=np.float32)


@pytest.fixture
def _on_an_emulator():
    with rr.device("emulator"):
        yield


def in_loops(total, depth):
    if not depth:
        total += 1
    for _ in rr.range(2) if depth else ():
        in_loops(total, depth - 1)


def in_branches(total, depth):
    total += 1
    if depth:
        rr.cond(total > 0, lambda: in_branches(total, depth - 1))


@rr.kernel
def nested(x, nest, depth):
    for m in rr.grid(1, 1):
        total = x[m.start]
        nest(total, int(depth))
        x[m.start] = total


@rr.kernel
def endless(x):
    while True:
        x = -x


@rr.kernel
def shifts(x, count):
    for _ in rr.range(count):
        x[1:] = x[:-1]


def holding_itself():
    items = [X]
    items.append(items)
    return items


def casts(x):
    return functools.reduce(lambda x, _: x.astype("f8").astype("f4"), range(1500), x).sum()


EXCESSES = {
    "argument's axes": (lambda: rr.kernel(np.negative)(np.ones((1,) * 33)), ValueError, "at most 32 axes"),
    "new axes": (lambda: rr.kernel(lambda x: x[(None,) * 70])(X), ValueError, "at most 32 axes"),
    "reshape": (lambda: rr.kernel(lambda x: x.reshape((1,) * 70 + (8,)))(X), ValueError, "at most 32 axes"),
    "expand_dims": (lambda: rr.kernel(lambda x: np.expand_dims(x, [*range(70)]))(X), ValueError, "at most 32 axes"),
    "operations": (lambda: endless(X), rr.ResourceError, "at most 100,000 operations"),
    "loops": (lambda: nested(X, in_loops, 50), rr.ResourceError, "at most 10 deep"),
    "branches": (lambda: nested(X, in_branches, 500), rr.ResourceError, "at most 48 deep"),
    "containers": (lambda: rr.kernel(lambda items: items[0])(holding_itself()), ValueError, "holds itself"),
    "stages": (lambda: rr.kernel(np.negative, stages=10**6), ValueError, "at most 16"),
    "tile": (lambda: rr.kernel(np.negative, tile=1 << 40)(X), rr.ResourceError, "too large"),
    "lane": (lambda: rr.kernel(np.negative, tile=1 << 16, workgroup=1)(X), rr.ResourceError, "at most 1024 elements"),
    "arguments": (lambda: rr.kernel(lambda xs: sum(xs))([X] * 513), rr.ResourceError, "at most 4096 bytes"),
    "launches": (lambda: shifts(X, 10**12), rr.ResourceError, "1,000,000 times"),
    "chain": (lambda: rr.kernel(casts)(X), rr.ResourceError, "chains more"),
}


@pytest.mark.parametrize("name", EXCESSES)
def test_beyond_a_limit_is_refused(name):
    attempt, error, words = EXCESSES[name]
    with pytest.raises(error, match=rf"test_limits\.py:\d+: .*{words}"):
        attempt()


def test_a_file_that_is_too_large_is_not_read(tmp_path):
    with open(tmp_path / "large", "wb") as file:
        file.truncate(limits.MOST_FILE_BYTES + 1)
    with pytest.raises(rr.FileError, match="at most 256 MiB"):
        rr.Compiled.load(tmp_path / "large")


def test_the_most_axes_work():
    x = np.arange(16.0).reshape(2, 2, *[1] * (limits.MOST_AXES - 4), 2, 2)
    assert np.array_equal(rr.kernel(lambda x: (x @ x).sum(0))(x), (x @ x).sum(0))


@pytest.mark.parametrize("nest, depth, expected", [(in_loops, 9, 512), (in_branches, 47, 48)])
def test_the_deepest_nesting_works(nest, depth, expected):
    x = np.zeros(1, np.int32)
    nested(x, nest, depth)
    assert x[0] == expected


def long_sum_on_the_host(x, step):
    time = 0.0
    for _ in range(1000):
        time = np.sqrt(time + step)
    return x * time


def long_index(x, step):
    index = np.argsort(x) if isinstance(x, np.ndarray) else rr.arange(8)
    for _ in range(200):
        index = (index * 3 + 1) % 7
    return x[index]


def many_rolls(x, step):
    return functools.reduce(lambda x, _: np.roll(x, 1), range(101), x)


@pytest.mark.parametrize("function", [long_sum_on_the_host, long_index, many_rolls])
def test_long_chains_of_numbers_indices_and_views_work(function):
    kernel = rr.kernel(function, tile=64)
    for step in (0.5, 2.0):
        np.testing.assert_array_equal(kernel(X, step), function(X, step), strict=True)


def test_a_loop_with_more_accesses_than_are_compared_one_by_one():
    @rr.kernel
    def add_rows(x, rows):
        for m in rr.grid(x.shape[0], 256):
            for _ in rr.range(2):
                for row in range(70):
                    x[m] += rows[row, m]
                x[m] = x[m][::-1]

    x, rows = np.zeros(256, np.int32), np.arange(70 * 256, dtype=np.int32).reshape(70, 256)
    add_rows(x, rows)
    np.testing.assert_array_equal(x, rows.sum(0) + rows.sum(0)[::-1])
