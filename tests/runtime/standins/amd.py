"""libamdhip64, with the emulator for a GPU."""

import ctypes
import functools
import math
import struct
from ctypes import c_int, c_size_t, c_uint64
from typing import ClassVar

import numpy as np

from rocroller import emulator
from rocroller.amdgpu.code_object import read_code_object
from tests.runtime.standins.board import NOT_READY, Board, put, require

_INVALID_DEVICE, _NO_BINARY_FOR_GPU = 101, 209
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 3
_DEVICE_MEMORY = 2


@functools.cache
def _offset_of(field):
    """In hipDeviceProp_t, as hip-python was compiled: the place where a marker makes the field read as one."""
    from hip import hip

    size = hip.hipDeviceProp_t().c_sizeof()
    for offset in range(0, size, 4):
        memory = ctypes.create_string_buffer(bytes(offset) + b"1", size)
        if getattr(hip.hipDeviceProp_t.fromObj(ctypes.addressof(memory)), field) in (ord("1"), "1", b"1"):
            return offset


@functools.cache
def _error_name(status):
    from hip import hip

    return ctypes.create_string_buffer(hip.hipError_t(status).name.encode())


class AmdBoard(Board):
    vendor, file_name, first_device = "hip", "libamdhip64.so", 0
    functions: ClassVar = {
        "hipGetDeviceCount": ("get_count", "p"),
        "hipGetDevicePropertiesR0600": ("get_properties", "pi"),
        "hipGetDevice": ("get_device", "p"),
        "hipSetDevice": ("set_device", "i"),
        "hipGetErrorName": ("error_name", "i"),
        "hipGetLastError": ("get_last_error", ""),
        "hipRuntimeGetVersion": ("get_version", "p"),
        "hipMalloc": ("allocate", "pz"),
        "hipFree": ("free", "p"),
        "hipPointerGetAttributes": ("describe_pointer", "pp"),
        "hipHostMalloc": ("allocate_host", "pzu"),
        "hipHostGetDevicePointer": ("map_host", "ppu"),
        "hipMemcpyHtoDAsync": ("upload", "ppzp"),
        "hipMemcpyDtoHAsync": ("download", "ppzp"),
        "hipMemsetD8Async": ("fill", "pbzp"),
        "hipDeviceSynchronize": ("wait_for_device", ""),
        "hipStreamSynchronize": ("wait_for_stream", "p"),
        "hipEventCreateWithFlags": ("create_event", "pu"),
        "hipEventRecord": ("record_event", "pp"),
        "hipEventQuery": ("query_event", "p"),
        "hipEventElapsedTime": ("time_between", "ppp"),
        "hipEventDestroy": ("destroy_event", "p"),
        "hipStreamWaitEvent": ("stream_after_event", "ppu"),
        "hipStreamIsCapturing": ("capture_status", "pp"),
        "hipThreadExchangeStreamCaptureMode": ("exchange_capture_mode", "p"),
        "hipModuleLoadData": ("load", "pp"),
        "hipModuleGetFunction": ("get_function", "ppp"),
        "hipModuleLaunchKernel": ("launch", "puuuuuuuppp"),
    }
    architecture = "gfx942"

    last_error = 0

    def __init__(self, **options):
        super().__init__(**options)
        self.unusual_memory = {}  # by address: a hipMemoryType and the allocation's flags

    @classmethod
    def _answer(cls, name, *args):
        """As from ROCm 7, a failure stays until it is read."""
        status = super()._answer(name, *args)
        if cls.plugged_in and name not in ("hipGetLastError", "hipGetErrorName") and status not in (0, NOT_READY):
            cls.plugged_in.last_error = status
        return status

    def get_version(self, pointer):
        put(pointer, 70_000_000, c_int)

    def get_last_error(self):
        status, self.last_error = self.last_error, 0
        return status

    def error_name(self, status):
        return ctypes.addressof(_error_name(status))

    def get_properties(self, pointer, device):
        require(0 <= device < self.count, _INVALID_DEVICE)
        name = f"{self.architecture}:sramecc+:xnack-\0".encode()
        ctypes.memmove(pointer + _offset_of("gcnArchName"), name, len(name))
        put(pointer + _offset_of("multiProcessorCount"), 80, c_int)
        put(pointer + _offset_of("sharedMemPerBlock"), 64 << 10, c_size_t)

    def get_device(self, pointer):
        put(pointer, self.device, c_int)

    def set_device(self, device):
        require(0 <= device < self.count, _INVALID_DEVICE)
        self.thread.device = device

    def describe_pointer(self, pointer, address):
        kind, flags = self.unusual_memory.get(address - self.locate(address)[1], (_DEVICE_MEMORY, 0))
        ctypes.memmove(pointer, struct.pack("<iiQQiI", kind, self.device, address, 0, kind == 3, flags), 32)

    def load(self, pointer, image):
        """HIP is given no length: it takes an ELF file to end with its section headers."""
        self.refuse_in_capture()
        table, entry_size, entries = struct.unpack("<40xQ10xHH2x", ctypes.string_at(image, 64))
        code = ctypes.string_at(image, table + entry_size * entries)
        module = read_code_object(code)
        require(module.processor == self.architecture, _NO_BINARY_FOR_GPU)
        self.new_handle(pointer, {record[".name"]: (code, record) for record in module.metadata["amdhsa.kernels"]})

    def launch(self, function, *rest):
        grid, workgroup, (dynamic_lds, stream, pointers, extra) = rest[:3], rest[3:6], rest[6:]
        code, record = self.behind(function)
        first, address, second, size_address, last = (c_uint64 * 5).from_address(extra)
        require(not pointers and (first, second, last) == (_BUFFER_POINTER, _BUFFER_SIZE, _END))
        require(all(grid) and math.prod(grid + workgroup) < 1 << 32)
        segment = ctypes.string_at(address, c_size_t.from_address(size_address).value)
        args = [self._argument(segment, slot) for slot in record[".args"]]
        self.start(stream, grid[0], lambda: emulator.run(code, record[".name"], grid, workgroup, args, dynamic_lds))

    def _argument(self, segment, slot):
        value = segment[slot[".offset"] :][: slot[".size"]]
        require(len(value) == slot[".size"])
        if slot[".value_kind"] != "global_buffer":
            return value
        memory, offset = self.locate(int.from_bytes(value, "little"))
        # The emulator points at an array's first element. The second row reaches back to the allocation's start.
        return np.lib.stride_tricks.as_strided(memory[offset:], (2, max(offset, len(memory) - offset)), (-offset, 1))
