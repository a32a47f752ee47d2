"""Values that need no instruction, and the choice among the kinds of arithmetic."""

from __future__ import annotations

from rocroller.amdgpu.selection import floats, integers
from rocroller.amdgpu.selection.conditions import FALSE, TRUE, mask_logic
from rocroller.amdgpu.selection.facts import word_count
from rocroller.amdgpu.selection.fields import extracted
from rocroller.amdgpu.selection.lanes import combine_across_lanes
from rocroller.amdgpu.selection.selector import Selector, rule, unselectable
from rocroller.amdgpu.virtual import ONES, Value, words_in
from rocroller.ir import dtypes, ops
from rocroller.ir.nodes import Node

_ARITHMETIC = {
    **{(op, dtype): floats.floating for op in floats.OPERATIONS for dtype in (dtypes.float32, dtypes.float64)},
    **{(op, dtype): integers.integer for op in integers.OPERATIONS for dtype in dtypes.INTEGERS if dtype.itemsize >= 4},
    **{(op, dtypes.bool_): mask_logic for op in (ops.AND, ops.OR, ops.XOR, ops.INVERT)},
}


@rule(*floats.OPERATIONS, *integers.OPERATIONS)
def _arithmetic(s: Selector, node: Node) -> Value:
    select, args = _ARITHMETIC.get((node.op, node.dtype)), node.args
    if select is None:
        raise unselectable(node)
    if len(args) == 2 and (args[0].op is ops.SHUFFLE_XOR or args[1].op is ops.SHUFFLE_XOR):
        return combine_across_lanes(s, node) or select(s, node)
    if node.op is ops.AND or node.op is ops.SHIFT_RIGHT:
        return extracted(s, node) or select(s, node)
    return select(s, node)


@rule(ops.CONSTANT)
def _constant(s: Selector, node: Node) -> Value:
    value, dtype = node.attrs["value"], node.dtype
    if dtype.kind == "b":
        return TRUE if value else FALSE
    bits = dtypes.bits_of(value, dtype)
    if node.shape:
        return (bits,) * word_count(node)
    return (bits & ONES, bits >> 32) if dtype.itemsize == 8 else bits


@rule(ops.ARGUMENT)
def _argument(s: Selector, node: Node) -> Value:
    return s.argument(node.attrs["index"])


@rule(ops.WORKGROUP_ID)
def _workgroup_id(s: Selector, node: Node) -> Value:
    return s.first_sgprs[-1]


@rule(ops.WORKITEM_ID)
def _workitem_id(s: Selector, node: Node) -> Value:
    return s.workitem


@rule(ops.BITCAST)
def _bitcast(s: Selector, node: Node) -> Value:
    return s.values[node.args[0]]


@rule(ops.VECTOR)
def _vector(s: Selector, node: Node) -> Value:
    words = tuple([word for value in s.operands(node) for word in words_in(value)])
    return words if len(words) > 1 else words[0]


@rule(ops.EXTRACT)
def _extract(s: Selector, node: Node) -> Value:
    words, first = words_in(s.values[node.args[0]]), node.attrs["word"]
    return words[first : first + 2] if node.dtype.itemsize == 8 else words[first]
