"""Indexing with spans and integer tiles, explicit accesses, atomics, and what happens out of range."""

import numpy as np
import pytest

import rocroller as rr
from rocroller.ir import ops
from tests.frontend.tracing import assert_as_numpy, assert_matches, eagerly, emulated, everywhere, sample, traced


@everywhere
def test_padding_reaches_no_reduction(run):
    def statistics(x, out):
        for m in rr.grid(x.shape[0], 4):
            t = x[m]
            out[:] = np.stack([t.mean(), t.var(), (-t).max(), np.exp(t).sum(), (t + 1).sum(), t.prod()])

    out = np.zeros(6, np.float32)
    run(statistics, np.array([1, 2, 6], np.float32), out)
    np.testing.assert_allclose(out, [3, 14 / 3, -1, 413.536, 12, 12], rtol=1e-5)


@everywhere
def test_padding_reaches_no_product(run):
    def product(a, b):
        out = rr.empty((2, 2), a.dtype)
        for m, n in rr.grid(out.shape, 16):
            total = rr.zeros((m, n), a.dtype)
            for k in rr.tiles(a.shape[1], 4):
                total += (a[m, k] + 1) @ (b[k, n] + 1)
            out[m, n] = total
        return out

    a, b = np.full((2, 8, 8), np.nan, np.float32)
    a[:2, :5], b[:5, :2] = np.arange(10).reshape(2, 5), np.arange(10).reshape(5, 2)
    assert run(product, a[:2, :5], b[:5, :2]).tolist() == [[95, 110], [220, 260]]


@pytest.mark.parametrize(
    ("x", "sums"),
    [
        (np.arange(12).reshape(3, 4)[::-1, ::-2], [20, 12, 4]),
        (np.broadcast_to(np.array([[1], [2], [3]]), (3, 5)), [5, 10, 15]),
        (np.arange(24).reshape(3, 2, 4).transpose(1, 0, 2), [[6, 38, 70], [22, 54, 86]]),
    ],
)
@everywhere
def test_any_strides_are_honoured(run, x, sums):
    assert run(lambda x: x.sum(-1), x).tolist() == sums


@everywhere
def test_empty_arrays_behave_as_in_numpy(run):
    x = np.ones((2, 0), np.float32)
    results = run(lambda x, y: (x @ y, x.sum(1), x.mean(1), y + 1, np.sort(x)), x, np.ones((0, 3), np.float32))
    assert_matches(results, [np.float32(each) for each in (np.zeros((2, 3)), [0, 0], [np.nan] * 2, np.ones((0, 3)), x)])
    with pytest.raises(ValueError, match="zero-size axis"):
        run(lambda x: x.max(1), x)


def test_overlapping_arguments_behave_as_in_numpy(run):
    def assign(out, a, b):
        out[...] = a + b

    for views, expected in [
        (lambda x: (x[1:], x[:-1], 0), [0, 0, 1, 2, 3, 4]),
        (lambda x: (x, x, x[::-1]), [5] * 6),
        (lambda x: (x, x, x), [0, 2, 4, 6, 8, 10]),
    ]:
        x = np.arange(6)
        run(assign, *views(x))
        assert x.tolist() == expected


def test_what_is_read_in_a_grid_is_a_value(run):
    def exchange(x, y):
        for m in rr.grid(x.shape[0], 4):
            old = x[m]
            part = old[:, :2]
            x[m] = y[m]
            old[:, 1] = -1
            old[:, 2:] += part
            y[m] = old

    x, y = sample((7, 4)), sample((7, 4), seed=1)
    expected = y.copy(), np.stack([x[:, 0], np.full(7, -1, "f"), x[:, 2] + x[:, 0], x[:, 3] + x[:, 1]], 1)
    run(exchange, x, y)
    assert_matches((x, y), expected)


