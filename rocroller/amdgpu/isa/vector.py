"""Vector arithmetic."""

from __future__ import annotations

from collections.abc import Iterator

from rocroller.amdgpu.features import Feature
from rocroller.amdgpu.isa.families import Family
from rocroller.amdgpu.isa.rows import Encoding

VOP1, VOP2, VOPC, VOP3, VOP3P = Encoding.VOP1, Encoding.VOP2, Encoding.VOPC, Encoding.VOP3, Encoding.VOP3P
_FLOAT_RELATIONS = "f lt eq le gt lg ge o u nge nlg ngt nle neq nlt tru"
_INTEGER_RELATIONS = "f lt eq le gt ne ge t"


def _same(type_: str, sources: int) -> str:
    return f"{type_} =" + f" {type_}" * sources


def families() -> Iterator[Family]:
    yield from _one_source()
    yield from _conversions()
    yield from _two_sources()
    yield from _comparisons()
    yield from _three_sources()
    yield from _long_two_sources()
    yield from _scaled_conversions()
    yield from _packed()


def _one_source() -> Iterator[Family]:
    b32, f16, f32, f64 = (_same(type_, 1) for type_ in ("b32", "f16", "f32", "f64"))
    yield Family(VOP1, 0x00, "v_nop", traits="plain")
    yield Family(VOP1, 0x01, "v_mov_b32", b32)
    yield Family(VOP1, 0x02, "v_readfirstlane_b32", "s:b32 = v:b32", "lane plain")
    yield Family(VOP1, 0x17, "v_trunc_f64 v_ceil_f64 v_rndne_f64 v_floor_f64", f64)
    yield Family(VOP1, 0x1B, "v_fract_f32 v_trunc_f32 v_ceil_f32 v_rndne_f32 v_floor_f32", f32)
    yield Family(VOP1, 0x20, "v_exp_f32 v_log_f32 v_rcp_f32 v_rcp_iflag_f32 v_rsq_f32", f32, "trans")
    yield Family(VOP1, 0x25, "v_rcp_f64 v_rsq_f64 - v_sqrt_f64", f64, "trans")
    yield Family(VOP1, 0x27, "v_sqrt_f32 - v_sin_f32 v_cos_f32", f32, "trans")
    yield Family(VOP1, 0x2B, "v_not_b32 v_bfrev_b32 v_ffbh_u32 v_ffbl_b32 v_ffbh_i32", b32)
    yield Family(VOP1, 0x30, "v_frexp_exp_i32_f64", "i32 = f64")
    yield Family(VOP1, 0x31, "v_frexp_mant_f64 v_fract_f64", f64)
    yield Family(VOP1, 0x33, "v_frexp_exp_i32_f32", "i32 = f32")
    yield Family(VOP1, 0x34, "v_frexp_mant_f32", f32)
    yield Family(VOP1, 0x38, "v_mov_b64", "b64 = b64", "", Feature.WIDE_INTEGERS)
    yield Family(VOP1, 0x3D, "v_rcp_f16 v_sqrt_f16 v_rsq_f16 v_log_f16 v_exp_f16", f16, "trans")
    yield Family(VOP1, 0x42, "v_frexp_mant_f16 - v_floor_f16 v_ceil_f16 v_trunc_f16 v_rndne_f16 v_fract_f16", f16)
    yield Family(VOP1, 0x43, "v_frexp_exp_i16_f16", "i16 = f16")
    yield Family(VOP1, 0x49, "v_sin_f16 v_cos_f16", f16, "trans")
    yield Family(VOP1, 0x4F, "v_sat_pk_u8_i16", b32)
    yield Family(VOP1, 0x51, "v_swap_b32", "+b32 = +v:b32", "plain")
    yield Family(VOP1, 0x52, "v_accvgpr_mov_b32", "a:b32 = a:b32", "plain")
    yield Family(VOP1, 0x58, "v_prng_b32", b32, "", Feature.BIT_OPERATIONS)
    names = "v_permlane16_swap_b32 v_permlane32_swap_b32"
    yield Family(VOP1, 0x59, names, "+b32 = +v:b32", "swap no_dpp no_sdwa", Feature.LANE_SWAPS)


