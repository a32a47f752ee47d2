"""Compiles a fused linear layer, runs it, checks it against NumPy, and shows the code."""

import os
import re
import time
from collections import Counter

import numpy as np

import rocroller as rr

SHOWN_LINES = 40


@rr.kernel
def linear(x, w, bias):
    return np.maximum(x @ w.T + bias, 0)


def hot_loop(assembly):
    """The instructions of the loop that has the most matrix instructions."""
    loops = re.findall(r"^(\S+):(?=(.*?s_cbranch\w+ \1\b))", assembly, re.S | re.M)
    body = max((body for _, body in loops), key=lambda body: body.count("v_mfma"))
    lines = [line.split(";")[0].split("//")[0].strip() for line in body.splitlines()]
    return [line for line in lines if line and not line.endswith(":")]


def main():
    rng = np.random.default_rng(0)
    x, w, bias = (rng.standard_normal(shape).astype(np.float16) for shape in ((512, 768), (384, 768), 384))
    result = linear(x, w, bias)
    np.testing.assert_allclose(result, linear.function(*(a.astype(np.float32) for a in (x, w, bias))), 1e-3, 1e-3)
    print(f"linear on {rr.asarray(bias).device} matches NumPy: {result.dtype}{list(result.shape)}")

    os.environ["ROCROLLER_CACHE_DIR"] = ""  # so that the time is that of a whole compile
    square = rr.spec((4096, 4096), np.float16)
    start = time.perf_counter()
    compiled = rr.kernel(linear.function).compile(square, square, rr.spec(4096, np.float16), target="gfx942")
    elapsed = time.perf_counter() - start

    (kernel,), loop = compiled.kernels, hot_loop(compiled.assembly)
    print(f"\nThe hot loop for 4096 x 4096 x 4096 on gfx942, {len(loop)} instructions:")
    print(*[f"    {line}" for line in [*loop[:SHOWN_LINES], "..."]], sep="\n")
    print(*[f"{count:6} {name}" for name, count in Counter(line.split()[0] for line in loop).most_common()], sep="\n")
    print(f"\nRegisters: {kernel.vgprs} vector and {kernel.sgprs} scalar. LDS: {kernel.lds_bytes:,} bytes.")
    print(f"Compiled from Python to machine code in {elapsed * 1e3:.0f} ms.")


if __name__ == "__main__":
    main()
