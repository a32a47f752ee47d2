"""What the instruction table says about one instruction."""

from __future__ import annotations

from enum import Enum, IntEnum
from typing import NamedTuple

from rocroller.amdgpu.registers import Register


class Encoding(IntEnum):
    """VOP1, VOP2 and VOPC rows also have the long VOP3 form, and most have DPP and SDWA forms."""

    SOP1 = 0
    SOP2 = 1
    SOPK = 2
    SOPC = 3
    SOPP = 4
    SMEM = 5
    VOP1 = 6
    VOP2 = 7
    VOPC = 8
    VOP3 = 9
    VOP3P = 10
    MFMA = 11
    DS = 12
    MUBUF = 13
    FLAT = 14
    SCRATCH = 15
    GLOBAL = 16


class Unit(IntEnum):
    """What executes an instruction."""

    CONTROL = 0  # waits, nops, barriers, priorities, the end
    BRANCH = 1
    SALU = 2
    SMEM = 3
    VALU = 4
    MATRIX = 5
    LDS = 6
    VMEM = 7


class Counter(Enum):
    """How an instruction's completion is counted."""

    VM = "vmcnt, in order"
    LDS = "lgkmcnt, in order"
    SCALAR = "lgkmcnt, in any order"
    FLAT = "vmcnt and lgkmcnt, in any order"


class Slot(NamedTuple):
    """One operand of a row.

    `takes` has a letter for each thing that may stand there: `s` a scalar register (VCC, M0 and EXEC included), `v` a
    VGPR, `a` an AGPR, `c` an inline constant, `k` any 32-bit constant (where the instruction has room for a literal),
    `i` an integer held in the instruction itself, `l` a label, and `-` None, which assembly spells `off`.

    `dwords` is 0 where the width depends on the rest of the instruction: a memory address, or an f8f6f4 operand."""

    field: str  # in the encoding: dst, sdst, src0, src1, src2, addr, data, data1, base, soffset, imm, ...
    takes: str
    dwords: int
    type: str  # b32, i16, f64, pk_f16, ...: it decides the bits of an inline constant, and whether neg and abs apply


class Matrix(NamedTuple):
    """An MFMA computes `blocks` products of m x k by k x n, and holds the matrix unit for `passes` of four cycles."""

    m: int
    n: int
    k: int
    blocks: int
    a: str  # f64, f32, xf32, f16, bf16, i8, fp8, bf8, or f8f6f4, where cbsz and blgp choose the formats
    b: str
    result: str
    passes: int  # doubled for f8f6f4 with an 8-bit operand: ask `Instruction.passes`


class Row:
    """One instruction.

    `slots` lists the operands in the order of LLVM's assembly, which puts results first. Carries and compare results
    are always listed, even where the short encoding implies VCC. `reads` and `writes` are positions in `slots`; a tied
    operand (the accumulator of `v_fmac_f32`, the data of a returning buffer atomic) is listed once and is in both.

    `name` is the mnemonic, except where one mnemonic has several operand lists: returning memory atomics end in `_rtn`
    and buffer loads to LDS end in `_lds`. Their rows set the bit that selects the variant.

    `traits` may hold:
        load, store, atomic     what it does to its memory (an atomic has all three)
        returns                 a vector memory atomic that gives the old value
        two                     ds_read2 or ds_write2: two addresses per lane
        to_lds                  loads from global memory into LDS at M0
        cache                   writes back or invalidates a cache; with `drains`, only after vmcnt(0)
        branch                  may go to its label
        jump                    never falls through
        end                     ends the wave
        trans, dot              runs on the transcendental or dot-product path
        lane                    reads or writes one lane: v_readlane, v_readfirstlane, v_writelane
        unmasked                a vector instruction that ignores EXEC
        relative                its register number is offset by M0
        swap                    trades lanes between two registers
        partial                 writes only a part of its result register
        op_sel                  VOP3 that takes op_sel; with `byte_sel`, bits 3:2 pick a byte of the result
        bitop3, scaled          takes a truth table; takes two scales
        mix                     v_fma_mix: op_sel_hi marks the sources that are f16, and defaults to 0
        plain                   has only its own encoding: no VOP3, DPP or SDWA form
        no_sdwa, no_dpp         lacks that form
        no_dst_sel              its SDWA form selects only from the source
        commutes                src0 and src1 may be exchanged
    """

    __slots__ = (
        "counter",
        "encoding",
        "implicit_read_mask",
        "implicit_reads",
        "implicit_write_mask",
        "implicit_writes",
        "matrix",
        "mnemonic",
        "name",
        "opcode",
        "processor",
        "reads",
        "slots",
        "traits",
        "unit",
        "writes",
    )

    def __init__(
        self,
        name: str,
        mnemonic: str,
        encoding: Encoding,
        opcode: int,
        slots: tuple[Slot, ...],
        reads: tuple[int, ...],
        writes: tuple[int, ...],
        implicit_reads: tuple[Register, ...],
        implicit_writes: tuple[Register, ...],
        unit: Unit,
        counter: Counter | None,
        traits: frozenset[str],
        processor: str,
        matrix: Matrix | None,
    ) -> None:
        self.name = name
        self.mnemonic = mnemonic
        self.encoding = encoding
        self.opcode = opcode
        self.slots = slots
        self.reads = reads
        self.writes = writes
        self.implicit_reads = implicit_reads  # of SCC, VCC, EXEC and M0
        self.implicit_writes = implicit_writes
        self.implicit_read_mask = sum([register.mask for register in implicit_reads])
        self.implicit_write_mask = sum([register.mask for register in implicit_writes])
        self.unit = unit
        self.counter = counter
        self.traits = traits
        self.processor = processor  # whose table this is in
        self.matrix = matrix

    def __repr__(self) -> str:
        return f"<Row {self.name}>"
