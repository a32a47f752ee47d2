"""NumPy 2's type rules, extended to ml_dtypes: its floats are promoted as float16 is, and its integers as bytes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from rocroller.frontend.tensor import Tensor
from rocroller.ir import dtypes
from rocroller.ir.dtypes import DType
from rocroller.ir.errors import describe

WEAK_DTYPES: dict[type, DType] = {bool: dtypes.bool_, int: dtypes.int64, float: dtypes.float64}
_ON_NIBBLES = (np.add, np.subtract, np.multiply, np.floor_divide, np.remainder)  # ml_dtypes' others work in int8

_Types = tuple[tuple[DType, bool], ...]  # each operand's dtype, and whether it is weak


def supported(dtype: Any) -> DType:
    try:
        result: DType = np.dtype(str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype)
    except TypeError:
        raise TypeError(describe(f"{dtype!r} is not a dtype.")) from None
    if result not in dtypes.SUPPORTED:
        raise TypeError(describe(f"The dtype {result} is not supported in a kernel."))
    return result


def carrier(dtype: DType) -> DType:
    """The type in which arithmetic on this one is done."""
    return dtypes.float32 if dtype in dtypes.NARROW_FLOATS else dtypes.int8 if dtype in dtypes.NIBBLES else dtype


def _types(operands: Sequence[Tensor]) -> _Types:
    return tuple([(x.dtype, x.weak) for x in operands])


def _for_numpy(types: _Types) -> tuple[list[Any], dict[DType, DType]]:
    """The types as NumPy can promote them, and how to translate its answer back."""
    narrow = {dtype for dtype, _ in types if dtype in dtypes.NARROW_FLOATS}
    stand_in = dtypes.float16 if len(narrow) == 1 else dtypes.float32
    all_weak = all(weak for _, weak in types)
    stand_ins: list[Any] = []
    own = {dtype for dtype, _ in types}
    for dtype, weak in types:
        if dtype in dtypes.NIBBLES:
            stand_ins.append(dtypes.uint8 if dtype == dtypes.uint4 and own & dtypes.UNSIGNED else dtypes.int8)
        elif weak and not all_weak and dtype != dtypes.bool_:
            stand_ins.append(int if dtype == dtypes.int64 else float)
        else:
            stand_ins.append(stand_in if dtype in narrow else dtype)
    if len(own) == 1 and own <= dtypes.NIBBLES:
        return stand_ins, {dtypes.int8: own.pop()}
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
    if ufunc not in _ON_NIBBLES:
        back.pop(dtypes.int8, None)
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
    if dtype in dtypes.INTEGERS or dtype in dtypes.NIBBLES:
        info = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
        return int(info.min), int(info.max)
    return (False, True) if dtype == dtypes.bool_ else (-np.inf, np.inf)
