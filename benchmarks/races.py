"""Many races on an NVIDIA GPU. Compiling takes far longer than timing, so processes first prepare them side by side,
and then time them in turn. Results are also added to `.benchmarks/races.json`, for `scripts/draw_chart.py`."""

import json
import multiprocessing
import os
import traceback
from functools import cache
from pathlib import Path

from benchmarks.gpu import graphs_of, median_seconds, torch

RESULTS = Path(".benchmarks/races.json")
_PATIENCE = 300  # seconds


@cache
def random(*shape, dtype=torch.float16, seed=0):
    """Normal numbers, shared by a process's races."""
    torch.manual_seed(seed)
    return torch.randn(shape, device="cuda").to(dtype)


def _tune_in_turn(turn):
    from torch._inductor import config
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    def alone(*args, tune=CachingAutotuner.benchmark_all_configs, **keywords):
        with turn:
            return tune(*args, **keywords)

    CachingAutotuner.benchmark_all_configs, config.compile_threads = alone, 1


def _work(jobs, results, turn, everyone):
    prepared = {}
    _tune_in_turn(turn)
    for name, prepare in iter(jobs.get, None):
        try:
            contenders = prepare()
            prepared[name] = contenders, graphs_of(contenders)
        except Exception:
            results.put((name, traceback.format_exc(limit=-3)))
    torch.cuda.synchronize()
    everyone.wait(_PATIENCE)
    with turn:
        for name, (_, graphs) in prepared.items():
            best = {}
            for contender, seconds in median_seconds(graphs).items():
                team = contender.partition(":")[0]
                best[team] = min(seconds, best.get(team, seconds))
            results.put((name, best))


def run_races(races, memory=5 << 30):
    """`races` has, by name, a `partial` that gives each contender's call. Gives each one's seconds, or a traceback.

    Contenders named "team:setting" count as one, at their fastest. A process may take so much of the GPU's `memory`."""
    most = min(os.cpu_count() - 1, torch.cuda.mem_get_info()[0] // memory)
    context, count = multiprocessing.get_context("spawn"), min(len(races), max(most, 1))
    jobs, results, turn, everyone = context.Queue(), context.Queue(), context.RLock(), context.Barrier(count)
    for job in [*races.items(), *[None] * count]:
        jobs.put(job)
    for _ in range(count):
        context.Process(target=_work, args=(jobs, results, turn, everyone), daemon=True).start()
    outcomes = dict(results.get(timeout=_PATIENCE) for _ in races)
    RESULTS.parent.mkdir(exist_ok=True)
    saved = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    saved.setdefault(torch.cuda.get_device_name(), {}).update(
        {x: outcomes[x] for x in races if type(outcomes[x]) is dict}
    )
    RESULTS.write_text(json.dumps(saved, indent=1))
    return outcomes


def speeds(outcomes, name):
    """How many times as fast as each other contender ours is."""
    seconds = outcomes[name]
    assert isinstance(seconds, dict), seconds
    ratios = {team: time / seconds["rocroller"] for team, time in seconds.items() if team != "rocroller"}
    print(f"\n{name}: {seconds['rocroller'] * 1e6:.1f} us;", ", ".join(f"{r:.2f}x {x}" for x, r in ratios.items()))
    return ratios
