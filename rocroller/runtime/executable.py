"""Compiled code together with the plan that runs it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from rocroller.ir import dtypes
from rocroller.ir.errors import ResourceError, describe
from rocroller.ir.expr import Expr, evaluate
from rocroller.ir.limits import MOST_HOST_TRIPS
from rocroller.ir.nodes import Buffer, Program, Role
from rocroller.ir.plan import Launch, Repeat, Scalar, Step, TensorMap, steps_of

if TYPE_CHECKING:
    from rocroller.runtime.gpu import Gpu

_MOST_WORKGROUPS = (1 << 31) - 1


class Dispatch(NamedTuple):
    """A launch, with one call's numbers."""

    launch: Launch
    workgroups: int
    arguments: list[Any]  # buffers, tensor maps of plain numbers, and numbers that are not yet converted

    def converted(self, arrays: Mapping[Buffer, Any]) -> list[Any]:
        """The arguments as arrays, tensor maps of arrays, and NumPy scalars."""

        def convert(slot: Any, value: Any) -> Any:
            if isinstance(slot, TensorMap):
                return value._replace(buffer=arrays[slot.buffer])
            return dtypes.convert(value, slot.dtype) if isinstance(slot, Scalar) else arrays[slot]

        return list(map(convert, self.launch.arguments, self.arguments))

    def packable(self, addresses: Mapping[Buffer, int], gpu: Gpu) -> list[Any]:
        """The arguments as a `Launcher` takes them."""

        def convert(slot: Any, value: Any) -> Any:
            if isinstance(slot, TensorMap):
                address = addresses[slot.buffer] + value.offset
                return gpu.tensor_map(slot.buffer.dtype.itemsize, address, value.extents, value.strides, value.box)
            return addresses[slot] if isinstance(slot, Buffer) else value

        return list(map(convert, self.launch.arguments, self.arguments))


class Executable:
    def __init__(self, lowered: Program, code_object: bytes, most_workitems: int) -> None:
        self.name, self.checks, self.prints = lowered.name, lowered.checks, lowered.prints
        self.code_object, self._most_workitems = code_object, most_workitems
        self.steps = steps_of(lowered.body)
        self.launches = tuple(_launches_in(self.steps))
        self.allocated = tuple(buffer for buffer in lowered.buffers if buffer.role is not Role.ARGUMENT)
        self.device_only = tuple(dict.fromkeys(buffer for each in self.launches for buffer in each.device_only))
        self.log_length: int = sum(evaluate(b.shape[0], {}) for b in self.allocated if b.role is Role.LOG)

    def most_workgroups(self, launch: Launch) -> int:
        return min(self._most_workitems // launch.workgroup, _MOST_WORKGROUPS)

    def shapes(self, values: Mapping[str, Any]) -> dict[Buffer, tuple[int, ...]]:
        """Those of the buffers that a call allocates."""
        shapes = {buffer: tuple([int(evaluate(size, values)) for size in buffer.shape]) for buffer in self.allocated}
        for shape in shapes.values():
            if min(shape, default=0) < 0:
                raise ValueError(describe(f"Kernel {self.name} would make an array of negative shape {shape}."))
        return shapes

    def dispatches(self, values: Mapping[str, Any]) -> list[Dispatch]:
        """All of a call's launches, so that whatever the host's arithmetic raises comes before the first of them."""
        return list(self._dispatches(self.steps, values, 1))

    def _dispatches(self, steps: Sequence[Step], values: Mapping[str, Any], repeats: int) -> Iterator[Dispatch]:
        memo: dict[Expr, Any] = {}
        for step in steps:
            if isinstance(step, Repeat):
                stop, stride = evaluate(step.stop, values, memo), evaluate(step.step, values, memo)
                if (trips := repeats * -(-stop // stride)) > MOST_HOST_TRIPS:
                    cause = f"Kernel {self.name} loops {trips:,} times around whole arrays or grids"
                    fix = "loop inside a grid, or around the call"
                    raise ResourceError.at(f"{cause}, and one call may do so {MOST_HOST_TRIPS:,} times.", fix=fix)
                for index in range(0, stop, stride):
                    yield from self._dispatches(step.steps, {**values, step.variable.key: index}, trips)
            elif (workgroups := int(evaluate(step.workgroups, values, memo))) > self.most_workgroups(step):
                limit = f"one launch holds at most {self.most_workgroups(step):,}"
                raise ResourceError.at(f"Kernel {self.name} needs {workgroups:,} workgroups, and {limit}.")
            elif workgroups > 0:
                yield Dispatch(step, workgroups, [_evaluated(each, values, memo) for each in step.arguments])


def _evaluated(slot: TensorMap | Buffer | Scalar, values: Mapping[str, Any], memo: dict[Expr, Any]) -> Any:
    if not isinstance(slot, TensorMap):
        return evaluate(slot.value, values, memo) if isinstance(slot, Scalar) else slot
    layout = [tuple([evaluate(x, values, memo) for x in part]) for part in (slot.extents, slot.strides, slot.box)]
    return TensorMap(slot.buffer, evaluate(slot.offset, values, memo), *layout)


def _launches_in(steps: Sequence[Step]) -> Iterator[Launch]:
    for step in steps:
        yield from _launches_in(step.steps) if isinstance(step, Repeat) else (step,)
