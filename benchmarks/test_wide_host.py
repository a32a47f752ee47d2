"""What the thirty kernels cost the CPU: compiling, loading, and calls on the emulator through each interface."""

import gc
import statistics
import time

import pytest

import rocroller as rr

pytest.importorskip("torch")
from benchmarks.wide import chosen_cases

MOST_COMPILING = 1000  # milliseconds
MEDIAN_OVER_NUMPY, MOST_OVER_NUMPY = 1.1, 1.5


def milliseconds(function, *args, **options):
    start = time.process_time()
    function(*args, **options)
    return 1000 * (time.process_time() - start)


def times_of(case, path):
    def compiling(size):
        return milliseconds(rr.kernel(case.ours).compile, *case.specs(size), target="gfx942")

    tensors, kernel = case.arguments("small", "cpu"), rr.kernel(case.ours)
    arrays = [x.numpy() for x in tensors]
    times = {f"compile {size}": compiling(size) for size in ("small", "large")}
    kernel.compile(*arrays, target="gfx942").save(path)
    times["load"] = milliseconds(rr.Compiled.load, path)
    calls = {"NumPy": (kernel, *arrays), "torch": (kernel, *tensors), "saved": (rr.Compiled.load(path), *arrays)}
    # In turns, so that a slow spell of the machine does not fall on one interface alone.
    rounds = [{kind: milliseconds(*call) for kind, call in calls.items()} for _ in range(5)]
    return times | {kind: min(each[kind] for each in rounds) for kind in calls}


def test_thirty_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCROLLER_CACHE_DIR", "")
    rr.kernel(lambda a: a @ a).compile(rr.spec((64, 64), rr.float16), target="gfx942")  # imports the compiler
    gc.freeze()  # or one compile in thirty would pay for a collection of all of torch's objects
    with rr.device("emulator:gfx942"):
        times = {case.name: times_of(case, tmp_path / case.name) for case in chosen_cases()}
    gc.unfreeze()
    kinds = list(next(iter(times.values())))
    medians = {kind: statistics.median(row[kind] for row in times.values()) for kind in kinds}
    print(f"\n{'milliseconds':22}" + "".join(f"{kind:>14}" for kind in kinds))
    for name, row in (times | {"median": medians}).items():
        print(f"{name:22}" + "".join(f"{row[kind]:14.1f}" for kind in kinds))
    assert max(row[kind] for row in times.values() for kind in kinds[:2]) <= MOST_COMPILING
    for kind in ("torch", "saved"):
        ratios = [row[kind] / row["NumPy"] for row in times.values()]
        assert statistics.median(ratios) <= MEDIAN_OVER_NUMPY
        assert max(ratios) <= MOST_OVER_NUMPY
