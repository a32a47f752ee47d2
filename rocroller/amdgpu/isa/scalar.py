"""Scalar arithmetic, program control and scalar loads."""

from __future__ import annotations

from collections.abc import Iterator

from rocroller.amdgpu.isa.families import Family
from rocroller.amdgpu.isa.rows import Encoding

SOP1, SOP2, SOPK, SOPC, SOPP = Encoding.SOP1, Encoding.SOP2, Encoding.SOPK, Encoding.SOPC, Encoding.SOPP
_LOGIC = ("and", "or", "xor", "andn2", "orn2", "nand", "nor", "xnor")
_RELATIONS = ("eq", "lg", "gt", "ge", "lt", "le")


def families() -> Iterator[Family]:
    yield from _two_sources()
    yield from _one_source()
    yield from _comparisons_and_immediates()
    yield from _control()
    yield from _loads()


def _two_sources() -> Iterator[Family]:
    sets_scc = "b32 SCC = b32 b32"
    yield Family(SOP2, 0x00, "s_add_u32 s_sub_u32 s_add_i32 s_sub_i32", sets_scc)
    yield Family(SOP2, 0x04, "s_addc_u32 s_subb_u32", "b32 SCC = b32 b32 SCC")
    yield Family(SOP2, 0x06, "s_min_i32 s_min_u32 s_max_i32 s_max_u32", sets_scc)
    for wide, bits in enumerate(("b32", "b64")):
        yield Family(SOP2, 0x0A + wide, f"s_cselect_{bits}", f"{bits} = {bits} {bits} SCC")
        yield Family(SOP2, 0x0C + wide, " - ".join(f"s_{op}_{bits}" for op in _LOGIC), f"{bits} SCC = {bits} {bits}")
        yield Family(SOP2, 0x1C + wide, f"s_lshl_{bits} - s_lshr_{bits}", f"{bits} SCC = {bits} b32")
        yield Family(SOP2, 0x22 + wide, f"s_bfm_{bits}", f"{bits} = b32 b32")
    yield Family(SOP2, 0x20, "s_ashr_i32 - - - - s_bfe_u32 s_bfe_i32 - - - s_absdiff_i32", sets_scc)
    yield Family(SOP2, 0x21, "s_ashr_i64 - - - - - - s_bfe_i64", "i64 SCC = i64 b32")
    yield Family(SOP2, 0x24, "s_mul_i32", "b32 = b32 b32")
    yield Family(SOP2, 0x27, "s_bfe_u64", "b64 SCC = b64 b32")
    yield Family(SOP2, 0x2C, "s_mul_hi_u32 s_mul_hi_i32", "b32 = b32 b32")
    yield Family(SOP2, 0x2E, "s_lshl1_add_u32 s_lshl2_add_u32 s_lshl3_add_u32 s_lshl4_add_u32", sets_scc)
    yield Family(SOP2, 0x32, "s_pack_ll_b32_b16 s_pack_lh_b32_b16 s_pack_hh_b32_b16", "b32 = b32 b32")


def _one_source() -> Iterator[Family]:
    for wide, bits in enumerate(("b32", "b64")):
        yield Family(SOP1, 0x00 + wide, f"s_mov_{bits}", f"{bits} = {bits}")
        yield Family(SOP1, 0x02 + wide, f"s_cmov_{bits}", f"+{bits} = {bits} SCC")
        yield Family(SOP1, 0x04 + wide, f"s_not_{bits} - s_wqm_{bits}", f"{bits} SCC = {bits}")
        yield Family(SOP1, 0x08 + wide, f"s_brev_{bits}", f"{bits} = {bits}")
        yield Family(SOP1, 0x0A + wide, f"s_bcnt0_i32_{bits} - s_bcnt1_i32_{bits}", f"b32 SCC = {bits}")
        yield Family(SOP1, 0x0E + wide, f"s_ff0_i32_{bits} - s_ff1_i32_{bits} - s_flbit_i32_{bits}", f"b32 = {bits}")
        yield Family(SOP1, 0x18 + wide, f"s_bitset0_{bits} - s_bitset1_{bits}", f"+{bits} = b32")
    yield Family(SOP1, 0x14, "s_flbit_i32 - s_sext_i32_i8 s_sext_i32_i16", "b32 = b32")
    yield Family(SOP1, 0x15, "s_flbit_i32_i64", "b32 = i64")
    yield Family(SOP1, 0x1C, "s_getpc_b64", "b64 =")
    yield Family(SOP1, 0x1D, "s_setpc_b64", "= s:b64", "jump")
    yield Family(SOP1, 0x1E, "s_swappc_b64", "b64 = s:b64")
    saves_exec = "b64 EXEC SCC = b64 EXEC"
    yield Family(SOP1, 0x20, " ".join(f"s_{op}_saveexec_b64" for op in _LOGIC), saves_exec)
    yield Family(SOP1, 0x2A, "s_movrels_b32", "b32 = s:b32 M0", "relative")
    yield Family(SOP1, 0x2C, "s_movreld_b32", "+b32 = b32 M0", "relative")
    yield Family(SOP1, 0x30, "s_abs_i32", "b32 SCC = b32")
    yield Family(SOP1, 0x33, "s_andn1_saveexec_b64 s_orn1_saveexec_b64", saves_exec)
    yield Family(SOP1, 0x35, "s_andn1_wrexec_b64 s_andn2_wrexec_b64", saves_exec)
    yield Family(SOP1, 0x37, "s_bitreplicate_b64_b32", "b64 = b32")


