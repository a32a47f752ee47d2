"""Embeddings, losses and optimiser steps. No index is checked, as is usual in Triton."""

import triton
import triton.language as tl
from triton import cdiv, next_power_of_2

from benchmarks.peers.wide.launching import size_of, tries
from benchmarks.wide import learning

RATE, DECAY, FIRST, SECOND, EPSILON = (
    tl.constexpr(x) for x in (learning.RATE, learning.DECAY, learning.FIRST, learning.SECOND, learning.EPSILON)
)
_FLAT = (256, 4), (512, 4), (1024, 4), (2048, 4), (4096, 4)  # elements and waves


@triton.jit
def _look_up(table, tokens, rows, WIDTH, BLOCK, ADDS):
    row, j = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    entry, own = table + tl.load(tokens + row).to(tl.int32) * WIDTH + j, rows + row * WIDTH + j
    if ADDS:
        tl.atomic_add(entry, tl.load(own, j < WIDTH), j < WIDTH, sem="relaxed")
    else:
        tl.store(own, tl.load(entry, j < WIDTH), j < WIDTH)


@tries((512, 1), (1024, 2), (2048, 4), (4096, 4))
def embedding(run, table, tokens, block, waves):
    (n,), width = tokens.shape, table.shape[1]
    out = run.empty((n, width), table.dtype)
    run(_look_up, (cdiv(width, block), n), table, tokens, out, width, block, False, waves=waves)
    return out


@tries((256, 1), (256, 4), (1024, 4))
def embedding_gradient(run, table, tokens, gradient, block, waves):
    n, width = gradient.shape
    run(_look_up, (cdiv(width, block), n), table, tokens, gradient, width, block, True, waves=waves)


@triton.jit
def _bag(table, bags, out, SIZE, WIDTH, AT_ONCE, BLOCK):
    bag, j, total = tl.program_id(0), tl.arange(0, BLOCK), tl.zeros((AT_ONCE, BLOCK), tl.float32)
    for first in range(0, SIZE, AT_ONCE):
        i = first + tl.arange(0, AT_ONCE)[:, None]
        token = tl.load(bags + bag * SIZE + i, i < SIZE, 0).to(tl.int32)
        total += tl.load(table + token * WIDTH + j[None, :], (i < SIZE) & (j < WIDTH)[None, :], 0)
    tl.store(out + bag * WIDTH + j, tl.sum(total, 0) / SIZE, j < WIDTH)


@tries((8, 1), (8, 4), (32, 1), (32, 4), (64, 4))
def embedding_bag(run, table, bags, at_once, waves):
    (n, size), width = bags.shape, table.shape[1]
    out = run.empty((n, width))
    run(_bag, n, table, bags, out, size, width, at_once, next_power_of_2(width), waves=waves)
    return out


@triton.jit
def _scaled_sum(parts, out, N, SCALE, BLOCK):
    i = tl.arange(0, BLOCK)
    tl.store(out, tl.sum(tl.load(parts + i, i < N, 0)) * SCALE)


def _mean(run, parts, count):
    out, (n,) = run.empty(()), parts.shape
    run(_scaled_sum, 1, parts, out, n, 1 / count, next_power_of_2(n), waves=1 if n <= 1024 else 4)
    return out


@triton.jit
def _cross_entropy(logits, labels, losses, N, BLOCK):
    row, peak, total = logits + tl.program_id(0) * N, -float("inf"), 0.0
    chosen = tl.load(row + tl.load(labels + tl.program_id(0)))
    for first in range(0, N, BLOCK):
        j = first + tl.arange(0, BLOCK)
        v = tl.load(row + j, j < N, -float("inf"))
        higher = tl.maximum(peak, tl.max(v))
        total, peak = total * tl.exp(peak - higher) + tl.sum(tl.exp(v - higher)), higher
    tl.store(losses + tl.program_id(0), peak + tl.log(total) - chosen)


_ROWS = (512, 1), (1024, 1), (1024, 4), (2048, 4), (4096, 4), (8192, 8)


@tries(*_ROWS)
def cross_entropy(run, logits, labels, block, waves):
    (m, n), losses = logits.shape, run.empty(labels.shape)
    run(_cross_entropy, m, logits, labels, losses, n, block, waves=waves)
    return _mean(run, losses, m)


