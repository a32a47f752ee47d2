"""A C compiler builds the header, and its functions call the stand-in for libamdhip64."""

import ctypes
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rocroller as rr
from tests.runtime.kernels import floats, increment, staged
from tests.runtime.standins.amd import AmdBoard
from tests.runtime.standins.library import c_compiler

# What the header uses of HIP's, as its API reference declares it.
HIP = """
#include <stddef.h>
typedef enum { hipSuccess = 0, hipErrorInvalidValue = 1, hipErrorInvalidConfiguration = 9 } hipError_t;
typedef struct ihipModule_t *hipModule_t;
typedef struct ihipModuleSymbol_t *hipFunction_t;
typedef struct ihipStream_t *hipStream_t;
#define HIP_LAUNCH_PARAM_BUFFER_POINTER ((void *)0x01)
#define HIP_LAUNCH_PARAM_BUFFER_SIZE ((void *)0x02)
#define HIP_LAUNCH_PARAM_END ((void *)0x03)
hipError_t hipMalloc(void **, size_t);
hipError_t hipModuleLoadData(hipModule_t *, const void *);
hipError_t hipModuleGetFunction(hipFunction_t *, hipModule_t, const char *);
hipError_t hipModuleLaunchKernel(hipFunction_t, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                                 hipStream_t, void **, void **);
"""

CALLER = """
#include "kernel.h"
int call(void *x, int64_t rows, int64_t columns, int64_t step, double scale, void *result) {
    rr_layer_code code;
    rr_layer_args args = {.x_data = x, .x_shape = {rows, columns}, .x_strides = {columns, step}, .scale_value = scale};
    args.result0 = result;
    hipMalloc(&args.temporary0, rr_layer_bytes_of_temporary0(&args));
    return rr_layer_load(&code) ?: rr_layer(&code, &args, NULL);
}
"""


def layer(x, scale):
    return (x / x.shape[1] ** 0.5 * scale)[:, ::-1] + staged(x[:, 0])[:, None]


def test_a_c_program_launches_the_kernels_and_keeps_the_guards(plug_in, tmp_path):
    plug_in(AmdBoard)
    (tmp_path / "hip").mkdir()
    (tmp_path / "hip/hip_runtime_api.h").write_text(HIP)
    (tmp_path / "kernel.h").write_text(rr.kernel(layer).compile(floats(70, 37), 1.0, target="gfx942").c_header())
    (tmp_path / "caller.c").write_text(CALLER)
    flags = "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-I."
    inputs = "caller.c", AmdBoard.library().path, "-lm"
    subprocess.run([*c_compiler(), *flags, *inputs, "-o", "caller.so"], cwd=tmp_path, check=True)
    call = ctypes.CDLL(str(tmp_path / "caller.so")).call
    call.argtypes = ctypes.c_void_p, *[ctypes.c_int64] * 3, ctypes.c_double, ctypes.c_void_p

    x = floats(133, 25)
    resident, result = rr.asarray(x), rr.asarray(np.zeros_like(x))
    assert call(resident._view.address, 133, 25, 2, 5.0, result._view.address) == 1
    assert not np.asarray(result).any()
    assert call(resident._view.address, 133, 25, 1, 5.0, result._view.address) == 0
    assert_array_equal(np.asarray(result), rr.kernel(layer)(x, 5.0))
    np.testing.assert_allclose(np.asarray(result), x[:, ::-1] + (2 * x[::-1, 0] + x[:, 0])[:, None], atol=1e-5)


def test_the_users_text_stays_in_comments():
    @rr.kernel
    def checked(x):
        rr.check((x > 0).all(), "*/ int broken;\\\n")
        return x

    assert "/* status0[0] is set on: _/ int broken;__" in checked.compile(floats(3), target="gfx942").c_header()


def test_what_a_header_cannot_do_is_refused():
    with pytest.raises(rr.TargetError, match="through HIP"):
        rr.kernel(increment).compile(floats(3), target="sm_90").c_header()
    with pytest.raises(rr.FileError, match=r"np\.arctan"):
        rr.kernel(lambda x, n: x * np.arctan(n)).compile(floats(3), 1.0, target="gfx942").c_header()
