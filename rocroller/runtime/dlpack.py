"""DLPack capsules, read and written as dlpack.h lays them out."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p, py_object
from typing import Any

from rocroller.ir import dtypes
from rocroller.ir.errors import DeviceError, describe
from rocroller.runtime import devices
from rocroller.runtime.gpu import Gpu
from rocroller.runtime.views import View, contiguous_strides, misaligned, unsupported_dtype

_VERSION = (1, 1)  # the first with 8-bit floats
_READ_ONLY, _COPIED = 1, 2
_CPU = 1
_HOST_TYPES = (_CPU, 3, 11)  # and the pinned memory of CUDA and ROCm
_GPU_TYPES = {2: "cuda", 10: "hip", 13: "cuda"}  # 13 is managed memory
_TYPE_OF_VENDOR = {"cuda": 2, "hip": 10}
_CODES = {
    0: dtypes.SIGNED,
    1: dtypes.UNSIGNED,
    2: {dtypes.float16, dtypes.float32, dtypes.float64},
    4: {dtypes.bfloat16},
    6: {dtypes.bool_},
    10: {dtypes.float8_e4m3fn},
    11: {dtypes.float8_e4m3fnuz},
    12: {dtypes.float8_e5m2},
    13: {dtypes.float8_e5m2fnuz},
    14: {dtypes.float8_e8m0fnu},
}
_DTYPES = {(code, 8 * dtype.itemsize): dtype for code, kind in _CODES.items() for dtype in kind}
_CODE_OF = {dtype: code for (code, _), dtype in _DTYPES.items()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


def _open(capsule: Any) -> tuple[_Tensor, int]:
    """The capsule's tensor and flags."""
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_capsule_pointer(capsule, name)), 0
    if name != b"dltensor_versioned":
        raise BufferError(describe(f"A capsule named {name!r} is not an unused DLPack tensor."))
    managed = _Versioned.from_address(_capsule_pointer(capsule, name))
    if managed.major != _VERSION[0]:
        raise BufferError(describe(f"DLPack version {managed.major} is not supported; version {_VERSION[0]} is."))
    return managed.tensor, managed.flags


def carries(dtype: dtypes.DType) -> bool:
    return dtype in _CODE_OF


def device_of(gpu: Gpu | None) -> tuple[int, int]:
    return (_CPU, 0) if gpu is None else (_TYPE_OF_VENDOR[gpu.vendor], gpu.ordinal)


def read(array: Any, label: str) -> View:
    """The view of any DLPack producer, which first orders a GPU's default stream after its own work.

    The capsule stays unconsumed and becomes the view's owner, so its own destructor calls the producer's deleter."""
    device_type, ordinal = array.__dlpack_device__()
    if device_type not in _GPU_TYPES and device_type not in _HOST_TYPES:
        raise DeviceError.at(f"{label} is on DLPack's device type {int(device_type)}, not on a CPU, CUDA or ROCm.")
    gpu = devices.gpu(_GPU_TYPES[device_type], ordinal) if device_type in _GPU_TYPES else None
    if gpu:
        gpu.expect_foreign_streams()
    stream = gpu and gpu.dlpack_default_stream
    try:
        capsule = array.__dlpack__(stream=stream, max_version=_VERSION)
    except TypeError:  # a producer from before version 1
        capsule = array.__dlpack__(stream=stream)
    tensor, flags = _open(capsule)
    dtype = _DTYPES.get((tensor.code, tensor.bits))
    if dtype is None or tensor.lanes != 1:
        raise unsupported_dtype(label, getattr(array, "dtype", f"{tensor.code} of DLPack, with {tensor.bits} bits"))
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else contiguous_strides(shape)
    address = (tensor.data or 0) + tensor.byte_offset
    if address % dtype.itemsize:
        raise misaligned(label, dtype.itemsize)
    return View(address, shape, strides, dtype, gpu, not flags & (_READ_ONLY | _COPIED), capsule)


def write(view: View, max_version: tuple[int, int] | None, is_copy: bool = False) -> Any:
    """A capsule for the view. NumPy makes it, so its deleter is C code; we then correct the type and the device."""
    if not carries(view.dtype):
        cause = f"DLPack packs {view.dtype}, and this array holds one element a byte."
        raise BufferError(describe(cause, fix="have the kernel assign to `rr.packed` bytes, or use `np.asarray`"))
    bits = view.ndarray().view(dtypes.UNSIGNED_OF_SIZE[view.dtype.itemsize])
    capsule = bits.__dlpack__(max_version=max_version)
    tensor, _ = _open(capsule)
    tensor.code = _CODE_OF[view.dtype]
    tensor.device_type, tensor.device_id = device_of(view.gpu)
    if not view.size:
        tensor.data = None
    if (name := _capsule_name(capsule)) == b"dltensor_versioned":
        managed = _Versioned.from_address(_capsule_pointer(capsule, name))
        managed.minor = max(managed.minor, _VERSION[1] * (view.dtype in dtypes.MINIFLOATS))
        managed.flags |= _COPIED * is_copy
    return capsule
