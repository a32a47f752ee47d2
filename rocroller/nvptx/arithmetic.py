"""PTX's spelling of the primitive operations and casts. Every rounding is named, so that ptxas contracts nothing."""

from __future__ import annotations

from functools import cache

from rocroller.ir import dtypes, ops
from rocroller.ir.dtypes import DType
from rocroller.ir.ops import Op
from rocroller.nvptx.targets import TYPE_NAMES

# {t} is the operands' type, {b} the untyped one of that width, and {s} the signed one. Operands follow unless named.
_ON_ANY = {
    ops.AND: "and.{b}",
    ops.OR: "or.{b}",
    ops.XOR: "xor.{b}",
    ops.INVERT: "not.{b}",
    ops.EQUAL: "setp.eq.{t}",
    ops.LESS: "setp.lt.{t}",
    ops.LESS_EQUAL: "setp.le.{t}",
    ops.GREATER: "setp.gt.{t}",
    ops.GREATER_EQUAL: "setp.ge.{t}",
    ops.WHERE: "selp.{b} {{0}}, {{2}}, {{3}}, {{1}}",
    ops.BITCAST: "mov.{b}",
}
_ON_INTEGERS = _ON_ANY | {
    ops.ADD: "add.{t}",
    ops.SUBTRACT: "sub.{t}",
    ops.MULTIPLY: "mul.lo.{t}",
    ops.MULTIPLY_HIGH: "mul.hi.{t}",
    ops.NEGATIVE: "neg.{s}",
    ops.MINIMUM: "min.{t}",
    ops.MAXIMUM: "max.{t}",
    ops.NOT_EQUAL: "setp.ne.{t}",
    ops.SHIFT_LEFT: "shl.{b}",
    ops.SHIFT_RIGHT: "shr.{t}",
    ops.LEADING_ZEROS: "clz.{b}",
}
_ON_FLOATS = _ON_ANY | {
    ops.ADD: "add.rn.{t}",
    ops.SUBTRACT: "sub.rn.{t}",
    ops.MULTIPLY: "mul.rn.{t}",
    ops.DIVIDE: "div.rn.{t}",
    ops.FMA: "fma.rn.{t}",
    ops.SQRT: "sqrt.rn.{t}",
    ops.NEGATIVE: "neg.{t}",
    ops.ABSOLUTE: "abs.{t}",
    ops.FMIN: "min.{t}",
    ops.FMAX: "max.{t}",
    ops.MINIMUM: "min.NaN.{t}",
    ops.MAXIMUM: "max.NaN.{t}",
    ops.NOT_EQUAL: "setp.neu.{t}",
    ops.FLOOR: "cvt.rmi.{t}.{t}",
    ops.CEIL: "cvt.rpi.{t}.{t}",
    ops.TRUNC: "cvt.rzi.{t}.{t}",
    ops.RINT: "cvt.rni.{t}.{t}",
    ops.NATIVE_EXP2: "ex2.approx.ftz.{t}",
    ops.NATIVE_LOG2: "lg2.approx.ftz.{t}",
    ops.NATIVE_RECIPROCAL: "rcp.approx.ftz.{t}",
    ops.NATIVE_RSQRT: "rsqrt.approx.ftz.{t}",
}


def register_type(dtype: DType) -> str:
    """PTX's smallest register has 16 bits. A byte is in the low half of one, beside anything."""
    return "pred" if dtype == dtypes.bool_ else f"b{max(8 * dtype.itemsize, 16)}"


@cache
def spelling(op: Op, operand: DType, result: DType) -> str:
    """A format string that takes the result and then the operands. `operand` is the last one's type."""
    if op is ops.CAST:
        return _cast(operand, result)
    form = (_ON_FLOATS if operand in dtypes.FLOATS else _ON_INTEGERS)[op]
    form = form.format(t=TYPE_NAMES[operand], b=register_type(operand), s=f"s{8 * operand.itemsize}")
    if op in (ops.SHIFT_LEFT, ops.SHIFT_RIGHT) and operand.itemsize == 8:
        return f"{{{{ .reg .b32 count; cvt.u32.u64 count, {{2}}; {form} {{0}}, {{1}}, count; }}}}"
    return f"{form};" if " " in form else f"{form} {', '.join(f'{{{n}}}' for n in range(op.arity + 1))};"


def _cast(operand: DType, result: DType) -> str:
    if operand == dtypes.bfloat16:
        return "{{ .reg .b16 low; mov.b16 low, 0; mov.b32 {0}, {{low, {1}}}; }}"
    if operand == dtypes.float8_e4m3fn:
        registers = ".reg .b32 pair; .reg .b16 low, high;"
        return (
            "{{ " + registers + " cvt.rn.f16x2.e4m3x2 pair, {1}; mov.b32 {{low, high}}, pair; cvt.f32.f16 {0}, low; }}"
        )
    if result in dtypes.FLOATS:
        rounding = ".rn" if operand in dtypes.INTEGERS or result.itemsize < operand.itemsize else ""
    else:
        rounding = ".rzi" if operand in dtypes.FLOATS else ""
    return f"cvt{rounding}.{TYPE_NAMES[result]}.{TYPE_NAMES[operand]} {{0}}, {{1}};"
