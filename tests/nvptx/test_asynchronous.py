"""The PTX for sm_90's asynchronous units gives NumPy's numbers, and has no race under the ISA's memory model."""

import re

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import rocroller as rr
from tests.runtime.kernels import floats

E4M3, E5M2 = rr.float8_e4m3fn, rr.float8_e5m2
PUTS, FETCHES = "bulk_group", "complete_tx"


def store_product(out, a, b):
    out[...] = a @ b.mT


def operands(m, n, k, dtypes=(np.float16, np.float16)):
    return floats(m, k, dtype=dtypes[0]), floats(n, k, dtype=dtypes[1], seed=1)


def run_product(a, b, result=np.float16, **options):
    """Checks the result and what lies around it. Gives the code."""
    (m, _), (n, _) = a.shape, b.shape
    expected = np.full((m + 2, n + 8 + -n % 8), 7, result)
    room = rr.asarray(expected)
    compiled = rr.kernel(store_product, stream_k="off", **options).compile(room[:m, :n], *(x := residents(a, b)))
    compiled(room[:m, :n], *x)
    expected[:m, :n] = np.float64(a) @ np.float64(b).T
    assert_array_equal(np.asarray(room), expected)
    return compiled


def residents(*arrays):
    return [rr.asarray(x) if x.flags.c_contiguous else rr.asarray(x.T).T for x in arrays]


@pytest.mark.parametrize(
    ("dtypes", "tile", "k", "result", "stages"),
    [
        ((np.float16, np.float16), (128, 256, 64), 328, np.float16, None),
        ((rr.bfloat16, rr.bfloat16), (128, 256, 64), 328, np.float32, None),
        ((E4M3, E5M2), (128, 224, 128), 528, np.float16, None),
    ],
    ids=["float16", "bfloat16", "float8"],
)
def test_workgroups_stay_for_unequal_numbers_of_ragged_tiles(small_gpu, dtypes, tile, k, result, stages):
    compiled = run_product(*operands(300, tile[1] - 8, k, dtypes), result, tile=tile, stages=stages)
    assert "tile after tile" in compiled.explain()
    assert (PUTS in compiled.assembly) == (result == np.float16)


@pytest.mark.parametrize("order", ["CC", "CF", "FC", "FF"])
@pytest.mark.parametrize("tile", [(64, 16, 16), (128, 32, 32), (128, 96, 64), (64, 128, 128)], ids=str)
def test_descriptors_for_each_swizzle_and_transpose(small_gpu, tile, order):
    a, b = (np.asarray(x, order=each) for x, each in zip(operands(tile[0] - 8, tile[1], 264), order, strict=True))
    assert FETCHES in run_product(a, b, tile=tile).assembly


@pytest.mark.parametrize("tile", [(256, 48, 64), (128, 96, 32), (128, 160, 32)], ids=str)
def test_the_engine_fetches_tiles_that_lanes_would_not_share_evenly(small_gpu, tile):
    assert FETCHES in run_product(*operands(tile[0] - 8, tile[1], 136), tile=tile).assembly


@pytest.mark.parametrize(("tile", "threads"), [((64, 64, 64), 128 + 32), ((128, 256, 64), 256 + 128)], ids=str)
def test_a_producer_warp_starts_all_the_copies_of_a_workgroup_that_is_alone(small_gpu, tile, threads):
    compiled = run_product(*operands(*tile[:2], 1024), tile=tile)
    assert f".reqntid {threads}" in compiled.assembly
    assert compiled.assembly.rindex(FETCHES) < compiled.assembly.index("wgmma")


@pytest.mark.parametrize("rows", [128, 248, 192], ids=["a pair", "a pair that stays", "no pairs"])
def test_neighbours_share_the_loads_of_rows_that_straddle_cache_lines(small_gpu, rows):
    compiled = run_product(*operands(rows, 128, 1032), tile=(64, 128, 64))
    assert ("multicast" in compiled.assembly) == (rows != 192)


def test_workgroups_stay_for_tiles_of_a_single_trip(small_gpu):
    assert "tile after tile" in run_product(*operands(700, 64, 64), tile=(128, 64, 64)).explain()


