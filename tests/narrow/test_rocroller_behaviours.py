"""What rocRoller's tests and options pin down about narrow operands and block scales, in this project's terms."""

import numpy as np
import pytest

import rocroller as rr
from rocroller.ir import dtypes, ops
from tests.frontend.tracing import traced
from tests.narrow.formats import any_scales, any_values, assert_product, scaled
from tests.narrow.test_products import E2M1, E2M3, E4M3, E5M2, E8M0, SCALED_MFMA, Operand, instructions_of, multiply


def loaded_for(node):
    """The arrays that a value is computed from."""
    return {node.attrs["buffer"]} if node.op is ops.LOAD else set().union(*map(loaded_for, node.args))


def unscaled(a, b):
    return a @ b


def separately_scaled(a, a_scales, b, b_scales):
    return rr.block_scale(a, a_scales, (1, 32)) @ rr.block_scale(b, b_scales, (32, 1))


@pytest.mark.parametrize("function", [unscaled, separately_scaled])
def test_fp8_times_fp6_is_one_product_of_all_the_arguments(function):
    a, a_scales = any_values(E4M3, (19, 160)), any_scales(E8M0, (19, 5))
    b, b_scales = any_values(E2M3, (160, 35)), any_scales(E8M0, (5, 35))
    args, sources, meanings = (a, b), [slice(1), slice(1, 2)], (np.float64(a), np.float64(b).T)
    if function is separately_scaled:
        args, sources = (a, a_scales, b, b_scales), [slice(2), slice(2, 4)]
        meanings = scaled(a, a_scales, 32), scaled(b, b_scales, 32, 1).T
    program = traced(function, *args)[0]
    (product,) = (node for node in program.body.walk() if node.op is ops.DOT)
    assert list(map(loaded_for, product.args[:2])) == [set(program.buffers[each]) for each in sources]
    compiled = rr.kernel(function, tile=(16, 32, 128)).compile(*args, target="gfx950")
    assert [name.endswith("f8f6f4") for name in instructions_of(compiled)] == [True]
    result = compiled(*args)
    assert result.dtype == np.float32
    assert_product(result, *meanings)


def test_one_scale_for_a_whole_operand():
    """Its mode SingleScale, beside Separate."""
    right = Operand(E2M1, E8M0)
    a, scale, (b, meaning) = any_values(E5M2, (19, 160)), np.array(0.25, E8M0), right.make((35, 160), 2)
    kernel = rr.kernel(lambda a, scale, b: (a * scale.astype(rr.float32)) @ right.read(*b).T, tile=(16, 32, 128))
    compiled = kernel.compile(a, scale, b, target="gfx950")
    assert instructions_of(compiled) == {SCALED_MFMA}
    assert_product(compiled(a, scale, b), np.float64(a) / 4, meaning)


@pytest.mark.parametrize(
    "options",
    [
        {"tile": (48, 96, 128), "stages": 4},
        {"tile": (32, 32, 128), "stream_k": "two_tile", "workgroups": 3, "stages": 3, "scheduler": "random"},
    ],
    ids=["no power of two, four stages", "Stream-K"],
)
def test_options_that_it_refuses_for_six_bits(options):
    with rr.device("emulator:gfx950"):
        *found, instructions = multiply(Operand(E2M3, E8M0), Operand(E4M3, E8M0), (50, 100, 672), **options)
    assert_product(*found)
    assert instructions == {SCALED_MFMA}


@pytest.mark.parametrize("dtype", [dtypes.float8_e4m3fnuz, E5M2], ids=str)
def test_a_product_is_rounded_stochastically_as_its_epilogue(dtype):
    @rr.kernel
    def layer(a, b):
        y = a @ b.T
        return rr.cast(y, dtype, True, "stochastic", rr.random.bits(5, rr.arange(y.size).reshape(y.shape)))

    a, b = (np.random.default_rng(rows).integers(-3, 4, (rows, 32)).astype(E4M3) for rows in (19, 35))
    compiled = layer.compile(a, b, target="gfx942")
    assert len(compiled.kernels) == 1
    np.testing.assert_array_equal(compiled(a, b).view(np.uint8), layer.reference(a, b).view(np.uint8))
