"""The axes of a fused kernel: merging those that are adjacent in memory, and choosing a tile along each."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from math import prod

from rocroller.ir import expr, ops
from rocroller.ir.errors import describe
from rocroller.ir.expr import Expr, Index
from rocroller.ir.nodes import Role
from rocroller.passes import tiling
from rocroller.passes.accesses import contiguous_axis
from rocroller.passes.context import Context
from rocroller.passes.fusion.terms import Fused, Term

_LONGEST_RESIDENT_COLUMN = 256
_LOOP_TILE = 4096
_LOOP_BYTES, _MOST_CROWDING = 8, 4  # loaded and carried for each element of that tile; with more, the tile is smaller
_LINE_BYTES = 128
_SMALL_PER_UNIT, _SMALL_PER_LANE = 2048, 4  # with so few elements, a launch lasts as long as one lane's work
_LARGE_PER_UNIT = 1 << 16  # with so many, a row's padding costs more than compiling for more classes of length
_COLUMNS = 128  # side by side, where a reduction runs across rows
_SHORT_ROW = 64
_COMBINED_COLUMNS = 16
_PARTS = (8, 256, 2048)  # of a split row, that are combined at a time
_FEW_PER_UNIT, _WORKGROUPS_PER_UNIT = 6, 16  # workgroups: a reduction with fewer is split, and aims for so many
_SHALLOW = (16, 32)  # depths of products that would leave much of the usual tile empty


def merge_axes(kernel: Fused, context: Context) -> None:
    """Make one axis of two wherever every access steps from the end of one row to the start of the next."""
    groups = [kernel.stored] if kernel.rows is None else [kernel.rows, kernel.inner]
    if len(context.config.tile_shape) > 1 and not kernel.product:
        return  # the user's tile speaks of the axes as they are
    for group in groups:
        for outer, inner in list(pairwise(group)):
            if not kernel.product or (outer not in kernel.product and inner != kernel.product[1]):
                _merge_pair(kernel, outer, inner, context)


def _merge_pair(kernel: Fused, outer: int, inner: int, context: Context) -> None:
    facts, slow, fast, length = context.facts, expr.position(outer), expr.position(inner), kernel.extents[inner]

    def continues(x: Expr) -> Index:
        across, along = expr.slope(x, slow), expr.slope(x, fast)
        if across is None or along is None or not facts.is_host(across) or not facts.is_host(along):
            return 0
        return expr.equal(across, along * length)

    conditions = {
        x: continues(x)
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
    least: dict[int, int] = field(default_factory=dict)  # the lengths that some axes of one tile are known to have
    combining: Tiling | None = None  # of the kernel that combines the parts, if it differs


def longest_resident(across: bool, is_read_twice: bool, context: Context) -> int:
    """The most elements of a row that are held in registers, rather than looped over."""
    limit = tiling.shrunk(_LONGEST_RESIDENT_COLUMN if across else tiling.LONGEST_RESIDENT_ROW, context)
    if not across and is_read_twice and not context.shrink and not context.config.workgroup:
        return limit * max(context.target.largest_cluster, 2)
    return limit


def choose_tiling(kernel: Fused, context: Context) -> Tiling:
    fastest = _contiguous_axes(kernel)
    if kernel.product:
        return _product_tiling(kernel, context)

    def fastest_first(axes: list[int]) -> list[int]:
        return [axis for axis in fastest if axis in axes] + [axis for axis in reversed(axes) if axis not in fastest]

    def streaming(axes: list[int], budget: int, transposes: bool = False, shares: bool = False) -> dict[int, int]:
        contiguous = len(set(axes) & set(fastest)) if transposes else 1
        sizes = tiling.streaming_tile([kernel.extents[axis] for axis in axes], contiguous, budget, context, shares)
        return dict(zip(axes, sizes, strict=True))

    rows = fastest_first(kernel.stored if kernel.rows is None else kernel.rows)
    accesses = [term for term in kernel.terms if "buffer" in term.attrs]
    full = [
        term for term in accesses if _axes_touched(kernel, term) >= {*rows, *kernel.inner}
    ]  # the others cost little
    widest = max(term.attrs["buffer"].dtype.itemsize for term in full or accesses)
    loaded = sum(term.attrs["buffer"].dtype.itemsize for term in full if term.op is ops.LOAD)
    budget, result = tiling.streaming_budget(4 if kernel.inner else widest, context), Tiling({}, rows[::-1])
    loop_tile = tiling.shrunk(_LOOP_TILE, context)
    elements = expr.product(kernel.extents[axis] for axis in (*rows, *kernel.inner))
    if is_small := tiling.at_most(elements, _SMALL_PER_UNIT * context.target.compute_units, context):
        budget = loop_tile = min(budget, _SMALL_PER_LANE * tiling.WAVES * context.target.wave)
        result.is_brief = bool(kernel.inner)
    is_large = not is_small and not tiling.at_most(elements, _LARGE_PER_UNIT * context.target.compute_units, context)
    across = bool(kernel.inner and fastest) and fastest[0] in rows  # each row's elements are far apart
    if kernel.inner:
        limit = longest_resident(across, _would_read_twice(kernel), context)
        if limit > tiling.LONGEST_RESIDENT_ROW:  # the registers that would hold one or two rows of words
            limit //= tiling.next_power_of_two(min(loaded // 4 - 1, _MOST_CROWDING))
        result.may_cluster = limit > tiling.LONGEST_RESIDENT_ROW
        if (resident := _whole_axes(kernel, limit, is_large, context)) is not None:
            result.sizes, result.least = resident
            rows_in_budget = tiling.next_power_of_two(
                (budget if is_small else 2 * budget) // prod(resident[0].values())
            )
            budget = max(rows_in_budget, tiling.shrunk(32, context) if across else 1)
        else:
            budget = tiling.shrunk(_COLUMNS, context) if across else 1
            result.looped, result.may_cluster = kernel.inner, False
    result.sizes |= streaming(rows, budget, transposes=not kernel.inner, shares=across)
    if is_large and not kernel.inner and len(rows) > 1:
        is_outer = not loaded and bool(kernel.reads)  # all operands are broadcast, so a squarer tile loads fewer
        length = min(result.sizes[rows[0]], _COLUMNS) if is_outer else result.sizes[rows[0]]
        length = _snug(kernel.extents[rows[0]], length, _LINE_BYTES // widest, context)
        if length != result.sizes[rows[0]]:
            budget = tiling.next_power_of_two(prod(result.sizes.values())) * (1 + is_outer) // length
            result.sizes |= {rows[0]: length} | streaming(rows[1:], budget)
    if given := context.config.tile_shape:
        tiled = zip(reversed(kernel.stored), reversed(given), strict=False)
        result.sizes |= {axis: size for axis, size in tiled if axis in rows and len(given) <= len(kernel.stored)}
    for axis in rows if len(rows) + len(kernel.inner) > 1 else ():
        extent, size = kernel.extents[axis], result.sizes[axis]
        if (
            axis in fastest
            and size <= _SHORT_ROW
            and context.facts.is_host(extent)
            and context.facts.holds(expr.at_most(extent, size), f"{extent} is at most {size}")
        ):
            result.whole.append(axis)
    if result.looped:
        carried = [sum(x.dtype.itemsize for term in wave for x in term.node.args) for wave in kernel.waves()]
        crowding = min(-(-(max(carried, default=0) + loaded) // _LOOP_BYTES), _MOST_CROWDING)
        crowding = 1 if is_small else crowding
        budget = max(loop_tile // tiling.next_power_of_two(prod(result.sizes.values()) * crowding), 1)
        in_order = any(term.op is ops.REDUCE and term.node.attrs["identity"] is None for term in kernel.terms)
        result.sizes |= dict.fromkeys(kernel.inner, 1)
        result.sizes |= streaming(kernel.inner[-1:] if in_order else fastest_first(kernel.inner), budget)
        result.split = _split(kernel, result, in_order, context)
        if result.split and not _writes_rows(kernel):  # narrow tiles, so that many workgroups combine the parts
            narrow = {axis: min(result.sizes[axis], _COMBINED_COLUMNS) for axis in rows}
            result.combining = replace(result, sizes=result.sizes | narrow, whole=[], is_brief=True)
    if result.split:
        parts = expr.cdiv(kernel.extents[result.split[0]], result.split[1])
        last = result.combining or result
        last.parts_at_once = next(n for n in _PARTS if n == _PARTS[-1] or tiling.at_most(parts, n, context))
    return result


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
    sizes, least, shortest = {}, {}, 4 if len(extents) == 1 else 1
    for axis, extent in extents.items():
        if isinstance(extent, int):
            sizes[axis] = max(extent, 1)
            continue
        below, size = tiling.size_class(max(facts.example(extent), shortest), 4 if is_large else 2)
        sizes[axis], reason = size, f"{extent}, which is reduced, is"
        facts.holds(expr.at_most(extent, size), f"{reason} at most {size}")
        if size > shortest and (facts.holds if is_large else facts.prefers)(
            expr.less(below, extent), f"{reason} over {below}"
        ):
            least[axis] = below + 1 if is_large else 0
    return sizes, least


def _split(kernel: Fused, chosen: Tiling, in_order: bool, context: Context) -> tuple[int, Index] | None:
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
        is_irregular = any(expr.slope(offset, expr.position(depth)) is None for offset in offsets)
        if is_irregular and tile[0] * tile[1] > context.target.unit_registers // 4:
            tile = choose(2 * len(products), context)  # such operands, and their addresses, need registers too
        if len(products) == 1 and products[0].node.args[0].dtype.itemsize == 2:
            tile = (
                *tile[:2],
                next((k for k in _SHALLOW if k < tile[2] and tiling.at_most(extents[2], k, context)), tile[2]),
            )
    elif len(tile) != 3:
        cause = f"The option tile is (m, n, k) for a matrix product, not {context.config.tile}."
        raise ValueError(describe(cause, products[0].node.line))
    for term in products:
        sizes = zip((m, n, term.attrs["axis"]), tile, strict=True)
        result.sizes |= {axis: size for axis, size in sizes if axis is not None}
    return result
