"""Waits and wait states: enough for LLVM, and no more than it or a safe rule asks."""

import random
from dataclasses import replace

import pytest

from rocroller.amdgpu.code_object import write_code_object
from rocroller.amdgpu.decode import decode
from rocroller.amdgpu.finish import finish
from rocroller.amdgpu.hazards import missing_wait_states
from rocroller.amdgpu.isa import table
from rocroller.amdgpu.machine import Instruction, Kernel, Label
from rocroller.amdgpu.printer import instruction_text
from rocroller.amdgpu.targets import PROCESSORS
from tests.amdgpu.programs import ORDINARY, random_kernel
from tests.judges import llvm

RARE = [
    "flat_load_dword",
    "flat_store_dwordx4",
    "buffer_wbl2",
    "buffer_inv",
    "buffer_wbinvl1_vol",
    "ds_read_u16_d16_hi",
]


def findings(kernels, processor):
    return llvm.hazard_findings([write_code_object(kernels, processor)])[0]


def named(kernel, name):
    return [n for n, item in enumerate(kernel.code) if isinstance(item, Instruction) and item.row.name == name]


@pytest.mark.parametrize("processor", PROCESSORS)
def test_llvm_has_nothing_to_add_to_random_code_with_loops(processor):
    kernels = [finish(random_kernel(seed, processor, names=ORDINARY + RARE), processor) for seed in range(60)]
    assert [str(finding) for finding in findings(kernels, processor)] == []
    assert not any(missing_wait_states(kernel.code, processor) for kernel in kernels)


def with_one_change(kernel, position, name, replacement):
    return replace(kernel, name=name, code=[*kernel.code[:position], *replacement, *kernel.code[position + 1 :]])


@pytest.mark.parametrize("processor", PROCESSORS)
def test_llvm_misses_any_wait_state_that_is_taken_away(processor):
    """Unless only a safe rule asked for it."""
    mutants, safe_only = [], 0
    for seed in range(12):
        kernel = finish(random_kernel(seed, processor, length=30, loops=False), processor)
        for position in named(kernel, "s_nop"):
            nop = kernel.code[position]
            shorter = [Instruction(nop.row, (nop.operands[0] - 1,))] if nop.operands[0] else []
            mutant = with_one_change(kernel, position, f"k{seed}_{position}", shorter)
            assert missing_wait_states(mutant.code, processor)
            if missing_wait_states(mutant.code, processor, strict=False):
                mutants.append(mutant)
            else:
                safe_only += 1
    assert len(mutants) > 4 * safe_only
    assert {finding.kernel for finding in findings(mutants, processor)} == {mutant.name for mutant in mutants}


@pytest.mark.parametrize("processor", PROCESSORS)
def test_llvm_objects_to_any_wait_that_is_made_laxer(processor):
    """Without the two safe rules: a wait before a vector load overwrites another's result, and global loads to LDS."""
    loads = ("buffer_load", "buffer_atomic", "global_load", "global_atomic", "scratch_load")
    mutants = []
    for seed in range(12):
        names = [name for name in ORDINARY if name != "global_load_lds_dword"]
        kernel = finish(random_kernel(seed, processor, length=30, loops=False, names=names), processor)
        for position in named(kernel, "s_waitcnt"):
            wait = kernel.code[position]
            following = next(item for item in kernel.code[position + 1 :] if item.row.name != "s_nop")
            for counter, limit in wait.modifiers.items():
                if not (counter == "vmcnt" and following.row.name.startswith(loads)):
                    laxer = Instruction(wait.row, (), {**wait.modifiers, counter: limit + 1})
                    mutants.append(with_one_change(kernel, position, f"k{seed}_{position}_{counter}", [laxer]))
    assert len(mutants) > 30
    assert {finding.kernel for finding in findings(mutants, processor)} == {mutant.name for mutant in mutants}


def parsed(text, processor):
    return decode(llvm.sections(llvm.assemble(f"{text}\ns_endpgm", processor))[".text"][1], processor)


def shown(code, processor):
    return [instruction_text(item, processor) for item in code if isinstance(item, Instruction)]


