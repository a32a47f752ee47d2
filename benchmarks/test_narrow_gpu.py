"""fp8 products on an NVIDIA GPU, beside cuBLAS and Triton. All three move their sums to float32 every 128 of k."""

from functools import partial

import pytest

import rocroller as rr
from benchmarks.gpu import torch
from benchmarks.peers import triton_hopper
from benchmarks.races import random, run_races, speeds

SIZES = 2048, 4096, 8192
LEAST_OF_CUBLAS, SAME = 0.95, 0.98  # two runs of one kernel differ by up to 2%


def operands(n):
    return [random(n, n, dtype=torch.float8_e4m3fn, seed=seed) for seed in range(2)]


def cublas(a, b, dtype):
    one = torch.ones((), device="cuda")
    return partial(torch._scaled_mm, a, b.T, one, one, out_dtype=dtype, use_fast_accum=False)


def product(n):
    a, b = operands(n)
    ours, theirs = partial(rr.kernel(lambda a, b: (a @ b.T).astype(rr.bfloat16)), a, b), cublas(a, b, torch.bfloat16)
    torch.testing.assert_close(ours(), expected := theirs(), rtol=0, atol=expected.abs().max().item() / 64)
    return {"rocroller": ours, "cuBLAS": theirs, **triton_hopper.products(a, b.T, expected)}


@pytest.fixture(scope="module")
def outcomes():
    return run_races({f"{n} cubed a@b.T float8": partial(product, n) for n in SIZES})


@pytest.mark.parametrize("n", SIZES)
def test_a_square_product(outcomes, n):
    ratios = speeds(outcomes, name := f"{n} cubed a@b.T float8")
    print(f"{2 * n**3 / outcomes[name]['rocroller'] / 1e12:.0f} TFLOP/s")
    assert ratios["cuBLAS"] >= LEAST_OF_CUBLAS
    assert ratios["Triton"] >= SAME


@pytest.mark.parametrize("n", SIZES)
def test_the_sums_are_as_accurate_as_those_of_cublas(n):
    a, b = operands(n)
    exact, results = a.double() @ b.double().T, (rr.kernel(lambda a, b: a @ b.T)(a, b), cublas(a, b, torch.float32)())
    ours, theirs = (((x - exact).norm() / exact.norm()).item() for x in results)
    print(f"\n{n} cubed, relative error: rocroller {ours:.2e}, cuBLAS {theirs:.2e}")
    assert ours <= 1.1 * theirs
