"""A compiled kernel as a C header: its code object, and a function that checks the guards and launches through HIP."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rocroller.compiler import targets
from rocroller.compiler.lowering import Lowering
from rocroller.compiler.traces import Trace
from rocroller.frontend import trees
from rocroller.ir import dtypes
from rocroller.ir.errors import FileError, TargetError
from rocroller.ir.expr import Call, Expr, Var, product, terms_of
from rocroller.ir.nodes import Buffer, Role
from rocroller.ir.plan import Launch, Repeat, Scalar, Step

_TYPES = {dtype: f"{dtype.name}_t" for dtype in dtypes.INTEGERS}
_TYPES |= {dtypes.float32: "float", dtypes.float64: "double", dtypes.bool_: "uint8_t"}

# Host integers never wrap, so they are computed in 128 bits. Host floats are doubles.
_FUNCTIONS = {
    "floordiv": "rocroller_floordiv({0}, {1})",
    "mod": "({0} - rocroller_floordiv({0}, {1}) * {1})",
    "xor": "({} ^ {})",
    "min": "({0} < {1} ? {0} : {1})",
    "max": "({0} > {1} ? {0} : {1})",
    "clip": "({0} < {1} ? {1} : {0} > {2} ? {2} : {0})",
    "select": "({} ? {} : {})",
    "choose": "({} ? {} : {})",
    "negative": "({} < 0)",
    "zero": "({} == 0)",
    "not": "(!{})",
    "division_shift": "rocroller_bit_length({} - 1)",
    "division_multiplier": "rocroller_multiplier({}, {})",
    "bit_length": "rocroller_bit_length({0} < 0 ? -{0} : {0})",
    "truediv": "((double){} / {})",
    "neg": "(-{})",
    "abs": "({0} < 0 ? -{0} : {0})",
    "float": "((double){})",
    "int": "((__int128){})",
    "bool": "({} != 0)",
    "pow": "pow({}, {})",
    "np.sqrt": "sqrt({})",
    "np.float32": "((float){})",
    "np.float64": "((double){})",
}
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_FUNCTIONS |= {name: f"({{}} {sign} {{}})" for name, sign in _OPERATORS.items()}

_PRELUDE = """\
#include <hip/hip_runtime_api.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>

#ifndef ROCROLLER_HOST_FUNCTIONS
#define ROCROLLER_HOST_FUNCTIONS
static inline __int128 rocroller_floordiv(__int128 a, __int128 b) {
    return b ? a / b - (a % b != 0 && (a < 0) != (b < 0)) : 0;
}
static inline __int128 rocroller_bit_length(__int128 x) {
    return x > 0 ? 1 + rocroller_bit_length(x >> 1) : 0;
}
static inline __int128 rocroller_multiplier(__int128 divisor, int bits) {
    return divisor > 0 ? ((((__int128)1 << rocroller_bit_length(divisor - 1)) - divisor) << bits) / divisor + 1 : 0;
}
#endif
"""

_LOAD = """\
/* Loads the code on the current device. Unload `module` when no launch needs it. */
static inline hipError_t {name}_load({name}_code *code) {{
    hipError_t status = hipModuleLoadData(&code->module, {name}_code_object);
{functions}
    return status;
}}
"""

_LAUNCH = """\
size_t size = sizeof packed;
void *extra[] = {{HIP_LAUNCH_PARAM_BUFFER_POINTER, &packed, HIP_LAUNCH_PARAM_BUFFER_SIZE, &size, HIP_LAUNCH_PARAM_END}};
hipError_t status = hipModuleLaunchKernel(
    code->{kernel}, (unsigned){workgroups}, 1, 1, {workgroup}, 1, 1, 0, stream, NULL, extra);
