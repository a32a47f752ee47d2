"""Thirty kernels beside Triton's under the AMD cycle model. Every figure is modelled: none comes from a GPU.

`WIDE=pool,sort` keeps the kernels with such names."""

import statistics

import pytest

import rocroller as rr

pytest.importorskip("torch")
pytest.importorskip("triton")
import torch

from benchmarks.peers.wide import PEERS
from benchmarks.peers.wide.launching import Emulating, modelled_cycles
from benchmarks.wide import chosen_cases
from benchmarks.wide.bounds import least_cycles

LEAST_RATIO, LEAST_MEAN = 0.9, 1.2
every_target = pytest.mark.parametrize("target", ["gfx942", "gfx950"])


@every_target
@pytest.mark.parametrize("case", chosen_cases(), ids=lambda case: case.name)
def test_every_choice_of_tritons_is_right(case, target):
    function, choices = PEERS[case.name]
    for choice in choices:

        def on_emulator(*args, choice=choice):
            results = function(Emulating(target), *(x.numpy() for x in args), *choice)
            several = results if isinstance(results, tuple) else (results,)
            return tuple(None if x is None else torch.from_numpy(x) for x in several)

        case.check(on_emulator, case.arguments("tiny", "cpu"))


@every_target
def test_thirty_kernels(target):
    print(f"\n{target}, modelled: our cycles, Triton's, our speed over Triton's, our cycles over the bound")
    ratios = {}
    for size in ("large", "small"):
        for case in chosen_cases():
            args = case.for_model(size)
            ours = rr.profile(rr.kernel(case.ours), *args, target=target).cycles
            tritons, least = min(modelled_cycles(case.name, target, args).values()), least_cycles(case, size, target)
            ratios[size, case.name] = tritons / ours
            print(f"{size} {case.name:22}{ours:9}{tritons:9}{tritons / ours:6.2f}{ours / least:8.2f}", flush=True)
    mean, slow = statistics.geometric_mean(ratios.values()), [key for key in ratios if ratios[key] < LEAST_RATIO]
    print(f"{mean:.2f}x in geometric mean over {len(ratios)} cases, of which {len(slow)} are under {LEAST_RATIO}x")
    assert not slow and mean >= LEAST_MEAN
