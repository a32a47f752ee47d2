"""Thirty kernels at two sizes on an NVIDIA GPU, beside torch.compile. `WIDE=pool,sort` keeps those with such names."""

import statistics
from functools import partial

import rocroller as rr
from benchmarks.gpu import torch
from benchmarks.races import run_races, speeds
from benchmarks.wide import CASES, chosen_cases

LEAST_RATIO, LEAST_MEAN = 0.9, 1.2


def contenders(name, size):
    case = CASES[name]
    args = case.arguments(size, "cuda")
    kernel, compiled = rr.kernel(case.ours), torch.compile(case.theirs, dynamic=False)
    case.check(kernel, args)
    torch.cuda.empty_cache()  # of the check's float64 arrays, since all the races share the GPU
    return {"rocroller": partial(kernel, *args), "torch.compile": partial(compiled, *args)}


def test_thirty_kernels():
    names = [case.name for case in chosen_cases()]
    races = {f"{size} {name}": partial(contenders, name, size) for size in ("large", "small") for name in names}
    outcomes = run_races(races)
    failures = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, str)}
    ratios = {name: speeds(outcomes, name)["torch.compile"] for name in races if name not in failures}
    for name, failure in failures.items():
        print(f"\n{name}: {failure}")
    mean, slow = statistics.geometric_mean(ratios.values()), [name for name in ratios if ratios[name] < LEAST_RATIO]
    print(f"{mean:.2f}x in geometric mean over {len(ratios)} cases, of which {len(slow)} are under {LEAST_RATIO}x")
    assert not failures and not slow and mean >= LEAST_MEAN
