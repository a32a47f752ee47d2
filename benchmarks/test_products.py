"""Matrix products and attention on an NVIDIA GPU, beside cuBLAS, cuDNN, torch.compile and Triton, on random data."""

import itertools
import statistics
from functools import partial
from random import Random

import numpy as np
import pytest

import rocroller as rr
from benchmarks.counterparts import AWKWARD, HEADS, LENGTH, attention
from benchmarks.gpu import torch
from benchmarks.peers import triton_hopper
from benchmarks.races import random, run_races, speeds
from tests.kernels.catalogue import matmul

functional = torch.nn.functional
SAME = 0.98  # two runs of one kernel differ by up to 2%


def checked(call, expected):
    torch.testing.assert_close(call(), expected, rtol=0, atol=expected.abs().max().item() / 64)
    return call


def product(m, n, k, layout="a@b.T", dtype=torch.float16, function=lambda a, b: a @ b, with_triton=True):
    shapes = zip(((m, k), (k, n)), layout.split("@"), strict=True)
    a, b = (
        random(*shape[::-1], dtype=dtype, seed=seed).T if "T" in side else random(*shape, dtype=dtype, seed=seed)
        for seed, (shape, side) in enumerate(shapes)
    )
    ours = checked(partial(rr.kernel(function), a, b), expected := a @ b)
    tritons = triton_hopper.products(a, b, expected) if with_triton else {}
    return {"rocroller": ours, "cuBLAS": lambda: a @ b, **tritons}


def random_shapes(count):
    """Nothing is fitted to these. Their rows are multiples of 16 bytes, which cuBLAS needs to be fast."""
    chance, shapes = Random(2027), []
    while len(shapes) < count:
        m, n, k = (round(2 ** chance.uniform(*powers)) for powers in ((0, 14), (3, 11), (3, 12)))
        if 10**7 < m * 8 * n * 8 * k < 2 * 10**11:
            shapes.append((m, 8 * n, 8 * k, chance.choice(["a@b", "a@b.T"])))
    return shapes


def bias_and_gelu(x, w, bias):
    h = x @ w.T + bias
    return 0.5 * h * (1 + np.tanh(0.7978845608 * (h + 0.044715 * h * h * h)))


def swiglu(x, w, v):
    gate = x @ w.T
    return gate * rr.sigmoid(gate) * (x @ v.T)


LAYERS = {  # ours, torch's, and the shape of the third argument
    "bias and GELU": (bias_and_gelu, lambda *x: functional.gelu(functional.linear(*x), approximate="tanh"), (4096,)),
    "SwiGLU": (swiglu, lambda x, w, v: functional.silu(x @ w.T) * (x @ v.T), (4096, 4096)),
}


def layer(name):
    ours, theirs, third = LAYERS[name]
    args = random(4096, 4096), random(4096, 4096, seed=1) / 64, random(*third, seed=2) / 64
    eager, compiled = partial(theirs, *args), torch.compile(theirs, mode="max-autotune-no-cudagraphs", dynamic=False)
    return {
        "rocroller": checked(partial(rr.kernel(ours), *args), eager()),
        "torch": eager,
        "torch.compile": partial(compiled, *args),
    }


def attending(depth, causal):
    args = [random(HEADS, LENGTH, depth, seed=seed) for seed in range(3)]

    def cudnn():
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
            return functional.scaled_dot_product_attention(*(x[None] for x in args), is_causal=causal)[0]

    ours = checked(partial(rr.kernel(attention), *args, causal), expected := cudnn())
    return {"rocroller": ours, "cuDNN": cudnn, **triton_hopper.attentions(*args, causal, expected)}


FUSED = {name: partial(layer, name) for name in LAYERS}
ATTENTIONS = {
    f"attention {depth}{' causal' * causal}": partial(attending, depth, causal)
    for depth in (64, 128)
    for causal in (False, True)
}
AWKWARDS = {"x".join(map(str, shape)): partial(product, *shape) for shape in AWKWARD}
SQUARES = {
    f"{n} cubed {layout} {dtype}": partial(product, n, n, n, layout, getattr(torch, dtype))
    for n, layout, dtype in itertools.product(
        (2048, 4096, 8192), ("a@b", "a@b.T", "a.T@b", "a.T@b.T"), ("float16", "bfloat16")
    )
}
RANDOMS = {"random {}x{}x{} {}".format(*x): partial(product, *x, with_triton=False) for x in random_shapes(60)}
TILE_LEVEL = {"tile level": partial(product, 4096, 4096, 4096, "a@b", function=matmul)}
RACES = FUSED | ATTENTIONS | AWKWARDS | SQUARES | TILE_LEVEL | RANDOMS


@pytest.fixture(scope="module")
def outcomes():
    return run_races(RACES)


def test_the_tile_level_product(outcomes):
    speeds(outcomes, "tile level")
    assert 2 * 4096**3 / outcomes["tile level"]["rocroller"] >= 250e12


@pytest.mark.parametrize("name", SQUARES)
def test_a_square_product(outcomes, name):
    ratios = speeds(outcomes, name)
    assert ratios["cuBLAS"] >= 0.95
    assert ratios["Triton"] >= SAME


@pytest.mark.parametrize("name", FUSED)
def test_a_fused_layer(outcomes, name):
    assert min(speeds(outcomes, name).values()) > 1


@pytest.mark.parametrize("name", AWKWARDS)
def test_an_awkward_product(outcomes, name):
    ratios = speeds(outcomes, name)
    assert ratios["cuBLAS"] >= 0.85
    assert ratios["Triton"] >= 2 or name != "256x256x65536"


@pytest.mark.parametrize(("peer", "least"), [("cuBLAS", 1.0), ("Triton", 1.5)])
def test_the_awkward_products_together(outcomes, peer, least):
    mean = statistics.geometric_mean(outcomes[name][peer] / outcomes[name]["rocroller"] for name in AWKWARDS)
    print(f"\nawkward products: {mean:.2f}x {peer} in geometric mean")
    assert mean >= least


def test_products_of_random_shapes_together(outcomes):
    mean = statistics.geometric_mean(speeds(outcomes, name)["cuBLAS"] for name in RANDOMS)
    print(f"\nrandom products: {mean:.2f}x cuBLAS in geometric mean")
    assert mean >= 0.95


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention(outcomes, name):
    ratios = speeds(outcomes, name)
    assert ratios["Triton"] >= 1.1 or ratios["cuDNN"] >= 0.95
