"""A tile's product as a lane's matrix instructions, or multiplications and additions."""

from __future__ import annotations

from collections.abc import Callable
from itertools import product

from rocroller.ir import ops
from rocroller.ir.dtypes import FLOATS, PACKED_WIDTHS
from rocroller.ir.layouts import Layout
from rocroller.ir.nodes import Node
from rocroller.ir.target import GroupScheme
from rocroller.passes.lanes.graph import LaneBuilder
from rocroller.passes.lanes.memory import MemoryLowering, Tile
from rocroller.passes.lanes.words import join, packed, split
from rocroller.passes.layouts.schemes import Scheme, operand_layouts


def lower(node: Node, tile: Callable[[Node, Layout], Tile], memory: MemoryLowering) -> Tile:
    b, scheme, (left, right, total, *scales) = memory.b, node.attrs["scheme"], node.args
    if not isinstance(scheme, GroupScheme):
        operands = list(map(tile, (left, right, *scales), operand_layouts(node, scheme)))
        return _by_waves(b, scheme, operands[2:], *operands[:2], tile(total, scheme.d))
    arrangements = left.attrs.get("arrangement"), right.attrs["arrangement"]
    a = memory.address_of(left) if arrangements[0] else join(b, tile(left, scheme.a))
    c, is_deferred = join(b, tile(total, scheme.d)), "is_deferred" in node.attrs
    attrs = {"scheme": scheme, "arrangements": arrangements, "in_place": is_deferred}
    d = b.emit(ops.GROUP_MMA, (a, memory.address_of(right), c), c.dtype, c.shape, **attrs)
    if not is_deferred:
        b.emit(ops.AWAIT_PRODUCTS, pending=0)
    return split(b, d, node.dtype, scheme.d.slot_count)


def _by_waves(b: LaneBuilder, scheme: Scheme, scales: list[Tile], *tiles: Tile) -> Tile:
    (rows, columns, depth), dtype = scheme.repeats, tiles[2][0].dtype
    if scheme.instruction is None:
        tiles = tuple([b.compute(ops.CAST, x, dtype=dtype) for x in tile] for tile in tiles)
    tiles = tuple(packed(b, tile) if tile[0].dtype in PACKED_WIDTHS else tile for tile in tiles)
    left, right, sums = (
        [join(b, tile[first : first + len(tile) // count]) for first in range(0, len(tile), len(tile) // count)]
        for tile, count in zip(tiles, (rows * depth, columns * depth, rows * columns), strict=True)
    )
    # The fragments of the shorter side stay in registers while those of the longer pass by.
    sides = range(max(rows, columns)), range(scheme.together), range(min(rows, columns))
    for first, passing, step, staying in product(range(0, depth, scheme.together), *sides):
        m, n = (passing, staying) if rows >= columns else (staying, passing)
        places = m * depth + first + step, n * depth + first + step
        x, y, total = left[places[0]], right[places[1]], sums[m * columns + n]
        if scheme.instruction:
            own = [tile[place] for tile, place in zip(scales, places, strict=False)]
            args = (y, x, total, *own[::-1]) if scheme.swapped else (x, y, total, *own)
            total = b.emit(ops.MMA, args, total.dtype, total.shape, instruction=scheme.instruction)
        elif dtype in FLOATS:
            total = b.pinned(b.pure(ops.FMA, (x, y, total), dtype))
        else:
            total = b.pinned(b.pure(ops.ADD, (b.pure(ops.MULTIPLY, (x, y), dtype), total), dtype))
        sums[m * columns + n] = total
    return [item for total in sums for item in split(b, total, dtype, len(tiles[2]) // len(sums))]
