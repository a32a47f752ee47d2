"""Waves competing for the units of one compute unit, cycle by cycle.

A wave issues in order. Each SIMD has a vector unit, a matrix unit and one issue slot each for scalar and for vector
memory instructions, so waves that want different ones go side by side. Of two that want the same, the one with the
higher `s_setprio` goes first, then the older. Pairs of SIMDs share a port to LDS; all four share its banks and the path
to memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from heapq import heappop, heappush

from rocroller.amdgpu import costs
from rocroller.amdgpu.machine import NO_WAIT
from rocroller.amdgpu.targets import SIMDS
from rocroller.amdgpu.timing.chips import CHIPS
from rocroller.amdgpu.timing.lds import Banks, Port
from rocroller.amdgpu.timing.work import Operation, Work

CAUSES = (
    "matrix unit busy",
    "vector unit busy",
    "issue slot taken",
    "LDS queue full",
    "waiting for LDS",
    "memory queue full",
    "waiting for memory",
    "waiting for a scalar load",
    "barrier",
)
_MATRIX, _VECTOR, _SLOT, _LDS_QUEUE, _LDS_WAIT, _MEMORY_QUEUE, _MEMORY_WAIT, _SCALAR_WAIT, _BARRIER = range(len(CAUSES))
WAITS = CAUSES[_LDS_QUEUE:]  # the causes that leave the wave's own SIMD idle
MEMORY_QUEUE = 12  # Gluon: vector memory instructions that may wait for the L1
_FEWEST_MISSES = 1 / 64  # with fewer, vmcnt is the tighter limit


class _Simd:
    """When each of its units is next free."""

    __slots__ = ("matrix", "matrix_busy", "memory_slot", "port", "scalar_slot", "vector", "vector_busy", "waves")

    def __init__(self, port: Port) -> None:
        self.port = port
        self.matrix = self.vector = self.scalar_slot = self.memory_slot = 0
        self.matrix_busy = self.vector_busy = self.waves = 0


class Wave:
    """`starts` has the cycle at which each operation issued, and `causes` what held it up, if anything did."""

    __slots__ = (
        "born",
        "cause",
        "causes",
        "group",
        "lgkm",
        "number",
        "operations",
        "priority",
        "scalar",
        "simd",
        "starts",
        "vm",
    )

    def __init__(self, number: int, operations: list[Operation], group: list[Wave], simd: int, born: int) -> None:
        self.number = number
        self.operations = operations
        self.group = group
        self.simd = simd
        self.born = born
        self.priority = self.cause = 0
        self.starts: list[int] = []
        self.causes: list[int] = []
        # When the latest operations on each counter complete, oldest first, and when the last scalar load does.
        self.vm = deque([0] * (NO_WAIT["vmcnt"] + 1), NO_WAIT["vmcnt"] + 1)
        self.lgkm = deque([0] * (NO_WAIT["lgkmcnt"] + 1), NO_WAIT["lgkmcnt"] + 1)
        self.scalar = 0

    @property
    def has_ended(self) -> bool:
        return len(self.starts) == len(self.operations)


class ComputeUnit:
    """Runs workgroups in order, `resident` at a time.

    Of the sectors that waves ask of the L1, the share `misses` comes from beyond it, and each takes `sector_cycles` of
    that path on average."""

    def __init__(
        self, processor: str, works: Sequence[Work], resident: int, sector_cycles: float, misses: float
    ) -> None:
        self.banks = Banks()
        self.ports = [Port(self.banks, processor) for _ in range(SIMDS // 2)]
        self.simds = [_Simd(self.ports[n % len(self.ports)]) for n in range(SIMDS)]
        self.waves: list[Wave] = []
        self.cycles = self.l1_busy = 0
        self.in_flight_busy = 0.0  # how long the loads' round trips would take with the L1 always full
        self.full_until = 0  # when a workgroup first ends with none to take its place
        self._sector_cycles = sector_cycles
        self._l1_queue = deque([0] * MEMORY_QUEUE, MEMORY_QUEUE)
        self._far_free = 0.0
        # When each sector that is being loaded arrives, oldest first. The L1 can await only so many.
        most_sectors = round(CHIPS[processor].loads_in_flight / costs.SECTOR / max(misses, _FEWEST_MISSES))
        self._in_flight = deque([0] * most_sectors, most_sectors)
        self._waiting = deque(works)
        self._ready: list[tuple[int, int, int]] = []  # a heap of (cycle, -priority, wave)
        self._at_barrier: dict[int, list[Wave]] = {}  # by the first wave of the workgroup
        for _ in range(min(resident, len(works))):
            self._dispatch(0)
        self._run()

    def _dispatch(self, now: int) -> None:
        group: list[Wave] = []
        for operations in self._waiting.popleft().programs:
            simd = min(range(SIMDS), key=lambda n: self.simds[n].waves)
            self.simds[simd].waves += 1
            group.append(Wave(len(self.waves), operations, group, simd, now))
            self.waves.append(group[-1])
            heappush(self._ready, (now, 0, group[-1].number))

    def _run(self) -> None:
        """Each kind's method either issues the operation now and returns 0, or returns when to try again."""
        tries: tuple[Callable[[Wave, _Simd, Operation, int], int], ...] = (
            self._valu,
            self._matrix,
            self._scalar,
            self._scalar_load,
            self._lds,
            self._vector_memory,
            self._wait,
            self._barrier,
            self._priority,
            self._needs_no_unit,
            self._needs_no_unit,
        )
        ready, waves, simds = self._ready, self.waves, self.simds
        while ready:
            now, _, number = heappop(ready)
            wave = waves[number]
            operation = wave.operations[len(wave.starts)]
            later = tries[operation.kind](wave, simds[wave.simd], operation, now)
            if later == 0:
                self._issued(wave, operation, now)
            elif later > 0:
                heappush(ready, (later, -wave.priority, number))

    def _issued(self, wave: Wave, operation: Operation, now: int) -> None:
        wave.starts.append(now)
        wave.causes.append(wave.cause)
        if len(wave.starts) < len(wave.operations):
            heappush(self._ready, (now + operation.issue, -wave.priority, wave.number))
            return
        self._release_barrier(wave.group, now)
        if all(member.has_ended for member in wave.group):
            # A workgroup keeps its place until its stores and its last MFMA are done.
            ends = [max(m.vm[-1], m.lgkm[-1], m.starts[-1] + costs.ISSUE) for m in wave.group]
            self.cycles = max(self.cycles, *ends, *(simd.matrix for simd in self.simds))
            for member in wave.group:
                self.simds[member.simd].waves -= 1
            if self._waiting:
                self._dispatch(max(ends))
            elif not self.full_until:
                self.full_until = max(ends)

    @staticmethod
    def _valu(wave: Wave, simd: _Simd, operation: Operation, now: int) -> int:
        if operation.second and simd.matrix > now:
            wave.cause = _MATRIX
            return simd.matrix
        if simd.vector > now:
            wave.cause = _VECTOR
            return simd.vector
        simd.vector = now + operation.first
        simd.vector_busy += operation.first
        return 0

    def _matrix(self, wave: Wave, simd: _Simd, operation: Operation, now: int) -> int:
        later = self._valu(wave, simd, operation, now)
        if not later:
            simd.matrix = now + operation.second
            simd.matrix_busy += operation.second
        return later

    @staticmethod
    def _scalar(wave: Wave, simd: _Simd, operation: Operation, now: int) -> int:
        if simd.scalar_slot > now:
            wave.cause = _SLOT
            return simd.scalar_slot
        simd.scalar_slot = now + operation.issue
        return 0

    def _scalar_load(self, wave: Wave, simd: _Simd, operation: Operation, now: int) -> int:
        later = self._scalar(wave, simd, operation, now)
        if not later:
            wave.scalar = now + costs.SCALAR_LOAD_LATENCY
        return later

    @staticmethod
    def _lds(wave: Wave, simd: _Simd, operation: Operation, now: int) -> int:
        port = simd.port
        room = port.has_room_at(operation.data_dwords)
        if max(room, port.issue_free) > now:
            wave.cause = _LDS_QUEUE if room > now else _SLOT
            return max(room, port.issue_free)
        wave.lgkm.append(port.accept(now + operation.issue, operation.data_dwords, operation.first, operation.second))
        return 0

    def _vector_memory(self, wave: Wave, simd: _Simd, operation: Operation, now: int) -> int:
        room = max(self._l1_queue[0], wave.vm[1])  # vmcnt cannot count higher
        loaded = 0 if operation.data_dwords else operation.first
        if loaded:
            room = max(room, self._in_flight[loaded - 1])
        if max(room, simd.memory_slot) > now:
            wave.cause = _MEMORY_QUEUE if room > now else _SLOT
            return max(room, simd.memory_slot)
        simd.memory_slot = now + operation.issue
        l1_cycles = max(operation.first, costs.ISSUE)
        self.l1_busy += l1_cycles
        self._l1_queue.append(max(self._l1_queue[-1], now) + l1_cycles)
        self._far_free = max(self._far_free, now) + operation.first * self._sector_cycles
        done = max(self._l1_queue[-1], round(self._far_free)) + costs.VECTOR_MEMORY_LATENCY
        wave.vm.append(max(done, wave.vm[-1]))
        self._in_flight.extend([done] * loaded)
        self.in_flight_busy += loaded / len(self._in_flight) * costs.VECTOR_MEMORY_LATENCY
        if operation.second:
            self.banks.serve(now, operation.second)
        return 0

    @staticmethod
    def _wait(wave: Wave, _: _Simd, operation: Operation, now: int) -> int:
        vmcnt, lgkmcnt = operation.first, operation.second
        until, cause = max(
            (wave.vm[-1 - vmcnt] * (vmcnt < NO_WAIT["vmcnt"]), _MEMORY_WAIT),
            (wave.lgkm[-1 - lgkmcnt] * (lgkmcnt < NO_WAIT["lgkmcnt"]), _LDS_WAIT),
            (wave.scalar * (lgkmcnt == 0), _SCALAR_WAIT),
        )
        if until <= now:
            return 0
        wave.cause = cause
        return until

    def _barrier(self, wave: Wave, _: _Simd, __: Operation, now: int) -> int:
        """The wave leaves the heap, and is issued when the last one comes."""
        wave.cause = _BARRIER
        self._at_barrier.setdefault(wave.group[0].number, []).append(wave)
        self._release_barrier(wave.group, now)
        return -1

    def _release_barrier(self, group: list[Wave], now: int) -> None:
        arrived = self._at_barrier.get(group[0].number)
        if arrived and len(arrived) == sum(not wave.has_ended for wave in group):
            for wave in self._at_barrier.pop(group[0].number):
                self._issued(wave, wave.operations[len(wave.starts)], now)

    @staticmethod
    def _priority(wave: Wave, _: _Simd, operation: Operation, __: int) -> int:
        wave.priority = operation.first
        return 0

    @staticmethod
    def _needs_no_unit(*_: object) -> int:
        return 0
