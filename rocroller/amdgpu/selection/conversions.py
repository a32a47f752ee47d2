"""Casts, and the packing of narrow scalars. One of those stands in a word's low bits, under bits that mean nothing."""

from __future__ import annotations

from collections.abc import Sequence

from rocroller.amdgpu.machine import PRESERVE
from rocroller.amdgpu.selection.emitter import Emitter, in_vgpr
from rocroller.amdgpu.selection.facts import constant_of
from rocroller.amdgpu.selection.fields import float4_pair, widened_float4
from rocroller.amdgpu.selection.integers import word_op
from rocroller.amdgpu.selection.selector import Selector, rule, unselectable
from rocroller.amdgpu.targets import TYPE_NAMES
from rocroller.amdgpu.virtual import Value, words_in
from rocroller.ir import dtypes, ops
from rocroller.ir.nodes import Node

_HIGH_HALF = 5  # as SDWA selects it
_INTO_HIGH_HALF = {"dst_sel": _HIGH_HALF, "dst_unused": PRESERVE}
_EXTENDING_LOADS = (ops.GLOBAL_LOAD, ops.SHARED_LOAD)
_PAIR_CONVERSIONS = {dtypes.float16: "v_cvt_pk_f16_f32", dtypes.bfloat16: "v_cvt_pk_bf16_f32"}


def locate(s: Selector, node: Node) -> tuple[Value, int]:
    """A word that holds a narrow scalar without any shifting, and the byte at which it starts there."""
    size = node.dtype.itemsize
    while node.op is ops.BITCAST:
        node = node.args[0]
    if node.op is ops.UNPACK:
        return s.values[node.args[0]], size * node.attrs["item"]
    if node.op is ops.CAST and (whole := node.args[0]).op is ops.SHIFT_RIGHT and node.dtype in dtypes.INTEGERS:
        count = constant_of(whole.args[1])
        if count is not None and whole.dtype.itemsize == 4 and count % (8 * size) == 0:
            return s.values[whole.args[0]], count // 8
    return s.values[node], 0


@rule(ops.UNPACK)
def _unpack(s: Selector, node: Node) -> Value:
    word, byte = locate(s, node)
    return word >> 8 * byte if type(word) is int else word_op(s, ops.SHIFT_RIGHT, word, 8 * byte)


def _permuted(e: Emitter, sources: Sequence[tuple[Value, int]]) -> Value:
    """A word whose low bytes are these bytes of other words."""
    words = list(dict.fromkeys([word for word, _ in sources]))
    if len(words) > 2:
        low, high = _permuted(e, sources[:2]), _permuted(e, sources[2:])
        return _permuted(e, [(low, 0), (low, 1), (high, 0), (high, 1)])
    if all(type(word) is int for word in words):
        return sum((word >> 8 * byte & 255) << 8 * n for n, (word, byte) in enumerate(sources))
    choices = [4 * words.index(word) + byte for word, byte in sources]
    if choices == list(range(len(sources))):
        return words[0]
    return e.valu("v_perm_b32", words[-1], words[0], int.from_bytes(bytes(choices), "little"))


def _to_float8(s: Selector, casts: Sequence[Node]) -> Value:
    """Two or four casts from float32, in one word."""
    name = f"v_cvt_pk_{TYPE_NAMES[casts[0].dtype]}_f32"
    sources = [s.held("v", s.values[cast.args[0]]) for cast in casts]
    word = s.new("v")
    s.emit(name, (word, *sources[:2])).reads = sources[:2]
    if sources[2:]:
        s.emit(name, (word, *sources[2:]), {"op_sel": 0b1000})
    return word