def _conversions() -> Iterator[Family]:
    runs = {
        0x03: "i32_f64 f64_i32 f32_i32 f32_u32 u32_f32 i32_f32",
        0x0A: "f16_f32 f32_f16 rpi_i32_f32 flr_i32_f32",
        0x0F: "f32_f64 f64_f32",
        0x15: "u32_f64 f64_u32",
        0x39: "f16_u16 f16_i16 u16_f16 i16_f16",
    }
    for first, run in runs.items():
        for opcode, types in enumerate(run.split(), first):
            yield Family(VOP1, opcode, f"v_cvt_{types}", " = ".join(types.split("_")[-2:]))
    yield Family(VOP1, 0x0E, "v_cvt_off_f32_i4", "f32 = b32")
    yield Family(VOP1, 0x11, " ".join(f"v_cvt_f32_ubyte{n}" for n in range(4)), "f32 = b32")
    yield Family(VOP1, 0x54, "v_cvt_f32_fp8 v_cvt_f32_bf8", "f32 = b32", "no_dst_sel", Feature.FLOAT8)
    yield Family(VOP1, 0x56, "v_cvt_pk_f32_fp8 v_cvt_pk_f32_bf8", "pk_f32 = b32", "no_dst_sel", Feature.FLOAT8)
    yield Family(VOP1, 0x5B, "v_cvt_f32_bf16", "f32 = bf16", "", Feature.HALF_CONVERSIONS)
    yield Family(VOP3, 0x1DD, "v_cvt_pk_u8_f32", "b32 = f32 b32 b32")
    yield Family(
        VOP3, 0x265, "v_ashr_pk_i8_i32 v_ashr_pk_u8_i32", "b16 = b32 b32 b32", "op_sel", Feature.BIT_OPERATIONS
    )
    yield Family(VOP3, 0x267, "v_cvt_pk_f16_f32 v_cvt_pk_bf16_f32", "b32 = f32 f32", "", Feature.HALF_CONVERSIONS)
    yield Family(VOP3, 0x294, "v_cvt_pknorm_i16_f32 v_cvt_pknorm_u16_f32 v_cvt_pkrtz_f16_f32", "b32 = f32 f32")
    yield Family(VOP3, 0x297, "v_cvt_pk_u16_u32 v_cvt_pk_i16_i32", "b32 = b32 b32")
    yield Family(VOP3, 0x2A2, "v_cvt_pk_fp8_f32 v_cvt_pk_bf8_f32", "+b32 = f32 f32", "op_sel partial", Feature.FLOAT8)
    names = "v_cvt_sr_fp8_f32 v_cvt_sr_bf8_f32"
    yield Family(VOP3, 0x2A4, names, "+b32 = f32 b32", "op_sel byte_sel partial", Feature.FLOAT8)
    yield Family(
        VOP3, 0x2A6, "v_cvt_sr_f16_f32 v_cvt_sr_bf16_f32", "+b32 = f32 b32", "op_sel partial", Feature.HALF_CONVERSIONS
    )


