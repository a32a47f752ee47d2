"""Numbers the groups of one register file. Sets of registers, and of instructions, are the bits of an integer."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from heapq import heappop, heappush

from rocroller.amdgpu.allocation.intervals import Intervals, Numbers
from rocroller.amdgpu.virtual import Group


@cache
def _multiples(step: int, limit: int) -> int:
    return sum(1 << n for n in range(0, limit, step))


def _alignment(group: Group) -> int:
    return min(len(group), 4 if group[0].file == "s" else 2)


def _fit(free: int, group: Group, limit: int) -> int:
    """The lowest place for a group, or -1. A single word avoids breaking up a pair."""
    size = len(group)
    if size == 1:
        pairs = free & free >> 1 & _multiples(2, limit)
        places = free & ~(pairs | pairs << 1) or free
    else:
        places, run = free, 1
        while run < size:
            step = min(run, size - run)
            places &= places >> step
            run += step
        places &= _multiples(_alignment(group), limit)
    return (places & -places).bit_length() - 1


def scan(
    groups: list[Group], intervals: Intervals, limit: int, worth: Callable[[Group], float] | None = None
) -> tuple[Numbers, list[Group]]:
    """Linear scan into `limit` registers. Gives the numbers, and the groups that were left out to make room: those of
    the least worth or, with no measure of that, those that came too late."""
    starts, ends = intervals.starts, intervals.ends
    numbers: Numbers = {}
    left_out: list[Group] = []
    residents: list[tuple[float, int, Group]] = []
    released = [0] * intervals.length
    free, now = (1 << limit) - 1, 0
    for order, group in enumerate(groups):
        start = starts[group[0]]
        while now < start:
            now += 1
            free |= released[now]
        base = _fit(free, group, limit) if start else 0
        if worth and start:
            heappush(residents, (worth(group), -order, group))
            while base < 0 and (victim := heappop(residents)[2]) is not group:
                held = [word for word in victim if ends[word] > now]
                for word in held:
                    free |= 1 << numbers[word]
                    released[ends[word]] ^= 1 << numbers[word]
                if held:
                    left_out.append(victim)
                    base = _fit(free, group, limit)
        if base < 0:
            left_out.append(group)
            continue
        for word in group:
            numbers[word] = base
            free ^= 1 << base
            released[ends[word]] |= 1 << base
            base += 1
    return numbers, left_out


def pack_tightly(groups: list[Group], intervals: Intervals, limit: int) -> Numbers | None:
    """Slower than a scan, but it leaves hardly a gap: the groups that take the most room choose first."""
    starts, ends = intervals.starts, intervals.ends
    numbers: Numbers = {}
    taken = [0] * limit

    def precedence(group: Group) -> tuple[bool, int]:
        start = starts[group[0]]
        return start > 0, len(group) ** 2 * (start - intervals.end(group))

    for group in sorted(groups, key=precedence):
        spans = [(1 << ends[word]) - (1 << starts[word]) for word in group]
        first = spans[0]
        for base in range(0, limit - len(group) + 1, _alignment(group)):
            if not taken[base] & first and not any(taken[n] & span for n, span in enumerate(spans, base)):
                break
        else:
            return None
        for n, word in enumerate(group):
            numbers[word] = base + n
            taken[base + n] |= spans[n]
    return numbers
