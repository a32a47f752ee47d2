"""Insert the s_waitcnt instructions that a kernel needs, each as late and as lax as it can be."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple

from rocroller.amdgpu.flow import Block, Step
from rocroller.amdgpu.isa import table
from rocroller.amdgpu.isa.rows import Counter, Encoding, Row, Unit
from rocroller.amdgpu.machine import NO_WAIT, Instruction
from rocroller.amdgpu.registers import END_OF_REGISTERS

# Beside the registers that it will write, an operation in flight holds a marker of its kind, which a barrier or the
# entry of a loop can wait for.
_ANY_VM, _ANY_LDS, _ANY_SCALAR, _FLAT_ON_VM, _FLAT_ON_LGKM = (1 << END_OF_REGISTERS + n for n in range(5))
_ANY_FLAT = _FLAT_ON_VM | _FLAT_ON_LGKM
_UNORDERED = {
    "vmcnt": _ANY_FLAT,
    "lgkmcnt": _ANY_FLAT | _ANY_SCALAR,
}  # while these fly, only a count of 0 says anything


class _InFlight(NamedTuple):
    """For each counter, what its operations hold, youngest first."""

    vmcnt: tuple[int, ...] = ()
    lgkmcnt: tuple[int, ...] = ()

    def merged(self, other: _InFlight) -> _InFlight:
        return _InFlight(_merged(self.vmcnt, other.vmcnt), _merged(self.lgkmcnt, other.lgkmcnt))


def _merged(first: Iterable[int], second: Iterable[int]) -> tuple[int, ...]:
    """Only a register's youngest place in a queue counts. Dropping the others is what makes loops converge."""
    queue, seen = [], 0
    for a, b in zip_longest(first, second, fillvalue=0):
        queue.append((a | b) & ~seen)
        seen |= a | b
    while queue and not queue[-1]:
        queue.pop()
    return tuple(queue)


class _Counters:
    """The two counters on a walk through one block. `held` is the union of both queues."""

    __slots__ = ("held", "queues")

    def __init__(self, state: _InFlight) -> None:
        self.queues = {"vmcnt": list(state.vmcnt), "lgkmcnt": list(state.lgkmcnt)}
        self._recount()

    def _recount(self) -> None:
        held = 0
        for queue in self.queues.values():
            for holds in queue:
                held |= holds
        self.held = held

    def issue(self, row: Row, writes: int) -> None:
        counter = row.counter
        if counter is Counter.LDS:
            self._push("lgkmcnt", writes | _ANY_LDS)
        elif counter is Counter.SCALAR:
            self._push("lgkmcnt", writes | _ANY_SCALAR)
        elif counter is Counter.FLAT:
            self._push("vmcnt", writes | _ANY_VM | _FLAT_ON_VM)
            self._push("lgkmcnt", writes | _ANY_LDS | _FLAT_ON_LGKM)
        elif "cache" not in row.traits:  # not all of those count, and to leave one out only makes a wait stricter
            self._push("vmcnt", writes | _ANY_VM)
            if "to_lds" in row.traits and row.encoding is Encoding.GLOBAL:
                # The guide counts it on vmcnt alone, and LLVM on lgkmcnt too. Sharing a place there satisfies both.
                self._push("lgkmcnt", _ANY_LDS | (self.queues["lgkmcnt"] or [0]).pop(0))

    def _push(self, counter: str, holds: int) -> None:
        self.queues[counter].insert(0, holds)
        self.held |= holds

    def limits_for(self, needed: int) -> dict[str, int]:
        limits = {}
        for counter, queue in self.queues.items():
            for younger, holds in enumerate(queue):
                if holds & needed:
                    limits[counter] = 0 if self.held & _UNORDERED[counter] else min(younger, NO_WAIT[counter] - 1)
                    break
        return limits

    def wait(self, limits: Iterable[tuple[str, int]]) -> None:
        for counter, limit in limits:
            if counter in self.queues and limit < NO_WAIT[counter] and not (limit and self.held & _UNORDERED[counter]):
                del self.queues[counter][limit:]
        self._recount()

    def wait_for(self, needed: int) -> dict[str, int]:
        limits = self.limits_for(needed)
        self.wait(limits.items())
        return limits

    def state(self) -> _InFlight:
        return _InFlight(_merged(self.queues["vmcnt"], ()), _merged(self.queues["lgkmcnt"], ()))


