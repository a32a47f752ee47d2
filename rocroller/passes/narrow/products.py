"""Multiplying narrow data as it is, with its scales wherever they cost least.

The trace has a scaled operand as a float32 product of data and scales, which is right on any target. These passes find
the two again. They change no result but by the order of sums, and by folding scales out of them."""

from __future__ import annotations

from collections.abc import Sequence

from rocroller.ir import dtypes, expr, ops, packing
from rocroller.ir.builder import Rewriter
from rocroller.ir.dtypes import DType, uint8
from rocroller.ir.expr import Index
from rocroller.ir.nodes import Node, Program, Shape
from rocroller.ir.target import SCALE_BLOCK, UNIT_SCALE
from rocroller.passes.accesses import Indices
from rocroller.passes.context import Context
from rocroller.passes.grids import map_kernels
from rocroller.passes.narrow.compact import Rate, scaled
from rocroller.passes.narrow.factors import Factor, factors_of
from rocroller.passes.narrow.plans import COARSE_DEPTH, Place, Plan, must_widen, plan_product
from rocroller.passes.simplify import drop_dead_nodes, simplify


def factor_products(program: Program, context: Context) -> Program:
    """Multiply a product's result by the scales that a whole sum shares, and let it take its narrow data uncast."""
    if not _has_narrow_product(program, context):
        return program
    return simplify(_Factoriser(context).run(program), context)


def match_products(program: Program, context: Context) -> Program:
    """Give each tile's product the operands of a matrix instruction that the target has."""

    def match(grid: Node, indices: Indices) -> Node:
        return _Matcher(context, indices).keep(grid)

    if not _has_narrow_product(program, context):
        return program
    return drop_dead_nodes(map_kernels(program, context, match), context)


def _has_narrow_product(program: Program, context: Context) -> bool:
    return any(
        node.op is ops.DOT and (_needs_casts(node, context) or plan_product(node, factors_of(node), context))
        for node in program.body.walk()
    )


def _needs_casts(product: Node, context: Context) -> bool:
    a, b = product.args[:2]
    return a.dtype != b.dtype or must_widen(a.dtype, context)


def _resized(shape: Shape, axis: int, size: Index) -> Shape:
    return *shape[:axis], size, *shape[axis + 1 :]


class _Products(Rewriter):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context = context

    def summed(self, node: Node, operands: Sequence[Node], outside: Sequence[Factor], **attrs: object) -> Node:
        """The product of two operands and any scales for its instruction, times the scales `outside`, plus its c."""
        (a, b, *scales), c, shape = operands, node.args[2], node.shape
        dtype = dtypes.int32 if a.dtype == b.dtype == dtypes.int8 else node.dtype
        if not outside:
            return self.emit(ops.DOT, (a, b, c, *scales), dtype, shape, **attrs)
        total = self.emit(ops.DOT, (a, b, self.constant(0, dtype, shape), *scales), dtype, shape, **attrs)
        total, factors = self.cast(total, node.dtype), [self.of_result(x, node) for x in outside]
        # The factors meet first, since a lane has fewer pairs of them than results.
        total = self.apply(ops.MULTIPLY, total, self.apply(ops.MULTIPLY, *factors) if factors[1:] else factors[0])
        return total if c.op is ops.CONSTANT and c.attrs["value"] == 0 else self.apply(ops.ADD, total, c)

    def of_result(self, x: Factor, node: Node) -> Node:
        """A scale that is the same all along the summed axis, at each element of the result."""
        assert x.scale is not None
        at = expr.positions(len(node.shape))
        fixed = [axis for axis in range(len(at)) if axis == x.axis or x.scale.block(at[axis]) == 0]
        scale = x.scale.moved({at[axis]: 0 for axis in fixed})
        shape = tuple(1 if axis in fixed else size for axis, size in enumerate(node.shape))
        scale = scale._replace(node=self.fetched(scale.node))
        return self.broadcast(self.cast(scale.build(self, shape), node.dtype), node.shape)

    def fetched(self, scales: Node) -> Node:
        return scales

    def is_empty(self, node: Node) -> bool:
        """If so there is no first scale to read."""
        facts = self.context.facts
        sizes = [size for size in (node.args[0].shape[-1], *node.shape) if facts.is_host(size)]
        return not facts.holds(expr.all_of(expr.less(0, size) for size in sizes), "the product is not empty")


