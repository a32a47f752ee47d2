"""Which products a copy engine should feed, and what the cost model is told of them before that is known for sure."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from math import prod

from rocroller.ir import expr, ops
from rocroller.ir.expr import Index
from rocroller.ir.facts import Facts
from rocroller.ir.nodes import Node, Program
from rocroller.ir.target import Target
from rocroller.passes.accesses import LINE_BYTES, VECTOR_BYTES
from rocroller.passes.context import Context
from rocroller.passes.grids import alike_in_pairs
from rocroller.passes.simplify import as_load

BRIEF_PER_UNIT = 4 << 20  # multiply-adds
_LEAST_ROWS, _LEAST_DEPTH = 64, 256  # a thinner product takes as long, to load its weights or to store its results


def spare_engine(program: Program, context: Context) -> Program:
    """Leave the copying to lanes where all products are brief. The engine takes about a microsecond longer to start."""
    target, facts = context.target, context.facts
    products = [node for node in program.body.walk() if node.op is ops.DOT]
    if context.config.tile or not set(products) <= set(program.body.body) or not suits_engine(products, context):
        return program

    def is_brief(product: Node) -> bool:
        *batches, m, n = product.shape
        sizes = *batches, expr.maximum(m, _LEAST_ROWS), n, expr.maximum(product.args[0].shape[-1], _LEAST_DEPTH)
        is_little = expr.at_most(expr.product(sizes), BRIEF_PER_UNIT * target.compute_units)
        return (
            product.args[0].dtype.itemsize == 2
            and facts.is_host(is_little)
            and facts.prefers(is_little, "a product is brief")
        )

    if all(map(is_brief, products)):
        context.target = _without_engine(target)
    return program


@cache  # what passes remember of a target goes by its identity
def _without_engine(target: Target) -> Target:
    return replace(target, has_copy_engine=False)


def suits_engine(products: Sequence[Node], context: Context) -> bool:
    """Whether they multiply plain loads of aligned rows, of types that a group instruction takes."""
    types = {row.operands for row in context.target.group_instructions if context.target.has_copy_engine}
    if not products or any((x.args[0].dtype, x.args[1].dtype) not in types for x in products):
        return False
    operands = [operand for product in products for operand in product.args[:2]]
    if not all((load := as_load(x)) and not load.args and load.attrs["when"] == 1 for x in operands):
        return False
    aligned = [expr.zero(stride % VECTOR_BYTES) for x in operands for stride in _row_strides(x, context.facts)]
    return context.facts.prefers(expr.all_of(aligned), "the operands' rows are aligned to 16 bytes")


def lines_in_row(operand: Node, facts: Facts) -> Index:
    """The cache lines that a line's worth of a row touches. The engine's time goes by those."""
    return 1 + expr.select(expr.any_of(expr.less(0, x % LINE_BYTES) for x in _row_strides(operand, facts)), 1, 0)


def _row_strides(operand: Node, facts: Facts) -> list[Index]:
    """In bytes, along those of its matrix's axes on which elements are not adjacent."""
    load = as_load(operand)
    axes = [axis for axis, size in enumerate(load.shape) if size != 1][-2:] if load else ()
    strides = [expr.slope(load.attrs["offset"], expr.position(axis)) for axis in axes if load]
    return [x * operand.dtype.itemsize for x in strides if x is not None and x != 1 and facts.is_host(x)]


def fetched_bytes(loop: Node, grid: Node, facts: Facts) -> tuple[Index, Index]:
    """Those of the lines that a trip touches, and those that it is spared if workgroups 2n and 2n + 1 share loads.

    Sharing helps only with the extra lines: all the bytes must still arrive."""
    loads = [node for node in loop.regions[0].body if node.op is ops.LOAD]
    sizes = {load: prod(load.sizes) * load.dtype.itemsize * lines_in_row(load, facts) for load in loads}
    fetched = expr.total(sizes.values())
    common = expr.total(sizes[x] for x in loads if is_common_to_pairs([x.attrs["offset"]], loop, grid, facts))
    extra = fetched - sum(prod(load.sizes) * load.dtype.itemsize for load in loads)
    return fetched, expr.select(alike_in_pairs(grid)[0], expr.minimum(common // 2, extra), 0)


def is_common_to_pairs(indices: Sequence[Index], loop: Node, grid: Node, facts: Facts) -> bool:
    """Whether workgroups 2n and 2n + 1 find the same elements there in each trip, if rows of tiles come in pairs."""
    same = {loop.attrs["variable"], *alike_in_pairs(grid)[1], *expr.positions(64)}
    return all(map(facts.is_host, expr.free_variables(indices) - same))
