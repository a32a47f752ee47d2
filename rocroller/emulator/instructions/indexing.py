"""Moves that add M0 to a register's number, as compilers use to index small arrays."""

from __future__ import annotations

import numpy as np

from rocroller.amdgpu.machine import Instruction
from rocroller.amdgpu.registers import FIRST_VGPR, M0, SGPRS, VGPRS, Register, register
from rocroller.emulator.batch import Batch, Execute
from rocroller.emulator.findings import Finding, Unsupported
from rocroller.emulator.instructions.operands import Context, reader
from rocroller.emulator.waves import any_within, both

SOURCE, RESULT = 1, 8  # which operand is indexed, as s_set_gpr_idx_on encodes it
_MOVES = ("s_movrels_b32", "s_movreld_b32", "v_mov_b32")


def bind(indexed: int, instruction: Instruction, context: Context) -> Execute:
    if instruction.row.name not in _MOVES or instruction.modifiers or indexed not in (SOURCE, RESULT):
        raise Unsupported("register indexing of anything but one operand of a plain move")
    result, source = instruction.operands
    is_vector = result.first >= FIRST_VGPR

    def moved(batch: Batch, base: Register, offset: int) -> Register:
        if base.index + offset >= (VGPRS if is_vector else SGPRS):
            raise Finding(f"indexes {offset} registers past {base}")
        found = register(base.first + offset, 1)
        context.check_granted(found)
        if batch.queues.pending & found.mask:
            raise Finding(f"indexes {found}, which may still be loading: it needs an s_waitcnt first")
        return found

    def execute(batch: Batch) -> None:
        waves = batch.waves
        offsets = waves.defined(M0.first, "the register's number", waves.running, 0xFF) & 0xFF
        for offset in np.unique(offsets).tolist():
            if any_within(offsets == offset, waves.running):
                origin = moved(batch, source, offset) if indexed == SOURCE else source
                target = moved(batch, result, offset) if indexed == RESULT else result
                doubt = waves.doubts[origin.first] if isinstance(origin, Register) else None
                mask = both(offsets == offset, waves.lanes if is_vector else waves.running)
                waves.write(target.first, reader(origin)(waves.bits), doubt, mask)

    return execute
