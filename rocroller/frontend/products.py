"""Matrix products, and the functions that come down to them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from string import ascii_letters
from typing import Any, NamedTuple

import numpy as np

from rocroller.frontend import shapes, sizes, values
from rocroller.frontend.elementwise import expands, operate, rounded
from rocroller.frontend.promotion import carrier, common_type
from rocroller.frontend.state import current
from rocroller.frontend.tensor import Tensor, handles
from rocroller.ir import dtypes, expr, ops
from rocroller.ir.dtypes import DType
from rocroller.ir.errors import describe
from rocroller.ir.expr import Index
from rocroller.ir.nodes import Node, Shape


def _types(a: Tensor, b: Tensor) -> tuple[DType, DType]:
    """That in which the operands are multiplied, and the product's."""
    common = common_type([a, b])
    if common == dtypes.bool_:
        return dtypes.int8, common
    if common in dtypes.MINIFLOATS and (a.dtype != b.dtype or common == dtypes.float8_e8m0fnu):
        return dtypes.float32, dtypes.float32  # which holds both operands, and has a zero to pad them with
    if common in dtypes.NIBBLES:
        return dtypes.int8, dtypes.int32
    is_narrow = a.itemsize == b.itemsize == 1
    return common, dtypes.accumulator_of(common) if is_narrow else common


def _factor(x: Tensor, dtype: DType, dims: Shape) -> Node:
    if x.dtype in dtypes.NARROW_FLOATS and x.dtype != dtype:
        x = values.from_node(rounded(x, dtype))
    return values.read(x, dtype, dims)


def _product(total: Node, dtype: DType) -> Tensor:
    return values.from_node(current().cast(total, carrier(dtype)), dtype)


def _summed_product(a: Tensor, b: Tensor, axes: tuple[int, ...]) -> Tensor:
    """A product with a vector has no use for matrix instructions: it is a reduction."""
    trace, (operand, dtype) = current(), _types(a, b)
    dims, accumulator = sizes.broadcast_dims([a.dims, b.dims]), dtypes.accumulator_of(operand)
    terms = trace.apply(ops.MULTIPLY, *[trace.cast(_factor(x, operand, dims), accumulator) for x in (a, b)])
    return _product(values.read(values.from_node(terms).sum(axes, accumulator)), dtype)


@expands(np.matmul)
def matmul(a: Tensor, b: Tensor) -> Tensor:
    if not a.dims or not b.dims:
        raise ValueError(describe("A scalar cannot be an operand of `@`.", fix="multiply with `*`"))
    depth = a.dims[-1]
    if not sizes.same_size(depth, b.dims[-min(b.ndim, 2)]):
        raise sizes.mismatch("Shapes {} and {} do not match for `@`: the inner sizes differ.", a.dims, b.dims)
    if b.ndim == 1:
        return _summed_product(a, b, (-1,))
    if a.ndim == 1:
        return _summed_product(a[:, None], b, (-2,))
    trace, (operand, dtype) = current(), _types(a, b)
    batch, rows, columns = sizes.broadcast_dims([a.dims[:-2], b.dims[:-2]]), a.dims[-2], b.dims[-1]
    factors = _factor(a, operand, (*batch, rows, depth)), _factor(b, operand, (*batch, depth, columns))
    zero = trace.constant(0, dtypes.accumulator_of(operand), (*batch, rows, columns))
    return _product(trace.emit(ops.DOT, (*factors, zero), zero.dtype, zero.shape), dtype)


@handles(np.dot)
def _dot(a: Any, b: Any) -> Any:
    x, y = values.operand(a), values.operand(b)
    if not x.dims or not y.dims:
        return operate(
            np.multiply, "", *[z.astype(z.dtype) if z.weak else z for z in (x, y)]
        )  # np.dot has no weak numbers
    if y.ndim <= 2:
        return matmul(x, y)
    left, right = ascii_letters[1 : x.ndim], ascii_letters[x.ndim : x.ndim + y.ndim - 1]
    return _einsum(f"{left}a,{right[:-1]}a{right[-1]}->{left}{right}", x, y)


@handles(np.outer)
def _outer(a: Any, b: Any) -> Any:
    return shapes.ravel(values.operand(a))[:, None] * shapes.ravel(values.operand(b))


# einsum


class _Term(NamedTuple):
    """A tensor with a different label on each axis."""

    x: Tensor
    labels: Sequence[str]

    def arranged(self, labels: Sequence[str]) -> Tensor:
        """With these axes in this order. A label that it lacks has size 1."""
        dims = tuple(self.x.dims[self.labels.index(label)] if label in self.labels else 1 for label in labels)
        return values.gathered(self.x, dims, [expr.position(labels.index(label)) for label in self.labels])


