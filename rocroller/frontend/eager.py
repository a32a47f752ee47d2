"""The trace behind `f.reference`: it evaluates each operation with NumPy as it is made, and runs every trip."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from rocroller.frontend import grid_sums, trees, values
from rocroller.frontend.state import COMBINING, PartialSums, Scope, Trace, current, is_tracing
from rocroller.frontend.tensor import Tensor
from rocroller.ir import dtypes
from rocroller.ir.config import Config
from rocroller.ir.dtypes import Array, DType
from rocroller.ir.errors import KernelAssertionError, describe
from rocroller.ir.evaluate import Evaluator, Memory
from rocroller.ir.expr import Index, Var
from rocroller.ir.facts import Facts
from rocroller.ir.nodes import Buffer, Node, Role, Shape, parameter

_TILE_SIZE = 64  # where the choice is the compiler's
_ERRORS: dict[str, type[Exception]] = {"IndexError": IndexError, "KernelAssertionError": KernelAssertionError}


class Eager(Trace):
    runs_every_trip = True

    def __init__(self, name: str, config: Config) -> None:
        super().__init__(Facts({}), config)
        self.name = name
        self.arrays: dict[Buffer, Array] = {}
        self.failures: dict[str, Exception] = {}
        self._memories: dict[str, Memory] = {}
        self._evaluator = Evaluator({}, self._memories)

    def add(self, node: Node) -> Node:
        if self.scope.kind != COMBINING or self.region is not self.scope.region:
            with np.errstate(all="ignore"):
                self._evaluator.step(node)
        return super().add(node)

    def value_of(self, node: Node) -> Any:
        return self._evaluator.values[node]

    def peek(self, x: Tensor) -> Any:
        if not is_tracing() or current() is not self or self.scope.kind == COMBINING:
            return None
        return np.asarray(self.value_of(values.read(x, x.dtype)))[()]

    # Memory

    def _hold(self, buffer: Buffer, array: Array) -> Buffer:
        self.arrays[buffer], self._memories[buffer.name] = array, Memory(buffer.name, array)
        return buffer

    def argument(self, array: Array, label: str = "") -> Buffer:
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return self._hold(
            Buffer(self.temporary_name(), Role.ARGUMENT, array.dtype, array.shape, strides, None, label), array
        )

    def allocate(self, name: str, dtype: DType, shape: Shape) -> Buffer:
        return self._hold(super().allocate(name, dtype, shape), np.zeros(self._evaluator.sizes(shape), dtype))

    def capture(self, fetch: Callable[[], Any], label: str) -> Buffer | None:
        array = fetch()
        if hasattr(array, "detach"):  # torch's tensors may be on a GPU, and have no NumPy view in bfloat16
            dtype = dtypes.BY_NAME.get(str(array.dtype).removeprefix("torch."))
            array = array.detach().cpu()
            array = array.float().numpy().astype(dtype) if dtype in dtypes.NARROW_FLOATS else array
        array = np.asarray(array)
        return self.argument(array, label) if array.dtype in dtypes.SUPPORTED else None

    # Control flow

    def tile_size(self) -> Var:
        variable = super().tile_size()
        self._evaluator.known[variable.key] = _TILE_SIZE
        return variable

    def pin(self, tile_size: Var, size: int) -> None:
        super().pin(tile_size, self._evaluator.known[tile_size.key])

    def _leave(self, scope: Scope) -> None:
        """Close a body, and let go of all its values but those of the outer tiles that it assigned."""
        self.require_finished(scope)
        known = self._evaluator.values
        kept = {cell: values.held(cell) for cell in scope.changed}
        self.close_scope(scope)
        for cell, node in kept.items():
            result = parameter(node.dtype, node.shape)
            known[result] = known[node]
            self.region.body.append(result)
            values.assign(cell, result)
        for node in scope.region.body:
            for value in node.results or (node,):
                known.pop(value, None)

    def _starts(self, stop: Index, step: Index) -> range:
        return range(0, self._evaluator.host(stop), self._evaluator.host(step))

    def trips_of_grid(self, stops: Shape, steps: Shape) -> Iterator[tuple[Var, ...]]:
        outer, rewind = self.scope.grid, self.checkpoint()
        own: dict[Any, PartialSums] = {}
        for starts in itertools.product(*map(self._starts, stops, steps)):
            rewind()
            variables = self.open_grid(stops, steps, outer.sums if outer else own)
            self._evaluator.known.update(zip(map(repr, variables), starts, strict=True))
            scope = self.scope
            yield variables
            self.refuse_carrying(scope)
            self._leave(scope)
        grid_sums.finish_sums(own.values())

    def programs_of_launch(self, stops: Shape) -> Iterator[tuple[Var, ...]]:
        return self.trips_of_grid(stops, (1,) * len(stops))

    def trips_of_loop(self, stop: Index, step: Index) -> Iterator[Var]:
        rewind = self.checkpoint()
        for start in self._starts(stop, step):
            rewind()
            variable = self.open_loop(stop, step)
            self._evaluator.known[variable.key] = start
            scope = self.scope
            yield variable
            self._leave(scope)

    def trips_of_while(self, test: Callable[[], Node], tests_first: bool) -> Iterator[None]:
        line = self.line
        again = self.value_of(test()) if tests_first else True
        rewind, self.line = self.checkpoint(), line
        while again:
            rewind()
            scope = self.open_scope("loop", conditional=True)
            yield
            self.require_finished(scope)
            again = self.value_of(test())
            self._leave(scope)

    def branch(self, condition: Node, arms: Sequence[Callable[[], Any]]) -> Any:
        scope = self.open_scope("branch", conditional=True)
        returned = trees.map_leaves(values.snapshot, arms[0 if self.value_of(condition) else 1]())
        tensors = [leaf for leaf in trees.leaves_of(returned) if isinstance(leaf, Tensor)]
        nodes = {id(x): (node := values.read(x), self.value_of(node)) for x in tensors}
        self._leave(scope)

        def outside(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            node, value = nodes[id(leaf)]
            result = parameter(node.dtype, node.shape)
            self._evaluator.values[result] = value
            return values.from_node(result, leaf.dtype, leaf.weak)

        return trees.map_leaves(outside, returned)

    # Reports

    def report(self, error: str, message: str, shape: Shape, when: Index, mask: Node | None = None) -> None:
        failed = self.value_of(self.number(when, dtypes.bool_, shape)) & (mask is None or self.value_of(mask))
        if failed.any():
            text = describe(f"In kernel {self.name}: {message}", self.line)
            self.failures.setdefault(text, _ERRORS[error](text))

    def print(self, pieces: tuple[str, ...], nodes: Sequence[Node]) -> None:
        shown = [str(np.asarray(self.value_of(node))[()]) for node in nodes]
        print("".join(piece + text for piece, text in zip(pieces, [*shown, ""], strict=True)))
