"""Where an array's elements are, whichever framework owns them."""

from __future__ import annotations

from math import prod
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from rocroller.ir import dtypes, nodes
from rocroller.ir.errors import describe

if TYPE_CHECKING:
    from rocroller.runtime.gpu import Gpu

ALIGNMENT = 256  # of all that we allocate
UNWRITTEN = 0xFF  # a NaN in every float type, so that an element which no kernel wrote shows


class View(NamedTuple):
    """Element [0, 0, ...] is at `address`, and strides count elements. `owner` keeps the memory alive."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: dtypes.DType
    gpu: Gpu | None = None  # None for the host's memory
    writable: bool = True
    owner: Any = None

    @property
    def size(self) -> int:
        return prod(self.shape)

    def reach(self) -> tuple[int, int]:
        """The address of the first byte that it touches, and one past the last."""
        if not self.size:
            return self.address, self.address
        steps = [(size - 1) * stride * self.dtype.itemsize for size, stride in self.axes()]
        first, last = sum(step for step in steps if step < 0), sum(step for step in steps if step > 0)
        return self.address + first, self.address + last + self.dtype.itemsize

    def axes(self) -> list[tuple[int, int]]:
        """Each axis's size and stride."""
        return list(zip(self.shape, self.strides, strict=True))

    def is_nested(self) -> bool:
        """Whether each axis steps over all the elements of the faster ones, as any slice or transpose does."""
        extent = 1
        for stride, size in sorted((abs(stride), size) for size, stride in self.axes() if size > 1):
            if stride < extent:
                return False
            extent += (size - 1) * stride
        return True

    def overlaps_itself(self) -> bool:
        if not self.size or self.is_nested():
            return False
        low, high = self.reach()
        if self.size * self.dtype.itemsize > high - low:
            return True
        offsets = sum(np.ix_(*[np.arange(size) * stride for size, stride in self.axes()]))
        return len(np.unique(offsets)) < self.size

    def ndarray(self) -> dtypes.Array:
        """The same memory as a NumPy array. For a GPU's memory, its elements must never be touched."""
        interface = {
            "version": 3,
            "data": (self.address or ALIGNMENT, not self.writable),  # an empty tensor's pointer may be null
            "shape": self.shape,
            "strides": tuple(stride * self.dtype.itemsize for stride in self.strides),
            "typestr": dtypes.UNSIGNED_OF_SIZE[self.dtype.itemsize].str,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self.owner)).view(self.dtype)


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return cast("tuple[int, ...]", nodes.contiguous_strides(shape))


def unsupported_dtype(label: str, dtype: object) -> TypeError:
    names = ", ".join(sorted(dtypes.BY_NAME))
    return TypeError(
        describe(f"{label} has dtype {dtype}, which kernels do not take.", fix=f"cast it to one of {names}")
    )


def view_of_ndarray(array: dtypes.Array, label: str = "The array") -> View:
    dtype, size = array.dtype, array.itemsize
    if dtype not in dtypes.SUPPORTED:
        if dtype.isnative or dtype.newbyteorder("=") not in dtypes.SUPPORTED:
            raise unsupported_dtype(label, dtype)
        fix = 'convert it with `.astype(x.dtype.newbyteorder("="))`'
        raise TypeError(describe(f"{label} has dtype {dtype.str}, whose byte order is not the machine's.", fix=fix))
    if not array.flags.aligned:
        raise misaligned(label, size)
    # NumPy gives an empty array zero strides, which would put it in a class of its own.
    strides = tuple([stride // size for stride in array.strides]) if array.size else contiguous_strides(array.shape)
    return View(array.__array_interface__["data"][0], array.shape, strides, dtype, None, array.flags.writeable, array)


def misaligned(label: str, itemsize: int) -> ValueError:
    cause = f"{label} is misaligned: its address and strides must be multiples of its item size, {itemsize} bytes."
    return ValueError(describe(cause, fix="pass a copy"))


def host_empty(shape: tuple[int, ...], dtype: dtypes.DType, fill: int = UNWRITTEN) -> dtypes.Array:
    """A NumPy array that is aligned as a GPU's allocations are, with every byte set to `fill`."""
    memory = np.full(prod(shape) * dtype.itemsize + ALIGNMENT, fill, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.__array_interface__["data"][0] % ALIGNMENT)
