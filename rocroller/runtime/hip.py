"""AMD GPUs, through hip-python."""

from __future__ import annotations

import ctypes
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from rocroller.ir.plan import Launch
from rocroller.runtime.devices import AMD_ARCHITECTURES
from rocroller.runtime.gpu import Calls, Gpu, absent

_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 3  # the markers in a launch's `extra`


def open_gpu(ordinal: int) -> Gpu:
    name = f"hip:{ordinal}"
    try:
        driver = importlib.import_module("hip").hip
    except (ImportError, AttributeError):
        raise absent(name, "the package hip-python is not installed") from None
    try:
        status, count = driver.hipGetDeviceCount()
    except RuntimeError:
        raise absent(name, "ROCm's libamdhip64 was not found; ROCM_PATH may name its installation") from None
    if status:
        raise absent(name, f"hipGetDeviceCount answers {status.name}", status != driver.hipError_t.hipErrorNoDevice)
    if ordinal >= count:
        raise absent(name, f"HIP sees {count} GPU{'s' * (count != 1)}")
    return HipGpu(driver, ordinal, is_alone=count == 1)


class HipGpu(Gpu):
    vendor = "hip"
    dlpack_default_stream = 0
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
        stream_after_event="hipStreamWaitEvent",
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

    def runs(self, target: str) -> bool:
        return target == self.architecture

    def is_current(self) -> bool:
        return bool(self.driver.hipGetDevice() == (0, self.ordinal))

    def make_current(self) -> Callable[[], object] | None:
        if self.is_alone or (previous := self.ask("hipGetDevice")) == self.ordinal:
            return None
        self.ask("hipSetDevice", self.ordinal)
        return lambda: self.ask("hipSetDevice", previous)

    def load_module(self, code_object: bytes) -> Any:
        return self.ask("hipModuleLoadData", code_object)  # HIP may go on reading the bytes, which `load` keeps

    def prepare_function(self, function: Any, launch: Launch) -> int:
        return 0  # the code object declares its LDS

    def parameters(self, address: int, offsets: Sequence[int], size: int) -> tuple[Any, Any, object]:
        length = ctypes.c_size_t(size)
        extra = (ctypes.c_void_p * 5)(_BUFFER_POINTER, address, _BUFFER_SIZE, ctypes.addressof(length), _END)
        return None, ctypes.addressof(extra), (length, extra)
