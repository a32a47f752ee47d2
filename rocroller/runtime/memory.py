"""GPU memory for our own arrays. Freed blocks are reused, because a driver's free waits for the GPU."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from typing import TYPE_CHECKING

from rocroller.ir.errors import DeviceError
from rocroller.runtime.views import ALIGNMENT, UNWRITTEN

if TYPE_CHECKING:
    from rocroller.runtime.gpu import Gpu

_MOST_IDLE_BYTES = 2 << 30  # beyond this, memory goes back to the driver, where other frameworks can have it


class Block:
    """Memory that returns to its pool with the last reference."""

    __slots__ = ("address", "is_shared", "nbytes", "pool")

    def __init__(self, pool: Pool, address: int, nbytes: int) -> None:
        self.pool, self.address, self.nbytes = pool, address, nbytes
        self.is_shared = False  # with another framework, on a stream of its own

    def __del__(self) -> None:
        self.pool.give_back(self)


class Pool:
    """All our work on blocks is ordered on the default stream, so one may be reused while kernels still use it.

    Each step on a list is atomic, so neither threads nor the garbage collector need a lock."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._idle: defaultdict[int, list[int]] = defaultdict(list)
        self._idle_bytes = 0

    def take(self, nbytes: int) -> Block:
        step = max(ALIGNMENT, 1 << nbytes.bit_length() >> 4)  # eight sizes to each doubling
        nbytes = max(nbytes + -nbytes % step, step)
        try:
            address = self._idle[nbytes].pop()
        except IndexError:
            return Block(self, self._allocate(nbytes), nbytes)
        self._idle_bytes -= nbytes
        return Block(self, address, nbytes)

    def _allocate(self, nbytes: int) -> int:
        address = self._gpu.allocate(nbytes) if nbytes < 1 << 63 else None
        if address is None and self._idle_bytes:
            self._free_idle()
            return self._allocate(nbytes)
        if address is None:
            raise DeviceError.at(f"{self._gpu.name} is out of memory: it cannot give {nbytes:,} bytes more.")
        return address

    def give_back(self, block: Block) -> None:
        if block.is_shared or self._idle_bytes + block.nbytes > _MOST_IDLE_BYTES:
            with suppress(DeviceError):  # after a fork or a fault, or at exit, there is nothing left to free
                self._gpu.free(block.address)
        else:
            self._idle_bytes += block.nbytes
            self._idle[block.nbytes].append(block.address)

    def scrub(self) -> None:
        """Overwrite what idle blocks hold, so that old results cannot pass for new ones."""
        for nbytes, addresses in list(self._idle.items()):
            for address in list(addresses):
                self._gpu.clear(address, nbytes, byte=UNWRITTEN)

    def _free_idle(self) -> None:
        self._idle_bytes = 0
        for addresses in list(self._idle.values()):
            with suppress(IndexError):
                while True:
                    self._gpu.free(addresses.pop())
