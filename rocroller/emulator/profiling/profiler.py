"""Profile anyone's AMD code object."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import Any

from rocroller.amdgpu.timing.chips import occupancy
from rocroller.amdgpu.timing.launch import KernelProfile, model_launch
from rocroller.amdgpu.timing.work import Work
from rocroller.emulator.abi import Dimensions
from rocroller.emulator.launch import Launch, Size
from rocroller.emulator.profiling.report import Profile
from rocroller.ir.errors import ResourceError

_MOST_PAIRS, _SAMPLES_THAT_MAY_AGREE = 8, 4
_INSTRUCTIONS_TRACED = 20_000  # counting one wave of each; no further workgroup is traced once this many have been
_STRIDES = (0.6180339887, 0.7548776662, 0.5698402910)  # irrational, so that samples keep in step with no tiling


def profile(
    code_object: bytes, kernel: str, grid: Size, workgroup: Size, args: Sequence[Any], dynamic_lds: int = 0
) -> Profile:
    """Model the cycles of a launch. The arguments are those of `run`, and a `Blank` may stand for an array.

    Only a few workgroups are run, and no argument is changed."""
    modelled = profile_launch(code_object, kernel, grid, workgroup, args, dynamic_lds)
    return Profile(() if modelled is None else (modelled,))


def _samples(grid: Dimensions) -> Iterator[list[Dimensions]]:
    """Every workgroup once, in an order whose first few are spread evenly.

    Each comes with its mirror image, so work that grows along the grid, as causal attention's does, averages out."""
    seen: set[Dimensions] = set()
    for n in count():
        if len(seen) == math.prod(grid):
            return
        x, y, z = (int((0.2 + n * stride) % 1 * size) for size, stride in zip(grid, _STRIDES, strict=True))
        if (x, y, z) not in seen:
            pair = {(x, y, z), (grid[0] - 1 - x, grid[1] - 1 - y, grid[2] - 1 - z)}
            seen |= pair
            yield sorted(pair)


def profile_launch(
    code_object: bytes, name: str, grid: Size, workgroup: Size, args: Sequence[Any], dynamic_lds: int
) -> KernelProfile | None:
    """None if the grid is empty."""
    launch = Launch(code_object, name, grid, workgroup, args, dynamic_lds, preload=True)
    kernel, processor, dispatch = launch.program.kernel, launch.program.processor, launch.dispatch
    size = math.prod(dispatch.workgroup)
    fit = occupancy(kernel, processor, size, dynamic_lds)
    if not fit.workgroups:
        raise ResourceError.at(f"A workgroup of {size} lanes of {name} needs more {fit.limit} than {processor} has.")
    works: list[Work] = []
    for pair in islice(_samples(dispatch.grid), _MOST_PAIRS):
        works += map(Work, launch.trace(pair))
        all_alike = len(works) >= _SAMPLES_THAT_MAY_AGREE and len({work.length for work in works}) == 1
        if all_alike or sum(len(work.waves[0]) for work in works) >= _INSTRUCTIONS_TRACED:
            break
    if not works:
        return None
    arrays = [(region.start, region.end) for region in launch.device.memory.regions]
    lds_bytes = kernel.lds_bytes + dynamic_lds
    return model_launch(kernel, processor, math.prod(dispatch.grid), size, lds_bytes, fit, works, arrays)
