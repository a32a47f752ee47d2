"""Random C expressions without undefined behaviour, for clang to compile both for the GPU and for this CPU."""

import ctypes
import random
import tempfile
from pathlib import Path

import numpy as np

from rocroller import emulator
from tests.emulator.foreign import any_floats
from tests.judges.llvm import compile_opencl, run, tool

INTEGERS = {f"{sign}{bits}": bits for sign in "iu" for bits in (8, 16, 32, 64)}
FLOATS = ("f16", "f32", "f64")
_C_TYPES = {8: "char", 16: "short", 32: "int", 64: "long long"}
_PRELUDE = """
#pragma clang fp contract(off)
typedef _Float16 f16; typedef float f32; typedef double f64;
#define B(name, ...) __builtin_elementwise_##name(__VA_ARGS__)
"""
_PRELUDE += "".join(f"typedef signed {c} i{bits}; typedef unsigned {c} u{bits};\n" for bits, c in _C_TYPES.items())
_PRELUDE = _PRELUDE.replace("long long", "long")
# {a}, {b} and {c} are subexpressions, {k} a constant, {u} an unsigned type that C does not promote, {n} the width.
_INTEGER_FORMS = [
    *(f"({{u}}){{a}} {op} {{b}}" for op in "+-*&|^"),
    "({u}){a} * {b} + {c}",
    "({u}){a} + {k}",
    "({u}){a} * {k}",
    "{a} & {k}",
    "~{a}",
    "{a} & {b} | ~{a} & {c}",
    "({u}){a} << ({b} & {n} - 1)",
    "{a} >> ({b} & {n} - 1)",
    "{a} >> {k} % {n}",
    "(({u}){a} << {k} % {n}) + {b}",
    "{a} / ({b} & {k} % 100 * 2 + 1 | 1)",
    "{a} % ({k} % 100 + 2)",
    "B(min, {a}, {b})",
    "B(max, B(min, {a}, {b}), {c})",
    "B(add_sat, {a}, {b})",
    "B(sub_sat, {a}, {b})",
    "B(bitreverse, {a})",
    "B(popcount, {a})",
    "__builtin_clzg((u{n}){a}, {n})",
    "__builtin_ctzg((u{n}){a}, {n})",
    "__builtin_bswap32({a})",
    "__builtin_rotateleft{n}({a}, {b})",
    "(i64)(i32){a} * (i32){b} >> 32",
    "({a} & 0xFFFFFF) * (u32)({b} & 0xFFFF)",
]
_FLOAT_FORMS = [
    *(f"{{a}} {op} {{b}}" for op in "+-*/"),
    "-{a}",
    "{a} * 0.5f",
    "B(abs, {a})",
    "B(floor, {a})",
    "B(trunc, {a})",
    "B(roundeven, {a})",
    "B(sqrt, {a})",
    "B(maximum, {a}, {b})",
    "B(minimum, B(minimum, {a}, {b}), {c})",
]
_FUSED = "B(fma, {a}, {b}, {c})"  # the CPU rounds an f16 fma twice


def _expression(rng, type_, depth):
    """Leaves depend on the lane or only on the workgroup, so that both ALUs get work."""
    if depth == 0:
        return f"{type_}s[{rng.choice(['i', 'group'])} * 3 + {rng.randrange(3)}]"
    a, b, c = (_expression(rng, type_, rng.randrange(depth)) for _ in range(3))
    other, choice = rng.choice([*INTEGERS, *FLOATS]), rng.random()
    x, y = (_expression(rng, other, rng.randrange(depth)) for _ in range(2))
    if choice < 0.12:
        text = f"{x} {rng.choice(['<', '<=', '==', '!=', '>'])} {y} ? {a} : {b}"
    elif choice < 0.3 and {type_, other} != {"f16", "f64"}:
        text = f"{x} >= 0 && {x} < 127 ? {x} : 0" if other in FLOATS and type_ in INTEGERS else x
    elif type_ in FLOATS:
        text = rng.choice(_FLOAT_FORMS + [_FUSED] * (type_ != "f16")).format(a=a, b=b, c=c)
    else:
        bits, constant = INTEGERS[type_], rng.getrandbits(rng.choice([3, 8, 31]))
        text = rng.choice(_INTEGER_FORMS).format(a=a, b=b, c=c, k=constant, n=bits, u=f"u{max(bits, 32)}")
    return f"(({type_})({text}))"


def _inputs(rng, type_, count):
    dtype = np.dtype(f"{type_[0]}{int(type_[1:]) // 8}")
    if type_ in FLOATS:
        values = np.where(
            rng.random(count) < 0.5, any_floats(rng, dtype, count), rng.normal(0, 30, count).astype(dtype)
        )
        return np.where(np.isnan(values), np.nan, values)
    return np.frombuffer(rng.bytes(count * dtype.itemsize), dtype) >> rng.choice([0, 0, 5, 7], count).astype(dtype)


@np.errstate(all="ignore")
def disagreements(seed, target, count=60, groups=24):
    """The expressions whose values differ between the emulator and the CPU."""
    chooser, rng, types = random.Random(seed), np.random.default_rng(seed), [*INTEGERS, *FLOATS]
    chosen = [(type_, _expression(chooser, type_, 3)) for type_ in chooser.choices(types, k=count)]
    body = "".join(
        f"((SPACE {'f64' if type_ in FLOATS else 'u64'} *)out)[i * {count} + {n}] = {text};\n"
        for n, (type_, text) in enumerate(chosen)
    )
    parameters = "".join(f"SPACE const {type_} *restrict {type_}s, " for type_ in types) + "SPACE u64 *restrict out"
    on_gpu = f"""#define SPACE global\n{_PRELUDE} kernel void f({parameters}) {{
        int group = __builtin_amdgcn_workgroup_id_x(), i = group * 64 + __builtin_amdgcn_workitem_id_x(); {body} }}"""
    on_cpu = f"""#define SPACE\n{_PRELUDE} void f({parameters}) {{
        for (int i = 0; i < {64 * groups}; i++) {{ int group = i / 64; {body} }} }}"""
    inputs = [_inputs(rng, type_, 3 * 64 * groups) for type_ in types]
    emulated, native = np.zeros((2, 64 * groups, count), np.uint64)
    code_object = compile_opencl(on_gpu, target, "-w", "-cl-fp32-correctly-rounded-divide-sqrt")
    emulator.run(code_object, "f", groups, 64, [*inputs, emulated])
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "f.so")
        run(tool("clang"), "-w", "-shared", "-fPIC", "-x", "c", "-", "-lm", "-o", library, stdin=on_cpu.encode())
        ctypes.CDLL(str(library)).f(*(ctypes.c_void_p(array.ctypes.data) for array in [*inputs, native]))
    both_nan = np.isnan(emulated.view(np.float64)) & np.isnan(native.view(np.float64))
    differ = (emulated != native) & ~(both_nan & [type_ in FLOATS for type_, _ in chosen])
    return [
        f"{text}: {emulated[lane, n]:#x}, not {native[lane, n]:#x}"
        for n, ((_, text), lane) in enumerate(zip(chosen, differ.argmax(0), strict=True))
        if differ[lane, n]
    ]
