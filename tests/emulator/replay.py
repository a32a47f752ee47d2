"""A second, plain reading of what waits and barriers promise, to judge the mutants that the emulator lets pass.

It takes from the emulator only the instructions that each wave ran and the addresses that they touched."""

from collections import defaultdict
from functools import cache
from typing import NamedTuple

import numpy as np

from rocroller.amdgpu.costs import access_bytes
from rocroller.amdgpu.flow import step_of
from rocroller.amdgpu.isa.rows import Counter, Unit
from rocroller.amdgpu.machine import NO_WAIT
from rocroller.amdgpu.registers import M0
from rocroller.emulator.instructions.addressing import Route, Space, by_field, resolver
from rocroller.emulator.instructions.operands import Context, numbers
from rocroller.emulator.launch import Launch
from rocroller.emulator.program import Program
from rocroller.emulator.waves import LANE

_FOR_EVER = 1 << 30


class Access(NamedTuple):
    position: int  # in its wave's path
    wave: int
    in_lds: bool
    kind: str  # load, store, atomic, or rewrite: a store to LDS of what is there already
    at: bytes  # the addresses, as int64
    size: int


class _Recording(Program):
    """`paths` and `accesses` are by workgroup."""

    def __init__(self, code_object, name):
        super().__init__(code_object, name)
        self.paths, self.accesses = defaultdict(lambda: defaultdict(list)), defaultdict(list)

    def _bind(self, step, indexing):
        execute, instruction, row = super()._bind(step, indexing), step.instruction, step.instruction.row
        kind = next((trait for trait in ("atomic", "store", "load") if trait in row.traits), None)
        context = Context(self.processor, False, True, self.kernel, 0, 0)
        moves = kind and row.unit is not Unit.SMEM
        resolve = moves and resolver(instruction, context, access_bytes(row) << ("two" in row.traits))

        def record(batch):
            waves, shape = batch.waves, batch.waves.shape
            routes = [(kind, route) for route in resolve(waves)] if moves else []
            if "to_lds" in row.traits:
                size = max(access_bytes(row), 4)
                at = waves.bits[M0.first] + instruction.modifier("offset") + LANE * (16 if size > 4 else 4)
                routes.append(("store", Route(Space.LDS, at.astype(np.int64), waves.lanes, size)))
            elif row.unit is Unit.LDS and kind == "store":
                routes = [part for _, route in routes for part in _stores_and_rewrites(batch, instruction, route)]
            groups = list(zip(*batch.group_ids.tolist(), strict=True))
            for group, wave, _ in np.argwhere(_everywhere(waves.running, (*shape[:2], 1))).tolist():
                path = self.paths[groups[group]][wave]
                for what, (space, at, mask, size, _) in routes:
                    touched = np.broadcast_to(at, shape)[group, wave][_everywhere(mask, shape)[group, wave]].tobytes()
                    if space is not Space.SCRATCH:
                        access = Access(len(path), wave, space is Space.LDS, what, touched, size)
                        self.accesses[groups[group]].append(access)
                path.append(instruction)
            execute(batch)

        return record


def _stores_and_rewrites(batch, instruction, route):
    """The lanes that change LDS, and those that store what is there already."""
    fields, (_, at, mask, size, first) = by_field(instruction), route
    data = [batch.waves.bits[number] for number in numbers([fields["data"], fields.get("data1")])]
    active, changes = _everywhere(mask, batch.waves.shape), np.False_
    for (present, doubt), bits in zip(batch.lds.memory.load(at, size, mask), data[first:], strict=False):
        changes = changes | (present != bits) | (doubt is not None and doubt != 0)
    return [("store", route._replace(mask=active & changes)), ("rewrite", route._replace(mask=active & ~changes))]


def _everywhere(mask, shape):
    return np.broadcast_to(True if mask is None else mask, shape)


class Schedule(NamedTuple):
    """For each instruction of a path: the barriers before it, and where it is known to be complete."""

    barriers: list[int]
    done_at: list[int]
    touches_early: bool  # a register that is still being loaded


