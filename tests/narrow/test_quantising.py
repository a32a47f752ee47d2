"""Quantising as the OCP Microscaling specification defines it, alone and as an epilogue."""

import ml_dtypes
import numpy as np
import pytest

import rocroller as rr
from rocroller import ops
from tests.narrow.formats import assert_product, assert_same_bits, packed_bytes, scaled

MX = rr.float8_e4m3fn, rr.float8_e5m2, rr.float6_e2m3fn, rr.float6_e3m2fn, rr.float4_e2m1fn
quantize = ops.mx_quantize.configure(workgroup=256)


def by_the_specification(x, dtype):
    """The largest power of two in a block over that of the type is the scale. Elements saturate."""
    blocks, largest = np.float64(x).reshape(*x.shape[:-1], -1, 32), float(ml_dtypes.finfo(dtype).max)
    with np.errstate(divide="ignore"):
        exponents = np.floor(np.log2(abs(blocks).max(-1))) - np.floor(np.log2(largest))
    scales = 2.0 ** np.maximum(exponents, -127)
    elements = np.clip(blocks / scales[..., None], -largest, largest).reshape(x.shape)
    return elements.astype(dtype), scales.astype(rr.float8_e8m0fnu)


def awkward(rows=7):
    random = np.random.default_rng(0)
    x = np.float32(random.normal(size=(rows, 96)) * 2.0 ** random.integers(-30, 30, (rows, 1)))
    x[0, :32], x[1, :32], x[2, 0] = 0, 1e-39 * np.arange(32), 3.4e38
    x[3, :64] = np.arange(64) / 4  # ties, and values that round past the largest
    return x


@pytest.mark.parametrize("dtype", MX[1:4], ids=lambda dtype: dtype.__name__)
def test_blocks_are_quantised_as_specified(dtype):
    list(map(assert_same_bits, quantize(awkward(), dtype), by_the_specification(awkward(), dtype)))


def test_every_device_quantises_alike(device):
    for dtype in MX[::4]:
        list(map(assert_same_bits, quantize(awkward(), dtype), by_the_specification(awkward(), dtype)))


def test_a_block_that_is_not_finite_has_the_scale_nan():
    x = awkward()
    x[4, 40], x[5, 0] = np.nan, -np.inf
    assert np.argwhere(np.isnan(quantize(x, MX[0])[1])).tolist() == [[4, 1], [5, 0]]


def test_stochastic_quantisation_has_no_bias():
    def noisy(x):
        index = rr.arange(x.size).reshape(x.shape)
        return rr.block_scale(*ops.mx_quantize(x, rr.float4_e2m1fn, rr.random.bits(7, index)))

    row = np.linspace(-5.9, 5.9, 32, dtype=np.float32)
    mean = rr.kernel(noisy).reference(np.tile(row, (4096, 1))).mean(0)
    np.testing.assert_allclose(mean, row, atol=4 / 4096**0.5)  # four standard deviations, where the step is 2


@pytest.mark.parametrize("dtype", [rr.float6_e2m3fn, rr.float4_e2m1fn], ids=lambda dtype: dtype.__name__)
def test_quantising_is_an_epilogue(device, dtype):
    @rr.kernel
    def layer(x, w, out, scales):
        for m, n in rr.grid((x.shape[0], w.shape[0]), (16, 64)):
            elements, factors = ops.mx_quantize(x[m, :] @ w[n, :].T * np.float32(0.5), dtype)
            rr.packed(out, dtype)[m, n] = elements
            scales[m, n.start // 32 : n.stop // 32] = factors

    x, w = (np.random.default_rng(rows).integers(-9, 9, (rows, 32)).astype(np.float16) for rows in (19, 96))
    elements, expected = by_the_specification(np.float32(x) @ np.float32(w).T / 2, dtype)
    out, scales = np.zeros_like(packed_bytes(elements)), np.ones_like(expected)
    layer(x, w, out, scales)
    assert_same_bits(out, packed_bytes(elements))
    assert_same_bits(scales, expected)
    assert len(layer.compile(x, w, out, scales).kernels) == 1


def test_a_kernel_quantises_and_multiplies_with_the_scaled_instruction():
    x, w = awkward()[3:], awkward(9)[3:]
    weights, scales = by_the_specification(w, rr.float4_e2m1fn)
    formats = None, rr.float4_e2m1fn
    kernel = rr.kernel(lambda x, w, scales: ops.mx_matmul(*ops.mx_quantize(x), w, scales, formats))
    with rr.device("emulator:gfx950"):
        args = x, ops.pack.configure(tile=(8, 16))(weights), scales
        assert_product(kernel(*args), scaled(*by_the_specification(x, MX[0]), 32), scaled(weights, scales, 32))
        assert "v_mfma_scale" in kernel.compile(*args).assembly


def test_rows_are_quantised_to_float8():
    a, b = awkward()[3:], awkward(9)[3:]
    quantised = [ops.quantize(x, rr.float8_e4m3fnuz) for x in (a, b)]
    assert (abs(np.float32(quantised[0][0])).max(1) == 240).all()
    assert_product(ops.scaled_matmul(*quantised[0], *quantised[1]), *[scaled(*pair) for pair in quantised])


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match=r"Cannot reshape \(7, 90\) into \(7, 2, 32\)"):
        ops.mx_quantize(awkward()[:, :90])
    with pytest.raises(TypeError, match="not int8"):
        ops.mx_quantize(awkward(), rr.int8)
    with pytest.raises(TypeError, match="in `formats`"):
        ops.mx_matmul(*[np.zeros((2, 16), np.uint8), None] * 2)
