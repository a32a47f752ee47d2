"""Elements that share a scale with the others of their block."""

from __future__ import annotations

from typing import Any

from rocroller.frontend import sizes, values
from rocroller.frontend.promotion import carrier, common_type
from rocroller.frontend.spans import as_tuple
from rocroller.frontend.state import current, enter
from rocroller.frontend.tensor import Tensor, spell_dims
from rocroller.ir import dtypes, expr, ops
from rocroller.ir.dtypes import DType
from rocroller.ir.errors import describe
from rocroller.ir.expr import Index
from rocroller.ir.nodes import Node


def block_scale(data: Any, scales: Any, block: Any = 32, axis: Any = -1) -> Tensor:
    """`data` times its block's scale. Feeding `@`, it becomes a scaled matrix instruction where the target has one.

    `scales` has one float for each `block` elements along `axis`, and a last block may be short. A tuple of blocks
    speaks of as many axes: the last ones, unless `axis` is a tuple too."""
    trace = enter()
    x, factors = values.operand(data), values.operand(scales)
    blocks = _blocks(x, block, axis)
    wanted = tuple(
        expr.cdiv(sizes.pinned(size, n), n) if n > 1 else size for size, n in zip(x.dims, blocks, strict=True)
    )
    if factors.dtype not in dtypes.FLOATS:
        shape = spell_dims(tuple(map(_shown, wanted)), trace.scope)
        fix = "write `.view(rr.float8_e8m0fnu)` for bytes that hold exponents"
        raise TypeError(describe(f"The scales must be floats of shape {shape}, not {factors.dtype}.", fix=fix))
    if factors.ndim != x.ndim or not all(map(_serves, factors.dims, wanted, x.dims, blocks)):
        problem = f"Data of shape {{}} in blocks of {tuple(blocks)} takes scales of shape {{}}, not {{}}."
        raise sizes.mismatch(problem, x.dims, *[tuple(map(_shown, dims)) for dims in (wanted, factors.dims)])
    axes, when = zip(expr.positions(x.ndim), blocks, factors.dims, strict=True), []
    index = [0 if n > 1 and sizes.is_one(given) else at // n for at, n, given in axes]
    for at, size, n, given in zip(index, x.dims, blocks, factors.dims, strict=True):
        if n > 1 and not _surely_covers(given, size, n):
            problem = f"A tile has too few scales for its blocks of {n}."
            trace.report("KernelAssertionError", problem, (), expr.less(given * n, size))
            when.append(expr.less(at, given))
    dtype = common_type([x, factors])
    dtype = dtypes.float32 if dtype in dtypes.MINIFLOATS else dtype
    spread = values.gathered(factors, x.dims, index, expr.all_of(when))
    return values.from_node(trace.apply(ops.MULTIPLY, _widened(x, dtype), _widened(spread, dtype)), dtype)


def _widened(x: Tensor, dtype: DType) -> Node:
    """Floats of 8 bits and fewer are rounded first, as a matrix instruction would need them."""
    return current().cast(values.read(x, x.dtype if x.dtype in dtypes.MINIFLOATS else None), carrier(dtype))


def _blocks(x: Tensor, block: Any, axis: Any) -> list[int]:
    """The size of a block along each axis."""
    given = [sizes.specialised(values.index_of(n, "a block's size"), "a block's size") for n in as_tuple(block)]
    if len(given) > x.ndim or min(given, default=0) < 1:
        problem = (
            f"Data of shape {{}} takes a positive block size for each of at most {x.ndim} axes, not {tuple(given)}."
        )
        raise sizes.mismatch(problem, x.dims)
    axes = sizes.axes_of(axis, x.ndim)
    if axes == (x.ndim - 1,):
        axes = tuple(range(x.ndim - len(given), x.ndim))
    if len(axes) != len(given):
        raise ValueError(describe(f"There are {len(given)} block sizes, and {len(axes)} axes."))
    return [given[axes.index(each)] if each in axes else 1 for each in range(x.ndim)]


def _serves(given: Index, wanted: Index, size: Index, block: int) -> bool:
    """Whether an axis of scales is as long as it should be. Of ragged tiles, only the longest can be compared."""
    if block > 1 and given == 0 and current().scope.tiled:
        return True  # the loop may make no trip, so the device checks
    if block == 1 or (sizes.is_host(given) and sizes.is_host(size)):
        return sizes.same_size(given, wanted)
    span = current().spans.get(size)  # whose loop may be so short that no tile is whole
    whole = expr.cdiv(sizes.pinned(span.tile), block) if span else wanted
    most = expr.highest(sizes.pinned(given))
    return most >= expr.highest(wanted) and (not isinstance(given, int) or most <= expr.highest(whole))


def _surely_covers(given: Index, size: Index, block: int) -> bool:
    if sizes.is_host(size) and sizes.is_host(given):
        return given != 0 or size == 0
    return sizes.same_size(given, expr.cdiv(size, block)) or sizes.surely(given * block - size)


def _shown(size: Index) -> Index:
    size = size if sizes.is_host(size) or size in current().spans else sizes.pinned(size)
    return size if sizes.is_host(size) or size in current().spans else int(expr.highest(size))
