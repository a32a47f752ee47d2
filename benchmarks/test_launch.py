"""What the host pays: a warm launch and a first result beside Triton's, on an NVIDIA GPU; and the import."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import rocroller as rr

SIZE, BLOCK = 4096, 1024  # so small that the GPU never holds the host up
CALLS, ROUNDS = 500, 40
MOST_OF_TRITONS_LAUNCH, MOST_OF_TRITONS_START = 0.55, 0.5
MOST_IMPORT_SECONDS = 0.1

FIRST_PRODUCT = """
import time, torch
a, b, d = (torch.randn(1024, 1024, device="cuda", dtype=torch.float16) for _ in range(3))
torch.cuda.synchronize()
start = time.perf_counter()
{}
torch.cuda.synchronize()
print(time.perf_counter() - start)
torch.testing.assert_close(d, a @ b.T, rtol=1e-2, atol=1e-1)
"""
OUR_PRODUCT = "import rocroller as rr; d = rr.kernel(lambda a, b: a @ b.T)(a, b)"
TRITONS_PRODUCT = "from benchmarks.peers.triton_kernels import gemm; gemm[(64,)](a, b, d, *[1024] * 6, 128, 128, 64)"


@rr.kernel
def saxpby(x, y, out, alpha, beta):
    out[...] = alpha * x + beta * y


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    pytest.importorskip("triton")
    if not torch.cuda.is_available():
        pytest.skip("torch sees no GPU")
    return torch


def test_warm_launch_beside_tritons(benchmark, torch):
    """The median of rounds that take turns, each of which starts with the GPU idle."""
    from benchmarks.peers import triton_kernels

    x, y, out = (torch.randn(SIZE, device="cuda") for _ in range(3))
    returning, peer, grid = rr.kernel(lambda x, y: 2 * x + 3 * y), triton_kernels.saxpby, (SIZE // BLOCK,)

    def ours():
        for _ in range(CALLS):
            saxpby(x, y, out, 2.0, 3.0)

    def tritons():
        for _ in range(CALLS):
            peer[grid](x, y, out, 2.0, 3.0, SIZE, BLOCK)

    def ours_with_a_new_result():
        for _ in range(CALLS):
            returning(x, y)

    def torchs_add():
        for _ in range(CALLS):
            torch.add(x, y, out=out)

    seconds = {calls: [] for calls in (tritons, ours_with_a_new_result, torchs_add)}

    def the_others_take_their_turn():
        for calls, taken in seconds.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            calls()
            taken.append(time.perf_counter() - start)
        torch.cuda.synchronize()

    benchmark.pedantic(ours, setup=the_others_take_their_turn, rounds=ROUNDS, warmup_rounds=1)
    torch.testing.assert_close(out, 2 * x + 3 * y)
    medians = {"ours": benchmark.stats["median"]} | {f.__name__: sorted(t)[len(t) // 2] for f, t in seconds.items()}
    microseconds = {name: round(median / CALLS * 1e6, 2) for name, median in medians.items()}
    ratio = medians["ours"] / medians["tritons"]
    benchmark.extra_info.update(microseconds, ratio=ratio)
    print(f"\nmicroseconds a call: {microseconds}; {ratio:.2f} of Triton's")
    assert ratio <= MOST_OF_TRITONS_LAUNCH


def _seconds_printed_by(source, **environment):
    command, root = [sys.executable, "-c", source], Path(__file__).parents[1]
    return float(subprocess.check_output(command, cwd=root, env=os.environ | environment))


@pytest.mark.usefixtures("torch")
def test_first_product_of_a_process_beside_tritons(benchmark, tmp_path):
    """With every cache empty, the driver's included, and then again with them full."""
    caches = {name: str(tmp_path / name) for name in ("ROCROLLER_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")}

    def both():
        return [_seconds_printed_by(FIRST_PRODUCT.format(call), **caches) for call in (OUR_PRODUCT, TRITONS_PRODUCT)]

    (ours, tritons), (ours_cached, tritons_cached) = benchmark.pedantic(both), both()
    benchmark.extra_info.update(ours=ours, tritons=tritons, ours_cached=ours_cached, tritons_cached=tritons_cached)
    print(f"\ncold {ours:.3f} s, Triton {tritons:.3f} s; cached {ours_cached:.3f} s, Triton {tritons_cached:.3f} s")
    assert ours <= MOST_OF_TRITONS_START * tritons


def test_import_beside_numpys(benchmark, tmp_path):
    """CPU time to import the package and define a kernel, with bytecode already written."""
    source = """
import time, numpy
start = time.thread_time()
import rocroller as rr
rr.kernel(abs)
print(time.thread_time() - start)
"""
    environment = {"PYTHONPYCACHEPREFIX": str(tmp_path), "PYTHONDONTWRITEBYTECODE": ""}
    seconds = []
    benchmark.pedantic(lambda: seconds.append(_seconds_printed_by(source, **environment)), rounds=6)
    benchmark.extra_info.update(added_seconds=min(seconds))
    print(f"\nimporting adds {min(seconds) * 1e3:.0f} ms to NumPy's")
    assert min(seconds) <= MOST_IMPORT_SECONDS
