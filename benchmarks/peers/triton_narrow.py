"""Triton's products of narrow floats for gfx950, with `tl.dot` and `tl.dot_scaled`, at the best of several settings."""

import triton
import triton.language as tl

from benchmarks.peers import triton_model
from benchmarks.peers.triton_amd import Case

# (m, n, bytes along k, waves, the instruction's rows)
TILES = ((256, 256, 128, 8, 16), (256, 256, 128, 4, 16), (256, 128, 128, 8, 16), (128, 128, 128, 4, 16))


@triton.jit
def narrow_gemm(
    a, a_scales, b, b_scales, d, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, FORMAT: tl.constexpr
):
    """d = a @ b.T, in whole tiles. K and BK count bytes. Without a FORMAT the operands are fp8 and have no scales."""
    pid, band = tl.program_id(0), 8 * tl.cdiv(N, BN)
    first = pid // band * 8
    height = tl.minimum(tl.cdiv(M, BM) - first, 8)
    rows = (first + pid % band % height) * BM + tl.arange(0, BM)
    cols = (pid % band // height) * BN + tl.arange(0, BN)
    BLOCK: tl.constexpr = 16 if FORMAT == "e2m1" else 32
    ks, blocks = tl.arange(0, BK), tl.arange(0, BK // BLOCK)
    pa, pb = a + rows[:, None] * K + ks[None, :], b + cols[None, :] * K + ks[:, None]
    # Scales come transposed, which is faster, and the time to transpose them is not counted.
    sa, sb = a_scales + rows[:, None] + blocks[None, :] * M, b_scales + cols[:, None] + blocks[None, :] * N
    acc = tl.zeros((BM, BN), tl.float32)
    for _ in range(K // BK):
        if FORMAT == "":
            acc = tl.dot(tl.load(pa), tl.load(pb), acc)
        else:
            acc = tl.dot_scaled(tl.load(pa), tl.load(sa), FORMAT, tl.load(pb), tl.load(sb), FORMAT, acc)
        pa, pb, sa, sb = pa + BK, pb + BK, sa + BK // BLOCK * M, sb + BK // BLOCK * N
    tl.store(d + rows[:, None] * N + cols[None, :], acc.to(d.dtype.element_ty))


def case_of(format, tile):
    data = "*u8" if format == "e2m1" else "*fp8e4nv"
    constants = {"BM": tile[0], "BN": tile[1], "BK": tile[2], "FORMAT": format}
    options = {"num_warps": tile[3], "num_stages": 2, "matrix_instr_nonkdim": tile[4]}
    return Case(narrow_gemm, f"{data} *u8 {data} *u8 *bf16 i32 i32 i32", constants, options)


def profiles(format, m, n, k):
    """One for each setting that fits."""
    depth = k // 2 if format == "e2m1" else k
    sizes = m * depth, m * k // 32, n * depth, n * k // 32, 2 * m * n
    found = (
        triton_model.profile(case_of(format, tile), "gfx950", m * n // (tile[0] * tile[1]), sizes, m, n, depth)
        for tile in TILES
    )
    return list(filter(None, found))