def _two_sources() -> Iterator[Family]:
    b16, b32, f16, f32 = (_same(type_, 2) for type_ in ("b16", "b32", "f16", "f32"))
    yield Family(VOP2, 0x00, "v_cndmask_b32", "b32 = f32 f32 mask")  # f32, because it takes neg and abs
    yield Family(VOP2, 0x01, "v_add_f32 - - - v_mul_f32 - - - - v_min_f32 v_max_f32", f32, "commutes")
    yield Family(VOP2, 0x02, "v_sub_f32 v_subrev_f32", f32)
    yield Family(VOP2, 0x04, "v_fmac_f64", "+f64 = f64 f64", "commutes")
    yield Family(VOP2, 0x06, "v_mul_i32_i24 v_mul_hi_i32_i24 v_mul_u32_u24 v_mul_hi_u32_u24", b32, "commutes")
    yield Family(VOP2, 0x0C, "v_min_i32 v_max_i32 v_min_u32 v_max_u32", b32, "commutes")
    yield Family(VOP2, 0x10, "v_lshrrev_b32 v_ashrrev_i32 v_lshlrev_b32", b32)
    yield Family(VOP2, 0x13, "v_and_b32 v_or_b32 v_xor_b32", b32, "commutes")
    yield Family(VOP2, 0x16, "v_mac_f32", "+f32 = f32 f32", "commutes no_sdwa", Feature.MAD_F32)
    yield Family(VOP2, 0x16, "v_dot2c_f32_bf16", "+f32 = pk_bf16 pk_bf16", "dot no_sdwa", Feature.BF16_DOTS)
    for first, name, type_, needs in (
        (0x17, "mad", "f32", Feature.MAD_F32),
        (0x17, "fma", "f32", Feature.FMA_LITERALS),
        (0x24, "mad", "f16", None),
    ):
        source, constant, last = f"{type_} = vc:{type_}", f"literal@i:{type_}", f"src1@v:{type_}"
        yield Family(VOP2, first, f"v_{name}mk_{type_}", f"{source} {constant} {last}", "plain", needs)
        yield Family(VOP2, first + 1, f"v_{name}ak_{type_}", f"{source} {last} {constant}", "plain", needs)
    yield Family(VOP2, 0x19, "v_add_co_u32", "b32 mask = b32 b32", "commutes")
    yield Family(VOP2, 0x1A, "v_sub_co_u32 v_subrev_co_u32", "b32 mask = b32 b32")
    yield Family(VOP2, 0x1C, "v_addc_co_u32", "b32 mask = b32 b32 mask", "commutes")
    yield Family(VOP2, 0x1D, "v_subb_co_u32 v_subbrev_co_u32", "b32 mask = b32 b32 mask")
    yield Family(VOP2, 0x1F, "v_add_f16 - - v_mul_f16", f16, "commutes")
    yield Family(VOP2, 0x20, "v_sub_f16 v_subrev_f16", f16)
    yield Family(VOP2, 0x23, "v_mac_f16", "+f16 = f16 f16", "commutes no_sdwa")
    yield Family(VOP2, 0x26, "v_add_u16 - - v_mul_lo_u16", b16, "commutes")
    yield Family(VOP2, 0x27, "v_sub_u16 v_subrev_u16 - v_lshlrev_b16 v_lshrrev_b16 v_ashrrev_i16", b16)
    yield Family(VOP2, 0x2D, "v_max_f16 v_min_f16", f16, "commutes")
    yield Family(VOP2, 0x2F, "v_max_u16 v_max_i16 v_min_u16 v_min_i16", b16, "commutes")
    yield Family(VOP2, 0x33, "v_ldexp_f16", "f16 = f16 b32")
    yield Family(VOP2, 0x34, "v_add_u32 - - - - - - - - v_xnor_b32", b32, "commutes")
    yield Family(VOP2, 0x35, "v_sub_u32 v_subrev_u32", b32)
    yield Family(VOP2, 0x37, "v_dot2c_f32_f16", "+f32 = pk_f16 pk_f16", "dot no_sdwa")
    yield Family(VOP2, 0x38, "v_dot2c_i32_i16 v_dot4c_i32_i8 v_dot8c_i32_i4", "+i32 = b32 b32", "dot no_sdwa")
    yield Family(VOP2, 0x3B, "v_fmac_f32", "+f32 = f32 f32", "commutes no_sdwa")
    yield Family(VOP2, 0x3C, "v_pk_fmac_f16", "+pk_f16 = pk_f16 v:pk_f16", "plain")


