"""How a tile gets from one layout to another: within a wave's registers if it can, else through shared memory.

Both are found from tables of the element that each thread holds in each slot, so they serve any layout and index."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import combinations, product
from math import gcd
from typing import Any, NamedTuple

import numpy as np

from rocroller.ir import expr
from rocroller.ir.coordinates import remainder
from rocroller.ir.dtypes import Array
from rocroller.ir.expr import Index
from rocroller.ir.layouts import Arrangement, Layout
from rocroller.ir.target import SharedRead, Target
from rocroller.passes.accesses import VECTOR_BYTES

_PANEL_ROWS = 8  # after which its swizzle repeats
View = tuple[Index, ...]  # the source's index, in the positions of the result


def _is_static(index: View) -> bool:
    return expr.free_variables(index) <= frozenset(expr.positions(64))


def _viewed(index: View, element: Sequence[Any]) -> list[Any]:
    at = dict(zip(expr.positions(len(element)), element, strict=True))
    if isinstance(element[0] if element else None, np.ndarray):
        values = {variable.key: value for variable, value in at.items()}
        return [np.broadcast_to(expr.evaluate(x, values), element[0].shape) for x in index]
    return [expr.substitute(x, at) for x in index]


def _wanted(index: View, layout: Layout) -> list[Array]:
    """For each axis of the source, the index that each thread wants in each slot."""
    table = _viewed(index, layout.table)
    return [np.broadcast_to(at, (layout.thread_count, layout.slot_count)) for at in table]


class RegisterMove(NamedTuple):
    slots: list[int]  # the source's slot for each of the result's
    lane_mask: int  # it is that of lane `lane ^ lane_mask`


@functools.lru_cache(maxsize=256)
def register_move(
    source: Layout, result: Layout, index: View, sizes: tuple[int, ...], wave: int
) -> RegisterMove | None:
    """How each lane can fill the result from its own registers, or one other lane's. Past `sizes` is padding."""
    if source.shape == (1,) * source.rank:
        return RegisterMove([0] * result.slot_count, 0)
    axes: dict[Index, int] = {at: axis for axis, at in enumerate(expr.positions(result.rank))}
    if all(at in axes or at == 0 for at in index) and result.with_axes([axes.get(at) for at in index]) == source:
        picks = [axes.get(at) for at in index]
        slots = [source.slot_at[tuple(0 if axis is None else o[axis] for axis in picks)] for o in result.offsets]
        return RegisterMove(slots, 0)
    if not _is_static(index):
        return None
    wanted = _wanted(index, result)
    matters = np.ones(wanted[0].shape, bool)
    for at, size in (*zip(result.table, sizes, strict=True), *zip(wanted, source.shape, strict=True)):
        matters &= (at >= 0) & (at < size)
    held: Any = np.ravel_multi_index(source.table, source.shape)
    needed: Any = np.ravel_multi_index(wanted, source.shape, mode="clip")
    threads, witness = np.arange(result.thread_count), np.asarray(matters.argmax(0))
    first = matters.any(0).argmax()
    masks = np.nonzero((held == needed[witness[first], first]).any(1))[0] ^ witness[first]
    mask = int(masks.min())
    if mask >= wave or (threads ^ mask).max() >= len(threads):
        return None
    held = held[threads ^ mask]
    moves = (held[witness] == needed[witness, np.arange(result.slot_count), None]).argmax(1)
    return RegisterMove(moves.tolist(), mask) if ((held[:, moves] == needed) | ~matters).all() else None


class SharedAccess(NamedTuple):
    """One tile's reads or writes of shared memory."""

    groups: list[list[int]]  # the slots that each instruction moves
    instruction: SharedRead | None
    addresses: Array | None  # in elements, by thread and instruction; None if they depend on run-time values
    origin: Callable[
        [Any, int], tuple[Any, Any]
    ]  # given a thread and an instruction: whose slot its address is that of


def clamped(index: Sequence[Any], arrangement: Arrangement) -> list[Any]:
    """Padding reads some real element, rather than whatever lies beyond."""
    return [remainder(at, size) for at, size in zip(index, arrangement.shape, strict=True)]


def offset_of(arrangement: Arrangement, layout: Layout, index: View, thread: Any, slot: Any) -> Any:
    return arrangement.offset(clamped(_viewed(index, layout.element(thread, slot)), arrangement))