def _needed_before_loops(blocks: list[Block]) -> dict[int, int]:
    """For the block before each loop, what the loop uses but does not load itself.

    A wait for that inside the loop would be needed on the first trip only, and would drain the loop's own prefetches on
    every other. So would a scalar load left in flight, since it makes each wait for LDS a wait for all of it."""
    latches = {head: n for n, block in enumerate(blocks) for head in block.successors if head <= n}
    needed = {}
    for head, latch in latches.items():
        used = loaded = 0
        for block in blocks[head : latch + 1]:
            for instruction, reads, writes in block.steps:
                used |= reads | writes
                if instruction.row.counter:
                    loaded |= writes
                    if instruction.row.counter is Counter.LDS:
                        used |= _ANY_SCALAR
        needed[head - 1] = used & ~loaded
    return needed


def _out_of_turn(entering: Sequence[int], loop: Block, waitcnt: Row) -> int:
    """What a loop reloads, and finds younger on its first trip than on the others. All would wait as the first must."""
    counters = _Counters(_InFlight())
    _walk(loop, counters, waitcnt)
    steady, early, seen = counters.queues["vmcnt"], 0, 0
    for first, later in zip(entering, steady, strict=False):
        seen |= later
        early |= first & ~seen
    return early & counters.held


def _add_wait(steps: list[Step], waitcnt: Row, limits: dict[str, int], before: Instruction) -> None:
    at = len(steps)
    if at and steps[-1][0].row is waitcnt:
        earlier = steps.pop()[0].modifiers
        limits = {**earlier, **{name: min(limit, earlier.get(name, limit)) for name, limit in limits.items()}}
    elif at > 1 and before.row.unit is Unit.LDS and steps[-1][0].row.matrix and steps[-2][0].row.matrix:
        at -= 1  # between two products it takes no time, whereas a store to LDS fills its own gap
    steps.insert(at, (Instruction(waitcnt, (), limits, before.line), 0, 0))


def _walk(block: Block, counters: _Counters, waitcnt: Row) -> list[Step]:
    steps: list[Step] = []
    for step in block.steps:
        instruction, reads, writes = step
        row = instruction.row
        if row.unit is Unit.CONTROL:
            if row is waitcnt:
                counters.wait(instruction.modifiers.items())
            elif row.name == "s_barrier":
                limits = counters.limits_for(_ANY_LDS)
                if "vmcnt" in instruction.modifiers and counters.held & _ANY_VM:
                    most = 0 if counters.held & _ANY_FLAT else NO_WAIT["vmcnt"] - 1
                    limits["vmcnt"] = min(instruction.modifiers["vmcnt"], most)
                if limits:
                    counters.wait(limits.items())
                    _add_wait(steps, waitcnt, limits, instruction)
                step = Instruction(row, line=instruction.line), 0, 0
        elif (reads | writes) & counters.held:
            _add_wait(steps, waitcnt, counters.wait_for(reads | writes), instruction)
        if row.counter:
            if "drains" in row.traits and counters.held & _ANY_VM:
                _add_wait(steps, waitcnt, counters.wait_for(_ANY_VM), instruction)
            counters.issue(row, writes)
        steps.append(step)
    return steps


def insert_waits(blocks: list[Block], processor: str) -> None:
    """Wait before a register that is still to be loaded is read or overwritten, and for LDS before a barrier.

    Waits that are already there are kept and relied on. Order through memory is the caller's business: it asks for it
    with such a wait, or with a barrier's `vmcnt`."""
    waitcnt = table(processor)["s_waitcnt"]
    before_loops = _needed_before_loops(blocks)
    entries = {0: _InFlight()}
    results: dict[int, list[Step]] = {}
    stale = {0}
    while stale:
        stale.remove(n := min(stale))
        counters = _Counters(entries[n])
        results[n] = _walk(blocks[n], counters, waitcnt)
        needed = before_loops.get(n, 0)
        if needed and n + 1 in blocks[n + 1].successors and counters.held & _ANY_VM:
            needed |= _out_of_turn(counters.queues["vmcnt"], blocks[n + 1], waitcnt)
        if needed & counters.held:
            _add_wait(results[n], waitcnt, counters.wait_for(needed), blocks[n + 1].steps[0][0])
        state = counters.state()
        for successor in blocks[n].successors:
            merged = entries[successor].merged(state) if successor in entries else state
            if merged != entries.get(successor):
                entries[successor] = merged
                stale.add(successor)
    for n, block in enumerate(blocks):
        block.steps = results.get(n, [])  # what nothing reaches is dropped
