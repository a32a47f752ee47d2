"""From a traced program to code for one target, with smaller tiles each time that it does not fit."""

from __future__ import annotations

import functools
import gc
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from rocroller.compiler import encoding, targets
from rocroller.ir import ops
from rocroller.ir.config import Config
from rocroller.ir.errors import ResourceError
from rocroller.ir.expr import Expr, evaluate
from rocroller.ir.facts import Facts, Guard
from rocroller.ir.limits import MOST_ARGUMENT_BYTES
from rocroller.ir.nodes import Buffer, Node, Program, Region
from rocroller.ir.plan import TENSOR_MAP_BYTES, KernelInfo, Scalar, TensorMap, kernels_of
from rocroller.ir.target import Target
from rocroller.passes.context import Context
from rocroller.runtime.executable import Executable


def first_broken(guards: Iterable[Guard], values: Mapping[str, Any]) -> Guard | None:
    memo: dict[Expr, Any] = {}
    for guard in guards:
        try:
            if not evaluate(guard.condition, values, memo):
                return guard
        except (ArithmeticError, ValueError):  # as when a number that was finite in the example is not
            return guard
    return None


class Request(NamedTuple):
    """What to compile. `assumed` holds the trace's guards, and `values` one call's numbers."""

    traced: Program
    assumed: tuple[Guard, ...]
    target: Target
    config: Config
    values: Mapping[str, Any]

    def context(self, shrink: int) -> Context:
        facts = Facts(self.values)
        facts.guards.update((guard.condition, guard) for guard in self.assumed)
        return Context(self.target, self.config, facts, shrink)

    def run_passes(self, context: Context, until: str | None = None) -> Program:
        from rocroller.passes import pipeline

        return pipeline.lower(self.traced, context, until, verify=_verifies())


def _verifies() -> bool:
    return os.environ.get("ROCROLLER_VERIFY", "0") not in ("", "0")


class Code(NamedTuple):
    """What must be kept beside a code object. It is right wherever its required guards hold."""

    plan: Program  # the lowered program, without its kernels' bodies
    kernels: tuple[KernelInfo, ...]
    guards: tuple[Guard, ...]
    notes: tuple[str, ...]
    shrink: int


class Lowering:
    """The answer to a request, and our choice wherever all its guards hold."""

    def __init__(self, request: Request, code: Code, code_object: bytes, lowered: Program | None = None) -> None:
        self.request, self.code, self.code_object = request, code, code_object
        self.target, self.guards = request.target, code.guards
        self.required = tuple(guard for guard in code.guards if guard.required)
        self.executable = Executable(code.plan, code_object, self.target.most_workitems)
        self._lowered = lowered

    def encoded(self) -> Any:
        """Its code as plain data, for `decoded` with an equal request."""
        return encoding.encode(tuple(self.code), _buffers_of(self.request))

    @staticmethod
    def decoded(request: Request, document: Any, code_object: bytes) -> Lowering:
        return Lowering(request, Code(*encoding.decode(document, _buffers_of(request))), code_object)

    @functools.cached_property
    def assembly(self) -> str:
        return targets.assembly_of(self.target, self.code_object)

    @property
    def spills(self) -> int:
        return sum(kernel.spills for kernel in self.code.kernels)

    def after(self, name: str | None = None) -> Program:
        """The program as the named pass left it, or the last. The passes run again, so that no stage need be kept."""
        if name is None and self._lowered:
            return self._lowered
        return self.request.run_passes(self.request.context(self.code.shrink), name)


def _buffers_of(request: Request) -> dict[str, Buffer]:
    """A call finds its arrays by these very objects."""
    return {f"traced_{buffer.name}": buffer for buffer in request.traced.buffers}


def _without_kernel_bodies(region: Region) -> Region:
    inner = [() if node.op is ops.KERNEL else tuple(map(_without_kernel_bodies, node.regions)) for node in region.body]
    return Region(body=[node.copy(regions=regions) for node, regions in zip(region.body, inner, strict=True)])


