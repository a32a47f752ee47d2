"""Runs a kernel of a code object over a grid, a bounded batch of workgroups at a time."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from rocroller.amdgpu.machine import PRELOAD_ENTRY
from rocroller.amdgpu.targets import TARGETS
from rocroller.emulator import abi
from rocroller.emulator.batch import Batch, Clock, Device
from rocroller.emulator.findings import LANES, Array
from rocroller.emulator.memory import Memory
from rocroller.emulator.ordering import MOST_WAVES, History
from rocroller.emulator.program import Program, load
from rocroller.emulator.scheduler import Scheduler
from rocroller.ir.errors import describe

Size = int | Sequence[int]

_WAVES_PER_BATCH = 256  # enough to hide Python's overhead, and few enough that the live registers stay in cache
_SCRATCH_PER_BATCH = 1 << 26
_RESIDENT_WAVES = 304 * 32  # no chip holds more, so waiting for a later workgroup is a deadlock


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

    `grid` counts workgroups. `args` follow the kernel's metadata, without the hidden ones: NumPy arrays, which are
    updated in place, NumPy scalars (or bytes, for a structure), and None for a null pointer. With `preload=False`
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


def _check_fit(program: Program, dispatch: abi.Dispatch) -> None:
    kernel, lanes, most_lds = program.kernel, math.prod(dispatch.workgroup), TARGETS[program.processor].shared_bytes
    if lanes > kernel.max_workgroup_size:
        cause = f"allows workgroups of {kernel.max_workgroup_size} lanes, not {lanes}"
    elif not 0 <= dispatch.dynamic_lds <= most_lds - kernel.lds_bytes:
        room = most_lds - kernel.lds_bytes
        cause = f"leaves room for {room} bytes of dynamic LDS on {program.processor}, not {dispatch.dynamic_lds}"
    elif math.prod(dispatch.grid) * dispatch.waves_per_group >= MOST_WAVES:
        cause = f"cannot be emulated on a grid as large as {dispatch.grid}"
    else:
        return
    raise ValueError(describe(f"kernel {kernel.name} {cause}"))


class Launch:
    """A kernel with its arguments mapped. It works on copies of the arrays, and a `Blank` may stand for one."""

    def __init__(
        self, code_object: bytes, name: str, grid: Size, workgroup: Size, args: Sequence[Any], lds: int, preload: bool
    ) -> None:
        if not isinstance(code_object, bytes | bytearray | memoryview):
            raise TypeError(describe(f"a code object is bytes, not {type(code_object).__name__}"))
        self.program = program = load(bytes(code_object), name)
        kernel = program.kernel
        self.dispatch = abi.Dispatch(
            _dimensions("grid", grid, 0), _dimensions("workgroup", workgroup, 1), operator.index(lds)
        )
        _check_fit(program, self.dispatch)
        waves = self.dispatch.waves_per_group
        most_waves = min(_WAVES_PER_BATCH, _SCRATCH_PER_BATCH // (LANES * kernel.scratch_bytes or 1))
        self.groups_per_batch = max(most_waves // waves, 1)
        memory, clock = Memory(), Clock(program.describe)
        kernarg = abi.pack_arguments(kernel, self.dispatch, args, memory)
        self.user_sgprs = abi.user_sgprs(kernel, self.dispatch, kernarg, memory, preload)
        self.first_step = program.at(program.entry + (PRELOAD_ENTRY if preload and kernel.preloaded else 0))
        rules = (program.processor != "gfx90a", program.strict, program.retries_atomics, program.observes)
        history = History(waves, waves * self.groups_per_batch, *rules, clock.cite)
        image = memory.add_constant("the code object", program.code_object.image)
        self.device = Device(memory, history, clock, kernel.lds_bytes + lds, kernel.scratch_bytes, image)

    def _start(self, number: int, group_ids: Array) -> Scheduler:
        batch = Batch(self.device, number, group_ids, self.dispatch.waves_per_group)
        abi.start_waves(batch.waves, self.program.kernel, self.dispatch, self.user_sgprs, group_ids)
        return Scheduler(self.program, batch, self.first_step)

    def run(self) -> None:
        """A batch runs to its end unless it waits for another. Then it stays resident while the next ones start."""
        grid, size = self.dispatch.grid, self.groups_per_batch
        total, started = math.prod(grid), 0
        resident: list[Scheduler] = []
        with np.errstate(all="ignore"):
            while resident or started < total:
                if started < total and len(resident) * size * self.dispatch.waves_per_group < _RESIDENT_WAVES:
                    numbers = np.arange(started, min(started + size, total))
                    resident.append(self._start(started // size, np.array(np.unravel_index(numbers, grid, order="F"))))
                    started += size
                elif all(faults := [scheduler.deadlock() for scheduler in resident]) and faults[0]:
                    raise faults[0]
                resident = [scheduler for scheduler in resident if not scheduler.run()]
