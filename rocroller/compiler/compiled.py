"""`rr.Compiled`: one specialisation of a kernel, to look into or to run."""

from __future__ import annotations

import functools
from collections.abc import Callable
from itertools import zip_longest
from typing import Any, NamedTuple

from rocroller import frontend
from rocroller.compiler.arguments import Arguments, Grid, Parameters, Part, Spec, grid_of
from rocroller.compiler.lowering import Lowering, first_broken
from rocroller.compiler.traces import Bound, Mismatch, Trace
from rocroller.compiler.warm import WarmCalls
from rocroller.ir.errors import Error, GuardError, TraceError, describe
from rocroller.ir.nodes import Program
from rocroller.ir.plan import KernelInfo
from rocroller.runtime.call import Call, host_workspace, refuse_unwritable

_TRACED = "trace"  # names the program before any pass


class LaunchInfo(NamedTuple):
    """One launch, for a foreign runtime. `args` are in the order of the code object's metadata."""

    kernel: str
    grid: tuple[int, int, int]  # workgroups
    workgroup: tuple[int, int, int]
    args: tuple[Any, ...]  # the caller's arrays, NumPy arrays for results and workspaces, and NumPy scalars
    dynamic_shared_bytes: int  # that the launch must ask for; AMD code objects declare their own


class Compiled:
    """What `kernel.compile` gives. It keeps the constants and captured numbers that the function had then."""

    def __init__(self, parameters: Parameters, trace: Trace, code: Lowering, grid: Grid | None) -> None:
        self._parameters, self._trace, self._code, self._grid = parameters, trace, code, grid
        self._warm = WarmCalls(self._call if grid is None else self._call_on_grid)

    def __repr__(self) -> str:
        return f"<rocroller kernel {self.name}, compiled for {self.target}>"

    @property
    def name(self) -> str:
        return self._trace.program.name

    @property
    def target(self) -> str:
        return self._code.target.name

    @property
    def code_object(self) -> bytes:
        """What the driver loads: an ELF file for AMD, PTX for NVIDIA."""
        return self._code.binary.code_object

    @functools.cached_property
    def assembly(self) -> str:
        """Text that LLVM's assembler, or ptxas, accepts."""
        return self._code.binary.assembly()

    @property
    def kernels(self) -> tuple[KernelInfo, ...]:
        return self._code.binary.kernels

    @property
    def passes(self) -> tuple[str, ...]:
        """The names that `after` takes, in order."""
        from rocroller.passes.pipeline import PIPELINE

        return (_TRACED, *dict.fromkeys(step.__name__ for step in PIPELINE))

    def _program(self, after: str | None) -> Program:
        if after is None:
            return self._code.lowered
        if after not in self.passes:
            raise ValueError(describe(f"No pass is named {after!r}.", fix=f"name one of {', '.join(self.passes)}"))
        return self._code.traced if after == _TRACED else self._code.after(after)

    def ir(self, after: str | None = None) -> str:
        """The program after one of `passes`, by default the last."""
        from rocroller.ir.text import format_program

        return format_program(self._program(after))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._grid is None:
            return self._warm.entry(*args, **kwargs)
        return self._warm.entry(self._grid, *args, **kwargs)

    def __getitem__(self, grid: int | tuple[int, ...]) -> Callable[..., Any]:
        """An explicit launch on a grid other than the one that it was compiled with."""
        if self._grid is None:
            raise self._refusal(Mismatch("there is no grid"))
        return functools.partial(self._warm.entry, grid_of(grid))

    __iter__ = None  # else Python would iterate by indexing, for ever

    def launches(self, /, *args: Any, **kwargs: Any) -> list[LaunchInfo]:
        """What a call with these arguments would launch, in order. Nothing runs."""
        _, operands, values = self._bind(Arguments(self._parameters, args, kwargs, self._grid))
        for buffer in self._trace.written:
            refuse_unwritable(operands[buffer])
        executable = self._code.executable
        arrays: dict[Any, Any] = {buffer: operand.array for buffer, operand in operands.items()}
        has_specs = any(isinstance(array, Spec) for array in arrays.values())
        for buffer, shape in executable.shapes(values).items():
            arrays[buffer] = Spec(shape, buffer.dtype) if has_specs else host_workspace(buffer, shape)
        is_amd = self.target.startswith("gfx")
        return [
            LaunchInfo(
                each.launch.kernel,
                (each.workgroups, 1, 1),
                (each.launch.workgroup, 1, 1),
                tuple(each.converted(arrays)),
                0 if is_amd else each.launch.shared_bytes,
            )
            for each in executable.dispatches(values)
        ]

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call_on_grid(None, *args, **kwargs)

    def _call_on_grid(self, grid: Grid | None, /, *args: Any, **kwargs: Any) -> Any:
        if frontend.is_tracing():
            cause = f"The compiled kernel {self.name} is called inside another kernel."
            raise TraceError.at(cause, fix="call the kernel that it was compiled from")
        arguments, code = Arguments(self._parameters, args, kwargs, grid), self._code
        arguments.refuse_specs()
        trace, operands, values = self._bind(arguments)
        call = Call(operands, values, lambda values: not first_broken(code.required, values), self.target)
        result = trace.run(code, call)
        self._warm.learn(arguments, trace, code, call, code.required, unchanged=None)
        return result

    def _bind(self, arguments: Arguments) -> Bound:
        for expected, given in zip_longest(self._trace.signature, arguments.signature):
            if expected != given:
                raise self._refusal(Mismatch(_difference(expected, given)))
        bound = self._trace.bind(arguments)
        if isinstance(bound, Mismatch):
            raise self._refusal(bound)
        if guard := first_broken(self._code.required, bound.values):
            raise self._refusal(Mismatch(guard.reason, guard.line))
        return bound

    def _refusal(self, mismatch: Mismatch) -> Error:
        where = f" (at {mismatch.line})" if mismatch.line else ""
        cause = f"Kernel {self.name} was compiled on an assumption that this call breaks: {mismatch.reason}{where}."
        return GuardError.at(cause, fix="compile it for these arguments, or call the kernel itself")


def _difference(expected: Part | None, given: Part | None) -> str:
    if expected is None:
        return f"there is no argument {given and given.label}"
    if given is None or given.label != expected.label:
        return f"there is an argument {expected.label}"
    if expected.kind == given.kind:
        return f"{expected.label} is the same constant"
    return f"{expected.label} is {_kind_in_words(expected)}, not {_kind_in_words(given)}"


def _kind_in_words(part: Part) -> str:
    match part.kind:
        case (type() as container, keys):
            return f"a {container.__name__} of {keys if isinstance(keys, int) else f'these {len(keys)} keys'}"
        case (dtype, rank):
            return f"a {rank}-d {dtype} array"
    return f"of type {getattr(part.kind, '__name__', part.kind)}"
