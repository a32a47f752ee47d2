"""torch, CuPy and JAX on a real NVIDIA GPU. `pytest -k cuda` runs these, and every other test that needs one."""

import gc
import os

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rocroller as rr
from rocroller.ir import dtypes
from rocroller.runtime import devices
from tests.runtime.kernels import assign, count_general_calls, floats, gather, increment, linear, saxpby, staged

BUSY_CYCLES = 200_000_000  # about a tenth of a second


@pytest.fixture(autouse=True)
def _needs_a_gpu():
    try:
        devices.named("cuda:0")
    except rr.DeviceError as error:
        pytest.skip(str(error))


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("torch sees no GPU")
    return torch


def test_torch_tensors_are_used_in_place_and_results_come_from_torchs_allocator(torch):
    x, w, bias = (torch.from_numpy(floats(*shape, dtype=np.float16)).cuda() for shape in ((70, 48), (33, 48), (33,)))
    kernel, results = rr.kernel(linear), []
    for _ in ("cold", "warm", "recognised"):
        before = torch.cuda.memory_allocated()
        results.append(kernel(x, w, bias))
        assert torch.cuda.memory_allocated() > before
        assert results[-1].is_contiguous()
        torch.testing.assert_close(results[-1], torch.relu(x @ w.T + bias), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["bool", "int8", "int64", "float16", "bfloat16", "float32", "float64"])
def test_a_strided_torch_tensor_of_each_dtype(torch, name):
    source = torch.arange(60, device="cuda").reshape(6, 10).to(getattr(torch, name))
    out, expected = torch.zeros_like(source), torch.zeros_like(source)
    expected[1:5, ::2] = source.T[:4, 1:]
    rr.kernel(assign)(out[1:5, ::2], source.T[:4, 1:])
    assert torch.equal(out, expected)
    assert rr.asarray(source).dtype == dtypes.BY_NAME[name]


def test_warm_torch_calls_skip_the_general_path_and_still_check_their_tensors(torch, monkeypatch):
    kernel, general = rr.kernel(saxpby), count_general_calls(monkeypatch)
    for size in (1024, 1024, 1024, 2048, 1024):
        x, y, out = (torch.randn(size, device="cuda") for _ in range(3))
        kernel(x, y, out, 2.0, -1.0)
        torch.testing.assert_close(out, 2 * x - y)
    assert len(general) == 1
    for other in (x.double(), torch.randn(2048, device="cuda")[::2], torch.randn(1025, device="cuda")[1:], out):
        expected = (2 * other - y).float()
        kernel(other, y, out, 2.0, -1.0)
        torch.testing.assert_close(out, expected)
    with pytest.raises(ValueError, match="requires a gradient"):
        kernel(x.clone().requires_grad_(), y, out, 2.0, -1.0)
    with pytest.raises(rr.DeviceError, match="Argument x is on the CPU"):
        kernel(x.cpu(), y, out, 2.0, -1.0)


def test_launches_follow_torchs_current_stream_and_never_wait(torch):
    kernel, side, x = rr.kernel(staged), torch.cuda.Stream(), torch.zeros(4, device="cuda")
    kernel(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(BUSY_CYCLES)
        x.fill_(3)
        result = kernel(x)
        assert not side.query()
    side.synchronize()
    assert result.tolist() == [9] * 4


@pytest.mark.parametrize("is_warm", [True, False], ids=["warm", "first call"])
def test_a_graph_captures_a_call(torch, is_warm):
    @rr.kernel
    def checked(x, index):
        rr.check((x >= is_warm).all(), "too small")
        rr.print("replayed")
        return staged(x[index])

    x, index, graph = torch.ones(200, device="cuda"), torch.arange(200, device="cuda"), torch.cuda.CUDAGraph()
    if is_warm:
        checked(x, index)
    gc.collect()  # of other tests' graphs: torch breaks a capture if it destroys one meanwhile
    with torch.cuda.graph(graph):
        result = checked(x, index)
    for value in (2, 5):
        x.fill_(value)
        graph.replay()
        assert result.tolist() == [3 * value] * 200
    rr.synchronize()
    index[7] = 200
    graph.replay()
    with pytest.raises(IndexError):
        rr.synchronize()


def test_memory_of_ours_may_go_back_to_the_driver_during_a_capture(torch):
    with rr.device("cuda:0"):
        doomed = rr.kernel(lambda x, size: rr.zeros(size, x.dtype) + x[0])(rr.asarray(floats(4)), 3 << 28)
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    gc.collect()
    with torch.cuda.graph(graph):
        del doomed
        gc.collect()
        result = x + 1
    graph.replay()
    assert result.tolist() == [2] * 4


def test_a_bad_index_in_torch_tensors_leaves_the_gpu_usable(torch):
    x = torch.arange(4.0, device="cuda")
    rr.kernel(gather)(x, torch.tensor([1 << 40, -5], device="cuda"))
    with pytest.raises(IndexError):
        rr.synchronize()
    assert (x + 1).sum().item() == 10


def test_our_arrays_and_torchs_share_memory_across_streams(torch):
    ours = rr.asarray(np.zeros(4, np.float32))
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(BUSY_CYCLES)
        rr.kernel(assign)(ours, torch.full((4,), 3.0, device="cuda"))
    assert np.asarray(ours).tolist() == [3] * 4
    shared = torch.from_dlpack(ours)
    shared += 1
    assert rr.asarray(shared)._view.address == shared.data_ptr()
    assert np.asarray(ours).tolist() == [4] * 4


def test_cupy_arrays_stay_cupys_on_its_stream(monkeypatch):
    cupy = pytest.importorskip("cupy")
    kernel, general = rr.kernel(increment), count_general_calls(monkeypatch)
    with cupy.cuda.Stream(non_blocking=True):
        for value in range(3):
            x = cupy.full((1 << 12, 1 << 12), value, cupy.float32).cumsum(0)[::-1][:2, :8]
            result = kernel(x)
            assert isinstance(result, cupy.ndarray)
            assert_array_equal(result.get(), x.get() + 1)
    assert len(general) == 1


def test_jax_arrays_stay_jaxs_and_are_never_written():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    x = jax.numpy.arange(12, dtype=jax.numpy.bfloat16).reshape(3, 4) * 2
    result = rr.kernel(increment)(x)
    assert isinstance(result, jax.Array)
    assert (result.dtype, result.devices()) == (x.dtype, x.devices())
    assert_array_equal(np.asarray(result * 2), np.asarray((x + 1) * 2))
    with pytest.raises(ValueError, match="destination is read-only"):
        rr.kernel(assign)(x, result)


def test_a_call_works_after_memory_ran_out():
    with rr.device("cuda:0"):
        x = rr.asarray(np.ones(4, np.float32))
        with pytest.raises(rr.DeviceError, match="out of memory"):
            rr.kernel(lambda x, size: rr.zeros(size, x.dtype) + x[0])(x, 1 << 37)
        assert np.asarray(rr.kernel(increment)(x)).tolist() == [2] * 4


def test_edited_ptx_runs():
    x = np.float32([0.5, 1.5])
    with rr.device("cuda:0"):
        compiled = rr.kernel(lambda x: np.floor(x)).compile(x)
        assert compiled.with_code_object(compiled.code_object.replace(b".rmi.", b".rpi."))(x).tolist() == [1, 2]
