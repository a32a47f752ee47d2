"""After a failure or an interruption the next call works, and nothing leaks."""

import ctypes
import gc
import itertools
import os
import sys
from traceback import walk_stack

import numpy as np
import pytest

import rocroller as rr
from rocroller.runtime import dlpack, memory
from tests.runtime.kernels import assign, floats, gather, increment, staged
from tests.runtime.standins.amd import AmdBoard
from tests.runtime.standins.board import LAUNCH_FAILURE

PACKAGE = os.path.dirname(rr.__file__)
SWALLOWING = {"Block.__init__", "Block.__del__", "Board._answer"}  # Python or ctypes would only print an exception


@pytest.mark.parametrize("step", ["load", "get_function", "allocate_host", "allocate", "upload", "launch", "download"])
def test_a_call_works_after_one_that_the_driver_failed(board, step):
    kernel = rr.kernel(gather)
    board.failures[step] = LAUNCH_FAILURE
    with pytest.raises(rr.DeviceError):
        kernel(np.arange(4.0), np.array([3]))
    board.failures.clear()
    assert kernel(np.arange(4.0), np.array([3])).tolist() == [3]


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_call_works_after_memory_ran_out(board, is_warm):
    kernel, x = rr.kernel(lambda x, n: rr.zeros(n, x.dtype) + x[0]), rr.asarray([7])
    if is_warm:
        kernel(x, 64)
    with pytest.raises(rr.DeviceError, match=r"test_recovery\.py:\d+: .*out of memory"):
        kernel(x, board.capacity // 8)
    assert np.asarray(kernel(x, 64)).tolist() == [7] * 64


def test_a_call_works_after_the_emulators_memory_ran_out():
    kernel = rr.kernel(lambda x, n: rr.zeros((n, n), x.dtype) + x[0])
    with rr.device("emulator"):
        with pytest.raises(MemoryError):
            kernel(np.array([7]), 1 << 28)
        assert kernel(np.array([7]), 2).tolist() == [[7, 7], [7, 7]]


def test_our_failures_are_not_left_for_other_users_of_hip_to_find(plug_in):
    board = plug_in(AmdBoard, capacity=3 << 20)
    for size in (2 << 20, 3 << 19):  # the second fits once the first is given back
        rr.asarray(np.zeros(size, np.uint8))
    assert board.last_error == 0
    board.failures["launch"] = LAUNCH_FAILURE
    with pytest.raises(rr.DeviceError):
        rr.kernel(increment)(floats(4))
    assert board.last_error == 0


def _interrupted(call, count):
    """Whether the call was still running at the start of our function of this number, where Ctrl-C then arrives."""
    numbers = itertools.count()

    def watch(frame, event, argument):
        if not frame.f_code.co_filename.startswith(PACKAGE) or frame.f_code.co_qualname in SWALLOWING:
            return
        if (
            frame.f_code.co_name != "<genexpr>"
            and next(numbers) >= count
            and SWALLOWING.isdisjoint(each.f_code.co_qualname for each, _ in walk_stack(frame))
        ):
            raise KeyboardInterrupt

    previous = sys.gettrace()
    sys.settrace(watch)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


def test_a_call_works_after_ctrl_c_at_any_stage_of_the_last(tmp_path, monkeypatch):
    def row_sums(x):
        out = rr.empty(x.shape[0], x.dtype)
        for m in rr.grid(x.shape[0], 4):
            total = rr.zeros(m, x.dtype)
            for k in rr.tiles(x.shape[1], 4):
                total += x[m, k].sum(1)
            out[m] = total
        return out

    x = floats(5, 6)
    with rr.device("emulator"):
        rr.kernel(row_sums)(x)  # so that no import is cut short, which is Python's to mend
        for trial in itertools.count():
            monkeypatch.setenv("ROCROLLER_CACHE_DIR", str(tmp_path / str(trial)))
            kernel = rr.kernel(row_sums)
            was_cut_short = _interrupted(lambda: kernel(x), int(20 * 1.3**trial))  # noqa: B023
            assert gc.isenabled()
            assert kernel(x).tolist() == x.sum(1).tolist()
            if not was_cut_short:
                break
    assert trial > 20


def test_a_warm_call_works_after_ctrl_c_in_any_of_its_functions(board):
    kernel, x = rr.kernel(staged), rr.asarray(np.arange(3.0))
    kernel(x)
    for count in itertools.takewhile(lambda count: _interrupted(lambda: kernel(x), count), itertools.count()):
        assert np.asarray(kernel(x)).tolist() == [4, 3, 2], count


def test_100_000_launches_leak_no_memory_and_no_handle(board, monkeypatch):
    kernel, x = rr.kernel(staged), rr.asarray(floats(64))
    kernel(x), kernel(x), rr.synchronize()
    launches = itertools.count()
    monkeypatch.setattr(board, "launch", lambda *_: next(launches) * 0)

    def held():
        board.calls.clear()
        gc.collect()
        return (len(board.allocations), len(board.objects), len(os.listdir("/proc/self/fd"))), sys.getallocatedblocks()

    handles, blocks = held()
    for _ in range(50_000):
        kernel(x)
    handles_after, blocks_after = held()
    assert (next(launches), handles_after) == (100_000, handles)
    assert blocks_after < blocks + 1000


class Lender:
    """Another library's array, which tells when its allocator would reuse the memory."""

    def __init__(self, values):
        self.array = rr.asarray(values)
        self.__dlpack_device__ = self.array.__dlpack_device__

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


def test_calls_that_copy_or_borrow_leak_nothing(board):
    kernel, lender = rr.kernel(increment), Lender(floats(4))

    def held():
        for _ in range(10):
            kernel(floats(4)), kernel(lender), kernel(rr.asarray(lender))
        rr.synchronize()
        return len(board.allocations), len(board.objects)

    assert held() == held()


def test_borrowed_memory_is_kept_until_our_kernels_are_done(board):
    out, borrowed = rr.asarray(np.zeros(4)), rr.asarray(Lender(np.arange(4.0)))
    rr.kernel(assign)(out, borrowed)
    board.calls.clear()
    del borrowed
    assert "free" not in board.calls
    rr.synchronize()
    assert "free" in board.calls
    assert np.asarray(out).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("kind", ["shared", "beyond the pool's limit", "borrowed"])
def test_an_array_that_dies_during_a_capture_leaves_the_graph_whole(board, monkeypatch, kind):
    x = rr.asarray(Lender(floats(4)) if kind == "borrowed" else floats(4))
    if kind == "shared":
        x.__dlpack__()
    elif kind != "borrowed":
        monkeypatch.setattr(memory, "_MOST_IDLE_BYTES", 0)
    board.graphs[0x7000], board.blocking_streams = [], {0x7000}
    del x
    assert (board.spoils_graphs, board.graphs.pop(0x7000), board.thread.capture_mode) == ([], [], 0)
    rr.synchronize()
    assert not board.allocations


def test_calls_leave_a_graph_whole_that_is_captured_on_another_stream(board):
    kernel, lender = rr.kernel(increment), Lender(floats(4))
    kernel(lender)
    board.graphs[0x7000] = []
    result = kernel(lender)  # allocates, and asks whether the last call is done
    del board.graphs[0x7000]
    assert np.asarray(result).tolist() == (floats(4) + 1).tolist()


def test_a_capsule_says_when_it_is_a_copy_and_has_no_pointer_when_empty(gpu):
    def opened(array, **options):
        capsule = array.__dlpack__(max_version=(1, 0), **options)
        address = dlpack._capsule_pointer(capsule, b"dltensor_versioned")
        flags, data = (ctypes.c_uint64 * 2).from_address(address + 24)  # as dlpack.h lays them out
        return flags, bool(data)

    x = rr.asarray([1, 2])
    assert [opened(x), opened(x, copy=True), opened(x, dl_device=(1, 0))] == [(0, True), (2, True), (2, True)]
    assert opened(x[:0]) == (0, False)
    assert np.from_dlpack(x[:0], device="cpu").shape == (0,)


def test_a_capsule_of_8_bit_floats_has_a_version_that_knows_them(gpu):
    capsule = rr.asarray(np.ones(2, rr.float8_e4m3fn)).__dlpack__(max_version=(1, 3))
    assert tuple((ctypes.c_uint32 * 2).from_address(dlpack._capsule_pointer(capsule, b"dltensor_versioned"))) >= (1, 1)


def test_a_misaligned_array_is_read_and_written(device):
    def double(x):
        x *= 2
        return x, x.sum()

    for run in (rr.kernel(double), rr.kernel(double).reference):
        records = np.array([(9, 1.5), (9, 2.5)], [("tag", "u1"), ("value", "f4")])
        same, total = run(values := records["value"])
        assert same is values
        assert (records.tolist(), total) == ([(9, 3), (9, 5)], 8)
