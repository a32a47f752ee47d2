"""An operand of a product, taken apart into the narrowest data that it was made of, and a scale."""

from __future__ import annotations

from functools import cache
from math import gcd
from typing import NamedTuple

import numpy as np

from rocroller.ir import dtypes, expr, ops, packing
from rocroller.ir.builder import Builder
from rocroller.ir.dtypes import DType
from rocroller.ir.expr import Call, Expr, Index, Var
from rocroller.ir.nodes import Node, Shape

_DEEPEST = 8  # operations to look through


class Sample(NamedTuple):
    """A node's elements at an index, `place`, which is in the positions of some other value."""

    node: Node
    place: tuple[Index, ...]
    when: Index = 1

    @staticmethod
    def of(node: Node) -> Sample:
        return Sample(node, expr.positions(len(node.shape)))

    def located(self, x: Index) -> Index:
        """An expression in the node's own positions, in the sample's."""
        return expr.substitute(x, dict(zip(expr.positions(len(self.place)), self.place, strict=True)))  # type: ignore[no-any-return]

    def operand(self, number: int = 0) -> Sample:
        node = self.node
        if node.op is not ops.VIEW:
            return self._replace(node=node.args[number])
        when = expr.all_of([self.when, self.located(node.attrs["when"])])
        return Sample(node.args[0], tuple(map(self.located, node.attrs["index"])), when)

    def moved(self, positions: dict[Var, Index]) -> Sample:
        *index, when = (expr.substitute(x, positions) for x in (*self.place, self.when))
        return Sample(self.node, tuple(index), when)

    def narrowest(self) -> Sample:
        """The same numbers, behind views and the casts that change none."""
        node = self.node
        is_exact = node.op is ops.CAST and holds(node.dtype, node.args[0].dtype)
        return self.operand().narrowest() if is_exact or node.op is ops.VIEW else self

    def block(self, at: Var, depth: int = _DEEPEST) -> int:
        """The length of the aligned runs along a position in which the elements are equal; 0 if they all are."""
        node = self.node
        if depth and (node.op is ops.VIEW or node.op.arity):
            return gcd(*[self.operand(n).block(at, depth - 1) for n in range(len(node.args))])
        if node.op is ops.LOAD and not node.args:
            return gcd(*[_block(self.located(node.attrs[name]), at) for name in ("offset", "when")])
        if node.op is ops.CONSTANT or node.op is ops.NUMBER:
            return _block(self.located(node.attrs["value"]), at)
        return gcd(*[_block(x, at) for x in self.place])

    def build(self, b: Builder, shape: Shape, depth: int = _DEEPEST) -> Node:
        """The sample as a value. Arithmetic that it would only thin out is done again, on fewer elements."""
        node = self.node
        if node.op is ops.VIEW and "is_staged" not in node.attrs:
            return self.operand().build(b, shape, depth)
        if node.op is ops.CONSTANT or node.op is ops.NUMBER:
            return b.number(self.located(node.attrs["value"]), node.dtype, shape)
        steps = [
            max(expr.terms_of(at).values(), default=0)
            for at, size in zip(self.place, node.shape, strict=True)
            if size != 1
        ]
        if node.op.arity and depth and any(step != 1 for step in steps):
            args = [self.operand(n).build(b, shape, depth - 1) for n in range(len(node.args))]
            return b.emit(node.op, args, node.dtype, shape)
        return b.view(node, shape, self.place, self.when)


def _block(x: Index, at: Var) -> int:
    if not isinstance(x, Expr) or at not in x.free:
        return 0
    if type(x) is Call and x.function == "floordiv" and x.args[0] == at and type(x.args[1]) is int:
        return x.args[1]
    return 1 if x == at else gcd(*[_block(operand, at) for operand in expr.operands_of(x)])


@cache
def holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of a type of at most 16 bits is one of another type's."""
    if wide == narrow or narrow.itemsize > 1 or narrow == dtypes.bool_:
        return wide == narrow or (narrow in dtypes.NARROW_FLOATS and wide == dtypes.float32)
    codes = np.arange(1 << dtypes.PACKED_WIDTHS.get(narrow, 8), dtype=np.uint8).view(narrow)
    with np.errstate(all="ignore"):
        numbers = codes.astype(np.float32)
        return np.array_equal(numbers.astype(wide).astype(np.float32), numbers, equal_nan=True)


class Factor(NamedTuple):
    """An operand's elements are `data`, times `scale` if there is one. Both are in the operand's positions."""

    data: Sample
    scale: Sample | None
    axis: int  # that is summed
    block: int  # along that axis, of equal scales; 0 where there is one for the whole axis

    @property
    def dtype(self) -> DType:
        return self.data.node.dtype

    @property
    def is_packed(self) -> bool:
        """Whether neighbours along the summed axis share bytes."""
        return self.data.node.op is ops.FIELD and self.data.operand(2).block(expr.position(self.axis)) == 1

    def bytes(self) -> Sample | None:
        """The bytes of packed data, if the summed axis starts at a byte and runs through them in order."""
        if not self.is_packed:
            return None
        at = expr.position(self.axis)
        first, last, shift = packing.place_of(at, self.dtype)
        low, high, bit = map(self.data.operand, range(3))
        bit = bit.narrowest()
        if bit.node.op is not ops.NUMBER or bit.located(bit.node.attrs["value"]) != shift:
            return None
        while first not in low.place and low.node.op is high.node.op is ops.VIEW:
            low, high = low.operand(), high.operand()
        index = tuple(at if x == first else x for x in low.place)
        others = [low.when, *(x for x in low.place if x != first)]
        is_dense = low.node is high.node and index == tuple(at if x == last else x for x in high.place)
        return Sample(low.node, index, low.when) if is_dense and at not in expr.free_variables(others) else None


def factor(operand: Node, axis: int) -> Factor:
    whole, at = Sample.of(operand).narrowest(), expr.position(axis)
    if whole.node.op is ops.MULTIPLY and whole.node.dtype == operand.dtype == dtypes.float32:
        sides = whole.operand(0).narrowest(), whole.operand(1).narrowest()
        for data, scale in (sides, sides[::-1]):
            is_narrow = data.node.dtype.itemsize == 1 or (data.node.dtype.itemsize, scale.node.dtype.itemsize) == (2, 1)
            if is_narrow and data.node.dtype != dtypes.float8_e8m0fnu and (block := scale.block(at)) != 1:
                is_one_block = expr.highest(operand.shape[axis]) <= block
                return Factor(data, scale, axis, 0 if is_one_block else block)
    return Factor(whole, None, axis, 0)


def factors_of(product: Node) -> tuple[Factor, Factor]:
    rank = len(product.shape)
    return factor(product.args[0], rank - 1), factor(product.args[1], rank - 2)
