"""`rr.emulator.profile` on assembly whose costs can be counted, and on the kernels of clang and Triton."""

import numpy as np
import pytest

import rocroller as rr
from rocroller.amdgpu import costs
from rocroller.amdgpu.timing import launch as launch_model
from rocroller.emulator import Blank
from rocroller.emulator.profiling import tracing
from rocroller.runtime.views import host_empty
from tests.emulator.foreign import CLANG_CASES, TARGETS, TRITON_CASES, clang_launch, triton_launch
from tests.emulator.snippets import LOAD, STORE, build

UNITS = 304  # of gfx942
MFMA = "v_mfma_f32_16x16x16_f16 a[0:3], v[4:5], v[6:7], a[0:3]"
COPY = "s_lshl_b32 s9, s2, 12; v_lshl_add_u32 v1, v0, 4, s9; global_load_dwordx4 v[4:7], v1, s[4:5];"
COPY += "s_waitcnt vmcnt(0); global_store_dwordx4 v1, v[4:7], s[6:7]"  # each workgroup of 256 lanes has its own 4 KiB
STREAM = "s_lshl_b32 s9, s8, 12; v_lshl_add_u32 v1, v0, 4, s9; global_load_dwordx4 v[4:7], v1, s[4:5]"


def profile(body, grid=1, workgroup=64, x=None, target="gfx942"):
    arrays = [Blank(1 << 30) if x is None else x, Blank(1 << 30)]
    return rr.emulator.profile(build(body, target), "k", grid, workgroup, arrays)


def loop(body, trips, name="again", counter="s8"):
    test = f"s_sub_u32 {counter}, {counter}, 1; s_cmp_lg_u32 {counter}, 0; s_cbranch_scc1 {name}"
    return f"s_mov_b32 {counter}, {trips}; {name}:; {body}; {test}"


def repeated(instruction, times):
    return "; ".join([instruction] * times)


def executions(report, name):
    return sum(each.executions for each in report.launches[0].instructions if each.instruction.row.name == name)


def test_a_trip_costs_its_instructions_and_a_taken_branch():
    short, long = (profile(loop("v_mov_b32 v2, 0", trips)).cycles for trips in (10, 110))
    assert long - short == 100 * (3 * costs.ISSUE + costs.BRANCH_TAKEN)


def test_matrix_utilisation_is_that_of_the_inner_loop_with_the_products():
    """The last MFMA of a trip hides 12 of the 24 cycles that the loop's own instructions take."""
    products = loop(repeated(MFMA, 6), 50, "inner", "s9")
    report = profile(loop(f"{products}; {loop('s_nop 15', 100, 'idle', 's9')}", 3))
    assert report.matrix_utilization == pytest.approx(96 / 108, abs=0.005)
    assert report.launches[0].utilization["matrix units"] < 0.4


def test_a_loop_that_returns_in_hops_is_one_loop():
    hop = "s_branch past; hop:; s_branch again; past:"
    body = loop(f"{MFMA}; {hop}; s_nop 15; {MFMA}", 50).replace("scc1 again", "scc1 hop")
    launch = profile(body).launches[0]
    repeated_at = [each.instruction.address for each in launch.instructions if each.executions > 1]
    assert launch.hot_loop == (min(repeated_at), max(repeated_at))


def test_a_second_wave_on_each_simd_fills_the_matrix_units():
    body = loop(f"{repeated(MFMA, 4)}; s_nop 9", 50)
    alone, paired = (profile(body, UNITS * groups, 256).matrix_utilization for groups in (1, 2))
    assert alone == pytest.approx(64 / 116, abs=0.01)
    assert paired > 0.97


@pytest.mark.parametrize("shift, lost", [(2, 0), (3, 2), (4, 6)])
def test_bank_conflicts_are_the_cycles_lost_by_all_the_waves_of_a_compute_unit(shift, lost):
    body = f"v_and_b32 v2, 63, v0; v_lshlrev_b32 v2, {shift}, v2; {loop('ds_write_b32 v2, v0', 10)}"
    assert profile(body, 3 * UNITS, 128).bank_conflicts == 3 * 2 * 10 * lost


def test_a_misaligned_lds_access_is_named():
    report = profile("v_lshlrev_b32 v2, 3, v0; ds_write_b64 v2, v[0:1] offset:4")
    assert report.bank_conflicts == 64 - 4
    assert "60 lost because it is misaligned" in report.html()


