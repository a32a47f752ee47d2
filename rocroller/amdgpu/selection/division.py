"""Division and square roots, correctly rounded: the hardware's estimates refined by Newton's method."""

from __future__ import annotations

from rocroller.amdgpu.registers import VCC
from rocroller.amdgpu.selection.emitter import Emitter
from rocroller.amdgpu.virtual import ONES, Value

_ZERO_OR_INFINITY = 0x260  # as v_cmp_class names them; -infinity is left out


def _power32(exponent: int) -> int:
    return 127 + exponent << 23


def _power64(exponent: int) -> tuple[int, int]:
    return 0, 1023 + exponent << 20


def divide(e: Emitter, numerator: Value, denominator: Value) -> Value:
    """v_div_scale moves the operands away from overflow and underflow, and v_div_fmas undoes that."""
    wide = type(numerator) is tuple
    kind, one = ("f64", _power64(0)) if wide else ("f32", _power32(0))
    numerator, denominator, fma = e.held("v", numerator), e.held("v", denominator), f"v_fma_{kind}"
    bottom, _ = e.valu_with_mask(f"v_div_scale_{kind}", denominator, denominator, numerator)
    top, scaled = e.valu_with_mask(f"v_div_scale_{kind}", numerator, denominator, numerator)
    inverse = e.valu(f"v_rcp_{kind}", bottom)
    for _ in range(1 + wide):
        inverse = e.valu(fma, inverse, e.valu(fma, bottom, inverse, one, neg=1), inverse)
    quotient = e.valu(f"v_mul_{kind}", top, inverse)
    if not wide:
        quotient = e.valu(fma, e.valu(fma, bottom, quotient, top, neg=1), inverse, quotient)
    remainder = e.valu(fma, bottom, quotient, top, neg=1)
    first = len(e.code)
    e.emit("s_mov_b64", (VCC, scaled))
    quotient = e.valu(f"v_div_fmas_{kind}", remainder, inverse, quotient)
    e.glue(first)
    return e.valu(f"v_div_fixup_{kind}", quotient, denominator, numerator)


def square_root32(e: Emitter, x: Value) -> Value:
    """The estimate is within one unit, so the signs of two residues choose among it and its neighbours."""
    tiny = e.valu("v_cmp_gt_f32", _power32(-96), x)
    x = e.valu("v_cndmask_b32", x, e.valu("v_mul_f32", _power32(32), x), tiny)
    root = estimate = e.valu("v_sqrt_f32", x)
    for step, better_when in ((ONES, "v_cmp_ge_f32"), (1, "v_cmp_lt_f32")):
        neighbour = e.valu("v_add_u32", step, estimate)
        residue = e.valu("v_fma_f32", neighbour, estimate, x, neg=1)
        root = e.valu("v_cndmask_b32", root, neighbour, e.valu(better_when, 0, residue))
    root = e.valu("v_cndmask_b32", root, e.valu("v_mul_f32", _power32(-16), root), tiny)
    return e.valu("v_cndmask_b32", root, x, e.valu("v_cmp_class_f32", x, _ZERO_OR_INFINITY))


def square_root64(e: Emitter, x: Value) -> Value:
    """Goldschmidt's iteration refines the root together with half of its reciprocal."""
    tiny = e.valu("v_cmp_gt_f64", _power64(-767), x)
    x = e.valu("v_ldexp_f64", x, e.valu("v_cndmask_b32", 0, 256, tiny))
    inverse = e.valu("v_rsq_f64", x)
    root, half = e.valu("v_mul_f64", x, inverse), e.valu("v_mul_f64", inverse, _power64(-1))
    error = e.valu("v_fma_f64", half, root, _power64(-1), neg=1)
    root, half = e.valu("v_fma_f64", root, error, root), e.valu("v_fma_f64", half, error, half)
    for _ in range(2):
        root = e.valu("v_fma_f64", e.valu("v_fma_f64", root, root, x, neg=1), half, root)
    root = e.valu("v_ldexp_f64", root, e.valu("v_cndmask_b32", 0, -128 & ONES, tiny))
    special = e.valu("v_cmp_class_f64", x, _ZERO_OR_INFINITY)
    return tuple([e.valu("v_cndmask_b32", *words, special) for words in zip(root, x, strict=True)])
