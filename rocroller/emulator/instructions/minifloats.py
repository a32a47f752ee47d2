"""The 8-, 6- and 4-bit float formats, and the conversions to and from them."""

from __future__ import annotations

import re
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from rocroller.amdgpu.features import Feature
from rocroller.amdgpu.machine import Instruction
from rocroller.amdgpu.targets import has
from rocroller.emulator.batch import Execute
from rocroller.emulator.findings import Array, Unsupported
from rocroller.emulator.instructions.operands import Context, evaluation, numbers, reader, select_sdwa, signed_by
from rocroller.emulator.waves import FP16_OVERFLOW, MODE, ZERO, Registers

_OCP: dict[str, type[np.generic]] = {
    "f32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp8": ml_dtypes.float8_e4m3fn,
    "bf8": ml_dtypes.float8_e5m2,
    "fp6": ml_dtypes.float6_e2m3fn,
    "bf6": ml_dtypes.float6_e3m2fn,
    "fp4": ml_dtypes.float4_e2m1fn,
}
_FNUZ: dict[str, type[np.generic]] = {"fp8": ml_dtypes.float8_e4m3fnuz, "bf8": ml_dtypes.float8_e5m2fnuz}
_CONVERSION = re.compile(r"v_cvt_(scalef32_)?(sr_)?(2xpk16_|pk32_|pk_)?(b?f(?:p?\d+))_(b?f(?:p?\d+))$")
_ITEMS = {None: 1, "pk_": 2, "pk32_": 32, "2xpk16_": 32}


def dtype_of(name: str, processor: str) -> np.dtype[Any]:
    return np.dtype(_FNUZ[name] if name in _FNUZ and has(processor, Feature.FNUZ) else _OCP[name])


def width_of(name: str) -> int:
    return int(name.lstrip("bfpix"))


@cache
def _values(dtype: np.dtype[Any]) -> Array:
    return np.arange(1 << 8 * dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype).astype(np.float32)


@cache
def _largest(dtype: np.dtype[Any]) -> float:
    return float(_values(dtype)[np.isfinite(_values(dtype))].max())


def decoded(bits: Array, dtype: np.dtype[Any]) -> Array:
    return bits.view(np.float32) if dtype.itemsize == 4 else _values(dtype).take(bits)


def unpacked(words: list[Array], width: int, count: int) -> list[Array]:
    """Items fill registers from bit 0 up, across their borders."""
    found = []
    for word, shift in (divmod(item * width, 32) for item in range(count)):
        bits = words[word] >> shift if shift else words[word]
        if shift + width > 32:
            bits = bits | words[word + 1] << 32 - shift
        found.append(bits if shift + width == 32 else bits & (1 << width) - 1)
    return found


def packed(items: list[Array], width: int) -> list[Array]:
    words = [ZERO] * -(-len(items) * width // 32)
    for position, bits in enumerate(items):
        word, shift = divmod(position * width, 32)
        words[word] = words[word] | bits << shift
        if shift + width > 32:
            words[word + 1] = bits >> 32 - shift
    return words


def _encoded(value: Array, dtype: np.dtype[Any], mode: Array) -> Array:
    """Round to nearest even. A finite value that is too large saturates if MODE says so."""
    if dtype.itemsize < 4:
        largest = _largest(dtype)
        value = np.where((mode & FP16_OVERFLOW != 0) & np.isfinite(value), np.clip(value, -largest, largest), value)
    return value.astype(dtype).view(f"u{dtype.itemsize}").astype(np.uint32)


def converts(name: str) -> bool:
    match = name.startswith("v_cvt_") and _CONVERSION.match(name)
    return bool(match and min(width_of(match[4]), width_of(match[5])) <= 8)


def bind(instruction: Instruction, context: Context) -> Execute:
    match = _CONVERSION.match(instruction.row.name)
    assert match
    scaled, stochastic, packing, to, from_ = match.groups()
    if stochastic:
        raise Unsupported("stochastic rounding")
    result, *operands = instruction.operands
    reads = [MODE, *numbers([instruction.operands[position] for position in instruction.row.reads])]
    count, op_sel = _ITEMS[packing], instruction.modifier("op_sel")
    scale = reader(operands.pop()) if scaled else None
    narrows, (to_width, from_width) = width_of(to) <= 8, map(width_of, (to, from_))
    to_dtype, from_dtype = dtype_of(to, context.processor), dtype_of(from_, context.processor)
    sources = [
        signed_by(instruction, index, select_sdwa(instruction, index, reader(part)), 32)
        for index, operand in enumerate(operands)
        for part in ([operand] if isinstance(operand, int) else map(operand.part, range(operand.count)))
    ]
    # op_sel picks which byte or half holds the narrow items: its low bits for the source, its high bits for the result.
    taken, given = count * from_width, count * to_width
    source_shift = 0 if taken >= 32 else 16 * (op_sel & 1) if taken == 16 else 8 * (op_sel & 3)
    result_shift = 16 * (op_sel >> 3) if given == 16 else 8 * (op_sel >> 2)
    kept = 0xFFFFFFFF ^ (1 << given) - 1 << result_shift if given < 32 else 0

    def convert(registers: Registers) -> list[Array]:
        words = [source(registers) >> source_shift for source in sources]
        values = [decoded(bits, from_dtype) for bits in unpacked(words, from_width, count)]
        if packing == "2xpk16_":
            values = [value for pair in zip(values[:16], values[16:], strict=True) for value in pair]
        if scale:
            exponent = (scale(registers) >> 23 & 0xFF).astype(np.int32) - 127
            values = [np.ldexp(value, -exponent if narrows else exponent) for value in values]
            values = [np.where(exponent == 128, np.float32("nan"), value) for value in values]
        words = packed([_encoded(value, to_dtype, registers[MODE]) for value in values], to_width)
        return [words[0] << result_shift | registers[result.first] & kept] if kept else words

    return evaluation(convert, reads, numbers([result]))
