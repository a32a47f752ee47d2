"""A seeded slice of what `make hunt` tries."""

from random import Random

import pytest
from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st

from tests.generator.hunt import examine
from tests.generator.judging import Trial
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
