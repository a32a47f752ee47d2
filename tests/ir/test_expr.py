"""Expressions simplify as they are built. Python's integers judge their values and their bounds."""

import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from rocroller.ir import expr
from rocroller.ir.expr import Var
from rocroller.ir.facts import Facts
from rocroller.ir.host_functions import NAMESPACE

VARIABLES = Var("lane", 0, 63), Var("size", 0), Var("stride"), Var("step", 1, 9)
VALUES = st.fixed_dictionaries({v.key: st.integers(max(v.lo, -500), min(v.hi, 500)) for v in VARIABLES})
FUNCTIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (expr.minimum, min),
    (expr.maximum, max),
    (expr.xor, operator.xor),
    (expr.less, operator.lt),
    (expr.equal, operator.eq),
    (lambda a, b: expr.not_(expr.at_most(a, b)), operator.gt),
    (lambda a, b: expr.select(expr.less(a, 5), a, b), lambda a, b: a if a < 5 else b),
]
DIVISIONS = [(expr.floordiv, operator.floordiv), (expr.mod, operator.mod)]
DIVISORS = st.sampled_from([1, 2, 3, 4, 6, 8, 16, 64, -3, VARIABLES[-1]])
TREES = st.recursive(
    st.sampled_from([*VARIABLES, 0, 1, -1, 2, 4, 8, 24]),
    lambda trees: (
        st.tuples(st.sampled_from(FUNCTIONS), trees, trees) | st.tuples(st.sampled_from(DIVISIONS), trees, DIVISORS)
    ),
    max_leaves=10,
)
quick = settings(max_examples=400, derandomize=True, deadline=None, database=None)


def built(tree):
    return tree[0][0](*map(built, tree[1:])) if isinstance(tree, tuple) else tree


def computed(tree, values):
    if isinstance(tree, tuple):
        return tree[0][1](*(computed(part, values) for part in tree[1:]))
    return values[tree.key] if isinstance(tree, Var) else tree


@quick
@given(TREES, VALUES)
def test_an_expression_has_the_value_of_its_formula(tree, values):
    x, expected = built(tree), computed(tree, values)
    assert expr.evaluate(x, values) == expected
    assert expr.lowest(x) <= expected <= expr.highest(x)
    assert expr.substitute(x, {variable: values[variable.key] for variable in VARIABLES}) == expected
    writer, names = expr.SourceWriter(), NAMESPACE | values
    name = writer.name(x)
    exec("\n".join(writer.lines), names)
    assert eval(name, names) == expected


@quick
@given(TREES, VALUES)
def test_a_slope_is_what_each_step_adds(tree, values):
    x, size = built(tree), VARIABLES[1]
    if (slope := expr.slope(x, size)) is not None:
        step = computed(tree, values | {"size": values["size"] + 1}) - computed(tree, values)
        assert expr.evaluate(slope, values) == step


def test_an_address_falls_apart_into_digits():
    lane, size = VARIABLES[:2]
    assert (size * 64 + lane) // 64 == size
    assert (size * 64 + lane) % 64 == lane
    assert (lane + 1) * size - size == lane * size


def test_only_an_assumption_is_a_required_guard():
    facts, size = Facts({"size": 12}), VARIABLES[1]
    assert facts.holds(expr.zero(size % 4), "aligned")
    assert not facts.holds(expr.zero(size % 8), "more aligned")
    assert facts.prefers(expr.less(size, 100), "small")
    assert [guard.required for guard in facts.guards.values()] == [True, False, False]
