"""Timing kernels on an NVIDIA GPU, side by side."""

import statistics
from collections.abc import Callable, Mapping
from functools import cache

import pytest

torch = pytest.importorskip("torch")
if not torch.cuda.is_available():
    pytest.skip("needs an NVIDIA GPU", allow_module_level=True)

_CALLS, _ROUNDS = 8, 5
_KEPT = []


@cache
def _pool():
    """Graphs never run at once, so their results may share memory. It lasts as long as some graph that uses it."""
    keeper = torch.cuda.CUDAGraph()
    with torch.cuda.graph(keeper):
        torch.zeros(1, device="cuda")
    _KEPT.append(keeper)
    return keeper.pool()


def _graph_of(call: Callable[[], object]) -> "torch.cuda.CUDAGraph":
    for _ in range(2):
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=_pool()):
        for _ in range(_CALLS):
            call()
    return graph


def _replay(graph: "torch.cuda.CUDAGraph") -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / _CALLS


def graphs_of(contenders: Mapping[str, Callable[[], object]]) -> dict[str, "torch.cuda.CUDAGraph"]:
    return {name: _graph_of(call) for name, call in contenders.items()}


def median_seconds(graphs: Mapping[str, "torch.cuda.CUDAGraph"]) -> dict[str, float]:
    """Each one's median time for a call. They take turns, so all meet the same clocks. A turn is two replays, since
    the first pays for writing back what the last contender left in the cache."""
    rounds = [{name: [_replay(graph), _replay(graph)][1] for name, graph in graphs.items()} for _ in range(_ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in graphs}


def gpu_seconds(contenders: Mapping[str, Callable[[], object]], benchmark=None) -> dict[str, float]:
    graphs = graphs_of(contenders)
    seconds = median_seconds(graphs)
    if benchmark is not None:
        benchmark.extra_info.update(seconds)
        benchmark.pedantic(_replay, (graphs["rocroller"],), rounds=3)
    return seconds
