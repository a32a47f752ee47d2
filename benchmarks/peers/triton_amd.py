"""Compile the peer kernels with Triton for an AMD target; no GPU is needed."""

import tempfile
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from benchmarks.peers import triton_kernels as kernels


class Case(NamedTuple):
    function: triton.JITFunction
    types: str
    constants: dict[str, int]
    options: dict[str, int]
    ragged: tuple[int, ...] = ()  # the places of the integers that are not multiples of 16


def _gemm(tile, waves):
    options = {"num_warps": waves, "num_stages": 2, "matrix_instr_nonkdim": 16}
    return Case(kernels.gemm, "*fp16 " * 3 + "i32 " * 6, {"BM": tile, "BN": tile, "BK": 64}, options)


CASES = {
    "saxpby": Case(kernels.saxpby, "*fp32 *fp32 *fp32 fp32 fp32 i32", {"BLOCK": 1024}, {"num_warps": 4}),
    "softmax": Case(kernels.softmax, "*fp16 *fp16 i32 i32", {"BLOCK": 4096}, {"num_warps": 4}),
    "gemm128": _gemm(128, waves=4),
    "gemm256": _gemm(256, waves=8),
    "attention": Case(
        kernels.attention, "*fp16 " * 4 + "fp32 i32", {"D": 128, "BM": 128, "BN": 64}, {"num_warps": 4, "num_stages": 1}
    ),
}


def compile_case(case, target):
    """Compile a case (or the one of that name) from cold, leaving the user's Triton cache alone.

    Pointers and integers are declared multiples of 16, as Triton specialises them on typical arguments.
    The result's `asm["hsaco"]` takes `metadata.shared` bytes of dynamic LDS and two trailing null pointers."""
    function, spelled, constants, options, ragged = CASES[case] if isinstance(case, str) else case
    types = spelled.split()
    signature = dict(zip(function.arg_names, types + ["constexpr"] * len(constants), strict=True))
    attributes = {
        (position,): [["tt.divisibility", 16]] + ([["tt.pointer_range", 32]] if kind[0] == "*" else [])
        for position, kind in enumerate(types)
        if kind != "fp32" and position not in ragged
    }
    source = ASTSource(function, signature, constants, attributes)
    with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope(), triton.knobs.compilation.scope():
        triton.knobs.cache.dir = folder
        triton.knobs.compilation.always_compile = True
        return triton.compile(source, target=GPUTarget("hip", target, 64), options=options)
