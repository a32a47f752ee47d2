"""The dependences within one block, which every scheduler works from."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cache
from typing import NamedTuple

from rocroller.amdgpu import costs
from rocroller.amdgpu.isa.rows import Row, Unit
from rocroller.amdgpu.machine import Instruction
from rocroller.amdgpu.targets import SIMDS, TARGETS
from rocroller.amdgpu.timing.chips import CHIPS
from rocroller.amdgpu.virtual import Op, Word

# A step waits for its pipe to be free. Scalar instructions only wait for their turn to issue.
# EXCLUSIVE is for vector instructions that cannot run under a matrix instruction.
MATRIX, VMEM, LDS, VALU, EXCLUSIVE, SCALAR = PIPES = range(6)
_PIPE_OF = {Unit.MATRIX: MATRIX, Unit.VMEM: VMEM, Unit.LDS: LDS, Unit.VALU: VALU}
_AFTER_WAIT_STATES = 3 * costs.ISSUE  # the usual hazard: two instructions must stand between
_SIMDS_AT_A_PORT = 2
_QUEUED_READS = 2  # a wave's share of what may wait for LDS without holding anyone up


class Timing(NamedTuple):
    pipe: int
    issue: int
    busy: int  # until the pipe has served it, while the other SIMDs use it as much
    latency: int
    backlog: int  # the cycles of earlier work that it may queue behind
    vector: int  # until the vector unit is free


def _lds_cycles(instruction: Instruction) -> int:
    row = instruction.row
    size, target = max(costs.access_bytes(row), 4), TARGETS[row.processor]
    phases = (target.write_phases if "store" in row.traits else target.read_phases)[size]
    return max(_SIMDS_AT_A_PORT * costs.pipe_cycles(instruction), SIMDS * len(phases.groups))


@cache
def _timing(row: Row, waves: int) -> Timing:
    instruction, pipe = Instruction(row), EXCLUSIVE if costs.excludes_mfma(row) else _PIPE_OF.get(row.unit, SCALAR)
    issue, latency = costs.issue_cycles(instruction), costs.latency(instruction)
    busy = backlog = 0
    if pipe == MATRIX:
        busy = costs.pipe_cycles(instruction)
        latency *= 2  # its hazards count instructions, and others between may take far longer than four cycles
    elif pipe == LDS and costs.access_bytes(row):
        busy = _lds_cycles(instruction)
        latency += busy - costs.pipe_cycles(instruction)
        backlog = 0 if "store" in row.traits else _QUEUED_READS * busy
        busy += issue - costs.ISSUE  # another wave fills the matrix unit while this one sends data, and so gets ahead
    elif pipe == VMEM:
        busy = SIMDS * costs.pipe_cycles(instruction)
        if "load" in row.traits:
            busy = max(busy, busy * costs.SECTOR * latency // CHIPS[row.processor].loads_in_flight)
        latency //= waves  # the others work meanwhile
        if "to_lds" in row.traits:  # only the barrier that counts it waits for it
            latency = 2 * costs.ISSUE
    elif row.name == "s_barrier":
        issue += costs.ISSUE  # and its wait
    elif pipe == VALU and any(row.slots[n].takes == "s" for n in row.writes):
        latency = max(latency, _AFTER_WAIT_STATES)
    elif "trans" in row.traits or row.name.startswith("v_pk_"):
        latency += costs.ISSUE
    return Timing(pipe, issue, busy, latency, backlog, costs.vector_cycles(instruction))


class Graph:
    """A step is an instruction with those glued to it. Steps are numbered in source order, which is always valid.

    `successors[step]` pairs each step that must follow with the cycles that should pass in between. `loads` are the
    steps whose results take long, and which the next block may be waiting for. A loop's have until its next trip."""

    __slots__ = ("awaiting", "bounds", "loads", "scalar_loads", "successors", "timings", "waits_for")

    def __init__(self, ops: list[Op], is_loop: bool, waves: int) -> None:
        self.bounds = [n for n, op in enumerate(ops) if not op.glued]
        count = len(self.bounds)
        self.bounds.append(len(ops))
        successors: list[list[tuple[int, int]]] = [[] for _ in range(count)]
        waits_for = [0] * count
        timings: list[Timing] = []
        self.successors, self.waits_for, self.timings = successors, waits_for, timings
        writer: dict[Hashable, int] = {}  # of each word and each memory
        readers: dict[Hashable, list[int]] = {}  # since that was written
        rewritten = _rewritten(ops)
        self.loads: list[int] = []
        self.scalar_loads: list[int] = []
        self.awaiting: set[int] = set()  # a loop's steps that use what it has just loaded from global memory
        copies: list[int] = []
        step = -1
        for op in ops:
            timing = _timing(op.row, waves if is_loop else 1)
            if op.glued:
                timings[step] = max(timings[step], timing, key=_latency)._replace(issue=timings[step].issue + timing[1])
            else:
                step += 1
                timings.append(timing)
            if op.row.counter and op.writes and not is_loop:
                self.loads.append(step)
            if op.row.unit is Unit.SMEM:
                self.scalar_loads.append(step)
            before: dict[int, int] = {}
            is_product = timing[0] == MATRIX
            least = _AFTER_WAIT_STATES if is_product or "dpp" in op.modifiers else 0
            for word in op.reads:
                if word in writer and (source := writer[word]) not in before:
                    pipe, _, busy, latency, _, _ = timings[source]
                    if pipe == VMEM and is_loop:
                        self.awaiting.add(step)
                    accumulates = is_product and pipe == MATRIX and word in op.writes
                    before[source] = busy if accumulates else latency if latency > least else least
                if word in rewritten:
                    readers.setdefault(word, []).append(step)
            for word in op.writes:
                if word in rewritten:
                    for source in readers.pop(word, None) or (writer.get(word, step),):
                        before.setdefault(source, 0)
                writer[word] = step
            for memory, writes in op.accesses:
                earlier = [writer.get(memory, step)]
                if writes:
                    earlier += readers.pop(memory, ())
                    writer[memory] = step
                else:
                    readers.setdefault(memory, []).append(step)
                for source in earlier:  # a barrier waits until they are complete
                    before.setdefault(source, timings[source].latency if timing[0] == SCALAR else 0)
            if "to_lds" in op.row.traits:
                copies.append(step)
            elif copies and len(copies) > op.modifiers.get("vmcnt", len(copies)):
                before[copies[-1 - op.modifiers["vmcnt"]]] = costs.VECTOR_MEMORY_LATENCY
            before.pop(step, None)
            waits_for[step] += len(before)
            for source, cycles in before.items():
                successors[source].append((step, cycles))


def _latency(timing: Timing) -> int:
    return timing.latency


def _rewritten(ops: list[Op]) -> set[Word]:
    """The words that are written after they have been read or written."""
    seen: set[Word] = set()
    rewritten: set[Word] = set()
    for op in ops:
        seen.update(op.reads)
        if not seen.isdisjoint(op.writes):
            rewritten.update(op.writes)
        seen.update(op.writes)
    return rewritten
