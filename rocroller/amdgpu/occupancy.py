"""How many waves share a SIMD, and how many registers that leaves each."""

from __future__ import annotations

from rocroller.amdgpu.descriptor import RESERVED_SGPRS
from rocroller.amdgpu.machine import Kernel
from rocroller.amdgpu.targets import SIMDS, TARGETS, WAVE

MOST_WAVES = 8
MOST_COUNTED_SGPRS = 100  # with more, a SIMD holds one wave fewer
FREE_SGPRS = MOST_COUNTED_SGPRS - RESERVED_SGPRS
_SIMD_REGISTERS, _REGISTER_UNIT = 512, 8
_LDS_UNITS = {"gfx90a": 512, "gfx942": 512, "gfx950": 1280}


def registers_each(waves: int) -> int:
    """The vector registers that each of this many waves on a SIMD can have."""
    return _SIMD_REGISTERS // waves // _REGISTER_UNIT * _REGISTER_UNIT


def fewest_waves(kernel: Kernel) -> int:
    """On the fullest SIMD, with one workgroup on a compute unit."""
    return -(-kernel.max_workgroup_size // (WAVE * SIMDS))


def occupancy(kernel: Kernel, processor: str, vectors: int, scalars: int = 0) -> int:
    """The waves on the fullest SIMD, when each has these counted registers. Workgroups come and go whole."""
    by_registers = _SIMD_REGISTERS // (max(vectors, 1) + -max(vectors, 1) % _REGISTER_UNIT)
    most = min(MOST_WAVES - (scalars > MOST_COUNTED_SGPRS), by_registers)
    waves = -(-kernel.max_workgroup_size // WAVE)
    workgroups = most * SIMDS // waves
    if kernel.lds_bytes:
        granted = kernel.lds_bytes + -kernel.lds_bytes % _LDS_UNITS[processor]
        workgroups = min(workgroups, TARGETS[processor].shared_bytes // granted)
    return -(-workgroups * waves // SIMDS)
