"""Copying a large product's narrow operands into the order in which its loop reads them.

A trip needs a few scales from each row, and each row's are a cache line apart: as many lines as all of its data takes.
Transposed, they take a few. Elements of 4 or 6 bits would have to be packed again by every wave that reads them."""

from __future__ import annotations

from rocroller.ir import dtypes, expr, ops, packing
from rocroller.ir.expr import Index
from rocroller.ir.nodes import Node, Program, Shape
from rocroller.passes.accesses import contiguous_axis
from rocroller.passes.context import Context
from rocroller.passes.narrow.factors import Factor, Sample, factors_of
from rocroller.passes.narrow.plans import Place, plan_product
from rocroller.passes.operands import Aligner

_LEAST_WORK = 1 << 35  # multiply-adds that make up for the launches
_LEAST_REUSE = 1024


def arrange_operands(program: Program, context: Context) -> Program:
    """Give a large array-level product data that is packed and aligned, and scales that are adjacent across rows."""
    if not any(node.op is ops.DOT and plan_product(node, factors_of(node), context) for node in program.body.body):
        return program
    return _Arranger(context).run(program)


class _Arranger(Aligner):
    stem = "arranged"

    def rule(self, node: Node) -> Node:
        if node.op is not ops.DOT or self.depth > 1:
            return self.keep(node)
        factors, work = factors_of(node), expr.product(node.shape) * node.args[0].shape[-1]
        plan, operands = plan_product(node, factors, self.context), list(node.args)
        for side, x in enumerate(factors) if plan and self.facts.is_host(work) else ():
            reuse, shape = node.shape[-1 - side], node.args[side].shape
            pays = expr.all_of([expr.at_most(_LEAST_WORK, work), expr.at_most(_LEAST_REUSE, reuse)])
            assert plan is not None
            data = self.arranged_data(x, shape, plan.types[side] == x.dtype, pays, work, reuse)
            scale = self.transposed(x, shape, pays) if x.block and plan.places[side] is not Place.OPERAND else None
            if data or scale:
                operands[side] = data or x.data.build(self, shape)
                if x.scale:
                    both = operands[side], scale or x.scale.build(self, shape)
                    operands[side] = self.apply(ops.MULTIPLY, *[self.cast(y, dtypes.float32) for y in both])
        return self.add(node.copy(args=tuple(operands)))

    def is_worth(self, pays: Index) -> bool:
        return self.facts.prefers(pays, "a product is large enough to rearrange its narrow operands first")

    def arranged_data(
        self, x: Factor, shape: Shape, is_native: bool, pays: Index, work: Index, reuse: Index
    ) -> Node | None:
        given = x.data.build(self, shape)
        if x.dtype not in dtypes.PACKED_WIDTHS or not (is_native or x.is_packed):
            copy = self.aligned(given, work, reuse) if x.scale else given  # `align_operands` sees to the others
            return None if copy is given else copy
        is_whole = expr.zero(shape[x.axis] % packing.group_of(x.dtype)[0])
        if x.is_packed:
            pays = expr.all_of([pays, expr.not_(self.has_aligned_bytes(x, shape))])
        if not (self.is_worth(pays) and self.facts.holds(is_whole, "the elements fill whole bytes")):
            return None
        self.context.notes.append(f"{self.line}: packs an operand of {x.dtype} into aligned rows first.")
        return self.unpacked(self.copied(packing.pack(self, given, x.axis), x.axis), x, shape)

    def has_aligned_bytes(self, x: Factor, shape: Shape) -> Index:
        at, low = expr.position(x.axis), x.data.operand().narrowest()
        if low.node.op is not ops.LOAD or low.node.args:
            return 1
        offset = low.located(low.node.attrs["offset"]) - packing.place_of(at, x.dtype)[0] + at
        size = packing.bytes_in(shape[x.axis], x.dtype)
        load = low.node.copy(shape=(*shape[: x.axis], size, *shape[x.axis + 1 :])).with_attrs(offset=offset)
        return self.is_aligned(load, x.axis)

    def unpacked(self, source: Node, x: Factor, shape: Shape) -> Node:
        at = expr.positions(len(shape))
        *ends, shift = packing.place_of(at[x.axis], x.dtype)
        low, high = (self.view(source, shape, (*at[: x.axis], end, *at[x.axis + 1 :])) for end in ends)
        return self.emit(ops.FIELD, (low, high, self.number(shift, dtypes.uint32, shape)), x.dtype, shape)

    def transposed(self, x: Factor, shape: Shape, pays: Index) -> Node | None:
        assert x.scale is not None
        at, across = expr.positions(len(shape)), 2 * len(shape) - 3 - x.axis
        blocks = *shape[: x.axis], expr.cdiv(shape[x.axis], x.block), *shape[x.axis + 1 :]
        scales = x.scale.moved({at[x.axis]: at[x.axis] * x.block})
        if x.scale.block(at[across]) != 1 or _adjacent_axis(scales, blocks) == across or not self.is_worth(pays):
            return None
        self.context.notes.append(f"{self.line}: transposes an operand's scales first.")
        copy = self.copied(scales.build(self, blocks), across)
        return self.view(copy, shape, (*at[: x.axis], at[x.axis] // x.block, *at[x.axis + 1 :]))


def _adjacent_axis(sample: Sample, shape: Shape) -> int | None:
    while sample.node.op in (ops.VIEW, ops.BITCAST):
        sample = sample.operand()
    return contiguous_axis(sample.located(sample.node.attrs["offset"]), shape) if sample.node.op is ops.LOAD else None
