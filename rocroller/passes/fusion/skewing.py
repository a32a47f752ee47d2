"""Transpositions whose rows are misaligned. Each row is cut into tiles at its own aligned places.

A row that is stored is cut between sectors, since memory is slow where two workgroups write parts of one. A row that is
loaded is cut between vectors. Tiles of values then overlap, and a view through shared memory picks what each stores."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from rocroller.ir import expr, ops
from rocroller.ir.dtypes import bool_
from rocroller.ir.expr import Index
from rocroller.ir.facts import Facts
from rocroller.ir.nodes import Buffer, Node, parameters_like
from rocroller.passes.accesses import SECTOR_BYTES
from rocroller.passes.aliasing import Aliasing
from rocroller.passes.fusion.shifting import Starts
from rocroller.passes.fusion.terms import Fused, Term

if TYPE_CHECKING:
    from rocroller.passes.fusion.emit import Emitter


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
    if (strides := _row_strides(kernel, store, along, facts)) is None:
        return None
    stored, loaded = Cut(along, kernel.extents[along]), Cut(across, kernel.extents[across])
    stored = _between_sectors(store, strides, stored, facts) if cuts_stores else stored
    starts = _loads_to_align(kernel, across, facts)
    if not (stored.overlap or starts) or Aliasing(facts).may_overlap_any(store.attrs["buffer"], kernel.reads):
        return None  # a tile would read what its neighbour writes
    values, place, windows = [term for term in kernel.terms if term is not store], expr.position(across), {}
    row = expr.position(along)
    if starts:
        width, distance = starts.width, starts.first % starts.width
        loaded = loaded._replace(overlap=width, distance=distance)
        kernel.extents[across] = expr.cdiv(loaded.length + width - 1, width) * width
        for term in values:
            aligned = {"offset": starts.of(term) // width * width + place} if term in starts.accesses else {}
            term.attrs = term.attrs_at(place, place - distance) | aligned
        is_own = expr.all_of([expr.at_most(distance, place), expr.less(place - distance, loaded.length)])
        windows = dict.fromkeys(starts.accesses, expr.substitute(is_own, {row: row - stored.overlap}))
    for term in values:
        moves = along in kernel.axes_in([*term.attrs.values(), *term.index])
        term.attrs = term.attrs_at(row, row - stored.overlap)
        if moves and "when" in term.attrs:
            term.attrs["when"] = expr.all_of([term.attrs["when"], expr.at_most(stored.overlap, row)])
    kernel.extents[along] += stored.overlap
    return Skew(stored, loaded, windows)


def _row_strides(kernel: Fused, access: Term, axis: int, facts: Facts) -> list[Index] | None:
    """Those of an access whose rows lie along an axis, if the host knows them."""
    start = access.attrs["offset"] - expr.position(axis)
    rows = kernel.axes_in([start])
    strides = [x for row in rows if (x := expr.slope(start, expr.position(row))) is not None and facts.is_host(x)]
    return None if axis in rows or len(strides) < len(rows) else strides


def _between_sectors(store: Term, strides: list[Index], cut: Cut, facts: Facts) -> Cut:
    sector = SECTOR_BYTES // store.attrs["buffer"].dtype.itemsize
    if facts.prefers(expr.all_of(expr.zero(x % sector) for x in strides), "the result's rows are aligned"):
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


def load_window(emitter: Emitter, load: Term, is_own: Index) -> Node:
    """Whole vectors, with parts of the neighbouring rows; but only a row's own elements at the array's end."""
    b, shape, buffer = emitter.b, emitter.shape(emitter.varies[load]), load.attrs["buffer"]
    offset, when = emitter.local(load.attrs["offset"]), emitter.local(load.attrs["when"])
    corner = {at: size - 1 for at, size in zip(expr.positions(len(shape)), shape, strict=True)}
    is_inside = b.number(expr.less(expr.substitute(offset, corner), expr.product(buffer.shape)), bool_)

    def arm(mask: Index) -> list[Node]:
        return [b.load(buffer, shape, offset, expr.all_of([when, mask]))]

    arms = [b.record((), partial(arm, mask)) for mask in (1, emitter.local(is_own))]
    return b.nest(ops.BRANCH, [is_inside], arms, parameters_like(arms[0].yields))[0]


def store_skewed(emitter: Emitter, store: Term, tile: Node, skew: Skew) -> Node:
    (axis, length, sector, distance), b, along = skew.stored, emitter.b, expr.position(skew.stored.axis)
    offset, when = store.attrs["offset"], 1
    if sector:
        offset = (offset - along) // sector * sector + along
        when = emitter.local(expr.all_of([expr.at_most(distance, along), expr.less(along - distance, length)]))
    moved = _picked(emitter, tile, skew, when)

    def arm(**attrs: Any) -> None:
        b.emit(ops.STORE, [moved], shape=moved.shape, **(store.attrs | attrs | {"offset": emitter.local(offset)}))

    if not sector:
        arm()
        return moved
    start, size = emitter.spans[axis][0], emitter.tiling.sizes[axis] - sector
    is_inside = b.number(expr.all_of([expr.less(0, start), expr.at_most(start + size, length)]), bool_)
    b.nest(ops.BRANCH, [is_inside], [b.record((), arm), b.record((), partial(arm, when=when, has_ragged_ends=True))])
    return moved


def _picked(emitter: Emitter, tile: Node, skew: Skew, when: Index) -> Node:
    """The values that a tile stores, of those that it has."""
    (stored, loaded, _), sizes, along = skew, emitter.tiling.sizes, expr.position(skew.stored.axis)
    shape, index = list(tile.shape), list[Index](expr.positions(len(tile.shape)))
    if stored.overlap:
        place = emitter.axes.index(stored.axis)
        shape[place] = sizes[stored.axis] - stored.overlap
        index[place] += stored.overlap - emitter.local(stored.distance)
    if loaded.overlap:
        place = emitter.axes.index(loaded.axis)
        shape[place] = expr.minimum(sizes[loaded.axis] - loaded.overlap, loaded.length - emitter.spans[loaded.axis][0])
        index[place] += emitter.local(expr.substitute(loaded.distance, {along: along - stored.distance}))
    return emitter.b.emit(ops.VIEW, [tile], tile.dtype, tuple(shape), index=tuple(index), when=when, is_staged=True)
