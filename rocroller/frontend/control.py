"""Loops, branches, launches' ids, checks and printing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from math import prod
from typing import Any, NoReturn

from rocroller.frontend import formulas, sizes, values
from rocroller.frontend.python_state import watched_arms, watched_trips
from rocroller.frontend.spans import Span, as_tuple
from rocroller.frontend.state import COMBINING, Grid, Trace, current, enter, refusal
from rocroller.frontend.tensor import Tensor
from rocroller.ir import dtypes, expr
from rocroller.ir.errors import describe
from rocroller.ir.expr import Index
from rocroller.ir.nodes import Node, Shape

_DEFAULT_WORKGROUP = (256,)


class Loop:
    """What a traced `for` statement iterates over."""

    def __init__(self, trips: Callable[[], Iterator[Any]]) -> None:
        self._trace, self._scope, self._trips = current(), current().scope, trips

    def __iter__(self) -> Iterator[Any]:
        if _enter_statement() is not self._trace or not self._scope.open:
            raise refusal("This loop was made in another kernel, or in a body that has ended.", "make it here")
        return self._trips() if self._trace.runs_every_trip else watched_trips(self._trace, self._trips)

    def __len__(self) -> NoReturn:
        raise refusal("A traced loop runs on the device, so it works only in a `for` statement.", "unroll with `range`")

    def __reversed__(self) -> NoReturn:
        raise refusal("A traced loop cannot be reversed.", "count down, with `rr.range(n - 1, -1, -1)`")


def _enter_statement() -> Trace:
    trace = enter()
    if trace.scope.kind == COMBINING:
        raise refusal("A combining function works on its scalars alone.", "choose with `np.where`")
    return trace


def _extent(size: Any, what: str) -> Index:
    return values.index_of(size.size if isinstance(size, Span) else size, what)


def _tile_size(size: Any) -> Index:
    if size is None:
        return current().tile_size()
    tile = sizes.specialised(values.index_of(size, "a tile's size"), "a tile's size")
    if tile < 1:
        raise ValueError(describe(f"A tile's size must be positive, not {tile}."))
    return tile


def _span(variable: Index, extent: Index, tile: Index, start: Index = 0) -> Span:
    is_even = tile == 1 or (isinstance(extent, int) and isinstance(tile, int) and extent % tile == 0)
    count = tile if is_even else expr.minimum(tile, extent - variable)
    return Span(start + variable, count, tile, extent, start + extent)


def spans_of_grid(stops: Shape, steps: Shape) -> Iterator[tuple[Span, ...]]:
    for variables in current().trips_of_grid(stops, steps):
        yield tuple(map(_span, variables, stops, steps))


def grid(shape: Any, tile: Any = None) -> Iterable[Any]:
    """A parallel loop over the tiles of a shape. It yields a span per dimension, or a bare span if `shape` is a size.

    `tile` has a size for each dimension, or one for all. None leaves a size to the compiler."""
    enter()
    stops = tuple(_extent(size, "a grid's size") for size in as_tuple(shape))
    given = tuple(tile) if isinstance(tile, (tuple, list)) else (tile,) * len(stops)
    if len(given) != len(stops):
        raise ValueError(describe(f"The grid has {len(stops)} dimensions, and its tile has {len(given)}."))
    steps = tuple(map(_tile_size, given))
    if isinstance(shape, (tuple, list)):
        return Loop(lambda: spans_of_grid(stops, steps))
    return Loop(lambda: (span for (span,) in spans_of_grid(stops, steps)))


def tiles(stop: Any, size: Any = None, start: Any = 0) -> Iterable[Span]:
    """A sequential loop over spans of `size`, from `start` up to `stop`. None leaves the size to the compiler."""
    trace = enter()
    first = values.index_of(start, "a loop's start")
    extent, tile = _extent(stop, "a loop's stop") - first, _tile_size(size)
    if not trace.scope.tiled:
        tile = sizes.pinned(tile)  # outside a grid it sizes tensors, which the host allocates
    return Loop(lambda: (_span(variable, extent, tile, first) for variable in trace.trips_of_loop(extent, tile)))


def indices_of_loop(start: Index, extent: Index, step: Index = 1, sign: Index = 1) -> Iterator[Any]:
    for variable in current().trips_of_loop(extent, step):
        yield values.number(start + sign * variable)


def range(start: Any, stop: Any = None, step: Any = 1) -> Iterable[Any]:
    """A sequential loop over integers, which may be device values. Python's own `range` unrolls."""
    trace = enter()
    first, last = (0, start) if stop is None else (start, stop)
    first, last, stride = (values.index_of(x, "each argument of rr.range") for x in (first, last, step))
    sign: Index = 1
    if sizes.is_host(stride):
        if sizes.decide(expr.zero(stride), "a loop's step is not zero"):
            raise ValueError(describe("The step of rr.range must not be zero."))
        sign = -1 if sizes.decide(expr.negative(stride), "the sign of a loop's step") else 1
    elif not sizes.surely(stride - 1):
        trace.report("KernelAssertionError", "The step of rr.range is zero.", (), expr.zero(stride))
        sign = expr.less(0, stride) - expr.negative(stride)
    magnitude = stride * sign if sizes.is_host(stride) else expr.maximum(stride * sign, 1)
    return Loop(lambda: indices_of_loop(first, (last - first) * sign, magnitude, sign))


