"""Types follow NumPy 2, with the language's departures for narrow floats and products."""

import itertools
import math

import numpy as np
import pytest

import rocroller as rr
from rocroller.ir import dtypes
from tests.frontend.tracing import assert_as_numpy, assert_matches, everywhere, sample

NUMPY_TYPES = sorted(dtypes.SUPPORTED - dtypes.MINIFLOATS - dtypes.NIBBLES - {dtypes.bfloat16}, key=str)
UFUNCS = sorted(
    {f for f in vars(np).values() if isinstance(f, np.ufunc) and not f.signature and f is not np.isnat},
    key=lambda f: f.__name__,
)


@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda f: f.__name__)
def test_every_ufunc_takes_and_gives_numpys_types(interpret, ufunc):
    pairs = [(dtype, dtype) for dtype in NUMPY_TYPES] + [
        ("i1", "u1"),
        ("u8", "i4"),
        ("f2", "i2"),
        ("f4", "i4"),
        ("?", "f2"),
    ]
    for types in pairs:
        operands = [abs(sample(9, dtype, seed)) for seed, dtype in enumerate(types[: ufunc.nin])]
        try:
            with np.errstate(all="ignore"):
                ufunc(*operands)
        except TypeError:
            with pytest.raises(TypeError, match="is not defined for"):
                interpret(lambda *xs: ufunc(*xs), *operands)
        else:
            assert_as_numpy(interpret, lambda *xs: ufunc(*xs), *operands)


@pytest.mark.parametrize("number", [1, 1.0, True, np.float32(2), np.int16(3)], ids=repr)
def test_python_numbers_are_weak_and_numpys_are_not(interpret, number):
    for dtype in NUMPY_TYPES:
        assert_as_numpy(interpret, lambda x, s: (x + s, number * x, np.where(x > s, x, s)), sample(4, dtype), number)


def test_a_number_wraps_an_array_but_must_fit_it(run):
    x = np.array([127, -1], np.int8)
    assert run(lambda x, s: x + s, x, 1).tolist() == [-128, 0]
    assert run(lambda x, s: x < s, x, 1000).all()
    with pytest.raises(OverflowError, match="1000 is out of bounds for int8"):
        run(lambda x, s: x + s, x, 1000)


