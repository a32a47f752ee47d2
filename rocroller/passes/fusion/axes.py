"""Choosing a tile along each axis of a fused kernel, and which axes are looped over or split among workgroups."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial
from math import gcd, prod

from rocroller.ir import expr, ops
from rocroller.ir.errors import describe
from rocroller.ir.expr import Expr, Index
from rocroller.ir.facts import spoken
from rocroller.ir.nodes import Role
from rocroller.passes import tiling
from rocroller.passes.accesses import LINE_BYTES, VECTOR_BYTES, contiguous_axis
from rocroller.passes.context import Context
from rocroller.passes.fusion.shifting import Shift, shift_of
from rocroller.passes.fusion.skewing import Skew
from rocroller.passes.fusion.terms import Fused, Term
from rocroller.passes.fusion.transposing import transposed_tile
from rocroller.passes.narrow.compact import is_steady

_LONGEST_RESIDENT_COLUMN = 256
_LOOP_TILE = 4096
_LOOP_BYTES, _MOST_CROWDING = 8, 4  # loaded and carried for each element of that tile; with more, the tile is smaller
_CACHED_BYTES = 8 << 20  # of an operand that stays in the L2 cache while others stream through it
_COLUMNS = 128  # side by side, where a reduction runs across rows
_OUTER_ROWS = 4  # times the usual number in a tile, where they share all that they load
_SHORT_ROW = 64
_COMBINED_COLUMNS = 16
_PARTS = (8, 256, 2048)  # of a split row, that are combined at a time
_FEW_PER_UNIT, _WORKGROUPS_PER_UNIT = 6, 16  # workgroups: a reduction with fewer is split, and aims for so many
_RESIDENT_PER_UNIT = 8  # workgroups that run at once, of a loop that does little but load
_LIGHT_WORK = 12  # operations for each element, which take less time than loading it even with masks
_TINY, _TINY_ROWS = 4, 4  # elements such as a point's coordinates, and how many such rows share a tile's loads
_SHALLOW = (16, 32)  # depths of products that would leave much of the usual tile empty


@dataclass
class Tiling:
    sizes: dict[int, int]  # by axis
    parallel: list[int]  # the grid's axes, slowest first
    looped: list[int] = field(default_factory=list)  # inner axes that do not fit one tile
    whole: list[int] = field(default_factory=list)  # parallel axes that fit one tile
    split: tuple[int, Index] | None = None  # a looped axis that workgroups share, and the length of each one's part
    may_cluster: bool = False  # several workgroups may hold a tile between them
    is_brief: bool = False  # there is too little work to fill the GPU
    parts_at_once: int = 1
    has_few_parts: bool = False  # no more than that
    peeled: int | None = None  # a looped axis whose whole tiles are reduced by a loop of their own, without masks
    pieces: int = 1  # of a tile along the last looped axis, which share their running results to save registers
    once: set[int] = field(default_factory=set)  # looped axes of which a workgroup has at most one tile
    least: dict[int, int] = field(default_factory=dict)  # the lengths that some axes of one tile are known to have
    shift: Shift | None = None  # of ragged rows
    skew: Skew | None = None  # of a transposition's ragged rows
    combining: Tiling | None = None  # of the kernel that combines the parts, if it differs


def longest_resident(across: bool, is_read_twice: bool, context: Context) -> int:
    """The most elements of a row that are held in registers, rather than looped over."""
    limit = tiling.shrunk(_LONGEST_RESIDENT_COLUMN if across else tiling.LONGEST_RESIDENT_ROW, context)
    if not across and is_read_twice and not context.shrink and not context.config.workgroup:
        return limit * max(context.target.largest_cluster, 2)
    return limit


def choose_tiling(kernel: Fused, given: tuple[int, ...], context: Context) -> Tiling:
    return _product_tiling(kernel, context) if kernel.product else _Streaming(kernel, given, context).choose()


class _Streaming:
    """The choice for a kernel without products. Its rows are the parallel axes, fastest first."""

    def __init__(self, kernel: Fused, given: tuple[int, ...], context: Context) -> None:
        self.kernel, self.given, self.context, self.fastest = kernel, given, context, _contiguous_axes(kernel)
        self.rows = self.fastest_first(kernel.stored if kernel.rows is None else kernel.rows)
        self.across = bool(kernel.inner and self.fastest) and self.fastest[0] in self.rows  # as in sums of columns
        self.is_of_points = self.across and len(self.rows) > 1 and expr.highest(kernel.extents[self.rows[0]]) <= _TINY
        self.result, axes = Tiling({}, self.rows[::-1]), {*self.rows, *kernel.inner}
        accesses = [term for term in kernel.terms if "buffer" in term.attrs]
        self.full = [term for term in accesses if _axes_touched(kernel, term) >= axes]  # broadcast ones cost little
        self.widest = max(term.attrs["buffer"].dtype.itemsize for term in self.full or accesses)
        self.loaded = sum(term.attrs["buffer"].dtype.itemsize for term in self.full if term.op is ops.LOAD)
        self.is_outer = not self.loaded and bool(kernel.reads)  # all that it loads is broadcast
        elements = expr.product(kernel.extents[axis] for axis in axes)
        self.is_small = tiling.is_brief(elements, context)
        self.is_large = not self.is_small and tiling.is_large(elements, context)
        self.budget = tiling.streaming_budget(4 if kernel.inner else self.widest, context)
        if self.is_small:
            self.budget = min(self.budget, tiling.brief_budget(context))

    def fastest_first(self, axes: list[int]) -> list[int]:
        return [axis for axis in self.fastest if axis in axes] + [x for x in reversed(axes) if x not in self.fastest]

    def share(self, axes: list[int], budget: int, transposes: bool = False, shares: bool = False) -> None:
        contiguous = len(set(axes) & set(self.fastest)) if transposes else 1
        extents = [self.kernel.extents[axis] for axis in axes]
        sizes = tiling.streaming_tile(extents, contiguous, budget, self.context, shares)
        self.result.sizes.update(zip(axes, sizes, strict=True))

    def choose(self) -> Tiling:
        kernel, result, rows = self.kernel, self.result, self.rows
        result.is_brief = self.is_small
        if kernel.inner:
            self.share(rows, self.hold_or_loop(), shares=self.across)
        else:
            self.share(rows, self.budget, transposes=True)
            if self.is_large and len(rows) > 1 and not self.tile_transposition():
                self.shorten_rows()
        if self.is_large and not result.skew:
            self.keep_shared_in_cache()
        if given := self.given:
            tiled = zip(reversed(kernel.stored), reversed(given), strict=False)
            result.sizes |= {axis: size for axis, size in tiled if axis in rows and len(given) <= len(kernel.stored)}
        if len(rows) + len(kernel.inner) > 1:
            result.whole = [x for x in rows if x in self.fastest and not result.skew and self.fits_one_tile(x)]
        if result.looped:
            self.tile_loops()
        return result

    def hold_or_loop(self) -> int:
        """Decide whether the reduced axes stay in registers. Gives the number of rows in a tile."""
        context, result = self.context, self.result
        is_read_twice = _would_read_twice(self.kernel)
        limit = longest_resident(self.across, is_read_twice, context)
        is_one_pass = not is_read_twice and not _writes_rows(self.kernel)
        if self.across and self.is_large and self.loaded and is_one_pass:  # a loop's tile is wider
            limit = min(limit, _LOOP_TILE // _COLUMNS)
        fewest, most = (32, _COLUMNS) if self.across else (1, 1)
        if self.is_of_points:  # there are too few columns for lanes to go across them
            limit, fewest, most = limit * _TINY, _TINY, _TINY * _TINY_ROWS
        if limit > tiling.LONGEST_RESIDENT_ROW:  # the registers that would hold one or two rows of words
            limit //= tiling.next_power_of_two(min(self.loaded // 4 - 1, _MOST_CROWDING))
        result.shift = self.shift()
        if (resident := _whole_axes(self.kernel, limit, self.is_large, context)) is None:
            result.looped = self.kernel.inner
            return tiling.shrunk(most, context)
        (result.sizes, result.least), result.may_cluster = resident, limit > tiling.LONGEST_RESIDENT_ROW
        if result.shift:
            return 1
        length = prod(result.sizes.values())
        has_room = 8 * self.budget * self.widest <= context.target.shared_bytes // 4  # to stage twice the rows
        is_light = self.is_outer or (self.widest < 4 and length <= _SHORT_ROW and not self.across and has_room)
        count = 2 * self.budget * (1 + (self.is_large and is_light)) // length
        if self.is_large and length < 2 * self.budget:
            count = max(count, 2)
        return max(tiling.next_power_of_two(count), tiling.shrunk(fewest, context))

    def shift(self) -> Shift | None:
        """For long ragged rows. Shorter ones share a tile, which moves as one stretch."""
        kernel, context = self.kernel, self.context
        if not self.is_large or self.across or len(kernel.inner) > 1 or not self.full or self.given:
            return None
        extent = kernel.extents[kernel.inner[0]]
        if not isinstance(extent, Expr) or tiling.at_most(extent, 2 * self.budget, context):
            return None
        return shift_of(kernel, self.full, context.facts) if context.facts.is_host(extent) else None

    def tile_transposition(self) -> bool:
        if len(self.fastest) != 2 or self.rows[:2] != self.fastest or self.given:
            return False
        if (chosen := transposed_tile(self.kernel, self.fastest, self.widest, self.context)) is None:
            return False
        self.result.sizes |= dict.fromkeys(self.rows, 1) | chosen.sizes
        self.result.parallel[-2:], self.result.skew = chosen.order, chosen.skew
        return True

    def keep_shared_in_cache(self) -> None:
        """Tiles that share part of an operand too large for the cache run one after another."""
        kernel, parallel = self.kernel, self.result.parallel
        for load in (term for term in kernel.terms if term.op is ops.LOAD):
            axes = _axes_touched(kernel, load)
            own, shared = [x for x in parallel if x in axes], [x for x in parallel if x not in axes]
            size = expr.product(kernel.extents[axis] for axis in axes) * load.attrs["buffer"].dtype.itemsize
            if own and shared and not tiling.at_most(size, _CACHED_BYTES, self.context):
                self.result.parallel = own + shared
                return

    def shorten_rows(self) -> None:
        """A squarer tile may reach less far past the end, and where all operands are broadcast it loads fewer."""
        (first, *others), sizes = self.rows, self.result.sizes
        is_outer = self.is_outer
        length = min(sizes[first], _COLUMNS) if is_outer else sizes[first]
        length = _snug(self.kernel.extents[first], length, LINE_BYTES // self.widest, self.context)
        if length != sizes[first]:
            budget, sizes[first] = (
                tiling.next_power_of_two(prod(sizes.values())) * (_OUTER_ROWS if is_outer else 1),
                length,
            )
            self.share(others, budget // length)

    def fits_one_tile(self, axis: int) -> bool:
        size = self.result.sizes[axis]
        return size <= _SHORT_ROW and _surely_within(self.kernel.extents[axis], size, self.context)

    def ends_with_few_workgroups(self) -> bool:
        """Whether a last few would run alone, where smaller tiles let all run at once."""
        count = expr.product(expr.cdiv(self.kernel.extents[axis], self.result.sizes[axis]) for axis in self.rows)
        return tiling.at_most(count, _WORKGROUPS_PER_UNIT * self.context.target.compute_units, self.context)

    def tile_loops(self) -> None:
        kernel, context, result = self.kernel, self.context, self.result
        carried = [sum(x.dtype.itemsize for term in wave for x in term.node.args) for wave in kernel.waves()]
        crowding = min(-(-(max(carried, default=0) + self.loaded) // _LOOP_BYTES), _MOST_CROWDING)
        budget, crowding = (self.budget, 1) if self.is_small else (tiling.shrunk(_LOOP_TILE, context), crowding)
        budget = max(budget // tiling.next_power_of_two(prod(result.sizes.values()) * crowding), 1)
        in_order = any(term.op is ops.REDUCE and term.node.attrs["identity"] is None for term in kernel.terms)
        result.sizes |= dict.fromkeys(kernel.inner, 1)
        self.share(axes := kernel.inner[-1:] if in_order else self.fastest_first(kernel.inner), budget)
        if self.is_large and not in_order and _arithmetic(kernel) > _LIGHT_WORK:
            result.peeled = kernel.inner[-1]
        is_streaming = self.is_large and self.loaded > 0 and result.peeled is None
        result.split = _split(kernel, result, in_order, is_streaming, context)
        if is_streaming and not result.split and self.widest < 4 and self.ends_with_few_workgroups():
            self.share(axes, max(budget // 2, 1))
        if self.is_large and self.loaded and not result.whole:
            piece = tiling.WAVES * context.target.wave * VECTOR_BYTES // min(self.widest, 2)
            count = tiling.next_power_of_two(prod(result.sizes.values()) // piece)
            result.pieces = gcd(result.sizes[kernel.inner[-1]], count)
        if not result.split:
            return
        axis, length = result.split
        if self.is_small and context.facts.holds(
            expr.equal(length, result.sizes[axis]), "a row's parts are one tile each"
        ):
            result.split, result.once = (axis, result.sizes[axis]), {axis}
        if not _writes_rows(kernel):  # narrow tiles, so that many workgroups combine the parts
            narrow = {axis: min(result.sizes[axis], _COMBINED_COLUMNS) for axis in self.rows}
            result.combining = replace(result, sizes=result.sizes | narrow, whole=[], is_brief=True)
        parts, last = expr.cdiv(kernel.extents[result.split[0]], result.split[1]), result.combining or result
        last.parts_at_once = next(n for n in _PARTS if n == _PARTS[-1] or tiling.at_most(parts, n, context))
        last.has_few_parts = last.parts_at_once < _PARTS[-1] and _surely_within(parts, last.parts_at_once, context)


def _surely_within(extent: Index, size: int, context: Context) -> bool:
    facts = context.facts
    return facts.is_host(extent) and facts.holds(expr.at_most(extent, size), f"{spoken(extent)} is at most {size}")


def _arithmetic(kernel: Fused) -> int:
    """About how many operations the kernel makes of each element."""
    combining = (x for term in kernel.terms if term.op is ops.REDUCE for x in term.node.regions[0].body)
    along = (term for term in kernel.terms if set(kernel.axes_in(term.index)) & set(kernel.inner))
    return sum(bool(x.op.arity) for x in combining) + sum(bool(x.op.arity) for x in along)


def _axes_touched(kernel: Fused, access: Term) -> set[int]:
    return set(kernel.axes_in(access.index if access.operands else [access.attrs["offset"]]))


def _snug(extent: Index, size: int, least: int, context: Context) -> int:
    """The size, halved if that keeps the tiles from reaching more than an eighth past the extent."""
    sizes = [size >> n for n in range((size // least).bit_length())] if size.bit_count() == 1 else []
    return next((each for each in sizes if tiling.at_most(-extent % each * 8 - extent, 0, context)), size)


def _writes_rows(kernel: Fused, checks: bool = True) -> bool:
    statements = [term for term in kernel.statements if checks or term.attrs["buffer"].role is not Role.STATUS]
    return any(set(kernel.axes_in(term.index)) & set(kernel.inner) for term in statements)


def _would_read_twice(kernel: Fused) -> bool:
    """Whether loops over long rows would have to load them more than once."""
    waves = sum(wave[0].op is ops.REDUCE for wave in kernel.waves())
    return waves + _writes_rows(kernel, checks=False) > 1


def _contiguous_axes(kernel: Fused) -> list[int]:
    """The axes along which some access is adjacent in memory, those of the most and the largest accesses first."""
    weights: Counter[int] = Counter()
    for term in kernel.terms:
        if "offset" in term.attrs:
            axis = contiguous_axis(term.attrs["offset"], tuple(kernel.extents))
            if axis is not None:
                weights[axis] += 100 ** len(kernel.axes_in([term.attrs["offset"]])) + (term.op is ops.STORE)
    return [axis for axis, weight in weights.most_common() if weight * 20 > max(weights.values())]


def _whole_axes(
    kernel: Fused, limit: int, is_large: bool, context: Context
) -> tuple[dict[int, int], dict[int, int]] | None:
    """Tiles that hold all of each inner axis, if together they are within the limit; and the axes' least lengths."""
    facts, extents = context.facts, {axis: kernel.extents[axis] for axis in kernel.inner}
    if prod(tiling.size_class(facts.example(extent), 2)[1] for extent in extents.values()) > limit:
        facts.prefers(expr.less(limit >> len(extents) - 1, expr.product(extents.values())), "the rows are long")
        return None
    sizes, least, shortest = {}, {}, 1 if len(extents) > 1 else 2 if is_large else 4
    for axis, extent in extents.items():
        if isinstance(extent, int):
            sizes[axis] = max(extent, 1)
            continue
        below, size = tiling.size_class(max(facts.example(extent), shortest), 4 if is_large else 2)
        sizes[axis], reason = size, f"{spoken(extent)}, which is reduced, is"
        facts.holds(expr.at_most(extent, size), f"{reason} at most {size}")
        if size > shortest and (facts.holds if is_large else facts.prefers)(
            expr.less(below, extent), f"{reason} over {below}"
        ):
            least[axis] = below + 1 if is_large else 0
    return sizes, least


