"""Operators, ufuncs, casts and the other functions that work element by element."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rocroller.frontend import formulas, sizes, values
from rocroller.frontend.promotion import carrier, common_type, limits_of, loop_types, supported
from rocroller.frontend.state import current, enter, is_tracing, refusal
from rocroller.frontend.tensor import Number, Tensor, handles
from rocroller.ir import dtypes, expr, ops
from rocroller.ir.dtypes import DType
from rocroller.ir.errors import describe
from rocroller.ir.nodes import Node

# Ufuncs that are written in terms of others. One that gives None leaves those operands to the general rule.
EXPANSIONS: dict[np.ufunc, Callable[..., Any]] = {}

_LOGICAL = {np.logical_and: ops.AND, np.logical_or: ops.OR, np.logical_xor: ops.XOR, np.logical_not: ops.INVERT}


def expands(ufunc: np.ufunc) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda expansion: EXPANSIONS.setdefault(ufunc, expansion)


def _apply(op: ops.Op, operands: Sequence[Tensor], types: Sequence[DType], result: DType) -> Tensor:
    dims = sizes.broadcast_dims([x.dims for x in operands])
    nodes = [values.converted(x, carrier(dtype), dims) for x, dtype in zip(operands, types, strict=False)]
    weak = all(x.weak for x in operands) and result in (dtypes.int64, dtypes.float64, dtypes.bool_)
    return values.from_node(current().apply(op, *nodes), result, weak)


def fits(x: Tensor, dtype: DType) -> bool:
    """Whether an index is sure to be within an integer type's range."""
    least, most = limits_of(dtype)
    formula = values.formula_of(x)
    return formula is not None and sizes.surely(formula - least, x.dims) and sizes.surely(most - formula, x.dims)


def _compare(op: ops.Op, operands: Sequence[Tensor]) -> Tensor:
    """Integers are compared exactly, whatever their types. A weak float is first rounded to the other's type."""
    common = common_type(operands)
    types = [common, common]
    if all(x.dtype in dtypes.INTEGERS for x in operands):
        if common not in dtypes.INTEGERS or any(x.weak and x.dtype != common and not fits(x, common) for x in operands):
            types = [dtypes.uint64 if x.dtype == dtypes.uint64 else dtypes.int64 for x in operands]
    elif common in dtypes.NARROW_FLOATS and common not in dtypes.MINIFLOATS:
        operands = [values.from_node(values.read(x, common)) if x.weak else x for x in operands]
    return _apply(op, operands, types, dtypes.bool_)


@handles("operator")
def operate(ufunc: np.ufunc, python_name: str, *inputs: Any) -> Any:
    """A ufunc, or the Python operator that means it. The two differ only on numbers."""
    operands = [values.operand(x) for x in inputs]
    on_host = formulas.are_on_host(operands)
    if (python_name or not on_host) and (result := formulas.on_indices(ufunc, python_name, operands)) is not None:
        return result
    if on_host and ufunc.nout == 1 and not ufunc.signature:
        return formulas.on_host(ufunc, python_name, operands)
    if ufunc in EXPANSIONS and (result := EXPANSIONS[ufunc](*operands)) is not None:
        return result
    op = ops.TABLE.get(ufunc.__name__)
    if op is None or op.reference is not ufunc:
        raise refusal(f"The ufunc {ufunc.__name__} is not supported in a kernel.")
    if op in ops.COMPARISONS:
        return _compare(op, operands)
    if all(x.dtype == dtypes.bool_ for x in operands):
        ufunc = formulas.ON_BOOLS.get(ufunc, ufunc)
    if ufunc in _LOGICAL:
        return _apply(_LOGICAL[ufunc], operands, [dtypes.bool_] * 2, dtypes.bool_)
    types = loop_types(ufunc, operands)
    return _apply(op, operands, types, types[-1])


@handles("ufunc")
def _call_ufunc(ufunc: np.ufunc, *inputs: Any, dtype: Any = None) -> Any:
    if dtype is not None:
        inputs = tuple(astype(x, dtype) for x in inputs)
    return operate(ufunc, "", *inputs)


_POWERS: dict[float, Callable[[Tensor], Any]] = {
    1: lambda x: +x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: np.square(x * x),
    0.5: np.sqrt,
    -1: np.reciprocal,
}


@expands(np.power)
def _power(base: Tensor, exponent: Tensor) -> Any:
    if not isinstance(exponent, Number) or not exponent.on_host:
        return None
    power, dtype = exponent.cell.formula, common_type([base, exponent])
    if dtype in dtypes.INTEGERS and sizes.decide(expr.negative(values.index_of(exponent)), "an exponent's sign"):
        if base.weak:
            return np.power(base * 1.0, exponent)
        raise ValueError(describe("Integers to negative integer powers are not allowed."))
    return _POWERS[power](base) if power in _POWERS and dtype == base.dtype != dtypes.bool_ else None


