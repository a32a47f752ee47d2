"""The OCP Microscaling (MX) formats: narrow floats, with a power of two for each 32 along the last axis."""

from __future__ import annotations

from typing import Any

import numpy as np

import rocroller as rr

_BLOCK = 32
# Each format's bits, and the exponent of its largest power of two.
_FORMATS = {
    "float8_e4m3fn": (8, 8),
    "float8_e5m2": (8, 15),
    "float6_e2m3fn": (6, 2),
    "float6_e3m2fn": (6, 4),
    "float4_e2m1fn": (4, 2),
}
_FRACTION_BITS, _BIAS, _NOT_FINITE = 23, 127, 255  # float32's, whose exponents are E8M0's


@rr.kernel
def mx_quantize(x: Any, dtype: Any = rr.float8_e4m3fn, bits: Any = None) -> tuple[Any, Any]:
    """Elements of `dtype` and their E8M0 scales, as section 6.3 of the MX specification makes them.

    With random uint32 `bits`, one for each element, the rounding is stochastic."""
    if np.dtype(dtype).name not in _FORMATS:
        raise TypeError(f"An MX element is one of {', '.join(_FORMATS)}; not {np.dtype(dtype)}.")
    wide = x.astype(rr.float32)
    blocks = wide.reshape(*x.shape[:-1], -1, _BLOCK)
    # Without their signs, floats are ordered as their bits are, and NaNs come last.
    highest = (blocks.view(rr.int32) & 0x7FFF_FFFF).max(-1) >> _FRACTION_BITS
    exponent = np.maximum(highest - _FORMATS[np.dtype(dtype).name][1], 0)
    inverse = (2 * _BIAS - exponent << _FRACTION_BITS).view(rr.float32)
    is_ragged = hasattr(x.shape[-1], "start")  # a tile's span, which cannot be merged again
    scaled = rr.block_scale(wide, inverse) if is_ragged else (blocks * inverse[..., None]).reshape(x.shape)
    elements = rr.cast(scaled, dtype, True, "nearest" if bits is None else "stochastic", bits)
    return elements, np.where(highest == _NOT_FINITE, highest, exponent).astype(rr.uint8).view(rr.float8_e8m0fnu)


@rr.kernel
def pack(elements: Any) -> Any:
    """The bytes of 4- or 6-bit elements, as `rr.packed` reads them."""
    width = 6 if elements.dtype.name.startswith("float6") else 4
    out = rr.empty((*elements.shape[:-1], elements.shape[-1] * width // 8), rr.uint8)
    rr.packed(out, elements.dtype)[...] = elements
    return out


@rr.kernel
def mx_matmul(
    a: Any, a_scales: Any, b: Any, b_scales: Any, formats: Any = (None, None), dtype: Any = rr.float32
) -> Any:
    """`a @ b.T`, of operands with a scale for each 32 elements; or with None for scales, of one without.

    An operand that is packed bytes has its elements' type in `formats`."""

    def operand(data: Any, scales: Any, format: Any) -> Any:
        if format is None and data.dtype == rr.uint8:
            raise TypeError("An operand of packed bytes needs the type of its elements in `formats`.")
        data = data if format is None else rr.packed(data, format)
        return data if scales is None else rr.block_scale(data, scales, _BLOCK)

    return (operand(a, a_scales, formats[0]) @ operand(b, b_scales, formats[1]).mT).astype(dtype)
