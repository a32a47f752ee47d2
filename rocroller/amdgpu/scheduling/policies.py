"""The schedulers. Each orders the steps of a dependence graph, and none changes what the block computes."""

from __future__ import annotations

from bisect import insort
from collections.abc import Callable, Container, Sequence
from heapq import heappop, heappush
from itertools import accumulate
from random import Random

from rocroller.amdgpu.costs import VECTOR_MEMORY_LATENCY
from rocroller.amdgpu.scheduling.graph import EXCLUSIVE, MATRIX, PIPES, SCALAR, VALU, Graph
from rocroller.amdgpu.scheduling.room import Room

_NEVER = 1 << 60
_HORIZON = 400  # cycles: a step that is due later than this must leave...
_RESERVE = 16  # ...these vector registers to more urgent ones
_PATIENCE = VECTOR_MEMORY_LATENCY // 2
_VECTOR_PIPES = (VALU, EXCLUSIVE)
_CHOICES = 64  # the earliest ready steps, among which the simpler schedulers choose
_EFFORT = 1 << 16  # choices times steps: weighing one choice takes longer in a longer block


def _counted_back(graph: Graph, order: Sequence[int], in_turn: Container[int]) -> list[int]:
    """When each step must issue, before the block's end, if some pipes serve their steps in an order."""
    timings, successors = graph.timings, graph.successors
    deadlines, following = [0] * len(timings), [0] * len(PIPES)
    for step in graph.loads:
        deadlines[step] = -timings[step].latency
    for step in reversed(order):
        pipe, issue, busy, _, _, _ = timings[step]
        deadline = deadlines[step]
        if busy or pipe in in_turn:
            deadline = following[pipe] = min(following[pipe] - (busy or issue), deadline)
        for later, cycles in successors[step]:
            if deadlines[later] - cycles < deadline:
                deadline = deadlines[later] - cycles
        deadlines[step] = deadline
        if busy:
            following[pipe] = deadline
    return deadlines


def _deadlines(graph: Graph) -> list[int]:
    """Arithmetic keeps its source order, unless there are products: then it goes in the order in which they need it."""
    order: Sequence[int] = range(len(graph.timings))
    if any(timing[0] == MATRIX for timing in graph.timings):
        order = sorted(order, key=_counted_back(graph, order, ()).__getitem__)
    deadlines = _counted_back(graph, order, (VALU, EXCLUSIVE, SCALAR))
    earliest = min(deadlines)
    for step in graph.scalar_loads:  # they all go first, since a wait for one is a wait for all
        deadlines[step] = earliest
    return deadlines


