"""Which instructions decide where a kernel's waves go and what they touch. Timing needs no other values."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rocroller.amdgpu.features import Feature
from rocroller.amdgpu.isa.rows import Encoding, Row, Unit
from rocroller.amdgpu.machine import Instruction
from rocroller.amdgpu.registers import END_OF_REGISTERS, EXEC, FIRST_VGPR, Register
from rocroller.amdgpu.targets import has
from rocroller.emulator.program import Step

# Beside the registers, a mask has a bit for LDS and one for scratch. No store replaces all of either.
_LDS, _SCRATCH = 1 << END_OF_REGISTERS, 2 << END_OF_REGISTERS
_MEMORY_OF = {Encoding.DS: _LDS, Encoding.SCRATCH: _SCRATCH, Encoding.FLAT: _LDS | _SCRATCH}
_ADDRESS_FIELDS = ("addr", "base", "soffset")
_HIDES_ITS_EFFECTS = ("s_set_gpr_idx", "s_movrel", "s_setpc", "s_swappc")


def moves_data(row: Row) -> bool:
    return row.unit in (Unit.LDS, Unit.VMEM) and not row.traits.isdisjoint(("load", "store"))


def successors(step: Step) -> list[Step]:
    falls_through = step.instruction.row.traits.isdisjoint(("jump", "end"))
    return [way for way in (step.target, step.next if falls_through else None) if way]


def _memory_of(instruction: Instruction) -> int:
    row = instruction.row
    may_spill = row.encoding is Encoding.MUBUF and not has(row.processor, Feature.ARCHITECTED_SCRATCH)
    is_spill = may_spill and not instruction.modifier("offen")
    return _SCRATCH if is_spill else _MEMORY_OF.get(row.encoding, 0)


def _effects(step: Step) -> int:
    traits = step.instruction.row.traits
    return step.writes | (_LDS if "to_lds" in traits else _memory_of(step.instruction) * ("store" in traits))


def _inputs(step: Step) -> int:
    return step.reads | _memory_of(step.instruction) * ("load" in step.instruction.row.traits)


def _address_inputs(step: Step) -> int:
    row, operands = step.instruction.row, step.instruction.operands
    if not moves_data(row):
        return 0
    mask = row.implicit_read_mask
    for slot, operand in zip(row.slots, operands, strict=True):
        if slot.field in _ADDRESS_FIELDS and isinstance(operand, Register):
            mask |= operand.mask
    return mask


def _always_runs(step: Step) -> bool:
    row = step.instruction.row
    if moves_data(row):
        return row.encoding is Encoding.FLAT
    return step.steers or not step.writes or bool(step.writes & EXEC.mask)


def unneeded_steps(steps: Sequence[Step], with_addresses: bool) -> set[Step]:
    """Those whose results reach no branch or EXEC, nor any address if those are wanted.

    This is a good guess and no proof: it takes a write to replace a register in every lane, and does not follow values
    through global memory. The tracer notices where that is wrong."""
    if any(step.instruction.row.name.startswith(_HIDES_ITS_EFFECTS) for step in steps):
        return set()
    unneeded = {step for step in steps if not _always_runs(step)}
    needed_before = dict.fromkeys(steps, 0)
    facts = [(x, successors(x), _effects(x), _inputs(x), _address_inputs(x) * with_addresses) for x in reversed(steps)]
    changed = True
    while changed:
        changed = False
        for step, following, effects, inputs, address_inputs in facts:
            after = 0
            for successor in following:
                after |= needed_before[successor]
            if after & effects:
                unneeded.discard(step)
            before = after & ~step.writes | (address_inputs if step in unneeded else inputs)
            changed |= before != needed_before[step]
            needed_before[step] = before
    return unneeded


def vectors_ever_needed(steps: Iterable[Step], unneeded: set[Step]) -> int:
    """The vector registers that some needed step, or some address, reads."""
    mask = 0
    for step in steps:
        mask |= _address_inputs(step) if step in unneeded else step.reads
    return mask >> FIRST_VGPR << FIRST_VGPR
