"""Seeded products that are large enough for the copy engine, its producers and its pairs. The sums are exact.

`ROCROLLER_PRODUCTS=500` tries that many on the interpreter, and ten times as many on a GPU."""

import os
from random import Random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rocroller as rr
from rocroller.passes import engine_loads

COUNT = int(os.environ.get("ROCROLLER_PRODUCTS", "12"))
SIDES = (16, 40, 64, 128, 192), (24, 32, 64, 96, 128, 192), (24, 32, 40, 64, 128)
FUNCTIONS = (
    lambda a, b, c: a @ b,
    lambda a, b, c: np.maximum(a @ b + c, 0),
    lambda a, b, c: 2 * (a @ b) - c[..., :1, :],
    lambda a, b, c: (a @ b).max(-1),
    lambda a, b, c: (a @ b).max(-2),
    lambda a, b, c: a @ b - a @ b[..., ::-1, :],
)


def check_a_product(seed, longest):
    random, numbers = Random(seed), np.random.default_rng(seed)

    def size(most):
        step = random.choice([1, 8, 8, 16, 64])
        return step * random.randint(1, max(round(most * random.random() / step), 1))

    m, n, k, batch = size(longest), size(longest), size(4 * longest), random.choice([(), (), (), (2,)])
    dtype = random.choice([np.float16, np.float16, rr.bfloat16, rr.float8_e4m3fn])
    turns = [random.choice([1, -1]) for _ in range(3)]
    arrays = [
        numbers.integers(-1, 2, (*batch, *shape[::turn]), np.int8).astype(each)
        for shape, turn, each in zip([(m, k), (k, n), (m, n)], turns, [dtype, dtype, np.float16], strict=True)
    ]
    sides = [random.choice(each) for each in SIDES]
    choices = {"tile": [sides], "stream_k": ["off", "off", "standard", "two_tile"], "stages": [2, 3]}
    options = {name: random.choice(values) for name, values in choices.items() if random.random() < 0.3}
    if options.keys() >= {"tile", "stages"}:  # three of the largest would rightly be refused
        options["stages"] = 2
    chosen = random.choice(FUNCTIONS)

    def function(*stored):
        return chosen(*[x.mT if turn < 0 else x for x, turn in zip(stored, turns, strict=True)])

    result = rr.kernel(function, **options)(*arrays)
    expected = function(*map(np.float32, arrays)).astype(result.dtype)
    assert_array_equal(result, expected, err_msg=f"{batch} {m} x {n} x {k} of {dtype}, with {options}")


@pytest.fixture(autouse=True)
def engine_for_brief_products_too(monkeypatch, seed):
    if seed % 2:
        monkeypatch.setattr(engine_loads, "BRIEF_PER_UNIT", 0)


@pytest.mark.parametrize("seed", range(COUNT))
def test_on_the_interpreter(small_gpu, seed):
    check_a_product(seed, 400)


@pytest.mark.parametrize("device", ["cuda:0"], indirect=True)
@pytest.mark.parametrize("seed", range(10 * COUNT))
def test_on_a_gpu(device, seed):
    check_a_product(seed, 400 if seed % 3 == 0 else 3000)
