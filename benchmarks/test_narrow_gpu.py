"""fp8 products on an NVIDIA GPU, beside cuBLAS with its accurate sums."""

from functools import partial

import pytest

import rocroller as rr
from benchmarks.gpu import gpu_seconds, torch

LEAST_OF_CUBLAS = 0.8


@pytest.mark.parametrize("n", [2048, 4096, 8192])
def test_a_square_product(benchmark, n):
    a, b = (torch.randn((n, n), device="cuda").to(torch.float8_e4m3fn) for _ in range(2))
    one, kernel = torch.ones((), device="cuda"), rr.kernel(lambda a, b: (a @ b.T).astype(rr.bfloat16))
    cublas = partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16)
    contenders = {
        "rocroller": partial(kernel, a, b),
        "cuBLAS": partial(cublas, use_fast_accum=False),
        "rocroller, fast": partial(kernel.configure(math="fast"), a, b),
        "cuBLAS, fast": partial(cublas, use_fast_accum=True),
    }
    rates = {name: 2 * n**3 / seconds / 1e12 for name, seconds in gpu_seconds(contenders, benchmark).items()}
    exact = a.double() @ b.double().T
    results = rr.kernel(lambda a, b: a @ b.T)(a, b), cublas(out_dtype=torch.float32, use_fast_accum=False)
    ours, theirs = (((x - exact).norm() / exact.norm()).item() for x in results)
    print(f"\nfp8, {n} cubed, TFLOP/s:", ", ".join(f"{name} {rate:.1f}" for name, rate in rates.items()))
    print(f"relative error: rocroller {ours:.2e}, cuBLAS {theirs:.2e}")
    assert ours <= 1.1 * theirs
    assert rates["rocroller"] >= LEAST_OF_CUBLAS * rates["cuBLAS"]