def _schedule(path):
    barriers, done_at, touches_early = [0], [len(path)] * len(path), False
    queues = {"vmcnt": [], "lgkmcnt": []}
    for position, instruction in enumerate(path):
        row, (_, reads, writes) = instruction.row, step_of(instruction)
        barriers.append(barriers[-1] + (row.name == "s_barrier"))
        for field, queue in queues.items():
            limit = instruction.modifier(field) if row.name == "s_waitcnt" else NO_WAIT[field]
            in_order = all(counter is not Counter.SCALAR for _, counter, _ in queue)
            while limit < min(len(queue), NO_WAIT[field]) and (in_order or not limit):
                done_at[queue.pop(0)[0]] = position
            for _, counter, results in queue:
                follows = counter is row.counter is not Counter.SCALAR
                touches_early |= bool(results & (reads if follows else reads | writes))
        if row.counter and ("cache" not in row.traits or row.name == "buffer_wbl2"):
            queue = queues["lgkmcnt" if row.counter in (Counter.LDS, Counter.SCALAR) else "vmcnt"]
            queue.append((position, row.counter, writes))
    return Schedule([*barriers[:-1], _FOR_EVER], done_at, touches_early)


@cache
def _bytes(at, size):
    return frozenset((np.frombuffer(at, np.int64)[:, None] + np.arange(size)).ravel().tolist())


def _unordered(accesses, paths, schedules):
    """For each pair of a workgroup's accesses, whether neither is known to end before the other starts.

    Global memory is one cache to a workgroup, so a barrier orders it without a wait."""
    rows = []
    for access in accesses:
        schedule, counter = schedules[access.wave], paths[access.wave][access.position].row.counter
        end = schedule.done_at[access.position] if access.in_lds else access.position
        epochs = schedule.barriers[access.position], schedule.barriers[end]
        rows.append((access.wave, counter is Counter.LDS, access.position, end, *epochs))
    wave, queue, start, end, first_epoch, last_epoch = np.array(rows, np.int64).reshape(-1, 6).T[:, :, None]
    before = np.where(wave == wave.T, (queue == queue.T) | (end < start.T), last_epoch < first_epoch.T)
    return ~(before | before.T)


def _conflict(first, second):
    if first.in_lds != second.in_lds or first.kind == second.kind != "store":
        return False
    if second.kind == "rewrite" or (first.kind, second.kind) == ("rewrite", "load"):
        return False
    return not _bytes(first.at, first.size).isdisjoint(_bytes(second.at, second.size))


class Replay:
    def __init__(self, launch):
        running = Launch(*launch[:6], preload=True)
        running.program = program = _Recording(*launch[:2])
        running.first_step = program.at(running.first_step.address)
        running.run()
        self.groups = [
            ({wave: tuple(path) for wave, path in paths.items()}, program.accesses[group])
            for group, paths in program.paths.items()
        ]
        self.paths = {path for paths, _ in self.groups for path in paths.values()}
        self.schedules = {path: _schedule(path) for path in self.paths}

    def reaches(self, address):
        return any(instruction.address == address for path in self.paths for instruction in path)

    def objection(self, address, replacement):
        """What goes wrong on the paths that the waves took, with another instruction at an address."""
        changed = {path: _schedule([replacement if i.address == address else i for i in path]) for path in self.paths}
        if any(schedule.touches_early for schedule in changed.values()):
            return "a register is touched before its load is complete"
        for paths, accesses in self.groups:
            before, after = ({wave: each[path] for wave, path in paths.items()} for each in (self.schedules, changed))
            if len({schedule.barriers[-2] for schedule in after.values()}) > 1:
                return "the waves meet different numbers of barriers"
            freed = np.triu(_unordered(accesses, paths, after) & ~_unordered(accesses, paths, before))
            if any(_conflict(accesses[first], accesses[second]) for first, second in np.argwhere(freed).tolist()):
                return "the mutant leaves two accesses to the same bytes unordered"
        return None

    def repeats(self, address):
        """Whether each wave that runs this cache control runs another like it before anything can rely on it."""
        for path in self.paths:
            owed = None
            for instruction in path:
                row = instruction.row
                polls = "load" in row.traits and (instruction.modifier("sc0") or instruction.modifier("sc1"))
                if instruction.address == address or row is owed:
                    owed = row if instruction.address == address else None
                elif owed and (row.name == "s_barrier" or (row.unit is Unit.VMEM and not polls)):
                    return False
        return True
