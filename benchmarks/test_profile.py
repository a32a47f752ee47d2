"""How long a profile of an 8192³ product takes, for our kernel and for Triton's."""

from functools import partial

import numpy as np
import pytest

import rocroller as rr
from rocroller.emulator import Blank
from rocroller.emulator.program import load
from tests.emulator.foreign import TARGETS, triton_kernel

SIZE = 8192
MOST_SECONDS = 10


def _time_with_its_page(benchmark, profile):
    def report_and_page():
        report = profile()
        report.html()
        return report

    report = benchmark.pedantic(report_and_page, setup=load.cache_clear, rounds=2)
    benchmark.extra_info.update(modelled_cycles=report.cycles, modelled_matrix_utilization=report.matrix_utilization)
    print(f"\n{benchmark.stats['max']:.1f} s for {report!r}")
    assert report.traffic.memory >= 3 * 2 * SIZE**2
    assert benchmark.stats["max"] < MOST_SECONDS


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("given", ["specs", "arrays"])
def test_our_product_is_compiled_and_profiled_in_seconds(benchmark, given, target, monkeypatch):
    monkeypatch.setenv("ROCROLLER_CACHE_DIR", "")
    make = rr.spec if given == "specs" else np.ones
    a, b = (make((SIZE, SIZE), rr.float16) for _ in range(2))
    kernel = partial(rr.kernel, lambda a, b: a @ b.T, tile=(256, 256, 64))  # whole tiles, whose bytes are known exactly
    _time_with_its_page(benchmark, lambda: rr.profile(kernel(), a, b, target=target))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("tile", [128, 256])
def test_tritons_product_is_profiled_in_seconds(benchmark, tile, target):
    compiled = triton_kernel(f"gemm{tile}", target)
    args = [*[Blank(2 * SIZE**2)] * 3, *[np.int32(SIZE)] * 6, None, None]
    about = compiled.metadata
    launch = compiled.asm["hsaco"], about.name, (SIZE // tile) ** 2, 64 * about.num_warps, args, about.shared
    _time_with_its_page(benchmark, lambda: rr.emulator.profile(*launch))
