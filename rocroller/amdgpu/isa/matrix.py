"""Dense matrix instructions. Cycle counts are those of AMD's Matrix Instruction Calculator and the CDNA4 guide."""

from __future__ import annotations

from collections.abc import Iterator

from rocroller.amdgpu.features import Feature
from rocroller.amdgpu.isa.families import Family
from rocroller.amdgpu.isa.rows import Encoding, Matrix
from rocroller.amdgpu.targets import has

_BITS = {"f64": 64, "f32": 32, "xf32": 32, "i32": 32, "f16": 16, "bf16": 16, "i8": 8, "fp8": 8, "bf8": 8}
_FP8_PAIRS = ("bf8_bf8", "bf8_fp8", "fp8_bf8", "fp8_fp8")
F8F6F4_DWORDS = (8, 8, 6, 6, 4)  # of an operand, by its format in cbsz or blgp

_CDNA2, _CDNA3 = Feature.CDNA2_MFMA, Feature.CDNA3_MFMA

# Inputs, m (and n), k, blocks, opcode, passes, and what it needs.
_SHAPES: list[tuple[str, int, int, int, int, int, Feature | None]] = [
    ("f32", 32, 1, 2, 0x40, 16, None),
    ("f32", 16, 1, 4, 0x41, 8, None),
    ("f32", 4, 1, 16, 0x42, 2, None),
    ("f32", 32, 2, 1, 0x44, 16, None),
    ("f32", 16, 4, 1, 0x45, 8, None),
    ("xf32", 16, 8, 1, 0x3E, 4, Feature.XF32_MFMA),
    ("xf32", 32, 4, 1, 0x3F, 8, Feature.XF32_MFMA),
    ("f16", 32, 4, 2, 0x48, 16, None),
    ("f16", 16, 4, 4, 0x49, 8, None),
    ("f16", 4, 4, 16, 0x4A, 2, None),
    ("f16", 32, 8, 1, 0x4C, 16, _CDNA2),
    ("f16", 32, 8, 1, 0x4C, 8, _CDNA3),
    ("f16", 16, 16, 1, 0x4D, 8, _CDNA2),
    ("f16", 16, 16, 1, 0x4D, 4, _CDNA3),
    ("f16", 16, 32, 1, 0x54, 4, Feature.DEEP_MFMA),
    ("f16", 32, 16, 1, 0x55, 8, Feature.DEEP_MFMA),
    ("bf16", 32, 4, 2, 0x63, 16, _CDNA2),
    ("bf16", 32, 4, 2, 0x5D, 16, _CDNA3),
    ("bf16", 16, 4, 4, 0x64, 8, _CDNA2),
    ("bf16", 16, 4, 4, 0x5E, 8, _CDNA3),
    ("bf16", 4, 4, 16, 0x65, 2, _CDNA2),
    ("bf16", 4, 4, 16, 0x5F, 2, _CDNA3),
    ("bf16", 32, 8, 1, 0x66, 16, _CDNA2),
    ("bf16", 32, 8, 1, 0x60, 8, _CDNA3),
    ("bf16", 16, 16, 1, 0x67, 8, _CDNA2),
    ("bf16", 16, 16, 1, 0x61, 4, _CDNA3),
    ("bf16", 32, 2, 2, 0x68, 16, _CDNA2),
    ("bf16", 16, 2, 4, 0x69, 8, _CDNA2),
    ("bf16", 4, 2, 16, 0x6B, 2, _CDNA2),
    ("bf16", 32, 4, 1, 0x6C, 16, _CDNA2),
    ("bf16", 16, 8, 1, 0x6D, 8, _CDNA2),
    ("bf16", 16, 32, 1, 0x35, 4, Feature.DEEP_MFMA),
    ("bf16", 32, 16, 1, 0x37, 8, Feature.DEEP_MFMA),
    ("i8", 32, 4, 2, 0x50, 16, None),
    ("i8", 16, 4, 4, 0x51, 8, None),
    ("i8", 4, 4, 16, 0x52, 2, None),
    ("i8", 32, 8, 1, 0x54, 16, _CDNA2),
    ("i8", 16, 16, 1, 0x55, 8, _CDNA2),
    ("i8", 32, 16, 1, 0x56, 8, _CDNA3),
    ("i8", 16, 32, 1, 0x57, 4, _CDNA3),
    ("i8", 16, 64, 1, 0x36, 4, Feature.DEEP_MFMA),
    ("i8", 32, 32, 1, 0x38, 8, Feature.DEEP_MFMA),
    ("f64", 16, 4, 1, 0x6E, 8, None),
    ("f64", 4, 4, 4, 0x6F, 4, None),
    *((pair, 16, 32, 1, 0x70 + n, 4, Feature.FLOAT8) for n, pair in enumerate(_FP8_PAIRS)),
    *((pair, 32, 16, 1, 0x74 + n, 8, Feature.FLOAT8) for n, pair in enumerate(_FP8_PAIRS)),
    ("f8f6f4", 16, 128, 1, 0x2D, 4, Feature.MICROSCALING),
    ("f8f6f4", 32, 64, 1, 0x2E, 8, Feature.MICROSCALING),
]


def families(processor: str) -> Iterator[Family]:
    """Every row is named as in CDNA3, whatever its mnemonic."""
    for inputs, m, k, blocks, opcode, passes, needs in _SHAPES:
        if (inputs, m) == ("f64", 16) and has(processor, Feature.HALF_RATE_F64_MFMA):
            passes *= 2
        a, _, b = inputs.partition("_")
        result = {"f64": "f64", "i8": "i32"}.get(a, "f32")
        matrix = Matrix(m, m, k, blocks, a, b or a, result, passes)
        input_dwords = "?" if a == "f8f6f4" else m * k * blocks * _BITS[a] // 2048
        sums = f"{result}x{m * m * blocks * _BITS[result] // 2048}"
        signature = f"va:{sums} = va:b32x{input_dwords} va:b32x{input_dwords} vac:{sums}"
        shape = f"{result}_{m}x{m}x{k}"
        name = f"v_mfma_{shape}{f'_{blocks}b' * (blocks > 1)}_{inputs}"
        if has(processor, _CDNA2):
            name += f"/v_mfma_{shape}{inputs}" + "_1k" * (a == "bf16" and input_dwords == 2)
        yield Family(Encoding.MFMA, opcode, name, signature, "", needs, matrix)
        if a == "f8f6f4":
            name, signature = f"v_mfma_scale_{shape}_{inputs}", f"{signature} v:b32 v:b32"
            yield Family(Encoding.MFMA, opcode, name, signature, "scaled", needs, matrix)
