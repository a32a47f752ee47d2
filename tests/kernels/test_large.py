"""Tensors past 4 GiB, and grids past the chip's limit."""

import mmap
import re
from dataclasses import replace

import numpy as np
import pytest

import rocroller as rr
from rocroller.amdgpu.targets import TARGETS
from rocroller.ir.config import Config
from rocroller.ir.evaluate import evaluate
from rocroller.ir.plan import steps_of
from rocroller.ir.text import format_program
from rocroller.nvptx.targets import TARGETS as NVIDIA
from rocroller.passes.context import Context
from rocroller.passes.pipeline import lower
from tests.frontend.tracing import traced
from tests.kernels.catalogue import assert_matches, sample, softmax, widened


def far_apart(rows):
    """The same rows, spread over 6 GiB of which only they are ever touched."""
    stride = (6 << 30) // len(rows) // 256 * 256
    spread = np.ndarray(rows.shape, rows.dtype, mmap.mmap(-1, 6 << 30), 0, (stride, rows.itemsize))
    spread[...] = rows
    return spread


def test_rows_that_span_more_than_4_gib(device):
    x, w = sample((24, 64), np.float16), sample((64, 32), np.float16)
    out = far_apart(np.zeros((24, 32), np.float16))

    @rr.kernel
    def layer(out, x, w):
        out[...] = x @ w
        return softmax(x)

    assert_matches(layer(out, far_apart(x), w), softmax(widened(x)))
    assert_matches(out, widened(x) @ widened(w))


def number_the_programs(out):
    x, y, z = (rr.program_id(axis) for axis in range(3))
    out[x, y, z] = (x * rr.num_programs(1) + y) * rr.num_programs(2) + z


def test_an_axis_of_a_grid_may_pass_65535(device):
    out = np.zeros((1, 66000, 1), np.int32)
    rr.kernel(number_the_programs)[out.shape](out)
    np.testing.assert_array_equal(out.ravel(), np.arange(out.size))


def test_a_grid_past_the_limit_of_one_launch_is_shared_among_workgroups():
    small_chip = replace(TARGETS["gfx942"], most_workitems=100 * 1024, compute_units=2)
    out = np.zeros((7, 6, 5), np.int32)
    program, facts, arguments, _ = traced(number_the_programs, out, grid=out.shape)
    lowered = lower(program, Context(small_chip, Config(), facts), verify=True)
    evaluate(lowered, facts.values, arguments)
    assert facts.example(steps_of(lowered.body)[0].workgroups) <= 100
    np.testing.assert_array_equal(out.ravel(), np.arange(out.size))


def test_more_than_2_to_the_32_elements(device):
    if "emulator" in device:
        pytest.skip("too much to emulate")
    torch = pytest.importorskip("torch")
    x = torch.ones(2**32 + 5, dtype=torch.int8, device="cuda")
    x[-1] = 7
    doubled, total, place = rr.kernel(lambda x: (x + x, x.sum(), x.argmax()))(x)
    assert (total.item(), place.item()) == (2**32 + 11, 2**32 + 4)
    assert torch.equal(doubled, x + x)

    @rr.kernel
    def mark(out):
        out[rr.program_id(0)] = 3

    mark[2**31 + 9](x)
    assert x[: 2**31 + 9].eq(3).all() and x[2**31 + 9] == 1


@pytest.mark.parametrize("shape", [(4000, 17), (17, 4097), (16, 5120), (2, 40_008)])
@pytest.mark.parametrize("target", [TARGETS["gfx942"], NVIDIA["sm_90"]], ids=lambda target: target.name)
def test_large_arrays_have_finer_classes_of_row(shape, target):
    """A chip of one unit finds these arrays large. On sm_90, a cluster holds each of the longest rows."""

    def normalise(x, out):
        out[...] = softmax(x)

    x, out = sample(shape, np.float16), np.zeros(shape, np.float16)
    program, facts, arguments, _ = traced(normalise, x, out)
    evaluate(lower(program, Context(replace(target, compute_units=1), Config(), facts)), facts.values, arguments)
    np.testing.assert_allclose(out, softmax(widened(x)), rtol=1e-3, atol=1e-7)


def as_if_large(function, target, *arrays):
    """Run a function's lane program for a chip of one unit. Gives the program's text before it became lanes."""
    program, facts, arguments, _ = traced(function, *arrays)
    context = Context(replace(target, compute_units=1), Config(), facts)
    evaluate(lower(program, context, verify=True), facts.values, arguments)
    return format_program(lower(program, context, until="park_rows"))


