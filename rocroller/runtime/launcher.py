"""Packs one GPU kernel's arguments and launches it."""

from __future__ import annotations

import ctypes
import struct
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from rocroller.ir import dtypes
from rocroller.ir.plan import TENSOR_MAP_BYTES, Launch, Scalar, TensorMap
from rocroller.runtime.gpu import Gpu, aligned_memory

PACKING_ERRORS = (struct.error, OverflowError, TypeError)  # a number that must wrap, overflow or be truncated


class _Parameters(threading.local):
    """Each thread packs into memory of its own, since the driver reads it without the interpreter's lock."""

    def __init__(self, launcher: Launcher, offsets: list[int], size: int) -> None:
        memory = aligned_memory(size)
        *handles, self.owner = launcher.handles(ctypes.addressof(memory), offsets, size)
        self.parts = memory, *handles


def _code_of(slot: object) -> str:
    """In the `struct` module's notation."""
    if isinstance(slot, TensorMap):
        return f"{TENSOR_MAP_BYTES}s"
    return slot.dtype.char if isinstance(slot, Scalar) else "Q"


class Launcher(ABC):
    """Each driver's subclass says how its launch is called."""

    def __init__(self, gpu: Gpu, function: Any, launch: Launch) -> None:
        self.gpu, self.function, self.name, self.workgroup = gpu, function, launch.kernel, launch.workgroup
        codes = [_code_of(slot) for slot in launch.arguments]
        ends = [struct.calcsize("".join(codes[: place + 1])) for place in range(len(codes))]
        offsets = [end - struct.calcsize(code) for end, code in zip(ends, codes, strict=True)]
        self._slots = launch.arguments
        self.pack = struct.Struct("".join(codes)).pack_into
        self.parameters = _Parameters(self, offsets, max(ends, default=0))
        self.driver_launch = getattr(gpu.driver, gpu.calls.launch)

    @abstractmethod
    def handles(self, address: int, offsets: Sequence[int], size: int) -> tuple[Any, ...]:
        """What a thread's launches need, for kernel arguments at `address`; and last, what must stay alive for that."""

    @abstractmethod
    def start(self, workgroups: int, stream: int, *handles: Any) -> Any:
        """Call the driver, and give its status."""

    @abstractmethod
    def start_source(self, call: str, function: str, workgroups: str) -> tuple[str, list[str], str]:
        """The same as source: the handles' names, any statements, and the call."""

    def launch(self, workgroups: int, stream: int, *arguments: Any) -> None:
        memory, *handles = self.parameters.parts
        try:
            self.pack(memory, 0, *arguments)
        except PACKING_ERRORS:
            pairs = zip(arguments, self._slots, strict=True)
            self.pack(memory, 0, *[dtypes.convert(x, s.dtype) if isinstance(s, Scalar) else x for x, s in pairs])
        with self.gpu.current():
            status = self.start(workgroups, stream, *handles)
        self.gpu.check(f"Launching {self.name}", status)

    def source(self, name_of: Callable[[Any], str], workgroups: str, arguments: str) -> list[str]:
        """Statements that try the launch on `stream`, and set `failed`. They may raise one of PACKING_ERRORS."""
        handles, statements, call = self.start_source(name_of(self.driver_launch), name_of(self.function), workgroups)
        return [
            f"memory, {handles} = {name_of(self.parameters)}.parts",
            f"{name_of(self.pack)}(memory, 0, {arguments})",
            *statements,
            f"failed = {call}" if self.gpu.is_alone else f"failed = not {name_of(self.gpu.is_current)}() or {call}",
        ]
