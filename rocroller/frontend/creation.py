"""New tensors outside a grid, and new tiles inside one."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rocroller.frontend import sizes, values
from rocroller.frontend.elementwise import astype
from rocroller.frontend.promotion import supported
from rocroller.frontend.spans import Span, dims_of
from rocroller.frontend.state import current, enter
from rocroller.frontend.tensor import Tensor, handles
from rocroller.ir import dtypes, expr
from rocroller.ir.errors import describe


def empty(shape: Any, dtype: Any = float) -> Tensor:
    """Elements that are yet to be assigned. `shape` holds sizes, and inside a grid spans too."""
    enter()
    return values.unset(dims_of(shape), supported(dtype))


def full(shape: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    """`fill_value` in every element, which may be a device value or broadcast."""
    enter()
    value = values.operand(fill_value)
    return values.from_node(values.converted(value, value.dtype if dtype is None else supported(dtype), dims_of(shape)))


def zeros(shape: Any, dtype: Any = float) -> Tensor:
    """Zero in every element."""
    return full(shape, 0, dtype)


def ones(shape: Any, dtype: Any = float) -> Tensor:
    """One in every element."""
    return full(shape, 1, dtype)


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    """As NumPy's. Without a dtype its integers are weak, and never wrap."""
    enter()
    if isinstance(start, Span) and stop is None:
        start = start.size
    first, last = (0, start) if stop is None else (start, stop)
    if any(values.usable(x).dtype in dtypes.FLOATS for x in (first, last, step)):
        result = first + 1.0 * step * arange(math.ceil((last - first) / step))
    else:
        stride = sizes.specialised(values.index_of(step, "a step"), "the step of rr.arange")
        if not stride:
            raise ValueError(describe("The step of rr.arange must not be zero."))
        begin = values.index_of(first)
        length = values.distance(first, last) * (1 if stride > 0 else -1)
        length = sizes.tile_axis(length) if current().scope.tiled and sizes.is_host(length) else length
        count = expr.cdiv(length if length in current().spans else expr.maximum(length, 0), abs(stride))
        result = values.from_formula(begin + expr.position(0) * stride, dims_of(values.for_user(count)))
    return result if dtype is None else astype(result, dtype)


@handles(np.empty_like)
def _empty_like(a: Any, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Tensor:
    x = values.usable(a)
    return empty(
        [values.for_user(size) for size in x.dims] if shape is None else shape, x.dtype if dtype is None else dtype
    )


@handles(np.full_like)
def _full_like(a: Any, fill_value: Any, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Tensor:
    like = _empty_like(a, dtype, shape=shape)
    return values.from_node(values.converted(values.operand(fill_value), like.dtype, like.dims))


handles(np.zeros_like)(lambda a, *args, **kwargs: _full_like(a, 0, *args, **kwargs))
handles(np.ones_like)(lambda a, *args, **kwargs: _full_like(a, 1, *args, **kwargs))


@handles(np.copy)
def _copy(a: Any, order: str = "K") -> Tensor:
    return values.copied(values.operand(a))
