"""Matrix products and attention on an NVIDIA GPU, beside cuBLAS, torch and Triton, on random data."""

import statistics
from functools import partial

import numpy as np
import pytest

import rocroller as rr
from benchmarks.counterparts import AWKWARD
from benchmarks.gpu import gpu_seconds, torch
from benchmarks.peers.triton_kernels import gemm
from tests.kernels.catalogue import attention, matmul

LEAST_TERAFLOPS, LEAST_OF_CUBLAS, LEAST_AWKWARD_MEAN = 250, 0.95, 1.0
functional = torch.nn.functional


def random(*shape, dtype=torch.float16):
    return torch.randn(shape, device="cuda", dtype=dtype)


def teraflops(title, operations, contenders, benchmark=None):
    """The first contender after ours gives the result to match."""
    ours, theirs = (call().float() for call in list(contenders.values())[:2])
    torch.testing.assert_close(ours, theirs, rtol=0, atol=theirs.abs().max().item() / 64)
    rates = {name: operations / seconds / 1e12 for name, seconds in gpu_seconds(contenders, benchmark).items()}
    print(f"\n{title}, TFLOP/s:", ", ".join(f"{name} {rate:.1f}" for name, rate in rates.items()))
    return rates


def product_rates(title, a, b, benchmark=None, **others):
    kernel = rr.kernel(lambda a, b: a @ b)
    contenders = {"rocroller": partial(kernel, a, b), "cuBLAS": lambda: a @ b, **others}
    return teraflops(title, 2 * a.numel() * b.shape[1], contenders, benchmark)


def test_the_tile_level_product(benchmark):
    a, b = random(4096, 4096), random(4096, 4096)
    contenders = {"rocroller": partial(rr.kernel(matmul), a, b), "cuBLAS": lambda: a @ b}
    assert teraflops("matmul in 128x128x64 tiles", 2 * 4096**3, contenders, benchmark)["rocroller"] >= LEAST_TERAFLOPS


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])
@pytest.mark.parametrize("layout", ["a@b", "a@b.T", "a.T@b", "a.T@b.T"])
@pytest.mark.parametrize("n", [2048, 4096, 8192])
def test_a_square_product(benchmark, n, layout, dtype):
    a, b = (random(n, n, dtype=dtype).T if "T" in side else random(n, n, dtype=dtype) for side in layout.split("@"))
    out, others = torch.empty_like(a), {}
    if layout == "a@b.T":
        launch = gemm[(n // 128 * n // 256,)]
        others["Triton"] = partial(launch, a, b, out, *[n] * 6, 128, 256, 64, num_warps=8, num_stages=4)
    rates = product_rates(f"{layout}, {n} cubed, {dtype}", a, b, benchmark, **others)
    assert rates["rocroller"] >= LEAST_OF_CUBLAS * rates["cuBLAS"]


def test_awkward_products():
    rates = [product_rates(f"{m}x{n}x{k}", random(m, k), random(k, n)) for m, n, k in AWKWARD]
    ratios = [rate["rocroller"] / rate["cuBLAS"] for rate in rates]
    mean = statistics.geometric_mean(ratios)
    print(f"\nawkward products: {mean:.2f} of cuBLAS in geometric mean, from {min(ratios):.2f} to {max(ratios):.2f}")
    assert mean >= LEAST_AWKWARD_MEAN


def test_a_product_with_bias_and_gelu(benchmark):
    @rr.kernel
    def layer(x, w, bias):
        h = x @ w.T + bias
        return 0.5 * h * (1 + np.tanh(0.7978845608 * (h + 0.044715 * h * h * h)))

    args = random(4096, 4096), random(4096, 4096), random(4096)
    eager = {"torch": lambda: functional.gelu(functional.linear(*args), approximate="tanh")}
    rates = teraflops("bias and GELU", 2 * 4096**3, {"rocroller": partial(layer, *args), **eager}, benchmark)
    assert rates["rocroller"] > rates["torch"]


@pytest.mark.parametrize("depth", [64, 128])
def test_causal_attention(benchmark, depth):
    heads, length = 64, 4096
    args = [random(heads, length, depth) for _ in range(3)]

    def library():
        return functional.scaled_dot_product_attention(*(x[None] for x in args), is_causal=True)[0]

    contenders = {"rocroller": partial(rr.kernel(attention), *args), "torch": library}
    rates = teraflops(f"causal attention, depth {depth}", 2 * heads * length**2 * depth, contenders, benchmark)
    assert rates["rocroller"] >= LEAST_OF_CUBLAS * rates["torch"]