# What `finish` must add is marked with a plus.
EXPECTED = {
    "a loop's prefetch stays in flight, and what came before the loop is awaited before it": """
        s_load_dword s4, s[0:1], 0
        buffer_load_dword v9, off, s[8:11], 0
        buffer_load_dword v1, off, s[8:11], 0
        buffer_load_dword v2, off, s[8:11], 0
      + s_waitcnt vmcnt(2) lgkmcnt(0)
      loop:
      + s_waitcnt vmcnt(1)
        v_fma_f32 v3, v1, v9, s4
        buffer_load_dword v1, off, s[8:11], 0
      + s_waitcnt vmcnt(1)
        v_add_f32 v3, v2, v3
        buffer_load_dword v2, off, s[8:11], 0
        s_cbranch_scc1 loop""",
    "a load is counted along the path with the fewest after it": """
        ds_read_b32 v1, v0
        ds_read_b32 v2, v0
        s_cbranch_scc1 over
        ds_read_b32 v3, v0
      over:
      + s_waitcnt lgkmcnt(1)
        v_mov_b32 v4, v1""",
    "a scalar load in flight makes the count say nothing": """
        ds_read_b32 v1, v0
        s_load_dword s4, s[0:1], 0
        ds_read_b32 v2, v0
      + s_waitcnt lgkmcnt(0)
        v_mov_b32 v4, v1
        s_mov_b32 s5, s4""",
    "a count stops short of the value that means no wait": "ds_read_b32 v1, v0\n"
    + "ds_write_b32 v0, v0\n" * 20
    + "+ s_waitcnt lgkmcnt(14)\nv_mov_b32 v4, v1",
    "a barrier drains LDS and nothing else": """
        buffer_load_dword v1, off, s[8:11], 0
        ds_write_b32 v0, v0
      + s_waitcnt lgkmcnt(0)
        s_barrier
        s_barrier""",
    "a wait that is already there is relied on": """
        buffer_load_dword v1, off, s[8:11], 0
        s_waitcnt vmcnt(0)
        v_mov_b32 v2, 0
        v_mov_b32 v2, v1""",
    "a hazard is followed round a loop": """
      loop:
      + s_nop 5
        v_accvgpr_read_b32 v4, a0
        v_mfma_f32_16x16x16_f16 a[0:3], v[0:1], v[2:3], a[0:3]
        s_cbranch_scc1 loop""",
    "a chain of MFMAs needs nothing": "v_mfma_f32_32x32x8_f16 a[0:15], v[0:1], v[2:3], a[0:15]\n" * 3,
    "safe rule: a wide store with a register soffset": """
        buffer_store_dwordx4 v[4:7], off, s[8:11], s2
      + s_nop 0
        v_mov_b32 v5, 0""",
    "safe rule: a conversion into the low half": """
        v_cvt_pk_fp8_f32 v0, v1, v2
      + s_nop 0
        v_cvt_pk_fp8_f32 v0, v3, v4 op_sel:[0,0,1]""",
    "safe rule: VCCZ as data": "v_cmp_lt_i32 vcc, 0, v0\n+ s_nop 4\nv_mov_b32 v1, src_vccz",
    "safe rule: the same accumulator at another length": """
        v_mfma_f32_16x16x4_f32 a[0:3], v0, v1, a[0:3]
      + s_nop 7
        v_mfma_f32_16x16x16_f16 a[0:3], v[0:1], v[2:3], a[0:3]""",
    "safe rule: the same accumulator under another opcode": """
        v_mfma_f32_16x16x16_bf16 a[0:3], v[0:1], v[2:3], a[0:3]
      + s_nop 4
        v_mfma_f32_16x16x16_f16 a[0:3], v[0:1], v[2:3], a[0:3]""",
    "M0 before a load to LDS": "s_mov_b32 m0, s0\n+ s_nop 0\nbuffer_load_dword off, s[8:11], 0 lds",
    "a hardware register": "s_setreg_b32 hwreg(1), s0\n+ s_nop 1\ns_getreg_b32 s1, hwreg(1)\ns_getreg_b32 s1, hwreg(1)",
}


@pytest.mark.parametrize("case", EXPECTED)
def test_exactly_this_is_added(case):
    lines = [line.strip() for line in EXPECTED[case].splitlines()]
    given = parsed("\n".join(line for line in lines if not line.startswith("+")), "gfx942")
    expected = parsed("\n".join(line.lstrip("+") for line in lines), "gfx942")
    result = decode(
        llvm.sections(write_code_object([finish(Kernel("k", given), "gfx942")], "gfx942"))[".text"][1], "gfx942"
    )
    assert shown(result, "gfx942") == shown(expected, "gfx942")


def test_a_barrier_can_ask_for_vector_memory_too():
    *loads, end = parsed("ds_write_b32 v0, v0\n" + "buffer_load_dword off, s[8:11], 0 lds\n" * 3, "gfx950")
    barrier = Instruction(table("gfx950")["s_barrier"], (), {"vmcnt": 1})
    code = finish(Kernel("k", [*loads, barrier, end]), "gfx950").code
    assert shown(code, "gfx950")[-3:] == ["s_waitcnt vmcnt(1) lgkmcnt(0)", "s_barrier", "s_endpgm"]


def test_a_shortfall_names_both_instructions_and_the_rule():
    code = parsed("v_cmp_lt_i32 vcc, 0, v0\nv_cndmask_b32 v1, v2, v3, vcc", "gfx942")
    assert missing_wait_states(code, "gfx942") == [(code[1], code[0], 2, "VALU writes a scalar that VALU reads")]


def test_replay_matters_only_with_xnack():
    code = parsed("global_load_dword v0, v2, s[0:1]\nglobal_load_dword v2, v3, s[0:1]", "gfx942")
    assert [len(missing_wait_states(code, "gfx942", xnack)) for xnack in (True, False)] == [1, 0]


@pytest.mark.parametrize(("between", "by_llvm"), [(4, 1), (5, 0)])
def test_others_code_is_held_to_as_much_of_a_run_as_llvm_sees(between, by_llvm):
    loads = [f"global_load_dword v{10 + n}, v{20 + n}, s[0:1]" for n in range(1 + between)]
    code = parsed("\n".join([*loads, "global_load_dword v20, v3, s[0:1]"]), "gfx942")
    assert [len(missing_wait_states(code, "gfx942", strict=strict)) for strict in (True, False)] == [1, by_llvm]


def test_jumps_in_any_direction_are_followed():
    """Blocks in shuffled order, joined by jumps, so loops are entered in the middle and code may be unreachable."""
    isa, kernels = table("gfx942"), []
    for seed in range(30):
        rng, labels = random.Random(seed), [Label() for _ in range(6)]
        code = [Instruction(isa["s_branch"], (labels[0],))]
        for n in rng.sample(range(5), 5):
            body = random_kernel(100 * seed + n, "gfx942", length=rng.randrange(6)).code[:-1]
            sometimes = Instruction(isa["s_cbranch_scc0"], (rng.choice(labels),))
            code += [labels[n], *body, sometimes, Instruction(isa["s_branch"], (rng.choice(labels[n + 1 :]),))]
        kernels.append(finish(Kernel(f"k{seed}", [*code, labels[5], Instruction(isa["s_endpgm"])]), "gfx942"))
    assert [str(finding) for finding in findings(kernels, "gfx942")] == []
