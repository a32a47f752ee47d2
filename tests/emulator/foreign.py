"""Launches of kernels that other compilers built, each with NumPy's verdict on its results."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from rocroller import emulator
from tests.judges.llvm import compile_opencl

TARGETS = ("gfx90a", "gfx942", "gfx950")
i32, f32 = np.int32, np.float32


class Launch(NamedTuple):
    code_object: bytes
    kernel: str
    grid: int | tuple
    workgroup: int | tuple
    args: list
    dynamic_lds: int
    check: Callable[[], None]

    def run(self, **options):
        emulator.run(*self[:-1], **options)


@cache
def clang_kernel(name, target, *flags):
    """Compile the paragraph of kernels.cl that has this kernel, with the paragraphs that have none."""
    paragraphs = Path(__file__).with_name("kernels.cl").read_text().split("\n\n")
    stem = name.partition("_")[0]
    source = "\n".join(text for text in paragraphs if "kernel void" not in text or f"kernel void {stem}" in text)
    return compile_opencl(source, target, "-cl-fp32-correctly-rounded-divide-sqrt", *flags)


def saxpby(rng):
    x, y = rng.normal(size=(2, 1000)).astype(f32)
    out = np.zeros_like(x)
    return 4, 256, [x, y, out, f32(2), f32(-3), i32(1000)], lambda: assert_allclose(out, 2 * x - 3 * y, atol=1e-6)


def transpose(rng):
    x, out = rng.normal(size=(37, 50)).astype(f32), np.zeros((50, 37), f32)
    return (4, 3), (16, 16), [x, out, i32(37), i32(50)], lambda: assert_array_equal(out, x.T)


def product(rng):
    a, b = (rng.normal(size=(rows, 64)).astype(np.float16) for rows in (32, 48))
    out = np.zeros((32, 48), f32)
    return (3, 2), 64, [a, b, out, i32(48), i32(64)], lambda: assert_allclose(out, f32(a) @ f32(b).T, atol=1e-5)


def wide_products(rng):
    a, b = rng.normal(size=(2, 32, 8)).astype(f32)
    out, exact, expected = np.zeros((32, 32), f32), np.zeros((16, 16)), np.float64(a) @ b.T

    def check():
        assert_allclose(out, expected, atol=1e-5)
        assert_allclose(exact, expected[:16, :16], atol=1e-14)

    return 1, 64, [a, b, out, exact], check


def total(rng):
    x, out = rng.integers(-1000, 1000, 1024, i32), np.zeros(1, i32)
    return 4, 256, [x, out], lambda: assert_array_equal(out, x.sum())


def histogram(rng):
    x, counts = rng.integers(0, 256, 3000, np.uint8), np.zeros(256, np.uint32)
    return 3, 256, [x, counts, i32(len(x))], lambda: assert_array_equal(counts, np.bincount(x, minlength=256))


def wave_scan(rng):
    x, out = rng.integers(-99, 99, (4, 64), i32), np.zeros((4, 64, 4), i32)
    sums = x.cumsum(1)
    expected = np.stack(np.broadcast_arrays(sums, sums[:, ::-1], sums[:, np.arange(64) ^ 5], sums[:, 63:]), -1)
    return 2, 128, [x, out], lambda: assert_array_equal(out, expected)


def collatz(rng):
    x, steps = rng.integers(1, 27, 300, np.uint64), np.zeros(300, i32)

    def count(n):
        return 0 if n == 1 else 1 + count(3 * n + 1 if n % 2 else n // 2)

    return 3, 100, [x, steps], lambda: assert_array_equal(steps, [count(n) for n in x.tolist()])


def insertion_sort(rng):
    rows = rng.integers(-99, 99, (128, 9), i32)
    expected = np.sort(rows)
    return 1, 128, [rows, i32(9)], lambda: assert_array_equal(rows, expected)


def tally(rng):
    x, out = rng.integers(0, 16, (2, 6), i32), np.zeros((128, 16), f32)
    expected = np.concatenate([np.outer(np.arange(64), np.bincount(row, minlength=16)) for row in x])
    expected[np.arange(128), np.resize(x, 128)] = -1
    return 2, 64, [x, out], lambda: assert_array_equal(out, expected)


def any_floats(rng, dtype, count):
    """Every exponent is as likely as any other, and the special values are all there."""
    values = np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype).copy()
    limits = np.finfo(dtype)
    special = [0, -0.0, 1, np.inf, -np.inf, np.nan, limits.max, limits.tiny, limits.smallest_subnormal, limits.tiny / 3]
    values[rng.choice(count, count // 4)] = rng.choice(np.array(special, dtype), count // 4)
    return values


@np.errstate(all="ignore")
def divide(dtype, rng):
    """The third result is the rounding error of a product, which only a fused multiply-add keeps."""
    x, y = (any_floats(rng, dtype, 1024) for _ in range(2))
    x[:256], y[:256] = rng.integers(1, 2 ** (np.finfo(dtype).nmant // 2 + 4), (2, 256))
    x[256], y[256] = 1, 2 - np.finfo(dtype).eps  # the one reciprocal that Newton's method gets stuck short of
    out, quotients, roots = np.stack([x * y] * 3, -1), x / y, np.sqrt(x)
    errors = [int(a) * int(b) - int(a * b) for a, b in zip(x[:256], y[:256], strict=True)]

    def check():
        assert_array_equal(out[:, 0], quotients)
        assert_array_equal(out[:, 1], roots)
        assert_array_equal(out[:256, 2], errors)

    return 4, 256, [x, y, out], check


def integers(dtype, rng):
    limits = np.iinfo(dtype)
    x, y = rng.integers(limits.min + 1, limits.max, (2, 256), dtype) >> rng.integers(0, limits.bits, (2, 256), dtype)
    y[y == 0] = 3
    out, remainder = np.zeros((256, 7), dtype), np.fmod(x, y)
    saturated = np.clip(x.astype(object) + y.astype(object), limits.min, limits.max).astype(dtype)
    ones = np.bitwise_count(x.view(f"u{x.itemsize}"))
    expected = [(x - remainder) // y, remainder, x * y, x >> (y & limits.bits - 1), np.minimum(x, y), ones, saturated]
    return 2, 128, [x, y, out], lambda: assert_array_equal(out.T, expected)


def halves(rng):
    x, y = rng.normal(0, 9, (2, 128, 2)).astype(np.float16)
    out, wide = np.zeros((128, 4), np.float16), np.zeros(128, f32)

    def check():
        assert_array_equal(out, np.c_[np.maximum(x + y[:, ::-1], -y), x[:, 1] * y[:, 0], np.floor(x[:, 0])])
        assert_array_equal(wide, f32(x[:, 0]) * y[:, 1] + np.trunc(x[:, 1]))

    return 1, 128, [x, y, out, wide], check


def softplus(rng):
    x, out = rng.uniform(-2, 30, 256).astype(f32), np.zeros(256, f32)
    return 1, 256, [x, out], lambda: assert_allclose(out, np.logaddexp(0, np.float64(x)), rtol=1e-6)


def call(rng):
    x, out, i = rng.integers(0, 99, 128, i32), np.zeros(128, i32), np.arange(128)
    expected = (x + i % 64 % 3) * np.array([2, 3, 5, 7, 11, 13, 17, 19])[i % 8]
    return 2, 64, [x, out], lambda: assert_array_equal(out, expected)


def indirect(rng):
    out = np.zeros(128, i32)
    return 2, 64, [out], lambda: assert_array_equal(out, 36)


def relay(rng, groups=4):
    sums = rng.integers(0, 99, (groups, 256), i32)
    expected = sums[::-1].cumsum(0)[::-1]
    return groups, 256, [sums, np.zeros(groups, i32), i32(groups)], lambda: assert_array_equal(sums, expected)


def last_arriver(rng, groups=5):
    x, out = rng.integers(0, 99, (groups, 128)).astype(f32), np.zeros(128, f32)
    args = [x, np.zeros_like(x), np.zeros(1, i32), out, i32(groups)]
    return groups, 128, args, lambda: assert_array_equal(out, 2 * x.sum(0))


def peaks(rng):
    x, out = rng.normal(size=(12, 32)).astype(f32), np.full(32, -np.inf, f32)
    return 3, 128, [x, out], lambda: assert_array_equal(out, x.max(0))


def coordinates(rng):
    out, (z, y, x) = np.zeros((4, 9, 10), i32), np.indices((4, 9, 10))
    return (2, 3, 2), (5, 3, 2), [out], lambda: assert_array_equal(out, 10000 * z + 100 * y + x)


_PLAIN = [saxpby, transpose, product, wide_products, total, histogram, wave_scan, collatz, insertion_sort, halves]
_PLAIN += [tally, softplus, call, indirect, relay, last_arriver, peaks, coordinates]
_INTEGERS = {"char": np.int8, "ushort": np.uint16, "int": i32, "ulong": np.uint64, "long": np.int64}
CLANG_CASES = {
    **{case.__name__: case for case in _PLAIN},
    **{f"integers_{name}": partial(integers, dtype) for name, dtype in _INTEGERS.items()},
    "divide_float": partial(divide, f32),
    "divide_double": partial(divide, np.float64),
}


def clang_launch(name, target, *flags, **sizes):
    *launch, check = CLANG_CASES[name](np.random.default_rng(0), **sizes)
    return Launch(clang_kernel(name, target, *flags), name, *launch, 1024 if name == "total" else 0, check)


def triton_saxpby(rng, n=3008):
    x, y = rng.normal(size=(2, n)).astype(f32)
    out = np.zeros_like(x)
    return -(-n // 1024), [x, y, out, f32(2), f32(-3), i32(n)], lambda: assert_allclose(out, 2 * x - 3 * y, atol=2e-6)


def _softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def triton_softmax(rng, rows=3, columns=4000):
    x = rng.standard_normal((rows, columns), f32).astype(np.float16)
    out = np.zeros_like(x)
    return rows, [x, out, i32(columns), i32(columns)], lambda: assert_allclose(out, _softmax(f32(x)), 1e-3, 1e-7)


def triton_gemm(tile, rng, m=144, n=272, k=256):
    a, b = (rng.standard_normal((rows, k), f32).astype(np.float16) for rows in (m, n))
    out = np.zeros((m, n), np.float16)
    args = [a, b, out, *map(i32, (m, n, k, k, k, n))]
    return -(-m // tile) * -(-n // tile), args, lambda: assert_allclose(out, f32(a) @ f32(b).T, 1e-3, 1e-3)


def triton_attention(rng):
    q, k, v = rng.normal(size=(3, 2, 128, 128)).astype(np.float16)
    out, expected = np.zeros_like(q), _softmax(f32(q) @ f32(k).mT * 0.1) @ f32(v)
    return (1, 2), [q, k, v, out, f32(0.1), i32(128)], lambda: assert_allclose(out, expected, atol=1e-3)


TRITON_CASES = {
    "saxpby": triton_saxpby,
    "softmax": triton_softmax,
    "gemm128": partial(triton_gemm, 128),
    "gemm256": partial(triton_gemm, 256),
    "attention": triton_attention,
}


@cache
def triton_kernel(name, target):
    pytest.importorskip("triton")
    from benchmarks.peers.triton_amd import compile_case

    return compile_case(name, target)


def launch_of_triton(compiled, grid, args, check):
    about = compiled.metadata
    return Launch(
        compiled.asm["hsaco"], about.name, grid, 64 * about.num_warps, [*args, None, None], about.shared, check
    )


def triton_launch(name, target, **sizes):
    return launch_of_triton(triton_kernel(name, target), *TRITON_CASES[name](np.random.default_rng(0), **sizes))
