"""Rings that are filled in the background.

With a copy engine, a stage has two signals: one flips when its tile arrives, and one when all waves have read it."""

from __future__ import annotations

from rocroller.ir import expr, ops
from rocroller.ir.dtypes import bool_, int32
from rocroller.ir.expr import Index
from rocroller.ir.nodes import Node
from rocroller.passes.accesses import VECTOR_BYTES
from rocroller.passes.lanes.indices import Frame
from rocroller.passes.lanes.memory import MemoryLowering, stage_offset, within

SIGNAL_BYTES = 16  # of both
_ARRIVED, _READ = 0, 8


def _signal(ring: Node, trip: Index, which: int = _ARRIVED) -> Index:
    stages = ring.attrs["stages"]
    first = ring.attrs["address"] + ring.attrs["shared_bytes"] - stages * SIGNAL_BYTES
    return first + trip % stages * SIGNAL_BYTES + which  # type: ignore[no-any-return]


def start_copy(node: Node, memory: MemoryLowering) -> None:
    """Threads write side by side, so the swizzle is in which element each of them reads."""
    index, (ring,), attrs, itemsize = memory.index, node.args, node.attrs, node.dtype.itemsize
    first, own = attrs["piece"] * index.team.workgroup * VECTOR_BYTES, index.thread * VECTOR_BYTES
    element = ring.attrs["arrangement"].element_at((first + own) // itemsize)
    constants = tuple(expr.terms_of(at).get((), 0) for at in element)
    frame = Frame(tuple(index.coordinate(at - n) for at, n in zip(element, constants, strict=True)), [constants])
    (active,) = memory.masks(expr.all_of([attrs["when"], within(node.shape)]), frame)
    *source, immediate = memory.address(node, frame.each(attrs["offset"] * itemsize)[0], None)
    place = ring.attrs["address"] + stage_offset(ring, attrs["trip"]) + first
    args = *source, active, index.value(place, int32), index.value(own, int32)
    memory.b.emit(
        ops.GLOBAL_TO_SHARED, args, buffer=attrs["buffer"], immediate=immediate, ends_group=attrs["ends_group"]
    )


def put(node: Node, memory: MemoryLowering) -> None:
    (copy,), array = node.args, node.attrs["array"]
    args = memory.address_of(copy), *(memory.index.value(at, int32) for at in node.attrs["index"])
    memory.b.emit(ops.BULK_STORE, args, buffer=array.buffer, array=array, arrangement=copy.attrs["arrangement"])


def lower(node: Node, memory: MemoryLowering) -> None:
    """Any other operation on rings."""
    b, value, attrs = memory.b, memory.index.value, node.attrs
    rings = node.args or (node,)
    ring = rings[0]
    if not ring.attrs["has_signals"]:
        return
    if node.op is ops.STAGE:
        parity = attrs["trip"] // ring.attrs["stages"] % 2
        b.emit(ops.AWAIT_SIGNAL, (value(_signal(ring, attrs["trip"]), int32), value(parity, int32)))
    elif node.op is ops.RELEASE:
        b.emit(ops.RAISE_SIGNAL, (value(_signal(ring, attrs["trip"], _READ), int32), value(attrs["when"], bool_)))
    elif node.op is ops.RECLAIM:  # a new signal counts as having flipped, so a stage's first use does not wait
        places = _signal(ring, attrs["trip"], _READ), (attrs["trip"] // ring.attrs["stages"] + 1) % 2
        b.emit(ops.AWAIT_SIGNAL, (*(value(x, int32) for x in places), value(attrs["when"], bool_)))
    elif node.op is ops.FETCH:
        places = ring.attrs["address"] + stage_offset(ring, attrs["trip"]), _signal(ring, attrs["trip"])
        array, edge = attrs["array"], attrs.get("edge", attrs["array"])
        is_edge = int("edge" in attrs) and expr.equal(attrs["index"][1], array.extents[1] - edge.box[1])
        rows, arrangement = expr.select(is_edge, edge.box[1], array.box[1]), ring.attrs["arrangement"]
        panels = arrangement.shape[arrangement.order[0]] // arrangement.span
        if "skips_panels" in attrs:
            left = expr.cdiv(expr.maximum(array.extents[0] - attrs["index"][0], 1), arrangement.span)
            panels = expr.minimum(panels, left)
        args = value(attrs["when"], bool_), *(value(x, int32) for x in (*places, rows, panels, *attrs["index"]))
        kept = {name: attrs[name] for name in ("buffer", "array", "edge", "is_common") if name in attrs}
        b.emit(ops.BULK_LOAD, args, **kept, arrangement=arrangement)
    else:
        stages = [(each, stage) for each in rings for stage in range(each.attrs["stages"])]
        of_copies, of_waves = (tuple(_signal(*stage, which) for stage in stages) for which in (_ARRIVED, _READ))
        b.emit(ops.SIGNALS, of_copies=of_copies, of_waves=of_waves, is_opening=node.op is ops.RING)
