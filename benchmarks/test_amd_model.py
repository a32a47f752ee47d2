"""Our AMD code beside Triton's under one cycle model. Every figure here is modelled: none comes from a GPU."""

from functools import cache

import numpy as np
import pytest

import rocroller as rr
from benchmarks.counterparts import COLUMNS, COUNTERPARTS, DEPTH, HEADS, LENGTH, ROWS, SIDE
from rocroller.amdgpu.isa.rows import Unit
from rocroller.emulator import Blank

pytest.importorskip("triton")
from benchmarks.peers.triton_amd import CASES, compile_case

every_target = pytest.mark.parametrize("target", ["gfx942", "gfx950"])


def _tritons(case, target, grid, array_bytes, *numbers):
    compiled = compile_case(case, target)
    about, arrays = compiled.metadata, [Blank(array_bytes) for _ in range(case.types.count("*"))]
    args = [*arrays, *(np.float32(n) if isinstance(n, float) else np.int32(n) for n in numbers), None, None]
    return rr.emulator.profile(compiled.asm["hsaco"], about.name, grid, 64 * about.num_warps, args, about.shared)


@cache
def _tritons_gemm(target):
    """The better of its two tiles."""
    profiles = (
        _tritons(CASES[f"gemm{tile}"], target, (SIDE // tile) ** 2, 2 * SIDE**2, *[SIDE] * 6) for tile in (128, 256)
    )
    return min(profiles, key=lambda profile: profile.cycles)


def _tritons_attention(target, depth, rows, waves, stages):
    options = {"num_warps": waves, "num_stages": stages}
    case = CASES["attention"]._replace(constants={"D": depth, "BM": rows, "BN": 64}, options=options)
    return _tritons(case, target, (LENGTH // rows, HEADS), 2 * HEADS * LENGTH * depth, 0.1, LENGTH)


def alu_per_megaflop(profile):
    """The hot loop's vector and scalar instructions for each 10**6 matrix FLOPs."""
    (launch,) = profile.launches
    first, last = launch.hot_loop
    loop = [
        (each.instruction.row, each.executions)
        for each in launch.instructions
        if first <= each.instruction.address <= last
    ]
    flops = sum(2 * row.matrix.m * row.matrix.n * row.matrix.k * times for row, times in loop if row.matrix)
    return 1e6 * sum(times for row, times in loop if row.unit in (Unit.SALU, Unit.VALU)) / flops


def _summary(profile):
    text = f"{profile.cycles / 1e6:.3f} Mcycles"
    if profile.matrix_utilization:
        text += f", matrix use {profile.matrix_utilization:.1%}, {alu_per_megaflop(profile):.1f} ALU/MFLOP"
    return text


def _beside(benchmark, tritons, target, function, *args):
    """Our profile. The benchmark's own time is only what modelling takes."""
    compiled = rr.kernel(function).compile(*args, target=target)
    assert not any(kernel.spills for kernel in compiled.kernels)
    ours = benchmark.pedantic(rr.profile, (compiled, *args), rounds=1)
    benchmark.extra_info.update(modelled=_summary(ours), triton_modelled=_summary(tritons))
    print(f"\n{benchmark.name}, modelled: {_summary(ours)}; Triton {_summary(tritons)}")
    return ours


@every_target
def test_saxpby(benchmark, target):
    tritons = _tritons(CASES["saxpby"], target, SIDE**2 // 1024, 4 * SIDE**2, 2.0, 3.0, SIDE**2)
    function, args = COUNTERPARTS["saxpby"]
    assert _beside(benchmark, tritons, target, function, *args).cycles <= 1.01 * tritons.cycles


@every_target
def test_softmax(benchmark, target):
    tritons = _tritons(CASES["softmax"], target, ROWS, 2 * ROWS * COLUMNS, COLUMNS, COLUMNS)
    function, args = COUNTERPARTS["softmax"]
    assert _beside(benchmark, tritons, target, function, *args).cycles <= 1.01 * tritons.cycles


PRODUCTS = {
    "a@b.T": lambda a, b: a @ b.T,
    "a@b": lambda a, b: a @ b,
    "a.T@b": lambda a, b: a.T @ b,
    "a.T@b.T": lambda a, b: a.T @ b.T,
}


@every_target
@pytest.mark.parametrize("name", PRODUCTS)
def test_product(benchmark, name, target):
    """Triton's kernel is always a @ b.T, the easiest of the four."""
    tritons = _tritons_gemm(target)
    ours = _beside(benchmark, tritons, target, PRODUCTS[name], *COUNTERPARTS["gemm256"].args)
    assert ours.matrix_utilization >= 0.95
    assert ours.bank_conflicts == 0
    assert alu_per_megaflop(ours) <= alu_per_megaflop(tritons) / 2


@every_target
@pytest.mark.parametrize("depth", [DEPTH // 2, DEPTH])
def test_attention(benchmark, depth, target):
    profiles = (
        _tritons_attention(target, depth, *each) for each in ((128, 4, 1), (128, 4, 2), (256, 8, 1), (256, 8, 2))
    )
    tritons = min(profiles, key=lambda profile: profile.cycles)
    args = [rr.spec((HEADS, LENGTH, depth), rr.float16)] * 3
    assert _beside(benchmark, tritons, target, COUNTERPARTS["attention"].function, *args).cycles <= 0.8 * tritons.cycles
