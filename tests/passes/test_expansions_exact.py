"""Casts, integer operations and the exact float operations give NumPy's bits."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rocroller.ir import dtypes, ops
from rocroller.ir.expr import Var
from rocroller.passes.expansions import lower_index_quotient
from tests.passes.expansion_harness import BARE_TARGET, INTEGERS, REALS, assert_identical, edges, expanded, run, samples

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
TYPES = sorted(dtypes.SUPPORTED - dtypes.MINIFLOATS - dtypes.NIBBLES, key=str)  # tests/narrow has those
UFUNCS = [op.reference for op in ops.TABLE.values() if op.arity and op.name == getattr(op.reference, "__name__", "")]
UFUNCS = [ufunc for ufunc in UFUNCS if isinstance(ufunc, np.ufunc)]
DIVISIONS = (np.floor_divide, np.remainder, np.fmod)
EXACT_ON_FLOATS = """
    minimum maximum floor_divide remainder fmod fabs sign copysign heaviside nextafter spacing square reciprocal
    positive conjugate deg2rad rad2deg degrees radians isnan isinf isfinite signbit logical_and logical_or logical_xor
    logical_not
""".split()  # noqa: SIM905


def has_loop(ufunc, dtype):
    return any(loop.startswith(dtype.char * ufunc.nin + "->") for loop in ufunc.types)


def cast_inputs(source):
    if source.itemsize <= 2 and source != dtypes.bool_:
        return np.arange(256**source.itemsize).astype(dtypes.UNSIGNED_OF_SIZE[source.itemsize]).view(source)
    (x,) = samples(source)
    if source == dtypes.bool_:
        return x
    # Ties of each narrower float, and their neighbours.
    bits = x.view(dtypes.UNSIGNED_OF_SIZE[source.itemsize])
    ties = np.concatenate([(bits >> place | 1) << place for place in (7, 10, 12, 15, 20, 28, 38, 41, 44, 54)])
    return np.concatenate([bits, ties - 1, ties, ties + 1]).view(source)


@pytest.mark.parametrize("source", TYPES, ids=str)
def test_casts_match_astype(source):
    for dtype in TYPES:
        x = cast_inputs(source)
        if source in dtypes.FLOATS and dtype in dtypes.INTEGERS:  # out of range, C leaves it undefined
            whole = np.trunc(x.astype(np.float64))
            x = x[(whole >= np.iinfo(dtype).min) & (whole < np.iinfo(dtype).max + 1)]
        assert_identical(expanded("cast", x, dtype=dtype), x.astype(dtype))


def test_nans_stay_nans_in_bfloat16_with_ml_dtypes_bits():
    x = np.uint32([0x7F80_0001, 0xFFFF_FFFF, 0x7FA1_2345]).view(np.float32)
    assert expanded("cast", x, dtype=dtypes.bfloat16).tobytes() == x.astype(dtypes.bfloat16).tobytes()


def test_booleans_are_viewed_as_bytes_and_back():
    x = np.array([True, False])
    assert_identical(expanded("bitcast", x, dtype=dtypes.int8), x.view(np.int8))
    assert_identical(expanded("bitcast", x.view(np.int8), dtype=dtypes.bool_), x)


@pytest.mark.parametrize("dtype", [dtypes.bool_, *INTEGERS], ids=str)
def test_every_integer_loop_matches_numpy(dtype):
    for ufunc in (ufunc for ufunc in UFUNCS if has_loop(ufunc, dtype)):
        args = samples(*[dtype] * ufunc.nin)
        if ufunc is np.power or ufunc is np.reciprocal:  # NumPy raises, or gives what the processor does
            args = [arg[args[-1] >= (ufunc is np.reciprocal)] for arg in args]
        if ufunc is np.gcd or ufunc is np.lcm:
            args = [np.concatenate([arg[::5], arg[-500:] // 100 * 90]) for arg in args]
        np.testing.assert_array_equal(expanded(ufunc.__name__, *args), ufunc(*args), ufunc.__name__, strict=True)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_operations_that_numpy_lacks(dtype):
    x, y = samples(dtype, dtype)
    high = np.array([int(a) * int(b) >> 8 * dtype.itemsize for a, b in zip(x, y, strict=True)], dtype)
    assert_identical(expanded("multiply_high", x, y), high)
    assert_identical(expanded("fma", x, y, x), x * y + x)


def test_booleans_are_chosen():
    args = samples(*[dtypes.bool_] * 3)
    assert_identical(expanded("where", *args), np.where(*args))


def test_negative_integer_powers_are_truncated():
    x, y = np.int32([1, -1, -1, 2, -3]), np.int32([-5, -2, -3, -1, -2])
    assert expanded("power", x, y).tolist() == [1, 1, -1, 0, 0]


@pytest.mark.parametrize("types", [(dtypes.int64, dtypes.uint64), (dtypes.uint64, dtypes.int64)], ids=str)
def test_signed_and_unsigned_compare_by_value(types):
    args = samples(*types)
    for op in ops.COMPARISONS:
        assert_identical(expanded(op.name, *args), op.reference(*args))


@pytest.mark.parametrize("dtype", [dtypes.int8, dtypes.uint16, *INTEGERS[1:3], *INTEGERS[5:7]], ids=str)
def test_constant_and_host_operands(dtype):
    (x,) = samples(dtype, count=100)
    for y in edges(dtype):
        for ufunc in DIVISIONS:
            assert_identical(expanded(ufunc.__name__, x, y), ufunc(x, y))
            assert_identical(expanded(ufunc.__name__, x, Var("y"), known={"y": y}), ufunc(x, y))
        for ufunc in (np.left_shift, np.right_shift, *[np.power] * (0 <= int(y) < 300)):
            assert_identical(expanded(ufunc.__name__, x, y), ufunc(x, y))


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.data(), st.sampled_from([dtypes.int32, dtypes.uint32, dtypes.int64, dtypes.uint64]))
def test_division_is_right_beside_the_largest_multiples(data, dtype):
    limits = np.iinfo(dtype)
    y = dtype.type(data.draw(st.integers(1, limits.max)))
    x = (np.array([limits.min, limits.max // 2, limits.max], dtype) // y * y)[:, None] + np.arange(-2, 3).astype(dtype)
    x = x.ravel()
    for divisor in (y, np.full_like(x, y), Var("y")):
        assert_identical(expanded("floor_divide", x, divisor, known={"y": y}), x // y)


@pytest.mark.parametrize("dtype", [dtypes.int32, dtypes.int64], ids=str)
def test_index_quotients(dtype):
    x = samples(dtype, count=100)[0] & np.iinfo(dtype).max
    for y in edges(dtype)[edges(dtype) > 0].tolist():
        for divisor in (y, Var("host", 1), Var("device", 1)):

            def build(builder, node, divisor=divisor):
                by = builder.number(divisor, dtype, node.shape)
                return lower_index_quotient(builder, node, by, BARE_TARGET, lambda number: number != Var("device"))

            assert_identical(run(build, x, known={"host": y, "device": y}), x // y)


@pytest.mark.parametrize(("name", "dtype"), list(itertools.product(EXACT_ON_FLOATS, REALS)), ids=str)
def test_exact_float_operations_match_numpy(name, dtype):
    ufunc = getattr(np, name)
    args = samples(*[dtype] * ufunc.nin, count=20_000)
    if name in ("minimum", "maximum", "nextafter"):  # which of two zeros NumPy gives depends on the processor
        args = [arg[(args[0] != 0) | (args[1] != 0)] for arg in args]
    assert_identical(expanded(name, *args), ufunc(*args))


@pytest.mark.parametrize("dtype", REALS, ids=str)
def test_constant_float_operands(dtype):
    x = edges(dtype)[edges(dtype) != 0]
    for y, ufunc in itertools.product(edges(dtype), (np.minimum, np.maximum, np.divide, np.copysign, *DIVISIONS)):
        assert_identical(expanded(ufunc.__name__, x, y), ufunc(x, y))
        assert_identical(expanded(ufunc.__name__, y, x), ufunc(y, x))


@pytest.mark.parametrize("types", list(itertools.product(REALS, [dtypes.int32, dtypes.int64])), ids=str)
def test_ldexp_rounds_once(types):
    x, n = samples(*types, count=20_000)
    reach = np.finfo(x.dtype).maxexp * 9 // 4
    for exponent in (n, n % (2 * reach) - reach):
        assert_identical(expanded("ldexp", x, exponent), np.ldexp(x, exponent))
