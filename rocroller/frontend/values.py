"""Between tensors and nodes: making tensors, reading them, viewing them and assigning their cells."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rocroller.frontend import sizes
from rocroller.frontend.promotion import WEAK_DTYPES, carrier, limits_of, supported
from rocroller.frontend.state import Trace, current, refusal
from rocroller.frontend.tensor import Cell, Number, Tensor
from rocroller.ir import dtypes, expr, ops
from rocroller.ir.dtypes import DType
from rocroller.ir.errors import describe
from rocroller.ir.expr import Expr, Index
from rocroller.ir.nodes import Buffer, Node, Shape, contiguous_strides

Coordinates = Sequence[Index]  # for each axis of a source, where the element at `positions` comes from


# Making


def unset(dims: Shape, dtype: DType, weak: bool = False) -> Tensor:
    trace = current()
    cell = Cell(trace.scope, dims, dtype)
    if not cell.tiled:
        cell.name = trace.temporary_name()
    return Tensor(cell, dtype, weak)


def from_node(node: Node, dtype: DType | None = None, weak: bool = False) -> Tensor:
    """`dtype` is a narrow float where the node carries one."""
    x = unset(node.shape, node.dtype if dtype is None else dtype, weak)
    x.cell.node = current().cast(node, x.dtype) if x.dtype in dtypes.NIBBLES else node  # these wrap at once
    return x


def from_formula(formula: Any, dims: Shape, dtype: DType = dtypes.int64, weak: bool = True) -> Tensor:
    x = unset(dims, dtype, weak)
    x.cell.formula = formula
    return x


def from_buffer(buffer: Buffer, trace: Trace) -> Tensor:
    return Tensor(Cell(trace.root, buffer.shape, buffer.dtype, buffer=buffer), buffer.dtype)


def number(formula: Any, dtype: DType = dtypes.int64, weak: bool = True) -> Number:
    trace = current()
    scope = trace.root if trace.facts.is_host(formula) else trace.scope
    return Number(Cell(scope, (), dtype, formula=formula), dtype, weak)


def for_user(value: Index) -> Any:
    return number(value) if isinstance(value, Expr) else value


def usable(x: Any) -> Tensor:
    """Any operand as a tensor that may be used here."""
    trace = current()
    if isinstance(x, Tensor):
        if not x.scope.open or x.scope.trace is not trace:
            x.refuse_outside_scope()
        return x
    if isinstance(x, np.generic):
        return number(x.item(), supported(x.dtype), weak=False)
    for kind, dtype in WEAK_DTYPES.items():
        if isinstance(x, kind):
            return number(kind(x), dtype)
    if isinstance(x, (list, tuple, range)):
        return usable(np.stack([usable(item) for item in x]) if _holds_tensor(x) else np.array(x))
    if is_array(x) and (tensor := _constant(x)) is not None:
        return tensor
    fix = "use its `.index`, `.start` or `.size`" if hasattr(x, "start") and hasattr(x, "size") else None
    raise TypeError(describe(f"A {type(x).__name__} cannot be an operand in a kernel.", fix=fix))


def is_array(x: Any) -> bool:
    has_protocol = hasattr(type(x), "__dlpack__") or hasattr(type(x), "__cuda_array_interface__")
    return has_protocol and not isinstance(x, np.generic)


def _constant(array: Any) -> Tensor | None:
    """An array that the function computed while it was traced. Unless a formula gives it, it is a hidden argument."""
    trace = current()
    key: Any = id(array)
    if isinstance(array, np.ndarray):
        array = np.array(array, supported(array.dtype), order="C")
        key = array.dtype, array.shape, array.tobytes()
        if (formula := _formula_for(array)) is not None:
            tensor = from_formula(formula, array.shape, array.dtype, weak=False)
            tensor.writeable = tensor.cell.tiled
            return tensor
    if key not in trace.constants:
        buffer = trace.capture(lambda: array, "constant")
        if buffer is None:
            return None
        trace.constants[key] = from_buffer(buffer, trace)
        trace.constants[key].writeable = False
    return trace.constants[key]


def _formula_for(array: dtypes.Array) -> Any:
    """That of an array whose elements are all alike, or of integers that change by a fixed step along each axis."""
    if not array.size:
        return 0
    first = array.flat[0]
    if array.tobytes() == first.tobytes() * array.size:
        return first.item()
    if array.dtype not in dtypes.INTEGERS or not -(2**31) < int(array.min()) <= int(array.max()) < 2**31:
        return None
    steps = [int(array.take(min(size - 1, 1), axis).flat[0]) - int(first) for axis, size in enumerate(array.shape)]
    formula = expr.total(at * step for at, step in zip(expr.positions(array.ndim), steps, strict=True)) + int(first)
    indices: dict[str, Any] = dict(
        zip(map(repr, expr.positions(array.ndim)), np.indices(array.shape, sparse=True), strict=True)
    )
    return formula if (expr.evaluate(formula, indices) == array).all() else None


def _holds_tensor(items: Any) -> bool:
    return any(isinstance(x, Tensor) or (isinstance(x, (list, tuple)) and _holds_tensor(x)) for x in items)


def operand(x: Any) -> Tensor:
    """Like `usable`, but inside a grid a whole tensor is read as a tile."""
    tensor = usable(x)
    if tensor.cell.tiled or isinstance(tensor, Number) or not current().scope.tiled:
        return tensor
    return gathered(tensor, tuple(map(sizes.tile_axis, tensor.dims)), expr.positions(tensor.ndim))


# Reading


def moved(x: Any, coordinates: Coordinates | None) -> Any:
    """An expression over a source's positions, as one over the positions that `coordinates` use."""
    if coordinates is None or not isinstance(x, Expr):
        return x
    pairs = zip(expr.positions(len(coordinates)), coordinates, strict=True)
    return expr.substitute(x, {at: new for at, new in pairs if at != new})


