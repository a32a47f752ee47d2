"""Cold compile, from a Python function to a code object, beside Triton's on the same kernels.

Both compilers are loaded and have their disk caches off. Times are CPU times, and the two take turns."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks.counterparts import COUNTERPARTS

pytest.importorskip("triton")
from benchmarks.peers.triton_amd import compile_case

LEAST_SPEEDUP, LEAST_MEAN, MOST_HIT_SECONDS = 3, 5, 0.01
ROUNDS = 5
SPEEDUPS = []

_FIRST_COMPILE = """
import time, numpy
start = time.process_time()
{}
print(time.process_time() - start)
"""
_OURS = "from benchmarks.counterparts import COUNTERPARTS; COUNTERPARTS[{!r}].compile('gfx942')"
_HIT = """
from benchmarks.counterparts import COUNTERPARTS
from rocroller.compiler import cache
def timed(request, lower=cache.lower):
    start = time.thread_time()
    lower(request)
    print(time.thread_time() - start)
    raise SystemExit
cache.lower = timed
COUNTERPARTS["gemm128"].compile("gfx942")
"""
_TRITONS = "from benchmarks.peers.triton_amd import compile_case; compile_case({!r}, 'gfx942')"


@pytest.fixture(autouse=True)
def no_disk_cache(monkeypatch):
    monkeypatch.setenv("ROCROLLER_CACHE_DIR", "")


def _report(benchmark, label, ours, tritons):
    benchmark.extra_info.update(seconds=ours, triton_seconds=tritons, speedup=tritons / ours)
    print(f"\n{label}: {1e3 * ours:.1f} ms; Triton {1e3 * tritons:.1f} ms; {tritons / ours:.1f} times as fast")
    return tritons / ours


@pytest.mark.benchmark(timer=time.process_time)
@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
@pytest.mark.parametrize("name", COUNTERPARTS)
def test_cold_compile(benchmark, name, target):
    tritons = []

    def tritons_turn():
        start = time.process_time()
        compile_case(name, target)
        tritons.append(time.process_time() - start)

    benchmark.pedantic(lambda: COUNTERPARTS[name].compile(target).code_object, setup=tritons_turn, rounds=ROUNDS)
    SPEEDUPS.append(_report(benchmark, f"{name} for {target}", benchmark.stats["min"], min(tritons)))
    assert SPEEDUPS[-1] >= LEAST_SPEEDUP


def test_the_mean_of_those():
    if not SPEEDUPS:
        pytest.skip("no cold compile was timed")
    print(f"\n{statistics.geometric_mean(SPEEDUPS):.1f} times as fast in geometric mean")
    assert statistics.geometric_mean(SPEEDUPS) >= LEAST_MEAN


def _in_new_process(statement):
    command, root = [sys.executable, "-c", _FIRST_COMPILE.format(statement)], Path(__file__).parents[1]
    return float(subprocess.run(command, cwd=root, capture_output=True, check=True).stdout)


@pytest.mark.parametrize("name", ["saxpby", "gemm128"])
def test_first_compile_in_a_process(benchmark, monkeypatch, tmp_path, name):
    """With all imports but NumPy's, and with nothing remembered from an earlier compile."""
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # both have bytecode, as installed packages do
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path))
    ours, tritons = [], []
    benchmark.pedantic(
        lambda: ours.append(_in_new_process(_OURS.format(name))),
        setup=lambda: tritons.append(_in_new_process(_TRITONS.format(name))),
        rounds=3,
    )
    assert _report(benchmark, f"{name} in a new process", min(ours), min(tritons)) > 1


def test_a_hit_of_the_disk_cache_in_a_new_process(benchmark, monkeypatch, tmp_path):
    """From a traced product to its code. The first round fills the cache."""
    monkeypatch.setenv("ROCROLLER_CACHE_DIR", str(tmp_path))
    seconds = []
    benchmark.pedantic(lambda: seconds.append(_in_new_process(_HIT)), rounds=ROUNDS)
    print(f"\na hit takes {1e3 * min(seconds):.1f} ms")
    assert min(seconds) < MOST_HIT_SECONDS
