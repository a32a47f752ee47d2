"""The PTX for conversions and sm_80's products gives NumPy's numbers."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rocroller as rr
from tests.nvptx.test_asynchronous import E4M3, E5M2, operands, run_product
from tests.runtime.standins.nvidia import NvidiaBoard


@pytest.mark.parametrize("step", [1, 3], ids=["in vectors", "alone"])
@pytest.mark.parametrize("dtype", [E4M3, E5M2, rr.float8_e8m0fnu], ids=lambda dtype: np.dtype(dtype).name)
def test_every_8_bit_float_widens(small_gpu, dtype, step):
    x = np.arange(256, dtype=np.uint8).repeat(step).view(dtype)
    found = rr.kernel(lambda x: x.astype(np.float32))(rr.asarray(x)[::step])
    assert_array_equal(np.asarray(found), x[::step].astype(np.float32))


@pytest.mark.parametrize("dtype", [np.float16, rr.bfloat16, E4M3, E5M2], ids=lambda dtype: np.dtype(dtype).name)
@np.errstate(all="ignore")
def test_narrowing_keeps_neighbours_in_order_and_does_not_saturate(small_gpu, dtype):
    special = [448, 464, 465, 57344, 61440, 65520, np.inf, np.nan, 2.0**-10, 3 * 2.0**-10, 2.0**-25, 1 + 2.0**-8]
    x = np.float32([*special, *np.negative(special), *np.geomspace(1e-8, 1e6, 1000)])
    assert_array_equal(np.float32(rr.kernel(lambda x: x.astype(dtype))(x)), np.float32(x.astype(dtype)))


@pytest.mark.parametrize(
    ("dtype", "result"),
    [(np.float16, np.float16), (np.int8, np.int32), (np.float64, np.float64)],
    ids=["f16", "i8", "f64"],
)
def test_sm_80_waits_for_its_copies_before_it_multiplies(plug_in, dtype, result):
    plug_in(NvidiaBoard).capability = 8, 0
    assembly = run_product(*operands(40, 24, 208, (dtype, dtype)), result, tile=(32, 32, 32), stages=3).assembly
    assert "cp.async.cg" in assembly
    assert "mma.sync" in assembly
