"""Compile time and memory against the length of a program: ten times the operations should cost about ten times."""

import multiprocessing
import os
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import rocroller as rr


def arithmetic(x, y, operations):
    for step in range(operations // 2):
        x = x * y + step
    return x


def updates_of_a_tile(x, y, operations):
    for m in rr.grid(x.shape[0], 64):
        tile = x[m]
        for step in range(operations // 4):
            tile[...] = np.maximum(tile * y[m], step)
        x[m] = tile


def stores_in_a_grid(x, y, operations):
    for m in rr.grid(x.shape[0], 64):
        for step in range(operations // 4):
            x[m] += y[m] * step


def branches(x, y, operations):
    for m in rr.grid(x.shape[0], 64):
        tile, first = x[m], y[m.start]
        for step in range(operations // 5):
            tile[...] = rr.cond(first > step, lambda: tile + 1, lambda: tile)  # noqa: B023
        x[m] = tile


def reductions(x, y, operations):
    for _ in range(operations // 4):
        x = x - x.max()
    return x


def launches(x, y, operations):
    for _ in range(operations // 10):
        x[1:] = x[:-1] + y[1:]


def numbers_on_the_host(x, y, operations):
    scale = x.shape[0] * 1.0
    for _ in range(operations // 2):
        scale = np.sqrt(scale + 1)
    return x * scale


PROGRAMS = arithmetic, updates_of_a_tile, stores_in_a_grid, branches, reductions, launches, numbers_on_the_host


def cost(program, operations):
    """Seconds of CPU, and megabytes beyond those of a tiny compile."""
    os.environ["ROCROLLER_CACHE_DIR"] = ""
    kernel, array, costs = rr.kernel(program, tile=256), rr.spec(200, np.float32), []
    for count in (10, operations):
        kernel.compile(array, array, count, target="gfx942")
        costs.append(np.array([time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024]))
    return costs[1] - costs[0]


@pytest.mark.parametrize("program", PROGRAMS)
def test_cost_grows_in_proportion_to_length(program):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        short, long = pool.map(cost, [program] * 2, [1000, 10_000])
    print(f"\n{program.__name__}: {short[0]:.2f} s and {short[1]:.0f} MB, then {long[0]:.2f} s and {long[1]:.0f} MB")
    assert long[0] < 20 * short[0] and long[1] < 20 * max(short[1], 2)
