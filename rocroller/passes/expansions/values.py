"""The notation of expansions: values with operators, whose operations become primitives as they are applied."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rocroller.ir import dtypes, ops
from rocroller.ir.builder import Builder
from rocroller.ir.dtypes import DType
from rocroller.ir.expr import Expr
from rocroller.ir.nodes import Node, Shape
from rocroller.ir.ops import Op
from rocroller.ir.target import Target

type Operand = Value | float  # a number becomes a constant of the other operands' type
type Expansion = Callable[..., Value]
_Function = TypeVar("_Function", bound=Expansion)

# The tables to search for an expansion, by its operands' type. A module is imported when the search reaches it.
_FLOAT_MODULES = ("floats", "exponentials", "logarithms", "powers", "trigonometry", "float_division")
_FOR_FLOATS = ("logic.ON_ANY_TYPE", *(f"{module}.TABLE" for module in _FLOAT_MODULES))
_FOR_INTEGERS = ("logic.ON_WHOLE_NUMBERS", "integers.ON_ANY_WIDTH")
_TABLES = {
    dtypes.bool_: ("logic.ON_BOOLEANS",),
    dtypes.float32: _FOR_FLOATS,
    dtypes.float64: _FOR_FLOATS,
} | {
    dtype: _FOR_INTEGERS if dtype.itemsize < 4 else (*_FOR_INTEGERS, "integers.ON_WORDS", "integer_division.TABLE")
    for dtype in dtypes.INTEGERS
}


class Table(dict[str, Expansion]):
    """Expansions, by the name of their operation."""

    def of(self, *names: str) -> Callable[[_Function], _Function]:
        def enter(expansion: _Function) -> _Function:
            self.update(dict.fromkeys(names, expansion))
            return expansion

        return enter


class Site(NamedTuple):
    """Where an expansion is being built."""

    builder: Builder
    target: Target
    shape: Shape
    is_host: Callable[[Any], bool]

    def value(self, node: Node) -> Value:
        constant = _normalized(node.attrs["value"], node.dtype) if node.op is ops.CONSTANT else None
        return Value(self, node.dtype, constant, node)

    def number(self, number: float | Expr, dtype: DType) -> Value:
        if isinstance(number, Expr):
            return self.value(self.builder.number(number, dtype, self.shape))
        return Value(self, dtype, _normalized(number, dtype), None)


def _normalized(number: Any, dtype: DType) -> Any:
    return dtypes.convert(number, dtype).item()


def _operator(op: Op) -> Callable[[Value, Operand], Value]:
    return lambda x, y: apply(op, x, y)


def _reflected(op: Op) -> Callable[[Value, Operand], Value]:
    return lambda x, y: apply(op, y, x)


class Value:
    """A node, or a `constant` that gets its node only if something uses it. Shift counts are less than the width."""

    __slots__ = ("_node", "constant", "dtype", "site")

    def __init__(self, site: Site, dtype: DType, constant: Any, node: Node | None) -> None:
        self.site, self.dtype, self.constant, self._node = site, dtype, constant, node

    @property
    def node(self) -> Node:
        if self._node is None:
            self._node = self.site.builder.constant(self.constant, self.dtype, self.site.shape)
        return self._node

    @property
    def width(self) -> int:
        return 8 * self.dtype.itemsize

    @property
    def origin(self) -> Node:
        """The node that computes these elements, behind any views."""
        node = self.node
        while node.op is ops.VIEW:
            node = node.args[0]
        return node

    def like(self, number: float | Expr) -> Value:
        return self.site.number(number, self.dtype)

    def operands_of(self, op: Op) -> list[Value]:
        """The operands, if this value is the result of that operation. Otherwise none."""
        return [self.site.value(arg) for arg in self._node.args] if self._node and self._node.op is op else []

    def astype(self, dtype: DType) -> Value:
        if dtype == self.dtype:
            return self
        if (self.dtype, dtype) in self.site.target.casts:
            return _primitive(ops.CAST, [self], dtype)
        return _module("casts").cast(self, dtype)  # type: ignore[no-any-return]

    def view(self, dtype: DType) -> Value:
        if dtype == self.dtype or dtypes.bool_ in (dtype, self.dtype):
            byte = self if dtype.kind != "b" or self.dtype.kind == "b" else self.view(dtypes.uint8)
            return byte.astype(dtype)
        return _primitive(ops.BITCAST, [self], dtype)

    @property
    def signed(self) -> Value:
        return self.view(dtypes.SIGNED_OF_SIZE[self.dtype.itemsize])

    @property
    def unsigned(self) -> Value:
        return self.view(dtypes.UNSIGNED_OF_SIZE[self.dtype.itemsize])

    __add__, __radd__ = _operator(ops.ADD), _reflected(ops.ADD)
    __sub__, __rsub__ = _operator(ops.SUBTRACT), _reflected(ops.SUBTRACT)
    __mul__, __rmul__ = _operator(ops.MULTIPLY), _operator(ops.MULTIPLY)
    __truediv__, __rtruediv__ = _operator(ops.DIVIDE), _reflected(ops.DIVIDE)
    __floordiv__ = _operator(ops.FLOOR_DIVIDE)
    __lshift__, __rshift__ = _operator(ops.SHIFT_LEFT), _operator(ops.SHIFT_RIGHT)
    __and__, __or__, __xor__ = _operator(ops.AND), _operator(ops.OR), _operator(ops.XOR)
    __lt__, __le__ = _operator(ops.LESS), _operator(ops.LESS_EQUAL)
    __gt__, __ge__ = _operator(ops.GREATER), _operator(ops.GREATER_EQUAL)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return apply(ops.EQUAL, self, other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return apply(ops.NOT_EQUAL, self, other)

    def __neg__(self) -> Value:
        return apply(ops.NEGATIVE, self)

    def __invert__(self) -> Value:
        return apply(ops.INVERT, self)

    def __abs__(self) -> Value:
        return apply(ops.ABSOLUTE, self)

    def __bool__(self) -> bool:
        raise TypeError("an expansion cannot branch on a value")


def apply(op: Op, *operands: Operand) -> Value:
    """Any elementwise operation but a cast, at full accuracy."""
    like = next(operand for operand in reversed(operands) if isinstance(operand, Value))
    args = [operand if isinstance(operand, Value) else like.like(operand) for operand in operands]
    if (shortcut := _SHORTCUTS.get(op)) and (simpler := shortcut(*args)) is not None:
        return simpler
    if op in ops.COMPARISONS and args[0].dtype != args[1].dtype:
        return _module("integers").compare_across_signs(op, *args)  # type: ignore[no-any-return]
    dtype = args[0 if op.name == "ldexp" else -1].dtype
    if (op, dtype) in like.site.target.primitives:
        assert op.result_type is not None
        return _primitive(op, args, op.result_type([arg.dtype for arg in args]))
    return _expansion(op, dtype)(*args)


def _primitive(op: Op, args: Sequence[Value], dtype: DType) -> Value:
    site = args[0].site
    if all(arg.constant is not None for arg in args):
        arrays = [np.asarray(arg.constant, arg.dtype) for arg in args]
        with np.errstate(all="ignore"):
            result = (
                op.reference(*arrays) if op.reference else arrays[0].view(dtype) if op is ops.BITCAST else arrays[0]
            )
        folded = site.number(np.asarray(result).item(), dtype)
        if op is not ops.BITCAST or folded.constant == folded.constant:  # a constant does not keep a NaN's payload
            return folded
    return site.value(site.builder.apply(op, *[arg.node for arg in args], dtype=dtype))


def _module(name: str) -> Any:
    return importlib.import_module(f"{__package__}.{name}")


@cache
def _expansion(op: Op, dtype: DType) -> Expansion:
    for path in _TABLES.get(dtype, ()):
        module, table = path.split(".")
        if expansion := getattr(_module(module), table).get(op.name):
            return expansion  # type: ignore[no-any-return]
    if dtype in dtypes.INTEGERS and dtype.itemsize < 4:
        return partial(_module("integers").in_words, op)
    raise TypeError(f"{op} is not defined for {dtype}")


# Exact identities on constant operands. They let an expansion be written once for constants and variables.


def _unless_neutral(x: Value, y: Value, neutral: float) -> Value | None:
    return x if y.constant == neutral else y if x.constant == neutral else None


def _decided_logic(x: Value, y: Value, dominant: bool) -> Value | None:
    if x.dtype != dtypes.bool_:
        return None
    return x.like(dominant) if dominant in (x.constant, y.constant) else _unless_neutral(x, y, not dominant)


def _division_by_power_of_two(x: Value, y: Value) -> Value | None:
    if y.constant is None or abs(math.frexp(y.constant)[0]) != 0.5 or not 2.0**-126 <= abs(y.constant) <= 2.0**126:
        return None
    return x * (1 / y.constant)  # type: ignore[no-any-return]


_SHORTCUTS: dict[Op, Callable[..., Value | None]] = {
    ops.WHERE: lambda condition, x, y: None if condition.constant is None else x if condition.constant else y,
    ops.MULTIPLY: lambda x, y: _unless_neutral(x, y, 1),
    ops.DIVIDE: _division_by_power_of_two,
    ops.AND: lambda x, y: _decided_logic(x, y, False),
    ops.OR: lambda x, y: _decided_logic(x, y, True),
    ops.SHIFT_LEFT: lambda x, count: x if count.constant == 0 else None,
    ops.SHIFT_RIGHT: lambda x, count: x if count.constant == 0 else None,
}


def _function(name: str) -> Expansion:
    op = ops.TABLE[name]
    return lambda *operands: apply(op, *operands)


where, fma, minimum, maximum, fmin, fmax = map(_function, ("where", "fma", "minimum", "maximum", "fmin", "fmax"))
floor, trunc, rint, sqrt, rsqrt = map(_function, ("floor", "trunc", "rint", "sqrt", "rsqrt"))
isnan, isinf, isfinite, signbit, copysign = map(_function, ("isnan", "isinf", "isfinite", "signbit", "copysign"))
multiply_high, leading_zeros = map(_function, ("multiply_high", "leading_zeros"))
native_exp2, native_log2 = map(_function, ("native_exp2", "native_log2"))
native_reciprocal, native_rsqrt = map(_function, ("native_reciprocal", "native_rsqrt"))


def halves(x: Value) -> tuple[Value, Value]:
    """The high and low words of a 64-bit integer. The high one has its signedness."""
    return (x >> 32).astype(word_like(x.dtype)), x.astype(dtypes.uint32)


def joined(high: Value, low: Value) -> Value:
    """The uint64 with these two words."""
    return (high.unsigned.astype(dtypes.uint64) << 32) | low.astype(dtypes.uint64)


def word_like(integer: DType) -> DType:
    return dtypes.int32 if integer in dtypes.SIGNED else dtypes.uint32
