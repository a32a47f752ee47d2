"""Atomics on elements of 8 and 16 bits, which the chips lack.

A statement or grid that makes one works on a 32-bit shadow of the tensor, copied in before it and out after."""

from __future__ import annotations

from collections.abc import Callable

from rocroller.frontend.state import refusal
from rocroller.ir import dtypes, ops
from rocroller.ir.builder import Rewriter
from rocroller.ir.dtypes import DType
from rocroller.ir.expr import Index, maximum
from rocroller.ir.nodes import Buffer, Node, Region, Shape

_COMPARING = frozenset({"max", "min", "cas"})  # they would see a sum that has not wrapped or been rounded


def widen_atomics(body: Region, temporary: Callable[[DType, Shape], Buffer]) -> Region:
    widener = _Widener()
    for statement in body.body:
        kinds: dict[Buffer, set[str]] = {}
        for node in Region(body=[statement]).walk():
            if node.op is ops.ATOMIC and node.dtype.itemsize < 4:
                kinds.setdefault(node.attrs["buffer"], set()).add(node.attrs["kind"])
                if "add" in kinds[node.attrs["buffer"]] and kinds[node.attrs["buffer"]] & _COMPARING:
                    cause = f"One grid cannot both add to and compare {node.dtype} elements atomically."
                    raise refusal(cause, "use a type of 32 bits", node.line)
        widener.line, widener.shadows = statement.line, {buffer: _shadow(buffer, temporary) for buffer in kinds}
        for buffer, (shadow, origin) in widener.shadows.items():
            wide = widener.cast(widener.load(buffer, buffer.shape, buffer.whole), shadow.dtype)
            widener.store(shadow, wide, buffer.whole + origin)
        widener.visit(statement)
        for buffer, (shadow, origin) in widener.shadows.items():
            narrow = widener.cast(widener.load(shadow, buffer.shape, buffer.whole + origin), buffer.dtype)
            widener.store(buffer, narrow, buffer.whole)
    return widener.region


def _shadow(buffer: Buffer, temporary: Callable[[DType, Shape], Buffer]) -> tuple[Buffer, Index]:
    """It has the tensor's strides, so that offsets stay as they are. With it, where the first element is."""
    first, end = (place // buffer.dtype.itemsize for place in buffer.reach())
    return temporary(dtypes.accumulator_of(buffer.dtype), (maximum(end - first, 0),)), -first


class _Widener(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.shadows: dict[Buffer, tuple[Buffer, Index]] = {}

    def rule(self, node: Node) -> Node:
        if node.attrs.get("buffer") not in self.shadows:
            return self.keep(node)
        (shadow, origin), count = self.shadows[node.attrs["buffer"]], node.value_count
        moved = node.with_attrs(buffer=shadow, offset=node.attrs["offset"] + origin)
        moved.args = (*(self.cast(value, shadow.dtype) for value in node.args[:count]), *node.args[count:])
        if node.op is ops.STORE:
            return self.add(moved)
        return self.cast(self.add(moved.copy(dtype=shadow.dtype)), node.dtype)