def test_indices_never_wrap(run):
    def far(x):
        return (rr.arange(x.shape[0]) * 2**31 + x.shape[0] * 2**32) // 3, x * rr.arange(3)

    assert_matches(
        run(far, np.ones(3, np.int8)), ((np.arange(3) * 2**31 + 3 * 2**32) // 3, np.arange(3, dtype=np.int8))
    )


@everywhere
def test_division_floors(run):
    a, b = np.array([-7, 7, -7, 7, -1, 5], np.int32), np.array([2, -2, -2, 2, 2, 0], np.int32)
    assert_as_numpy(run, lambda a, b, n: (a // b, a % b, a // -2, a % n, rr.cdiv(a, 4), rr.cdiv(-9, n)), a, b, 4)
    assert rr.cdiv(-9, 4) == -2


@everywhere
def test_the_first_nan_wins(run):
    nan, inf = np.nan, np.inf
    x = np.array([[nan, 2, 5], [inf, nan, 1], [nan, nan, nan], [3, 7, 7], [-inf, -inf, -inf]], np.float32)
    assert_as_numpy(run, lambda x: (x.max(1), x.argmax(1), x.argmin(1), np.maximum(x, 4)), x)


@everywhere
def test_softmax_survives_infinities(run):
    def softmax(x):
        weights = np.exp(x - x.max())
        return weights / weights.sum()

    for row in ([-np.inf] * 4 + [0, 0], [-60000, -60001], [-np.inf] * 3):
        assert_as_numpy(run, softmax, np.array(row, np.float32))


@pytest.mark.parametrize("dtype", [np.float16, rr.bfloat16])
def test_narrow_floats_round_only_where_the_rules_say(run, dtype):
    def roundings(x, out):
        t = x[...]
        carried, assigned = t + 2**-12, rr.empty(1, dtype)
        assigned[...] = carried
        assert carried.dtype == dtype
        ways = carried, carried.astype(dtype), carried.view(np.int16).view(dtype), assigned, carried[None] @ t
        out[...] = np.concatenate(ways) - 1

    out = np.ones(5, dtype)
    run(roundings, np.ones(1, dtype), out, grid=1)
    assert out.tolist() == [2**-12, 0, 0, 0, 0]


@everywhere
def test_products_accumulate_widely(run):
    x, square = np.full((3, 300), 127, np.int8), np.full((16, 16), 1 + 2**-12, np.float32)
    assert_matches(run(lambda x: x @ x.T, x), np.full((3, 3), 300 * 127**2, np.int32))
    assert_matches(run(lambda x: x @ x.T, np.ones((2, 3000), np.float16)), np.full((2, 2), 3000, np.float16))
    assert (run(lambda a, b: a @ b, square, np.eye(16, dtype=np.float32)) == square).all()


def test_bfloat16_is_promoted_as_float16_is(interpret):
    x = sample(3, rr.bfloat16)
    results = interpret(lambda x: (x * 2.0, x + x.astype("i1"), x + x.astype("f2"), x.sum(), x + x.astype("f8")), x)
    assert [each.dtype.name for each in results] == ["bfloat16", "bfloat16", "float32", "bfloat16", "float64"]


def test_casts_saturate_and_round_down(run):
    def casts(x):
        saturated = [rr.cast(x, dtype, saturate=True) for dtype in (np.int8, np.int32, np.float16)]
        return saturated, rr.cast(x[2:5], np.float16, rounding="down"), rr.cast(x[2:5], np.int32, rounding="down")

    (small, large, half), down, floor = run(casts, np.array([1e10, -1e10, 1.0007, -1.0001, 300, np.nan], np.float32))
    assert (small.tolist(), large.tolist()) == ([127, -128, 1, -1, 127, 0], [2**31 - 1, -(2**31), 1, -1, 300, 0])
    assert half[:2].tolist() == [65504, -65504] and np.isnan(half[-1])
    assert (down.tolist(), floor.tolist()) == ([1, -1 - 2**-10, 300], [1, -2, 300])


def test_the_functions_that_numpy_lacks(run):
    x = abs(sample(20))
    expected = np.vectorize(math.erf, "f")(x), x**-0.5, 1 / (1 + np.exp(-x)), x * x + 2
    assert_matches(run(lambda x: (rr.erf(x), rr.rsqrt(x), rr.sigmoid(x), rr.fma(x, x, 2)), x), expected)


def test_arithmetic_on_numbers_alone_is_pythons(interpret):
    def numbers(a, b):
        return (
            a + b,
            a - b,
            a * b,
            a / b,
            a // b,
            a % b,
            a**2,
            -a,
            abs(a),
            a < b,
            np.sqrt(b),
            np.maximum(a, b),
            isinstance(a, int),
        )

    for a, b in itertools.product([-7, 2.5, True, np.float32(3), np.int32(-4)], [2, 0.5]):
        assert_as_numpy(interpret, numbers, a, b)


def test_equal_numbers_of_other_types_never_share_code():
    add, divide = rr.kernel(lambda x, s: x + s[0]), rr.kernel(lambda x, s: x / float(s))
    with rr.device("emulator:gfx942"):
        for s, x in itertools.product([1, 1.0, True, 1], [np.int8([127, -1]), np.array([True, False])]):
            assert_matches(add(x, (s,)), x + s)
        assert [divide(np.float32([1]), zero)[0] for zero in (0.0, -0.0, 0.0)] == [np.inf, -np.inf, np.inf]


def test_numbers_answer_pythons_protocols(interpret):
    def protocols(x, n, s):
        chosen = {4: 10}.get(n, 0) + int(s) + round(s) + math.trunc(s) + len(f"{n} {s:.2f} {n!s}") + bool(s)
        return x * chosen, n.bit_length(), n**-1, ~n, np.where(n > 2, n, s), np.result_type(x, s, "f2") == x.dtype

    assert_as_numpy(interpret, protocols, sample(3), 4, 2.75)
