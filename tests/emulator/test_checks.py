"""Each check refuses a faulty kernel, and passes the same kernel once the part in «» is put back."""

import re
import signal

import numpy as np
import pytest

from rocroller.ir.errors import KernelFault
from tests.emulator.snippets import BUFFER, LOAD, STORE, run

WAIT, LGKM = "s_waitcnt vmcnt(0)", "s_waitcnt lgkmcnt(0)"
OTHER_WAVE = "v_xor_b32 v3, 256, v1"
FILL = "s_mov_b32 m0, 0; s_nop 0; global_load_lds_dword v1, s[4:5]"


def check_both(body, cause, **launch):
    run(re.sub("[«»]", "", body), **launch)
    with pytest.raises(KernelFault, match=cause):
        run(re.sub("«.*?»", "", body), **launch)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (f"global_load_dword v2, v1, s[4:5]; «s_waitcnt vmcnt(0)»; {STORE}", r"reads v2 .* vmcnt\(0\)"),
        ("global_load_dword v2, v1, s[4:5]; «s_waitcnt vmcnt(0)»; v_mov_b32 v2, 0", "overwrites v2"),
        (
            f"global_load_dword v2, v1, s[4:5]; «global_load_dword v3, v1, s[4:5]»; s_waitcnt vmcnt(1); {STORE}",
            "v2",
        ),
        (
            f"s_load_dword s8, s[4:5], 0; s_load_dword s9, s[4:5], 4; s_waitcnt lgkmcnt(1);«{LGKM}»; v_mov_b32 v2, s8",
            r"reads s8 .* lgkmcnt\(0\)",
        ),
        (f"global_load_dword v2, v1, s[4:5]; buffer_inv sc1; s_waitcnt vmcnt(1); «{WAIT}»; {STORE}", "reads v2"),
        (f"ds_bpermute_b32 v2, v1, v0; «{LGKM}»; {STORE}", "lgkmcnt"),
        (f"{FILL}; «s_waitcnt vmcnt(0)»; ds_read_b32 v2, v1", "its own load to LDS .* s_waitcnt vmcnt"),
        (f"ds_read_b32 v2, v1; «{LGKM}»; {FILL}", "its own read .* s_waitcnt lgkmcnt"),
        ("v_mov_b32 v2, v0; «s_nop 1»; v_mov_b32_dpp v3, v2 row_shr:1", "2 more wait states"),
        ("v_mfma_f32_16x16x4_f32 v[4:7], v0, v0, 0; s_nop 8; «s_nop 0»; v_mov_b32 v2, v4", "1 more wait state "),
    ],
)
def test_a_missing_wait_is_found(body, cause):
    check_both(body, cause)


def test_a_wait_on_one_path_does_not_cover_the_waves_on_the_other():
    body = f"""global_load_dword v2, v1, s[4:5]; v_readfirstlane_b32 s8, v0; s_cmp_eq_u32 s8, 0; s_cbranch_scc0 join;
               s_waitcnt vmcnt(0); join:; «s_waitcnt vmcnt(0)»; {STORE}"""
    check_both(body, "wave 1, .* reads v2", workgroup=128)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (f"ds_write_b32 v1, v0; {LGKM}; «s_barrier»; ds_read_b32 v2, v3", "read at 0x100 meets wave 1's write"),
        (f"ds_write_b32 v1, v0; «{LGKM}»; s_barrier; ds_read_b32 v2, v3", "read .* write"),
        (f"ds_read_b32 v2, v3; {LGKM}; «s_barrier»; ds_write_b32 v1, v0", "write .* read"),
        (f"ds_read_b32 v2, v3; «{LGKM}»; s_barrier; ds_write_b8 v1, v0 offset:3", "write .* read"),
        (f"ds_write_b32 v1, v0; {LGKM}; «s_barrier»; ds_write_b32 v3, v0", "write .* write"),
        (f"ds_write_b32 v1, v0; {LGKM}; «s_barrier»; ds_add_u32 v3, v0", "atomic .* write"),
        (
            f"v_mov_b32 v5, 0; v_mov_b32 v6, 1; ds_write_b32 v5, v5; {LGKM}; «s_barrier»; ds_write_b32 v5, v6",
            "write .* write",
        ),
        ("v_and_b32 v4, 252, v1; «v_and_b32 v0, 63, v0»; ds_write_b32 v4, v0", "write .* write"),
        (
            "v_readfirstlane_b32 s8, v1; s_mov_b32 m0, s8; s_nop 0; global_load_lds_dword v1, s[4:5];"
            "«s_waitcnt vmcnt(0)»; s_barrier; ds_read_b32 v2, v3",
            "load to LDS .* s_waitcnt vmcnt there and then s_barrier",
        ),
    ],
)
def test_an_lds_race_is_found(body, cause):
    check_both(f"{OTHER_WAVE}; {body}", f"LDS race: .*{cause}", workgroup=128)


