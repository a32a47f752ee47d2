"""Reductions and scans: with NumPy's functions, and with the user's own."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rocroller.frontend import formulas, sizes, values
from rocroller.frontend.elementwise import astype
from rocroller.frontend.elementwise import where as choose
from rocroller.frontend.promotion import carrier, limits_of, supported
from rocroller.frontend.state import current, enter, refusal
from rocroller.frontend.tensor import Tensor, handles
from rocroller.ir import dtypes, expr, ops
from rocroller.ir.dtypes import DType
from rocroller.ir.errors import describe
from rocroller.ir.nodes import Node, Region, Shape, contiguous_strides, parameter, parameters_like

_Combine = Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]]

_IDENTITIES: dict[np.ufunc, Callable[[DType], Any]] = {
    **dict.fromkeys((np.add, np.logical_or, np.logical_xor, np.bitwise_or, np.bitwise_xor), lambda dtype: 0),
    **dict.fromkeys((np.multiply, np.logical_and), lambda dtype: 1),
    np.bitwise_and: lambda dtype: -1,
    np.maximum: lambda dtype: limits_of(dtype)[0],
    np.minimum: lambda dtype: limits_of(dtype)[1],
    np.fmax: lambda dtype: np.nan if dtype in dtypes.FLOATS else limits_of(dtype)[0],
    np.fmin: lambda dtype: np.nan if dtype in dtypes.FLOATS else limits_of(dtype)[1],
    np.logaddexp: lambda dtype: -np.inf,
}


def _region(combine: _Combine, operands: Sequence[Node]) -> Region:
    trace = current()
    with trace.combining() as region:
        region.params = tuple(parameter(x.dtype) for x in (*operands, *operands))
        scalars = [values.from_node(x) for x in region.params]
        results = [values.operand(x) for x in combine(scalars[: len(operands)], scalars[len(operands) :])]
        if len(results) != len(operands) or any(x.dims for x in results):
            raise refusal(f"The combining function must return {len(operands)} scalars, as it is given on each side.")
        region.yields = tuple(values.converted(x, like.dtype) for x, like in zip(results, operands, strict=True))
    if not all(map(_is_arithmetic, region.body)):
        _hoist_invariants(region)
    return region


def _is_arithmetic(node: Node) -> bool:
    return not node.shape and (bool(node.op.arity) or node.op in (ops.CONSTANT, ops.NUMBER))


def _hoist_invariants(region: Region) -> None:
    """Leave only arithmetic on the parameters. What the function reads from elsewhere is read once, beforehand."""
    varying, body = set(region.params), region.body
    region.body = []
    for node in body:
        if varying.isdisjoint(node.args) and node.op.effect is not ops.Effect.WRITES:
            current().add(node)
        elif _is_arithmetic(node):
            varying.add(node)
            region.body.append(node)
        else:
            raise refusal(
                "A combining function can only compute with its scalars.", "index and store outside it", node.line
            )


def _reduced(
    combine: _Combine, nodes: Sequence[Node], axes: tuple[int, ...], identity: Any, **hints: Any
) -> Sequence[Node]:
    return current().reduce(nodes, tuple(sorted(axes)), _region(combine, nodes), identity, **hints) if axes else nodes


def _scanned(combine: _Combine, nodes: Sequence[Node], axis: int, identity: Any) -> Sequence[Node]:
    return current().nest(
        ops.SCAN, nodes, [_region(combine, nodes)], parameters_like(nodes), axis=axis, identity=identity
    )


def _with_axes(result: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    if not keepdims:
        return result
    rank, remaining = result.ndim + len(axes), iter(result.dims)
    dims = tuple(1 if axis in axes else next(remaining) for axis in range(rank))
    return values.gathered(result, dims, [expr.position(axis) for axis in range(rank) if axis not in axes])


def _refuse_empty(dims: Shape, axes: tuple[int, ...], name: str) -> None:
    for axis in axes:
        if sizes.is_host(dims[axis]) and sizes.decide(expr.zero(dims[axis]), "an axis that is reduced is not empty"):
            raise ValueError(describe(f"A zero-size axis cannot be reduced with {name}, which has no identity."))


# NumPy's


def _accumulated_type(ufunc: np.ufunc, x: Tensor, dtype: Any) -> DType:
    if dtype is not None:
        return supported(dtype)
    if ufunc in (np.add, np.multiply) and x.dtype not in dtypes.FLOATS:
        return dtypes.uint64 if x.dtype in dtypes.UNSIGNED else dtypes.int64
    return dtypes.bool_ if ufunc.__name__.startswith("logical") else x.dtype


def _by_ufunc(ufunc: np.ufunc, dtype: DType) -> tuple[_Combine, tuple[Any]]:
    if dtype == dtypes.bool_:
        ufunc = formulas.ON_BOOLS.get(ufunc, ufunc)
    identity = dtypes.convert(_IDENTITIES[ufunc](dtype), carrier(dtype)).item()
    return lambda a, b: [ufunc(a[0], b[0])], (identity,)


def _reduce_with(
    ufunc: np.ufunc,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    x = values.operand(a)
    axes, dtype = sizes.axes_of(axis, x.ndim), _accumulated_type(ufunc, x, dtype)
    if ufunc.identity is None and initial is None:
        _refuse_empty(x.dims, axes, ufunc.__name__)
    combine, identity = _by_ufunc(ufunc, dtype)
    is_count = ufunc is np.add and x.dtype == dtypes.bool_ and dtype == dtypes.int64 and current().scope.tiled
    node = values.read(x, dtypes.int32 if is_count else carrier(dtype))  # a tile has few elements
    if where is not True:
        node = values.read(choose(where, values.from_node(node), node.dtype.type(identity[0])), node.dtype, x.dims)
    total = current().cast(_reduced(combine, [node], axes, identity)[0], carrier(dtype))
    result = _with_axes(values.from_node(total, dtype), axes, keepdims)
    return result if initial is None else ufunc(result, astype(initial, dtype))


def _accumulate_with(ufunc: np.ufunc, a: Any, axis: Any = None, dtype: Any = None) -> Tensor:
    x = values.operand(a if axis is not None else np.ravel(a))
    dtype = _accumulated_type(ufunc, x, dtype)
    combine, identity = _by_ufunc(ufunc, dtype)
    (node,) = _scanned(combine, [values.read(x, carrier(dtype))], sizes.axis_of(axis or 0, x.ndim), identity)
    return values.from_node(node, dtype)


def _register(ufunc: np.ufunc) -> None:
    handles((ufunc, "reduce"))(lambda a, axis=0, **options: _reduce_with(ufunc, a, axis, **options))
    handles((ufunc, "accumulate"))(lambda a, axis=0, dtype=None: _accumulate_with(ufunc, a, axis, dtype))


for _ufunc in _IDENTITIES:
    _register(_ufunc)


def _reduction(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda a, axis=None, dtype=None, *, keepdims=False, initial=None, where=True: _reduce_with(
        ufunc, a, axis, dtype, keepdims, initial, where
    )


handles(np.sum)(_reduction(np.add))
handles(np.prod)(_reduction(np.multiply))
handles(np.max, np.amax)(_reduction(np.maximum))
handles(np.min, np.amin)(_reduction(np.minimum))
handles(np.any)(_reduction(np.logical_or))
handles(np.all)(_reduction(np.logical_and))
handles(np.cumsum)(lambda a, axis=None, dtype=None: _accumulate_with(np.add, a, axis, dtype))
handles(np.cumprod)(lambda a, axis=None, dtype=None: _accumulate_with(np.multiply, a, axis, dtype))


def _count(x: Tensor, axis: Any, dtype: DType, keepdims: bool, where: Any) -> Any:
    if where is True:
        return values.for_user(expr.product(x.dims[each] for each in sizes.axes_of(axis, x.ndim)))
    mask = values.from_node(values.read(values.operand(where), dtypes.bool_, x.dims))
    return _reduce_with(np.add, mask, axis, dtype, keepdims)


@handles(np.mean)
def _mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True) -> Any:
    x = values.operand(a)
    dtype = supported(dtype) if dtype is not None else x.dtype if x.dtype in dtypes.FLOATS else dtypes.float64
    result = _reduce_with(np.add, x, axis, dtype, keepdims, where=where) / _count(x, axis, dtype, keepdims, where)
    return result if result.dtype == dtype else astype(result, dtype)


@handles(np.var)
def _variance(
    a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False, where: Any = True
) -> Any:
    x = values.operand(a)
    deviation = x - _mean(x, axis, dtype, keepdims=True, where=where)
    total = _reduce_with(np.add, deviation * deviation, axis, dtype, keepdims, where=where)
    freedom = _count(x, axis, total.dtype, keepdims, where) - ddof
    return total / (freedom * (freedom > 0) if isinstance(ddof, Tensor) or ddof else freedom)


handles(np.std)(lambda *args, **options: np.sqrt(_variance(*args, **options)))


def _place_of(beats: np.ufunc, name: str) -> Callable[..., Tensor]:
    """The first NaN wins, and else the first of the best."""

    def combine(a: Sequence[Any], b: Sequence[Any]) -> Sequence[Any]:
        earlier = b[1] < a[1]
        wins = beats(b[0], a[0]) | ((b[0] == a[0]) & earlier)
        if a[0].dtype in dtypes.FLOATS:
            wins = wins | ((b[0] != b[0]) & ((a[0] == a[0]) | earlier))
        return [choose(wins, new, old) for old, new in zip(a, b, strict=True)]

    def find(a: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
        x, trace = values.operand(a), current()
        axes = sizes.axes_of(axis if axis is None else [axis], x.ndim)
        _refuse_empty(x.dims, axes, name)
        dims = tuple(x.dims[each] for each in axes)
        place = expr.total(
            expr.position(each) * step for each, step in zip(axes, contiguous_strides(dims), strict=True)
        )
        narrow = trace.scope.tiled or sizes.surely(2**31 - 2 - expr.product(dims))
        kind, counter = (
            dtypes.uint8 if x.dtype == dtypes.bool_ else carrier(x.dtype),
            dtypes.int32 if narrow else dtypes.int64,
        )
        identity = limits_of(kind)[beats is np.less], limits_of(counter)[1]
        pairs = values.read(x, kind), trace.number(place, counter, x.dims)
        _, found = _reduced(combine, pairs, axes, identity, best="minimum" if beats is np.less else "maximum")
        return _with_axes(values.from_node(trace.cast(found, dtypes.int64)), axes, keepdims)

    return find


handles(np.argmax)(_place_of(np.greater, "argmax"))
handles(np.argmin)(_place_of(np.less, "argmin"))


# The user's


def _takes_two(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(0, 0)
    except TypeError:
        return False
    except ValueError:  # it has no signature
        pass
    return True


def _prepared(function: Any, inputs: Any) -> tuple[_Combine, list[Tensor], list[Node]]:
    enter()
    if not callable(function):
        raise TypeError(describe(f"The first argument is the function that combines two values, not {function!r}."))
    several = isinstance(inputs, (tuple, list))
    tensors = [values.operand(x) for x in (inputs if several else [inputs])]
    dims = sizes.broadcast_dims([x.dims for x in tensors])

    def combine(a: Sequence[Any], b: Sequence[Any]) -> Sequence[Any]:
        result = function(tuple(a), tuple(b)) if several and _takes_two(function) else function(*a, *b)
        return result if isinstance(result, (tuple, list)) else [result]

    return combine, tensors, [values.read(x, carrier(x.dtype), dims) for x in tensors]


def _known_identity(function: Any, tensors: Sequence[Tensor]) -> Any:
    is_known = isinstance(function, np.ufunc) and function in _IDENTITIES and len(tensors) == 1
    return _by_ufunc(function, tensors[0].dtype)[1] if is_known else None


def reduce(combine: Callable[..., Any], values: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """Reduce with an associative function, which need not commute. Over a tuple, it takes and returns tuples."""
    function, tensors, nodes = _prepared(combine, values)
    axes, identity = sizes.axes_of(axis, len(nodes[0].shape)), _known_identity(combine, tensors)
    if getattr(combine, "identity", None) is None:
        _refuse_empty(nodes[0].shape, axes, "this function")
    results = [_with_axes(x, axes, keepdims) for x in _typed_like(tensors, _reduced(function, nodes, axes, identity))]
    return tuple(results) if isinstance(values, (tuple, list)) else results[0]


def scan(combine: Callable[..., Any], values: Any, axis: int = -1) -> Any:
    """Each element combined with all before it along the axis. `combine` is as for `rr.reduce`."""
    function, tensors, nodes = _prepared(combine, values)
    along = sizes.axis_of(axis, len(nodes[0].shape))
    results = _typed_like(tensors, _scanned(function, nodes, along, _known_identity(combine, tensors)))
    return tuple(results) if isinstance(values, (tuple, list)) else results[0]


def _typed_like(tensors: Sequence[Tensor], nodes: Sequence[Node]) -> list[Tensor]:
    return [values.from_node(node, x.dtype) for x, node in zip(tensors, nodes, strict=True)]
