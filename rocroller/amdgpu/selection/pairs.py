"""Packed float32 arithmetic: one instruction for the same operation on two adjacent words.

Pairs start at the words of a vector and the halves of a word, and spread to the results of paired operations. The
second of a pair so depends on nothing that the first does not, and both are computed in the place of the first."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING

from rocroller.amdgpu.features import Feature
from rocroller.amdgpu.isa.constants import is_inline
from rocroller.amdgpu.targets import has
from rocroller.amdgpu.virtual import Value, Word, is_scalar
from rocroller.ir import dtypes, ops
from rocroller.ir.nodes import Node, Region

if TYPE_CHECKING:
    from rocroller.amdgpu.selection.selector import Selector

_PACKED = {ops.ADD: "v_pk_add_f32", ops.SUBTRACT: "v_pk_add_f32", ops.MULTIPLY: "v_pk_mul_f32", ops.FMA: "v_pk_fma_f32"}

# These have no packed form, but their results can feed one.
_PAIRED = {*_PACKED, ops.CAST, ops.WHERE, ops.NATIVE_EXP2, ops.NATIVE_LOG2, ops.NATIVE_RECIPROCAL, ops.NATIVE_RSQRT}


def _unsigned(node: Node) -> Node:
    return node.args[0] if node.op is ops.NEGATIVE else node


def find_pairs(region: Region) -> dict[Node, Node]:
    """The second of each pair in a region, by its first."""
    candidates = [node for node in region.body if node.op in _PAIRED and node.dtype == dtypes.float32]
    pairs: dict[Node, Node] = {}
    firsts: dict[Node, Node] = {}  # by the second
    waiting: dict[Hashable, tuple[Node, int]] = {}
    for node in candidates:
        key: list[Hashable] = [node.op]
        upper = 0  # a bit for each operand that is the upper word of its pair
        for arg in node.args:
            if arg.op is ops.NEGATIVE:
                key.append(ops.NEGATIVE)
                arg = arg.args[0]
            if arg.op is ops.EXTRACT and arg.args[0].op is not ops.VECTOR:
                word = arg.attrs["word"]
                key += arg.args[0], word >> 1
                upper = upper << 1 | word & 1
            elif arg.op is ops.UNPACK and arg.dtype.itemsize == 2:
                key += arg.args[0], arg.dtype
                upper = upper << 1 | arg.attrs["item"]
            elif arg.op in ops.COMPARISONS and arg.args[1].op is ops.CONSTANT:
                key.append(arg.args[0])  # the second's comparison can be made as early as the first's
            else:
                key.append(firsts.get(arg, arg))
                upper = upper << 1 | (arg in firsts)
        first, first_upper = waiting.setdefault(shared := tuple(key), (node, upper))
        if upper != first_upper and not first_upper & ~upper:
            pairs[first], firsts[node] = node, first
            del waiting[shared]
    return pairs


def _is_upper(value: Value) -> bool:
    return type(value) is Word and value.index % 2 == 1


def _repeated(s: Selector, value: Value, file: str, position: int) -> tuple[Value, int]:
    """An operand that holds the value, and which of its halves does.

    While an MFMA runs, gfx950 may read zero for an upper half that a source after the first gives to the low result."""
    is_paired = type(value) is Word and value.file == file and value.group and value.index | 1 < len(value.group)
    if is_paired and not (position and _is_upper(value) and has(s.processor, Feature.LOSES_HIGH_WORDS)):
        return value.group[value.index & ~1 :][:2], value.index & 1
    return s.held(file, (value, value)), 0


def select_pair(s: Selector, first: Node, second: Node) -> None:
    if first.op not in _PACKED:
        halves = s.value(first), s.value(second)
        if s.can_hold(halves):
            s.held("v", halves)
        return
    operands: list[Value] = []
    sources = [
        (s.value(_unsigned(a)), s.value(_unsigned(b)), (a.op is ops.NEGATIVE) ^ (n == 1 and first.op is ops.SUBTRACT))
        for n, (a, b) in enumerate(zip(first.args, second.args, strict=True))
    ]
    if _is_upper(sources[1][0]) and sources[1][0] is sources[1][1]:  # it needs no copy as the first source
        sources[:2] = sources[1::-1]
    negated, op_sel, op_sel_hi = 0, 0, 7
    file = "s"  # until the constant bus is taken
    for n, (low, high, is_negated) in enumerate(sources):
        negated |= is_negated << n
        if low != high:
            operands.append(s.held("v", (low, high)))
            continue
        if type(low) is int and is_inline(low, "pk_f32"):
            operand, half = low, 0
        elif is_scalar(low):
            (operand, half), file = _repeated(s, low, file, n), "v"
        else:
            operand, half = _repeated(s, low, "v", n)
        operands.append(operand)
        op_sel, op_sel_hi = op_sel | half << n, op_sel_hi ^ (1 - half) << n
    result = s.values[first], s.values[second] = s.new("v", 2)
    modifiers = {"neg": negated, "neg_hi": negated, "op_sel": op_sel, "op_sel_hi": op_sel_hi}
    s.emit(_PACKED[first.op], (result, *operands), modifiers if negated or op_sel or op_sel_hi != 7 else {})