def test_waves_may_share_a_dword_of_lds_and_may_read_back_a_value_that_they_all_wrote():
    out = run(
        f"""v_lshrrev_b32 v3, 6, v0; v_add_u32 v4, 1, v3; ds_write_b8 v3, v4; v_mov_b32 v5, 8; ds_write_b32 v5, v5;
            ds_read_b32 v6, v5; {LGKM}; s_barrier; v_mov_b32 v3, 0; ds_read_b32 v2, v3; {LGKM}; v_add_u32 v2, v2, v6;
            {STORE}""",
        workgroup=256,
    )
    assert set(out) == {0x04030201 + 8}


OWN_ROW = "v_lshl_add_u32 v1, s2, 8, v1"
READ_OTHER_ROW = "v_xor_b32 v3, 256, v1; «v_mov_b32 v3, v1»; global_load_dword v4, v3, s[6:7]"


@pytest.mark.parametrize("waves_per_batch", [1, 256])
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (f"v_mov_b32 v2, s2; «{OWN_ROW}»; {STORE}", "wrote it"),
        (f"«{OWN_ROW}»; global_load_dword v2, v1, s[6:7]; s_waitcnt vmcnt(0); v_add_u32 v2, 1, v2; {STORE}", "it by"),
        (
            f"{OWN_ROW}; {READ_OTHER_ROW}; v_not_b32 v2, v0; {STORE}",
            "it by",
        ),
        (
            f"{OWN_ROW}; v_not_b32 v2, v0; {STORE}; {READ_OTHER_ROW}",
            "it by",
        ),
    ],
)
def test_a_race_between_workgroups_is_found(body, cause, waves_per_batch, monkeypatch):
    monkeypatch.setattr("rocroller.emulator.launch._WAVES_PER_BATCH", waves_per_batch)
    check_both(body, f"race on byte .* of argument 1.*{cause}", grid=2)


def test_a_store_that_only_the_last_of_several_readers_makes_is_a_race():
    body = f"global_load_dword v3, v1, s[6:7]; s_cmp_eq_u32 s2, 2; s_cbranch_scc0 end; v_not_b32 v2, v0; {STORE}; end:"
    with pytest.raises(KernelFault, match="workgroup number 0 read it"):
        run(body, grid=3)


@pytest.mark.parametrize("order", [1, -1])
def test_waves_of_a_workgroup_need_a_barrier_to_share_global_memory(order):
    accesses = [STORE, "s_nop 0; «s_barrier»", "global_load_dword v4, v3, s[6:7]"][::order]
    check_both(f"{OTHER_WAVE}; v_not_b32 v2, v0; {';'.join(accesses)}", "no barrier", workgroup=128)


def test_a_scalar_load_does_not_see_stores():
    check_both(f"v_mov_b32 v2, v0; {STORE}; s_waitcnt vmcnt(0); «s_dcache_inv»; s_load_dword s8, s[6:7], 0", "scalar")


# Workgroup 1 fills x and raises the flag in x[64]; workgroup 0 waits for it and copies x to out.
_HANDOVER = """v_mov_b32 v3, 0; v_mov_b32 v4, -1; s_cmp_eq_u32 s2, 0; s_cbranch_scc1 poll;
    global_store_dword v1, v4, s[4:5] {data}; {release}; global_store_dword v3, v4, s[4:5] offset:256 {flag}; s_endpgm;
    poll:; global_load_dword v5, v3, s[4:5] offset:256 {poll}; s_waitcnt vmcnt(0); v_cmp_eq_u32 vcc, -1, v5;
    s_cbranch_vccz poll; {acquire}; global_load_dword v2, v1, s[4:5] {data}; s_waitcnt vmcnt(0); """
_FENCED = {"data": "", "flag": "sc1", "poll": "sc1", "release": f"buffer_wbl2 sc1; {WAIT}", "acquire": "buffer_inv sc1"}
_BYPASSING = _FENCED | {"data": "sc1", "release": WAIT, "acquire": ""}
_ONE_L2 = {"data": "", "flag": "", "poll": "glc", "release": WAIT, "acquire": "buffer_wbinvl1_vol"}