class _Factoriser(_Products):
    def rule(self, node: Node) -> Node:
        if node.op is not ops.DOT or (plan := plan_product(node, factors := factors_of(node), self.context)) is None:
            return self.keep(node)
        outside = [x for x, place in zip(factors, plan.places, strict=True) if place is Place.RESULT]
        if any(x.block for x in outside) or (outside and self.is_empty(node)):
            return self.keep(node)
        operands = [
            x.data.build(self, operand.shape) if x.scale is None or x in outside else operand
            for x, operand in zip(factors, node.args, strict=False)
        ]
        if plan.types[0] == dtypes.int8:
            operands = [self.cast(operand, dtypes.int8) for operand in operands]
        elif all(operand.dtype == dtypes.int8 for operand in operands):  # whose sums are to be floats
            return self.keep(node)
        return self.summed(node, operands, outside)


class _Matcher(_Products):
    def __init__(self, context: Context, indices: Indices) -> None:
        super().__init__(context)
        self.indices = indices

    def rule(self, node: Node) -> Node:
        if node.op is not ops.DOT:
            return self.keep(node)
        factors = factors_of(node)
        plan = plan_product(node, factors, self.context)
        outside = [x for x, place in zip(factors, plan.places, strict=True) if place is Place.RESULT] if plan else []
        if plan is None or any(x.block for x in outside) or (outside and self.is_empty(node)):
            a, b, c = node.args
            if _needs_casts(node, self.context):
                node = node.copy(args=(*(self.cast(x, c.dtype) for x in (a, b)), c))
            return self.add(node)
        sides = zip(factors, node.args, plan.types, plan.places, strict=False)
        operands = [self.operand(x, tile.shape, dtype, place) for x, tile, dtype, place in sides]
        attrs: dict[str, object] = {}
        if any(operand.dtype != dtype for operand, dtype in zip(operands, plan.types, strict=True)):
            attrs["formats"] = plan.types
        if Place.INSTRUCTION in plan.places:
            operands += self.scales(node, factors, plan)
        if plan.is_coarse:
            attrs["longest_sum"] = COARSE_DEPTH
        return self.summed(node, operands, outside, **attrs)

    def fetched(self, scales: Node) -> Node:
        """Scales that come through shared memory are loaded ahead. A copy engine would not take so few."""
        if scales.op is not ops.LOAD or self.context.target.has_copy_engine:
            return scales
        loaded, index = scales, list[Index](expr.positions(len(scales.shape)))
        if scales.is_single and index and self.context.target.scales_in_turns:
            # A trip's first result would wait for it. Only a tile of several elements is shared, so it is loaded twice.
            once = scales.map_expressions(lambda x: expr.substitute(x, {expr.position(0): 0}))
            loaded, index[0] = self.add(once.copy(shape=(2 * scales.shape[0], *scales.shape[1:]))), 0
        return self.emit(ops.VIEW, (loaded,), scales.dtype, scales.shape, index=tuple(index), when=1, is_staged=True)

    def operand(self, x: Factor, shape: Shape, dtype: DType, place: Place) -> Node:
        if dtype == x.dtype and (source := x.bytes()):
            count, size = packing.group_of(dtype)
            if self.indices.is_multiple(shape[x.axis], count):
                return source.build(
                    self, _resized(shape, x.axis, scaled(shape[x.axis], Rate(size, count), self.indices))
                )
        data = x.data.build(self, shape)
        if place is Place.OPERAND:
            assert x.scale is not None
            scale = self.cast(x.scale.build(self, shape), dtypes.float32)
            data = self.apply(ops.MULTIPLY, self.cast(data, dtypes.float32), scale)
        if dtype == dtypes.bfloat16 != data.dtype and (dtypes.float32, dtype) not in self.context.target.casts:
            # Nothing is lost, so there is nothing to round.
            bits = self.apply(ops.SHIFT_RIGHT, self.bitcast(self.cast(data, dtypes.float32), dtypes.uint32), 16)
            return self.bitcast(self.cast(bits, dtypes.uint16), dtype)
        if dtype == dtypes.bfloat16 and x.dtype not in dtypes.FLOATS:
            data = self.cast(data, dtypes.float32)  # an integer's own cast is far longer, to avoid rounding twice
        return self.cast(data, dtype)

    def scales(self, node: Node, factors: Sequence[Factor], plan: Plan) -> list[Node]:
        """As bytes, one for each of the instruction's blocks."""
        blocks, found = scaled(node.args[0].shape[-1], Rate(1, SCALE_BLOCK), self.indices), []
        for x, operand, place in zip(factors, node.args, plan.places, strict=False):
            shape, at = _resized(operand.shape, x.axis, blocks), expr.position(x.axis)
            if x.scale is None or place is not Place.INSTRUCTION:
                found.append(self.constant(UNIT_SCALE, uint8, shape))
            else:
                found.append(x.scale.moved({at: at * SCALE_BLOCK}).build(self, shape))
        return found
