"""Every row of the instruction table runs, and what compilers rarely emit means what AMD's guides say."""

import random
import re
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rocroller import emulator
from rocroller.amdgpu.isa import table
from rocroller.amdgpu.isa.formats import formats_of
from rocroller.amdgpu.isa.rows import Unit
from rocroller.amdgpu.machine import Kernel
from rocroller.amdgpu.registers import END_OF_REGISTERS, FIRST_VGPR, SCC
from rocroller.emulator.findings import Finding, Unsupported
from rocroller.emulator.instructions import bind, rounding
from rocroller.emulator.instructions.operands import Context
from rocroller.emulator.waves import MODE, Waves, uniform
from tests.amdgpu.samples import some_instruction
from tests.emulator.foreign import TARGETS
from tests.emulator.snippets import LOAD, STORE, run
from tests.judges.llvm import compile_opencl

NOT_MODELLED = re.compile("_sr_")
NEEDS_A_LAUNCH = re.compile("pc_b64|s_[gs]etreg|s_movrel")
LANE = np.arange(64)
NOPS = "s_nop 4"


def _results(execute, registers):
    waves = Waves(2, 2)
    waves.bits, waves.doubts = list(registers), [None] * END_OF_REGISTERS
    waves.refresh_lanes()
    execute(SimpleNamespace(waves=waves, fragments={}))
    return {n: bits for n, bits in enumerate(waves.bits) if bits is not registers[n]}


@pytest.mark.parametrize("target", TARGETS)
@np.errstate(all="ignore")
def test_every_alu_instruction_gives_the_same_whether_or_not_its_registers_are_broadcast(target):
    rng, chooser = np.random.default_rng(0), random.Random(0)
    shapes = [
        [chooser.choice([1, size]) for size in (2, 2, 64 if n >= FIRST_VGPR else 1)] for n in range(END_OF_REGISTERS)
    ]
    narrow = [rng.integers(0, 1 << 32, shape, np.uint32) for shape in shapes]
    narrow[MODE], narrow[SCC.first] = uniform(0x3F0), uniform(1)
    full = [np.broadcast_to(bits, (2, 2, 64 if n >= FIRST_VGPR else 1)).copy() for n, bits in enumerate(narrow)]
    context, unsupported = Context(target, False, True, Kernel("k", []), 0, 0), set()
    rows = [row for row in table(target).values() if row.unit in (Unit.SALU, Unit.VALU, Unit.MATRIX)]
    rows = [row for row in rows if not NEEDS_A_LAUNCH.search(row.name)]
    for row, form in [(each, form) for each in rows for form in formats_of(each)]:
        instruction = some_instruction(chooser, row, form, target, registers=64)
        if "dot" in row.traits or (row.matrix and row.matrix.a != "f8f6f4"):
            instruction.modifiers = {}
        try:
            execute = bind(instruction, context)
        except Unsupported:
            unsupported.add(row.name)
            continue
        except Finding:  # an MFMA's random registers overlap
            continue
        expected, found = _results(execute, full), _results(execute, narrow)
        for number in expected.keys() | found.keys():
            bits, wanted = np.broadcast_arrays(found[number], expected[number])
            assert bits.dtype == np.uint32, instruction
            assert bits.shape[2] <= full[number].shape[2], instruction
            assert np.isnan(bits[bits != wanted].view(np.float32)).all(), instruction  # NaNs may differ in payload
    assert unsupported == {row.name for row in rows if NOT_MODELLED.search(row.name)}


