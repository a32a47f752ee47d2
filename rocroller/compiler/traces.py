"""Traces of a function, each with the code that has been made from it, and the cache that picks among them."""

from __future__ import annotations

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rocroller import frontend
from rocroller.compiler import cache
from rocroller.compiler.arguments import Arguments, Names, Part, bind
from rocroller.compiler.lowering import Lowering, Request, first_broken
from rocroller.frontend import trees
from rocroller.ir.config import Config
from rocroller.ir.errors import Line, TraceError, user_line
from rocroller.ir.expr import Expr, Var, evaluate
from rocroller.ir.facts import Facts, Guard
from rocroller.ir.nodes import Buffer, Program, Role
from rocroller.ir.target import Target
from rocroller.runtime.call import Call, Values, values_of
from rocroller.runtime.frameworks import Operand, operand_of

_TRACES_BEFORE_WARNING = 8
_MOST_TRACES = 1024  # of one kernel; a cache that is this full is not helping, and starts again


class Capture(NamedTuple):
    """An array that the function reaches through a global, a closure or an attribute."""

    buffer: Buffer
    fetch: Callable[[], Any]


class Bound(NamedTuple):
    """A trace, with one call's arrays and numbers."""

    trace: Trace
    operands: dict[Buffer, Operand]
    values: Values


class Mismatch(NamedTuple):
    """Why a trace does not serve a call."""

    reason: str
    line: Line | None = None


def _captured(value: Any, label: str) -> Operand | None:
    return operand_of(value, f"The captured array {label}", is_captured=True)


@dataclass(eq=False)
class Trace:
    signature: tuple[Part, ...]
    config: Config
    symbols: list[Buffer | Var]  # one for each of the arguments' leaves
    program: Program
    result: Any  # the tree that the function returned, of buffers, host expressions and constants
    written: tuple[Buffer, ...]
    guards: tuple[Guard, ...]
    captures: Sequence[Capture] = ()
    unchanged: Callable[[], bool] | None = None
    _lowerings: dict[Target, list[Lowering]] = field(default_factory=dict)

    @staticmethod
    def record(function: Callable[..., Any], arguments: Arguments, config: Config) -> Trace:
        names, captures = Names(), []
        symbols = arguments.symbols(names)
        _, values = bind(symbols, arguments.leaves)

        def capture(fetch: Callable[[], Any], label: str) -> Buffer | None:
            if not (operand := _captured(fetch(), label)):
                return None
            buffer = names.buffer(operand, label)
            values.update(values_of(buffer, operand.view))
            captures.append(Capture(buffer, fetch))
            return buffer

        facts = Facts(values)
        args, kwargs, grid = arguments.symbolic(symbols)
        traced = frontend.trace(function, args, kwargs, facts, config, grid or None, capture)
        found = traced.program, traced.result, traced.written, tuple(facts.guards.values())
        return Trace(arguments.signature, config, symbols, *found, captures, traced.unchanged)

    def bind(self, arguments: Arguments) -> Bound | Mismatch:
        """The arguments have this trace's signature. Nothing but the captured arrays' kinds is checked."""
        operands, values = bind(self.symbols, arguments.leaves)
        for buffer, fetch in self.captures:
            try:
                operand = _captured(fetch(), buffer.label)
            except (LookupError, AttributeError, NameError):
                operand = None
            if not operand or (operand.view.dtype, len(operand.view.shape)) != (buffer.dtype, len(buffer.shape)):
                return Mismatch(f"the captured {buffer.label} is a {len(buffer.shape)}-d {buffer.dtype} array")
            operands[buffer] = operand
            values.update(values_of(buffer, operand.view))
        return Bound(self, operands, values)

    def match(self, arguments: Arguments) -> Bound | Mismatch:
        if self.unchanged and not self.unchanged():
            return Mismatch("the globals, closure cells and attributes that the function reads keep their values")
        bound = self.bind(arguments)
        if isinstance(bound, Bound) and (guard := first_broken(self.guards, bound.values)):
            return Mismatch(guard.reason, guard.line)
        return bound

    def request(self, target: Target, values: Values) -> Request:
        return Request(self.program, self.guards, target, self.config, values)

    def lowering(self, target: Target, values: Values) -> Lowering:
        """Threads that arrive together each compile, since a lock would be held for ever in a fork's child."""
        found = next((each for each in self._lowerings.get(target, ()) if not first_broken(each.guards, values)), None)
        return found or self.adopt(cache.lower(self.request(target, values)))

    def adopt(self, made: Lowering) -> Lowering:
        self._lowerings.setdefault(made.target, []).append(made)
        return made

    def run(self, code: Lowering, call: Call) -> Any:
        """Make the call, and give what the function returns."""
        numbers: dict[Expr, Any] = {}
        trees.map_leaves(lambda leaf: evaluate(leaf, call.values, numbers), self.result)  # its errors come first
        results = {buffer.name: array for buffer, array in call.run(code.executable, self.written).items()}

        def returned(leaf: Any) -> Any:
            if not isinstance(leaf, Buffer):
                return evaluate(leaf, call.values, numbers)
            return call.operands[leaf].array if leaf.role is Role.ARGUMENT else results[leaf.name]

        return trees.map_leaves(returned, self.result)


class TraceCache:
    """No lock is held while the user's function runs, so two threads may both trace; the first to finish is kept."""

    def __init__(self, function: Callable[..., Any], name: str, config: Config) -> None:
        self._function, self._name, self._config = function, name, config
        self._traces: dict[tuple[Part, ...], list[Trace]] = {}
        self._counts: Counter[Hashable] = Counter()  # of traces, by their signatures without the constants
        self._has_warned = False
        self._lock = threading.RLock()

    def _look_up(self, arguments: Arguments) -> Bound | Mismatch:
        """Without a match, the newest trace's objection."""
        objections = []
        for trace in reversed(self._traces.get(arguments.signature, ())):
            if isinstance(found := trace.match(arguments), Bound):
                return found
            objections.append(found)
        constants = ", ".join(part.label for part in arguments.signature if part.constant)
        return objections[0] if objections else Mismatch(f"the constant arguments ({constants}) are the same objects")

    def find(self, arguments: Arguments) -> Bound:
        if isinstance(found := self._look_up(arguments), Bound):
            return found
        trace = Trace.record(self._function, arguments, self._config)
        with self._lock:
            if isinstance(raced := self._look_up(arguments), Bound):
                return raced
            if self._counts.total() >= _MOST_TRACES:
                self._traces.clear()
                self._counts.clear()
            self._traces.setdefault(arguments.signature, []).append(trace)
            self._count(arguments, found)
        if isinstance(bound := trace.bind(arguments), Mismatch):
            raise TraceError.at(f"Kernel {self._name} changes what it captures: it needs that {bound.reason}.")
        return bound

    def _count(self, arguments: Arguments, cause: Mismatch) -> None:
        kinds = tuple(part.kind for part in arguments.signature)
        self._counts[kinds] += 1
        if self._counts[kinds] >= _TRACES_BEFORE_WARNING and not self._has_warned:
            self._has_warned = True
            line = cause.line or user_line() or Line("<unknown>", 0)
            times = f"Kernel {self._name} has been compiled {self._counts[kinds]} times for the same types"
            text = f"{times}, because {line} assumes that {cause.reason}. Keep what varies a run-time argument."
            warnings.warn_explicit(text, UserWarning, line.file, line.number)
