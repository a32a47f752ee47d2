"""Faults that generated programs have shown, each as a small kernel."""

import numpy as np
import pytest

import rocroller as rr


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int8])
def test_a_grid_whose_tiles_the_compiler_chooses_can_sum(dtype, device):
    @rr.kernel
    def column_sums(x):
        out = rr.zeros(x.shape[1], x.dtype)
        for m, n in rr.grid(x.shape):
            out[n] += x[m, n].sum(0)
        return out

    x = np.zeros((3000, 5), dtype)
    x[::100] = np.arange(5)
    assert column_sums(x).tolist() == [0, 30, 60, 90, 120]


def test_threads_that_share_a_sum_agree_on_the_sign_of_its_nan(device):
    @rr.kernel
    def product_of_sums(a, b, out):
        for n in rr.grid(b.shape[1], 48):
            total = rr.zeros((8, n), rr.float32)
            for k in rr.tiles(a.shape[2], 3):
                total += a[:, :, k].sum(1) @ b[k, n]
            out[:, n] = total

    a, out = np.ones((8, 24, 1)), np.zeros((8, 128), np.float32)
    a[1:, ::2], a[1:, 1::2] = np.nan, -np.nan
    product_of_sums(a, np.ones((1, 128)), out)
    assert (out[0] == 24).all() and np.isnan(out[1:]).all()


@pytest.mark.parametrize("stages", [2, 3])
def test_a_loop_of_constant_length_prefetches_nothing_past_its_end(stages, device):
    @rr.kernel(stages=stages)
    def products(a, b, out):
        for m in rr.grid(a.shape[1], 32):
            total = rr.zeros((m, 32), rr.float32)
            for i in rr.range(3):
                total += a[i, m, :] @ b[:, :]
            for k in rr.tiles(64, 16):
                total += a[2, m, k] @ b[k, :]
            out[m, :] = total

    out = np.zeros((32, 32), np.float32)
    products(np.ones((3, 32, 64), np.float16), np.ones((64, 32), np.float16), out)
    assert (out == 4 * 64).all()


def test_a_folded_softmax_keeps_the_nans_of_infinite_rows(device):
    @rr.kernel
    def weights(q, k):
        out = rr.empty((q.shape[0], 64), q.dtype)
        for m in rr.grid(q.shape[0], 64):
            s = np.where(rr.arange(64) < m.index[:, None], (q[m, :] @ k[:64, :].T) * 0.5, -np.inf)
            out[m, :] = np.exp(s - s.max(1, keepdims=True))
        return out

    q, k = np.ones((5, 32), np.float16), np.ones((64, 32), np.float16)
    q[2:, 0] = np.inf, np.nan, -np.inf
    expected = np.full((5, 64), np.nan)
    expected[1, 0], expected[1, 1:], expected[2, 2:] = 1, 0, 0
    np.testing.assert_array_equal(weights(q, k), expected)


@pytest.mark.parametrize("dtype, workgroup", [(np.float16, None), (np.float32, 128)])
def test_every_thread_gets_the_sum_of_a_products_one_row(dtype, workgroup, device):
    @rr.kernel(workgroup=workgroup)
    def shifted(query, keys, values, out):
        for m in rr.grid(1, 32):
            row, total, acc = query[m, :], rr.zeros((m, 1), rr.float32), rr.zeros((m, 32), rr.float32)
            for k in rr.tiles(keys.shape[1], 16):
                p = np.where(k.index <= m.index[:, None] + 2, row @ keys[:, k], 0)
                total += p.sum(1, keepdims=True)
                acc += p @ values[k, :]
            out[m, :] = acc + total

    query, out = np.ones((1, 32), dtype), np.zeros((1, 32), np.float32)
    shifted(query, np.ones((32, 48), dtype), np.ones((48, 32), dtype), out)
    assert (out == 2 * 3 * 32).all()


