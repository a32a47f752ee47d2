"""Sorting, top-k and searching, written in the language itself.

Elements become integer keys in the same order. A tile of them goes through a bitonic network. A row that is too long
for one tile is sorted in chunks, which are then merged in pairs: each key finds its place by a binary search."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rocroller.frontend import access, control, creation, memory, shapes, sizes, tile_access, values
from rocroller.frontend.promotion import carrier, limits_of
from rocroller.frontend.selection import select
from rocroller.frontend.spans import Span
from rocroller.frontend.state import current, enter, refusal
from rocroller.frontend.tensor import Tensor, handles
from rocroller.ir import dtypes, expr
from rocroller.ir.dtypes import DType
from rocroller.ir.errors import describe
from rocroller.ir.expr import Index
from rocroller.ir.nodes import Shape

type Keys = Sequence[Any]  # integer tensors of one shape, compared in order as words are

_CHUNK_BITS = 10
_CHUNK = 1 << _CHUNK_BITS
_ROW_CLASSES = (16, 64, 256, _CHUNK)  # few, since each is a compile of its own
_TREE_LEVELS = (4, 8, 10, 12)  # likewise
_COPIES_OF_BINS, _SHARING_BINS = 128, 1024  # and how many adjacent values are counted in one copy
_MANY = 1 << 22  # elements, which fill any GPU even in large tiles
_SMALLEST_GROUP = 4  # of elements that one key stands for, while the groups that hold a row's best are found
_MOST_PICKED = 8  # up to this many least keys, reductions for each are cheaper than a sort


class _Order:
    """Turns elements into keys and back. With `numbered`, keys hold their places too, so that no two are equal."""

    def __init__(self, dtype: DType, length: Index, numbered: bool, descending: bool = False) -> None:
        self.dtype, self.numbered, self.descending = dtype, numbered, descending
        self.word = dtypes.int64 if dtype.itemsize == 8 else dtypes.int32
        is_short = current().scope.tiled or sizes.surely(2**31 - 1 - length)
        self.packed = numbered and self.word == dtypes.int32 and is_short
        self.types = [dtypes.int64] if self.packed else [self.word, dtypes.int64][: 1 + numbered]

    def _flipped(self, bits: Any) -> Any:
        """Between an element's bits and a signed integer that orders as the element does, in either direction."""
        least, most = limits_of(self.word)
        if self.dtype in dtypes.FLOATS:
            return bits ^ ((bits >> 8 * self.word.itemsize - 1) & most)
        return bits ^ least if self.dtype in (dtypes.uint32, dtypes.uint64) else bits

    def encode(self, x: Any, places: Any) -> Keys:
        is_float = self.dtype in dtypes.FLOATS
        x = values.from_node(values.read(x, carrier(self.dtype)))
        key = self._flipped(x.view(self.word) if is_float else x.astype(self.word))
        if is_float:
            key = np.where(np.isnan(x), limits_of(self.word)[1], np.where(x == 0, 0, key) if self.numbered else key)
        key = ~key if self.descending else key
        if not self.numbered:
            return [key]
        tag = (2 * places + np.signbit(x) if is_float else 2 * places).astype(dtypes.int64)  # a zero keeps its sign
        return [key.astype(dtypes.int64) << 32 | tag] if self.packed else [key, np.broadcast_to(tag, key.shape)]

    def decode(self, keys: Keys) -> Keys:
        """The elements, and if they are numbered their places."""
        key, tag = ((keys[0] >> 32).astype(self.word), keys[0] & 0xFFFFFFFF) if self.packed else (keys[0], keys[-1])
        bits = self._flipped(~key if self.descending else key)
        x = bits.view(carrier(self.dtype)) if self.dtype in dtypes.FLOATS else bits.astype(self.dtype)
        if self.numbered and self.dtype in dtypes.FLOATS:
            x = np.where(tag & 1, -abs(x), abs(x))
        return [values.from_node(values.read(x), self.dtype), tag >> 1][: 1 + self.numbered]


