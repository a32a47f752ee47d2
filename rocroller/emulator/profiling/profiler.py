"""Profile anyone's AMD code object."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rocroller.amdgpu.timing.launch import model_launch
from rocroller.emulator.launch import Size
from rocroller.emulator.profiling.report import Profile
from rocroller.emulator.profiling.tracing import sample_launch


def profile(
    code_object: bytes, kernel: str, grid: Size, workgroup: Size, args: Sequence[Any], dynamic_lds: int = 0
) -> Profile:
    """Model the cycles of a launch. The arguments are those of `run`, and a `Blank` may stand for an array.

    Only a few workgroups are traced, and no argument is changed."""
    sample = sample_launch(code_object, kernel, grid, workgroup, args, dynamic_lds)
    return Profile((model_launch(sample),) if sample else ())