def _condition(condition: Any, what: str) -> Node:
    if callable(condition):
        raise TypeError(describe(f"The condition of {what} is a scalar, not a function."))
    x = values.operand(condition)
    if x.dims and not all(map(sizes.is_one, x.dims)):
        problem = (
            f"The condition of {what} must be a scalar, and this has shape {{}}: reduce it with `.any()` or `.all()`."
        )
        raise sizes.mismatch(problem, x.dims)
    return values.read(x, dtypes.bool_, ())


def _while(condition: Callable[[], Any], name: str, tests_first: bool) -> Iterable[None]:
    trace = enter()
    if not callable(condition):
        raise refusal(
            f"{name} tests its condition at every trip, so it needs a function.", f"write `{name}(lambda: ...)`"
        )
    return Loop(lambda: trace.trips_of_while(lambda: _condition(condition(), name), tests_first))


def while_(condition: Callable[[], Any]) -> Iterable[None]:
    """`for _ in rr.while_(lambda: c)` repeats its body while `c` holds, testing before each trip."""
    return _while(condition, "rr.while_", tests_first=True)


def do_while(condition: Callable[[], Any]) -> Iterable[None]:
    """`for _ in rr.do_while(lambda: c)` repeats its body while `c` holds, testing after each trip."""
    return _while(condition, "rr.do_while", tests_first=False)


def _branch(condition: Any, name: str, arms: list[Callable[[], Any]]) -> Any:
    trace = _enter_statement()
    if not all(map(callable, arms)):
        raise TypeError(
            describe(f"{name} takes functions of no arguments.", fix="write `lambda: ...`, or use `np.where`")
        )
    if type(condition) in (bool, int):
        return arms[0 if condition else 1]()
    line, test = trace.line, _condition(condition, name)
    trace.line = line
    return trace.branch(test, arms if trace.runs_every_trip else watched_arms(trace, arms))


def cond(condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any] = lambda: None) -> Any:
    """Call one of two functions, depending on a scalar, and give what it returns."""
    return _branch(condition, "rr.cond", [then, otherwise])


def when(condition: Any) -> Callable[[Callable[[], Any]], None]:
    """A decorator that calls its function at once, if a scalar is true."""

    def call(function: Callable[[], Any]) -> None:
        def then() -> None:
            function()

        _branch(condition, "rr.when", [then if callable(function) else function, lambda: None])

    enter()
    return call


def check(condition: Any, message: str = "A check failed.") -> None:
    """Have the call raise `rr.KernelAssertionError` unless the condition holds at every element."""
    trace = _enter_statement()
    x = values.operand(condition)
    failed = values.operand(x == 0)
    if formulas.is_index(failed):
        trace.report("KernelAssertionError", str(message), x.dims, values.formula_of(failed))
    else:
        trace.report("KernelAssertionError", str(message), x.dims, 1, values.read(failed))


def print(*items: Any, sep: str = " ") -> None:
    """Print text and device values, once for each tile or program that gets here."""
    trace = _enter_statement()
    pieces, nodes = [""], []

    def show(items: Sequence[Any], between: str) -> None:
        for place, item in enumerate(items):
            pieces[-1] += between if place else ""
            if isinstance(item, (Tensor, Span)):
                x = values.operand(item.index if isinstance(item, Span) else item)
                nodes.append(values.read(x, x.dtype))
                pieces.append("")
            elif type(item) in (tuple, list):
                pieces[-1] += "[" if type(item) is list else "("
                show(item, ", ")
                pieces[-1] += "]" if type(item) is list else ",)" if len(item) == 1 else ")"
            else:
                pieces[-1] += str(item)

    show(items, sep)
    trace.print(tuple(pieces), nodes)


# Explicit launches


def _launch(name: str, axis: Any) -> tuple[Grid, int]:
    launch = enter().launch
    if launch is None:
        raise refusal(
            f"rr.{name} needs an explicit launch.", "call the kernel as `f[grid](...)`, or loop with `rr.grid`"
        )
    if axis not in (0, 1, 2):
        raise ValueError(describe(f"The axis of rr.{name} is 0, 1 or 2, not {axis}."))
    return launch, int(axis)


def program_id(axis: int = 0) -> Any:
    """Which program of an explicit launch this is."""
    launch, axis = _launch("program_id", axis)
    return values.number((*launch.variables, 0, 0)[axis])


def num_programs(axis: int = 0) -> Any:
    """How many programs an explicit launch has."""
    launch, axis = _launch("num_programs", axis)
    return values.for_user((*launch.stops, 1, 1)[axis])


def workitem_id(axis: int = 0) -> Tensor:
    """A tile with an element for each workitem of the option `workgroup`: its index along the axis."""
    _, axis = _launch("workitem_id", axis)
    shape = (*(current().config.workgroup_shape or _DEFAULT_WORKGROUP), 1, 1)
    along = expr.position(0) // prod(shape[:axis])
    return values.from_formula(
        along if prod(shape[axis + 1 :]) == 1 < shape[axis] else along % shape[axis], (prod(shape),)
    )
