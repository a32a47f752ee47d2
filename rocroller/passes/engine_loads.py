"""What the cost model is told of products that a copy engine feeds, before it is known for sure that one will."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from rocroller.ir import expr, ops
from rocroller.ir.expr import Index
from rocroller.ir.facts import Facts
from rocroller.ir.nodes import Node
from rocroller.passes.accesses import LINE_BYTES, VECTOR_BYTES
from rocroller.passes.context import Context
from rocroller.passes.grids import alike_in_pairs
from rocroller.passes.simplify import as_load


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
    condition, alike = alike_in_pairs(grid)
    loads = [node for node in loop.regions[0].body if node.op is ops.LOAD]
    sizes = {load: prod(load.sizes) * load.dtype.itemsize * lines_in_row(load, facts) for load in loads}
    same = {loop.attrs["variable"], *alike}

    def is_common(load: Node) -> bool:
        moving = expr.free_variables([load.attrs["offset"]]) - same - set(expr.positions(len(load.shape)))
        return all(map(facts.is_host, moving))

    fetched, common = expr.total(sizes.values()), expr.total(sizes[load] for load in loads if is_common(load))
    extra = fetched - sum(prod(load.sizes) * load.dtype.itemsize for load in loads)
    return fetched, expr.select(condition, expr.minimum(common // 2, extra), 0)
