"""Loads, stores and atomics on LDS, global memory and scratch, and the cache controls."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from rocroller.amdgpu.costs import access_bytes
from rocroller.amdgpu.features import Feature
from rocroller.amdgpu.isa.rows import Counter, Unit
from rocroller.amdgpu.machine import Instruction
from rocroller.amdgpu.registers import M0, register
from rocroller.amdgpu.targets import PROCESSORS, TARGETS, has
from rocroller.emulator.batch import Batch, Execute
from rocroller.emulator.bus import Request
from rocroller.emulator.counters import Load
from rocroller.emulator.findings import LANES, Array, Unsupported, first_wave, refuse, some
from rocroller.emulator.instructions import minifloats
from rocroller.emulator.instructions.addressing import Descriptor, Route, Space, address_part, by_field, resolver
from rocroller.emulator.instructions.atomics import atomic_of
from rocroller.emulator.instructions.operands import Context, low_bits, nothing, numbers
from rocroller.emulator.lds import FILL, WRITE
from rocroller.emulator.storage import PrivateMemory
from rocroller.emulator.waves import LANE, ZERO, Word, all_lanes, any_within, both, join, split, uniform

_UNDEFINED_SOURCES = "it stems from a register, LDS or scratch never written, or from between an array's elements"
_SIGNED = re.compile(r"_(sbyte|sshort|i8|i16)")

Rearrange = Callable[[list[Array]], list[Array]]


def _is_coherent(instruction: Instruction, processor: str) -> bool:
    """glc reaches the one L2. With scopes there is one to an XCD, and sc1 reaches past them."""
    return bool(instruction.modifier("sc1" if has(processor, Feature.SCOPES) else "sc0"))


def observes(instruction: Instruction, processor: str) -> bool:
    """Whether it can see what another workgroup has stored."""
    row = instruction.row
    return row.unit is Unit.VMEM and ("atomic" in row.traits or _is_coherent(instruction, processor))


class _Transfer:
    """A memory instruction, bound. Its methods `load`, `load_to_lds`, `store` and `atomic` execute it."""

    def __init__(self, instruction: Instruction, context: Context) -> None:
        row, fields = instruction.row, by_field(instruction)
        self.instruction = instruction
        self.context = context
        self.size = access_bytes(row) << ("two" in row.traits)
        self.resolve = resolver(instruction, context, self.size)
        self.data = numbers([fields.get("data"), fields.get("data1")])
        self.results = numbers([instruction.operands[position] for position in row.writes])
        self.result_mask = sum(1 << number for number in self.results)
        self.rearrange = _rearrangement(row.name, self.size)
        self.combine = atomic_of(row.name, context.processor) if "atomic" in row.traits else None
        self.must_align = context.strict or "_tr_" in row.name or self.combine is not None
        self.kept = 0 if context.ecc or "_d16" not in row.name else 0xFFFF << 16 * (not row.name.endswith("_hi"))
        self.one_l2 = TARGETS[context.processor].chiplets == 1
        self.coherent = _is_coherent(instruction, context.processor)

    def _start(self, batch: Batch) -> tuple[list[Route], int]:
        """Find the addresses, and put the instruction in flight."""
        routes, counter = self.resolve(batch.waves), self.instruction.row.counter
        assert counter
        for route in routes if self.must_align else ():
            _check_alignment(route, self.combine is not None)
        if counter is not Counter.FLAT:
            return routes, batch.issue(self.instruction, counter, self.result_mask)
        in_lds = [route.space is Space.LDS for route in routes]
        time = batch.issue(self.instruction, Counter.VM, 0 if all(in_lds) else self.result_mask)
        if any(in_lds):
            batch.queues.issue(Counter.LDS, time, Load(self.instruction, self.result_mask, batch.waves.running))
        return routes, time

    def _request(self, batch: Batch, route: Route, time: int) -> Request:
        return Request(route.at, route.size, route.mask, batch.waves.shape, time, self.coherent)

    @staticmethod
    def _in_scratch(batch: Batch, route: Route) -> Array:
        size = batch.device.scratch_bytes
        cause = f"touches scratch at {{:#x}}, outside the {size} bytes that a lane has"
        refuse((route.at < 0) | (route.at + route.size > size), route.mask, cause, route.at)
        return np.asarray(batch.scratch_origins + route.at)

    def _fetch(self, batch: Batch, routes: list[Route], time: int) -> list[Word]:
        """What the lanes read. Those that no route covers get zeros."""
        words: list[Word] = [(ZERO, None)] * -(-self.size // 4)
        batch.clock.loads += 1
        for route in routes:
            if route.space is Space.LDS:
                found = batch.lds.load(route.at, route.size, route.mask, time)
            elif route.space is Space.SCRATCH:
                found = batch.scratch.load(self._in_scratch(batch, route), route.size, route.mask)
            else:
                found = batch.bus.load(self._request(batch, route, time))
                if self.coherent:
                    self._poll(batch, time)
            for index, word in enumerate(found, route.first):
                words[index] = word if words[index][0] is ZERO else _merged(route.mask, word, words[index])
        return words

    @staticmethod
    def _poll(batch: Batch, time: int) -> None:
        batch.clock.polls += 1
        batch.ordering.observe(batch.waves.running, time)

    def _deliver(self, batch: Batch, words: Sequence[Word]) -> None:
        for number, (bits, doubt) in zip(self.results, words, strict=True):
            if self.kept:
                old, old_doubt = batch.waves.read(number, batch.waves.lanes)
                bits = bits | old & self.kept
                doubt = doubt if old_doubt is None else old_doubt & self.kept | (ZERO if doubt is None else doubt)
            batch.waves.write(number, bits, doubt, batch.waves.lanes)

    def _rearranged(self, words: list[Word]) -> list[Word]:
        """Undefined bits move as the bits do."""
        if not self.rearrange:
            return words
        bits = self.rearrange([bits for bits, _ in words])
        if all(doubt is None for _, doubt in words):
            return [(each, None) for each in bits]
        return list(zip(bits, self.rearrange([ZERO if doubt is None else doubt for _, doubt in words]), strict=True))

    def load(self, batch: Batch) -> None:
        if "_tr_" in self.instruction.row.name and batch.waves.lanes is not None:
            refuse(~batch.waves.lanes, batch.waves.running, "a transposing read needs every lane enabled")
        self._deliver(batch, self._rearranged(self._fetch(batch, *self._start(batch))))

    def load_to_lds(self, batch: Batch) -> None:
        routes, time = self._start(batch)
        words, waves = self._rearranged(self._fetch(batch, routes, time)), batch.waves
        origin = address_part(waves, M0) & (1 << PROCESSORS[self.context.processor].lds_address_bits) - 1
        at = origin + self.instruction.modifier("offset") + LANE * (16 if self.size > 4 else 4)
        batch.lds.store(FILL, at, 4 * len(words), words, waves.lanes, time)

    def store(self, batch: Batch) -> None:
        routes, time = self._start(batch)
        waves = batch.waves
        words = self._rearranged([waves.read(number, waves.lanes) for number in self.data])
        for route in routes:
            part = words[route.first : route.first - -route.size // 4]
            if route.space is Space.LDS:
                _count_change(batch, batch.lds.memory, route.at, route, part)
                batch.lds.store(WRITE, route.at, route.size, part, route.mask, time)
            elif route.space is Space.SCRATCH:
                at = self._in_scratch(batch, route)
                _count_change(batch, batch.scratch, at, route, part)
                batch.scratch.store(at, route.size, part, route.mask)
            else:
                for number, (_, doubt) in zip(self.data[route.first :], part, strict=False):
                    if doubt is not None:
                        cause = f"stores an undefined value from {register(number, 1)}: {_UNDEFINED_SOURCES}"
                        refuse(doubt << 8 * max(4 - route.size, 0), route.mask, cause)
                request, clock = self._request(batch, route, time), batch.clock
                clock.changes += batch.bus.store(request, [bits for bits, _ in part], compares=clock.careful)
                if self.coherent or self.one_l2:
                    batch.ordering.signal(waves.running, time)

    def atomic(self, batch: Batch) -> None:
        assert self.combine
        routes, time = self._start(batch)
        waves, found = batch.waves, ZERO
        batch.clock.loads += 1
        for route in routes:
            data = [waves.defined(number, "the atomic's operand", route.mask) for number in self.data]
            operands = data if self.size == 4 else [join(*data[n : n + 2]) for n in range(0, len(data), 2)]
            if route.space is Space.LDS:
                old, changed = batch.lds.atomic(self.combine, route.at, operands, route.mask, time)
            elif route.space is Space.GLOBAL and route.size == self.size:
                old, changed = batch.bus.atomic(self._request(batch, route, time), self.combine, operands)
                batch.ordering.signal(waves.running, time)
                if self.results:
                    self._poll(batch, time)
            else:
                raise Unsupported("atomics on scratch, or across the end of a buffer")
            found = found | old
            batch.clock.changes += changed
        old_words = split(found.astype(np.uint64))[: self.size // 4]
        for number, bits in zip(self.results, old_words, strict=False):
            waves.write(number, bits, None, waves.lanes)


def _count_change(batch: Batch, memory: PrivateMemory, at: Array, route: Route, words: Sequence[Word]) -> None:
    """Before a store, whose bounds may yet be refused."""
    comparable = batch.clock.careful and not any_within(at + route.size > memory.bits.size, route.mask)
    batch.clock.changes += not comparable or some(memory.changes(at, route.size, words, route.mask))


def _check_alignment(route: Route, is_atomic: bool) -> None:
    if route.space is Space.LDS:
        unit = 16 if route.size == 12 else route.size
        refuse(route.at & unit - 1, route.mask, f"its LDS address {{:#x}} is not a multiple of {unit}", route.at)
    elif is_atomic:
        refuse(route.at & route.size - 1, route.mask, f"an atomic's address must be a multiple of {route.size}")
    elif route.size >= 4:
        refuse(route.at & 3, route.mask, "its address is not a multiple of 4, which processors treat differently")


def _merged(mask: Array | None, new: Word, old: Word) -> Word:
    doubts = [ZERO if doubt is None else doubt for _, doubt in (new, old)]
    chosen = True if mask is None else mask
    return np.where(chosen, new[0], old[0]), np.where(chosen, *doubts)


def _rearrangement(name: str, size: int) -> Rearrange | None:
    """How bits move between memory's dwords and the registers, where that is not straight."""
    high = name.endswith("_d16_hi")
    if "store" in name or "write" in name:
        return (lambda words: [words[0] >> 16]) if high else None
    if "_tr_" in name:
        return _transposition(name)
    signed = size < 4 and _SIGNED.search(name)
    if not signed and not high:
        return None

    def widen(words: list[Array]) -> list[Array]:
        word = low_bits(words[0].view(np.int32), 8 * size).view(np.uint32) if signed else words[0]
        return [word << 16 if high else word & 0xFFFF if "_d16" in name else word]

    return widen


