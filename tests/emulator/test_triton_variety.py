"""Triton kernels beyond the benchmark peers: other types, atomics, scans, and its math library."""

import math

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.emulator.foreign import TARGETS, any_floats, launch_of_triton

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
libdevice = pytest.importorskip("triton.language.extra.libdevice")
peers = pytest.importorskip("benchmarks.peers.triton_amd")

_SPELLINGS = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64", "int8": "i8", "uint8": "u8"}
_SPELLINGS |= {"int32": "i32", "float8_e4m3fn": "fp8e4nv", "float8_e5m2": "fp8e5", "float8_e4m3fnuz": "fp8e4b8"}
_SPELLINGS |= {"float8_e5m2fnuz": "fp8e5b16"}
FP8 = [("gfx942", "float8_e4m3fnuz"), ("gfx942", "float8_e5m2fnuz"), ("gfx950", "float8_e4m3fn")]
FP8 += [("gfx950", "float8_e5m2")]
every_target = pytest.mark.parametrize("target", TARGETS)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def run(function, target, grid, args, options=None, **constants):
    types = " ".join("*" * isinstance(arg, np.ndarray) + _SPELLINGS[arg.dtype.name] for arg in args)
    compiled = peers.compile_case(peers.Case(function, types, constants, options or {}), target)
    launch_of_triton(compiled, grid, args, None).run()


@triton.jit
def product(a, b, out, K: tl.constexpr, BK: tl.constexpr):
    i, k = tl.arange(0, 64), tl.arange(0, BK)
    total = tl.zeros((64, 64), out.dtype.element_ty)
    for start in range(0, K, BK):
        left, right = tl.load(a + i[:, None] * K + start + k), tl.load(b + (start + k)[:, None] * 64 + i)
        total = tl.dot(left, right, total, input_precision="ieee", out_dtype=out.dtype.element_ty)
    tl.store(out + i[:, None] * 64 + i, total)


@pytest.mark.parametrize(
    ("target", "dtype", "size"),
    [(target, dtype, size) for target in TARGETS for dtype, size in (("bfloat16", 32), ("int8", 16), ("float32", 16))]
    + [("gfx942", "float64", 16), ("gfx950", "int8", 32)]
    + [(*case, size) for case, size in zip(FP8, (16, 32, 16, 32), strict=True)],
)
def test_products_of_small_integers_are_exact(target, dtype, size, rng):
    a, b = rng.integers(-7, 8, (64, 256)), rng.integers(-7, 8, (256, 64))
    out = np.zeros((64, 64), {"int8": np.int32, "float64": np.float64}.get(dtype, np.float32))
    depth = 128 // np.dtype(dtype).itemsize
    run(product, target, 1, [a.astype(dtype), b.astype(dtype), out], {"matrix_instr_nonkdim": size}, K=256, BK=depth)
    assert_array_equal(out, a @ b)


@triton.jit
def scaled_product(a, a_scales, b, b_scales, out, BYTES: tl.constexpr, FORMAT: tl.constexpr):
    i, blocks = tl.arange(0, 32), tl.arange(0, 4)
    left = tl.load(a + i[:, None] * BYTES + tl.arange(0, BYTES))
    right = tl.load(b + tl.arange(0, 64)[:, None] + 64 * i)
    scales = i[:, None] * 4 + blocks
    total = tl.dot_scaled(left, tl.load(a_scales + scales), FORMAT, right, tl.load(b_scales + scales), "e2m1")
    tl.store(out + i[:, None] * 32 + i, total)


@pytest.mark.parametrize("size", [16, 32])
@pytest.mark.parametrize(("spelling", "dtype"), [("e4m3", ml_dtypes.float8_e4m3fn), ("e2m1", ml_dtypes.float4_e2m1fn)])
def test_block_scaled_products(spelling, dtype, size, rng):
    def as_bytes(values):
        bits = values.view(np.uint8)
        return bits[:, ::2] | bits[:, 1::2] << 4 if values.dtype == ml_dtypes.float4_e2m1fn else bits

    a, b = (rng.uniform(-6, 6, (32, 128)).astype(each) for each in (dtype, ml_dtypes.float4_e2m1fn))
    scales, out = rng.integers(124, 130, (2, 32, 4), np.uint8), np.zeros((32, 32), np.float32)
    args = [as_bytes(a), scales[0], as_bytes(b), scales[1], out]
    run(scaled_product, "gfx950", 1, args, {"matrix_instr_nonkdim": size}, BYTES=args[0].shape[1], FORMAT=spelling)
    left, right = np.stack([np.float64(a), np.float64(b)]) * 2.0 ** (scales.repeat(32, axis=2) - 127.0)
    assert_allclose(out, left @ right.T, atol=1e-3)


