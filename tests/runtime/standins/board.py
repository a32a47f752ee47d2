"""What the two drivers have in common, as their manuals describe it, with no luck allowed.

Work on a stream runs only when something waits for it, and the host cannot touch a GPU's addresses."""

import ctypes
import functools
import itertools
import threading
from collections import defaultdict, deque
from ctypes import c_float, c_int, c_uint64
from typing import ClassVar, NamedTuple

import numpy as np

from tests.runtime.standins.library import Library

INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE, INVALID_HANDLE = 1, 2, 100, 400
NOT_FOUND, NOT_READY, LAUNCH_FAILURE, UNSUPPORTED_IN_CAPTURE, UNKNOWN = 500, 600, 719, 900, 999
IMPLICIT_IN_CAPTURE = 906
_RELAXED = 2
_addresses = itertools.count(1 << 44, 1 << 32)  # nothing is mapped there
_handles = itertools.count(0x1000, 0x10)


class Refusal(Exception):
    """The driver's function returns this status."""


def require(condition, status=INVALID_VALUE):
    if not condition:
        raise Refusal(status)


def put(pointer, value, kind=c_uint64):
    kind.from_address(pointer).value = value


def host_bytes(address, size):
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)


class Allocation(NamedTuple):
    device: int | None  # None for the host's pinned memory
    bytes: np.ndarray


class _Thread(threading.local):
    capture_mode = 0

    def __init__(self, device):
        self.device = device


