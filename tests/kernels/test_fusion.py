"""What the array level fuses, and that fused kernels mean what NumPy's statements do."""

import re

import numpy as np
import pytest

import rocroller as rr
from tests.kernels.catalogue import assert_matches, attention, layer_norm, sample, softmax, widened

ROWS, WEIGHTS = rr.spec((4096, 1000), rr.float16), rr.spec(1000, rr.float16)


def rms_norm(x, residual, weight):
    h = x + residual
    return h * rr.rsqrt((h * h).mean(-1, keepdims=True) + 1e-6) * weight, h


def layer(x, w, bias, residual):
    return rr.sigmoid(x @ w.T + bias) + residual


def flattened(x, weight):
    return x + softmax(x.reshape(-1, x.shape[-1]) * weight).reshape(x.shape)


def group_norm(x, weight):
    groups = x.reshape(x.shape[0], 2, -1)
    return (groups - groups.mean(2, keepdims=True)).reshape(x.shape) * weight[:, None]


def head_norm(x):
    heads = x.reshape(x.shape[0], -1, 8)
    return (heads / np.sqrt((heads * heads).mean(-1, keepdims=True))).reshape(x.shape)


def flattened_layer(x, w, residual):
    return np.maximum((x.reshape(-1, x.shape[-1]) @ w).reshape(residual.shape), 0) + residual


def running_totals(x, y):
    y[...] += np.cumsum(x.reshape(-1, 6), 1).reshape(x.shape)
    return y * 1


BATCHES = rr.spec((8, 512, 1000), rr.float16)
ONE_KERNEL = {
    "flattened rows": (flattened, [BATCHES, WEIGHTS]),
    "group norm": (group_norm, [rr.spec((512, 16, 1000), rr.float16), rr.spec(16, rr.float16)]),
    "head norm": (head_norm, [ROWS]),
    "flattened layer": (flattened_layer, [BATCHES, rr.spec((1000, 1000), rr.float16), BATCHES]),
    "softmax": (softmax, [ROWS]),
    "layer norm": (layer_norm, [ROWS, ROWS, WEIGHTS]),
    "rms norm": (rms_norm, [ROWS, ROWS, WEIGHTS]),
    "layer": (layer, [ROWS, rr.spec((1000, 1000), rr.float16), WEIGHTS, ROWS]),
    "statistics": (lambda x: (x.sum(1), x.max(1), x.argmin(1)), [ROWS]),
    "attention": (attention, [rr.spec((8, 1024, 64), rr.float16)] * 3),
}


@pytest.mark.parametrize("target", ["gfx942", "sm_80"])
@pytest.mark.parametrize("name", ONE_KERNEL)
def test_one_kernel_reads_each_input_once(name, target):
    function, specs = ONE_KERNEL[name]
    compiled = rr.kernel(function).compile(*specs, target=target)
    assert len(compiled.kernels) == 1
    loaded = re.findall(r"= load\(buffer=(\w+)", compiled.ir(after="assign_layouts"))
    assert len(loaded) == len(set(loaded)) == len(specs)


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (flattened, [(3, 5, 33), (33,)]),
        (flattened, [(3, 1, 33), (33,)]),
        (group_norm, [(3, 6, 11), (6,)]),
        (head_norm, [(7, 24)]),
        (flattened_layer, [(3, 7, 20), (20, 9), (3, 7, 9)]),
        (running_totals, [(4, 9), (4, 9)]),
    ],
)
def test_work_after_a_reshape_finds_its_own_elements(device, function, shapes, step):
    def arguments():
        first, *others = shapes
        return [sample(first), *(sample((shape[0] * step, *shape[1:]))[::step] for shape in others)]

    assert_matches(rr.kernel(function)(*arguments()), function(*arguments()))


@pytest.mark.parametrize("target", ["gfx90a", "gfx942", "gfx950", "sm_80", "sm_90"])
def test_attentions_scores_stay_in_registers(target):
    compiled = rr.kernel(attention).compile(*[rr.spec((64, 4096, 128), rr.float16)] * 3, target=target)
    text = compiled.ir(after="assign_layouts")
    assert text.count("to_shared(") <= 4  # q, k, v, and the result on its way out
    assert not re.search(r"float32\[.*\] = to_shared", text)
    assert compiled.kernels[0].spills == 0


@pytest.mark.parametrize("function", [lambda x: x.sum(), lambda x: x.sum(0), lambda x: x.T[:2] @ x])
def test_a_reduction_with_few_results_fills_the_gpu(function):
    x = np.zeros((1 << 18, 64), np.float16)
    launches = rr.kernel(function).compile(x, target="gfx942").launches(x)
    assert np.prod(launches[0].grid) >= 200


def test_overlapping_arguments_behave_as_in_numpy(device):
    def shift(out, x):
        out[...] = x[::-1] + 1
        out *= x

    ours, theirs = sample(9000), sample(9000)
    rr.kernel(shift)(ours[5:], ours[:-5])
    shift(theirs[5:], theirs[:-5])
    np.testing.assert_array_equal(ours, theirs)


