"""The tile of a large kernel that loads along one axis and stores along another.

Memory is slow where two tiles share a sector. So a tile's rows are long on both sides, or else whole."""

from __future__ import annotations

from typing import NamedTuple

from rocroller.ir import expr
from rocroller.ir.expr import Index
from rocroller.passes.accesses import LINE_BYTES, VECTOR_BYTES, contiguous_axis
from rocroller.passes.context import Context
from rocroller.passes.fusion.skewing import Skew, skew_of
from rocroller.passes.fusion.terms import Fused
from rocroller.passes.tiling import at_most, next_power_of_two, shrunk

_SHORT, _LONG = 64, 128  # a tile's usual sides
_NARROW_LOADED, _NARROW_STORED = 18, 32  # rows up to these lengths move with their neighbours, as one stretch
_NARROW_SIDES = (2, 4, 8, 16, 24, 32)
_WHOLE_LOADED = (32, 48, 64, 80)  # sides that hold all of a row
_WHOLE_STORED = (48, 64, 80, 96, 112, 128, 160, 192, 224)
_FEW_LONG = 4 * _LONG  # elements in a row, whose last long tile may be nearly empty


class TransposedTile(NamedTuple):
    sizes: dict[int, int]  # by axis
    order: tuple[int, int]  # of the grid's axes, the slower first
    skew: Skew | None


def transposed_tile(kernel: Fused, axes: list[int], itemsize: int, context: Context) -> TransposedTile | None:
    """None for a batch of matrices so small that the usual tile, which may take several, serves better."""
    stored = contiguous_axis(kernel.statements[0].attrs["offset"], tuple(kernel.extents))
    along, across = sorted(axes, key=lambda axis: axis != stored)
    height, width, staged = kernel.extents[along], kernel.extents[across], context.target.shared_bytes // 4
    for short, long, limit in ((across, along, _NARROW_LOADED), (along, across, _NARROW_STORED)):
        if at_most(kernel.extents[short], limit, context):
            side = next(size for size in _NARROW_SIDES if at_most(kernel.extents[short], size, context))
            area = shrunk(min(_SHORT * _LONG, next_power_of_two(staged // itemsize + 1) // 2), context)
            length = max(area // next_power_of_two(side), 1)
            is_short = at_most(kernel.extents[long], 4 * length, context)
            return None if is_short else TransposedTile({short: side, long: length}, (short, long), None)
    if at_most(width, _SHORT, context) and at_most(height, _SHORT, context):
        return None
    whole = next((size for size in _WHOLE_STORED if at_most(height, size, context)), None)
    if whole:
        is_wide = itemsize < 4 and whole < _SHORT + _LONG and not at_most(width, _SHORT, context)
        rows, columns = whole, _LONG if is_wide else _SHORT
    else:
        rows, columns = _sides(height, width, itemsize, context)
    room = shrunk(next_power_of_two(staged), context)
    columns = min(columns, max(room // itemsize // next_power_of_two(rows), 1))
    # Neighbouring tiles share cache lines, so the axis that has fewer tiles runs faster.
    order = (along, across) if at_most(width * rows - height * columns, 0, context) else (across, along)
    may_skew = columns >= _WHOLE_LOADED[0]  # tiles may overlap by a vector of bytes
    skew = skew_of(kernel, along, across, not whole, context.facts) if may_skew else None
    return TransposedTile({along: rows, across: columns}, order, skew)


def _sides(height: Index, width: Index, itemsize: int, context: Context) -> tuple[int, int]:
    """The lengths of the rows that a tile stores and loads."""
    vector = VECTOR_BYTES // itemsize
    overlap = vector * expr.less(0, width % vector) if itemsize < 4 else 0
    if whole := next((size for size in _WHOLE_LOADED if at_most(width + overlap, size, context)), None):
        return _LONG, whole
    if itemsize == 2 and not at_most(height, _FEW_LONG, context):
        return _LONG, _SHORT
    return max(_SHORT, LINE_BYTES // itemsize), _LONG