@pytest.mark.parametrize("width", [16, 32, 64])
@settings(derandomize=True, max_examples=150, deadline=None)
@given(data=st.data())
@np.errstate(all="ignore")
def test_fma_is_the_float_nearest_to_the_exact_result(width, data):
    dtype = np.dtype(f"f{width // 8}")
    a, b, c = (
        np.full((1, 1, 1), data.draw(st.floats(width=width, allow_infinity=False, allow_nan=False)), dtype)
        for _ in "abc"
    )
    if data.draw(st.booleans()) and np.isfinite(a * b):
        c = -a * b
    exact, result = Fraction(a.item()) * Fraction(b.item()) + Fraction(c.item()), rounding.fma(a, b, c)
    if np.isinf(result):
        assert abs(exact) > Fraction(np.finfo(dtype).max.item())
        return
    for neighbour in np.nextafter(result.ravel(), np.array([-np.inf, np.inf], dtype)).tolist():
        assert np.isinf(neighbour) or abs(exact - Fraction(result.item())) <= abs(exact - Fraction(neighbour))


def test_an_f32_fma_is_not_rounded_twice():
    a, b, c = (np.full((1, 1, 1), value, np.float32) for value in (2**-24 * (1 + 2**-23), 1 - 2**-23, 1 + 2**-23))
    assert np.float32(np.float64(a) * b + c) != c
    assert rounding.fma(a, b, c) == c


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("v_mov_b32_dpp v2, v0 row_shl:3", np.where(LANE % 16 < 13, LANE + 3, -1)),
        ("v_mov_b32_dpp v2, v0 row_ror:3 bank_mask:5", np.where(LANE & 4, -1, LANE & 48 | LANE - 3 & 15)),
        ("v_mov_b32_dpp v2, v0 wave_shr:1 bound_ctrl:1", np.maximum(LANE - 1, 0)),
        ("v_mov_b32_dpp v2, v0 wave_rol:1", np.roll(LANE, -1)),
        ("v_add_u32_dpp v2, v0, v0 row_mirror row_mask:1", np.where(LANE < 16, 15, -1)),
        (
            "s_bitset0_b64 exec, 2; v_mov_b32_dpp v2, v0 row_newbcast:2; s_mov_b64 exec, -1",
            np.where(LANE < 16, -1, LANE & 48 | 2),
        ),
        ("v_mov_b32_dpp v2, v0 row_bcast:15", np.where(LANE < 16, LANE, (LANE & 48) - 1)),
        ("v_mov_b32_dpp v2, v0 row_bcast:31", np.minimum(LANE, 31)),
        ("v_mov_b32 v3, 0xff01ff; v_lerp_u8 v2, v3, v0, 1", 0x7F0000 + (LANE + 256) // 2),
        ("v_mov_b32 v3, 0x70005; v_msad_u8 v2, v3, v0, 1", np.where(LANE, abs(LANE - 5), 0) + 1),
        ("v_mov_b32 v3, 0x70005; v_sad_hi_u8 v2, v3, v0, 1", (abs(LANE - 5) + 7 << 16) + 1),
        ("v_or_b32 v3, 0x80000000, v0; v_prng_b32 v2, v3", 2 * LANE ^ 197),
        ("v_permlane32_swap_b32 v2, v0", np.where(LANE < 32, -1, LANE - 32)),
        ("v_permlane16_swap_b32 v0, v2", np.where(LANE & 16, -1, LANE + 16)),
        ("v_swap_b32 v0, v2", LANE),
        ("v_writelane_b32 v2, 7, 9", np.where(LANE == 9, 7, -1)),
        ("ds_permute_b32 v2, v1, v0 offset:8", np.roll(LANE, 2)),
        ("v_mov_b32_sdwa v2, v0 dst_sel:BYTE_1 dst_unused:UNUSED_PRESERVE", ~0xFF00 | LANE << 8),
        ("v_mov_b32_sdwa v2, v1 dst_sel:BYTE_2 dst_unused:UNUSED_SEXT", np.int32((4 * LANE).astype(np.int8)) << 16),
        ("v_mad_u16 v2, v0, v0, 1 op_sel:[0,0,0,1]", LANE**2 + 1 << 16 | 0xFFFF),
        ("v_mbcnt_lo_u32_b32 v2, -1, 0; v_mbcnt_hi_u32_b32 v2, -1, v2", LANE),
        ("ds_write_b32 v1, v1; ds_read_i8_d16_hi v2, v1", np.int32((4 * LANE).astype(np.int8)) << 16),
        ("v_mov_b32 v3, 0; v_mov_b32 v4, 4; ds_write_b32 v3, v3; ds_inc_rtn_u32 v2, v3, v4", LANE % 5),
        ("v_mov_b32 v3, 0; global_atomic_add v2, v3, v0, s[4:5] sc0", LANE * (LANE - 1) // 2),
        ("v_mov_b32 v4, 5; v_mov_b32 v5, v0; global_atomic_cmpswap v1, v[4:5], s[4:5]; s_waitcnt vmcnt(0);" + LOAD, 5),
    ],
)
def test_lane_moves_partial_writes_and_atomics(body, expected):
    out = run(f"v_mov_b32 v2, -1; {NOPS}; {body}; s_waitcnt 0; {NOPS}; {STORE}", target="gfx950")
    np.testing.assert_array_equal(out, expected)


