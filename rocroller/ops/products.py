"""Matrix products, and the quantisation that feeds a scaled one."""

from __future__ import annotations

from typing import Any

import numpy as np

import rocroller as rr

_LARGEST = {"int8": 127, "float8_e4m3fn": 448, "float8_e4m3fnuz": 240, "float8_e5m2": 57344, "float8_e5m2fnuz": 57344}


@rr.kernel
def matmul(a: Any, b: Any) -> Any:
    """`a @ b`, batched and broadcast as in NumPy."""
    return a @ b


@rr.kernel
def grouped_matmul(x: Any, weights: Any, starts: Any) -> Any:
    """Rows `starts[g]` to `starts[g + 1]` of x, times `weights[g]`. Rows in no group give zeros."""
    if starts.shape[0] != weights.shape[0] + 1 or x.shape[1] != weights.shape[1]:
        raise ValueError("grouped_matmul takes x (rows, k), weights (groups, k, n) and starts (groups + 1).")
    out = rr.zeros((x.shape[0], weights.shape[2]), x.dtype)
    for group in rr.grid(weights.shape[0], 1):
        first, stop = starts[group.start], starts[group.start + 1]
        rr.check((first >= 0) & (first <= stop), "the groups' starts must not be negative, or decrease")
        for m, n in rr.grid((stop - first, out.shape[1]), (64, 128)):
            rows = rr.span(first + m.start, 64, stop)
            acc = rr.zeros((rows, n), np.result_type(x.dtype, rr.float32))
            for k in rr.tiles(x.shape[1]):
                acc += x[rows, k] @ weights[group.start, k, n]
            out[rows, n] = acc
    return out


@rr.kernel
def quantize(x: Any, dtype: Any = rr.int8) -> tuple[Any, Any]:
    """int8 or fp8 values, and a float32 scale for each row, which brings its largest magnitude to the type's."""
    if np.dtype(dtype).name not in _LARGEST:
        raise TypeError(f"quantize gives one of {', '.join(_LARGEST)}; not {np.dtype(dtype)}.")
    wide = x.astype(rr.float32)
    scales = np.abs(wide).max(-1, keepdims=True) / _LARGEST[np.dtype(dtype).name]
    scaled = wide / np.where(scales > 0, scales, 1)
    return rr.cast(np.rint(scaled) if np.dtype(dtype) == rr.int8 else scaled, dtype, saturate=True), scales


@rr.kernel
def dequantize(values: Any, scales: Any, dtype: Any = rr.float32) -> Any:
    return (values * scales).astype(dtype)


@rr.kernel
def scaled_matmul(a: Any, a_scales: Any, b: Any, b_scales: Any, dtype: Any = rr.float32) -> Any:
    """`dequantize(a, a_scales) @ dequantize(b, b_scales).T`, summed before it is scaled: int8 exactly, in int32."""
    sums = a @ b.mT
    wide = sums.astype(rr.float32) if sums.dtype.kind == "i" else sums * np.float32(1)  # a cast would round 16-bit sums
    return (wide * a_scales * b_scales.mT).astype(dtype)
