"""Rows that start or end between vectors, cut into a body of aligned vectors and the few elements at its two ends.

Every row's body has the same length, so it is tiled as an aligned row is. The ends make one small tile of their own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from rocroller.ir import expr, ops
from rocroller.ir.expr import Index
from rocroller.ir.facts import Facts
from rocroller.ir.nodes import Buffer
from rocroller.passes.accesses import VECTOR_BYTES, address_of
from rocroller.passes.fusion.terms import Fused, Term

_LONGEST_UNCOPIED = 8192  # elements of a shared row that loads well enough one at a time, as words always do
_ROWS_PER_COPY = 32


class Starts:
    """Where the rows of some accesses start, as far as the alignment of vectors goes."""

    def __init__(self, kernel: Fused, accesses: Sequence[Term], axis: int, facts: Facts) -> None:
        self.kernel, self.accesses, self.along, self.facts = kernel, accesses, expr.position(axis), facts
        self.width = VECTOR_BYTES // min(term.attrs["buffer"].dtype.itemsize for term in accesses)
        self.first = self.of(accesses[0])

    def of(self, access: Term) -> Index:
        offset: Index = access.attrs["offset"]
        return offset - self.along

    def is_in_step(self, x: Index, other: Index) -> bool:
        """Whether two offsets are the same distance past an aligned one, in every row."""
        rows = [expr.position(axis) for axis in self.kernel.axes_in([x, other])]
        gaps = [expr.substitute(x - other, dict.fromkeys(rows, 0)), *(expr.slope(x - other, at) for at in rows)]
        conditions = [0 if gap is None or not self.facts.is_host(gap) else expr.zero(gap % self.width) for gap in gaps]
        return self.facts.holds(expr.all_of(conditions), "the arrays' rows are aligned alike")

    def are_aligned(self) -> bool:
        return self.is_in_step(self.first, 0)

    def are_alike(self) -> bool:
        """Whether one distance takes every access from the start of a row to that of a vector."""
        addresses = (expr.zero(address_of(term.attrs["buffer"]) % VECTOR_BYTES) for term in self.accesses)
        return (
            all(len(term.operands) == (term.op is ops.STORE) and term.attrs["when"] == 1 for term in self.accesses)
            and self.along not in expr.free_variables([self.of(term) for term in self.accesses])
            and all(self.is_in_step(self.of(term), self.first) for term in self.accesses)
            and self.facts.prefers(expr.all_of(addresses), "the arrays are aligned")
        )


class Shift:
    """Leaves a kernel with its rows' bodies. `ends` has a twin of each term that varies along them."""

    def __init__(self, starts: Starts) -> None:
        self.kernel, self.starts, along, width = starts.kernel, starts, starts.along, starts.width
        (self.axis,) = self.kernel.inner
        extent = self.kernel.extents[self.axis]
        self.head = -starts.first % width  # elements before the body
        self.count = (extent + 1) % width + width - 1  # of both ends, which is enough for any head
        self.kernel.extents[self.axis] = body = ((extent + 1) // width - 1) * width
        self.ends: dict[Term, Term] = {}
        at_ends = along + expr.select(expr.less(along, self.head), 0, body)
        for term in reversed(self.kernel.terms):
            if self.varies(term):
                operands = [self.ends.get(operand, operand) for operand in term.operands]
                self.ends[term] = replace(term, attrs=self.moved(term, at_ends, "ends"), operands=operands)
        self.shared = {term: term.attrs["offset"] for term in self.ends if self.is_shared_by_rows(term)}
        for term in self.ends:
            aligned = {"offset": expr.cdiv(starts.of(term), width) * width + along} if term in starts.accesses else {}
            term.attrs = self.moved(term, along + self.head, "body") | aligned

    def varies(self, term: Term) -> bool:
        own = [*term.attrs.values(), *(term.index if term in self.kernel.statements else ())]
        inherits = term.op is not ops.REDUCE and any(operand in self.ends for operand in term.operands)
        return inherits or self.starts.along in expr.free_variables(own)

    def moved(self, term: Term, place: Index, stretch: str) -> dict[str, object]:
        attrs = term.attrs_at(self.starts.along, place)
        return attrs | {"stretch": stretch} if "buffer" in attrs else attrs

    def is_shared_by_rows(self, term: Term) -> bool:
        """As a norm's weights are, which would be misaligned in all but one row of every few."""
        is_plain_load = term.op is ops.LOAD and not term.operands and term.attrs["when"] == 1
        return (
            is_plain_load
            and term not in self.starts.accesses
            and self.kernel.axes_in([term.attrs["offset"]]) == self.kernel.inner
            and all(map(self.starts.facts.is_host, expr.free_variables([term.attrs["offset"]]) - {self.starts.along}))
        )

    def is_worth_copying(self, load: Term, is_looped: bool) -> bool:
        facts, extents = self.starts.facts, self.kernel.extents
        if is_looped:  # such rows are so long that the copies are large
            rows = expr.product(extents[axis] for axis in self.kernel.rows or ())
            return facts.prefers(expr.at_most(_ROWS_PER_COPY * self.starts.width, rows), "there are many rows")
        is_long = expr.less(_LONGEST_UNCOPIED, extents[self.axis])
        return load.node.dtype.itemsize < 4 and facts.prefers(is_long, "the rows are long")

    def copy_shared(self, is_looped: bool, temporary: Callable[..., Buffer]) -> list[Fused]:
        """Have what the rows share come from a copy for each length of head. Gives the kernels that make those."""
        along, shape, copiers = self.starts.along, (self.starts.width, self.kernel.extents[self.axis]), []
        index = head, place = expr.positions(2)
        for term, offset in self.shared.items():
            if not self.is_worth_copying(term, is_looped):
                continue
            buffer, copies = term.attrs["buffer"], temporary(term.node.dtype, shape)
            source = {"buffer": buffer, "offset": expr.substitute(offset, {along: head + place}), "when": 1}
            read = Term(term.node, index, 1, ops.LOAD, source)
            write = Term(term.node, index, 1, ops.STORE, {"buffer": copies, "offset": copies.whole, "when": 1}, [read])
            copiers.append(Fused(list(shape), [0, 1], statements=[write], terms=[write, read], reads={buffer}))
            term.attrs = {"buffer": copies, "offset": self.head * shape[1] + along, "when": 1}
        return copiers


def shift_of(kernel: Fused, accesses: Sequence[Term], facts: Facts) -> Shift | None:
    """If the rows need it, and their elements may be reduced in any order."""
    starts, extent = Starts(kernel, accesses, kernel.inner[0], facts), kernel.extents[kernel.inner[0]]
    combinations = [term for term in kernel.terms if term.op is ops.REDUCE or term.op is ops.SCAN]
    if any(term.op is ops.SCAN or term.node.attrs["identity"] is None for term in combinations):
        return None
    if any(term.op is ops.ATOMIC for term in accesses):
        return None
    if starts.are_aligned() and facts.prefers(expr.zero(extent % starts.width), "the rows are whole vectors"):
        return None
    is_possible = starts.are_alike() and facts.holds(expr.less(2 * starts.width, extent), "the rows are long")
    return Shift(starts) if is_possible else None
