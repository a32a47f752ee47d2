"""Machine code before allocation: instructions on virtual registers, in basic blocks.

A virtual register is one 32-bit `Word`, and a wider operand is a tuple of them. So building a vector, taking it apart
and reinterpreting it cost nothing. Words that an instruction needs side by side belong to one group, which is
allocated as a whole. Most words are written once; those that cross a loop or a branch are written several times."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rocroller.amdgpu.isa.rows import Row, Unit
from rocroller.amdgpu.machine import NO_MODIFIERS, Instruction, Label
from rocroller.ir.errors import Line

# A Word, a constant word (an unsigned int), or a tuple of either, from the low end. A bool is a mask of two words.
type Value = Any
type Group = tuple[Word, ...]
# What keeps instructions in order besides their registers: memories, each with whether the instruction writes it.
type Accesses = tuple[tuple[Hashable, bool], ...]

ONES = 0xFFFFFFFF
ESSENTIAL: Accesses = ((None, False),)  # ordered against nothing, but never removed


class Word:
    """`file` is "s", "v" or "a". `depth` counts the regions around its definition. It is `group[index]`."""

    __slots__ = ("depth", "file", "group", "index")

    def __init__(self, file: str, depth: int = 0) -> None:
        self.file = file
        self.depth = depth
        self.group: Group | None = None
        self.index = 0

    def __repr__(self) -> str:
        return f"%{self.file}{id(self) >> 4 & 0xFFFF:04x}"


def bind(words: Group) -> Group:
    """Make the words one group. Within it, an operand of n words starts at a multiple of n."""
    for index, word in enumerate(words):
        word.group, word.index = words, index
    return words


def new_words(file: str, count: int, depth: int = 0) -> Value:
    return Word(file, depth) if count == 1 else bind(tuple([Word(file, depth) for _ in range(count)]))


def words_in(value: Value) -> tuple[Any, ...]:
    return value if type(value) is tuple else (value,)


def is_scalar(value: Value) -> bool:
    """Whether scalar instructions can read it."""
    if type(value) is tuple:
        return all(type(word) is int or word.file == "s" for word in value)
    return type(value) is int or value.file == "s"


class Op(Instruction):
    """An instruction with the words that it reads and writes.

    A `glued` one must directly follow the one before, because SCC, VCC or EXEC passes between them. Those registers
    are never live outside such a sequence."""

    __slots__ = ("accesses", "glued", "reads", "writes")

    def __init__(
        self,
        row: Row,
        operands: Sequence[Any],
        reads: Sequence[Word],
        writes: Sequence[Word],
        modifiers: Mapping[str, int],
        line: Line | None,
        accesses: Accesses = (),
    ) -> None:
        self.row = row
        self.operands = operands
        self.reads = reads
        self.writes = writes
        self.modifiers = modifiers
        self.line = line
        self.accesses = accesses
        self.glued = False


def _words_at(operands: Sequence[Any], positions: tuple[int, ...]) -> list[Word]:
    words: list[Word] = []
    for position in positions:
        operand = operands[position]
        if type(operand) is Word:
            words.append(operand)
        elif type(operand) is tuple:
            words += operand
    return words


def make_op(
    row: Row,
    operands: Sequence[Any],
    modifiers: Mapping[str, int] = NO_MODIFIERS,
    line: Line | None = None,
    accesses: Accesses = (),
) -> Op:
    return Op(row, operands, _words_at(operands, row.reads), _words_at(operands, row.writes), modifiers, line, accesses)


MOVES = {"s": "s_mov_b32", "v": "v_mov_b32"}


def is_move(op: Instruction) -> bool:
    return op.row.name in ("s_mov_b32", "v_mov_b32") and not op.modifiers


class Block:
    """Straight code inside `loops` loops. Its last instruction may branch to `target`."""

    __slots__ = ("falls_through", "label", "loops", "ops", "passes_on", "target")

    def __init__(self, loops: int) -> None:
        self.label = Label()
        self.loops = loops
        self.ops: list[Op] = []
        self.target: Block | None = None
        self.falls_through = True
        self.passes_on: Sequence[Word] = ()  # to the next trip, where it ends a loop

    def free_part(self) -> int:
        """How many instructions come before those that end the block."""
        ops, count = self.ops, len(self.ops)
        if ops and (ops[-1].row.unit is Unit.BRANCH or "end" in ops[-1].row.traits):
            count -= 1
            while ops[count].glued:
                count -= 1
        return count


def refilled(blocks: list[Block], contents: list[list[Op]]) -> list[Block]:
    """Copies of the blocks, with other instructions."""
    copies = {block: Block(block.loops) for block in blocks}
    for (block, copy), ops in zip(copies.items(), contents, strict=True):
        copy.label, copy.falls_through, copy.ops = block.label, block.falls_through, ops
        copy.target = copies[block.target] if block.target else None
    return list(copies.values())


@dataclass(slots=True)
class Routine:
    """A kernel's blocks in address order, where a loop is a run of blocks whose last branches to the first."""

    isa: Mapping[str, Row]
    blocks: list[Block]
    entry: tuple[Group, ...]  # what the hardware fills: each starts at register 0 of its file
    merges: list[tuple[int, Word, Word]]  # words that had better share a register, after how much that matters

    def remove_unused(self) -> None:
        """Drop instructions whose results nothing reads."""
        needed: set[Word] = set()
        for block in reversed(self.blocks):
            needed.update(block.passes_on)
            kept, follower_kept = [], False
            for op in reversed(block.ops):
                if follower_kept or op.accesses or not needed.isdisjoint(op.writes):
                    kept.append(op)
                    needed.update(op.reads)
                    follower_kept = op.glued
            kept.reverse()
            block.ops = kept
