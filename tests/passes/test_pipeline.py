"""After every pass a program is well formed and means what NumPy does, so a wrong result names its pass."""

import pytest

from rocroller.amdgpu.targets import TARGETS as AMD
from rocroller.frontend import trees
from rocroller.ir.config import Config
from rocroller.ir.evaluate import evaluate
from rocroller.ir.verify import verify
from rocroller.nvptx.targets import TARGETS as NVIDIA
from rocroller.passes.context import Context
from rocroller.passes.pipeline import PIPELINE
from tests.frontend.tracing import traced
from tests.kernels.catalogue import CASES, assert_matches


@pytest.mark.parametrize("target", [AMD["gfx942"], *NVIDIA.values()], ids=repr)
@pytest.mark.parametrize("name", CASES)
def test_each_pass_keeps_the_meaning(name, target):
    case = CASES[name]
    program, facts, arguments, trace = traced(case.function, *case.args, **case.options)
    context, expected = Context(target, Config(**case.options), facts), case.expected()
    for step in PIPELINE:
        before, program = program, step(program, context)
        verify(program, facts.values, step.__name__)
        if step is PIPELINE[-1] or (program is not before and target.name == "sm_90"):
            arrays = evaluate(program, facts.values, arguments)
            try:
                assert_matches(trees.map_leaves(lambda buffer: arrays[buffer.name], trace.result), expected)  # noqa: B023
            except AssertionError as error:
                raise AssertionError(f"wrong after {step.__name__}") from error
