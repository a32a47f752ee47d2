"""Triton's AMD code under our cycle model, at the best of several settings."""

from functools import cache

import numpy as np

import rocroller as rr
from benchmarks.peers import triton_kernels as kernels
from benchmarks.peers.triton_amd import CASES, Case, compile_case
from rocroller.amdgpu.targets import TARGETS
from rocroller.emulator import Blank

# (m, n, k, waves)
PRODUCT_TILES = (
    *((256, 256, 64, 8), (256, 256, 32, 8), (256, 128, 64, 8), (128, 128, 64, 4), (128, 64, 64, 4), (64, 64, 128, 4)),
    *((32, 32, 256, 4), (16, 32, 256, 2), (16, 16, 256, 1)),
)
ATTENTION_TILES = ((128, 4, 1), (128, 4, 2), (256, 8, 1), (256, 8, 2))  # rows, waves, stages
_compiled = {}


def profile(case, target, grid, array_bytes, *numbers):
    """None if the kernel needs more LDS than the chip has."""
    if (key := repr((case, target))) not in _compiled:
        _compiled[key] = compile_case(case, target)
    code, about = _compiled[key].asm["hsaco"], _compiled[key].metadata
    if about.shared > TARGETS[target].shared_bytes:
        return None
    args = [*map(Blank, array_bytes), *(np.float32(n) if isinstance(n, float) else np.int32(n) for n in numbers)]
    return rr.emulator.profile(code, about.name, grid, 64 * about.num_warps, [*args, None, None], about.shared)


def _fastest(profiles):
    return min(filter(None, profiles), key=lambda each: each.cycles)


@cache
def best_product(target, m, n, k, form="a@b.T"):
    """The tutorial's float16 product, among the tiles that are not far too few or too many."""

    def count(tile):
        return -(-m // tile[0]) * -(-n // tile[1])

    def at(tile):
        constants = {"BM": tile[0], "BN": tile[1], "BK": tile[2], "WHOLE": k % tile[2] == 0}
        constants |= {"A_T": "a.T" in form, "B_T": "b.T" in form}
        options = {"num_warps": tile[3], "num_stages": 2, "matrix_instr_nonkdim": 16}
        ragged = tuple(place for place, size in enumerate((m, n, k), 3) if size % 16)
        case = Case(kernels.ragged_gemm, "*fp16 " * 3 + "i32 " * 3, constants, options, ragged)
        return profile(case, target, count(tile), (2 * m * k, 2 * n * k, 2 * m * n), m, n, k)

    units = TARGETS[target].compute_units
    fewest = min(units // 4, count(PRODUCT_TILES[-1]) // 4)
    most = max(8 * units, 4 * count(PRODUCT_TILES[0]))
    return _fastest(at(tile) for tile in PRODUCT_TILES if fewest <= count(tile) <= most)


def best_attention(target, heads, length, depth, causal):
    def at(rows, waves, stages):
        case = CASES["attention"]._replace(
            function=kernels.causal_attention if causal else kernels.attention,
            constants={"D": depth, "BM": rows, "BN": 64},
            options={"num_warps": waves, "num_stages": stages},
        )
        return profile(case, target, (length // rows, heads), [2 * heads * length * depth] * 4, 0.1, length)

    return _fastest(at(*tile) for tile in ATTENTION_TILES)
