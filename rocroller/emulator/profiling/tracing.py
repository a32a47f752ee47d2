"""Runs a few workgroups of a launch together, and records what their timing depends on.

Only what leads to an address or a branch is computed. A skipped instruction leaves its results undefined, so a value
that was needed after all makes a finding, and the trace starts again with nothing skipped."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np

from rocroller.amdgpu import costs
from rocroller.amdgpu.isa.rows import Unit
from rocroller.amdgpu.machine import Code
from rocroller.amdgpu.timing.launch import Sample
from rocroller.amdgpu.timing.lds import Access
from rocroller.amdgpu.timing.work import Recorder
from rocroller.emulator.abi import Dimensions
from rocroller.emulator.batch import Batch, Execute
from rocroller.emulator.findings import LANES, Array, Finding, Unsupported, at_lane, first_wave, lowest_bit
from rocroller.emulator.instructions.addressing import Route, Space, address_part, by_field, resolver
from rocroller.emulator.instructions.operands import Context
from rocroller.emulator.launch import Launch, Size
from rocroller.emulator.memory import Region
from rocroller.emulator.ordering import Ordering
from rocroller.emulator.profiling.slicing import moves_data, successors, unneeded_steps, vectors_ever_needed
from rocroller.emulator.program import Program, Step
from rocroller.emulator.scheduler import Scheduler
from rocroller.emulator.waves import ONES, ZERO
from rocroller.ir.errors import KernelFault, ResourceError

_UNEVEN = 1.1  # the longest workgroup over the shortest
_MOST_STEPS = 2_000_000
_STRIDES = (0.6180339887, 0.7548776662, 0.5698402910)  # irrational, so that samples keep in step with no tiling
_ADDRESS_BITS = (1 << 48) - 1  # a buffer's descriptor has flags above them
_ALL_LANES = np.ones((1, 1, LANES), bool)


def sample_launch(
    code_object: bytes, name: str, grid: Size, workgroup: Size, args: Sequence[Any], dynamic_lds: int
) -> Sample | None:
    """None if the grid is empty."""
    launch = code_object, name, grid, workgroup, args, dynamic_lds
    try:
        sample = _Tracer(*launch, skips=True).sample()
    except KernelFault:
        return _Tracer(*launch, skips=False).sample()
    if sample and not sample.skipped_waits and len(sample.works) < sample.workgroups:
        lengths = [work.length for work in sample.works]
        if max(lengths) > _UNEVEN * min(lengths):
            with suppress(KernelFault, ResourceError):  # the sample alone still gives an estimate
                return replace(sample, mean_length=_Census(*launch, skips=True).mean_length())
    return sample


def spread_over(grid: Dimensions, count: int) -> list[Dimensions]:
    """About `count` workgroups. Each comes with its mirror image, so work that grows along the grid averages out."""
    if math.prod(grid) <= count:
        return [(x, y, z) for z, y, x in np.ndindex(grid[::-1])]
    chosen: set[Dimensions] = set()
    n = 0
    while len(chosen) < count - 1 or not chosen:
        x, y, z = (int((0.2 + n * stride) % 1 * size) for size, stride in zip(grid, _STRIDES, strict=True))
        chosen |= {(x, y, z), (grid[0] - 1 - x, grid[1] - 1 - y, grid[2] - 1 - z)}
        n += 1
    return sorted(chosen, key=lambda place: place[::-1])


class _WrappedProgram(Program):
    def __init__(self, code_object: bytes, name: str, wrap: Callable[[Step, Execute], Execute]) -> None:
        self._wrap = wrap
        super().__init__(code_object, name)

    def _bind(self, step: Step, indexing: int) -> Execute:
        return self._wrap(step, super()._bind(step, indexing))


class _AnyOrder(Ordering):
    """Races between workgroups cannot be judged on a few that do not wait for the rest."""

    def _refuse(self, *_: object) -> None:
        pass


class _Tracer(Launch):
    most_workgroups, most_waves, notes_addresses = 16, 64, True

    def __init__(
        self, code_object: bytes, name: str, grid: Size, workgroup: Size, args: Sequence[Any], lds: int, skips: bool
    ) -> None:
        super().__init__(code_object, name, grid, workgroup, args, lds, preload=True)
        waves = self.dispatch.waves_per_group
        count = min(self.most_workgroups, self.most_waves // waves, self.groups_per_batch)
        self._chosen = spread_over(self.dispatch.grid, count)
        self._recorder = Recorder(len(self._chosen), waves)
        self.program = _WrappedProgram(bytes(code_object), name, self._recording)
        self.first_step = self.program.at(self.first_step.address)
        self._unneeded = unneeded_steps(list(self.program.steps.values()), self.notes_addresses)
        self._skipped = self._unneeded if skips else set()
        self._watched = vectors_ever_needed(self.program.steps.values(), self._unneeded)
        self._running: Array | None = None
        self._undefined = 0  # registers that are known to be undefined in all the running waves
        self._ever_undefined = 0
        self._stale: set[Space | Region] = set()  # where a store was skipped
        self._skipped_waits = self._follows_blanks = False

    def sample(self) -> Sample | None:
        if not self._chosen:
            return None
        self._run_chosen()
        return Sample(
            kernel=self.program.kernel,
            code=self._code(),
            processor=self.program.processor,
            workgroups=math.prod(self.dispatch.grid),
            workgroup_size=math.prod(self.dispatch.workgroup),
            lds_bytes=self.device.lds_bytes,
            occupancy=self.occupancy,
            works=(works := self._recorder.works()),
            mean_length=fmean(work.length for work in works),
            bank_maps=self._recorder.bank_maps,
            arrays=[(r.start - _heap_offset(r), r.end - _heap_offset(r)) for r in self.device.memory.regions],
            skipped_waits=self._skipped_waits,
            follows_blanks=self._follows_blanks,
        )

    def _code(self) -> Code:
        own = set(self.program.kernel.code)
        called = [step.instruction for _, step in sorted(self.program.steps.items()) if step.instruction not in own]
        before = sum(instruction.address < 0 for instruction in called)
        return [*called[:before], *self.program.kernel.code, *called[before:]]

    def _run_chosen(self) -> None:
        scheduler = self._start(0, np.array(self._chosen).T)
        batch = scheduler.batch
        batch.ordering = batch.bus.ordering = _AnyOrder(self.device.history, 0, batch.waves.shape[:2], batch.progress)
        with np.errstate(all="ignore"):
            while not scheduler.run():
                for cohort in scheduler.ready:
                    if cohort.stuck_since >= 0:
                        loop = _loop_from(cohort.step)
                        self._recorder.add_waiting_loop(loop[0].instruction.address, loop[-1].instruction.address)
                if fault := scheduler.deadlock():
                    self._let_through(scheduler, fault)

    def _let_through(self, scheduler: Scheduler, fault: KernelFault) -> None:
        """What the waves wait for may be the work of a workgroup that is not traced, or lie in a `Blank`."""
        is_whole = len(self._chosen) == math.prod(self.dispatch.grid)
        if is_whole and not any(map(_is_blank, self.device.memory.regions)):
            raise fault
        for cohort in scheduler.ready:
            loop = _loop_from(cohort.step)
            exits = [way for step in loop if step.target for way in successors(step) if way not in loop]
            if not exits:
                raise fault
            cohort.step, cohort.stuck_since = exits[-1], -1
        self._skipped_waits = True

    def _recording(self, step: Step, execute: Execute) -> Execute:
        instruction, recorder, note = step.instruction, self._recorder, self._noter(step)
        counter, watched = instruction.row.counter, step.writes & self._watched

        def record(batch: Batch) -> None:
            if batch.waves.running is not self._running:
                self._running, self._undefined = batch.waves.running, 0
                recorder.select(self._running)
            note(batch)
            if step in self._skipped:
                if counter:
                    batch.issue(instruction, counter, step.writes)
                if watched & ~self._undefined:
                    self._make_undefined(batch, watched)
                return
            if step.reads & self._ever_undefined:
                self._refuse_undefined(batch, step)
            execute(batch)
            self._undefined &= ~step.writes
            if step.steers and len(recorder) > _MOST_STEPS:
                cause = f"Kernel {self.program.kernel.name} runs over {_MOST_STEPS:,} instructions a wave."
                fix = "profile a smaller problem, or pass real arrays if a loop cannot end on zeros"
                raise ResourceError.at(cause, instruction.line, fix)

        return record

    def _make_undefined(self, batch: Batch, registers: int) -> None:
        for number in _numbers(registers & ~self._undefined):
            batch.waves.write(number, ZERO, ONES, self._running)
        self._undefined |= registers
        self._ever_undefined |= registers

    def _refuse_undefined(self, batch: Batch, step: Step) -> None:
        """A write under EXEC leaves the other lanes as they were, and they may hold the result of a skipped step."""
        row, waves = step.instruction.row, batch.waves
        lanes = waves.running if row.matrix or row.traits & {"lane", "swap", "unmasked"} else waves.lanes
        if any(waves.is_doubtful(number, lanes) for number in _numbers(step.reads & self._ever_undefined)):
            raise Finding("may read the result of a skipped instruction")

    def _noter(self, step: Step) -> Execute:
        """What tells the recorder of an instruction, before it runs."""
        instruction, row, recorder, program = step.instruction, step.instruction.row, self._recorder, self.program
        if row.unit is Unit.SMEM and "load" in row.traits:
            return partial(self._note_scalar_load, step)
        if not moves_data(row):
            return lambda _: recorder.plain(instruction)
        context = Context(program.processor, program.strict, program.usual_mode, program.kernel, 0, step.address)
        try:
            resolve = resolver(instruction, context, costs.access_bytes(row) << ("two" in row.traits))
        except Unsupported as gap:
            return _refusing(gap)

        def note(batch: Batch) -> None:
            routes = [self._inspected(step, route) for route in resolve(batch.waves)]
            if row.unit is Unit.LDS:
                recorder.lds(instruction, [_access(route) for route in routes])
            elif far := [route for route in routes if route.space is Space.GLOBAL]:
                recorder.memory(instruction, [_access(route) for route in far], far[0].size)
            else:
                recorder.scratch(instruction)

        return note

    def _note_scalar_load(self, step: Step, batch: Batch) -> None:
        self._recorder.plain(step.instruction)
        if step not in self._unneeded:
            base = address_part(batch.waves, by_field(step.instruction)["base"].part(0, 2))
            group, wave, _ = first_wave(self._running)
            region = self.device.memory.before(at_lane(base, (group, wave, 0)) & _ADDRESS_BITS)
            self._follows_blanks |= _is_blank(region)

    def _inspected(self, step: Step, route: Route) -> Route:
        """The access as it would be in a GPU's allocation.

        It is a finding if it may be out of bounds, or may need what a skipped store would have written."""
        at, instruction, traits = route.at, step.instruction, step.instruction.row.traits
        if route.mask is not None:
            at, mask = np.broadcast_arrays(at, route.mask)
            at = at[mask]
        if not at.size:
            return route
        low, high = int(at.min()), int(at.max())
        place: Space | Region = route.space
        if route.space is Space.GLOBAL:
            place = self.device.memory.before(low)
            inside = place.holds(low, route.size) and place.holds(high, route.size)
            route = route._replace(at=route.at - _heap_offset(place))
        else:
            limit = self.device.lds_bytes if route.space is Space.LDS else self.device.scratch_bytes
            inside = low >= 0 and high + route.size <= limit
        if step in self._skipped:
            if not inside:
                raise Finding("may be out of bounds")
            if "to_lds" in traits:
                self._stale.add(Space.LDS)
            elif "store" in traits and not _is_blank(place):
                self._stale.add(place)
        elif "load" in traits and step not in self._unneeded:
            if place in self._stale:
                raise Finding("may read what a skipped store wrote")
            polls = "atomic" in traits or instruction.modifier("sc0") or instruction.modifier("sc1")
            self._follows_blanks |= _is_blank(place) and not polls
        return route


class _Census(_Tracer):
    """Counts the instructions of many more workgroups, where a few would misjudge the mix of long and short ones."""

    most_workgroups, most_waves, notes_addresses, batch_scale = 128, 1024, False, 4

    def mean_length(self) -> float:
        self._run_chosen()
        return self._recorder.executions() / len(self._chosen)

    def _noter(self, step: Step) -> Execute:
        return lambda _: self._recorder.plain(step.instruction)


def _numbers(registers: int) -> Iterator[int]:
    while registers:
        yield lowest_bit(registers)
        registers &= registers - 1


def _heap_offset(region: Region) -> int:
    """The host's heap puts an array at any multiple of 16 bytes. A GPU's would put it at a multiple of 256."""
    return region.start & 0xF0


def _is_blank(place: Space | Region) -> bool:
    return isinstance(place, Region) and place.data is None


def _refusing(gap: Unsupported) -> Execute:
    def refuse(_: Batch) -> None:
        raise gap

    return refuse


def _access(route: Route) -> Access:
    at = route.at if route.at.shape[2] == LANES else route.at * _ALL_LANES
    return Access(at, _ALL_LANES if route.mask is None else route.mask & _ALL_LANES)


def _loop_from(head: Step) -> list[Step]:
    """The steps from a loop's head to the first branch back to it."""
    steps = [head]
    while steps[-1].target is not head and steps[-1].next:
        steps.append(steps[-1].next)
    return steps if steps[-1].target is head else [head]
