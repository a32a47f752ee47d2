"""Fixtures that put a stand-in GPU behind the real Python bindings of HIP or CUDA."""

import ctypes
import functools

import pytest

import rocroller as rr
from rocroller.runtime import devices, reports
from tests.runtime.standins.amd import AmdBoard
from tests.runtime.standins.nvidia import NvidiaBoard

BOARDS = {"amd": AmdBoard, "nvidia": NvidiaBoard}
_BINDINGS = {AmdBoard: "hip", NvidiaBoard: "cuda.bindings.driver"}


@functools.cache
def _has_real_driver(kind):
    try:
        return bool(ctypes.CDLL(kind.file_name))
    except OSError:
        return False


@pytest.fixture
def plug_in(monkeypatch):
    """Gives a function that makes a board of some kind the machine's only one."""
    boards = []

    def plug(kind, **options):
        pytest.importorskip(_BINDINGS[kind])
        if any(map(_has_real_driver, BOARDS.values())):
            pytest.skip("a real driver is installed")
        kind.library()
        boards.append(kind(**options))
        kind.plugged_in = boards[-1]
        return boards[-1]

    monkeypatch.setattr(devices, "_gpus", {})
    monkeypatch.setattr(devices, "_first_gpu", [])
    monkeypatch.delenv("ROCROLLER_DEVICE", raising=False)
    yield plug
    for board in boards:
        type(board).plugged_in = None
        reports.forget()
        for crash in board.crashes:
            raise crash


@pytest.fixture(params=BOARDS)
def board(request, plug_in):
    """One stand-in GPU of each vendor."""
    return plug_in(BOARDS[request.param])


@pytest.fixture(params=[*BOARDS, "cuda"])
def gpu(request):
    """The name of the default device: each stand-in, then a real NVIDIA GPU if there is one."""
    if request.param in BOARDS:
        return f"{request.getfixturevalue('plug_in')(BOARDS[request.param]).vendor}:0"
    try:
        return devices.named("cuda:0").name
    except rr.DeviceError as error:
        pytest.skip(str(error))
