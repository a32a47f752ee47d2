"""Python values that a traced body changes. The body runs while tracing, not once for each trip, so what reads them
afterwards would get a wrong answer."""

from __future__ import annotations

import functools
import inspect
import os
from collections import deque
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from rocroller.frontend import bytecode
from rocroller.frontend.python_values import MISSING, PLAIN, is_installed, is_lazy, is_same
from rocroller.frontend.spans import Span
from rocroller.frontend.state import Scope, Trace, refusal
from rocroller.frontend.tensor import ASSIGN_IN_PLACE, Number, Tensor
from rocroller.ir.errors import Line

_HERE = os.path.dirname(__file__) + os.sep
_MOST_ITEMS = 4096  # of a container or a NumPy array whose items are compared


class _Variable(NamedTuple):
    value: Any
    parts: dict[Any, Any]  # its items or attributes


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, (Tensor, Span, ModuleType, FunctionType, *PLAIN)):
        return {}
    if isinstance(value, (list, deque, dict, set)) and len(value) > _MOST_ITEMS:
        return {...: len(value)}
    if isinstance(value, (list, deque)):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, set):
        return dict.fromkeys(value)
    if isinstance(value, np.ndarray):
        return {...: value.tobytes()} if value.size <= _MOST_ITEMS else {}
    slots = getattr(type(value), "__slots__", ())
    parts = {name: getattr(value, name, MISSING) for name in slots} | dict(getattr(value, "__dict__", ()))
    is_foreign = is_installed(value if isinstance(value, type) else type(value))  # such as a lock, or a logger
    return {name: part for name, part in parts.items() if not (is_foreign and name.startswith("_"))}


def _variables(frame: FrameType) -> dict[str, _Variable]:
    scope = frame.f_globals
    named = {name: scope[name] for name in frame.f_code.co_names if name in scope and not is_lazy(scope[name])}
    return {name: _Variable(value, _parts(value)) for name, value in (named | dict(frame.f_locals)).items()}


def _is_same(old: Any, new: Any) -> bool:
    if isinstance(old, Number) and isinstance(new, Number):
        return (old.dtype, repr(old.cell.formula)) == (new.dtype, repr(new.cell.formula))
    return is_same(old, new)


class PythonState:
    """The variables of the user's running functions, with what is one attribute or item below them."""

    def __init__(self, trace: Trace, kind: str) -> None:
        self._trace, self._kind, self._line, self._outside = trace, kind, trace.line, trace.scope
        self._frames: list[FrameType] = []
        frame = inspect.currentframe()
        while frame is not None and frame is not trace.caller:
            if not frame.f_code.co_filename.startswith(_HERE):
                self._frames.append(frame)
            frame = frame.f_back
        self._before = list(map(_variables, self._frames))
        self._runs = 0

    def require_for_statement(self) -> None:
        for frame in self._frames:
            if not bytecode.is_iterating(frame.f_code, frame.f_lasti):
                cause = "A traced loop runs on the device, so it works only in a `for` statement."
                raise refusal(cause, "loop with `for`, or unroll with Python's `range`")
            if not frame.f_code.co_flags & inspect.CO_GENERATOR:
                return

    def compare(self) -> None:
        """Call this after each run of the body."""
        now = list(map(_variables, self._frames))
        for frame, before, after in zip(self._frames, self._before, now, strict=True):
            for name, variable in after.items():
                if name in before:
                    self._compare(frame, name, before[name], variable)
        self._before, self._runs = now, self._runs + 1

    def _is_from_body(self, value: Any) -> bool:
        """Such a value is refused wherever it is used later, with both lines."""
        if isinstance(value, tuple):
            return any(map(self._is_from_body, value))
        scope: Scope | None = (
            value.anchor.scope if isinstance(value, Span) else value.scope if isinstance(value, Tensor) else None
        )
        while scope is not None and scope.outer is not self._outside:
            scope = scope.outer
        return scope is not None

    def _compare(self, frame: FrameType, name: str, old: _Variable, new: _Variable) -> None:
        def reader(ignores_growth: bool = False) -> int | None:
            return bytecode.next_reader(frame.f_code, frame.f_lasti, name, ignores_growth)

        if old.value is not new.value:
            if _is_same(old.value, new.value) or self._is_from_body(new.value):
                return
            if line := reader():
                self._object(f"`{name}` is rebound", frame, line)
            elif self._runs and self._kind == "loop" and type(old.value) is type(new.value) is int:
                self._object(f"`{name}` counts trips", frame, None)
            return
        changed = [
            key
            for key in old.parts.keys() | new.parts.keys()
            if not _is_same(old.parts.get(key, MISSING), part := new.parts.get(key, MISSING))
            and not (self._is_from_body(part) and (key in old.parts or not hasattr(new.value, "__len__")))
        ]
        if changed and (line := reader(ignores_growth=True)):
            is_attribute = isinstance(changed[0], str) and not isinstance(new.value, (dict, set))
            self._object(f"`{name}.{changed[0]}` changes" if is_attribute else f"`{name}` changes", frame, line)

    def _object(self, what: str, frame: FrameType, reader: int | None) -> None:
        read = f", and {Line(frame.f_code.co_filename, reader)} reads it" if reader else ""
        cause = (
            f"{what} in the body of this {self._kind}{read}. The body is traced, so Python does not follow the device."
        )
        self._trace.objections.append(refusal(cause, ASSIGN_IN_PLACE, self._line))


def watched_trips(trace: Trace, trips: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    state = PythonState(trace, "loop")
    state.require_for_statement()
    for item in trips():
        yield item
        state.compare()


def watched_arms(trace: Trace, arms: list[Callable[[], Any]]) -> list[Callable[[], Any]]:
    state = PythonState(trace, "branch")

    def run(arm: Callable[[], Any]) -> Any:
        result = arm()
        state.compare()
        return result

    return [functools.partial(run, arm) for arm in arms]
