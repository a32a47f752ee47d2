"""Making programs, and making new ones out of old."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from rocroller.ir import ops
from rocroller.ir.dtypes import DType, bool_
from rocroller.ir.errors import Line
from rocroller.ir.expr import Expr, Index, Var, positions, substitute
from rocroller.ir.nodes import NO_ATTRIBUTES, Buffer, Node, Program, Region, Shape, parameter, parameters_like
from rocroller.ir.ops import Effect, Op

type Operand = Node | float  # a number becomes a constant like the other operands


class Builder:
    """Appends nodes to `region`, each with the user's `line`."""

    def __init__(self, region: Region | None = None, line: Line | None = None) -> None:
        self.region = region or Region()
        self.line = line

    def add(self, node: Node) -> Node:
        """Append a node. A subclass may give an equal value instead."""
        self.region.body.append(node)
        return node

    def emit(self, op: Op, args: Sequence[Node] = (), dtype: DType = bool_, shape: Shape = (), **attrs: Any) -> Node:
        return self.add(Node(op, tuple(args), dtype, shape, attrs or NO_ATTRIBUTES, self.line))

    def constant(self, value: float, dtype: DType, shape: Shape = ()) -> Node:
        return self.emit(ops.CONSTANT, (), dtype, shape, value=value)

    def number(self, value: float | Expr, dtype: DType, shape: Shape = ()) -> Node:
        if isinstance(value, Expr):
            return self.emit(ops.NUMBER, (), dtype, shape, value=value)
        return self.constant(value, dtype, shape)

    def apply(self, op: Op, *operands: Operand, dtype: DType | None = None) -> Node:
        """An elementwise operation. Only casts need `dtype`."""
        like = next(operand for operand in reversed(operands) if isinstance(operand, Node))
        args = tuple(x if isinstance(x, Node) else self.constant(x, like.dtype, like.shape) for x in operands)
        if dtype is None:
            assert op.result_type is not None
            dtype = op.result_type([arg.dtype for arg in args])
        layout = next((arg.layout for arg in args if arg.layout), None)
        return self.add(Node(op, args, dtype, like.shape, NO_ATTRIBUTES, self.line, layout=layout))

    def cast(self, x: Node, dtype: DType) -> Node:
        return x if x.dtype == dtype else self.apply(ops.CAST, x, dtype=dtype)

    def bitcast(self, x: Node, dtype: DType) -> Node:
        return x if x.dtype == dtype else self.apply(ops.BITCAST, x, dtype=dtype)

    def view(self, x: Node, shape: Shape, index: Sequence[Index], when: Index = 1) -> Node:
        if shape == x.shape and all(
            at == own or size == 1 for at, own, size in zip(index, positions(len(shape)), shape, strict=True)
        ):
            return x
        return self.emit(ops.VIEW, (x,), x.dtype, shape, index=tuple(index), when=when)

    def broadcast(self, x: Node, shape: Shape) -> Node:
        """As NumPy does. Each of x's sizes is 1, or equal to the new one when the program runs."""
        index = positions(len(shape))[len(shape) - len(x.shape) :]
        return self.view(x, shape, [0 if size == 1 else at for size, at in zip(x.shape, index, strict=True)])

    def load(self, buffer: Buffer, shape: Shape, offset: Index, when: Index = 1, gather: Sequence[Node] = ()) -> Node:
        return self.emit(ops.LOAD, gather, buffer.dtype, shape, buffer=buffer, offset=offset, when=when)

    def store(self, buffer: Buffer, value: Node, offset: Index, when: Index = 1, scatter: Sequence[Node] = ()) -> Node:
        return self.emit(ops.STORE, (value, *scatter), shape=value.shape, buffer=buffer, offset=offset, when=when)

    def bind(self, variable: Var, value: Index, stop: Index, step: int, dtype: DType) -> None:
        """Give a variable a value, which is a multiple of `step` from 0 to `stop`."""
        self.emit(ops.BIND, [self.number(value, dtype)], variable=variable, stop=stop, step=step)

    def nest(
        self, op: Op, args: Sequence[Node], regions: Sequence[Region], results: Sequence[Node] = (), **attrs: Any
    ) -> tuple[Node, ...]:
        """A node with regions. Gives its results, which are new parameters."""
        return self.add(Node(op, tuple(args), bool_, (), attrs, self.line, tuple(regions), tuple(results))).results

    def record(self, params: Sequence[Node], body: Callable[..., Sequence[Node] | None]) -> Region:
        """The region that `body` builds here when it is given the parameters, yielding what it returns."""
        outer, self.region = self.region, Region(tuple(params))
        try:
            self.region.yields = tuple(body(*params) or ())
            return self.region
        finally:
            self.region = outer

    def loop(
        self,
        variable: Var,
        stop: Index,
        step: Index,
        initial: Sequence[Node],
        body: Callable[..., Sequence[Node] | None],
        **hints: Any,
    ) -> tuple[Node, ...]:
        region, attrs = self.record(parameters_like(initial), body), {"variable": variable, "stop": stop, "step": step}
        return self.nest(ops.LOOP, initial, [region], parameters_like(initial), **attrs, **hints)

    def reduce(
        self,
        values: Sequence[Node],
        axes: tuple[int, ...],
        combine: Region,
        identity: tuple[float, ...] | None,
        **hints: Any,
    ) -> tuple[Node, ...]:
        shape = tuple(size for axis, size in enumerate(values[0].shape) if axis not in axes)
        results = [parameter(value.dtype, shape) for value in values]
        return self.nest(ops.REDUCE, values, [combine], results, axes=axes, identity=identity, **hints)


