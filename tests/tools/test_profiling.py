"""`rr.profile` on our own kernels."""

import re
import tracemalloc

import numpy as np
import pytest

import rocroller as rr
from tests.emulator.foreign import TARGETS

product = rr.kernel(lambda a, b: a @ b.T)
scaled = rr.kernel(lambda x, factor=2: x * factor)


def figures(report):
    return report.cycles, report.matrix_utilization, report.bank_conflicts, report.traffic, report.stalls


@pytest.mark.parametrize("target, flops_per_cycle", [("gfx90a", 110 * 1024), ("gfx942", 304 * 2048), ("gfx950", 2**20)])
def test_a_product_takes_its_matrix_units_time_at_the_data_sheets_rate(target, flops_per_cycle):
    m, n, k = 16384, 16384, 512
    report = rr.profile(product, rr.spec((m, k), rr.float16), rr.spec((n, k), rr.float16), target=target)
    (launch,) = report.launches
    least = 2 * m * n * k / flops_per_cycle
    assert 1 <= report.cycles * launch.utilization["matrix units"] / least * (1 + 1e-9) < 1.1
    assert launch.utilization["matrix units"] - 0.02 < report.matrix_utilization <= 1
    assert report.traffic.memory == 2 * (m * k + n * k + m * n)
    assert f"on {target}" in str(report)


def test_arrays_specs_and_a_compiled_kernel_give_one_profile():
    a, b = np.random.default_rng(0).normal(size=(2, 512, 256)).astype(np.float16)
    spec = rr.spec(a.shape, a.dtype)
    expected = figures(rr.profile(product, spec, spec))
    assert figures(rr.profile(product, a, b, target="gfx942")) == expected
    assert figures(rr.profile(product, a, spec)) == expected
    assert figures(rr.profile(product.compile(a, b, target="gfx942"), a, b)) == expected
    with rr.device("emulator:gfx942"):
        assert figures(rr.profile(product, rr.asarray(a), rr.asarray(b))) == expected


def test_occupancy_is_what_the_compiler_reports():
    compiled = product.compile(*(args := [rr.spec((4096, 256), rr.float16)] * 2), target="gfx950")
    assert rr.profile(compiled, *args).occupancy.waves_per_simd == compiled.kernels[0].occupancy


def test_results_are_not_allocated():
    column, row = np.ones((1 << 14, 1), np.float32), np.ones((1, 1 << 14), np.float32)
    compiled = rr.kernel(lambda x, y: x + y).compile(column, row, target="gfx942")
    tracemalloc.start()
    report = rr.profile(compiled, column, row)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert report.traffic.memory == pytest.approx(1 << 30, rel=0.001)
    assert peak < 1 << 27


def test_arguments_are_not_changed():
    @rr.kernel
    def double(x):
        x *= 2

    x = np.arange(5000, dtype=np.float32)
    assert rr.profile(double, x).traffic.memory == pytest.approx(2 * x.nbytes, abs=128)
    np.testing.assert_array_equal(x, np.arange(5000))


def test_strides_show_in_the_bytes_moved():
    x = np.ones((1 << 16, 16), np.float32)
    dense, sparse = (rr.profile(scaled, view, factor=3).traffic.memory for view in (x[:, 0].copy(), x[:, 0]))
    assert (dense, sparse) == ((4 + 4) << 16, (64 + 4) << 16)


def test_an_explicit_launch_is_profiled_on_its_grid():
    @rr.kernel
    def copy(x, out, block):
        i = rr.program_id(0) * block + rr.arange(block)
        rr.store(out, i, rr.load(x, i))

    x = rr.spec(1 << 20, rr.float32)
    assert rr.profile(copy[100], x, x, 1024).traffic.memory == 100 * 1024 * 8


def test_the_launches_of_a_call_add_up():
    report = rr.profile(rr.kernel(lambda x: x - x.mean()), rr.spec(1 << 24, rr.float32))
    assert len(report.launches) > 1
    assert report.cycles == sum(launch.cycles for launch in report.launches)
    assert report.traffic.memory == pytest.approx(3 * 4 << 24, rel=0.01)
    assert str(report).count("Modelled cycles") == report.html().count("<section>") == len(report.launches)


def test_an_empty_call_launches_nothing():
    assert rr.profile(scaled, np.zeros(0, np.float32)).cycles == 0


@rr.kernel
def repeated_sums(x, counts):
    """The second kernel's trip count is a result of the first."""
    counts += 1
    trips = counts.cumsum()
    out = rr.empty(x.shape, x.dtype)
    for m in rr.grid(x.shape[0], 256):
        total = rr.zeros(m, x.dtype)
        for _ in rr.range(trips[-1]):
            total[...] = total * 0.5 + x[m]
        out[m] = total
    return out


def most_executions(report):
    return max(each.executions for each in report.launches[-1].instructions)


def test_a_path_that_depends_on_an_earlier_launch_is_followed_if_the_arrays_are_real():
    x, counts = np.ones(1024, np.float32), np.full(10, 99, np.int32)
    short, long = rr.profile(repeated_sums, x, counts), rr.profile(repeated_sums, x, 2 * counts + 1)
    assert most_executions(long) == 2 * most_executions(short) >= 200
    assert "read as zeros" not in str(short)
    assert (counts == 99).all()

    guessed = rr.profile(repeated_sums, x, rr.spec(10, rr.int32))
    assert most_executions(guessed) == 1
    assert "read as zeros" in str(guessed)


@pytest.mark.parametrize("target", TARGETS)
def test_the_table_names_the_python_line_that_stalls(target):
    @rr.kernel
    def increment(x):
        return x + 1

    report = rr.profile(increment, rr.spec(1 << 22, rr.float32), target=target)
    line = increment.function.__code__.co_firstlineno + 2
    assert re.search(rf"Longest stalls .*\(test_profiling.py:{line}\): s_waitcnt vmcnt", str(report))


def test_mistakes_are_named():
    x = rr.spec(100, rr.float32)
    with pytest.raises(TypeError, match="takes a kernel, not a function"):
        rr.profile(lambda x: x, x)
    with pytest.raises(rr.TargetError, match="no cycle model of sm_90"):
        rr.profile(scaled, x, target="sm_90")
    with pytest.raises(rr.TargetError, match="gfx1"):
        rr.profile(scaled, x, target="gfx1")
    with pytest.raises(rr.TargetError, match="compiled for gfx950, not gfx942"):
        rr.profile(scaled.compile(x, target="gfx950"), x, target="gfx942")
    with pytest.raises(rr.GuardError):
        rr.profile(scaled.compile(x, target="gfx950"), rr.spec(100, rr.float16))


def test_a_launch_of_long_and_short_workgroups_is_given_the_work_that_it_has():
    """A quarter are short, but three of the eight that are traced in full."""
    a = rr.spec((8192, 8192), rr.float16)
    launch = rr.profile(rr.kernel(lambda a, b: a @ b.T, tile=(256, 256, 64)), a, a, target="gfx942").launches[0]
    assert launch.workgroups == 4 * 304
    least = 2 * 8192**3 / (304 * 2048)
    assert launch.utilization["matrix units"] * launch.cycles == pytest.approx(least, rel=0.02)
