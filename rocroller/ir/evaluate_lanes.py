"""The meaning of a lane program, in NumPy: one cluster of workgroups at a time, with all its lanes in step.

A scalar is an array with an element per lane, and a vector has a row of words per lane."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from rocroller.ir import dtypes, packing
from rocroller.ir.dtypes import Array, DType
from rocroller.ir.errors import CompilerBug
from rocroller.ir.evaluate import Evaluator, Memory
from rocroller.ir.layouts import Arrangement, Layout
from rocroller.ir.nodes import Node
from rocroller.ir.plan import Launch, Scalar
from rocroller.ir.producers import computing_part, signal_counts


class HostEvaluator(Evaluator):
    """Runs a program that may launch lane programs."""

    def _kernel(self, node: Node) -> None:
        launch = computing_part(node)
        for workgroup in range(0, self.host(launch.workgroups), launch.cluster):
            _Workgroup(self, launch, workgroup).run(node.regions[0])


def _items(x: Array, dtype: DType) -> Array:
    """The same bits, as a row of items per lane."""
    return np.ascontiguousarray(x).reshape(len(x), -1).view(dtype)


def _as_value(bits: Array, node: Node) -> Array:
    return _items(bits, node.dtype).reshape(len(bits), *node.sizes)


def _size_in_bytes(node: Node) -> int:
    return node.dtype.itemsize * prod(node.sizes)


def _matrices(words: Array, layout: Layout, dtype: DType) -> Array:
    """The matrix that each wave holds."""
    items = (
        packing.unpacked(_items(words, dtypes.uint8), dtype) if dtype in dtypes.PACKED_WIDTHS else _items(words, dtype)
    )
    items = items.reshape(-1, layout.thread_count, layout.slot_count)
    matrices = np.zeros((len(items), *layout.shape), dtype)
    rows, columns = layout.table
    matrices[:, rows, columns] = items
    return matrices


@dataclass
class _Signal:
    arrivals: int  # that flip it
    flips: int = 0
    is_seen: bool = True  # its latest flip has been waited for
    counts_copies: bool = False

    def flip(self, arrivals: int, by_copy: bool = False) -> None:
        if arrivals != self.arrivals or not self.is_seen:
            raise CompilerBug("A signal is miscounted, or flips twice before anyone has seen it.")
        self.flips, self.is_seen, self.counts_copies = self.flips + 1, False, by_copy


class _Workgroup(Evaluator):
    def __init__(self, host: Evaluator, launch: Launch, number: int) -> None:
        super().__init__(host.known, host.memories)
        self.launch, self.number = launch, number
        self.signals: dict[int, _Signal] = {}
        self.lanes = np.arange(launch.workgroup * launch.cluster, dtype=np.int32)
        self.places = self.lanes // launch.workgroup  # in the cluster
        self.shared = Memory("shared memory", np.full(launch.shared_bytes * launch.cluster, 0xFF, np.uint8))

    def everywhere(self, value: Any, node: Node) -> Array:
        return np.full((len(self.lanes), *self.sizes(node.shape)), dtypes.convert(value, node.dtype))

    def truth(self, condition: Array) -> bool:
        if condition.any() != condition.all():
            raise CompilerBug("The lanes of a workgroup disagree about a branch.")
        return bool(condition[0])

    def _constant(self, node: Node) -> Array:
        return self.everywhere(node.attrs["value"], node)

    def _argument(self, node: Node) -> Array:
        argument = self.launch.arguments[node.attrs["index"]]
        assert isinstance(argument, Scalar)
        return self.everywhere(self.host(argument.value), node)

    def _workgroup_id(self, node: Node) -> Array:
        return self.number + self.places

    def _workitem_id(self, node: Node) -> Array:
        return self.lanes % self.launch.workgroup

    def _bitcast(self, node: Node, x: Array) -> Array:
        return _as_value(x, node)

    def _vector(self, node: Node, *parts: Array) -> Array:
        return _as_value(np.concatenate([_items(part, dtypes.uint8) for part in parts], axis=1), node)

    _pack = _vector

    def _extract(self, node: Node, vector: Array) -> Array:
        return _as_value(vector[:, node.attrs["word"] :][:, : node.dtype.itemsize // 4], node)

    def _unpack(self, node: Node, word: Array) -> Array:
        return _items(word, node.dtype)[:, node.attrs["item"]]

    def _mma(self, node: Node, a: Array, b: Array, c: Array, *scales: Array) -> Array:
        instruction = node.attrs["instruction"]
        accumulator = dtypes.accumulator_of(instruction.operand)
        d = self._dot(
            node.copy(dtype=accumulator),
            _matrices(a, instruction.a, instruction.operand),
            _matrices(b, instruction.b, instruction.operands[1]),
            _matrices(c, instruction.d, accumulator),
            *[_matrices(x, instruction.scales, x.dtype).swapaxes(1, 1 + side) for side, x in enumerate(scales)],
        )
        return _as_value(d[:, *instruction.d.table].reshape(len(self.lanes), -1), node)

    def _group_mma(self, node: Node, a: Array, b: Array, c: Array) -> Array:
        scheme, piece = node.attrs["scheme"], node.attrs["piece"]
        (m, n), k = scheme.d.shape, slice(*(at * scheme.instruction.depth for at in (piece.steps[0], piece.steps.stop)))
        left, right = (
            _matrices(x, scheme.a, dtype)[0] if arrangement is None else self.in_shared(arrangement, x, dtype)
            for x, arrangement, dtype in zip(
                (a, b), node.attrs["arrangements"], scheme.instruction.operands, strict=True
            )
        )
        products = (left[:m, k].astype(np.float64) @ right[k, :n].astype(np.float64))[scheme.d.table]
        return _as_value((products[:, scheme.slots(piece)] + _items(c, dtypes.float32)).astype(np.float32), node)

    def offsets(self, arrangement: Arrangement, address: Array, dtype: DType) -> Any:
        return address[0] // dtype.itemsize + arrangement.offset(list(np.indices(arrangement.shape)))

    def in_shared(self, arrangement: Arrangement, address: Array, dtype: DType) -> Any:
        return self.shared.flat.view(dtype)[self.offsets(arrangement, address, dtype)]

    # All lanes are in step and copies take no time, so a wait that does not pass at once would never end.

    def _signals(self, node: Node) -> None:
        for address, count in signal_counts(node, self.launch.workgroup // self.launch.wave).items():
            if node.attrs["is_opening"]:
                self.signals[address] = _Signal(count)
            elif (signal := self.signals.pop(address)).counts_copies and not signal.is_seen:
                raise CompilerBug(f"{node.line}: a copy may still be arriving.")

    def _raise_signal(self, node: Node, address: Array, active: Array) -> None:
        if self.truth(active):
            self.signals[int(address[0])].flip(self.launch.workgroup // self.launch.wave)

    def _await_signal(self, node: Node, address: Array, parity: Array, active: Array | None = None) -> None:
        if active is None or self.truth(active):
            signal = self.signals[int(address[0])]
            if signal.flips % 2 == parity[0] or (active is None and signal.is_seen):
                raise CompilerBug(f"{node.line}: waits for what was never started.")
            signal.is_seen = True

    def _bulk_load(self, node: Node, active: Array, to: Array, signal: Array, *numbers: Array) -> None:
        rows, panels, *first = numbers
        if self.truth(active):
            self.signals[int(signal[0])].flip(1, by_copy=True)
            box = self.box(node.attrs["array"], node.attrs["arrangement"], [int(at[0]) for at in first])
            arrangement = node.attrs["arrangement"]
            copied = (slice(panels[0] * arrangement.span), slice(rows[0]))[:: -1 if arrangement.order[0] else 1]
            self.shared.flat.view(box.dtype)[self.offsets(arrangement, to, box.dtype)[copied]] = box[copied]

    def _bulk_store(self, node: Node, source: Array, *first: Array) -> None:
        array, arrangement = node.attrs["array"], node.attrs["arrangement"]
        memory, offsets, active = self.box_access(array, arrangement, [int(at[0]) for at in first])
        memory.store(offsets, active, self.in_shared(arrangement, source, array.buffer.dtype))

    def _shuffle_xor(self, node: Node, x: Array) -> Any:
        return x[self.lanes ^ node.attrs["mask"]]

    def _shuffle(self, node: Node, x: Array, lane: Array) -> Any:
        return x[self.lanes // self.launch.wave * self.launch.wave + lane]

    def global_access(self, node: Node, size: int, args: Sequence[Array]) -> tuple[Memory, Array, Array]:
        uniform, varying, active = args
        immediate, itemsize = node.attrs["immediate"], node.attrs["buffer"].dtype.itemsize
        memory = self.memories[node.attrs["buffer"].name]
        offset = uniform.astype(np.int64) + varying + immediate
        if uniform.dtype == dtypes.int32 and (active & ((uniform | varying | immediate) < 0)).any():
            raise CompilerBug(f"{node.line}: part of a 32-bit offset is negative.")
        if (active & ((offset + self.known.get(repr(node.attrs["buffer"].address), 0)) % size != 0)).any():
            raise CompilerBug(f"{node.line}: a global access is misaligned.")
        offsets = offset[:, None] // itemsize + np.arange(size // itemsize)
        return memory, offsets, np.broadcast_to(active[:, None], offsets.shape)

    def _global_load(self, node: Node, *address: Array) -> Array:
        memory, offsets, active = self.global_access(node, _size_in_bytes(node), address)
        return _as_value(memory.load(offsets, active), node)

    def _global_store(self, node: Node, *args: Array) -> None:
        memory, offsets, active = self.global_access(node, _size_in_bytes(node.args[3]), args[:3])
        memory.store(offsets, active, _items(args[3], memory.flat.dtype))

    def _global_atomic(self, node: Node, *args: Array) -> Array:
        memory, offsets, active = self.global_access(node, _size_in_bytes(node), args[:3])
        memory = copy(memory)
        memory.flat = memory.flat.view(node.dtype)
        return _as_value(memory.update(offsets, active, node.attrs["kind"], [x[:, None] for x in args[3:]]), node)

    def shared_access(self, node: Node, address: Array, size: int, owner: Array | None = None) -> tuple[Array, Array]:
        first = address + node.attrs["immediate"]
        if (first % size).any() or address.min() < 0:
            raise CompilerBug(f"{node.line}: a shared address is misaligned or negative.")
        offsets = (first + (self.places if owner is None else owner) * self.launch.shared_bytes)[:, None] + np.arange(
            size
        )
        return offsets, np.ones(offsets.shape, bool)

    def _shared_load(self, node: Node, address: Array) -> Array:
        read = node.attrs["instruction"]
        if read is None:
            return _as_value(self.shared.load(*self.shared_access(node, address, _size_in_bytes(node))), node)
        runs = self.shared.load(*self.shared_access(node, address, read.run * read.itemsize))
        lane = self.lanes[:, None] % self.launch.wave
        source, place = read.source(lane, np.arange(read.items))
        items = _items(runs, dtypes.UNSIGNED_OF_SIZE[read.itemsize])
        return _as_value(items[self.lanes[:, None] - lane + source, place], node)

    def _cluster_load(self, node: Node, address: Array, owner: Array) -> Array:
        return _as_value(self.shared.load(*self.shared_access(node, address, 4, owner)), node)

    def _global_to_shared(self, node: Node, *args: Array) -> None:
        memory, offsets, active = self.global_access(node, 16, args[:3])
        place = self.shared_access(node.with_attrs(immediate=0), args[3] + args[4], 16)
        self.shared.store(*place, _items(memory.load(offsets, active), dtypes.uint8))

    def _shared_store(self, node: Node, address: Array, value: Array) -> None:
        self.shared.store(*self.shared_access(node, address, _size_in_bytes(node.args[1])), _items(value, dtypes.uint8))
