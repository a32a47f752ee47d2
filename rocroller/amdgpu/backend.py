"""The AMD back end: from lane programs to a code object."""

from __future__ import annotations

from functools import partial

from rocroller.amdgpu.allocation import Budget, allocate
from rocroller.amdgpu.allocation.coalescing import coalesce
from rocroller.amdgpu.allocation.intervals import Intervals
from rocroller.amdgpu.code_object import write_code_object
from rocroller.amdgpu.descriptor import scalar_registers, vector_registers
from rocroller.amdgpu.finish import finish
from rocroller.amdgpu.machine import Kernel
from rocroller.amdgpu.occupancy import FREE_SGPRS, fewest_waves, occupancy, registers_each
from rocroller.amdgpu.scheduling import schedule
from rocroller.amdgpu.selection import select
from rocroller.ir.config import Config
from rocroller.ir.errors import ResourceError
from rocroller.ir.nodes import Node, Program
from rocroller.ir.plan import Binary, KernelInfo, kernels_of
from rocroller.ir.target import Target

_LEAST_SPARE = 8  # vector registers: with fewer, the scheduler could hide too little for another wave to make up for it
_GAPS = 4  # registers that alignment is expected to waste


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
    pressures = {file: intervals.pressure(file) for file in "sv"}
    sgprs, vectors = most or (FREE_SGPRS, registers_each(fewest_waves(kernel)))
    peak = max(pressures["v"])
    if peak > 4 * target.lane_registers:
        cause = f"Each lane would keep {peak} words at once, and {target} has {vectors} registers for them."
        raise ResourceError.at(cause, node.line, "use a smaller tile, or a larger workgroup")
    waves = occupancy(kernel, target.name, peak + _LEAST_SPARE + _GAPS)
    wanted = min(registers_each(max(waves, 1)), vectors)

    schedule(routine.blocks, pressures, {"s": sgprs - 2 * _GAPS, "v": wanted - _GAPS}, config)
    allocate(routine, kernel, Budget(sgprs, vectors, wanted))
    return finish(kernel, target.name)


def _info(kernel: Kernel, target: Target) -> KernelInfo:
    vectors, scalars = vector_registers(kernel), scalar_registers(kernel)
    waves = occupancy(kernel, target.name, vectors, scalars)
    return KernelInfo(kernel.name, kernel.lds_bytes, vectors, scalars, waves, kernel.scratch_bytes // 4)


def _assembly(code_object: bytes) -> str:
    from rocroller.amdgpu.assembly import disassemble

    return disassemble(code_object)