@pytest.mark.parametrize(
    ("target", "protocol", "change", "cause"),
    [
        ("gfx942", _FENCED, {"release": WAIT}, "buffer_wbl2"),
        ("gfx942", _FENCED, {"release": f"{WAIT}; buffer_wbl2 sc1"}, "buffer_wbl2"),
        ("gfx942", _FENCED, {"release": f"buffer_wbl2 sc0; {WAIT}"}, "buffer_wbl2"),
        ("gfx950", _FENCED, {"acquire": ""}, "buffer_inv sc1"),
        ("gfx950", _FENCED, {"acquire": "buffer_inv sc0"}, "buffer_inv sc1"),
        ("gfx942", _FENCED, {"poll": ""}, "race"),
        ("gfx942", _FENCED, {"flag": ""}, "race"),
        ("gfx942", _BYPASSING, {"data": ""}, "buffer_wbl2"),
        ("gfx90a", _ONE_L2, {"release": ""}, "nothing orders"),
        ("gfx90a", _ONE_L2, {"acquire": ""}, "buffer_wbinvl1_vol"),
        ("gfx90a", _ONE_L2, {"poll": ""}, "race"),
    ],
)
def test_data_passed_between_workgroups_needs_its_cache_controls(target, protocol, change, cause):
    assert set(run(_HANDOVER.format(**protocol) + STORE, grid=2, target=target)[:64]) == {-1}
    with pytest.raises(KernelFault, match=cause):
        run(_HANDOVER.format(**protocol | change) + STORE, grid=2, target=target)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("«v_mov_b32 v1, 0»; global_load_dword v2, v1, s[4:5] offset:772", "lane 63.* byte 1024 of argument 0"),
        ("«v_add_u32 v1, 4, v1»; global_load_dword v2, v1, s[4:5] offset:-4", "lane 0.* byte -4 of argument 0"),
        ("«v_mov_b32 v1, 0»; global_store_byte v1, v0, s[6:7] offset:4", "lane 63.* writes 1 bytes outside"),
        ("s_mov_b64 s[8:9], 0; «s_mov_b64 s[8:9], s[4:5]»; s_load_dword s10, s[8:9], 0", "address 0x0"),
        ("«s_mov_b64 s[0:1], s[6:7]»; global_store_dword v1, v0, s[0:1] offset:0", "outside|read-only"),
        ("«v_mov_b32 v1, 0»; ds_read_b64 v[2:3], v1 offset:768", "lane 63.* outside the 1024"),
        ("«v_mov_b32 v1, 0»; scratch_store_dword v1, v0, off", "lane 4.* outside the 16 bytes"),
        (
            f"{BUFFER}; s_movk_i32 s10, 254; «s_movk_i32 s10, 252»; buffer_load_dword v2, v1, s[8:11], 0 offen",
            "252",
        ),
        (f"{BUFFER}; «s_movk_i32 s10, 260»; buffer_load_dword v2, v1, s[8:11], 4 offen", "soffset"),
        (
            f"{BUFFER}; s_mov_b32 s11, 0; «s_mov_b32 s11, 0x27000»; buffer_load_dword v2, v1, s[8:11], 0 offen",
            "format",
        ),
    ],
)
def test_an_access_out_of_bounds_is_found(body, cause):
    check_both(body, cause)


