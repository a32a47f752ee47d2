"""libcuda. It reads a launch's arguments as the PTX declares them, and interprets the PTX."""

import ctypes
import functools
import struct
from ctypes import c_int, c_uint32, c_uint64
from dataclasses import dataclass
from typing import ClassVar

from tests.nvptx.interpreter import Entry, TensorMap, entries_of
from tests.runtime.standins.board import NO_DEVICE, NOT_FOUND, Board, Refusal, put, require
from tests.runtime.standins.library import address_of

_INVALID_DEVICE, _INVALID_CONTEXT, _INVALID_PTX = 101, 201, 218
_MAJOR, _MINOR, _MULTIPROCESSORS, _SHARED_OPT_IN = 75, 76, 16, 97  # device attributes
_MOST_DYNAMIC_SHARED, _LARGE_CLUSTERS = 8, 14  # function attributes
_STARTS_EARLY = 6  # a launch attribute
_ERROR_LOG, _ERROR_LOG_SIZE = 5, 6  # JIT options
_FIRST_CONTEXT = 0xC000
_ITEMSIZES, _SWIZZLED_BYTES = {0: 1, 1: 2, 2: 4, 4: 8}, {1: 32, 2: 64, 3: 128}  # of a tensor map


@functools.cache
def _error_name(status):
    from cuda.bindings import driver

    return ctypes.create_string_buffer(driver.CUresult(status).name.encode())


@dataclass
class _Function:
    entry: Entry
    most_shared: int = 48 << 10