def test_a_large_misaligned_product_copies_its_operands_first(device):
    a, b = sample((650, 657), np.float16), sample((657, 643), np.float16)
    kernel = rr.kernel(lambda a, b: a @ b)
    assert_matches(kernel(a, b), widened(a) @ widened(b))
    assert len(kernel.compile(a, b, target="gfx942").kernels) == 3


each_vendor = pytest.mark.parametrize("device", ["emulator:gfx942", "cuda:0"], indirect=True)


def windows(x, size):
    return np.lib.stride_tricks.sliding_window_view(x, size, axis=-1)


def variance_and_sum(x, y):
    return x.var(1), (y * y).sum(1)


def log_likelihood(x, labels):
    shifted = x - x.max(1, keepdims=True)
    return np.take_along_axis(shifted - np.log(np.exp(shifted).sum(1, keepdims=True)), labels, 1).sum()


LONG = rr.spec((2048, 1 << 19), rr.float32)
INDICES, PAIRS = rr.spec((4096, 1), rr.int64), rr.spec((4096, 6), rr.int64)
PASSES = {  # a function, its arguments, and the launches and loads that it takes
    "check beside its gather": (lambda x, i: x[i].sum(1), [ROWS, rr.spec((4096, 40), rr.int64)], 1, 2),
    "check beside an unrolled gather": (lambda x, i: x[i].sum(1), [ROWS, PAIRS], 1, 16),
    "one element of a computed row": (lambda x, i: np.take_along_axis(softmax(x), i, 1), [ROWS, INDICES], 1, 2),
    "a long row's variance": (variance_and_sum, [LONG, LONG], 2, 3),  # y's tile is in two pieces
    "a loss over long rows": (log_likelihood, [LONG, rr.spec((2048, 1), rr.int64)], 2, 7),  # one for a ragged end
    "nested reductions": (lambda x: (x[:, None] * x).sum(2).max(1), [rr.spec((200, 3), rr.float32)], 1, 6),
}


@pytest.mark.parametrize("name", PASSES)
def test_work_takes_few_launches_and_passes_over_memory(name):
    function, specs, launches, loads = PASSES[name]
    text = rr.kernel(function).compile(*specs, target="gfx942").ir(after="fuse")
    assert (text.count("grid("), len(set(re.findall(r"= load\((.*)\)", text)))) == (launches, loads)


@each_vendor
def test_statements_that_update_several_arrays_are_one_kernel(device):
    def step(x, velocity, force):
        velocity += force
        x += velocity

    ours, theirs = ([sample(900) * n for n in (1, 2, 3)] for _ in range(2))
    assert len(rr.kernel(step).compile(*ours, target="gfx942").kernels) == 1
    for first, second, third in ((0, 1, 2), (0, 0, 2), (0, 1, 1), (1, 2, 1)):
        rr.kernel(step)(ours[first], ours[second], ours[third])
        step(theirs[first], theirs[second], theirs[third])
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("mean", [0, 1e4])
@each_vendor
def test_a_variance_in_one_pass_is_accurate_far_from_zero(mean, device):
    x = sample((3000, 5)) + np.float32(mean)
    x[:, 4] = mean
    np.testing.assert_allclose(rr.kernel(lambda x: x.var(0))(x), widened(x).var(0), rtol=1e-5, atol=1e-7)


@each_vendor
def test_long_rows_are_reduced_before_they_are_overwritten(device):
    def centre(x):
        peak, total = x.max(0), x.sum(0)
        x -= peak
        return total + peak

    ours, theirs = sample((300, 3)), sample((300, 3))
    assert_matches(rr.kernel(centre)(ours), centre(theirs))
    np.testing.assert_array_equal(ours, theirs)


@each_vendor
def test_a_long_row_gives_its_maximum_and_its_exponentials_in_one_pass(device):
    def log_sum_exp(x):
        return np.log(np.exp(x - x.max(1, keepdims=True)).sum(1)) + x.max(1)

    x = sample((6, 17_001))
    x[0], x[1, :9000], x[2, 5], x[3, 16_000], x[4] = -np.inf, -np.inf, np.inf, np.nan, np.linspace(-200, 200, 17_001)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(rr.kernel(log_sum_exp)(x), log_sum_exp(widened(x)), rtol=1e-6)


@pytest.mark.parametrize("length", [2, 3, 5, 8, 9])
@each_vendor
def test_short_reductions_of_any_length(length, device):
    def spread(x):
        return np.exp(x[:, None] - x).max(2).argmin(1), x.T.prod(0)

    x = sample((21, length))
    for ours, theirs in zip(rr.kernel(spread)(x), spread(widened(x)), strict=True):
        assert_matches(ours, theirs)


