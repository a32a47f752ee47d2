"""The cycle model against AMD's published figures: profiler traces of gfx950, rocRoller's model, and matrix rates."""

import inspect
import itertools
import random
import re
from collections import Counter

import numpy as np
import pytest

from rocroller.amdgpu import costs
from rocroller.amdgpu.encode import encode
from rocroller.amdgpu.isa import table
from rocroller.amdgpu.isa.formats import formats_of
from rocroller.amdgpu.isa.rows import Unit
from rocroller.amdgpu.machine import Instruction
from rocroller.amdgpu.printer import instruction_text
from rocroller.amdgpu.registers import agpr, sgpr, vgpr
from rocroller.amdgpu.scheduling import graph
from rocroller.amdgpu.targets import PROCESSORS, TARGETS, Chip
from rocroller.amdgpu.timing import chips, compute_unit
from rocroller.amdgpu.timing import lds as lds_model
from rocroller.amdgpu.timing.chips import occupancy
from rocroller.amdgpu.timing.compute_unit import CAUSES, ComputeUnit
from rocroller.amdgpu.timing.lds import bank_map
from rocroller.amdgpu.timing.work import Recorder
from tests.amdgpu.samples import some_instruction
from tests.judges import llvm

ISA = table("gfx950")
LANES, ALL = np.arange(64), np.ones(64, bool)


def plain(name, *operands, processor="gfx950", **modifiers):
    return Instruction(table(processor)[name], operands, modifiers), []


