"""Code that clang and Triton built gives NumPy's numbers, with no finding."""

import numpy as np
import pytest

from tests.emulator.expressions import disagreements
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


@pytest.mark.parametrize("flags", ["-O0", "-Os -mcode-object-version=4", "-mllvm -amdgpu-kernarg-preload-count=4"])
@pytest.mark.parametrize(
    ("name", "target"),
    [("transpose", "gfx90a"), ("histogram", "gfx942"), ("coordinates", "gfx950"), ("call", "gfx90a")],
)
def test_clangs_other_conventions(name, target, flags):
    launch = clang_launch(name, target, *flags.split())
    launch.run()
    launch.check()


@pytest.mark.parametrize("target", TARGETS)
def test_a_kernel_that_preloads_also_runs_under_firmware_that_does_not(target):
    launch = triton_launch("saxpby", target)
    launch.run(preload=False)
    launch.check()


@pytest.mark.parametrize("target", TARGETS[:2])
@pytest.mark.parametrize("name", ["relay", "last_arriver"])
def test_workgroups_of_different_batches_can_wait_for_each_other(name, target, monkeypatch):
    monkeypatch.setattr("rocroller.emulator.launch._WAVES_PER_BATCH", 8)
    launch = clang_launch(name, target, groups=9)
    launch.run()
    launch.check()


@np.errstate(all="ignore")
def test_a_kernel_that_flushes_denormals_still_divides_normal_numbers_exactly():
    launch = clang_launch("divide_float", "gfx942", "-cl-denorms-are-zero")
    launch.run()
    x, y, out = launch.args

    def flushed(values):
        return np.where(abs(values) < np.finfo(np.float32).tiny, values * 0, values)

    np.testing.assert_array_equal(flushed(out[:, 0]), flushed(flushed(x) / flushed(y)))


@pytest.mark.parametrize(("seed", "target"), list(enumerate(TARGETS * 3)))
def test_random_expressions_agree_with_the_cpu_bit_for_bit(seed, target):
    assert disagreements(seed, target) == []
