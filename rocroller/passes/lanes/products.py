"""A tile's product as a lane's matrix instructions, or multiplications and additions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import product

from rocroller.ir import ops
from rocroller.ir.dtypes import FLOATS, PACKED_WIDTHS
from rocroller.ir.layouts import Layout
from rocroller.ir.nodes import Node
from rocroller.ir.target import GroupScheme, Piece
from rocroller.passes.lanes.graph import LaneBuilder
from rocroller.passes.lanes.memory import MemoryLowering, Tile
from rocroller.passes.lanes.words import join, packed, split
from rocroller.passes.layouts.schemes import Scheme, operand_layouts

_PIECE_COLUMNS = 128  # whose sums fit in registers beside those of the largest tile
_MOST_SUMS = 192  # in a lane


def lower(node: Node, tile: Callable[[Node, Layout], Tile], memory: MemoryLowering) -> Tile:
    b, scheme, (left, right, total, *scales) = memory.b, node.attrs["scheme"], node.args
    if not isinstance(scheme, GroupScheme):
        operands = list(map(tile, (left, right, *scales), operand_layouts(node, scheme)))
        return _by_waves(b, scheme, operands[2:], *operands[:2], tile(total, scheme.d))
    arrangements = left.attrs.get("arrangement"), right.attrs["arrangement"]
    a = memory.address_of(left) if arrangements[0] else join(b, tile(left, scheme.a))
    sums, is_deferred = list(tile(total, scheme.d)), "is_deferred" in node.attrs

    def start(piece: Piece, addends: Tile, in_place: bool = False) -> Tile:
        c, attrs = join(b, addends), {"scheme": scheme, "piece": piece, "arrangements": arrangements}
        d = b.emit(ops.GROUP_MMA, (a, memory.address_of(right), c), c.dtype, c.shape, **attrs, in_place=in_place)
        return split(b, d, node.dtype, len(addends))

    def in_pieces() -> Tile:
        """Each is summed from zero and then added. Meanwhile the next runs, or with no room for it another group's."""
        zero = b.constant(0, node.dtype)
        running: list[tuple[slice, Tile]] = []

        def add_oldest() -> None:
            slots, own = running.pop(0)
            b.emit(ops.AWAIT_PRODUCTS, pending=len(running))
            pairs = zip(sums[slots], own, strict=True)
            sums[slots] = [y if x is zero else b.pinned(b.pure(ops.ADD, (x, y), node.dtype)) for x, y in pairs]

        for piece in _pieces(scheme, node.attrs["longest_sum"]):
            count = len(sums[slots := scheme.slots(piece)])
            while running and len(sums) + (len(running) + 1) * count > _MOST_SUMS:
                add_oldest()
            running.append((slots, start(piece, [zero] * count)))
        while running:
            add_oldest()
        return sums

    if "longest_sum" in node.attrs:
        return in_pieces()
    sums = start(scheme.whole, sums, is_deferred)
    if not is_deferred:
        b.emit(ops.AWAIT_PRODUCTS, pending=0)
    return sums


def _pieces(scheme: GroupScheme, depth: int) -> Iterator[Piece]:
    (repeats, columns, steps), run = scheme.whole, depth // scheme.instruction.depth
    width = len(columns) // -(-len(columns) // _PIECE_COLUMNS)
    for k, m, n in product(steps[::run], repeats, columns[::width]):
        yield Piece(repeats[m : m + 1], columns[n : n + width], steps[k : k + run])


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
