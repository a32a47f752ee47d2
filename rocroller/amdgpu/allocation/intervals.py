"""When registers are needed, with the instructions numbered in address order."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from rocroller.amdgpu.isa.rows import Unit
from rocroller.amdgpu.virtual import Block, Group, Word

# For how many more instructions a unit's sources are left alone. A product may not overlap its sources in part, and
# overwriting those of a memory instruction at once would cost wait states.
_GRACE = [{Unit.MATRIX: 1, Unit.VMEM: 3, Unit.SMEM: 2}.get(unit, 0) for unit in Unit]


class Intervals:
    """A group takes its registers at `starts[word]`, where its first word is written. Each word gives its own back at
    `ends[word]`, whose instruction may already write it. `groups` are in the order in which they start."""

    def __init__(self, blocks: list[Block], entry: tuple[Group, ...]) -> None:
        groups = list(entry)
        starts = {word: 0 for group in entry for word in group}
        ends = dict.fromkeys(starts, 1)
        firsts: dict[Block, int] = {}
        loads: list[tuple[int, Sequence[Word]]] = []
        at = 1  # place 0 is the hardware's
        for block in blocks:
            firsts[block] = at
            for op in block.ops:
                until = at + _GRACE[op.row.unit]
                for word in op.reads:
                    ends[word] = until
                for word in op.writes:
                    if word not in starts:
                        group = word.group or (word,)
                        groups.append(group)
                        for member in group:
                            starts[member], ends[member] = at, at + 1
                    ends[word] = at + 1
                if op.row.unit is Unit.VMEM and len(op.writes) > 1:
                    loads.append((at, op.writes))
                at += 1
            if block.target in firsts:
                head = firsts[block.target]
                ends.update({word: at for word, end in ends.items() if head <= end < at and starts[word] < head})
        for start, words in loads:  # to reuse a word that nothing reads, an instruction would have to wait for the load
            arrived = min((ends[word] for word in words if ends[word] > start + 1), default=start + 1)
            ends.update({word: arrived for word in words if ends[word] == start + 1})
        self.groups, self.starts, self.ends, self.firsts = groups, starts, ends, firsts
        self.length = at + max(_GRACE) + 1

    def pressure(self, file: str, whole: bool = False) -> list[int]:
        """How many registers of a file are taken after each instruction. With `whole`, a group that an instruction
        made gives none back until it gives all, because what a part of it leaves may suit no other."""
        changes, starts, ends = [0] * self.length, self.starts, self.ends
        for group in self.groups:
            if (first := group[0]).file == file:
                changes[start := starts[first]] += len(group)
                if whole and start and len(group) > 1:
                    changes[self.end(group)] -= len(group)
                else:
                    for word in group:
                        changes[ends[word]] -= 1
        return list(accumulate(changes))

    def of_file(self, file: str) -> list[Group]:
        return [group for group in self.groups if group[0].file == file]

    def end(self, group: Group) -> int:
        return max(map(self.ends.__getitem__, group))


Numbers = dict[Word, int]  # each word's register within its file
