"""Work on all pairs, stencils, and small batched products."""

import numpy as np
import triton
import triton.language as tl
from triton import cdiv, next_power_of_2

from benchmarks.peers.wide.launching import size_of, tries
from benchmarks.wide.physics import SOFTENING


@triton.jit
def _point(positions, i, N):
    at, live = positions + 3 * i, i < N
    return tl.load(at, live, 0), tl.load(at + 1, live, 0), tl.load(at + 2, live, 0)


@triton.jit
def _n_body(positions, masses, out, N, SOFTENING, BM, BN):
    i = tl.program_id(0) * BM + tl.arange(0, BM)
    x, y, z = _point(positions, i[:, None], N)
    ax, ay, az = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
    for first in range(0, N, BN):
        j = first + tl.arange(0, BN)[None, :]
        u, v, w = _point(positions, j, N)
        dx, dy, dz = u - x, v - y, w - z
        nearness = tl.rsqrt(dx * dx + dy * dy + dz * dz + SOFTENING)
        pull = tl.load(masses + j, j < N, 0) * nearness * nearness * nearness
        ax, ay, az = ax + dx * pull, ay + dy * pull, az + dz * pull
    tl.store(out + 3 * i, tl.sum(ax, 1), i < N)
    tl.store(out + 3 * i + 1, tl.sum(ay, 1), i < N)
    tl.store(out + 3 * i + 2, tl.sum(az, 1), i < N)


@tries((2, 512, 4), (4, 256, 4), (8, 256, 4), (4, 512, 8), (16, 64, 4), (4, 128, 1))
def n_body(run, positions, masses, rows, columns, waves):
    (n,), out = masses.shape, run.empty(positions.shape)
    run(_n_body, cdiv(n, rows), positions, masses, out, n, SOFTENING, rows, columns, waves=waves)
    return out


@triton.jit
def _nearest(points, centres, out, N, K, DEPTH, BM, BK):
    i, k = tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, BK)[None, :]
    distance = tl.zeros((BM, BK), tl.float32)
    for d in tl.static_range(DEPTH):
        apart = tl.load(points + i[:, None] * DEPTH + d, i[:, None] < N) - tl.load(centres + k * DEPTH + d, k < K)
        distance += apart * apart
    tl.store(out + i, tl.argmin(tl.where(k < K, distance, float("inf")), 1), i < N)


@triton.jit
def _nearest_in_turn(points, centres, out, N, K, DEPTH, BM):
    """Each lane has whole points, and the centres come as scalars."""
    i = tl.program_id(0) * BM + tl.arange(0, BM)
    least, nearest = tl.full((BM,), float("inf"), tl.float32), tl.zeros((BM,), tl.int32)
    for k in tl.range(K, loop_unroll_factor=4):
        distance = tl.zeros((BM,), tl.float32)
        for d in tl.static_range(DEPTH):
            apart = tl.load(points + tl.minimum(i, N - 1) * DEPTH + d) - tl.load(centres + k * DEPTH + d)
            distance += apart * apart
        least, nearest = tl.minimum(least, distance), tl.where(distance < least, k, nearest)
    tl.store(out + i, nearest, i < N)


@tries((16, False, 4), (64, False, 4), (64, True, 1), (256, True, 4), (512, True, 4))
def nearest_centres(run, points, centres, rows, in_turn, waves):
    (n, depth), k = points.shape, centres.shape[0]
    out = run.empty((n,), np.int64)
    if in_turn:
        run(_nearest_in_turn, cdiv(n, rows), points, centres, out, n, k, depth, rows, waves=waves)
    else:
        run(_nearest, cdiv(n, rows), points, centres, out, n, k, depth, rows, next_power_of_2(k), waves=waves)
    return out


@triton.jit
def _heat(u, out, N, BLOCK):
    at, side = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), N - 2
    centre = u + ((at // (side * side) + 1) * N + at // side % side + 1) * N + at % side + 1
    live = at < side * side * side
    inner, faces = tl.load(centre, live), tl.load(centre + N * N, live) + tl.load(centre - N * N, live)
    faces += (
        tl.load(centre + N, live) + tl.load(centre - N, live) + tl.load(centre + 1, live) + tl.load(centre - 1, live)
    )
    tl.store(out + at, inner + 0.1 * (faces - 6 * inner), live)


@triton.jit
def _heat_by_rows(u, out, N, ROWS, BLOCK):
    row, j, side = (
        tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None],
        tl.program_id(0) * BLOCK + tl.arange(0, BLOCK),
        N - 2,
    )
    centre, live = u + ((tl.program_id(2) + 1) * N + row + 1) * N + j[None, :] + 1, (row < side) & (j < side)[None, :]
    inner, faces = tl.load(centre, live), tl.load(centre + N * N, live) + tl.load(centre - N * N, live)
    faces += (
        tl.load(centre + N, live) + tl.load(centre - N, live) + tl.load(centre + 1, live) + tl.load(centre - 1, live)
    )
    tl.store(out + (tl.program_id(2) * side + row) * side + j[None, :], inner + 0.1 * (faces - 6 * inner), live)


@tries((0, 256, 4), (0, 1024, 4), (8, 64, 4), (8, 128, 4), (16, 128, 4))
def heat_step(run, u, rows, block, waves):
    n = u.shape[0]
    out = run.empty((n - 2,) * 3)
    if rows:
        run(_heat_by_rows, (cdiv(n - 2, block), cdiv(n - 2, rows), n - 2), u, out, n, rows, block, waves=waves)
    else:
        run(_heat, cdiv(size_of(out), block), u, out, n, block, waves=waves)
    return out


@triton.jit
def _small_products(a, b, out, N, BLOCK):
    i, j = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    at, live = (tl.program_id(0) * N + i) * N + j, (i < N) & (j < N)
    tl.store(out + at, tl.dot(tl.load(a + at, live, 0), tl.load(b + at, live, 0)), live)


@tries((1, 16), (2, 16), (4, 16), (1, 0))
def small_products(run, a, b, waves, instruction):
    (batch, n, _), out = a.shape, run.empty(a.shape, a.dtype)
    run(
        _small_products, batch, a, b, out, n, max(next_power_of_2(n), 16), waves=waves, matrix_instr_nonkdim=instruction
    )
    return out