class Rewriter(Builder):
    """Copies a program, node by node. A subclass overrides `rule` to build something else in a node's place."""

    def __init__(self) -> None:
        super().__init__()
        self.new: dict[Node, Node] = {}

    def rule(self, node: Node) -> Node | Sequence[Node] | None:
        """What replaces the node, or its results. Its operands are new already; its regions are not."""
        return self.keep(node)

    def keep(self, node: Node) -> Node:
        if node.regions:
            regions = tuple(self.rewrite_region(region) for region in node.regions)
            node = node.copy(regions=regions, results=tuple(map(self.define, node.results)))
        return self.add(node)

    def define(self, old: Node) -> Node:
        """The new form of a region's parameter or a node's result."""
        return old

    def rewrite_region(self, region: Region) -> Region:
        line = self.line
        rewritten = self.record([self.define(old) for old in region.params], lambda *new: self.inline(region, new))
        self.line = line
        return rewritten

    def inline(self, region: Region, arguments: Sequence[Node] = ()) -> tuple[Node, ...]:
        """Rewrite a region's nodes into the current one, and give what it yields."""
        new = self.new
        new.update(zip(region.params, arguments, strict=True))
        for old in region.body:
            self.visit(old)
        return tuple([new.get(value, value) for value in region.yields])

    def visit(self, old: Node) -> None:
        new = self.new
        args = tuple([new.get(arg, arg) for arg in old.args])
        self.line = old.line
        replacement = self.rule(old if args == old.args else old.copy(args=args))
        if not isinstance(replacement, Node):
            new.update(zip(old.results, replacement or (), strict=True))
        elif old.results:
            new.update(zip(old.results, replacement.results, strict=True))
        else:
            new[old] = replacement

    def run(self, program: Program) -> Program:
        return replace(program, body=self.rewrite_region(program.body))


class ExpressionRewriter(Rewriter):
    """Copies nodes with each expression in their shapes and attributes changed. All that it defines is new."""

    def __init__(self, change: Callable[[Any], Any]) -> None:
        super().__init__()
        self.change = change

    def define(self, old: Node) -> Node:
        return old.map_expressions(self.change).copy()

    def rule(self, node: Node) -> Node | Sequence[Node] | None:
        changed = node.map_expressions(self.change)
        if changed.op is ops.NUMBER:
            return self.number(changed.attrs["value"], changed.dtype, changed.shape)
        return self.keep(changed.copy() if changed is node else changed)


def substituting(replacements: dict[Var, Any]) -> ExpressionRewriter:
    memo: dict[Expr, Any] = {}
    return ExpressionRewriter(lambda x: substitute(x, replacements, memo))


def writes(node: Node) -> bool:
    """Whether the node, or any within it, has an effect that must be kept."""
    return node.op.effect is Effect.WRITES or any(writes(inner) for region in node.regions for inner in region.body)
