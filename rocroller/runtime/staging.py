"""Copies of arrays between the host and a GPU, for the length of one call."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

import numpy as np

from rocroller.ir import dtypes
from rocroller.runtime.gpu import DEFAULT_STREAM, Gpu
from rocroller.runtime.views import ALIGNMENT, View, host_empty

Key = TypeVar("Key")

_WIDEST_ACCESS = 16
_OVERLAP_WORK = 10_000  # NumPy's exact test can take exponential time
_FIRST_ADDRESS = 1 << 40  # stands for the copies' own, which is not known until they are made


def _span(view: View) -> int:
    low, high = view.reach()
    return high - low


def _squeezed(view: View) -> View:
    """The view with its gaps shrunk, if that saves much. Order, direction, broadcasts and alignment are kept."""
    if not view._replace(shape=tuple(size if stride else 1 for size, stride in view.axes())).is_nested():
        return view
    strides, extent, period = list(view.strides), 1, _WIDEST_ACCESS // view.dtype.itemsize
    for axis, (size, stride) in sorted(enumerate(view.axes()), key=lambda axis: abs(axis[1][1])):
        if size > 1 and stride:
            step = extent + (abs(stride) - extent) % period
            strides[axis] = step if stride > 0 else -step
            extent += (size - 1) * step
    squeezed = view._replace(strides=tuple(strides))
    return squeezed if 2 * _span(squeezed) < _span(view) else view


def _share_elements(a: View, b: View) -> bool:
    try:
        return bool(np.shares_memory(a.ndarray(), b.ndarray(), max_work=_OVERLAP_WORK))
    except np.exceptions.TooHardError:
        return True


def _in_scratch(view: View) -> View:
    """The same strides, on new zeros of the host, so that copies of equal elements are equal bytes."""
    scratch = np.zeros(_span(view), np.uint8)
    return view._replace(
        address=scratch.ctypes.data + view.address - view.reach()[0], gpu=None, owner=scratch, writable=True
    )


def _read(gpu: Gpu, source: View, into: View, stream: int) -> None:
    """Copy a GPU's elements to the host's, and leave the bytes between those alone."""
    is_dense = source.strides == into.strides and _span(into) == into.size * into.dtype.itemsize and into.is_nested()
    landing = into if is_dense else _in_scratch(source)
    gpu.download(landing.reach()[0], source.reach()[0], _span(source), stream)
    if not is_dense:
        into.ndarray()[...] = landing.ndarray()


def fetch(view: View, stream: int = DEFAULT_STREAM) -> dtypes.Array:
    """A new, C-contiguous NumPy array with the view's elements."""
    if view.gpu is None:
        return view.ndarray().copy()
    array = np.empty(view.shape, view.dtype)
    strides = tuple(stride // array.itemsize for stride in array.strides)
    _read(view.gpu, view, View(array.ctypes.data, array.shape, strides, array.dtype), stream)
    return array


class Staging[Key]:
    """Lays views out in one allocation of `nbytes`; `views` says where, by the same keys.

    Copies overlap as the originals do, and keep their order and alignment. Unless `exact`, a sparse view whose
    elements are its own gets smaller strides."""

    def __init__(self, originals: Mapping[Key, View], exact: bool) -> None:
        self._originals = originals
        self.views: dict[Key, View] = {}
        self.nbytes = 0
        self._sent: dict[tuple[int, int], View] = {}  # what the driver may still be reading, by where it goes
        for group in self._groups(exact):
            first = originals[group[0]]
            alike = all(originals[key][:4] == first[:4] for key in group)
            views = [_squeezed(originals[key]) if alike and not exact else originals[key] for key in group]
            low, high = min(view.reach()[0] for view in views), max(view.reach()[1] for view in views)
            start = self.nbytes + (low - self.nbytes) % ALIGNMENT
            for key, view in zip(group, views, strict=True):
                self.views[key] = view._replace(address=_FIRST_ADDRESS + start + view.address - low)
            self.nbytes = start + high - low

    def _groups(self, exact: bool) -> list[list[Key]]:
        """The keys of views that must keep their distances from each other, in order of address."""
        views = self._originals
        groups: list[list[Key]] = []
        for key in sorted(views, key=lambda key: views[key].reach()):
            low = views[key].reach()[0]
            joined = [
                group
                for group in groups
                if any(low < views[k].reach()[1] and (exact or _share_elements(views[k], views[key])) for k in group)
            ]
            groups = [group for group in groups if group not in joined]
            groups.append([*(other for group in joined for other in group), key])
        return groups

    def place(self, key: Key, address: int) -> View:
        """A copy's view, where the allocation is at `address`."""
        return self.views[key]._replace(address=self.views[key].address - _FIRST_ADDRESS + address)

    def upload(self, gpu: Gpu, address: int, stream: int, is_awaited: bool) -> None:
        """Unless the caller will wait for the stream, the originals are free to change as soon as this returns."""
        sent = self._sent
        for key, original in self._originals.items():
            copy, source = self.place(key, address), original
            if copy.reach() in sent:
                continue
            if copy.strides != original.strides:
                source = _in_scratch(copy)
                distinct = tuple(slice(None if stride else 1) for stride in copy.strides)
                source.ndarray()[distinct] = original.ndarray()[distinct]
            sent[copy.reach()] = source
            if is_awaited:
                gpu.upload(copy.reach()[0], source.reach()[0], _span(copy), stream)
            else:
                gpu.send(copy.reach()[0], bytes((ctypes.c_char * _span(copy)).from_address(source.reach()[0])), stream)

    def write_back(self, key: Key, gpu: Gpu, address: int, stream: int) -> None:
        _read(gpu, self.place(key, address), self._originals[key], stream)


def snapshot[Key](views: Mapping[Key, View]) -> tuple[dtypes.Array, dict[Key, View]]:
    """New bytes on the host, and copies of the views in them. The copies have the same strides, and overlap alike."""
    staging = Staging(views, exact=True)
    memory = host_empty((staging.nbytes,), dtypes.uint8)
    copies = {key: staging.place(key, memory.ctypes.data)._replace(gpu=None, owner=memory) for key in views}
    for gpu in {view.gpu for view in views.values() if view.gpu}:
        gpu.call(gpu.calls.wait_for_device)
    for key, view in views.items():
        if view.gpu:
            view.gpu.download(copies[key].reach()[0], view.reach()[0], _span(view))
        else:
            copies[key]._replace(writable=True).ndarray()[...] = view.ndarray()
    return memory, copies


@contextmanager
def mirrored[Key](views: Mapping[Key, View]) -> Iterator[dict[Key, dtypes.Array]]:
    """The views as NumPy arrays. A GPU's are copies, and changes go back at the end."""
    _, copies = snapshot({key: view for key, view in views.items() if view.gpu})
    try:
        yield {key: copies.get(key, view).ndarray() for key, view in views.items()}
    finally:
        for key, copy in copies.items():
            if (gpu := views[key].gpu) and copy.writable:
                gpu.upload(views[key].reach()[0], copy.reach()[0], _span(copy))
                gpu.wait_for(DEFAULT_STREAM)
