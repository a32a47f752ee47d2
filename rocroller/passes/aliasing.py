"""Which accesses may touch the same memory. Arguments may overlap; the answers become guards."""

from __future__ import annotations

from collections.abc import Iterable

from rocroller.ir import expr, ops
from rocroller.ir.expr import Index, Monomial
from rocroller.ir.facts import Facts
from rocroller.ir.nodes import Buffer, Node


def written_by(nodes: Iterable[Node]) -> list[Buffer]:
    """The buffers that the nodes, or any within them, write."""
    written: dict[Buffer, None] = {}
    for node in nodes:
        if node.op in (ops.STORE, ops.ATOMIC, ops.PUT):
            written[node.attrs["buffer"]] = None
        for region in node.regions:
            written.update(dict.fromkeys(written_by(region.body)))
    return list(written)


class Aliasing:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._overlaps: dict[frozenset[Buffer], bool] = {}

    def may_overlap(self, a: Buffer, b: Buffer) -> bool:
        if a is b or a.address is None or b.address is None:
            return a is b
        pair = frozenset((a, b))
        if pair not in self._overlaps:
            (a_first, a_end), (b_first, b_end) = a.reach(), b.reach()
            gap = b.address - a.address
            apart = expr.any_of([expr.at_most(a_end - b_first, gap), expr.at_most(gap, a_first - b_end)])
            self._overlaps[pair] = not self.facts.holds(apart, f"{a.label} and {b.label} do not overlap")
        return self._overlaps[pair]

    def may_overlap_any(self, a: Buffer, others: Iterable[Buffer]) -> bool:
        return any(self.may_overlap(a, b) for b in others)

    def same_elements(self, a: Buffer, a_offset: Index, b: Buffer, b_offset: Index) -> bool:
        """Whether two accesses find each element at one address, as when one array is passed twice."""
        if a is b:
            return a_offset == b_offset
        if a.address is None or b.address is None or a.dtype.itemsize != b.dtype.itemsize:
            return False
        coefficients: dict[Monomial, Index] = {}
        difference = a.address - b.address + (a_offset - b_offset) * a.dtype.itemsize
        for monomial, constant in expr.terms_of(difference).items():
            device = tuple(atom for atom in monomial if not self.facts.is_host(atom))
            host = expr.product(atom for atom in monomial if atom not in device)
            coefficients[device] = coefficients.get(device, 0) + host * constant
        reason = f"{a.label} and {b.label} are the same array"
        return self.facts.holds(expr.all_of(map(expr.zero, coefficients.values())), reason)
