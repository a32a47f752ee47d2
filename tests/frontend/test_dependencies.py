"""Stale code never runs, and what a function does not read never makes it trace again."""

import builtins
import collections
import dataclasses
import functools
import math
import sys
import types

import numpy as np
import pytest

import rocroller as rr
from tests.frontend.tracing import assert_matches, emulated, evaluated, sample, traced

# Each has a function `f` whose result depends on VALUE, and then, after `---`, a statement that changes it to NEW.
PLACES = """
== global of a kernel in a class
S = VALUE
class Layers:
    @rr.kernel
    def scaled(self, x): return x * S
layers = Layers()
def f(x): return layers.scaled(x)
--- S = NEW
== global
S = VALUE
def f(x): return x * S
--- S = NEW
== cell
def make(s):
    def change(new): nonlocal s; s = new
    return (lambda x: x * s), change
f, change = make(VALUE)
--- change(NEW)
== attribute
options = types.SimpleNamespace(inner=types.SimpleNamespace(s=VALUE))
def f(x): return x * options.inner.s
--- options.inner.s = NEW
== holder
options = types.SimpleNamespace(s=VALUE)
def f(x): return x * options.s
--- options = types.SimpleNamespace(s=NEW)
== key
table = {"s": [0, VALUE]}
def f(x): return x * table["s"][-1]
--- table["s"][1] = NEW
== computed key
table = {"s": VALUE}
def f(x): return x * table["S".lower()] + table.get("t", 0)
--- table["s"] = NEW
== loop over a list
items = [(1, VALUE)]
def f(x): return [x * s for _, s in items][-1]
--- items.append((2, NEW))
== helper's global
S = VALUE
def helper(x): return x * S
def f(x): return (lambda: helper(x))()
--- S = NEW
== helper
def helper(x, s=VALUE): return x * s
def f(x): return helper(x)
--- def helper(x, s=NEW): return x * s
== recursion
S = VALUE
def helper(x, depth): return helper(x, depth - 1) if depth else x * (S + 0)
def f(x): return helper(x, 2)
--- S = NEW
== cycle
table = {"s": VALUE}; table["a"] = table["b"] = table["c"] = table["d"] = table
def f(x): return x * (table.get("a")["b"]["s"] + 0)
--- table["s"] = NEW
== other kernel
S = VALUE
helper = rr.kernel(lambda x: x * S)
def f(x): return helper(x)
--- S = NEW
== alias
options = types.SimpleNamespace(s=VALUE)
def helper(x, given): return x * given.s
def f(x): alias = options; return helper(x, alias)
--- options.s = NEW
== getattr
options = types.SimpleNamespace(s=VALUE)
def f(x): return x * getattr(options, "s")
--- options.s = NEW
== method
class Layer:
    def __call__(self, x): return self.apply(x)
    def apply(self, x): return x * self.s
layer = Layer(); layer.s = VALUE
def f(x): return layer(x)
--- layer.s = NEW
== bound method
@dataclasses.dataclass
class Layer:
    s: object
    def apply(self, x): return x * self.s
layer = Layer(VALUE); f = layer.apply
--- layer.s = NEW
== property of slots
class Options:
    __slots__ = ("hidden",)
    @property
    def s(self): return self.hidden
options = Options(); options.hidden = VALUE
def f(x): return x * options.s
--- options.hidden = NEW
== class
class Options: s = VALUE
def f(x): return x * Options.s
--- Options.s = NEW
== method's global
S = VALUE
class Layer:
    @staticmethod
    def apply(x): return x * S
def f(x): return Layer().apply(x)
--- S = NEW
== named tuple
options = collections.namedtuple("Options", "s t")(VALUE, 0)
def f(x): return x * options.s
--- options = options._replace(s=NEW)
== dict with attributes
class Options(dict): __getattr__ = dict.__getitem__
options = Options(s=VALUE)
def f(x): return x * options.s
--- options["s"] = NEW
== module
module = types.ModuleType("settings"); module.S = VALUE
def f(x): return x * module.S
--- module.S = NEW
== import
sys.modules["settings"].S = VALUE
def f(x):
    from settings import S
    return x * S
--- sys.modules["settings"].S = NEW
== partial
options = {"s": VALUE}
f = functools.partial(lambda x, given: x * given["s"], given=options)
--- options["s"] = NEW
== shadowed builtin
def f(x): return abs(x * VALUE)
--- def abs(y): return y / VALUE * NEW
== set while tracing
S = None
def f(x):
    global S
    S = VALUE if S is None else S
    return x * S
--- S = NEW
== common constants as keys
table = {None: {-1: {"": VALUE}}, 7: 0}
def f(x): return x * table[None][-1][""]
--- table[None][-1][""] = NEW
"""
PLACES_SINCE_3_15 = """\
== lazy import
sys.modules["settings"].S = VALUE
lazy import settings
def f(x): return x * settings.S
--- sys.modules["settings"].S = NEW
== lazy name
sys.modules["settings"].S = VALUE
lazy from settings import S
lazy import a_module_that_is_missing
def f(x): return x * S if x.ndim else a_module_that_is_missing
--- S = NEW
== lazy import beside a captured array, in a loop
lazy import settings
sys.modules["settings"].S, one = VALUE, np.float32([1])
def f(x):
    y = x * one
    for _ in rr.range(1): y *= settings.S
    return y
--- sys.modules["settings"].S = NEW
== frozendict
table = frozendict(s=[VALUE], t=0)
def f(x): return x * table["s"][0]
--- table["s"][0] = NEW
== whole frozendict
table = frozendict(s=[VALUE])
def f(x): return [x * s for s in [*items for items in table.values()]][0]
--- table["s"][0] = NEW
"""
PLACES += PLACES_SINCE_3_15 * (sys.version_info >= (3, 15))
CASES = {case.partition("\n")[0]: case.partition("\n")[2].split("--- ") for case in PLACES.split("\n== ")[1:]}


