"""GPU kernels written as NumPy code, compiled to AMD machine code or NVIDIA PTX.

`rocroller.public` lists the public names. They are imported on first use, so each layer works without the rest."""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from rocroller import emulator as emulator
    from rocroller import ops as ops
    from rocroller.public import *  # noqa: F403

__version__ = "0.1.0"
_SUBPACKAGES = "amdgpu compiler emulator frontend ir nvptx ops passes public runtime tools".split()  # noqa: SIM905


def __getattr__(name: str) -> _typing.Any:
    if name in _SUBPACKAGES:
        return _importlib.import_module(f"{__name__}.{name}")
    if name == "__all__" or not name.startswith("_"):
        public = _importlib.import_module(f"{__name__}.public")
        globals().update({each: getattr(public, each) for each in public.__all__}, __all__=public.__all__)
    if name not in globals():
        in_numpy = not name.startswith("_") and name in vars(_importlib.import_module("numpy"))
        hint = f". Kernels call NumPy's own functions: try `np.{name}`" * in_numpy
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}{hint}")
    return globals()[name]


def __dir__() -> list[str]:
    return sorted([*__getattr__("__all__"), "emulator", "ops"])
