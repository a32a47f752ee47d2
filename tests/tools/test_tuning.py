"""`rr.tune`, by the cycle model and by a stand-in GPU's clock, on which a workgroup takes a microsecond."""

import os
import pickle
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rocroller as rr
from rocroller.compiler import lowering
from rocroller.tools import tuning
from tests.runtime.kernels import floats, increment

FIXED = {"workgroup": 256, "stages": 2, "scheduler": "priority"}  # which leaves the tile


@pytest.fixture(autouse=True)
def _few_calls(monkeypatch):
    monkeypatch.setattr(tuning, "_MOST_CALLS", 1)
    monkeypatch.setattr(tuning, "_TIMINGS", 1)


def double_and_count(x, total):
    x *= 2
    rr.atomic_add(total, 0, 5)


def test_the_model_finds_a_product_no_slower_than_the_default_and_says_that_it_is_modelled():
    kernel, args = rr.kernel(lambda a, b: a @ b.T, **FIXED), [rr.spec((n, 2048), np.float16) for n in (16, 256)]
    with rr.device("emulator:gfx942"):
        tuned = rr.tune(kernel, *args)
    assert (tuned.tuning.unit, tuned.tuning.is_checked) == ("modelled cycles", False)
    assert "modelled" in str(tuned.tuning)
    assert len(tuned.tuning.trials) > 5
    assert rr.profile(tuned, *args).cycles == tuned.tuning.best.cost <= rr.profile(kernel, *args).cycles
    assert tuned.config.stages == 2


def test_a_tuned_kernel_pickles_with_what_was_tried():
    with rr.device("emulator:gfx942"):
        tuned = rr.tune(rr.kernel(increment, **FIXED), rr.spec(4096, np.float32))
    assert pickle.loads(pickle.dumps(tuned)).tuning == tuned.tuning


def test_arguments_are_untouched_even_where_the_kernel_works_in_place(gpu):
    x, total = rr.asarray(np.arange(9000.0)), rr.asarray([10])
    tuned = rr.tune(rr.kernel(double_and_count, **FIXED), x, total)
    assert (tuned.tuning.unit, tuned.tuning.is_checked) == ("seconds", True)
    assert (np.asarray(x)[3], np.asarray(total)[0]) == (3, 10)
    tuned(x, total)
    assert (np.asarray(x)[3], np.asarray(total)[0]) == (6, 15)


def test_the_fastest_wins_and_is_remembered_for_this_device_and_these_sizes(board, tmp_path, monkeypatch):
    monkeypatch.setenv("ROCROLLER_CACHE_DIR", str(tmp_path))
    assert rr.tune(rr.kernel(increment, **FIXED), floats(8192)).config.tile == 8192
    board.launches.clear()
    assert rr.tune(rr.kernel(increment, **FIXED), floats(8192)).config.tile == 8192
    assert not board.launches
    assert rr.tune(rr.kernel(increment, **FIXED), floats(4096)).config.tile == 4096
    with rr.device("emulator:gfx942"):
        assert rr.tune(rr.kernel(increment, **FIXED), floats(8192)).tuning.unit == "modelled cycles"


def test_a_candidate_that_leaves_gaps_is_not_hidden_by_anothers_results(board, monkeypatch):
    lower = lowering.lower

    def launching_nothing_for_one_tile(request):
        made = lower(request)
        if request.config.tile == 8192:
            made.executable.steps = ()
        return made

    monkeypatch.setattr(lowering, "lower", launching_nothing_for_one_tile)
    with pytest.warns(UserWarning, match="8192.*gives other results"):
        assert rr.tune(rr.kernel(increment, **FIXED), floats(8192)).config.tile == 4096


def test_an_explicit_launch_tunes_on_an_executor():
    @rr.kernel(stages=1, scheduler="priority")
    def add(x, out):
        i = rr.program_id(0) * 1024 + rr.arange(1024)
        rr.store(out, i, rr.load(x, i) + 1)

    x, out = floats(2048), np.zeros(2048, np.float32)
    with rr.device("emulator:gfx942"), ThreadPoolExecutor(2) as pool:
        tuned = rr.tune(add[2], x, out, executor=pool)
        assert len(tuned.tuning.trials) == 3
        assert not out.any()
        tuned[2](x, out)
    assert_array_equal(out, x + 1)


def test_tuning_on_a_dask_cluster_outlives_a_worker():
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "n_workers": 2, "threads_per_worker": 1}
    kernel, x = rr.kernel(lambda x: x * 3, **FIXED), floats(8192)
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        executor, victim = client.get_executor(), next(iter(cluster.workers.values())).pid
        submit, submitted = executor.submit, []

        def submit_and_lose_a_worker(*args):
            submitted.append(submit(*args))
            if len(submitted) == 3:
                os.kill(victim, signal.SIGKILL)
            return submitted[-1]

        executor.submit = submit_and_lose_a_worker
        with rr.device("emulator:gfx942"):
            tuned = rr.tune(kernel, x, executor=executor)
            assert tuned.tuning == rr.tune(kernel, x).tuning
        compiled = submit(kernel.compile, x, target="gfx950").result()
    assert_array_equal(compiled(x), 3 * x)


def test_what_cannot_be_tuned_is_refused():
    state = np.zeros(3)
    with pytest.raises(TypeError, match="takes a kernel"):
        rr.tune(increment, floats(3))
    with pytest.raises(ValueError, match="captured state"):
        rr.tune(rr.kernel(lambda x: rr.store(state, 0, x[0])), np.ones(3))
    assert not state.any()


def test_a_product_tunes_on_cuda_in_under_15_seconds(monkeypatch):
    monkeypatch.undo()
    try:
        with rr.device("cuda:0"):
            a, b = (rr.asarray(floats(4096, 4096, dtype=np.float16, seed=seed)) for seed in range(2))
    except rr.DeviceError as error:
        pytest.skip(str(error))
    start = time.perf_counter()
    tuned = rr.tune(rr.kernel(lambda a, b: a @ b.T), a, b)
    seconds = time.perf_counter() - start
    print(f"{tuned.tuning}\nin {seconds:.1f} s")
    expected = np.asarray(a[:8]).astype(np.float32) @ np.asarray(b).astype(np.float32).T
    assert_array_equal(np.asarray(tuned(a, b)[:8]), expected.astype(np.float16))
    assert seconds < 15