each_vendor = pytest.mark.parametrize("target", [TARGETS["gfx942"], NVIDIA["sm_90"]], ids=lambda target: target.name)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        *(((17, 4097), np.float16), ((9, 8189), np.int8), ((9, 10_235), np.float16), ((5, 30_001), np.float32)),
        *(((3, 300_001), np.float16), ((65, 33_001), np.float64), ((9, 40_003), np.float64)),
    ],
)
@each_vendor
def test_long_odd_rows_move_as_vectors_and_leave_their_neighbours_alone(shape, dtype, target):
    def rank(x, w, out, least):
        out[...] = np.where(rr.arange(x.shape[1]) % 3 == 0, w, x - x.max(1, keepdims=True))
        least[...] = x.min(1)

    x = (np.abs(sample(shape)) * 9 + np.arange(1, shape[0] + 1)[:, None]).astype(dtype)  # above masked places' zeros
    x[:, 0], x[::2, -1] = 90, 100
    w, out, least = (9 * sample(shape[1])).astype(dtype), np.zeros_like(x), np.zeros_like(x[:, 0])
    assert "stretch=ends" in as_if_large(rank, target, x, w, out, least)
    np.testing.assert_array_equal(out, np.where(np.arange(shape[1]) % 3 == 0, w, x - x.max(1, keepdims=True)))
    np.testing.assert_array_equal(least, x.min(1))


@pytest.mark.parametrize(("dtype", "step"), [(np.float64, -1), (np.float64, 3), (np.float32, 5), (np.float16, 9)])
@pytest.mark.parametrize("is_swapped", [False, True])
def test_odd_rows_beside_rows_that_step_a_vector_and_one_element(dtype, step, is_swapped):
    def peak(x, y, out):
        out[...] = (x - y[:, ::step] if is_swapped else y[:, ::step] - x).max(1)

    x, y = (9 * sample((15, 5001))).astype(dtype), (9 * sample((15, 5001 * abs(step)))).astype(dtype)
    out, exact = np.zeros((2, 15), dtype)
    as_if_large(peak, TARGETS["gfx942"], x, y, out)
    peak(x, y, exact)
    np.testing.assert_array_equal(out, exact)


@pytest.mark.parametrize("shape", [(333, 208), (449, 201), (2, 233, 160), (2001, 37)])
@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32])
@each_vendor
def test_a_transposition_to_odd_rows_stores_whole_sectors(shape, dtype, target):
    def transpose(x, bias, out):
        out[..., 1:-1, :] = x.mT + bias

    x, bias = (30 * sample(shape)).astype(dtype), np.arange(shape[-2]).astype(dtype)
    out = np.zeros((*shape[:-2], shape[-1] + 2, shape[-2]), dtype)
    exact = out.copy()
    transpose(x, bias, exact)
    assert "has_ragged_ends" in as_if_large(transpose, target, x, bias, out)
    np.testing.assert_array_equal(out, exact)


@pytest.mark.parametrize("shape", [(333, 209), (640, 131), (2, 233, 161), (2001, 37), (67, 1001), (200, 335)])
@pytest.mark.parametrize("dtype", [np.int8, np.float16])
@each_vendor
def test_a_transposition_loads_narrow_odd_rows_as_vectors(shape, dtype, target):
    def transpose(x, y, out):
        out[...] = (x - y).mT + rr.arange(x.shape[-1]).astype(x.dtype)[:, None]

    x, y = ((9 * sample(shape) + n).astype(np.int8).astype(dtype) for n in (0, 0.5))
    x, out = x[..., ::-1].copy(), np.zeros_like(x.mT, order="C")
    assert re.search(r"\] = branch", as_if_large(transpose, target, x, y, out))
    np.testing.assert_array_equal(out, (x - y).mT + np.arange(shape[-1]).astype(dtype)[:, None])


@pytest.mark.parametrize(("shape", "tiles"), [((1 << 21, 8, 8), 1 << 15), ((1, 1 << 26, 2), 1 << 14)])
def test_a_transposition_of_short_rows_fills_its_tiles(shape, tiles):
    x = np.empty(shape, np.float16)
    (launch,) = rr.kernel(lambda x: x.mT.copy()).compile(x, target="gfx942").launches(x)
    assert np.prod(launch.grid) == tiles


