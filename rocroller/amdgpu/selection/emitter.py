"""Appends instructions on virtual registers, moving their sources to wherever the encodings need them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from rocroller.amdgpu.isa import table
from rocroller.amdgpu.isa.constants import inline_codes
from rocroller.amdgpu.isa.rows import Encoding, Row, Slot
from rocroller.amdgpu.machine import NO_MODIFIERS
from rocroller.amdgpu.virtual import (
    MOVES,
    Accesses,
    Block,
    Group,
    Op,
    Value,
    Word,
    bind,
    is_scalar,
    make_op,
    new_words,
    words_in,
)
from rocroller.ir.errors import Line


class _Form(NamedTuple):
    """A row as selection sees it."""

    row: Row
    file: str  # of the first result
    dwords: int
    sources: tuple[tuple[int, Slot], ...]  # numbered, a mask first because nothing else can take its place on the bus
    takes_literal: bool


@cache
def _form(processor: str, name: str) -> _Form:
    row = table(processor)[name]
    sources = sorted(enumerate(row.slots[len(row.writes) :]), key=lambda source: source[1].type != "mask")
    if name.startswith("v_cvt_pk_"):  # LLVM gives them scalars too, but the guides allow only VGPRs
        sources = [(n, slot._replace(takes="v")) for n, slot in sources]
    short = row.encoding in (Encoding.VOP1, Encoding.VOP2) and all(slot.type != "mask" for slot in row.slots)
    return _Form(row, row.slots[0].takes[0], row.slots[0].dwords, tuple(sources), short)


def _inline(value: Value, slot: Slot) -> int | None:
    """The constant that stands for a value in the slot without taking a register or a literal, if any does."""
    if type(value) is tuple and type(value[0]) is int and type(value[1]) is int:
        value = value[0] | value[1] << 32
    return value if type(value) is int and "c" in slot.takes and value in inline_codes(slot.type) else None


def in_vgpr(value: Value) -> bool:
    return type(value) is Word and value.file == "v"


class Scope:
    """A region that is being selected: the block that it has reached, and what `Emitter.once` has made in it."""

    __slots__ = ("block", "made")

    def __init__(self, block: Block) -> None:
        self.block = block
        self.made: dict[Hashable, Value] = {}


class Emitter:
    """Appends to the open block of `scopes[depth]`. An enclosing scope's block stays open until the loop or branch that
    follows it is complete, so that what does not change within them can still be put before them."""

    def __init__(self, processor: str, entry: tuple[Group, ...]) -> None:
        self.processor = processor
        self.entry = entry
        self.isa = table(processor)
        self.blocks = [Block(0)]
        self.scopes = [Scope(self.blocks[0])]
        self.depth = 0
        self.code = self.blocks[0].ops
        self.line: Line | None = None
        self.merges: list[tuple[int, Word, Word]] = []

    def switch(self, depth: int) -> None:
        self.depth, self.code = depth, self.scopes[depth].block.ops

    def once(self, make: Callable[..., Value], *arguments: Any) -> Value:
        """`make(self, *arguments)`, computed a single time in the outermost scope where the arguments are known."""
        depth = 0
        for argument in arguments:
            for word in argument if type(argument) is tuple else (argument,):
                if type(word) is Word and word.depth > depth:
                    depth = word.depth
        made, key = self.scopes[depth].made, (make, arguments)
        if key not in made:
            inner = self.depth
            self.switch(depth)
            made[key] = make(self, *arguments)
            self.switch(inner)
        return made[key]

    # Instructions.

    def emit(
        self, name: str, operands: Sequence[Any], modifiers: Mapping[str, int] = NO_MODIFIERS, accesses: Accesses = ()
    ) -> Op:
        """An instruction whose operands are all in place."""
        op = make_op(self.isa[name], operands, modifiers, self.line, accesses)
        self.code.append(op)
        return op

    def glue(self, first: int) -> None:
        """Keep together the instructions from this place in `code` on."""
        for op in self.code[first + 1 :]:
            op.glued = True

    def new(self, file: str, count: int = 1) -> Value:
        return new_words(file, count, self.depth)

    def valu(self, name: str, *sources: Value, **modifiers: int) -> Value:
        """The result of a vector instruction on any values."""
        form = _form(self.processor, name)
        for source in sources:
            if type(source) is not Word or source.file != "v":
                break
        else:
            if form.dwords == 1:
                result = Word(form.file, self.depth)
                self.code.append(Op(form.row, (result, *sources), sources, (result,), modifiers, self.line))
                return result
        operands = self._vector_sources(form, sources, modifiers)
        result = new_words(form.file, form.dwords, self.depth)
        self.code.append(make_op(form.row, (result, *operands), modifiers, self.line))
        return result

    def valu_with_mask(self, name: str, *sources: Value) -> tuple[Value, Value]:
        """The two results of a vector instruction that also gives a carry or a condition."""
        form = _form(self.processor, name)
        operands = self._vector_sources(form, sources, NO_MODIFIERS)
        results = self.new("v", form.dwords), self.new("s", 2)
        self.emit(name, (*results, *operands))
        return results

    def _vector_sources(self, form: _Form, values: Sequence[Value], modifiers: Mapping[str, int]) -> list[Value]:
        """Only one scalar register or literal fits on the constant bus. The short encodings take it first."""
        sources = list(values)
        short = form.takes_literal and not modifiers
        if short and len(sources) == 2 and not in_vgpr(sources[1]):
            short = "commutes" in form.row.traits and in_vgpr(sources[0])
            if short:
                sources.reverse()
        on_bus = None
        for n, slot in form.sources:
            source = sources[n]
            if type(source) is Word and source.file == "v":
                continue
            if slot.type != "mask" and (constant := _inline(source, slot)) is not None:
                sources[n] = constant
            elif "s" in slot.takes and on_bus in (None, source) and is_scalar(source):
                on_bus = source
                if not (short and type(source) is int):
                    sources[n] = self.held("s", source)
            else:
                sources[n] = self.held("v", source)
        return sources

    def salu(self, name: str, *sources: Value) -> Value:
        """The result, if it has one, of a scalar instruction on scalar values."""
        form = _form(self.processor, name)
        operands, literal = list(sources), None
        for n, slot in form.sources:
            source = operands[n]
            if type(source) is Word:
                continue
            if (constant := _inline(source, slot)) is not None:
                operands[n] = constant
            elif type(source) is int and literal in (None, source):
                literal = source
            else:
                operands[n] = self.held("s", source)
        result = new_words("s", form.dwords, self.depth) if form.row.writes else None
        self.code.append(make_op(form.row, (result, *operands) if result else operands, NO_MODIFIERS, self.line))
        return result

    # Moving values.

    def move(self, destination: Word, source: Value) -> None:
        """A value that moves to a scalar register must be the same in all lanes."""
        name = "v_readfirstlane_b32" if destination.file == "s" and in_vgpr(source) else MOVES[destination.file]
        reads = (source,) if type(source) is Word else ()
        self.code.append(Op(self.isa[name], (destination, source), reads, (destination,), NO_MODIFIERS, self.line))

    def assign(self, destination: Word, source: Value, urgency: int = 0) -> None:
        """A move that vanishes if both can have one register."""
        if destination is not source:
            self.move(destination, source)
            if type(source) is Word and source.file == destination.file:
                self.merges.append((urgency, destination, source))

    def copy(self, file: str, value: Value) -> Value:
        """The value in new registers, which an instruction may overwrite."""
        words = words_in(value)
        result = self.new(file, len(words))
        for destination, source in zip(words_in(result), words, strict=True):
            self.assign(destination, source)
        return result

    def held(self, file: str, value: Value) -> Value:
        """The value in adjacent, aligned registers of a file."""
        if type(value) is not tuple:
            return value if type(value) is Word and value.file == file else self.once(Emitter._moved, file, value)
        first, count = value[0], len(value)
        group = first.group if type(first) is Word and first.file == file else None
        if group and first.index % count == 0 and group[first.index : first.index + count] == value:
            return value
        return self.once(Emitter._gathered, file, value)

    def can_hold(self, pair: tuple[Value, Value]) -> bool:
        """Whether two words can be one vector operand without any copy."""
        low, high = pair
        if not (in_vgpr(low) and in_vgpr(high)) or low is high:
            return False
        if low.group:
            return low.group is high.group and (low.index % 2, high.index) == (0, low.index + 1)
        return not high.group and low.depth == high.depth == self.depth

    def _moved(self, file: str, source: Value) -> Word:
        word = Word(file, self.depth)
        self.move(word, source)
        return word

    def _gathered(self, file: str, value: tuple[Any, ...]) -> Group:
        """Words that are free to go anywhere, alone or with their whole group, join the new one. Others are copied."""
        words: list[Word] = []
        while len(words) < len(value):
            at = len(words)
            word = value[at]
            if type(word) is Word and word.file == file and word.depth == self.depth and word not in words:
                group = word.group or (word,)
                if at % len(group) == 0 and value[at : at + len(group)] == group and group not in self.entry:
                    words += group
                    continue
            words.append(self._moved(file, word))
        return bind(tuple(words))
