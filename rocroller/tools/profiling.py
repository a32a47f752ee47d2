"""`rr.profile`: the cycle model's report on a kernel's call."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from rocroller.compiler.arguments import Spec
from rocroller.compiler.compiled import Compiled, LaunchInfo
from rocroller.compiler.kernel import Kernel, KernelOnGrid
from rocroller.ir.errors import TargetError, describe
from rocroller.runtime import devices
from rocroller.runtime.frameworks import operand_of
from rocroller.runtime.views import ALIGNMENT

if TYPE_CHECKING:
    from rocroller.emulator.profiling.report import Profile


def profile(
    kernel: Kernel | KernelOnGrid | Compiled, /, *args: Any, target: str | None = None, **kwargs: Any
) -> Profile:
    """Model the cycles that a call would take on an AMD GPU. No GPU is needed.

    The target defaults to that of the AMD device that `rr.device` or ROCROLLER_DEVICE names, or else to gfx942.
    Any array may be an `rr.spec`, which reads as zeros. No argument is changed."""
    from rocroller.emulator import Blank
    from rocroller.emulator.profiling.report import Profile

    compiled = _compiled(kernel, args, kwargs, target)
    launches = compiled._launches(args, kwargs, allocates=False)
    modelled = _modelled(compiled, launches)
    following = [n for n, each in enumerate(modelled) if n and any(launch.follows_blanks for launch in each.launches)]
    if following:  # their paths depend on what earlier launches make, which takes real arguments to find out
        launches = compiled.launches(*args, **kwargs)
        if not any(isinstance(arg, Blank) for launch in launches for arg in _emulated(launch.args)):
            modelled = _modelled_after_running(compiled, launches, following[-1])
    return Profile(tuple(launch for each in modelled for launch in each.launches))


def _modelled(compiled: Compiled, launches: Sequence[LaunchInfo]) -> list[Profile]:
    from rocroller import emulator

    by_identity = {
        key: emulator.profile(compiled.code_object, each.kernel, each.grid, each.workgroup, _emulated(each.args))
        for key, each in {_identity(launch): launch for launch in launches}.items()
    }
    return [by_identity[_identity(launch)] for launch in launches]


def _modelled_after_running(compiled: Compiled, launches: Sequence[LaunchInfo], count: int) -> list[Profile]:
    """The first `count` launches are also run whole, on copies of the arrays."""
    from rocroller import emulator

    originals = {id(arg): arg for launch in launches for arg in launch.args}
    copies = dict(zip(originals, map(_private, _emulated(originals.values())), strict=True))
    launches = [launch._replace(args=tuple(copies[id(arg)] for arg in launch.args)) for launch in launches]
    modelled = []
    for launch in launches[:count]:
        modelled += _modelled(compiled, [launch])
        emulator.run(compiled.code_object, launch.kernel, launch.grid, launch.workgroup, launch.args)
    return modelled + _modelled(compiled, launches[count:])


def _private(arg: Any) -> Any:
    """A copy of a writable array, with its strides and its alignment."""
    if not isinstance(arg, np.ndarray) or not arg.flags.writeable or not arg.size:
        return arg
    low, high = byte_bounds(arg)
    memory = np.zeros(high - low + ALIGNMENT, np.uint8)
    offset = (low - memory.ctypes.data) % ALIGNMENT + arg.ctypes.data - low
    copy = np.ndarray(arg.shape, arg.dtype, memory, offset, arg.strides)
    copy[...] = arg
    return copy


def _default_target() -> str:
    named = devices.requested()
    is_amd = named and named.architecture in devices.AMD_ARCHITECTURES
    return named.architecture if named and is_amd else devices.DEFAULT_ARCHITECTURE


def _compiled(kernel: object, args: tuple[Any, ...], kwargs: dict[str, Any], target: str | None) -> Compiled:
    if not isinstance(kernel, Kernel | KernelOnGrid | Compiled):
        cause = f"rr.profile takes a kernel, not a {type(kernel).__name__}."
        raise TypeError(describe(cause, fix="decorate the function with @rr.kernel"))
    if isinstance(kernel, Compiled):
        if target not in (None, kernel.target):
            raise TargetError.at(f"Kernel {kernel.name} was compiled for {kernel.target}, not {target}.")
        compiled = kernel
    else:
        compiled = kernel.compile(*args, target=target or _default_target(), **kwargs)
    if compiled.target not in devices.AMD_ARCHITECTURES:
        raise TargetError.at(f"There is no cycle model of {compiled.target}.", fix="profile for an AMD target")
    return compiled


def _identity(launch: LaunchInfo) -> Hashable:
    """Equal for the launches of a loop on the host that do the same."""
    args = tuple(arg.tobytes() if isinstance(arg, np.generic) else id(arg) for arg in launch.args)
    return launch.kernel, launch.grid, args


def _emulated(args: Iterable[Any]) -> list[Any]:
    """Of an array on a GPU, only the extent is used."""
    from rocroller.emulator import Blank

    def stand_in(arg: Any) -> Any:
        if isinstance(arg, Spec):
            return Blank(math.prod(arg.shape) * arg.dtype.itemsize)
        if isinstance(arg, np.ndarray | np.generic) or (operand := operand_of(arg, "An argument")) is None:
            return arg
        view = operand.view
        return view.ndarray() if view.gpu is None else Blank(view.reach()[1] - view.address)

    return [stand_in(arg) for arg in args]
