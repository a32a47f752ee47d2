"""Loops and branches carry what is assigned in place, inside grids and around them."""

# ruff: noqa: B023

import numpy as np
import pytest

import rocroller as rr
from rocroller.ir import ops
from tests.frontend.tracing import assert_matches, eagerly, emulated, sample, traced


@pytest.mark.parametrize("rows", [0, 1, 3, 5])
def test_a_loop_runs_as_often_as_a_number_or_memory_says(run, rows):
    def first_rows(x, n, stored):
        out = rr.empty(2, x.dtype)
        for m in rr.grid(2, 1):
            total = rr.zeros(4, x.dtype)
            for i in rr.range(np.where(m.start == 0, n, stored)):
                total += x[i]
            out[m] = total.sum()
        return out

    x = np.arange(1, 21).reshape(5, 4)
    assert_matches(run(first_rows, x, rows, np.array(rows)), np.full(2, x[:rows].sum()))


@pytest.mark.parametrize("bounds", [(2, 11, 3), (9, -1, -2), (5, 5, 1), (7, 2, 1), (2, 7, -1)])
@pytest.mark.parametrize("in_memory", [False, True])
def test_range_counts_as_pythons_does(run, bounds, in_memory):
    def digits(x, bounds, out):
        number = rr.zeros((), np.int64)
        for i in rr.range(bounds[0], bounds[1], bounds[2]):
            number[...] = number * 100 + x[i]
        out[0] = number

    out, expected = np.zeros(1, np.int64), "0" + "".join(f"{i + 1:02}" for i in range(*bounds))
    run(digits, np.arange(1, 13), np.array(bounds) if in_memory else bounds, out, grid=1)
    assert out[0] == int(expected)


def test_tiles_take_their_bounds_from_memory(run):
    def segment_sums(x, offsets):
        out = rr.empty(offsets.shape[0] - 1, x.dtype)
        for s in rr.grid(out.shape[0], 1):
            total = rr.zeros((), x.dtype)
            for k in rr.tiles(offsets[s.start + 1], 8, offsets[s.start]):
                total += (x[k] + 1).sum()
            out[s] = total
        return out

    x, offsets = sample(40), np.array([0, 3, 3, 22, 40], np.int32)
    assert_matches(run(segment_sums, x, offsets), np.array([(part + 1).sum() for part in np.split(x, offsets[1:-1])]))


def test_a_grid_takes_its_size_from_memory_and_nests(run):
    def fill(counts, out):
        for e in rr.grid(counts.shape[0], 1):
            for m in rr.grid(counts[e.start], 4):
                out[e.start, m] = m.index + 1
        for m in rr.grid(counts[1], 4):
            out[0, m] += 10

    out = np.zeros((3, 11), np.int32)
    run(fill, np.array([2, 9, 0]), out)
    assert out.tolist() == [[11, 12, *[10] * 7, 0, 0], [*range(1, 10), 0, 0], [0] * 11]


def test_while_tests_first_and_do_while_last(run):
    def count(out):
        w = rr.program_id(0)
        before, after = rr.zeros((), np.int32), rr.zeros((), np.int32)
        for _ in rr.while_(lambda: before < w):
            before += 1
        for _ in rr.do_while(lambda: after < w):
            after += 1
        out[w, 0], out[w, 1] = before, after

    out = np.zeros((3, 2), np.int32)
    run(count, out, grid=3)
    assert out.T.tolist() == [[0, 1, 2], [1, 1, 2]]


def test_branches_nest_in_loops_and_carry_tiles(run):
    def collatz(x):
        out = rr.empty(x.shape, np.int32)
        for m in rr.grid(x.shape[0], 1):
            n, steps = x[m.start], rr.zeros((), np.int32)
            for _ in rr.while_(lambda: n != 1):
                n[...] = rr.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1)

                @rr.when(n > 4)
                def _():
                    steps[...] += 1

            out[m] = steps
        return out

    assert run(collatz, np.array([1, 6, 27], np.int32)).tolist() == [0, 4, 108]


