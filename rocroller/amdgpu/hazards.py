"""Find the wait states that code lacks on its worst path, and supply them with s_nop."""

from __future__ import annotations

from collections import deque
from functools import reduce
from operator import or_
from typing import NamedTuple

from rocroller.amdgpu import hazard_rules as rules
from rocroller.amdgpu.features import Feature
from rocroller.amdgpu.flow import Block, Step, split_into_blocks
from rocroller.amdgpu.isa import table
from rocroller.amdgpu.isa.rows import Unit
from rocroller.amdgpu.machine import Code, Instruction
from rocroller.amdgpu.registers import EXEC, EXECZ, M0, VCCZ, VECTOR_MASK
from rocroller.amdgpu.targets import has

_LONGEST_NOP = 16
_LLVM_RUN_LOOKS_BACK = 5  # instructions of a run of loads, in a kernel with no AGPRs
_LLVM_LOOKS_BACK = 19  # one short of what the longest gfx950 MFMAs need
# These depend on EXEC, or on shared hardware, although their rows do not say so.
_HAS_UNNAMED = rules.SETREG | rules.GETREG | rules.F64_FMA | rules.MFMA | rules.SELECTS_LANE
_UNNAMED = EXEC.mask | rules.SHARED_HARDWARE


class Shortfall(NamedTuple):
    instruction: Instruction
    earlier: Instruction
    missing: int  # wait states
    rule: str


# An instruction that can still cause a hazard: the last clock at which it can, the registers through which it can, the
# clock just after it, its kind, and itself. Clocks count wait states from the start of the current block.
_Recent = tuple[int, int, int, int, Step]


class _Padder:
    def __init__(self, processor: str, xnack: bool, strict: bool) -> None:
        self.processor = processor
        self.xnack = xnack
        self.strict = strict
        self.skips_f64_mfma = has(processor, Feature.F64_MFMA_IS_NO_WAIT_STATE)
        self.nop = table(processor)["s_nop"]
        self.shortfalls: list[Shortfall] = []

    def pad(self, blocks: list[Block]) -> None:
        """One walk in the order of the code. What a backward branch carries is then followed until it has expired."""
        arriving: list[list[_Recent]] = [[] for _ in blocks]
        backward: list[tuple[int, _Recent]] = []
        run = _Run(None if self.strict else _LLVM_RUN_LOOKS_BACK)
        for n, block in enumerate(blocks):
            leaving = self._walk(block, arriving[n], run)
            for successor in block.successors:
                if successor > n:
                    arriving[successor] += [recent for recent in leaving if recent not in arriving[successor]]
                else:
                    backward += [(successor, recent) for recent in leaving]
        followed: set[tuple[int, _Recent]] = set()
        while backward:
            n = min(place for place, _ in backward)
            recents = [recent for place, recent in backward if place == n and (n, recent) not in followed]
            followed.update((n, recent) for recent in recents)
            backward = [entry for entry in backward if entry[0] != n]
            leaving = self._walk(blocks[n], recents, None)
            backward += [(successor, recent) for successor in blocks[n].successors for recent in leaving]

    def _walk(self, block: Block, recents: list[_Recent], run: _Run | None) -> list[_Recent]:
        """Pad a block, and return what leaves it. Without a `run`, only what arrives is followed."""
        steps, nop, kind_of_row = block.steps, self.nop, rules.kind_of_row
        padding: list[tuple[int, int]] = []
        clock = 0
        for position, step in enumerate(steps):
            instruction, reads, writes = step
            row = instruction.row
            kind = kind_of_row(row)
            if kind & rules.VALU and instruction.modifiers:
                kind = rules.kind_with_modifiers(instruction, kind)
            touched = reads | writes | _UNNAMED if kind & _HAS_UNNAMED else reads | writes
            worst = None
            if recents:
                if recents[0][0] <= clock:
                    recents = [recent for recent in recents if recent[0] > clock]
                for recent in recents:
                    if recent[1] & touched and recent[0] > clock:
                        worst = self._worse(worst, recent, clock, kind, step)
            elif run is None:
                break
            if run is not None:
                if not row.counter:
                    run.unit = None
                elif self.xnack:
                    worst = run.join(step, worst)
            if kind & rules.MEMORY and self.skips_f64_mfma and worst is None:
                worst = _after_f64_mfma(recents, clock, step)
            if worst is not None:
                self.shortfalls.append(worst)
                padding.append((position, worst.missing))
                clock += worst.missing
            clock += instruction.operands[0] % _LONGEST_NOP + 1 if row is nop else 1
            if kind and (run is not None or kind & rules.F64_MFMA) and (through := _exposed(kind, reads, writes)):
                passes = instruction.passes if kind & rules.MFMA else 0
                recents.append((clock + rules.reach(kind, passes), through, clock, kind, step))
        for position, missing in reversed(padding):
            self._insert(steps, position, missing)
        return [(r[0] - clock, r[1], r[2] - clock, r[3], r[4]) for r in recents if r[0] > clock]

    def _worse(self, worst: Shortfall | None, recent: _Recent, clock: int, kind: int, step: Step) -> Shortfall | None:
        _, _, start, earlier_kind, earlier = recent
        for rule in rules.rules_between(earlier_kind, kind, self.processor, self.strict):
            if rule.first_registers(earlier) & rule.second_registers(step):
                states = rule.states
                needed = states if isinstance(states, int) else states(earlier[0], step[0], self.processor)
                if not self.strict:
                    needed = min(needed, _LLVM_LOOKS_BACK)
                if (missing := start + needed - clock) > (worst.missing if worst else 0):
                    worst = Shortfall(step[0], earlier[0], missing, rule.cause)
        return worst

    def _insert(self, steps: list[Step], position: int, states: int) -> None:
        line, start = steps[position][0].line, position
        if position and steps[position - 1][0].row is self.nop:
            start -= 1
            states += steps[start][0].operands[0] % _LONGEST_NOP + 1
        lengths = [min(left, _LONGEST_NOP) for left in range(states, 0, -_LONGEST_NOP)]
        steps[start:position] = [(Instruction(self.nop, (length - 1,), line=line), 0, 0) for length in lengths]


