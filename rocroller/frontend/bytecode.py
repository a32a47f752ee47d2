"""What a function's bytecode says of the Python values that it reads. Its source is never needed."""

from __future__ import annotations

import dis
import functools
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

_LOCAL_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT")
_GROWS = frozenset({"append", "extend", "add", "appendleft"})  # methods that tell nothing of what they are called on
_NO_NEXT = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_JUMPS = frozenset({*dis.hasjrel, *dis.hasjabs})


class Key(NamedTuple):
    """A step of a path that is a subscript. A plain string is an attribute."""

    value: Any


# The steps that are taken from a value, each with those that follow it. WHOLE is there if the value itself is used.
type Paths = dict[Any, Paths]
WHOLE = None


class Reads(NamedTuple):
    globals: Paths
    cells: Paths
    names: frozenset[str]  # all that may name an attribute
    modules: frozenset[str]  # those that it imports


@functools.lru_cache(maxsize=4096)
def _instructions(code: CodeType) -> tuple[dis.Instruction, ...]:
    return tuple(dis.get_instructions(code))


def _is_subscript(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_SUBSCR" or (instruction.opname, instruction.argrepr) == ("BINARY_OP", "[]")


def _steps(instructions: list[dis.Instruction], at: int) -> Iterator[Any]:
    """The attributes and constant subscripts that follow a load."""
    while at + 1 < len(instructions) and not (instruction := instructions[at]).is_jump_target:
        following = instructions[at + 1]
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            yield instruction.argval
            at += 1
        elif instruction.opname in _CONSTANT_LOADS and _is_subscript(following) and not following.is_jump_target:
            if isinstance(instruction.argval, slice):
                return
            yield Key(instruction.argval)
            at += 2
        else:
            return


def _merge(into: Paths, paths: Paths) -> None:
    for step, following in paths.items():
        _merge(into.setdefault(step, {}), following)


@functools.lru_cache(maxsize=4096)
def reads_of(code: CodeType) -> Reads:
    """Those of a function, and of the functions that are defined in it."""
    globals_: Paths = {}
    cells: Paths = {}
    names, modules = {value for value in code.co_consts if type(value) is str}, set()
    instructions = [each for each in _instructions(code) if each.opname != "EXTENDED_ARG" or each.is_jump_target]
    for at, instruction in enumerate(instructions):
        name = instruction.argval
        if instruction.opname in _ATTRIBUTE_LOADS:
            names.add(name)
        elif instruction.opname == "IMPORT_NAME":
            modules.add(name)
        elif instruction.opname in _GLOBAL_LOADS or (
            instruction.opname in _LOCAL_LOADS[1:] and name in code.co_freevars
        ):
            paths = (globals_ if instruction.opname in _GLOBAL_LOADS else cells).setdefault(name, {})
            for step in _steps(instructions, at + 1):
                paths = paths.setdefault(step, {})
            paths[WHOLE] = {}
    for inner in (reads_of(value) for value in code.co_consts if isinstance(value, CodeType)):
        _merge(globals_, inner.globals)
        _merge(cells, {name: paths for name, paths in inner.cells.items() if name in code.co_freevars})
        names |= inner.names
        modules |= inner.modules
    return Reads(globals_, cells, frozenset(names), frozenset(modules))


def only_grows(paths: Paths) -> bool:
    """Whether all that is done with a container is to add to it."""
    return paths.keys() <= _GROWS


def is_iterating(code: CodeType, offset: int) -> bool:
    """Whether a frame that has stopped here is fetching the next item of a `for` statement, or of `yield from`."""
    running = [each for each in _instructions(code) if each.offset <= offset][-1]
    return running.opname in ("FOR_ITER", "SEND", "YIELD_VALUE", "RESUME")


def _accesses(instruction: dis.Instruction, name: str) -> Iterator[bool]:
    """For each time that the instruction touches a variable, in order, whether it reads it."""
    opname, value = instruction.opname, instruction.argval
    if isinstance(value, tuple) and "_FAST" in opname:  # two instructions in one
        kinds = [word for word in opname.split("_") if word in ("LOAD", "STORE")]
        yield from (kind == "LOAD" for kind, each in zip(kinds, value, strict=True) if each == name)
    elif type(value) is str and value == name and opname != "LOAD_FAST_AND_CLEAR":
        if opname.startswith((*_LOCAL_LOADS, *_GLOBAL_LOADS, "LOAD_CLOSURE")):
            yield True
        elif opname in ("STORE_FAST", "STORE_DEREF", "STORE_GLOBAL", "STORE_NAME"):
            yield False


def next_reader(code: CodeType, offset: int, name: str, ignores_growth: bool = False) -> int | None:
    """The line of an instruction that may read a variable's present value, after the one at this offset."""
    instructions = _instructions(code)
    places = {each.offset: place for place, each in enumerate(instructions)}
    pending, seen = [max(place for at, place in places.items() if at <= offset)], set()
    while pending:
        if (place := pending.pop()) in seen or place >= len(instructions):
            continue
        seen.add(place)
        instruction = instructions[place]
        reads = next(_accesses(instruction, name), None)
        if reads and ignores_growth and instructions[place + 1].opname in _ATTRIBUTE_LOADS:
            reads = instructions[place + 1].argval not in _GROWS or None
        if reads and ignores_growth and instruction.opname == "LOAD_CLOSURE":
            reads = _inner_function_reads(code, name) or None
        if reads:
            return (instruction.positions and instruction.positions.lineno) or code.co_firstlineno
        if reads is None:
            pending += [places[instruction.argval]] if instruction.opcode in _JUMPS else []
            pending += [] if instruction.opname.startswith(_NO_NEXT) else [place + 1]
    return None


def _inner_function_reads(code: CodeType, name: str) -> bool:
    inner = [reads_of(value).cells for value in code.co_consts if isinstance(value, CodeType)]
    return any(not only_grows(cells[name]) for cells in inner if name in cells)