def _in_cell(x: Tensor, coordinates: Coordinates | None) -> Coordinates | None:
    if x.coordinates is None:
        return coordinates
    return tuple([moved(at, coordinates) for at in x.coordinates])


def offset_of(x: Tensor) -> Index:
    """Where the tensor's elements are in its cell's buffer, which it may not have yet."""
    if x.offset is None:
        cell = x.cell
        strides = cell.buffer.strides if cell.buffer else contiguous_strides(cell.dims)
        x.offset = expr.total([at * stride for at, stride in zip(expr.positions(x.ndim), strides, strict=True)])
    return x.offset


def strides_of(x: Tensor) -> list[Index]:
    slopes = [expr.slope(offset_of(x), at) for at in expr.positions(x.ndim)]
    return [slope for slope in slopes if slope is not None]  # a view is always linear


def formula_of(x: Tensor, coordinates: Coordinates | None = None) -> Any:
    """The tensor's elements as an expression over positions, or None."""
    formula = x.cell.formula
    return moved(formula, _in_cell(x, coordinates)) if x.cell.dims else formula


def _evaluated(trace: Trace, formula: Any, source: DType, dtype: DType, dims: Shape) -> Node:
    if not isinstance(formula, Expr):
        return trace.constant(dtypes.convert(formula, dtype).item(), dtype, dims)
    if dtype == dtypes.bool_ and source != dtype:
        on_host = trace.facts.is_host(formula)
        formula = expr.call("bool", formula, lo=0, hi=1) if on_host else expr.not_(expr.zero(formula))
    elif dtype in dtypes.INTEGERS and source in dtypes.FLOATS:
        return trace.cast(trace.number(formula, carrier(source), dims), dtype)
    return trace.number(formula, dtype, dims)


