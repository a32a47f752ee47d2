import pytest

from rocroller.ir import dtypes, ops
from rocroller.ir.builder import Builder
from rocroller.ir.errors import CompilerBug
from rocroller.ir.expr import Var
from rocroller.ir.nodes import Node, Program
from rocroller.ir.verify import verify


def escaping_value(b):
    inner = []
    b.loop(Var("i", 0), 3, 1, [], lambda: inner.append(b.constant(1, dtypes.int32)) or [])
    b.apply(ops.NEGATIVE, inner[0])


FAULTS = {
    "not defined there": escaping_value,
    "nothing binds": lambda b: b.number(Var("unknown"), dtypes.int32),
    "wrong types": lambda b: b.apply(ops.ADD, b.constant(1, dtypes.int32), b.constant(1, dtypes.float32)),
    "or shapes": lambda b: b.apply(ops.ADD, b.constant(1, dtypes.int32, (2,)), b.constant(1, dtypes.int32, (3,))),
    "defined twice": lambda b: b.add(b.constant(1, dtypes.int32)),
    "needs the attributes": lambda b: b.add(Node(ops.CONSTANT)),
}


@pytest.mark.parametrize("problem", FAULTS)
def test_a_malformed_program_is_refused(problem):
    builder = Builder()
    FAULTS[problem](builder)
    with pytest.raises(CompilerBug, match=problem):
        verify(Program("faulty", (), builder.region), [])
