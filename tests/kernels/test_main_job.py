"""linear, matmul and saxpby at any size, stride and type, with nothing written outside the output."""

import ml_dtypes
import numpy as np
import pytest

import rocroller as rr
from tests.kernels.catalogue import assert_matches, linear, matmul, sample, saxpby, widened

SIZES = [(1, 1, 1), (257, 130, 75), (512, 512, 512)]
FORMS = {
    "plain": lambda shape, seed: sample(shape, np.float16, seed),
    "transposed": lambda shape, seed: sample(shape[::-1], np.float16, seed).T,
    "sliced": lambda shape, seed: sample((2 * shape[0] + 1, shape[1] + 3), np.float16, seed)[1::2, 3:],
}


def into(function):
    @rr.kernel
    def kernel(out, *args):
        out[...] = function(*args)

    return kernel


def check_within_a_frame(function, args, expected):
    frame = np.full(np.add(expected.shape, 16), 7, args[1].dtype)
    out = frame[8:-8, 8:-8]
    into(function)(out, *args)
    assert_matches(out, expected)
    out[...] = 7
    assert (frame == 7).all()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("m", "n", "k"), SIZES)
def test_the_three_kernels(m, n, k, form, device):
    make = FORMS[form]
    a, b, w, y, bias = make((m, k), 0), make((k, n), 1), make((n, k), 2), make((m, k), 3), sample(n, np.float16)
    check_within_a_frame(linear, (a, w, bias), linear(*map(widened, (a, w, bias))))
    check_within_a_frame(saxpby, (1.5, a, -2.0, y), saxpby(1.5, widened(a), -2.0, widened(y)))
    assert_matches(rr.kernel(matmul)(a, b), widened(a) @ widened(b))


@pytest.mark.parametrize(
    "dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64, np.int8, np.int32, np.int64, np.bool_]
)
def test_every_type(dtype, device):
    x, w, bias = sample((37, 48), dtype), sample((40, 48), dtype, 1), sample(40, dtype)
    exact = [y.astype(np.int32) if dtype == np.int8 else widened(y) for y in (x, w, bias)]
    result = rr.kernel(linear)(x, w, bias)
    assert result.dtype == {np.int8: np.int32, np.bool_: np.int64}.get(dtype, dtype)
    assert_matches(result, linear(*exact))
    assert_matches(rr.kernel(saxpby)(x[0], w, x[1], w[::-1]), saxpby(*map(widened, (x[0], w, x[1], w[::-1]))))


def test_sizes_of_one_class_share_their_code():
    kernel = rr.kernel(linear)

    def code(m, n, k):
        return kernel.compile(*(rr.spec(shape, rr.float16) for shape in ((m, k), (n, k), (n,))), target="gfx942")

    assert code(4096, 4096, 4096).code_object == code(4001, 3968, 3584).code_object


@pytest.mark.parametrize("target", ["gfx90a", "gfx942", "gfx950", "sm_80", "sm_90"])
def test_a_product_uses_matrix_cores_and_wide_accesses(target):
    square = rr.spec((1024, 1024), rr.float16)
    assembly = rr.kernel(matmul).compile(square, square, target=target).assembly
    nvidia = {"sm_80": ("mma", "cp.async", "st.global.v4.b32"), "sm_90": ("wgmma", "bulk.tensor.2d.global.shared")}
    wanted = nvidia.get(target, ("v_mfma", "buffer_load_dwordx4", "ds_read"))
    assert all(word in assembly for word in wanted)


@pytest.mark.parametrize(("tile", "depth"), [((4096, 4096), 64), ((256, 256), 1024)])
def test_a_tile_too_large_for_the_chip_is_refused(tile, depth, device):
    @rr.kernel
    def product(out, a, b):
        for m, n in rr.grid(out.shape, tile):
            acc = rr.zeros((m, n), rr.float32)
            for k in rr.tiles(a.shape[1], depth):
                acc += a[m, k] @ b[k, n]
            out[m, n] = acc

    a, out = sample((64, 64), np.float16), np.ones((64, 64), np.float32)
    with pytest.raises(rr.Error, match=r"(?s)test_main_job.py:\d+: .*smaller tiles"):
        product(out, a, a)
    assert (out == 1).all()
