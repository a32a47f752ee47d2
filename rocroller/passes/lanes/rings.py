"""Rings that a copy engine fills. Each stage has a signal, which flips when the stage's load has arrived."""

from __future__ import annotations

from rocroller.ir import ops
from rocroller.ir.dtypes import bool_, int32
from rocroller.ir.expr import Index
from rocroller.ir.nodes import Node
from rocroller.passes.lanes.memory import MemoryLowering, stage_offset

SIGNAL_BYTES = 8


def _signal(ring: Node, trip: Index) -> Index:
    stages = ring.attrs["stages"]
    first = ring.attrs["address"] + ring.attrs["shared_bytes"] - stages * SIGNAL_BYTES
    return first + trip % stages * SIGNAL_BYTES  # type: ignore[no-any-return]


def lower(node: Node, memory: MemoryLowering) -> None:
    """A RING, STAGE, FETCH or CLOSE."""
    b, value, attrs = memory.b, memory.index.value, node.attrs
    rings = node.args or (node,)
    ring = rings[0]
    if not ring.attrs["has_signals"]:
        return
    if node.op is ops.STAGE:
        parity = attrs["trip"] // ring.attrs["stages"] % 2
        b.emit(ops.AWAIT_SIGNAL, (value(_signal(ring, attrs["trip"]), int32), value(parity, int32)))
    elif node.op is ops.FETCH:
        places = ring.attrs["address"] + stage_offset(ring, attrs["trip"]), _signal(ring, attrs["trip"])
        args = value(attrs["when"], bool_), *(value(x, int32) for x in (*places, *attrs["index"]))
        b.emit(ops.BULK_LOAD, args, buffer=attrs["buffer"], array=attrs["array"], arrangement=ring.attrs["arrangement"])
    else:
        addresses = tuple(_signal(each, stage) for each in rings for stage in range(each.attrs["stages"]))
        b.emit(ops.SIGNALS, addresses=addresses, is_opening=node.op is ops.RING)
