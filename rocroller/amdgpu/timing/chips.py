"""The chips that stand for each processor, and how many workgroups one of their compute units holds."""

from __future__ import annotations

from typing import NamedTuple

from rocroller.amdgpu.descriptor import scalar_registers, vector_registers
from rocroller.amdgpu.machine import Kernel
from rocroller.amdgpu.targets import SIMDS, TARGETS, WAVE

MOST_WAVES = 8  # on a SIMD; this and the allocation rules are from the instruction set guides
_REGISTER_UNIT = 8
_SGPRS_OF_MOST_WAVES = 100


class Chip(NamedTuple):
    """Bandwidths are peaks, in bytes per cycle at the peak clock."""

    name: str
    memory_bandwidth: float  # of the whole chip. ROCm's hardware specifications
    l2_bandwidth: float  # for each compute unit. Assumed: each L2 channel moves 128 bytes a cycle
    lds_unit: int  # in which LDS is allocated. The guides


CHIPS = {
    "gfx90a": Chip("one die of an MI250X", 1.6e12 / 1.7e9, 32 * 128 / 110, 512),
    "gfx942": Chip("MI300X", 5.3e12 / 2.1e9, 16 * 128 / 38, 512),
    "gfx950": Chip("MI355X", 8.0e12 / 2.4e9, 16 * 128 / 32, 1280),
}


class Occupancy(NamedTuple):
    workgroups: int  # on a compute unit; 0 if even one does not fit
    waves_per_simd: int
    limit: str  # what keeps it from being higher


def occupancy(kernel: Kernel, processor: str, workgroup_size: int, dynamic_lds: int = 0) -> Occupancy:
    target, waves = TARGETS[processor], -(-workgroup_size // WAVE)
    registers = -(-vector_registers(kernel) // _REGISTER_UNIT) * _REGISTER_UNIT
    waves_by = {
        "wave slots": MOST_WAVES,
        "vector registers": target.lane_registers // registers,
        "scalar registers": MOST_WAVES - (scalar_registers(kernel) > _SGPRS_OF_MOST_WAVES),
    }
    workgroups_by = {limit: SIMDS * per_simd // waves for limit, per_simd in waves_by.items()}
    if lds_units := -(-(kernel.lds_bytes + dynamic_lds) // CHIPS[processor].lds_unit):
        workgroups_by["LDS"] = target.shared_bytes // CHIPS[processor].lds_unit // lds_units
    limit = min(workgroups_by, key=workgroups_by.__getitem__)
    return Occupancy(workgroups_by[limit], -(-workgroups_by[limit] * waves // SIMDS), limit)
