"""Scans, sorts, searches and the routing of a mixture of experts."""

import numpy as np
import triton
import triton.language as tl
from triton import cdiv, next_power_of_2

from benchmarks.peers.wide.launching import Unsuitable, tries
from benchmarks.wide.ordering import BINS, CANDIDATES, EXPERTS_PER_TOKEN


@triton.jit
def _part_sums(x, parts, N, BLOCK, TRIPS):
    total = tl.zeros((BLOCK,), tl.float32)
    for trip in range(TRIPS):
        i = (tl.program_id(0) * TRIPS + trip) * BLOCK + tl.arange(0, BLOCK)
        total += tl.load(x + i, i < N, 0)
    tl.store(parts + tl.program_id(0), tl.sum(total))


@triton.jit
def _scan_parts(x, parts, out, N, BLOCK, TRIPS, PADDED):
    p = tl.arange(0, PADDED)
    before = tl.sum(tl.load(parts + p, p < tl.program_id(0), 0))
    for trip in range(TRIPS):
        i = (tl.program_id(0) * TRIPS + trip) * BLOCK + tl.arange(0, BLOCK)
        v = tl.load(x + i, i < N, 0)
        tl.store(out + i, before + tl.cumsum(v), i < N)
        before += tl.sum(v)


@tries((512, 2), (1024, 4), (2048, 4), (4096, 4))
def long_cumsum(run, x, block, waves):
    """Sums of parts, then scans: looking back across workgroups would not give the same bits each time."""
    (n,), out = x.shape, run.empty(x.shape)
    trips = cdiv(n, block * 304 * 8)
    count = cdiv(n, block * trips)
    parts = run.empty((count,))
    run(_part_sums, count, x, parts, n, block, trips, waves=waves)
    run(_scan_parts, count, x, parts, out, n, block, trips, next_power_of_2(count), waves=waves)
    return out


@triton.jit
def _log_add_exp(a, b):
    return tl.maximum(a, b) + tl.log(1 + tl.exp(-tl.abs(a - b)))


@triton.jit
def _log_cumsum_exp(x, out, N, BLOCK):
    j = tl.arange(0, BLOCK)
    at = tl.program_id(0) * N + j
    tl.store(out + at, tl.associative_scan(tl.load(x + at, j < N, 0), 0, _log_add_exp), j < N)


@tries((1,), (2,), (4,), (8,))
def log_cumsum_exp(run, x, waves):
    (m, n), out = x.shape, run.empty(x.shape)
    run(_log_cumsum_exp, m, x, out, n, next_power_of_2(n), waves=waves)
    return out


@triton.jit
def _flipped(bits):
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _key(v, j):
    """Ordered as the values are, and then lowest index first."""
    return _flipped(v.to(tl.int32, bitcast=True)).to(tl.int64) << 32 | (0x7FFFFFFF - j).to(tl.int64)


@triton.jit
def _unkeyed(key):
    return _flipped((key >> 32).to(tl.int32)).to(tl.float32, bitcast=True), 0x7FFFFFFF - (key & 0x7FFFFFFF)


@triton.jit
def _best_of_part(x, keys, N, K, BLOCK, TRIPS):
    part, row, best = tl.program_id(0), tl.program_id(1), tl.full((K,), -(2**63), tl.int64)
    for trip in range(TRIPS):
        j = (part * TRIPS + trip) * BLOCK + tl.arange(0, BLOCK)
        latest = tl.topk(_key(tl.load(x + row * N + j, j < N, -float("inf")), j), K)
        best = latest if TRIPS == 1 else tl.maximum(tl.bitonic_merge(best), latest)
    tl.store(keys + (row * tl.num_programs(0) + part) * K + tl.arange(0, K), best)


@triton.jit
def _best_of_all(keys, values, places, N, COUNT, K, BLOCK):
    row, j, k = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, K)
    v, place = _unkeyed(tl.topk(tl.load(keys + row * N + j, j < N, -(2**63)), K))
    tl.store(values + row * COUNT + k, v, k < COUNT)
    tl.store(places + row * COUNT + k, place, k < COUNT)