def test_a_buffer_reads_zeros_past_its_end_dword_by_dword():
    out = run(
        f"{BUFFER}; buffer_load_dwordx2 v[4:5], v1, s[8:11], 0 offen offset:8; {WAIT};v_add_u32 v2, v4, v5; {STORE}"
    )
    padded = np.r_[np.arange(64), 0, 0, 0]
    assert list(out) == list(padded[2:-1] + padded[3:])


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (f"«v_mov_b32 v3, 1»; v_add_u32 v2, v3, v0; {STORE}", "stores an undefined value from v2"),
        (f"«v_mov_b32 v3, 1.0»; v_mul_f32 v2, 0, v3; {STORE}", "undefined"),
        (f"«v_mov_b32 v3, 1.0»; v_max_f32 v2, 4.0, v3; {STORE}", "undefined"),
        (f"«v_mov_b32 v3, 0; v_mov_b32 v4, 0»; v_sub_u32 v2, v3, v4; {STORE}", "undefined"),
        (f"«ds_write_b32 v1, v0»; ds_read_b32 v2, v1; {LGKM}; {STORE}", "undefined"),
        (f"«v_mov_b32 v3, 0»; ds_write_b32 v1, v3; ds_read_b32 v2, v1; {LGKM}; {STORE}", "undefined"),
        (f"«scratch_store_dword off, v0, off»; scratch_load_dword v2, off, off; {WAIT}; {STORE}", "undefined"),
        (f"«v_mov_b32 v2, 0»; s_bitset0_b64 exec, 5; v_mov_b32 v2, 1; s_mov_b64 exec, -1; {STORE}", "lane 5,"),
        (f"«v_mov_b32 v2, 0»; v_fma_f16 v2, v0, v0, v0; {STORE}", "undefined"),
        (f"«v_mov_b32 v3, 0; s_nop 1»; v_mfma_f32_4x4x1_16b_f32 v[2:5], v3, v0, 0; s_nop 7; {STORE}", "undefined"),
        ("«v_mov_b32 v3, 0»; global_load_dword v2, v3, s[4:5]", "the address depends on an undefined value, in v3"),
        ("«s_mov_b32 s9, 0»; s_cmp_eq_u32 s9, 0; s_cbranch_scc1 end; end:", "the branch depends"),
        ("«s_mov_b64 s[8:9], 1»; s_mov_b64 exec, s[8:9]", "EXEC depends"),
    ],
)
def test_an_undefined_value_that_reaches_a_result_is_found(body, cause):
    check_both(body, cause)


@pytest.mark.parametrize(
    "body",
    [
        "v_and_b32 v2, 0, v3; v_or_b32 v2, v2, v0",
        "v_xor_b32 v2, v3, v3; v_add_u32 v2, v2, v0",
        "v_cmp_lt_f32 vcc, v3, v4; s_and_b64 vcc, vcc, 0; s_nop 0; v_cndmask_b32 v2, v0, v3, vcc",
        "v_lshl_or_b32 v2, v3, 16, v0; v_add_u16 v2, 0, v2",
        f"ds_write_b16 v1, v0; ds_read_b32 v2, v1; {LGKM}; v_and_b32 v2, 0xffff, v2",
        f"{BUFFER}; v_or_b32 v3, 0x80000000, v3; buffer_store_dword v4, v3, s[8:11], 0 offen; v_mov_b32 v2, v0",
    ],
)
def test_an_undefined_value_that_cannot_matter_is_allowed(body):
    assert list(run(f"{body}; {STORE}")) == list(range(64))


@pytest.mark.parametrize(
    ("granted", "beyond"),
    [
        ("v_mov_b32 v39, 0", "v_mov_b32 v40, 0"),
        ("s_mov_b32 s25, 0", "s_mov_b32 s26, 0"),
        ("ds_read_b64 a[6:7], v1", "ds_read_b128 a[6:9], v1"),
    ],
)
def test_a_register_beyond_the_descriptors_count_is_found(granted, beyond):
    run(granted)
    with pytest.raises(KernelFault, match="the descriptor grants"):
        run(beyond)


def test_barriers_pair_up_by_count_and_a_wave_may_not_miss_one():
    body = (
        "v_readfirstlane_b32 s8, v0; s_cmp_eq_u32 s8, 0; s_cbranch_scc1 other; «s_barrier»; s_endpgm; other:; s_barrier"
    )
    check_both(body, "wave 0.*barrier mismatch: wave 1", workgroup=128)


@pytest.mark.parametrize(
    "meanwhile",
    [
        "",
        f"ds_write_b32 v1, v2; {LGKM}; s_barrier",
        "ds_write_b32 v1, v2; ds_or_b32 v1, v2",
        "scratch_store_dword off, v2, off",
        "global_store_dword v1, v2, s[4:5]",
    ],
)
def test_waiting_for_a_flag_that_nobody_sets_is_a_deadlock(meanwhile):
    body = f"poll:; global_load_dword v2, v1, s[6:7] sc1; {WAIT}; {meanwhile}; v_cmp_eq_u32 vcc, 0, v2;"
    body += "s_cbranch_vccnz poll"
    with pytest.raises(KernelFault, match="deadlock"):
        run(body, grid=300)


def test_a_loop_that_counts_in_memory_alone_is_no_deadlock():
    body = f"""v_mov_b32 v2, 0; ds_write_b32 v1, v2; again:; ds_read_b32 v2, v1; {LGKM}; v_add_u32 v2, 1, v2;
        ds_write_b32 v1, v2; v_cmp_ne_u32 vcc, 60, v2; v_mov_b32 v2, 0; s_cbranch_vccnz again;
        ds_read_b32 v2, v1; {LGKM}; {STORE}"""
    assert set(run(body)) == {60}


