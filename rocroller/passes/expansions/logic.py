"""Booleans, and the operations that mean the same on every type."""

from __future__ import annotations

from rocroller.ir.dtypes import bool_
from rocroller.passes.expansions.values import Expansion, Value


def _same(x: Value) -> Value:
    return x


ON_ANY_TYPE: dict[str, Expansion] = {
    "positive": _same,
    "conjugate": _same,
    "square": lambda x: x * x,
    "logical_and": lambda x, y: x.astype(bool_) & y.astype(bool_),
    "logical_or": lambda x, y: x.astype(bool_) | y.astype(bool_),
    "logical_xor": lambda x, y: x.astype(bool_) ^ y.astype(bool_),
    "logical_not": lambda x: ~x.astype(bool_),
}
ON_WHOLE_NUMBERS: dict[str, Expansion] = {
    **ON_ANY_TYPE,
    **dict.fromkeys(("floor", "ceil", "trunc", "rint"), _same),
    **dict.fromkeys(("isnan", "isinf"), lambda x: x.site.number(False, bool_)),
    "isfinite": lambda x: x.site.number(True, bool_),
    "fma": lambda x, y, z: x * y + z,
}
ON_BOOLEANS: dict[str, Expansion] = {
    **ON_WHOLE_NUMBERS,
    **dict.fromkeys(("add", "maximum", "fmax"), lambda x, y: x | y),
    **dict.fromkeys(("multiply", "minimum", "fmin"), lambda x, y: x & y),
    "absolute": _same,
    "equal": lambda x, y: ~(x ^ y),
    "not_equal": lambda x, y: x ^ y,
    "less": lambda x, y: ~x & y,
    "less_equal": lambda x, y: ~x | y,
    "greater": lambda x, y: x & ~y,
    "greater_equal": lambda x, y: x | ~y,
    "where": lambda condition, x, y: (condition & x) | (~condition & y),
}