@rule(ops.PACK)
def _pack(s: Selector, node: Node) -> Value:
    dtype = node.args[0].dtype
    if dtype in dtypes.MINIFLOATS and all(arg.op is ops.CAST for arg in node.args):
        return _to_float8(s, node.args)
    if dtype in _PAIR_CONVERSIONS and all(arg.op is ops.CAST for arg in node.args):
        if dtype == dtypes.bfloat16 and (pair := float4_pair(s, node)):
            return pair
        if _PAIR_CONVERSIONS[dtype] in s.isa:
            return s.with_signs(_PAIR_CONVERSIONS[dtype], [arg.args[0] for arg in node.args])
        low, high = (s.values[arg.args[0]] for arg in node.args)
        if in_vgpr(high):
            word = s.valu("v_cvt_f16_f32", low)
            s.emit("v_cvt_f16_f32", (word, high), _INTO_HIGH_HALF).reads = high, word
            return word
    places = [locate(s, arg) for arg in node.args]
    return _permuted(s, [(word, first + n) for word, first in places for n in range(dtype.itemsize)])


def _extended(s: Selector, node: Node) -> Value:
    """A narrow integer as a word."""
    if node.op in _EXTENDING_LOADS:
        return s.values[node]
    (word, byte), width = locate(s, node), 8 * node.dtype.itemsize
    kind = "i32" if node.dtype in dtypes.SIGNED else "u32"
    if in_vgpr(word):
        return s.valu(f"v_bfe_{kind}", word, 8 * byte, width)
    return s.salu(f"s_bfe_{kind}", word, width << 16 | 8 * byte)


def _between_integers(s: Selector, node: Node) -> Value:
    (source,) = node.args
    value = _extended(s, source) if source.dtype.itemsize < 4 else s.values[source]
    if node.dtype.itemsize < 8:
        return words_in(value)[0]
    if type(value) is tuple:
        return value
    may_be_negative = source.dtype in dtypes.SIGNED and (source.dtype.itemsize < 4 or s.facts.largest(source) >> 31)
    return value, word_op(s, ops.SHIFT_RIGHT, value, 31, signed=True) if may_be_negative else 0


def _widened(s: Selector, source: Node) -> Value:
    if source.dtype == dtypes.float4_e2m1fn:
        return widened_float4(s, source)
    word, byte = locate(s, source)
    if source.dtype == dtypes.float8_e8m0fnu:  # the first code is subnormal, and the last stands for NaN
        exponent = s.valu("v_lshlrev_b32", 23, s.valu("v_bfe_u32", word, 8 * byte, 8))
        power = s.valu("v_max_u32", 1 << 22, exponent)
        return s.valu("v_fma_f32", power, 0, power)
    if source.dtype == dtypes.bfloat16:
        return word_op(s, ops.AND, word, 0xFFFF0000) if byte else word_op(s, ops.SHIFT_LEFT, word, 16)
    if type(word) is int:
        word = s.held("s", word)
    if source.dtype in dtypes.MINIFLOATS:
        name = f"v_cvt_f32_{TYPE_NAMES[source.dtype]}"
        return s.valu(name, s.held("v", word), src0_sel=byte)
    return s.valu("v_cvt_f32_f16", word, src0_sel=_HIGH_HALF) if byte else s.valu("v_cvt_f32_f16", word)


@rule(ops.CAST)
def _cast(s: Selector, node: Node) -> Value:
    (source,), dtype = node.args, node.dtype
    if source.dtype in dtypes.INTEGERS and dtype in dtypes.INTEGERS:
        return _between_integers(s, node)
    if source.dtype in dtypes.NARROW_FLOATS and dtype == dtypes.float32:
        return _widened(s, source)
    if dtype in dtypes.MINIFLOATS:
        return _to_float8(s, (node, node))
    if dtype == dtypes.bfloat16 and source.dtype == dtypes.float32:
        return s.with_signs(_PAIR_CONVERSIONS[dtype], (source, source))
    name = f"v_cvt_{TYPE_NAMES.get(dtype)}_{TYPE_NAMES.get(source.dtype)}"
    if name not in s.isa:
        raise unselectable(node)
    return s.with_signs(name, node.args) if source.dtype in dtypes.FLOATS else s.valu(name, s.values[source])
