"""Integer arithmetic: on the scalar unit where all operands are scalar, and in halves where they have 64 bits."""

from __future__ import annotations

from typing import NamedTuple

from rocroller.amdgpu.features import Feature
from rocroller.amdgpu.isa.constants import is_inline
from rocroller.amdgpu.selection.emitter import Emitter, in_vgpr
from rocroller.amdgpu.selection.facts import constant_of
from rocroller.amdgpu.selection.selector import Selector, unselectable
from rocroller.amdgpu.targets import has
from rocroller.amdgpu.virtual import ONES, Value, Word, is_scalar
from rocroller.ir import dtypes, ops
from rocroller.ir.nodes import Node


class _Names(NamedTuple):
    scalar: str
    vector: str = ""
    reversed: str = ""  # a vector instruction that takes the operands the other way round
    identity: int | None = None  # the second operand that changes nothing


_UNSIGNED = {
    ops.ADD: _Names("s_add_i32", "v_add_u32", identity=0),
    ops.SUBTRACT: _Names("s_sub_i32", "v_sub_u32", "v_subrev_u32", identity=0),
    ops.MULTIPLY: _Names("s_mul_i32", "v_mul_lo_u32", identity=1),
    ops.MULTIPLY_HIGH: _Names("s_mul_hi_u32", "v_mul_hi_u32"),
    ops.AND: _Names("s_and_b32", "v_and_b32", identity=ONES),
    ops.OR: _Names("s_or_b32", "v_or_b32", identity=0),
    ops.XOR: _Names("s_xor_b32", "v_xor_b32", identity=0),
    ops.MINIMUM: _Names("s_min_u32", "v_min_u32"),
    ops.MAXIMUM: _Names("s_max_u32", "v_max_u32"),
    ops.SHIFT_LEFT: _Names("s_lshl_b32", "", "v_lshlrev_b32", identity=0),
    ops.SHIFT_RIGHT: _Names("s_lshr_b32", "", "v_lshrrev_b32", identity=0),
}
_SIGNED = _UNSIGNED | {
    ops.MULTIPLY_HIGH: _Names("s_mul_hi_i32", "v_mul_hi_i32"),
    ops.MINIMUM: _Names("s_min_i32", "v_min_i32"),
    ops.MAXIMUM: _Names("s_max_i32", "v_max_i32"),
    ops.SHIFT_RIGHT: _Names("s_ashr_i32", "", "v_ashrrev_i32", identity=0),
}
_ORDERED = frozenset({ops.SUBTRACT, ops.SHIFT_LEFT, ops.SHIFT_RIGHT})
_ZERO_ABSORBS = frozenset({ops.AND, ops.MULTIPLY, ops.MULTIPLY_HIGH})

# outer(inner(a, b), c) as one vector instruction on (a, b, c).
_FUSED = {
    (ops.ADD, ops.SHIFT_LEFT): "v_lshl_add_u32",
    (ops.ADD, ops.MULTIPLY): "v_mad_u32_u24",
    (ops.ADD, ops.ADD): "v_add3_u32",
    (ops.ADD, ops.XOR): "v_xad_u32",
    (ops.OR, ops.SHIFT_LEFT): "v_lshl_or_b32",
    (ops.OR, ops.AND): "v_and_or_b32",
    (ops.OR, ops.OR): "v_or3_b32",
    (ops.SHIFT_LEFT, ops.ADD): "v_add_lshl_u32",
    (ops.AND, ops.SHIFT_RIGHT): "v_bfe_u32",
    (ops.MINIMUM, ops.MINIMUM): "v_min3_{}32",
    (ops.MAXIMUM, ops.MAXIMUM): "v_max3_{}32",
}
_WIDE_SHIFTS = {
    (ops.SHIFT_LEFT, False): ("s_lshl_b64", "v_lshlrev_b64"),
    (ops.SHIFT_LEFT, True): ("s_lshl_b64", "v_lshlrev_b64"),
    (ops.SHIFT_RIGHT, False): ("s_lshr_b64", "v_lshrrev_b64"),
    (ops.SHIFT_RIGHT, True): ("s_ashr_i64", "v_ashrrev_i64"),
}
_CARRY_CHAINS = {
    ops.ADD: (("s_add_u32", "s_addc_u32"), ("v_add_co_u32", "v_addc_co_u32")),
    ops.SUBTRACT: (("s_sub_u32", "s_subb_u32"), ("v_sub_co_u32", "v_subb_co_u32")),
}
OPERATIONS = (*_UNSIGNED, ops.NEGATIVE, ops.INVERT, ops.LEADING_ZEROS)