def _transposition(name: str) -> Rearrange:
    """In each row of 16 lanes, the items that the lanes read form a matrix of 16 columns. A lane gets a column."""
    width = int(name.rpartition("_b")[2])
    if width < 8:
        raise Unsupported("the 4- and 6-bit transposing reads, on which its sources disagree")
    count, lane = 64 // width, np.arange(LANES)
    givers = (lane & ~15) + 16 // count * np.arange(count)[:, None] + lane % 16 // count
    order = lane % 16 % count * LANES + givers

    def transpose(words: list[Array]) -> list[Array]:
        items = np.concatenate(np.broadcast_arrays(*map(all_lanes, minifloats.unpacked(words, width, count))), axis=2)
        return minifloats.packed([items.take(places, axis=2) for places in order], width)

    return transpose


def _bind_cache_control(instruction: Instruction, context: Context) -> Execute:
    name, device_scope = instruction.row.name, instruction.modifier("sc1")

    def execute(batch: Batch) -> None:
        if name == "buffer_wbl2":  # LLVM does not count on an invalidation taking a place in the queue
            time = batch.issue(instruction, Counter.VM)
            if device_scope:
                batch.ordering.write_back(batch.waves.running, time)
        elif name.startswith("buffer_wbinvl1") or (name == "buffer_inv" and device_scope):
            batch.ordering.invalidate(batch.waves.running)

    return execute