@pytest.fixture
def namespace(monkeypatch):
    monkeypatch.setitem(sys.modules, "settings", types.ModuleType("settings"))
    modules = (collections, dataclasses, functools, sys, types)
    return {module.__name__: module for module in modules} | {"rr": rr, "np": np, "__name__": __name__}


@pytest.mark.parametrize("name", CASES)
def test_a_changed_number_is_noticed(name, namespace):
    setup, change = CASES[name]
    exec(setup.replace("VALUE", "2"), namespace)
    unchanged = traced(namespace["f"], sample(3)).traced.unchanged
    assert unchanged()
    exec(change.replace("VALUE", "2").replace("NEW", "5"), namespace)
    assert not unchanged()


@pytest.mark.parametrize("name", CASES)
def test_a_captured_array_is_never_stale(name, namespace):
    setup, change = CASES[name]
    x, old, new = np.float32([1, 2]), np.float32([2, 3]), np.float32([5, 7])
    namespace |= {"VALUE": old, "NEW": new}
    exec(setup, namespace)
    kernel = rr.kernel(namespace["f"])
    assert_matches(kernel.reference(x), x * old)
    assert_matches(kernel(x), x * old)
    old[0] = 4
    assert_matches(kernel(x), x * old)
    exec(change, namespace)
    assert_matches(kernel(x), x * new)


@pytest.mark.parametrize(("old", "new"), [(1, 1.0), (1, True), (0.0, -0.0), ((1,), (True,)), (np.float32(1), 1.0)])
def test_equal_values_of_other_types_differ(old, new):
    scale = old
    unchanged = traced(lambda x: x * np.ravel(scale)[0], sample(3)).traced.unchanged
    scale = new
    assert not unchanged()


def test_what_is_not_read_or_is_equal_changes_nothing():
    options, table, log, count = types.SimpleNamespace(scale=2.5, step=0), {"a": math.nan, "step": 0}, [], [0]

    def f(x):
        log.append("traced")
        count[0] += 1
        return x * options.scale + table["a"]

    unchanged = traced(f, sample(3)).traced.unchanged
    traced(f, sample(4))
    options, table["step"], table["a"] = types.SimpleNamespace(scale=5 / 2, step=1), 1, float("nan")
    assert unchanged()


def test_a_captured_array_is_an_argument_in_every_way(run):
    weights, total = sample((3, 5)), np.zeros(5, np.float32)

    def f(x):
        for m in rr.grid(5, 2):
            total[m] += np.exp(weights.T[m]) @ x

    run(f, sample(3))
    assert_matches(total, np.exp(weights.T) @ sample(3))


@pytest.mark.skipif(sys.version_info < (3, 15), reason="there is no frozendict")
def test_a_frozendict_goes_in_and_comes_out_as_a_dict_does():
    frozendict, x = builtins.frozendict, np.float32([1, 2])
    kernel = rr.kernel(lambda given: frozendict(y=given["x"] * given["s"]))
    for run in (kernel, kernel.reference, kernel.compile(frozendict(x=x, s=1), target="gfx942")):
        for given in (frozendict(x=x, s=2), frozendict(x=x, s=3), frozendict(x=-x, s=4)):
            result = run(given)
            assert type(result) is frozendict
            assert_matches(result["y"], given["x"] * given["s"])


def test_a_constant_argument_is_watched_too():
    options = types.SimpleNamespace(scale=2, bias=np.float32([1, 2]))
    kernel, x = rr.kernel(lambda x, given: x * given.scale + given.bias), np.float32([1, 1])
    assert kernel(x, options).tolist() == [3, 4]
    options.scale, options.bias[0] = 3, 5
    assert kernel(x, options).tolist() == [8, 5]


@pytest.mark.parametrize(
    ("function", "same", "other"),
    [
        (lambda x, n: x * n + np.sqrt(n) * x.shape[0], (9, 7), None),
        (lambda x, n: x if x.shape[0] > 8 else -x, (3, 1), (9, 4)),
        (lambda x, n: x * int(n), (9, 4), (6, 5)),
        (lambda x, n: x * math.sqrt(n), (9, 4), (6, 5)),
        (lambda x, n: sum(x for _ in range(n)), (9, 4), (6, 5)),
        (lambda x, n: x.reshape(-1, n // 2).sum(0), (12, 8), None),
    ],
)
def test_python_specialises_on_only_what_it_needs(function, same, other):
    from rocroller.ir.expr import evaluate

    guards = traced(function, sample(6), 4).facts.guards

    def holds(size, n):
        values = traced(function, sample(size), n).facts.values
        return all(evaluate(condition, values) for condition in guards)

    assert holds(*same) and not (other and holds(*other))
    for way in evaluated, emulated:
        assert_matches(way(function, sample(same[0]), same[1]), function(sample(same[0]), same[1]))
