"""Delete or weaken each wait, s_nop, barrier and cache control of some kernels, and see whether the emulator notices.

    python -m tests.emulator.mutation [clang] [triton] [ours] [TARGET...]

Every mutant that survives is listed with the reason, which LLVM and a replay of the launch give."""

import sys
from collections import Counter
from enum import Enum
from functools import cached_property
from typing import NamedTuple

import rocroller as rr
from rocroller.amdgpu.code_object import read_code_object
from rocroller.amdgpu.encode import encode
from rocroller.amdgpu.isa import table
from rocroller.amdgpu.machine import NO_WAIT, PRELOAD_ENTRY, Instruction
from rocroller.amdgpu.printer import instruction_text
from rocroller.emulator.launch import Launch
from tests.emulator import foreign
from tests.emulator.replay import Replay
from tests.judges.llvm import hazard_findings
from tests.kernels import catalogue

LEAST_CAUGHT = 0.99
# The catalogue's own arguments for these are too small to reach the code for whole tiles and steady trips.
_LARGER = {
    "broadcast": tuple(map(catalogue.sample, [(300, 129), 300, 129])),
    "attention": tuple(catalogue.sample((1, 330, 64), "float16", seed) for seed in range(3)),
}


class Verdict(Enum):
    CAUGHT = "caught"
    IDLE_WAIT = "not needed: nothing depends on this wait"
    IDLE_NOP = "not needed: LLVM asks for no wait state here"
    IDLE_BARRIER = "not needed: no accesses that conflict meet across this barrier"
    NEVER_RUN = "missed: no wave of this launch runs it"
    OTHER_PATH = "missed: needed only on a path that no wave of this launch takes"
    FULL_COUNTER = "missed: it now has the largest count, which the emulator takes for a wait and the replay does not"
    UNEXPLAINED = "missed, although this launch needs it"

    @property
    def is_needed(self):
        return not self.name.startswith("IDLE")


class Mutant(NamedTuple):
    original: Instruction
    replacement: Instruction | None


def _weakenings(instruction, nop):
    """An s_nop stands in for what is deleted, so that the loss of a wait state does not give the mutant away."""
    row, modifiers = instruction.row, instruction.modifiers
    if row.name == "s_waitcnt":
        fields = [field for field in ("vmcnt", "lgkmcnt") if instruction.modifier(field) < NO_WAIT[field]]
        yield from (Instruction(row, (), {**modifiers, field: instruction.modifier(field) + 1}) for field in fields)
    if row is nop:
        yield None
        if instruction.operands[0]:
            yield Instruction(row, (instruction.operands[0] - 1,))
    elif row.name in ("s_waitcnt", "s_barrier") or "cache" in row.traits:
        yield Instruction(nop, (0,))


