"""The table, the encoder, the printer and the decoder, against LLVM's assembler."""

import random
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rocroller.amdgpu.decode import decode, decode_one
from rocroller.amdgpu.encode import encode
from rocroller.amdgpu.isa import table
from rocroller.amdgpu.isa.formats import formats_of
from rocroller.amdgpu.machine import Instruction, Label
from rocroller.amdgpu.printer import instruction_text
from rocroller.amdgpu.registers import VCC, agpr, register, sgpr, vgpr
from rocroller.amdgpu.targets import PROCESSORS
from rocroller.ir.errors import CodeObjectError, CompilerBug, Line, TargetError
from rocroller.runtime.devices import AMD_ARCHITECTURES
from tests.amdgpu.samples import some_instruction
from tests.judges import llvm

ISA = table("gfx950")
ONE, TWO_AND_A_HALF = 0x3F800000, 0x40200000


@cache
def every_row(processor):
    """Each row in each of its formats, four times over."""
    rng = random.Random(processor)
    rows = [row for row in table(processor).values() if "branch" not in row.traits]
    return [some_instruction(rng, row, form, processor) for row in rows for form in formats_of(row) for _ in range(4)]


def llvm_bytes(text, processor):
    return llvm.sections(llvm.assemble(text, processor))[".text"][1]


@pytest.mark.parametrize("processor", PROCESSORS)
def test_llvm_assembles_every_row_to_our_bytes(processor):
    instructions = every_row(processor)
    texts = [instruction_text(instruction, processor) for instruction in instructions]
    expected, at = llvm_bytes("\n".join(texts), processor), 0
    for instruction, text in zip(instructions, texts, strict=True):
        ours = encode([instruction])
        assert ours.hex() == expected[at : at + len(ours)].hex(), text
        at += len(ours)
    assert at == len(expected)


@pytest.mark.parametrize("processor", PROCESSORS)
def test_decoding_undoes_encoding(processor):
    for instruction in every_row(processor):
        data = encode([instruction])
        decoded, size = decode_one(data, 0, processor)
        assert (decoded.row, decoded.operands, size) == (instruction.row, instruction.operands, len(data))
        assert encode([decoded]) == data, instruction


@pytest.mark.parametrize("processor", PROCESSORS)
def test_branches_reach_forwards_and_backwards(processor):
    isa, top, bottom = table(processor), Label("top"), Label("bottom")
    rows = sorted((row for row in isa.values() if "branch" in row.traits), key=lambda row: "jump" in row.traits)
    code = [top, *(Instruction(row, (label,)) for row in rows for label in (bottom, top)), bottom]
    code.append(Instruction(isa["s_endpgm"]))
    text = "\n".join(f"{item}:" if isinstance(item, Label) else instruction_text(item, processor) for item in code)
    assert encode(code) == llvm_bytes(text, processor)
    assert encode(decode(encode(code), processor, entries=(0, code[-3].address))) == encode(code)


# The text is written out, so that a mistake shared by the printer and the encoder cannot hide.
MEANINGS = {
    "v_add_f32_e32 v0, 1.0, v1": ("v_add_f32", (vgpr(0), ONE, vgpr(1))),
    "v_add_f32_e32 v0, 2.5, v1": ("v_add_f32", (vgpr(0), TWO_AND_A_HALF, vgpr(1))),
    "v_add_f32_e64 v0, v1, s2": ("v_add_f32", (vgpr(0), vgpr(1), sgpr(2))),
    "v_add_f32_e64 v0, |v1|, -v2": ("v_add_f32", (vgpr(0), vgpr(1), vgpr(2)), {"abs": 1, "neg": 2}),
    "v_mul_f32_e32 v0, 2.5, v1": ("v_mul_f32", (vgpr(0), TWO_AND_A_HALF, vgpr(1)), {"neg": 0}),
    "v_add_f16_e32 v0, -2.0, v1": ("v_add_f16", (vgpr(0), 0xC000, vgpr(1))),
    "v_add_u16_e32 v0, -3, v1": ("v_add_u16", (vgpr(0), 0xFFFD, vgpr(1))),
    "v_mul_f64 v[0:1], 0.5, s[2:3]": ("v_mul_f64", (vgpr(0, 2), 0x3FE << 52, sgpr(2, 2))),
    "v_fmac_f64_e32 v[0:1], 100.0, v[2:3]": ("v_fmac_f64", (vgpr(0, 2), 0x4059 << 48, vgpr(2, 2))),
    "v_cmp_lt_i32_e32 vcc, -17, v0": ("v_cmp_lt_i32", (VCC, -17, vgpr(0))),
    "v_cmp_lt_i32_e64 s[4:5], -16, v0": ("v_cmp_lt_i32", (sgpr(4, 2), -16, vgpr(0))),
    "v_fma_f32 v0, s1, s1, v2": ("v_fma_f32", (vgpr(0), sgpr(1), sgpr(1), vgpr(2))),
    "v_pk_add_f16 v0, v1, v2": ("v_pk_add_f16", (vgpr(0), vgpr(1), vgpr(2))),
    "v_mov_b32_dpp v0, v1 quad_perm:[0,0,0,0]": ("v_mov_b32", (vgpr(0), vgpr(1)), {"dpp": 0}),
    "v_cvt_f32_f16_sdwa v0, v1 dst_unused:UNUSED_PAD src0_sel:WORD_1": (
        "v_cvt_f32_f16",
        (vgpr(0), vgpr(1)),
        {"src0_sel": 5},
    ),
    "s_mov_b64 s[8:9], src_shared_base": ("s_mov_b64", (sgpr(8, 2), register(235, 2))),
    "s_mov_b64 s[0:1], -1": ("s_mov_b64", (sgpr(0, 2), -1)),
    "s_addc_u32 s1, s1, lit(0)": ("s_addc_u32", (sgpr(1), sgpr(1), 0), {"literal": 2}),
    "s_movk_i32 s0, -200": ("s_movk_i32", (sgpr(0), -200)),
    "s_load_dword s4, s[0:1], 0": ("s_load_dword", (sgpr(4), sgpr(0, 2), None)),
    "s_waitcnt vmcnt(17)": ("s_waitcnt", (), {"vmcnt": 17}),
    "ds_write_b64 v1, a[2:3] offset:8": ("ds_write_b64", (vgpr(1), agpr(2, 2)), {"offset": 8}),
    "global_load_dword v0, v[2:3], off offset:-4": ("global_load_dword", (vgpr(0), vgpr(2, 2), None), {"offset": -4}),
}


