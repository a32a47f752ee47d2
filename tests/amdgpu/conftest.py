import pytest

from tests.amdgpu.lane_programs import for_llvm
from tests.judges.llvm import assert_llvm_agrees_on_all


@pytest.fixture(scope="module")
def checked():
    """Checks a program against NumPy now, and has LLVM judge them all at the end."""
    code_objects = []

    def check(lanes, **options):
        code_objects.append(lanes.check(**options))
        return code_objects[-1]

    yield check
    assert_llvm_agrees_on_all(map(for_llvm, code_objects))