def read(
    x: Tensor,
    dtype: DType | None = None,
    dims: Shape | None = None,
    coordinates: Coordinates | None = None,
    when: Index = 1,
) -> Node:
    """The elements as they are now, in `dtype` or else as they are held.

    With `dims`, they are broadcast, or taken at `coordinates`, where `when` holds."""
    trace, cell = current(), x.cell
    if dims is None:
        dims = x.dims
    elif coordinates is None and dims != x.dims:
        coordinates = sizes.stretching(x.dims, dims)
    if cell.formula is not None:
        return _evaluated(trace, formula_of(x, coordinates), x.dtype, x.dtype if dtype is None else dtype, dims)
    if cell.packed is not None:
        fields: Node = cell.packed.read(dims, _in_cell(x, coordinates) or expr.positions(len(dims)), when)
        return fields if dtype is None else trace.cast(fields, dtype)
    if cell.buffer is None and (cell.tiled or cell.scope is trace.scope):
        if cell.node is None:
            return trace.constant(0, x.dtype if dtype is None else dtype, dims)
        node = cell.node if dtype is None else trace.cast(cell.node, dtype)
        index = _in_cell(x, coordinates)
        return node if index is None else trace.view(node, dims, index, when)
    node = trace.load(in_memory(x), dims, moved(offset_of(x), coordinates), when)
    return node if dtype is None else trace.cast(node, dtype)


def converted(x: Tensor, dtype: DType, dims: Shape | None = None, coordinates: Coordinates | None = None) -> Node:
    """Like `read`, but a Python integer that the type cannot hold is an error, as in NumPy."""
    if x.weak and dtype in dtypes.INTEGERS and isinstance(x, Number) and x.dtype == dtypes.int64 and x.on_host:
        value, (least, most) = x.cell.formula, limits_of(dtype)
        fits = expr.all_of([expr.at_most(least, value), expr.at_most(value, most)])
        if not sizes.decide(fits, f"an integer fits {dtype}"):
            raise OverflowError(
                describe(f"Python integer {current().facts.example(value)} is out of bounds for {dtype}.")
            )
    return read(x, dtype, dims, coordinates)


def gathered(x: Tensor, dims: Shape, coordinates: Coordinates | None, when: Index = 1) -> Tensor:
    """A copy of some elements. Those where `when` is false are unspecified."""
    if x.cell.formula is not None and x.dtype in (dtypes.int64, dtypes.bool_):
        return from_formula(formula_of(x, coordinates), dims, x.dtype, x.weak)
    return from_node(read(x, None, dims, coordinates, when), x.dtype, x.weak)


def copied(x: Tensor) -> Tensor:
    return gathered(x, x.dims, None)


def snapshot(x: Any) -> Any:
    """A tensor or a number as it is now, safe from later assignments. Anything else is left as it is."""
    return copied(operand(x)) if isinstance(x, (Tensor, int, float, np.generic)) or is_array(x) else x


def viewed(x: Tensor, dims: Shape, coordinates: Coordinates, offset: Index | None = None) -> Tensor:
    """A view of a tensor, or a copy of a tile. `offset` must be given where the coordinates are not linear."""
    if x.cell.tiled or isinstance(x, Number):
        return gathered(x, dims, coordinates)
    view = Tensor(x.cell, x.dtype, x.weak)
    view.dims, view.scope, view.writeable = dims, current().scope, x.writeable
    view.offset = moved(offset_of(x), coordinates) if offset is None else offset
    if x.cell.buffer is None:
        view.coordinates = tuple(_in_cell(x, coordinates) or ())
    return view


# Assigning


