"""`rr.Array`: an array that stays on a device between calls."""

from __future__ import annotations

import operator
from math import prod
from typing import Any

import numpy as np

from rocroller.ir import dtypes
from rocroller.ir.errors import describe
from rocroller.runtime import dlpack, staging
from rocroller.runtime.devices import Device
from rocroller.runtime.gpu import DEFAULT_STREAM, Gpu
from rocroller.runtime.memory import Block
from rocroller.runtime.views import View, contiguous_strides, host_empty, view_of_ndarray

_NO_SYNCHRONISATION = -1  # as a stream, in DLPack's protocol


class Array:
    """An array on a GPU or an emulator. Make one with `rr.asarray`; read it with `np.asarray`, or share it by DLPack.

    Kernels that take one run on its GPU's default stream, and return at once."""

    __slots__ = ("__weakref__", "_device", "_view")

    def __init__(self, view: View, device: Device) -> None:
        self._view, self._device = view, device

    @property
    def shape(self) -> tuple[int, ...]:
        return self._view.shape

    @property
    def dtype(self) -> dtypes.DType:
        return self._view.dtype

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes, as NumPy's are."""
        return tuple(stride * self.dtype.itemsize for stride in self._view.strides)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self._view.size

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def device(self) -> str:
        return self._device.name

    @property
    def T(self) -> Array:
        return Array(self._view._replace(shape=self.shape[::-1], strides=self._view.strides[::-1]), self._device)

    def __len__(self) -> int:
        return len(self._view.ndarray())

    def __getitem__(self, index: Any) -> Array:
        """A view, by integers, slices, `...` and None."""
        items = list(index) if isinstance(index, tuple) else [index]
        for place, item in enumerate(items):
            if isinstance(item, (int, np.integer)) and not isinstance(item, bool):
                items[place] = operator.index(item)
            elif not (item is None or item is ... or isinstance(item, slice)):
                cause = f"An rr.Array is indexed by integers and slices, not by {type(item).__name__}."
                raise TypeError(describe(cause, fix="gather in a kernel"))
        part = view_of_ndarray(self._view.ndarray()[tuple(items if ... in items else [*items, ...])])
        return Array(part._replace(gpu=self._view.gpu, owner=self._view.owner), self._device)

    def __repr__(self) -> str:
        return f"rr.Array(shape={self.shape}, dtype={self.dtype}, device={self.device!r})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> dtypes.Array:
        """Always a copy, so that a program behaves on an emulator as it does on a GPU."""
        if copy is False:
            raise ValueError(describe(f"An array on {self.device} cannot become a NumPy array without a copy."))
        return np.asarray(staging.fetch(self._view), dtype)

    # These wait for the device and read the array, so that a kernel's result can steer the host.

    def item(self) -> Any:
        return np.asarray(self).item()

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __int__(self) -> int:
        return int(np.asarray(self))

    def __float__(self) -> float:
        return float(np.asarray(self))

    def __eq__(self, other: object) -> Any:
        """By element, on the host. Python's default would quietly compare identities."""
        return np.asarray(self) == np.asarray(other) if isinstance(other, _COMPARABLE) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return np.asarray(self) != np.asarray(other) if isinstance(other, _COMPARABLE) else NotImplemented

    __hash__ = object.__hash__

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_of(self._view.gpu)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        view = self._view
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            if tuple(dl_device) != dlpack.device_of(None) or copy is False:
                raise BufferError(describe(f"An array on {self.device} cannot be shared with device {dl_device}."))
            return dlpack.write(view_of_ndarray(staging.fetch(view)), max_version, is_copy=True)
        if copy:
            view = copy_to(staging.fetch(view), self._device)._view
        if view.gpu and stream not in (None, _NO_SYNCHRONISATION, view.gpu.dlpack_default_stream):
            view.gpu.order(DEFAULT_STREAM, operator.index(stream))
        if isinstance(view.owner, Block):
            view.owner.is_shared = True
        return dlpack.write(view, max_version, is_copy=bool(copy))


_COMPARABLE = (Array, np.ndarray, np.generic, int, float, list, tuple)


def empty(shape: tuple[int, ...], dtype: dtypes.DType, gpu: Gpu) -> Array:
    block = gpu.pool.take(prod(shape) * dtype.itemsize)
    return Array(View(block.address, shape, contiguous_strides(shape), dtype, gpu, True, block), gpu)


def copy_to(array: dtypes.Array, device: Device) -> Array:
    """A C-contiguous copy of a NumPy array, whose dtype is one of ours."""
    if not isinstance(device, Gpu):
        copy = host_empty(array.shape, array.dtype)
        copy[...] = array
        return Array(view_of_ndarray(copy), device)
    source, result = np.ascontiguousarray(array), empty(array.shape, array.dtype, device)
    device.upload(result._view.address, source.ctypes.data, source.nbytes)
    device.wait_for(DEFAULT_STREAM)
    return result
