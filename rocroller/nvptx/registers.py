"""What ptxas is told about registers, where it would choose badly for a kernel that memory bounds."""

from __future__ import annotations

from rocroller.ir import ops
from rocroller.ir.nodes import Region
from rocroller.ir.plan import Launch

_UNIT_REGISTERS, _LANE_REGISTERS = 64 << 10, 255
_LIMITS = (48, 64, 80, 96, 128, 168)  # past each of these, fewer workgroups share a compute unit
_SPARE, _AMPLE = 16, 28  # for all but a row's elements
_SMALL_CLUSTER = 4  # workgroups, which wait little for each other
_VECTOR_BYTES = 16
_OF_PRODUCTS = frozenset({ops.MMA, ops.GROUP_MMA, ops.BULK_LOAD, ops.BULK_STORE})


def register_directives(region: Region, launch: Launch) -> list[str]:
    if launch.cluster > 1:  # its workgroups wait for each other, so many should share a unit, and at least two
        return [f".maxnreg {min(_limit(region, launch), _UNIT_REGISTERS // (2 * launch.workgroup))}"]
    # Left alone, ptxas saves registers in a loop by waiting for each load before it starts the next.
    looped = {inner.op for node in region.walk() if node.op is ops.WHILE for inner in node.regions[0].walk()}
    return [".minnctapersm 1"] * (ops.GLOBAL_LOAD in looped and _OF_PRODUCTS.isdisjoint(x.op for x in region.walk()))


def _limit(region: Region, launch: Launch) -> int:
    """One that leaves ample registers, unless a large cluster would lose over a quarter of a unit's workgroups."""
    needed = _row_registers(region, launch)
    tight, ample = (next((n for n in _LIMITS if n >= needed + more), _LANE_REGISTERS) for more in (_SPARE, _AMPLE))
    many, few = (_UNIT_REGISTERS // (n * launch.workgroup) for n in (tight, ample))
    return ample if launch.cluster <= _SMALL_CLUSTER or 4 * few >= 3 * many else tight


def _row_registers(region: Region, launch: Launch) -> int:
    """About how many a cluster's rows take: one for each element; or if they wait in shared memory, what is there."""
    if any(node.op is ops.SHARED_STORE and node.args[1].shape for node in region.walk()):
        return launch.shared_bytes // (4 * launch.workgroup)
    loads = [node for node in region.walk() if node.op is ops.GLOBAL_LOAD]
    return sum(_VECTOR_BYTES // node.attrs["buffer"].dtype.itemsize for node in loads if node.shape) or len(loads)
