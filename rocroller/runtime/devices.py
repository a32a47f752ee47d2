"""The devices that kernels run on, by name, and which one a call uses."""

from __future__ import annotations

import atexit
import importlib
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import NamedTuple

from rocroller.ir.errors import DeviceError
from rocroller.runtime import reports
from rocroller.runtime.gpu import Gpu

AMD_ARCHITECTURES = ("gfx90a", "gfx942", "gfx950")
DEFAULT_ARCHITECTURE = "gfx942"
_VENDORS = ("cuda", "hip")  # CUDA first, since a machine with an NVIDIA card often has an integrated AMD GPU too


class Emulator(NamedTuple):
    architecture: str

    @property
    def name(self) -> str:
        return f"emulator:{self.architecture}"

    def runs(self, target: str) -> bool:
        return target == self.architecture


type Device = Emulator | Gpu

selection: ContextVar[Device | None] = ContextVar("rocroller_device", default=None)
_gpus: dict[tuple[str, int], Gpu] = {}
_first_gpu: list[Gpu | None] = []  # empty until we have looked
_opening = threading.RLock()


def gpu(vendor: str, ordinal: int) -> Gpu:
    if (vendor, ordinal) not in _gpus:
        with _opening:
            if (vendor, ordinal) not in _gpus:
                _gpus[vendor, ordinal] = importlib.import_module(f"rocroller.runtime.{vendor}").open_gpu(ordinal)
    return _gpus[vendor, ordinal]


def named(name: str) -> Device:
    if not isinstance(name, str):
        raise DeviceError.at(f"A device is named by a string, not by {name!r}.")
    kind, colon, detail = name.partition(":")
    if kind == "emulator" and (not colon or detail in AMD_ARCHITECTURES):
        return Emulator(detail or DEFAULT_ARCHITECTURE)
    if kind in _VENDORS and (not colon or detail.isdecimal()):
        return gpu(kind, int(detail or 0))
    emulators = ", ".join(f'"emulator:{architecture}"' for architecture in AMD_ARCHITECTURES)
    raise DeviceError.at(f"No device is named {name!r}.", fix=f'name one of "hip:0", "cuda:0", {emulators}')


@contextmanager
def device(name: str) -> Iterator[None]:
    """Run kernels, and put new arrays, on the named device: "hip:0", "cuda:0", or an emulator, as "emulator:gfx950".

    It holds in this thread or task, and overrides the environment variable ROCROLLER_DEVICE."""
    token = selection.set(named(name))
    try:
        yield
    finally:
        selection.reset(token)


def requested() -> Device | None:
    """The device that the user has named, if any."""
    if chosen := selection.get():
        return chosen
    name = os.environ.get("ROCROLLER_DEVICE")
    try:
        return named(name) if name else None
    except DeviceError as error:
        error.add_note(f"ROCROLLER_DEVICE is set to {name!r}.")
        raise


def default() -> Device:
    """The first GPU, else an emulator."""
    if not _first_gpu:
        with _opening:
            if not _first_gpu:
                _first_gpu.append(_find_gpu())
    return _first_gpu[0] or Emulator(DEFAULT_ARCHITECTURE)


def _find_gpu() -> Gpu | None:
    reasons: list[str] = []
    for vendor in _VENDORS:
        try:
            return gpu(vendor, 0)
        except DeviceError as error:
            reasons += getattr(error, "__notes__", ())
    import logging

    notice = f"rocroller: found no GPU, so kernels run on the {DEFAULT_ARCHITECTURE} emulator, which is far slower."
    logging.getLogger("rocroller").warning(" ".join([notice, *reasons]))
    return None


def synchronize() -> None:
    """Wait for all work on the GPUs in use, show what kernels printed, and raise the errors that they reported."""
    for each in list(_gpus.values()):
        each.synchronize()
    reports.deliver()


@atexit.register
def _report_at_exit() -> None:
    """What kernels printed or reported must not vanish with a program that never synchronised."""
    for each in _gpus.values():
        if each.logs or each.status_pages:
            with suppress(DeviceError):  # a fork's child, or a device that has already failed
                each.synchronize()
    reports.warn_of_undelivered()


def _after_fork() -> None:
    global _opening
    _opening = threading.RLock()
    reports.forget()
    for each in _gpus.values():
        type(each).forked = True


os.register_at_fork(after_in_child=_after_fork)
