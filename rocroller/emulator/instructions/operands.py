"""Reading operands as typed arrays, turning results back into registers, and the tables of operations."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from rocroller.amdgpu.isa.rows import Unit
from rocroller.amdgpu.machine import WHOLE_DWORD, Instruction, Kernel
from rocroller.amdgpu.registers import EXEC, EXECZ, FIRST_VGPR, SGPRS, VCC, VCCZ, Register
from rocroller.emulator.abi import PRIVATE_APERTURE, SHARED_APERTURE
from rocroller.emulator.batch import Batch, Execute
from rocroller.emulator.findings import Array, Finding, Unsupported
from rocroller.emulator.storage import UNSIGNED
from rocroller.emulator.waves import Compute, Registers, join, mask_to_lanes, split, uniform

Read = Callable[[Registers], Array]

DTYPES: dict[str, np.dtype[Any]] = {
    f"{kind}{bits}": np.dtype(f"{kind}{bits // 8}") for kind in "uif" for bits in (16, 32, 64)
}
_APERTURES = {
    235: SHARED_APERTURE << 32,
    236: SHARED_APERTURE << 32 | 0xFFFFFFFF,
    237: PRIVATE_APERTURE << 32,
    238: PRIVATE_APERTURE << 32 | 0xFFFFFFFF,
}
_ZERO_TESTS = {VCCZ.first: VCC, EXECZ.first: EXEC}


class Context(NamedTuple):
    processor: str
    strict: bool  # hold the code to the safe rules, where AMD's guide and its hardware disagree
    usual_mode: bool  # MODE is always `USUAL_MODE`, but for how it clamps
    kernel: Kernel
    indexing: int  # the mode of the s_set_gpr_idx_on that is in force, or 0
    address: int  # of the instruction, in the code object's image
    ecc: bool = True  # the registers have error correction, so that a load cannot keep half of one

    def check_granted(self, used: Register) -> None:
        count = {"s": self.kernel.sgprs, "v": self.kernel.vgprs, "a": self.kernel.agprs}[used.file]
        if used.index + used.count > count and not SGPRS <= used.first < FIRST_VGPR:
            raise Finding(f"uses {used}, but the descriptor grants {count} {used.file.upper()}GPRs")


class Operation(NamedTuple):
    """A function of typed sources. The types are keys of `DTYPES`, or `mask` for a boolean in each lane.

    Its arguments are the instruction's sources, then its tied result if it has one, then its implicit sources. It
    gives its results in the instruction's order, the implicit ones last."""

    results: tuple[str, ...]
    sources: tuple[str, ...]
    function: Callable[..., Any]


class Operations(dict[str, Operation]):
    def define(self, names: str, signature: str, function: Callable[..., Any]) -> None:
        results, sources = (tuple(side.split()) for side in signature.split("="))
        self.update(dict.fromkeys(names.split(), Operation(results, sources, function)))

    def alike(self, type_: str, sources: int, functions: dict[str, Callable[..., Any]]) -> None:
        """Define operations whose sources and result have one type, which fills the {} in their names."""
        for names, function in functions.items():
            self.define(names.replace("{}", type_), f"{type_} =" + f" {type_}" * sources, function)

    def find(self, name: str) -> Operation:
        if name not in self:
            raise Unsupported("this instruction")
        return self[name]


def nothing(batch: Batch) -> None:
    """Execute an instruction that changes no state."""


def numbers(operands: Iterable[object]) -> list[int]:
    """The registers that some operands name."""
    found: list[int] = []
    for operand in operands:
        if isinstance(operand, Register) and operand.first not in _APERTURES:
            named = _ZERO_TESTS.get(operand.first, operand)
            found += range(named.first, named.first + named.count)
    return found


def source_operands(instruction: Instruction) -> list[Any]:
    """An ALU instruction's sources in the order of an `Operation`, without the EXEC that masks a vector one."""
    row = instruction.row
    explicit = [instruction.operands[position] for position in sorted(row.reads, key=row.writes.__contains__)]
    return explicit + [register for register in row.implicit_reads if register is not EXEC or row.unit is Unit.SALU]


