"""Every ufunc and cast, from a user's function to a device. One kernel takes many, to keep compiles few."""

import numpy as np
import pytest

import rocroller as rr
from rocroller.ir import dtypes, ops
from tests.passes.expansion_harness import INTEGERS, REALS, assert_identical, samples, ulp_errors
from tests.passes.test_expansions_exact import EXACT_ON_FLOATS, TYPES, UFUNCS, has_loop
from tests.passes.test_expansions_functions import JUDGES, exactly

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.usefixtures("device")]


def results_of(functions, x, y):
    """Pairs each name with its operands and what the device made of them."""
    operands = {name: ops.TABLE[name].arity for name in functions}

    @rr.kernel
    def every(x, y):
        return [getattr(np if hasattr(np, name) else rr, name)(*(x, y)[:count]) for name, count in operands.items()]

    return [(name, (x, y)[: operands[name]], result) for name, result in zip(operands, every(x, y), strict=True)]


@pytest.mark.parametrize("dtype", [dtypes.bool_, *INTEGERS], ids=str)
def test_integer_ufuncs(dtype, device):
    if dtype.itemsize == 8 and device.endswith(("gfx90a", "gfx942" if dtype == dtypes.uint64 else "gfx950")):
        pytest.skip("LLVM is slow over these long kernels, which are the same on each AMD target")
    x, y = (arg[-1500:] for arg in samples(dtype, dtype, count=500))
    for name, args, result in results_of([ufunc.__name__ for ufunc in UFUNCS if has_loop(ufunc, dtype)], x, y):
        defined = args[-1] >= (name == "reciprocal") if name in ("power", "reciprocal") else slice(None)
        expected = getattr(np, name)(*(arg[defined] for arg in args))
        np.testing.assert_array_equal(result[defined], expected, name, strict=True)


@pytest.mark.parametrize("dtype", REALS, ids=str)
def test_exact_float_ufuncs(dtype):
    x, y = samples(dtype, dtype, count=500)
    x, y = (arg[(x != 0) | (y != 0)] for arg in (x, y))
    names = [*EXACT_ON_FLOATS, "divide", "sqrt", "fmin", "fmax", "floor", "ceil", "trunc", "rint", "less", "not_equal"]
    for name, args, result in results_of(names, x, y):
        assert_identical(result, getattr(np, name)(*args), name)


@pytest.mark.parametrize("dtype", REALS, ids=str)
def test_float_functions(dtype):
    names = [name for name in JUDGES if name != "float_power" or dtype == dtypes.float64]
    for name, args, result in results_of(names, *samples(dtype, dtype, count=2000)):
        assert ulp_errors(result, exactly(name, *args)).max() <= 4, name


@pytest.mark.parametrize("dtype", [dtypes.float16, dtypes.bfloat16], ids=str)
def test_functions_of_narrow_floats(dtype):
    x, y = (arg.astype(dtype) for arg in samples(dtypes.float32, dtypes.float32, count=2000))
    precision = 2.0**-11 if dtype == dtypes.float16 else 2.0**-8
    smallest = 2.0**-24 if dtype == dtypes.float16 else 2.0**-126
    for name, args, result in results_of(["divide", "sqrt", "rsqrt", "exp", "log", "tanh", "sigmoid", "erf"], x, y):
        exact = exactly(name, *(arg.astype(np.float64) for arg in args)).astype(np.float64)
        exact = np.where(np.isinf(exact.astype(dtype)), exact * np.inf, exact)
        np.testing.assert_allclose(result.astype(np.float64), exact, precision + 2.0**-16, smallest, err_msg=name)


@pytest.mark.parametrize("source", TYPES, ids=str)
def test_casts(source):
    x = samples(dtypes.float32 if source in dtypes.NARROW_FLOATS else source, count=500)[0].astype(source)
    whole = np.trunc(x.astype(np.float64))
    results = rr.kernel(lambda x: [x.astype(dtype) for dtype in TYPES])(x)
    for dtype, result in zip(TYPES, results, strict=True):
        defined = slice(None)
        if source in dtypes.FLOATS and dtype in dtypes.INTEGERS:
            defined = (whole >= np.iinfo(dtype).min) & (whole < np.iinfo(dtype).max + 1)
        assert_identical(result[defined], x[defined].astype(dtype), dtype.name)


@pytest.mark.parametrize("dtype", [dtypes.int32, dtypes.uint32, dtypes.int64, dtypes.uint64], ids=str)
def test_division_by_constants_and_arguments(dtype):
    def divisions(x, n):
        return x // n, x % n, x // 7, x % 10, x // 16

    (x,), kernel = samples(dtype, count=200), rr.kernel(divisions)
    for n in (0, 1, 7, np.iinfo(dtype).max, np.iinfo(dtype).min, *[-3] * (dtype in dtypes.SIGNED)):
        for result, expected in zip(kernel(x, n), divisions(x, n), strict=True):
            assert_identical(result, expected)
