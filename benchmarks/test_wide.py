"""Thirty kernels at two sizes on an NVIDIA GPU, beside torch.compile. `WIDE=pool,sort` keeps those with such names.

Compiling takes far longer than timing, so processes compile side by side, and take turns on the GPU."""

import contextlib
import multiprocessing
import os
import queue
import statistics
import time
import traceback

import rocroller as rr
from benchmarks.gpu import gpu_seconds, torch
from benchmarks.wide import CASES

LEAST_RATIO, LEAST_MEAN = 0.9, 1.2
WORKERS = max(min(os.cpu_count() - 1, 15), 1)
PATIENCE = 120  # seconds without any result


def race(case, size, turn):
    with turn:
        args = case.arguments(size, "cuda")
        torch.cuda.synchronize()
    kernel, compiled = rr.kernel(case.ours), torch.compile(case.theirs, dynamic=False)
    kernel(*args), compiled(*args)
    with turn:
        case.check(kernel, args)
        seconds = gpu_seconds({"rocroller": lambda: kernel(*args), "torch.compile": lambda: compiled(*args)})
        torch.cuda.empty_cache()
    return seconds["rocroller"], seconds["torch.compile"]


def work(jobs, results, turn):
    from torch._inductor import config
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    def tune_alone(*args, tune=CachingAutotuner.benchmark_all_configs, **keywords):
        with turn:
            return tune(*args, **keywords)

    CachingAutotuner.benchmark_all_configs, config.compile_threads = tune_alone, 1
    for name, size in iter(jobs.get, None):
        try:
            results.put((name, size, race(CASES[name], size, turn)))
        except Exception:
            results.put((name, size, traceback.format_exc(limit=-3)))
            torch.cuda.synchronize()  # ends this worker if a fault has spoilt its context


def test_thirty_kernels():
    words = os.environ.get("WIDE", "").split(",")
    wanted = [(name, size) for size in ("large", "small") for name in CASES if any(word in name for word in words)]
    context, ratios, start = multiprocessing.get_context("spawn"), {}, time.monotonic()
    jobs, results, turn = context.Queue(), context.Queue(), context.RLock()
    for job in [*wanted, *[None] * WORKERS]:
        jobs.put(job)
    for _ in range(min(WORKERS, len(wanted))):
        context.Process(target=work, args=(jobs, results, turn), daemon=True).start()
    with contextlib.suppress(queue.Empty):
        for _ in wanted:
            name, size, outcome = results.get(timeout=PATIENCE)
            if not isinstance(outcome, str):
                ours, theirs = outcome
                ratios[name, size] = theirs / ours
                outcome = f"{ours * 1e6:9.1f} us, torch.compile {theirs * 1e6:9.1f} us: {theirs / ours:5.2f}x"
            print(f"[{time.monotonic() - start:3.0f} s] {name:22} {size} {outcome}", flush=True)
    mean, slow = statistics.geometric_mean(ratios.values()), [job for job in ratios if ratios[job] < LEAST_RATIO]
    print(f"{mean:.2f}x in geometric mean over {len(ratios)} cases, of which {len(slow)} are under {LEAST_RATIO}x")
    assert set(ratios) == set(wanted)
    assert mean >= LEAST_MEAN and not slow
