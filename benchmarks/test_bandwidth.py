"""Kernels that memory bounds, on an NVIDIA GPU, beside a copy, Triton and torch.compile.

Bytes are those of the arguments and the result, once each, however often a kernel reads them."""

import numpy as np
import pytest

import rocroller as rr
from benchmarks.gpu import gpu_seconds, torch
from benchmarks.peers import triton_streams

BYTES = 1 << 28  # of each large array: several times the L2 cache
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
CASES += [(kind, n) for kind in BY_ROWS for n in (17, 1000, 4096, 4097, 200_000)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["float32", "float16"])
@pytest.mark.parametrize(("kind", "n"), CASES)
def test_bandwidth(benchmark, kind, n, dtype):
    names, ours, theirs = (FLAT | BY_ROWS)[kind]
    shape = BYTES // dtype.itemsize // n, n
    arrays = {name: torch.randn(n if name == "w" else shape, device="cuda", dtype=dtype) for name in "xyw"}
    args, spare = [arrays[name] for name in names], torch.empty_like(arrays["x"])
    torch.compiler.reset()
    kernel, compiled = rr.kernel(ours), torch.compile(theirs, dynamic=False)
    result, exact = kernel(*args), theirs(*(x.double() for x in args))
    tolerance = exact.abs().max().item() * (1e-4 if dtype == torch.float32 else 2e-3)
    torch.testing.assert_close(result.double(), exact, rtol=0, atol=tolerance)
    del exact

    tritons = dict(enumerate(triton_streams.candidates(kind, *arrays.values())))
    contenders = {"rocroller": lambda: kernel(*args), "torch.compile": lambda: compiled(*args)}
    seconds = gpu_seconds(contenders | tritons | {"copy": lambda: spare.copy_(arrays["x"])}, benchmark)
    seconds["Triton"] = min(seconds.pop(place) for place in tritons)
    copying = 2 * spare.nbytes / seconds.pop("copy")
    shares = {name: sum(x.nbytes for x in (*args, result)) / time / copying for name, time in seconds.items()}
    listed = ", ".join(f"{name} {share:.0%}" for name, share in shares.items())
    print(f"\n{kind}, rows of {n}, {dtype}: {listed} of a copy's {copying / 1e12:.2f} TB/s")
    assert shares["rocroller"] >= max(LEAST_OF_COPY, LEAST_OF_PEERS * max(shares.values()))
