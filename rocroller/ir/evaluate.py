"""The meaning of a program at any stage, in NumPy. A wrong result is traced to a pass by evaluating after each."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rocroller.ir import dtypes, expr, packing
from rocroller.ir.dtypes import Array
from rocroller.ir.errors import CompilerBug
from rocroller.ir.layouts import Arrangement
from rocroller.ir.nodes import Buffer, Node, Program, Region, Role, Shape
from rocroller.ir.plan import TensorMap
from rocroller.ir.target import SCALE_BLOCK

_ATOMICS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exchange": lambda old, value: value,
    "cas": lambda old, value, expected: value if old.tobytes() == expected.tobytes() else old,
}


def values_of(buffer: Buffer, array: Array) -> dict[str, int]:
    """What an array binds its argument buffer's variables to."""
    variables = (*buffer.shape, *buffer.strides, buffer.address)
    numbers = (*array.shape, *(stride // array.itemsize for stride in array.strides), array.ctypes.data)
    return dict(zip(map(repr, variables), numbers, strict=True))


def evaluate(
    program: Program, values: Mapping[str, Any], arguments: Mapping[Buffer, Array], tile_size: int = 16
) -> dict[str, Array]:
    """Run a program on host values, by name, and argument arrays. Gives every buffer's array, by name.

    `tile_size` stands for those that the compiler has yet to choose."""
    from rocroller.ir.evaluate_lanes import HostEvaluator

    known = {variable.key: tile_size for variable in program.tile_sizes} | dict(values)
    arrays = {buffer.name: array for buffer, array in arguments.items()}
    for buffer, array in arguments.items():
        known |= values_of(buffer, array)
    for buffer in program.buffers:
        if buffer.role is not Role.ARGUMENT:
            array = arrays[buffer.name] = np.zeros([expr.evaluate(size, known) for size in buffer.shape], buffer.dtype)
            if buffer.role in (Role.RESULT, Role.TEMPORARY):
                array.reshape(-1).view(np.uint8)[:] = 0xFF  # so that what is never written shows
    with np.errstate(all="ignore"):
        HostEvaluator(known, {name: Memory(name, array) for name, array in arrays.items()}).run(program.body)
    return arrays


class Memory:
    """An array, addressed by offsets in elements from its first one."""

    def __init__(self, name: str, array: Array) -> None:
        self.name = name
        steps = [(size - 1) * stride // array.itemsize for size, stride in zip(array.shape, array.strides, strict=True)]
        self.origin = -sum(min(step, 0) for step in steps)
        lowest = np.flip(array, tuple(axis for axis, step in enumerate(steps) if step < 0)) if steps else array
        count = sum(map(abs, steps)) + 1 if array.size else 0
        bits = lowest.view(dtypes.UNSIGNED_OF_SIZE[array.itemsize])  # as_strided loses ml_dtypes' types
        self.flat = np.lib.stride_tricks.as_strided(bits, (count,), (array.itemsize,)).view(array.dtype)

    def _places(self, offsets: Array, active: Array) -> Array:
        places: Array = offsets[active] + self.origin
        if places.size and not 0 <= places.min() <= places.max() < self.flat.size:
            raise CompilerBug(f"An access to {self.name} falls outside it.")
        return places

    def load(self, offsets: Array, active: Array) -> Array:
        result = np.zeros(offsets.shape, self.flat.dtype)
        result[active] = self.flat[self._places(offsets, active)]
        return result

    def store(self, offsets: Array, active: Array, values: Array) -> None:
        self.flat[self._places(offsets, active)] = values[active]

    def update(self, offsets: Array, active: Array, kind: str, operands: Sequence[Array]) -> Array:
        olds = []
        for place, *items in zip(self._places(offsets, active), *(each[active] for each in operands), strict=True):
            olds.append(self.flat[place])
            self.flat[place] = _ATOMICS[kind](olds[-1], *items)
        result = np.zeros(offsets.shape, self.flat.dtype)
        result[active] = olds
        return result


class Evaluator:
    """Runs commands. Each operation that is not elementwise has a method of its name, given its operands' values."""

    def __init__(self, known: dict[str, Any], memories: Mapping[str, Memory]) -> None:
        self.known = known
        self.memories = memories
        self.values: dict[Node, Any] = {}

    def run(self, region: Region, arguments: Sequence[Any] = ()) -> list[Any]:
        self.values.update(zip(region.params, arguments, strict=True))
        for node in region.body:
            self.step(node)
        return [self.values[value] for value in region.yields]

    def step(self, node: Node) -> None:
        args = [self.values[arg] for arg in node.args]
        if node.op.reference:
            self.values[node] = np.asarray(node.op.reference(*args), node.dtype)
            return
        result = getattr(self, "_" + node.op.name)(node, *args)
        if node.results:
            self.values.update(zip(node.results, result, strict=True))
        else:
            self.values[node] = result

    def host(self, x: Any) -> Any:
        return expr.evaluate(x, self.known)

    def sizes(self, shape: Shape) -> tuple[int, ...]:
        return tuple(max(int(self.host(size)), 0) for size in shape)

    def at_each_element(self, x: Any, node: Node) -> Array:
        sizes = self.sizes(node.shape)
        grid = dict(zip(map(repr, expr.positions(len(sizes))), np.indices(sizes, sparse=True), strict=True))
        return np.broadcast_to(expr.evaluate(x, self.known | grid), sizes)

    def _constant(self, node: Node) -> Array:
        return np.broadcast_to(dtypes.convert(node.attrs["value"], node.dtype), self.sizes(node.shape))

    def _number(self, node: Node) -> Array:
        value = node.attrs["value"]
        if expr.free_variables([value]).isdisjoint(expr.positions(len(node.shape))):
            return np.broadcast_to(dtypes.convert(self.host(value), node.dtype), self.sizes(node.shape))
        return self.at_each_element(value, node).astype(node.dtype)

    def _cast(self, node: Node, x: Array) -> Array:
        return np.asarray(dtypes.convert(x, node.dtype))

    def _bitcast(self, node: Node, x: Array) -> Array:
        return x.view(node.dtype)

    def _field(self, node: Node, low: Array, high: Array, shift: Array) -> Array:
        return packing.fields(low, high, shift, node.dtype)

    def _bind(self, node: Node, x: Array) -> None:
        self.known[node.attrs["variable"].key] = int(x)

    def _view(self, node: Node, x: Array) -> Array:
        active = self.at_each_element(node.attrs["when"], node).astype(bool)
        index = tuple(self.at_each_element(at, node)[active].astype(np.int64) for at in node.attrs["index"])
        if any(at.size and not 0 <= at.min() <= at.max() < size for at, size in zip(index, x.shape, strict=True)):
            raise CompilerBug(f"{node.line}: a view reaches outside its operand.")
        result = np.zeros(active.shape, node.dtype)
        result[active] = x[index]
        return result

    _from_shared = _view

    def _look_up(self, node: Node, x: Array, *index: Array) -> Array:
        inside = np.logical_and.reduce([(at >= 0) & (at < size) for at, size in zip(index, x.shape, strict=True)])
        result = np.zeros(np.shape(inside), node.dtype)
        result[inside] = x[tuple(at[inside] for at in index)]
        return result

    def _to_shared(self, node: Node, x: Array) -> Array:
        return x

    _fill_padding = _to_shared

    def _barrier(self, node: Node, *args: Any) -> None:
        """Every element moves in step here, so there is nothing to wait for."""

    _cluster_barrier = _close = _await_products = _signals = _await_signal = _barrier
    _release = _reclaim = _raise_signal = _barrier

    def _ring(self, node: Node) -> list[Array | None]:
        return [None] * int(node.attrs["stages"])

    def _fill(self, node: Node, ring: list[Array], tile: Array) -> None:
        ring[self.host(node.attrs["trip"]) % len(ring)] = tile

    def _copy(self, node: Node, ring: list[Array]) -> None:
        if not node.attrs["piece"]:
            ring[self.host(node.attrs["trip"]) % len(ring)] = self._load(node)

    def _stage(self, node: Node, ring: list[Array]) -> Array:
        stage: Array = ring[self.host(node.attrs["trip"]) % len(ring)]
        return stage[tuple(map(slice, self.sizes(node.shape)))]

    def _fetch(self, node: Node, ring: list[Array]) -> None:
        if self.host(node.attrs["when"]):
            first = [self.host(at) for at in node.attrs["index"]]
            box = self.box(node.attrs["array"], node.args[0].attrs["arrangement"], first)
            ring[self.host(node.attrs["trip"]) % len(ring)] = box

    def _put(self, node: Node, tile: Array) -> None:
        first = [self.host(at) for at in node.attrs["index"]]
        memory, offsets, active = self.box_access(node.attrs["array"], node.args[0].attrs["arrangement"], first)
        within = tuple(map(slice, tile.shape))
        memory.store(offsets[within], active[within], tile)

    def _await_puts(self, node: Node, *copy: Array) -> None:
        pass

    def box(self, array: TensorMap, arrangement: Arrangement, first: Sequence[int]) -> Array:
        memory, offsets, active = self.box_access(array, arrangement, first)
        return memory.load(offsets, active)

    def box_access(
        self, array: TensorMap, arrangement: Arrangement, first: Sequence[int]
    ) -> tuple[Memory, Array, Array]:
        within, itemsize = np.indices(arrangement.shape), array.buffer.dtype.itemsize
        offsets, active = np.full(arrangement.shape, self.host(array.offset)), np.ones(arrangement.shape, bool)
        for axis, (extent, stride) in enumerate(zip(array.extents, (itemsize, *array.strides), strict=True)):
            index = first[axis] + (within[arrangement.order[axis]] if axis < 2 else 0)
            offsets, active = offsets + index * self.host(stride), active & (index < self.host(extent))
        return self.memories[array.buffer.name], offsets // itemsize, active

    def _dot(self, node: Node, a: Array, b: Array, c: Array, *scales: Array) -> Any:
        wide, factors = np.float64 if node.dtype in dtypes.FLOATS else node.dtype, []
        for side, (x, dtype) in enumerate(zip((a, b), node.attrs.get("formats", (a.dtype, b.dtype)), strict=True)):
            factors.append((x if x.dtype == dtype else packing.unpacked(x, dtype, -1 - side)).astype(wide))
            if scales:
                blocks = np.arange(factors[side].shape[-1 - side]) // SCALE_BLOCK
                factors[side] *= scales[side].view(dtypes.float8_e8m0fnu).astype(wide).take(blocks, -1 - side)
        return (np.matmul(*factors) + c).astype(node.dtype)

    def combine(self, node: Node, left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        return [np.broadcast_to(value, left[0].shape) for value in self.run(node.regions[0], [*left, *right])]

    def _reduce(self, node: Node, *values: Array) -> list[Array]:
        axes, sizes = node.attrs["axes"], self.sizes(node.results[0].shape)
        length = int(np.prod([values[0].shape[axis] for axis in axes]))
        rows = [np.moveaxis(x, axes, range(len(axes))).reshape(length, *sizes) for x in values]
        if not length:
            identity = node.attrs["identity"] or [0] * len(values)
            return [np.full(sizes, dtypes.convert(e, x.dtype)) for e, x in zip(identity, values, strict=True)]
        while (length := len(rows[0])) > 1:
            pairs = self.combine(node, [x[: length - 1 : 2] for x in rows], [x[1::2] for x in rows])
            rows = [np.concatenate([pair, x[length // 2 * 2 :]]) for pair, x in zip(pairs, rows, strict=True)]
        return [x[0, ...] for x in rows]

    def _scan(self, node: Node, *values: Array) -> list[Array]:
        rows, reach = [np.moveaxis(x, node.attrs["axis"], 0) for x in values], 1
        while reach < len(rows[0]):
            later = self.combine(node, [x[:-reach] for x in rows], [x[reach:] for x in rows])
            rows, reach = [np.concatenate([x[:reach], y]) for x, y in zip(rows, later, strict=True)], 2 * reach
        return [np.moveaxis(x, 0, node.attrs["axis"]) for x in rows]

    def access(self, node: Node, dynamic: Sequence[Array]) -> tuple[Memory, Array, Array]:
        offsets = self.at_each_element(node.attrs["offset"], node).astype(np.int64)
        active = self.at_each_element(node.attrs["when"], node).astype(bool)
        if dynamic:
            offsets, active = offsets + dynamic[0], active & dynamic[1]
        return self.memories[node.attrs["buffer"].name], np.asarray(offsets), np.asarray(active)

    def _load(self, node: Node, *dynamic: Array) -> Array:
        memory, offsets, active = self.access(node, dynamic)
        return memory.load(offsets, active)

    def _store(self, node: Node, value: Array, *dynamic: Array) -> None:
        memory, offsets, active = self.access(node, dynamic)
        memory.store(offsets, active, value)

    def _atomic(self, node: Node, *args: Array) -> Array:
        count = node.value_count
        memory, offsets, active = self.access(node, args[count:])
        return memory.update(offsets, active, node.attrs["kind"], args[:count])

    def _grid(self, node: Node) -> None:
        bounds = zip(node.attrs["stops"], node.attrs["steps"], strict=True)
        for starts in itertools.product(*[range(0, self.host(stop), self.host(step)) for stop, step in bounds]):
            self.known.update(zip(map(repr, node.attrs["variables"]), starts, strict=True))
            self.run(node.regions[0])

    def _loop(self, node: Node, *carried: Array) -> Sequence[Array]:
        for start in range(0, self.host(node.attrs["stop"]), self.host(node.attrs["step"])):
            self.known[node.attrs["variable"].key] = start
            carried = tuple(self.run(node.regions[0], carried))
        return carried

    def truth(self, condition: Array) -> bool:
        return bool(condition)

    def _while(self, node: Node, again: Array, *initial: Array) -> Sequence[Array]:
        carried = list(initial)
        while self.truth(again):
            again, *carried = self.run(node.regions[0], carried)
        return carried

    def _branch(self, node: Node, condition: Array) -> Sequence[Array]:
        return self.run(node.regions[0 if self.truth(condition) else 1])
