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


@pytest.mark.parametrize("name", ["embedding", "max_pool"])
def test_a_brief_kernel_waits_for_vector_memory_only_after_its_last_load(name):
    """The first has its index from the scalar cache. The second loads words that it does not use."""
    case = CASES[name]
    text = rr.kernel(case.ours).compile(*case.specs("small"), target="gfx942").assembly
    assert text.rindex("buffer_load") < text.index("vmcnt")
