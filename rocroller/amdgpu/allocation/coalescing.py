"""Gives both ends of a move one virtual register, wherever the two are never live with different values.

It runs before scheduling, on the source order. The dependence graph then keeps a merged register's uses apart."""

from __future__ import annotations

from typing import Any

from rocroller.amdgpu.virtual import Block, Routine, Word, bind, is_move


def _span(first: int, end: int) -> int:
    return (1 << end) - (1 << first)


def _live_out(blocks: list[Block], exposed: list[set[Word]], defined: list[dict[Word, int]]) -> list[set[Word]]:
    numbers = {block: n for n, block in enumerate(blocks)}
    live_in = [set(words) for words in exposed]
    live_out: list[set[Word]] = [set() for _ in blocks]
    changed = True
    while changed:
        changed = False
        for n in reversed(range(len(blocks))):
            block, words = blocks[n], live_out[n]
            known = len(words)
            if block.falls_through:
                words |= live_in[n + 1]
            if block.target:
                words |= live_in[numbers[block.target]]
            if len(words) > known:
                live_in[n] |= words.difference(defined[n])
                changed = True
    return live_out


def _live_ranges(blocks: list[Block], words: set[Word]) -> dict[Word, int]:
    """For each of the words, a bit for each instruction after which it is live."""
    live = dict.fromkeys(words, 0)
    exposed, defined, bounds = [], [], []
    end = 0
    for block in blocks:
        start, end = end, end + len(block.ops)
        last_read: dict[Word, int] = {}
        last_written: dict[Word, int] = {}
        for at, op in zip(range(end - 1, -1, -1), reversed(block.ops), strict=False):
            if not words.isdisjoint(op.writes):
                for word in words.intersection(op.writes):
                    live[word] |= _span(at, last_read.pop(word, at + 1))
                    last_written.setdefault(word, at)
            if not words.isdisjoint(op.reads):
                for word in words.intersection(op.reads):
                    # A product must not overwrite its factors.
                    is_factor = op.row.matrix is not None and word not in op.reads[-len(op.writes) :]
                    last_read.setdefault(word, at + is_factor)
        for word, at in last_read.items():
            live[word] |= _span(start, at)
        exposed.append(set(last_read))
        defined.append(last_written)
        bounds.append((start, end))
    for (start, end), last_written, out in zip(bounds, defined, _live_out(blocks, exposed, defined), strict=True):
        for word in out:
            live[word] |= _span(last_written.get(word, start), end)
    return live


class _Merger:
    def __init__(self, routine: Routine) -> None:
        self.entry = routine.entry
        words = {word for _, *ends in routine.merges for end in ends for word in end.group or (end,)}
        self.live = _live_ranges(routine.blocks, words)
        self.merged: dict[Word, Word] = {}

    def find(self, word: Word) -> Word:
        while word in self.merged:
            word = self.merged[word]
        return word

    def merge(self, kept: Word, lost: Word) -> None:
        """Lay the smaller group over the larger, if it fits there and no two words that then coincide interfere."""
        outer, inner = kept.group or bind((kept,)), lost.group or bind((lost,))
        if len(inner) > len(outer) or inner in self.entry:
            kept, lost, outer, inner = lost, kept, inner, outer
        offset = kept.index - lost.index
        if outer is inner or inner in self.entry or offset not in range(0, len(outer) - len(inner) + 1, len(inner)):
            return
        pairs, live = list(zip(inner, outer[offset:], strict=False)), self.live
        if not any(live[a] & live[b] for a, b in pairs):
            for a, b in pairs:
                self.merged[a] = b
                live[b] |= live[a]


def _renamed(operand: Any, names: dict[Word, Word]) -> Any:
    if type(operand) is tuple:
        return tuple([names.get(word, word) for word in operand])
    return names.get(operand, operand)


def coalesce(routine: Routine) -> None:
    if not routine.merges:
        return
    merger = _Merger(routine)
    for _, first, second in sorted(routine.merges, key=lambda merge: -merge[0]):
        first, second = merger.find(first), merger.find(second)
        if first is not second:
            merger.merge(first, second)
    names = {word: merger.find(word) for word in merger.merged}
    lost = set(names)
    for block in routine.blocks:
        kept = []
        for op in block.ops:
            if not (lost.isdisjoint(op.reads) and lost.isdisjoint(op.writes)):
                op.operands = [_renamed(operand, names) for operand in op.operands]
                op.reads = [names.get(word, word) for word in op.reads]
                op.writes = [names.get(word, word) for word in op.writes]
                if is_move(op) and op.operands[0] is op.operands[1]:
                    continue
            kept.append(op)
        block.ops = kept
        block.passes_on = [names.get(word, word) for word in block.passes_on]
