"""The notation in which the table is written: a family is a run of opcodes that share their operands.

A signature reads `results = sources`. Each operand is `[+][field@][takes:]type[xN]`: `+` ties it (read and written),
the field and what it takes default by encoding and position, and `xN` or `x?` gives a width that the type does not.
SCC, VCC, EXEC and M0 in capitals are implicit operands."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from rocroller.amdgpu.features import Feature
from rocroller.amdgpu.isa.rows import Counter, Encoding, Matrix, Row, Slot, Unit
from rocroller.amdgpu.registers import EXEC, M0, SCC, VCC, Register


class Family(NamedTuple):
    encoding: Encoding
    opcode: int  # of the first name
    names: str  # `-` skips an opcode; `name/mnemonic` where the two differ
    signature: str = "="
    traits: str = ""
    needs: Feature | None = None
    matrix: Matrix | None = None


_IMPLICIT = {"SCC": SCC, "VCC": VCC, "EXEC": EXEC, "M0": M0}
_DWORDS = {"b64": 2, "i64": 2, "u64": 2, "f64": 2, "pk_f32": 2, "mask": 2, "b96": 3, "b128": 4}
_EXECUTION: dict[Encoding, tuple[Unit, Counter | None]] = {
    **dict.fromkeys((Encoding.SOP1, Encoding.SOP2, Encoding.SOPK, Encoding.SOPC), (Unit.SALU, None)),
    **dict.fromkeys((Encoding.VOP1, Encoding.VOP2, Encoding.VOPC, Encoding.VOP3, Encoding.VOP3P), (Unit.VALU, None)),
    **dict.fromkeys((Encoding.MUBUF, Encoding.SCRATCH, Encoding.GLOBAL), (Unit.VMEM, Counter.VM)),
    Encoding.SOPP: (Unit.CONTROL, None),
    Encoding.SMEM: (Unit.SMEM, Counter.SCALAR),
    Encoding.MFMA: (Unit.MATRIX, None),
    Encoding.DS: (Unit.LDS, Counter.LDS),
    Encoding.FLAT: (Unit.VMEM, Counter.FLAT),
}


@cache
def _slot(text: str, field: str, takes: str) -> Slot:
    named_field, _, text = text.rpartition("@")
    named_takes, _, text = text.rpartition(":")
    type_, _, width = text.partition("x")
    if type_ == "mask":
        field, takes = "sdst" if field == "dst" else field, "s"
    dwords = 0 if width == "?" else int(width or _DWORDS.get(type_, 1))
    return Slot(named_field or field, named_takes or takes, dwords, type_)


_Operands = tuple[tuple[Slot, ...], tuple[int, ...], tuple[int, ...], tuple[Register, ...], tuple[Register, ...]]


@cache
def _operands(signature: str, scalar: bool, masked: bool) -> _Operands:
    """The slots, the positions read and written, and the implicit reads and writes."""
    results, sources = (side.split() for side in signature.split("="))
    implicit_reads, implicit_writes = (
        tuple(_IMPLICIT[n] for n in side if n in _IMPLICIT) for side in (sources, results)
    )
    results, sources = ([text for text in side if text not in _IMPLICIT] for side in (results, sources))
    slots = [_slot(text.lstrip("+"), "dst", "s" if scalar else "v") for text in results]
    slots += [_slot(text.lstrip("+"), f"src{n}", "sck" if scalar else "vsck") for n, text in enumerate(sources)]
    tied = [n for n, text in enumerate(results + sources) if text[0] == "+"]
    reads = tuple(n for n in range(len(slots)) if n >= len(results) or n in tied)
    writes = tuple(n for n in range(len(slots)) if n < len(results) or n in tied)
    return tuple(slots), reads, writes, implicit_reads + (EXEC,) * masked, implicit_writes


@cache
def _traits(text: str) -> frozenset[str]:
    return frozenset(text.split())


def rows_of(family: Family, processor: str) -> Iterator[Row]:
    encoding, first, names, signature, trait_names, _, matrix = family
    traits = _traits(trait_names)
    unit, counter = _EXECUTION[encoding]
    if "branch" in traits:
        unit = Unit.BRANCH
    masked = unit in (Unit.VALU, Unit.LDS, Unit.VMEM) and "unmasked" not in traits
    facts = (*_operands(signature, unit < Unit.VALU, masked), unit, counter, traits, processor, matrix)
    for opcode, text in enumerate(names.split(), first):
        if text != "-":
            name, _, mnemonic = text.partition("/")
            yield Row(name, mnemonic or name, encoding, opcode, *facts)
