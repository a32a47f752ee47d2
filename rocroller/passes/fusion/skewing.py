"""Transpositions whose rows are misaligned. Each row is cut into tiles at its own aligned places.

A row that is stored is cut between sectors, since memory is slow where two workgroups write parts of one. A row that is
loaded is cut between vectors. Tiles of values then overlap, and a view through shared memory picks what each stores."""

from __future__ import annotations

from typing import NamedTuple

from rocroller.ir import expr, ops
from rocroller.ir.expr import Index
from rocroller.ir.facts import Facts
from rocroller.ir.nodes import Buffer
from rocroller.passes.accesses import SECTOR_BYTES
from rocroller.passes.aliasing import Aliasing
from rocroller.passes.fusion.shifting import Starts
from rocroller.passes.fusion.terms import Fused, Term


class Cut(NamedTuple):
    """How the rows along an axis are cut."""

    axis: int
    length: Index  # of a row; the kernel's extent is longer by about `overlap`
    overlap: int = 0  # of neighbouring tiles: the elements of a sector or a vector
    distance: Index = 0  # of each row's start, past that of a sector or a vector


class Skew(NamedTuple):
    stored: Cut
    loaded: Cut
    windows: dict[Term, Index]  # the loads that reach past their rows' ends, and when each finds its own row

    def stops(self) -> list[tuple[Cut, Index]]:
        """Where tiles start no more, along each axis on which they overlap. A stored row starts up to a sector late."""
        stops = (self.stored, self.stored.length + self.stored.overlap - 1), (self.loaded, self.loaded.length)
        return [(cut, stop) for cut, stop in stops if cut.overlap]


def skew_of(kernel: Fused, along: int, across: int, cuts_stores: bool, facts: Facts) -> Skew | None:
    """If a kernel that stores along one axis and loads along the other needs it; and then its terms are moved."""
    store, *others = kernel.statements
    if others or store.op is not ops.STORE or len(store.operands) > 1 or store.attrs["when"] != 1:
        return None
    if _row_strides(kernel, store, along, facts) is None:
        return None
    stored, loaded = Cut(along, kernel.extents[along]), Cut(across, kernel.extents[across])
    stored = _between_sectors(kernel, store, stored, facts) if cuts_stores else stored
    starts = _loads_to_align(kernel, across, facts)
    if not (stored.overlap or starts) or Aliasing(facts).may_overlap_any(store.attrs["buffer"], kernel.reads):
        return None  # a tile would read what its neighbour writes
    values, place, windows = [term for term in kernel.terms if term is not store], expr.position(across), {}
    if starts:
        width, distance = starts.width, starts.first % starts.width
        loaded = loaded._replace(overlap=width, distance=distance)
        kernel.extents[across] = expr.cdiv(loaded.length + width - 1, width) * width
        for term in values:
            aligned = {"offset": starts.of(term) // width * width + place} if term in starts.accesses else {}
            term.attrs = {
                name: expr.substitute(x, {place: place - distance}) for name, x in term.attrs.items()
            } | aligned
        is_own = expr.all_of([expr.at_most(distance, place), expr.less(place - distance, loaded.length)])
        windows = dict.fromkeys(starts.accesses, _later(is_own, stored))
    for term in values:
        moves = along in kernel.axes_in([*term.attrs.values(), *term.index])
        term.attrs = {name: _later(x, stored) for name, x in term.attrs.items()}
        if moves and "when" in term.attrs:
            term.attrs["when"] = expr.all_of([term.attrs["when"], expr.at_most(stored.overlap, expr.position(along))])
    kernel.extents[along] += stored.overlap
    return Skew(stored, loaded, windows)


def _later(x: Index, cut: Cut) -> Index:
    along = expr.position(cut.axis)
    moved: Index = expr.substitute(x, {along: along - cut.overlap})
    return moved


def _row_strides(kernel: Fused, access: Term, axis: int, facts: Facts) -> list[Index] | None:
    """Those of an access whose rows lie along an axis, if the host knows them."""
    start = access.attrs["offset"] - expr.position(axis)
    rows = kernel.axes_in([start])
    strides = [x for row in rows if (x := expr.slope(start, expr.position(row))) is not None and facts.is_host(x)]
    return None if axis in rows or len(strides) < len(rows) else strides


def _between_sectors(kernel: Fused, store: Term, cut: Cut, facts: Facts) -> Cut:
    sector, strides = SECTOR_BYTES // store.attrs["buffer"].dtype.itemsize, _row_strides(kernel, store, cut.axis, facts)
    if facts.prefers(expr.all_of(expr.zero(x % sector) for x in strides or ()), "the result's rows are aligned"):
        return cut
    return cut._replace(overlap=sector, distance=(store.attrs["offset"] - expr.position(cut.axis)) % sector)


def _loads_to_align(kernel: Fused, axis: int, facts: Facts) -> Starts | None:
    """All the loads that vary along an axis, if they can be vectors. Words move well enough one at a time."""
    loads = [term for term in kernel.terms if term.op is ops.LOAD and axis in kernel.axes_in([*term.attrs.values()])]
    if not loads or any(term.operands for term in kernel.terms if term.op is ops.LOAD):
        return None
    if min(term.attrs["buffer"].dtype.itemsize for term in loads) >= 4:
        return None
    starts = Starts(kernel, loads, axis, facts)
    if starts.are_aligned() or not starts.are_alike():
        return None
    for load in loads:
        if (strides := _row_strides(kernel, load, axis, facts)) is None:
            return None
        buffer = load.attrs["buffer"]
        is_forward = (expr.less(0, stride) for stride in (*strides, *buffer.strides))
        if not facts.holds(expr.all_of([*is_forward, _has_no_gaps(buffer)]), f"{buffer.label} has no gaps"):
            return None
    return starts


def _has_no_gaps(buffer: Buffer) -> Index:
    return expr.equal(buffer.reach()[1], expr.product(buffer.shape) * buffer.dtype.itemsize)
