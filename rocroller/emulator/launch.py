"""Runs a kernel of a code object over a grid, a bounded batch of workgroups at a time."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from rocroller.amdgpu.descriptor import scalar_registers, vector_registers
from rocroller.amdgpu.machine import PRELOAD_ENTRY
from rocroller.amdgpu.targets import TARGETS
from rocroller.amdgpu.timing.chips import Occupancy, occupancy
from rocroller.emulator import abi
from rocroller.emulator.batch import Batch, Clock, Device
from rocroller.emulator.findings import LANES, Array
from rocroller.emulator.memory import Memory
from rocroller.emulator.ordering import MOST_WAVES, History
from rocroller.emulator.program import Program, load
from rocroller.emulator.scheduler import Scheduler
from rocroller.ir.errors import ResourceError, describe

Size = int | Sequence[int]

_WAVES_PER_BATCH = 256  # enough to hide Python's overhead, and few enough that the live registers stay in cache
_SCRATCH_PER_BATCH = 1 << 26


def run(
    code_object: bytes,
    kernel: str,
    grid: Size,
    workgroup: Size,
    args: Sequence[Any],
    dynamic_lds: int = 0,
    *,
    preload: bool = True,
) -> None:
    """Run a kernel of an AMD code object (gfx90a, gfx942 or gfx950) on the CPU, and check all that it does.

    `grid` counts workgroups. `args` follow the kernel's metadata, without the hidden ones: arrays on the CPU, which
    are updated in place, NumPy scalars (or bytes, for a structure), and None for a null pointer. With `preload=False`
    the kernel starts as it would under firmware that does not preload arguments.

    A finding raises `KernelFault`, and then no array is changed."""
    launch = Launch(code_object, kernel, grid, workgroup, args, dynamic_lds, preload)
    launch.run()
    launch.device.memory.copy_back()


def _dimensions(name: str, size: Any, least: int) -> abi.Dimensions:
    try:
        sizes = [operator.index(each) for each in (size if isinstance(size, Sequence) else [size])]
    except TypeError:
        raise TypeError(describe(f"the {name} must be an int or a tuple of ints, not {size!r}")) from None
    if not 1 <= len(sizes) <= 3 or not all(least <= each < 1 << 32 for each in sizes):
        raise ValueError(describe(f"the {name} must be one to three sizes from {least} to 2**32 - 1, not {size!r}"))
    x, y, z, *_ = *sizes, 1, 1
    return x, y, z


def _check_sizes(program: Program, dispatch: abi.Dispatch) -> None:
    kernel, lanes, most_lds = program.kernel, math.prod(dispatch.workgroup), TARGETS[program.processor].shared_bytes
    if lanes > kernel.max_workgroup_size:
        cause = f"allows workgroups of {kernel.max_workgroup_size} lanes, not {lanes}"
    elif not 0 <= dispatch.dynamic_lds <= most_lds - kernel.lds_bytes:
        room = most_lds - kernel.lds_bytes
        cause = f"leaves room for {room} bytes of dynamic LDS on {program.processor}, not {dispatch.dynamic_lds}"
    elif any(count * size >> 32 for count, size in zip(dispatch.grid, dispatch.workgroup, strict=True)):
        cause = f"cannot be launched on the grid {dispatch.grid}: an axis must have fewer than 2**32 lanes"
    elif math.prod(dispatch.grid) * dispatch.waves_per_group >= MOST_WAVES:
        cause = f"cannot be emulated on a grid as large as {dispatch.grid}"
    else:
        return
    raise ValueError(describe(f"kernel {kernel.name} {cause}"))


def _occupancy(program: Program, dispatch: abi.Dispatch) -> Occupancy:
    kernel, processor, lanes = program.kernel, program.processor, math.prod(dispatch.workgroup)
    lds_bytes = kernel.lds_bytes + dispatch.dynamic_lds
    fit = occupancy(processor, lanes, vector_registers(kernel), scalar_registers(kernel), lds_bytes)
    if not fit.workgroups:
        cause = f"A workgroup of {lanes} lanes of {kernel.name} needs more {fit.limit} than {processor} has."
        raise ResourceError.at(cause)
    return fit


class Launch:
    """A kernel with its arguments mapped. It works on copies of the arrays, and a `Blank` may stand for one."""

    batch_scale = 1  # for a subclass that computes so little that larger batches pay

    def __init__(
        self, code_object: bytes, name: str, grid: Size, workgroup: Size, args: Sequence[Any], lds: int, preload: bool
    ) -> None:
        if not isinstance(code_object, bytes | bytearray | memoryview):
            raise TypeError(describe(f"a code object is bytes, not {type(code_object).__name__}"))
        if not isinstance(name, str):
            raise TypeError(describe(f"a kernel's name is a str, not {type(name).__name__}"))
        if not isinstance(lds, int | np.integer):
            raise TypeError(describe(f"dynamic_lds is a count of bytes, not {lds!r}"))
        self.program = program = load(bytes(code_object), name)
        kernel = program.kernel
        self.dispatch = abi.Dispatch(_dimensions("grid", grid, 0), _dimensions("workgroup", workgroup, 1), int(lds))
        _check_sizes(program, self.dispatch)
        self.occupancy = _occupancy(program, self.dispatch)
        waves = self.dispatch.waves_per_group
        most_waves = min(_WAVES_PER_BATCH * self.batch_scale, _SCRATCH_PER_BATCH // (LANES * kernel.scratch_bytes or 1))
        self.groups_per_batch = max(most_waves // waves, 1)
        memory, clock = Memory(), Clock(program.describe)
        kernarg = abi.pack_arguments(kernel, self.dispatch, args, memory)
        self.user_sgprs = abi.user_sgprs(kernel, self.dispatch, kernarg, memory, preload)
        self.first_step = program.at(program.entry + (PRELOAD_ENTRY if preload and kernel.preloaded else 0))
        split_l2 = TARGETS[program.processor].chiplets > 1
        rules = (split_l2, program.strict, program.retries_atomics, program.observes)
        history = History(waves, waves * self.groups_per_batch, *rules, clock.cite)
        image = memory.add_bytes("the code object", program.code_object.image, program.code_object.variables_at)
        self.device = Device(memory, history, clock, kernel.lds_bytes + int(lds), kernel.scratch_bytes, image)

    def _start(self, number: int, group_ids: Array) -> Scheduler:
        batch = Batch(self.device, number, group_ids, self.dispatch.waves_per_group)
        abi.start_waves(batch.waves, self.program.kernel, self.dispatch, self.user_sgprs, group_ids)
        return Scheduler(self.program, batch, self.first_step)

    def run(self) -> None:
        """A batch runs to its end unless it waits for another. Then it stays resident while the next ones start."""
        grid, size, processor = self.dispatch.grid, self.groups_per_batch, self.program.processor
        capacity = self.occupancy.workgroups * TARGETS[processor].compute_units
        crowding = f"; {processor} holds {capacity} of these workgroups at once, and the rest cannot start"
        total, started = math.prod(grid), 0
        resident: list[Scheduler] = []
        with np.errstate(all="ignore"):
            while resident or started < total:
                if started < total and sum(scheduler.live_groups for scheduler in resident) < capacity:
                    numbers = np.arange(started, min(started + size, total))
                    resident.append(self._start(started // size, np.array(np.unravel_index(numbers, grid, order="F"))))
                    started += size
                elif all(faults := [each.deadlock(crowding * (started < total)) for each in resident]) and faults[0]:
                    raise faults[0]
                resident = [scheduler for scheduler in resident if not scheduler.run()]