@expands(np.divmod)
def _divmod(a: Tensor, b: Tensor) -> tuple[Any, Any]:
    return a // b, a % b


def _as_float(x: Tensor) -> Tensor:
    return x if x.dtype in dtypes.FLOATS else astype(x, loop_types(np.sqrt, [x])[0])


@expands(np.modf)
def _modf(x: Tensor) -> tuple[Any, Any]:
    x = _as_float(x)
    whole = np.trunc(x)
    return np.copysign(where(np.isinf(x), 0, x - whole), x), whole


@expands(np.frexp)
def _frexp(x: Tensor) -> tuple[Any, Any]:
    x = _as_float(x)
    wide = astype(x, carrier(x.dtype))
    info = np.finfo(wide.dtype)
    subnormal = abs(wide) < float(info.tiny)
    bits = view(where(subnormal, wide * 2.0**64, wide), dtypes.SIGNED_OF_SIZE[wide.itemsize])
    field = (1 << info.nexp) - 1
    exponent = astype((bits >> info.nmant) & field, dtypes.int32) + info.minexp - astype(subnormal, dtypes.int32) * 64
    fraction = view((bits & ~(field << info.nmant)) | (-info.minexp << info.nmant), wide.dtype)
    ordinary = np.isfinite(wide) & (wide != 0)
    return astype(where(ordinary, fraction, wide), x.dtype), where(ordinary, exponent, 0)


@expands(np.nextafter)
def _next_narrow(x: Tensor, toward: Tensor) -> Any:
    """A step of a narrow float cannot be taken in float32."""
    dtype = loop_types(np.nextafter, [x, toward])[0]
    if dtype not in dtypes.NARROW_FLOATS:
        return None
    x, toward = astype(x, dtype), astype(toward, dtype)
    if dtype in dtypes.MINIFLOATS:
        from rocroller.frontend.rounding import next_after

        return next_after(x, toward)
    bits = view(x, dtypes.int16)
    stepped = where(
        x == 0, view(toward, dtypes.int16) & -0x8000 | 1, where((toward > x) == (x > 0), bits + 1, bits - 1)
    )
    return where(np.isnan(x) | np.isnan(toward), np.nan, where(x == toward, toward, view(stepped, dtype)))


@expands(np.spacing)
def _narrow_spacing(x: Tensor) -> Any:
    x = _as_float(x)
    return np.nextafter(x, np.inf) - astype(x, x.dtype) if x.dtype in dtypes.NARROW_FLOATS else None


@handles(np.where)
def where(condition: Any, *choices: Any) -> Any:
    if len(choices) != 2:
        raise refusal("np.where needs both of its choices in a kernel: the number of true elements is not known.")
    test, *arms = operands = [values.operand(x) for x in (condition, *choices)]
    dtype = common_type(arms)
    if formulas.are_on_host(operands):
        return formulas.host_call(f"np.{dtype.name}", expr.call("choose", *map(formulas.host_value, operands)))
    if test.dtype == dtypes.bool_ and all(map(formulas.is_index, operands)):
        return formulas.combine(expr.select, operands, dtype)
    return _apply(ops.WHERE, operands, [dtypes.bool_, dtype, dtype], dtype)


