"""The trace that writes a program: loops and branches become regions, and the tiles assigned in them are carried."""

from __future__ import annotations

import operator
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, TypeVar

from rocroller.frontend import grid_sums, sizes, trees, values
from rocroller.frontend.promotion import carrier, common_type
from rocroller.frontend.state import PartialSums, Scope, Trace, refusal
from rocroller.frontend.tensor import Cell, Tensor
from rocroller.ir import dtypes, expr, ops
from rocroller.ir.builder import substituting
from rocroller.ir.config import Config
from rocroller.ir.dtypes import DType
from rocroller.ir.errors import ResourceError
from rocroller.ir.expr import Index, Var
from rocroller.ir.facts import Facts
from rocroller.ir.limits import MOST_OPERATIONS
from rocroller.ir.nodes import (
    Buffer,
    Check,
    Node,
    Print,
    Program,
    Region,
    Role,
    Shape,
    contiguous_strides,
    parameters_like,
)

type Capture = Callable[[Callable[[], Any], str], Buffer | None]
_Yielded = TypeVar("_Yielded")

_LOG_ELEMENTS = 1 << 16


def amend(buffer: Buffer, **fields: Any) -> None:
    """Change a buffer that nodes refer to already. Nothing else has seen it until the trace ends."""
    for name, value in fields.items():
        object.__setattr__(buffer, name, value)


