"""What a wave's lanes do together: matrix products and exchanges."""

from __future__ import annotations

from collections.abc import Mapping

from rocroller.amdgpu.machine import NO_MODIFIERS
from rocroller.amdgpu.selection.conversions import locate
from rocroller.amdgpu.selection.emitter import Emitter, in_vgpr
from rocroller.amdgpu.selection.integers import word_op
from rocroller.amdgpu.selection.selector import Selector, rule
from rocroller.amdgpu.targets import F8F6F4, WAVE
from rocroller.amdgpu.virtual import Op, Value, Word, words_in
from rocroller.ir import dtypes, ops
from rocroller.ir.nodes import Node

# The DPP control under which each lane reads lane ^ mask.
_DPP_XOR = {1: 0xB1, 2: 0x4E, 3: 0x1B, 7: 0x141, 8: 0x128, 15: 0x140}
_SWAPS = {16: "v_permlane16_swap_b32", 32: "v_permlane32_swap_b32"}
_ROW = 16
_OF_THREE = ("v_minimum3_f32", "v_maximum3_f32")  # without a DPP form, and on the targets that have swaps
# Commutative operations that can read one operand from another lane.
_COMBINERS = {
    dtypes.float32: {
        **{ops.ADD: "v_add_f32", ops.MULTIPLY: "v_mul_f32", ops.FMIN: "v_min_f32", ops.FMAX: "v_max_f32"},
        **dict(zip((ops.MINIMUM, ops.MAXIMUM), _OF_THREE, strict=True)),
    },
    dtypes.int32: {ops.ADD: "v_add_u32", ops.MINIMUM: "v_min_i32", ops.MAXIMUM: "v_max_i32"},
    dtypes.uint32: {ops.ADD: "v_add_u32", ops.MINIMUM: "v_min_u32", ops.MAXIMUM: "v_max_u32"},
}


@rule(ops.MMA)
def _multiply(s: Selector, node: Node) -> Value:
    """The sums stay in their registers where nothing else needs the old ones."""
    values, sums = s.values, node.args[2]
    a, b, c = s.held("v", values[node.args[0]]), s.held("v", values[node.args[1]]), values[sums]
    reads = [*words_in(a), *words_in(b)]
    if c[0] == 0 and not any(c):
        d, c = s.new("v", len(c)), 0
    else:
        d = c = s.held("v", c)
        reads += c
        is_own = sums.op in (ops.MMA, ops.PARAMETER) and c == values[sums]
        if not (is_own and s.uses[sums] == 1 and c[0].depth == s.depth):
            d = s.new("v", len(c))
            s.merges.append((2 * s.scopes[s.depth].block.loops, d[0], c[0]))
    name, scales, modifiers = _variant(s, node)
    s.code.append(Op(s.isa[name], (d, a, b, c, *scales), reads + scales, d, modifiers, s.line))
    return d


def _variant(s: Selector, node: Node) -> tuple[str, list[Word], Mapping[str, int]]:
    """A product's instruction, the registers that hold its scales, and what names its formats and their bytes."""
    instruction = node.attrs["instruction"]
    if instruction.scales is None:
        return instruction.name, [], NO_MODIFIERS
    modifiers = dict(zip(("cbsz", "blgp"), map(F8F6F4.index, instruction.operands), strict=True))
    if len(node.args) == 3:
        return instruction.name, [], modifiers
    (a, first), (b, second) = (locate(s, scale) for scale in node.args[3:])
    modifiers |= {"op_sel": first & 1 | (second & 1) << 1, "op_sel_hi": first >> 1 | second & 2}
    return instruction.name.replace("mfma", "mfma_scale"), [s.held("v", a), s.held("v", b)], modifiers


def _through_dpp(e: Emitter, name: str, mask: int, x: Word, *others: Word) -> Value:
    """An instruction whose first source is x in the lane `lane ^ mask` of the same row."""
    while mask not in _DPP_XOR:
        step = 7 if mask < 8 else 8 if mask < 12 else 15
        x, mask = e.valu("v_mov_b32", x, dpp=_DPP_XOR[step], bound_ctrl=1), mask ^ step
    return e.valu(name, x, *others, dpp=_DPP_XOR[mask], bound_ctrl=1)


def _partner_address(e: Emitter, workitem: Word, mask: int) -> Value:
    """ds_bpermute ignores the bits above a lane's number."""
    return e.valu("v_lshlrev_b32", 2, e.valu("v_xor_b32", mask, workitem))


@rule(ops.SHUFFLE_XOR)
def _shuffle_xor(s: Selector, node: Node) -> Value:
    x, mask = s.values[node.args[0]], node.attrs["mask"]
    if not in_vgpr(x) or not mask:
        return x
    if mask < _ROW:
        return _through_dpp(s, "v_mov_b32", mask, x)
    if mask < WAVE // 2:
        return s.valu("ds_swizzle_b32", x, offset=mask << 10 | WAVE // 2 - 1)
    return s.valu("ds_bpermute_b32", s.once(_partner_address, s.workitem, mask), x)


def combine_across_lanes(s: Selector, node: Node) -> Value | None:
    """A step of a reduction, with its exchange folded in."""
    name = _COMBINERS.get(node.dtype, {}).get(node.op)
    for shuffle, other in (node.args, node.args[::-1]):
        if name is None or shuffle.op is not ops.SHUFFLE_XOR or not s.is_private(shuffle) or other in s.subtrees:
            continue
        x, y, mask = s.values[shuffle.args[0]], s.values[other], shuffle.attrs["mask"]
        if 0 < mask < _ROW and in_vgpr(y) and name not in _OF_THREE:
            return _through_dpp(s, name, mask, x, y)
        if x is y and _SWAPS.get(mask) in s.isa:
            # After the swap, one copy holds the lower partner's value in both lanes, and the other the upper's.
            copies = s.copy("v", x), s.copy("v", x)
            s.emit(_SWAPS[mask], copies)
            return s.valu(name, *copies, *copies[: name in _OF_THREE])
    return None


@rule(ops.SHUFFLE)
def _shuffle(s: Selector, node: Node) -> Value:
    x, lane = s.operands(node)
    if not in_vgpr(x):
        return x
    if not in_vgpr(lane):
        return s.valu("v_readlane_b32", x, lane)
    return s.valu("ds_bpermute_b32", s.once(word_op, ops.SHIFT_LEFT, lane, 2), x)