def bind(instruction: Instruction, context: Context) -> Execute:
    traits = instruction.row.traits
    if "cache" in traits:
        return _bind_cache_control(instruction, context)
    transfer = _Transfer(instruction, context)
    if "atomic" in traits:
        return transfer.atomic
    return transfer.load_to_lds if "to_lds" in traits else transfer.load if "load" in traits else transfer.store


def _read_clock(instruction: Instruction, batch: Batch) -> None:
    """The emulator's clock counts memory instructions, not cycles."""
    (result,) = instruction.operands
    time = uniform(batch.issue(instruction, Counter.SCALAR, result.mask), np.uint64)
    for number, bits in enumerate(split(time), result.first):
        batch.waves.write(number, bits, None, batch.waves.running)


def bind_scalar_load(instruction: Instruction, context: Context) -> Execute:
    if "cache" in instruction.row.traits:
        invalidates = "_inv" in instruction.row.name
        return (lambda batch: batch.ordering.invalidate_scalars(batch.waves.running)) if invalidates else nothing
    fields = by_field(instruction)
    result, base = fields["dst"], fields.get("base")
    if base is None:
        return partial(_read_clock, instruction)

    def execute(batch: Batch) -> None:
        waves, size = batch.waves, 4 * result.count
        offset = address_part(waves, fields["soffset"]) + instruction.modifier("offset")
        if base.count == 2:
            origin, mask = address_part(waves, base), waves.running
        else:
            origin, records, _ = Descriptor.read(waves, base)
            mask = both(waves.running, offset < records)
            refuse(offset + size > records, mask, "reads across the end of its buffer")
        at, time = origin + offset & -4, batch.issue(instruction, Counter.SCALAR, result.mask)
        words = batch.bus.load(Request(at, size, mask, (*waves.shape[:2], 1), time))
        batch.clock.loads += 1
        group, wave, _ = first_wave(mask)
        for number, (bits, doubt) in enumerate(words, result.first):
            if at.size == 1 < bits.size:  # keep what all waves share in one element
                bits = uniform(bits[group, wave, 0])
            waves.write(number, bits, doubt, waves.running)

    return execute
