"""A whole code object as assembly text, from which LLVM builds the same code, descriptors and metadata."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from rocroller.amdgpu.code_object import ENTRY_ALIGNMENT, NOP, TAIL_NOPS, CodeObject, read_code_object
from rocroller.amdgpu.descriptor import descriptor_directives
from rocroller.amdgpu.encode import assemble
from rocroller.amdgpu.isa.rows import Unit
from rocroller.amdgpu.machine import Instruction, Label
from rocroller.amdgpu.printer import instruction_text
from rocroller.ir.errors import Line


def disassemble(code_object: bytes) -> str:
    module = read_code_object(code_object)
    lines = [
        f'\t.amdgcn_target "amdgcn-amd-amdhsa--{module.target}"',
        f"\t.amdhsa_code_object_version {module.version}",
    ]
    for number, name in enumerate(module.names):
        lines += _code(module, name, number)
        lines += _descriptor(module, name)
    lines += ["\t.text", _fill(NOP, TAIL_NOPS), "", "\t.amdgpu_metadata", "---"]
    lines += [*_yaml(module.metadata, ""), "...", "\t.end_amdgpu_metadata", ""]
    return "\n".join(lines)


def printable(text: str) -> str:
    """Without line breaks or other controls, through which a user's text could become code."""
    return "".join(character if character.isprintable() else "?" for character in text)


def _symbol(name: str) -> str:
    if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        return name
    return '"' + re.sub(r'["\\]', "?", printable(name)) + '"'


def _comment(line: Line) -> str:
    return "\t; " + printable(f"{os.path.basename(line.file)}:{line.number}: {line.text}").rstrip(": ")


def _fill(word: bytes, count: int) -> str:
    return f"\t.fill {count}, 4, {int.from_bytes(word, 'little'):#010x}"


def _unreached(data: bytes) -> Iterator[str]:
    for word, run in groupby(data[at : at + 4] for at in range(0, len(data), 4)):
        yield _fill(word, len(list(run)))


def _code(module: CodeObject, name: str, number: int) -> Iterator[str]:
    symbol, data, code = _symbol(name), module.code_bytes(name), module.kernel(name).code
    labels = {label: Label(f".L{number}_{n}") for n, label in enumerate(i for i in code if isinstance(i, Label))}
    yield from ("", "\t.text", f"\t.protected {symbol}", f"\t.globl {symbol}")
    yield from (f"\t.balign {ENTRY_ALIGNMENT}", f"\t.type {symbol},@function", f"{symbol}:")
    end, line, label = 0, None, None
    for item in code:
        if isinstance(item, Label):
            label = labels[item]
            continue
        yield from _unreached(data[end : item.address])
        end = item.address + assemble(item)[1]
        if label:
            yield f"{label}:"
        if item.line and item.line != line:
            yield _comment(item.line)
        line, label = item.line or line, None
        shown = Instruction(item.row, (labels[item.operands[0]],)) if item.row.unit is Unit.BRANCH else item
        yield "\t" + instruction_text(shown, module.processor)
    yield from _unreached(data[end:])
    yield from (f".Lstop{number}:", f"\t.size {symbol}, .Lstop{number}-{symbol}")


def _descriptor(module: CodeObject, name: str) -> Iterator[str]:
    yield from ("", '\t.section .rodata,"a",@progbits', "\t.balign 64", f"\t.amdhsa_kernel {_symbol(name)}")
    for setting, value in descriptor_directives(module.header(name)[0], module.processor):
        yield f"\t\t.amdhsa_{setting} {value:d}"
    yield "\t.end_amdhsa_kernel"


def _scalar(value: object) -> str:
    if not isinstance(value, str):
        return printable(str(value).lower())
    if re.fullmatch(r"\.[a-z_]+|(amd|by_|global|hidden_)[\w.-]*", value, re.ASCII) and not value.startswith(".end"):
        return value
    # The tag keeps a name such as `y` or `1` from being read as a truth value or a number.
    return '!str "' + re.sub(r"[^\w .]", lambda found: f"\\U{ord(found[0]):08x}", value, flags=re.ASCII) + '"'


def _yaml(value: Any, indent: str) -> Iterator[str]:
    entries = (
        [(f"{_scalar(k)}:", v) for k, v in value.items()] if isinstance(value, dict) else [("-", v) for v in value]
    )
    for lead, item in entries:
        if not item or not isinstance(item, dict | list):
            yield f"{indent}{lead} {_scalar(item)}"
        elif lead == "-":
            first, *rest = _yaml(item, indent + "  ")
            yield from (f"{indent}- {first.lstrip()}", *rest)
        else:
            yield from (indent + lead, *_yaml(item, indent + "  "))