def _exposed(kind: int, reads: int, writes: int) -> int:
    """The registers through which an instruction can trouble a later one."""
    if kind & rules.WRITES_SCALAR:
        return writes | VCCZ.mask | EXECZ.mask
    if kind & (rules.F64_MFMA | rules.SETREG):
        return writes | rules.SHARED_HARDWARE
    if kind & (rules.MFMA | rules.WIDE_STORE):
        return writes | reads & VECTOR_MASK
    return writes & M0.mask if kind & rules.WRITES_M0 else writes


def _after_f64_mfma(recents: list[_Recent], clock: int, step: Step) -> Shortfall | None:
    """Where an f64 MFMA does not count as a wait state between a VALU write and a memory instruction's read."""
    if any(kind & rules.F64_MFMA and start == clock for _, _, start, kind, _ in recents):
        for _, through, start, kind, earlier in recents:
            if start == clock - 1 and kind & (rules.VALU | rules.MFMA) and through & earlier[2] & step[1] & VECTOR_MASK:
                return Shortfall(step[0], earlier[0], 1, "memory reads a VALU result across an f64 MFMA")
    return None


class _Run:
    """Consecutive scalar or vector memory instructions. A page fault replays them all, so none of them may overwrite
    what one of them reads, and a store may not follow a load whose address it might change."""

    __slots__ = ("reads", "steps", "unit", "writes")

    def __init__(self, longest: int | None) -> None:
        self.steps: deque[Step] = deque(maxlen=longest)
        self.unit: Unit | None = None
        self.reads = self.writes = 0

    def join(self, step: Step, worst: Shortfall | None) -> Shortfall | None:
        instruction, reads, writes = step
        row = instruction.row
        if worst is None and row.unit is self.unit and row.unit is not Unit.LDS:
            overwrites = (self.reads | reads) & (self.writes | writes)
            if not (self.writes and (overwrites or "store" in row.traits or "to_lds" in row.traits)):
                self.steps.append(step)
                self.reads, self.writes = self.reads | reads, self.writes | writes
                if len(self.steps) == self.steps.maxlen:
                    self.reads = reduce(or_, [each[1] for each in self.steps])
                    self.writes = reduce(or_, [each[2] for each in self.steps])
                return None
            worst = Shortfall(instruction, self.steps[-1][0], 1, "a run of memory instructions could not be replayed")
        self.steps.clear()
        self.steps.append(step)
        self.unit, self.reads, self.writes = row.unit, reads, writes
        return worst


def insert_wait_states(blocks: list[Block], processor: str) -> None:
    _Padder(processor, xnack=True, strict=True).pad(blocks)


def missing_wait_states(code: Code, processor: str, xnack: bool = True, strict: bool = True) -> list[Shortfall]:
    """What anyone's code lacks. Without `strict`, the safe rules that LLVM does not follow are left out."""
    padder = _Padder(processor, xnack, strict)
    padder.pad(split_into_blocks(code))
    return padder.shortfalls
