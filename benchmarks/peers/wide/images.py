"""Convolutions, pooling and the norms of image models."""

import triton
import triton.language as tl
from triton import cdiv, next_power_of_2

from benchmarks.peers.wide.launching import Unsuitable, size_of, tries
from benchmarks.wide.images import GROUPS


@triton.jit
def _convolution(x, w, out, M, H, W, C, N, BM, BN, BK):
    """An implicit product, with one tap's channels in each trip."""
    m, n = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
    row, column, total = m // W % H, m % W, tl.zeros((BM, BN), tl.float32)
    for trip in range(9 * (C // BK)):
        tap, k = trip // (C // BK), trip % (C // BK) * BK + tl.arange(0, BK)
        i, j = tap // 3 - 1, tap % 3 - 1
        inside = (m < M) & (row + i >= 0) & (row + i < H) & (column + j >= 0) & (column + j < W)
        a = tl.load(x + (m + i * W + j)[:, None] * C + k[None, :], inside[:, None], 0)
        b = tl.load(w + n[None, :] % N * (9 * C) + trip * BK + tl.arange(0, BK)[:, None])
        total = tl.dot(a, b, total)
    tl.store(out + m[:, None] * N + n[None, :], tl.maximum(total, 0), (m < M)[:, None] & (n < N)[None, :])


@tries((256, 128, 64, 8), (128, 128, 64, 4), (128, 128, 32, 4), (32, 32, 128, 4), (16, 32, 128, 2))
def convolution(run, x, w, rows, columns, depth, waves):
    (batch, height, width, channels), n = x.shape, w.shape[0]
    out, m = run.empty((batch, height, width, n), x.dtype), batch * height * width
    args = m, height, width, channels, n, rows, columns, min(depth, channels)
    grid = cdiv(m, rows), cdiv(n, columns)
    run(_convolution, grid, x, w, out, *args, waves=waves, num_stages=2, matrix_instr_nonkdim=16)
    return out


@triton.jit
def _depthwise(x, w, out, M, H, W, C, BM, BC):
    m, c = tl.program_id(1) * BM + tl.arange(0, BM)[:, None], tl.program_id(0) * BC + tl.arange(0, BC)[None, :]
    row, column, live, total = m // W % H, m % W, (m < M) & (c < C), tl.zeros((BM, BC), tl.float32)
    for i in tl.static_range(-1, 2):
        for j in tl.static_range(-1, 2):
            inside = live & (row + i >= 0) & (row + i < H) & (column + j >= 0) & (column + j < W)
            v = tl.load(x + (m + i * W + j) * C + c, inside, 0).to(tl.float32)
            total += v * tl.load(w + (3 * i + j + 4) * C + c, c < C).to(tl.float32)
    tl.store(out + m * C + c, total, live)


@tries((8, 64, 1), (16, 64, 4), (32, 64, 4), (64, 64, 4), (128, 64, 4))
def depthwise_convolution(run, x, w, rows, columns, waves):
    out, channels = run.empty(x.shape, x.dtype), x.shape[3]
    m = size_of(x) // channels
    run(_depthwise, (cdiv(channels, columns), cdiv(m, rows)), x, w, out, m, *x.shape[1:], rows, columns, waves=waves)
    return out


@triton.jit
def _causal(x, w, out, M, C, L, BM, BL):
    m, t = tl.program_id(1) * BM + tl.arange(0, BM)[:, None], tl.program_id(0) * BL + tl.arange(0, BL)[None, :]
    live, y = (m < M) & (t < L), tl.zeros((BM, BL), tl.float32)
    for i in tl.static_range(4):
        v = tl.load(x + m * L + t + (i - 3), live & (t + (i - 3) >= 0), 0).to(tl.float32)
        y += v * tl.load(w + m % C * 4 + i).to(tl.float32)
    tl.store(out + m * L + t, y * tl.sigmoid(y), live)


@tries((256, 1), (512, 4), (1024, 4), (2048, 4), (4096, 4))
def causal_convolution(run, x, w, block, waves):
    (batch, channels, length), out = x.shape, run.empty(x.shape, x.dtype)
    along = min(block, next_power_of_2(length))
    grid = cdiv(length, along), cdiv(batch * channels, block // along)
    run(_causal, grid, x, w, out, batch * channels, channels, length, block // along, along, waves=waves)
    return out


_FLAT = (256, 4), (512, 4), (1024, 4), (2048, 4)  # elements and waves


@triton.jit
def _max_pool(x, out, N, H, W, OH, OW, BLOCK):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row, column, best = at // OW % OH * 2, at % OW * 2, tl.full((BLOCK,), -float("inf"), tl.float32)
    centre = x + (at // (OH * OW) * H + row) * W + column
    for i in tl.static_range(-1, 2):
        for j in tl.static_range(-1, 2):
            inside = (at < N) & (row + i >= 0) & (row + i < H) & (column + j >= 0) & (column + j < W)
            best = tl.maximum(best, tl.load(centre + (i * W + j), inside, -float("inf")))
    tl.store(out + at, best, at < N)


@tries(*_FLAT)
def max_pool(run, x, block, waves):
    out = run.empty((*x.shape[:2], cdiv(x.shape[2], 2), cdiv(x.shape[3], 2)))
    run(_max_pool, cdiv(size_of(out), block), x, out, size_of(out), *x.shape[2:], *out.shape[2:], block, waves=waves)
    return out


@triton.jit
def _average_pool(x, out, N, OW, BLOCK):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    pairs = x + (at // OW * (4 * OW) + at % OW * 2)[:, None] + tl.arange(0, 2)[None, :]
    live = (at < N)[:, None]
    tl.store(out + at, 0.25 * tl.sum(tl.load(pairs, live) + tl.load(pairs + 2 * OW, live), 1), at < N)


@tries(*_FLAT)
def average_pool(run, x, block, waves):
    out = run.empty((*x.shape[:2], x.shape[2] // 2, x.shape[3] // 2))
    run(_average_pool, cdiv(size_of(out), block), x, out, size_of(out), out.shape[3], block, waves=waves)
    return out


@triton.jit
def _place(row, i, ROWS, LENGTH, AREA, BY_CHANNEL):
    """The address of element i of those that are normalised together."""
    return (i // AREA * ROWS + row) * AREA + i % AREA if BY_CHANNEL else row * LENGTH + i


@triton.jit
def _normalised(v, mean, variance, weight, bias, channel, live, BY_CHANNEL):
    if BY_CHANNEL:
        return tl.maximum(
            (v - mean) * (tl.rsqrt(variance + 1e-5) * tl.load(weight + channel)) + tl.load(bias + channel), 0
        )
    else:
        y = (v - mean) * tl.rsqrt(variance + 1e-5) * tl.load(weight + channel, live) + tl.load(bias + channel, live)
        return y * tl.sigmoid(y)


@triton.jit
def _norm_whole(x, weight, bias, out, ROWS, LENGTH, AREA, C, BY_CHANNEL, BLOCK):
    row, i = tl.program_id(0), tl.arange(0, BLOCK)
    at, live = _place(row, i, ROWS, LENGTH, AREA, BY_CHANNEL), i < LENGTH
    v = tl.load(x + at, live, 0).to(tl.float32)
    mean = tl.sum(v) / LENGTH
    variance = tl.sum(v * v) / LENGTH - mean * mean
    channel = row if BY_CHANNEL else at // AREA % C
    tl.store(out + at, _normalised(v, mean, variance, weight, bias, channel, live, BY_CHANNEL), live)


@triton.jit
def _moments(x, parts, ROWS, LENGTH, AREA, BY_CHANNEL, BLOCK, PARTS):
    part, row = tl.program_id(0), tl.program_id(1)
    total, squares = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for first in range(part * BLOCK, LENGTH, PARTS * BLOCK):
        i = first + tl.arange(0, BLOCK)
        v = tl.load(x + _place(row, i, ROWS, LENGTH, AREA, BY_CHANNEL), i < LENGTH, 0).to(tl.float32)
        total, squares = total + v, squares + v * v
    tl.store(parts + row * 2 * PARTS + part, tl.sum(total))
    tl.store(parts + (row * 2 + 1) * PARTS + part, tl.sum(squares))


@triton.jit
def _norm_from_moments(x, weight, bias, parts, out, ROWS, LENGTH, AREA, C, BY_CHANNEL, BLOCK, PARTS):
    row, i = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    at, live, own = _place(row, i, ROWS, LENGTH, AREA, BY_CHANNEL), i < LENGTH, parts + row * 2 * PARTS
    v = tl.load(x + at, live, 0).to(tl.float32)
    mean = tl.sum(tl.load(own + tl.arange(0, PARTS))) / LENGTH
    variance = tl.sum(tl.load(own + PARTS + tl.arange(0, PARTS))) / LENGTH - mean * mean
    channel = row if BY_CHANNEL else at // AREA % C
    tl.store(out + at, _normalised(v, mean, variance, weight, bias, channel, live, BY_CHANNEL), live)


def _norm(run, x, weight, bias, rows, by_channel, block, parts, waves):
    """With no block, a workgroup holds all that is normalised together."""
    out, length = run.empty(x.shape, x.dtype), size_of(x) // rows
    sizes = rows, length, x.shape[2] * x.shape[3]
    if not block:
        if length > 65536:
            raise Unsuitable
        run(
            _norm_whole,
            rows,
            x,
            weight,
            bias,
            out,
            *sizes,
            x.shape[1],
            by_channel,
            next_power_of_2(length),
            waves=waves,
        )
        return out
    moments = run.empty((rows, 2, parts))
    run(_moments, (parts, rows), x, moments, *sizes, by_channel, block, parts, waves=waves)
    args = x, weight, bias, moments, out, *sizes, x.shape[1], by_channel, block, parts
    run(_norm_from_moments, (cdiv(length, block), rows), *args, waves=waves)
    return out


_NORMS = (0, 1, 4), (0, 1, 8), (0, 1, 16), (2048, 4, 4), (4096, 2, 4), (4096, 16, 4), (2048, 32, 4)


@tries(*_NORMS)
def batch_norm(run, x, weight, bias, *choice):
    return _norm(run, x, weight, bias, x.shape[1], True, *choice)


@tries(*_NORMS)
def group_norm(run, x, weight, bias, *choice):
    return _norm(run, x, weight, bias, x.shape[0] * GROUPS, False, *choice)


@triton.jit
def _neighbours(i, SIZE):
    return tl.maximum(i - 1, 0) // 2, tl.minimum((i + 1) // 2, SIZE - 1), tl.where(i % 2 == 0, 0.75, 0.25)


@triton.jit
def _upsample(x, out, N, H, W, BLOCK):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    top, bottom, down = _neighbours(at // (2 * W) % (2 * H), H)
    left, right, across = _neighbours(at % (2 * W), W)
    image, live = x + at // (4 * H * W) * (H * W), at < N
    upper = tl.load(image + top * W + left, live) * (1 - across) + tl.load(image + top * W + right, live) * across
    lower = tl.load(image + bottom * W + left, live) * (1 - across) + tl.load(image + bottom * W + right, live) * across
    tl.store(out + at, upper * (1 - down) + lower * down, live)


@tries(*_FLAT)
def upsample(run, x, block, waves):
    out = run.empty((*x.shape[:2], 2 * x.shape[2], 2 * x.shape[3]))
    run(_upsample, cdiv(size_of(out), block), x, out, size_of(out), *x.shape[2:], block, waves=waves)
    return out


@triton.jit
def _box(boxes, i, N):
    at, live = boxes + 4 * i, i < N
    return tl.load(at, live), tl.load(at + 1, live), tl.load(at + 2, live), tl.load(at + 3, live)


@triton.jit
def _box_overlaps(a, b, out, M, N, BM, BN):
    m, n = tl.program_id(1) * BM + tl.arange(0, BM)[:, None], tl.program_id(0) * BN + tl.arange(0, BN)[None, :]
    left, top, right, bottom = _box(a, m, M)
    west, north, east, south = _box(b, n, N)
    width = tl.maximum(tl.minimum(right, east) - tl.maximum(left, west), 0)
    shared = width * tl.maximum(tl.minimum(bottom, south) - tl.maximum(top, north), 0)
    union = (right - left) * (bottom - top) + (east - west) * (south - north) - shared
    tl.store(out + m * N + n, shared / union, (m < M) & (n < N))


@tries((16, 64, 4), (32, 32, 4), (32, 128, 4), (64, 64, 4), (64, 128, 4))
def box_overlaps(run, a, b, rows, columns, waves):
    m, n = a.shape[0], b.shape[0]
    out = run.empty((m, n))
    run(_box_overlaps, (cdiv(n, columns), cdiv(m, rows)), a, b, out, m, n, rows, columns, waves=waves)
    return out
