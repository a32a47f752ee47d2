"""Rows that start at misaligned addresses, tiled so that nearly all of each moves as vectors.

A row's tiles start a few places early, at the aligned address before its first element. Those places are masked."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from rocroller.ir import expr, ops
from rocroller.ir.expr import Index, Var
from rocroller.ir.nodes import Buffer
from rocroller.passes.accesses import SECTOR_BYTES, VECTOR_BYTES, address_of
from rocroller.passes.aliasing import Aliasing
from rocroller.passes.context import Context
from rocroller.passes.fusion.terms import Fused, Term


class Shift:
    """How far each row of a kernel's last large access starts past an aligned address."""

    def __init__(self, kernel: Fused, accesses: list[Term], context: Context) -> None:
        self.kernel, self.facts, self.along = kernel, context.facts, expr.position(kernel.inner[0])
        self.width = VECTOR_BYTES // min(term.attrs["buffer"].dtype.itemsize for term in accesses)
        self.accesses, self.start = accesses, accesses[0].attrs["offset"] - self.along
        self.distance: Index = self.start % self.width
        self.is_real = expr.at_most(self.distance, self.along)

    def is_in_step(self, x: Index, other: Index) -> bool:
        """Whether two offsets are the same distance past an aligned one, in every row."""
        rows = [expr.position(axis) for axis in self.kernel.axes_in([x, other])]
        gaps = [expr.substitute(x - other, dict.fromkeys(rows, 0)), *(expr.slope(x - other, at) for at in rows)]
        conditions = [0 if gap is None or not self.facts.is_host(gap) else expr.zero(gap % self.width) for gap in gaps]
        return self.facts.holds(expr.all_of(conditions), "the arrays' rows are aligned alike")

    def helps(self) -> bool:
        terms = [term for term in self.kernel.terms if term.op in (ops.REDUCE, ops.SCAN, ops.ATOMIC)]
        addresses = (expr.zero(address_of(term.attrs["buffer"]) % VECTOR_BYTES) for term in self.accesses)
        return (
            all(term.op is ops.REDUCE and term.node.attrs["identity"] is not None for term in terms)
            and all(len(term.operands) == (term.op is ops.STORE) and term.attrs["when"] == 1 for term in self.accesses)
            and self.along not in expr.free_variables([self.start])
            and not self.is_in_step(self.start, 0)
            and all(self.is_in_step(term.attrs["offset"] - self.along, self.start) for term in self.accesses)
            and self.facts.prefers(expr.all_of(addresses), "the arrays are aligned")
        )

    def apply(self, size: int, temporary: Callable[..., Buffer]) -> list[Fused]:
        """Move the kernel's terms along tiles of this size. Gives the kernels that must run before it."""
        along, width, copiers = self.along, self.width, []
        for term in self.kernel.terms:
            if self.is_shared_by_rows(term):
                copies = temporary(term.node.dtype, (width, size), ends_in_zeros=True)
                copiers.append(self.copier(term, copies))
                term.attrs = {"buffer": copies, "offset": self.distance * size + along, "when": 1}
                continue
            _move(term, along, self.distance)
            if term in self.accesses:
                start = term.attrs["offset"] + self.distance - along
                term.attrs |= {"offset": start // width * width + along, "has_ragged_ends": True}
        return copiers

    def is_shared_by_rows(self, term: Term) -> bool:
        """As a norm's weights are, which would be misaligned in all but one row of every few."""
        is_plain_load = term.op is ops.LOAD and not term.operands and term.attrs["when"] == 1
        return (
            is_plain_load
            and self.kernel.axes_in([term.attrs["offset"]]) == self.kernel.inner
            and all(map(self.facts.is_host, expr.free_variables([term.attrs["offset"]]) - {self.along}))
        )

    def copier(self, load: Term, copies: Buffer) -> Fused:
        """A kernel that stores what a load gives at each distance, with zeros around it."""
        index = distance, place = expr.positions(2)
        is_real = expr.at_most(distance, place), expr.less(place - distance, self.kernel.extents[self.kernel.inner[0]])
        offset = expr.substitute(load.attrs["offset"], {self.along: place - distance})
        read = Term(load.node, index, 1, ops.LOAD, load.attrs | {"offset": offset, "when": expr.all_of(is_real)})
        write = Term(load.node, index, 1, ops.STORE, {"buffer": copies, "offset": copies.whole, "when": 1}, [read])
        return Fused(list(copies.shape), [0, 1], statements=[write], terms=[write, read], reads={load.attrs["buffer"]})


class Skew(NamedTuple):
    """A transposition's store, each of whose rows is cut into tiles at its own sectors' ends. Memory is slow where two
    workgroups write parts of one sector. Each tile of values overlaps the one before by a sector."""

    axis: int
    sector: int  # elements
    distance: Index  # of each row's start, past a sector's


def skew_of(kernel: Fused, axis: int, context: Context) -> Skew | None:
    """If the kernel's one store needs it; and then its terms are moved along the axis."""
    (store, *others), along, facts = kernel.statements, expr.position(axis), context.facts
    buffer, start = store.attrs["buffer"], store.attrs["offset"] - along
    sector, rows = SECTOR_BYTES // buffer.dtype.itemsize, kernel.axes_in([start])
    if others or store.op is not ops.STORE or len(store.operands) > 1 or store.attrs["when"] != 1:
        return None
    strides = [x for row in rows if (x := expr.slope(start, expr.position(row))) is not None and facts.is_host(x)]
    if axis in rows or len(strides) < len(rows):
        return None
    if facts.prefers(expr.all_of(expr.zero(stride % sector) for stride in strides), "the result's rows are aligned"):
        return None
    if Aliasing(facts).may_overlap_any(buffer, kernel.reads):  # a tile would read what its neighbour writes
        return None
    for term in kernel.terms:
        if term is not store:
            _move(term, along, sector)
    kernel.extents[axis] += sector
    return Skew(axis, sector, start % sector)


def _move(term: Term, along: Var, distance: Index) -> None:
    """Have a term's elements lie so many places later along an axis, with those before them masked."""
    moves = along in expr.free_variables([*term.attrs.values(), *term.index])
    term.attrs = {name: expr.substitute(x, {along: along - distance}) for name, x in term.attrs.items()}
    if moves and "when" in term.attrs:
        term.attrs["when"] = expr.all_of([term.attrs["when"], expr.at_most(distance, along)])
