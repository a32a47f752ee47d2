"""What a call takes, when it compiles, and what it refuses."""

import gc
import itertools
import re
import warnings
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rocroller as rr
from rocroller.compiler import lowering, targets
from rocroller.passes import pipeline
from tests.runtime.kernels import assign, floats, gather, increment, linear, saxpby


@pytest.fixture
def compiles(monkeypatch):
    """A list that grows with each compile."""
    requests, lower = [], lowering.lower
    monkeypatch.setattr(lowering, "lower", lambda request: requests.append(request) or lower(request))
    return requests


def test_new_sizes_and_numbers_compile_nothing(device, compiles):
    kernel = rr.kernel(saxpby)
    for size, alpha in [(1001, 2.0), (7, -0.5), (5003, 0.0), (1, 3.0)]:
        x, y, out = floats(size), floats(size, seed=1), np.empty(size, np.float32)
        kernel(x, y, out, alpha, 3.0)
        assert_array_equal(out, alpha * x + 3 * y)
        compiled_by_now = len(compiles)
        kernel(x, y, out, alpha + 1, 5.0)
        assert len(compiles) == compiled_by_now
    assert len({id(request.traced) for request in compiles}) == 1


def test_keywords_and_positions_share_their_code(compiles):
    kernel, x, out = rr.kernel(saxpby), floats(5), np.empty(5, np.float32)
    kernel(x, x, out, 1.0, 2.0)
    kernel(x, beta=3.0, alpha=1.0, out=out, y=x)
    assert_array_equal(out, 4 * x)
    assert len(compiles) == 1
    with pytest.raises(TypeError, match="multiple values for argument 'x'"):
        kernel(x, x, out, 1.0, 2.0, x=x)


@pytest.mark.parametrize("numbers", list(itertools.permutations([1, 1.0, True])), ids=repr)
def test_one_and_one_point_zero_and_true_differ(numbers):
    kernel, x = rr.kernel(lambda x, held: x + held[0]), np.array([127, -1], np.int8)
    for number in numbers:
        assert_array_equal(kernel(x, (number,)), x + number, strict=True)


def test_functions_dtypes_strings_and_none_are_constants(compiles):
    @rr.kernel
    def apply(x, function, dtype, mode, bias):
        y = function(x).astype(dtype)
        return (-y if mode == "negate" else y) + (0 if bias is None else bias)

    x = floats(6)
    for scale in (2, 2, 3):
        assert_array_equal(apply(x, lambda v, scale=scale: v * scale, np.int32, "negate", None), -x * scale)
    assert len(compiles) == 2
    assert_array_equal(apply(x, np.abs, np.float64, "", x), np.abs(x).astype(np.float64) + x, strict=True)


def test_a_kernel_is_a_method_and_calls_other_kernels():
    inner = rr.kernel(increment)

    class Layer:
        scale = 3

        @rr.kernel
        def apply(self, x):
            return inner(x) * self.scale

    assert Layer().apply(np.arange(3)).tolist() == [3, 6, 9]


def test_a_call_keeps_none_of_its_arrays():
    gc.disable()
    try:
        kernel, x = rr.kernel(increment), rr.asarray(floats(5))
        references = weakref.ref(x), weakref.ref(kernel(x))
        del x
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_a_kernel_that_keeps_recompiling_warns_once_naming_the_line():
    @rr.kernel
    def scale(x, n):
        factor = int(n)
        return x * factor

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for n in range(12):
            assert scale(np.ones(2), n).tolist() == [n, n]
    (warning,) = caught
    assert (warning.filename, warning.lineno) == (__file__, scale.function.__code__.co_firstlineno + 2)
    assert "compiled 8 times" in str(warning.message)


def test_a_kernel_that_does_not_fit_is_tried_with_smaller_tiles(monkeypatch):
    backend, attempts = targets.backend_of(targets.named("gfx942")), []
    compile_program = backend.compile_program

    def fits_the_second_time(*args):
        attempts.append(compile_program(*args))
        if len(attempts) == 1:
            raise rr.ResourceError("too large")
        return attempts[-1]

    monkeypatch.setattr(backend, "compile_program", fits_the_second_time)
    args = rr.spec((4096, 4096), np.float16), rr.spec((4096, 4096), np.float16), rr.spec(4096, np.float16)
    compiled = rr.kernel(linear).compile(*args, target="gfx942")
    assert compiled.code_object == attempts[1].code_object != attempts[0].code_object
    assert "did not fit gfx942" in compiled.explain()
    assert compiled.ir(after=pipeline.PIPELINE[-1].__name__) == compiled.ir()


def _read_only(array):
    array.flags.writeable = False
    return array


def _too_large_a_tile(out):
    a = np.ones((2048, 2048), np.float32)
    rr.kernel(lambda out, a: (assign(out, 1), a @ a), tile=(2048, 2048, 256))(out, a)


def _on_device(name):
    with rr.device(name):
        pass


def _write_both(first, second):
    first[...] = second[...] = 1


