"""Floats of 8 bits and fewer, and 4-bit integers, convert and compute as ml_dtypes has them."""

import numpy as np
import pytest

import rocroller as rr
from rocroller.ir import dtypes
from tests.narrow.formats import (
    MINIFLOATS,
    NARROW,
    assert_same_bits,
    assert_same_values,
    boundaries,
    briefly,
    every_code,
    finite_values,
)
from tests.passes.expansion_harness import expanded

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
WIDE = sorted(dtypes.SUPPORTED - set(NARROW), key=str)


def test_every_code_decodes(device):
    codes = [np.resize(every_code(dtype), 1024) for dtype in NARROW]
    results = briefly(lambda xs: [x.astype(rr.float32) for x in xs], 4)(codes)
    for x, result in zip(codes, results, strict=True):
        assert_same_values(result, x.astype(np.float32))


def test_every_boundary_encodes(device):
    x = boundaries(*NARROW)
    for dtype, result in zip(NARROW, briefly(lambda x: [x.astype(t) for t in NARROW], 4)(x), strict=True):
        assert_same_bits(result, x.astype(dtype))


def test_ocp_and_fnuz_are_never_confused(device):
    @briefly
    def both(codes, x):
        types = rr.float8_e4m3fn, rr.float8_e4m3fnuz
        return [codes.view(t).astype(rr.float32) for t in types], [x.astype(t).view(rr.uint8) for t in types]

    decoded, encoded = both(np.uint8([0x38, 0x40, 0x7E, 0x7F, 0x80]), np.float32([-1e-9, 240, 248]))
    np.testing.assert_array_equal(decoded, [[1, 2, 448, np.nan, -0.0], [0.5, 1, 224, 240, np.nan]])
    np.testing.assert_array_equal(encoded, [[0x80, 0x77, 0x78], [0x00, 0x7F, 0x80]])


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_software_encodes_any_source(dtype):
    random = np.random.default_rng(0)
    sources = [random.integers(0, 2**32, 200_000, np.uint32).view(np.float32), boundaries(dtype)]
    sources += [np.arange(2**16, dtype=np.uint16).view(t) for t in (rr.float16, rr.bfloat16, rr.int16)]
    sources += [np.nextafter(sources[1].astype(np.float64), end) for end in (0, np.inf)]
    sources += [np.arange(-300, 300).astype(t) for t in (bool, *dtypes.INTEGERS)]
    ties = (np.int64([[3], [-3], [19]]) << np.arange(54)).reshape(-1, 1) + np.arange(-1, 2)
    sources += [ties.ravel().astype(t) for t in (np.int32, np.uint32, np.int64, np.uint64)]
    for x in sources:
        x = x if x.dtype == np.float32 else x[x == x]
        assert_same_bits(expanded("cast", x, dtype=dtype), x.astype(dtype))


def test_bfloat16_is_rounded_once():
    ties = (np.int64([[257], [-259]]) << np.arange(54)).reshape(-1, 1) + np.arange(-1, 2)
    for x in (ties.ravel().astype(t) for t in (np.int32, np.uint32, np.int64, np.uint64, np.float64)):
        assert_same_bits(expanded("cast", x, dtype=dtypes.bfloat16), x.astype(rr.bfloat16))


@pytest.mark.parametrize("source", NARROW, ids=str)
def test_software_decodes_to_any_type(source):
    for dtype in WIDE + NARROW:
        x = every_code(source)
        if dtype in dtypes.INTEGERS:  # out of range, C leaves it undefined
            x = x[(x.astype(np.float64) >= np.iinfo(dtype).min) & (x.astype(np.float64) <= np.iinfo(dtype).max / 2)]
        elif dtype in dtypes.PACKED_WIDTHS:  # a NaN's sign decides its code
            x = x[x == x]
        wide = x.astype(np.int8 if source in dtypes.NIBBLES else np.float32)  # ml_dtypes lacks some pairs
        assert_same_values(expanded("cast", x, dtype=dtype), wide.astype(dtype))


def neighbours(x, dtype):
    """The values of the type on either side. Beyond the range, its end."""
    values = finite_values(dtype)
    return (values[np.clip(np.searchsorted(values, x, side) - n, 0, len(values) - 1)] for n, side in SIDES)


SIDES = (1, "right"), (0, "left")


