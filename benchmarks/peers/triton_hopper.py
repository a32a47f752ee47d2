"""Triton at its best on sm_90: a persistent product and attention, both through tensor descriptors."""

import contextlib
from functools import partial

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from benchmarks.peers import triton_kernels

# (m, n, k, warps, stages)
PERSISTENT_TILES = ((128, 256, 64, 8, 3), (128, 128, 64, 4, 4), (128, 128, 128, 8, 3), (64, 64, 128, 4, 4))
PLAIN_TILES = ((128, 256, 64, 8, 3), (128, 128, 64, 8, 4), (64, 64, 64, 4, 4), (32, 32, 256, 4, 4), (16, 64, 256, 4, 3))
FLOAT8_TILES = ((128, 128, 128, 8, 4), (128, 128, 128, 4, 3), (256, 128, 128, 8, 3))
ATTENTION_TILES = ((128, 128, 8, 3), (128, 64, 8, 3), (128, 64, 4, 2), (64, 64, 4, 3), (64, 128, 4, 2))


@triton.jit
def persistent_gemm(
    a, b, d, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, AT: tl.constexpr, BT: tl.constexpr
):
    """d = a @ b, where AT and BT say that an operand is stored transposed."""
    down, across = tl.cdiv(M, BM), tl.cdiv(N, BN)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        first = tile // (8 * across) * 8
        height = tl.minimum(down - first, 8)
        m, n = (first + tile % (8 * across) % height) * BM, tile % (8 * across) // height * BN
        acc = tl.zeros((BM, BN), tl.float32)
        for step in range(tl.cdiv(K, BK)):
            k = step * BK
            x = a.load([k, m]).T if AT else a.load([m, k])
            y = b.load([n, k]).T if BT else b.load([k, n])
            acc = tl.dot(x, y, acc, max_num_imprecise_acc=BK if x.dtype.is_fp8() else 0)
        d.store([m, n], acc.to(d.dtype))


@triton.jit
def _attend(queries, k, v, state, scale, base, rows, first, stop, BN: tl.constexpr, MASKED: tl.constexpr):
    peak, total, acc = state
    for start in tl.range(first, stop, BN):
        s = tl.dot(queries, k.load([base + start, 0]).T)
        if MASKED:
            s = tl.where(start + tl.arange(0, BN)[None, :] <= rows[:, None], s, -float("inf"))
        higher = tl.maximum(peak, tl.max(s, 1) * scale)
        p, fade = tl.exp2(s * scale - higher[:, None]), tl.exp2(peak - higher)
        acc = tl.dot(p.to(queries.dtype), v.load([base + start, 0]), acc * fade[:, None])
        total, peak = total * fade + tl.sum(p, 1), higher
    return peak, total, acc


@triton.jit
def attention(q, k, v, out, scale, S, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, CAUSAL: tl.constexpr):
    base, top = tl.program_id(1) * S, tl.program_id(0) * BM
    queries, rows = q.load([base + top, 0]), top + tl.arange(0, BM)
    state = tl.full((BM,), -float("inf"), tl.float32), tl.zeros((BM,), tl.float32), tl.zeros((BM, D), tl.float32)
    state = _attend(queries, k, v, state, scale, base, rows, 0, top if CAUSAL else S, BN, False)
    if CAUSAL:
        state = _attend(queries, k, v, state, scale, base, rows, top, top + BM, BN, True)
    out.store([base + top, 0], (state[2] / state[1][:, None]).to(out.dtype))


def _fitting(calls, out, expected):
    """Those that the GPU has room for. Each must give the right result."""
    kept = {}
    for name, call in calls.items():
        with contextlib.suppress(triton.OutOfResources):
            out.zero_()
            call()
            torch.testing.assert_close(out, expected, rtol=0, atol=expected.abs().max().item() / 64)
            kept[f"Triton:{name}"] = call
    return kept


def products(a, b, expected):
    """The persistent kernel, where rows are aligned; and for a @ b.T of an awkward size, the tutorial's too."""
    (m, k), n, out, calls = a.shape, b.shape[1], torch.empty_like(expected), {}
    units, flipped = torch.cuda.get_device_properties().multi_processor_count, [x.stride(1) > 1 for x in (a, b)]
    is_large = min(m, n) >= 2048 and m == n == k and k % 64 == 0
    tiles = FLOAT8_TILES if a.itemsize == 1 else PERSISTENT_TILES[: 2 if is_large else None]
    for tile in tiles if k % 8 == n % 8 == 0 else ():
        blocks = (tile[0], tile[2]), (tile[2], tile[1])
        pairs = [
            (x.T, block[::-1]) if flip else (x, block) for x, block, flip in zip((a, b), blocks, flipped, strict=True)
        ]
        arrays = [TensorDescriptor.from_tensor(x, list(block)) for x, block in (*pairs, (out, tile[:2]))]
        launch = persistent_gemm[(min(units, triton.cdiv(m, tile[0]) * triton.cdiv(n, tile[1])),)]
        calls[f"persistent {tile}"] = partial(
            launch, *arrays, m, n, k, *tile[:3], *flipped, num_warps=tile[3], num_stages=tile[4]
        )
    for tile in PLAIN_TILES if flipped == [False, True] and not is_large else ():
        if (count := triton.cdiv(m, tile[0]) * triton.cdiv(n, tile[1])) <= 32 * units or tile[0] == 128:
            args = a, b, out, m, n, k, *tile[:3], k % tile[2] == 0, *flipped
            calls[tile] = partial(triton_kernels.ragged_gemm[(count,)], *args, num_warps=tile[3], num_stages=tile[4])
    return _fitting(calls, out, expected)


def attentions(q, k, v, causal, expected):
    (heads, length, depth), out, calls = q.shape, torch.empty_like(q), {}
    for rows, step, warps, stages in (tile for tile in ATTENTION_TILES if tile[1] <= tile[0] or not causal):
        blocks = zip((q, k, v, out), (rows, step, step, rows), strict=True)
        arrays = [TensorDescriptor.from_tensor(x.view(-1, depth), [block, depth]) for x, block in blocks]
        args = *arrays, depth**-0.5 * 1.44269504, length, depth, rows, step, causal
        launch = attention[(length // rows, heads)]
        calls[rows, step, warps, stages] = partial(launch, *args, num_warps=warps, num_stages=stages)
    return _fitting(calls, out, expected)