REFUSALS = {
    "shapes": (lambda out: rr.kernel(saxpby)(floats(4), floats(3), out, 1, 1), ValueError, "broadcast"),
    "dtype": (lambda out: rr.kernel(assign)(out, np.ones(4, complex)), TypeError, "source has dtype complex128"),
    "objects": (lambda out: rr.kernel(assign)(out, np.ones(4, object)), TypeError, "source has dtype object"),
    "complex number": (lambda out: rr.kernel(assign)(out, 1j), TypeError, "source has dtype complex128"),
    "byte order": (lambda out: rr.kernel(assign)(out, np.ones(4, ">f4")), TypeError, "byte order"),
    "masked": (lambda out: rr.kernel(assign)(out, np.ma.ones(4)), TypeError, "masked"),
    "misaligned": (lambda out: rr.kernel(assign)(*[np.ones(17, "u1")[1:].view("f")] * 2), ValueError, "misaligned"),
    "function": (lambda out: rr.kernel(lambda o: assign(o, np.unique(o)))(out), rr.TraceError, "unique"),
    "read-only": (lambda out: rr.kernel(_write_both)(out, _read_only(np.ones(4))), ValueError, "second is read-only"),
    "shared elements": (
        lambda out: rr.kernel(_write_both)(out, np.lib.stride_tricks.as_strided(np.ones(4), (3, 2), (8, 8))),
        ValueError,
        "second has elements that share memory",
    ),
    "spec": (lambda out: rr.kernel(assign)(out, rr.spec(4, "f")), TypeError, "source is an rr.spec"),
    "spec's shape": (lambda out: rr.spec((2, -1), "f"), ValueError, "negative"),
    "spec's dtype": (lambda out: rr.spec(2, "nonsense"), TypeError, "nonsense"),
    "target": (lambda out: rr.kernel(increment).compile(out, target="gfx1100"), rr.TargetError, "gfx942.*sm_90"),
    "tile": (_too_large_a_tile, rr.ResourceError, "smaller tile"),
    "option": (lambda out: rr.kernel(increment, tiles=4), TypeError, "no option 'tiles'"),
    "option's value": (lambda out: rr.kernel(increment).configure(stages=0), ValueError, "stages"),
    "no function": (lambda out: rr.kernel(128), TypeError, "takes a function"),
    "grid": (lambda out: rr.kernel(assign)[1, 1, 1, 1](out, 1), ValueError, "one to three"),
    "grid's type": (lambda out: rr.kernel(assign)[2.5](out, 1), TypeError, "A grid is an int"),
    "device's name": (lambda out: _on_device("tpu:0"), rr.DeviceError, "No device is named 'tpu:0'"),
    "absent AMD GPU": (lambda out: _on_device("hip:63"), rr.DeviceError, "hip:63 is not available"),
    "absent NVIDIA GPU": (lambda out: _on_device("cuda:63"), rr.DeviceError, "cuda:63 is not available"),
}


@pytest.mark.parametrize(("attempt", "error", "text"), REFUSALS.values(), ids=REFUSALS)
def test_bad_input_is_refused_at_the_users_line_and_changes_nothing(attempt, error, text):
    out = np.full(4, 7, np.float32)
    with pytest.raises(error, match=text) as caught:
        attempt(out)
    assert re.match(r".*/tests/\w+/\w+\.py:\d+: ", str(caught.value))
    assert out.tolist() == [7] * 4


def test_the_environment_names_a_device_and_the_context_manager_overrides_it(monkeypatch):
    monkeypatch.setenv("ROCROLLER_DEVICE", "emulator:gfx90a")
    assert rr.kernel(increment).compile(floats(2)).target == "gfx90a"
    with rr.device("emulator:gfx950"):
        assert rr.asarray([1]).device == "emulator:gfx950"
    monkeypatch.setenv("ROCROLLER_DEVICE", "gfx90a")
    with pytest.raises(rr.DeviceError, match="ROCROLLER_DEVICE is set to 'gfx90a'"):
        rr.kernel(increment)(floats(2))


def test_a_bad_index_is_raised_at_once_for_numpy_and_later_for_device_arrays(device):
    kernel, x, index = rr.kernel(gather), floats(4), np.array([1, -5])
    with pytest.raises(IndexError, match=r"kernels\.py:\d+: In kernel gather"):
        kernel(x, index)
    result = kernel(rr.asarray(x), rr.asarray(index))
    with pytest.raises(IndexError, match="In kernel gather"):
        rr.synchronize()
    assert np.asarray(result)[0] == x[1]


def test_a_kernels_other_writes_stand_when_a_check_fails(device):
    @rr.kernel
    def fill(out, limit):
        for i in rr.grid(out.shape[0], 4):
            out[i] = 1
            rr.check(i.start < limit, "past the limit")

    out = np.zeros(12, np.int32)
    with pytest.raises(rr.KernelAssertionError, match="past the limit"):
        fill(out, 8)
    assert out.all()


def test_a_log_that_overflows_says_so(device, capsys):
    @rr.kernel
    def chatter(x):
        for i in rr.grid(x.shape[0], 1024):
            rr.print(x[i])

    chatter(np.ones(100 << 10, np.int32))
    printed = capsys.readouterr()
    assert set(printed.out.splitlines()) == {str(np.ones(1024, np.int32))}
    assert "printed more than its log holds" in printed.err