def written_numbers(instruction: Instruction) -> list[int]:
    row = instruction.row
    return numbers([*(instruction.operands[position] for position in row.writes), *row.implicit_writes])


def reader(operand: Register | int, wide: bool = False) -> Read:
    """Read an operand's bits: 32 of them, or 64 if it is wide."""
    dtype = np.uint64 if wide else np.uint32
    if isinstance(operand, Register) and operand.first in _APERTURES:
        operand = _APERTURES[operand.first]
    if not isinstance(operand, Register):
        constant = uniform(operand & (1 << (64 if wide else 32)) - 1, dtype)
        return lambda registers: constant
    first = operand.first
    if first in _ZERO_TESTS:
        tested = reader(_ZERO_TESTS[first], wide=True)
        return lambda registers: (tested(registers) == 0).astype(dtype)
    if wide and operand.count > 1:
        return lambda registers: join(registers[first], registers[first + 1])
    return (lambda registers: registers[first].astype(dtype)) if wide else itemgetter(first)


def then(read: Read, change: Callable[[Array], Array]) -> Read:
    return lambda registers: change(read(registers))


def typed(read: Read, type_: str) -> Read:
    """Take the low bits of what is read as a type."""
    if type_ == "mask":
        return then(read, mask_to_lanes)
    dtype = DTYPES[type_]
    if dtype.itemsize == 2:
        return lambda registers: read(registers).astype(np.uint16).view(dtype)
    return read if dtype.kind == "u" else lambda registers: read(registers).view(dtype)


@lru_cache(maxsize=4096)
def typed_reader(operand: Register | int, type_: str) -> Read:
    read = typed(reader(operand, is_wide(type_)), type_)
    if isinstance(operand, Register):
        return read
    constant = read([])
    return lambda registers: constant


def low_bits(value: Array, width: int) -> Array:
    """The low bits, extended by the value's own signedness."""
    spare = 8 * value.itemsize - width
    return value << spare >> spare


def sdwa_field(select: int) -> tuple[int, int]:
    """The shift and width of a byte or word."""
    return (8 * select, 8) if select < 4 else (16 * (select - 4), 16)


def select_sdwa(instruction: Instruction, index: int, read: Read) -> Read:
    if index > 1 or (select := instruction.modifier(f"src{index}_sel")) == WHOLE_DWORD:
        return read
    shift, width = sdwa_field(select)
    view = np.int32 if instruction.modifier("sext") >> index & 1 else np.uint32
    return then(read, lambda bits: low_bits(bits.view(view) >> shift, width).view(np.uint32))


def signed_by(instruction: Instruction, index: int, read: Read, width: int) -> Read:
    """Apply a source's `abs` and `neg` to its bits."""
    sign = 1 << width - 1
    if instruction.modifier("abs") >> index & 1:
        read = then(read, lambda bits: bits & sign - 1)
    return then(read, lambda bits: bits ^ sign) if instruction.modifier("neg") >> index & 1 else read


def is_wide(type_: str) -> bool:
    return type_ == "mask" or DTYPES[type_].itemsize == 8


def dwords(value: Array, type_: str) -> list[Array]:
    """A result as the registers that hold it; 16 bits are zero-extended."""
    dtype = DTYPES[type_]
    if value.dtype is not dtype:
        value = value.astype(dtype, copy=False)
    bits = value if dtype.kind == "u" else value.view(UNSIGNED[dtype.itemsize])
    return [bits] if dtype.itemsize == 4 else split(bits) if dtype.itemsize == 8 else [bits.astype(np.uint32)]


read_exec = reader(EXEC, wide=True)
read_enabled_lanes = typed(read_exec, "mask")


def evaluation(compute: Compute, reads: Sequence[int], writes: Sequence[int], across_lanes: bool = False) -> Execute:
    """Execute a function of registers. See `Waves.evaluate`."""
    reads, writes = tuple(dict.fromkeys(reads)), tuple(writes)
    writes_exec = EXEC.first in writes or EXEC.first + 1 in writes

    def execute(batch: Batch) -> None:
        batch.waves.evaluate(compute, reads, writes, across_lanes)
        if writes_exec:
            batch.waves.refresh_lanes()

    return execute