@each_vendor
def test_shifted_and_strided_loads_share_aligned_vectors(device):
    def pool(x):
        return windows(np.pad(x, ((0, 0), (1, 1)), constant_values=-9), 3)[:, ::2].max(2) + x[:, 1::2]

    x = sample((6, 400))
    assert "ld.global.b32" not in rr.kernel(pool).compile(x, target="sm_80").assembly
    np.testing.assert_array_equal(rr.kernel(pool)(x), pool(x))


@each_vendor
def test_a_check_inside_a_gathers_kernel_still_reports(device):
    bags = np.zeros((9, 6), np.int64)
    bags[8, 5] = 7
    with pytest.raises(IndexError, match="out of range"):
        rr.kernel(lambda x, i: x[i].sum(1))(sample((7, 8)), bags)
    with pytest.raises(IndexError, match="out of range"):
        rr.kernel(lambda x, i: np.take_along_axis(x + 1, i, 1))(sample((9, 7)), bags[:, 5:])


@each_vendor
def test_many_values_are_counted_in_copies_of_their_bins(device):
    values = np.arange(140_000) ** 2 % 11
    np.testing.assert_array_equal(
        rr.kernel(lambda x: np.bincount(x, minlength=11))(values), np.bincount(values, None, 11)
    )


def _straight(function, *specs):
    return "loop(" not in rr.kernel(function).compile(*specs, target="gfx942").ir(after="fuse")


def test_small_sums_and_shallow_products_need_no_loops():
    assert _straight(lambda x: x / x.sum(), rr.spec(100_000, rr.float32))
    assert _straight(lambda a, b: a @ b, *[rr.spec((512, 16, 16), rr.float16)] * 2)
    assert not _straight(lambda x: x / x.sum(), rr.spec(1 << 24, rr.float32))


@pytest.mark.parametrize("length", [1024, 1100])
def test_whole_tiles_of_a_large_reduction_have_a_loop_of_their_own(length, monkeypatch):
    for limit in ("tiling._LARGE_PER_UNIT", "fusion.axes._LIGHT_WORK", "tiling._BRIEF_PER_UNIT"):
        monkeypatch.setattr(f"rocroller.passes.{limit}", 0)

    def pull(x, y):
        apart = x[:, None] - y
        return (apart * np.maximum((apart * apart).sum(2, keepdims=True), 3)).sum(1)

    generator = np.random.default_rng(0)
    x, y = (generator.integers(-3, 4, (n, 3)).astype(np.float32) for n in (6, 2 * length))
    compiled = rr.kernel(pull).compile(x, y, target="gfx942")
    assert "fills_gpu" in compiled.ir(after="fuse")
    with rr.device("emulator:gfx942"):
        np.testing.assert_array_equal(compiled(x, y), pull(x, y))


def test_a_gather_from_a_tile_reads_each_element_once(device):
    @rr.kernel
    def shuffled(x, rows, columns, out):
        for m in rr.grid(out.shape[0], 64):
            out[m] = (2 * x[:, :])[rows[m], columns[m]]

    generator = np.random.default_rng(0)
    x, out = generator.integers(100, size=(7, 37)).astype(np.int16), np.zeros(70, np.int16)
    rows, columns = (generator.integers(-size, size, 70) for size in x.shape)
    shuffled(x, rows, columns, out)
    np.testing.assert_array_equal(out, 2 * x[rows, columns])
    assert "reduce(" not in shuffled.compile(x, rows, columns, out, target="gfx942").ir(after="fuse")
    columns[3] = 37
    with pytest.raises(IndexError, match="axis 1"):
        shuffled(x, rows, columns, out)


@pytest.mark.parametrize("length", [0, 15, 16, 1023, 4096])
def test_searches_on_either_side_of_each_size_of_tree(length):
    table = np.sort(np.random.default_rng(0).integers(50, size=length).astype(np.float32))
    table[-2:] = np.nan
    x = np.float32([*range(-1, 52), np.inf, np.nan])
    search = rr.kernel(lambda table, x: (np.searchsorted(table, x), np.searchsorted(table, x, "right")))
    with rr.device("emulator:gfx942"):
        np.testing.assert_array_equal(search(table, x), [table.searchsorted(x), table.searchsorted(x, "right")])


def test_a_scalar_that_the_kernel_also_writes_is_read_again(device):
    @rr.kernel
    def step(state, seen, out):
        for _ in rr.grid(1, 1):
            before = seen[0]
            state[0] = before + 1
            out[0] = seen[0] * 10 + before

    state, out = np.int32([3]), np.int32([0])
    step(state, np.int32([3]), out)
    assert out[0] == 33
    step(state, state, out)
    assert out[0] == 54


def test_a_long_ragged_scan_moves_its_whole_tiles_as_vectors():
    """The totals of the earlier tiles never fill a tile, which must not keep the array's own from counting as whole."""
    x = sample(40001, np.int32)
    compiled = rr.kernel(lambda x: x.cumsum()).compile(x, target="gfx942")
    launches = rr.profile(compiled, x).launches
    stores = [each for each in launches[-1].instructions if each.instruction.row.name == "buffer_store_dwordx4"]
    assert stores
    assert all(each.executions for each in stores)
