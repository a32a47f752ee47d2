"""Loops give the same results at any depth of pipeline, however few trips they make."""

import numpy as np
import pytest

import rocroller as rr
from tests.kernels.catalogue import assert_matches, sample, widened

PRODUCTS = {"a@b": lambda a, b: a @ b, "a.T@b.T": lambda a, b: a.T @ b.T}


@pytest.mark.parametrize("stages", [2, 3, 4])
@pytest.mark.parametrize("name", PRODUCTS)
def test_any_depth_and_any_number_of_trips(device, name, stages):
    kernel = rr.kernel(PRODUCTS[name], tile=(64, 48, 32), stages=stages, stream_k="off")
    for k in (8, 40, 96, 136, 232):
        shapes = ((k, 72), (56, k)) if "T" in name else ((72, k), (k, 56))
        a, b = (sample(shape, np.float16) for shape in shapes)
        assert_matches(kernel(a, b), PRODUCTS[name](widened(a), widened(b)))


def test_two_stages_that_fill_shared_memory(device):
    a, b = sample((136, 712), np.float16), sample((72, 712), np.float16)
    kernel = rr.kernel(lambda a, b: a @ b.T, tile=(128, 64, 128), stages=2, stream_k="off")
    assert_matches(kernel(a, b), widened(a) @ widened(b).T)


@pytest.mark.parametrize(
    ("target", "copy", "load"), [("gfx950", " lds", "ds_write"), ("sm_80", "cp.async", "ld.global")]
)
def test_plain_operands_pass_through_no_register(target, copy, load):
    square = rr.spec((8192, 8192), rr.float16)
    assembly = rr.kernel(lambda a, b: a @ b.T, tile=(128, 128, 64)).compile(square, square, target=target).assembly
    assert copy in assembly
    assert load not in assembly


def test_what_the_kernel_has_just_stored_is_not_copied_in_the_background(device):
    @rr.kernel
    def doubled_first(a, b):
        out = rr.empty((a.shape[0], b.shape[0]), rr.float32)
        for m in rr.grid(a.shape[0], 64):
            for k in rr.tiles(a.shape[1], 64):
                a[m, k] *= 2
            acc = rr.zeros((m, 64), rr.float32)
            for k in rr.tiles(a.shape[1], 64):
                acc += a[m, k] @ b[:64, k].T
            out[m, :64] = acc
        return out

    a, b = sample((64, 256), np.float16), sample((64, 256), np.float16, seed=1)
    assert "through registers" in doubled_first.compile(a, b, target="sm_90").explain()
    expected = 2 * widened(a) @ widened(b).T
    assert_matches(doubled_first(a, b), expected)
