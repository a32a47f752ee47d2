"""What we ask of the drivers, and what we make of their answers, through the vendors' own bindings."""

import os
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rocroller as rr
from rocroller.runtime import devices, hip
from tests.runtime.kernels import assign, floats, gather, increment
from tests.runtime.standins.amd import AmdBoard
from tests.runtime.standins.board import LAUNCH_FAILURE
from tests.runtime.standins.fixtures import BOARDS
from tests.runtime.standins.nvidia import NvidiaBoard
from tests.runtime.test_gpu import Foreign


def test_a_warm_call_is_one_driver_call_and_never_waits(board):
    kernel, x, index = rr.kernel(gather), rr.asarray(floats(8)), rr.asarray([1, 2])
    kernel(x, index)
    board.calls.clear()
    kernel(x, index)
    assert board.calls == ["launch"]


@pytest.mark.parametrize(
    "step", ["load", "get_function", "allocate", "upload", "fill", "launch", "download", "wait_for_stream"]
)
def test_each_failure_of_the_driver_is_raised_by_name(board, step):
    board.failures[step] = LAUNCH_FAILURE
    with pytest.raises(rr.DeviceError, match=r"test_drivers\.py:\d+: .* failed on \w+:0: (?i:\w+launch_?fail)"):
        rr.kernel(gather)(floats(4), np.array([0]))


def test_a_warm_launch_that_fails_is_raised(board):
    kernel, x = rr.kernel(increment), rr.asarray(floats(4))
    kernel(x)
    board.failures["launch"] = LAUNCH_FAILURE
    with pytest.raises(rr.DeviceError, match="Launching"):
        kernel(x)


def test_idle_memory_is_given_back_before_we_run_out(board):
    board.capacity = 3 << 20
    for size in (1 << 20, 3 << 19, 2 << 20):
        rr.asarray(np.zeros(size, np.uint8))
    with pytest.raises(rr.DeviceError, match="out of memory"):
        rr.asarray(np.zeros(4 << 20, np.uint8))


@pytest.mark.parametrize("kind", BOARDS.values(), ids=BOARDS)
def test_a_kernel_runs_on_its_arrays_gpu_and_leaves_the_current_one_alone(plug_in, kind):
    board, kernel = plug_in(kind, count=2), rr.kernel(increment)
    first = rr.asarray([1])
    with rr.device(f"{board.vendor}:1"):
        second = rr.asarray([2])
    results = [kernel(x) for x in (first, second, second, first)]
    assert [np.asarray(each).item() for each in results] == [2, 3, 3, 2]
    assert [device for device, _ in board.launches] == [0, 1, 1, 0]
    assert board.device == 0
    with pytest.raises(rr.DeviceError, match=r"destination is on \w+:0, but Argument source is on \w+:1"):
        rr.kernel(assign)(first, second)
    with pytest.raises(rr.DeviceError, match="sees 2 GPUs"), rr.device(f"{board.vendor}:2"):
        pass


def test_a_new_thread_is_given_the_context(plug_in):
    plug_in(NvidiaBoard)
    kernel, x, results = rr.kernel(increment), rr.asarray([1]), []
    kernel(x)
    thread = threading.Thread(target=lambda: results.append(kernel(x)))
    thread.start()
    thread.join()
    assert np.asarray(results[0]).item() == 2


def test_another_frameworks_stream_waits_for_our_work(board):
    stream, result = 0x7000, rr.kernel(increment)(rr.asarray([1, 2]))
    result.__dlpack__(stream=stream)
    board.wait_for_stream(stream)
    assert board.span(result._view.address, 16).view(np.int64).tolist() == [2, 3]


@pytest.mark.parametrize("architecture", devices.AMD_ARCHITECTURES)
def test_code_is_compiled_for_the_amd_gpu_at_hand(plug_in, architecture):
    plug_in(AmdBoard).architecture = architecture
    assert_array_equal(rr.kernel(increment)(floats(5)), floats(5) + 1)
    other = rr.kernel(increment).compile(floats(5), target="gfx90a" if architecture != "gfx90a" else "gfx942")
    with pytest.raises(rr.DeviceError, match="which hip:0 cannot run"):
        other(rr.asarray(floats(5)))


@pytest.mark.parametrize(("capability", "target"), [((8, 6), "sm_80"), ((9, 0), "sm_90"), ((12, 0), "sm_80")])
def test_code_is_compiled_for_the_nvidia_gpu_at_hand(plug_in, capability, target):
    plug_in(NvidiaBoard).capability = capability
    assert rr.kernel(increment).compile(floats(5)).target == target