def plan_access(
    arrangement: Arrangement, layout: Layout, index: View, itemsize: int, reads: Sequence[SharedRead], wave: int
) -> SharedAccess:
    """The fewest instructions that move a tile, among plain vectors and the given cooperative reads."""

    def plain(groups: list[list[int]], addresses: Array | None) -> SharedAccess:
        return SharedAccess(groups, None, addresses, lambda thread, number: (thread, groups[number][0]))

    if not _is_static(index):
        return plain([[slot] for slot in range(layout.slot_count)], None)
    table = np.broadcast_to(
        arrangement.offset(clamped(_wanted(index, layout), arrangement)), (layout.thread_count, layout.slot_count)
    )
    by_address = np.argsort(table[0], kind="stable")
    width = VECTOR_BYTES // itemsize
    while width > 1 and (layout.slot_count % width or not _are_runs(table[:, by_address], width)):
        width //= 2
    groups = sorted(by_address.reshape(-1, width).tolist())
    for read in reads if layout.thread_count % wave == 0 else ():
        if read.itemsize == itemsize and read.items > width and (plan := _cooperative(table, read, wave)):
            return plan
    return plain(groups, table[:, [group[0] for group in groups]])


def _are_runs(table: Array, width: int) -> bool:
    runs = table.reshape(len(table), -1, width)
    return bool((runs == runs[:, :, :1] // width * width + np.arange(width)).all())


@functools.cache
def _receivers(read: SharedRead, wave: int) -> tuple[Array, Array, Array, Array]:
    """Where each lane's items come from; and for each lane, the lane and item that get the start of its run."""
    source, place = np.broadcast_arrays(*read.source(np.arange(wave)[:, None], np.arange(read.items)))
    lanes, items = np.zeros((2, wave), int)
    lanes[source[place == 0]], items[source[place == 0]] = np.nonzero(place == 0)
    return source, place, lanes, items


def _by_bits(table: Array, lane: Any) -> Any:
    """The formula for a table in which each bit of the lane contributes separately."""
    steps = [int(table[1 << bit] - table[0]) for bit in range(len(table).bit_length() - 1)]
    value, bit = int(table[0]), 0
    while bit < len(steps):
        end = bit + 1
        while end < len(steps) and steps[end] == 2 * steps[end - 1]:
            end += 1
        value, bit = value + lane // (1 << bit) % (1 << end - bit) * steps[bit], end
    return value


def _cooperative(table: Array, read: SharedRead, wave: int) -> SharedAccess | None:
    source, place, lanes, items = _receivers(read, wave)
    if table.shape[1] % read.items:
        return None
    wanted = table.reshape(-1, wave, table.shape[1] // read.items, read.items).transpose(0, 2, 1, 3)
    addresses = wanted[:, :, lanes, items]
    if (addresses % read.run).any() or (addresses[:, :, source] + place != wanted).any():
        return None

    def origin(thread: Any, number: int) -> tuple[Any, Any]:
        return thread // wave * wave + _by_bits(lanes, thread), number * read.items + _by_bits(items, thread)

    groups = np.arange(table.shape[1]).reshape(-1, read.items).tolist()
    return SharedAccess(groups, read, addresses.transpose(0, 2, 1).reshape(len(table), -1), origin)


def _cycles(access: SharedAccess, itemsize: int, is_read: bool, target: Target, worst: int = 64) -> int:
    """What the banks take over one wave's instructions, judged by the first and the last. No phase counts for more than
    `worst` cycles."""
    if access.addresses is None:
        return len(access.groups)
    size = max(itemsize * (access.instruction.run if access.instruction else len(access.groups[0])), 4)
    banks, groups = (target.read_phases if is_read else target.write_phases)[size]
    cycles = 0
    for addresses in (access.addresses[: target.wave, [0, -1]].T * itemsize // size).tolist():
        for group in groups:
            places = [at % (banks * 4 // size) for at in {addresses[lane] for lane in group if lane < len(addresses)}]
            cycles += min(max(map(places.count, places), default=0), worst)
    return (cycles + 2) * len(access.groups)  # issuing an instruction costs something too


def _swizzles(plain: Arrangement, itemsize: int, row_bytes: int, vector: int) -> Iterator[Arrangement]:
    length, rows = plain.shape[plain.order[0]], plain.size // plain.shape[plain.order[0]]
    periods = [period for period in (1, 2, 4, 8, 16) if period < rows and period <= max(vector, 8)]
    for count, chunk in product((1, 2, 3), (vector, 2 * vector, 4 * vector)):  # lanes that transpose share vectors
        phases = gcd(length // chunk, row_bytes // (chunk * itemsize)) if length % chunk == 0 else 1
        for chosen in combinations(periods, count) if phases > 1 else ():
            yield Arrangement(plain.shape, plain.order, chunk, phases, chosen)
        if (count, chunk) == (1, vector) and phases > 1 and phases * chunk * itemsize < row_bytes:
            for swap in (2, 4) if rows % 8 == 0 else ():  # for lanes whose rows are this far apart
                yield Arrangement(plain.shape, plain.order, chunk, phases, (2 * swap,), swap)


def panelled(sizes: Sequence[int], along: int, itemsize: int, unit: int = 0) -> Arrangement:
    """The arrangement that copy engines write and group instructions read. A panel's width divides `unit`."""
    chunk, shape = VECTOR_BYTES // itemsize, [-(-size // _PANEL_ROWS) * _PANEL_ROWS for size in sizes]
    shape[along] = -(-sizes[along] // (2 * chunk)) * 2 * chunk
    phases = gcd(shape[along] // chunk, unit // chunk, _PANEL_ROWS)
    return Arrangement(tuple(shape), (along, 1 - along), chunk, phases, (_PANEL_ROWS // phases,))


@functools.lru_cache(maxsize=256)
def choose_arrangement(writer: Layout, reader: Layout, index: View, itemsize: int, target: Target) -> Arrangement:
    """The order and the swizzle that cost the writer and the reader the fewest cycles."""
    whole, unknown = expr.positions(writer.rank), expr.free_variables(index) - {*expr.positions(reader.rank)}
    with suppress(ZeroDivisionError):  # a likely case is better than none, unless it is one with an empty tile
        index = tuple(expr.substitute(at, dict.fromkeys(unknown, 1)) for at in index)

    def plans(arrangement: Arrangement) -> tuple[SharedAccess, SharedAccess]:
        write = plan_access(arrangement, writer, whole, itemsize, (), target.wave)
        return write, plan_access(arrangement, reader, index, itemsize, target.shared_reads, target.wave)

    def cost(accesses: Sequence[SharedAccess]) -> int:
        return _cycles(accesses[0], itemsize, False, target) + _cycles(accesses[1], itemsize, True, target)

    def best_swizzle(order: tuple[int, ...]) -> tuple[int, Arrangement]:
        best = plain = Arrangement(writer.shape, order)
        accesses = plans(plain)
        least = cost(accesses)

        def swizzled_cost(arrangement: Arrangement) -> int:
            # A swizzle moves whole vectors, so the instructions stay, and only their addresses change.
            tables = [a.addresses if a.addresses is None else a.addresses[: target.wave, [0, -1]] for a in accesses]
            moved = [table if table is None else arrangement.swizzled(table) for table in tables]
            return cost([access._replace(addresses=table) for access, table in zip(accesses, moved, strict=True)])

        ideal = _cycles(accesses[0], itemsize, False, target, 1) + _cycles(accesses[1], itemsize, True, target, 1)
        is_short = all(not x.instruction and len(x.groups[0]) * itemsize == VECTOR_BYTES // 2 for x in accesses)
        vector = max(VECTOR_BYTES // itemsize >> is_short, 1)
        for arrangement in _swizzles(plain, itemsize, 4 * target.read_phases[VECTOR_BYTES].banks, vector):
            if least == ideal:
                break
            if (cycles := swizzled_cost(arrangement)) < least:
                least, best = cycles, arrangement
        return least, best

    axes = sorted(range(writer.rank), key=lambda axis: (-writer.run(axis), -writer.run(axis, target.wave), -axis))
    long = [axis for axis in axes if writer.shape[axis] > 1][: 1 if unknown else 2]  # if so, all reads are scalars
    orders = [(first, *(axis for axis in axes if axis != first)) for first in long]
    if not orders:
        return Arrangement(writer.shape, tuple(axes))
    return min(map(best_swizzle, orders), key=lambda choice: choice[0])[1]
