"""The state of one run of a user's function: where in its loops and branches it is, and what it has declared."""

from __future__ import annotations

import abc
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from math import inf
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from rocroller.ir.builder import Builder
from rocroller.ir.config import Config
from rocroller.ir.dtypes import DType
from rocroller.ir.errors import Error, Line, ResourceError, TraceError, user_line
from rocroller.ir.expr import Expr, Index, Var
from rocroller.ir.facts import Facts
from rocroller.ir.limits import MOST_NESTED_LOOPS, MOST_NESTING
from rocroller.ir.nodes import Buffer, Node, Region, Role, Shape
from rocroller.ir.ops import Effect

if TYPE_CHECKING:
    from rocroller.frontend.spans import Span
    from rocroller.frontend.tensor import Cell, Tensor

COMBINING = "combining function"

_running: ContextVar[Trace | None] = ContextVar("trace", default=None)


def refusal(cause: str, fix: str | None = None, at: Line | None = None) -> Error:
    return TraceError.at(cause, at, fix)


class PartialSums(NamedTuple):
    """What each tile adds to a tensor, kept apart along leading axes so that the order of summing is fixed."""

    target: Tensor
    partials: Tensor
    needs_zeros: bool


@dataclass(slots=True)
class Grid:
    """A parallel loop, as the statements inside it see it: its dimensions follow those of the grids around it."""

    stops: Shape = ()
    steps: Shape = ()
    variables: tuple[Var, ...] = ()
    sums: dict[Any, PartialSums] = field(default_factory=dict)  # shared with the grids around it
    touched: Counter[Any] = field(default_factory=Counter)  # how often it reads or writes some elements
    summed: dict[Any, Line | None] = field(default_factory=dict)  # the elements that it sums into, and where

    def refuse_touching_sums(self) -> None:
        for elements, line in self.summed.items():
            if self.touched[elements]:
                raise refusal(
                    "Several tiles sum into these elements, and the grid also reads or assigns them, which is a race.",
                    "set them before the grid, and read them after it",
                    line,
                )


class Scope:
    """The function itself, or one body of a loop or branch. What is made in a scope ends with it."""

    __slots__ = ("bound", "changed", "conditional", "grid", "kind", "line", "open", "outer", "region", "tiled", "trace")

    def __init__(self, trace: Trace, outer: Scope | None, kind: str) -> None:
        self.trace, self.outer, self.kind, self.line = trace, outer, kind, trace.line
        self.region = Region()
        self.open = True
        self.grid: Grid | None = outer.grid if outer else None
        self.tiled: bool = outer.tiled if outer else False  # whether values here are tiles
        self.conditional: bool = outer.conditional if outer else False  # whether it may run for some tiles only
        self.changed: dict[Cell, tuple[Node | None, Any]] = {}  # outer tiles assigned here, with what they held
        self.bound: dict[Node, Var] = {}


