"""`rr.Compiled`: one specialisation of a kernel, to look into, to save or to run."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Mapping
from itertools import zip_longest
from typing import Any, NamedTuple

from rocroller import frontend
from rocroller.compiler import cache, files, saved, targets
from rocroller.compiler.arguments import Arguments, Part, Spec, grid_of
from rocroller.compiler.lowering import Lowering, first_broken
from rocroller.compiler.traces import Bound, Mismatch
from rocroller.compiler.warm import WarmCalls
from rocroller.ir.errors import CodeObjectError, Error, FileError, GuardError, TraceError, describe
from rocroller.ir.facts import Guard
from rocroller.ir.nodes import Program, Shape
from rocroller.ir.plan import KernelInfo
from rocroller.runtime.call import Call, host_workspace, refuse_unwritable
from rocroller.runtime.views import contiguous_strides, misaligned

_TRACED = "trace"  # names the program before any pass
_CALL_THE_KERNEL = "call the kernel itself"
_HUGE_AND_ODD = 300001  # too long for a tile or a row in registers, and no multiple of a vector
_BYTES = bytes, bytearray
_modules = sys.modules


class LaunchInfo(NamedTuple):
    """One launch, for a foreign runtime. `args` are in the order of the code object's metadata."""

    kernel: str
    grid: tuple[int, int, int]  # workgroups
    workgroup: tuple[int, int, int]
    # The caller's arrays, NumPy arrays for results and workspaces, NumPy scalars, and on sm_90 `plan.TensorMap`s.
    args: tuple[Any, ...]
    dynamic_shared_bytes: int  # that the launch must ask for; AMD code objects declare their own


