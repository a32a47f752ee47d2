"""What `run` accepts as arguments, and what it says about the rest."""

import random
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal

from rocroller import emulator
from rocroller.ir.errors import CodeObjectError, Error, KernelFault, ResourceError
from tests.emulator.foreign import clang_launch
from tests.emulator.snippets import BUFFER, LOAD, STORE, build, run
from tests.judges.llvm import compile_opencl

_STRIDED_COPY = """kernel void copy(global const short *x, long xi, long xj, global short *out, long oi, long oj) {
    int i = __builtin_amdgcn_workgroup_id_x(), j = __builtin_amdgcn_workitem_id_x();
    out[i * oi + j * oj] = x[i * xi + j * xj];
}"""


@pytest.fixture(scope="module")
def copy():
    code_object = compile_opencl(_STRIDED_COPY, "gfx942")

    def launch(x, out, x_strides=None, out_strides=None):
        steps = [np.int64(stride // 2) for stride in (*(x_strides or x.strides), *(out_strides or out.strides))]
        emulator.run(code_object, "copy", *out.shape, [x, *steps[:2], out, *steps[2:]])

    return launch


_views = st.tuples(st.sampled_from([1, 2, -1, -3]), st.sampled_from([1, 5, -1, -700]), st.booleans())


def _view(base, row_step, column_step, transposed):
    view = base[::row_step, ::column_step][:4, :4]
    return view.T if transposed else view


@settings(derandomize=True, max_examples=40, deadline=None)
@given(source=_views, target=_views)
def test_any_strides_work_and_nothing_else_is_written(copy, source, target):
    x, out = np.random.default_rng(0).normal(size=(2, 12, 3000)).astype(ml_dtypes.bfloat16)
    expected = out.copy()
    _view(expected, *target)[...] = _view(x, *source)
    copy(_view(x, *source), _view(out, *target))
    assert_array_equal(out, expected)


def test_a_sparse_view_costs_what_its_elements_cost(copy):
    sparse = as_strided(np.zeros((1 << 30) + 4, np.int16), (3, 4), (1 << 30, 2))
    tracemalloc.start()
    copy(np.broadcast_to(np.int16([1, 2, 3, 4]), (3, 4)), sparse)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert_array_equal(sparse, [[1, 2, 3, 4]] * 3)
    assert peak < 4 << 20


@pytest.mark.parametrize("step", [2, 5000])
def test_the_bytes_between_elements_are_not_the_kernels(copy, step):
    strided, dense = np.zeros((1, 4 * step), np.int16)[:, ::step], np.zeros((1, 4), np.int16)
    with pytest.raises(KernelFault, match=r"lane 1, .* outside the arguments' elements"):
        copy(dense, strided, out_strides=(0, step))
    with pytest.raises(KernelFault, match=r"lane 1, .* undefined"):
        copy(strided, dense, x_strides=(0, step))


def test_views_that_overlap_on_the_host_overlap_in_the_kernel():
    shared = np.zeros(128, np.int32)
    run(f"v_mov_b32 v2, v0; {STORE}; {LOAD}; {STORE} offset:256", x=shared[:64], out=shared)
    assert_array_equal(shared, np.tile(np.arange(64), 2))


def test_neighbours_on_the_host_are_not_neighbours_in_the_kernel():
    first, second = np.zeros((2, 64), np.int32)
    with pytest.raises(KernelFault, match="outside the arguments"):
        run(f"v_mov_b32 v2, 0; {STORE} offset:4", x=second, out=first)


@pytest.mark.parametrize(
    ("out", "cause"),
    [(np.frombuffer(bytes(256), np.int32), "read-only"), (np.zeros(0), "outside"), (None, "address 0x0")],
)
def test_a_store_needs_a_writable_array(out, cause):
    with pytest.raises(KernelFault, match=cause):
        emulator.run(build(f"v_mov_b32 v2, 0; {STORE}"), "k", 1, 64, [None, out])


def test_another_librarys_array_is_updated_in_place():
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    out = np.zeros(64, np.int32)
    run(f"v_mov_b32 v2, v0; {STORE}", out=Foreign(out))
    assert_array_equal(out, np.arange(64))
    with pytest.raises(TypeError, match="argument 1 of kernel k cannot be viewed"):
        run("", out=Foreign(out.view(">i4")))


def test_a_workgroup_must_fit_a_compute_unit():
    run("", workgroup=1024, next_free_vgpr=128)
    with pytest.raises(ResourceError, match="1024 lanes of k needs more vector registers"):
        run("", workgroup=1024, next_free_vgpr=129)


@pytest.mark.parametrize("setting", ["group_segment_fixed_size", "private_segment_fixed_size", "kernarg_size"])
def test_a_descriptor_may_not_ask_for_more_than_the_hardware_has(setting):
    with pytest.raises(CodeObjectError, match=f"k asks for {1 << 30} bytes"):
        run("", **{setting: 1 << 30})


def test_an_empty_grid_runs_nothing():
    assert not run(f"v_mov_b32 v2, 1; {STORE}", out=np.zeros(64, np.int32), grid=(3, 0)).any()


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"kernel": "axpy"}, CodeObjectError, "no kernel 'axpy'.*saxpby"),
        ({"code_object": b"\x7fELF"}, CodeObjectError, "ELF|short"),
        ({"code_object": "saxpby.hsaco"}, TypeError, "bytes, not str"),
        ({"grid": -1}, ValueError, "the grid"),
        ({"grid": 1.5}, TypeError, "the grid"),
        ({"workgroup": (1, 1, 1, 1)}, ValueError, "the workgroup"),
        ({"workgroup": 512}, ValueError, "256 lanes, not 512"),
        ({"dynamic_lds": 1 << 17}, ValueError, "65536 bytes of dynamic LDS"),
        ({"args": []}, TypeError, "takes 6 arguments"),
        ({"args": [None] * 3 + [1.0] * 3}, TypeError, "argument 3 .* NumPy scalar of 4 bytes, not float"),
        ({"args": [None] * 3 + [np.float64(1)] * 3}, TypeError, "4 bytes, not float64"),
        ({"args": [[1.0]] * 6}, TypeError, "argument 0 .* an array or None, not list"),
        ({"args": [np.array([None])] * 6}, TypeError, "Python objects"),
        ({"args": [np.zeros(9, ">f4")] * 6}, TypeError, "argument 0 .* big-endian"),
        ({"args": np.zeros(6)}, TypeError, "a list of arguments, not a ndarray"),
        ({"kernel": ["saxpby"]}, TypeError, "a str, not list"),
        ({"dynamic_lds": None}, TypeError, "dynamic_lds is a count of bytes"),
        ({"grid": 1 << 24}, ValueError, r"fewer than 2\*\*32 lanes"),
    ],
)
def test_bad_input_gets_a_clear_error(change, error, cause):
    with pytest.raises(error, match=cause):
        clang_launch("saxpby", "gfx942")._replace(**change).run()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (".long 0xffffffff", "0xffffffff"),
        ("v_cvt_sr_fp8_f32 v2, v0, v0", "v_cvt_sr_fp8_f32.* does not model stochastic rounding"),
        (f"{BUFFER}; s_bitset1_b32 s9, 31; buffer_load_dword v2, off, s[8:11], 0", "swizzled"),
        (f"{BUFFER}; s_bitset1_b32 s11, 23; buffer_load_dword v2, off, s[8:11], 0", "add the lane"),
    ],
)
def test_an_unknown_instruction_is_an_error(body, cause):
    with pytest.raises(CodeObjectError, match=cause):
        run(body)


def test_a_damaged_file_never_escapes_as_an_internal_error():
    original, rng, refused = build(f"{LOAD}; ds_write_b32 v1, v2; s_barrier; {STORE}"), random.Random(0), 0
    places = [at for at, byte in enumerate(original) if byte]
    for _ in range(400):
        damaged = bytearray(original)
        damaged[rng.choice(places)] ^= 1 << rng.randrange(8)
        try:
            emulator.run(damaged, "k", 1, 64, list(np.zeros((2, 64), np.int32)))
        except Error:
            refused += 1
        except (TypeError, ValueError) as error:
            assert "kernel k" in str(error)
    assert refused > 100