def _precedes(a: Keys, b: Keys) -> Any:
    return a[0] < b[0] if len(a) == 1 else (a[0] < b[0]) | ((a[0] == b[0]) & _precedes(a[1:], b[1:]))


# Tiles


def _taken(x: Tensor, axis: int, size: Index, source: Index, when: Index = 1) -> Tensor:
    dims, coordinates = sizes.replaced(x.dims, axis, size), sizes.replaced(expr.positions(x.ndim), axis, source)
    return values.gathered(x, dims, coordinates, when)


def _places(dims: Shape, axis: int) -> Any:
    return values.from_formula(expr.position(axis), dims)


def _network(keys: Keys, axis: int, least_width: int) -> Keys:
    """Sorted, after padding with greatest keys up to a power of two."""
    at, size = expr.position(axis), keys[0].dims[axis]
    width = 1 << max(int(expr.highest(sizes.pinned(size))) - 1, least_width - 1, 0).bit_length()
    if size != width:
        keys = [_taken(key, axis, width, at, expr.less(at, size)) for key in keys]
        inside = _places(keys[0].dims, axis) < values.for_user(size)
        keys = [np.where(inside, key, limits_of(key.dtype)[1]) for key in keys]
    for level in range(width.bit_length() - 1):
        for bit in range(level, -1, -1):
            others = [_taken(key, axis, width, at ^ ((2 << bit) - 1 if bit == level else 1 << bit)) for key in keys]
            is_lower = values.from_formula(expr.zero(at // (1 << bit) % 2), keys[0].dims, dtypes.bool_)
            swaps = _precedes(others, keys) == is_lower
            keys = [np.where(swaps, other, key) for other, key in zip(others, keys, strict=True)]
    return keys


def _least(keys: Keys, axis: int, count: int | None) -> Keys:
    """The least `count` keys in order, padded with greatest keys; or with None, all of them."""
    if count is None or count > _MOST_PICKED or len(keys) > 1:
        size = keys[0].dims[axis] if count is None else count
        return [_taken(key, axis, size, expr.position(axis)) for key in _network(keys, axis, count or 0)]
    return [_picked(keys[0], axis, count)]


def _picked(keys: Any, axis: int, count: int) -> Any:
    """The least of packed keys, one at a time. Two reductions of words cost less than one of both."""
    words = (keys >> 32).astype(dtypes.int32), keys.astype(dtypes.uint32)
    greatest = [word.dtype.type(limits_of(word.dtype)[1]) for word in words]
    shape = [values.for_user(n) for n in sizes.replaced(keys.dims, axis, count)]
    high, low = words
    found: list[Any] = [creation.full(shape, each, each.dtype) for each in greatest]
    for place in range(count):
        best = high.min(axis, keepdims=True, initial=greatest[0])
        tag = np.min(np.where(high == best, low, greatest[1]), axis, keepdims=True, initial=greatest[1])
        is_next, is_taken = _places(found[0].dims, axis) == place, low == tag
        found = [np.where(is_next, new, old) for new, old in zip((best, tag), found, strict=True)]
        high, low = (np.where(is_taken, *pair) for pair in zip(greatest, (high, low), strict=True))
    return found[0].astype(dtypes.int64) << 32 | found[1].astype(dtypes.int64)


# Tensors, along their last axis


def _by_chunks(sources: Keys, outputs: Keys, chunk: int, count: int | None, work: Callable[[Keys, Span], Keys]) -> None:
    """Store what `work` makes of each chunk of each row: as many elements, or `count`."""
    dims = sources[0].dims
    height = _CHUNK // chunk
    if (
        count
        and count <= _MOST_PICKED
        and chunk < _CHUNK
        and sizes.decide(expr.less(_MANY, expr.product(dims)), "there are many rows")
    ):
        height *= 4  # so that fewer lanes share a row, and each reduction takes fewer shuffles
    for *rows, along in control.spans_of_grid(dims, ((1,) * len(dims) + (height, chunk))[-len(dims) :]):
        results = work([source[(*rows, along)] for source in sources], along)
        target = along if count is None else Span(along.first // chunk * count, count, count)
        for output, result in zip(outputs, results, strict=True):
            access.store(output, (*rows, target), result)


def _search(length: Any, bits: Index, shape: Any, is_before: Callable[[Any, Any], Any]) -> Any:
    """How many of `length` sorted items, fewer than 2**bits, come before each element. `is_before` takes a mask."""
    count = creation.zeros(shape, dtypes.int64)
    for bit in control.indices_of_loop(bits - 1, bits, sign=-1):
        probe = count + (np.int64(1) << bit)
        inside = probe <= length
        count[...] = np.where(inside & is_before(probe - 1, inside), probe, count)
    return count


def _merged(halves: Keys) -> Keys:
    """The first of each pair of tensors has sorted chunks. Runs go back and forth between the two, twice as long."""
    dims = halves[0].dims[1:]
    levels = expr.call("bit_length", expr.cdiv(dims[-1], _CHUNK) - 1, lo=0)
    for level in control.indices_of_loop(0, levels):
        for *spans, along in control.spans_of_grid(dims, (1,) * (len(dims) - 1) + (_CHUNK,)):
            rows, shift = [span.start for span in spans], level + _CHUNK_BITS
            keys = [access.load(half, (level % 2, *rows, along)) for half in halves]
            width, run = np.int64(1) << shift, along.start >> shift
            start = (run ^ 1) * width

            def is_before(index: Any, inside: Any) -> Any:
                others = [access.load(half, (level % 2, *rows, start + index), inside) for half in halves]  # noqa: B023
                return np.where(run & 1, ~_precedes(keys, others), _precedes(others, keys))  # noqa: B023

            length = np.minimum(values.for_user(dims[-1]) - start, width)
            place = along.index - (run & 1) * width + _search(length, values.index_of(shift) + 1, along, is_before)
            for half, key in zip(halves, keys, strict=True):
                access.store(half, (1 - level % 2, *rows, place), key)
    return [half[values.for_user(levels % 2)] for half in halves]


def _order_rows(sources: Keys, order: _Order, count: int | None, wanted: slice, are_keys: bool = False) -> Keys:
    *rows, length = sources[0].dims
    chunk = next(
        (n for n in _ROW_CLASSES if sizes.decide(expr.at_most(length, n), f"a row has at most {n} elements")), 0
    )

    def least(tiles: Keys, along: Span, count: int | None = count) -> Keys:
        return _least(tiles if are_keys else order.encode(tiles[0], along.index), len(rows), count)

    if chunk:
        dims = (*rows, length if count is None else count)
        outputs = [values.unset(dims, dtype) for dtype in (order.dtype, dtypes.int64)[: 1 + order.numbered][wanted]]
        _by_chunks(sources, outputs, chunk, count, lambda tiles, along: order.decode(least(tiles, along))[wanted])
        return outputs
    if count and count <= _CHUNK // _SMALLEST_GROUP and order.packed and not are_keys:
        return _from_best_groups(sources[0], order, count, wanted)
    if count is not None and count <= _CHUNK // 4:
        candidates = [values.unset((*rows, expr.cdiv(length, _CHUNK) * count), dtype) for dtype in order.types]
        _by_chunks(sources, candidates, _CHUNK, count, least)
        return _order_rows(candidates, order, count, wanted, are_keys=True)
    halves = [values.unset((2, *rows, length), dtype) for dtype in order.types]
    for half in halves:
        values.in_memory(half)
    _by_chunks(sources, [half[0] for half in halves], _CHUNK, None, lambda tiles, along: least(tiles, along, None))
    keys = _merged(halves)
    return order.decode(
        keys if count is None else [_taken(key, len(rows), count, expr.position(len(rows))) for key in keys]
    )[wanted]


def _from_best_groups(x: Any, order: _Order, count: int, wanted: slice) -> Keys:
    """The least `count` keys lie in the `count` groups whose least keys are least, so only those are sorted."""
    (*rows, length), group = x.dims, _CHUNK >> (count - 1).bit_length()
    each_row = (1,) * len(rows)

    def keys_at(row: Sequence[Any], index: Any) -> Any:
        (key,) = order.encode(access.load(x, (*row, index)), index)
        return np.where(index < values.for_user(length), key, limits_of(key.dtype)[1])

    leaders: Any = values.unset((*rows, expr.cdiv(length, group)), dtypes.int64)
    for *spans, along in control.spans_of_grid(leaders.dims, (*each_row, 2 * _CHUNK // group)):
        row = [span.start for span in spans]
        leaders[(*row, along)] = keys_at(row, along.index[:, None] * group + _places((group,), 0)).min(1)
    (places,) = _order_rows([leaders], order, count, slice(1, None), are_keys=True)
    outputs = [values.unset((*rows, count), dtype) for dtype in (order.dtype, dtypes.int64)][wanted]
    for *spans, _ in control.spans_of_grid((*rows, 1), (*each_row, 1)):
        row, at = [span.start for span in spans], _places((count * group,), 0)
        keys = keys_at(row, access.load(places, (*row, at // group)) // group * group + at % group)
        for output, result in zip(outputs, order.decode(_least([keys], 0, count))[wanted], strict=True):
            output[(*row, slice(None))] = result
    return outputs


def _ordered(a: Any, axis: Any, numbered: bool, count: int | None = None, wanted: slice = slice(None)) -> Keys:
    """Some of the elements and their places: all in ascending order, or the greatest `count` in descending order."""
    x = values.operand(a) if axis is not None else shapes.ravel(a)
    axis = sizes.axis_of(axis or 0, x.ndim)
    order = _Order(x.dtype, x.dims[axis], numbered, descending=count is not None)
    if current().scope.tiled:
        return order.decode(_least(order.encode(x, _places(x.dims, axis)), axis, count))[wanted]
    results = _order_rows([shapes.move_axis(x, axis, -1)], order, count, wanted)
    return [shapes.move_axis(result, -1, axis) for result in results]


@handles(np.sort)
def _sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    return _ordered(a, axis, numbered=False)[0]


@handles(np.argsort)
def _argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    return _ordered(a, axis, numbered=True, wanted=slice(1, None))[0]


@handles("sort in place")
def _sort_in_place(a: Tensor, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> None:
    a[...] = _sort(a, axis)


def topk(x: Any, k: Any, axis: int = -1) -> tuple[Tensor, Tensor]:
    """The `k` greatest elements along an axis, greatest first, and their indices. On ties the lowest index is first."""
    trace = enter()
    tensor, count = values.operand(x), sizes.specialised(values.index_of(k, "k"), "the k of rr.topk")
    spare = tensor.dims[sizes.axis_of(axis, tensor.ndim)] - count
    if count < 0 or (sizes.is_host(spare) and sizes.decide(expr.negative(spare), "k is at most the axis's size")):
        raise sizes.mismatch(f"k is {count}, which is out of range for axis {axis} of shape {{}}.", tensor.dims)
    if not sizes.surely(spare):
        trace.report("IndexError", f"A tile has fewer than k = {count} elements.", (), expr.negative(spare))
    elements, places = _ordered(tensor, axis, numbered=True, count=count)
    return elements, places


# Searching and counting


def _search_tree(table: Tensor, levels: int, sought: Tensor, is_before: Callable[[Any, Any], Any]) -> Any:
    """A search in shared memory. The table lies level by level, so that the first steps meet no bank conflicts."""
    length, size = values.for_user(table.dims[0]), 1 << levels
    node = np.maximum(_places((size,), 0).astype(dtypes.int32), 1)
    level = (node.astype(dtypes.float32).view(dtypes.int32) >> 23) - 127
    place = ((2 * node + 1) << (levels - 1 - level)) - size - 1
    tree = access.load(table, np.minimum(place, length - 1))  # repeating the last element keeps the order
    at: Any = creation.full(sought.shape, 1, dtypes.int32)
    for _ in range(levels):
        at = at + at + is_before(tile_access.look_up(tree, [at], sought.dims), sought)
    return np.minimum((at - size).astype(dtypes.int64), length)


@handles(np.searchsorted)
def _search_sorted(a: Any, v: Any, side: str = "left") -> Any:
    table, sought = values.usable(a), values.operand(v)
    if table.ndim != 1 or side not in ("left", "right"):
        raise ValueError(describe("np.searchsorted needs a 1-d array, and a side that is 'left' or 'right'."))

    def is_before(item: Any, x: Any) -> Any:
        low, high = (item, x) if side == "left" else (x, item)
        less = (low < high) | ((high != high) & (low == low))  # NaN sorts last
        return less if side == "left" else ~less

    if table.cell.tiled:
        return is_before(table, sought[..., None]).sum(-1)
    if not current().scope.tiled:
        result = values.unset(sought.dims, dtypes.int64)
        for spans in control.spans_of_grid(sought.dims, tuple(current().tile_size() for _ in sought.dims)):
            result[spans] = _search_sorted(table, sought[spans] if sought.dims else sought, side)
        return result
    length = table.dims[0]
    room = min(
        tile_access.MOST_TABLE_BYTES // carrier(table.dtype).itemsize, 4 * expr.highest(expr.product(sought.dims))
    )
    for levels in (n for n in _TREE_LEVELS if 1 << n <= room and sizes.is_host(length)):
        if sizes.decide(expr.less(length, 1 << levels), f"a sorted array has fewer than {1 << levels} elements"):
            return _search_tree(table, levels, sought, is_before)
    bits = expr.call("bit_length", length, lo=0) if sizes.is_host(length) else 63
    count = values.for_user(length)
    return _search(count, bits, sought.shape, lambda at, inside: is_before(access.load(table, at, inside), sought))


@handles(np.bincount)
def _bincount(x: Any, weights: Any = None, minlength: Any = None) -> Tensor:
    index = values.operand(x)
    if minlength is None:
        raise refusal("np.bincount needs its result's size before the kernel runs.", "give that size as `minlength`")
    if index.dtype in dtypes.FLOATS:
        raise TypeError(describe(f"np.bincount counts integers, not {index.dtype}."))
    addend = values.operand(1 if weights is None else weights)
    like = index.dims if weights is None else addend.dims
    if index.ndim != 1 or len(like) != 1 or not sizes.same_size(index.dims[0], like[0]):
        raise sizes.mismatch("np.bincount needs a 1-d array and weights like it, not {} and {}.", index.dims, like)
    dtype, size = dtypes.int64 if weights is None else dtypes.float64, values.index_of(minlength, "minlength")
    key: Any = index.astype(dtypes.int64)
    is_crowded = expr.less(_COPIES_OF_BINS * expr.maximum(size, _SHARING_BINS), index.dims[0])
    if not current().scope.tiled and sizes.is_host(is_crowded) and sizes.decide(is_crowded, "there are few bins"):
        counts = creation.zeros((_COPIES_OF_BINS, minlength), dtype)  # since atomics at one address take turns
        key = values.from_formula(expr.position(0) // _SHARING_BINS % _COPIES_OF_BINS, index.dims), key
    else:
        counts = creation.zeros(minlength, dtype)
    bins = select(counts, key, skips=True)
    problem = "np.bincount met a value that is negative, or not below `minlength`."
    current().report("IndexError", problem, bins.dims, 1, values.read(~bins.present))
    if counts.cell.tiled:
        tile_access.add(counts, bins, addend)
    else:
        memory.atomic("add", counts, bins, addend)
    return counts.sum(0) if counts.ndim > 1 else counts
