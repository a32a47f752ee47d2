"""Calls on a GPU, with NumPy's arrays and our own. Each test runs on both stand-ins, and on a real GPU."""

import multiprocessing
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rocroller as rr
from tests.runtime.kernels import assign, count_general_calls, floats, gather, increment, linear, saxpby, staged

VIEWS = {
    "transposed": lambda x: x.T,
    "reversed": lambda x: x[::-1, ::-2],
    "offset": lambda x: x[1:, 1:-2],
    "sparse": lambda x: x[::5, :3],
    "empty": lambda x: x[:0],
    "scalar": lambda x: x[2, 3, ...],
}


def test_the_first_gpu_is_the_default(gpu):
    assert rr.asarray([1]).device == gpu


def test_numpy_in_numpy_out(gpu):
    x, w, bias = floats(33, 40, dtype=np.float16), floats(21, 40, dtype=np.float16), floats(21, dtype=np.float16)
    result = rr.kernel(linear)(x, w, bias)
    assert type(result) is np.ndarray
    assert_array_equal(result, linear(x, w, bias), strict=True)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_is_written_and_what_lies_around_it_is_not(gpu, view):
    source, whole, expected = floats(11, 37), np.full((11, 37), 99, np.float32), np.full((11, 37), 99, np.float32)
    view(expected)[...] = view(source)
    kernel = rr.kernel(assign)
    resident = rr.asarray(whole)
    kernel(view(whole), view(source))
    kernel(view(resident), view(rr.asarray(source)))
    assert_array_equal(whole, expected)
    assert_array_equal(np.asarray(resident), expected)


def test_overlapping_arguments_overlap_on_the_gpu_too(gpu):
    x = np.arange(3000, dtype=np.int32)
    rr.kernel(assign)(x[1:], x[:-1])
    assert_array_equal(x, [0, *range(2999)])


def test_a_view_with_a_huge_stride_costs_only_its_elements(gpu):
    x = np.lib.stride_tricks.as_strided(np.zeros((1 << 31) + 4, np.uint8), (3, 4), (1 << 30, 1))
    x[...] = np.arange(12).reshape(3, 4)
    assert_array_equal(rr.kernel(increment)(x), x + 1)


@pytest.mark.parametrize(
    ("dtype", "number"),
    [
        (np.float32, 1e300),
        (np.float32, 3),
        (np.float32, True),
        (np.float64, 0.1),
        (np.float16, np.float16(1.5)),
        (np.int8, np.int8(-3)),
        (np.int64, -(1 << 62)),
        (np.uint64, (1 << 64) - 5),
    ],
)
def test_numbers_arrive_as_numpy_converts_them(gpu, dtype, number):
    kernel, x = rr.kernel(lambda x, n: x + n), np.arange(3, dtype=dtype)
    with np.errstate(over="ignore"):
        expected = x + number
    for _ in ("cold", "warm"):
        assert_array_equal(np.asarray(kernel(rr.asarray(x), number)), expected, strict=True)


def test_warm_calls_follow_new_arrays_numbers_and_sizes(gpu, monkeypatch):
    kernel, general = rr.kernel(saxpby), count_general_calls(monkeypatch)
    for seed, size in enumerate([512, 512, 4096, 512]):
        x, y, out = floats(size, seed=seed), floats(size, seed=seed + 9), rr.asarray(np.zeros(size, np.float32))
        kernel(rr.asarray(x), rr.asarray(y), out, seed + 0.5, -2.0)
        assert_array_equal(np.asarray(out), (seed + 0.5) * x - 2 * y)
    assert len(general) == 1


def test_a_warm_kernel_still_sees_what_breaks_its_guards(gpu):
    kernel, x = rr.kernel(assign), np.arange(2052, dtype=np.float32)
    for destination, source in [(slice(1024), slice(1024, 2048)), (slice(1, 1025), slice(1025, 2049))] * 2 + [
        (slice(4, 1028), slice(1024)),
        (slice(0, 2048, 2), slice(1, 2048, 2)),
    ]:
        resident, expected = rr.asarray(x), x.copy()
        expected[destination] = x[source]
        kernel(resident[destination], resident[source])
        assert_array_equal(np.asarray(resident), expected)
    with pytest.raises(ValueError, match="broadcast"):
        kernel(resident[:1024], resident[1024:2044])


