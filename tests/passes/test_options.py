"""Every option composes with every other."""

import random

import numpy as np
import pytest

import rocroller as rr
from tests.kernels.catalogue import assert_matches, sample, widened

ROUTES = ("shared", "registers")
CHOICES = {
    "tile": (None, (32, 32, 16), (48, 80, 32), (64, 16, 64), (96, 64, 24)),
    "workgroup": (None, 64, 128, 192, 256),
    "stages": (None, 1, 2, 3, 4),
    "operands": (None, None, *((a, b) for a in ROUTES for b in ROUTES)),
    "stream_k": (None, "off", "standard", "two_tile", "two_tile_dp_first"),
    "workgroups": (None, 3, 7),
    "scheduler": (None, "sequential", "round_robin", "random", "cooperative", "priority"),
    "seed": range(100),
}


@pytest.mark.parametrize("seed", range(6))
def test_a_product_with_random_options_and_ragged_sizes(device, seed):
    draw = random.Random(f"{seed}{device}")
    options = {name: draw.choice(values) for name, values in CHOICES.items()}
    unit, dtype = draw.choice((1, 8, 8)), draw.choice((np.float16, rr.bfloat16, np.float32))
    m, n, k = (unit * draw.randint(1, most // unit) for most in (150, 150, 400))
    a, b = (sample(x[::-1], dtype).T if draw.random() < 0.5 else sample(x, dtype) for x in ((m, k), (k, n)))
    bias = sample(n, dtype)
    result = rr.kernel(lambda a, b, bias: np.maximum(a @ b + bias, 0), **options)(a, b, bias)
    assert_matches(result, np.maximum(widened(a) @ widened(b) + widened(bias), 0))


@pytest.mark.parametrize(("routes", "shared_bytes"), [(ROUTES[:1] * 2, 16384), (ROUTES, 8192), (ROUTES[1:] * 2, 0)])
def test_each_operand_may_bypass_shared_memory(routes, shared_bytes):
    square = rr.spec((4096, 4096), rr.float16)
    kernel = rr.kernel(lambda a, b: a @ b.T, tile=(64, 64, 64), operands=routes, stream_k="off")
    compiled = kernel.compile(square, square, target="gfx942")
    assert compiled.kernels[0].lds_bytes == shared_bytes
    assert ("stay in registers a trip ahead" in compiled.explain()) == ("registers" in routes)


@pytest.mark.parametrize("routes", ["registers", ("shared",), ("shared", "lds")])
def test_bad_routes_are_named(routes):
    with pytest.raises(ValueError, match="option operands"):
        rr.Config(operands=routes)


def test_a_products_tile_is_not_that_of_the_kernels_around_it():
    kernel = rr.kernel(lambda a, b, c: (a @ b, c + 1), tile=(128, 32, 64))
    a, b = rr.spec((2, 86, 3520), rr.float16), rr.spec((2, 3520, 673), rr.float16)
    assert len(kernel.compile(a, b, rr.spec((200, 50, 70), rr.float32), target="gfx942").kernels) >= 3
