"""On kernels that rocroller compiled, a finding points at the Python that caused it."""

import re

import numpy as np
import pytest

import rocroller as rr
from tests.emulator.foreign import TARGETS
from tests.emulator.mutation import our_subjects

pytestmark = pytest.mark.parametrize("target", TARGETS)


def at_line(source, cause):
    return rf"(?s)^{re.escape(__file__)}:\d+: kernel .* wave \d+, lane \d+, `.*` at .*{cause}.*\n +{re.escape(source)}$"


def test_a_race_between_programs_names_its_line_and_changes_nothing(target):
    @rr.kernel
    def shift(x):
        i = rr.program_id(0) * 64 + rr.arange(64)
        following = rr.load(x, i + 1)
        rr.store(x, i, following)

    x = np.arange(256, dtype=np.float32)
    with rr.device(f"emulator:{target}"):
        with pytest.raises(rr.KernelFault, match=at_line("rr.store(x, i, following)", "race on byte")):
            shift[4](x)
        np.testing.assert_array_equal(x, np.arange(256))
        shift[1](x)
    np.testing.assert_array_equal(x[:64], np.arange(1, 65))


def test_a_deadlock_names_its_loop(target):
    @rr.kernel
    def spin(flag):
        for _ in rr.while_(lambda: rr.atomic_add(flag, 0, 0) == 0):
            pass

    expected = at_line("for _ in rr.while_(lambda: rr.atomic_add(flag, 0, 0) == 0):", "deadlock")
    with rr.device(f"emulator:{target}"), pytest.raises(rr.KernelFault, match=expected):
        spin[1](np.zeros(1, np.int32))


def test_a_missing_wait_names_the_line_that_uses_the_value(target):
    (subject,) = our_subjects(target, ["saxpby"])
    mutant = next(each for each in subject.mutants if "vmcnt" in each.original.modifiers)
    with pytest.raises(rr.KernelFault, match=r"catalogue\.py:\d+: .* s_waitcnt vmcnt.*\n +return a \* x \+ b \* y$"):
        subject.launch._replace(code_object=subject.code_object(mutant)).run()


def test_our_kernels_also_run_under_firmware_that_does_not_preload(target):
    @rr.kernel
    def double(x, out):
        out[...] = 2 * x

    x, out = np.arange(300, dtype=np.float32), np.zeros(300, np.float32)
    compiled = double.compile(x, out, target=target)
    (launch,) = compiled.launches(x, out)
    rr.emulator.run(compiled.code_object, launch.kernel, launch.grid, launch.workgroup, launch.args, preload=False)
    np.testing.assert_array_equal(out, 2 * x)
