"""`rr.profile`: the cycle model's report on a kernel's call."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from rocroller.compiler.arguments import Spec
from rocroller.compiler.compiled import Compiled, LaunchInfo
from rocroller.compiler.kernel import Kernel, KernelOnGrid
from rocroller.ir.errors import TargetError, describe

if TYPE_CHECKING:
    from rocroller.emulator.profiling.report import Profile

_DEFAULT_TARGET = "gfx942"


def profile(
    kernel: Kernel | KernelOnGrid | Compiled, /, *args: Any, target: str | None = None, **kwargs: Any
) -> Profile:
    """Model the cycles that a call would take on an AMD GPU, by default gfx942. No GPU is needed.

    Any array may be an `rr.spec`, which reads as zeros. No argument is changed."""
    from rocroller.emulator.profiling.profiler import profile as profile_launch
    from rocroller.emulator.profiling.report import Profile

    compiled = _compiled(kernel, args, kwargs, target)
    launches = compiled.launches(*args, **kwargs)
    modelled = {
        key: profile_launch(compiled.code_object, each.kernel, each.grid, each.workgroup, _emulated(each.args))
        for key, each in {_identity(launch): launch for launch in launches}.items()
    }
    return Profile(tuple(found for launch in launches for found in modelled[_identity(launch)].launches))


def _compiled(kernel: object, args: tuple[Any, ...], kwargs: dict[str, Any], target: str | None) -> Compiled:
    if not isinstance(kernel, Kernel | KernelOnGrid | Compiled):
        cause = f"rr.profile takes a kernel, not a {type(kernel).__name__}."
        raise TypeError(describe(cause, fix="decorate the function with @rr.kernel"))
    if isinstance(kernel, Compiled):
        if target not in (None, kernel.target):
            raise TargetError.at(f"Kernel {kernel.name} was compiled for {kernel.target}, not {target}.")
        compiled = kernel
    else:
        compiled = kernel.compile(*args, target=target or _DEFAULT_TARGET, **kwargs)
    if not compiled.target.startswith("gfx"):
        raise TargetError.at(f"There is no cycle model of {compiled.target}.", fix="profile for an AMD target")
    return compiled


def _identity(launch: LaunchInfo) -> Hashable:
    """Equal for the launches of a loop on the host that do the same."""
    args = tuple(arg.tobytes() if isinstance(arg, np.generic) else id(arg) for arg in launch.args)
    return launch.kernel, launch.grid, args


def _emulated(args: tuple[Any, ...]) -> list[Any]:
    """Of an array on a GPU, only the extent is used."""
    from rocroller.emulator import Blank
    from rocroller.runtime.frameworks import operand_of

    def stand_in(arg: Any) -> Any:
        if isinstance(arg, Spec):
            return Blank(math.prod(arg.shape) * arg.dtype.itemsize)
        if isinstance(arg, np.ndarray | np.generic) or (operand := operand_of(arg, "An argument")) is None:
            return arg
        view = operand.view
        return view.ndarray() if view.gpu is None else Blank(view.reach()[1] - view.address)

    return [stand_in(arg) for arg in args]
