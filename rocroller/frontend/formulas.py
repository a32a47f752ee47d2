"""Arithmetic that stays in expressions: on numbers that the host knows, and on indices and their conditions.

An index that is an expression over positions makes a plain access, which vectorises, rather than a gather."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rocroller.frontend import sizes, values
from rocroller.frontend.promotion import WEAK_DTYPES, supported
from rocroller.frontend.state import current
from rocroller.frontend.tensor import Number, Tensor
from rocroller.ir import dtypes, expr, ops
from rocroller.ir.dtypes import DType
from rocroller.ir.expr import Expr, Index
from rocroller.ir.limits import is_deep
from rocroller.ir.nodes import Node

_Rule = Callable[..., "Index | None"]  # None: not for these operands


def _is_small(x: Index, limit: int) -> bool:
    return isinstance(x, int) and 0 <= x <= limit


def _low_bits(x: Index, mask: Index) -> Index | None:
    return x % (mask + 1) if isinstance(mask, int) and mask >= 0 and not mask & (mask + 1) else None


def _truth(x: Index) -> Index:
    return x if expr.lowest(x) >= 0 and expr.highest(x) <= 1 else expr.not_(expr.zero(x))


def _dividing(rule: _Rule) -> _Rule:
    """A divisor that may be zero on the device is left to NumPy's rule for that."""
    return lambda a, b: rule(a, b) if (sizes.is_host(a) and sizes.is_host(b)) or sizes.surely(b - 1) else None


_ARITHMETIC: dict[np.ufunc, _Rule] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.negative: operator.neg,
    np.positive: lambda x: x,
    np.absolute: lambda x: expr.maximum(x, -x),
    np.square: lambda x: x * x,
    np.floor_divide: _dividing(expr.floordiv),
    np.remainder: _dividing(expr.mod),
    np.minimum: expr.minimum,
    np.maximum: expr.maximum,
    np.bitwise_xor: expr.xor,
    np.bitwise_and: lambda a, b: _low_bits(b, a) if isinstance(b, Expr) else _low_bits(a, b),
    np.left_shift: lambda x, count: x * (1 << count) if _is_small(count, 62) else None,
    np.right_shift: lambda x, count: x // (1 << count) if _is_small(count, 62) else None,
    np.power: lambda x, count: expr.product([x] * count) if _is_small(count, 4) else None,
}
_CONDITIONS: dict[np.ufunc, _Rule] = {
    np.less: expr.less,
    np.less_equal: expr.at_most,
    np.greater: lambda a, b: expr.less(b, a),
    np.greater_equal: lambda a, b: expr.at_most(b, a),
    np.equal: expr.equal,
    np.not_equal: lambda a, b: expr.not_(expr.equal(a, b)),
    np.logical_and: lambda a, b: expr.all_of([_truth(a), _truth(b)]),
    np.logical_or: lambda a, b: expr.any_of([_truth(a), _truth(b)]),
    np.logical_xor: lambda a, b: expr.not_(expr.equal(_truth(a), _truth(b))),
    np.logical_not: lambda x: expr.not_(_truth(x)),
}
ON_BOOLS: dict[np.ufunc, np.ufunc] = {
    **dict.fromkeys((np.bitwise_and, np.multiply, np.minimum, np.fmin), np.logical_and),
    **dict.fromkeys((np.bitwise_or, np.add, np.maximum, np.fmax), np.logical_or),
    np.bitwise_xor: np.logical_xor,
    np.invert: np.logical_not,
}
_PYTHON_COUNTS_BOOLS = frozenset({"add", "sub", "mul", "neg", "pos"})


def is_index(x: Tensor) -> bool:
    """Whether the tensor is an expression that never wraps."""
    return x.cell.formula is not None and (x.dtype == dtypes.bool_ or (x.weak and x.dtype == dtypes.int64))


def are_on_host(operands: Sequence[Tensor]) -> bool:
    return all(isinstance(x, Number) and x.on_host for x in operands)


def combine(rule: _Rule, operands: Sequence[Tensor], dtype: DType) -> Any:
    """A rule's result on tensors that are all indices, broadcast together. None if the rule declines."""
    dims = sizes.broadcast_dims([x.dims for x in operands])
    formulas = [values.formula_of(x, None if x.dims == dims else sizes.stretching(x.dims, dims)) for x in operands]
    result = rule(*[f if isinstance(f, Expr) else int(f) for f in formulas])
    if result is None:
        return None
    weak = all(x.weak for x in operands)
    if not all(isinstance(x, Number) for x in operands):
        return values.from_formula(result, dims, dtype, weak)
    if isinstance(result, Expr):
        return values.number(result, dtype, weak)
    return bool(result) if dtype == dtypes.bool_ else result


