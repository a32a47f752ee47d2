"""Packed bytes are read and assigned as the elements that they hold."""

import numpy as np
import pytest

import rocroller as rr
from rocroller.ir import dtypes
from tests.narrow.formats import any_values, assert_same_bits, every_code, packed_bytes

PACKED = list(dtypes.PACKED_WIDTHS)
each_width = pytest.mark.parametrize("dtype", [dtypes.float4_e2m1fn, dtypes.float6_e3m2fn], ids=str)


def test_every_code_unpacks_and_packs(device):
    @rr.kernel(tile=(4, 64), workgroup=64)
    def both_ways(elements, packs):
        repacked = [np.empty_like(pack) for pack in packs]
        for x, pack in zip(elements, repacked, strict=True):
            rr.packed(pack, x.dtype)[...] = x
        return [rr.packed(pack, x.dtype) for x, pack in zip(elements, packs, strict=True)], repacked

    elements = [np.random.default_rng(0).permutation(np.resize(every_code(t), 5 * 68)).reshape(5, 68) for t in PACKED]
    packs = list(map(packed_bytes, elements))
    for found, expected in zip(both_ways(elements, packs), (elements, packs), strict=True):
        list(map(assert_same_bits, found, expected))


@each_width
def test_views_and_gathers_reach_the_right_bits(dtype):
    def pick(x, rows, columns):
        return x[1:, 3:38], x.T[::-3], x[rows], x[:, columns], x.T[columns, 2:4], x[4, 7], x.reshape(10, -1)[:, 5:]

    x, rows, columns = any_values(dtype, (5, 40)), np.array([4, 0, -1]), np.array([39, 0, 6, -3])
    kernel = rr.kernel(lambda pack, *indices: pick(rr.packed(pack, dtype), *indices), tile=(4, 16))
    for run in (kernel, kernel.reference):
        for found, expected in zip(run(packed_bytes(x), rows, columns), pick(x, rows, columns), strict=True):
            np.testing.assert_array_equal(np.float32(found), np.float32(expected))


@each_width
def test_tiles_are_read_and_assigned(dtype):
    @rr.kernel
    def negate(pack, out, whole):
        source, target = rr.packed(pack, dtype), rr.packed(out, dtype)
        for m, n in rr.grid(source.shape, (8, 32)):
            target[m, n] = -source[m, n]
        for m in rr.grid(pack.shape[0], 8):
            tile = pack[m, :]
            rr.packed(tile, dtype)[:, 8:16] = rr.packed(pack[m, :], dtype)[:, 1:9]
            whole[m, :] = tile

    x = any_values(dtype, (11, 44))
    shifted = np.concatenate([x[:, :8], x[:, 1:9], x[:, 16:]], 1)
    for run in (negate, negate.reference):
        out, whole = np.zeros((2, *packed_bytes(x).shape), np.uint8)
        run(packed_bytes(x), out, whole)
        assert_same_bits(out, packed_bytes(-x))
        assert_same_bits(whole, packed_bytes(shifted))


@each_width
def test_an_assignment_leaves_the_other_bytes_alone(dtype):
    @rr.kernel(tile=(4, 16))
    def assign(pack, rows):
        rr.packed(pack, dtype)[1:2, 4:12] = 1.5
        rr.packed(pack, dtype).T[16:, rows] = -2

    x, rows = any_values(dtype, (5, 24)), np.array([3, 0])
    pack = packed_bytes(x)
    assign(pack, rows)
    x[1, 4:12], x[rows, 16:] = 1.5, -2
    assert_same_bits(pack, packed_bytes(x))


def test_float4_tensors_of_torch():
    torch = pytest.importorskip("torch")
    x = any_values(rr.float4_e2m1fn, (3, 10))
    pack = torch.from_numpy(packed_bytes(x)).view(torch.float4_e2m1fn_x2)
    found = rr.kernel(lambda pack: rr.packed(pack, rr.float4_e2m1fn).astype(rr.float32), tile=(4, 16))(pack)
    np.testing.assert_array_equal(found.numpy(), np.float32(x))


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
@each_width
def test_packed_bytes_move_as_words_and_stay_in_registers(dtype, target):
    def pack(x, out):
        for m, n in rr.grid(x.shape, (1, 1024)):
            rr.packed(out, dtype)[m, n] = x[m, n]

    wide, narrow = rr.spec((512, 4096), rr.bfloat16), rr.spec((512, 512 * dtypes.PACKED_WIDTHS[dtype]), rr.uint8)
    unpack = rr.kernel(lambda pack: rr.packed(pack, dtype).astype(rr.bfloat16))
    for compiled in (
        unpack.compile(narrow, target=target),
        rr.kernel(pack, workgroup=64).compile(wide, narrow, target=target),
    ):
        assert compiled.kernels[0].lds_bytes == 0
        assert not any(word in compiled.assembly for word in ("_ubyte", "_byte", "_ushort", "global.b8", "global.u8"))


def _assigning(key):
    def assign(pack):
        rr.packed(pack, rr.int4)[key] = 1

    return assign


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: rr.packed(x, rr.float6_e2m3fn), ValueError, r"shape \(2, 8\) should have a shape like \(2, 9\)"),
        (lambda x: rr.packed(x, rr.float8_e5m2), TypeError, "not float8_e5m2"),
        (lambda x: rr.packed(x.view(rr.int8), rr.int4), TypeError, "takes uint8, not int8"),
        (lambda x: rr.packed(x[0, 0], rr.int4), ValueError, "at least one axis"),
        (lambda x: rr.atomic_add(rr.packed(x, rr.int4), (0, 0), 1), rr.TraceError, "share bytes"),
        (_assigning((0, 0)), rr.TraceError, "multiples of 2"),
        (_assigning(np.s_[:, 1:5]), rr.TraceError, "multiples of 2"),
        (_assigning(np.s_[:, :5]), rr.TraceError, "multiples of 2"),
        (_assigning(np.s_[:, ::2]), rr.TraceError, "multiples of 2"),
    ],
)
def test_misuse_is_refused(function, error, message):
    with pytest.raises(error, match=message):
        rr.kernel(function)(np.zeros((2, 8), np.uint8))
