"""The pass picks each operation's accuracy from its uses, and spends few instructions where it may."""

from collections import Counter

import numpy as np
import pytest
import scipy.special

from rocroller.ir import dtypes, ops
from rocroller.ir.builder import Builder
from rocroller.ir.config import Config
from rocroller.ir.dtypes import float16, float32
from rocroller.ir.expr import Var, position
from rocroller.ir.facts import Facts
from rocroller.ir.nodes import Buffer, Program, Role, parameter, parameters_like
from rocroller.passes.context import Context
from rocroller.passes.expansions import expand_elementwise
from tests.passes.expansion_harness import BARE_TARGET, WorstHardware, is_primitive, samples, ulp_errors
from tests.passes.test_expansions_functions import assert_reduced_accuracy

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
(X,) = samples(float32)


class Sketch(Builder):
    """`sketch.exp(x)` applies the operation of that name. `add` is taken, so a sum is `plus`."""

    def __getattr__(self, name):
        return lambda *operands: self.apply(ops.ADD if name == "plus" else ops.TABLE[name], *operands)


def program_of(function, stored=float16, loaded=float32):
    sketch = Sketch()
    source, result = (
        Buffer.allocated(name, Role.RESULT, dtype, X.shape) for name, dtype in (("x", loaded), ("y", stored))
    )
    sketch.store(result, sketch.cast(function(sketch, sketch.load(source, X.shape, position(0))), stored), position(0))
    return Program("sketch", (source, result), sketch.region)


def expand(program, **options):
    return expand_elementwise(program, Context(BARE_TARGET, Config(**options), Facts({"n": 7})))


def instructions(program):
    """How often each elementwise operation is used, other than casts."""
    used, counts = set(), Counter()
    for node in reversed(nodes := list(program.body.walk())):
        if (
            node in used
            or not node.op.arity
            or any(node in region.yields for outer in nodes for region in outer.regions)
        ):
            assert is_primitive(node)
            used.update(node.args)
            counts[node.op.name] += node.op.reference is not None
    return +counts


def before_the_last_cast(program):
    machine = WorstHardware()
    load, *body, store = program.body.body
    machine.values[load] = X
    for node in body:
        machine.step(node)
    return machine.values[store.args[0].args[0]]


def gelu_by_tanh(s, x):
    inner = s.multiply(s.plus(x, s.multiply(s.power(x, 3), 0.044715)), 0.8)
    return s.multiply(s.multiply(x, 0.5), s.plus(s.tanh(inner), 1))


def gelu_by_erf(s, x):
    return s.multiply(s.multiply(x, 0.5), s.plus(1, s.erf(s.multiply(x, 0.5**0.5))))


@pytest.mark.parametrize(
    ("function", "judge", "most"),
    [
        (lambda s, x: s.exp(s.multiply(x, 0.125)), lambda x: np.exp(x / 8), 2),
        (lambda s, x: s.divide(1, s.plus(1, s.exp(s.negative(x)))), scipy.special.expit, 4),
        (lambda s, x: s.divide(x, s.plus(1, s.exp(s.minimum(x, 88)))), lambda x: x / (1 + np.exp(x.clip(max=88))), 9),
        (lambda s, x: s.plus(s.tanh(x), 1), lambda x: 2 * scipy.special.expit(2 * x), 4),
        (lambda s, x: s.rsqrt(s.plus(x, 2**-20)), lambda x: 1 / np.sqrt(x + 2**-20), 2),
        (lambda s, x: s.divide(x, s.sqrt(s.plus(x, 2**-20))), lambda x: x / np.sqrt(x + 2**-20), 3),
        (
            lambda s, x: s.divide(3, s.broadcast(s.view(s.sqrt(x), (), [9]), x.shape)),
            lambda x: np.full_like(x, 3 / x[9] ** 0.5),
            9,
        ),
        (lambda s, x: s.divide(x, 3), lambda x: x / 3, 1),
    ],
)
def test_values_stored_narrow_take_few_instructions(function, judge, most):
    program = expand(program_of(function))
    assert instructions(program).total() <= most
    exact = judge(X.astype(np.float64))
    normal = ~((abs(exact) < 2.0**-125) & (exact != 0))
    assert_reduced_accuracy(before_the_last_cast(program)[normal], exact[normal])


@pytest.mark.parametrize(
    ("function", "share", "most"),
    [
        (gelu_by_tanh, lambda x: scipy.special.expit(1.6 * (x + 0.044715 * x**3)), 9),
        (gelu_by_erf, scipy.special.ndtr, 14),
    ],
)
def test_gelu_is_short_and_keeps_its_negative_tail(function, share, most):
    program = expand(program_of(function))
    assert instructions(program).total() <= most
    exact = X * share(X.astype(np.float64))
    np.testing.assert_allclose(before_the_last_cast(program), exact, rtol=2**-16, atol=2**-16)
    tail = (X > -4) & (X < -2)
    np.testing.assert_allclose(before_the_last_cast(program)[tail], exact[tail], rtol=0.05)


