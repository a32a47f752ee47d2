"""The wording that the terminal's table and the page share."""

from __future__ import annotations

import os
from collections.abc import Mapping

from rocroller.amdgpu.assembly import printable
from rocroller.amdgpu.descriptor import vector_registers
from rocroller.amdgpu.machine import Instruction
from rocroller.amdgpu.timing.chips import CHIPS, MOST_WAVES
from rocroller.amdgpu.timing.launch import KernelProfile
from rocroller.ir.errors import Line

CAVEAT = "These figures come from a cycle model, not from a GPU."


def title(launch: KernelProfile, times: int) -> str:
    repeats = f", launched {times} times" if times > 1 else ""
    return f"{printable(launch.kernel.name)} on {launch.processor} ({CHIPS[launch.processor].name}){repeats}"


def line_name(line: Line) -> str:
    return printable(f"{os.path.basename(line.file)}:{line.number}")


def place_of(instruction: Instruction) -> str:
    address = f"{instruction.address:+#x}"
    return f"{address} ({line_name(instruction.line)})" if instruction.line else address


def _size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1024
    return f"{count:.3g} TiB"


def figures(launch: KernelProfile) -> dict[str, str]:
    fit, traffic, kernel = launch.occupancy, launch.traffic, launch.kernel
    return {
        "Modelled cycles": f"{launch.cycles:,}",
        "Bound": launch.bound,
        "Matrix utilisation": f"{launch.matrix_utilization:.1%} of the {'hot loop' if launch.hot_loop else 'kernel'}",
        "Bank conflicts": f"{launch.bank_conflicts:,} cycles",
        "Workgroups": f"{launch.workgroups:,} of {launch.workgroup_size} lanes ({len(launch.works)} traced)",
        "Occupancy": f"{fit.waves_per_simd} of {MOST_WAVES} waves a SIMD, limited by {fit.limit}",
        "Resources": f"{vector_registers(kernel)} vector registers, {_size(launch.lds_bytes)} of LDS",
        "Bytes moved": f"{_size(traffic.l1)} through L1, {_size(traffic.l2)} L2, {_size(traffic.memory)} memory",
    }


def notes(launch: KernelProfile) -> list[str]:
    """What makes this profile less sure than others."""
    applies = {
        "Addresses or branches may depend on an array that was read as zeros.": launch.follows_blanks,
        "Waits for other workgroups are taken to end at once.": launch.skipped_waits,
    }
    return [note for note in applies if applies[note]]


def ranked(shares: Mapping[str, float]) -> list[tuple[str, float]]:
    """Largest first, without those that would be shown as 0%."""
    return sorted(((name, share) for name, share in shares.items() if share >= 0.005), key=lambda item: -item[1])