def on_indices(ufunc: np.ufunc, python_name: str, operands: Sequence[Tensor]) -> Any:
    """The result as an expression, or None."""
    if not all(map(is_index, operands)) or any(is_deep(x.cell.formula) for x in operands):
        return None
    if all(x.dtype == dtypes.bool_ for x in operands):
        are_pythons = all(isinstance(x, Number) and x.weak for x in operands)
        if python_name == "invert" and are_pythons and are_on_host(operands):
            return None
        if not (are_pythons and python_name in _PYTHON_COUNTS_BOOLS):
            ufunc = ON_BOOLS.get(ufunc, ufunc)
            if ufunc not in _CONDITIONS:
                return None
    if ufunc in _CONDITIONS:
        return combine(_CONDITIONS[ufunc], operands, dtypes.bool_)
    if ufunc in _ARITHMETIC and all(x.weak for x in operands):
        return combine(_ARITHMETIC[ufunc], operands, dtypes.int64)
    return None


def host_value(x: Tensor) -> Any:
    """An expression whose value on the host has the number's own type."""
    formula = x.cell.formula
    if not x.weak and not isinstance(formula, Expr):
        return expr.call(f"np.{x.dtype.name}", formula)
    if x.dtype == dtypes.bool_ and x.weak:
        return expr.call("bool", formula, lo=0, hi=1)
    return formula


def host_call(function: str, *arguments: Any) -> Any:
    """A number that the host computes at each call. It has the type that it has in this one."""
    formula = expr.call(function, *arguments)
    if not isinstance(formula, Expr):
        return formula
    example = current().facts.example(formula)
    weak = type(example) in WEAK_DTYPES
    if is_deep(formula):
        constant = example if weak else expr.call(f"np.{example.dtype.name}", example.item())
        sizes.decide(expr.call("identical", formula, constant, lo=0, hi=1), f"a long calculation gives {example}")
        return example
    dtype = WEAK_DTYPES[type(example)] if weak else supported(np.asarray(example).dtype)
    if dtype == dtypes.bool_:
        formula = expr.call(function, *arguments, lo=0, hi=1)
    return values.number(formula, dtype, weak)


def on_host(ufunc: np.ufunc, python_name: str, operands: Sequence[Tensor]) -> Any:
    if python_name == "pow" and all(x.weak and x.dtype != dtypes.float64 for x in operands):
        sizes.decide(expr.negative(operands[1].cell.formula), "the sign of an exponent, which sets its power's type")
    return host_call(python_name or f"np.{ufunc.__name__}", *map(host_value, operands))


_SEEN_THROUGH: dict[ops.Op, _Rule] = {
    **{ops.TABLE[ufunc.__name__]: rule for ufunc, rule in _CONDITIONS.items()},
    ops.ADD: operator.add,
    ops.SUBTRACT: operator.sub,
    ops.MULTIPLY: operator.mul,
    ops.CAST: lambda x: x,
}
_ON_CONDITIONS: dict[ops.Op, _Rule] = {
    ops.AND: _CONDITIONS[np.logical_and],
    ops.OR: _CONDITIONS[np.logical_or],
    ops.INVERT: _CONDITIONS[np.logical_not],
}
_WIDE = (dtypes.bool_, dtypes.int32, dtypes.int64)


def _is_formula(node: Node, budget: int = 8) -> bool:
    if node.dtype not in _WIDE or not budget:
        return False
    if not node.shape or node.op in (ops.CONSTANT, ops.NUMBER):
        return True
    if node.op is ops.CAST and node.dtype.itemsize < node.args[0].dtype.itemsize:
        return False
    is_known = node.op in _SEEN_THROUGH or (node.op in _ON_CONDITIONS and node.dtype == dtypes.bool_)
    return (is_known or node.op is ops.VIEW) and all(_is_formula(x, budget - 1) for x in node.args)


def _as_formula(node: Node) -> Any:
    if node.op in (ops.CONSTANT, ops.NUMBER):
        value = node.attrs["value"]
        if not isinstance(value, Expr):
            return int(value)
        return values.index_of(values.number(value, node.dtype, weak=False)) if sizes.is_host(value) else value
    if not node.shape:
        return (
            _truth(values.bound(current().cast(node, dtypes.int32)))
            if node.dtype == dtypes.bool_
            else values.bound(node)
        )
    operands = [_as_formula(arg) for arg in node.args]
    if node.op is ops.VIEW:
        return values.moved(operands[0], node.attrs["index"])
    return (_SEEN_THROUGH | _ON_CONDITIONS)[node.op](*operands)


def as_formula(x: Tensor) -> Index | None:
    """An integer or bool tensor as an expression over positions, if it is simple arithmetic on those and scalars."""
    if not x.dims:
        formula = values.index_of(x)
        return _truth(formula) if x.dtype == dtypes.bool_ else formula
    cell = x.cell
    if cell.formula is not None:
        result: Index = values.formula_of(x)
    elif cell.node is not None and (cell.tiled or cell.scope is current().scope) and _is_formula(cell.node):
        if not cell.tiled and any(not node.shape for node in _ancestors(cell.node)):
            return None  # outside a grid a device scalar is better left as data, which the host need not wait for
        result = values.moved(_as_formula(cell.node), x.coordinates)
    else:
        return None
    return result


def _ancestors(node: Node) -> list[Node]:
    return [node, *(each for arg in node.args if node.shape for each in _ancestors(arg))]