def _comparisons_and_immediates() -> Iterator[Family]:
    for unsigned, (word, short) in enumerate((("i32", "i16"), ("u32", "u16"))):
        yield Family(SOPC, 6 * unsigned, " ".join(f"s_cmp_{op}_{word}" for op in _RELATIONS), "SCC = b32 b32")
        names = " ".join(f"s_cmpk_{op}_{word}" for op in _RELATIONS)
        yield Family(SOPK, 2 + 6 * unsigned, names, f"SCC = dst@s:b32 imm@i:{short}")
    yield Family(SOPC, 0x0C, "s_bitcmp0_b32 s_bitcmp1_b32", "SCC = b32 b32")
    yield Family(SOPC, 0x0E, "s_bitcmp0_b64 s_bitcmp1_b64", "SCC = b64 b32")
    yield Family(SOPC, 0x11, "s_set_gpr_idx_on", "M0 = b32 i:u4 M0")
    yield Family(SOPC, 0x12, "s_cmp_eq_u64 s_cmp_lg_u64", "SCC = b64 b64")
    yield Family(SOPK, 0x00, "s_movk_i32", "b32 = imm@i:i16")
    yield Family(SOPK, 0x01, "s_cmovk_i32", "+b32 = imm@i:i16 SCC")
    yield Family(SOPK, 0x0E, "s_addk_i32", "+b32 SCC = imm@i:i16")
    yield Family(SOPK, 0x0F, "s_mulk_i32", "+b32 = imm@i:i16")
    yield Family(SOPK, 0x11, "s_getreg_b32", "b32 = imm@i:u16")
    yield Family(SOPK, 0x12, "s_setreg_b32", "= imm@i:u16 dst@s:b32")
    yield Family(SOPK, 0x14, "s_setreg_imm32_b32", "= imm@i:u16 literal@i:b32")


def _control() -> Iterator[Family]:
    number, label = "= imm@i:u16", "= imm@l:i16"
    yield Family(SOPP, 0x00, "s_nop", number)
    yield Family(SOPP, 0x01, "s_endpgm", traits="end")
    yield Family(SOPP, 0x02, "s_branch", label, "branch jump")
    yield Family(SOPP, 0x04, "s_cbranch_scc0 s_cbranch_scc1", f"{label} SCC", "branch")
    yield Family(SOPP, 0x06, "s_cbranch_vccz s_cbranch_vccnz", f"{label} VCC", "branch")
    yield Family(SOPP, 0x08, "s_cbranch_execz s_cbranch_execnz", f"{label} EXEC", "branch")
    yield Family(SOPP, 0x03, "s_wakeup - - - - - - s_barrier - s_waitcnt")
    yield Family(SOPP, 0x0D, "s_sethalt s_sleep s_setprio - - s_trap", number)
    yield Family(SOPP, 0x13, "s_icache_inv")
    yield Family(SOPP, 0x1C, "s_set_gpr_idx_off")


def _loads() -> Iterator[Family]:
    for log, suffix in enumerate(("", "x2", "x4", "x8", "x16")):
        for first, name, base in ((0, "s_load_dword", "b64"), (8, "s_buffer_load_dword", "b128")):
            signature = f"b32{suffix} = base@s:{base} soffset@s-:b32"
            yield Family(Encoding.SMEM, first + log, name + suffix, signature, "load")
    yield Family(Encoding.SMEM, 0x20, "s_dcache_inv s_dcache_wb s_dcache_inv_vol s_dcache_wb_vol", traits="cache")
    yield Family(Encoding.SMEM, 0x24, "s_memtime s_memrealtime", "b64 =")
