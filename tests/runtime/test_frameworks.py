"""Our own arrays, and the frameworks' on the CPU."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_array_equal

import rocroller as rr
from rocroller.ir import dtypes
from rocroller.runtime.views import View
from tests.runtime.kernels import assign, floats, increment


@settings(derandomize=True, max_examples=60, deadline=None)
@given(arrays.basic_indices((4, 5, 3), allow_newaxis=True))
def test_an_array_is_sliced_as_numpys_is(index):
    x = floats(4, 5, 3)
    with rr.device("emulator"):
        assert_array_equal(np.asarray(rr.asarray(x)[index].T), x[index].T, strict=True)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(-7, 7)), max_size=3))
def test_a_view_overlaps_itself_just_where_two_elements_have_one_offset(axes):
    shape, strides = tuple(size for size, _ in axes), tuple(stride for _, stride in axes)
    offsets = [np.dot(index, strides) for index in np.ndindex(shape)]
    assert View(1 << 20, shape, strides, dtypes.int16).overlaps_itself() == (len(set(offsets)) < len(offsets))


def test_asarray_copies_host_data_and_refuses_other_dtypes(device):
    x = np.arange(4, dtype=">i4")
    array = rr.asarray(x)
    x[:] = 0
    assert (array.shape, array.dtype, array.device, len(array)) == ((4,), np.int32, device, 4)
    assert rr.asarray(array) is array
    assert_array_equal(np.asarray(rr.asarray(array, rr.float16)), np.arange(4, dtype=np.float16), strict=True)
    with pytest.raises(TypeError, match="complex128"):
        rr.asarray([1j])
    with pytest.raises(TypeError, match="gather in a kernel"):
        array[[0, 1]]


@pytest.mark.parametrize("name", ["bool", "int8", "float16", "bfloat16", "float64"])
def test_torch_in_torch_out(name):
    torch = pytest.importorskip("torch")
    x = torch.arange(12).reshape(3, 4).to(getattr(torch, name))
    out = torch.zeros_like(x)
    same, flipped = rr.kernel(lambda out, x: (assign(out, x) or out, x[::-1]))(out.T, x.T)
    assert same.data_ptr() == out.data_ptr()
    assert torch.equal(out, x)
    assert flipped.dtype == x.dtype
    assert torch.equal(flipped, x.T.flip(0))
    with rr.device("emulator"):
        assert torch.equal(torch.from_dlpack(rr.asarray(x)), x)


def test_torch_tensors_that_are_not_plain_memory_are_refused_by_name():
    torch = pytest.importorskip("torch")
    kernel, x = rr.kernel(increment), torch.ones(2, 2)
    cases = [
        (x.to(torch.complex64), TypeError, "complex64"),
        (x.to_sparse(), TypeError, "not a plain strided tensor"),
        (torch.conj(x * 1j).imag, TypeError, "resolve_neg"),
        (x.to("meta"), rr.DeviceError, "on meta"),
    ]
    for tensor, error, text in cases:
        with pytest.raises(error, match=f"Argument x .*(?s:.*){text}"):
            kernel(tensor)
    with pytest.raises(TypeError, match="no memory of its own"):
        torch.vmap(kernel)(x)
    with pytest.raises(ValueError, match="share memory"):
        rr.kernel(assign)(torch.ones(1).expand(2, 2), x)


def test_jax_in_jax_out_and_never_written():
    """In a process of its own, since JAX's threads make the forks of other tests unsafe."""
    if not importlib.util.find_spec("jax"):
        pytest.skip("JAX is not installed")
    source = """
import jax, pytest, rocroller as rr
from tests.runtime.kernels import assign, increment
x = jax.numpy.arange(6, dtype=jax.numpy.bfloat16).reshape(2, 3)
for run in (rr.kernel(increment), rr.kernel(increment).reference):
    y = run(x)
    assert isinstance(y, jax.Array) and y.dtype == x.dtype and (y == x + 1).all()
with pytest.raises(ValueError, match="destination is read-only"):
    rr.kernel(assign)(x, y)
with pytest.raises(TypeError, match="x is being traced by JAX"):
    jax.jit(rr.kernel(increment))(x)
with pytest.raises(TypeError, match="x has dtype int4"):
    rr.kernel(increment)(x.astype(jax.numpy.int4))
assert (jax.jit(lambda x: jax.pure_callback(rr.kernel(increment), x, x))(x) == x + 1).all()
"""
    subprocess.run([sys.executable, "-c", source], cwd=Path(__file__).parents[2], check=True)


def test_an_array_is_read_where_python_needs_its_value():
    with rr.device("emulator"):
        x = rr.asarray([0.0, 2.5])
        assert (bool(x[:1]), bool(x[1]), float(x[1]), int(x[1]), x[1].item()) == (False, True, 2.5, 2, 2.5)
        assert ((x == rr.asarray([0.0, 1.0])).tolist(), (x != 0).tolist()) == ([True, False], [False, True])
        with pytest.raises(ValueError, match="ambiguous"):
            bool(x)


def test_a_numpy_function_that_is_sought_among_ours_is_pointed_to():
    with pytest.raises(AttributeError, match=r"try `np\.exp`"):
        rr.exp  # noqa: B018
