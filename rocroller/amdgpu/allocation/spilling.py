"""Makes room in a register file by keeping some groups elsewhere, and fetching them for each use.

A constant is made again. Scalars go to the lanes of a VGPR. Vectors go to AGPRs, where matrix and memory instructions
use them directly, and when those are full too, to scratch memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from rocroller.amdgpu.allocation.intervals import Intervals, Numbers
from rocroller.amdgpu.allocation.packing import scan
from rocroller.amdgpu.allocation.scratch import scratch_access
from rocroller.amdgpu.isa.constants import is_inline
from rocroller.amdgpu.isa.rows import Unit
from rocroller.amdgpu.targets import WAVE
from rocroller.amdgpu.virtual import (
    MOVES,
    Block,
    Group,
    Op,
    Routine,
    Word,
    is_move,
    make_op,
    new_words,
    refilled,
    words_in,
)

_TRIPS = 8  # that a loop is taken to make
_MARGINS = (2, 4, 8, 16, 32, 48, 64)  # registers left for the fetched values: the next is tried when one is too few


def _takes_agpr(op: Op, position: int) -> bool:
    """Where one bit chooses the file of two operands, only a product's sums are let through."""
    slots = op.row.slots
    if "a" not in slots[position].takes:
        return False
    return op.row.unit is Unit.MATRIX or sum("a" in slot.takes for slot in slots) == 1


class Spill:
    """One attempt to fit a file's words into `limit` registers. It leaves the routine as it is.

    `blocks` is the new code, `numbers` places the words of this file in it and `agprs` those that are now AGPRs."""

    def __init__(self, routine: Routine, file: str, homes: tuple[Numbers, Numbers], constants: dict[Word, int]) -> None:
        self.isa, self.file, self.constants = routine.isa, file, constants
        self.agprs, self.slots = homes
        self.holders = tuple(Word("v") for _ in range(-(-self.slot_count // WAVE))) if file == "s" else ()
        self.away = {*self.agprs, *self.slots, *constants}
        self.blocks = refilled(
            routine.blocks, [[new for op in block.ops for new in self._expand(op)] for block in routine.blocks]
        )

    @property
    def slot_count(self) -> int:
        return max(self.slots.values(), default=-1) + 1

    def _op(self, name: str, *operands: Any) -> Op:
        return make_op(self.isa[name], operands)

    def _fetch(self, temporary: Word, word: Word) -> list[Op]:
        if word in self.constants:
            return [self._op(MOVES[self.file], temporary, self.constants[word])]
        if word in self.agprs:
            return [self._op("v_accvgpr_read_b32", temporary, word)]
        if self.holders:
            holder, lane = divmod(self.slots[word], WAVE)
            return [self._op("v_readlane_b32", temporary, self.holders[holder], lane)]
        return scratch_access(self.isa, "load", temporary, self.slots[word])

    def _keep(self, word: Word, source: Word | int) -> list[Op]:
        if word in self.agprs:
            return [self._op("v_accvgpr_write_b32", word, source)]
        if self.holders:
            holder, lane = divmod(self.slots[word], WAVE)
            return [self._op("v_writelane_b32", self.holders[holder], source, lane)]
        return scratch_access(self.isa, "store", source, self.slots[word])

    def _expand_move(self, destination: Word, source: Word | int) -> list[Op] | None:
        """A move can often be the fetch or the keeping itself."""
        if destination in self.constants:
            return []
        if isinstance(source, Word) and source in self.away:
            stays = destination not in self.away and destination.file == self.file
            return self._fetch(destination, source) if stays else None
        if isinstance(source, Word):
            return self._keep(destination, source) if source.file == self.file else None
        return self._keep(destination, source) if destination in self.agprs and is_inline(source, "b32") else None

    def _direct(self, op: Op) -> set[int]:
        """The operands that can stay in AGPRs."""
        operands = op.operands
        direct = {n for n, x in enumerate(operands) if _takes_agpr(op, n) and words_in(x)[0] in self.agprs}
        if op.row.matrix and type(operands[3]) is tuple and not direct >= {0, 3}:
            direct -= {0, 3}
        return direct

    def _expand(self, op: Op) -> Sequence[Op]:
        if self.away.isdisjoint(op.reads) and self.away.isdisjoint(op.writes):
            return (op,)
        if is_move(op) and (moves := self._expand_move(*op.operands)) is not None:
            return moves
        before, after, operands = [], [], list(op.operands)
        temporaries: dict[Any, Any] = {}
        direct = self._direct(op) if self.agprs else ()
        for n, operand in enumerate(op.operands):
            words = words_in(operand)
            if n in direct or words[0] not in self.away:
                continue
            if operand not in temporaries:
                temporaries[operand] = new_words(self.file, len(words))
                for temporary, word in zip(words_in(temporaries[operand]), words, strict=True):
                    before += self._fetch(temporary, word) if word in op.reads else []
                    after += self._keep(word, temporary) if word in op.writes else []
            operands[n] = temporaries[operand]
        return (*before, make_op(op.row, operands, op.modifiers, op.line), *after)


def _survey(blocks: list[Block], has_agprs: bool) -> tuple[Counter[Word], dict[Word, int]]:
    """What each word would cost in moves, and the value of those that are only ever one constant."""
    costs: Counter[Word] = Counter()
    writers: dict[Word, Op | None] = {}
    for block in blocks:
        weight = _TRIPS**block.loops
        for op in block.ops:
            for word in op.writes:
                writers[word] = None if word in writers else op
            if has_agprs and (op.row.matrix or op.accesses):
                moved = [x for n, x in enumerate(op.operands) if not _takes_agpr(op, n)]
                words = [word for x in moved for word in words_in(x) if type(word) is Word]
            else:
                words = [*op.reads, *op.writes]
            for word in words:
                costs[word] += weight
    constants = {w: op.operands[1] for w, op in writers.items() if op and is_move(op) and not op.reads}
    return costs, constants


def attempts(routine: Routine, intervals: Intervals, file: str, limit: int, agprs: int) -> Iterator[Spill]:
    """Ways to make room, each leaving more of it than the last."""
    costs, constants = _survey(routine.blocks, agprs > 0)
    groups = intervals.of_file(file)

    def worth(group: Group) -> float:
        cost = sum(costs[word] / 4 if word in constants else costs[word] for word in group)
        return (cost + 1) / (len(group) * (intervals.end(group) - intervals.starts[group[0]]))

    for margin in _MARGINS:
        fixed = sum(len(group) for group in groups if not intervals.starts[group[0]])
        left_out = set(scan(groups, intervals, max(limit - margin, fixed), worth)[1])
        made_again = {word: constants[word] for group in left_out if constants.keys() >= set(group) for word in group}
        homeless = [group for group in groups if group in left_out and group[0] not in made_again]
        in_agprs, homeless = scan(homeless, intervals, agprs)
        slots, _ = scan(homeless, intervals, sum(map(len, homeless)) * 2)
        yield Spill(routine, file, (in_agprs, slots), made_again)
