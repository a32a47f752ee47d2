"""The emulator, with all its checks, beside Triton's interpreter on the same arrays.

It runs both Triton's code for gfx942 and ours."""

import time
import timeit
import tracemalloc
from functools import cache

import numpy as np
import pytest

import rocroller as rr
from benchmarks.peers.triton_interpreter import interpret
from rocroller.emulator.launch import Launch
from rocroller.emulator.memory import ArrayRegion
from rocroller.emulator.program import load
from tests.emulator.foreign import triton_launch
from tests.kernels import catalogue

SIZES = {
    "saxpby": {"n": 1 << 20},
    "softmax": {"rows": 1024, "columns": 4096},
    "gemm128": {"m": 1024, "n": 1024, "k": 1024},
}
TENFOLD = {"saxpby": {"n": 10 << 20}, "softmax": {"rows": 10240}, "gemm128": {"m": 5120, "n": 2048}}
LEAST_SPEEDUP = {"saxpby": 2, "softmax": 2, "gemm128": 1 / 3}
MOST_WORKING_BYTES = 96 << 20

pytestmark = [
    pytest.mark.parametrize("name", SIZES),
    pytest.mark.parametrize("compiler", ["triton", "rocroller"]),
    pytest.mark.benchmark(timer=time.process_time),
]


@rr.kernel
def saxpby(x, y, out, alpha, beta):
    out[...] = alpha * x + beta * y


@rr.kernel
def softmax(x, out):
    out[...] = catalogue.softmax(x)


@rr.kernel
def product(a, b, out):
    out[...] = a @ b.T


OURS = {"saxpby": (saxpby, 5), "softmax": (softmax, 2), "gemm128": (product, 3)}  # with how many of Triton's arguments


def launch_of(compiler, name, sizes):
    launch = triton_launch(name, "gfx942", **sizes)
    if compiler == "triton":
        return launch
    kernel, count = OURS[name]
    compiled = kernel.compile(*launch.args[:count], target="gfx942")
    (ours,) = compiled.launches(*launch.args[:count])
    return type(launch)(compiled.code_object, ours.kernel, ours.grid, ours.workgroup, ours.args, 0, launch.check)


@cache
def interpreter_seconds(name):
    pytest.importorskip("torch")
    launch = triton_launch(name, "gfx942", **SIZES[name])
    seconds, results = interpret(name, launch.grid, launch.args[:-2])
    for array, result in zip(launch.args, results, strict=False):
        if array.ndim:
            array[...] = result
    launch.check()
    return seconds


def test_beside_tritons_interpreter(benchmark, compiler, name):
    """Each round decodes the code object afresh."""
    launch, peer_seconds = launch_of(compiler, name, SIZES[name]), interpreter_seconds(name)
    benchmark.pedantic(launch.run, setup=load.cache_clear, rounds=3)
    launch.check()
    seconds = benchmark.stats["min"]
    benchmark.extra_info.update(interpreter_seconds=peer_seconds, speedup=peer_seconds / seconds)
    print(f"\n{name} by {compiler}: {seconds:.3f} s; Triton's interpreter {peer_seconds:.2f} s")
    assert peer_seconds / seconds >= LEAST_SPEEDUP[name]


def _memory(launch):
    """The bytes that mirror the arrays (a copy, its rights and its stamps), and the peak of all others."""
    tracemalloc.start()
    try:
        running = Launch(*launch[:6], preload=True)
        running.run()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    regions = [region for region in running.device.memory.regions if isinstance(region, ArrayRegion)]
    stamps = [table for shadow in running.device.history.shadows.values() for table in shadow.tables.values()]
    mirrors = sum(region.data.nbytes + region.rights.nbytes for region in regions) + sum(t.nbytes for t in stamps)
    return mirrors, peak - mirrors


def test_ten_times_the_work_takes_ten_times_the_time_and_bounded_memory(benchmark, compiler, name):
    small, large = (launch_of(compiler, name, sizes) for sizes in (SIZES[name], SIZES[name] | TENFOLD[name]))
    small_seconds = min(timeit.repeat(small.run, timer=time.process_time, number=1, repeat=3))
    benchmark.pedantic(large.run, rounds=2)
    large.check()
    growth, (_, before), (mirrors, after) = benchmark.stats["min"] / small_seconds, _memory(small), _memory(large)
    per_byte = mirrors / sum(arg.nbytes for arg in large.args if isinstance(arg, np.ndarray))
    benchmark.extra_info.update(time_growth=growth, working_bytes=[before, after], mirror_per_byte=per_byte)
    memory = f"{per_byte:.1f} bytes for each of the arrays', and {before >> 20} then {after >> 20} MiB more"
    print(f"\n{name} by {compiler}: {growth:.1f} times the time; {memory}")
    assert growth < 13
    assert after < MOST_WORKING_BYTES
