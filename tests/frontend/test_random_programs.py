"""Seeded random programs give NumPy's results exactly. ROCROLLER_SEEDS=start:stop runs other seeds."""

import os

import numpy as np
import pytest

import rocroller as rr
from tests.frontend import random_programs
from tests.frontend.tracing import evaluated

SEEDS = range(*map(int, os.environ.get("ROCROLLER_SEEDS", "0:9").split(":")))
TARGETS = "gfx90a", "gfx942", "gfx950"


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("generate", [random_programs.on_arrays, random_programs.on_tiles], ids=["arrays", "tiles"])
def test_a_random_program_matches_numpy(generate, seed):
    program = generate(seed)
    print(program.source, program.layouts, sep="\n")

    def outcome(function):
        arguments = program.arguments()
        return [np.asarray(x) for x in (*(function(*arguments) or ()), *arguments)]

    kernel, expected = rr.kernel(program.function(rr)), outcome(program.function(random_programs.PLAIN_PYTHON))
    ways = {"traced": lambda *args: evaluated(kernel, *args), "eager": kernel.reference, "compiled": kernel}
    with rr.device(f"emulator:{TARGETS[seed % 3]}"):
        for name, way in ways.items():
            for ours, theirs in zip(outcome(way), expected, strict=True):
                np.testing.assert_array_equal(ours, theirs, name, strict=True)