def carried(s, x):
    return s.loop(Var("i", 0), 3, 1, [x], lambda value: [s.divide(value, x)])[0]


def carried_and_compared(s, x):
    return s.loop(Var("i", 0), 3, 1, [x, x], lambda a, b: [s.where(s.less(b, 0), a, x), s.divide(b, x)])[0]


def summed(s, x):
    combine = s.record([parameter(float32), parameter(float32)], lambda a, b: [s.plus(a, b)])
    return s.broadcast(s.reduce([s.divide(x, x)], (0,), combine, (0.0,))[0], x.shape)


def branched(s, x):
    regions = [s.record([], lambda: [s.divide(x, x)]), s.record([], lambda: [x])]
    return s.nest(ops.BRANCH, [s.constant(True, dtypes.bool_)], regions, parameters_like([x]))[0]


def repeated(s, x):
    never = s.constant(False, dtypes.bool_)
    body = s.record(parameters_like([x]), lambda value: [never, s.divide(value, x)])
    return s.nest(ops.WHILE, [never, x], [body], parameters_like([x]))[0]


def multiplied(s, factor, addend):
    return s.emit(ops.DOT, [factor, factor, addend], float32, addend.shape)


@pytest.mark.parametrize(
    "function", [carried, summed, branched, repeated, lambda s, x: multiplied(s, x, s.divide(x, x))]
)
def test_accuracy_follows_the_stored_type(function):
    assert "divide" not in instructions(expand(program_of(function, float16)))
    assert "divide" in instructions(expand(program_of(function, float32)))
    assert "divide" in instructions(expand(program_of(function, float16), math="exact"))
    assert "divide" not in instructions(expand(program_of(function, float32), math="fast"))


@pytest.mark.parametrize(
    "function",
    [
        carried_and_compared,
        lambda s, x: s.floor(s.divide(x, x)),
        lambda s, x: s.sin(s.divide(x, x)),
        lambda s, x: s.cast(s.divide(x, x), dtypes.int32),
        lambda s, x: multiplied(s, s.divide(x, x), x),
    ],
)
def test_conditions_integers_angles_and_factors_keep_full_accuracy(function):
    assert "divide" in instructions(expand(program_of(function, float16)))


def test_a_factor_that_is_rounded_first_needs_less():
    program = program_of(lambda s, x: multiplied(s, s.cast(s.divide(x, x), float16), x), float32)
    assert "divide" not in instructions(expand(program))


@pytest.mark.parametrize("combine", [np.add, np.subtract])
@pytest.mark.parametrize("order", [1, -1])
def test_a_product_that_only_feeds_a_sum_is_contracted(combine, order):
    program = program_of(lambda s, x: s.apply(ops.TABLE[combine.__name__], *[s.multiply(x, 3), 7][::order]))
    assert instructions(expand(program)) == {"fma": 1}
    assert instructions(expand(program, math="exact")) == {"multiply": 1, combine.__name__: 1}
    exact = combine(*[X.astype(np.longdouble) * 3, 7][::order])
    np.testing.assert_allclose(before_the_last_cast(expand(program)), exact.astype(np.float32), rtol=2**-23)


def test_a_product_with_another_use_is_rounded_once_for_both():
    def function(s, x):
        product = s.multiply(x, x)
        return s.subtract(s.positive(product), product)

    assert instructions(expand(program_of(function))) == {"multiply": 1, "subtract": 1}


@pytest.mark.parametrize(("divisor", "on_host"), [(Var("n"), True), (Var("loaded"), False)])
def test_the_host_inverts_a_divisor_that_it_knows(divisor, on_host):
    def function(s, x):
        return s.floor_divide(x, s.broadcast(s.number(divisor, x.dtype), x.shape))

    counts = instructions(expand(program_of(function, dtypes.int32, dtypes.int32)))
    assert ("native_reciprocal" not in counts) == on_host


def test_a_program_of_primitives_is_left_alone():
    program = program_of(lambda s, x: s.multiply(x, x))
    assert expand(program) is program


def test_softplus_takes_a_short_logarithm_and_keeps_its_accuracy():
    program = expand(program_of(lambda s, x: s.log1p(s.exp(s.negative(s.absolute(x)))), stored=float32))
    assert instructions(program).total() <= 30
    exact = np.log1p(np.exp(-abs(X.astype(np.longdouble))))
    machine, (load, *body, store) = WorstHardware(), program.body.body
    machine.values[load] = X
    for node in body:
        machine.step(node)
    assert ulp_errors(machine.values[store.args[0]], exact).max() <= 4
