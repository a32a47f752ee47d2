"""A kernel's code as basic blocks, with the registers that each instruction touches."""

from __future__ import annotations

from rocroller.amdgpu.machine import PRESERVE, Code, Instruction, Label
from rocroller.amdgpu.registers import Register
from rocroller.ir.errors import CompilerBug

Step = tuple[Instruction, int, int]  # with the masks of the registers that it reads and that it writes
_ENDS_BLOCK = frozenset(("branch", "jump", "end"))


def step_of(instruction: Instruction) -> Step:
    row, operands = instruction.row, instruction.operands
    reads, writes = row.implicit_read_mask, row.implicit_write_mask
    for n in row.reads:
        if operands[n].__class__ is Register:
            reads |= operands[n].mask
    for n in row.writes:
        writes |= operands[n].mask
    modifiers = instruction.modifiers
    if modifiers and ("dpp" in modifiers or modifiers.get("dst_unused") == PRESERVE):
        reads |= operands[0].mask  # what is not written is kept
    return instruction, reads, writes


class Block:
    """`successors` are positions in the list of blocks, which is in the order of the code."""

    __slots__ = ("labels", "steps", "successors")

    def __init__(self) -> None:
        self.labels: list[Label] = []
        self.steps: list[Step] = []
        self.successors: list[int] = []


def split_into_blocks(code: Code) -> list[Block]:
    """Every labelled block follows an unlabelled one, which may be empty: the place for what precedes a loop."""
    block = Block()
    blocks = [block]
    places: dict[Label, int] = {}
    for item in code:
        if isinstance(item, Label):
            if block.steps or not block.labels:
                blocks += [Block() for _ in range(1 + bool(block.labels))]
                block = blocks[-1]
            block.labels.append(item)
            places[item] = len(blocks) - 1
        else:
            block.steps.append(step_of(item))
            if not item.row.traits.isdisjoint(_ENDS_BLOCK):
                block = Block()
                blocks.append(block)
    for following, block in enumerate(blocks, 1):
        last = block.steps[-1][0] if block.steps else None
        if last and "branch" in last.row.traits:
            if last.operands[0] not in places:
                raise CompilerBug.at(f"`{last!r}` goes to a label that is not in the kernel.", last.line)
            block.successors.append(places[last.operands[0]])
        if following < len(blocks) and not (last and last.row.traits & {"jump", "end"}):
            block.successors.append(following)
    return blocks


def join_blocks(blocks: list[Block]) -> Code:
    code: Code = []
    for block in blocks:
        code += block.labels
        code += [step[0] for step in block.steps]
    return code
