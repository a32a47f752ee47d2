"""A tile's accesses to global and shared memory, as each lane's."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import cycle
from math import gcd, prod
from typing import Any

from rocroller.ir import dtypes, expr, ops
from rocroller.ir.dtypes import DType, bool_, int32, int64
from rocroller.ir.expr import Index
from rocroller.ir.layouts import Arrangement, Layout
from rocroller.ir.nodes import Node
from rocroller.passes.accesses import VECTOR_BYTES, contiguous_axis
from rocroller.passes.lanes.folding import constant_of
from rocroller.passes.lanes.indices import Frame, IndexLowering
from rocroller.passes.lanes.windows import from_aligned_vectors, repeated_run, run_starts
from rocroller.passes.lanes.words import from_words, join, joined_type, split, to_words, zero_bits
from rocroller.passes.layouts.moves import View, offset_of, plan_access
from rocroller.passes.shared_memory import storage_of

Tile = list[Node]  # a lane's scalars, by slot
_LARGEST_IMMEDIATE = 2**16


def within(shape: Sequence[Index]) -> Index:
    """The condition that an element is not padding."""
    return expr.all_of(map(expr.less, expr.positions(len(shape)), shape))


def copy_number(layout: Layout, thread: Index) -> Index:
    """What to take from a thread's number to get the first thread that holds the same elements."""
    number: Index = 0
    place = 1
    for digit in layout.threads:
        if digit.axis is None:
            number += thread // place % digit.size * place
        place *= digit.size
    return number


def stage_offset(ring: Node, trip: Index) -> Index:
    return trip % ring.attrs["stages"] * ring.attrs["stage_bytes"]  # type: ignore[no-any-return]