@handles(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    result = x = values.operand(a)
    least, most = limits_of(x.dtype)
    for ufunc, limit in ((np.maximum, min if a_min is None else a_min), (np.minimum, max if a_max is None else a_max)):
        if limit is not None:
            limit = values.operand(limit)
            if limit.weak and limit.dtype == dtypes.int64 and x.dtype in dtypes.INTEGERS and not x.weak:
                ends = [limit, values.usable(least if ufunc is np.maximum else most)]
                limit = formulas.on_indices(ufunc, "", ends) if formulas.is_index(limit) else operate(ufunc, "", *ends)
            result = operate(ufunc, "", result, limit)
    return values.copied(x) if result is x else result


@handles(np.round, np.around)
def _round(a: Tensor, decimals: int = 0) -> Any:
    if a.dtype not in dtypes.FLOATS:
        return np.copy(a) if decimals >= 0 else astype(_round(a * 1.0, decimals), a.dtype)
    scale = 10.0 ** abs(decimals)
    return np.rint(a) if decimals == 0 else np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale


@handles(np.real)
def _real(val: Tensor) -> Tensor:
    return val


@handles(np.result_type)
def _result_type(*items: Any) -> DType:
    return common_type([x if isinstance(x, Tensor) else values.usable(_zero_of(x)) for x in items])


def _zero_of(x: Any) -> Any:
    return x if isinstance(x, (int, float)) else np.result_type(x).type(0)


@handles("bit_length")
def _bit_length(n: Number) -> Any:
    if not n.on_host:
        raise refusal("`bit_length` works on numbers that the host knows, and this is a device value.")
    return values.for_user(expr.call("bit_length", values.index_of(n), lo=0))


def rounded(x: Tensor, dtype: DType) -> Node:
    if x.dtype in dtypes.NARROW_FLOATS:
        return current().cast(values.read(x, x.dtype), dtype)
    return values.read(x, dtype)


@handles(np.astype)
def astype(x: Any, dtype: Any, copy: bool = True) -> Any:
    tensor, dtype = values.operand(x), supported(dtype)
    if isinstance(tensor, Number) and tensor.on_host and not tensor.weak:
        return formulas.host_call(f"np.{dtype.name}", formulas.host_value(tensor))
    return values.from_node(rounded(tensor, dtype))


@handles("view")
def view(x: Tensor, dtype: Any = None) -> Any:
    """The same bits as another type. Unlike NumPy's view, it is a read-only copy."""
    if dtype is None:
        return x[...]
    x, dtype, trace = values.operand(x), supported(dtype), current()
    result = x
    if dtype.itemsize != x.itemsize:
        result = _regrouped(view(x, dtypes.UNSIGNED_OF_SIZE[x.itemsize]), dtypes.UNSIGNED_OF_SIZE[dtype.itemsize])
    node = values.read(result, result.dtype)
    if dtypes.bool_ in (dtype, node.dtype):
        node = trace.cast(node, dtypes.uint8)
    result = values.from_node(trace.cast(node, dtype) if dtype == dtypes.bool_ else trace.bitcast(node, dtype))
    result.writeable = result.cell.tiled
    return result


def _regrouped(x: Tensor, dtype: DType) -> Any:
    """The bytes of the last axis as wider or narrower unsigned integers, low bytes first."""
    if not x.dims:
        raise ValueError(describe("A scalar can be viewed only as a type of the same size."))
    ratio, width = max(x.itemsize, dtype.itemsize) // min(x.itemsize, dtype.itemsize), x.dims[-1]
    *leading, last = expr.positions(x.ndim)
    if dtype.itemsize < x.itemsize:
        dims = (*x.dims[:-1], width * ratio)
        shifts = values.from_formula(last % ratio * 8 * dtype.itemsize, dims)
        return astype(values.gathered(x, dims, (*leading, last // ratio)) >> shifts, dtype)
    if not sizes.same_size(sizes.even_size(width) % ratio, 0):
        raise ValueError(describe(f"The last axis must hold a whole number of elements of {dtype.itemsize} bytes."))
    result: Any = 0
    for part in range(ratio):
        piece = values.gathered(x, (*x.dims[:-1], width // ratio), (*leading, last * ratio + part))
        result = result | astype(piece, dtype) << part * 8 * x.itemsize
    return result


def _float_function(op: ops.Op, x: Any) -> Tensor:
    enter()
    operands = [values.operand(x)]
    types = loop_types(np.sqrt, operands)
    return _apply(op, operands, types, types[-1])


def erf(x: Any) -> Tensor:
    """The error function."""
    return _float_function(ops.ERF, x)


def rsqrt(x: Any) -> Tensor:
    """1 / sqrt(x)."""
    return _float_function(ops.RSQRT, x)


def sigmoid(x: Any) -> Tensor:
    """1 / (1 + exp(-x))."""
    return _float_function(ops.SIGMOID, x)


def fma(a: Any, b: Any, c: Any) -> Any:
    """a * b + c, rounded once."""
    enter()
    operands = [values.operand(x) for x in (a, b, c)]
    dtype = common_type(operands)
    return _apply(ops.FMA, operands, [dtype] * 3, dtype) if dtype in dtypes.FLOATS else operands[0] * b + c


def multiply_high(a: Tensor, b: int) -> Tensor:
    """The upper half of an unsigned product."""
    return _apply(ops.MULTIPLY_HIGH, [a, values.operand(b)], [a.dtype] * 2, a.dtype)


def cdiv(a: Any, b: Any) -> Any:
    """a / b, rounded up. It works outside kernels too."""
    if is_tracing() and (isinstance(a, Tensor) or isinstance(b, Tensor)):
        enter()
        operands = [values.operand(a), values.operand(b)]
        if all(map(formulas.is_index, operands)) and not operands[1].dims and sizes.surely(values.index_of(b) - 1):
            return formulas.combine(expr.cdiv, operands, dtypes.int64)
    return a // b + (a % b != 0)