@pytest.mark.parametrize(("m", "n", "maps"), [(128, 64, 2), (1, 64, 3), (130, 72, 4)])
def test_the_engine_fills_no_rows_with_zeros_that_the_product_does_not_sum(small_gpu, m, n, maps):
    compiled = run_product(*operands(m, n, 200), np.float32, tile=(64, 64, 64))
    assert compiled.assembly.count("prefetch.tensormap") == maps + (PUTS in compiled.assembly)


def test_the_engine_fetches_no_panel_that_is_past_the_last_column(small_gpu):
    a, b = operands(64, 200, 136)
    assert FETCHES in run_product(a, np.asfortranarray(b), tile=(64, 192, 64)).assembly


@pytest.mark.parametrize("padding", [0, 8], ids=["the engine", "lanes"])
def test_sums_that_fill_the_registers_are_not_squeezed_for_a_second_workgroup(padding):
    kernel = rr.kernel(lambda a, b: (np.pad(a, ((0, 0), (8, 0))) if padding else a) @ b.T, tile=(128, 256, 16))
    a, b = rr.spec((1024, 64 - padding), np.float16), rr.spec((1024, 64), np.float16)
    assert ".minnctapersm 2" not in kernel.compile(a, b, target="sm_90").assembly


def test_workgroups_stay_for_float8_in_scaled_blocks(small_gpu):
    kernel = rr.kernel(lambda a, s, b: rr.block_scale(a, s, 128) @ b.T, tile=(128, 64, 128), stream_k="off")
    (a, b), scales = operands(300, 56, 384, (E4M3, E4M3)), floats(300, 3, seed=2)
    assert "tile after tile" in kernel.compile(a, scales, b).explain()
    assert_array_equal(kernel(a, scales, b), np.float32(a) * scales.repeat(128, 1) @ np.float32(b).T)


@pytest.mark.parametrize("rows", [16, 64])
def test_a_tile_whose_depth_is_not_whole_instructions_is_padded_with_zeros(small_gpu, rows):
    a, b = map(np.asfortranarray, operands(rows, 16, 168))
    run_product(a, b, tile=(rows, 16, 24))


def test_lanes_copy_for_a_brief_product(small_gpu):
    brief, longer = (run_product(*operands(72, 136, k)).assembly for k in (200, 2000))
    assert "wgmma" in brief and "cp.async.cg" in brief and "tensormap" not in brief
    assert FETCHES in longer


def test_a_whole_tile_has_its_unit_to_itself_under_stream_k():
    specs = [rr.spec((1536, 8192), rr.float16)] * 2
    text = rr.kernel(lambda a, b: a @ b.T, tile=(128, 128, 64)).compile(*specs, target="sm_90").explain()
    assert "Stream-K shares the trips of 12 of 144 tiles" in text
    assert "fills 7 stages" in text


def test_lanes_copy_for_group_products_what_is_no_box(small_gpu):
    kernel = rr.kernel(lambda a, b: np.pad(a, ((1, 1), (8, 0))) @ b.T, tile=(128, 64, 64), stream_k="off")
    a, b = floats(140, 256, dtype=np.float16), floats(56, 264, dtype=np.float16, seed=1)
    assembly = kernel.compile(a, b).assembly
    assert "cp.async.cg" in assembly and "wgmma" in assembly
    assert_array_equal(kernel(a, b), np.pad(a, ((1, 1), (8, 0))) @ b.T)


def test_float8_that_is_not_along_k_is_transposed_on_its_way_to_shared_memory(small_gpu):
    a, b = map(np.asfortranarray, operands(64, 48, 272, (E5M2, E4M3)))
    assert ".e5m2.e4m3" in run_product(a, b, tile=(64, 64, 128)).assembly


@pytest.mark.parametrize("n", [56, 58, 60])
def test_the_engine_stores_no_row_that_ends_within_16_bytes(small_gpu, n):
    assert (PUTS in run_product(*operands(64, n, 128), tile=(64, 64, 64)).assembly) == (n == 56)