class MemoryLowering:
    def __init__(self, index: IndexLowering) -> None:
        self.index, self.b, self.target = index, index.b, index.b.target

    def masks(self, condition: Index, frame: Frame) -> Tile:
        """A condition at each slot."""
        b = self.b
        parts = [self.index.conditions(part, frame) for part in expr.conjuncts(condition)]
        masks = [b.flag(True)] * len(frame.offsets)
        for part in sorted(parts, key=lambda part: (b.depth(part[0]), len(set(part)))):
            masks = [b.pure(ops.AND, pair, bool_) for pair in zip(masks, part, strict=True)]
        return masks

    # Global memory

    def access(self, node: Node, layout: Layout, operands: Sequence[Tile]) -> Tile:
        b, buffer = self.b, node.attrs["buffer"]
        values, dynamic = operands[: node.value_count], operands[node.value_count :]
        axis = contiguous_axis(node.attrs["offset"], node.shape)
        width = 1 if axis is None else self.index.indices.widest(node, axis, layout.run(axis))
        if width > 1 and "has_ragged_ends" in node.attrs:
            return self.ragged_store(node, layout, layout.runs(axis or 0, width), values[0])
        is_scalar_load = width == 1 and node.op is ops.LOAD and not dynamic
        if is_scalar_load and (picked := from_aligned_vectors(node, layout, self)):
            return picked
        repeated = repeated_run(node, layout, self.index.indices) if is_scalar_load else None
        groups = layout.runs(*repeated or (axis or 0, width))
        frame = self.index.frame(layout)._replace(offsets=[layout.offsets[group[0]] for group in groups])
        is_owner = 1 if node.op is ops.LOAD else expr.zero(copy_number(layout, self.index.thread))
        if (sliding := self.sliding_axis(node, layout, axis)) is None:
            masks = self.masks(expr.all_of([node.attrs["when"], within(node.shape), is_owner]), frame)
        else:  # the loads of one element must have one mask, to be merged
            firsts = frame._replace(offsets=run_starts(frame.offsets, sliding, layout.run(sliding)))
            pairs = zip(self.masks(within(node.shape), firsts), self.masks(node.attrs["when"], frame), strict=True)
            masks = [b.pure(ops.AND, pair, bool_) for pair in pairs]
        result = [zero_bits(b, buffer.dtype)] * layout.slot_count
        offsets = frame.each(node.attrs["offset"] * buffer.dtype.itemsize)
        for group, offset, mask in zip(groups, offsets, masks, strict=True):
            mask = b.pure(ops.AND, (mask, dynamic[1][group[0]]), bool_) if dynamic else mask
            if constant_of(mask) is not False:
                *address, immediate = self.address(node, offset, dynamic[0][group[0]] if dynamic else None)
                items = [[value[slot] for slot in group] for value in values]
                for slot, item in zip(group, cycle(self.move(node, (*address, mask), immediate, items, width))):
                    result[slot] = item
        return self.from_owner(node, layout, result) if "address" in node.attrs else result

    def ragged_store(self, node: Node, layout: Layout, groups: list[list[int]], tile: Tile) -> Tile:
        """A vector if both its ends are wanted, else scalars."""
        b, itemsize, frame = self.b, node.attrs["buffer"].dtype.itemsize, self.index.frame(layout)
        is_owner = expr.zero(copy_number(layout, self.index.thread))
        masks = self.masks(expr.all_of([node.attrs["when"], within(node.shape), is_owner]), frame)
        offsets = frame.each(node.attrs["offset"] * itemsize)

        def store(first: int, slots: list[int], mask: Node) -> None:
            *address, immediate = self.address(node, offsets[first], None)
            immediate += (slots[0] - first) * itemsize
            self.move(node, (*address, mask), immediate, [[tile[slot] for slot in slots]], len(slots))

        for group in groups:
            is_whole = b.pure(ops.AND, (masks[group[0]], masks[group[-1]]), bool_)
            store(group[0], group, is_whole)
            for slot in group if masks[group[0]] is not masks[group[-1]] else ():
                store(group[0], [slot], b.pure(ops.AND, (masks[slot], b.pure(ops.INVERT, (is_whole,), bool_)), bool_))
        return []

    def sliding_axis(self, load: Node, layout: Layout, fastest: int | None) -> int | None:
        """One along which a lane's runs are whole, and are loaded again one step on."""
        indices = self.index.indices
        runs = {axis: layout.run(axis) for axis in range(layout.rank) if axis != fastest}
        sliding = (axis for axis, run in runs.items() if run > 1 and indices.slides(load, axis))
        return next((axis for axis in sliding if indices.is_multiple(load.shape[axis], runs[axis])), None)

    def address(self, node: Node, offset: Index, dynamic: Node | None) -> tuple[Node, Node, int]:
        """The uniform part, the varying part and the immediate, in bytes."""
        b, index, buffer = self.b, self.index, node.attrs["buffer"]
        dtype = int32 if index.indices.is_small(buffer) else int64
        varying, uniform = index.by_thread(offset)
        stepping, steady = index.by_trip(uniform)
        if stepping != 0 and min(expr.lowest(stepping), expr.lowest(steady)) >= 0:  # a loop's accesses share the step
            constant = expr.terms_of(steady).get((), 0)
            varying, uniform = varying + (steady - constant), stepping + constant
        immediate = expr.terms_of(uniform).get((), 0)
        immediate = immediate % _LARGEST_IMMEDIATE if immediate > 0 else 0
        uniform -= immediate
        if dtype == int32 and (dynamic or expr.lowest(varying) < 0 or expr.lowest(uniform) < 0):
            varying, uniform, immediate = offset, 0, 0
        moving = index.value(varying, dtype)
        if dynamic:
            scaled = b.pure(ops.MULTIPLY, (b.cast(dynamic, dtype), b.constant(buffer.dtype.itemsize, dtype)), dtype)
            moving = b.pure(ops.ADD, (scaled, moving), dtype)
        return index.value(uniform, dtype), moving, immediate

    def move(self, node: Node, address: tuple[Node, ...], immediate: int, values: list[Tile], width: int) -> Tile:
        b, buffer = self.b, node.attrs["buffer"]
        attrs: dict[str, Any] = {"buffer": buffer, "immediate": immediate}
        if node.op is ops.LOAD:
            if node.is_single and self.index.indices.is_only_read(buffer):
                attrs["is_constant"] = True
            loads, key = self.index.loads, (buffer, address, immediate, width)
            if key not in loads or not self.index.indices.is_only_read(buffer):  # two tiles may share elements
                loads[key] = b.emit(ops.GLOBAL_LOAD, address, *joined_type(buffer.dtype, width), **attrs)
            return split(b, loads[key], buffer.dtype, width)
        if node.op is ops.STORE:
            b.emit(ops.GLOBAL_STORE, (*address, join(b, values[0])), contended=len(node.args) > 1, **attrs)
            return []
        if (node.attrs["kind"], buffer.dtype) not in self.target.atomics and node.attrs["kind"] != "cas":
            return [self.float_extreme(node.attrs["kind"], address, values[0][0], attrs)]
        bits = dtypes.UNSIGNED_OF_SIZE[buffer.dtype.itemsize] if node.attrs["kind"] == "cas" else buffer.dtype
        operands = *address, *(b.bitcast(value[0], bits) for value in values)
        return [b.bitcast(b.emit(ops.GLOBAL_ATOMIC, operands, bits, kind=node.attrs["kind"], **attrs), buffer.dtype)]

    def float_extreme(self, kind: str, address: tuple[Node, ...], x: Node, attrs: dict[str, Any]) -> Node:
        """Floats are ordered as signed integers where they are positive, and in reverse as unsigned ones elsewhere."""
        b, (*place, active) = self.b, address
        signed, unsigned = (table[x.dtype.itemsize] for table in (dtypes.SIGNED_OF_SIZE, dtypes.UNSIGNED_OF_SIZE))
        winning_nan = b.constant(-1 if kind == "min" else 2 ** (8 * signed.itemsize - 1) - 1, signed)

        def update(how: str, bits: Node, dtype: DType, where: Node) -> Node:
            operands = *place, b.pure(ops.AND, (active, where), bool_), b.bitcast(bits, dtype)
            return b.bitcast(b.emit(ops.GLOBAL_ATOMIC, operands, dtype, kind=how, **attrs), x.dtype)

        bits = b.compute(ops.WHERE, b.compute(ops.NOT_EQUAL, x, x), winning_nan, b.bitcast(x, signed))
        is_negative = b.compute(ops.LESS, bits, b.constant(0, signed))
        if_negative = update("max" if kind == "min" else "min", bits, unsigned, is_negative)
        old = b.compute(
            ops.WHERE, is_negative, if_negative, update(kind, bits, signed, b.compute(ops.INVERT, is_negative))
        )
        update("exchange", winning_nan, signed, b.compute(ops.NOT_EQUAL, old, old))  # a NaN of the other sign has lost
        return old

    def from_owner(self, node: Node, layout: Layout, tile: Tile) -> Tile:
        owner = self.index.thread - copy_number(layout, self.index.thread)
        return self.exchange(tile, node.attrs["address"], owner, [0])[0][0]

    # Shared memory

    def exchange(
        self, values: Tile, address: int, first: Index, distances: Sequence[int], is_remote: bool = False
    ) -> tuple[list[Tile], int]:
        """For each distance, the values of the thread that far from `first`; and the end of the memory used."""
        b, index, words = self.b, self.index, [to_words(self.b, value) for value in values]
        threads = index.team.workgroup
        own, other = (
            index.value((x % threads if index.team.cluster > 1 else x) * 4, int32) for x in (index.thread, first)
        )
        places = {word: 0 for value in words for word in value if word.op is not ops.CONSTANT}
        for word in places:
            places[word], address = address, address + 4 * threads
            b.emit(ops.SHARED_STORE, (own, word), immediate=places[word])
        b.emit(ops.CLUSTER_BARRIER if is_remote else ops.BARRIER, orders_global=False)

        def fetch(word: Node, distance: int) -> Node:
            if is_remote:
                owner = index.value((first + distance) // threads, int32)
                return b.emit(ops.CLUSTER_LOAD, (other, owner), word.dtype, immediate=places[word])
            return b.emit(
                ops.SHARED_LOAD, (other,), word.dtype, immediate=places[word] + 4 * distance, instruction=None
            )

        def fetched(distance: int) -> Tile:
            got = {word: fetch(word, distance) for word in places}
            return [from_words(b, [got.get(w, w) for w in own], x.dtype) for own, x in zip(words, values, strict=True)]

        return [fetched(distance) for distance in distances], address

    def place_of(self, copy: Node) -> tuple[Node, int]:
        """A copy's address: the part that changes from trip to trip, and the rest."""
        if (ring := storage_of(copy)) is copy:
            return self.b.constant(0, int32), copy.attrs["address"]
        return self.index.value(stage_offset(ring, copy.attrs["trip"]), int32), ring.attrs["address"]

    def address_of(self, copy: Node) -> Node:
        moving, fixed = self.place_of(copy)
        return self.b.pure(ops.ADD, (moving, self.b.constant(fixed, int32)), int32)

    def shared_addresses(
        self, copy: Node, layout: Layout, view: View, reads: bool
    ) -> tuple[list[tuple[list[int], Node, int]], Any]:
        """For each instruction its slots, address and immediate; and the cooperative read, if it is one."""
        storage = storage_of(copy)
        arrangement: Arrangement | None = storage.attrs["arrangement"]
        itemsize, target = storage.dtype.itemsize, self.target
        if arrangement is None:
            threads, width = self.index.team.workgroup, gcd(layout.slot_count, VECTOR_BYTES // itemsize)
            own, firsts = (
                self.index.value(self.index.thread % threads * width * itemsize, int32),
                range(0, layout.slot_count, width),
            )
            return [([*range(n, n + width)], own, copy.attrs["address"] + n * threads * itemsize) for n in firsts], None
        plan = plan_access(arrangement, layout, view, itemsize, target.shared_reads if reads else (), target.wave)
        table, (moving, fixed) = plan.addresses, self.place_of(copy)
        bases: dict[Any, tuple[Node, int]] = {}  # instructions whose addresses differ by a constant share a register
        found = {}
        for number in range(len(plan.groups)) if table is None else table[0].argsort().tolist():
            start = 0 if table is None else int(table[0, number])
            pattern = number if table is None else (table[:, number] - start).tobytes()
            if pattern not in bases:
                offset = offset_of(arrangement, layout, view, *plan.origin(self.index.thread, number))
                bases[pattern] = (
                    self.b.pure(ops.ADD, (self.index.value(offset * itemsize, int32), moving), int32),
                    start,
                )
            base, base_start = bases[pattern]
            found[number] = plan.groups[number], base, fixed + (start - base_start) * itemsize
        return [found[number] for number in range(len(found))], plan.instruction

    def to_shared(self, node: Node, layout: Layout, tile: Tile) -> None:
        for slots, address, immediate in self.shared_addresses(node, layout, expr.positions(layout.rank), False)[0]:
            self.b.emit(ops.SHARED_STORE, (address, join(self.b, [tile[slot] for slot in slots])), immediate=immediate)

    def from_shared(self, node: Node, layout: Layout) -> Tile:
        b, dtype = self.b, node.dtype
        accesses, read = self.shared_addresses(node.args[0], layout, node.attrs["index"], True)
        tile: dict[int, Node] = {}
        for slots, address, immediate in accesses:
            loaded = b.emit(
                ops.SHARED_LOAD, (address,), *joined_type(dtype, len(slots)), immediate=immediate, instruction=read
            )
            tile.update(zip(slots, split(b, loaded, dtype, len(slots)), strict=True))
        return [tile[slot] for slot in range(layout.slot_count)]

    def look_up(self, copy: Node, index: Sequence[Tile]) -> Tile:
        """An index that is out of range reads some other element of the copy, which is in C order."""
        b, shape, itemsize = self.b, copy.attrs["arrangement"].shape, copy.dtype.itemsize

        def element(place: Node, *others: Node) -> Node:
            for size, at in zip(shape[1:], others, strict=True):
                place = b.compute(ops.ADD, b.compute(ops.MULTIPLY, place, b.constant(size, int32)), at)
            last = b.constant(prod(shape) - 1, dtypes.uint32)
            place = b.bitcast(b.compute(ops.MINIMUM, b.bitcast(place, dtypes.uint32), last), int32)
            address = b.compute(ops.MULTIPLY, place, b.constant(itemsize, int32))
            attrs: dict[str, Any] = {"immediate": copy.attrs["address"], "instruction": None}
            return split(b, b.emit(ops.SHARED_LOAD, (address,), *joined_type(copy.dtype, 1), **attrs), copy.dtype, 1)[0]

        return list(map(element, *index))
