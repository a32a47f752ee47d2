"""Targets by name, and the back end of each. A back end is imported only when it is used."""

from __future__ import annotations

import functools
import importlib
from dataclasses import replace
from types import ModuleType

from rocroller.ir.errors import TargetError
from rocroller.ir.target import Target
from rocroller.runtime.devices import Device, Emulator

_VENDORS = {"gfx": "rocroller.amdgpu", "sm_": "rocroller.nvptx"}  # by the start of a target's name


def _targets_of(package: str) -> dict[str, Target]:
    targets: dict[str, Target] = importlib.import_module(f"{package}.targets").TARGETS
    return targets


def named(name: str) -> Target:
    if isinstance(name, str) and name[:3] in _VENDORS and name in (targets := _targets_of(_VENDORS[name[:3]])):
        return targets[name]
    known = ", ".join(repr(name) for package in _VENDORS.values() for name in _targets_of(package))
    raise TargetError.at(f"No target is named {name!r}.", fix=f"name one of {known}")


@functools.cache
def of_device(device: Device) -> Target:
    """The device's target, with its own size: chips of one architecture differ."""
    target = named(device.architecture)
    if isinstance(device, Emulator):
        return target
    return replace(target, compute_units=device.compute_units, shared_bytes=device.shared_bytes)


def backend_of(target: Target) -> ModuleType:
    return importlib.import_module(f"{_VENDORS[target.name[:3]]}.backend")
