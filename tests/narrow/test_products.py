"""Products of narrow and scaled operands match float64, and use the instruction that the target has for them."""

import re
from itertools import product

import numpy as np
import pytest

import rocroller as rr
from rocroller.ir import dtypes
from rocroller.passes.narrow import copies
from tests.narrow.formats import any_scales, any_values, assert_product, packed_bytes, scaled, width

E4M3, E5M2, E8M0 = dtypes.float8_e4m3fn, dtypes.float8_e5m2, dtypes.float8_e8m0fnu
E2M3, E3M2, E2M1 = dtypes.float6_e2m3fn, dtypes.float6_e3m2fn, dtypes.float4_e2m1fn
MX = (E4M3, E5M2, E2M3, E3M2, E2M1)
SCALED_MFMA = "v_mfma_scale_f32_16x16x128_f8f6f4"


class Operand:
    """A matrix as a kernel is given it, and what it stands for."""

    def __init__(self, dtype, scale=None, block=32, packs=True):
        self.dtype, self.scale, self.block = np.dtype(dtype), scale, block
        self.packs = packs and self.dtype in dtypes.PACKED_WIDTHS

    def make(self, shape, seed):
        data = any_values(self.dtype, shape, seed)
        scales = self.scale and any_scales(self.scale, (*shape[:-1], rr.cdiv(shape[-1], self.block)), seed)
        meaning = data.astype(np.float64) if scales is None else scaled(data, scales, self.block)
        return (packed_bytes(data) if self.packs else data, scales), meaning

    def read(self, data, scales):
        data = rr.packed(data, self.dtype) if self.packs else data
        return data if scales is None else rr.block_scale(data, scales, self.block)


def multiply(left, right, sizes=(19, 35, 300), **options):
    """The result, the float64 operands, and the matrix instructions."""
    m, n, k = sizes
    (a, a_meaning), (b, b_meaning) = left.make((m, k), 1), right.make((n, k), 2)
    kernel = rr.kernel(lambda a, b: left.read(*a) @ right.read(*b).T).configure(**options)
    return kernel(a, b), a_meaning, b_meaning, instructions_of(kernel.compile(a, b))


def instructions_of(compiled):
    return set(re.findall(r"v_mfma\w+|(?:wg)?mma\.\S*aligned\.m\S+", compiled.assembly))


@pytest.mark.parametrize(("a", "b"), list(product(MX, MX)), ids=str)
def test_every_pair_of_formats_takes_the_scaled_instruction(a, b):
    with rr.device("emulator:gfx950"):
        *found, instructions = multiply(
            Operand(a, E8M0), Operand(b, E8M0), (19, 35, 384 - 32), tile=(16, 16, 128), stream_k="off"
        )
    assert_product(*found)
    assert instructions == {SCALED_MFMA}


@pytest.mark.parametrize(("a", "b"), [(E4M3, E2M3), (E3M2, E2M1), (E2M1, E5M2)], ids=str)
def test_the_same_source_runs_everywhere(device, a, b):
    *found, instructions = multiply(
        Operand(a, E8M0), Operand(b, E8M0), tile=(16, 16, 128 if "950" in device else 32), stream_k="off"
    )
    assert_product(*found)
    assert instructions == {SCALED_MFMA} if "950" in device else all("bf16" in name for name in instructions)


@pytest.mark.parametrize(
    ("left", "right", "depth"),
    [
        (Operand(E2M1, E8M0), Operand(E2M1, E8M0), 1024),
        (Operand(E4M3), Operand(E2M1, E8M0), 300),
        (Operand(E3M2, E8M0, 64), Operand(E5M2), 300),
        (Operand(E2M1, E8M0, packs=False), Operand(E2M3, E8M0, 128, packs=False), 301),
        (Operand(E2M1, E8M0), Operand(E4M3, rr.float32, 128), 300),
    ],
    ids=["two steps a trip", "right only", "left only", "one element a byte", "beside a float scale"],
)
def test_scales_on_either_side(left, right, depth):
    with rr.device("emulator:gfx950"):
        *found, instructions = multiply(
            left, right, (19, 35, depth), tile=(32, 32, 256 if depth > 512 else 128), stream_k="off"
        )
    assert_product(*found)
    assert instructions == {SCALED_MFMA}


@pytest.mark.parametrize("family", [dtypes.OCP_FLOAT8, dtypes.FNUZ_FLOAT8], ids=["ocp", "fnuz"])
@pytest.mark.parametrize("target", ["gfx90a", "gfx942", "gfx950"])
def test_float8_instructions_serve_their_own_family_only(target, family):
    with rr.device(f"emulator:{target}"):
        *found, (instruction,) = multiply(*map(Operand, family), (19, 35, 144), tile=(16, 16, 32), stream_k="off")
    assert_product(*found)
    is_native = (target, family) in (("gfx942", dtypes.FNUZ_FLOAT8), ("gfx950", dtypes.OCP_FLOAT8))
    assert ("bf8_fp8" if is_native else "bf16") in instruction


