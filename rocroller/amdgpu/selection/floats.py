"""Floating-point arithmetic, which only the vector unit has."""

from __future__ import annotations

from rocroller.amdgpu.isa.constants import is_inline
from rocroller.amdgpu.selection import extremes
from rocroller.amdgpu.selection.division import divide, square_root32, square_root64
from rocroller.amdgpu.selection.emitter import in_vgpr
from rocroller.amdgpu.selection.integers import word_op
from rocroller.amdgpu.selection.selector import Selector
from rocroller.amdgpu.virtual import Value
from rocroller.ir import ops
from rocroller.ir.nodes import Node

_STEMS = {
    ops.ADD: "add",
    ops.SUBTRACT: "sub",
    ops.MULTIPLY: "mul",
    ops.FMA: "fma",
    ops.FMIN: "min",
    ops.FMAX: "max",
    ops.FLOOR: "floor",
    ops.CEIL: "ceil",
    ops.TRUNC: "trunc",
    ops.RINT: "rndne",
    ops.NATIVE_EXP2: "exp",
    ops.NATIVE_LOG2: "log",
    ops.NATIVE_RECIPROCAL: "rcp",
    ops.NATIVE_RSQRT: "rsq",
}
NAMES = {size: {op: f"v_{stem}_f{8 * size}" for op, stem in _STEMS.items()} for size in (4, 8)}
_SIGN_BIT = {ops.NEGATIVE: (ops.XOR, 1 << 31), ops.ABSOLUTE: (ops.AND, (1 << 31) - 1)}
OPERATIONS = (*_STEMS, *extremes.NAMES, *_SIGN_BIT, ops.DIVIDE, ops.SQRT)


def _fma_with_literal(s: Selector, node: Node) -> Value | None:
    """Polynomials are full of these, and each constant would otherwise take a register."""
    a, b, c = s.operands(node)
    if type(a) is int:
        a, b = b, a
    if not in_vgpr(a) or any(arg.op in _SIGN_BIT for arg in node.args):
        return None
    for name, literal, other in (("v_fmaak_f32", c, b), ("v_fmamk_f32", b, c)):
        if type(literal) is int and not is_inline(literal, "f32") and in_vgpr(other) and name in s.isa:
            result = s.new("v")
            s.emit(name, (result, a, b, c))
            return result
    return None


def floating(s: Selector, node: Node) -> Value:
    op, size = node.op, node.dtype.itemsize
    if op in _SIGN_BIT:
        x, (logic, bits) = s.values[node.args[0]], _SIGN_BIT[op]
        return word_op(s, logic, x, bits) if size == 4 else (x[0], word_op(s, logic, x[1], bits))
    if op is ops.DIVIDE:
        return divide(s, *s.operands(node))
    if op is ops.SQRT:
        return (square_root32 if size == 4 else square_root64)(s, *s.operands(node))
    if size == 8:
        if op is ops.SUBTRACT:
            return s.with_signs("v_add_f64", node.args, negated=0b10)
    elif op in extremes.NAMES:
        return extremes.extreme(s, node)
    elif op is ops.FMA and (result := _fma_with_literal(s, node)):
        return result
    return s.with_signs(NAMES[size][op], node.args)
