"""A fused kernel, as terms: the values that it computes, each at an index."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rocroller.ir import expr, ops
from rocroller.ir.expr import Index, Var
from rocroller.ir.nodes import Buffer, Node, Shape

Rows = tuple[Shape, tuple[int, ...]]  # what a reduction or a scan takes, and along which axes


@dataclass(eq=False, slots=True)
class Term:
    """A node's value at an index, which is in terms of a kernel's axes: `position(i)` runs along axis i.

    `attrs` are the node's in those terms. A cut node's term is a LOAD."""

    node: Node
    index: tuple[Index, ...]
    when: Index = 1
    op: ops.Op = ops.PARAMETER
    attrs: dict[str, Any] = field(default_factory=dict)
    operands: list[Term] = field(default_factory=list)

    def locate(self, x: Any) -> Any:
        return expr.substitute(x, dict(zip(expr.positions(len(self.index)), self.index, strict=True)))

    def attrs_at(self, along: Var, place: Index) -> dict[str, Any]:
        """Its attributes with another place along an axis."""
        return {name: expr.substitute(x, {along: place}) for name, x in self.attrs.items()}


@dataclass(eq=False)
class Fused:
    """A kernel in the making. Lists of terms are in reverse program order."""

    extents: list[Index] = field(default_factory=list)  # of its axes
    stored: list[int] = field(default_factory=list)  # the axes of its largest statement
    rows: list[int] | None = None  # where it reduces: the axes that remain
    inner: list[int] = field(default_factory=list)  # and those that are reduced
    product: tuple[int | None, int | None] | None = None  # where it multiplies: the axes of m and n
    statements: list[Term] = field(default_factory=list)
    terms: list[Term] = field(default_factory=list)
    reads: set[Buffer] = field(default_factory=set)
    reductions: frozenset[Rows] = frozenset()  # those that its statements depend on

    def new_axis(self, extent: Index) -> int:
        self.extents.append(extent)
        return len(self.extents) - 1

    def axes_in(self, index: Sequence[Any]) -> list[int]:
        free = expr.free_variables(index)
        return [axis for axis in range(len(self.extents)) if expr.position(axis) in free]

    def waves(self) -> list[list[Term]]:
        """Its reductions and scans in order, in groups that one pass over the rows can serve."""
        depths: dict[Term, int] = {}
        groups: dict[tuple[int, Term | None], list[Term]] = {}
        for term in reversed(self.terms):
            depths[term] = max(map(depths.__getitem__, term.operands), default=0)
            if term.op is ops.REDUCE or term.op is ops.SCAN:
                depths[term] += 1
                is_alone = term.op is ops.SCAN or term.node.attrs["identity"] is None
                groups.setdefault((depths[term], term if is_alone else None), []).append(term)
        return [groups[key] for key in sorted(groups, key=lambda key: key[0])]