def test_a_loop_of_no_trips_needs_no_scales(device):
    @rr.kernel
    def total(x, scales, length, out):
        for m in rr.grid(out.shape[0], 16):
            for k in rr.tiles(int(length), 32):
                out[m] += rr.block_scale(x[m, k], scales[m, rr.span(k.start // 32, 1, 0)]).sum(1)
        return out

    x, scales, out = np.ones((2, 32), np.float32), np.ones((2, 0), np.float32), np.ones(2, np.float32)
    total(x, scales, 0, out)
    assert out.tolist() == [1, 1]
    with pytest.raises(rr.KernelAssertionError, match="too few scales"):
        total(x, scales, 32, out)


def test_an_empty_grid_of_products_in_a_loop_that_the_device_counts(device):
    @rr.kernel(stages=2)
    def repeated(count, a, out):
        for _ in rr.range(count):
            for m, n in rr.grid(out.shape, (2, 16)):
                out[m, n] = a[m, m].T @ (a[m, n] + 1)
            out *= 2
        return count + 1

    assert repeated(np.array(2), np.ones((0, 0), np.int32), np.ones((0, 0), np.int32)) == 3


def test_a_grid_may_specialise_on_a_size_after_sorting_along_it(device):
    @rr.kernel
    def sort_and_sum(x, out, sums):
        for m, n in rr.grid(x.shape, (4, 16)):
            out[m, n] = np.sort(x[m, n], 1)
            sums[m] = x[m, :].sum(1)

    x, out, sums = np.float32([[3, 1, 2], [0, 5, -1]]), np.zeros((2, 3), np.float32), np.zeros(2, np.float32)
    sort_and_sum(x, out, sums)
    assert out.tolist() == [[1, 2, 3], [-1, 0, 5]] and sums.tolist() == [6, 4]


@pytest.mark.parametrize("is_clipped", [False, True])
def test_a_loop_shorter_than_its_tile_takes_a_whole_tiles_scales(is_clipped, device):
    @rr.kernel
    def total(x, scales, out):
        for m in rr.grid(out.shape[0], 16):
            for k in rr.tiles(32, 64):
                own = rr.span(k.start // 32, 2, scales.shape[1] if is_clipped else None)
                out[m] += rr.block_scale(x[m, k], scales[m, own]).sum(1)

    for run in (total, total.reference):
        out = np.zeros(2, np.float32)
        run(np.ones((2, 64), np.float32), np.float32([[2, 100], [3, 100]]), out)
        assert out.tolist() == [64, 96]


def test_a_roll_along_a_ragged_tile_whose_size_could_be_guessed_to_be_zero(device):
    @rr.kernel
    def roll(x, out):
        for m, n in rr.grid((256, 1), (256, 7)):
            out[m, n] = np.roll(x[m, n] + 1, 2, 1)

    x = np.arange(256, dtype=np.uint8).reshape(256, 1)
    roll(x, out := np.zeros_like(x))
    assert (out == np.roll(x + 1, 2, 1)).all()


def test_sorting_a_tile_that_is_made_of_indices_alone_compiles_in_good_time(device):
    @rr.kernel
    def order(shift, out):
        for m in rr.grid(out.shape[0], 2):
            keys = (rr.arange(100).astype(np.int32) * 7 + shift[0]) % 100
            out[m, :] = np.argsort(keys)

    order(np.int32([3]), out := np.zeros((3, 100), np.int64))
    assert (out == np.argsort((np.arange(100) * 7 + 3) % 100)).all()


def test_each_trip_of_an_unrolled_loop_has_its_own_loaded_index(device):
    @rr.kernel(stages=3, stream_k="off")
    def gathered(a, b, rows, out):
        for m in rr.grid(a.shape[0], 16):
            total = rr.zeros((m, 16), rr.float32)
            for k in rr.tiles(a.shape[1], 16):
                total += (a[m, k] + 1) @ b[k, :16]
                out[rows[k.start // 16], m, :16] = total

    a, b, rows = np.zeros((16, 64), np.float16), np.ones((64, 16), np.float16), np.int32([2, 0, 3, 1])
    gathered(a, b, rows, out := np.zeros((4, 16, 16), np.float32))
    assert out[:, 0, 0].tolist() == [32, 64, 16, 48]


def test_a_product_whose_depth_is_a_constant_zero_reads_nothing(device):
    kernel = rr.kernel(lambda a, b: (a[:, :0] + 1) @ (b[:0] + 1))
    assert (kernel(np.ones((3, 16), np.float16), np.ones((16, 5), np.float16)) == 0).all()


def test_an_empty_array_takes_any_empty_shape(device):
    kernel = rr.kernel(lambda x, n: x[:0].reshape(0, n) + 1)
    assert kernel(np.ones((2, 8), np.float32), 64).shape == (0, 64)


@pytest.mark.parametrize("stages", [None, 3])
def test_each_trip_looks_up_in_its_own_table(device, stages):
    @rr.kernel(stages=stages)
    def decode(tables, codes, out):
        for m in rr.grid(codes.shape[0], 32):
            own, total = codes[m], rr.zeros(m, rr.int32)
            for row in rr.range(tables.shape[0]):
                total += np.take_along_axis(tables[row, :256] * 2, own, 0)
            out[m] = total

    rng = np.random.default_rng(0)
    tables, codes = rng.integers(-99, 99, (12, 256), np.int32), rng.integers(0, 256, 40, np.int32)
    decode(tables, codes, out := np.zeros(40, np.int32))
    assert (out == 2 * tables[:, codes].sum(0)).all()


def test_a_product_in_a_workgroup_of_part_waves_is_little_code():
    specs = rr.spec((32, 520), rr.int8), rr.spec((520, 16), rr.int8)
    compiled = rr.kernel(lambda a, b: a @ b, workgroup=40).compile(*specs, target="sm_90")
    assert compiled.assembly.count("\n") < 10_000
