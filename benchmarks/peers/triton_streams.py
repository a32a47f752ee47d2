"""Triton's versions of the kernels that memory bounds. `candidates` gives each at several settings."""

from functools import partial

import torch
import triton
import triton.language as tl

from benchmarks.peers.triton_kernels import saxpby

LONGEST_BLOCK = 16384


@triton.jit
def gelu(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(x + i, i < n).to(tl.float32)
    tl.store(out + i, 0.5 * v * (1 + tl.erf(v * 0.70710678)), i < n)


@triton.jit
def whole_rows(x, y, w, out, m, n, KIND: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    i, j = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    at, live = i * n + j, (i < m) & (j < n)
    v = tl.load(x + at, live, -float("inf") if KIND == "softmax" else 0).to(tl.float32)
    if KIND == "softmax":
        e = tl.exp(v - tl.max(v, 1, keep_dims=True))
        tl.store(out + at, e / tl.sum(e, 1, keep_dims=True), live)
    elif KIND == "row sums":
        tl.store(out + i, tl.sum(v, 1, keep_dims=True), i < m)
    else:
        if KIND == "layer norm":
            v = tl.where(live, v - tl.sum(v, 1, keep_dims=True) / n, 0)
        else:
            v += tl.load(y + at, live, 0)
        scale = tl.rsqrt(tl.sum(v * v, 1, keep_dims=True) / n + 1e-5)
        tl.store(out + at, v * scale * tl.load(w + j, j < n), live)


@triton.jit
def long_rows(x, y, w, out, n, KIND: tl.constexpr, BLOCK: tl.constexpr):
    """One pass for the statistics, and another to apply them."""
    row, j = tl.program_id(0) * n, tl.arange(0, BLOCK)
    peak, total, squares = -float("inf"), 0.0, 0.0
    for first in range(0, n, BLOCK):
        at, live = row + first + j, first + j < n
        v = tl.load(x + at, live, -float("inf") if KIND == "softmax" else 0).to(tl.float32)
        if KIND == "softmax":
            higher = tl.maximum(peak, tl.max(v, 0))
            total, peak = total * tl.exp(peak - higher) + tl.sum(tl.exp(v - higher), 0), higher
        else:
            if KIND == "rms norm":
                v += tl.load(y + at, live, 0)
            total, squares = total + tl.sum(v, 0), squares + tl.sum(v * v, 0)
    if KIND == "row sums":
        tl.store(out + tl.program_id(0), total)
    else:
        mean = total / n if KIND == "layer norm" else 0.0
        for first in range(0, n, BLOCK):
            at, live = row + first + j, first + j < n
            v = tl.load(x + at, live).to(tl.float32)
            if KIND == "rms norm":
                v += tl.load(y + at, live)
            if KIND == "softmax":
                v = tl.exp(v - peak) / total
            else:
                v = (v - mean) * tl.rsqrt(squares / n - mean * mean + 1e-5) * tl.load(w + first + j, live)
            tl.store(out + at, v, live)


@triton.jit
def tiles(x, out, m, n, KIND: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    across = tl.cdiv(n, BLOCK)
    i = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]
    j = tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)[None, :]
    v = tl.load(x + i * n + j, (i < m) & (j < n), 0)
    if KIND == "transpose":
        tl.store(out + j * m + i, v, (i < m) & (j < n))
    else:
        tl.store(out + tl.program_id(0) // across * n + j, tl.sum(v.to(tl.float32), 0, keep_dims=True), j < n)


def _by_tiles(kind, x, rows, block):
    m, n = x.shape
    down = triton.cdiv(m, rows)
    out = x.new_empty((n, m)) if kind == "transpose" else x.new_empty((down, n), dtype=torch.float32)
    tiles[(down * triton.cdiv(n, block),)](x, out, m, n, kind, rows, block)
    return out if kind == "transpose" else out[0].to(x.dtype) if down == 1 else _by_tiles(kind, out, rows, block)


def _by_rows(kind, x, y, w, elements, warps):
    m, n = x.shape
    out, block = x.new_empty(m if kind == "row sums" else x.shape), triton.next_power_of_2(n)
    if block > LONGEST_BLOCK:
        long_rows[(m,)](x, y, w, out, n, kind, 4 * elements, num_warps=2 * warps)
    else:
        rows = max(elements // block, 1)
        whole_rows[(triton.cdiv(m, rows),)](x, y, w, out, m, n, kind, rows, block, num_warps=warps)
    return out


def _flat(kind, x, y, block):
    out, grid = torch.empty_like(x), (triton.cdiv(x.numel(), block),)
    if kind == "gelu":
        gelu[grid](x, out, x.numel(), block)
    elif kind == "saxpby":
        saxpby[grid](x, y, out, 2.0, 3.0, x.numel(), block)
    else:
        out = x.new_empty(grid, dtype=torch.float32)
        tiles[grid](x, out, x.numel(), 1, "sum", block, 1)
        out = out.sum()
    return out


def candidates(kind, x, y, w):
    if kind in ("saxpby", "gelu", "whole sum"):
        return [partial(_flat, kind, x, y, block) for block in (1024, 4096)]
    if kind in ("transpose", "column sums"):
        block = min(triton.next_power_of_2(x.shape[1]), 64)
        return [partial(_by_tiles, kind, x, rows, block) for rows in (64, 256)]
    return [partial(_by_rows, kind, x, y, w, *setting) for setting in ((1024, 4), (4096, 4), (4096, 8))]
