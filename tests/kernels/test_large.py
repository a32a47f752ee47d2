"""Tensors past 4 GiB, and grids past the chip's limit."""

import mmap
from dataclasses import replace

import numpy as np
import pytest

import rocroller as rr
from rocroller.amdgpu.targets import TARGETS
from rocroller.ir.config import Config
from rocroller.ir.evaluate import evaluate
from rocroller.ir.plan import steps_of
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


@pytest.mark.parametrize("dtype", [np.float16, np.int8])
def test_a_large_transposition_to_odd_rows_starts_its_stores_at_sectors(dtype):
    def transpose(x, out):
        out[...] = x.T

    x, out = (100 * sample((333, 208))).astype(dtype), np.zeros((208, 333), dtype)
    program, facts, arguments, _ = traced(transpose, x, out)
    context = Context(replace(NVIDIA["sm_90"], compute_units=1), Config(), facts)
    evaluate(lower(program, context, verify=True), facts.values, arguments)
    np.testing.assert_array_equal(out, x.T)
    assert "a result is large" in [guard.reason for guard in facts.guards.values()]


def test_a_kernel_for_large_arrays_can_be_exported():
    assert "rr_softmax" in rr.kernel(softmax).compile(rr.spec((32768, 4097), rr.float16), target="gfx942").c_header()
