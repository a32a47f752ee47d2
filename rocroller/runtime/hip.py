"""AMD GPUs, through hip-python."""

from __future__ import annotations

import ctypes
import importlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from rocroller.ir.errors import DeviceError
from rocroller.ir.plan import Launch
from rocroller.runtime.devices import AMD_ARCHITECTURES
from rocroller.runtime.gpu import Calls, Gpu, absent
from rocroller.runtime.launcher import Launcher

_KERNEL_DRIVER = "/dev/kfd"  # exists where there is an AMD GPU
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 3  # the markers in a launch's `extra`
_HOST_MEMORY, _MANAGED_MEMORY = 1, 3  # of hipMemoryType
_FINE_GRAINED_FLAGS = (1, 3, 4)  # hipExtMallocWithFlags' fine-grained, uncached and contiguous


def _loaded_runtimes() -> set[str]:
    with open("/proc/self/maps", errors="surrogateescape") as mappings:
        return {line.split(maxsplit=5)[5].rstrip("\n") for line in mappings if "/libamdhip64" in line}


def _the_only_runtime() -> str:
    """Its path. A stream or an address of one copy of the runtime means nothing to another."""
    first, *others = sorted(_loaded_runtimes())
    if others:
        cause = f"This process has loaded two copies of HIP: {first} and {others[0]}."
        raise DeviceError.at(cause, fix="import torch, or whatever brings its own, before any kernel runs")
    return first


@contextmanager
def _preferring_the_loaded_runtime() -> Iterator[None]:
    """torch's wheels bring their own, and hip-python loads that of ROCM_PATH at its first call."""
    named = os.environ.get("ROCM_PATH")
    for path in _loaded_runtimes():
        os.environ["ROCM_PATH"] = os.path.dirname(os.path.dirname(path))
    try:
        yield
    finally:
        os.environ.pop("ROCM_PATH", None)
        os.environ.update({} if named is None else {"ROCM_PATH": named})


def open_gpu(ordinal: int) -> Gpu:
    name = f"hip:{ordinal}"
    try:
        driver = importlib.import_module("hip").hip
    except (ImportError, AttributeError):
        raise absent(name, "the package hip-python is not installed", os.path.exists(_KERNEL_DRIVER)) from None
    try:
        with _preferring_the_loaded_runtime():
            status, count = driver.hipGetDeviceCount()
    except RuntimeError as error:
        said = re.sub(r"'?b'([^']*)'+", r"\1", str(error).strip())  # hip-python formats bytes into its message
        reason = f"ROCm's libamdhip64 does not load ({said}); ROCM_PATH may name its installation"
        raise absent(name, reason, worth_telling=os.path.exists(_KERNEL_DRIVER)) from None
    if status:
        raise absent(name, f"hipGetDeviceCount answers {status.name}", status != driver.hipError_t.hipErrorNoDevice)
    if ordinal >= count:
        raise absent(name, f"HIP sees {count} GPU{'s' * (count != 1)}")
    return HipGpu(driver, ordinal, is_alone=count == 1)


class HipGpu(Gpu):
    vendor = "hip"
    dlpack_default_stream = 0
    _is_shared = False
    calls = Calls(
        allocate="hipMalloc",
        free="hipFree",
        allocate_host="hipHostMalloc",
        map_host="hipHostGetDevicePointer",
        upload="hipMemcpyHtoDAsync",
        download="hipMemcpyDtoHAsync",
        fill="hipMemsetD8Async",
        wait_for_device="hipDeviceSynchronize",
        wait_for_stream="hipStreamSynchronize",
        create_event="hipEventCreateWithFlags",
        record_event="hipEventRecord",
        query_event="hipEventQuery",
        destroy_event="hipEventDestroy",
        time_between="hipEventElapsedTime",
        stream_after_event="hipStreamWaitEvent",
        capture_status="hipStreamIsCapturing",
        get_function="hipModuleGetFunction",
        launch="hipModuleLaunchKernel",
        error_name="hipGetErrorName",
    )

    def __init__(self, driver: ModuleType, ordinal: int, is_alone: bool) -> None:
        super().__init__(driver, ordinal)
        self.refuse_after_fork()
        properties = self.ask("hipGetDeviceProperties", ordinal)
        self.architecture = properties.gcnArchName.partition(":")[0]
        if self.architecture not in AMD_ARCHITECTURES:
            supported = ", ".join(AMD_ARCHITECTURES)
            raise absent(self.name, f"it is a {self.architecture}, and kernels need one of {supported}", True)
        self.compute_units, self.shared_bytes = properties.multiProcessorCount, properties.sharedMemPerBlock
        self.is_alone = is_alone
        self._library = ctypes.CDLL(_the_only_runtime())

    def runs(self, target: str) -> bool:
        return target == self.architecture

    def expect_foreign_streams(self) -> None:
        self._is_shared = self._is_shared or bool(_the_only_runtime())

    def is_fine_grained(self, address: int) -> bool:
        status, memory = self.driver.hipPointerGetAttributes(address)
        if status:  # as for an empty array's address
            self.forget_failure()
            return False
        return int(memory.type) in (_HOST_MEMORY, _MANAGED_MEMORY) or memory.allocationFlags in _FINE_GRAINED_FLAGS

    def forget_failure(self) -> None:
        """From ROCm 7 a thread's last failure stays until it is read, and torch reads it after each of its launches."""
        self.driver.hipGetLastError()

    def is_current(self) -> bool:
        return bool(self.driver.hipGetDevice() == (0, self.ordinal))

    def make_current(self) -> Callable[[], object] | None:
        if self.is_alone or (previous := self.ask("hipGetDevice")) == self.ordinal:
            return None
        self.ask("hipSetDevice", self.ordinal)
        return lambda: self.ask("hipSetDevice", previous)

    def exchange_capture_mode(self, mode: int) -> int:
        """hip-python's own binding takes no mode to set."""
        exchanged = ctypes.c_int(mode)
        status = self._library.hipThreadExchangeStreamCaptureMode(ctypes.byref(exchanged))
        self.check("hipThreadExchangeStreamCaptureMode", self.driver.hipError_t(status))
        return exchanged.value

    def load_module(self, code_object: bytes) -> Any:
        return self.ask("hipModuleLoadData", code_object)  # HIP may go on reading the bytes, which `load` keeps

    def launcher(self, function: Any, launch: Launch, code_object: bytes) -> Launcher:
        return _HipLauncher(self, function, launch)


class _HipLauncher(Launcher):
    """It asks for no dynamic LDS, since the code object declares its own."""

    def handles(self, address: int, offsets: Sequence[int], size: int) -> tuple[Any, ...]:
        length = ctypes.c_size_t(size)
        extra = (ctypes.c_void_p * 5)(_BUFFER_POINTER, address, _BUFFER_SIZE, ctypes.addressof(length), _END)
        return ctypes.addressof(extra), (length, extra)

    def start(self, workgroups: int, stream: int, *handles: Any) -> Any:
        return self.driver_launch(self.function, workgroups, 1, 1, self.workgroup, 1, 1, 0, stream, None, *handles)[0]

    def start_source(self, call: str, function: str, workgroups: str) -> tuple[str, list[str], str]:
        shape = f"{workgroups}, 1, 1, {self.workgroup:d}, 1, 1, 0"
        return "extra", [], f"{call}({function}, {shape}, stream, None, extra)[0]"