def test_the_last_of_a_loops_stores_to_one_place_stands(small_gpu):
    @rr.kernel(stream_k="off")
    def latest(out, a, b):
        for m in rr.grid(a.shape[0], 64):
            for n in rr.tiles(b.shape[0], 64):
                out[m, :64] = a[m, :64] @ b[rr.span(n.start, 64), :64].T

    (a, b), out = operands(64, 256, 64), np.zeros((64, 64), np.float16)
    assert PUTS in latest.compile(out, a, b).assembly
    latest(out, a, b)
    assert_array_equal(out, a @ b[192:].T)


def test_a_stage_that_lanes_read_is_refilled_only_after_a_proxy_fence(small_gpu):
    compiled = run_product(*operands(32, 32, 640, (np.int8, np.int8)), np.int32, tile=(32, 32, 64), stages=2)
    assert FETCHES in compiled.assembly
    assert "ldmatrix" in compiled.assembly


def test_a_loop_of_group_products_pays_for_no_proxy_fence():
    square = rr.spec((4096, 4096), np.float16)
    assembly = rr.kernel(lambda a, b: a @ b).compile(square, square, target="sm_90").assembly
    computing = assembly.partition("setmaxnreg.inc")[2]
    assert "fence.proxy" not in re.search(r"try_wait.*wait_group.sync.aligned 0", computing, re.S)[0]


def test_signals_outlive_the_last_release_where_a_trip_ends_in_a_barrier(small_gpu):
    @rr.kernel(stream_k="off")
    def column_peaks(a, b):
        out = rr.empty(b.shape[0], rr.float32)
        for n in rr.grid(b.shape[0], 64):
            peaks = rr.zeros(n, rr.float32)
            for m in rr.tiles(a.shape[0], 128):
                peaks[...] = np.maximum(peaks, (a[m, :64] @ b[n, :64].T).astype(rr.float32).max(0))
            out[n] = peaks
        return out

    a, b = operands(512, 64, 64)
    assert FETCHES in column_peaks.compile(a, b).assembly
    assert_array_equal(column_peaks(a, b), (np.float32(a) @ np.float32(b).T).max(0))


def test_batches_of_two_products_with_a_bias(small_gpu):
    def gated(x, w, v, bias):
        return (np.maximum(x @ w.T + bias, 0) - x @ v.T).astype(x.dtype)

    x, w, v, bias = (
        floats(*s, dtype=np.float16, seed=n) for n, s in enumerate([(3, 72, 328), (64, 328), (64, 328), (64,)])
    )
    kernel = rr.kernel(gated, tile=(64, 64, 64), stream_k="off")
    assert_array_equal(kernel(x, w, v, bias), gated(x, w, v, bias))


@pytest.mark.parametrize("mode", ["standard", "two_tile"])
def test_stream_k_opens_its_rings_again_for_each_share(small_gpu, mode):
    a, b = operands(300, 56, 328)
    kernel = rr.kernel(lambda a, b: a @ b.T, tile=(64, 64, 64), stream_k=mode)
    assert FETCHES in kernel.compile(a, b).assembly
    assert_array_equal(kernel(a, b), a @ b.T)


def test_causal_attention(small_gpu):
    q, k, v = (floats(1, 1, 200, 64, dtype=np.float16, seed=seed) / 4 for seed in range(3))
    scores = np.where(np.tri(200, dtype=bool), np.float64(q) @ k.mT / 8, -np.inf)
    assert FETCHES in rr.ops.attention_forward.compile(q, k, v, causal=True).assembly
    assert_allclose(rr.ops.attention(q, k, v, causal=True), scipy.special.softmax(scores, -1) @ v, atol=2e-3)


def test_a_cluster_shares_a_long_row(small_gpu):
    kernel, x = rr.kernel(lambda x: x - x.max(1, keepdims=True)), floats(2, 60_000)
    x[:, [5, -5]] = [[9, 0], [0, 11]]
    assert "shared::cluster.b32" in kernel.compile(x).assembly
    assert_array_equal(kernel(x), x - [[9], [11]])