FLUSHING, NOT_IEEE = {"float_denorm_mode_32": 0}, {"ieee_mode": 0}
SIGNALLING_NAN = "v_mov_b32 v3, 0x7f800001"


@pytest.mark.parametrize(
    ("body", "mode", "expected"),
    [
        ("v_add_f32 v2, 1.0, 2.0 mul:4", {}, 3),
        ("v_add_f32 v2, 1.0, 2.0 mul:4", FLUSHING, 3),
        ("v_add_f32 v2, 1.0, 2.0 mul:4", NOT_IEEE, 3),
        ("v_add_f32 v2, 1.0, 2.0 mul:4", FLUSHING | NOT_IEEE, 12),
        ("v_add_f32 v2, 1.0, 2.0 clamp", {}, 1),
        (f"{SIGNALLING_NAN}; v_add_f32 v2, v3, 2.0 clamp", {}, 0),
        (f"{SIGNALLING_NAN}; v_add_f32 v2, v3, 2.0 clamp", {"dx10_clamp": 0}, np.nan),
        (f"{SIGNALLING_NAN}; v_max_f32 v2, 2.0, v3", {}, np.nan),
        (f"{SIGNALLING_NAN}; v_max_f32 v2, 2.0, v3", NOT_IEEE, 2),
        ("v_mov_b32 v3, 1; v_mul_f32 v2, 2.0, v3", {}, 2.0**-148),
        ("v_mov_b32 v3, 1; v_mul_f32 v2, 2.0, v3", FLUSHING, 0),
    ],
)
def test_the_float_mode_governs_output_modifiers_nans_and_denormals(body, mode, expected):
    np.testing.assert_array_equal(run(f"{body}; {STORE}", **mode).view(np.float32), np.float32(expected))


@pytest.mark.parametrize(("target", "expected"), [("gfx90a", 0), ("gfx942", 3)])
def test_only_gfx90a_flushes_denormals_in_an_atomic_add(target, expected):
    body = "v_mov_b32 v2, 2; global_atomic_add_f32 v1, v2, s[6:7]"
    assert set(run(body, out=np.ones(64, np.int32), target=target)) == {expected}


@pytest.mark.parametrize("features", ["", ":sramecc+", ":sramecc-"])
def test_a_half_load_keeps_the_other_half_only_without_ecc(features):
    source = """typedef short short2 __attribute__((ext_vector_type(2)));
        kernel void pair(global const short *x, global short2 *out) {
            int i = __builtin_amdgcn_workitem_id_x();
            out[i] = (short2)(x[2 * i], x[3 * i]);
        }"""
    x, out = np.arange(192, dtype=np.int16), np.zeros((64, 2), np.int16)
    emulator.run(compile_opencl(source, "gfx90a" + features), "pair", 1, 64, [x, out])
    np.testing.assert_array_equal(out.T, [2 * LANE, 3 * LANE])


def test_the_clock_moves_forward():
    body = f"s_memtime s[8:9]; s_memrealtime s[10:11]; s_waitcnt 0; s_sub_u32 s8, s10, s8; v_mov_b32 v2, s8; {STORE}"
    assert run(body).min() > 0
