"""A seeded slice of what `make hunt` tries."""

from random import Random

import pytest
from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st

from tests.generator.arguments import Argument
from tests.generator.hunt import examine
from tests.generator.judging import Trial
from tests.generator.programs import Program
from tests.generator.writing import generate


@pytest.mark.parametrize("seed", range(15))
def test_a_seeded_program_matches_numpy(seed):
    program, expected = generate(Random(seed))
    print(program)
    examine(Trial(program, expected), seed)


@settings(max_examples=8, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.randoms(use_true_random=False), st.integers(0, 59))
def test_a_program_of_hypothesis_matches_numpy(random, turn):
    program, expected = generate(random)
    note(program)
    examine(Trial(program, expected), turn)


def test_other_sizes_never_make_an_array_huge():
    cube = Program(("return M",), (Argument("a0", (3, 3, 3), "float32"),), dict.fromkeys("MNK", 3), None, {}, 0)
    sides = {cube.varied(Random(seed)).arguments[0].shape[0] for seed in range(300)}
    assert len(sides) > 3 and max(sides) < 128
