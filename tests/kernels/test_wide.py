"""The thirty kernels of the wide benchmark, against torch."""

import pytest

import rocroller as rr

pytest.importorskip("torch")
from benchmarks.wide import CASES


@pytest.mark.parametrize("name", CASES)
def test_a_published_kind_of_kernel_matches_torch(name):
    case = CASES[name]
    with rr.device("emulator:gfx942"):
        case.check(rr.kernel(case.ours), case.arguments("tiny", "cpu"))
