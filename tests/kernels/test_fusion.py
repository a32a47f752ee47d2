"""What the array level fuses, and that fused kernels mean what NumPy's statements do."""

import re

import numpy as np
import pytest

import rocroller as rr
from tests.kernels.catalogue import assert_matches, attention, layer_norm, sample, softmax, widened

ROWS, WEIGHTS = rr.spec((4096, 1000), rr.float16), rr.spec(1000, rr.float16)


def rms_norm(x, residual, weight):
    h = x + residual
    return h * rr.rsqrt((h * h).mean(-1, keepdims=True) + 1e-6) * weight, h


def layer(x, w, bias, residual):
    return rr.sigmoid(x @ w.T + bias) + residual


ONE_KERNEL = {
    "softmax": (softmax, [ROWS]),
    "layer norm": (layer_norm, [ROWS, ROWS, WEIGHTS]),
    "rms norm": (rms_norm, [ROWS, ROWS, WEIGHTS]),
    "layer": (layer, [ROWS, rr.spec((1000, 1000), rr.float16), WEIGHTS, ROWS]),
    "statistics": (lambda x: (x.sum(1), x.max(1), x.argmin(1)), [ROWS]),
    "attention": (attention, [rr.spec((8, 1024, 64), rr.float16)] * 3),
}


@pytest.mark.parametrize("target", ["gfx942", "sm_80"])
@pytest.mark.parametrize("name", ONE_KERNEL)
def test_one_kernel_reads_each_input_once(name, target):
    function, specs = ONE_KERNEL[name]
    compiled = rr.kernel(function).compile(*specs, target=target)
    assert len(compiled.kernels) == 1
    loaded = re.findall(r"= load\(buffer=(\w+)", compiled.ir(after="assign_layouts"))
    assert len(loaded) == len(set(loaded)) == len(specs)


@pytest.mark.parametrize("target", ["gfx90a", "gfx942", "gfx950", "sm_80", "sm_90"])
def test_attentions_scores_stay_in_registers(target):
    compiled = rr.kernel(attention).compile(*[rr.spec((64, 4096, 128), rr.float16)] * 3, target=target)
    text = compiled.ir(after="assign_layouts")
    assert text.count("to_shared(") <= 4  # q, k, v, and the result on its way out
    assert not re.search(r"float32\[.*\] = to_shared", text)
    assert compiled.kernels[0].spills == 0


@pytest.mark.parametrize("function", [lambda x: x.sum(), lambda x: x.sum(0), lambda x: x.T[:2] @ x])
def test_a_reduction_with_few_results_fills_the_gpu(function):
    x = np.zeros((1 << 18, 64), np.float16)
    launches = rr.kernel(function).compile(x, target="gfx942").launches(x)
    assert np.prod(launches[0].grid) >= 200


def test_overlapping_arguments_behave_as_in_numpy(device):
    def shift(out, x):
        out[...] = x[::-1] + 1
        out *= x

    ours, theirs = sample(9000), sample(9000)
    rr.kernel(shift)(ours[5:], ours[:-5])
    shift(theirs[5:], theirs[:-5])
    np.testing.assert_array_equal(ours, theirs)


def test_a_large_misaligned_product_copies_its_operands_first(device):
    a, b = sample((650, 657), np.float16), sample((657, 643), np.float16)
    kernel = rr.kernel(lambda a, b: a @ b)
    assert_matches(kernel(a, b), widened(a) @ widened(b))
    assert len(kernel.compile(a, b, target="gfx942").kernels) == 3