def _comparisons() -> Iterator[Family]:
    first_opcodes = {"f16": 0x20, "f32": 0x40, "f64": 0x60, "i16": 0xA0, "i32": 0xC0, "i64": 0xE0}
    first_opcodes |= {"u16": 0xA8, "u32": 0xC8, "u64": 0xE8}
    for writes_exec, (stem, results) in enumerate((("v_cmp", "mask"), ("v_cmpx", "mask EXEC"))):
        for opcode, type_ in ((0x10, "f32"), (0x12, "f64"), (0x14, "f16")):
            yield Family(VOPC, opcode + writes_exec, f"{stem}_class_{type_}", f"{results} = {type_} b32", "no_dpp")
        for type_, first in first_opcodes.items():
            relations = _FLOAT_RELATIONS if type_[0] == "f" else _INTEGER_RELATIONS
            names = " ".join([f"{stem}_{relation}_{type_}" for relation in relations.split()])
            yield Family(VOPC, first + 16 * writes_exec, names, f"{results} = {type_} {type_}", "no_dpp")


def _three_sources() -> Iterator[Family]:
    b16, b32, f16, f32, f64 = (_same(type_, 3) for type_ in ("b16", "b32", "f16", "f32", "f64"))
    yield Family(VOP3, 0x1C0, "v_mad_legacy_f32 v_mad_f32", f32, "", Feature.MAD_F32)
    yield Family(VOP3, 0x1C2, "v_mad_i32_i24 v_mad_u32_u24 - - - - v_bfe_u32 v_bfe_i32 v_bfi_b32", b32)
    yield Family(VOP3, 0x1CB, "v_fma_f32", f32, "commutes")
    yield Family(VOP3, 0x1CC, "v_fma_f64", f64, "commutes")
    yield Family(VOP3, 0x1CD, "v_lerp_u8 v_alignbit_b32 v_alignbyte_b32", b32)
    for n, op in enumerate(("min3", "max3", "med3")):
        yield Family(VOP3, 0x1D0 + 3 * n, f"v_{op}_f32", f32)
        yield Family(VOP3, 0x1D1 + 3 * n, f"v_{op}_i32 v_{op}_u32", b32)
        yield Family(VOP3, 0x1F4 + 3 * n, f"v_{op}_f16", f16, "op_sel")
        yield Family(VOP3, 0x1F5 + 3 * n, f"v_{op}_i16 v_{op}_u16", b16, "op_sel")
    yield Family(VOP3, 0x1D9, "v_sad_u8 v_sad_hi_u8 v_sad_u16 v_sad_u32 - - - - - - - v_msad_u8", b32)
    for wide, float_ in enumerate(("f32", "f64")):
        yield Family(VOP3, 0x1DE + wide, f"v_div_fixup_{float_}", _same(float_, 3))
        yield Family(VOP3, 0x1E0 + wide, f"v_div_scale_{float_}", f"{float_} mask = {float_} {float_} {float_}")
        yield Family(VOP3, 0x1E2 + wide, f"v_div_fmas_{float_}", f"{float_} =" + f" vc:{float_}" * 3 + " VCC")
    yield Family(VOP3, 0x1E8, "v_mad_u64_u32 v_mad_i64_i32", "b64 mask = b32 b32 b64")
    yield Family(VOP3, 0x1EA, "v_mad_legacy_f16 - - - v_fma_legacy_f16 v_div_fixup_legacy_f16", f16)
    yield Family(VOP3, 0x1EB, "v_mad_legacy_u16 v_mad_legacy_i16", b16)
    yield Family(VOP3, 0x1ED, "v_perm_b32 - - - - - v_xad_u32", b32)
    yield Family(VOP3, 0x1F1, "v_mad_u32_u16 v_mad_i32_i16", "b32 = b16 b16 b32", "op_sel")
    yield Family(VOP3, 0x1FD, "v_lshl_add_u32 v_add_lshl_u32 v_add3_u32 v_lshl_or_b32 v_and_or_b32 v_or3_b32", b32)
    yield Family(VOP3, 0x203, "v_mad_f16 - - v_fma_f16 v_div_fixup_f16", f16, "op_sel")
    yield Family(VOP3, 0x204, "v_mad_u16 v_mad_i16", b16, "op_sel")
    yield Family(VOP3, 0x208, "v_lshl_add_u64", "b64 = b64 b32 b64", "", Feature.WIDE_INTEGERS)
    yield Family(VOP3, 0x233, "v_bitop3_b16", b16, "op_sel bitop3", Feature.BIT_OPERATIONS)
    yield Family(VOP3, 0x234, "v_bitop3_b32", b32, "bitop3", Feature.BIT_OPERATIONS)
    yield Family(VOP3, 0x2A8, "v_minimum3_f32 v_maximum3_f32", f32, "", Feature.MINIMUM3)


