import os
import zlib

import pytest

from tests.frontend import tracing

_COMPILED_ONE_IN = dict.fromkeys(["test_on_tensors", "test_on_ragged_tiles", "test_on_whole_tiles"], 3)


@pytest.fixture(params=[tracing.evaluated, tracing.eagerly, tracing.emulated], ids=lambda way: way.__name__)
def run(request):
    """Calls a function as a kernel: its traced program on the IR's evaluator, eagerly, and compiled on the emulator."""
    return request.param


@pytest.fixture(params=[tracing.evaluated, tracing.eagerly], ids=lambda way: way.__name__)
def interpret(request):
    """The same without compiling, for the many cases that only the front end can get wrong."""
    return request.param


def pytest_collection_modifyitems(items):
    """Of the long tables, a fixed share is also compiled. ROCROLLER_EXHAUSTIVE=1 compiles them all."""

    def is_spared(item):
        share = _COMPILED_ONE_IN.get(getattr(item, "originalname", None), 1)
        return "[emulated-" in item.name and zlib.crc32(item.name.encode()) % share

    if os.environ.get("ROCROLLER_EXHAUSTIVE") != "1":
        items[:] = [item for item in items if not is_spared(item)]
