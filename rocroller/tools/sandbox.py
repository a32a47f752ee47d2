"""Runs kernels on copies of a call's arrays, and compares what they leave."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from rocroller.compiler.arguments import Arguments
from rocroller.frontend import trees
from rocroller.ir import dtypes
from rocroller.runtime import arrays, devices, staging
from rocroller.runtime.arrays import Array
from rocroller.runtime.devices import Device
from rocroller.runtime.frameworks import Operand
from rocroller.runtime.gpu import Gpu

_TOLERANCES = {dtypes.bfloat16: 2**-6, dtypes.float16: 2**-9, dtypes.float32: 2**-14, dtypes.float64: 2**-40}


class Sandbox:
    """The copies have the originals' strides, alignment and overlaps, so the same code serves both."""

    def __init__(self, arguments: Arguments, device: Device) -> None:
        self._arguments, self.device = arguments, device
        views = {id(leaf.array): leaf.view for leaf in arguments.leaves if isinstance(leaf, Operand)}
        self._memory, self._views = staging.snapshot(views)

    def fresh(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments and keywords, with new copies on the device."""
        base = arrays.copy_to(self._memory, self.device)._view
        shift = base.address - self._memory.ctypes.data
        copies = {
            key: Array(view._replace(address=view.address + shift, gpu=base.gpu, owner=base.owner), self.device)
            for key, view in self._views.items()
        }
        args, kwargs = trees.map_leaves(lambda x: copies.get(id(x), x), (self._arguments.args, self._arguments.kwargs))
        return args, kwargs

    def outcome(self, call: Callable[..., Any]) -> list[Any]:
        """The leaves of the result and of the arguments after one call. What it never wrote has all its bits set."""
        args, kwargs = self.fresh()
        if isinstance(self.device, Gpu):
            self.device.pool.scrub()
        leaves = trees.leaves_of((call(*args, **kwargs), args, kwargs))
        devices.synchronize()
        return [np.asarray(leaf) for leaf in leaves if isinstance(leaf, (Array, np.ndarray))]


def agree(expected: list[dtypes.Array], found: list[dtypes.Array]) -> bool:
    return all(map(_is_close, expected, found))


def _is_close(expected: dtypes.Array, found: dtypes.Array) -> bool:
    """Floats may have been summed in another order, so their tolerance is a part of the largest of them."""
    is_same = expected.shape == found.shape and expected.tobytes() == found.tobytes()
    if is_same or expected.shape != found.shape or expected.dtype not in _TOLERANCES:
        return is_same
    a, b = (x.astype(np.float32) if x.itemsize < 4 else x for x in (expected, found))
    tolerance = _TOLERANCES[expected.dtype] * np.abs(a[np.isfinite(a)]).max(initial=0)
    return np.allclose(a, b, rtol=0, atol=tolerance, equal_nan=True)