def test_warm_calls_take_and_give_trees(gpu, monkeypatch):
    @rr.kernel
    def split(pair, *, options):
        total = pair[0] + pair[1] * options["scale"]
        return {"total": total, "same": pair[0], "rest": [total.shape[0] * 2, options["name"]]}

    general, x = count_general_calls(monkeypatch), rr.asarray(floats(8))
    for scale, name in [(2.0, "a"), (3.0, "a"), (3.0, "b"), (4.0, "a")]:
        result = split((x, x), options={"scale": scale, "name": name})
        assert result["same"] is x
        assert result["rest"] == [16, name]
        assert_array_equal(np.asarray(result["total"]), floats(8) * (1 + scale))
    assert len(general) == 2


def test_a_warm_call_never_runs_stale_code(gpu, monkeypatch):
    factor, offsets = 2, rr.asarray(floats(4))
    kernel, x = rr.kernel(lambda x: x * factor + offsets), rr.asarray(np.ones(4, np.float32))
    general = count_general_calls(monkeypatch)
    for factor, seed in [(2, 0), (2, 1), (5, 1), (5, 2), (2, 3)]:
        offsets = rr.asarray(floats(4, seed=seed))
        assert_array_equal(np.asarray(kernel(x)), factor + floats(4, seed=seed))
    assert len(general) == 2


def test_explicit_launches_are_warm_on_any_grid(gpu, monkeypatch):
    @rr.kernel
    def mark(out):
        rr.store(out, rr.program_id(0), rr.num_programs(0))

    general = count_general_calls(monkeypatch)
    for programs in (3, 5, 0):
        out = rr.asarray(np.zeros(6, np.int32))
        mark[programs](out)
        assert np.asarray(out).tolist() == [programs] * programs + [0] * (6 - programs)
    assert len(general) == 1


def test_several_gpu_kernels_share_a_temporary(gpu):
    kernel, x = rr.kernel(staged), floats(300)
    assert len(kernel.compile(x).kernels) == 2
    for argument in (x, rr.asarray(x), rr.asarray(x)):
        assert_array_equal(np.asarray(kernel(argument)), 2 * x[::-1] + x)


def test_a_warm_product_follows_new_addresses_and_sizes(gpu, monkeypatch):
    """On sm_90 its operands are described by tensor maps."""
    kernel, general = rr.kernel(lambda a, b: a @ b.T, tile=(128, 128, 64)), count_general_calls(monkeypatch)
    wholes = [floats(300, 320, dtype=np.float16, seed=seed) for seed in range(2)]
    residents = [rr.asarray(whole) for whole in wholes]
    for part in (np.s_[:128, :128], np.s_[:128, :128], np.s_[128:256, 64:192], np.s_[:256, 128:]):
        assert_array_equal(np.asarray(kernel(*[x[part] for x in residents])), wholes[0][part] @ wholes[1][part].T)
    assert len(general) < 3


def test_a_kernel_may_use_more_than_48_kib_of_shared_memory(gpu):
    kernel = rr.kernel(lambda a, b: a @ b.T, tile=(128, 128, 112), stages=1)
    a, b = floats(128, 112, dtype=np.float16), floats(128, 112, dtype=np.float16, seed=1)
    assert kernel.compile(a, b).kernels[0].lds_bytes > 48 << 10
    assert_array_equal(kernel(a, b), a @ b.T)


def test_a_bad_index_is_raised_at_once_for_numpy_arrays(gpu):
    with pytest.raises(IndexError, match=r"kernels\.py:\d+: In kernel gather"):
        rr.kernel(gather)(floats(4), np.array([0, 4]))


def test_a_bad_index_in_a_gpus_arrays_is_raised_once_by_synchronize(gpu):
    kernel, x = rr.kernel(gather), rr.asarray(floats(4))
    for _ in ("cold", "warm"):
        result = kernel(x, rr.asarray([1, 4]))
        with pytest.raises(IndexError, match="In kernel gather"):
            rr.synchronize()
        rr.synchronize()
        assert np.asarray(result)[0] == floats(4)[1]