@triton.jit
def _distillation(student, teacher, losses, N, BLOCK):
    """One pass: the loss is the teacher's mean of (t - s), less its log-sum, plus the student's."""
    s_peak, s_total, t_peak, t_total, gap = -float("inf"), 0.0, -float("inf"), 0.0, 0.0
    for first in range(0, N, BLOCK):
        j = first + tl.arange(0, BLOCK)
        s = tl.load(student + tl.program_id(0) * N + j, j < N, -1e30)
        t = tl.load(teacher + tl.program_id(0) * N + j, j < N, -1e30)
        s_higher, t_higher = tl.maximum(s_peak, tl.max(s)), tl.maximum(t_peak, tl.max(t))
        weights, fade = tl.exp(t - t_higher), tl.exp(t_peak - t_higher)
        s_total = s_total * tl.exp(s_peak - s_higher) + tl.sum(tl.exp(s - s_higher))
        t_total, gap = t_total * fade + tl.sum(weights), gap * fade + tl.sum(weights * (t - s))
        s_peak, t_peak = s_higher, t_higher
    tl.store(losses + tl.program_id(0), gap / t_total - t_peak - tl.log(t_total) + s_peak + tl.log(s_total))


@tries(*_ROWS)
def distillation_loss(run, student, teacher, block, waves):
    (m, n), losses = student.shape, run.empty(student.shape[:1])
    run(_distillation, m, student, teacher, losses, n, block, waves=waves)
    return _mean(run, losses, m)


@triton.jit
def _focal(logits, targets, parts, N, BLOCK, PARTS):
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(tl.program_id(0) * BLOCK, N, PARTS * BLOCK):
        i = first + tl.arange(0, BLOCK)
        x, t = tl.load(logits + i, i < N), tl.load(targets + i, i < N)
        entropy, p = tl.maximum(x, 0) - x * t + tl.log(1 + tl.exp(-tl.abs(x))), tl.sigmoid(x)
        miss = p + t - 2 * p * t
        total += tl.where(i < N, entropy * miss * miss, 0)
    tl.store(parts + tl.program_id(0), tl.sum(total))


_MOST_PARTS = 304 * 8


@tries(*_FLAT[:4])
def focal_loss(run, logits, targets, block, waves):
    n = size_of(logits)
    parts = run.empty((min(cdiv(n, block), _MOST_PARTS),))
    run(_focal, parts.shape[0], logits, targets, parts, n, block, parts.shape[0], waves=waves)
    return _mean(run, parts, n)


@triton.jit
def _direction(w, m, v):
    return m / (tl.sqrt(v) + EPSILON) + DECAY * w


@triton.jit
def _new_moments(gradient, first, second, i, live):
    g = tl.load(gradient + i, live, 0)
    m = FIRST * tl.load(first + i, live, 0) + (1 - FIRST) * g
    v = SECOND * tl.load(second + i, live, 0) + (1 - SECOND) * g * g
    tl.store(first + i, m, live)
    tl.store(second + i, v, live)
    return m, v


@triton.jit
def _adamw(weights, gradient, first, second, N, BLOCK):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    w = tl.load(weights + i, i < N)
    m, v = _new_moments(gradient, first, second, i, i < N)
    tl.store(weights + i, w - RATE * _direction(w, m, v), i < N)


@tries(*_FLAT[:4])
def adamw(run, weights, gradient, first, second, block, waves):
    (n,) = weights.shape
    run(_adamw, cdiv(n, block), weights, gradient, first, second, n, block, waves=waves)


@triton.jit
def _lamb_norms(weights, gradient, first, second, parts, N, BLOCK, PARTS):
    of_weights, of_steps = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(tl.program_id(0) * BLOCK, N, PARTS * BLOCK):
        i = start + tl.arange(0, BLOCK)
        w = tl.load(weights + i, i < N, 0)
        m, v = _new_moments(gradient, first, second, i, i < N)
        step = _direction(w, m, v)
        of_weights, of_steps = of_weights + w * w, of_steps + step * step
    tl.store(parts + tl.program_id(0), tl.sum(of_weights))
    tl.store(parts + PARTS + tl.program_id(0), tl.sum(of_steps))


@triton.jit
def _lamb_step(weights, first, second, parts, N, BLOCK, PARTS, PADDED):
    p = tl.arange(0, PADDED)
    rate = RATE * tl.sqrt(tl.sum(tl.load(parts + p, p < PARTS, 0)) / tl.sum(tl.load(parts + PARTS + p, p < PARTS, 0)))
    for start in range(tl.program_id(0) * BLOCK, N, PARTS * BLOCK):
        i = start + tl.arange(0, BLOCK)
        w = tl.load(weights + i, i < N)
        tl.store(weights + i, w - rate * _direction(w, tl.load(first + i, i < N), tl.load(second + i, i < N)), i < N)


@tries(*_FLAT[:4])
def lamb(run, weights, gradient, first, second, block, waves):
    (n,) = weights.shape
    count = min(cdiv(n, block), _MOST_PARTS)
    parts = run.empty((2, count))
    run(_lamb_norms, count, weights, gradient, first, second, parts, n, block, count, waves=waves)
    run(_lamb_step, count, weights, first, second, parts, n, block, count, next_power_of_2(count), waves=waves)
