"""Narrow products keep their meaning through the passes, which also checks NVIDIA's lane programs without a GPU."""

import re
from dataclasses import replace

import numpy as np
import pytest

import rocroller as rr
from rocroller.amdgpu.targets import TARGETS as AMD
from rocroller.ir.config import Config
from rocroller.ir.evaluate import evaluate
from rocroller.ir.verify import verify
from rocroller.nvptx.targets import TARGETS as NVIDIA
from rocroller.passes.context import Context
from rocroller.passes.pipeline import PIPELINE, lower
from tests.frontend.tracing import traced
from tests.narrow import hopper
from tests.narrow.formats import assert_product
from tests.narrow.test_products import E2M1, E2M3, E4M3, E5M2, E8M0, Operand, instructions_of, multiply

WGMMA = "wgmma.mma_async.sync.aligned.m64n32k32.f32."
CASES = {
    "fp8": ("sm_90", Operand(E4M3), Operand(E5M2), WGMMA + "e4m3.e5m2"),
    "fp8 in blocks": ("sm_90", Operand(E4M3, rr.float32, 128), Operand(E4M3, rr.float32, 128), WGMMA + "e4m3.e4m3"),
    "mxfp4 weights": ("sm_90", Operand(rr.bfloat16), Operand(E2M1, E8M0), "k16.f32.bf16.bf16"),
    "widened fp8": ("sm_80", Operand(E5M2), Operand(E2M3, E8M0), "f32.bf16.bf16.f32"),
    "int8 in blocks": ("sm_80", Operand(rr.int8, rr.float32, 128), Operand(rr.int4), "s32.s8.s8.s32"),
    "scaled": ("gfx950", Operand(E2M3, E8M0), Operand(E2M1, E8M0, packs=False), "scale_f32_16x16x128_f8f6f4"),
}


@pytest.mark.parametrize("transposes", [True, False], ids=["a @ b.T", "a @ b"])
@pytest.mark.parametrize("name", CASES)
def test_the_passes_keep_the_meaning(name, transposes):
    target, left, right, instruction = CASES[name]
    (a, a_meaning), (b, b_meaning) = left.make((70, 272), 1), right.make((48, 272), 2)
    b = b if transposes else tuple(x if x is None else np.asfortranarray(x) for x in b)

    def product(a, b):
        return left.read(*a) @ right.read(*b).T

    options = {"tile": (64, 32, 128 if "16." not in instruction else 32)}
    program, facts, arguments, trace = traced(product, a, b, **options)
    context = Context((AMD | NVIDIA)[target], Config(**options), facts)
    for step in PIPELINE:
        before, program = program, step(program, context)
        verify(program, facts.values, step.__name__)
        if step is PIPELINE[-1] or (program is not before and ".narrow." in step.__module__):
            assert_product(evaluate(program, facts.values, arguments)[trace.result.name], a_meaning, b_meaning)
    (found,) = instructions_of(rr.kernel(product, **options).compile(a, b, target=target))
    assert found.endswith(instruction)


@pytest.mark.parametrize(("math", "instruction"), [("fast", "e4m3.e4m3"), ("exact", "bf16.bf16")])
def test_the_option_math_says_how_float8_is_summed(math, instruction):
    operand = rr.spec((512, 512), E4M3)
    compiled = rr.kernel(lambda a, b: a @ b.T, math=math, tile=(64, 32, 128)).compile(operand, operand, target="sm_90")
    assert [name.endswith(instruction) for name in instructions_of(compiled)] == [True]
    assert "add.rn.f32" not in compiled.assembly


TILES = (128, 256, 128), (192, 160, 128), (64, 192, 256)


def small_integers(rows, depth):
    """Their sums over 128 of k fit the 14 bits that the tensor cores keep. Those over thousands do not."""
    return np.random.default_rng(rows).integers(0, 8, (rows, depth)).astype(E4M3)


@pytest.mark.parametrize("tile", TILES, ids=str)
def test_float8_sums_move_to_float32_in_pieces(tile):
    a, b, options = (
        small_integers(tile[0] + 8, 1168),
        small_integers(tile[1] - 8, 1168),
        {"tile": tile, "stream_k": "off"},
    )
    program, facts, arguments, trace = traced(lambda a, b: a @ b.T, a, b)
    lowered = lower(program, Context(replace(NVIDIA["sm_90"], compute_units=1), Config(**options), facts), verify=True)
    result = evaluate(lowered, facts.values, arguments)[trace.result.name]
    np.testing.assert_array_equal(result, np.float64(a) @ np.float64(b).T)
    assembly = rr.kernel(lambda a, b: a @ b.T, **options).compile(a, b, target="sm_90").assembly
    assert set(re.findall("01*", "".join(re.findall(r"wgmma\.mma_async.*(\d), 1, 1;", assembly)))) == {"0111"}


@pytest.mark.parametrize("device", ["cuda:0"], indirect=True)
@pytest.mark.parametrize("tile", [None, *TILES], ids=str)
def test_long_float8_sums_are_exact_on_cuda(device, tile):
    a, b = small_integers(2200, 4112), small_integers(2104, 4112)
    np.testing.assert_array_equal(rr.kernel(lambda a, b: a @ b.T, tile=tile)(a, b), np.float32(a) @ np.float32(b).T)


@pytest.mark.parametrize("device", ["cuda:0"], indirect=True)
@pytest.mark.parametrize("name", CASES)
def test_on_cuda(device, name):
    left, right = CASES[name][1:3]
    result, a, b, (instruction,) = multiply(left, right, (200, 136, 1040), stream_k="off")
    expected = None
    if instruction.startswith("wgmma") and instruction.endswith("bf16"):
        expected = hopper.truncating_product(a.astype(rr.bfloat16), b.astype(rr.bfloat16))
    elif instruction.startswith("wgmma"):
        expected = hopper.float8_product(*left.make(a.shape, 1)[0], *right.make(b.shape, 2)[0])
    assert_product(result, a, b, expected=expected)
