"""What each atomic instruction leaves in memory."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from rocroller.amdgpu.features import Feature
from rocroller.amdgpu.targets import has
from rocroller.emulator.findings import Array, Unsupported
from rocroller.emulator.instructions.rounding import extremum, flushed
from rocroller.emulator.storage import Atomic

Combine = Callable[..., Any]

_INTEGER: dict[str, Combine] = {
    "add": np.add,
    "sub": np.subtract,
    "rsub": lambda old, data: data - old,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "swap": lambda old, data: data,
    "wrxchg": lambda old, data: data,
    "mskor": lambda old, mask, data: old & ~mask | data,
    "cmpswap": lambda old, new, expected: np.where(old == expected, new, old),
    "cmpst": lambda old, expected, new: np.where(old == expected, new, old),
}
_FLOAT = _INTEGER | {"min": partial(extremum, False, True), "max": partial(extremum, True, True)}
_PAIRS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}


def _add_pairs(dtype: Any, old: Array, data: Array) -> Array:
    return np.asarray(old.view(dtype) + data.view(dtype)).view(np.uint32)


def atomic_of(name: str, processor: str) -> Atomic:
    """Names read like `ds_max_rtn_i32`, `global_atomic_smax_x2` and `buffer_atomic_pk_add_f16_rtn`."""
    _, operation, *suffixes = (word for word in name.split("_") if word not in ("atomic", "rtn"))
    if operation == "pk":
        return Atomic(partial(_add_pairs, _PAIRS[suffixes[-1]]), np.uint32)
    kind, bits = (suffixes[0][0], int(suffixes[0][1:])) if suffixes not in ([], ["x2"]) else ("u", 32 << len(suffixes))
    if operation[1:] in ("min", "max"):
        kind, operation = "i" if operation[0] == "s" else "u", operation[1:]
    if operation not in _INTEGER:
        raise Unsupported("this instruction")
    dtype = np.dtype(f"{kind.replace('b', 'u')}{bits // 8}").type
    flushes = "atomic_add_f32" in name and has(processor, Feature.ATOMICS_FLUSH_F32)
    return Atomic((_FLOAT if kind == "f" else _INTEGER)[operation], dtype, flushed if flushes else None)
