"""Packs one GPU kernel's arguments and launches it."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Callable
from typing import Any

from rocroller.ir import dtypes
from rocroller.ir.plan import Launch, Scalar, TensorMap
from rocroller.runtime.gpu import TENSOR_MAP_BYTES, Gpu, aligned_memory

PACKING_ERRORS = (struct.error, OverflowError, TypeError)  # a number that must wrap, overflow or be truncated


class _Parameters(threading.local):
    """Each thread packs into memory of its own, since the driver reads it without the interpreter's lock."""

    def __init__(self, gpu: Gpu, offsets: list[int], size: int) -> None:
        memory = aligned_memory(size)
        pointers, extra, self.owner = gpu.parameters(ctypes.addressof(memory), offsets, size)
        self.parts = memory, pointers, extra


def _code_of(slot: object) -> str:
    """In the `struct` module's notation."""
    if isinstance(slot, TensorMap):
        return f"{TENSOR_MAP_BYTES}s"
    return slot.dtype.char if isinstance(slot, Scalar) else "Q"


class Launcher:
    def __init__(self, gpu: Gpu, function: Any, launch: Launch, shared_bytes: int) -> None:
        self.gpu, self.function, self.shared_bytes = gpu, function, shared_bytes
        self.name, self.workgroup = launch.kernel, launch.workgroup
        codes = [_code_of(slot) for slot in launch.arguments]
        ends = [struct.calcsize("".join(codes[: place + 1])) for place in range(len(codes))]
        offsets = [end - struct.calcsize(code) for end, code in zip(ends, codes, strict=True)]
        self._slots = launch.arguments
        self.pack = struct.Struct("".join(codes)).pack_into
        self.parameters = _Parameters(gpu, offsets, max(ends, default=0))
        self.driver_launch = getattr(gpu.driver, gpu.calls.launch)

    def launch(self, workgroups: int, stream: int, *arguments: Any) -> None:
        memory, pointers, extra = self.parameters.parts
        try:
            self.pack(memory, 0, *arguments)
        except PACKING_ERRORS:
            pairs = zip(arguments, self._slots, strict=True)
            self.pack(memory, 0, *[dtypes.convert(x, s.dtype) if isinstance(s, Scalar) else x for x, s in pairs])
        shape = workgroups, 1, 1, self.workgroup, 1, 1
        with self.gpu.current():
            (status,) = self.driver_launch(self.function, *shape, self.shared_bytes, stream, pointers, extra)
        self.gpu.check(f"Launching {self.name}", status)

    def source(self, name_of: Callable[[Any], str], workgroups: str, arguments: str) -> list[str]:
        """Statements that try the launch on `stream`, and set `failed`. They may raise one of PACKING_ERRORS."""
        shape = f"{workgroups}, 1, 1, {self.workgroup:d}, 1, 1, {self.shared_bytes:d}"
        launch = f"{name_of(self.driver_launch)}({name_of(self.function)}, {shape}, stream, pointers, extra)[0]"
        return [
            f"memory, pointers, extra = {name_of(self.parameters)}.parts",
            f"{name_of(self.pack)}(memory, 0, {arguments})",
            f"failed = {launch}" if self.gpu.is_alone else f"failed = not {name_of(self.gpu.is_current)}() or {launch}",
        ]
