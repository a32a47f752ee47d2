"""Writes the allocated registers into the instructions, and tidies up what that reveals."""

from __future__ import annotations

from collections.abc import Mapping

from rocroller.amdgpu.isa.rows import Row
from rocroller.amdgpu.machine import Code, Instruction
from rocroller.amdgpu.registers import Register, register
from rocroller.amdgpu.virtual import Block, Word, is_move

_PAIR_MOVES = {"s_mov_b32": "s_mov_b64", "v_mov_b32": "v_mov_b64"}


def _joined(isa: Mapping[str, Row], low: Instruction, high: Instruction) -> Instruction | None:
    """One move for two that fill an aligned pair."""
    name = _PAIR_MOVES[high.row.name]
    if low.row is not high.row or low.modifiers or name not in isa:
        return None
    (to_low, from_low), (to_high, from_high) = low.operands, high.operands
    if to_low.first % 2 or to_high.first != to_low.first + 1:
        return None
    source: Register | int | None
    if type(from_low) is type(from_high) is Register and not from_low.first % 2:
        source = register(from_low.first, 2) if from_high.first == from_low.first + 1 else None
    else:
        source = 0 if from_low == from_high == 0 else None
    return None if source is None else Instruction(isa[name], (register(to_low.first, 2), source), line=low.line)


def _with_registers(isa: Mapping[str, Row], block: Block, places: dict[Word, int]) -> list[Instruction]:
    code: list[Instruction] = []
    for op in block.ops:
        operands = op.operands = [
            register(places[x], 1) if type(x) is Word else register(places[x[0]], len(x)) if type(x) is tuple else x
            for x in op.operands
        ]
        if len(operands) == 2 and is_move(op):
            if operands[0] is operands[1]:
                continue
            if code and (joined := _joined(isa, code[-1], op)):
                code[-1] = joined
                continue
        code.append(op)
    return code


def physical_code(isa: Mapping[str, Row], blocks: list[Block], places: dict[Word, int]) -> Code:
    """`places` holds each word's number among all the register files."""
    bodies = [_with_registers(isa, block, places) for block in blocks]
    for n, block in enumerate(blocks[:-2]):
        if not block.falls_through and block.target is blocks[n + 2] and not bodies[n + 1]:
            bodies[n].pop()  # a jump over nothing
    targets = {block.target for block in blocks}
    code: Code = []
    for block, body in zip(blocks, bodies, strict=True):
        if block in targets:
            code.append(block.label)
        code += body
    return code
