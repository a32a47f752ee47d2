"""Keeping the arrays between kernels small."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from rocroller.ir import dtypes, ops
from rocroller.ir.builder import Rewriter
from rocroller.ir.dtypes import DType
from rocroller.ir.nodes import Buffer, Node, Program, Role
from rocroller.passes.context import Context

_HALVES = (dtypes.float16, dtypes.bfloat16)


def narrow_temporaries(program: Program, context: Context) -> Program:
    """Round a float32 temporary as it is stored, where all its readers would round it to the same 16 bits.

    Narrow floats are carried in float32, so this is common, and it lets a product's operands be plain copies."""
    candidates = {b for b in program.buffers if b.role is Role.TEMPORARY and b.dtype == dtypes.float32}
    if not candidates:
        return program
    sources: dict[Node, Buffer] = {}  # of the loads, and views of them
    wanted: defaultdict[Buffer, set[DType]] = defaultdict(set)
    nodes = list(program.body.walk())
    for node in nodes:
        if node.op is ops.LOAD and node.attrs["buffer"] in candidates:
            sources[node] = node.attrs["buffer"]
        elif node.op is ops.ATOMIC:
            wanted[node.attrs["buffer"]].add(dtypes.float32)
        for buffer in [sources[arg] for arg in node.args if arg in sources]:
            if node.op is ops.VIEW:
                sources[node] = buffer
            else:
                wanted[buffer].add(node.dtype if node.op is ops.CAST else dtypes.float32)
    for value in (x for node in nodes for region in node.regions for x in region.yields if x in sources):
        wanted[sources[value]].add(dtypes.float32)
    narrowed = {b: replace(b, dtype=dtype) for b in candidates for dtype in _HALVES if wanted[b] == {dtype}}
    if not narrowed:
        return program
    return replace(_Narrower(narrowed).run(program), buffers=tuple(narrowed.get(b, b) for b in program.buffers))


class _Narrower(Rewriter):
    def __init__(self, narrowed: dict[Buffer, Buffer]) -> None:
        super().__init__()
        self.narrowed = narrowed

    def rule(self, node: Node) -> Node:
        if "buffer" in node.attrs and (buffer := self.narrowed.get(node.attrs["buffer"])):
            if node.op is ops.LOAD:
                return self.add(node.with_attrs(buffer=buffer).copy(dtype=buffer.dtype))
            value, *scatter = node.args
            return self.add(node.with_attrs(buffer=buffer).copy(args=(self.cast(value, buffer.dtype), *scatter)))
        if node.op is ops.VIEW and node.dtype != node.args[0].dtype:
            return self.add(node.copy(dtype=node.args[0].dtype))
        return node.args[0] if node.op is ops.CAST and node.dtype == node.args[0].dtype else self.keep(node)
