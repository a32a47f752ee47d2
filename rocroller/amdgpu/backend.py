"""The AMD back end: from lane programs to a code object."""

from __future__ import annotations

from functools import partial

from rocroller.amdgpu.allocation import Allocation, Budget, allocate
from rocroller.amdgpu.allocation.coalescing import coalesce
from rocroller.amdgpu.allocation.intervals import Intervals
from rocroller.amdgpu.code_object import write_code_object
from rocroller.amdgpu.descriptor import RESERVED_SGPRS, scalar_registers, vector_registers
from rocroller.amdgpu.finish import finish
from rocroller.amdgpu.machine import Kernel
from rocroller.amdgpu.scheduling import schedule
from rocroller.amdgpu.scheduling.rotation import rotate_loops
from rocroller.amdgpu.selection import select
from rocroller.amdgpu.targets import SIMDS, WAVE
from rocroller.amdgpu.timing.chips import REGISTER_UNIT, SGPRS_OF_MOST_WAVES, occupancy
from rocroller.amdgpu.virtual import Routine
from rocroller.ir.config import Config
from rocroller.ir.errors import ResourceError
from rocroller.ir.nodes import Node, Program
from rocroller.ir.plan import Binary, KernelInfo, kernels_of
from rocroller.ir.target import Target

_FREE_SGPRS = SGPRS_OF_MOST_WAVES - RESERVED_SGPRS
_LEAST_SPARE = (
    12  # vector registers: with fewer, the scheduler could hide too little for another wave to make up for it
)
# Registers that the scheduler leaves for the allocator to waste. The next is tried when one is too few.
_GAPS = (4, 8, 16, 512)


def compile_program(program: Program, target: Target, config: Config) -> Binary:
    kernels = [compile_kernel(node, target, config) for node in kernels_of(program)]
    code_object = write_code_object(kernels, target.name)
    return Binary(code_object, partial(_assembly, code_object), tuple(_info(kernel, target) for kernel in kernels))


def compile_kernel(node: Node, target: Target, config: Config, most: tuple[int, int] | None = None) -> Kernel:
    """`most` lowers the numbers of scalar and of vector registers that the kernel may use."""
    routine, kernel = select(node, target.name)
    routine.remove_unused()
    coalesce(routine)

    intervals = Intervals(routine.blocks, routine.entry)
    fewest_waves = -(-kernel.max_workgroup_size // (WAVE * SIMDS))
    sgprs, vectors = most or (_FREE_SGPRS, _registers_each(fewest_waves, target))
    peak = max(intervals.pressure("v", whole=True))
    if peak > 4 * target.lane_registers:
        cause = f"Each lane would keep {peak} words at once, and {target} has {vectors} registers for them."
        raise ResourceError.at(cause, node.line, "use a smaller tile, or a larger workgroup")
    waves = max(_waves(kernel, target, peak + _LEAST_SPARE), 1)
    budget = Budget(sgprs, vectors, min(_registers_each(waves, target), vectors), waves, waves == fewest_waves)
    if config.scheduler in (None, "priority") and rotate_loops(routine, budget.wanted - peak - _LEAST_SPARE):
        intervals = Intervals(routine.blocks, routine.entry)
    _schedule_and_allocate(routine, intervals, peak, budget, config).apply(kernel)
    return finish(kernel, target.name)


def _schedule_and_allocate(
    routine: Routine, intervals: Intervals, peak: int, budget: Budget, config: Config
) -> Allocation:
    """The boldest schedule that costs neither waves nor scratch memory, or else the one that costs least."""
    attempts = []
    for gaps in _GAPS:
        allowed = budget._replace(sgprs=budget.sgprs - 2 * gaps, wanted=budget.wanted - gaps)
        attempts.append(allocate(schedule(routine, intervals, allowed, config), budget))
        if (not attempts[-1].slots and attempts[-1].vectors <= budget.wanted) or peak >= budget.wanted - gaps:
            break
    return min(attempts, key=lambda attempt: (attempt.slots, attempt.vectors > budget.wanted))


def _registers_each(waves: int, target: Target) -> int:
    """The vector registers that each of this many waves on a SIMD can have."""
    return target.lane_registers // waves // REGISTER_UNIT * REGISTER_UNIT


def _waves(kernel: Kernel, target: Target, vectors: int, scalars: int = 0) -> int:
    return occupancy(target.name, kernel.max_workgroup_size, vectors, scalars, kernel.lds_bytes).waves_per_simd


def _info(kernel: Kernel, target: Target) -> KernelInfo:
    vectors, scalars = vector_registers(kernel), scalar_registers(kernel)
    waves = _waves(kernel, target, vectors, scalars)
    return KernelInfo(kernel.name, kernel.lds_bytes, vectors, scalars, waves, kernel.scratch_bytes // 4)


def _assembly(code_object: bytes) -> str:
    from rocroller.amdgpu.assembly import disassemble

    return disassemble(code_object)
