"""Machine code as data: what the back end makes, the encoder takes, and the decoder gives back.

    isa = table("gfx942")
    Instruction(isa["v_add_f32"], (vgpr(0), 0x3F800000, vgpr(1)), {"neg": 0b10})    # v_add_f32 v0, 1.0, -v1
    Instruction(isa["v_cmp_lt_i32"], (VCC, sgpr(4), vgpr(0)))
    Instruction(isa["buffer_load_dwordx4"], (vgpr(4, 4), vgpr(0), sgpr(8, 4), 0), {"offen": 1, "offset": 16})
    Instruction(isa["global_store_dword"], (vgpr(2, 2), vgpr(4), None))             # ... v[2:3], v4, off
    Instruction(isa["s_load_dwordx2"], (sgpr(4, 2), sgpr(0, 2), None), {"offset": 8})
    Instruction(isa["s_cbranch_scc1"], (loop,))

An operand is a `Register`, a `Label`, None for `off`, or an int. An int is the operand's bits at its slot's type:
1.0 is 0x3C00 as f16, 0x3F800000 as f32 and 0x3FF0000000000000 as f64. Negative ints stand for their two's complement;
the decoder gives unsigned bits. The encoder chooses between an inline constant and a literal, and between the short
and the long form. Before allocation the back end may put operands of its own in place of registers.

Modifiers are the encoding's fields, by name. One that is absent has its default, which is 0 unless shown:

    neg, abs, sext      bit i applies to source i; `neg` is neg_lo on packed instructions
    clamp, omod         omod: 1 doubles, 2 quadruples, 3 halves
    op_sel              bit i takes the high half of source i; on VOP3, bit 3 writes the high half of the result
    op_sel_hi, neg_hi   the same for a packed instruction's high result; op_sel_hi defaults to 7
    bitop3              the truth table of v_bitop3
    cbsz, abid, blgp    MFMA broadcasts, or the formats of f8f6f4; op_sel and op_sel_hi (default 0) pick scale bytes
    dpp                 selects the DPP form, and is its control; with row_mask (15), bank_mask (15), bound_ctrl
    src0_sel, src1_sel, dst_sel
                        any of them selects the SDWA form: 0-3 a byte, 4-5 a word, 6 (default) all
    dst_unused          SDWA: 0 pads with zeros, 1 extends the sign, 2 preserves
    e64                 the long form although the short one would do
    literal             bit i keeps source i a literal although it could be inline, as a linker leaves it
    offset              bytes; ds_read2 and ds_write2 have offset0 and offset1, in elements
    offen, idxen        a buffer address holds an offset, an index, or (index, offset)
    sc0, nt, sc1        cache controls; on gfx90a and on scalar loads, sc0 is glc and nt is slc
    vmcnt (63), lgkmcnt (15), expcnt (7)
                        the limits of s_waitcnt, which has no operands. On s_barrier, {"vmcnt": n} asks `insert_waits`
                        to leave at most n vector memory operations in flight there
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

from rocroller.amdgpu.isa.rows import Encoding, Row
from rocroller.ir.errors import Line

NO_MODIFIERS: Mapping[str, int] = MappingProxyType({})
WHOLE_DWORD, PRESERVE = 6, 2  # of SDWA's selects, and of its dst_unused
NO_WAIT = {"vmcnt": 63, "lgkmcnt": 15, "expcnt": 7}
_DEFAULTS = {
    "row_mask": 15,
    "bank_mask": 15,
    "src0_sel": WHOLE_DWORD,
    "src1_sel": WHOLE_DWORD,
    "dst_sel": WHOLE_DWORD,
    **NO_WAIT,
}


class Label:
    """A place in a kernel's code. It stands in the list before the instruction that it names."""

    __slots__ = ("name",)

    def __init__(self, name: str = "label") -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name


