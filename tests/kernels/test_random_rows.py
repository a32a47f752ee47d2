"""Seeded reductions and transpositions of large arrays with any rows, at any alignment. All results are exact.

`ROCROLLER_ROWS=500` tries that many on the emulator, and ten times as many on a GPU."""

import os
from random import Random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rocroller as rr
from rocroller.passes import tiling

COUNT = int(os.environ.get("ROCROLLER_ROWS", "10"))
WIDTHS = (3, 17, 37, 65, 130, 1000, 4096, 5000, 17_000, 30_000, 70_000, 200_000, 300_000)


def centre_in_place(x, y, w):
    x -= x.max(1, keepdims=True)


def turn_in_place(x, y, w):
    side = min(*x.shape)
    x[:side, :side] = x[:side, :side].T


FUNCTIONS = (
    lambda x, y, w: (x - x.max(1, keepdims=True)) * w,
    lambda x, y, w: (x + y) * w - (x + y).min(1, keepdims=True),
    lambda x, y, w: (h := x - x.max(1, keepdims=True)) - (h * w).min(1, keepdims=True),
    lambda x, y, w: np.where(np.arange(x.shape[1]) % 3 == 0, x, x.max(1, keepdims=True)),
    lambda x, y, w: (x * y).astype(np.float32).sum(1),
    lambda x, y, w: (x.argmax(1), (x + w).argmin(1)),
    lambda x, y, w: np.minimum(x, y).astype(np.float32).sum(0),  # under 2**24, so exact in any order
    lambda x, y, w: (x.max(0), y.argmax(0)),
    lambda x, y, w: x.astype(np.float32).sum(),
    lambda x, y, w: x.T.copy(),
    lambda x, y, w: (x * w + y).T.astype(np.float32).copy(),
    lambda x, y, w: x[2:, 1:] + x[:-2, 1:] - x[1:-1, :-1],
    lambda x, y, w: (x - y).T.copy(),
    lambda x, y, w: np.where(np.arange(x.shape[1]) % 3 == 0, x, y).T.copy(),
    lambda x, y, w: x[1:, 2:-1].T.copy(),
    lambda x, y, w: (x - x.max(1, keepdims=True)).reshape(-1) + y.reshape(-1),
    lambda x, y, w: (x * y[:, ::-1]).max(1),
    lambda x, y, w: (x[:, : -(-x.shape[1] // 9)] + y[:, ::9]).T.copy(),
    lambda x, y, w: (x[:, : -(-x.shape[1] // 9)] + y[:, ::9]).min(1),
    centre_in_place,
    turn_in_place,
)


def check_rows(seed, elements):
    random, numbers = Random(seed), np.random.default_rng(seed)
    width = random.choice(WIDTHS) + random.choice([0, 1, 2, 4])
    height = max(elements // width, 3) + random.randrange(9)
    dtype = random.choice([np.float16, np.float16, rr.bfloat16, np.float32, np.float32, np.int8, np.float64])
    gaps = [random.choice([0, 0, 0, 0, 1, 8]) for _ in range(2)]
    rooms = [numbers.integers(-4, 5, (height + 1, width + gap), np.int8).astype(dtype) for gap in gaps]
    rooms.append(numbers.integers(-2, 3, width, np.int8).astype(dtype))
    for room in rooms[:2]:  # extremes at the ends of rows, where a neighbour's would show
        room[::2, 0], room[1::3, -1] = 9, -9
    first, function = random.choice([0, 0, 0, 1]), random.choice(FUNCTIONS)

    def views(x, y, w):
        return x[first : first + height, :width], y[:height, :width], w

    residents = [rr.asarray(room) for room in rooms]
    results = rr.kernel(function)(*views(*residents))
    expected, case = function(*views(*rooms)), f"{height} x {width} of {dtype}, function {FUNCTIONS.index(function)}"
    pairs = zip(results, expected, strict=True) if type(expected) is tuple else [(results, expected)]
    for ours, theirs in (*pairs, *zip(residents, rooms, strict=True)):
        assert_array_equal(np.asarray(ours), theirs, err_msg=case)


@pytest.mark.parametrize("seed", range(COUNT))
def test_on_the_emulator(monkeypatch, seed):
    monkeypatch.setattr(tiling, "_LARGE_PER_UNIT", 1)
    monkeypatch.setattr(tiling, "_BRIEF_PER_UNIT", 1)
    with rr.device(f"emulator:{('gfx942', 'gfx950')[seed % 2]}"):
        check_rows(seed, 150_000)


@pytest.mark.parametrize("device", ["cuda:0"], indirect=True)
@pytest.mark.parametrize("seed", range(10 * COUNT))
def test_on_a_gpu(device, seed):
    check_rows(seed, 9_000_000)