def test_a_row_just_past_a_power_of_two_has_that_tile_and_one_scalar_load():
    compiled = rr.kernel(softmax).compile(rr.spec((32768, 4097), rr.float16), target="sm_90")
    assert "by 4096 of" in compiled.explain()
    assert compiled.assembly.count("ld.global.b16") == compiled.assembly.count("st.global.b16") == 1
    assert compiled.assembly.count("bar.sync") == 2  # one for each reduction


@pytest.mark.parametrize(("length", "is_mask_first"), [(512, False), (4096, True)])
def test_tiles_that_share_a_large_operand_run_together(length, is_mask_first):
    specs = rr.spec((64, length, length), rr.float16), rr.spec((length, length), rr.float16)
    text = rr.kernel(lambda x, mask: softmax(x + mask)).compile(*specs, target="sm_90").ir(after="fuse")
    assert ("x_size0), steps" in text) == is_mask_first


@pytest.mark.parametrize("length", [40_000, 40_001])
def test_a_clusters_rows_wait_in_shared_memory(length):
    def standardise(x, out):
        out[...] = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)

    x, out = sample((3, length), np.float16) + 3, np.zeros((3, length), np.float16)
    assert as_if_large(standardise, NVIDIA["sm_90"], x, out).count("from_shared(") == 2
    exact = np.zeros(x.shape)
    standardise(np.float64(x), exact)
    np.testing.assert_allclose(out, exact, atol=3e-3)


@pytest.mark.parametrize("shape", [(9001, 17), (1027, 101), (40, 2048), (70_001, 1)])
@each_vendor
def test_long_columns_are_reduced_in_pieces_and_several_odd_rows_at_a_time(shape, target):
    def extremes(x, y, z, total, peak):
        total[...] = (x * y).sum(0)
        peak[...] = z.max(0)

    x, y, z = ((9 * sample(shape) + n).astype(np.int32) for n in (1, 2, -99))
    z[-1, ::2] = -1
    total, peak = np.zeros((2, shape[1]), np.int32)
    text = as_if_large(extremes, target, x, y, z, total, peak)
    np.testing.assert_array_equal([total, peak], [(x * y).sum(0), z.max(0)])
    assert ("_size0 // " in text) == (shape[1] % 8 != 0)


@pytest.mark.parametrize(("width", "loads"), [(56, 4), (31, 6)])
def test_a_lane_loads_a_stencils_shared_elements_once(width, loads):
    def blur(x, out):
        padded = np.pad(x, ((0, 0), (1, 1), (0, 0)))
        out[...] = padded[:, :-2] + 2 * padded[:, 1:-1] + 4 * padded[:, 2:]

    x = (9 * sample((40, width, 64))).astype(np.int16)
    out, exact = np.zeros_like(x), np.zeros_like(x)
    as_if_large(blur, NVIDIA["sm_90"], x, out)
    blur(x, exact)
    np.testing.assert_array_equal(out, exact)
    specs = [rr.spec((40_000, width, 64), rr.int16)] * 2
    assert rr.kernel(blur).compile(*specs, target="sm_90").assembly.count("ld.global") == loads


@pytest.mark.parametrize(("length", "rows"), [(17, "2@0:1"), (18, "2@0:128")])
def test_lanes_take_short_rows_an_odd_number_of_words_apart(length, rows):
    def total(x, out):
        out[...] = x.sum(1)

    x, out = (9 * sample((4001, length))).astype(np.int16), np.zeros(4001, np.int16)
    assert f" {rows}) threads" in as_if_large(total, NVIDIA["sm_90"], x, out)
    np.testing.assert_array_equal(out, x.sum(1))


def test_a_long_sum_has_one_mask_for_each_vector_and_registers_to_load_them_all():
    compiled = rr.kernel(lambda x: x.sum(1)).compile(rr.spec((4096, 100_000), rr.float16), target="sm_90")
    assert ".minnctapersm 1" in compiled.assembly
    assert compiled.assembly.count("setp.") < 16  # a lane has 32 elements in a trip
    assert "selp." not in compiled.assembly


@pytest.mark.parametrize(("function", "count", "limit"), [(softmax, 1, 80), (lambda x, y: softmax(x + y), 2, 128)])
def test_a_clusters_registers_are_limited_by_what_its_rows_take(function, count, limit):
    compiled = rr.kernel(function).compile(*[rr.spec((300, 100_000), rr.float32)] * count, target="sm_90")
    assert f".maxnreg {limit}" in compiled.assembly


def test_a_kernel_for_large_arrays_can_be_exported():
    assert "rr_softmax" in rr.kernel(softmax).compile(rr.spec((32768, 4097), rr.float16), target="gfx942").c_header()
