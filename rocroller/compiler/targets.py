"""Targets by name, and the back end of each. A back end is imported only when it is used."""

from __future__ import annotations

import functools
import importlib
import re
from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType

from rocroller.ir.errors import CodeObjectError, TargetError
from rocroller.ir.plan import KernelInfo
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


def description(target: Target) -> tuple[str, int, int]:
    """Its name and its size, since chips of one architecture differ."""
    return target.name, target.compute_units, target.shared_bytes


@functools.cache
def described(name: str, compute_units: int, shared_bytes: int) -> Target:
    return replace(named(name), compute_units=compute_units, shared_bytes=shared_bytes)


def of_device(device: Device) -> Target:
    if isinstance(device, Emulator):
        return named(device.architecture)
    return described(device.architecture, device.compute_units, device.shared_bytes)


def assembly_of(target: Target, code_object: bytes) -> str:
    if not is_amd(target):
        return code_object.decode()
    from rocroller.amdgpu.assembly import disassemble

    return disassemble(code_object)


def replacements(target: Target, old: bytes, new: bytes, kernels: Sequence[KernelInfo]) -> tuple[KernelInfo, ...]:
    """What is known of the kernels of an edited code object, which must be launched as the old ones are."""
    expected, found = _interfaces(target, old), _interfaces(target, bytes(new))
    for kernel in kernels:
        if kernel.name not in found:
            raise CodeObjectError.at(f"The code object has no kernel {kernel.name}, only {sorted(found)}.")
        if found[kernel.name] != expected[kernel.name]:
            raise CodeObjectError.at(f"The code object's {kernel.name} has other arguments, or is not for {target}.")
    return tuple(KernelInfo(kernel.name, kernel.lds_bytes) for kernel in kernels)


def _interfaces(target: Target, code_object: bytes) -> dict[str, object]:
    if not is_amd(target):
        entries = re.findall(r"\.entry\s+(\w+)\s*\(([^()]*)\)", code_object.decode(errors="replace"))
        return {name: re.findall(r"\.[a-z](\d+)\s+\w+(\[\d+\])?", parameters) for name, parameters in entries}
    from rocroller.amdgpu.code_object import read_code_object

    module = read_code_object(code_object)
    return {each[".name"]: (module.processor, each.get(".args")) for each in module.metadata["amdhsa.kernels"]}


def is_amd(target: Target) -> bool:
    return target.name.startswith("gfx")


def backend_of(target: Target) -> ModuleType:
    return importlib.import_module(f"{_VENDORS[target.name[:3]]}.backend")
