"""Code that clang and Triton built gives NumPy's numbers, with no finding."""

import pytest

from tests.emulator.foreign import CLANG_CASES, TARGETS, TRITON_CASES, clang_launch, triton_launch


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", CLANG_CASES)
def test_clangs_kernels_agree_with_numpy(name, target):
    launch = clang_launch(name, target)
    launch.run()
    launch.check()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", TRITON_CASES)
def test_tritons_kernels_agree_with_numpy(name, target):
    launch = triton_launch(name, target)
    launch.run()
    launch.check()
