"""The least or greatest of float32 values. A tree of such operations is selected whole, three operands at a time."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rocroller.amdgpu.selection.emitter import in_vgpr
from rocroller.amdgpu.selection.selector import Selector
from rocroller.amdgpu.virtual import Value, Word
from rocroller.ir import ops
from rocroller.ir.nodes import Node

_MOST_OPERANDS = 64  # all are live until the tree's root
_NAN = 0x7FC00000


class _Names(NamedTuple):
    of_two: str  # these two ignore a NaN
    of_three: str
    propagating: str | None  # of three, where a NaN must win
    loses: str  # the comparison that holds when the first operand does not win


_LEAST = _Names("v_min_f32", "v_min3_f32", None, "v_cmp_ge_f32")
_GREATEST = _Names("v_max_f32", "v_max3_f32", None, "v_cmp_le_f32")
NAMES = {
    ops.FMIN: _LEAST,
    ops.FMAX: _GREATEST,
    ops.MINIMUM: _LEAST._replace(propagating="v_minimum3_f32"),
    ops.MAXIMUM: _GREATEST._replace(propagating="v_maximum3_f32"),
}


def _operands(s: Selector, node: Node) -> list[Node]:
    return [leaf for arg in node.args for leaf in s.subtrees.pop(arg, (arg,))]


def _folded(s: Selector, of_two: str | None, of_three: str, operands: Sequence[Node]) -> Value:
    """Two chains would hide no latency, so there is one."""
    result = s.with_signs(
        *((of_two, operands) if of_two and len(operands) == 2 else (of_three, [*operands, operands[0]][:3]))
    )
    for n in range(3, len(operands), 2):
        result = s.with_signs(of_three, [*operands[n : n + 2], operands[n]][:2], last=result)
    return result


def _partner(word: Value, others: Iterable[Value]) -> Value:
    """The word that follows this one in its group, or that could."""
    if type(word) is Word and word.group:
        return word.group[(word.index + 1) % len(word.group)]
    return next(iter(others), None)


def _any_nan(s: Selector, values: Sequence[Value]) -> Value:
    """A sum of squares is NaN only if a term is, and a packed instruction adds two. Other values are compared."""
    squares: Value = 0
    single: list[Value] = []
    waiting = dict.fromkeys(values)
    while waiting:
        del waiting[low := next(iter(waiting))]
        high = _partner(low, waiting)
        if len(values) > 4 and s.packs and high in waiting and s.can_hold((low, high)):
            del waiting[high]
            pair, modifiers = s.held("v", (low, high)), {} if squares else {"op_sel_hi": 3}
            s.emit("v_pk_fma_f32", (total := s.new("v", 2), pair, pair, squares), modifiers)
            squares = total
        else:
            single.append(low)
    single += squares or ()
    mask, *others = (s.valu("v_cmp_u_f32", single[n], single[n - 1]) for n in range(len(single) - 1, -1, -2))
    for other in others:
        mask = s.salu("s_or_b64", mask, other)
    return mask


def extreme(s: Selector, node: Node) -> Value:
    names, operands = NAMES[node.op], _operands(s, node)
    if s.facts.is_subtree(node) and len(operands) < _MOST_OPERANDS:
        s.subtrees[node] = operands
        return None
    if names.propagating is None:
        return _folded(s, names.of_two, names.of_three, operands)
    if names.propagating in s.isa:
        return _folded(s, None, names.propagating, operands)
    if len(operands) == 2:
        for x, y in (operands, operands[::-1]):
            if y.op is ops.CONSTANT and y.attrs["value"] == y.attrs["value"] and in_vgpr(s.values[x]):
                return s.valu("v_cndmask_b32", s.values[x], s.values[y], s.valu(names.loses, s.values[x], s.values[y]))
    mask = _any_nan(s, [s.values[operand] for operand in operands])
    return s.valu("v_cndmask_b32", _folded(s, names.of_two, names.of_three, operands), _NAN, mask)