@tries((1024, 1, 4), (2048, 1, 8), (1024, 13, 1), (1024, 13, 4))
def top_candidates(run, x, block, trips, waves):
    (m, n), k = x.shape, next_power_of_2(CANDIDATES)
    parts = cdiv(n, block * trips)
    keys, values, places = (
        run.empty((m, parts * k), np.int64),
        run.empty((m, CANDIDATES)),
        run.empty((m, CANDIDATES), np.int64),
    )
    run(_best_of_part, (parts, m), x, keys, n, k, block, trips, waves=waves)
    padded = next_power_of_2(parts * k)
    run(_best_of_all, m, keys, values, places, parts * k, CANDIDATES, k, padded, waves=min(max(padded // 256, 1), 8))
    return values, places


@triton.jit
def _sort(x, out, N, BLOCK):
    j = tl.arange(0, BLOCK)
    at = tl.program_id(0) * N + j
    tl.store(out + at, tl.sort(tl.load(x + at, j < N, float("inf"))), j < N)


@tries((1,), (2,), (4,))
def sort_rows(run, x, waves):
    (m, n), out = x.shape, run.empty(x.shape)
    run(_sort, m, x, out, n, next_power_of_2(n), waves=waves)
    return out


@triton.jit
def _sample_part(logits, noise, values, places, N, BLOCK, TRIPS):
    part, row = tl.program_id(0), tl.program_id(1)
    best, where = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for trip in range(TRIPS):
        j = (part * TRIPS + trip) * BLOCK + tl.arange(0, BLOCK)
        v = tl.load(logits + row * N + j, j < N, -float("inf")) * (1 / 0.7) + tl.load(noise + row * N + j, j < N, 0)
        best, where = tl.maximum(best, v), tl.where(v > best, j, where)
    peak, own = tl.max(best), row * tl.num_programs(0) + part
    tl.store(values + own, peak)
    tl.store(places + own, tl.min(tl.where(best == peak, where, N)))


@triton.jit
def _sample_parts(values, places, out, N, BLOCK):
    j = tl.arange(0, BLOCK)
    at = tl.program_id(0) * N + j
    v, where = tl.load(values + at, j < N, -float("inf")), tl.load(places + at, j < N)
    tl.store(out + tl.program_id(0), tl.min(tl.where(v == tl.max(v), where, 2**31 - 1)))


@tries((1024, 1, 4), (2048, 1, 4), (2048, 8, 4), (4096, 8, 4), (4096, 32, 8))
def sample(run, logits, noise, block, trips, waves):
    m, n = logits.shape
    parts, out = cdiv(n, block * trips), run.empty((m,), np.int64)
    values, places = run.empty((m, parts)), run.empty((m, parts), np.int32) if parts > 1 else out
    run(_sample_part, (parts, m), logits, noise, values, places, n, block, trips, waves=waves)
    if parts > 1:
        run(_sample_parts, m, values, places, out, parts, next_power_of_2(parts), waves=1)
    return out


@triton.jit
def _route(logits, weights, experts, M, N, K, ROWS, BLOCK, SORTS):
    i, j, k = (
        tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None],
        tl.arange(0, BLOCK)[None, :],
        tl.arange(0, K)[None, :],
    )
    v = tl.load(logits + i * N + j, (i < M) & (j < N), -float("inf"))
    if SORTS:
        best, places = _unkeyed(tl.topk(_key(v, j), K))
    else:
        best, places = tl.zeros((ROWS, K), tl.float32), tl.zeros((ROWS, K), tl.int32)
        for n in tl.static_range(K):
            peak = tl.max(v, 1, keep_dims=True)
            place = tl.min(tl.where(v == peak, j, BLOCK), 1, keep_dims=True)
            best, places = tl.where(k == n, peak, best), tl.where(k == n, place, places)
            v = tl.where(j == place, -float("inf"), v)
    e = tl.exp(best - tl.max(best, 1, keep_dims=True))
    tl.store(weights + i * K + k, e / tl.sum(e, 1, keep_dims=True), i < M)
    tl.store(experts + i * K + k, places, i < M)


@tries((1, False, 1), (4, False, 1), (16, False, 4), (1, True, 1), (8, True, 1), (32, True, 4))
def route(run, logits, rows, sorts, waves):
    (m, n), k = logits.shape, EXPERTS_PER_TOKEN
    weights, experts = run.empty((m, k)), run.empty((m, k), np.int64)
    run(_route, cdiv(m, rows), logits, weights, experts, m, n, k, rows, next_power_of_2(n), sorts, waves=waves)
    return weights, experts


@triton.jit
def _combine(outputs, places, weights, out, K, WIDTH, BLOCK):
    row, j, total = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.float32)
    for k in tl.static_range(K):
        v = tl.load(outputs + tl.load(places + row * K + k).to(tl.int32) * WIDTH + j, j < WIDTH)
        total += v.to(tl.float32) * tl.load(weights + row * K + k).to(tl.float32)
    tl.store(out + row * WIDTH + j, total, j < WIDTH)


@tries((512, 1), (512, 4), (1024, 4), (2048, 4))
def combine_experts(run, outputs, places, weights, block, waves):
    (n, k), width = places.shape, outputs.shape[1]
    out = run.empty((n, width), outputs.dtype)
    run(_combine, (cdiv(width, block), n), outputs, places, weights, out, k, width, block, waves=waves)
    return out


@triton.jit
def _clear(counts, BINS):
    tl.store(counts + tl.arange(0, BINS), 0)


@triton.jit
def _count(values, counts, N, BINS, BLOCK, IN_REGISTERS):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(values + i, i < N, 0).to(tl.int32)
    if IN_REGISTERS:
        tl.atomic_add(counts + tl.arange(0, BINS), tl.histogram(v, BINS, i < N).to(tl.int64), sem="relaxed")
    else:
        tl.atomic_add(counts + v, 1, i < N, sem="relaxed")


@tries((256, False, 4), (1024, False, 4), (1024, True, 4), (4096, True, 4))
def histogram(run, values, block, in_registers, waves):
    (n,), counts = values.shape, run.empty((BINS,), np.int64)
    run(_clear, 1, counts, BINS)
    run(_count, cdiv(n, block), values, counts, n, BINS, block, in_registers, waves=waves)
    return counts


@triton.jit
def _bucketize(edges, x, out, EDGES, N, BITS, BLOCK, GATHERS):
    i, count = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.int32)
    v, e = tl.load(x + i, i < N), tl.arange(0, 1 << BITS)
    table = tl.load(edges + e, e < EDGES, float("inf"))
    for bit in tl.static_range(BITS - 1, -1, -1):
        at = count + ((1 << bit) - 1)
        edge = tl.gather(table, at, 0) if GATHERS else tl.load(edges + at, at < EDGES, float("inf"))
        count = tl.where(edge < v, at + 1, count)
    tl.store(out + i, count, i < N)


@tries((256, False, 4), (1024, False, 4), (256, True, 4), (2048, True, 4), (4096, True, 4))
def bucketize(run, edges, x, block, gathers, waves):
    (count,), (n,), out = edges.shape, x.shape, run.empty(x.shape, np.int64)
    if gathers and count > 8192:
        raise Unsuitable
    run(_bucketize, cdiv(n, block), edges, x, out, count, n, count.bit_length(), block, gathers, waves=waves)
    return out
