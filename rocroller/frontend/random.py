"""Counter-based random numbers: each is a function of a seed and an index alone, whatever the tiling and the device.

The generator is Philox4x32-10, from Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3". The seed is its key,
and the index is the low half of its counter."""

from __future__ import annotations

from typing import Any

import numpy as np

from rocroller.frontend import formulas, values
from rocroller.frontend.elementwise import astype, fits, multiply_high
from rocroller.frontend.spans import Span
from rocroller.frontend.state import enter
from rocroller.frontend.tensor import Tensor
from rocroller.ir import dtypes
from rocroller.ir.errors import describe

__all__ = ["bits", "normal", "uniform"]

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_ROUNDS = 10


def _words(number: Any, what: str) -> tuple[Any, Any]:
    """The low and the high half of an integer, taken as 64 bits."""
    x: Any = values.operand(number.index if isinstance(number, Span) else number)
    if x.dtype in dtypes.FLOATS:
        raise TypeError(describe(f"The {what} of a random number must be an integer, not {x.dtype}."))
    if formulas.is_index(x) and x.dims and fits(x, dtypes.uint32):
        return astype(x, dtypes.uint32), values.usable(np.uint32(0))
    high = x >> 32 if x.weak else astype(x, dtypes.uint64) >> 32
    return astype(x, dtypes.uint32), astype(high, dtypes.uint32)


def _philox(seed: Any, index: Any) -> tuple[Any, ...]:
    enter()
    key, (a, b) = _words(seed, "seed"), _words(index, "index")
    c = d = values.usable(np.uint32(0))
    for round_ in range(_ROUNDS):
        first, second = (
            word + step * round_ % 2**32 for word, step in zip(map(_on_device, key), _KEY_STEPS, strict=True)
        )
        a, b, c, d = (
            multiply_high(c, _MULTIPLIERS[1]) ^ b ^ first,
            c * _MULTIPLIERS[1],
            multiply_high(a, _MULTIPLIERS[0]) ^ d ^ second,
            a * _MULTIPLIERS[0],
        )
    return a, b, c, d


def _on_device(word: Tensor) -> Any:
    """NumPy warns when its scalars wrap on the host."""
    return values.from_node(values.read(word))


def _unit(word: Any) -> Any:
    return astype(word >> 8, dtypes.float32) * 2.0**-24


def bits(seed: Any, index: Any) -> Tensor:
    """32 random bits for each index, as uint32."""
    result: Tensor = _philox(seed, index)[0]
    return result


def uniform(seed: Any, index: Any) -> Tensor:
    """A float32 in [0, 1) for each index."""
    result: Tensor = _unit(bits(seed, index))
    return result


def normal(seed: Any, index: Any) -> Tensor:
    """A standard normal float32 for each index, by the Box-Muller transform."""
    first, second, *_ = _philox(seed, index)
    result: Tensor = np.sqrt(-2 * np.log(1 - _unit(first))) * np.cos(2 * np.pi * _unit(second))
    return result
