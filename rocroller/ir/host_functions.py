"""The functions that expressions may call, by name: how each is computed, and how it is spelled in Python."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from rocroller.ir.dtypes import BY_NAME
from rocroller.ir.loop_costs import best_product_tile, best_sharing, pairing_pays


def division_shift(divisor: int) -> int:
    return max(divisor - 1, 0).bit_length()


def division_multiplier(divisor: int, bits: int) -> int:
    """m such that n // divisor == (multiply_high(n, m) + n) >> division_shift(divisor), for n below 2**(bits - 1).

    Granlund and Montgomery, "Division by Invariant Integers using Multiplication"."""
    return (((1 << division_shift(divisor)) - divisor) << bits) // divisor + 1 if divisor > 0 else 0


def _on_arrays_too(scalar: Callable[..., Any], array: Callable[..., Any]) -> Callable[..., Any]:
    """Evaluators pass arrays of indices; on plain numbers the result stays a plain number."""
    return lambda *args: (array if np.ndarray in map(type, args) else scalar)(*args)


_FUNCTIONS: dict[str, tuple[Callable[..., Any], str]] = {
    # Integers and conditions
    "floordiv": (operator.floordiv, "({} // {})"),
    "mod": (operator.mod, "({} % {})"),
    "xor": (operator.xor, "({} ^ {})"),
    "min": (_on_arrays_too(min, np.minimum), "min({}, {})"),
    "max": (_on_arrays_too(max, np.maximum), "max({}, {})"),
    "select": (_on_arrays_too(lambda c, a, b: a if c else b, np.where), "({1} if {0} else {2})"),
    "negative": (lambda x: x < 0, "({} < 0)"),
    "zero": (lambda x: x == 0, "({} == 0)"),
    "not": (lambda x: x == 0, "(not {})"),
    "and": (lambda *conditions: functools.reduce(operator.and_, conditions), " and "),
    "division_multiplier": (division_multiplier, "division_multiplier({}, {})"),
    "division_shift": (division_shift, "division_shift({})"),
    "best_product_tile": (best_product_tile, f"best_product_tile({', '.join(['{}'] * 19)})"),
    "best_sharing": (best_sharing, f"best_sharing({', '.join(['{}'] * 15)})"),
    "pairing_pays": (pairing_pays, f"pairing_pays({', '.join(['{}'] * 14)})"),
    "clip": (lambda x, least, most: min(max(x, least), most), "min(max({}, {}), {})"),
    "bit_length": (lambda x: int(x).bit_length(), "int({}).bit_length()"),
    # Python's operators and conversions, on numbers of any type
    "add": (operator.add, "({} + {})"),
    "sub": (operator.sub, "({} - {})"),
    "mul": (operator.mul, "({} * {})"),
    "truediv": (operator.truediv, "({} / {})"),
    "floor_quotient": (operator.floordiv, "({} // {})"),
    "remainder": (operator.mod, "({} % {})"),
    "pow": (operator.pow, "pow({}, {})"),
    "neg": (operator.neg, "(-{})"),
    "pos": (operator.pos, "(+{})"),
    "invert": (operator.invert, "(~{})"),
    "and_": (operator.and_, "({} & {})"),
    "or_": (operator.or_, "({} | {})"),
    "xor_": (operator.xor, "({} ^ {})"),
    "lshift": (operator.lshift, "({} << {})"),
    "rshift": (operator.rshift, "({} >> {})"),
    "lt": (operator.lt, "({} < {})"),
    "le": (operator.le, "({} <= {})"),
    "gt": (operator.gt, "({} > {})"),
    "ge": (operator.ge, "({} >= {})"),
    "eq": (operator.eq, "({} == {})"),
    "ne": (operator.ne, "({} != {})"),
    "choose": (lambda c, a, b: a if c else b, "({1} if {0} else {2})"),
    "abs": (abs, "abs({})"),
    "int": (int, "int({})"),
    "float": (float, "float({})"),
    "bool": (bool, "bool({})"),
    "identical": (lambda a, b: repr(a) == repr(b), "(repr({}) == repr({}))"),  # tells 0.0 from -0.0; NaN is itself
}

NAMESPACE: dict[str, Any] = {
    "np": np,
    "inf": math.inf,
    "nan": math.nan,
    "division_multiplier": division_multiplier,
    "division_shift": division_shift,
    "best_product_tile": best_product_tile,
    "pairing_pays": pairing_pays,
    "best_sharing": best_sharing,
    **{f"as_{name}": dtype.type for name, dtype in BY_NAME.items()},
}


def function_named(name: str) -> Callable[..., Any]:
    """A function of the table, or "np." and the name of a ufunc or of a supported dtype."""
    if name in _FUNCTIONS:
        return _FUNCTIONS[name][0]
    prefix, _, attribute = name.partition(".")
    if prefix == "np" and attribute in BY_NAME:
        return BY_NAME[attribute].type
    if prefix == "np" and isinstance(ufunc := vars(np).get(attribute), np.ufunc):
        return ufunc
    raise KeyError(f"no host function is named {name!r}")


def spelling_of(name: str, arity: int) -> str:
    """A format string that takes the arguments' own spellings."""
    if name == "and":
        return "(" + _FUNCTIONS[name][1].join(["{}"] * arity) + ")"
    if name in _FUNCTIONS:
        return _FUNCTIONS[name][1]
    dtype = name.removeprefix("np.")
    return f"{'as_' + dtype if dtype in BY_NAME else name}({', '.join(['{}'] * arity)})"
