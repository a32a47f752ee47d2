"""Stream-K: the split of the work, and whole kernels in every form."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rocroller as rr
from rocroller.ir.loop_costs import EVEN, QUARTERS
from rocroller.passes.grids import by_chiplet
from rocroller.passes.stream_k.shares import Shares
from tests.kernels.catalogue import assert_matches, linear, matmul, sample, widened

FORMS = ("standard", "two_tile", "two_tile_dp_first")
every_form = pytest.mark.parametrize("form", FORMS)


def check_split(shares):
    """Every trip is made once, and the second kernel finds each cut tile's sums where the first left them."""
    made, slots = np.zeros(shares.tiles * shares.trips, int), {}
    for workgroup in range(shares.workgroups):
        sharer = shares.sharer(workgroup)
        first, end = shares.span(sharer, chiplets=8)
        assert first < end
        made[first:end] += 1
        for tile in range(first // shares.trips, -(-end // shares.trips)):
            if first > tile * shares.trips or end < (tile + 1) * shares.trips:
                slots.setdefault(tile, []).append(shares.slot(sharer, tile))
    assert (made == 1).all()
    used = [slot for each in slots.values() for slot in each]
    assert len(set(used)) == len(used)
    assert all(0 <= slot < shares.slots for slot in used)
    owners = {tile: shares.owners(tile) for tile in range(shares.streamed)}
    found = {tile: [shares.slot(first, tile) + n for n in range(count)] for tile, (first, count) in owners.items()}
    assert {tile: each for tile, each in found.items() if len(each) > 1} == slots


@pytest.mark.parametrize(("form", "streamed_trips"), list(zip(FORMS, (57**3, 10089, 10089), strict=True)))
def test_57_cubed_on_128_workgroups(form, streamed_trips):
    shares = Shares.of_form(form, 57 * 57, 57, 128)
    check_split(shares)
    assert (shares.sharers, shares.streamed * 57) == (128, streamed_trips)
    assert (shares.sharer(0) < 128) == (form != "two_tile_dp_first")


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.sampled_from([*FORMS, EVEN, *QUARTERS]), st.integers(0, 300), st.integers(1, 40), st.integers(1, 70))
def test_any_split_covers_the_work_once(how, tiles, trips, units):
    is_form = isinstance(how, str)
    check_split(
        Shares.of_form(how, tiles, trips, units) if is_form else Shares.of_plan(how, tiles, trips, tiles % units, units)
    )


def test_chiplets_get_runs_of_neighbours():
    assert [by_chiplet(n, 10, 4) for n in range(10)] == [0, 3, 6, 8, 1, 4, 7, 9, 2, 5]
    for count in (1, 255, 256, 257, 1000):
        assert sorted(by_chiplet(n, count, 8) for n in range(count)) == list(range(count))


@every_form
def test_a_fused_product_at_many_sizes(device, form):
    kernel = rr.kernel(linear, tile=(32, 32, 16), stream_k=form, workgroups=5)
    for m, n, k in ((130, 75, 99), (33, 35, 301), (1, 3, 1), (97, 99, 0), (0, 5, 7)):
        args = sample((m, k), np.float16), sample((n, k), np.float16), sample(n, np.float16)
        assert_matches(kernel(*args), linear(*map(widened, args)))


def test_57_cubed_tiles_run():
    a, b = sample((57 * 2, 57 * 2), np.int32), sample((57 * 2, 57 * 2), np.int32, seed=1)
    for form in FORMS:
        kernel = rr.kernel(lambda a, b: a @ b, tile=(2, 2, 2), stream_k=form, workgroups=128)
        assert_matches(kernel(a, b), a @ b)


def from_a_start(a, b, c):
    for m, n in rr.grid(c.shape, (32, 32)):
        acc = c[m, n] * 2
        for k in rr.tiles(a.shape[1], 16):
            acc += a[m, k] @ b[k, n]
        c[m, n] = acc - c[m, n]


def normalised(a, b, c):
    for m in rr.grid(c.shape[0], 32):
        for n in rr.tiles(c.shape[1], 64):
            c[m, n] = 0
    for m, n in rr.grid(c.shape, (32, 64)):
        acc = rr.zeros((m, n), rr.float32)
        for k in rr.tiles(a.shape[1], 16):
            acc += a[m, k] @ b[k, n]
        c[m, n] = acc - acc.max(1, keepdims=True)


def transposing(a, b, c):
    for m, n in rr.grid(c.shape, (64, 64)):
        acc = rr.zeros((m, n), rr.float32)
        for k in rr.tiles(a.shape[1], 16):
            acc += a[m, k] @ b[k, n]
        c[m, n] = acc + c[n, m].T


def two_sums(a, b, c):
    for m in rr.grid(c.shape[0], 8):
        total, squares = rr.zeros((m, 1), rr.float32), rr.zeros((m, 1), rr.float32)
        for k in rr.tiles(a.shape[1], 16):
            total += a[m, k].sum(1, keepdims=True)
            squares += (a[m, k] ** 2).sum(1, keepdims=True)
        c[m, :1] = squares - total


def fading(a, b, c):
    for m, n in rr.grid(c.shape, (32, 32)):
        acc = rr.zeros((m, n), rr.float32)
        for k in rr.tiles(a.shape[1], 16):
            acc[...] = acc * 0.5 + a[m, k] @ b[k, n]
        c[m, n] = acc


@pytest.mark.parametrize(
    ("function", "kernels"), [(from_a_start, 2), (normalised, 3), (transposing, 2), (two_sums, 2), (fading, 1)]
)
def test_any_grid_with_a_sum_loop(device, function, kernels):
    kernel = rr.kernel(function, stream_k="standard", workgroups=9)
    a, b, ours = sample((50, 200)), sample((200, 50)), sample((50, 50))
    theirs = ours.copy()
    kernel(a, b, ours)
    kernel.reference(a, b, theirs)
    assert_matches(ours, theirs)
    assert len(kernel.compile(a, b, ours, target="gfx942").kernels) == kernels


@pytest.mark.parametrize("function", [matmul, lambda a, b: a @ b], ids=["tiles", "arrays"])
def test_few_deep_tiles_are_shared_unasked(device, function):
    a, b = sample((24, 5000), np.float16), sample((5000, 40), np.float16)
    kernel = rr.kernel(function)
    assert "Stream-K" in kernel.compile(a, b, target="gfx942").explain()
    assert "Stream-K" not in kernel.configure(stream_k="off").compile(a, b, target="gfx942").explain()
    assert_matches(result := kernel(a, b), widened(a) @ widened(b))
    assert result.tobytes() == kernel(a, b).tobytes()


@pytest.mark.parametrize("options", [{"stream_k": "on"}, {"workgroups": 0}, {"workgroups": 10**9}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=f"option {next(iter(options))}"):
        rr.Config(**options)