class Subject:
    """A launch and the mutants of its kernel. Running them changes no array."""

    def __init__(self, title, launch):
        self.title, self.launch = title, launch
        code_object = read_code_object(launch.code_object)
        kernel, self.target = code_object.kernel(launch.kernel), code_object.processor
        start = PRELOAD_ENTRY * bool(kernel.preloaded)
        self.addresses = {item: item.address for item in kernel.code if isinstance(item, Instruction)}
        first = next(n for n, item in enumerate(kernel.code) if self.addresses.get(item) == start)
        self.code = kernel.code[first:]
        self.offset = launch.code_object.index(code_object.code_bytes(launch.kernel)) + start
        instructions, nop = [item for item in self.code if item in self.addresses], table(self.target)["s_nop"]
        self.mutants = [Mutant(item, weaker) for item in instructions for weaker in _weakenings(item, nop)]

    def code_object(self, mutant):
        code = [mutant.replacement if item is mutant.original else item for item in self.code]
        data, text = self.launch.code_object, encode([item for item in code if item])
        return data[: self.offset] + text + data[self.offset + len(text) :]

    def is_caught(self, mutant):
        try:
            Launch(self.code_object(mutant), *self.launch[1:6], preload=True).run()
        except rr.KernelFault:
            return True
        return False

    @cached_property
    def replay(self):
        return Replay(self.launch)

    def objection(self, mutant):
        """The replay's, which knows of waits and barriers."""
        return self.replay.objection(self.addresses[mutant.original], mutant.replacement)

    def verdicts(self, mutants):
        survivors = [mutant for mutant in mutants if not self.is_caught(mutant)]
        verdicts = dict.fromkeys(mutants, Verdict.CAUGHT)
        if survivors:
            # LLVM's "barrier" findings ask for a wait before every barrier, whatever the addresses.
            judged = hazard_findings([self.launch.code_object, *map(self.code_object, survivors)])
            usual, *counts = (sum(finding.kind != "barrier" for finding in findings) for findings in judged)
            for mutant, count in zip(survivors, counts, strict=True):
                verdicts[mutant] = self._explain(mutant, llvm_objects=count > usual)
        return verdicts

    def _explain(self, mutant, llvm_objects):
        row, address = mutant.original.row, self.addresses[mutant.original]
        if not self.replay.reaches(address):
            return Verdict.NEVER_RUN
        if row.name == "s_nop":
            return Verdict.UNEXPLAINED if llvm_objects else Verdict.IDLE_NOP
        if "cache" in row.traits:
            return Verdict.OTHER_PATH if self.replay.repeats(address) else Verdict.UNEXPLAINED
        if self.objection(mutant):
            return Verdict.FULL_COUNTER if self._still_waits_at_the_largest_count(mutant) else Verdict.UNEXPLAINED
        if llvm_objects:
            return Verdict.OTHER_PATH
        return Verdict.IDLE_BARRIER if row.name == "s_barrier" else Verdict.IDLE_WAIT

    def _still_waits_at_the_largest_count(self, mutant):
        original, weaker = mutant
        if original.row.name != "s_waitcnt" or weaker.row is not original.row:
            return False
        is_largest = any(original.modifier(field) < weaker.modifier(field) == most for field, most in NO_WAIT.items())
        return is_largest and self.is_caught(Mutant(original, Instruction(table(self.target)["s_nop"], (0,))))

    def describe(self, mutant):
        before, after = (instruction_text(each, self.target) if each else "nothing" for each in mutant)
        return f"{self.title} on {self.target} at {self.addresses[mutant.original]:#x}: {before} -> {after}"


def clang_subjects(target, names=None):
    """Kernels that call functions are left out: moving their code would break the addresses that they compute."""
    for name in names or foreign.CLANG_CASES:
        if name not in ("call", "indirect"):
            yield Subject(name, foreign.clang_launch(name, target))


def triton_subjects(target, names=None):
    for name in names or foreign.TRITON_CASES:
        yield Subject(name, foreign.triton_launch(name, target))


def our_subjects(target, names=None):
    """Each kernel of a program, once the kernels before it have run."""
    for name in names or catalogue.CASES:
        case, seen = catalogue.CASES[name], set()
        args = _LARGER.get(name, case.args)
        compiled = rr.kernel(**case.options)(case.function).compile(*args, target=target)
        for each in compiled.launches(*args):
            launch = foreign.Launch(compiled.code_object, each.kernel, each.grid, each.workgroup, each.args, 0, None)
            if each.kernel not in seen:
                seen.add(each.kernel)
                yield Subject(f"{name} ({each.kernel})", launch)
            launch.run()


COMPILERS = {"clang": clang_subjects, "triton": triton_subjects, "ours": our_subjects}


def survey(subjects):
    """Judge every mutant, print the survivors, and count the verdicts."""
    tally = Counter()
    for subject in subjects:
        for mutant, verdict in subject.verdicts(subject.mutants).items():
            tally[verdict] += 1
            if verdict is not Verdict.CAUGHT:
                print(f"{subject.describe(mutant)}: {verdict.value}", flush=True)
    return tally


def share_caught(tally):
    return tally[Verdict.CAUGHT] / sum(count for verdict, count in tally.items() if verdict.is_needed)


def main(words):
    if unknown := set(words) - {*COMPILERS, *foreign.TARGETS}:
        return f"{', '.join(unknown)}: choose from {', '.join([*COMPILERS, *foreign.TARGETS])}"
    compilers, targets = ([word for word in words if word in known] or known for known in (COMPILERS, foreign.TARGETS))
    tallies = {name: sum((survey(COMPILERS[name](target)) for target in targets), Counter()) for name in compilers}
    total = sum(tallies.values(), Counter())
    for name, tally in (tallies | {"all": total}).items():
        counts = ", ".join(f"{tally[verdict]} {verdict.name.lower()}" for verdict in Verdict if tally[verdict])
        print(f"{name}: {share_caught(tally):.2%} of the needed mutants are caught ({counts})")
    return int(share_caught(total) < LEAST_CAUGHT or total[Verdict.UNEXPLAINED] > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
