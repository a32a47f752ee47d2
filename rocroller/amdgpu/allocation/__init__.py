"""From virtual registers to the chip's own."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from rocroller.amdgpu.allocation.intervals import Intervals, Numbers
from rocroller.amdgpu.allocation.packing import pack_tightly, scan
from rocroller.amdgpu.allocation.physical import physical_code
from rocroller.amdgpu.allocation.scratch import provide_scratch
from rocroller.amdgpu.allocation.spilling import Spill, attempts
from rocroller.amdgpu.machine import Kernel
from rocroller.amdgpu.registers import FIRST_AGPR, FIRST_VGPR, VGPRS
from rocroller.amdgpu.virtual import Routine
from rocroller.ir.errors import CompilerBug

_MOST_PACKED_TIGHTLY = 4000  # groups: the time that takes grows faster than their number


class Budget(NamedTuple):
    sgprs: int
    vectors: int  # VGPRs and AGPRs together, that a lane can have at all
    wanted: int  # of those, without lowering the occupancy
    waves: int  # that then share a SIMD
    in_step: bool  # whether those are all of one workgroup


def _count(numbers: Numbers) -> int:
    return max(numbers.values(), default=-1) + 1


def _number(intervals: Intervals, file: str, limit: int, wanted: int) -> Numbers | None:
    groups = intervals.of_file(file)
    numbers, left_out = scan(groups, intervals, limit)
    if (left_out or _count(numbers) > wanted) and len(groups) <= _MOST_PACKED_TIGHTLY:
        peak = max(intervals.pressure(file))
        room = limit if left_out else wanted
        if peak <= room and (tight := pack_tightly(groups, intervals, room)):
            return tight
    return None if left_out else numbers


def _spill(
    routine: Routine, intervals: Intervals, file: str, limit: int, agprs: int = 0
) -> tuple[Spill, Routine, Intervals, Numbers]:
    for spill in attempts(routine, intervals, file, limit, agprs):
        # The holders of spilled scalars are live from the start, because each is written one lane at a time.
        entry = (routine.entry[0], routine.entry[1] + spill.holders)
        changed = replace(routine, blocks=spill.blocks, entry=entry)
        after = Intervals(changed.blocks, changed.entry)
        numbers, left_out = scan([g for g in after.of_file(file) if g[0] not in spill.agprs], after, limit)
        if not left_out:
            return spill, changed, after, numbers
    raise CompilerBug(f"The registers of single instructions do not fit in {limit}.")


class Allocation(NamedTuple):
    """A routine, with any spilling written in, and the registers of its words."""

    routine: Routine
    sgprs: Numbers
    vgprs: Numbers
    agprs: Numbers
    slots: int  # words of scratch memory

    @property
    def vectors(self) -> int:
        return (_count(self.vgprs) + 3 & ~3) + _count(self.agprs)

    def apply(self, kernel: Kernel) -> None:
        """Give the kernel its code and its register counts. The routine's instructions are used up."""
        places = self.sgprs | {word: FIRST_VGPR + n for word, n in self.vgprs.items()}
        places.update({word: FIRST_AGPR + n for word, n in self.agprs.items()})
        kernel.code = physical_code(self.routine.isa, self.routine.blocks, places)
        kernel.sgprs, kernel.vgprs, kernel.agprs = _count(self.sgprs), _count(self.vgprs), _count(self.agprs)
        if self.slots:
            provide_scratch(kernel, self.routine.isa, self.slots)


def allocate(routine: Routine, budget: Budget) -> Allocation:
    intervals = Intervals(routine.blocks, routine.entry)
    sgprs = _number(intervals, "s", budget.sgprs, budget.sgprs)
    if sgprs is None:
        _, routine, intervals, sgprs = _spill(routine, intervals, "s", budget.sgprs)
    limit = min(budget.vectors, VGPRS)
    if (vgprs := _number(intervals, "v", limit, budget.wanted)) is not None:
        return Allocation(routine, sgprs, vgprs, {}, 0)
    spill, routine, _, vgprs = _spill(routine, intervals, "v", limit, budget.vectors - limit)
    return Allocation(routine, sgprs, vgprs, spill.agprs, spill.slot_count)
