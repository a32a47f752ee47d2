import pytest

from tests.frontend import tracing


@pytest.fixture(params=[tracing.evaluated, tracing.eagerly, tracing.emulated], ids=lambda way: way.__name__)
def run(request):
    """Calls a function as a kernel: its traced program on the IR's evaluator, eagerly, and compiled on the emulator."""
    return request.param


@pytest.fixture(params=[tracing.evaluated, tracing.eagerly], ids=lambda way: way.__name__)
def interpret(request):
    """The same without compiling, for the many cases that only the front end can get wrong."""
    return request.param