def test_a_failed_check_is_raised_by_the_first_call_after_it_is_reported(gpu):
    @rr.kernel
    def positive(x):
        rr.check((x > 0).all(), "x must be positive")
        return x + 1

    other, out, ones = rr.kernel(assign), rr.asarray(np.zeros(2)), rr.asarray(np.ones(2))
    other(out, rr.asarray(np.zeros(2)))
    np.asarray(positive(rr.asarray([1, -1])))
    with pytest.raises(rr.KernelAssertionError, match="x must be positive"):
        other(out, ones)
    assert not np.asarray(out).any()


def test_prints_appear_at_once_for_numpy_arrays_and_else_at_synchronize(gpu, capsys):
    @rr.kernel
    def show(x):
        rr.print("x is", x)

    show(np.array([1, 2], np.int8))
    assert capsys.readouterr().out == "x is [1 2]\n"
    for values in ([3, 4], [5, 6]):
        show(rr.asarray(values, np.int8))
    rr.synchronize()
    rr.synchronize()
    assert capsys.readouterr().out == "x is [3 4]\nx is [5 6]\n"


def test_threads_share_a_kernel(gpu):
    kernel, results = rr.kernel(lambda x, n: x + n), {}
    x = rr.asarray(np.zeros(4, np.int32))
    kernel(x, 0)

    def work(first):
        results.update({n: kernel(x, n) for n in range(first, first + 20)})

    threads = [threading.Thread(target=work, args=(first,)) for first in range(0, 80, 20)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert {n: np.asarray(result).tolist() for n, result in results.items()} == {n: [n] * 4 for n in range(80)}


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forks_child_is_told_to_spawn_and_the_parent_goes_on(gpu):
    kernel, x = rr.kernel(increment), rr.asarray([0, 1, 2])
    kernel(x)

    def child():
        for argument in (x, np.arange(3)):
            with pytest.raises(rr.DeviceError, match="spawn"):
                kernel(argument)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    assert np.asarray(kernel(x)).tolist() == [1, 2, 3]


def test_arrays_on_the_host_and_on_a_gpu_do_not_mix(gpu):
    out = np.zeros(3)
    with pytest.raises(rr.DeviceError, match=f"Argument source is on {gpu}, but Argument destination is on the CPU"):
        rr.kernel(assign)(out, rr.asarray(np.ones(3)))
    with rr.device("emulator:gfx90a"), pytest.raises(rr.DeviceError, match="asked to run on emulator:gfx90a"):
        rr.kernel(increment)(_on(gpu, np.ones(3)))
    assert not out.any()


def _on(device, array):
    with rr.device(device):
        return rr.asarray(array)


def test_a_captured_numpy_array_goes_along_at_each_call(gpu):
    weights = np.array([1.0, 2.0])
    kernel, x = rr.kernel(lambda x: x + weights), rr.asarray([10.0, 10.0])
    first = kernel(x)
    weights[0] = 7
    assert [np.asarray(first).tolist(), np.asarray(kernel(x)).tolist()] == [[11, 12], [17, 12]]


def test_the_reference_runs_on_a_gpus_arrays(gpu):
    x = rr.asarray(np.arange(6))
    rr.kernel(assign).reference(x[1:], x[:-1])
    result = rr.kernel(increment).reference(x)
    assert result.device == gpu
    assert np.asarray(result).tolist() == [1, 1, 2, 3, 4, 5]


class Foreign:
    """Knows DLPack and nothing else."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    __dlpack__ = None


def test_any_dlpack_array_is_used_in_place(gpu):
    out, x = rr.asarray(np.zeros((3, 2), rr.bfloat16)), floats(2, 3, dtype=rr.bfloat16)
    rr.kernel(assign)(Foreign(out.T), Foreign(rr.asarray(x)))
    assert_array_equal(np.asarray(out), x.T)
    assert np.from_dlpack(rr.asarray([1, 2]), device="cpu").tolist() == [1, 2]


def test_a_saved_kernel_runs_warm(gpu, tmp_path, monkeypatch):
    x = rr.asarray(floats(300))
    rr.kernel(staged).compile(x).save(tmp_path / "staged.kernel")
    loaded, general = rr.Compiled.load(tmp_path / "staged.kernel"), count_general_calls(monkeypatch)
    for _ in range(3):
        assert_array_equal(np.asarray(loaded(x)), 2 * floats(300)[::-1] + floats(300))
    assert len(general) == 1
    with pytest.raises(rr.GuardError):
        loaded(x[::2])