def by_priority(graph: Graph, room: Room, random: Random) -> list[int]:
    """Plays the block cycle by cycle. A matrix instruction issues as soon as it can. In the gap before the next goes
    whatever fits there, the most urgent first; what fits in no gap goes at the start of one."""
    timings, successors, waits_for, done = graph.timings, graph.successors, graph.waits_for, room.done
    count, deadlines = len(timings), _deadlines(graph)
    due = list(accumulate(reversed(deadlines), min))[::-1]  # the earliest from each step on
    ready_at, free_at = [0] * count, [0] * len(PIPES)
    coming = [(0, step) for step in range(count) if not waits_for[step]]
    ready: list[list[tuple[int, int]]] = [[] for _ in PIPES]
    order: list[int] = []
    now = gap_starts = 0
    while len(order) < count:
        while coming and coming[0][0] <= now:
            step = heappop(coming)[1]
            pipe = timings[step][0]
            heappush(ready[pipe], (-_NEVER if pipe in _VECTOR_PIPES and room.frees(step) else deadlines[step], step))
        best, later, gap_ends = None, coming[0][0] if coming else _NEVER, _NEVER
        urgent = due[room.first] + _HORIZON
        for pipe, queue in enumerate(ready):
            while queue and done[queue[0][1]]:
                heappop(queue)
            if not queue or (best and best < queue[0]):
                continue
            deadline, step = queue[0]
            _, issue, _, _, backlog, _ = timings[step]
            if (start := free_at[pipe] - backlog) > now:
                if start < later:
                    later = start
                if pipe == MATRIX and now > gap_starts:
                    gap_ends = start
            elif deadline > urgent and pipe == VALU and step in graph.awaiting and now < ready_at[step] + _PATIENCE:
                continue  # the load may be late, and a wait would hold up all that follows
            elif now + issue <= gap_ends and room.allows(step, _RESERVE if deadline > urgent else 0):
                best = queue[0]
                if pipe == MATRIX:
                    break
        step = best[1] if best else room.first
        pipe, issue, busy, _, backlog, vector = timings[step]
        if not best and (start := max(ready_at[step], free_at[pipe] - backlog)) > now:
            now = min(start, later)
            continue
        if not best and now + issue > gap_ends:
            now = later
            continue
        order.append(step)
        for other in room.take(step):
            if not waits_for[other] and timings[other][0] in _VECTOR_PIPES and room.frees(other):
                heappush(coming, (ready_at[other], other))
        start = max(free_at[pipe], now)
        for successor, cycles in successors[step]:
            if cycles and start + cycles > ready_at[successor]:
                ready_at[successor] = start + cycles
            waits_for[successor] -= 1
            if not waits_for[successor]:
                heappush(coming, (ready_at[successor], successor))
        free_at[pipe] = start + busy
        if vector:
            free_at[VALU] = now + vector
        gap_starts = -1
        if pipe == MATRIX:
            gap_starts, free_at[EXCLUSIVE] = now + vector, start + busy
        now += issue
    return order


# Given the steps that may go next, in source order, the cycles that each would wait, and the last step's pipe.
_Choice = Callable[[Graph, list[int], list[int], int, Random], int]


def _choosing(choose: _Choice) -> Callable[[Graph, Room, Random], list[int]]:
    def schedule(graph: Graph, room: Room, random: Random) -> list[int]:
        timings, waits_for = graph.timings, graph.waits_for
        ready = [step for step, count in enumerate(waits_for) if not count]
        ready_at, free_at = [0] * len(timings), [0] * len(PIPES)
        order, now, pipe = [], 0, SCALAR
        choices = min(_CHOICES, 2 + _EFFORT // len(timings))
        while ready:
            steps = [step for step in ready[:choices] if room.allows(step)]
            stalls = [max(ready_at[step], free_at[timings[step].pipe], now) - now for step in steps]
            chosen = choose(graph, steps, stalls, pipe, random)
            step, now = steps[chosen], now + stalls[chosen]
            order.append(step)
            room.take(step)
            ready.remove(step)
            for successor, cycles in graph.successors[step]:
                ready_at[successor] = max(ready_at[successor], now + cycles)
                waits_for[successor] -= 1
                if not waits_for[successor]:
                    insort(ready, successor)
            pipe, issue, busy = timings[step][:3]
            free_at[pipe], now = now + busy, now + issue
        return order

    return schedule


@_choosing
def round_robin(graph: Graph, steps: list[int], stalls: list[int], pipe: int, random: Random) -> int:
    """One step for each pipe in turn."""
    return min(range(len(steps)), key=lambda n: (graph.timings[steps[n]].pipe - pipe - 1) % len(PIPES))


@_choosing
def cooperative(graph: Graph, steps: list[int], stalls: list[int], pipe: int, random: Random) -> int:
    """Stay with one pipe until it would have to wait, then move to the one that waits least."""
    return min(range(len(steps)), key=lambda n: (stalls[n], (graph.timings[steps[n]].pipe - pipe) % len(PIPES)))


@_choosing
def at_random(graph: Graph, steps: list[int], stalls: list[int], pipe: int, random: Random) -> int:
    """A test of the graph: with a dependence missing, some seed gives other results."""
    return random.randrange(len(steps))