class Board:
    """A machine's GPUs. A subclass names the driver's functions, and runs code."""

    vendor: ClassVar[str]
    file_name: ClassVar[str]
    functions: ClassVar[dict[str, tuple[str, str]]]  # the method and the signature
    first_device: ClassVar[int | None]  # that of a new thread
    plugged_in = None

    def __init__(self, count=1, capacity=1 << 28):
        self.count, self.capacity = count, capacity
        self.thread = _Thread(self.first_device)
        self.allocations, self.objects = {}, {}
        self.queues = defaultdict(deque)  # by device and stream
        self.graphs = {}  # by stream, while it is captured
        self.blocking_streams = set()  # those that are ordered with the default one
        self.spoils_graphs = []  # the calls that would have invalidated a capture
        self.failures = {}  # the statuses that methods are to return
        self.calls, self.launches, self.crashes = [], [], []
        self.clock = 0.0

    @classmethod
    @functools.cache
    def library(cls):
        return Library(cls.file_name, {name: signature for name, (_, signature) in cls.functions.items()}, cls._answer)

    @classmethod
    def _answer(cls, name, *args):
        method, board = cls.functions[name][0], cls.plugged_in or cls(count=0)
        board.calls.append(method)
        try:
            return board.failures.get(method) or getattr(board, method)(*[arg or 0 for arg in args]) or 0
        except Refusal as refusal:
            if refusal.args[0] in (UNSUPPORTED_IN_CAPTURE, IMPLICIT_IN_CAPTURE):
                board.spoils_graphs.append(method)
            return refusal.args[0]
        except Exception as error:
            board.crashes.append(error)
            return UNKNOWN

    @property
    def device(self):
        return self.thread.device

    def new_handle(self, pointer, value):
        put(pointer, handle := next(_handles))
        self.objects[handle] = self.device, value

    def behind(self, handle, on_this_device=True):
        require(
            handle in self.objects and (self.objects[handle][0] == self.device or not on_this_device), INVALID_HANDLE
        )
        return self.objects[handle][1]

    def get_count(self, pointer):
        put(pointer, self.count, c_int)
        require(self.count, NO_DEVICE)

    # Memory

    def locate(self, address):
        """The bytes of the allocation that holds an address, and its offset in them."""
        for base, (device, memory) in self.allocations.items():
            if 0 <= address - base <= len(memory) and device in (None, self.device):
                return memory, address - base
        raise Refusal(INVALID_VALUE)

    def span(self, address, size):
        memory, offset = self.locate(address)
        require(offset + size <= len(memory))
        return memory[offset : offset + size]

    def allocate(self, pointer, size):
        self.refuse_in_capture()
        require(size)
        require(size + sum(len(each.bytes) for each in self.allocations.values()) <= self.capacity, OUT_OF_MEMORY)
        put(pointer, address := next(_addresses))
        self.allocations[address] = Allocation(self.device, aligned_bytes(size))

    def free(self, address):
        self.refuse_in_capture()
        require(address in self.allocations)
        self.drain_device()
        del self.allocations[address]

    def allocate_host(self, pointer, size, flags):
        self.refuse_in_capture()
        memory = aligned_bytes(size)
        put(pointer, memory.ctypes.data)
        self.allocations[next(_addresses)] = Allocation(None, memory)

    def map_host(self, pointer, host_address, flags):
        put(pointer, next(base for base, each in self.allocations.items() if each.bytes.ctypes.data == host_address))

    def upload(self, address, source, size, stream):
        self.enqueue(stream, np.copyto, self.span(address, size), host_bytes(source, size))

    def download(self, destination, address, size, stream):
        self.enqueue(stream, np.copyto, host_bytes(destination, size), self.span(address, size))

    def fill(self, address, value, size, stream):
        self.enqueue(stream, self.span(address, size).fill, value)

    # Streams

    def queue(self, stream):
        return self.queues[self.device, stream if stream > 2 else 0]  # 1 and 2 name default streams too

    def enqueue(self, stream, function, *args):
        require(stream > 1 or self.blocking_streams.isdisjoint(self.graphs), IMPLICIT_IN_CAPTURE)
        work = functools.partial(function, *args)
        self.graphs.get(stream, self.queue(stream)).append(work)
        return work

    def drain(self, queue, until=None):
        while queue and (until is None or until in queue):
            queue.popleft()()

    def wait_for_stream(self, stream):
        self.refuse_in_capture()
        require(stream not in self.graphs, UNSUPPORTED_IN_CAPTURE)
        self.drain(self.queue(stream))

    def wait_for_device(self):
        require(not self.graphs, UNSUPPORTED_IN_CAPTURE)
        self.drain_device()

    def drain_device(self):
        for (device, _), queue in list(self.queues.items()):
            if device == self.device:
                self.drain(queue)

    def create_event(self, pointer, flags):
        self.new_handle(pointer, {"is_timed": not flags & 2})

    def record_event(self, handle, stream):
        event = self.behind(handle)
        event.update(queue=self.queue(stream), mark=self.enqueue(stream, lambda: event.update(time=self.clock)))

    def query_event(self, handle):
        self.refuse_in_capture()
        event = self.behind(handle)
        require(event["mark"] not in event["queue"], NOT_READY)

    def time_between(self, pointer, *handles):
        start, end = map(self.behind, handles)
        require(start["is_timed"] and end["is_timed"], INVALID_HANDLE)
        require("time" in start and "time" in end, NOT_READY)
        put(pointer, end["time"] - start["time"], c_float)

    def destroy_event(self, handle):
        self.behind(handle)
        del self.objects[handle]

    def stream_after_event(self, stream, handle, flags):
        event = self.behind(handle, on_this_device=False)
        self.enqueue(stream, self.drain, event["queue"], event["mark"])

    def exchange_capture_mode(self, pointer):
        mode = c_int.from_address(pointer)
        require(0 <= mode.value <= _RELAXED)
        mode.value, self.thread.capture_mode = self.thread.capture_mode, mode.value

    def capture_status(self, stream, pointer):
        put(pointer, stream in self.graphs, c_int)

    def refuse_in_capture(self):
        require(not self.graphs or self.thread.capture_mode == _RELAXED, UNSUPPORTED_IN_CAPTURE)

    # Code

    def get_function(self, pointer, module, name):
        kernels, name = self.behind(module), ctypes.string_at(name).decode()
        require(name in kernels, NOT_FOUND)
        self.new_handle(pointer, kernels[name])

    def start(self, stream, workgroups, run):
        """A launch takes a microsecond for each workgroup."""

        def timed():
            run()
            self.clock += workgroups / 1000

        self.launches.append((self.device, stream))
        self.enqueue(stream, timed)


def aligned_bytes(size):
    """New memory holds rubbish. As much again lies behind it, in `base`."""
    memory = np.full(2 * size + 256, 0xA5, np.uint8)
    return memory[-memory.ctypes.data % 256 :][:size]