def test_a_tile_is_indexed_by_device_values(run):
    def pick(x, order, out):
        t = x[...]
        for j in rr.range(1, 4):
            t[:, j] += t[:, j - 1]
        t[order[:2]] = t[order[2:]]
        np.add.at(t, order, 1)
        out[...] = t

    x, order, out = sample((5, 4)), np.array([4, 0, -2, 0]), np.zeros((5, 4), np.float32)
    run(pick, x, order, out, grid=1)
    expected = x.cumsum(1)
    expected[order[:2]] = expected[order[2:]]
    np.add.at(expected, order, 1)
    assert_matches(out, expected)


def test_spans_index_beside_integer_tiles(run):
    def embed(table, tokens, starts):
        out = rr.empty((tokens.shape[0], table.shape[1]), table.dtype)
        for m, n in rr.grid(out.shape, (4, 8)):
            first = starts[0]
            window = rr.span(first, 3, starts[1])
            out[m, n] = table[tokens[m], n] + table[window, n].sum(0) + table[first : first + 2, n].sum(0)
        return out

    table, tokens = sample((9, 13)), np.array([8, -1, 0, 3, 3, -9], np.int16)
    assert_matches(run(embed, table, tokens, np.array([5, 7])), table[tokens] + 2 * table[5:7].sum(0))


