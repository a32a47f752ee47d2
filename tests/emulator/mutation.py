"""Delete or weaken each wait, s_nop and barrier of some kernels, and see whether the emulator notices.

    python -m tests.emulator.mutation [TARGET...]

A mutant that survives is harmless if the launch never runs it, or if LLVM too finds nothing missing from it. The
others are listed."""

import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from typing import NamedTuple

from rocroller.amdgpu.code_object import read_code_object
from rocroller.amdgpu.encode import encode
from rocroller.amdgpu.machine import NO_WAIT, PRELOAD_ENTRY, Instruction
from rocroller.amdgpu.printer import instruction_text
from rocroller.ir.errors import KernelFault
from tests.emulator.foreign import CLANG_CASES, TARGETS, TRITON_CASES, clang_launch, triton_launch
from tests.judges import check_hazards


class Mutant(NamedTuple):
    original: Instruction
    replacement: Instruction | None


def _weakenings(instruction):
    row, modifiers = instruction.row, instruction.modifiers
    if row.name == "s_waitcnt":
        fields = [field for field in ("vmcnt", "lgkmcnt") if instruction.modifier(field) < NO_WAIT[field]]
        yield from (Instruction(row, (), {**modifiers, field: instruction.modifier(field) + 1}) for field in fields)
    elif row.name == "s_nop" and instruction.operands[0]:
        yield Instruction(row, (instruction.operands[0] - 1,))
    if row.name in ("s_waitcnt", "s_nop", "s_barrier", "buffer_wbl2", "buffer_inv", "buffer_wbinvl1_vol"):
        yield None


class Subject:
    """A launch, made afresh by `make`, and the mutants of its kernel."""

    def __init__(self, make):
        self.make, launch = make, make()
        self.data, self.name = launch.code_object, launch.kernel
        code_object = read_code_object(self.data)
        kernel, self.target = code_object.kernel(self.name), code_object.processor
        start = PRELOAD_ENTRY * bool(kernel.preloaded)
        first = next(n for n, item in enumerate(kernel.code) if getattr(item, "address", None) == start)
        self.code = kernel.code[first:]
        self.offset = self.data.index(code_object.code_bytes(self.name)) + start
        instructions = [item for item in self.code if isinstance(item, Instruction)]
        self.mutants = [Mutant(item, weaker) for item in instructions for weaker in _weakenings(item)]

    def code_object(self, mutant):
        code = [mutant.replacement if item is mutant.original else item for item in self.code]
        text = encode([item for item in code if item])
        return self.data[: self.offset] + text + self.data[self.offset + len(text) :]

    def is_caught(self, mutant):
        try:
            self.make()._replace(code_object=self.code_object(mutant)).run()
        except KernelFault:
            return True
        return False

    def llvm_objects_to(self, mutants):
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, f"{n}.hsaco") for n in range(len(mutants))]
            for path, mutant in zip(paths, mutants, strict=True):
                path.write_bytes(self.code_object(mutant))
            return check_hazards.check_all(paths) if paths else []

    def describe(self, mutant):
        before, after = (instruction_text(each, self.target) if each else "nothing" for each in mutant)
        return f"{self.name} on {self.target} at {mutant.original.address:#x}: {before} -> {after}"


def main(targets):
    tally = Counter()
    for target in targets:
        makers = [partial(clang_launch, name, target) for name in CLANG_CASES if name != "call"]
        makers += [partial(triton_launch, name, target) for name in TRITON_CASES]
        for subject in map(Subject, makers):
            survivors = [mutant for mutant in subject.mutants if not subject.is_caught(mutant)]
            tally["caught"] += len(subject.mutants) - len(survivors)
            for mutant, findings in zip(survivors, subject.llvm_objects_to(survivors), strict=True):
                print(subject.describe(mutant), *findings[:1], flush=True)
    print(tally)


if __name__ == "__main__":
    main(sys.argv[1:] or TARGETS)