class Instruction:
    """A row with its operands. The decoder also sets `address`, in bytes from the kernel's entry."""

    __slots__ = ("address", "line", "modifiers", "operands", "row")
    address: int

    def __init__(
        self,
        row: Row,
        operands: Sequence[Any] = (),
        modifiers: Mapping[str, int] = NO_MODIFIERS,
        line: Line | None = None,
    ) -> None:
        self.row = row
        self.operands = operands
        self.modifiers = modifiers
        self.line = line

    def modifier(self, name: str) -> int:
        """A modifier's value, or its default."""
        if name in self.modifiers:
            return self.modifiers[name]
        if name == "op_sel_hi" and self.row.encoding is Encoding.VOP3P and "mix" not in self.row.traits:
            return 7
        return _DEFAULTS.get(name, 0)

    @property
    def is_sdwa(self) -> bool:
        modifiers = self.modifiers
        return "src0_sel" in modifiers or "src1_sel" in modifiers or "dst_sel" in modifiers

    @property
    def passes(self) -> int:
        """How long an MFMA holds the matrix unit, in fours of cycles; 0 for anything else."""
        matrix = self.row.matrix
        if matrix is None:
            return 0
        has_bytes = matrix.a == "f8f6f4" and min(self.modifier("cbsz"), self.modifier("blgp")) < 2
        return matrix.passes << has_bytes

    def __repr__(self) -> str:
        modifiers = "".join(f" {name}:{value}" for name, value in self.modifiers.items())
        return f"{self.row.name} {', '.join(map(str, self.operands))}".rstrip() + modifiers


Code = list[Instruction | Label]


class Argument(NamedTuple):
    """A run of bytes in the kernarg segment."""

    offset: int
    size: int
    kind: str = "by_value"  # the metadata's .value_kind: also global_buffer, hidden_block_count_x, ...
    name: str = ""


# What a kernel may ask to find in its first SGPRs, in the order that they are laid down, with their sizes.
USER_SGPRS = {
    "private_segment_buffer": 4,
    "dispatch_ptr": 2,
    "queue_ptr": 2,
    "kernarg_segment_ptr": 2,
    "dispatch_id": 2,
    "flat_scratch_init": 2,
    "private_segment_size": 1,
}
PRELOAD_ENTRY = 256  # firmware that preloads arguments starts this many bytes into the kernel
MOST_PRELOADED = 14  # dwords, beside the kernarg pointer


@dataclass(slots=True)
class Kernel:
    """A kernel's code, and all that its descriptor and metadata say.

    At entry the SGPRs hold `user_sgprs`, then `preloaded` dwords of arguments, then (from `user_sgpr_count`) the
    enabled `workgroup_ids`. v0 holds the lane's x, y and z at bits 0, 10 and 20.

    The back end gives the register counts that it used (highest index + 1; `sgprs` without VCC and the like). A kernel
    read from a code object has the counts that its descriptor grants, which are rounded up."""

    name: str
    code: Code
    arguments: Sequence[Argument] = ()
    vgprs: int = 1
    agprs: int = 0
    sgprs: int = 0
    lds_bytes: int = 0
    scratch_bytes: int = 0  # per lane
    max_workgroup_size: int = 1024
    workgroup_ids: tuple[bool, bool, bool] = (True, False, False)
    lane_id_dimensions: int = 1
    user_sgprs: tuple[str, ...] = ("kernarg_segment_ptr",)
    preloaded: int = 0
    preload_offset: int = 0  # the first preloaded dword of the kernarg segment
    kernarg_bytes: int = 0  # at least; the segment also covers every argument
    workgroup_info: bool = False  # an SGPR after the workgroup ids
    uses_scratch: bool = False  # implied by scratch_bytes. On gfx90a a last SGPR then holds the wave's scratch offset
    float_mode: int = 0xF0  # MODE bits 7:0: rounding (f32, then f16 and f64), then denormals likewise
    dx10_clamp: bool = True
    ieee_mode: bool = True
    fp16_overflow: bool = False

    @property
    def user_sgpr_count(self) -> int:
        return sum(USER_SGPRS[name] for name in self.user_sgprs) + self.preloaded

    @property
    def kernarg_size(self) -> int:
        return max([self.kernarg_bytes, *(argument.offset + argument.size for argument in self.arguments)])
