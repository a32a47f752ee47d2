"""Fields of a few bits, taken straight from the word that was loaded, past all the steps that isolate them."""

from __future__ import annotations

from rocroller.amdgpu.selection.emitter import Emitter, in_vgpr
from rocroller.amdgpu.selection.facts import constant_of
from rocroller.amdgpu.selection.selector import Selector
from rocroller.amdgpu.virtual import Value
from rocroller.ir import dtypes, ops
from rocroller.ir.nodes import Node

_ONE = dtypes.bits_of(1, dtypes.float32)


def origin_of(node: Node, width: int) -> tuple[Node, int]:
    """The earliest scalar that holds a value's low bits, and the bit at which they start there."""
    first = 0
    while node.args and not node.args[0].shape and node.args[0].dtype.itemsize <= 4:
        op, source, last = node.op, node.args[0], node.args[-1]
        number, shift = constant_of(last) if last.dtype in dtypes.INTEGERS else None, 0
        if op is ops.UNPACK:
            shift = 8 * node.dtype.itemsize * node.attrs["item"]
        elif op is ops.SHIFT_RIGHT and number is not None:
            shift = number
        elif op is ops.AND and number is not None:
            if ~number >> first & (1 << width) - 1:
                break
        elif op is not ops.BITCAST and not (op is ops.CAST and {node.dtype, source.dtype} <= dtypes.INTEGERS):
            break
        if first + shift + width > 8 * source.dtype.itemsize:
            break
        node, first = source, first + shift
    return node, first


def extracted(s: Selector, node: Node) -> Value | None:
    """A word's low bits, masked or sign-extended, as one instruction on their origin."""
    source, number = node.args[0], constant_of(node.args[1])
    if number is None or node.dtype not in (dtypes.int32, dtypes.uint32):
        return None
    if node.op is ops.AND and 0 < number < 255 and not number & number + 1:
        name, width = "v_bfe_u32", number.bit_length()
    elif node.op is ops.SHIFT_RIGHT and node.dtype == dtypes.int32 and source.op is ops.BITCAST and number:
        shifted = source.args[0]
        if shifted.op is not ops.SHIFT_LEFT or constant_of(shifted.args[1]) != number:
            return None
        name, width, source = "v_bfe_i32", 32 - number, shifted.args[0]
    else:
        return None
    origin, first = origin_of(source, width)
    is_shorter = origin is not source or node.op is not ops.AND
    return s.valu(name, s.values[origin], first, width) if is_shorter and in_vgpr(s.values.get(origin)) else None


def _nibble(s: Selector, node: Node) -> tuple[Value, int]:
    """A word that holds a 4-bit element, and which of its nibbles that is."""
    origin, first = origin_of(node, 4)
    return (s.values[node], 0) if first % 4 else (s.values[origin], first // 4)


def _two_floats(e: Emitter, word: Value, byte: int) -> Value:
    return e.valu("v_cvt_scalef32_pk_f32_fp4", word, _ONE, op_sel=byte)


def widened_float4(s: Selector, node: Node) -> Value:
    word, nibble = _nibble(s, node)
    return s.once(_two_floats, s.held("v", word), nibble // 2)[nibble % 2]


def _is_cast_from(node: Node, dtype: dtypes.DType) -> bool:
    return node.op is ops.CAST and node.args[0].dtype == dtype


def float4_pair(s: Selector, pack: Node) -> Value | None:
    """A byte's two elements as bfloat16, each times the same power of two or none, in one instruction."""
    nibbles, scales = [], set()
    for cast in pack.args:
        value = cast.args[0]
        is_scaled = value.op is ops.MULTIPLY and _is_cast_from(value.args[1], dtypes.float8_e8m0fnu)
        element = value.args[0] if is_scaled else value
        if not _is_cast_from(element, dtypes.float4_e2m1fn):
            return None
        nibbles.append(_nibble(s, element.args[0]))
        scales.add(s.values[value.args[1]] if is_scaled else _ONE)
    (word, low), high = nibbles
    if len(scales) > 1 or low % 2 or high != (word, low + 1):
        return None
    return s.valu("v_cvt_scalef32_pk_bf16_fp4", s.held("v", word), scales.pop(), op_sel=low // 2)
