"""Merging the axes of a fused kernel that are adjacent in memory."""

from __future__ import annotations

from itertools import pairwise

from rocroller.ir import expr, ops
from rocroller.ir.expr import Expr, Index
from rocroller.ir.facts import Facts
from rocroller.passes.context import Context
from rocroller.passes.fusion.terms import Fused


def merge_axes(kernel: Fused, context: Context) -> None:
    """Make one axis of two wherever every access steps from the end of one row to the start of the next."""
    groups = [kernel.stored] if kernel.rows is None else [kernel.rows, kernel.inner]
    for group in groups:
        for outer, inner in list(pairwise(group)):
            if not kernel.product or (outer not in kernel.product and inner != kernel.product[1]):
                _merge_pair(kernel, outer, inner, context)


def continues(x: Expr, outer: int, inner: int, length: Index, facts: Facts) -> Index:
    """The condition that `x` gains as much from the end of a row to the start of the next as it does within one."""
    across, along = expr.slope(x, expr.position(outer)), expr.slope(x, expr.position(inner))
    if across is None or along is None or not facts.is_host(across) or not facts.is_host(along):
        return 0
    return expr.equal(across, along * length)


def _merge_pair(kernel: Fused, outer: int, inner: int, context: Context) -> None:
    facts, slow, fast, length = context.facts, expr.position(outer), expr.position(inner), kernel.extents[inner]
    conditions = {
        x: continues(x, outer, inner, length, facts)
        for term in kernel.terms
        for x in term.attrs.values()
        if isinstance(x, Expr) and (slow in x.free or fast in x.free)
    }
    reason = "the rows of each array follow one another in memory"
    broken: list[Expr] = []
    if not facts.holds(expr.all_of(conditions.values()), reason):
        # Rows that are not whole vectors are still better stored as one long row, dividing to find the other indices.
        if kernel.product or kernel.rows is not None or not facts.prefers(expr.less(0, length % 8), "rows are ragged"):
            return
        broken = [x for x, condition in conditions.items() if not facts.holds(condition, reason)]
        if any(slow in x.free and fast in x.free for x in broken):
            return
        loads = [term.attrs["offset"] for term in kernel.terms if term.op is ops.LOAD]
        along = [x for x in loads if x in conditions]
        if any(fast in x.free for x in along) and all(x in broken for x in along):
            return  # the operands of an outer product would be loaded again for each element
    for term in kernel.terms:
        for name, x in term.attrs.items():
            divided = isinstance(x, Expr) and x in broken
            term.attrs[name] = expr.substitute(x, {slow: fast // length, fast: fast % length} if divided else {slow: 0})
    for term in kernel.statements:
        term.index = tuple(expr.substitute(at, {slow: fast}) for at in term.index)
    kernel.extents[inner], kernel.extents[outer] = kernel.extents[outer] * length, 1
    for group in (kernel.stored, kernel.rows or [], kernel.inner):
        if outer in group:
            group.remove(outer)