@pytest.mark.parametrize("flag", [0, 1])
@pytest.mark.parametrize("grid", [None, 1])
def test_cond_returns_trees_in_the_types_of_both_arms(flag, grid, run):
    def choose(x, flag, out):
        y = x[...]
        chosen = rr.cond(flag[0], lambda: {"a": y + 1, "b": (2, y.sum())}, lambda: {"b": (3, y.max()), "a": -y})
        out[...] = chosen["a"] * chosen["b"][0] + chosen["b"][1]

    x, out = sample(7), np.zeros(7, np.float32)
    run(choose, x, np.array([flag]), out, grid=grid)
    assert_matches(out, (x + 1) * 2 + x.sum() if flag else -x * 3 + x.max())


def test_whole_arrays_are_carried_around_loops_and_branches(run):
    def relax(x, steps):
        y, halvings = x * 2, rr.zeros((), np.int32)
        for i in rr.range(steps):
            y[1:] += y[:-1] * (i + 1)
        for _ in rr.while_(lambda: abs(y).max() > 1):
            y /= 2
            halvings += 1

        @rr.when(halvings > 2)
        def _():
            y[0] = 7

        return y, halvings

    x = sample(50)
    y, halvings = x * 2, np.int32(0)
    for i in range(3):
        y[1:] += y[:-1] * (i + 1)
    while abs(y).max() > 1:
        y, halvings = y / 2, halvings + 1
    y[0] = 7
    assert_matches(run(relax, x, 3), (y, halvings))


def test_swaps_and_aliases_behave_as_in_numpy(run):
    def fibonacci(out, n):
        a, b = rr.zeros((), np.int32), rr.ones((), np.int32)
        same = other = rr.zeros((), np.int32)
        for _ in rr.range(n):
            a[...], b[...] = b.copy(), a + b
            same += 1
            other += 2
        out[...] = np.stack([a, b, same, other])

    out = np.zeros(4, np.int32)
    run(fibonacci, out, 5, grid=1)
    assert out.tolist() == [5, 8, 15, 15]


def test_an_index_tile_and_an_unset_tile_can_be_carried(run):
    def strided(x, out, n):
        i, last = rr.arange(4), rr.empty(4, x.dtype)
        total = rr.zeros(4, x.dtype)
        for _ in rr.range(n):
            last[...] = rr.load(x, i)
            total += last
            i += 4
        out[0], out[1] = total, last

    x, out = sample(10), np.zeros((2, 4), np.float32)
    run(strided, x, out, 3, grid=1)
    padded = np.pad(x, (0, 2)).reshape(3, 4)
    assert_matches(out, np.stack([padded.sum(0), padded[2]]))


def test_a_zero_trip_loop_may_index_an_empty_array(run):
    def total(x):
        result = rr.zeros((), x.dtype)
        for i in rr.range(x.shape[0]):
            result += x[i] + x[0]
        return result

    assert run(total, np.zeros(0, np.float32)) == 0


def test_names_can_be_reused_and_loops_made_by_helpers(run):
    def pairs(n):
        for i in rr.range(n):
            yield i, i + 1

    def reuse(x, out):
        scale, k, log = 5, "unused", []
        total = rr.zeros((), x.dtype)
        for k, following in pairs(x.shape[0] - 1):
            scale = 2
            log.append(k)
            total += x[k] * x[following] * scale
        else:
            total += 1
        for k in rr.tiles(x.shape[0], 4):
            total += x[k].sum()
        out[0] = total

    x, out = sample(6), np.zeros(1, np.float32)
    run(reuse, x, out, grid=1)
    assert_matches(out[0], (x[:-1] * x[1:] * 2).sum() + 1 + x.sum())


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int32, np.int8])
def test_adding_into_an_index_that_leaves_out_a_dimension_sums_over_it(run, dtype):
    def sums(x, rows, columns, total):
        for m, n in rr.grid(x.shape, (4, 8)):
            rows[m] += x[m, n].sum(1, dtype)
            columns[n] -= x[m, n].sum(0, dtype)
            total[0] += x[m, n].sum(dtype=dtype)

    x = sample((9, 21), np.int8).astype(dtype)
    outputs = [np.ones(size, dtype) for size in (9, 21, 1)]
    run(sums, x, *outputs)
    assert_matches(outputs, [1 + x.sum(1, dtype), 1 - x.sum(0, dtype), 1 + x.sum(dtype=dtype)[None]])