def _labels(text: str, spread: int) -> list[str]:
    """An ellipsis stands for `spread` axes, which are numbered from the last so that they broadcast."""
    before, ellipsis, after = text.partition("...")
    if not set(before + after) <= set(ascii_letters):
        raise ValueError(describe(f"The subscripts {text!r} of np.einsum must be letters, with at most one '...'."))
    return [*before, *(f".{axis:02}" for axis in reversed(range(spread if ellipsis else 0))), *after]


def _term(x: Tensor, labels: Sequence[str], extents: dict[str, Index]) -> _Term:
    """Repeated labels take the diagonal, and an axis that broadcasts is dropped."""
    moves = [sizes.same_size(size, extents[label]) for label, size in zip(labels, x.dims, strict=True)]
    kept = list(dict.fromkeys(label for label, along in zip(labels, moves, strict=True) if along))
    coordinates = [expr.position(kept.index(label)) if along else 0 for label, along in zip(labels, moves, strict=True)]
    return _Term(values.gathered(x, tuple(extents[label] for label in kept), coordinates), kept)


def _summed(term: _Term, needed: set[str]) -> _Term:
    axes = tuple(axis for axis, label in enumerate(term.labels) if label not in needed)
    total = term.x.sum(axes, term.x.dtype) if axes else term.x
    return _Term(total, [label for label in term.labels if label in needed])


def _contracted(a: _Term, b: _Term, needed: set[str]) -> _Term:
    a, b = _summed(a, needed | set(b.labels)), _summed(b, needed | set(a.labels))
    inner = [label for label in a.labels if label not in needed]
    rows = [label for label in a.labels if label not in b.labels][-1:]
    columns = [label for label in b.labels if label not in a.labels][-1:]
    batch = [label for label in dict.fromkeys([*a.labels, *b.labels]) if label not in (*inner, *rows, *columns)]
    kept = batch + rows + columns
    if not (inner and rows and columns):
        x, y = a.arranged(kept + inner), b.arranged(kept + inner)
        return _Term(_summed_product(x, y, tuple(range(-len(inner), 0))) if inner else x * y, kept)
    if current().scope.tiled:  # ragged axes cannot be merged, so all but one are summed afterwards
        batch, inner = batch + inner[:-1], inner[-1:]
    x, y = a.arranged(batch + rows + inner), b.arranged(batch + columns + inner)
    x, y = (shapes.reshaped(z, (*z.dims[: -len(inner)], expr.product(z.dims[-len(inner) :]))) for z in (x, y))
    return _summed(_Term(matmul(x, y.mT), batch + rows + columns), needed)


@handles(np.einsum)
def _einsum(subscripts: Any, *operands: Any, optimize: Any = False) -> Any:
    if not isinstance(subscripts, str):
        raise TypeError(describe("In a kernel, np.einsum takes its subscripts as a string."))
    tensors = [values.operand(x) for x in operands]
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    texts = left.split(",")
    labelled = [_labels(text, x.ndim - len(text.replace("...", ""))) for text, x in zip(texts, tensors, strict=False)]
    if len(texts) != len(tensors) or any(len(labels) != x.ndim for labels, x in zip(labelled, tensors, strict=True)):
        problem = f"The subscripts {subscripts!r} do not fit operands of shapes" + " {}" * len(tensors) + "."
        raise sizes.mismatch(problem, *[x.dims for x in tensors])
    pairs = [pair for labels, x in zip(labelled, tensors, strict=True) for pair in zip(labels, x.dims, strict=True)]
    counts = Counter(label for label, _ in pairs)
    extents = {each: sizes.broadcast_dims([(size,) for label, size in pairs if label == each])[0] for each in counts}
    once = "".join(sorted(label for label, count in counts.items() if count == 1 and label.isalpha()))
    output = _labels(right if arrow else "..." + once, sum(label[0] == "." for label in counts))
    if len(set(output)) < len(output) or not set(output) <= counts.keys():
        raise ValueError(describe(f"Each output subscript of {subscripts!r} must appear once, and in an operand."))
    dtype = common_type(tensors)
    tensors = [x if x.dtype == dtype else values.from_node(values.read(x, carrier(dtype)), dtype) for x in tensors]
    result, *others = [_term(x, labels, extents) for x, labels in zip(tensors, labelled, strict=True)]
    while others:
        # An operand that shares an axis comes first, which keeps outer products out of the middle.
        other = others.pop(next((i for i, term in enumerate(others) if set(term.labels) & set(result.labels)), 0))
        result = _contracted(result, other, {*output, *(label for term in others for label in term.labels)})
    return _summed(result, set(output)).arranged(output)
