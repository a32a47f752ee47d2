"""The pass that expands a program's elementwise operations, and the entry points for a single operation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from rocroller.ir import ops
from rocroller.ir.builder import Builder, Rewriter
from rocroller.ir.dtypes import DType, bool_, float32, float64
from rocroller.ir.expr import Expr
from rocroller.ir.nodes import Node, Program, Region
from rocroller.ir.ops import Op
from rocroller.ir.target import Target
from rocroller.passes.context import Context
from rocroller.passes.expansions.accuracy import Accuracy, needing_full_accuracy
from rocroller.passes.expansions.minifloats import field
from rocroller.passes.expansions.values import Site, Value, apply, fma
from rocroller.passes.simplify import count_uses

_SUMS = (ops.ADD, ops.SUBTRACT)
_HAVE_REDUCED_FORMS = frozenset(
    {"divide", "reciprocal", "sqrt", "exp", "exp2", "log", "log2", "log10", "tanh", "sigmoid", "erf"}
)


def _is_constant(number: Any) -> bool:
    return not isinstance(number, Expr)


def lower_elementwise(
    builder: Builder,
    op: Op,
    args: Sequence[Node],
    dtype: DType,
    target: Target,
    accuracy: Accuracy = Accuracy.FULL,
    is_host: Callable[[Any], bool] = _is_constant,
) -> Node:
    """Build an operation from primitives. `dtype` is its result's; `is_host` tells which NUMBERs the host knows."""
    site = Site(builder, target, args[-1].shape, is_host)
    values = [site.value(arg) for arg in args]
    if op is ops.CAST:
        return values[0].astype(dtype).node
    if op is ops.BITCAST:
        return values[0].view(dtype).node
    if op is ops.FIELD:
        return field(dtype, *values).node
    if accuracy is Accuracy.REDUCED and dtype == float32 and op.name in _HAVE_REDUCED_FORMS:
        from rocroller.passes.expansions.reduced import FORMS

        return FORMS[op.name](*values).node
    return apply(op, *values).node


def lower_index_quotient(
    builder: Builder, x: Node, y: Node, target: Target, is_host: Callable[[Any], bool] = _is_constant
) -> Node:
    """x // y in fewer steps, for int32s or int64s where x is not negative and y is positive."""
    from rocroller.passes.expansions.integer_division import index_quotient

    site = Site(builder, target, x.shape, is_host)
    return index_quotient(site.value(x), site.value(y)).node


def expand_elementwise(program: Program, context: Context) -> Program:
    """Leave only the elementwise operations that the target has, each as accurate as its uses need.

    A product that only feeds a sum is contracted into it. What that leaves unused is for a later pass to drop."""
    nodes = list(program.body.walk())
    if all(_stays(node, context.target) for node in nodes):
        return program
    return _Expander(program, nodes, context).run(program)


def _stays(node: Node, target: Target) -> bool:
    op = node.op
    if not op.arity:
        return True
    first, last = node.args[0].dtype, node.args[-1].dtype
    if op is ops.CAST:
        return (last, node.dtype) in target.casts
    if op is ops.BITCAST:
        return bool_ not in (last, node.dtype)
    may_improve = op in (*_SUMS, ops.DIVIDE, ops.SQRT) and last in (float32, float64)
    return (op, last) in target.primitives and not may_improve and (first == last or op is ops.WHERE)


def _is_softplus(node: Node) -> bool:
    """Whether it is log1p(exp(-abs(x))), as losses and activations write it so that it cannot overflow."""
    for name in ("log1p", "exp", "negative", "absolute"):
        if node.op.name != name:
            return False
        (node,) = node.args
    return True


class _Expander(Rewriter):
    def __init__(self, program: Program, nodes: list[Node], context: Context) -> None:
        super().__init__()
        self.program, self.nodes, self.context = program, nodes, context
        self.homes: dict[Node, Region] = {}  # a product made outside a loop is best left there

    @cached_property
    def uses(self) -> dict[Node, int]:
        return count_uses(self.program.body)

    @cached_property
    def strict(self) -> set[Node]:
        return needing_full_accuracy(self.nodes)

    def accuracy(self, old: Node) -> Accuracy:
        option = self.context.config.math
        if old.op.name not in _HAVE_REDUCED_FORMS or old.dtype != float32 or option == "exact":
            return Accuracy.FULL
        return Accuracy.REDUCED if option == "fast" or old not in self.strict else Accuracy.FULL

    def visit(self, old: Node) -> None:
        target, is_host = self.context.target, self.context.facts.is_host
        self.homes[old] = self.region
        if _stays(old, target):
            super().visit(old)
            return
        self.line = old.line
        if old.op in _SUMS and (fused := self.fused_sum(old, Site(self, target, old.shape, is_host))) is not None:
            new = fused.node
        elif _is_softplus(old):
            from rocroller.passes.expansions.logarithms import log1p_of_fraction

            new = log1p_of_fraction(Site(self, target, old.shape, is_host).value(self.new[old.args[0]])).node
        else:
            args = [self.new[arg] for arg in old.args]
            new = lower_elementwise(self, old.op, args, old.dtype, target, self.accuracy(old), is_host)
        # A result that turned out not to depend on any tile must still lie where its users expect it.
        if old.layout and not new.layout and new.op is not ops.PARAMETER:
            new = self.add(new.copy(layout=old.layout))
        self.new[old] = new

    def fused_sum(self, old: Node, site: Site) -> Value | None:
        """A float sum, computed together with an operand that nothing else uses."""
        if old.dtype not in (float32, float64) or self.context.config.math == "exact":
            return None
        for place, term in enumerate(old.args):
            if not term.op.arity or self.homes[term] is not self.region or self.uses[term] > 1:
                continue
            other = site.value(self.new[old.args[1 - place]])
            if old.op is ops.ADD and other.constant == 1 and self.accuracy(term) is Accuracy.REDUCED:
                from rocroller.passes.expansions.reduced import ONE_PLUS

                if form := ONE_PLUS.get(term.op.name):
                    return form(site.value(self.new[term.args[0]]))
            product = self.new[term]
            if product.op is ops.MULTIPLY and all(product is not self.new[arg] for arg in term.args):
                x, y = site.value(product).operands_of(ops.MULTIPLY)
                if old.op is ops.ADD:
                    return fma(x, y, other)
                return fma(x, -y, other) if place else fma(x, y, -other)
        return None