def test_a_sum_across_nested_grids_and_loops_uses_no_float_atomics(run):
    def split_k(a, b):
        out = rr.zeros((a.shape[0], b.shape[1]), np.float32)
        for k in rr.grid(a.shape[1], 16):
            for m in rr.grid(a.shape[0], 8):
                for n in rr.tiles(b.shape[1], 8):
                    out[m, n] += a[m, k] @ b[k, n]
        return out

    a, b = sample((11, 40)), sample((40, 13))
    assert_matches(run(split_k, a, b), a @ b)
    assert all(node.op is not ops.ATOMIC for node in traced(split_k, a, b).program.body.walk())


def test_a_failed_check_names_its_line_and_other_writes_stand(run):
    def root(x, out):
        for m in rr.grid(x.shape[0], 4):
            rr.check(x[m] >= 0, "x must not be negative")
            out[m] = 1

    out = np.zeros(6, np.float32)
    run(root, np.ones(6, np.float32), np.zeros(6, np.float32))
    with pytest.raises(rr.KernelAssertionError, match=r"test_control.py:\d+: .*x must not be negative\n +rr.check"):
        run(root, np.array([1, 2, 3, 4, 5, -1], np.float32), out)
    assert (out == 1).all()


@pytest.mark.parametrize("way", [eagerly, emulated])
def test_print_shows_tiles_as_numpy_does(way, capsys):
    def show(x, scale):
        for m in rr.grid(x.shape[0], 3):

            @rr.when(m.start > 0)
            def _():
                rr.print("from", (m.start, x.shape), x[m] * scale, x[m, None] > 3)

    way(show, np.arange(5, dtype=np.float16), 0.5)
    assert capsys.readouterr().out == "from (3, (5,)) [1.5 2. ] [[False]\n [ True]]\n"


def test_programs_know_their_place(run):
    def places(out):
        x, y, z = (rr.program_id(axis) for axis in range(3))
        out[z, y, x] = x + rr.num_programs(0) * (y + rr.num_programs(1) * z)

    out = np.zeros((2, 3, 4), np.int32)
    run(places, out, grid=(4, 3, 2))
    assert out.ravel().tolist() == list(range(24))


@pytest.mark.parametrize("count", [0, 5, 300])
def test_a_sum_across_a_grid_whose_size_is_in_memory(run, count):
    def prefix_sums(x, stored):
        out = rr.ones(x.shape[1], x.dtype)
        for m, n in rr.grid((stored[0], x.shape[1]), (2, 4)):
            out[n] += x[m, n].sum(0)
        for n in rr.grid(x.shape[1], 4):
            for m in rr.grid(stored[0]):
                out[n] += x[m, n].sum(0)
        return out

    x = sample((300, 6))
    assert_matches(run(prefix_sums, x, np.array([count])), 1 + 2 * x[:count].sum(0))


def test_a_body_may_be_the_first_to_need_a_value_in_memory(run):
    def windows(x, starts):
        doubled, out = x * 2, rr.empty(2, x.dtype)
        for m in rr.grid(2, 1):
            out[m] = x[starts[m.start]] + doubled[starts[m.start] : starts[m.start] + 2].sum() + x[starts[m.start]]
        return out

    assert run(windows, np.arange(6), np.array([1, 3])).tolist() == [8, 20]