@pytest.mark.parametrize("source", [np.float32, np.float64])
def test_saturation_and_rounding_down(source):
    x = boundaries(*NARROW)
    x = x[x == x].astype(source)
    options = {"saturate": True}, {"saturate": True, "rounding": "down"}, {"rounding": "down"}
    results = briefly(lambda x: [[rr.cast(x, t, **each) for each in options] for t in NARROW])(x)
    for dtype, (nearest, down, unsaturated) in zip(NARROW, results, strict=True):
        values, (below, _) = finite_values(dtype), neighbours(x, dtype)
        np.testing.assert_array_equal(nearest, np.clip(x, values[0], values[-1]).astype(dtype))
        np.testing.assert_array_equal(down.astype(np.float64), below, dtype.name)
        defined = (x >= values[0]) & (x < np.inf if dtype in MINIFLOATS else x <= values[-1])
        np.testing.assert_array_equal(unsaturated.astype(np.float64)[defined], below[defined], dtype.name)


def test_saturation_keeps_nan():
    for result in briefly(lambda x: [rr.cast(x, t, saturate=True) for t in MINIFLOATS[3:]])(np.float32([np.nan])):
        assert np.isnan(result).all()


def test_stochastic_rounding_picks_neighbours_in_proportion():
    """With bits that are evenly spread, the mean is exact."""
    types = [*NARROW, dtypes.bfloat16, dtypes.int8]
    x = np.float32([0.25 + 2**-9, 0.6875, 1, 1.3125 + 2**-9, 2.75, 5.5, -0.40625, -2.25])[:, None]
    bits = np.arange(512, dtype=np.uint32) << 23
    results = briefly(lambda x, bits: [rr.cast(x, t, True, "stochastic", bits) for t in types])(x, bits)
    for dtype, result in zip(types, results, strict=True):
        rows = slice(6 if dtype in (dtypes.uint4, dtypes.float8_e8m0fnu) else None)
        np.testing.assert_array_equal(result.astype(np.float64).mean(1)[rows], x[rows, 0], dtype.name)
        if dtype in NARROW:
            below, above = neighbours(x, dtype)
            assert ((result.astype(np.float64) == below) | (result.astype(np.float64) == above)).all()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rounding": "up"}, ValueError, "'nearest', 'down' or 'stochastic'"),
        ({"rounding": "stochastic"}, ValueError, "takes `bits`"),
        ({"bits": np.uint32(1)}, ValueError, "takes `bits`"),
        ({"rounding": "stochastic", "bits": 0.5}, TypeError, "must be uint32, not float64"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        briefly(lambda x: rr.cast(x, rr.float8_e5m2, **options))(np.ones(3, np.float32))


@pytest.mark.parametrize(
    "dtype", [dtypes.float8_e5m2fnuz, dtypes.float8_e8m0fnu, dtypes.float6_e2m3fn, dtypes.int4], ids=str
)
def test_arithmetic_and_movement(dtype):
    def work(x, y):
        results = [x + y, x * y, np.maximum(x, y), np.where(x < y, x, y), x.T, x > 1000.0, np.sort(x[0]), -x]
        return [
            *results,
            x.max(1).astype(dtype),
            np.concatenate([x, y]),
            np.full_like(x, 2),
            *[np.nextafter(x, y)] * (dtype in MINIFLOATS),
        ]

    codes = every_code(dtype)
    x, y = np.random.default_rng(0).choice(codes[np.isfinite(codes.astype(np.float32))], (2, 3, 7))
    kernel = briefly(work)
    for found, eager, expected in zip(kernel(x, y), kernel.reference(x, y), work(x, y), strict=True):
        assert found.dtype == eager.dtype == expected.dtype
        for result in (found, eager):
            np.testing.assert_array_equal(result.astype(np.float64), expected.astype(np.float64))


def test_scalars_are_passed_by_value(device):
    numbers = [dtype.type(3 + (dtype == dtypes.float8_e8m0fnu)) for dtype in NARROW]
    results = briefly(lambda x, numbers: [x * n for n in numbers])(np.float32([1, -2]), numbers)
    np.testing.assert_array_equal(results, [[float(n), -2 * float(n)] for n in numbers])


@pytest.mark.parametrize("dtype", MINIFLOATS[3:], ids=str)
def test_float8_tensors_of_torch(dtype):
    torch = pytest.importorskip("torch")
    x = torch.arange(256, dtype=torch.uint8).view(getattr(torch, dtype.name))
    wide, copy = briefly(lambda x: (x.astype(rr.float32), x.copy()))(x)
    torch.testing.assert_close(wide, x.float(), rtol=0, atol=0, equal_nan=True)
    for result in (copy, torch.from_dlpack(rr.asarray(every_code(dtype)))):
        assert result.dtype == x.dtype
        assert torch.equal(result.view(torch.uint8), x.view(torch.uint8))


def test_a_result_that_torch_lacks_is_refused():
    torch = pytest.importorskip("torch")
    with pytest.raises(TypeError, match="float6_e2m3fn, which torch does not have"):
        briefly(lambda x: x.astype(rr.float6_e2m3fn))(torch.ones(3))
