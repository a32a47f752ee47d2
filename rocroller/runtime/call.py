"""One call of compiled code, in full: where it runs, what is refused, and how its arrays get there and back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from rocroller.ir import dtypes
from rocroller.ir.errors import DeviceError, describe
from rocroller.ir.nodes import Buffer, Role
from rocroller.runtime import devices, reports
from rocroller.runtime.arrays import Array
from rocroller.runtime.devices import Device, Emulator
from rocroller.runtime.executable import Executable
from rocroller.runtime.frameworks import NUMPY, Framework, Operand
from rocroller.runtime.gpu import Gpu
from rocroller.runtime.staging import Staging
from rocroller.runtime.views import View, host_empty, view_of_ndarray

Values = dict[str, Any]  # of the host's variables, by name
REPORTING = (Role.STATUS, Role.LOG)


def values_of(buffer: Buffer, view: View) -> Values:
    variables = (buffer.address, *buffer.shape, *buffer.strides)
    return dict(zip(map(repr, variables), (view.address, *view.shape, *view.strides), strict=True))


def host_workspace(buffer: Buffer, shape: tuple[int, ...]) -> dtypes.Array:
    return host_empty(shape, buffer.dtype, 0) if buffer.role in REPORTING else host_empty(shape, buffer.dtype)


def refuse_unwritable(operand: Operand) -> None:
    if not operand.view.writable:
        cause = f"{operand.label} is read-only, and the kernel writes to it."
        raise ValueError(describe(cause, fix="pass a copy, or return a new array from the kernel"))
    if operand.view.overlaps_itself():
        cause = f"{operand.label} has elements that share memory, as a broadcast's do, and the kernel writes to it."
        raise ValueError(describe(cause, fix="pass a copy"))


def _refuse_stale_copies(operands: Mapping[Buffer, Operand], written: Buffer) -> None:
    def original(operand: Operand) -> Any:
        return operand.array if operand.is_copied else operand.view.ndarray()

    target = operands[written]
    others = [each for buffer, each in operands.items() if buffer is not written and each.view.gpu is target.view.gpu]
    for other in others:
        if (target.is_copied or other.is_copied) and np.shares_memory(original(target), original(other)):
            cause = f"{target.label} is written and overlaps {other.label}, and one of them is misaligned."
            raise ValueError(describe(cause, fix="pass arrays whose addresses and strides are multiples of an element"))


def leading_framework(operands: Collection[Operand]) -> Framework:
    """The one whose kind of array the call returns."""
    deciding = [each.framework for each in operands if each.view.gpu or not each.is_captured]
    return max(deciding, key=lambda framework: framework.rank, default=NUMPY)


def device_for(operands: Collection[Operand], target: str | None = None) -> Device:
    requested = devices.requested()
    if resident := next((each for each in operands if each.view.gpu), None):
        for other in operands:
            if other.view.gpu is not resident.view.gpu and (other.view.gpu or not other.is_captured):
                cause = f"{resident.label} is on {resident.place}, but {other.label} is on {other.place}."
                raise DeviceError.at(cause, fix="move them to one device, as `rr.asarray` does")
    resident = resident or next((each for each in operands if each.home), None)
    home = resident and resident.home
    if resident and home and requested and requested != home and not (type(requested) is type(home) is Emulator):
        cause = f"{resident.label} is on {home.name}, but kernels were asked to run on {requested.name}."
        raise DeviceError.at(cause, fix="copy it there with `rr.asarray`")
    device = requested or home or devices.default()
    if target is None or device.runs(target):
        return device
    if target in devices.AMD_ARCHITECTURES and not requested and not isinstance(home, Gpu):
        return Emulator(target)
    raise DeviceError.at(f"This kernel was compiled for {target}, which {device.name} cannot run.")


class Call:
    """`values` describes the arrays as the device will see them. `suits` says whether a description is acceptable.

    With a `target`, the code is compiled already and the device must be one that runs it."""

    def __init__(
        self,
        operands: Mapping[Buffer, Operand],
        values: Values,
        suits: Callable[[Values], bool],
        target: str | None = None,
    ) -> None:
        self.operands, self.values = operands, values
        for operand in operands.values():
            operand.framework.admit(operand.array, operand.label)
        self.device = device_for(operands.values(), target)
        self.framework = leading_framework(operands.values())
        self.is_resident = any(operand.home for operand in operands.values())
        self._staging: Staging[Buffer] | None = None
        on_host = {buffer: operand.view for buffer, operand in operands.items() if not operand.view.gpu}
        for exact in (False, True) if on_host and isinstance(self.device, Gpu) else ():
            self._staging, self.values = Staging(on_host, exact), dict(values)
            for buffer, view in self._staging.views.items():
                self.values.update(values_of(buffer, view))
            if suits(self.values):
                break

    def run(self, executable: Executable, written: Collection[Buffer]) -> dict[Buffer, Any]:
        """Give the RESULT buffers' arrays."""
        for buffer in written:
            refuse_unwritable(self.operands[buffer])
            _refuse_stale_copies(self.operands, buffer)
        reports.deliver()
        if isinstance(self.device, Gpu):
            results, reported = self._run_on_gpu(self.device, executable, written)
        else:
            results, reported = {}, self._run_on_emulator(executable, written)
        for buffer, operand in self.operands.items():
            operand.framework.used(operand, buffer in written)
        for buffer, array in reported.items():
            if buffer.role is Role.RESULT:
                results[buffer] = self.framework.adopt(Array(view_of_ndarray(array), self.device))
            elif buffer.role is Role.LOG:
                reports.show_log(executable.prints, array)
        for status in (array for buffer, array in reported.items() if buffer.role is Role.STATUS):
            deliver = reports.undelivered.extend if self.is_resident else reports.raise_first
            deliver(reports.failures(executable.name, executable.checks, status))
        return results

    def _run_on_emulator(self, executable: Executable, written: Collection[Buffer]) -> dict[Buffer, dtypes.Array]:
        from rocroller import emulator

        made = {buffer: host_workspace(buffer, shape) for buffer, shape in executable.shapes(self.values).items()}
        # The emulator is quicker with read-only arrays, and catches a store to one.
        arrays = {b: each.view._replace(writable=b in written).ndarray() for b, each in self.operands.items()} | made
        for dispatch in executable.dispatches(self.values):
            launch, arguments = dispatch.launch, dispatch.converted(arrays)
            emulator.run(executable.code_object, launch.kernel, dispatch.workgroups, launch.workgroup, arguments)
        return made

    def _run_on_gpu(
        self, gpu: Gpu, executable: Executable, written: Collection[Buffer]
    ) -> tuple[dict[Buffer, Any], dict[Buffer, dtypes.Array]]:
        """Give the results that stay on the GPU, and the buffers that were brought back to the host."""
        loaded, shapes = gpu.load(executable), executable.shapes(self.values)
        owner = self.framework if self.is_resident else NUMPY  # whose stream and allocator we use
        stream, staging = owner.stream(gpu), self._staging
        addresses = {buffer: operand.view.address for buffer, operand in self.operands.items()}
        made: dict[Buffer, Any] = {}
        for buffer, shape in shapes.items():
            if self.is_resident and buffer.role in REPORTING:
                addresses[buffer] = loaded.status if buffer.role is Role.STATUS else loaded.log
                continue
            made[buffer], addresses[buffer] = owner.empty(shape, buffer.dtype, gpu)
            if buffer.role in REPORTING:
                gpu.clear(addresses[buffer], made[buffer].nbytes, stream)
        if staging:
            _copies, base = owner.empty((staging.nbytes,), dtypes.uint8, gpu)
            addresses.update({buffer: staging.place(buffer, base).address for buffer in staging.views})
            staging.upload(gpu, base, stream, is_awaited=not self.is_resident)
        self._refuse_lost_atomics(gpu, {buffer: addresses[buffer] for buffer in executable.device_only})
        values = self.values | {repr(buffer.address): addresses[buffer] for buffer in self.operands}
        launches = [(each, each.packable(addresses, gpu)) for each in executable.dispatches(values)]

        others = {operand.framework.stream(gpu) for operand in self.operands.values() if operand.view.gpu}
        for other in others:
            gpu.order(other, stream)
        for (launch, workgroups, _), arguments in launches:
            loaded.launchers[launch.kernel].launch(workgroups, stream, *arguments)
        for other in others:
            gpu.order(stream, other)

        for buffer in written:
            if staging and buffer in staging.views:
                staging.write_back(buffer, gpu, base, stream)
        kept = {buffer: array for buffer, array in made.items() if buffer.role is not Role.TEMPORARY}
        if self.is_resident:
            return {buffer: owner.finish(array) for buffer, array in kept.items()}, {}
        gpu.wait_for(stream)
        return {}, {buffer: np.asarray(array) for buffer, array in kept.items()}

    def _refuse_lost_atomics(self, gpu: Gpu, addresses: Mapping[Buffer, int]) -> None:
        for buffer, address in addresses.items():
            if gpu.is_fine_grained(address):
                label = self.operands[buffer].label if buffer in self.operands else "An array that the kernel makes"
                where = f"{label} is in managed, host or fine-grained memory"
                cause = f"{where}, where a {gpu.architecture} can lose the kernel's atomics on it."
                raise DeviceError.at(cause, fix="allocate it in ordinary device memory, as `hipMalloc` does")
