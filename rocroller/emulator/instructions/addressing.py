"""Where the lanes of a memory instruction point, for each kind of address."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from rocroller.amdgpu.isa.rows import Encoding
from rocroller.amdgpu.machine import Instruction
from rocroller.amdgpu.registers import FIRST_VGPR, M0, Register
from rocroller.emulator.abi import PRIVATE_APERTURE, SCRATCH_ADDRESS, SHARED_APERTURE, SWIZZLE
from rocroller.emulator.findings import LANES, Array, Unsupported, refuse, some
from rocroller.emulator.instructions.operands import Context
from rocroller.emulator.waves import LANE, Waves, any_within, both, join, uniform

_DISPUTED = "which processors treat differently"
_DWORD = 0xFFFFFFFF
_DATA_FORMAT, _ADDS_LANE = 0xF << 15, 1 << 23  # in word 3 of a buffer descriptor


class Space(Enum):
    GLOBAL = 0
    LDS = 1
    SCRATCH = 2


class Route(NamedTuple):
    """The lanes in `mask` move `size` bytes at `at`, which are the instruction's data from dword `first` on."""

    space: Space
    at: Array
    mask: Array | None
    size: int
    first: int = 0


Resolve = Callable[[Waves], list[Route]]


def by_field(instruction: Instruction) -> dict[str, Any]:
    return {slot.field: operand for slot, operand in zip(instruction.row.slots, instruction.operands, strict=True)}


def address_part(waves: Waves, operand: Register | int | None, mask: Array | None = None) -> Array:
    """An operand of an address, which must be defined in the enabled lanes (or those of `mask`), as int64."""
    if not isinstance(operand, Register):
        return uniform((operand or 0) & _DWORD, np.int64)
    if mask is None:
        mask = waves.lanes if operand.first >= FIRST_VGPR else waves.running
    low = waves.defined(operand.first, "the address", mask)
    if operand.count == 1:
        return low.astype(np.int64)
    return join(low, waves.defined(operand.first + 1, "the address", mask)).view(np.int64)


def resolver(instruction: Instruction, context: Context, size: int) -> Resolve:
    return _RESOLVERS[instruction.row.encoding](instruction, context, size)


def _lds(instruction: Instruction, context: Context, size: int) -> Resolve:
    row, address, offsets = instruction.row, by_field(instruction).get("addr"), [instruction.modifier("offset")]
    if "two" in row.traits:
        size //= 2
        offsets = [instruction.modifier(f"offset{n}") * size * (64 if "st64" in row.name else 1) for n in (0, 1)]

    def resolve(waves: Waves) -> list[Route]:
        at = address_part(waves, address) if address else (address_part(waves, M0) & 0xFFFF) + 4 * LANE
        return [Route(Space.LDS, at + by & _DWORD, waves.lanes, size, n * size // 4) for n, by in enumerate(offsets)]

    return resolve


def _global(instruction: Instruction, context: Context, size: int) -> Resolve:
    fields, offset = by_field(instruction), instruction.modifier("offset")

    def resolve(waves: Waves) -> list[Route]:
        at = address_part(waves, fields["addr"]) + (address_part(waves, fields["base"]) + offset)
        return [Route(Space.GLOBAL, at, waves.lanes, size)]

    return resolve


def _scratch(instruction: Instruction, context: Context, size: int) -> Resolve:
    in_global = _global(instruction, context, size)
    return lambda waves: [route._replace(space=Space.SCRATCH, at=route.at & _DWORD) for route in in_global(waves)]


def _flat(instruction: Instruction, context: Context, size: int) -> Resolve:
    address, offset = by_field(instruction)["addr"], instruction.modifier("offset")

    def resolve(waves: Waves) -> list[Route]:
        at = address_part(waves, address) + offset
        shared, private = at >> 32 == SHARED_APERTURE, at >> 32 == PRIVATE_APERTURE
        choices = [(Space.GLOBAL, at, ~(shared | private)), (Space.LDS, at & _DWORD, shared)]
        return [
            Route(space, place, both(waves.lanes, inside), size)
            for space, place, inside in [*choices, (Space.SCRATCH, at & _DWORD, private)]
            if any_within(inside, waves.lanes)
        ]

    return resolve


class Descriptor(NamedTuple):
    base: Array
    records: Array
    swizzled: bool

    @classmethod
    def read(cls, waves: Waves, registers: Register) -> Descriptor:
        low, high, records, flags = (address_part(waves, registers.part(word)) for word in range(4))
        base, swizzled = low | (high & 0xFFFF) << 32, any_within(high & SWIZZLE, waves.running)
        if any_within(abs(base - SCRATCH_ADDRESS) > _DWORD if swizzled else flags & _ADDS_LANE, waves.running):
            raise Unsupported("buffers other than scratch that are swizzled or add the lane's number")
        if not swizzled:
            refuse(flags & _DATA_FORMAT == 0, waves.lanes, "uses a buffer descriptor whose data format is zero")
        return cls(base, records, swizzled)


def _buffer(instruction: Instruction, context: Context, size: int) -> Resolve:
    if instruction.modifier("idxen"):
        raise Unsupported("indexed buffers")
    fields, immediate = by_field(instruction), instruction.modifier("offset")

    def resolve(waves: Waves) -> list[Route]:
        base, records, swizzled = Descriptor.read(waves, fields["base"])
        scalar, lanes = address_part(waves, fields["soffset"]), waves.lanes
        if fields["addr"] and (doubt := waves.read(fields["addr"].first, lanes)[1]) is not None:
            lanes = both(lanes, waves.bits[fields["addr"].first] & ~doubt < records)  # the others vanish in any case
        offset = address_part(waves, fields["addr"], lanes) + immediate
        if immediate and some(offset > _DWORD):
            if context.strict:
                refuse(offset > _DWORD, lanes, f"its buffer offset wraps, {_DISPUTED}")
            offset &= _DWORD
        if swizzled:  # scratch on gfx90a, where scalar offsets count the bytes of a whole wave
            return [Route(Space.SCRATCH, offset + (base + scalar - SCRATCH_ADDRESS) // LANES, lanes, size)]
        route = Route(Space.GLOBAL, offset + (base + scalar), lanes, size)
        return _in_range(route, offset, scalar, records) if some(offset > records - scalar - size) else [route]

    return resolve


def _in_range(route: Route, offset: Array, scalar: Array, records: Array) -> list[Route]:
    """Drop what lies past the end of a buffer, dword by dword. Refuse what some processors drop and others do not."""
    fits = offset <= records - scalar - route.size
    if not any_within((offset < records) & ~fits, route.mask):
        return [route._replace(mask=both(route.mask, fits))]
    if route.size > 4:
        dwords = [route._replace(at=route.at + 4 * n, size=4, first=n) for n in range(route.size // 4)]
        return [part for dword in dwords for part in _in_range(dword, offset + 4 * dword.first, scalar, records)]
    cause = "buffer offset {} is within num_records, but with soffset and the access's size it is not"
    refuse((offset < records) & ~fits, route.mask, f"{cause}, {_DISPUTED}", offset)
    return []


_RESOLVERS = {
    Encoding.DS: _lds,
    Encoding.GLOBAL: _global,
    Encoding.SCRATCH: _scratch,
    Encoding.FLAT: _flat,
    Encoding.MUBUF: _buffer,
}