def test_instructions_mean_what_the_data_model_says():
    instructions = [Instruction(ISA[name], *rest) for name, *rest in MEANINGS.values()]
    assert encode(instructions).hex(" ", 4) == llvm_bytes("\n".join(MEANINGS), "gfx950").hex(" ", 4)


@pytest.mark.parametrize(
    "name, operands, modifiers",
    [
        ("v_add_f32", (vgpr(0), sgpr(0), sgpr(1)), {}),  # two scalars on the constant bus
        ("v_cndmask_b32", (vgpr(0), TWO_AND_A_HALF, vgpr(1), VCC), {}),
        ("v_fma_f32", (vgpr(0), TWO_AND_A_HALF, vgpr(1), vgpr(2)), {}),  # no literal in the long form
        ("s_add_u32", (sgpr(0), 1000, 2000), {}),
        ("s_mov_b32", (sgpr(0), 1 << 32), {}),
        ("s_mov_b64", (sgpr(0, 2), -1000), {}),  # a literal would not be sign-extended
        ("s_mov_b64", (sgpr(1, 2), 0), {}),
        ("s_load_dwordx4", (sgpr(100, 4), sgpr(0, 2), None), {}),
        ("v_fmac_f64", (vgpr(0, 2), 0x3FB999999999999A, vgpr(2, 2)), {}),  # 0.1 needs its low half
        ("v_mov_b32", (vgpr(0), agpr(0)), {}),
        ("v_mov_b32", (vgpr(0, 2), vgpr(2)), {}),
        ("v_mov_b32", (vgpr(0),), {}),
        ("v_mov_b32", (vgpr(0), 1.5), {}),
        ("v_mov_b32", (vgpr(0), vgpr(1)), {"offset": 4}),
        ("ds_read_b64", (vgpr(1, 2), vgpr(0)), {}),
        ("ds_read_b32", (vgpr(1), vgpr(0)), {"offset": 1 << 16}),
        ("ds_read_b32", (vgpr(1), vgpr(0)), {"offset": -4}),
        ("global_load_dword", (vgpr(0), vgpr(2, 2), None), {"offset": 4096}),
        ("global_load_dword", (vgpr(0), vgpr(2), None), {}),
        ("buffer_load_dword", (vgpr(0), vgpr(1), sgpr(0, 4), 0), {}),  # the address would be ignored
        ("v_mfma_f32_16x16x16_f16", (agpr(0, 4), vgpr(0, 2), vgpr(2, 2), vgpr(4, 4)), {}),
    ],
)
def test_what_hardware_cannot_express_is_refused_at_its_line(name, operands, modifiers):
    with pytest.raises(CompilerBug, match=r"user\.py:7: .* has no encoding"):
        encode([Instruction(ISA[name], operands, modifiers, Line("user.py", 7))])


def test_a_branch_beyond_its_reach_is_not_cut_short():
    top = Label()
    with pytest.raises(CompilerBug, match="out of its reach"):
        encode([top, *[Instruction(ISA["s_nop"], (0,))] * (1 << 15), Instruction(ISA["s_branch"], (top,))])


def test_the_runtime_accepts_the_processors_of_the_table():
    assert tuple(PROCESSORS) == AMD_ARCHITECTURES


def test_an_unknown_processor_has_no_table():
    with pytest.raises(TargetError, match="gfx1100"):
        table("gfx1100")


@pytest.mark.parametrize(
    "text, complaint",
    [
        ("s_rfe_b64 s[0:1]", "not one of the gfx90a instructions"),
        ("s_nop 0", "outside the kernel"),
        ("s_branch -5", "outside the kernel"),
        (".long 0xbe8000ff", "cut short"),
        (".long 0xd81b0000, 0", "bits that have no known meaning"),
        ("s_cbranch_scc0 1\ns_mov_b32 s0, 0xbf810000\ns_endpgm", "middle of an instruction"),
    ],
)
def test_code_that_cannot_be_followed_is_a_clear_error(text, complaint):
    with pytest.raises(CodeObjectError, match=complaint):
        decode(llvm_bytes(text, "gfx90a"), "gfx90a")


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(0, 1 << 32), st.sampled_from([*PROCESSORS]))
def test_corrupt_instructions_decode_to_something_printable_or_are_refused(seed, processor):
    rng = random.Random(seed)
    for instruction in rng.sample(every_row(processor), 300):
        data = bytearray(encode([instruction]) + rng.randbytes(12))
        data[rng.randrange(8)] ^= rng.getrandbits(8)
        try:
            decoded, size = decode_one(bytes(data), 0, processor)
        except CodeObjectError:
            continue
        if "branch" not in decoded.row.traits:
            assert len(encode([decoded])) == size
            assert instruction_text(decoded, processor).startswith(decoded.row.mnemonic)
