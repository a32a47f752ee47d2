"""NVIDIA GPUs, through cuda-bindings. We use each GPU's primary context, as the frameworks do."""

from __future__ import annotations

import ctypes
import functools
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from rocroller.ir.errors import DeviceError
from rocroller.ir.plan import TENSOR_MAP_BYTES, Launch
from rocroller.runtime.gpu import Calls, Gpu, Sizes, absent, aligned_memory
from rocroller.runtime.launcher import Launcher
from rocroller.runtime.views import ALIGNMENT

_OLDEST = 80
_SHARED_WITHOUT_ASKING, _CLUSTER_WITHOUT_ASKING = 48 << 10, 8
_LOG_BYTES = 1 << 14
_LIBRARY = "libcuda.so.1"
# The numbers of cuda.h's enumerations for a tensor map: by bytes, then those that never vary.
_UNSIGNED_TYPES, _SWIZZLES = {1: 0, 2: 1, 4: 2, 8: 4}, {32: 1, 64: 2, 128: 3}
_NOT_INTERLEAVED, _PROMOTE_128_BYTES, _FILL_WITH_ZEROS = 0, 2, 0
_MOST_TENSOR_MAPS = 4096


def open_gpu(ordinal: int) -> Gpu:
    name = f"cuda:{ordinal}"
    try:
        ctypes.CDLL(_LIBRARY)  # far quicker than importing the bindings only to find no driver
    except OSError:
        raise absent(name, "NVIDIA's driver is not installed") from None
    try:
        driver = importlib.import_module("cuda.bindings.driver")
    except ImportError:
        raise absent(name, "the package cuda-bindings is not installed", worth_telling=True) from None
    (status,) = driver.cuInit(0)
    if status:
        unexpected = status != driver.CUresult.CUDA_ERROR_NO_DEVICE
        if status == driver.CUresult.CUDA_ERROR_NOT_INITIALIZED:
            raise absent(name, 'CUDA cannot start, as in a forked process; start workers with "spawn"', unexpected)
        raise absent(name, f"cuInit answers {status.name}", unexpected)
    return CudaGpu(driver, ordinal)