class Recorder(Trace):
    def __init__(self, facts: Facts, config: Config, capture: Capture) -> None:
        super().__init__(facts, config)
        self.buffers: dict[str, Buffer] = {}
        self._capture = capture
        self._operations = 0
        self._has_narrow_atomics = False
        self._checks: dict[Check, int] = {}
        self._prints: dict[Print, int] = {}
        self._bounds: dict[Index, Index | None] = {}  # of the sizes outside grids that the host does not know

    def add(self, node: Node) -> Node:
        self._operations += 1
        if self._operations > MOST_OPERATIONS:
            cause = f"A kernel has at most {MOST_OPERATIONS:,} operations, and Python's own loops are unrolled."
            raise ResourceError.at(cause, self.line, "loop with `rr.range`, `rr.tiles` or `rr.while_`")
        for size in node.shape if self.variable_count and not self.scope.tiled else ():
            if not all(map(self.facts.is_host, expr.free_variables([size]) - self.tile_sizes)):
                self._bounds[size] = sizes.greatest(size)
        self._has_narrow_atomics |= node.op is ops.ATOMIC and node.dtype.itemsize < 4
        return super().add(node)

    def program(self, name: str) -> Program:
        body = self.root.region
        if self._checks:
            amend(self.buffers["status"], shape=(len(self._checks),))
        if self._bounds:
            from rocroller.frontend.padding import pad_to_bounds

            body = pad_to_bounds(body, self._bounds)
        if self._has_narrow_atomics:
            from rocroller.frontend.narrow_atomics import widen_atomics

            body = widen_atomics(body, lambda dtype, shape: self.allocate(self.temporary_name(), dtype, shape))
        if self.pinned:
            body = substituting(dict(self.pinned)).rewrite_region(body)
            for buffer in (buffer for buffer in self.buffers.values() if buffer.role is not Role.ARGUMENT):
                shape = tuple(expr.substitute(size, self.pinned) for size in buffer.shape)
                amend(buffer, shape=shape, strides=contiguous_strides(shape))
        tile_sizes = tuple(sorted(self.tile_sizes - self.pinned.keys(), key=repr))
        return Program(name, tuple(self.buffers.values()), body, tile_sizes, tuple(self._checks), tuple(self._prints))

    def allocate(self, name: str, dtype: DType, shape: Shape) -> Buffer:
        buffer = self.buffers[name] = super().allocate(name, dtype, shape)
        return buffer

    def capture(self, fetch: Callable[[], Any], label: str) -> Buffer | None:
        if buffer := self._capture(fetch, label):
            self.buffers[buffer.name] = buffer
        return buffer

    # Loops

    def _repeated(
        self, begin: Callable[[], _Yielded], test: Callable[[], Node] | None = None
    ) -> Generator[_Yielded, None, tuple[Region, dict[Cell, Node]]]:
        """Have a body run until it records the same twice. Gives it, and the initial values of the tiles it carries.

        The first run finds those tiles. It may differ from the second through what it knew of their initial values."""
        rewind, temporaries, revisions = self.checkpoint(), self.temporary_count, self.revisions
        sums = self.scope.grid.sums if self.scope.grid else {}
        earlier_sums, earlier_pins = dict(sums), self.pinned
        initial: dict[Cell, Node] = {}
        originals: dict[Cell, tuple[Node | None, Any]] = {}
        last: Region | None = None
        excused, operations = False, self._operations
        while True:
            rewind()
            self.temporary_count, self._operations = temporaries, operations
            self.pinned = dict(earlier_pins)  # a size that the body pins late must not change how its start is traced
            for key in sums.keys() - earlier_sums.keys():
                del sums[key]
            given = begin()
            scope = self.scope
            scope.region.params = parameters_like(list(initial.values()))
            for cell, parameter in zip(initial, scope.region.params, strict=True):
                cell.node, cell.formula = parameter, None
            yield given
            self.require_finished(scope)
            again = [test()] if test else []
            if scope.kind == "grid":
                self.refuse_carrying(scope)
            found = {cell: before for cell, before in scope.changed.items() if cell not in originals}
            originals |= found
            types = {cell: cell.dtype if node is None else node.dtype for cell, (node, _) in originals.items()}
            scope.region.yields = (*again, *[values.held(cell, dtype) for cell, dtype in types.items()])
            self.close_scope(scope)
            for cell, before in originals.items():
                cell.node, cell.formula = before
            initial |= {cell: values.held(cell) for cell in found}
            if last is not None and not found and _Comparison().same(last, scope.region, list(initial.values())):
                return scope.region, initial
            if last is not None and not excused:
                raise next(iter(self.objections), None) or refusal(
                    f"The body of this {scope.kind} did something else when traced again, so a Python value that "
                    "it depends on changes from trip to trip.",
                    "compute that value from the loop's index, or keep it in a tile and assign it in place",
                )
            is_index = any(node is None or node.dtype not in dtypes.FLOATS for node, _ in found.values())
            excused = last is None and (is_index or self.revisions != revisions)
            last = scope.region

    def _carry(self, op: ops.Op, first: Sequence[Node], body: Region, initial: dict[Cell, Node], **attrs: Any) -> None:
        results = self.nest(op, [*first, *initial.values()], [body], parameters_like(body.params), **attrs)
        for cell, result in zip(initial, results, strict=True):
            values.assign(cell, result)

    def trips_of_grid(self, stops: Shape, steps: Shape) -> Iterator[tuple[Var, ...]]:
        outer = self.scope.grid
        own: dict[Any, PartialSums] = {}
        variables: tuple[Var, ...] = ()

        def begin() -> tuple[Var, ...]:
            nonlocal variables
            own.clear()
            variables = self.open_grid(stops, steps, outer.sums if outer else own)
            return variables

        body, _ = yield from self._repeated(begin)
        self._nest_grid(body, variables, stops, steps, own)

    def programs_of_launch(self, stops: Shape) -> Iterator[tuple[Var, ...]]:
        sums: dict[Any, PartialSums] = {}
        steps = (1,) * len(stops)
        variables = self.open_grid(stops, steps, sums)
        scope = self.scope
        yield variables
        self.close_scope(scope)
        self._nest_grid(scope.region, variables, stops, steps, sums)

    def _nest_grid(
        self, body: Region, variables: tuple[Var, ...], stops: Shape, steps: Shape, sums: dict[Any, PartialSums]
    ) -> None:
        for axis, (variable, stop, step) in enumerate(zip(variables, stops, steps, strict=True)):
            if variable in self.shared_out:
                worker, turn = self.variable(0, grid_sums.WORKERS - 1), self.variable(0)
                trip = substituting({variable: worker * step + turn}).rewrite_region(body)
                turns = {"variable": turn, "stop": stop - worker * step, "step": grid_sums.WORKERS * step}
                body = Region(body=[Node(ops.LOOP, attrs=turns, line=self.line, regions=(trip,))])
                variables = sizes.replaced(variables, axis, worker)
                stops, steps = sizes.replaced(stops, axis, grid_sums.WORKERS), sizes.replaced(steps, axis, 1)
        grid_sums.clear_sums(sums.values())
        self.nest(ops.GRID, (), [body], variables=variables, stops=stops, steps=steps)
        grid_sums.finish_sums(sums.values())

    def trips_of_loop(self, stop: Index, step: Index) -> Iterator[Var]:
        variables: list[Var] = []

        def begin() -> Var:
            variables.append(self.open_loop(stop, step))
            return variables[-1]

        body, initial = yield from self._repeated(begin)
        if expr.highest(stop) > 0:
            self._carry(ops.LOOP, (), body, initial, variable=variables[-1], stop=stop, step=step)

    def trips_of_while(self, test: Callable[[], Node], tests_first: bool) -> Iterator[None]:
        line = self.line
        enters = test() if tests_first else self.constant(True, dtypes.bool_)

        def begin() -> None:
            self.line = line
            self.open_scope("loop", conditional=True)

        body, initial = yield from self._repeated(begin, test)
        self._carry(ops.WHILE, [enters], body, initial)

    # Branches

    def branch(self, condition: Node, arms: Sequence[Callable[[], Any]]) -> Any:
        scopes, returned, known = [], [], set(self.sources)
        finals: list[dict[Cell, Node]] = []
        for arm in arms:
            scopes.append(scope := self.open_scope("branch", conditional=True))
            returned.append(trees.map_leaves(values.snapshot, arm()))
            finals.append({cell: values.held(cell) for cell in scope.changed})
            self.close_scope(scope)
            for cell, before in scope.changed.items():
                cell.node, cell.formula = before

        def merged(*choices: Any) -> Any:
            if not any(isinstance(choice, Tensor) for choice in choices):
                return choices[0] if choices[0] == choices[1] else _refuse_unlike_results()
            if not all(isinstance(choice, Tensor) for choice in choices):
                _refuse_unlike_results()
            dtype, dims = common_type(choices), sizes.broadcast_dims([choice.dims for choice in choices])
            if not expr.free_variables(dims).isdisjoint(self.sources.keys() - known):
                raise refusal("The shape of a branch's result is known only inside it.", "make its spans before it")
            result = values.unset(dims, carrier(dtype), all(choice.weak for choice in choices))
            for scope, final, choice in zip(scopes, finals, choices, strict=True):
                with self.reopened(scope):
                    self._deliver(result, values.converted(choice, result.dtype, dims), final)
            return Tensor(result.cell, dtype, result.weak)

        if trees.map_leaves(lambda _: 0, returned[0]) != trees.map_leaves(lambda _: 0, returned[1]):
            _refuse_unlike_results()
        others = iter(trees.leaves_of(_in_order_of(*returned)))
        result = trees.map_leaves(lambda leaf: merged(leaf, next(others)), returned[0])
        self._nest_branch(condition, scopes, finals)
        return result

    def _deliver(self, result: Tensor, value: Node, final: dict[Cell, Node]) -> None:
        if result.cell.tiled:
            final[result.cell] = value
        else:
            buffer = values.in_memory(result)
            self.store(buffer, value, buffer.whole)

    def _nest_branch(self, condition: Node, scopes: Sequence[Scope], finals: Sequence[dict[Cell, Node]]) -> None:
        types = {cell: cell.dtype if cell.node is None else cell.node.dtype for final in finals for cell in final}
        for scope, final in zip(scopes, finals, strict=True):
            with self.reopened(scope):
                scope.region.yields = tuple(
                    self.cast(final[cell], dtype) if cell in final else values.held(cell, dtype)
                    for cell, dtype in types.items()
                )
        regions = [scope.region for scope in scopes]
        results = self.nest(ops.BRANCH, [condition], regions, parameters_like(regions[0].yields))
        for cell, result in zip(types, results, strict=True):
            values.assign(cell, result)

    # Reports

    def _reporting(self, role: Role, dtype: DType, size: int) -> Buffer:
        return self.buffers.setdefault(role.value, Buffer.allocated(role.value, role, dtype, (size,)))

    def report(self, error: str, message: str, shape: Shape, when: Index, mask: Node | None = None) -> None:
        number = self._checks.setdefault(Check(error, message, self.line), len(self._checks))
        dynamic = () if mask is None else (self.constant(0, dtypes.int64, shape), mask)
        status, one = self._reporting(Role.STATUS, dtypes.int32, 1), self.constant(1, dtypes.int32, shape)
        self.emit(
            ops.ATOMIC, (one, *dynamic), one.dtype, shape, buffer=status, offset=number, when=when, kind="exchange"
        )

    def print(self, pieces: tuple[str, ...], nodes: Sequence[Node]) -> None:
        record = Print(pieces, tuple((node.dtype, len(node.shape)) for node in nodes))
        parts = [self.constant(self._prints.setdefault(record, len(self._prints)) + 1, dtypes.int64)]
        for node in nodes:
            unsigned = dtypes.UNSIGNED_OF_SIZE[node.dtype.itemsize]
            bits = self.cast(node, unsigned) if node.dtype == dtypes.bool_ else self.bitcast(node, unsigned)
            parts += [*(self.number(size, dtypes.int64) for size in node.shape), self.cast(bits, dtypes.int64)]
        log = self._reporting(Role.LOG, dtypes.int64, _LOG_ELEMENTS)
        length = self.number(expr.total(expr.product(part.shape) for part in parts), dtypes.int64)
        start = self.emit(ops.ATOMIC, (length,), log.dtype, buffer=log, offset=0, when=1, kind="add")
        fits = self.apply(ops.LESS, self.apply(ops.ADD, start, length), _LOG_ELEMENTS)
        at: Index = 1
        for part in parts:
            within = expr.total(map(operator.mul, expr.positions(len(part.shape)), contiguous_strides(part.shape)))
            self.store(log, part, at + within, 1, [self.broadcast(x, part.shape) for x in (start, fits)])
            at += expr.product(part.shape)


