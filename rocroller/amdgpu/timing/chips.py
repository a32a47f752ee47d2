"""The chips that stand for each processor, and how many workgroups one of their compute units holds.

Sources are named as in `costs`."""

from __future__ import annotations

from typing import NamedTuple

from rocroller.amdgpu.targets import PROCESSORS, SIMDS, TARGETS, WAVE

MOST_WAVES = 8  # guide: on a SIMD
REGISTER_UNIT = 8  # guide: vector registers are allocated this many at a time
SGPRS_OF_MOST_WAVES = 100  # LLVM: with more, a SIMD holds one wave fewer
CHIPS = {name: processor.chip for name, processor in PROCESSORS.items()}  # data sheets, and as `Chip` says


class Occupancy(NamedTuple):
    workgroups: int  # on a compute unit; 0 if even one does not fit
    waves_per_simd: int
    limit: str  # what keeps it from being higher


def occupancy(processor: str, workgroup_size: int, vectors: int, scalars: int, lds_bytes: int) -> Occupancy:
    """`vectors` and `scalars` are all the registers that count against a wave. Workgroups come and go whole."""
    target, waves, lds_unit = TARGETS[processor], -(-workgroup_size // WAVE), CHIPS[processor].lds_unit
    waves_by = {
        "wave slots": MOST_WAVES,
        "vector registers": target.lane_registers // (-(-max(vectors, 1) // REGISTER_UNIT) * REGISTER_UNIT),
        "scalar registers": MOST_WAVES - (scalars > SGPRS_OF_MOST_WAVES),
    }
    workgroups_by = {limit: SIMDS * per_simd // waves for limit, per_simd in waves_by.items()}
    if lds_bytes:
        workgroups_by["LDS"] = target.shared_bytes // lds_unit // -(-lds_bytes // lds_unit)
    limit = min(workgroups_by, key=workgroups_by.__getitem__)
    return Occupancy(workgroups_by[limit], -(-workgroups_by[limit] * waves // SIMDS), limit)
