"""Bringing matrix products into the form that matrix instructions have: two axes, and a running sum."""

from __future__ import annotations

from rocroller.ir import expr, ops
from rocroller.ir.builder import Rewriter
from rocroller.ir.dtypes import bool_
from rocroller.ir.expr import Index, Var
from rocroller.ir.nodes import Node, Program
from rocroller.passes.context import Context
from rocroller.passes.simplify import count_uses, drop_dead_nodes


def unbatch_products(program: Program, context: Context) -> Program:
    """Multiply a tile's batch of matrices one at a time."""
    is_batched = any(node.op is ops.DOT and len(node.shape) > 2 for node in program.body.walk())
    return _Unbatcher().run(program) if is_batched else program


class _Unbatcher(Rewriter):
    variables = 0

    def rule(self, node: Node) -> Node:
        return self.product(*node.args) if node.op is ops.DOT else self.keep(node)

    def product(self, a: Node, b: Node, c: Node) -> Node:
        if len(c.shape) == 2:
            return self.emit(ops.DOT, (a, b, c), c.dtype, c.shape)

        def one_of_batch(at: Index) -> Node:
            parts = [self.view(x, x.shape[1:], (at, *expr.positions(len(x.shape) - 1))) for x in (a, b, c)]
            return self.broadcast(self.product(*parts), c.shape)

        if c.shape[0] == 1:
            return one_of_batch(0)
        self.variables += 1
        at = Var(f"batch{self.variables}", 0, expr.highest(c.shape[0]) - 1)

        def trip(total: Node) -> list[Node]:
            is_current = self.number(expr.equal(expr.position(0), at), bool_, c.shape)
            return [self.apply(ops.WHERE, is_current, one_of_batch(at), total)]

        return self.loop(at, c.shape[0], 1, [c], trip)[0]


def accumulate_in_products(program: Program, context: Context) -> Program:
    """Turn `x + a @ b` into a product that starts from x, as matrix instructions do, where x is a running sum."""
    uses = count_uses(program.body)
    running: set[Node] = set()  # loop-carried values, and what is computed from them

    class Accumulator(Rewriter):
        def visit(self, old: Node) -> None:
            if old.op in (ops.LOOP, ops.WHILE):
                running.update(old.regions[0].params)
            elif not running.isdisjoint(old.args):
                running.add(old)
            for product, addend in (old.args, old.args[::-1]) if old.op is ops.ADD else ():
                if product.op is ops.DOT and uses[product] == 1 and addend in running:
                    a, b, c = self.new[product].args
                    if c.op is ops.CONSTANT and c.attrs["value"] == 0:
                        self.new[old] = self.add(product.copy(args=(a, b, self.new.get(addend, addend))))
                        return
            super().visit(old)

    return drop_dead_nodes(Accumulator().run(program), context) if any(node.op is ops.DOT for node in uses) else program
