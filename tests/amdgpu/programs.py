"""Random kernels on few registers, so that nearly every pair of instructions is a chance of a hazard."""

import random

from rocroller.amdgpu.isa import table
from rocroller.amdgpu.isa.formats import formats_of
from rocroller.amdgpu.machine import Instruction, Kernel, Label
from tests.amdgpu.samples import some_instruction

_ARITHMETIC = """
    v_add_f32 v_mov_b32 v_fmac_f32 v_fma_f64 v_exp_f32 v_rcp_f64 v_cmp_lt_i32 v_cmpx_gt_u32 v_cndmask_b32 v_add_co_u32
    v_addc_co_u32 v_div_scale_f32 v_div_fmas_f32 v_readlane_b32 v_readfirstlane_b32 v_writelane_b32 v_pk_mul_f32
    v_pk_fma_f16 v_fma_f16 v_fma_mixlo_f16 v_fma_mix_f32 v_dot2_f32_f16 v_dot4_i32_i8 v_dot2c_f32_f16 v_accvgpr_read_b32
    v_accvgpr_write_b32 v_accvgpr_mov_b32 v_cvt_pk_fp8_f32 v_cvt_sr_fp8_f32 v_cvt_scalef32_pk_fp4_f32 v_mad_u64_u32
    v_permlane32_swap_b32 v_cvt_scalef32_pk_f32_fp8 v_cvt_scalef32_f16_fp8 v_pk_mov_b32 v_swap_b32 v_pack_b32_f16
    s_add_u32 s_mov_b32 s_and_saveexec_b64 s_cmp_lt_i32
"""
_MEMORY = """
    s_load_dword s_load_dwordx4 ds_read_b32 ds_read_b128 ds_write_b64 ds_bpermute_b32 ds_add_rtn_u32 ds_read2_b32
    buffer_load_dword buffer_load_dwordx4 buffer_store_dword buffer_store_dwordx4 buffer_load_dword_lds
    buffer_atomic_add_rtn global_load_dwordx2 global_store_dwordx3 global_atomic_cmpswap_x2_rtn global_atomic_add_f32
    global_load_lds_dword scratch_load_dword s_barrier
"""
ORDINARY = (_ARITHMETIC + _MEMORY).split()


def _instruction(rng, isa, processor, names):
    matrices = [row for row in isa.values() if row.matrix and row.slots[0].dwords <= 16]
    while True:
        row = rng.choice(matrices) if rng.random() < 0.15 else isa.get(rng.choice(names))
        instruction = row and some_instruction(rng, row, rng.choice(list(formats_of(row))), processor, registers=16)
        # LLVM assembles constants in SDWA, but its verifier, and so its hazard pass, refuses them.
        if instruction and not (instruction.is_sdwa and any(isinstance(op, int) for op in instruction.operands)):
            return instruction


def random_kernel(seed, processor, length=60, loops=True, names=ORDINARY):
    rng, isa = random.Random(seed), table(processor)
    code = [_instruction(rng, isa, processor, names) for _ in range(length)]
    for _ in range(length // 15):
        label = Label()
        start, end = sorted(rng.randrange(len(code)) for _ in range(2))
        branch = Instruction(isa[rng.choice(["s_cbranch_scc1", "s_cbranch_execz"])], (label,))
        backward = loops and rng.random() < 0.6
        code.insert(end, branch if backward else label)
        code.insert(start, label if backward else branch)
    return Kernel(f"random_{seed}", [*code, Instruction(isa["s_endpgm"])], vgprs=256, agprs=256, sgprs=102)
