"""Kernels that memory bounds, on an NVIDIA GPU, beside a copy, Triton and torch.compile.

The copy moves as many bytes as the arguments and the result have, however often a kernel reads them."""

import statistics
from functools import partial
from random import Random

import numpy as np
import pytest

import rocroller as rr
from benchmarks.gpu import torch
from benchmarks.peers import triton_streams
from benchmarks.races import random, run_races, speeds

BYTES = 1 << 28  # of each large array: several times the L2 cache
WHOLE_COPY = 1 << 16  # bytes: a copy of an odd length is a third slower
LEAST_OF_COPY, LEAST_OF_PEERS = 0.9, 0.98  # two runs of one kernel differ by up to 2%
functional = torch.nn.functional


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def layer_norm(x, w):
    return (x - x.mean(-1, keepdims=True)) * rr.rsqrt(x.var(-1, keepdims=True) + 1e-5) * w


def rms_norm(x, y, w):
    h = x + y
    return h * rr.rsqrt((h * h).mean(-1, keepdims=True) + 1e-5) * w


FLAT = {  # the arguments that each takes, our function and torch's
    "saxpby": ("xy", lambda x, y: 2.0 * x + 3.0 * y, lambda x, y: 2.0 * x + 3.0 * y),
    "gelu": ("x", lambda x: 0.5 * x * (1 + rr.erf(x * 0.70710678)), lambda x: functional.gelu(x)),
    "whole sum": ("x", lambda x: x.sum(), lambda x: x.sum()),
}
BY_ROWS = {
    "softmax": ("x", softmax, lambda x: x.softmax(-1)),
    "layer norm": ("xw", layer_norm, lambda x, w: functional.layer_norm(x, w.shape, w)),
    "rms norm": ("xyw", rms_norm, lambda x, y, w: functional.rms_norm(x + y, w.shape, w, 1e-5)),
    "transpose": ("x", lambda x: x.T.copy(), lambda x: x.T.contiguous()),
    "row sums": ("x", lambda x: x.sum(1), lambda x: x.sum(1)),
    "column sums": ("x", lambda x: x.sum(0), lambda x: x.sum(0)),
}
CASES = [(kind, n) for kind in FLAT for n in (4096, 4097)]
CASES += [(kind, n) for kind in BY_ROWS for n in (17, 1000, 4096, 4097, 50_257, 200_000)]


def random_cases(count):
    chance = Random(2027)
    return [(kind, round(2 ** chance.uniform(1, 18))) for kind in BY_ROWS for _ in range(count)]


def stream(kind, n, dtype, with_peers=True):
    names, ours, theirs = (FLAT | BY_ROWS)[kind]
    count = BYTES // dtype.itemsize
    x, y = (random(count, dtype=dtype, seed=seed)[: count // n * n].view(-1, n) for seed in range(2))
    arrays = {"x": x, "y": y, "w": random(n, dtype=dtype)}
    args = [arrays[name] for name in names]
    torch.compiler.reset()
    kernel = rr.kernel(ours)
    result, exact = kernel(*args), theirs(*(x.double() for x in args))
    tolerance = exact.abs().max().item() * (1e-4 if dtype == torch.float32 else 2e-3)
    half = sum(x.nbytes for x in (*args, result)) // 2 // WHOLE_COPY * WHOLE_COPY
    source, spare = (random(BYTES, seed=seed).view(torch.uint8)[:half] for seed in (2, 3))
    contenders = {"rocroller": partial(kernel, *args)}
    if with_peers:
        contenders["torch.compile"] = partial(torch.compile(theirs, dynamic=False), *args)
        contenders |= {f"Triton:{n}": call for n, call in enumerate(triton_streams.candidates(kind, *arrays.values()))}
    for name, call in contenders.items():
        assert (call() - exact).abs_().max().item() <= tolerance, name
    del exact
    torch.cuda.empty_cache()  # of the check's float64 arrays, since all the races share the GPU
    return contenders | {"copy": partial(spare.copy_, source)}


def races_of(cases, **options):
    return {
        f"{kind} of {n} {dtype}": partial(stream, kind, n, getattr(torch, dtype), **options)
        for kind, n in cases
        for dtype in ("float32", "float16")
    }


RACES, RANDOMS = races_of(CASES), races_of(random_cases(12), with_peers=False)


@pytest.fixture(scope="module")
def outcomes():
    return run_races(RANDOMS | RACES, memory=9 << 30)


@pytest.mark.parametrize("name", RACES)
def test_bandwidth(outcomes, name):
    ratios = speeds(outcomes, name)
    assert ratios.pop("copy") >= LEAST_OF_COPY
    assert min(ratios.values()) >= LEAST_OF_PEERS


@pytest.mark.parametrize("kind", BY_ROWS)
def test_rows_of_random_lengths_together(outcomes, kind):
    shares = [speeds(outcomes, name)["copy"] for name in RANDOMS if name.startswith(kind)]
    mean = statistics.geometric_mean(shares)
    print(f"\n{kind} of random lengths: {mean:.2f}x copy in geometric mean, and {min(shares):.2f}x at least")
    assert mean >= LEAST_OF_COPY