def word_op(e: Emitter, op: ops.Op, a: Value, b: Value, signed: bool = False) -> Value:
    """An operation on two words."""
    names = (_SIGNED if signed else _UNSIGNED)[op]
    if type(a) is int and op not in _ORDERED:
        a, b = b, a
    if type(b) is int:
        if b == names.identity:
            return a
        if b == 0 and op in _ZERO_ABSORBS:
            return 0
    if not in_vgpr(b):
        if not in_vgpr(a):
            return e.salu(names.scalar, a, b)
        if names.reversed:
            return e.valu(names.reversed, b, a)
    return e.valu(names.vector, a, b) if names.vector else e.valu(names.reversed, b, a)


def _as_binary(s: Selector, node: Node) -> tuple[ops.Op, Value, Value]:
    """A 32-bit operation with its operands, where multiplying by a power of two is a shift."""
    a, b = s.values[node.args[0]], s.values[node.args[1]]
    if node.op is ops.MULTIPLY:
        for x, factor in ((a, b), (b, a)):
            if type(factor) is int and factor.bit_count() == 1:
                return ops.SHIFT_LEFT, x, factor.bit_length() - 1
    return node.op, a, b


def _has_short_factors(s: Selector, product: Node) -> bool:
    return all(s.facts.largest(factor) < 1 << 24 for factor in product.args)


def _fused(s: Selector, outer: ops.Op, inner: Node, other: Value) -> Value | None:
    op, a, b = _as_binary(s, inner)
    name = _FUSED.get((outer, op))
    if name is None or (op is ops.MULTIPLY and not _has_short_factors(s, inner)):
        return None
    if op is ops.SHIFT_RIGHT:
        if type(other) is not int or other & other + 1 or type(b) is not int or not 0 < b <= 32 - other.bit_length():
            return None
        other = other.bit_length()
    scalars = {x for x in (a, b, other) if (x.file == "s" if type(x) is Word else not is_inline(x, "b32"))}
    if len(scalars) > 1:
        return None
    return s.valu(name.format("i" if inner.dtype in dtypes.SIGNED else "u"), a, b, other)


def _binary(s: Selector, node: Node) -> Value:
    op, a, b = _as_binary(s, node)
    if in_vgpr(a) or in_vgpr(b):
        for inner in node.args:
            if inner.op in _UNSIGNED and s.is_private(inner):
                is_first = s.values[inner] is a
                if (is_first or op not in _ORDERED) and (fused := _fused(s, op, inner, b if is_first else a)):
                    return fused
        if op is ops.MULTIPLY and _has_short_factors(s, node):
            return s.valu("v_mul_u32_u24", a, b)
    return word_op(s, op, a, b, node.dtype in dtypes.SIGNED)


def wide_sum(e: Emitter, op: ops.Op, a: Value, b: Value) -> Value:
    """The sum or the difference of two 64-bit integers."""
    if b[0] == 0:
        return a[0], word_op(e, op, a[1], b[1])
    scalar, vector = _CARRY_CHAINS[op]
    if is_scalar(a) and is_scalar(b):
        first = len(e.code)
        result = e.salu(scalar[0], a[0], b[0]), e.salu(scalar[1], a[1], b[1])
        e.glue(first)
        return result
    if op is ops.ADD and "v_lshl_add_u64" in e.isa:
        return e.valu("v_lshl_add_u64", a, 0, b)
    low, carry = e.valu_with_mask(vector[0], a[0], b[0])
    return low, e.valu_with_mask(vector[1], a[1], b[1], carry)[0]


def _fits_int32(node: Node) -> bool:
    if node.op is ops.CAST:
        return bool(node.args[0].dtype == dtypes.int32)
    constant = constant_of(node)
    return constant is not None and -(1 << 31) <= constant < 1 << 31


