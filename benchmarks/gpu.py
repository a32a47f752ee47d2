"""Timing kernels on an NVIDIA GPU, side by side."""

import statistics
from collections.abc import Callable, Mapping

import pytest

torch = pytest.importorskip("torch")
if not torch.cuda.is_available():
    pytest.skip("needs an NVIDIA GPU", allow_module_level=True)

_CALLS, _ROUNDS = 10, 7


def _graph_of(call: Callable[[], object]) -> "torch.cuda.CUDAGraph":
    for _ in range(2):
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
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


def gpu_seconds(contenders: Mapping[str, Callable[[], object]], benchmark=None) -> dict[str, float]:
    """Each one's median time for a call, from replays of a CUDA graph. They take turns, so all meet the same clocks."""
    graphs = {name: _graph_of(call) for name, call in contenders.items()}
    rounds = [{name: _replay(graph) for name, graph in graphs.items()} for _ in range(_ROUNDS)]
    seconds = {name: statistics.median(times[name] for times in rounds) for name in graphs}
    if benchmark is not None:
        benchmark.extra_info.update(seconds)
        benchmark.pedantic(_replay, (graphs["rocroller"],), rounds=3)
    return seconds
