"""A lane's scalars as the words in which they travel, and back."""

from __future__ import annotations

from collections.abc import Sequence

from rocroller.ir import ops
from rocroller.ir.dtypes import PACKED_WIDTHS, DType, bool_, float8_e8m0fnu, uint8, uint16, uint32
from rocroller.ir.nodes import Node, Shape
from rocroller.passes.lanes.graph import LaneBuilder

_WORD = [{"word": word} for word in range(1024)]
_ITEM = [{"item": item} for item in range(4)]


def joined_type(dtype: DType, count: int) -> tuple[DType, Shape]:
    """The type of the one value that holds these scalars' bytes."""
    size = count * dtype.itemsize
    if count == 1:
        return (uint8 if dtype == bool_ else dtype), ()
    return (uint16 if size == 2 else uint32), (size // 4,) if size > 4 else ()


def zero_bits(b: LaneBuilder, dtype: DType) -> Node:
    """What a masked load gives. E8M0 has no zero, so there it is the least number."""
    return b.constant(2.0**-127 if dtype == float8_e8m0fnu else 0, dtype)


def join(b: LaneBuilder, items: Sequence[Node]) -> Node:
    """Scalars of one type as one value, laid out as they are in memory."""
    if items[0].dtype == bool_:
        items = [b.compute(ops.CAST, item, dtype=uint8) for item in items]
    if len(items) == 1:
        return items[0]
    if len(items) * items[0].dtype.itemsize == 2:
        return b.cast(b.pure(ops.PACK, (*items, *items), uint32), uint16)
    if (each := 4 // items[0].dtype.itemsize) > 1:
        items = [b.pure(ops.PACK, tuple(items[n : n + each]), uint32) for n in range(0, len(items), each)]
    if len(items) == 1:
        return items[0]
    return b.pure(ops.VECTOR, tuple(items), uint32, (len(items) * items[0].dtype.itemsize // 4,))


def split(b: LaneBuilder, value: Node, dtype: DType, count: int) -> list[Node]:
    """The reverse of `join`."""
    if dtype == bool_:
        return [b.compute(ops.CAST, item, dtype=bool_) for item in split(b, value, uint8, count)]
    if count == 1:
        return [value]
    if dtype.itemsize >= 4:
        return [b.pure(ops.EXTRACT, (value,), dtype, (), _WORD[n * dtype.itemsize // 4]) for n in range(count)]
    words = split(b, value, uint32, count * dtype.itemsize // 4) if value.shape else [b.cast(value, uint32)]
    items = range(min(4 // dtype.itemsize, count))
    return [b.pure(ops.UNPACK, (word,), dtype, (), _ITEM[item]) for word in words for item in items]


def packed(b: LaneBuilder, items: Sequence[Node]) -> list[Node]:
    """Elements of 4 or 6 bits as the bytes that pack them, worked out a word at a time."""
    width, found = PACKED_WIDTHS[items[0].dtype], []

    def closed(word: Node, field: int, gap: int, repeats: int) -> Node:
        """Each two fields of so many bits, without the gap between them."""
        low = ((1 << field) - 1) * repeats
        moved = b.compute(ops.SHIFT_RIGHT, word, b.constant(gap, uint32))
        parts = (b.compute(ops.AND, x, b.constant(mask, uint32)) for x, mask in ((word, low), (moved, low << field)))
        return b.compute(ops.OR, *parts)

    for first in range(0, len(items), 4):
        pairs = closed(join(b, items[first : first + 4]), width, 8 - width, 0x10001)
        found += split(b, pairs, uint8, 4)[::2] if width == 4 else split(b, closed(pairs, 12, 4, 1), uint8, 4)[:3]
    return found


def to_words(b: LaneBuilder, x: Node) -> list[Node]:
    """One scalar as 32-bit scalars."""
    if x.dtype == bool_:
        return [b.compute(ops.CAST, x, dtype=uint32)]
    if x.dtype.itemsize == 8:
        return split(b, b.pure(ops.VECTOR, (x,), uint32, (2,)), uint32, 2)
    return [join(b, [x] * (4 // x.dtype.itemsize))]


def from_words(b: LaneBuilder, words: Sequence[Node], dtype: DType) -> Node:
    if dtype == bool_:
        return b.compute(ops.CAST, words[0], dtype=bool_)
    if dtype.itemsize == 8:
        return b.pure(ops.EXTRACT, (join(b, words),), dtype, (), _WORD[0])
    return split(b, words[0], dtype, 4 // dtype.itemsize)[0]


def shuffled(b: LaneBuilder, x: Node, lane_mask: int) -> Node:
    """The scalar that lane `lane ^ lane_mask` holds."""
    if x.op is ops.CONSTANT or not lane_mask:
        return x
    words = [b.pure(ops.SHUFFLE_XOR, (word,), word.dtype, (), {"mask": lane_mask}) for word in to_words(b, x)]
    return from_words(b, words, x.dtype)
