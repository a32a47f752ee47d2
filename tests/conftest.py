"""The `device` fixture, and the judges of all the code that the tests compile."""

import os

import pytest

from rocroller.compiler import lowering
from rocroller.ir.errors import DeviceError
from rocroller.runtime import devices, reports
from tests.judges.docket import Docket
from tests.runtime.standins.fixtures import board, gpu, plug_in  # noqa: F401

_DEVICES = {**{name: f"emulator:{name}" for name in devices.AMD_ARCHITECTURES}, "cuda": "cuda:0"}


def pytest_addoption(parser):
    parser.addoption("--no-judges", action="store_true", help="do not have LLVM and ptxas check what is compiled")


def pytest_configure():
    os.environ.setdefault("ROCROLLER_VERIFY", "1")
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Triton warns that its default will change
    os.environ["ROCROLLER_CACHE_DIR"] = ""  # every kernel is compiled, so every kernel is judged


@pytest.fixture(params=_DEVICES.values(), ids=_DEVICES.keys())
def device(request):
    """Runs the test on each AMD target's emulator, and on an NVIDIA GPU if there is one. Gives the device's name."""
    try:
        devices.named(request.param)
    except DeviceError as error:
        pytest.skip(str(error))
    with devices.device(request.param):
        yield request.param


@pytest.fixture(autouse=True)
def _no_report_is_left_over():
    yield
    reports.deliver()


@pytest.fixture(scope="module", autouse=True)
def _judged(request):
    """A module's kernels are judged together when its last test ends, since starting LLVM costs the most."""
    docket, lower = Docket(lowering.lower), lowering.lower
    if not request.config.getoption("--no-judges"):
        lowering.lower = docket.lower
    yield
    lowering.lower = lower
    docket.judge()