def test_bytes_are_counted_in_sectors_at_each_level():
    """Every workgroup reads the same 1 KiB twice, and writes a dword in each of 256 sectors of its own."""
    scatter = "s_lshl_b32 s9, s2, 14; v_lshl_add_u32 v1, v0, 6, s9"
    report = profile(f"{LOAD}; {LOAD}; {scatter}; {STORE}", 1000, 256, x=Blank(1024))
    assert report.traffic == (1000 * (2048 + 16384), 1000 * (1024 + 16384), 1024 + 1000 * 16384)


@pytest.mark.parametrize("offset, sectors", [(0, 4), (16, 4), (112, 4), (4, 5)])
def test_where_the_hosts_heap_put_an_array_does_not_matter(offset, sectors):
    x = host_empty((512,), np.dtype(np.uint8), 0)[offset : offset + 256]
    assert profile(LOAD, x=x).traffic == (128 * -(-sectors // 2), 64 * sectors, 64 * sectors)


def test_idle_lanes_move_nothing_and_an_access_across_a_border_takes_two_sectors():
    body = "v_mov_b32 v1, 60; s_mov_b64 exec, 1; global_load_dwordx2 v[2:3], v1, s[4:5]; s_waitcnt vmcnt(0)"
    assert profile(body).traffic == (128, 128, 128)


@pytest.mark.parametrize(
    "body, groups, bound, stall",
    [
        (loop(repeated(MFMA, 8), 20), 2, "matrix units", "matrix unit busy"),
        (loop(repeated("v_exp_f32 v2, v0", 8), 20), 2, "vector units", "vector unit busy"),
        ("v_mov_b32 v2, 0; " + loop("ds_add_u32 v2, v0", 50), 2, "LDS", "LDS queue full"),
        (loop(repeated("global_load_dword v2, v1, s[4:5]", 8), 40), 8, "L1 cache", "memory queue full"),
        (COPY, 200, "memory bandwidth", "waiting for memory"),
        (loop(STREAM, 200), 1, "loads in flight", "memory queue full"),
        (loop(LOAD, 10), 1, "latency (waiting for memory)", "waiting for memory"),
        (loop("ds_read_b32 v2, v1; s_waitcnt lgkmcnt(0)", 50), 1, "latency (waiting for LDS)", "waiting for LDS"),
        (loop("s_nop 3", 50), 1, "instruction issue", "waiting for a scalar load"),
    ],
    ids=lambda value: value if isinstance(value, str) and ";" not in value else "",
)
def test_the_bound_and_the_main_stall_are_named(body, groups, bound, stall):
    report = profile(body, groups * UNITS, 256, x=Blank(1 << (30 if body == COPY else 20)))
    assert (report.bound, max(report.stalls, key=report.stalls.get)) == (bound, stall)


@pytest.mark.parametrize("target, bytes_per_cycle", [("gfx90a", 1600 / 1.7), ("gfx942", 5300 / 2.1)])
def test_a_long_copy_runs_at_the_bandwidth_of_memory(target, bytes_per_cycle):
    report = profile(COPY, 1 << 17, 256, target=target)
    assert report.traffic.memory == 1 << 30
    assert 1 <= report.cycles / ((1 << 30) / bytes_per_cycle) < 1.05


def test_one_workgroup_more_than_the_compute_units_takes_a_second_turn():
    one, full, over = (profile(loop(repeated(MFMA, 16), 50), grid, 256).cycles for grid in (1, UNITS, UNITS + 1))
    assert one == full
    assert 1.8 < over / full < 2


def test_work_that_grows_along_the_grid_costs_its_mean_or_with_one_round_nearly_its_most():
    def cycles(trips, grid):
        return profile(f"{trips}; s_add_u32 s9, s9, 1; {loop(repeated(MFMA, 8), 's9')}", grid, 256).cycles

    assert cycles("s_lshr_b32 s9, s2, 8", 41 * 256) == pytest.approx(cycles("s_mov_b32 s9, 20", 41 * 256), rel=0.05)
    assert cycles("s_lshr_b32 s9, s2, 3", 256) == pytest.approx(cycles("s_mov_b32 s9, 31", 256), rel=0.07)


@pytest.mark.parametrize("name, sizes", [("gemm128", {"m": 128, "n": 128}), ("softmax", {}), ("saxpby", {})])
def test_a_launch_simulated_in_part_agrees_with_all_of_it(name, sizes, monkeypatch):
    launch, grid = triton_launch(name, "gfx942", **sizes), 37 * UNITS
    replaced = {"gemm128": {3: 37 * 128, 4: UNITS * 128, 8: UNITS * 128}, "saxpby": {5: 1024 * grid}}.get(name, {})
    args = [Blank(1 << 30) if isinstance(arg, np.ndarray) else arg for arg in launch.args]
    args = [np.int32(replaced[n]) if n in replaced else arg for n, arg in enumerate(args)]
    sample = tracing.sample_launch(launch.code_object, launch.kernel, grid, launch.workgroup, args, launch.dynamic_lds)
    modelled = []
    for budget in (16 * sample.works[0].length, 10**9):
        monkeypatch.setattr(launch_model, "_OPERATIONS_SIMULATED", budget)
        modelled.append(launch_model.model_launch(sample))
    part, whole = modelled
    assert len(part.timelines) < len(whole.timelines) == 37 * 4
    assert part.cycles == pytest.approx(whole.cycles, rel=0.05)
    assert part.matrix_utilization == pytest.approx(whole.matrix_utilization, abs=0.03)


@pytest.mark.parametrize("grid", [(5, 1, 1), (17, 1, 1), (3, 3, 3), (1, 1, 1000), (64, 64, 2), (2**31, 1, 1)])
def test_samples_are_distinct_workgroups_whose_mean_is_the_grids(grid):
    chosen = np.array(tracing.spread_over(grid, 16))
    assert min(np.prod(grid), 15) <= len(np.unique(chosen, axis=0)) == len(chosen) <= 16
    assert ((chosen >= 0) & (chosen < grid)).all()
    assert (2 * chosen.mean(axis=0) + 1).tolist() == list(grid)


def assert_skipping_changes_nothing(launch, sample):
    whole = tracing._Tracer(*launch[:-1], skips=False).sample()
    for ours, expected in zip(sample.works, whole.works, strict=True):
        assert ours.programs == expected.programs
        assert (ours.loaded.tolist(), ours.stored.tolist()) == (expected.loaded.tolist(), expected.stored.tolist())


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", TRITON_CASES)
def test_tritons_kernels_are_traced_without_their_values_as_with_them(name, target):
    launch = triton_launch(name, target)
    assert_skipping_changes_nothing(launch, tracing._Tracer(*launch[:-1], skips=True).sample())


@pytest.mark.parametrize("name, target", [(name, TARGETS[n % 3]) for n, name in enumerate(CLANG_CASES)])
def test_clangs_kernels_are_traced_as_with_every_value_and_keep_their_arguments(name, target):
    launch = clang_launch(name, target)
    before = [arg.tobytes() for arg in launch.args]
    report = rr.emulator.profile(*launch[:-1])
    assert [arg.tobytes() for arg in launch.args] == before
    assert_skipping_changes_nothing(launch, report.launches[0])
    assert f"{report.cycles:,}" in str(report)
    assert f"{report.cycles:,}" in report.html()


@pytest.mark.parametrize(
    "seven",
    [
        "v_mov_b32 v3, 7; s_mov_b64 exec, 2; v_mov_b32 v3, 1; s_mov_b64 exec, -1",
        "v_mov_b32 v2, 7; ds_write_b32 v1, v2; ds_read_b32 v3, v1; s_waitcnt lgkmcnt(0)",
        f"v_mov_b32 v2, 7; global_store_dword v1, v2, s[4:5]; {LOAD}; v_mov_b32 v3, v2",
        "v_mov_b32 v2, 7; scratch_store_dword off, v2, off; s_nop 0; scratch_load_dword v3, off, off; s_waitcnt 0",
    ],
    ids=["idle lanes", "LDS", "memory", "scratch"],
)
def test_a_trip_count_is_followed_through(seven):
    body = f"{seven}; s_nop 1; v_readfirstlane_b32 s9, v3; {loop('s_setprio 0', 's9')}"
    assert executions(profile(body, x=np.ones(64, np.int32)), "s_setprio") == 7


@pytest.mark.parametrize("load", [f"{LOAD}; v_readfirstlane_b32 s9, v2", "s_load_dword s9, s[4:5], 0; s_waitcnt 0"])
def test_a_path_that_depends_on_a_blank_is_noted(load):
    body = f"s_nop 0; {load}; s_add_u32 s9, s9, 1; {loop('s_setprio 0', 's9')}"
    real, blank = profile(body, x=np.full(64, 4, np.int32)), profile(body)
    assert (executions(real, "s_setprio"), executions(blank, "s_setprio")) == (5, 1)
    assert "read as zeros" in str(blank)
    assert "read as zeros" in blank.html()
    assert "read as zeros" not in str(real) + str(profile(f"s_nop 0; {load}"))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("groups", [4, 20, 5000])
def test_a_workgroup_that_waits_for_another_polls_once(groups, target):
    report = rr.emulator.profile(*clang_launch("relay", target, groups=groups)[:-1])
    assert 0 < executions(report, "s_sleep") + executions(report, "global_load_dword") <= 3
    assert ("Waits for other workgroups" in str(report)) == (groups > 16)


@pytest.mark.parametrize(
    "body, finding",
    [
        (f"global_load_dword v2, v1, s[4:5]; {STORE}", "needs s_waitcnt vmcnt"),
        ("v_exp_f32 v2, v0; v_mov_b32 v3, v2", "wait state"),
        ("global_load_dword v2, v1, s[4:5] offset:8", "outside the arguments"),
        ("ds_write_b32 v1, v0 offset:1000", "outside the 1024"),
        ("ds_write_b32 v9, v0", "undefined"),
        (f"spin:; {LOAD}; v_cmp_eq_u32 vcc, 0, v2; s_cbranch_vccnz spin", "deadlock"),
    ],
)
def test_a_fault_that_would_falsify_the_timing_is_raised(body, finding):
    with pytest.raises(rr.KernelFault, match=finding):
        rr.emulator.profile(build(body), "k", 1, 64, [np.zeros(64, np.int32), np.zeros(64, np.int32)])


def test_a_loop_without_end_is_an_error(monkeypatch):
    monkeypatch.setattr(tracing, "_MOST_STEPS", 1000)
    with pytest.raises(rr.ResourceError, match="runs over 1,000 instructions"):
        profile(loop("s_nop 0", 0))


def test_a_workgroup_too_long_for_the_census_leaves_the_estimate_to_the_sample(monkeypatch):
    sampled, counted = (set(tracing.spread_over((1000, 1, 1), count)) for count in (16, 128))
    longest = min(counted - sampled)[0]
    trips = f"s_lshr_b32 s9, s2, 6; s_add_u32 s9, s9, 1; s_cmp_eq_u32 s2, {longest}; s_cselect_b32 s9, 5000, s9"
    launch = build(f"{trips}; {loop('s_nop 0', 's9')}", "gfx942"), "k", 1000, 64, [Blank(4), Blank(4)], 0
    with_census = tracing.sample_launch(*launch).mean_length
    monkeypatch.setattr(tracing, "_MOST_STEPS", 5000)
    assert 0 < tracing.sample_launch(*launch).mean_length < with_census


def test_an_empty_grid_takes_no_time():
    report = profile("s_nop 0", grid=0)
    assert (report.cycles, report.matrix_utilization, report.bank_conflicts, report.bound) == (0, 0, 0, None)
    assert "Nothing is launched" in str(report)
    assert "Nothing is launched" in report.html()


def test_the_table_has_every_figure():
    report = profile(f"v_lshlrev_b32 v2, 3, v0; {loop(f'{LOAD}; ds_write_b32 v1, v2; {MFMA}', 10)}", 1000)
    expected = [f"{report.cycles:,}", f"{report.matrix_utilization:.1%} of the hot loop", report.bound, "0 cycles"]
    expected += ["8 of 8 waves a SIMD", "2.44 MiB through L1", "waiting for memory"]
    assert [text for text in [*expected, ": s_waitcnt vmcnt(0)", "not from a GPU"] if text not in str(report)] == []


def test_tritons_ping_pong_product_is_near_its_published_utilisation():
    """kernels/gemm/gfx942 in ROCm/gfx950-gluon-tutorials gives 95.8% on an MI300X. No constant was fitted to that."""
    pytest.importorskip("triton")
    from benchmarks.peers.triton_amd import CASES, compile_case

    case = CASES["gemm256"]
    compiled = compile_case(case._replace(options=case.options | {"matrix_instr_nonkdim": 32}), "gfx942")
    m, n, k = 4096, 4864, 2112
    args = [Blank(2 * m * k), Blank(2 * n * k), Blank(2 * m * n), *map(np.int32, (m, n, k, k, k, n)), None, None]
    report = rr.emulator.profile(compiled.asm["hsaco"], "gemm", UNITS, 512, args, compiled.metadata.shared)
    assert report.matrix_utilization == pytest.approx(0.958, abs=0.04)
    assert report.traffic.memory == 2 * (m * k + n * k + m * n)
    assert report.occupancy[:2] == (1, 2)
