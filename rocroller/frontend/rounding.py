"""Casts that saturate, or round otherwise than to the nearest."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from rocroller.frontend import values
from rocroller.frontend.elementwise import astype, view, where
from rocroller.frontend.promotion import carrier, limits_of, supported
from rocroller.frontend.state import enter
from rocroller.ir import dtypes
from rocroller.ir.dtypes import DType, float_format
from rocroller.ir.errors import describe

_ROUNDINGS = ("nearest", "down", "stochastic")
_RANDOM_BITS = 24  # as many as a float32 holds


def cast(x: Any, dtype: Any, saturate: bool = False, rounding: str = "nearest", bits: Any = None) -> Any:
    """Convert to `dtype`. With `saturate`, what is beyond its finite range becomes the nearest end of that range.

    `rounding` is "nearest", which is what `astype` does; "down", toward minus infinity; or "stochastic", to either
    neighbour with a chance that grows as it nears. That takes `bits`, a random uint32 for each element."""
    enter()
    tensor: Any = values.operand(x)
    dtype = supported(dtype)
    if rounding not in _ROUNDINGS:
        raise ValueError(describe(f"The rounding is 'nearest', 'down' or 'stochastic', not {rounding!r}."))
    if (bits is None) == (rounding == "stochastic"):
        raise ValueError(describe("Stochastic rounding takes `bits`, such as `rr.random.bits`, and no other does."))
    if bits is not None and (bits := values.operand(bits)).dtype != dtypes.uint32:
        raise TypeError(describe(f"The random `bits` must be uint32, not {bits.dtype}."))
    saturate &= dtypes.bool_ not in (dtype, tensor.dtype)
    if dtype not in dtypes.FLOATS:
        if rounding != "nearest" and tensor.dtype in dtypes.FLOATS and dtype != dtypes.bool_:
            tensor = _to_whole(bits)(astype(tensor, carrier(tensor.dtype)))
        return _saturated_integer(tensor, dtype) if saturate else astype(tensor, dtype)
    form = float_format(dtype)
    if dtype in dtypes.NARROW_FLOATS or rounding == "stochastic":
        is_long = tensor.itemsize == 8 or (tensor.itemsize == 4 and tensor.dtype in dtypes.INTEGERS)
        wide = tensor = astype(tensor, dtypes.float64 if is_long or dtype == dtypes.float64 else dtypes.float32)
        if rounding != "nearest" and wide.dtype != dtype:
            tensor = _on_grid(wide, dtype, _to_whole(bits))
        if rounding == "down":
            tensor = where((tensor > form.largest) & (wide < np.inf), form.largest, tensor)
    elif rounding == "down":
        nearest = astype(tensor, dtype)
        tensor = where(nearest > tensor, np.nextafter(nearest, -np.inf), nearest)
    if saturate:
        tensor = np.clip(tensor if tensor.dtype in dtypes.FLOATS else astype(tensor, dtype), form.lowest, form.largest)
    return astype(tensor, dtype)


def _to_whole(bits: Any) -> Callable[[Any], Any]:
    """Rounding down, or with random bits stochastically."""

    def stochastic(x: Any) -> Any:
        lower, chance = np.floor(abs(x)), astype(bits >> 32 - _RANDOM_BITS, x.dtype) * 2.0**-_RANDOM_BITS
        return np.copysign(where(chance < abs(x) - lower, lower + 1, lower), x)

    return np.floor if bits is None else stochastic


def _on_grid(x: Any, dtype: DType, to_whole: Callable[[Any], Any]) -> Any:
    """Round a float32 or float64 to the spacing that a narrower float has around it. Every other step is exact."""
    own, form, word = float_format(x.dtype), float_format(dtype), dtypes.SIGNED_OF_SIZE[x.itemsize]
    infinity, least = (
        dtypes.bits_of(y, x.dtype) for y in (np.inf, 2.0 ** max(form.least_exponent, own.least_exponent))
    )
    power = np.clip(view(x, word) & infinity, least, infinity - (1 << own.fraction))
    steps: Any = 2.0**form.fraction  # from one power of two to the next
    if form.least_exponent < own.least_exponent:  # E8M0 has a power of two among float32's subnormals
        steps = where(x < 2.0**own.least_exponent, x.dtype.type(2), x.dtype.type(1))
    twice_inverse = view(infinity - power, x.dtype)
    return to_whole(x * twice_inverse * (steps / 2)) / steps * view(power, x.dtype)


def _saturated_integer(x: Any, dtype: DType) -> Any:
    least, most = limits_of(dtype)
    x = astype(x, carrier(x.dtype))
    if x.dtype in dtypes.INTEGERS:
        return astype(np.clip(x, least, most), dtype)
    above = x >= float(most + 1)
    inside = astype(where(above | np.isnan(x), 0, np.maximum(x, float(least))), carrier(dtype))
    return astype(where(above, most, inside), dtype)


def next_after(x: Any, toward: Any) -> Any:
    """np.nextafter for floats of 8 bits and fewer: float32's next number, rounded further the same way."""
    dtype, form = x.dtype, float_format(x.dtype)
    x, toward = astype(x, dtypes.float32), astype(toward, dtypes.float32)
    rounded = _on_grid(np.nextafter(x, toward), dtype, lambda y: where(toward > x, np.ceil(y), np.floor(y)))
    return astype(where(np.isinf(x) & (x != toward), np.clip(rounded, form.lowest, form.largest), rounded), dtype)