def _in_order_of(model: Any, tree: Any) -> Any:
    """A tree like the model, with the keys of its dicts in the model's order."""
    branches = trees.branches_of(model)
    return tree if branches is None else [_in_order_of(child, tree[key]) for key, child in branches]


def _refuse_unlike_results() -> Any:
    raise refusal("The two functions of `rr.cond` return different things.", "return as many values from each")


class _Comparison:
    """Whether two recordings of a body do the same."""

    def __init__(self) -> None:
        self.earlier: dict[Node, Node] = {}  # by each value of the later recording

    def same(self, old: Region, new: Region, initial: Sequence[Node] = ()) -> bool:
        """A recording that has no parameters yet used the `initial` values in their place."""
        self.earlier.update(zip(new.params, old.params or initial, strict=False))
        return (
            len(old.body) == len(new.body)
            and all(map(self._same_node, old.body, new.body))
            and self._same_values(old.yields, new.yields)
        )

    def _same_values(self, old: tuple[Node, ...], new: tuple[Node, ...]) -> bool:
        return old == tuple([self.earlier.get(value, value) for value in new])

    def _same_node(self, old: Node, new: Node) -> bool:
        self.earlier[new] = old
        self.earlier.update(zip(new.results, old.results, strict=False))
        return (
            (old.op, old.dtype, old.shape) == (new.op, new.dtype, new.shape)
            and self._same_values(old.args, new.args)
            and (old.attrs is new.attrs or repr(old.attrs) == repr(new.attrs))  # text tells -0.0 from 0.0
            and all(map(self.same, old.regions, new.regions))
        )