if (status != hipSuccess) return status;"""


def format_header(trace: Trace, made: Lowering) -> str:
    if not targets.is_amd(made.target):
        raise TargetError.at(f"A header launches through HIP, which does not run {made.target}.")
    return "\n".join(_Header(trace, made).lines()) + "\n"


def _comment(text: object) -> str:
    return "/* " + re.sub(r"[^ -~]|[*\\?]", "_", str(text)) + " */"


def _indented(lines: Sequence[str]) -> list[str]:
    return ["    " + line for line in lines]


class _Header:
    def __init__(self, trace: Trace, made: Lowering) -> None:
        self._made, self._trace, self._executable = made, trace, made.executable
        self._name = "rr_" + re.sub(r"[^0-9A-Za-z]", "_", trace.program.name)
        self._fields: list[str] = []
        self._variables: dict[Any, str] = {}
        for symbol in (*trace.symbols, *(buffer for buffer, _ in trace.captures)):
            self._declare(symbol, made.request.values)
        self._allocated = self._names_of_allocated()

    def _declare(self, symbol: Buffer | Var, examples: Any) -> None:
        if isinstance(symbol, Var):
            dtype = np.asarray(examples[symbol.key]).dtype
            kind = _TYPES.get(dtype, "float")
            self._fields.append(f"{kind} {symbol};")
            self._variables[symbol] = f"(({'double' if dtype in dtypes.FLOATS else '__int128'})args->{symbol})"
            return
        name, rank, const = symbol.name, len(symbol.shape), "const " * (symbol not in self._trace.written)
        self._fields.append(f"{const}void *{name}_data; {_comment(symbol.dtype)}")
        self._fields += [f"int64_t {name}_shape[{rank}], {name}_strides[{rank}];"] if rank else []
        self._variables[symbol] = f"{name}_data"
        self._variables[symbol.address] = f"((__int128)(uintptr_t)args->{name}_data)"
        for field, variables in (("shape", symbol.shape), ("strides", symbol.strides)):
            self._variables.update({v: f"((__int128)args->{name}_{field}[{n}])" for n, v in enumerate(variables)})

    def _names_of_allocated(self) -> dict[Buffer, str]:
        returned = list(dict.fromkeys(x.name for x in trees.leaves_of(self._trace.result) if isinstance(x, Buffer)))
        names = {}
        for place, buffer in enumerate(self._executable.allocated):
            number = returned.index(buffer.name) if buffer.role is Role.RESULT else place
            name = names[buffer] = f"{buffer.role.value}{number}"
            zeroed = ", zeroed" * (buffer.role in (Role.STATUS, Role.LOG))
            self._fields.append(f"void *{name}; {_comment(f'{buffer.dtype}{list(buffer.shape)}{zeroed}')}")
            if buffer.role is Role.STATUS:
                checks = enumerate(self._executable.checks)
                self._fields += [_comment(f"{name}[{n}] is set on: {check.message}") for n, check in checks]
        self._variables.update(names)
        return names

    def _spelled(self, x: Any) -> str:
        if isinstance(x, Var):
            return self._variables[x]
        if isinstance(x, Call) and x.function == "and":
            return "(" + " && ".join(map(self._spelled, x.args)) + ")"
        if isinstance(x, Call) and x.function in _FUNCTIONS:
            return _FUNCTIONS[x.function].format(*map(self._spelled, x.args))
        if isinstance(x, Call):
            cause = f"Kernel {self._executable.name} has the host compute `{x.function}`, which a C header cannot."
            raise FileError.at(cause, fix="compute that number outside the kernel, and pass it")
        if isinstance(x, Expr):
            terms = [" * ".join(map(self._spelled, (c, *atoms))) for atoms, c in terms_of(x).items()]
            return "(" + " + ".join(terms) + ")"
        if isinstance(x, int):
            high, low = divmod(x, 1 << 62)
            return f"((__int128){x:d})" if abs(x) < 1 << 62 else f"({self._spelled(high)} * {1 << 62} + {low})"
        return f"({float(x).hex() if math.isfinite(x) else str(x).replace('inf', 'INFINITY').replace('nan', 'NAN')})"

    def lines(self) -> Iterator[str]:
        name, code, launches = self._name, self._made.code_object, self._executable.launches
        yield _comment(f"{self._executable.name}, compiled for {self._made.target} by rocroller.")
        yield f"#ifndef {name.upper()}_H\n#define {name.upper()}_H\n{_PRELUDE}"
        yield "/* Strides count elements. Results and workspaces are C-contiguous, and aligned to 256 bytes. */"
        yield from ["typedef struct {", *_indented(self._fields), f"}} {name}_args;\n"]
        functions = [f"hipFunction_t {launch.kernel};" for launch in launches]
        yield from ["typedef struct {", *_indented(["hipModule_t module;", *functions]), f"}} {name}_code;\n"]
        yield f"static const unsigned char {name}_code_object[] __attribute__((aligned(8))) = {{"
        yield from ("    " + ",".join(map(str, code[at : at + 28])) + "," for at in range(0, len(code), 28))
        yield "};\n"
        finding = '    if (status == hipSuccess) status = hipModuleGetFunction(&code->{0}, code->module, "{0}");'
        yield _LOAD.format(name=name, functions="\n".join(finding.format(launch.kernel) for launch in launches))
        for buffer, field in self._allocated.items():
            yield f"static inline size_t {name}_bytes_of_{field}(const {name}_args *args) {{\n    (void)args;"
            yield f"    return (size_t){self._spelled(product(buffer.shape) * buffer.dtype.itemsize)};\n}}\n"
        yield "/* Gives hipErrorInvalidValue, and launches nothing, where the arguments break an assumption. */"
        yield f"static inline hipError_t {name}("
        yield f"    const {name}_code *code, const {name}_args *args, hipStream_t stream) {{"
        for guard in self._made.required:
            yield f"    {_comment(guard.reason)}"
            yield f"    if (!{self._spelled(guard.condition)}) return hipErrorInvalidValue;"
        yield from _indented(self._steps(self._executable.steps))
        yield "    return hipSuccess;\n}\n#endif"

    def _steps(self, steps: Sequence[Step]) -> list[str]:
        lines = []
        for step in steps:
            if isinstance(step, Repeat):
                at = self._variables[step.variable] = step.variable.key
                stop, stride = self._spelled(step.stop), self._spelled(step.step)
                lines += [f"for (__int128 {at} = 0; {at} < {stop}; {at} += {stride}) {{"]
                lines += [*_indented(self._steps(step.steps)), "}"]
            else:
                lines += [f"if ({self._spelled(step.workgroups)} > 0) {{", *_indented(self._launch(step)), "}"]
        return lines

    def _launch(self, launch: Launch) -> list[str]:
        workgroups, fields, values = self._spelled(launch.workgroups), [], []
        for place, each in enumerate(launch.arguments):
            kind = _TYPES[each.dtype] if isinstance(each, Scalar) else "const void *"
            fields.append(f"{kind} a{place};")
            value = self._spelled(each.value) if isinstance(each, Scalar) else f"args->{self._variables[each]}"
            values.append(f"({kind}){value},")
        return [
            f"if ({workgroups} > {self._executable.most_workgroups(launch)}) return hipErrorInvalidConfiguration;",
            f"struct {{ {' '.join(fields)} }} packed = {{",
            *_indented(values),
            "};",
            *_LAUNCH.format(kernel=launch.kernel, workgroups=workgroups, workgroup=launch.workgroup).splitlines(),
        ]
