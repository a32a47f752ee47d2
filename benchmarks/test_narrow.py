"""Large fp8 and MX products for gfx950, beside Triton's under one cycle model. Only the compile times are measured."""

import time

import pytest

import rocroller as rr

pytest.importorskip("triton")
from benchmarks.peers import triton_narrow

SIDE = 8192
LEAST_UTILIZATION, LONGEST_COMPILE = 0.85, 0.5  # seconds

FP8, BYTES = rr.spec((SIDE, SIDE), rr.float8_e4m3fn), rr.spec((SIDE, SIDE // 2), rr.uint8)
SCALES = rr.spec((SIDE, SIDE // 32), rr.float8_e8m0fnu)
PRODUCTS = {  # how an operand is read, its arrays, and Triton's name for its format
    "fp8": (lambda x: x, (FP8,), ""),
    "MXFP8": (rr.block_scale, (FP8, SCALES), "e4m3"),
    "MXFP4": (lambda x, scales: rr.block_scale(rr.packed(x, rr.float4_e2m1fn), scales), (BYTES, SCALES), "e2m1"),
}


def _packed(dtype, bits, scales=SCALES, block=32):
    arrays = rr.spec((SIDE, SIDE * bits // 8), rr.uint8), scales
    return lambda x, scales: rr.block_scale(rr.packed(x, dtype), scales, block), arrays


ROW_SCALES, TILE_SCALES = (rr.spec((rows, SIDE // 128), rr.float32) for rows in (SIDE, SIDE // 128))
OPERANDS = {
    **{name: product[:2] for name, product in PRODUCTS.items()},
    "MXFP6": _packed(rr.float6_e2m3fn, 6),
    "fp8 by 128": (lambda x, scales: rr.block_scale(x, scales, 128), (FP8, ROW_SCALES)),
    "fp8 by 128 x 128": (lambda x, scales: rr.block_scale(x, scales, (128, 128)), (FP8, TILE_SCALES)),
    "bfloat16": (lambda x: x, (rr.spec((SIDE, SIDE), rr.bfloat16),)),
    "int4 by 128": _packed(rr.int4, 4, ROW_SCALES, 128),
}
MIXTURES = [  # with the least matrix use
    ("MXFP8", "MXFP4", 0.85),
    ("MXFP8", "MXFP6", 0.85),
    ("MXFP6", "MXFP6", 0.5),
    ("MXFP6", "MXFP4", 0.55),
    ("fp8 by 128", "fp8 by 128 x 128", 0.68),
    ("fp8 by 128", "fp8 by 128", 0.5),
    ("bfloat16", "int4 by 128", 0.45),
]


def compile_product(name, other=None):
    (read_a, a), (read_b, b) = OPERANDS[name], OPERANDS[other or name]
    kernel = rr.kernel(lambda a, b: (read_a(*a) @ read_b(*b).T).astype(rr.bfloat16))
    return kernel.compile(a, b, target="gfx950")


@pytest.mark.parametrize("name", PRODUCTS)
def test_modelled_rate(benchmark, name):
    """Our cycles include the kernels that transpose the scales. The benchmark's own time is what modelling takes."""
    (_, arrays, format), compiled = PRODUCTS[name], compile_product(name)
    ours = benchmark.pedantic(rr.profile, (compiled, arrays, arrays), rounds=1)
    tritons = triton_narrow.profiles(format, SIDE, SIDE, SIDE)
    cycles, utilization = min(each.cycles for each in tritons), max(each.matrix_utilization for each in tritons)
    benchmark.extra_info.update(modelled_cycles=ours.cycles, triton_modelled_cycles=cycles)
    print(f"\n{name}, modelled: {ours.cycles / 1e6:.3f} Mcycles, matrix use {ours.matrix_utilization:.1%};", end=" ")
    print(f"Triton {cycles / 1e6:.3f} Mcycles, {utilization:.1%}")
    assert not any(kernel.spills for kernel in compiled.kernels)
    assert ours.matrix_utilization >= max(LEAST_UTILIZATION, utilization)
    assert ours.cycles < cycles


@pytest.mark.parametrize(("a", "b", "least"), MIXTURES)
def test_modelled_rate_of_other_operands(benchmark, a, b, least):
    compiled = compile_product(a, b)
    ours = benchmark.pedantic(rr.profile, (compiled, OPERANDS[a][1], OPERANDS[b][1]), rounds=1)
    benchmark.extra_info.update(modelled_cycles=ours.cycles)
    print(f"\n{a} @ {b}, modelled: {ours.cycles / 1e6:.3f} Mcycles, matrix use {ours.matrix_utilization:.1%}")
    assert not any(kernel.spills for kernel in compiled.kernels)
    assert ours.matrix_utilization >= least


@pytest.mark.benchmark(timer=time.process_time)
@pytest.mark.parametrize("name", PRODUCTS)
def test_cold_compile(benchmark, monkeypatch, name):
    monkeypatch.setenv("ROCROLLER_CACHE_DIR", "")
    benchmark.pedantic(lambda: compile_product(name).code_object, rounds=3)
    print(f"\n{name} compiles in {benchmark.stats['min']:.2f} to {benchmark.stats['max']:.2f} s")
    assert benchmark.stats["median"] < LONGEST_COMPILE