def _long_two_sources() -> Iterator[Family]:
    b32 = _same("b32", 2)
    yield Family(VOP3, 0x280, "v_add_f64 v_mul_f64 v_min_f64 v_max_f64", _same("f64", 2), "commutes")
    yield Family(VOP3, 0x284, "v_ldexp_f64", "f64 = f64 b32")
    yield Family(VOP3, 0x285, "v_mul_lo_u32 v_mul_hi_u32 v_mul_hi_i32", b32, "commutes")
    yield Family(VOP3, 0x288, "v_ldexp_f32", "f32 = f32 b32")
    yield Family(VOP3, 0x289, "v_readlane_b32", "s:b32 = v:b32 sc:b32", "lane unmasked")
    yield Family(VOP3, 0x28A, "v_writelane_b32", "+b32 = sc:b32 sc:b32", "lane unmasked")
    yield Family(VOP3, 0x28B, "v_bcnt_u32_b32 v_mbcnt_lo_u32_b32 v_mbcnt_hi_u32_b32 - - - - - v_bfm_b32", b32)
    yield Family(VOP3, 0x28F, "v_lshlrev_b64 v_lshrrev_b64 v_ashrrev_i64", "b64 = b32 b64")
    yield Family(VOP3, 0x292, "v_trig_preop_f64", "f64 = f64 b32")
    yield Family(VOP3, 0x29C, "v_add_i32 v_sub_i32", b32)
    yield Family(VOP3, 0x29E, "v_add_i16 v_sub_i16", _same("b16", 2), "op_sel")
    yield Family(VOP3, 0x2A0, "v_pack_b32_f16", "b32 = f16 f16", "op_sel")
    yield Family(VOP3, 0x2A1, "v_mul_legacy_f32", _same("f32", 2), "commutes")


def _scaled_conversions() -> Iterator[Family]:
    """Conversions to and from 8, 6 and 4 bits. The last source is the scale."""
    half, byte = "op_sel partial", "op_sel byte_sel partial"
    for opcode, names, signature, traits in (
        (0x235, "pk_fp8_f32 pk_bf8_f32", "+b32 = f32 f32", half),
        (0x237, "sr_fp8_f32 sr_bf8_f32", "+b32 = f32 b32", byte),
        (0x239, "pk_f32_fp8 pk_f32_bf8 - - - - pk_f32_fp4", "pk_f32 = b32", "op_sel"),
        (0x23B, "f32_fp8 f32_bf8", "f32 = b32", "op_sel"),
        (0x23D, "pk_fp4_f32", "+b32 = f32 f32", byte),
        (0x23E, "sr_pk_fp4_f32", "+b32 = v:pk_f32 b32", byte),
        (0x240, "pk_fp8_f16 pk_bf8_f16", "+b32 = pk_f16", half),
        (0x242, "sr_fp8_f16 sr_bf8_f16", "+b32 = f16 b32", byte),
        (0x244, "pk_fp8_bf16 pk_bf8_bf16", "+b32 = pk_bf16", half),
        (0x246, "sr_fp8_bf16 sr_bf8_bf16", "+b32 = bf16 b32", byte),
        (0x248, "pk_f16_fp8 pk_f16_bf8 - - - - - - pk_f16_fp4 pk_bf16_fp4", "b32 = b32", "op_sel"),
        (0x24A, "f16_fp8 f16_bf8", "+b32 = b32", half),
        (0x24C, "pk_fp4_f16", "+b32 = pk_f16", byte),
        (0x24D, "pk_fp4_bf16", "+b32 = pk_bf16", byte),
        (0x24E, "sr_pk_fp4_f16", "+b32 = pk_f16 b32", byte),
        (0x24F, "sr_pk_fp4_bf16", "+b32 = pk_bf16 b32", byte),
        (0x252, "2xpk16_fp6_f32 2xpk16_bf6_f32", "b32x6 = v:b32x16 v:b32x16", ""),
        (0x254, "sr_pk32_fp6_f32 sr_pk32_bf6_f32", "b32x6 = v:b32x32 b32", ""),
        (0x256, "pk32_f32_fp6 pk32_f32_bf6", "b32x32 = v:b32x6", ""),
        (0x258, "pk32_fp6_f16 pk32_fp6_bf16 pk32_bf6_f16 pk32_bf6_bf16", "b32x6 = v:b32x16", ""),
        (0x25C, "sr_pk32_fp6_f16 sr_pk32_fp6_bf16 sr_pk32_bf6_f16 sr_pk32_bf6_bf16", "b32x6 = v:b32x16 b32", ""),
        (0x260, "pk32_f16_fp6 pk32_bf16_fp6 pk32_f16_bf6 pk32_bf16_bf6", "b32x16 = v:b32x6", ""),
        (0x269, "pk_bf16_fp8 pk_bf16_bf8", "b32 = b32", "op_sel"),
    ):
        names = " ".join(name if name == "-" else f"v_cvt_scalef32_{name}" for name in names.split())
        yield Family(VOP3, opcode, names, f"{signature} f32", traits, Feature.MICROSCALING)


