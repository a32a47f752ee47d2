"""Float functions are as accurate as promised over their whole range. NumPy in extended precision and mpmath judge."""

import itertools

import mpmath
import numpy as np
import pytest

from rocroller.ir import dtypes, ops
from rocroller.passes.expansions import Accuracy
from tests.passes.expansion_harness import REALS, edges, expanded, samples, ulp, ulp_errors
from tests.passes.test_expansions_exact import EXACT_ON_FLOATS, UFUNCS, has_loop

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.skipif(np.finfo(np.longdouble).nmant < 63, reason="the judge needs an extended long double"),
]


@np.vectorize(otypes=[np.longdouble])
def erf(x):
    if x == 0 or not np.isfinite(x) or abs(x) > 10:
        return x if x == 0 else np.sign(x)
    with mpmath.workprec(70):
        return np.longdouble(str(mpmath.erf(float(x))))


JUDGES = {
    name: getattr(np, name)
    for name in """exp exp2 expm1 log log2 log10 log1p power float_power cbrt hypot sin cos tan arcsin arccos arctan
    arctan2 sinh cosh tanh arcsinh arccosh arctanh""".split()  # noqa: SIM905
} | {"erf": erf, "rsqrt": lambda x: 1 / np.sqrt(x), "sigmoid": lambda x: 1 / (1 + np.exp(-x))}


def exactly(name, *args):
    return JUDGES.get(name, ops.TABLE[name].reference)(*(np.asarray(arg, np.longdouble) for arg in args))


def assert_within_4_ulp(name, *args):
    errors = ulp_errors(expanded(name, *args), exactly(name, *args))
    assert errors.max() <= 4, [np.broadcast_to(arg, errors.shape)[errors.argmax()] for arg in args]


def test_no_float_operation_goes_untested():
    tested = {*JUDGES, *EXACT_ON_FLOATS, "logaddexp", "logaddexp2"}
    for ufunc in UFUNCS:
        if has_loop(ufunc, dtypes.float64) and ufunc.__name__ not in tested:
            args = samples(*[dtypes.float64] * ufunc.nin)
            np.testing.assert_array_equal(expanded(ufunc.__name__, *args), ufunc(*args))


@pytest.mark.parametrize(("name", "dtype"), list(itertools.product(JUDGES, REALS)), ids=str)
def test_functions_are_within_4_ulp(name, dtype):
    assert_within_4_ulp(name, *samples(*[dtype] * ops.TABLE[name].arity, count=5000 if name == "erf" else 20_000))


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_angles_nearest_to_right_angles(name):
    """The last of each is the number of its type that lies nearest to a multiple of pi / 2."""
    multiples = np.arange(1, 3000) * (np.pi / 2)
    assert_within_4_ulp(name, np.float32([*multiples, 16367173 * 2.0**72]))
    assert_within_4_ulp(name, np.float64([*multiples, 6381956970095103 * 2.0**797]))


@pytest.mark.parametrize("dtype", REALS, ids=str)
def test_powers_out_to_overflow_and_underflow(dtype):
    x = abs(samples(dtype, count=20_000)[0])
    octaves = np.random.default_rng(0).uniform(-1.2, 1.05, x.shape) * np.finfo(dtype).maxexp
    assert_within_4_ulp("power", x, (octaves / np.log2(x)).astype(dtype))


@pytest.mark.parametrize("dtype", REALS, ids=str)
def test_powers_with_a_constant(dtype):
    (x,) = samples(dtype)
    for constant in np.array([0, 1, 2, 3, 4, 5, -1, -2, -0.5, 1.5, 10], dtype):
        assert_within_4_ulp("power", x, constant)
        assert_within_4_ulp("power", constant, x)
    np.testing.assert_array_equal(expanded("power", x, dtype.type(0.5)), x**0.5)


@pytest.mark.parametrize(("name", "dtype"), list(itertools.product(["logaddexp", "logaddexp2"], REALS)), ids=str)
def test_logaddexp_is_within_4_ulp_of_its_terms(name, dtype):
    """Where the larger operand and the logarithm cancel, NumPy's own result is no better."""
    x, y = samples(dtype, dtype, count=20_000)
    actual, exact = expanded(name, x, y), exactly(name, x, y)
    special = ~np.isfinite(exact)
    np.testing.assert_array_equal(actual[special], exact[special])
    gap = np.nan_to_num(abs(x - y))  # its rounding is magnified, in NumPy too
    scale = np.maximum(abs(exact), abs(np.maximum(x, y)))
    allowed = 4 * ulp(scale, dtype) + ulp(gap, dtype) * (exact - np.maximum(x, y))
    assert np.all((abs(actual - exact) <= allowed)[~special])


def assert_reduced_accuracy(actual, exact):
    ordinary = np.isfinite(exact.astype(np.float32)) & (abs(exact) < 3.4e38)
    allowed = np.where(abs(exact) < 1.001 * 2.0**-126, 1.001 * 2.0**-126, 2.0**-16 * abs(exact))
    assert np.all((abs(actual - exact) <= allowed)[ordinary])
    np.testing.assert_allclose(actual[~ordinary].clip(-3.4e38, 3.4e38), exact[~ordinary].clip(-3.4e38, 3.4e38), 2**-16)
    np.testing.assert_array_equal(actual[np.isinf(exact)], exact[np.isinf(exact)])


@pytest.mark.parametrize("name", "divide reciprocal sqrt exp exp2 log log2 log10 tanh sigmoid erf".split())  # noqa: SIM905
def test_reduced_accuracy_is_16_bits(name):
    args = samples(*[dtypes.float32] * ops.TABLE[name].arity, count=5000 if name == "erf" else 50_000)
    assert_reduced_accuracy(expanded(name, *args, accuracy=Accuracy.REDUCED), exactly(name, *args))


def test_reduced_division_by_constants():
    (x,) = samples(dtypes.float32)
    for y in edges(dtypes.float32):
        assert_reduced_accuracy(expanded("divide", x, y, accuracy=Accuracy.REDUCED), exactly("divide", x, y))