@pytest.mark.parametrize("scaling", ["tensor", "row", "block"])
@pytest.mark.parametrize(
    ("target", "dtype", "suffix"),
    [("gfx950", E4M3, "f8f6f4"), ("gfx942", dtypes.float8_e4m3fnuz, "fp8_fp8"), ("gfx90a", dtypes.int8, "i8")],
    ids=str,
)
def test_float_scales_are_fused(target, dtype, suffix, scaling):
    a, b = any_values(dtype, (19, 272), 1), any_values(dtype, (150, 272), 2)
    shapes, blocks = {
        "tensor": ([(), ()], ()),
        "row": ([(19, 1), (150, 1)], ()),
        "block": ([(19, 3), (2, 3)], (1, 128)),
    }[scaling]
    scales = [any_scales(np.float32, shape) for shape in shapes]

    @rr.kernel(tile=(16, 32, 128))
    def linear(a, a_scales, b, b_scales):
        if blocks:
            return rr.block_scale(a, a_scales, 128) @ rr.block_scale(b, b_scales, (128, 128)).T
        return (a * a_scales) @ (b * b_scales).T

    args = a, scales[0], b, scales[1]
    with rr.device(f"emulator:{target}"):
        result, compiled = linear(*args), linear.compile(*args)
    meanings = [scaled(x, s, *[n, 128][: len(blocks)]) for x, s, n in zip((a, b), scales, (1, 128), strict=True)]
    assert_product(result, *meanings)
    assert len(compiled.kernels) == 1
    assert [name.endswith(suffix) for name in instructions_of(compiled)] == [True]


@pytest.mark.parametrize(
    "weights",
    [Operand(rr.int4), Operand(rr.uint4, rr.float32, 64), Operand(E2M1, E8M0), Operand(E2M1, E4M3, 16)],
    ids=["int4", "uint4 with scales", "mxfp4", "fp4 with fp8 scales"],
)
def test_weights_are_widened_in_registers(device, weights):
    result, a, b, instructions = multiply(
        Operand(rr.bfloat16), weights, (3, 35, 160), tile=(16, 16, 64), stream_k="off"
    )
    assert_product(result, a, b, 2.0**-8 if result.dtype == rr.bfloat16 else 2.0**-20)
    assert [("bf16" in name) for name in instructions] == [True]


def test_four_bit_integers_sum_exactly():
    result, a, b, (instruction,) = multiply(Operand(rr.int8), Operand(rr.int4))
    assert (result.dtype, instruction[-2:]) == (np.int32, "i8")
    np.testing.assert_array_equal(result, a @ b.T)