@triton.jit
def convert(x, out):
    i = tl.arange(0, 1024)
    tl.store(out + i, tl.load(x + i).to(out.dtype.element_ty))


@pytest.mark.parametrize("wide", ["float32", "float16"])
@pytest.mark.parametrize(("target", "narrow"), [*FP8, ("gfx90a", "bfloat16"), ("gfx950", "bfloat16")])
def test_conversions_agree_with_ml_dtypes(target, narrow, wide, rng):
    x = (rng.uniform(-1, 1, 1024) * 2.0 ** rng.integers(-12, 8, 1024)).astype(wide)
    narrowed, widened = np.zeros(1024, narrow), np.zeros_like(x)
    run(convert, target, 1, [x, narrowed])
    run(convert, target, 1, [narrowed, widened])
    assert_array_equal(np.float32(narrowed), np.float32(x.astype(narrow)))
    assert_array_equal(widened, narrowed.astype(wide))


@triton.jit
def functions(x, out):
    i = tl.arange(0, 256)
    v = tl.load(x + i)
    tl.store(out + i, libdevice.sin(v))
    tl.store(out + 256 + i, libdevice.tanh(v))
    tl.store(out + 512 + i, libdevice.erf(v))
    tl.store(out + 768 + i, libdevice.log(tl.abs(v)))
    tl.store(out + 1024 + i, libdevice.exp(v))
    tl.store(out + 1280 + i, libdevice.pow(tl.abs(v), v * 0 + 0.25))


@pytest.mark.parametrize(("target", "dtype"), [("gfx90a", np.float32), ("gfx950", np.float32), ("gfx942", np.float64)])
@np.errstate(all="ignore")
def test_the_math_library_is_accurate_over_the_whole_range(target, dtype, rng):
    x, out = any_floats(rng, dtype, 256), np.zeros((6, 256), dtype)
    x[:128] = rng.normal(0, 5, 128)
    run(functions, target, 1, [x, out], {"enable_fp_fusion": False})  # fusing spoils the library's error terms
    v = np.float64(x)
    expected = [np.sin(v), np.tanh(v), list(map(math.erf, v)), np.log(abs(v)), np.exp(v), abs(v) ** (v * 0 + 0.25)]
    assert_allclose(out, dtype(expected), 4 * np.finfo(dtype).eps, np.finfo(dtype).smallest_subnormal)


@triton.jit
def order_statistics(x, out):
    i = tl.arange(0, 512)
    v = tl.load(x + i)
    tl.store(out + i, tl.sort(v))
    tl.store(out + 512 + i, tl.cumsum(v, 0))
    tl.store(out + 1024 + i, tl.histogram(v, 512))
    tl.store(out + 1536 + i, tl.argmax(v, 0))


@every_target
def test_sorts_scans_and_histograms(target, rng):
    x, out = rng.integers(0, 512, 512, np.int32), np.zeros((4, 512), np.int32)
    run(order_statistics, target, 1, [x, out])
    assert_array_equal(out, [np.sort(x), x.cumsum(), np.bincount(x, minlength=512), np.full(512, x.argmax())])


@triton.jit
def accumulate(x, sums, peaks, locked_sums, lock):
    i = tl.arange(0, 512)
    v = tl.load(x + tl.program_id(0) * 512 + i)
    tl.atomic_add(sums + i, v.to(sums.dtype.element_ty), sem="relaxed")
    tl.atomic_max(peaks + i, v)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(locked_sums + i, tl.load(locked_sums + i) + v)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


@pytest.mark.parametrize(("target", "dtype"), list(zip(TARGETS, ["float16", "float32", "bfloat16"], strict=True)))
def test_atomics_and_a_lock(target, dtype, rng):
    x = rng.integers(-9, 9, (6, 512)).astype(np.float32)
    sums, peaks, locked_sums = np.zeros(512, dtype), np.full(512, -99, np.float32), np.zeros(512, np.float32)
    run(accumulate, target, 6, [x, sums, peaks, locked_sums, np.zeros(1, np.int32)])
    assert_array_equal([np.float32(sums), peaks, locked_sums], [x.sum(0), x.max(0), x.sum(0)])
