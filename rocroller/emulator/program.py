"""A kernel's decoded instructions, each bound to the function that executes it."""

from __future__ import annotations

from functools import lru_cache, partial
from itertools import pairwise

from rocroller.amdgpu.code_object import read_code_object
from rocroller.amdgpu.decode import decode
from rocroller.amdgpu.hazards import missing_wait_states
from rocroller.amdgpu.machine import Code, Instruction, Kernel, Label
from rocroller.amdgpu.printer import instruction_text
from rocroller.amdgpu.registers import Register
from rocroller.amdgpu.targets import TARGETS
from rocroller.emulator.abi import first_mode
from rocroller.emulator.batch import Batch, Execute
from rocroller.emulator.findings import Finding, Unsupported
from rocroller.emulator.instructions import bind
from rocroller.emulator.instructions.operands import Context, nothing
from rocroller.emulator.instructions.transfers import observes
from rocroller.emulator.waves import DX10_CLAMP, USUAL_MODE
from rocroller.ir.errors import CodeObjectError

_DYNAMIC_STACK = 1024  # bytes for each lane of a kernel that recurses, as HIP gives by default
_MOST_SCRATCH, _MOST_KERNARG = 1 << 17, 1 << 20  # what a lane can be given, and what a scalar load's offset reaches
_STEERING = frozenset({"s_barrier", "s_setpc_b64", "s_swappc_b64"})


class Step:
    """An instruction ready to run. The scheduler itself carries out those that `steer` waves."""

    __slots__ = ("address", "execute", "instruction", "joins", "next", "reads", "steers", "target", "touched", "writes")
    execute: Execute

    def __init__(self, instruction: Instruction, address: int) -> None:
        row, operands = instruction.row, instruction.operands
        self.instruction = instruction
        self.address = address  # in the code object's image
        self.reads = row.implicit_read_mask | _mask([operands[position] for position in row.reads])
        self.writes = row.implicit_write_mask | _mask([operands[position] for position in row.writes])
        self.touched = self.reads | self.writes
        self.steers = row.name in _STEERING or not row.traits.isdisjoint(("branch", "end"))
        self.joins = False  # a branch leads here
        self.next: Step | None = None
        self.target: Step | None = None


def _mask(operands: list[object]) -> int:
    mask = 0
    for operand in operands:
        if isinstance(operand, Register):
            mask |= operand.mask
    return mask


def _raising(error: type[Exception], cause: str) -> Execute:
    def execute(batch: Batch) -> None:
        raise error(cause)

    return execute


def _check_sizes(kernel: Kernel, processor: str) -> None:
    for what, size, limit in (
        ("LDS", kernel.lds_bytes, TARGETS[processor].shared_bytes),
        ("scratch for each lane", kernel.scratch_bytes, _MOST_SCRATCH),
        ("arguments", kernel.kernarg_size, _MOST_KERNARG),
    ):
        if size > limit:
            raise CodeObjectError(f"{kernel.name} asks for {size} bytes of {what}, and {processor} allows {limit}.")


class Program:
    def __init__(self, code_object: bytes, name: str) -> None:
        self.code_object = read_code_object(code_object)
        self.processor = self.code_object.processor
        self.kernel = self.code_object.kernel(name)
        self.entry = self.code_object.entry(name)
        records = self.code_object.metadata["amdhsa.kernels"]
        if any(record[".name"] == name and record.get(".uses_dynamic_stack") for record in records):
            self.kernel.scratch_bytes = max(self.kernel.scratch_bytes, _DYNAMIC_STACK)
        _check_sizes(self.kernel, self.processor)
        instructions = [item for item in self.kernel.code if isinstance(item, Instruction)]
        names = {instruction.row.name for instruction in instructions}
        calls = "s_swappc_b64" in names  # a function may do anything
        sets_mode = calls or any(name.startswith("s_setreg") for name in names)
        self.retries_atomics = calls or any("cmpswap" in name for name in names)
        self.observes = calls or any(observes(instruction, self.processor) for instruction in instructions)
        self.usual_mode = first_mode(self.kernel) & ~DX10_CLAMP == USUAL_MODE and not sets_mode
        # Our own kernels, which carry their source lines, are also held to the safe rules that LLVM does not follow.
        self.strict = any(instruction.line for instruction in instructions)
        self.steps: dict[int, Step] = {}
        self._link(self.kernel.code)

    def at(self, address: int) -> Step:
        """The step at an address of the image. Functions are decoded when they are first called."""
        if address not in self.steps:
            if address % 4 or not 0 <= address < len(self.code_object.image):
                raise Finding("jumps outside the code object")
            code = decode(self.code_object.image, self.processor, entries=(address,))
            for item in code:
                if isinstance(item, Instruction):
                    item.address -= self.entry
            self._link(code)
        return self.steps[address]

    def describe(self, instruction: Instruction) -> str:
        return f"`{instruction_text(instruction, self.processor)}` at {instruction.address:+#x}"

    def _link(self, code: Code) -> None:
        steps = {item: Step(item, self.entry + item.address) for item in code if isinstance(item, Instruction)}
        labelled: dict[Label, Step] = {}
        following = None
        for item in reversed(code):
            if isinstance(item, Instruction):
                following = steps[item]
            elif following:
                labelled[item], following.joins = following, True
        for step, after in pairwise(steps.values()):
            step.next = after
        indexing = 0  # compilers turn it on and off within one block
        for instruction, step in steps.items():
            if instruction.row.name.startswith("s_set_gpr_idx"):
                indexing = instruction.operands[1] if instruction.operands else 0
            if "branch" in instruction.row.traits:
                step.target = next((labelled[op] for op in instruction.operands if isinstance(op, Label)), None)
            step.execute = partial(self._bind_and_execute, step, indexing)
            self.steps.setdefault(step.address, step)
        for instruction, earlier, missing, rule in missing_wait_states(
            code, self.processor, xnack=self.code_object.xnack, strict=self.strict
        ):
            cause = f"needs {missing} more wait state{'s' * (missing > 1)} after {self.describe(earlier)}: {rule}"
            steps[instruction].execute = _raising(Finding, cause)

    def _bind_and_execute(self, step: Step, indexing: int, batch: Batch) -> None:
        """An instruction is bound when a wave first reaches it."""
        step.execute = self._bind(step, indexing)
        step.execute(batch)

    def _bind(self, step: Step, indexing: int) -> Execute:
        ecc = ":sramecc-" not in self.code_object.target
        context = Context(self.processor, self.strict, self.usual_mode, self.kernel, indexing, step.address, ecc)
        try:
            for operand in step.instruction.operands:
                if isinstance(operand, Register):
                    context.check_granted(operand)
            return nothing if step.steers else bind(step.instruction, context)
        except (Finding, Unsupported) as problem:
            return _raising(type(problem), str(problem))


@lru_cache(maxsize=16)
def load(code_object: bytes, name: str) -> Program:
    return Program(code_object, name)
