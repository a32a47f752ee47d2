"""Branches whose labels are out of reach.

They go by way of other branches. Unlike a jump through s_setpc_b64, that needs no registers and keeps SCC, and every
tool that follows labels can follow it."""

from __future__ import annotations

from collections import defaultdict
from itertools import accumulate

from rocroller.amdgpu.encode import BRANCH_REACH, assemble
from rocroller.amdgpu.isa.rows import Row, Unit
from rocroller.amdgpu.machine import Code, Instruction, Label

_LONGEST_INSTRUCTION = 16  # bytes


def shorten_branches(code: Code, jump: Row) -> Code:
    """Halve each branch that is too long, until none is. Other code steps over the hop in the middle."""
    while len(code) * _LONGEST_INSTRUCTION >= BRANCH_REACH and (far := _out_of_reach(code)):
        code = list(code)
        hops: dict[int, Code] = defaultdict(list)
        for position, branch, middle in far:
            hop = Label("hop")
            code[position] = Instruction(branch.row, (hop,), line=branch.line)
            hops[middle] += hop, Instruction(jump, branch.operands, line=branch.line)
        for middle in sorted(hops, reverse=True):
            past = Label("past")
            code[middle:middle] = Instruction(jump, (past,)), *hops[middle], past
    return code


def _out_of_reach(code: Code) -> list[tuple[int, Instruction, int]]:
    """Each such branch, between its position and the one halfway to its label."""
    ends = list(accumulate(0 if isinstance(item, Label) else assemble(item)[1] for item in code))
    labels = {item: position for position, item in enumerate(code) if isinstance(item, Label)}
    far = []
    for position, item in enumerate(code):
        if isinstance(item, Instruction) and item.row.unit is Unit.BRANCH:
            target = labels[item.operands[0]]
            if not -BRANCH_REACH <= ends[target] - ends[position] < BRANCH_REACH:
                far.append((position, item, (position + target) // 2))
    return far