@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
def test_tiles_with_their_own_scales(target):
    @rr.kernel
    def matmul(a, a_scales, b, b_scales):
        a, out = rr.packed(a, E2M1), rr.empty((a.shape[0], b.shape[1]), rr.float32)
        for m, n in rr.grid(out.shape, (16, 32)):
            acc = rr.zeros((m, n), rr.float32)
            for k in rr.tiles(a.shape[1], 128):
                blocks = rr.span(k.start // 32, 4, a_scales.shape[1])
                left = rr.block_scale(a[m, k], a_scales[m, blocks])
                acc += left @ rr.block_scale(b[k, n], b_scales[blocks, n], axis=0)
            out[m, n] = acc
        return out

    (a, left), (b, right) = Operand(E2M1, E8M0).make((19, 300), 1), Operand(E4M3, E8M0).make((35, 300), 2)
    args = *a, *(np.ascontiguousarray(x.T) for x in b)
    with rr.device(f"emulator:{target}"):
        for run in (matmul, matmul.reference):
            assert_product(run(*args), left, right)
        assert (instructions_of(matmul.compile(*args)) == {SCALED_MFMA}) == (target == "gfx950")


@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
def test_a_scale_of_nan_reaches_its_own_row_only(target):
    left, right = Operand(E2M1, E8M0), Operand(E4M3, E8M0)
    (a, a_meaning), (b, b_meaning) = left.make((2, 5, 96), 1), right.make((7, 96), 2)
    a[1][1, 3, 2] = np.nan
    with rr.device(f"emulator:{target}"):
        result = rr.kernel(lambda a, b: left.read(*a) @ right.read(*b).T, tile=(16, 16, 128), stages=1)(a, b)
    assert np.isnan(result[1, 3]).all()
    result[1, 3] = a_meaning[1, 3] = 0
    assert_product(result, a_meaning, b_meaning)


@pytest.mark.parametrize("sizes", [(0, 5, 64), (3, 5, 0), (1, 1, 32)], ids=str)
def test_the_smallest_products(sizes):
    with rr.device("emulator:gfx950"):
        assert_product(*multiply(Operand(E2M1, E8M0, packs=False), Operand(E4M3, rr.float32, 128), sizes)[:3])


def test_block_scale_is_a_value_like_any_other(device):
    data, scales = any_values(E2M1, (5, 70)), any_scales(E8M0, (3, 3))
    kernel = rr.kernel(
        lambda data, scales: rr.block_scale(rr.packed(data, E2M1), scales, (2, 32)), workgroup=64, tile=(2, 128)
    )
    result = kernel(packed_bytes(data), scales)
    assert result.dtype == np.float32
    np.testing.assert_array_equal(result, scaled(data, scales, 2, 32))


def _short_of_scales(x, s):
    for m, k in rr.grid(x.shape, (4, 64)):
        x[m, k] = rr.block_scale(x[m, k], s[m, rr.span(k.start // 32, 2, 3)])


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x, s: rr.block_scale(x, s[:, :3]), ValueError, r"takes scales of shape \(6, 4\), not \(6, 3\)"),
        (lambda x, s: rr.block_scale(x, s.T), ValueError, r"takes scales of shape \(6, 4\), not \(4, 6\)"),
        (lambda x, s: rr.block_scale(x, s[0]), ValueError, r"takes scales of shape \(6, 4\), not \(4,\)"),
        (lambda x, s: rr.block_scale(x, s, 48), ValueError, r"blocks of \(1, 48\) takes scales of shape \(6, 3\)"),
        (lambda x, s: rr.block_scale(x, s, 4, 0), ValueError, r"takes scales of shape \(2, 128\)"),
        (lambda x, s: rr.block_scale(x, s, 0), ValueError, r"shape \(6, 128\) takes a positive block size"),
        (lambda x, s: rr.block_scale(x, s, (1, 1, 32)), ValueError, "at most 2 axes"),
        (lambda x, s: rr.block_scale(x, s, 32.0), TypeError, "must be an integer"),
        (lambda x, s: rr.block_scale(x, s.view(rr.uint8)), TypeError, r"floats of shape \(6, 4\), not uint8"),
        (_short_of_scales, rr.KernelAssertionError, "too few scales"),
    ],
)
def test_bad_scales_are_refused_with_the_shape_expected(function, error, message):
    with pytest.raises(error, match=message):
        rr.kernel(function)(any_values(E4M3, (6, 128)), any_scales(E8M0, (6, 4)))


@pytest.mark.parametrize("depth", [256, 72])
def test_a_large_product_arranges_its_operands_first(monkeypatch, depth):
    for name in ("_LEAST_WORK", "_LEAST_REUSE"):
        monkeypatch.setattr(copies, name, 1)
    left, right = Operand(E2M1, E8M0, packs=False), Operand(E2M3, E8M0)
    (a, a_meaning), (b, b_meaning) = left.make((70, depth), 1), right.make((67, depth), 2)
    kernel = rr.kernel(lambda a, b: left.read(*a) @ right.read(*b).T)
    with rr.device("emulator:gfx950"):
        assert_product(kernel(a, b), a_meaning, b_meaning)
        notes = kernel.compile(a, b).explain()
    assert "transposes an operand's scales" in notes
    assert notes.count("packs an operand") == 1 + (depth == 72)


@pytest.mark.parametrize("types", [(E4M3, E2M3), (E2M1, E2M1)], ids=["fp8 by fp6", "fp4"])
def test_large_products_keep_the_matrix_units_busy(types):
    left, right = (Operand(dtype, E8M0) for dtype in types)
    scales = rr.spec((4096, 128), E8M0)
    args = [(rr.spec((4096, 512 * width(x)), x if width(x) == 8 else rr.uint8), scales) for x in types]
    compiled = rr.kernel(lambda a, b: left.read(*a) @ right.read(*b).T).compile(*args, target="gfx950")
    profile = rr.profile(compiled, *args)
    assert profile.matrix_utilization >= 0.85
    assert profile.launches[-1].bank_conflicts == 0  # the others only transpose the scales
    assert not any(kernel.spills for kernel in compiled.kernels)


def test_scaled_blocks_join_their_sums_in_the_largest_tile():
    data = rr.spec((4096, 2048), E4M3)
    args = data, rr.spec((4096, 16), rr.float32), data, rr.spec((32, 16), rr.float32)
    kernel = rr.kernel(
        lambda a, s, b, t: (rr.block_scale(a, s, 128) @ rr.block_scale(b, t, (128, 128)).T).astype(rr.bfloat16)
    )
    compiled = kernel.compile(*args, target="gfx950")
    assert "multiplies (256, 128) by (128, 256)" in compiled.explain()
    assert rr.profile(compiled, *args).matrix_utilization >= 0.7


def test_exact_products_keep_the_subnormal_halves_that_gfx90a_would_flush():
    a, b = np.full((16, 32), 2.0**-20, np.float16), np.full((32, 16), 2.0**10, np.float16)
    kernel = rr.kernel(lambda a, b: a @ b)
    with rr.device("emulator:gfx90a"):
        assert not kernel(a, b).any()
        np.testing.assert_array_equal(kernel.configure(math="exact")(a, b), a @ b)
