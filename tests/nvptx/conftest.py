import pytest

import rocroller as rr
from tests.runtime.standins.nvidia import NvidiaBoard


@pytest.fixture
def small_gpu(plug_in):
    """A stand-in sm_90 of two compute units, which small arrays fill many times over."""
    board = plug_in(NvidiaBoard)
    board.compute_units = 2
    with rr.device("cuda:0"):
        yield board