def test_workgroups_that_wait_for_each_other_must_all_fit_on_the_chip():
    def meet(count):
        body = f"""v_mov_b32 v3, 0; v_mov_b32 v4, 1; s_mov_b64 exec, 1; global_atomic_add v3, v4, s[6:7]; poll:;
            global_load_dword v2, v3, s[6:7] glc; {WAIT}; v_cmp_ne_u32 vcc, {4 * count}, v2; s_cbranch_vccnz poll"""
        run(body, grid=count, workgroup=256, target="gfx90a", dynamic_lds=40000)

    meet(110)
    with pytest.raises(KernelFault, match=r"deadlock.* gfx90a holds 110 of these workgroups"):
        meet(200)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("v_mfma_f32_32x32x2_f32 v[0:15], v0, v0, 0", "overlaps a factor"),
        ("v_mfma_f32_16x16x4_f32 v[4:7], v0, v0, v[6:9]", "overlaps a part of its C"),
        ("ds_read_b64 v[2:3], v1", "0x4 is not a multiple of 8"),
        ("global_load_dword v2, v1, s[4:5] offset:2", "not a multiple of 4"),
        (f"{BUFFER}; v_mov_b32 v3, -4; buffer_load_dword v2, v3, s[8:11], 0 offen offset:4", "wraps"),
        (
            f"{BUFFER}; buffer_store_dwordx4 v[4:7], off, s[8:11], s10 offset:256; v_mov_b32 v4, 0",
            "wide store",
        ),
    ],
)
def test_only_our_kernels_are_held_to_the_safe_rules(body, cause):
    run(body)
    with pytest.raises(KernelFault, match=rf"^kernel\.py:\d+: .*{cause}"):
        run(body, ours=True)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("v_pk_mul_f32 v[2:3], v[0:1], v[0:1] op_sel:[0,1]", "can lose the high word"),
        ("v_pk_fma_f32 v[2:3], v[0:1], v[0:1], s[4:5] op_sel:[0,0,1]", "can lose the high word"),
        ("v_maximum3_f32 v2, v0, v0, v0", "DX10_CLAMP"),
        ("v_cvt_pk_bf16_f32 v2, v0, s4", "only VGPRs"),
        ("s_load_dwordx2 s[0:1], s[0:1], 0", "overwrites its own address"),
        (";".join(f"v_mfma_f32_16x16x32_{x} v[4:7], v[0:3], v[0:3], v[4:7]" for x in ("f16", "bf16")), "6 more wait"),
    ],
)
def test_our_kernels_avoid_what_llvm_22_still_emits_for_gfx950(body, cause):
    body = f"s_nop 1; {body}"
    run(body, target="gfx950")
    with pytest.raises(KernelFault, match=cause):
        run(body, target="gfx950", ours=True)


@pytest.mark.parametrize(
    ("target", "body", "cause"),
    [
        ("gfx90a", "v_lshlrev_b64 v[2:3], v[39«-8»], v[0:1]", "last VGPR"),
        ("gfx942", "v_cvt_f32_fp8 v2, v0 «src0_sel:BYTE_0»", "SDWA"),
        ("gfx942", "v_mov_b32 v1, 4«+4»; global_atomic_add_x2 v1, v[0:1], s[4:5]", "a multiple of 8"),
    ],
)
def test_no_kernel_may_use_what_a_processor_gets_wrong(target, body, cause):
    check_both(body, cause, target=target)


def test_a_transposing_read_needs_aligned_addresses():
    check_both("«v_add_u32 v1, v1, v1»; ds_read_b64_tr_b16 v[2:3], v1", "0x4 is not a multiple of 8", target="gfx950")


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
def test_a_run_that_never_ends_can_be_interrupted():
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.3)
    try:
        with pytest.raises(KeyboardInterrupt):
            run("again:; s_branch again")
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def test_a_fault_names_its_place_and_changes_no_array():
    out = np.zeros(128, np.int32)
    place = r"kernel k, workgroup \(0, 0, 0\), wave 1, lane 63, `global_store_dword v1, v2, s\[6:7\] offset:4` at \+0x"
    with pytest.raises(KernelFault, match=place):
        run(f"{LOAD}; {STORE}; {STORE} offset:4", out=out, workgroup=128)
    assert not out.any()