class Trace(Builder, abc.ABC):
    """Subclasses say what a loop or a branch does: record its body, or run it."""

    runs_every_trip = False  # if so, Python's own values follow the device

    def __init__(self, facts: Facts, config: Config) -> None:
        super().__init__(line=user_line())
        self.facts, self.config = facts, config
        self.root = self.scope = Scope(self, None, "kernel")
        self.region = self.root.region
        self.caller: FrameType | None = None  # the frame that calls the user's function
        self._scalars: dict[Any, Node] = {}  # loaded since the last write
        self.launch: Grid | None = None  # of an explicit launch
        self.constants: dict[Any, Tensor] = {}  # the arrays that the function has made with NumPy itself
        self.objections: list[Error] = []  # raised at the end, unless a more telling error comes first
        self.variable_count = self.temporary_count = 0
        self.revisions = 0  # counts the times that an index taken as fixed was assigned in a later loop
        self.limits: dict[Var, tuple[int, Index]] = {}  # each loop variable's place in time, and its greatest value
        self.sources: dict[Var, Node] = {}  # of the variables that BIND makes
        self.answers: dict[Any, bool] = {}  # of `sizes.surely`
        self.shared_out: set[Var] = set()  # the variables of grids whose tiles `grid_sums.WORKERS` take in turn
        self.tile_sizes: set[Var] = set()
        self.pinned: dict[Var, int] = {}  # the tile sizes and host integers that tracing had to know
        self.spans: dict[Index, Span] = {}  # by size

    @contextmanager
    def running(self) -> Iterator[None]:
        token = _running.set(self)
        try:
            yield
        finally:
            self.root.open = False
            _running.reset(token)

    def add(self, node: Node) -> Node:
        if node.op.effect is Effect.WRITES and self.region is self.scope.region:  # not a value's move to memory
            self._scalars.clear()
        return super().add(node)

    def load(self, buffer: Buffer, shape: Shape, offset: Index, when: Index = 1, gather: Sequence[Node] = ()) -> Node:
        """A scalar that is read twice is one value, so that two slices that it bounds have one size."""
        key = self.scope, buffer, offset, when
        if shape or gather:
            return super().load(buffer, shape, offset, when, gather)
        if key not in self._scalars:
            self._scalars[key] = super().load(buffer, shape, offset, when)
        return self._scalars[key]

    def variable(self, lo: float = -inf, hi: float = inf, prefix: str = "i") -> Var:
        self.variable_count += 1
        return Var(f"{prefix}{self.variable_count}", lo, hi)

    def loop_variable(self, stop: Index, step: Index) -> Var:
        last = stop - 1
        if isinstance(last, int) and isinstance(step, int):
            last -= last % step
        variable = self.variable(0, max(last.hi if isinstance(last, Expr) else last, 0))
        self.limits[variable] = self.variable_count, last
        return variable

    def tile_size(self) -> Var:
        """A size that is the compiler's to choose."""
        variable = self.variable(1, prefix="tile")
        self.tile_sizes.add(variable)
        return variable

    def pin(self, tile_size: Var, size: int) -> None:
        self.pinned.setdefault(tile_size, size)

    def temporary_name(self) -> str:
        self.temporary_count += 1
        return f"t{self.temporary_count}"

    def allocate(self, name: str, dtype: DType, shape: Shape) -> Buffer:
        return Buffer.allocated(name, Role.TEMPORARY, dtype, shape)

    def open_scope(self, kind: str, conditional: bool = False) -> Scope:
        self._refuse_deep_nesting(kind)
        scope = self.scope = Scope(self, self.scope, kind)
        scope.conditional |= conditional
        self.region = scope.region
        return scope

    def _refuse_deep_nesting(self, kind: str) -> None:
        kinds, scope = [kind], self.scope
        while scope.outer is not None:
            kinds.append(scope.kind)
            scope = scope.outer
        if kinds.count("loop") + kinds.count("grid") > MOST_NESTED_LOOPS:
            raise ResourceError.at(f"Loops and grids nest at most {MOST_NESTED_LOOPS} deep.", self.line)
        if len(kinds) > MOST_NESTING:
            cause = f"Loops and branches nest at most {MOST_NESTING} deep."
            raise ResourceError.at(cause, self.line, "choose with `np.where`, or put the branches side by side")

    def open_grid(self, stops: Shape, steps: Shape, sums: dict[Any, PartialSums]) -> tuple[Var, ...]:
        variables, outer = tuple(map(self.loop_variable, stops, steps)), self.scope.grid or Grid()
        scope = self.open_scope("grid")
        scope.conditional &= scope.tiled
        scope.grid = Grid(outer.stops + stops, outer.steps + steps, outer.variables + variables, sums)
        scope.tiled = True
        return variables

    def open_loop(self, stop: Index, step: Index) -> Var:
        variable = self.loop_variable(stop, step)
        self.open_scope("loop", conditional=not self.facts.is_host(stop))
        return variable

    def checkpoint(self) -> Callable[[], None]:
        """A function that forgets the variables made from here on, so that each run of a body names its own alike."""
        count, lengths = self.variable_count, [(table, len(table)) for table in (self.limits, self.sources, self.spans)]

        def rewind() -> None:
            self.variable_count = count
            for table, length in lengths:
                while len(table) > length:
                    table.popitem()

        return rewind

    @contextmanager
    def reopened(self, scope: Scope) -> Iterator[None]:
        """Add to a body that has just been closed."""
        self.scope, self.region, scope.open = scope, scope.region, True
        yield
        self.close_scope(scope)

    def close_scope(self, scope: Scope) -> None:
        self.require_finished(scope)
        if scope.grid and scope.kind == "grid":
            scope.grid.refuse_touching_sums()
        assert scope.outer is not None
        scope.open = False
        self.scope, self.region, self.line = scope.outer, scope.outer.region, scope.line

    def require_finished(self, scope: Scope) -> None:
        """Refuse to leave a scope while a loop inside it is still open."""
        if self.scope is not scope:
            raise refusal(
                "This traced loop was left early, by `break`, `return` or a caught exception.",
                "put the condition in `rr.while_`, or guard the rest of the body with `@rr.when`",
                self.scope.line,
            )

    def refuse_carrying(self, scope: Scope) -> None:
        """Refuse a body that runs in no order, if it has assigned to a tile from outside."""
        for cell in scope.changed:
            raise refusal(
                f"This {scope.kind} assigns to the tile from {cell.line}, but its runs share no tiles.",
                "loop in order with `rr.tiles`, or sum into a tensor with `out[i] += t`",
                scope.line,
            )

    @contextmanager
    def combining(self) -> Iterator[Region]:
        """The scope of a function that combines scalars."""
        scope = self.open_scope(COMBINING)
        scope.tiled = True
        yield scope.region
        self.refuse_carrying(scope)
        self.close_scope(scope)

    @abc.abstractmethod
    def trips_of_grid(self, stops: Shape, steps: Shape) -> Iterator[tuple[Var, ...]]:
        """Yields each time that the body is to be called."""

    @abc.abstractmethod
    def programs_of_launch(self, stops: Shape) -> Iterator[tuple[Var, ...]]: ...

    @abc.abstractmethod
    def trips_of_loop(self, stop: Index, step: Index) -> Iterator[Var]: ...

    @abc.abstractmethod
    def trips_of_while(self, test: Callable[[], Node], tests_first: bool) -> Iterator[None]: ...

    @abc.abstractmethod
    def branch(self, condition: Node, arms: Sequence[Callable[[], Any]]) -> Any:
        """What the first of two functions returns where the condition holds, else what the second does."""

    @abc.abstractmethod
    def report(self, error: str, message: str, shape: Shape, when: Index, mask: Node | None = None) -> None:
        """Have the call raise an error if the condition and the mask hold at any element."""

    @abc.abstractmethod
    def print(self, pieces: tuple[str, ...], nodes: Sequence[Node]) -> None: ...

    @abc.abstractmethod
    def capture(self, fetch: Callable[[], Any], label: str) -> Buffer | None:
        """Make a hidden argument of the array that `fetch` gives at each call. None if it is not an array."""

    def peek(self, x: Tensor) -> Any:
        """The tensor's elements, where they are known while the function runs; else None."""


def is_tracing() -> bool:
    return _running.get() is not None


def current() -> Trace:
    trace = _running.get()
    if trace is None:
        raise refusal("This works only inside a kernel.", "call it from a function that has `@rr.kernel`")
    return trace


def enter() -> Trace:
    """The running trace, with its line brought up to the user's. Each public function starts with this."""
    trace = current()
    trace.line = user_line()
    return trace