def in_memory(x: Tensor) -> Buffer:
    """The buffer of a tensor's cell. A value moves there as of the end of its own scope so far."""
    cell = x.cell
    if cell.buffer is not None:
        return cell.buffer
    trace = current()
    if cell.packed is not None:
        raise refusal("Packed elements share bytes, so they cannot be updated one by one.", "assign whole slices")
    if not all(map(sizes.is_host, cell.dims)):
        raise refusal(
            f"The tensor from {cell.line} is needed in memory here, but the host does not know its shape.",
            "allocate it at its largest size",
        )
    buffer = trace.allocate(cell.name, x.dtype if cell.node is None else cell.node.dtype, cell.dims)
    here = trace.region, trace.line
    trace.region, trace.line = cell.scope.region, cell.line
    if cell.formula is not None:
        cell.node = trace.number(cell.formula, x.dtype, cell.dims)
        trace.revisions += 1
    if cell.node is not None:
        trace.store(buffer, cell.node, buffer.whole)
    trace.region, trace.line = here
    cell.buffer, cell.node, cell.formula = buffer, None, None
    return buffer


def assign(cell: Cell, node: Node | None, formula: Any = None) -> None:
    """Replace a cell's value. A loop or branch notes the outer tiles that it changes."""
    scope = current().scope
    if cell.scope is not scope:
        scope.changed.setdefault(cell, (cell.node, cell.formula))
    cell.node, cell.formula, cell.update = node, formula, None


def held(cell: Cell, dtype: DType | None = None) -> Node:
    """A tile's cell as a value, even if it is a formula or unset."""
    trace = current()
    if cell.node is not None:
        return cell.node if dtype is None else trace.cast(cell.node, dtype)
    formula = 0 if cell.formula is None else cell.formula
    return _evaluated(trace, formula, cell.dtype, cell.dtype if dtype is None else dtype, cell.dims)


def require_writeable(x: Tensor) -> None:
    if isinstance(x, Number):
        raise TypeError(describe("A number cannot be assigned into.", fix="make a scalar with `rr.full((), n, dtype)`"))
    if not x.writeable:
        raise ValueError(describe("The destination of this assignment is read-only."))


# Scalars as expressions


def bound(node: Node) -> Index:
    """An integer scalar as an expression."""
    trace = current()
    scope = trace.scope
    while node not in scope.bound and scope.outer is not None:
        scope = scope.outer
    if node in scope.bound:
        return scope.bound[node]
    variable = trace.scope.bound[node] = trace.variable(*limits_of(node.dtype))
    trace.sources[variable] = node
    trace.emit(ops.BIND, (node,), variable=variable)
    return variable


def index_of(x: Any, what: str = "an index") -> Index:
    """An integer scalar of any kind as an expression."""
    if type(x) is int:
        return x
    scalar = usable(x) if isinstance(x, (Tensor, int, np.generic, np.ndarray)) else None
    if scalar is None or scalar.dims or scalar.dtype in dtypes.FLOATS:
        found = type(x).__name__ if scalar is None else "an array" if scalar.dims else "a float"
        raise TypeError(describe(f"{what.capitalize()} must be an integer, not {found}."))
    formula = formula_of(scalar)
    if formula is None:
        return bound(read(scalar, dtypes.int32 if scalar.dtype == dtypes.bool_ else None))
    if not isinstance(formula, Expr):
        return int(formula)
    if scalar.weak or not sizes.is_host(formula):
        return formula
    least, most = limits_of(scalar.dtype)
    host: Index = expr.call("int", formula, lo=least, hi=most)
    return host


def fixed_distance(start: Any, stop: Any) -> Index | None:
    """The host value that was added to a scalar in memory to get another, as in `x[start : start + 16]`."""
    first, last = (x.cell.node if isinstance(x, Tensor) and not x.dims else None for x in (start, stop))
    if first is None or last is None or last.op is not ops.ADD or first not in last.args:
        return None
    length: Index | None = last.args[1 - last.args.index(first)].attrs.get("value")
    return length if length is not None and sizes.is_host(length) else None


def distance(start: Any, stop: Any) -> Index:
    fixed = fixed_distance(start, stop)
    return index_of(stop) - index_of(start) if fixed is None else fixed
