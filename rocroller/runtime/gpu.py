"""A GPU, through the calls that the HIP and CUDA drivers have in common."""

from __future__ import annotations

import ctypes
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from rocroller.ir.errors import DeviceError, Error
from rocroller.ir.nodes import Check, Print
from rocroller.ir.plan import Launch
from rocroller.runtime import reports
from rocroller.runtime.memory import Block, Pool

if TYPE_CHECKING:
    from rocroller.runtime.executable import Executable
    from rocroller.runtime.launcher import Launcher

Sizes = tuple[int, ...]

DEFAULT_STREAM = 0
# The two drivers agree on these numbers.
_OUT_OF_MEMORY, _NOT_READY = 2, 600
_PORTABLE_AND_MAPPED = 1 | 2
_TIMED_EVENT, _EVENT_WITHOUT_TIMING = 0, 2
_RELAXED_CAPTURE = 2
_TENSOR_MAP_ALIGNMENT = 128


class Calls(NamedTuple):
    """A driver's names for the functions that take the same arguments in both."""

    allocate: str
    free: str
    allocate_host: str
    map_host: str
    upload: str
    download: str
    fill: str
    wait_for_device: str
    wait_for_stream: str
    create_event: str
    record_event: str
    query_event: str
    destroy_event: str
    time_between: str
    stream_after_event: str
    capture_status: str
    get_function: str
    launch: str
    error_name: str


class Loaded(NamedTuple):
    """An executable on one GPU. It stays loaded, since a captured graph may launch it at any later time."""

    launchers: dict[str, Launcher]
    # Where calls that do not wait have their kernels report:
    status: int
    log: int


class Loan:
    """Another library's memory in an array of ours. Its allocator gets it back only when our kernels are done."""

    def __init__(self, gpu: Gpu, owner: object) -> None:
        self._gpu, self._owner = gpu, owner
        gpu.hold_ended_loans()
        gpu.release_finished()

    def __del__(self) -> None:
        """This may run while a graph is captured, which an event on the default stream could invalidate."""
        self._gpu.ended_loans.append(self._owner)


def absent(name: str, reason: str, worth_telling: bool = False) -> Error:
    """The error for a GPU that cannot be opened. A note marks one that the user may well have meant to use."""
    error = DeviceError.at(f"The device {name} is not available: {reason}.")
    if worth_telling:
        error.add_note(f"({name}: {reason}.)")
    return error


def aligned_memory(size: int) -> ctypes.Array[ctypes.c_char]:
    """Zeros, at an address that suits any kernel argument."""
    memory = ctypes.create_string_buffer(size + _TENSOR_MAP_ALIGNMENT)
    return (ctypes.c_char * size).from_buffer(memory, -ctypes.addressof(memory) % _TENSOR_MAP_ALIGNMENT)


