"""Recognising a load as a box in a strided array, which a copy engine can fetch with no addresses and no masks."""

from __future__ import annotations

from typing import NamedTuple

from rocroller.ir import expr
from rocroller.ir.expr import Call, Index, Monomial
from rocroller.ir.layouts import Arrangement
from rocroller.ir.nodes import Node
from rocroller.ir.plan import TensorMap
from rocroller.passes.accesses import VECTOR_BYTES, Indices, address_of

_UNBOUNDED = 2**31 - 1
_MOST_AXES, _LONGEST_BOX, _LONGEST_STRIDE = 5, 256, 2**40


class _Axis(NamedTuple):
    stride: Index
    start: Index
    extent: Index


def box_of(
    load: Node, arrangement: Arrangement, loop: Node | None, indices: Indices
) -> tuple[TensorMap, tuple[Index, ...]] | None:
    """The array that a two-axis access is a box of, and the box's first index in it."""
    facts, buffer, offset = indices.facts, load.attrs["buffer"], load.attrs["offset"]
    itemsize, rows = buffer.dtype.itemsize, arrangement.shape[arrangement.order[1]]
    strides = [expr.slope(offset, expr.position(axis)) for axis in arrangement.order[:2]]
    if load.attrs["when"] != 1 or strides[0] != 1 or strides[1] is None or rows > _LONGEST_BOX:
        return None
    rest, axes = expr.substitute(offset, dict.fromkeys(expr.positions(len(load.shape)), 0)), []
    for axis, stride in zip(arrangement.order[:2], (1, strides[1]), strict=True):
        if isinstance(size := load.shape[axis], int):
            axes.append(_whole_tiles(stride, _by_stride(rest, indices).get(stride, 0), size, indices))
        else:
            extent, start = expr.partition(_room(size, loop, indices), lambda atoms: all(map(facts.is_host, atoms)))
            axes.append(_Axis(stride, -start, extent))
        rest -= stride * axes[-1].start
    base, moving = expr.partition(rest, lambda atoms: all(map(facts.is_host, atoms)))
    axes += [_whole_tiles(stride, start, 1, indices) for stride, start in _by_stride(moving, indices).items()]
    steps = tuple(axis.stride * itemsize for axis in axes[1:])
    conditions = [
        *(expr.zero(x % VECTOR_BYTES) for x in (address_of(buffer) + base * itemsize, *steps)),
        *(expr.all_of([expr.less(0, step), expr.less(step, _LONGEST_STRIDE)]) for step in steps),
        *(expr.all_of([expr.less(0, axis.extent), expr.at_most(axis.extent, _UNBOUNDED)]) for axis in axes),
    ]
    if not (
        len(axes) <= _MOST_AXES
        and all(map(facts.is_host, steps))
        and all(expr.lowest(axis.start) >= 0 and indices.fits_int32(axis.start) for axis in axes)
        and indices.is_multiple(axes[0].start, VECTOR_BYTES // itemsize)
        and facts.holds(expr.all_of(conditions), f"the rows of {buffer.label or 'a temporary'} are aligned to 16 bytes")
    ):
        return None
    box = arrangement.span, rows, *[1] * (len(axes) - 2)
    return TensorMap(buffer, base * itemsize, tuple(x.extent for x in axes), steps, box), tuple(x.start for x in axes)


def _whole_tiles(stride: Index, start: Index, size: int, indices: Indices) -> _Axis:
    """An axis along which no tile is cut short, so any extent will do that holds them all."""
    stop, step = indices.ranges.get(start, (size, size) if start == 0 else (_UNBOUNDED, 0))  # type: ignore[arg-type]
    is_known = step == size and indices.facts.is_host(stop)
    return _Axis(stride, start, expr.cdiv(stop, size) * size if is_known else _UNBOUNDED)


def _by_stride(x: Index, indices: Indices) -> dict[Index, Index]:
    """The terms that the device computes, each under its factor that the host does."""
    groups: dict[Index, Index] = {}
    for atoms, coefficient in expr.terms_of(x).items():
        device: Monomial = tuple(atom for atom in atoms if not indices.facts.is_host(atom))
        stride = expr.product(atom for atom in atoms if atom not in device) * coefficient
        if device:
            groups[stride] = groups.get(stride, 0) + expr.product(device)
    return groups


def _room(size: Index, loop: Node | None, indices: Indices) -> Index:
    """What is left of an axis from a tile's start, as far as it cuts the tile short."""
    if type(size) is not Call or size.function != "min" or size.hi not in size.args:
        return size
    room: Index = size.args[size.args[0] == size.hi]
    if loop is None or room != loop.attrs["stop"] - loop.attrs["variable"] or size.hi != loop.attrs["step"]:
        return room
    # A loop that stops at the nearer of two bounds is never cut short by one that lies between tiles.
    for atoms, coefficient in expr.terms_of(room).items():
        if coefficient == 1 and len(atoms) == 1 and type(atoms[0]) is Call and atoms[0].function == "min":
            bounds: list[Index] = [room - atoms[0] + bound for bound in atoms[0].args]
            for bound, other in zip(bounds, bounds[::-1], strict=True):
                if indices.is_multiple(bound, int(size.hi), may_guard=False):
                    return other
    return room
