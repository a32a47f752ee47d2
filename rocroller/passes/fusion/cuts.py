"""Values that must pass through memory whatever their users are: those on either side of a product."""

from __future__ import annotations

from collections import defaultdict

from rocroller.ir import expr, ops
from rocroller.ir.nodes import Node, Region
from rocroller.passes.narrow.factors import factors_of


def is_inline(node: Node) -> bool:
    """Whether a value's elements come straight from its operands' elements."""
    return bool(node.op.arity) or node.op is ops.VIEW or node.op is ops.LOAD


def cuts_around_products(region: Region) -> set[Node]:
    """Where to end each product's epilogue, and where to store a reduced operand before a product reads it.

    A product costs too much to repeat, so its kernel takes in all the elementwise work that follows it, and stops at
    a reduction, a broadcast or another product."""
    users: defaultdict[Node, list[Node]] = defaultdict(list)
    owners = {result: node for node in region.body for result in node.results}
    for node in region.body:
        for arg in node.args:
            users[arg].append(node)
    cuts: set[Node] = set()
    after_product: set[Node] = set()  # computed from a product's registers
    after_reduction: set[Node] = set(owners)

    def cut(node: Node) -> None:
        cuts.add(node)
        stale = [node]
        while stale:
            value = stale.pop()
            for marked in (after_product, after_reduction):
                if value in marked and (value is node or (is_inline(value) and marked.isdisjoint(value.args))):
                    marked.remove(value)
                    stale += users[value]

    def end_epilogue_before(value: Node) -> None:
        while (value.op is ops.VIEW or _widens(value)) and value in after_product:
            value = value.args[0]
        cone, pending = set(), [value]
        while pending:
            if (node := pending.pop()) in after_product and node not in cone:
                cone.add(node)
                pending += node.args
        # A value that is needed elsewhere too is stored anyway, so the epilogue might as well end there.
        for node in reversed(region.body) if cone else ():
            if node in cone and node is not value and value in after_product and not cone.issuperset(users[node]):
                cut(node)
        if value in after_product:
            cut(value)

    for node in region.body:
        if node.op in (ops.DOT, ops.REDUCE, ops.SCAN) or (node.op is ops.VIEW and not _keeps_axes_apart(node)):
            for arg in node.args:
                end_epilogue_before(arg)
        if node.op is ops.DOT:
            # Narrow data and its scales are stored apart, for the product to take as they are.
            parts = [part.node for x in factors_of(node) for part in (x.data, x.scale) if part]
            for operand in (*parts, node.args[2]):
                while operand.op is ops.VIEW:
                    operand = operand.args[0]
                if operand in after_reduction:
                    cut(operand)
            after_product.add(node)
        elif is_inline(node):
            for marked in (after_product, after_reduction):
                if not marked.isdisjoint(node.args):
                    marked.add(node)
    return cuts


def _widens(node: Node) -> bool:
    return node.op is ops.CAST and node.dtype.itemsize > node.args[0].dtype.itemsize


def _keeps_axes_apart(view: Node) -> bool:
    """Whether each axis of a view moves along an axis of its own of the operand."""
    axes = frozenset(at for at, size in zip(expr.positions(len(view.shape)), view.shape, strict=True) if size != 1)
    moving = [axes & expr.free_variables([at]) for at in view.attrs["index"]]
    return all(len(along) <= 1 for along in moving) and sum(map(len, moving)) == len(axes) == len(set().union(*moving))