def test_a_ragged_axis_splits_by_a_common_divisor(run):
    def swap_pairs(x):
        out = rr.empty((x.shape[0] // 2, 2), x.dtype)
        for m in rr.grid(x.shape[0]):
            pairs = x[m].reshape(-1, 2)
            out[rr.span(m.start // 2, pairs.shape[0])] = pairs[:, ::-1]
        return out

    x = sample(70)
    assert_matches(run(swap_pairs, x), x.reshape(-1, 2)[:, ::-1])
    with pytest.raises(ValueError, match="only if that divides its tile and its extent"):
        run(swap_pairs, sample(71))


@pytest.mark.parametrize("bad", [6, -7, 2**40])
@pytest.mark.parametrize("grid", [None, 1])
def test_an_index_out_of_range_touches_nothing_and_raises(run, bad, grid):
    def scatter(out, index):
        out[index] = 1

    memory = np.zeros(20, np.float32)
    with pytest.raises(IndexError, match=r"test_memory.py:\d+: .*out of range for axis 0"):
        run(scatter, memory[7:13], np.array([0, bad, -1]), grid=grid)
    assert np.flatnonzero(memory).tolist() == [7, 12]
    with pytest.raises(IndexError, match="out of range"):
        run(lambda x, index: x[index], memory[7:13], np.array([bad]))


def test_a_computed_index_is_checked_but_padding_is_not(run):
    def shifted(x, shift):
        out = rr.empty(5, x.dtype)
        for m in rr.grid(5, 4):
            out[m] = x[m.index + shift]
        return out

    x = sample(6)
    assert_matches([run(shifted, x, 1), run(shifted, x, -2)], [x[1:], x[np.arange(5) - 2]])
    with pytest.raises(IndexError):
        run(shifted, x, 2)


def test_load_and_store_skip_what_is_outside(run):
    def shift(x, out, block):
        i = rr.program_id(0) * block + rr.arange(block)
        rr.store(out, i, rr.load(x, i - 2, where=i != 4, other=-1), where=rr.load(x, i) != 3)

    memory = np.zeros(9, np.float32)
    run(shift, np.arange(7, dtype=np.float32), memory[:7], 3, grid=3)
    assert memory.tolist() == [-1, -1, 0, 0, -1, 3, 4, 0, 0]


def test_indices_that_are_affine_make_no_gather(run):
    def window(x, starts, out, block):
        i = starts[rr.program_id(0)] + rr.arange(block)
        rr.store(out, (rr.program_id(0), rr.arange(block)), rr.load(x, 2 * i, where=(i < starts[-1]) & ~(i == 1)))

    out = np.ones((2, 4), np.float32)
    arguments = np.arange(9, dtype=np.float32) + 1, np.array([0, 2, 4]), out, 4
    run(window, *arguments, grid=2)
    assert out.tolist() == [[1, 0, 5, 7], [5, 7, 0, 0]]
    program = traced(window, *arguments, grid=2).program
    accesses = [node for node in program.body.walk() if node.op in (ops.LOAD, ops.STORE)]
    assert all(len(node.args) == node.value_count for node in accesses)


@pytest.mark.parametrize(
    ("atomic", "ufunc", "dtype"),
    [
        (rr.atomic_add, np.add, np.float32),
        (rr.atomic_add, np.add, np.int64),
        (rr.atomic_add, np.add, np.float16),
        (rr.atomic_add, np.add, np.bool_),
        (rr.atomic_min, np.minimum, np.int8),
        (rr.atomic_max, np.maximum, np.int32),
        (rr.atomic_min, np.minimum, np.float32),
        (rr.atomic_and, np.bitwise_and, np.int32),
        (rr.atomic_or, np.bitwise_or, np.uint32),
        (rr.atomic_xor, np.bitwise_xor, np.int64),
    ],
)
def test_atomics_apply_every_update(run, atomic, ufunc, dtype):
    def update(out, index, x):
        for m in rr.grid(x.shape[0], 8):
            atomic(out, index[m], x[m], where=m.index != 1)

    out, index, x = sample(4, dtype), sample(30, np.int32) // 2, sample(30, dtype, seed=1)
    expected, kept = out.copy(), (index >= 0) & (index < 4) & (np.arange(30) != 1)
    ufunc.at(expected, index[kept], x[kept])
    run(update, out, index, x)
    assert_matches(out, expected)


def test_scalar_atomics_happen_once_and_return_the_old_value(run):
    def tickets(counter, lock, out):
        me = rr.program_id(0)
        out[me, 0] = rr.atomic_add(counter, 0, 1)
        out[me, 1] = rr.atomic_cas(lock, 0, 0, me + 1) == 0
        out[me, 2] = rr.atomic_exchange(lock, me + 1, 9)

    counter, lock, out = np.array([10], np.int32), np.arange(6, dtype=np.int32), np.zeros((5, 3), np.int32)
    run(tickets, counter, lock, out, grid=5)
    assert (counter[0], sorted(out[:, 0]), out[:, 2].tolist()) == (15, [10, 11, 12, 13, 14], [1, 2, 3, 4, 5])
    assert np.flatnonzero(out[:, 1]).tolist() == [lock[0] - 1]


def test_results_may_be_arguments_views_numbers_and_constants(run):
    def several(x, n):
        y = x + 1
        return {"x": x, "view": x[::2], "twice": [y, y], "n": n * 2, "size": x.shape[0], "text": "t", "none": None}

    x = sample(5)
    result = run(several, x, 4)
    assert result["x"] is x and result["twice"][0] is result["twice"][1]
    assert (result["n"], result["size"], result["text"], result["none"]) == (8, 5, "t", None)
    assert_matches([result["view"], result["twice"][0]], [x[::2], x + 1])


@pytest.mark.parametrize("bounds", [(1, 4), (-3, 9), (4, 2), (-9, -1), (7, 9)])
def test_slices_with_run_time_bounds_clamp_as_in_numpy(run, bounds):
    assert_as_numpy(run, lambda x, a, b: (x[a:b] + 1, x[b:a:-2] + 1), sample(6), *bounds)


def test_large_tiles_gather_and_scatter_within_themselves(run):
    def shuffle(x, order, out, counts):
        t, places = x[...], order[...]
        moved = np.zeros_like(t)
        moved[:, places[0]] = np.take_along_axis(t, places, 1)
        out[...] = moved
        counts[...] = np.bincount(places.ravel() // 2, minlength=60)

    x, order = sample((6, 100)), np.argsort(sample((6, 100), seed=1))
    out, counts, expected = np.zeros_like(x), np.zeros(60, np.int64), np.zeros_like(x)
    run(shuffle, x, order, out, counts, grid=1)
    expected[:, order[0]] = np.take_along_axis(x, order, 1)
    assert_matches([out, counts], [expected, np.bincount(order.ravel() // 2, minlength=60)])


@pytest.mark.parametrize("count", [1, 7, 40])
def test_whole_arrays_may_be_cut_where_memory_says(run, count):
    def prefixes(x, stored, out):
        part = x[: stored[0]] + 1
        out[: stored[0]] = (part @ part.T).max(1).cumsum() / len(x)
        return part.sum(0), part.argmin(), (part.T @ part).mean()

    assert_as_numpy(run, prefixes, sample((20, 5)), np.array([count]), np.zeros(20, np.float32))


def test_slices_of_a_run_time_length_make_tiles(run):
    def blocks(x, out, block):
        start = rr.program_id(0) * block
        out[start : start + block] = x[start : start + block].cumsum()

    x, out = sample(10), np.zeros(10, np.float32)
    run(blocks, x, out, 4, grid=3)
    assert_matches(out, np.concatenate([part.cumsum() for part in np.split(x, [4, 8])]))


def test_atomics_give_old_values_outside_a_grid(run):
    x = sample(6)
    assert_matches(run(lambda x, i: rr.atomic_add(x, i, 1.0), x.copy(), np.array([3, 0, 5])), x[[3, 0, 5]])


def test_narrow_atomics_wrap_and_keep_to_their_own_elements(run):
    def count(x, index):
        np.add.at(x, index, 100)

    memory, expected, index = np.arange(9, dtype=np.uint8), np.arange(9, dtype=np.uint8), np.array([1, 1, 1, 0, 3])
    run(count, memory[7:0:-2], index)
    count(expected[7:0:-2], index)
    assert_matches(memory, expected)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_offsets_past_two_gibibytes(run, dtype):
    size = np.dtype(dtype).itemsize
    untouched = np.zeros(2**31 // size + 4, dtype)  # its pages are never made
    x = np.lib.stride_tricks.as_strided(untouched, (3, 4), (2**30, size))
    x[...] = np.arange(12).reshape(3, 4)
    assert run(lambda x: x.sum(1), x).tolist() == [6, 22, 38]


@everywhere
def test_a_copy_into_an_output_with_other_strides(run):
    x = np.arange(6).reshape(2, 3).T
    out = np.empty_like(x)
    run(lambda x, out: np.copyto(out, x), x, out)
    assert out.tolist() == [[0, 3], [1, 4], [2, 5]]


@pytest.mark.parametrize("way", [eagerly, emulated])
def test_a_broadcast_cannot_be_an_output(way):
    with pytest.raises(ValueError, match="read-only"):
        way(lambda out: out.fill(1), np.broadcast_to(np.zeros(2), (3, 2)))


@pytest.mark.parametrize("axis", range(3))
def test_a_launch_may_be_long_on_any_axis(axis):
    def increment(x):
        x[rr.program_id(axis)] += 1

    x = np.zeros(65537, np.int32)
    emulated(increment, x, grid=[len(x) if each == axis else 1 for each in range(3)], workgroup=64)
    assert (x == 1).all()


@pytest.mark.parametrize("stages", [1, 2, 3, 4])
def test_a_loop_may_be_shorter_than_its_pipeline(stages, device):
    @rr.kernel(stages=stages)
    def first_rows(x, n, out):
        total = rr.zeros(4, x.dtype)
        for i in rr.range(n):
            total += x[i]
        out[n] = total.sum()

    out = np.ones(6, np.int32)
    for n in range(6):
        first_rows[1](np.arange(1, 21, dtype=np.int32).reshape(5, 4), n, out)
    assert out.tolist() == [0, 10, 36, 78, 136, 210]


def test_a_sum_over_a_grid_may_go_into_any_slice(run):
    def column_sums(x, first):
        out = rr.zeros(x.shape[1], x.dtype)
        for m in rr.grid(x.shape[0], 2):
            out[first:] += x[m, first:].sum(0)  # Python makes two slices of this
        return out

    assert run(column_sums, np.ones((5, 3), np.float32), 1).tolist() == [0, 5, 5]
