"""Runs a few workgroups of a launch together, and records what their timing depends on.

Only what leads to an address or a branch is computed. A skipped instruction leaves its results undefined, so a value
that was needed after all makes a finding, and the trace starts again with nothing skipped."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rocroller.amdgpu import costs
from rocroller.amdgpu.descriptor import scalar_registers, vector_registers
from rocroller.amdgpu.isa.rows import Unit
from rocroller.amdgpu.timing.chips import occupancy
from rocroller.amdgpu.timing.launch import Sample
from rocroller.amdgpu.timing.lds import Access
from rocroller.amdgpu.timing.work import Recorder
from rocroller.emulator.abi import Dimensions
from rocroller.emulator.batch import Batch, Execute
from rocroller.emulator.findings import LANES, Array, Finding, Unsupported, lowest_bit
from rocroller.emulator.instructions.addressing import Route, Space, resolver
from rocroller.emulator.instructions.operands import Context
from rocroller.emulator.launch import Launch, Size
from rocroller.emulator.memory import ArrayRegion, Region
from rocroller.emulator.profiling.slicing import moves_data, unneeded_steps
from rocroller.emulator.program import Program, Step
from rocroller.emulator.scheduler import Scheduler
from rocroller.emulator.waves import ONES, ZERO
from rocroller.ir.errors import KernelFault, ResourceError

_MOST_WORKGROUPS, _MOST_WAVES = 16, 64
_MOST_STEPS = 4_000_000
_STRIDES = (0.6180339887, 0.7548776662, 0.5698402910)  # irrational, so that samples keep in step with no tiling
_ALL_LANES = np.ones((1, 1, LANES), bool)


def sample_launch(
    code_object: bytes, name: str, grid: Size, workgroup: Size, args: Sequence[Any], dynamic_lds: int
) -> Sample | None:
    """None if the grid is empty."""
    try:
        return _Tracer(code_object, name, grid, workgroup, args, dynamic_lds, skipping=True).sample()
    except KernelFault:
        pass
    return _Tracer(code_object, name, grid, workgroup, args, dynamic_lds, skipping=False).sample()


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


class _Tracer(Launch):
    def __init__(
        self, code_object: bytes, name: str, grid: Size, workgroup: Size, args: Sequence[Any], lds: int, skipping: bool
    ) -> None:
        super().__init__(code_object, name, grid, workgroup, args, lds, preload=True)
        waves = self.dispatch.waves_per_group
        count = min(_MOST_WORKGROUPS, _MOST_WAVES // waves, self.groups_per_batch)
        self._chosen = spread_over(self.dispatch.grid, count)
        self._recorder = Recorder(len(self._chosen), waves)
        self.program = _WrappedProgram(bytes(code_object), name, self._recording)
        self.first_step = self.program.at(self.first_step.address)
        self._skipped = unneeded_steps(list(self.program.steps.values())) if skipping else set()
        self._running: Array | None = None
        self._undefined = 0  # registers that are known to be undefined in all the running waves
        self._stale: set[Space | Region] = set()  # where a store was skipped

    def sample(self) -> Sample | None:
        kernel, processor, size = self.program.kernel, self.program.processor, math.prod(self.dispatch.workgroup)
        fit = occupancy(processor, size, vector_registers(kernel), scalar_registers(kernel), self.device.lds_bytes)
        if not fit.workgroups:
            cause = f"A workgroup of {size} lanes of {kernel.name} needs more {fit.limit} than {processor} has."
            raise ResourceError.at(cause)
        if not self._chosen:
            return None
        return Sample(
            kernel,
            processor,
            math.prod(self.dispatch.grid),
            size,
            self.device.lds_bytes,
            fit,
            skipped_waits=self._run_chosen(),
            works=self._recorder.works(),
            bank_maps=self._recorder.bank_maps,
            arrays=[(region.start, region.end) for region in self.device.memory.regions],
        )

    def _run_chosen(self) -> bool:
        """Returns whether a wave had to be let out of a loop that waits for another workgroup."""
        scheduler, skipped_waits = self._start(0, np.array(self._chosen).T), False
        with np.errstate(all="ignore"):
            while not scheduler.run():
                if fault := scheduler.deadlock():
                    self._let_through(scheduler, fault)
                    skipped_waits = True
        return skipped_waits

    def _let_through(self, scheduler: Scheduler, fault: KernelFault) -> None:
        """What the waves wait for may be the work of a workgroup that is not traced, or lie in a `Blank`."""
        for cohort in scheduler.ready:
            loop = _loop_from(cohort.step)
            ways = [way for step in loop if step.target for way in _successors(step)]
            exits = [way for way in ways if way not in loop]
            if not exits or math.prod(self.dispatch.grid) == 1:
                raise fault
            self._recorder.add_waiting_loop(loop[0].instruction.address, loop[-1].instruction.address)
            cohort.step, cohort.stuck_since = exits[-1], -1

    def _recording(self, step: Step, execute: Execute) -> Execute:
        instruction, recorder = step.instruction, self._recorder
        counter, note_access = (
            instruction.row.counter,
            self._access_noter(step) if moves_data(instruction.row) else None,
        )

        def record(batch: Batch) -> None:
            if batch.waves.running is not self._running:
                self._running, self._undefined = batch.waves.running, 0
                recorder.select(self._running)
            if note_access:
                note_access(batch)
            else:
                recorder.plain(instruction)
            if step in self._skipped:
                if counter:
                    batch.issue(instruction, counter, step.writes)
                if step.writes & ~self._undefined:
                    self._make_undefined(batch, step.writes)
                return
            execute(batch)
            self._undefined &= ~step.writes
            if step.steers and len(recorder) > _MOST_STEPS:
                cause = f"Kernel {self.program.kernel.name} runs over {_MOST_STEPS:,} instructions a wave."
                fix = "profile a smaller problem, or pass real arrays if a loop cannot end on zeros"
                raise ResourceError.at(cause, instruction.line, fix)

        return record

    def _make_undefined(self, batch: Batch, registers: int) -> None:
        left, self._undefined = registers & ~self._undefined, self._undefined | registers
        while left:
            batch.waves.write(lowest_bit(left), ZERO, ONES, self._running)
            left &= left - 1

    def _access_noter(self, step: Step) -> Execute:
        instruction, row, recorder, program = step.instruction, step.instruction.row, self._recorder, self.program
        context = Context(program.processor, program.strict, program.usual_mode, program.kernel, 0, step.address)
        try:
            resolve = resolver(instruction, context, costs.access_bytes(row) << ("two" in row.traits))
        except Unsupported as gap:
            return _refusing(gap)

        def note(batch: Batch) -> None:
            routes = resolve(batch.waves)
            for route in routes if self._skipped else ():
                self._vouch_for(step, route)
            if row.unit is Unit.LDS:
                recorder.lds(instruction, [_access(route) for route in routes])
            elif far := [route for route in routes if route.space is Space.GLOBAL]:
                recorder.memory(instruction, [_access(route) for route in far], far[0].size)
            else:
                recorder.scratch(instruction)

        return note

    def _vouch_for(self, step: Step, route: Route) -> None:
        """Make a finding if an access may be out of bounds, or may need what a skipped store would have written."""
        at = route.at if route.mask is None else np.broadcast_arrays(route.at, route.mask)[0]
        if route.mask is not None:
            at = at[np.broadcast_to(route.mask, at.shape)]
        if not at.size:
            return
        low, high, traits = int(at.min()), int(at.max()), step.instruction.row.traits
        place: Space | Region = route.space
        if route.space is Space.GLOBAL:
            place = self.device.memory.before(low)
            inside = place.holds(low, route.size) and place.holds(high, route.size)
        else:
            limit = self.device.lds_bytes if route.space is Space.LDS else self.device.scratch_bytes
            inside = low >= 0 and high + route.size <= limit
        if not inside or (step not in self._skipped and "load" in traits and place in self._stale):
            raise Finding("cannot be traced without its values")
        if step in self._skipped and "to_lds" in traits:
            self._stale.add(Space.LDS)
        elif step in self._skipped and "store" in traits and isinstance(place, Space | ArrayRegion):
            self._stale.add(place)


def _refusing(gap: Unsupported) -> Execute:
    def refuse(_: Batch) -> None:
        raise gap

    return refuse


def _access(route: Route) -> Access:
    at = route.at if route.at.shape[2] == LANES else route.at * _ALL_LANES
    return Access(at, _ALL_LANES if route.mask is None else route.mask & _ALL_LANES)


def _successors(step: Step) -> list[Step]:
    return [way for way in (step.target, None if "jump" in step.instruction.row.traits else step.next) if way]


def _loop_from(head: Step) -> list[Step]:
    """The steps from a loop's head to the first branch back to it."""
    steps = [head]
    while steps[-1].target is not head and steps[-1].next:
        steps.append(steps[-1].next)
    return steps
