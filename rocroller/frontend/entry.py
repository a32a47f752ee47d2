"""Calling a user's function on proxies: to record its program, or to run it eagerly."""

from __future__ import annotations

import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Any, NamedTuple

import numpy as np

from rocroller.frontend import formulas, sizes, trees, values
from rocroller.frontend.dependencies import Dependencies
from rocroller.frontend.promotion import WEAK_DTYPES
from rocroller.frontend.recording import Capture, Recorder, amend
from rocroller.frontend.spans import Span
from rocroller.frontend.state import Trace, current, refusal
from rocroller.frontend.tensor import Number, Tensor
from rocroller.ir import expr, ops
from rocroller.ir.config import Config
from rocroller.ir.errors import Error, Line, describe
from rocroller.ir.expr import Var
from rocroller.ir.facts import Facts
from rocroller.ir.nodes import Buffer, Program, Role, Shape

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_NUMPY = os.path.dirname(np.__file__) + os.sep
_LOCATED = re.compile(r".+:\d+: ")


@dataclass(frozen=True, slots=True)
class NumberArgument:
    """Stands for a number among the arguments. `kind` is its Python or NumPy type."""

    variable: Var
    kind: type


class Traced(NamedTuple):
    program: Program
    result: Any  # the tree that the function returned, with Buffers for arrays and host expressions for numbers
    written: tuple[Buffer, ...]  # the arguments that it assigns
    unchanged: Callable[[], bool] | None  # whether what it read from Python is as it was; None if it read nothing


def trace(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    facts: Facts,
    config: Config,
    grid: Sequence[Var] | None,
    capture: Capture,
) -> Traced:
    """Record a function, on trees of Buffers, NumberArguments and constants. `facts` gathers the guards.

    `capture` makes a hidden argument of the array that a function fetches, or gives None if that is no array."""
    recorder = Recorder(facts, config, capture)

    def proxy(leaf: Any) -> Any:
        if isinstance(leaf, Buffer):
            recorder.buffers[leaf.name] = leaf
            return values.from_buffer(leaf, recorder)
        if isinstance(leaf, NumberArgument):
            return values.number(leaf.variable, np.dtype(leaf.kind), leaf.kind in WEAK_DTYPES)
        return leaf

    with recorder.running():
        proxies = trees.map_leaves(proxy, (args, kwargs))
        dependencies = Dependencies(function, proxies)
        result = _run(dependencies, None if grid is None else tuple(grid))
    for buffer in trees.leaves_of(result):
        if isinstance(buffer, Buffer) and buffer.role is Role.TEMPORARY:
            amend(buffer, role=Role.RESULT)
    try:
        program = recorder.program(_name_of(function))
    except Error as error:
        _blame_the_user(error)
        raise
    stored = {node.attrs["buffer"] for node in program.body.walk() if node.op.effect is ops.Effect.WRITES}
    if not stored and result is None:
        _warn_of_no_effect(function, recorder)
    written = tuple(buffer for buffer in program.buffers if buffer in stored and buffer.role is Role.ARGUMENT)
    return Traced(program, result, written, dependencies.checker())


def reference(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], config: Config, grid: Shape | None
) -> Any:
    """Run a function on trees of NumPy arrays, numbers and constants."""
    from rocroller.frontend.eager import Eager

    eager = Eager(_name_of(function), config)

    def proxy(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray):
            return leaf
        tensor = values.from_buffer(eager.argument(leaf), eager)
        tensor.writeable = leaf.flags.writeable
        return tensor

    with eager.running():
        result = _run(Dependencies(function, trees.map_leaves(proxy, (args, kwargs))), grid)
    for failure in eager.failures.values():
        raise failure
    return trees.map_leaves(lambda x: eager.arrays[x] if isinstance(x, Buffer) else expr.evaluate(x, {}), result)


def _name_of(function: Callable[..., Any]) -> str:
    return str(getattr(function, "__name__", "kernel"))


def _first_line(function: Callable[..., Any]) -> Line | None:
    code = getattr(function, "__code__", None)
    return code and Line(code.co_filename, code.co_firstlineno)