def _wide_product(s: Selector, node: Node) -> Value:
    a, b = s.operands(node)
    for x, factor in ((a, constant_of(node.args[1])), (b, constant_of(node.args[0]))):
        if factor is not None and factor > 0 and factor.bit_count() == 1:
            return _wide_shift(s, ops.SHIFT_LEFT, x, factor.bit_length() - 1, False)
    signed = all(map(_fits_int32, node.args))  # then the low words say all
    if in_vgpr(a[0]) or in_vgpr(b[0]):
        low, high = s.valu_with_mask("v_mad_i64_i32" if signed else "v_mad_u64_u32", a[0], b[0], (0, 0))[0]
    else:
        low, high = word_op(s, ops.MULTIPLY, a[0], b[0]), word_op(s, ops.MULTIPLY_HIGH, a[0], b[0], signed)
    if not signed:
        for x, y in ((a[0], b[1]), (a[1], b[0])):
            high = word_op(s, ops.ADD, high, word_op(s, ops.MULTIPLY, x, y))
    return low, high


def _wide_shift(e: Emitter, op: ops.Op, x: Value, count: Value, signed: bool) -> Value:
    if type(count) is int and count >= 32:
        if op is ops.SHIFT_LEFT:
            return 0, word_op(e, op, x[0], count - 32)
        return word_op(e, op, x[1], count - 32, signed), word_op(e, op, x[1], 31, True) if signed else 0
    if in_vgpr(count) and has(e.processor, Feature.MISREADS_SHIFT_COUNTS):
        return _shift_in_halves(e, op, x, count, signed)
    scalar, vector = _WIDE_SHIFTS[op, signed]
    return e.salu(scalar, x, count) if is_scalar(x) and is_scalar(count) else e.valu(vector, count, x)


def _shift_in_halves(e: Emitter, op: ops.Op, x: Value, count: Word, signed: bool) -> Value:
    """Where 64-bit shifts misread a count that is allocated the last VGPR. 32-bit ones take it modulo 32."""
    low, high = x
    if op is ops.SHIFT_LEFT:
        carried = word_op(e, ops.SHIFT_RIGHT, word_op(e, ops.SHIFT_RIGHT, low, 1), e.valu("v_not_b32", count))
        near = word_op(e, op, low, count), e.valu("v_lshl_or_b32", high, count, carried)
        far = 0, near[0]
    else:
        near = e.valu("v_alignbit_b32", high, low, count), word_op(e, op, high, count, signed)
        far = near[1], word_op(e, op, high, 31, True) if signed else 0
    is_far = e.valu("v_cmp_ne_u32", 0, word_op(e, ops.AND, count, 32))
    return tuple([e.valu("v_cndmask_b32", *words, is_far) for words in zip(near, far, strict=True)])


def _wide(s: Selector, node: Node) -> Value:
    op, (a, *rest) = node.op, s.operands(node)
    if op is ops.NEGATIVE:
        return wide_sum(s, ops.SUBTRACT, (0, 0), a)
    if op is ops.INVERT:
        op, rest = ops.XOR, [(ONES, ONES)]
    (b,) = rest
    if op in _CARRY_CHAINS:
        return wide_sum(s, op, a, b)
    if op is ops.MULTIPLY:
        return _wide_product(s, node)
    if op in (ops.SHIFT_LEFT, ops.SHIFT_RIGHT):
        return _wide_shift(s, op, a, b[0], node.dtype in dtypes.SIGNED)
    if op in (ops.AND, ops.OR, ops.XOR):
        return word_op(s, op, a[0], b[0]), word_op(s, op, a[1], b[1])
    raise unselectable(node)


def integer(s: Selector, node: Node) -> Value:
    if node.dtype.itemsize == 8:
        return _wide(s, node)
    if node.op in _UNSIGNED:
        return _binary(s, node)
    x = s.values[node.args[0]]
    if node.op is ops.LEADING_ZEROS:
        return s.valu("v_ffbh_u32", x) if in_vgpr(x) else s.salu("s_flbit_i32_b32", x)
    return word_op(s, ops.SUBTRACT, 0, x) if node.op is ops.NEGATIVE else word_op(s, ops.XOR, x, ONES)
