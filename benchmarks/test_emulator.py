"""The emulator, with all its checks, beside Triton's interpreter on the same kernels and arrays."""

import timeit
import tracemalloc

import numpy as np
import pytest

from benchmarks.peers.triton_interpreter import interpret
from rocroller.emulator.program import load
from tests.emulator.foreign import triton_launch

SIZES = {
    "saxpby": {"n": 1 << 20},
    "softmax": {"rows": 1024, "columns": 4096},
    "gemm128": {"m": 1024, "n": 1024, "k": 1024},
}
TENFOLD = {"saxpby": {"n": 10 << 20}, "softmax": {"rows": 10240}, "gemm128": {"m": 5120, "n": 2048}}
LEAST_SPEEDUP = {"saxpby": 2, "softmax": 2, "gemm128": 1 / 3}
SHADOW = 6  # bytes for each byte of the arrays: a copy, its access rights, and two 8-byte stamps for a dword


@pytest.mark.parametrize("name", SIZES)
def test_beside_tritons_interpreter(benchmark, name):
    """Each round decodes the code object afresh."""
    pytest.importorskip("torch")
    launch = triton_launch(name, "gfx942", **SIZES[name])
    peer_seconds, peer_args = interpret(name, launch.grid, launch.args[:-2])
    benchmark.pedantic(launch.run, setup=load.cache_clear, rounds=3)
    launch.check()
    for ours, theirs in zip(launch.args, peer_args, strict=False):
        np.testing.assert_allclose(ours, theirs, rtol=2e-3, atol=2e-3)
    speedup = peer_seconds / benchmark.stats["min"]
    benchmark.extra_info.update(interpreter_seconds=peer_seconds, speedup=speedup)
    print(f"\n{name}: {benchmark.stats['min']:.3f} s; Triton's interpreter {peer_seconds:.2f} s")
    assert speedup >= LEAST_SPEEDUP[name]


def _peak_bytes(launch):
    tracemalloc.start()
    try:
        launch.run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def _array_bytes(launch):
    return sum(arg.nbytes for arg in launch.args if isinstance(arg, np.ndarray))


@pytest.mark.parametrize("name", SIZES)
def test_ten_times_the_work_takes_ten_times_the_time_and_only_more_shadow(benchmark, name):
    small, large = (triton_launch(name, "gfx942", **sizes) for sizes in (SIZES[name], SIZES[name] | TENFOLD[name]))
    small_seconds = min(timeit.repeat(small.run, number=1, repeat=3))
    benchmark.pedantic(large.run, rounds=2)
    large.check()
    growth, peaks = benchmark.stats["min"] / small_seconds, [_peak_bytes(small), _peak_bytes(large)]
    per_byte = (peaks[1] - peaks[0]) / (_array_bytes(large) - _array_bytes(small))
    benchmark.extra_info.update(time_growth=growth, peak_bytes=peaks, bytes_per_array_byte=per_byte)
    print(
        f"\n{name}: {growth:.1f} times the time; peak {peaks[0] >> 20} then {peaks[1] >> 20} MiB, {per_byte:.1f} a byte"
    )
    assert growth < 15
    assert per_byte <= SHADOW