def _run(dependencies: Dependencies, grid: Shape | None) -> Any:
    trace, function, (args, kwargs) = current(), dependencies.function, dependencies.arguments
    trace.line = line = _first_line(function) or trace.line
    trace.caller, returned = sys._getframe(), None
    try:
        for _ in (None,) if grid is None else trace.programs_of_launch(grid):
            scope, trace.launch = trace.scope, trace.scope.grid
            returned = function(*args, **kwargs)
            trace.require_finished(scope)
        trace.line = line
        known: dict[int, Any] = {}
        result = trees.map_leaves(
            lambda x: known[id(x)] if id(x) in known else known.setdefault(id(x), _result(x)), returned
        )
        for objection in trace.objections:
            raise objection
    except Exception as error:
        _blame_the_user(error)
        raise
    finally:
        trace.caller = None  # a cycle through it would keep the call's arrays until the garbage collector runs
    return result


def _blame_the_user(error: Exception) -> None:
    """Have an error that a mistake caused name the user's line, and leave only the user's frames in its traceback."""
    entries, entry, is_ours = [], error.__traceback__, False
    while entry is not None:
        name = entry.tb_frame.f_code.co_filename
        is_ours = name.startswith(_PACKAGE) or (is_ours and name.startswith(_NUMPY))
        entries += [] if is_ours else [entry]
        entry = entry.tb_next
    if not isinstance(error, (Error, TypeError, ValueError, IndexError, ArithmeticError)) or not is_ours:
        return
    for each in reversed(entries):
        entry = TracebackType(entry, each.tb_frame, each.tb_lasti, each.tb_lineno)
    if entries and len(error.args) == 1 and not _LOCATED.match(str(error)):
        error.args = (describe(str(error), Line(entries[-1].tb_frame.f_code.co_filename, entries[-1].tb_lineno)),)
    error.__traceback__ = entry


def _result(leaf: Any) -> Any:
    trace = current()
    if isinstance(leaf, Span) or (isinstance(leaf, Tensor) and leaf.cell.tiled and trace.launch):
        cause = "A span, or a value that each program of a launch has, cannot be returned."
        raise refusal(cause, "store it in an argument", trace.line)
    if not isinstance(leaf, Tensor) and not values.is_array(leaf):
        if isinstance(leaf, Iterator) or any(isinstance(x, Tensor) for x in getattr(leaf, "__dict__", {}).values()):
            cause = f"Tensors cannot be returned in a {type(leaf).__name__}."
            raise refusal(cause, "return a tuple, a named tuple, a list or a dict", trace.line)
        return leaf
    x = values.usable(leaf)
    if isinstance(x, Number) and x.on_host:
        return formulas.host_value(x)
    if not all(map(sizes.is_host, x.dims)):
        cause = f"The tensor from {x.cell.line} is returned, but the host does not know its shape."
        raise refusal(cause, "allocate it at its largest size", trace.line)
    own = x.cell.buffer
    if own and x.writeable and (own.dtype, own.shape, own.whole) == (x.dtype, x.dims, values.offset_of(x)):
        return own
    trace.line = x.cell.line or trace.line
    buffer = trace.allocate(trace.temporary_name(), x.dtype, x.dims)
    offset = buffer.whole
    if own is None and values.offset_of(x) == offset and expr.product(x.dims) == expr.product(x.cell.dims):
        x = Tensor(x.cell, x.dtype)  # only reshaped, so the kernel that computes it can store it as it is
        offset = values.offset_of(x)
    trace.store(buffer, values.read(x, x.dtype), offset)
    return buffer


def _warn_of_no_effect(function: Callable[..., Any], trace: Trace) -> None:
    line = _first_line(function) or trace.line or Line("<unknown>", 0)
    cause = f"Kernel {_name_of(function)} stores nothing and returns nothing."
    fix = "assign into the output, as in `out[...] = y`, since `out = y` only rebinds a name"
    warnings.warn_explicit(f"{cause} Instead, {fix}.", UserWarning, line.file, line.number)  # which quotes the line