def _packed() -> Iterator[Family]:
    integers = _same("pk_i16", 2)
    yield Family(VOP3P, 0x00, "v_pk_mad_i16 - - - - - - - - v_pk_mad_u16", _same("pk_i16", 3))
    yield Family(VOP3P, 0x01, "v_pk_mul_lo_u16 v_pk_add_i16 v_pk_sub_i16 v_pk_lshlrev_b16 v_pk_lshrrev_b16", integers)
    yield Family(VOP3P, 0x06, "v_pk_ashrrev_i16 v_pk_max_i16 v_pk_min_i16", integers)
    yield Family(VOP3P, 0x0A, "v_pk_add_u16 v_pk_sub_u16 v_pk_max_u16 v_pk_min_u16", integers)
    yield Family(VOP3P, 0x0E, "v_pk_fma_f16", _same("pk_f16", 3))
    yield Family(VOP3P, 0x0F, "v_pk_add_f16 v_pk_mul_f16 v_pk_min_f16 v_pk_max_f16", _same("pk_f16", 2))
    yield Family(VOP3P, 0x1A, "v_dot2_f32_bf16", "f32 = pk_bf16 pk_bf16 f32", "dot", Feature.BF16_DOTS)
    yield Family(VOP3P, 0x1B, "v_pk_minimum3_f16 v_pk_maximum3_f16", _same("pk_f16", 3), "", Feature.MINIMUM3)
    yield Family(VOP3P, 0x20, "v_fma_mix_f32", "f32 = f16 f16 f16", "mix")
    yield Family(VOP3P, 0x21, "v_fma_mixlo_f16 v_fma_mixhi_f16", "+f16 = f16 f16 f16", "mix partial")
    yield Family(VOP3P, 0x23, "v_dot2_f32_f16", "f32 = pk_f16 pk_f16 f32", "dot")
    yield Family(VOP3P, 0x26, "v_dot2_i32_i16 v_dot2_u32_u16", "b32 = pk_i16 pk_i16 b32", "dot")
    yield Family(VOP3P, 0x28, "v_dot4_i32_i8 v_dot4_u32_u8 v_dot8_i32_i4 v_dot8_u32_u4", _same("b32", 3), "dot")
    yield Family(VOP3P, 0x30, "v_pk_fma_f32", _same("pk_f32", 3))
    yield Family(VOP3P, 0x31, "v_pk_mul_f32 v_pk_add_f32 v_pk_mov_b32", _same("pk_f32", 2))
    yield Family(VOP3P, 0x58, "v_accvgpr_read_b32", "b32 = a:b32")
    yield Family(VOP3P, 0x59, "v_accvgpr_write_b32", "a:b32 = b32")