@pytest.mark.parametrize(
    ("kind", "field", "value", "named"),
    [(AmdBoard, "architecture", "gfx1100", "gfx1100"), (NvidiaBoard, "capability", (7, 5), "sm_75")],
)
def test_an_unsupported_gpu_is_named_once_and_the_emulator_runs(plug_in, caplog, kind, field, value, named):
    setattr(plug_in(kind), field, value)
    for _ in range(2):
        assert rr.asarray([1]).device == "emulator:gfx942"
    (notice,) = caplog.messages
    assert named in notice


def test_tensor_maps_are_encoded_once_and_listed_for_a_foreign_runtime(plug_in):
    board, a = plug_in(NvidiaBoard), rr.asarray(floats(128, 256, dtype=np.float16))
    compiled = rr.kernel(lambda a: a[:, 64:] @ a[:, 64:].T, tile=(128, 128, 64)).compile(a)
    compiled(a)
    assert "encode_tensor_map" in board.calls
    board.calls.clear()
    compiled(a)
    assert board.calls == ["launch"]
    first = compiled.launches(a)[0].args[0]
    assert (first.buffer, first.offset, first.extents[1], first.strides) == (a, 128, 128, (512,))


def test_the_drivers_complaint_about_ptx_is_shown(plug_in):
    plug_in(NvidiaBoard)
    compiled = rr.kernel(increment).compile(floats(5))
    with pytest.raises(rr.DeviceError, match=r"INVALID_PTX.*\n(?s:.*)ptxas fatal"):
        compiled.with_code_object(compiled.code_object + b"rubbish")(floats(5))


def test_opening_hip_leaves_the_environment_as_it_was(plug_in, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", "/nowhere")
    plug_in(AmdBoard)
    assert rr.asarray([1]).device == "hip:0"
    assert os.environ["ROCM_PATH"] == "/nowhere"


def test_a_dlpack_array_is_refused_where_a_second_copy_of_hip_may_own_it(plug_in, monkeypatch):
    plug_in(AmdBoard)
    x = Foreign(rr.asarray([1]))
    monkeypatch.setattr(hip, "_loaded_runtimes", lambda: {"/jax/libamdhip64.so", "/rocm/libamdhip64.so"})
    with pytest.raises(rr.DeviceError, match="two copies of HIP"):
        rr.kernel(increment)(x)


_UNUSUAL_MEMORY = {"host": (1, 0), "managed": (3, 0), "fine-grained": (2, 1), "uncached": (2, 3)}


def _updated_in(board, memory, dtype):
    total = rr.asarray(np.zeros(2, dtype))
    board.unusual_memory[total._view.address] = _UNUSUAL_MEMORY[memory]
    return total[1:]


def _accumulator(atomic):
    def accumulate(total, x):
        for i in rr.grid(x.shape[0], 4):
            atomic(total, i.index * 0, x[i])

    return rr.kernel(accumulate)


@pytest.mark.parametrize(("atomic", "dtype"), [(rr.atomic_add, np.float32), (rr.atomic_max, np.int32)])
def test_atomics_that_a_gfx90a_would_lose_are_refused(plug_in, tmp_path, atomic, dtype):
    board = plug_in(AmdBoard)
    board.architecture = "gfx90a"
    kernel, x = _accumulator(atomic), rr.asarray(np.array([0, 0, 5], dtype))
    ordinary = rr.asarray(np.zeros(2, dtype))[1:]
    kernel.compile(ordinary, x).save(tmp_path / "saved")
    for call in (kernel, rr.Compiled.load(tmp_path / "saved")):
        for memory in _UNUSUAL_MEMORY:  # cold at first, and then warm
            board.launches.clear()
            with pytest.raises(rr.DeviceError, match=r"total.* is in managed, host or fine-grained memory"):
                call(_updated_in(board, memory, dtype), x)
            assert not board.launches
            call(ordinary, x)
    assert np.asarray(ordinary).tolist() == [40 if atomic is rr.atomic_add else 5]


@pytest.mark.parametrize(("architecture", "dtype"), [("gfx90a", np.int32), ("gfx942", np.float32)])
def test_atomics_that_work_in_managed_memory_are_allowed(plug_in, architecture, dtype):
    board = plug_in(AmdBoard)
    board.architecture = architecture
    total = _updated_in(board, "managed", dtype)
    _accumulator(rr.atomic_add)(total, rr.asarray(np.arange(4, dtype=dtype)))
    assert np.asarray(total).tolist() == [6]
