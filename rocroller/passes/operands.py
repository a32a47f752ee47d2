"""Copying a large product's operands whose rows are not aligned, so that its loop can move whole vectors."""

from __future__ import annotations

from dataclasses import replace

from rocroller.ir import expr, ops
from rocroller.ir.builder import Rewriter
from rocroller.ir.dtypes import bool_
from rocroller.ir.expr import Index
from rocroller.ir.nodes import Buffer, Node, Program, Region, Role
from rocroller.passes.accesses import VECTOR_BYTES, Indices, address_of, contiguous_axis
from rocroller.passes.context import Context
from rocroller.passes.simplify import as_load, drop_dead_nodes

_LEAST_WORK = 1 << 28  # multiply-adds that make up for another launch
_LEAST_REUSE = 128  # uses of each element that make up for copying it
_ROW_BYTES = 128


def align_operands(program: Program, context: Context) -> Program:
    """Give each misaligned operand of a large array-level product a padded copy."""
    if not any(node.op is ops.DOT for node in program.body.body):
        return program
    return Aligner(context).run(program)


class Aligner(Rewriter):
    stem = "aligned"  # of its temporaries' names

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context, self.facts = context, context.facts
        self.buffers: list[Buffer] = []
        self.depth = 0

    def run(self, program: Program) -> Program:
        rewritten = super().run(program)
        if not self.buffers:
            return program
        return drop_dead_nodes(replace(rewritten, buffers=(*program.buffers, *self.buffers)), self.context)

    def rewrite_region(self, region: Region) -> Region:
        self.depth += 1
        rewritten = super().rewrite_region(region)
        self.depth -= 1
        return rewritten

    def rule(self, node: Node) -> Node:
        if node.op is ops.DOT and self.depth == 1:
            a, b, c = node.args
            work = expr.product(node.shape) * a.shape[-1]
            node = node.copy(args=(self.aligned(a, work, node.shape[-1]), self.aligned(b, work, node.shape[-2]), c))
        return self.keep(node)

    def aligned(self, operand: Node, work: Index, reuse: Index) -> Node:
        load, facts = as_load(operand), self.facts
        if load is None or load.args or not facts.is_host(work):
            return operand
        rank = len(load.shape)
        along = contiguous_axis(load.attrs["offset"], load.shape)
        along = rank - 1 if along is None or along < rank - 2 else along
        if (
            expr.slope(load.attrs["offset"], expr.position(along)) is None
            and Indices(None, facts).widest(load, along) > 1
        ):
            return operand  # its rows are in pieces, but those are whole vectors
        pays = [
            expr.at_most(_LEAST_WORK, work),
            expr.at_most(_LEAST_REUSE, reuse),
            expr.not_(self.is_aligned(load, along)),
        ]
        if not facts.prefers(expr.all_of(pays), "a large product has an operand whose rows are not aligned"):
            return operand
        self.context.notes.append(f"{self.line}: copies {load.attrs['buffer'].label} first, to align its rows.")
        return self.copied(operand, along)

    def copied(self, operand: Node, along: int) -> Node:
        """A value by way of a temporary whose rows lie along an axis, and are padded with zeros."""
        rank, itemsize = len(operand.shape), operand.dtype.itemsize
        order = [axis for axis in range(rank) if axis != along] + [along]
        padded = [*operand.shape]
        padded[along] = expr.cdiv(operand.shape[along], _ROW_BYTES // itemsize) * (_ROW_BYTES // itemsize)
        shape = tuple(padded[axis] for axis in order)
        buffer = Buffer.allocated(f"{self.stem}{len(self.buffers)}", Role.TEMPORARY, operand.dtype, shape)
        self.buffers.append(buffer := replace(buffer, ends_in_zeros=True))
        offset = expr.total(expr.position(axis) * stride for axis, stride in zip(order, buffer.strides, strict=True))
        if self.facts.holds(expr.equal(padded[along], operand.shape[along]), "the rows are whole cache lines"):
            self.store(buffer, operand, offset)
            return self.load(buffer, operand.shape, offset)
        is_real = expr.less(expr.position(along), operand.shape[along])
        widened = self.view(operand, tuple(padded), expr.positions(rank), is_real)
        self.store(buffer, self.apply(ops.WHERE, self.number(is_real, bool_, widened.shape), widened, 0), offset)
        return self.load(buffer, operand.shape, offset)

    def is_aligned(self, load: Node, along: int) -> Index:
        offset, itemsize, at = load.attrs["offset"], load.dtype.itemsize, expr.positions(len(load.shape))
        strides = [expr.slope(offset, position) for position in at]
        start = expr.substitute(offset, dict.fromkeys(at, 0))
        if None in strides or strides[along] != 1 or not self.facts.is_host(start):
            return 0
        strides[along] = load.shape[along]
        lengths = [
            address_of(load.attrs["buffer"]) + start * itemsize,
            *(x * itemsize for x in strides if x is not None),
        ]
        return expr.all_of(expr.zero(length % VECTOR_BYTES) for length in lengths)