class NvidiaBoard(Board):
    vendor, file_name, first_device = "cuda", "libcuda.so.1", None
    functions: ClassVar = {
        "cuGetProcAddress_v2": ("get_address", "ppizp"),
        "cuInit": ("initialise", "u"),
        "cuDriverGetVersion": ("get_version", "p"),
        "cuGetErrorName": ("error_name", "ip"),
        "cuDeviceGetCount": ("get_count", "p"),
        "cuDeviceGet": ("get_device", "pi"),
        "cuDeviceGetAttribute": ("get_attribute", "pii"),
        "cuDevicePrimaryCtxRetain": ("retain_context", "pi"),
        "cuCtxGetCurrent": ("get_context", "p"),
        "cuCtxSetCurrent": ("set_context", "p"),
        "cuMemAlloc": ("allocate", "pz"),
        "cuMemFree": ("free", "z"),
        "cuMemHostAlloc": ("allocate_host", "pzu"),
        "cuMemHostGetDevicePointer": ("map_host", "ppu"),
        "cuMemcpyHtoDAsync": ("upload", "zpzp"),
        "cuMemcpyDtoHAsync": ("download", "pzzp"),
        "cuMemsetD8Async": ("fill", "zbzp"),
        "cuCtxSynchronize": ("wait_for_device", ""),
        "cuStreamSynchronize": ("wait_for_stream", "p"),
        "cuEventCreate": ("create_event", "pu"),
        "cuEventRecord": ("record_event", "pp"),
        "cuEventQuery": ("query_event", "p"),
        "cuEventElapsedTime": ("time_between", "ppp"),
        "cuEventDestroy": ("destroy_event", "p"),
        "cuStreamWaitEvent": ("stream_after_event", "ppu"),
        "cuStreamIsCapturing": ("capture_status", "pp"),
        "cuThreadExchangeStreamCaptureMode": ("exchange_capture_mode", "p"),
        "cuModuleLoadDataEx": ("load", "ppupp"),
        "cuModuleGetFunction": ("get_function", "ppp"),
        "cuFuncSetAttribute": ("set_function_attribute", "pii"),
        "cuTensorMapEncodeTiled": ("encode_tensor_map", "piupppppiiii"),
        "cuLaunchKernelEx": ("launch", "pppp"),
    }
    capability = 9, 0
    compute_units, shared_bytes = 132, 227 << 10

    @property
    def device(self):
        require(self.thread.device is not None, _INVALID_CONTEXT)
        return self.thread.device

    def get_address(self, name, pointer, version, flags, status):
        name = ctypes.string_at(name).decode()
        put(pointer, address_of(getattr(self.library().dll, name)) if name in self.functions else 0)
        require(name in self.functions, NOT_FOUND)

    def initialise(self, flags):
        require(self.count, NO_DEVICE)

    def get_version(self, pointer):
        put(pointer, 13000, c_int)

    def error_name(self, status, pointer):
        put(pointer, ctypes.addressof(_error_name(status)))

    def get_device(self, pointer, ordinal):
        require(0 <= ordinal < self.count, _INVALID_DEVICE)
        put(pointer, ordinal, c_int)

    def get_attribute(self, pointer, attribute, device):
        major, minor = self.capability
        values = {_MAJOR: major, _MINOR: minor, _MULTIPROCESSORS: self.compute_units}
        put(pointer, self.shared_bytes if attribute == _SHARED_OPT_IN else values[attribute], c_int)

    def retain_context(self, pointer, device):
        put(pointer, _FIRST_CONTEXT + device)

    def get_context(self, pointer):
        put(pointer, 0 if self.thread.device is None else _FIRST_CONTEXT + self.thread.device)

    def set_context(self, context):
        self.thread.device = context - _FIRST_CONTEXT if context else None

    def load(self, pointer, image, count, options, values):
        self.refuse_in_capture()
        ptx = ctypes.string_at(image).decode()
        if not ptx.rstrip().endswith("}"):
            given = dict(
                zip((c_int * count).from_address(options), (c_uint64 * count).from_address(values), strict=True)
            )
            ctypes.memmove(given[_ERROR_LOG], message := b"ptxas fatal: unknown text\0", len(message))
            assert given[_ERROR_LOG_SIZE] >= len(message)
            raise Refusal(_INVALID_PTX)
        self.new_handle(pointer, {name: _Function(entry) for name, entry in entries_of(ptx).items()})

    def set_function_attribute(self, function, attribute, value):
        require(attribute == _LARGE_CLUSTERS or (attribute == _MOST_DYNAMIC_SHARED and value <= self.shared_bytes))
        setattr(self.behind(function), "most_shared" if attribute == _MOST_DYNAMIC_SHARED else "large_clusters", value)

    def encode_tensor_map(self, pointer, kind, rank, address, extents, strides, box, steps, interleave, swizzle, *rest):
        extents, strides = tuple((c_uint64 * rank).from_address(extents)), (c_uint64 * (rank - 1)).from_address(strides)
        box, steps = (tuple((c_uint32 * rank).from_address(each)) for each in (box, steps))
        require(pointer % 128 == 0 and 1 <= rank <= 5 and address % 16 == 0)
        require(all(0 < size <= 1 << 31 for size in extents) and all(0 < size <= 256 for size in box))
        require(all(stride % 16 == 0 and stride < 1 << 40 for stride in strides))
        assert (set(steps), interleave, rest[1], _SWIZZLED_BYTES[swizzle]) == ({1}, 0, 0, box[0] * _ITEMSIZES[kind])
        array = TensorMap(address, _ITEMSIZES[kind], extents, tuple(strides), box, _SWIZZLED_BYTES[swizzle])
        self.new_handle(pointer + 120, array)

    def tensor_map(self, encoded):
        return self.behind(int.from_bytes(encoded[120:], "little"))

    def launch(self, config, handle, pointers, extra):
        *shape, shared, stream, attributes, count = struct.unpack("7IPPI", ctypes.string_at(config, 52))
        function = self.behind(handle)
        entry = function.entry
        require(entry.cluster <= 8 or getattr(function, "large_clusters", 0))
        assert not count or (struct.unpack("i4xi", ctypes.string_at(attributes, 12)), self.capability) == (
            (_STARTS_EARLY, 1),
            (9, 0),
        )
        require(shape[0] and shape[0] % entry.cluster == 0 and shared <= function.most_shared and not extra)
        assert shape[1:] == [1, 1, entry.threads, 1, 1]
        sizes = entry.parameters.values()
        arguments = list(map(ctypes.string_at, (c_uint64 * len(sizes)).from_address(pointers), sizes))
        self.start(stream, shape[0], lambda: entry.run(shape[0], shared, arguments, self, starts_early=bool(count)))
