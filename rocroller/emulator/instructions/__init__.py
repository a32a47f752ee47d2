"""What each instruction does. `bind` turns a decoded instruction into a function of a batch."""

from __future__ import annotations

from rocroller.amdgpu.isa.rows import Unit
from rocroller.amdgpu.machine import Instruction
from rocroller.emulator.batch import Execute
from rocroller.emulator.findings import Finding
from rocroller.emulator.instructions import errata, lanes, matrix, scalar, transfers, vector
from rocroller.emulator.instructions.operands import Context

_BY_UNIT = {
    Unit.CONTROL: scalar.bind_control,
    Unit.SALU: scalar.bind,
    Unit.SMEM: transfers.bind_scalar_load,
    Unit.VALU: vector.bind,
    Unit.MATRIX: matrix.bind,
    Unit.LDS: transfers.bind,
    Unit.VMEM: transfers.bind,
}


def bind(instruction: Instruction, context: Context) -> Execute:
    if defect := next(errata.defects(instruction, context), None):
        raise Finding(defect)
    row = instruction.row
    return (lanes.BINDERS.get(row.name) or _BY_UNIT[row.unit])(instruction, context)