class Compiled:
    """What `kernel.compile` gives. It keeps the constants and captured numbers that the function had then."""

    def __init__(self, contents: saved.Contents) -> None:
        self._contents = contents
        self._parameters, self._trace, self._lowering, self._grid, _ = contents
        self._warm = WarmCalls(self._call)

    def __repr__(self) -> str:
        return f"<rocroller kernel {self.name}, compiled for {self.target}>"

    @property
    def name(self) -> str:
        return self._trace.program.name

    @property
    def target(self) -> str:
        return self._lowering.target.name

    @property
    def code_object(self) -> bytes:
        """What the driver loads: an ELF file for AMD, PTX for NVIDIA."""
        return self._lowering.code_object

    @property
    def assembly(self) -> str:
        """Text that LLVM's assembler, or ptxas, accepts."""
        return self._lowering.assembly

    @property
    def kernels(self) -> tuple[KernelInfo, ...]:
        return self._lowering.code.kernels

    # Seeing inside

    @property
    def passes(self) -> tuple[str, ...]:
        """The names that `after` takes, in order."""
        from rocroller.passes.pipeline import PIPELINE

        return (_TRACED, *dict.fromkeys(step.__name__ for step in PIPELINE))

    def _program(self, after: str | None) -> Program:
        if after == _TRACED:
            return self._trace.program
        if after not in (None, *self.passes):
            raise ValueError(describe(f"No pass is named {after!r}.", fix=f"name one of {', '.join(self.passes)}"))
        if self._contents.compiler and self._contents.compiler != cache.compiler_digest():
            cause = f"Kernel {self.name} was saved by another version of rocroller, whose passes are not here."
            raise FileError.at(cause, fix=f"pass `after={_TRACED!r}`, or read `.assembly`")
        return self._lowering.after(after)

    def ir(self, after: str | None = None) -> str:
        """The program after one of `passes`, by default the last."""
        from rocroller.ir.text import format_program

        return format_program(self._program(after))

    def dot(self, after: str | None = "assign_layouts") -> str:
        """For Graphviz: the control graph, the coordinate graph, and the mapping between them."""
        from rocroller.compiler.drawing import format_dot

        return format_dot(self._program(after))

    def yaml(self, after: str | None = None) -> str:
        """All of the program after a pass. `rocroller.compiler.listings.parse_yaml` reads it back."""
        from rocroller.compiler.listings import format_yaml

        return format_yaml(self._program(after), self._lowering.target)

    def explain(self) -> str:
        """The kernels' resources, the compiler's choices, and what it assumed of the arguments."""
        from rocroller.compiler.listings import explain

        return explain(self._lowering)

    # Ahead of time

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, from which `load` makes a kernel that runs without the function."""
        try:
            files.write(os.fspath(path), saved.dump(self._contents))
        except OSError as error:
            raise FileError.at(f"The file {os.fspath(path)!r} cannot be written: {error.strerror}.") from None

    @staticmethod
    def load(path: str | os.PathLike[str], name: str | None = None, target: str | None = None) -> Compiled:
        """Read what `save` wrote. With a name or a target, a file that holds another is refused."""
        source = f"The file {os.fspath(path)!r}"
        try:
            compiled = _parse(files.read(path), source)
        except OSError as error:
            raise FileError.at(f"{source} cannot be read: {error.strerror}.") from None
        if name not in (None, compiled.name):
            raise FileError.at(f"{source} holds the kernel {compiled.name}, not {name}.")
        if target not in (None, compiled.target):
            raise FileError.at(f"{source} holds code for {compiled.target}, not for {target}.")
        return compiled

    def c_header(self) -> str:
        """For a C or C++ program: the code object, and functions that load it and launch it through HIP."""
        from rocroller.compiler.c_header import format_header

        return format_header(self._trace, self._lowering)

    def __reduce__(self) -> tuple[Any, ...]:
        return _parse, (saved.dump(self._contents), "The pickled kernel")

    def with_code_object(self, code_object: bytes) -> Compiled:
        """The same launches of other code: the edited PTX, or what LLVM assembles and links of the edited assembly."""
        old = self._lowering
        if targets.is_amd(old.target) and not (isinstance(code_object, _BYTES) and code_object.startswith(b"\x7fELF")):
            tools = f"`llvm-mc --triple=amdgcn-amd-amdhsa --mcpu={self.target} --filetype=obj` and `ld.lld -shared`"
            raise CodeObjectError.at("AMD's code object is bytes of an ELF file.", fix=f"give the text to {tools}")
        if not isinstance(code_object, _BYTES):
            raise CodeObjectError.at("NVIDIA's code object is bytes of PTX.", fix="pass `text.encode()`")
        kernels = targets.replacements(old.target, old.code_object, code_object, old.code.kernels)
        edited = Lowering(old.request, old.code._replace(kernels=kernels), bytes(code_object))
        return Compiled(self._contents._replace(lowering=edited))

    # Running

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._enter(args if self._grid is None else (self._grid, *args), kwargs)

    def __getitem__(self, grid: int | tuple[int, ...]) -> Callable[..., Any]:
        """An explicit launch on a grid other than the one that it was compiled with."""
        if self._grid is None:
            raise self._refusal(Mismatch("there is no grid"))
        return functools.partial(self._launch, grid_of(grid))

    def _launch(self, /, *grid_and_args: Any, **kwargs: Any) -> Any:
        return self._enter(grid_and_args, kwargs)

    def _enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if "torch._dynamo" in _modules and _modules["torch"].compiler.is_dynamo_compiling():
            return _modules["torch"].compiler.disable(self._warm.entry)(args, kwargs)  # torch's graph breaks here
        return self._warm.entry(args, kwargs)

    __iter__ = None  # else Python would iterate by indexing, for ever

    def launches(self, /, *args: Any, **kwargs: Any) -> list[LaunchInfo]:
        """What a call with these arguments would launch, in order. Nothing runs."""
        return self._launches(args, kwargs, allocates=True)

    def _launches(self, args: tuple[Any, ...], kwargs: dict[str, Any], allocates: bool) -> list[LaunchInfo]:
        _, operands, values = self._bind(Arguments(self._parameters, args, kwargs, self._grid))
        for buffer in self._trace.written:
            refuse_unwritable(operands[buffer])
            if operands[buffer].is_copied and allocates:
                raise misaligned(operands[buffer].label, buffer.dtype.itemsize)
        executable = self._lowering.executable
        arrays: dict[Any, Any] = {
            buffer: each.view.owner if each.is_copied else each.array for buffer, each in operands.items()
        }
        has_specs = any(isinstance(array, Spec) for array in arrays.values())
        for buffer, shape in executable.shapes(values).items():
            arrays[buffer] = Spec(shape, buffer.dtype) if has_specs or not allocates else host_workspace(buffer, shape)
        return [
            LaunchInfo(
                each.launch.kernel,
                (each.workgroups, 1, 1),
                (each.launch.workgroup, 1, 1),
                tuple(each.converted(arrays)),
                0 if targets.is_amd(self._lowering.target) else each.launch.shared_bytes,
            )
            for each in executable.dispatches(values)
        ]

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        grid, args = (None, args) if self._grid is None else (args[0], args[1:])
        if frontend.is_tracing():
            cause = f"The compiled kernel {self.name} is called inside another kernel."
            raise TraceError.at(cause, fix="call the kernel that it was compiled from")
        arguments, code = Arguments(self._parameters, args, kwargs, grid), self._lowering
        arguments.refuse_specs()
        trace, operands, values = self._bind(arguments)
        call = Call(operands, values, lambda values: not first_broken(code.required, values), self.target)
        result = trace.run(code, call)
        self._warm.learn(arguments, trace, code, call, code.required, unchanged=None)
        return result

    def _bind(self, arguments: Arguments) -> Bound:
        for expected, given in zip_longest(self._trace.signature, arguments.signature):
            if expected != given and not (expected and given and expected == given.portable()):
                raise self._refusal(Mismatch(_difference(expected, given)))
        bound = self._trace.bind(arguments)
        if isinstance(bound, Mismatch):
            raise self._refusal(bound)
        if guard := first_broken(self._lowering.required, bound.values):
            raise self._refusal(Mismatch(guard.reason, guard.line), *self._advice(guard, bound))
        return bound

    def _advice(self, guard: Guard, bound: Bound) -> tuple[str, str]:
        """How the arrays that break a guard differ from the examples, and what to do other than compile for them."""
        names, example = {variable.key for variable in guard.condition.free}, self._lowering.request.values
        facts, fix = "", _CALL_THE_KERNEL
        for buffer, operand in bound.operands.items():
            view, (shape, strides) = (
                operand.view,
                [_evaluated(part, example) for part in (buffer.shape, buffer.strides)],
            )
            has_odd_strides = (view.strides, strides) != (contiguous_strides(view.shape), contiguous_strides(shape))
            if repr(buffer.address) in names:
                fix = "pass a copy"
            elif has_odd_strides and not names.isdisjoint(map(repr, buffer.strides)):
                facts += f" {operand.label} has strides {view.strides}, and the example had {strides}."
                fix = "pass a copy that is laid out as the example was"
            elif not names.isdisjoint(map(repr, (*buffer.shape, *buffer.strides))):
                facts += f" {operand.label} has shape {view.shape}, and the example had {shape}."
                is_general = all(size >= _HUGE_AND_ODD and size % 2 for size in shape)
                if guard not in self._trace.guards and not is_general:  # the compiler's own, which it can do without
                    general = f"rr.spec({(_HUGE_AND_ODD,) * len(shape)}, rr.{buffer.dtype})"
                    fix = f"for huge and odd sizes, as in `{general}`, whose code takes the most"
        return facts, fix

    def _refusal(self, mismatch: Mismatch, facts: str = "", fix: str = _CALL_THE_KERNEL) -> Error:
        where = f" (at {mismatch.line})" if mismatch.line else ""
        cause = f"Kernel {self.name} was compiled on an assumption that this call breaks: {mismatch.reason}{where}."
        return GuardError.at(cause + facts, fix=f"compile it for these arguments, or {fix}")


def _evaluated(variables: Shape, values: Mapping[str, Any]) -> tuple[int, ...]:
    return tuple(values[repr(variable)] for variable in variables)


def _parse(data: bytes, source: str) -> Compiled:
    return Compiled(saved.parse(data, source))


def _difference(expected: Part | None, given: Part | None) -> str:
    if expected is None:
        return f"there is no argument {given and given.label}"
    if given is None or given.label != expected.label:
        return f"there is an argument {expected.label}"
    if expected.kind_in_words() == given.kind_in_words():
        return f"{expected.label} is the same constant"
    return f"{expected.label} is {expected.kind_in_words()}, not {given.kind_in_words()}"
