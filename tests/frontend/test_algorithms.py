"""Sorts, top-k, the user's reductions and scans, and random numbers."""

import numpy as np
import pytest

import rocroller as rr
from tests.frontend.tracing import assert_as_numpy, assert_matches, sample


def _awkward(shape, dtype):
    """With ties, the extremes of the type, and for floats NaNs and both zeros."""
    x = sample(shape, np.int8).astype(dtype)
    flat, generator = x.reshape(-1), np.random.default_rng(1)
    if np.dtype(dtype).kind in "iu":
        extremes = [np.iinfo(dtype).min, np.iinfo(dtype).max] * 2
    else:
        extremes = [np.nan, -np.nan, np.inf, -np.inf, -0.0, 0.0, -0.0]
    flat[generator.choice(flat.size, len(extremes))] = (
        np.array(extremes).astype(dtype) if x.dtype.kind != "u" else extremes
    )
    return x


@pytest.mark.parametrize(("shape", "dtype"), [((3, 1), "f4"), ((2, 3, 40), "f8"), (60, "u4"), (60, "u8"), (20, "?")])
def test_every_type_sorts(interpret, shape, dtype):
    assert_as_numpy(interpret, lambda x: (np.sort(x), np.argsort(x, stable=True)), _awkward(shape, dtype))


@pytest.mark.parametrize(("shape", "dtype"), [((70, 13), "f2"), ((2, 2500), "f4")])
def test_sorts_are_stable_and_put_nan_last(run, shape, dtype):
    assert_as_numpy(run, lambda x: np.argsort(x, stable=True), _awkward(shape, dtype))


@pytest.mark.parametrize(
    ("shape", "k", "dtype"),
    [((5, 30), 3, "f4"), ((5, 12), 12, "i2"), (9, 2, "f8"), ((2, 3000), 4, "f4"), (1030, 50, "i2"), (5, 0, "f4")],
)
def test_topk_gives_the_lowest_index_first_on_ties(run, shape, k, dtype):
    x = _awkward(shape, dtype)
    places = x.shape[-1] - 1 - np.argsort(x[..., ::-1], stable=True)[..., ::-1][..., :k]
    elements, indices = run(rr.topk, x, k)
    assert_matches(indices, places)
    expected = np.take_along_axis(x, places, -1)
    assert_matches([elements, np.signbit(elements)], [expected, np.signbit(expected)])


def test_topk_takes_many_from_a_long_row(interpret):
    x = sample(1500)
    assert_matches(interpret(rr.topk, x, 300), (np.sort(x)[:-301:-1], np.argsort(-x)[:300]))


@pytest.mark.parametrize("tile", [12, None])
def test_a_ragged_tile_sorts_without_its_padding(run, tile):
    def sort_tiles(x):
        out, starts, best = np.empty_like(x), rr.empty(x.shape, np.int32), np.empty_like(x)
        for m in rr.grid(x.shape[0], tile):
            out[m], starts[m], best[m] = np.sort(x[m]), m.start, rr.topk(x[m], 2)[0][1]
        return out, starts, best

    x = -abs(sample(70))
    out, starts, best = run(sort_tiles, x)
    for start in set(starts):
        part = np.sort(x[starts == start])
        assert_matches([out[starts == start], best[start]], [part, part[-2]])


def test_searchsorted_orders_nan_as_sort_does(run):
    table, sought = np.sort(_awkward(37, "f4")), _awkward((3, 50), "f4")
    assert_as_numpy(
        run, lambda a, v: (np.searchsorted(a, v), a.searchsorted(v, "right"), a.searchsorted(2)), table, sought
    )


@pytest.mark.parametrize("value", [-1, 4])
def test_bincount_reports_a_value_that_has_no_bin(run, value):
    with pytest.raises(IndexError, match="negative, or not below"):
        run(lambda x: np.bincount(x, minlength=4), np.array([1, value]))


@pytest.mark.parametrize("length", [1, 77, 5000])
def test_a_function_over_tuples_need_not_commute(run, length):
    def compose(first, second):
        return first[0] * second[0], first[1] * second[0] + second[1]

    def recurrence(a, b):
        return rr.scan(compose, (a, b), 1)[1], rr.reduce(lambda a, b, c, d: compose((a, b), (c, d)), (a, b), 1)[1]

    a, b = sample((2, length), np.int32) | 1, sample((2, length), np.int32, seed=1)
    states = b.copy()
    for i in range(1, length):
        states[:, i] += states[:, i - 1] * a[:, i]
    assert_matches(run(recurrence, a, b), (states, states[:, -1]))


@pytest.mark.parametrize("grid", [None, 1])
def test_a_combining_function_may_use_outer_values(run, grid):
    def capped_sum(x, cap, out):
        out[...] = rr.reduce(lambda a, b: np.minimum(a + b, cap[0]), x[...], 1) + rr.reduce(np.maximum, x[...], 1)

    x, out = sample((4, 5), np.uint32), np.zeros(4, np.uint32)
    run(capped_sum, x, np.array([22], np.uint32), out, grid=grid)
    assert_matches(out, np.minimum(x.sum(1, np.uint32), 22) + x.max(1))


def _philox(key, counter):
    """Philox4x32-10 on Python's integers, as its paper defines it."""
    for _ in range(10):
        (high0, low0), (high1, low1) = divmod(0xD2511F53 * counter[0], 2**32), divmod(0xCD9E8D57 * counter[2], 2**32)
        counter = high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0
        key = (key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32
    return counter


def test_random_bits_are_philox(run):
    assert _philox((0, 0), (0, 0, 0, 0)) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)  # Random123's known answer

    def draw(seed, stored, first):
        out = rr.empty(9, np.uint32)
        for m in rr.grid(9, 4):
            out[m] = rr.random.bits(stored, m.index + first)
        return out, rr.random.bits(seed, first + rr.arange(9))

    for seed, first in (0, 0), (2**40 + 5, 2**32 - 4), (-3, 7):
        key = seed % 2**32, seed % 2**64 >> 32
        expected = np.array([_philox(key, (i % 2**32, i >> 32, 0, 0))[0] for i in range(first, first + 9)], np.uint32)
        assert_matches(run(draw, seed, np.array(seed), first), (expected, expected))


def test_random_floats_have_their_distributions(run):
    from statistics import NormalDist

    count = 20_000
    uniform, normal = run(lambda n: (rr.random.uniform(1, rr.arange(n)), rr.random.normal(2, rr.arange(n))), count)
    assert uniform.dtype == normal.dtype == np.float32 and uniform.min() >= 0 and uniform.max() < 1
    for quantiles in uniform, np.vectorize(NormalDist().cdf)(normal):
        assert abs(np.sort(quantiles) - np.arange(count) / count).max() < 1.63 / count**0.5  # Kolmogorov-Smirnov at 1%