def _bytes_of(argument: TensorMap | Buffer | Scalar) -> int:
    if isinstance(argument, Scalar):
        return argument.dtype.itemsize
    return TENSOR_MAP_BYTES if isinstance(argument, TensorMap) else 8


@contextmanager
def _without_collecting() -> Iterator[None]:
    """A compile keeps most of the many objects that it makes, so the garbage collector would scan them in vain."""
    if not gc.isenabled():
        yield
        return
    _pauses.append(None)
    gc.disable()
    try:
        yield
    finally:
        _resume_collecting()


def _resume_collecting() -> None:
    if _pauses:
        _pauses.clear()
        gc.enable()


_pauses: list[None] = []
os.register_at_fork(after_in_child=_resume_collecting)  # the thread that was compiling is not there


def _complete(request: Request, context: Context, tiled: Program) -> Lowering:
    """The last pass and the back end, which take most of the time."""
    from rocroller.passes import pipeline

    lowered = pipeline.lower(tiled, context, verify=_verifies(), first=-1)
    for kernel in kernels_of(lowered):
        if (size := sum(map(_bytes_of, kernel.attrs["launch"].arguments))) > MOST_ARGUMENT_BYTES:
            context.can_shrink = False
            cause = f"One launch takes at most {MOST_ARGUMENT_BYTES} bytes of arguments, and this needs {size}."
            raise ResourceError.at(cause, kernel.line, "stack the arrays into fewer, or pass them in several calls")
    binary = targets.backend_of(request.target).compile_program(lowered, request.target, request.config)
    plan = replace(lowered, body=_without_kernel_bodies(lowered.body))
    code = Code(plan, binary.kernels, tuple(context.facts.guards.values()), tuple(context.notes), context.shrink)
    return Lowering(request, code, binary.code_object, lowered)


def _as_text(grids: Iterable[Node]) -> set[str]:
    from rocroller.ir.text import format_program

    return {format_program(Program("", (), Region(body=[grid]))) for grid in grids}


class _Attempts:
    """Remembers the kernels that did not fit, so that no attempt that leaves them as they were is completed."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.fitting: list[Lowering] = []
        self.culprits: set[str] = set()
        self.refusal: ResourceError | None = None  # theirs, unless they only spilled

    def make(self, context: Context) -> None:
        from rocroller.passes.pipeline import PIPELINE

        tiled = self.request.run_passes(context, until=PIPELINE[-2].__name__)
        grids = [node for node in tiled.body.walk() if node.op is ops.GRID]
        if self.culprits and self.culprits <= _as_text(grids):
            if self.refusal:
                raise self.refusal
            return
        try:
            made = _complete(self.request, context, tiled)
        except ResourceError as error:
            named = [grid for grid in grids if str(error).startswith(f"{grid.line}: ")]
            self.culprits, self.refusal = _as_text(named or grids), error
            raise
        self.fitting.append(made)
        if made.spills:
            spilling = [grid for grid, kernel in zip(grids, made.code.kernels, strict=True) if kernel.spills]
            self.culprits, self.refusal = _as_text(spilling), None


def lower(request: Request) -> Lowering:
    """The first attempt that spills nothing, else the one that spills least."""
    attempts = _Attempts(request)
    fitting, shrink = attempts.fitting, 0
    while True:
        context = request.context(shrink)
        try:
            with _without_collecting():
                attempts.make(context)
        except RecursionError:
            cause = f"Kernel {request.traced.name} chains more conversions and views than the compiler can follow."
            line = Counter(node.line for node in request.traced.body.walk() if node.line).most_common(1)[0][0]
            raise ResourceError.at(cause, line, "repeat them with `rr.range`") from None
        except ResourceError:
            if not fitting and not context.can_shrink:
                raise
        if fitting and not (fitting[-1].spills and context.can_shrink):
            return min(fitting, key=lambda attempt: attempt.spills)
        shrink += 1
