"""Runs a batch: branches, barriers, and waves that wait for each other.

Waves at the same instruction form a cohort and take it together. A cohort splits at a branch on which its waves
disagree. The cohort that is furthest behind runs first, so that split cohorts meet again where their paths join."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from rocroller.amdgpu.registers import EXEC, SCC, VCC, Register, register
from rocroller.emulator.batch import Batch
from rocroller.emulator.counters import Queues
from rocroller.emulator.findings import Array, Finding, Unsupported, at_lane, first_lane, first_wave, lowest_bit
from rocroller.emulator.program import Program, Step
from rocroller.emulator.waves import Registers, any_within, both, join, split, uniform
from rocroller.ir.errors import CodeObjectError, KernelFault, describe

# The register that each conditional branch tests, and whether it is taken when that is not zero.
_CONDITIONS = {
    "s_cbranch_scc0": (SCC, False),
    "s_cbranch_scc1": (SCC, True),
    "s_cbranch_vccz": (VCC, False),
    "s_cbranch_vccnz": (VCC, True),
    "s_cbranch_execz": (EXEC, False),
    "s_cbranch_execnz": (EXEC, True),
}
_TRIPS_BETWEEN_LOOKS = 8  # how often a loop is examined for waiting
_POLLS_BEFORE_YIELDING = 256


@dataclass(slots=True, eq=False)
class Cohort:
    step: Step
    waves: Array | None  # a mask over (workgroup, wave, 1); None for the whole batch
    queues: Queues
    asleep: bool = False
    stuck_since: int = -1  # it will loop for ever unless the clock's count of changes moves on from this


class _Snapshot(NamedTuple):
    waves: Array
    step: Step
    bits: Registers
    changes: int
    loads: int


class Scheduler:
    def __init__(self, program: Program, batch: Batch, start: Step) -> None:
        self.program = program
        self.batch = batch
        self.shape = (*batch.waves.shape[:2], 1)
        self.ready = [Cohort(start, None, batch.queues)]
        self.at_barrier: list[Cohort] = []
        self.ended = np.zeros(self.shape, bool)
        self.trips = 0
        self.polls = 0
        self.snapshot: _Snapshot | None = None

    def run(self) -> bool:
        """Run until every wave has ended (True), or those that are left wait for other waves' stores."""
        for cohort in self.ready:
            cohort.asleep = False
        self.polls = self.batch.clock.polls
        while awake := [cohort for cohort in self.ready if not cohort.asleep]:
            cohort = min(awake, key=lambda cohort: cohort.step.address)
            for other in awake:
                if other.step is cohort.step:
                    self.ready.remove(other)
                    if other is not cohort:
                        self._absorb(cohort, other)
            try:
                self._advance(cohort)
            except Finding as finding:
                raise self._fault(finding, cohort) from None
            except Unsupported as gap:
                what = f"kernel {self.program.kernel.name}, {self.program.describe(cohort.step.instruction)}"
                raise CodeObjectError.at(f"{what}: the emulator does not model {gap}") from None
        return not self.ready

    @property
    def live_groups(self) -> int:
        return int(np.count_nonzero(~self.ended.all(axis=1)))

    def deadlock(self, remark: str = "") -> KernelFault | None:
        """The fault to raise if no other batch can change memory either."""
        if any(cohort.stuck_since != self.batch.clock.changes for cohort in self.ready):
            return None
        cause = "deadlock: this loop waits for a change in memory that no wave that can run will make"
        return self._fault(Finding(cause + remark), self.ready[0])

    def _absorb(self, cohort: Cohort, other: Cohort) -> None:
        cohort.queues.merge(other.queues, self._mask(other))
        waves = self._mask(cohort) | self._mask(other)
        cohort.waves = None if waves.all() else waves

    def _mask(self, cohort: Cohort) -> Array:
        return np.ones(self.shape, bool) if cohort.waves is None else cohort.waves

    def _advance(self, cohort: Cohort) -> None:
        """Run a cohort up to an instruction that steers it, or to where others may join it."""
        batch, queues = self.batch, cohort.queues
        batch.queues = queues
        if batch.waves.running is not cohort.waves:
            batch.waves.select(cohort.waves)
        cohort.stuck_since = -1
        while True:
            step = cohort.step
            if queues.pending & step.touched:
                self._check_waits(step, queues)
            step.execute(batch)
            if step.steers:
                return self._steer(cohort)
            cohort.step = self._after(step)
            if cohort.step.joins and self.ready:
                return self.ready.append(cohort)

    @staticmethod
    def _after(step: Step) -> Step:
        if step.next is None:
            raise Finding("runs past the end of its code")
        return step.next

    def _check_waits(self, step: Step, queues: Queues) -> None:
        if obstacle := queues.obstacle(step.reads, step.writes, step.instruction.row.counter, self.batch.waves.running):
            number, waves, load, wait = obstacle
            verb = "reads" if step.reads >> number & 1 else "overwrites"
            cause = f"{verb} {register(number, 1)} while {self.program.describe(load)} may still be loading it"
            raise Finding(f"{cause}: it needs s_waitcnt {wait} first", first_wave(waves))

    def _steer(self, cohort: Cohort) -> None:
        step = cohort.step
        row = step.instruction.row
        if "end" in row.traits:
            self.ended = self.ended | self._mask(cohort)
            self._release_barriers()
        elif row.name == "s_barrier":
            self.at_barrier.append(cohort)
            self._release_barriers()
        elif step.target is None:
            self._jump_to_register(cohort)
        elif "jump" in row.traits:
            self._go(cohort, step.target)
        else:
            tested, if_set = _CONDITIONS[row.name]
            taken = self._is_set(tested, cohort.waves) == if_set
            if not any_within(taken, cohort.waves):
                self._go(cohort, self._after(step))
                return
            if any_within(~taken, cohort.waves):
                self._go(self._detach(cohort, ~taken), self._after(step))
            self._go(cohort, step.target)

    def _is_set(self, tested: Register, running: Array | None) -> Array:
        """Whether a register is nonzero. One defined bit that is set decides, whatever the others are."""
        words = [self.batch.waves.read(tested.first + half, running) for half in range(tested.count)]
        surely = np.logical_or.reduce(np.broadcast_arrays(*[b if d is None else b & ~d for b, d in words]))
        for half, (_, doubt) in enumerate(words):
            if doubt is not None:
                self.batch.waves.defined(tested.first + half, "the branch", both(running, ~surely))
        return np.asarray(surely)

    def _detach(self, cohort: Cohort, waves: Array) -> Cohort:
        """Move some of a cohort's waves into a new one."""
        mask = self._mask(cohort)
        cohort.waves = mask & ~waves
        return replace(cohort, waves=mask & waves, queues=cohort.queues.copy())

    def _jump_to_register(self, cohort: Cohort) -> None:
        step, waves, origin = cohort.step, self.batch.waves, self.batch.device.image_address
        *link, source = step.instruction.operands
        targets = join(*(waves.defined(source.first + half, "the jump", cohort.waves) for half in (0, 1)))
        for result in link:
            for half, bits in enumerate(split(uniform(origin + step.address + 4, np.uint64))):
                waves.write(result.first + half, bits, None, cohort.waves)
        while True:
            target = at_lane(targets, first_lane(self._mask(cohort)))
            if not any_within(targets != target, cohort.waves):
                return self._go(cohort, self.program.at(target - origin))
            self._go(self._detach(cohort, targets == target), self.program.at(target - origin))

    def _go(self, cohort: Cohort, step: Step) -> None:
        backwards = step.address <= cohort.step.address
        cohort.step = step
        self.ready.append(cohort)
        if backwards:
            self._look_for_waiting(cohort)

    def _look_for_waiting(self, cohort: Cohort) -> None:
        """Put a cohort to sleep if a trip of its loop changed no register, or if it has polled for long."""
        clock, bits, before = self.batch.clock, self.batch.waves.bits, self.snapshot
        self.trips += 1
        if before and before.step is cohort.step and (before.waves == self._mask(cohort)).all():
            self.snapshot = None
            cohort.asleep = all(now is then or (now == then).all() for now, then in zip(bits, before.bits, strict=True))
            clock.careful |= cohort.asleep
            if cohort.asleep and before.changes == clock.changes and before.loads < clock.loads:
                cohort.stuck_since = clock.changes
        elif self.trips % _TRIPS_BETWEEN_LOOKS == 0:
            self.snapshot = _Snapshot(self._mask(cohort), cohort.step, bits.copy(), clock.changes, clock.loads)
        if clock.polls > self.polls + _POLLS_BEFORE_YIELDING:
            self.polls, cohort.asleep = clock.polls, True

    def _release_barriers(self) -> None:
        """Let go the workgroups whose waves have all arrived. Barriers pair up by count, not by address."""
        waiting = self.at_barrier
        if not waiting:
            return
        groups = None
        if waiting[0].waves is not None:
            arrived = np.logical_or.reduce([self._mask(cohort) for cohort in waiting])
            self._check_barrier_counts(arrived)
            groups = arrived.all(axis=1, keepdims=True)
            if not groups.any():
                return
        self.batch.pass_barrier(waiting[0].step.instruction, groups)
        self.at_barrier = []
        for cohort in waiting:
            if groups is not None and any_within(~groups, cohort.waves):
                self.at_barrier.append(cohort)
                if not any_within(groups, cohort.waves):
                    continue
                cohort = self._detach(cohort, groups)
            self._go(cohort, self._after(cohort.step))

    def _check_barrier_counts(self, arrived: Array) -> None:
        stranded = arrived & self.ended.any(axis=1, keepdims=True)
        if stranded.any():
            group, wave, _ = first_lane(stranded)
            cohort = next(cohort for cohort in self.at_barrier if self._mask(cohort)[group, wave])
            cause = f"barrier mismatch: wave {self.ended[group].argmax()} ends without coming to this barrier"
            raise self._fault(Finding(cause, (group, wave, None)), cohort)

    def _fault(self, finding: Finding, cohort: Cohort) -> KernelFault:
        instruction, waves = cohort.step.instruction, self.batch.waves
        group, wave, lane = finding.place or first_wave(cohort.waves)
        if lane is None:  # the first that takes part
            lane = lowest_bit(at_lane(join(*waves.bits[EXEC.first : EXEC.first + 2]), (group, wave, 0)))
        place = f"workgroup {tuple(self.batch.group_ids[:, group].tolist())}, wave {wave}, lane {lane}"
        cause = f"kernel {self.program.kernel.name}, {place}, {self.program.describe(instruction)}: {finding.cause}"
        return KernelFault(describe(cause, instruction.line))