class CudaGpu(Gpu):
    vendor = "cuda"
    dlpack_default_stream = 1
    calls = Calls(
        allocate="cuMemAlloc",
        free="cuMemFree",
        allocate_host="cuMemHostAlloc",
        map_host="cuMemHostGetDevicePointer",
        upload="cuMemcpyHtoDAsync",
        download="cuMemcpyDtoHAsync",
        fill="cuMemsetD8Async",
        wait_for_device="cuCtxSynchronize",
        wait_for_stream="cuStreamSynchronize",
        create_event="cuEventCreate",
        record_event="cuEventRecord",
        query_event="cuEventQuery",
        destroy_event="cuEventDestroy",
        time_between="cuEventElapsedTime",
        stream_after_event="cuStreamWaitEvent",
        capture_status="cuStreamIsCapturing",
        get_function="cuModuleGetFunction",
        launch="cuLaunchKernelEx",
        error_name="cuGetErrorName",
    )

    def __init__(self, driver: ModuleType, ordinal: int) -> None:
        super().__init__(driver, ordinal)
        self.refuse_after_fork()
        count = self.ask("cuDeviceGetCount")
        if ordinal >= count:
            raise absent(self.name, f"the driver sees {count} GPU{'s' * (count != 1)}")
        handle = self.ask("cuDeviceGet", ordinal)

        def attribute(name: str) -> int:
            which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(self.ask("cuDeviceGetAttribute", which, handle))

        self._capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        if self._capability < _OLDEST:
            raise absent(self.name, f"it is an sm_{self._capability}, and kernels need sm_{_OLDEST} or later", True)
        self.architecture = "sm_90" if self._capability == 90 else f"sm_{_OLDEST}"
        self.compute_units = attribute("MULTIPROCESSOR_COUNT")
        self.shared_bytes = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.is_alone = count == 1
        self._context = int(self.ask("cuDevicePrimaryCtxRetain", handle))

    def runs(self, target: str) -> bool:
        return target in (self.architecture, f"sm_{_OLDEST}")

    def is_current(self) -> bool:
        return int(self.driver.cuCtxGetCurrent()[1] or 0) == self._context

    def make_current(self) -> Callable[[], object] | None:
        previous = self.ask("cuCtxGetCurrent")
        if int(previous) == self._context:
            return None
        self.ask("cuCtxSetCurrent", self._context)
        if not int(previous) and self.ordinal == 0:  # what the CUDA runtime would choose for this thread anyway
            return None
        return lambda: self.ask("cuCtxSetCurrent", previous)

    def exchange_capture_mode(self, mode: int) -> int:
        return int(self.ask("cuThreadExchangeStreamCaptureMode", self.driver.CUstreamCaptureMode(mode)))

    def load_module(self, code_object: bytes) -> Any:
        option, log = self.driver.CUjit_option, bytearray(_LOG_BYTES)
        options = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        try:
            return self.ask("cuModuleLoadDataEx", code_object + b"\0", len(options), options, [log, len(log)])
        except DeviceError as error:
            said = log.partition(b"\0")[0].decode(errors="replace")
            raise DeviceError(f"{error}\n{said}".rstrip()) from None

    def launcher(self, function: Any, launch: Launch, code_object: bytes) -> Launcher:
        if launch.shared_bytes > self.shared_bytes:
            needs = f"Kernel {launch.kernel} needs {launch.shared_bytes} bytes of shared memory"
            raise DeviceError.at(f"{needs}, and {self.name} has {self.shared_bytes}.")
        wishes = {
            "MAX_DYNAMIC_SHARED_SIZE_BYTES": launch.shared_bytes * (launch.shared_bytes > _SHARED_WITHOUT_ASKING),
            "NON_PORTABLE_CLUSTER_SIZE_ALLOWED": int(launch.cluster > _CLUSTER_WITHOUT_ASKING),
        }
        for name, value in wishes.items():
            if value:
                attribute = getattr(self.driver.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
                self.ask("cuFuncSetAttribute", function, attribute, value)
        # Only a kernel that waits for the one before it may start early, and a user may have edited the text.
        waits = code_object.count(b"\n  griddepcontrol.wait;") == code_object.count(b".entry ")
        return _CudaLauncher(self, function, launch, waits)

    @functools.cached_property
    def tensor_map(self) -> Callable[..., bytes]:
        return functools.lru_cache(_MOST_TENSOR_MAPS)(self._encode_tensor_map)

    @functools.cached_property
    def _library(self) -> ctypes.CDLL:
        return ctypes.CDLL(_LIBRARY)

    def _encode_tensor_map(self, itemsize: int, address: int, extents: Sizes, strides: Sizes, box: Sizes) -> bytes:
        """Through ctypes, which lets us align the map as the driver requires."""
        encoded, rank = aligned_memory(TENSOR_MAP_BYTES), len(extents)
        wide, narrow = ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
        start = ctypes.c_void_p(address or ALIGNMENT)  # an empty tensor's pointer may be null
        layout = rank, start, wide(*extents), wide(*strides), narrow(*box), narrow(*[1] * rank)
        options = _NOT_INTERLEAVED, _SWIZZLES[box[0] * itemsize], _PROMOTE_128_BYTES, _FILL_WITH_ZEROS
        with self.current():
            status = self._library.cuTensorMapEncodeTiled(encoded, _UNSIGNED_TYPES[itemsize], *layout, *options)
        self.check(f"cuTensorMapEncodeTiled of {extents} by {strides}", self.driver.CUresult(status))
        return encoded.raw


class _CudaLauncher(Launcher):
    """Writes a CUlaunchConfig's grid and stream straight into its memory, which is quicker than its setters."""

    def __init__(self, gpu: Gpu, function: Any, launch: Launch, starts_early: bool) -> None:
        self.shared_bytes, self.starts_early = launch.shared_bytes, starts_early
        super().__init__(gpu, function, launch)

    def handles(self, address: int, offsets: Sequence[int], size: int) -> tuple[Any, ...]:
        driver = self.gpu.driver
        config, early = driver.CUlaunchConfig(), driver.CUlaunchAttribute()
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.blockDimX, config.sharedMemBytes = self.workgroup, self.shared_bytes
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [early], int(self.starts_early)
        # Its first eight bytes are the grid's x and y, and its fifth eight the stream.
        words = memoryview((ctypes.c_char * 40).from_address(config.getPtr())).cast("B").cast("Q")
        pointers = (ctypes.c_void_p * len(offsets))(*[address + offset for offset in offsets])
        return config, words, ctypes.addressof(pointers), pointers

    def start(self, workgroups: int, stream: int, *handles: Any) -> Any:
        config, words, pointers = handles
        words[0], words[4] = workgroups + (1 << 32), stream
        return self.driver_launch(config, self.function, pointers, 0)[0]

    def start_source(self, call: str, function: str, workgroups: str) -> tuple[str, list[str], str]:
        statements = [f"words[0] = {workgroups} + {1 << 32}", "words[4] = stream"]
        return "config, words, pointers", statements, f"{call}(config, {function}, pointers, 0)[0]"