class Gpu(ABC):
    """Every driver function is called with this GPU current, and its status is checked."""

    vendor: ClassVar[str]
    calls: ClassVar[Calls]
    dlpack_default_stream: ClassVar[int]
    forked: ClassVar[bool] = False  # whether this process is the child of one that had started the driver

    architecture: str
    compute_units: int
    shared_bytes: int  # that a workgroup may use
    is_alone: bool  # whether the driver sees no other GPU

    def __init__(self, driver: ModuleType, ordinal: int) -> None:
        self.driver, self.ordinal = driver, ordinal
        self.name = f"{self.vendor}:{ordinal}"
        self.pool = Pool(self)
        self.status_pages: list[reports.StatusPage] = []
        self.logs: list[tuple[Sequence[Print], Block, int]] = []
        self.ended_loans: list[object] = []
        self._loaded: dict[Any, Loaded] = {}
        self._in_use: deque[tuple[Any, object]] = deque()
        self._in_graphs: dict[bytes, bytes] = {}
        self._lock = threading.RLock()

    # What differs between the drivers

    @abstractmethod
    def runs(self, target: str) -> bool:
        """Whether it runs code that was compiled for the target."""

    @abstractmethod
    def is_current(self) -> bool: ...

    @abstractmethod
    def make_current(self) -> Callable[[], object] | None:
        """Make this the thread's GPU, and give what undoes that, if anything must."""

    @abstractmethod
    def exchange_capture_mode(self, mode: int) -> int:
        """Set what this thread may do while a graph is being captured, and give the old setting."""

    @abstractmethod
    def load_module(self, code_object: bytes) -> Any: ...

    @abstractmethod
    def launcher(self, function: Any, launch: Launch, code_object: bytes) -> Launcher:
        """Ready a loaded function for its launch."""

    def tensor_map(self, itemsize: int, address: int, extents: Sizes, strides: Sizes, box: Sizes) -> bytes:
        """What a kernel is passed for a `plan.TensorMap` whose first element is at the address."""
        raise DeviceError.at(f"{self.name} has no copy engine for this kernel's tensor maps.")

    def expect_foreign_streams(self) -> None:
        """Raise unless a framework's streams and addresses mean the same to our driver."""
        return

    def is_fine_grained(self, address: int) -> bool:
        """Whether the memory is of a kind in which some targets lose atomics."""
        return False

    def forget_failure(self) -> None:
        """Keep a failure of ours from being reported to other libraries."""
        return

    # Calling the driver

    @contextmanager
    def current(self) -> Iterator[None]:
        self.refuse_after_fork()
        restore = self.make_current()
        try:
            yield
        finally:
            if restore:
                restore()

    @contextmanager
    def _beside_captures(self) -> Iterator[None]:
        """For calls that are no part of any graph. In the default mode they invalidate any thread's capture."""
        with self.current():
            mode = self.exchange_capture_mode(_RELAXED_CAPTURE)
            try:
                yield
            finally:
                self.exchange_capture_mode(mode)

    def refuse_after_fork(self) -> None:
        if self.forked:
            cause = f"This process was forked after its parent used {self.name}, and the driver does not survive that."
            raise DeviceError.at(cause, fix='start workers with `multiprocessing.get_context("spawn")`')

    def check(self, what: str, status: Any) -> None:
        if status:
            self.forget_failure()
            _, name = getattr(self.driver, self.calls.error_name)(status)
            said = name.decode() if isinstance(name, bytes) else name or f"error {int(status)}"
            raise DeviceError.at(f"{what} failed on {self.name}: {said}.")

    def ask(self, function: str, *args: Any) -> Any:
        """Call a driver function that needs no current GPU, and give its result, if it has one."""
        status, *results = getattr(self.driver, function)(*args)
        self.check(function, status)
        return results[0] if results else None

    def call(self, function: str, *args: Any) -> Any:
        with self.current():
            return self.ask(function, *args)

    # Memory

    def allocate(self, nbytes: int) -> int | None:
        """The address of new memory, or None if there is not enough."""
        with self._beside_captures():
            status, address = getattr(self.driver, self.calls.allocate)(nbytes)
        if int(status) == _OUT_OF_MEMORY:
            self.forget_failure()
            return None
        self.check(self.calls.allocate, status)
        return int(address)

    def free(self, address: int) -> None:
        with self._beside_captures():
            self.ask(self.calls.free, address)

    def upload(self, address: int, host_address: int, nbytes: int, stream: int = DEFAULT_STREAM) -> None:
        """The host's memory may be read as late as the stream comes to it, even if it is pageable."""
        if nbytes:
            self.call(self.calls.upload, address, host_address, nbytes, stream)

    def send(self, address: int, data: bytes, stream: int) -> None:
        """An upload that nobody waits for. A graph may repeat it at any later time, so graphs share equal bytes."""
        is_captured = stream != DEFAULT_STREAM and int(self.call(self.calls.capture_status, stream))
        if is_captured:
            data = self._in_graphs.setdefault(data, data)
        self.upload(address, np.frombuffer(data, np.uint8).ctypes.data, len(data), stream)
        if not is_captured:
            self.keep_alive(data, stream)

    def download(self, host_address: int, address: int, nbytes: int, stream: int = DEFAULT_STREAM) -> None:
        if nbytes:
            self.call(self.calls.download, host_address, address, nbytes, stream)
            self.wait_for(stream)

    def clear(self, address: int, nbytes: int, stream: int = DEFAULT_STREAM, byte: int = 0) -> None:
        self.call(self.calls.fill, address, byte, nbytes, stream)

    # Streams

    def wait_for(self, stream: int) -> None:
        self.call(self.calls.wait_for_stream, stream)

    def _mark(self, stream: int, flags: int = _EVENT_WITHOUT_TIMING) -> Any:
        event = self.call(self.calls.create_event, flags)
        try:
            self.call(self.calls.record_event, event, stream)
        except DeviceError:
            self.call(self.calls.destroy_event, event)
            raise
        return event

    def seconds_of(self, enqueue: Callable[[], object], stream: int = DEFAULT_STREAM) -> float:
        """The GPU's time for what a function puts on a stream."""
        events = [self._mark(stream, _TIMED_EVENT)]
        try:
            enqueue()
            events.append(self._mark(stream, _TIMED_EVENT))
            self.wait_for(stream)
            return float(self.call(self.calls.time_between, *events)) / 1000
        finally:
            for event in events:
                self.call(self.calls.destroy_event, event)

    def order(self, first: int, then: int) -> None:
        """Make later work on one stream wait for what another holds now. The host does not wait."""
        if first != then:
            event = self._mark(first)
            try:
                self.call(self.calls.stream_after_event, then, event, 0)
            finally:
                self.call(self.calls.destroy_event, event)

    def keep_alive(self, owner: object, stream: int) -> None:
        self.release_finished()
        self.hold(owner, stream)

    def hold(self, owner: object, stream: int) -> None:
        """Hold an object until the stream's present work is done: its allocator knows nothing of that work."""
        self._in_use.append((self._mark(stream), owner))

    def hold_ended_loans(self) -> None:
        with self._lock:
            while self.ended_loans:
                self.hold(self.ended_loans[0], DEFAULT_STREAM)
                del self.ended_loans[0]

    def release_finished(self) -> None:
        with self._lock, self._beside_captures():
            while self._in_use:
                (status,) = getattr(self.driver, self.calls.query_event)(self._in_use[0][0])
                if int(status) == _NOT_READY:
                    break
                self.check(self.calls.query_event, status)
                self.ask(self.calls.destroy_event, self._in_use.popleft()[0])

    def synchronize(self) -> None:
        self.hold_ended_loans()
        self.call(self.calls.wait_for_device)
        self.release_finished()
        for prints, block, length in self.logs:
            if self.read_words(block.address, 1)[0]:
                log = self.read_words(block.address, length)
                self.clear(block.address, log.nbytes)
                self.wait_for(DEFAULT_STREAM)
                reports.show_log(prints, log)

    def read_words(self, address: int, count: int) -> np.ndarray[Any, Any]:
        words = np.empty(count, np.int64)
        self.download(words.ctypes.data, address, words.nbytes)
        return words

    # Code

    def load(self, executable: Executable) -> Loaded:
        self.refuse_after_fork()
        key = executable.code_object, executable.name, executable.checks, executable.prints
        if key not in self._loaded:
            with self._lock, self._beside_captures():
                if key not in self._loaded:
                    self._loaded[key] = self._load(executable)
        return self._loaded[key]

    def _load(self, executable: Executable) -> Loaded:
        launchers = {}
        if executable.launches:
            module = self.load_module(executable.code_object)
            for launch in executable.launches:
                function = self.ask(self.calls.get_function, module, launch.kernel.encode())
                launchers[launch.kernel] = self.launcher(function, launch, executable.code_object)
        status = self._claim_status(executable.name, executable.checks) if executable.checks else 0
        log = self._open_log(executable.prints, executable.log_length) if executable.log_length else 0
        return Loaded(launchers, status, log)

    def _claim_status(self, kernel: str, checks: Sequence[Check]) -> int:
        if self.status_pages and (address := self.status_pages[-1].claim(kernel, checks)):
            return address
        host_address = int(self.call(self.calls.allocate_host, reports.StatusPage.BYTES, _PORTABLE_AND_MAPPED))
        page = reports.StatusPage(host_address, int(self.call(self.calls.map_host, host_address, 0)))
        if not (address := page.claim(kernel, checks)):
            raise DeviceError.at(f"Kernel {kernel} has {len(checks)} checks, which is more than a GPU can report.")
        self.status_pages.append(page)
        reports.pages.append(page)
        return address

    def _open_log(self, prints: Sequence[Print], length: int) -> int:
        block = self.pool.take(8 * length)
        self.clear(block.address, 8 * length)
        self.wait_for(DEFAULT_STREAM)
        self.logs.append((prints, block, length))
        return block.address
