"""Comparisons and choices. A bool is a mask with a bit for each lane; one that is uniform can also be had in SCC."""

from __future__ import annotations

from rocroller.amdgpu.registers import EXEC
from rocroller.amdgpu.selection.emitter import Emitter
from rocroller.amdgpu.selection.selector import Selector, rule
from rocroller.amdgpu.targets import TYPE_NAMES
from rocroller.amdgpu.virtual import ONES, Value, is_scalar
from rocroller.ir import dtypes, ops
from rocroller.ir.nodes import Node

TRUE, FALSE = (ONES, ONES), (0, 0)
SIGN = 1 << 31

# Each comparison's name in scalar, vector integer and vector float instructions.
_RELATIONS = {
    ops.EQUAL: ("eq", "eq", "eq"),
    ops.NOT_EQUAL: ("lg", "ne", "neq"),
    ops.LESS: ("lt", "lt", "lt"),
    ops.LESS_EQUAL: ("le", "le", "le"),
    ops.GREATER: ("gt", "gt", "gt"),
    ops.GREATER_EQUAL: ("ge", "ge", "ge"),
}
_MASK_LOGIC = {ops.AND: "s_and_b64", ops.OR: "s_or_b64", ops.XOR: "s_xor_b64", ops.INVERT: "s_not_b64"}
_WITH_INVERTED_SECOND = {ops.AND: "s_andn2_b64", ops.OR: "s_orn2_b64", ops.XOR: "s_xnor_b64"}


def _flip_sign(e: Emitter, word: Value) -> Value:
    return word ^ SIGN if type(word) is int else e.salu("s_xor_b32", word, SIGN)


def _compare_scalars(s: Selector, node: Node) -> tuple[int, bool]:
    (a, b), dtype, relation = s.operands(node), node.args[0].dtype, _RELATIONS[node.op][0]
    if dtype.itemsize == 4 or relation in ("eq", "lg"):
        s.salu(f"s_cmp_{relation}_{TYPE_NAMES[dtype] if dtype.itemsize == 4 else 'u64'}", a, b)
        return len(s.code) - 1, True
    # No scalar instruction orders 64-bit integers, but a subtraction borrows where the first is less.
    if relation in ("gt", "le"):
        a, b = b, a
    highs = [s.once(_flip_sign, x[1]) if dtype in dtypes.SIGNED else x[1] for x in (a, b)]
    first = len(s.code)
    s.salu("s_sub_u32", a[0], b[0])
    s.salu("s_subb_u32", *highs)
    return first, relation in ("lt", "gt")


def set_scc(s: Selector, condition: Node) -> tuple[int, bool]:
    """Test a condition on which all lanes agree. Gives where the test starts in the code, and SCC's value if true."""
    inverted = False
    while condition.op is ops.INVERT:
        condition, inverted = condition.args[0], not inverted
    if condition not in s.uniform_conditions:
        mask = s.held("s", s.values[condition])
        s.emit("s_and_b64", (s.new("s", 2), mask, EXEC))  # the bits of lanes that a last wave lacks mean nothing
    elif condition.op in _RELATIONS:
        first, when_true = _compare_scalars(s, condition)
        return first, when_true != inverted
    else:
        s.salu("s_cmp_lg_u64", s.values[condition], FALSE)
    return len(s.code) - 1, not inverted


def choose_scalar(s: Selector, condition: Node, if_true: Value, if_false: Value) -> Value:
    first, when_true = set_scc(s, condition)
    name = "s_cselect_b64" if type(if_true) is tuple else "s_cselect_b32"
    result = s.salu(name, if_true, if_false) if when_true else s.salu(name, if_false, if_true)
    s.glue(first)
    return result


@rule(*_RELATIONS)
def _compare(s: Selector, node: Node) -> Value:
    dtype = node.args[0].dtype
    if dtype in dtypes.FLOATS:
        return s.with_signs(f"v_cmp_{_RELATIONS[node.op][2]}_{TYPE_NAMES[dtype]}", node.args)
    a, b = s.operands(node)
    if is_scalar(a) and is_scalar(b):
        s.uniform_conditions.add(node)
        return choose_scalar(s, node, TRUE, FALSE)
    return s.valu(f"v_cmp_{_RELATIONS[node.op][1]}_{TYPE_NAMES[dtype]}", a, b)


def mask_logic(s: Selector, node: Node) -> Value:
    if s.uniform_conditions.issuperset(node.args):
        s.uniform_conditions.add(node)
    elif node.op is ops.AND and any(arg in s.uniform_conditions or arg in s.partly_uniform for arg in node.args):
        s.partly_uniform.add(node)
    if node.op in _WITH_INVERTED_SECOND:
        for plain, inverted in (node.args, node.args[::-1]):
            if inverted.op is ops.INVERT:
                return s.salu(_WITH_INVERTED_SECOND[node.op], s.values[plain], s.values[inverted.args[0]])
    return s.salu(_MASK_LOGIC[node.op], *s.operands(node))


@rule(ops.WHERE)
def _where(s: Selector, node: Node) -> Value:
    condition, first, second = node.args
    if condition.op is ops.INVERT:
        condition, first, second = condition.args[0], second, first
    mask, if_true, if_false = s.values[condition], s.values[first], s.values[second]
    if condition in s.uniform_conditions and not node.shape and is_scalar(if_true) and is_scalar(if_false):
        return choose_scalar(s, condition, if_true, if_false)
    if type(if_true) is tuple:
        pairs = zip(if_true, if_false, strict=True)
        return tuple([a if a == b else s.valu("v_cndmask_b32", b, a, mask) for a, b in pairs])
    return s.valu("v_cndmask_b32", if_false, if_true, mask)