def _split(
    kernel: Fused, chosen: Tiling, in_order: bool, is_streaming: bool, context: Context
) -> tuple[int, Index] | None:
    """Share long rows among workgroups where there are too few rows to fill the GPU."""
    facts, units = context.facts, context.target.compute_units
    steps = {axis: expr.cdiv(kernel.extents[axis], size) for axis, size in chosen.sizes.items()}
    row_tiles = expr.product(steps[axis] for axis in chosen.parallel)
    axis = kernel.inner[0] if in_order else max(kernel.inner, key=lambda axis: int(facts.example(steps[axis])))
    if not facts.prefers(expr.less(row_tiles, _FEW_PER_UNIT * units), "there are few rows to reduce"):
        return None
    if not facts.holds(expr.less(4, steps[axis]), "the rows to reduce are long"):
        return None
    parts = expr.cdiv(_WORKGROUPS_PER_UNIT * units, expr.maximum(row_tiles, 1))
    if is_streaming:  # no more than run at once, since a few left over could not keep memory busy
        parts = expr.maximum(_RESIDENT_PER_UNIT * units // expr.maximum(row_tiles, 1), 2)
    return axis, expr.maximum(expr.cdiv(steps[axis], expr.maximum(parts, 1)), 1) * chosen.sizes[axis]


def _product_tiling(kernel: Fused, context: Context) -> Tiling:
    assert kernel.product is not None
    m, n = kernel.product
    batch = [axis for axis in kernel.stored if axis not in kernel.product]
    result = Tiling(dict.fromkeys(batch, 1), batch + [axis for axis in (m, n) if axis is not None])
    products = [term for term in kernel.terms if term.op is ops.DOT]
    extents = [1 if axis is None else kernel.extents[axis] for axis in (m, n, products[0].attrs["axis"])]
    batches = expr.product(kernel.extents[axis] for axis in batch)
    tile = context.config.tile_shape
    if not tile:
        choose, depth = (
            partial(tiling.product_tile, extents, batches, [x.node for x in products]),
            products[0].attrs["axis"],
        )
        tile, offsets = choose(len(products), context), [x.attrs["offset"] for x in kernel.terms if x.op is ops.LOAD]
        is_irregular = not all(is_steady(offset, expr.position(depth)) for offset in offsets)
        if is_irregular and tile[0] * tile[1] > context.target.unit_registers // 4:
            tile = choose(2 * len(products), context)  # such operands, and their addresses, need registers too
        if len(products) == 1 and products[0].node.args[0].dtype.itemsize == 2:
            shallow = (k for k in _SHALLOW if k <= tile[2] and _surely_within(extents[2], k, context))
            if k := next(shallow, None):
                tile, result.once = (*tile[:2], k), {depth}
    elif len(tile) != 3:
        cause = f"The option tile is (m, n, k) for a matrix product, not {context.config.tile}."
        raise ValueError(describe(cause, products[0].node.line))
    for term in products:
        sizes = zip((m, n, term.attrs["axis"]), tile, strict=True)
        result.sizes |= {axis: size for axis, size in sizes if axis is not None}
    return result
