"""Some workgroups of a launch, with all the state that their instructions act on."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rocroller.amdgpu.isa.rows import Counter
from rocroller.amdgpu.machine import Instruction
from rocroller.emulator.bus import Bus
from rocroller.emulator.counters import Load, Progress, Queues, advance
from rocroller.emulator.findings import Array
from rocroller.emulator.lds import Lds
from rocroller.emulator.memory import Memory
from rocroller.emulator.ordering import History, Ordering
from rocroller.emulator.storage import PrivateMemory
from rocroller.emulator.waves import Waves


class Clock:
    """A launch's time, which moves at each memory instruction and barrier."""

    def __init__(self, describe: Callable[[Instruction], str]) -> None:
        self.describe = describe
        self.events: list[Instruction] = []
        self.changes = 0  # counts the instructions that may have changed a memory, so that waiting can be told apart
        self.careful = False  # some wave has waited, so a store counts only if it does change something
        self.loads = 0
        self.polls = 0  # the loads that can see another workgroup's stores

    def tick(self, instruction: Instruction) -> int:
        self.events.append(instruction)
        return len(self.events)

    def cite(self, time: int) -> str:
        return f"by {self.describe(self.events[time - 1])}"


class Device(NamedTuple):
    """What the batches of a launch share."""

    memory: Memory
    history: History
    clock: Clock
    lds_bytes: int
    scratch_bytes: int
    image_address: int  # where the code object is loaded


class Batch:
    def __init__(self, device: Device, number: int, group_ids: Array, waves_per_group: int) -> None:
        self.device = device
        self.clock = device.clock
        self.group_ids = group_ids  # over (axis, workgroup)
        self.waves = Waves(group_ids.shape[1], waves_per_group)
        shape = self.waves.shape
        self.queues = Queues()  # of the running waves
        self.progress = Progress()
        self.lds = Lds(device.lds_bytes, shape, self.progress, self.clock.cite)
        self.scratch = PrivateMemory(device.scratch_bytes * shape[1] * shape[2])
        self.scratch_origins = np.arange(shape[1] * shape[2]).reshape(1, *shape[1:]) * device.scratch_bytes
        self.ordering = Ordering(device.history, number, shape[:2], self.progress)
        self.bus = Bus(device.memory, self.ordering)
        self.fragments: dict[object, tuple[list[Array], Array]] = {}  # MFMA operands, as registers and as matrices

    def issue(self, instruction: Instruction, counter: Counter, results: int = 0) -> int:
        """Put a memory instruction in flight, and give its time."""
        time = self.clock.tick(instruction)
        self.queues.issue(counter, time, Load(instruction, results, self.waves.running))
        return time

    def wait(self, counter: Counter, limit: int) -> None:
        time = self.queues.retire(counter, limit)
        done = self.progress.done
        if counter in done and (isinstance(time, np.ndarray) or time):
            done[counter] = advance(done[counter], time, self.waves.running)

    def pass_barrier(self, barrier: Instruction, groups: Array | None) -> None:
        self.progress.pass_barrier(groups, self.clock.tick(barrier))
        self.ordering.pass_barrier(groups)


Execute = Callable[[Batch], None]
