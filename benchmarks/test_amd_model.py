"""Our AMD code beside Triton's under one cycle model. Every figure here is modelled: none comes from a GPU."""

import random
import statistics

import pytest

import rocroller as rr
from benchmarks.counterparts import AWKWARD, COLUMNS, COUNTERPARTS, DEPTH, HEADS, LENGTH, ROWS, SIDE
from rocroller.amdgpu.isa.rows import Unit
from rocroller.amdgpu.targets import TARGETS
from rocroller.amdgpu.timing.chips import CHIPS

pytest.importorskip("triton")
from benchmarks.peers import triton_model
from benchmarks.peers.triton_amd import CASES

every_target = pytest.mark.parametrize("target", ["gfx942", "gfx950"])


def alu_per_megaflop(profile):
    """The hot loop's vector and scalar instructions for each 10**6 matrix FLOPs."""
    launch = max(profile.launches, key=lambda each: each.cycles)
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
    tritons = triton_model.profile(CASES["saxpby"], target, SIDE**2 // 1024, [4 * SIDE**2] * 3, 2.0, 3.0, SIDE**2)
    function, args = COUNTERPARTS["saxpby"]
    assert _beside(benchmark, tritons, target, function, *args).cycles <= 1.01 * tritons.cycles


@every_target
def test_softmax(benchmark, target):
    tritons = triton_model.profile(CASES["softmax"], target, ROWS, [2 * ROWS * COLUMNS] * 2, COLUMNS, COLUMNS)
    function, args = COUNTERPARTS["softmax"]
    assert _beside(benchmark, tritons, target, function, *args).cycles <= 1.01 * tritons.cycles


PRODUCTS = {
    "a@b.T": lambda a, b: a @ b.T,
    "a@b": lambda a, b: a @ b,
    "a.T@b": lambda a, b: a.T @ b,
    "a.T@b.T": lambda a, b: a.T @ b.T,
}


@every_target
@pytest.mark.parametrize("dtype", [rr.float16, rr.bfloat16], ids=["float16", "bfloat16"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_product(benchmark, name, dtype, target):
    """Triton's operands are laid out as ours are, and are always float16."""
    tritons = triton_model.best_product(target, SIDE, SIDE, SIDE, name)
    ours = _beside(benchmark, tritons, target, PRODUCTS[name], *[rr.spec((SIDE, SIDE), dtype)] * 2)
    assert ours.matrix_utilization >= max(0.95, tritons.matrix_utilization)
    assert ours.bank_conflicts == 0
    assert alu_per_megaflop(ours) <= alu_per_megaflop(tritons) / 2


@every_target
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("depth", [DEPTH // 2, DEPTH])
def test_attention(benchmark, depth, causal, target):
    tritons = triton_model.best_attention(target, HEADS, LENGTH, depth, causal)
    args = *[rr.spec((HEADS, LENGTH, depth), rr.float16)] * 3, causal
    assert _beside(benchmark, tritons, target, COUNTERPARTS["attention"].function, *args).cycles <= 0.8 * tritons.cycles


def least_cycles(target, m, n, k):
    """What the matrix units or memory alone would take over a float16 product."""
    multiplying = m * n * k / TARGETS[target].rates.multiply_adds / TARGETS[target].compute_units
    return max(multiplying, 2 * (m * k + n * k + m * n) / CHIPS[target].memory_bandwidth)


@every_target
@pytest.mark.parametrize(("m", "n", "k"), AWKWARD)
def test_awkward_product(benchmark, m, n, k, target):
    tritons, least = triton_model.best_product(target, m, n, k), least_cycles(target, m, n, k)
    ours = _beside(benchmark, tritons, target, PRODUCTS["a@b.T"], *(rr.spec((x, k), rr.float16) for x in (m, n)))
    print(f"{tritons.cycles / ours.cycles:.2f} times as fast as Triton; {ours.cycles / least:.2f} times the bound")
    assert ours.cycles <= max(tritons.cycles / 1.5, 1.15 * least)


def drawn_products(count, seed):
    """Sides from 16 to 20,000, evenly in their logarithms. The tile model was fitted to other draws."""
    chooser = random.Random(seed)
    while count:
        m, n, k = (int(2 ** chooser.uniform(least, 14.3)) // 8 * 8 for least in (4, 5, 6))
        if 2e7 < m * n * k < 1.5e11:
            count -= 1
            yield m, n, k, chooser.choice(["a@b.T", "a@b"])


@every_target
def test_products_of_random_shapes(target):
    ratios = []
    for m, n, k, name in drawn_products(20, target):
        args = rr.spec((m, k), rr.float16), rr.spec((n, k) if "b.T" in name else (k, n), rr.float16)
        ours = rr.profile(rr.kernel(PRODUCTS[name]), *args, target=target)
        ratios.append(triton_model.best_product(target, m, n, k, name).cycles / ours.cycles)
        print(f"{name} at {m}x{n}x{k} on {target}, modelled: {ratios[-1]:.2f} times as fast as Triton")
    print(f"{statistics.geometric_mean(ratios):.2f} in geometric mean, and at least {min(ratios):.2f}")
    assert statistics.geometric_mean(ratios) >= 1.5
    assert min(ratios) >= 0.9
