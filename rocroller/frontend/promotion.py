"""NumPy 2's type rules, extended to bfloat16, which is promoted as float16 is."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from rocroller.frontend.tensor import Tensor
from rocroller.ir import dtypes
from rocroller.ir.dtypes import DType
from rocroller.ir.errors import describe

WEAK_DTYPES: dict[type, DType] = {bool: dtypes.bool_, int: dtypes.int64, float: dtypes.float64}

_Types = tuple[tuple[DType, bool], ...]  # each operand's dtype, and whether it is weak


def supported(dtype: Any) -> DType:
    try:
        result: DType = np.dtype(dtype)
    except TypeError:
        raise TypeError(describe(f"{dtype!r} is not a dtype.")) from None
    if result not in dtypes.SUPPORTED:
        raise TypeError(describe(f"The dtype {result} is not supported in a kernel."))
    return result


def carrier(dtype: DType) -> DType:
    """The type in which arithmetic on this one is done."""
    return dtypes.float32 if dtype in dtypes.NARROW_FLOATS else dtype


def _types(operands: Sequence[Tensor]) -> _Types:
    return tuple([(x.dtype, x.weak) for x in operands])


def _for_numpy(types: _Types) -> tuple[list[Any], dict[DType, DType]]:
    """The types as NumPy can promote them, and how to translate its answer back."""
    narrow = {dtype for dtype, _ in types if dtype in dtypes.NARROW_FLOATS}
    stand_in = dtypes.float16 if len(narrow) == 1 else dtypes.float32
    all_weak = all(weak for _, weak in types)
    stand_ins: list[Any] = []
    for dtype, weak in types:
        if weak and not all_weak and dtype != dtypes.bool_:
            stand_ins.append(int if dtype == dtypes.int64 else float)
        else:
            stand_ins.append(stand_in if dtype in narrow else dtype)
    return stand_ins, {stand_in: narrow.pop()} if len(narrow) == 1 else {}


@functools.cache
def _common(types: _Types) -> DType:
    stand_ins, back = _for_numpy(types)
    result = np.result_type(*[each() if isinstance(each, type) else each for each in stand_ins])
    return back.get(result, result)


def common_type(operands: Sequence[Tensor]) -> DType:
    return _common(_types(operands))


@functools.cache
def _loop(ufunc: np.ufunc, types: _Types) -> tuple[DType, ...] | None:
    stand_ins, back = _for_numpy(types)
    try:
        loop = ufunc.resolve_dtypes((*stand_ins, *[None] * ufunc.nout))
    except TypeError:
        return None
    return tuple(back.get(dtype, dtype) for dtype in loop) if dtypes.SUPPORTED.issuperset(loop) else None


def loop_types(ufunc: np.ufunc, operands: Sequence[Tensor]) -> tuple[DType, ...]:
    """The types that the ufunc converts its operands to, and then its result's."""
    loop = _loop(ufunc, _types(operands))
    if loop is None:
        names = " and ".join(x.dtype.name for x in operands)
        raise TypeError(describe(f"np.{ufunc.__name__} is not defined for {names}."))
    return loop


@functools.cache
def is_same_kind(source: DType, target: DType) -> bool:
    """Whether NumPy lets a result of one type be written in place to the other."""
    return bool(np.can_cast(carrier(source), carrier(target), "same_kind"))


@functools.cache
def limits_of(dtype: DType) -> tuple[Any, Any]:
    """The least and the greatest value."""
    if dtype in dtypes.INTEGERS:
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return (False, True) if dtype == dtypes.bool_ else (-np.inf, np.inf)
