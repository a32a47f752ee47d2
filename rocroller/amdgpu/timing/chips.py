"""The chips that stand for each processor, and how many workgroups one of their compute units holds.

Sources are named as in `costs`."""

from __future__ import annotations

from typing import NamedTuple

from rocroller.amdgpu.targets import SIMDS, TARGETS, WAVE

MOST_WAVES = 8  # guide: on a SIMD
REGISTER_UNIT = 8  # guide: vector registers are allocated this many at a time
SGPRS_OF_MOST_WAVES = 100  # LLVM: with more, a SIMD holds one wave fewer


class Chip(NamedTuple):
    """Bandwidths are peaks, in bytes per cycle at the peak clock."""

    name: str
    memory_bandwidth: float  # data sheets: of the whole chip
    l2_bandwidth: float  # assumed: a compute unit's part of 16 or 32 channels, each of 128 bytes
    line: int  # Gluon: the L1 takes as long over a part of a line as over all of it. assumed for gfx90a
    loads_in_flight: int  # Gluon: the bytes of the L1, and of a queue of twelve 1 KiB loads before it
    lds_unit: int  # guide: in which LDS is allocated


CHIPS = {  # data sheets, and as above
    "gfx90a": Chip("one die of an MI250X", 1.6e12 / 1.7e9, 32 * 128 / 110, 64, 28 << 10, 512),
    "gfx942": Chip("MI300X", 5.3e12 / 2.1e9, 16 * 128 / 38, 128, 44 << 10, 512),
    "gfx950": Chip("MI355X", 8.0e12 / 2.4e9, 16 * 128 / 32, 128, 44 << 10, 1280),
}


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
