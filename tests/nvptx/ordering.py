"""Shared memory under the PTX ISA's memory model. Two accesses that nothing orders are a fault, whichever came first.

An agent is a warp, one of a warp's queues of asynchronous work, or an mbarrier's copies. A clock has two rows, with an
entry for each agent: how many of its steps come before a plain access, and how many before one in the async proxy."""

import itertools
from collections import defaultdict

import numpy as np

_MOST_AGENTS = 768


class Fault(Exception):
    """The ISA leaves the outcome undefined."""


def demand(condition, complaint):
    if not condition:
        raise Fault(complaint)


def new_clock():
    return np.zeros((2, _MOST_AGENTS), np.int32)


class SharedMemory:
    START = 1024  # the driver keeps what is below

    def __init__(self, size):
        self.bytes = np.full(self.START + size, 0xFF, np.uint8)
        self.writers, self.written = np.zeros((2, len(self.bytes)), np.int32)
        self.reads = {}  # by agent, the step of its last read of each byte

    def _check(self, what, is_ordered, is_async):
        if not is_ordered(int(is_async)):
            raise Fault(f"{what}, with {'no proxy fence' if is_ordered(0) else 'nothing that orders them'}")

    def _follow_writes(self, what, at, clock, is_async):
        self._check(what, lambda row: (self.written[at] <= clock[row][self.writers[at]]).all(), is_async)

    def _confine(self, at):
        demand(at.min() >= self.START and at.max() < len(self.bytes), "an access outside shared memory")

    def read(self, at, agent, step, clock, is_async=False):
        self._confine(at)
        self._follow_writes("a read after a write", at, clock, is_async)
        if agent not in self.reads:
            self.reads[agent] = np.zeros_like(self.written)
        self.reads[agent][at] = step
        return self.bytes[at]

    def write(self, at, values, agent, step, clock, is_async=False):
        """Two agents may write the same value in any order."""
        self._confine(at)
        self._follow_writes("a write after a write", at if is_async else at[self.bytes[at] != values], clock, is_async)
        latest = [(reader, steps[at].max()) for reader, steps in self.reads.items()]
        self._check("a write after a read", lambda row: all(clock[row, x] >= last for x, last in latest), is_async)
        self.bytes[at], self.writers[at], self.written[at] = values, agent, step

    def give_up(self, clock):
        is_written = (self.written <= clock[0][self.writers]).all()
        is_read = all(steps.max() <= clock[0, reader] for reader, steps in self.reads.items())
        demand(is_written and is_read, "a workgroup ends while its shared memory is in use")


class Queue:
    """A warp's asynchronous operations of one kind, which it commits and awaits in groups."""

    def __init__(self, agent, is_async):
        self.agent, self.step, self.rows = agent, 1, slice(1 + is_async)

    def wait(self, clock, pending):
        clock[self.rows, self.agent] = max(clock[0, self.agent], self.step - 1 - pending)


class Mbarrier:
    def __init__(self, agent):
        self.agent, self.step, self.count = agent, 1, None

    def open(self, count):
        demand(self.count is None, "an mbarrier is initialised twice")
        self.count = self.missing = count
        self.phase = self.bytes = 0
        self.gathering, self.released = new_clock(), new_clock()

    def advance(self, arrivals=0, nbytes=0):
        self.missing, self.bytes = self.missing - arrivals, self.bytes + nbytes
        demand(self.missing >= 0, "too many arrivals at an mbarrier")
        if not self.missing and not self.bytes:
            self.gathering[:, self.agent] = self.step
            self.released, self.missing = self.gathering.copy(), self.count
            self.phase, self.step = self.phase + 1, self.step + 1


class Barrier:
    def __init__(self, count):
        self.count, self.arrivals, self.gathered = count, itertools.count(), {}

    def arrive(self, clock):
        """Gives what `has_all` and `gathered` take."""
        phase = next(self.arrivals) // self.count
        self.gathered.pop(phase - 2, None)
        self.gathered.setdefault(phase, []).append(clock.copy())
        return phase

    def has_all(self, phase):
        return len(self.gathered[phase]) == self.count


class ClusterBarrier:
    """It does not wait for warps that have exited."""

    def __init__(self, count):
        self.count, self.gathered, self.last_phases = count, defaultdict(list), []

    def has_all(self, phase):
        return len(self.gathered[phase]) + sum(last < phase for last in self.last_phases) == self.count