def lds(name, stride):
    """Lane i uses the i-th of items that lie `stride` of their own size apart."""
    row = ISA[name]
    data = vgpr(4, costs.access_bytes(row) // 4)
    instruction = Instruction(row, (data, vgpr(0)) if "load" in row.traits else (vgpr(0), data))
    return instruction, [(LANES * stride * costs.access_bytes(row), ALL)]


def wait(count):
    return plain("s_waitcnt", lgkmcnt=count)


def mfma(name="v_mfma_f32_32x32x16_f16", processor="gfx950"):
    d, a, b, _ = (slot.dwords for slot in table(processor)[name].slots)
    return plain(name, agpr(0, d), vgpr(0, a), vgpr(8, b), agpr(0, d), processor=processor)


ADD = plain("v_add_f32", vgpr(20), vgpr(21), vgpr(22))


def simulate(*waves, processor="gfx950", sector_cycles=0.0):
    traces = [[*wave, plain("s_endpgm", processor=processor)] for wave in waves]
    encode(list(dict.fromkeys(instruction for trace in traces for instruction, _ in trace)))
    recorder = Recorder(1, len(traces))
    for wave, trace in enumerate(traces):
        recorder.select(np.arange(len(traces)).reshape(1, -1, 1) == wave)
        for instruction, accesses in trace:
            if not accesses:
                recorder.plain(instruction)
            elif instruction.row.unit is Unit.LDS:
                recorder.lds(instruction, accesses)
            else:
                recorder.memory(instruction, accesses, costs.access_bytes(instruction.row))
    return ComputeUnit(processor, recorder.works(), 1, sector_cycles, misses=1)


def durations(steps, waves=1):
    """Of each instruction, as a profiler's trace shows them: from the end of one to the end of the next."""
    wave = simulate(*[steps] * waves).waves[-1]
    ends = [start + operation.issue for start, operation in zip(wave.starts, wave.operations, strict=True)]
    return np.diff([0, *ends])[:-1].tolist()


def of_waits(steps, waves=1):
    return [time for time, (i, _) in zip(durations(steps, waves), steps, strict=True) if i.row.name == "s_waitcnt"]


def bursts(stride, lengths):
    return [step for n in lengths for step in [lds("ds_read_b128", stride)] * n + [wait(0)]]


def test_bursts_of_reads_wait_as_long_as_the_profiler_saw():
    times = durations(bursts(4, [15, 2, 3, 4, 5]))
    assert times[16:] == [4, 4, 72, 4, 4, 4, 84, 4, 4, 4, 4, 96, 4, 4, 4, 4, 4, 108]
    assert times[14] == 16
    assert abs(times[15] - 164) <= 4  # rocRoller's model is 4 over too


def test_partial_waits_are_as_near_the_profiler_as_rocrollers_model():
    steps = [step for k in range(8) for step in [lds("ds_read_b128", 4)] * 10 + [wait(k)]]
    assert np.abs(np.subtract(of_waits(steps)[2:5], [132, 116, 100])).max() <= 4


@pytest.mark.parametrize("writes, first_wait", [(1, 52), (2, 44), (3, 36), (4, 28)])
def test_writes_take_as_long_as_the_profiler_saw(writes, first_wait):
    steps = [lds("ds_write_b32", 4)] * writes + [wait(n) for n in reversed(range(writes))]
    assert durations(steps) == [8] * writes + [first_wait] + [8] * (writes - 1)


@pytest.mark.parametrize(
    "names, expected",
    [
        (["ds_read_b32", "ds_read_b64", "ds_write_b32"], [4, 4, 8, 16, 32, 64]),
        (["ds_read_b128", "ds_write_b64"], [8, 8, 16, 32, 64, 64]),
        (["ds_write_b128"], [16, 16, 32, 64, 64, 64]),
    ],
)
def test_banks_and_bus_give_rocrollers_data_cycles_at_every_stride(names, expected):
    for name in names:
        waits = [of_waits([lds(name, stride), wait(0)])[0] for stride in (1, 2, 4, 8, 16, 32)]
        assert [time - costs.LDS_ROUND_TRIP - costs.ISSUE for time in waits] == expected


@pytest.mark.parametrize(
    "stride, expected", [(1, [52, 56, 60, 64, 68]), (8, [76, 104, 132, 160, 188]), (16, [108, 168, 228, 288, 348])]
)
def test_bursts_at_other_strides_agree_with_rocrollers_model(stride, expected):
    assert of_waits(bursts(stride, range(1, 6))) == expected


def test_a_full_queue_slows_issue_as_in_rocrollers_model():
    steps = [step for k in range(8) for step in [lds("ds_read_b128", 4)] * 16 + [wait(k)]]
    assert of_waits(steps) == [168, 152, 136, 120, 104, 88, 72, 56]
    assert durations(steps)[:16] == [4] * 10 + [16] * 6


@pytest.mark.parametrize("stride, expected", [(1, [52, 56, 60, 64, 68]), (2, [60, 72, 84, 96, 108])])
def test_two_waves_share_the_banks_as_in_rocrollers_model(stride, expected):
    assert [of_waits(bursts(stride, [n]), waves=2)[0] for n in range(1, 6)] == expected


@pytest.mark.parametrize("stride, expected", [(1, [60, 68, 76, 84, 92]), (2, [76, 100, 124, 148, 164])])
def test_four_waves_share_the_ports_nearly_as_in_rocrollers_model(stride, expected):
    """It doubles the cost of one wave's instructions, and here the waves queue."""
    waits = [of_waits(bursts(stride, [n]), waves=4)[0] for n in range(1, 6)]
    assert np.abs(np.subtract(waits, expected)).max() <= 4


def test_the_waits_of_bursts_follow_from_the_round_trip_and_the_banks(monkeypatch):
    monkeypatch.setattr(costs, "LDS_ROUND_TRIP", 100)
    assert of_waits(bursts(4, [2, 3, 4, 5])) == [132, 144, 156, 168]
    read, _ = lds("ds_read_b128", 4)
    shuffled = [(64 * (LANES ^ 4 * (LANES // 32)), ALL)]  # other addresses, on the same banks
    assert of_waits([(read, shuffled)] * 3 + [wait(0)]) == [144]


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("name", ["ds_read_b32", "ds_read_b64", "ds_read_b128", "ds_write_b64", "ds_add_u32"])
def test_bank_cycles_of_many_waves_are_those_counted_lane_by_lane(processor, name):
    rng, row, target = np.random.default_rng(0), table(processor)[name], TARGETS[processor]
    size = costs.access_bytes(row)
    at, active = size * rng.integers(0, 96, (3, 4, 64)), rng.random((3, 4, 64)) < rng.random((3, 4, 1))
    phases = (target.read_phases if "read" in name else target.write_phases)[size]

    def cycles(at, active, lanes):
        dwords = [at[lane] // 4 + n for lane in lanes if active[lane] for n in range(size // 4)]
        return max(Counter(d % phases.banks for d in (dwords if "add" in name else set(dwords))).values(), default=1)

    waves = zip(at.reshape(-1, 64), active.reshape(-1, 64), strict=True)
    expected = [sum(cycles(*wave, lanes) for lanes in phases.groups) for wave in waves]
    assert bank_map(row, [(at, active)]).cycles.ravel().tolist() == expected


@pytest.mark.parametrize(
    "stride, offset, one_wave, four_waves",
    [(1, 0, 8, 16), (2, 0, 8, 32), (4, 0, 16, 64), (8, 0, 32, 128), (1, 4, 64, 256)],
)
def test_streams_of_reads_go_at_the_rates_that_amd_traced(stride, offset, one_wave, four_waves):
    """From experiments/lds_throughput_validation in ROCm/gfx950-gluon-tutorials. The last is misaligned."""
    read = lds("ds_read_b128", stride)[0], [(LANES * 16 * stride + offset, ALL)]
    for waves, expected in (1, one_wave), (4, four_waves):
        short, long = (simulate(*[[read] * count] * waves).cycles for count in (50, 100))
        assert long - short == 50 * expected


@pytest.mark.parametrize("processor, width", [("gfx942", 128), ("gfx950", 256)])
@pytest.mark.parametrize("row_bytes", [128, 256])
def test_the_usual_xor_swizzle_removes_the_conflicts_of_a_fragment(processor, width, row_bytes):
    rows, chunks = LANES % 16, LANES // 16
    swizzled = chunks ^ rows // max(1, width // row_bytes) % (row_bytes // 16)
    read = table(processor)["ds_read_b128"]
    assert bank_map(read, [(rows * row_bytes + 16 * chunks, ALL)]).conflicts > 0
    assert bank_map(read, [(rows * row_bytes + 16 * swizzled, ALL)]).conflicts == 0


def test_equal_addresses_broadcast_unless_atomic_and_idle_lanes_ask_nothing():
    assert bank_map(ISA["ds_read_b32"], [(LANES * 0, ALL)]).conflicts == 0
    assert bank_map(ISA["ds_add_u32"], [(LANES * 0, ALL)]).conflicts == 62
    assert bank_map(ISA["ds_read_b32"], [(LANES * 128, LANES < 3)]).conflicts == 2


# Dense TFLOP/s at the peak clock, from AMD's data sheets; for the MI250X, of one die.
@pytest.mark.parametrize(
    "processor, units, gigahertz, peaks",
    [
        ("gfx90a", 110, 1.7, {"f16": 191.5, "bf16": 191.5, "i8": 191.5, "f32": 47.9, "f64": 47.9}),
        ("gfx942", 304, 2.1, {"f16": 1307, "bf16": 1307, "fp8": 2615, "i8": 2615, "xf32": 654, "f32": 163, "f64": 163}),
        ("gfx950", 256, 2.4, {"f16": 2517, "bf16": 2517, "i8": 5033, "f8f6f4": 10066, "f32": 157, "f64": 78.6}),
    ],
)
def test_the_fastest_mfma_of_each_type_gives_the_data_sheets_peak(processor, units, gigahertz, peaks):
    shapes = [row.matrix for row in table(processor).values() if row.matrix]
    for inputs, peak in peaks.items():
        rate = max(2 * s.m * s.n * s.k * s.blocks / (4 * s.passes) for s in shapes if s.a == inputs)
        assert 4 * units * gigahertz * rate / 1000 == pytest.approx(peak, rel=0.005)


@pytest.mark.parametrize("adds, trip", [(0, 32), (6, 32), (7, 36), (10, 48)])
def test_a_32_cycle_mfma_hides_24_cycles_of_vector_work_on_gfx950(adds, trip):
    starts = simulate(([mfma()] + [ADD] * adds) * 3).waves[0].starts
    assert starts[2 * (adds + 1)] - starts[adds + 1] == trip


def test_packed_f32_and_work_beside_an_f32_mfma_are_not_hidden():
    packed = plain("v_pk_add_f32", vgpr(20, 2), vgpr(22, 2), vgpr(24, 2))
    assert simulate([mfma(), packed]).waves[0].starts[1] == 32
    assert simulate([mfma("v_mfma_f32_16x16x4_f32"), ADD]).waves[0].starts[1] == 32


def test_waves_on_one_simd_overlap_only_on_different_units():
    scalar = plain("s_add_u32", sgpr(0), sgpr(0), 1)
    others = [[]] * 3
    assert simulate([ADD] * 100, *others, [scalar] * 100).cycles == 404
    assert simulate([ADD] * 100, *others, [ADD] * 100).cycles == 804
    assert simulate(*[[ADD] * 100] * 4).cycles == 404


def test_priority_wins_the_matrix_unit_from_an_older_wave():
    def ends(priority):
        low, high = ([plain("s_setprio", n)] + [mfma()] * 10 for n in (0, priority))
        waves = simulate(low, [], [], [], high).waves
        return waves[0].starts[-1], waves[4].starts[-1]

    assert ends(0) == ends(1)[::-1]
    assert ends(0)[0] < ends(0)[1]


def test_a_barrier_holds_a_wave_until_the_slowest_comes():
    barrier = plain("s_barrier")
    fast, slow = simulate([barrier], [ADD] * 50 + [barrier]).waves
    assert fast.starts[0] == slow.starts[-2] == 200
    assert CAUSES[fast.causes[0]] == "barrier"


def transfer(name, addresses):
    data, address = vgpr(4, 4), vgpr(0, 2)
    operands = (data, address, None) if "load" in name else (address, data, None)
    return Instruction(ISA[name], operands), [(addresses, ALL)]


def cycles_of_each(step, sector_cycles=0.0):
    short, long = (simulate([step] * count, sector_cycles=sector_cycles).cycles for count in (440, 880))
    return (long - short) / 440


def test_loads_are_limited_by_latency_then_by_the_bytes_in_flight_then_by_bandwidth():
    load = transfer("global_load_dwordx4", LANES * 16)
    assert simulate([load, plain("s_waitcnt", vmcnt=0)]).cycles == costs.VECTOR_MEMORY_LATENCY + 16 + 8
    assert cycles_of_each(load) == (costs.VECTOR_MEMORY_LATENCY + 16) / 44
    assert cycles_of_each(load, sector_cycles=5) == 80


def test_the_l1_takes_its_time_by_the_line():
    """Rows of 64 bytes cost twice what rows of 128 do, as the gfx942 port in ROCm/gfx950-gluon-tutorials found."""
    stores = [transfer("global_store_dwordx4", LANES // lanes * 4096 + LANES % lanes * 16) for lanes in (8, 4, 1)]
    assert [simulate([store] * 10).l1_busy for store in stores] == [160, 320, 1280]


@pytest.mark.parametrize(
    "m, n, measured, error",
    [(256, 256, 96, 4), (256, 128, 83, 7), (128, 128, 69, 0), (256, 64, 55, -1), (128, 64, 47, -4)],
)
def test_the_bytes_in_flight_cap_a_tiles_matrix_utilisation_near_what_amd_measured(m, n, measured, error):
    """From docs/tcp_bound_tile_model.md in ROCm/gfx950-gluon-tutorials: f16, 64 deep, four waves.

    The errors, in points, are those that the documentation reports."""
    load, product = transfer("global_load_dwordx4", LANES * 16), mfma("v_mfma_f32_16x16x32_f16")
    loads, products = (m + n) // 32, m * n // 512
    trip = [step for i in range(loads) for step in [load] + [product] * len(range(i, products, loads))]
    short, long = (simulate(*[[*trip, plain("s_barrier")] * count] * 4).cycles for count in (11, 33))
    assert round(100 * 22 * 16 * products / (long - short)) == measured + error


@pytest.mark.parametrize("processor", PROCESSORS)
def test_every_instruction_has_a_cost(processor):
    for row in table(processor).values():
        instruction = Instruction(row, (0,))
        assert costs.latency(instruction) >= costs.issue_cycles(instruction) >= costs.ISSUE
        assert costs.pipe_cycles(instruction) >= costs.vector_cycles(instruction)


@pytest.mark.parametrize("processor", PROCESSORS)
def test_arithmetic_costs_what_llvms_scheduling_model_says(processor):
    """Apart from what the documentation lists: conversions, f8f6f4, and gfx950's transcendentals."""
    rng, rows = random.Random(0), table(processor).values()
    rows = [row for row in rows if row.unit in (Unit.VALU, Unit.MATRIX) and not re.search("_cvt_|f8f6f4", row.name)]
    rows = [row for row in rows if processor != "gfx950" or "trans" not in row.traits]
    code = [some_instruction(rng, row, next(iter(formats_of(row))), processor) for row in rows]
    text = "\n".join(instruction_text(instruction, processor) for instruction in code)
    options = "-mtriple=amdgcn", f"-mcpu={processor}", "-instruction-tables", "-resource-pressure=0"
    report = llvm.run(llvm.tool("llvm-mca"), *options, stdin=text.encode()).decode()
    figures = zip(rows, re.findall(r"^ \d+ +(\d+) +([\d.]+)", report, re.MULTILINE), strict=True)
    theirs = {row.name: 4 * float(interval if row.matrix else latency) for row, (latency, interval) in figures}
    assert {instruction.row.name: costs.pipe_cycles(instruction) for instruction in code} == theirs


LOAD = transfer("global_load_dwordx4", LANES * 16)
READS = [lds(name, 1) for name in ("ds_read_b32", "ds_read_b64", "ds_read_b128")]


def test_the_latencies_that_the_scheduler_reads_are_those_of_a_simulated_wave():
    for step in [LOAD, *READS, lds("ds_write_b128", 1), plain("s_load_dword", sgpr(4), sgpr(0, 2), None)]:
        starts = simulate([step, plain("s_waitcnt", vmcnt=0, lgkmcnt=0)]).waves[0].starts
        assert starts[1] == costs.latency(step[0]) <= graph._timing(step[0].row, waves=1).latency


def test_the_scheduler_expects_the_rates_that_four_simulated_waves_reach():
    for step in [LOAD, *READS, ADD, mfma(), mfma("v_mfma_f32_16x16x32_f16"), mfma("v_mfma_f64_16x16x4_f64")]:
        short, long = (simulate(*[[step] * count] * 4).cycles for count in (110, 220))
        expected = graph._timing(step[0].row, waves=1)
        assert (long - short) // 110 == max(expected.busy, expected.issue)


@pytest.mark.parametrize("module", [costs, chips, compute_unit, lds_model, Chip], ids=lambda module: module.__name__)
def test_every_constant_names_its_source(module):
    sources = [*re.findall(r"^    (\w+)  ", costs.__doc__, re.MULTILINE), "data sheets"]
    constant, field = r"^(?:# .*\n)?[A-Z][A-Z_\d, ]+ = (?:\d|{).*", r"^    \w+: (?:int|float).*"
    constants = re.findall(field if module is Chip else constant, inspect.getsource(module), re.MULTILINE)
    assert constants
    assert [text for text in constants if not re.search(rf"# ({'|'.join(sources)})\b", text)] == []


@pytest.mark.parametrize("processor", PROCESSORS)
def test_occupancy_is_what_llvm_reports(processor):
    cases = list(itertools.product([(10, 0), (64, 0), (65, 0), (100, 29), (255, 255)], [20, 95], [1, 4096, 7000]))
    source = ""
    for n, ((v, a), s, words) in enumerate(cases):
        clobbers = f'"v{v}", "s{s}"' + f', "a{a}"' * bool(a)
        source += f"kernel __attribute__((reqd_work_group_size(256, 1, 1))) void k{n}()"
        source += f'{{ local int x[{words}]; __asm volatile("" :: "v"(x) : {clobbers}); }}\n'
    options = ["-target", llvm.TRIPLE, f"-mcpu={processor}", "-nogpulib", "-cl-no-stdinc", "-O2"]
    text = llvm.run(llvm.tool("clang"), *options, "-x", "cl", "-S", "-", "-o", "-", stdin=source.encode()).decode()
    names = "TotalNumVgprs", "TotalNumSgprs", "LDSByteSize", "Occupancy"
    notes = text.split("; Kernel info:")[1:]
    *resources, reported = ([int(re.search(rf"; {name}: (\d+)", note)[1]) for note in notes] for name in names)
    assert len(reported) == len(cases)
    assert [occupancy(processor, 256, *each).waves_per_simd for each in zip(*resources, strict=True)] == reported


def test_lds_is_allocated_in_units():
    assert occupancy("gfx950", 64, 8, 16, 32 << 10)[::2] == (4, "LDS")
