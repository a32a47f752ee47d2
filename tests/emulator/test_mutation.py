"""A seeded sample of what `python -m tests.emulator.mutation` does in full."""

import random

import pytest

from tests.emulator.foreign import TARGETS
from tests.emulator.mutation import COMPILERS, Verdict

_KERNELS = {
    "clang": ["transpose", "total", "wave_scan", "product"],
    "triton": ["softmax", "gemm128"],
    "ours": ["linear", "softmax", "argmax"],
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_mutant_is_caught_if_and_only_if_the_launch_needs_what_it_lacks(compiler, target):
    chooser, caught = random.Random(target), 0
    for subject in COMPILERS[compiler](target, _KERNELS[compiler]):
        for mutant, verdict in subject.verdicts(chooser.sample(subject.mutants, min(6, len(subject.mutants)))).items():
            assert verdict is not Verdict.UNEXPLAINED, subject.describe(mutant)
            caught += verdict is Verdict.CAUGHT
            if verdict is Verdict.CAUGHT and mutant.original.row.name != "s_nop":
                assert subject.objection(mutant), subject.describe(mutant)
    assert caught >= 4 * len(_KERNELS[compiler])


@pytest.mark.parametrize("target", TARGETS[:2])
def test_every_step_of_a_handover_between_workgroups_is_needed(target):
    (subject,) = COMPILERS["clang"](target, ["last_arriver"])
    assert [subject.describe(mutant) for mutant in subject.mutants if not subject.is_caught(mutant)] == []
