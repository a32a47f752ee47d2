"""Code that clang compiled confirms where the scaled MFMA finds 6-bit operands, which Triton does not have.

The kernel follows AMD's CDNA4 guide: sections 7.1.5.1 for the lanes, and 7.2.1 for the scales. A lane's item i takes
bits 6i to 6i + 5, as in the guide's V_CVT_SCALEF32_PK32_F32_FP6 and in Composable Kernel's f6_pk_t."""

import numpy as np
import pytest

import rocroller as rr
from tests.judges.llvm import compile_opencl
from tests.narrow.formats import assert_product
from tests.narrow.test_products import E2M3, E3M2, E4M3, E8M0, Operand

# The other operand is fp8, whose order along k differs, so an error in the order of the 6-bit items cannot cancel.
SOURCE = """
typedef int int8 __attribute__((ext_vector_type(8)));
typedef float float4 __attribute__((ext_vector_type(4)));
typedef unsigned char byte;
kernel void k(global const byte *six, global const byte *six_scales, global const byte *eight,
              global const byte *eight_scales, global float *out) {
    int row = __builtin_amdgcn_workitem_id_x() % 16, group = __builtin_amdgcn_workitem_id_x() / 16;
    int8 x = 0, y = 0;
    #pragma unroll
    for (int i = 0; i < 32; i++) {
        unsigned long bits = (unsigned long)six[128 * row + 32 * group + i] << 6 * i % 32;
        x[6 * i / 32] |= bits;
        x[6 * i / 32 + 1] |= bits >> 32;
        y[i / 4] |= (unsigned)eight[128 * row + i / 16 * 64 + 16 * group + i % 16] << i % 4 * 8;
    }
    int s = six_scales[4 * row + group], t = eight_scales[4 * row + group];
    float4 first = __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(x, y, (float4)0, FORMAT, 0, 0, s, 0, t);
    float4 second = __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(y, x, (float4)0, 0, FORMAT, 0, t, 0, s);
    for (int i = 0; i < 4; i++) {
        out[(4 * group + i) * 16 + row] = first[i];
        out[256 + (4 * group + i) * 16 + row] = second[i];
    }
}
"""


@pytest.mark.parametrize(("dtype", "format"), [(E2M3, 2), (E3M2, 3)], ids=str)
def test_six_bit_operands_give_the_right_numbers_in_the_emulator(dtype, format):
    (a, left), (b, right) = (Operand(x, E8M0, packs=False).make((16, 128), n) for n, x in enumerate((dtype, E4M3)))
    out = np.zeros((2, 16, 16), np.float32)
    code_object = compile_opencl(SOURCE, "gfx950", f"-DFORMAT={format}")
    rr.emulator.run(code_object, "k", 1, 64, [*(x.view(np.uint8) for x in (*a, *b)), out])
    assert_product(out[0], left, right)
    assert_product(out[1], right, left)
