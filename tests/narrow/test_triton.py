"""Code that Triton compiled confirms where the scaled MFMA finds its operands and scales."""

import numpy as np
import pytest

import rocroller as rr
from tests.emulator.foreign import launch_of_triton
from tests.narrow.formats import assert_product
from tests.narrow.test_products import E2M1, E4M3, E8M0, Operand

pytest.importorskip("triton")
from benchmarks.peers.triton_amd import compile_case
from benchmarks.peers.triton_narrow import case_of


@pytest.mark.parametrize(("format", "dtype", "size"), [("e4m3", E4M3, 32), ("e2m1", E2M1, 16)])
def test_dot_scaled_gives_the_right_numbers_in_the_emulator(format, dtype, size):
    case = case_of(format, (64, 64, 128, 2, size))
    compiled = compile_case(case._replace(types=case.types.replace("bf16", "fp32")), "gfx950")
    assert "v_mfma_scale" in compiled.asm["amdgcn"]
    (a, left), (b, right) = (Operand(dtype, E8M0).make((rows, 768), rows) for rows in (64, 128))
    arrays = [x.view(rr.uint8).copy() for data, scales in (a, b) for x in (data, scales.T)]
    out = np.zeros((64, 128), np.float32)
    launch_of_triton(compiled, 2, [*arrays, out, *np.int32([64, 128, a[0].shape[1]])], None).run()
    assert_product(out, left, right)
