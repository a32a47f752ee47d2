"""What a lane's pure operation comes to, where that is simpler than the operation."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from rocroller.ir import dtypes, ops
from rocroller.ir.dtypes import DType
from rocroller.ir.nodes import Node
from rocroller.ir.ops import Op

if TYPE_CHECKING:
    from rocroller.passes.lanes.graph import LaneBuilder

Args = tuple[Node, ...]
_WRAPPING = (ops.ADD, ops.SUBTRACT, ops.MULTIPLY, ops.NEGATIVE, ops.AND, ops.OR, ops.XOR, ops.WHERE)
_NEUTRAL = {ops.ADD: 0, ops.MULTIPLY: 1, ops.OR: 0, ops.XOR: 0, ops.SUBTRACT: 0, ops.SHIFT_LEFT: 0, ops.SHIFT_RIGHT: 0}
_WORDS = (dtypes.int32, dtypes.uint32)
_COMMUTATIVE = (ops.ADD, ops.MULTIPLY, ops.AND, ops.OR, ops.XOR)


def constant_of(node: Node) -> Any:
    return node.attrs["value"] if node.op is ops.CONSTANT else None


def fold(b: LaneBuilder, op: Op, args: Args, dtype: DType, attrs: dict[str, Any]) -> Node | None:
    if rule := _RULES.get(op):
        return rule(b, args, dtype, attrs)
    if not op.reference:
        return None
    if args[0].op is ops.CONSTANT and args[-1].op is ops.CONSTANT and dtype not in dtypes.FLOATS:
        with np.errstate(all="ignore"):
            value = op.reference(*[dtypes.convert(arg.attrs["value"], arg.dtype) for arg in args])
        return b.constant(value.item(), dtype)
    if dtype in dtypes.FLOATS or len(args) != 2:
        return None
    for x, y in (args, args[::-1]) if op in _COMMUTATIVE else (args,):
        if y.op is ops.CONSTANT:
            value = y.attrs["value"]
            if value == _NEUTRAL.get(op, dtype == dtypes.bool_ and op is ops.AND or None):  # noqa: RUF021
                return x
            if (value == 0 and op in (ops.MULTIPLY, ops.AND)) or (dtype == dtypes.bool_ and op is ops.OR):
                return y
    return args[0] if args[0] is args[1] and op in (ops.AND, ops.OR) else None


def _where(b: LaneBuilder, args: Args, dtype: DType, attrs: dict[str, Any]) -> Node | None:
    condition, if_true, if_false = args
    if condition.op is ops.CONSTANT:
        return if_true if condition.attrs["value"] else if_false
    if if_true.op is ops.WHERE and if_true.args[0] is condition:  # as when a masked load is padded
        return b.compute(ops.WHERE, condition, if_true.args[1], if_false)
    if if_false.op is ops.CONSTANT and _is_load_under(if_true, condition) and _is_zero_bits(if_false):
        return if_true
    if condition.op is ops.INVERT:
        condition, if_true, if_false = condition.args[0], if_false, if_true
    if condition.op is ops.LESS and dtype in _WORDS and condition.args in ((if_true, if_false), (if_false, if_true)):
        return b.compute(ops.MINIMUM if condition.args[0] is if_true else ops.MAXIMUM, *condition.args)
    return if_true if if_true is if_false else None


def _is_zero_bits(constant: Node) -> bool:
    return constant.dtype != dtypes.bool_ and dtypes.bits_of(constant.attrs["value"], constant.dtype) == 0


def _is_load_under(x: Node, condition: Node) -> bool:
    """Whether a value was loaded only where the condition holds, and so is zero elsewhere."""
    while x.op in (ops.EXTRACT, ops.UNPACK, ops.CAST) and x.dtype != dtypes.float8_e8m0fnu:
        x = x.args[0]
    masks = [x.args[2]] if x.op is ops.GLOBAL_LOAD and x.dtype != dtypes.float8_e8m0fnu else []
    for mask in masks:
        masks += mask.args if mask.op is ops.AND else ()
    return condition in masks


def _cast(b: LaneBuilder, args: Args, dtype: DType, attrs: dict[str, Any]) -> Node | None:
    (x,) = args
    if x.op is ops.CONSTANT and (x.dtype in dtypes.INTEGERS or dtype in dtypes.FLOATS):
        return b.constant(dtypes.convert(dtypes.convert(x.attrs["value"], x.dtype), dtype).item(), dtype)
    return _low_half(b, x) if (x.dtype, dtype) == (dtypes.int64, dtypes.int32) else None


def _low_half(b: LaneBuilder, x: Node, depth: int = 6) -> Node | None:
    """The low half of a sum or product needs only those of its operands."""
    if x.op is ops.CAST and x.args[0].dtype in dtypes.INTEGERS:
        return b.compute(ops.CAST, x.args[0], dtype=dtypes.int32)
    if x.op is ops.CONSTANT:
        return b.constant(dtypes.convert(x.attrs["value"], dtypes.int32).item(), dtypes.int32)
    if x.op is ops.NUMBER:
        return b.number(x.attrs["value"], dtypes.int32)
    if x.op not in _WRAPPING or not depth:
        return None
    halves = [arg if arg.dtype == dtypes.bool_ else _low_half(b, arg, depth - 1) for arg in x.args]
    return None if None in halves else b.pure(x.op, tuple(halves), dtypes.int32)  # type: ignore[arg-type]


def _bitcast(b: LaneBuilder, args: Args, dtype: DType, attrs: dict[str, Any]) -> Node | None:
    (x,) = args
    if x.op is ops.CONSTANT and x.dtype in dtypes.INTEGERS and dtype in dtypes.INTEGERS:
        return _cast(b, args, dtype, attrs)
    return x.args[0] if x.op is ops.BITCAST and x.args[0].dtype == dtype and not x.args[0].shape else None


def _whole(args: Args, part: Op, attribute: str, step: int) -> Node | None:
    """The value of which these are the parts, in order."""
    if all(x.op is part and x.args == args[0].args and x.attrs[attribute] == n * step for n, x in enumerate(args)):
        return args[0].args[0]
    return None


def _pack(b: LaneBuilder, args: Args, dtype: DType, attrs: dict[str, Any]) -> Node | None:
    if all(x.op is ops.CONSTANT for x in args):
        parts = [dtypes.bits_of(x.attrs["value"], x.dtype) << 8 * n * x.dtype.itemsize for n, x in enumerate(args)]
        return b.constant(sum(parts), dtype)
    return _whole(args, ops.UNPACK, "item", 1)


def _vector(b: LaneBuilder, args: Args, dtype: DType, attrs: dict[str, Any]) -> Node | None:
    step = args[0].dtype.itemsize // 4
    whole = _whole(args, ops.EXTRACT, "word", step)
    return whole if whole and whole.shape == (step * len(args),) else None


def _unpack(b: LaneBuilder, args: Args, dtype: DType, attrs: dict[str, Any]) -> Node | None:
    (word,) = args
    return word.args[attrs["item"]] if word.op is ops.PACK and word.args[0].dtype == dtype else None


def _extract(b: LaneBuilder, args: Args, dtype: DType, attrs: dict[str, Any]) -> Node | None:
    (vector,) = args
    if vector.op is not ops.VECTOR or any(x.dtype.itemsize != dtype.itemsize for x in vector.args):
        return None
    return b.bitcast(vector.args[attrs["word"] * 4 // dtype.itemsize], dtype)


_RULES: dict[Op, Callable[[LaneBuilder, Args, DType, dict[str, Any]], Node | None]] = {
    ops.WHERE: _where,
    ops.CAST: _cast,
    ops.BITCAST: _bitcast,
    ops.PACK: _pack,
    ops.VECTOR: _vector,
    ops.UNPACK: _unpack,
    ops.EXTRACT: _extract,
}
