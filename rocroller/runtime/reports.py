"""What kernels tell the host: failed checks, in a status buffer, and printed values, in a log."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Sequence
from math import prod

import numpy as np

from rocroller.ir import dtypes, errors
from rocroller.ir.nodes import Check, Print

_FLAGS_PER_CLAIM = 4  # claims are whole multiples, which keeps each aligned for any access


def failures(kernel: str, checks: Sequence[Check], flags: dtypes.Array) -> list[Exception]:
    kinds = {"IndexError": IndexError, "KernelAssertionError": errors.KernelAssertionError}
    failed = [check for check, flag in zip(checks, flags, strict=False) if flag]
    return [kinds[check.error](errors.describe(f"In kernel {kernel}: {check.message}", check.line)) for check in failed]


def raise_first(found: Sequence[Exception]) -> None:
    if found:
        for other in found[1:]:
            found[0].add_note(f"Also, {other}")
        raise found[0]


class StatusPage:
    """Host memory that a GPU writes, so that a call can look for reports without asking the driver or waiting."""

    BYTES = 1 << 16

    def __init__(self, host_address: int, device_address: int) -> None:
        self._flags = np.ctypeslib.as_array((ctypes.c_int32 * (self.BYTES // 4)).from_address(host_address))
        self._flags[:] = 0
        self._device_address = device_address
        self._claims: list[tuple[str, Sequence[Check], dtypes.Array]] = []
        self.claimed = self._flags[:0].data

    def claim(self, kernel: str, checks: Sequence[Check]) -> int | None:
        """The GPU's address of a flag for each check, if there is room."""
        start = len(self.claimed)
        stop = start + len(checks) + -len(checks) % _FLAGS_PER_CLAIM
        if stop > len(self._flags):
            return None
        self._claims.append((kernel, checks, self._flags[start:stop]))
        self.claimed = self._flags[:stop].data
        return self._device_address + start * self._flags.itemsize

    def collect(self) -> None:
        for kernel, checks, flags in self._claims:
            seen = flags.copy()
            flags[seen != 0] = 0
            undelivered.extend(failures(kernel, checks, seen))


pages: list[StatusPage] = []
undelivered: list[Exception] = []
_ALL_CLEAR = bytes(StatusPage.BYTES)


def deliver() -> None:
    """Raise what earlier calls' kernels have reported by now."""
    for page in pages:
        if not _ALL_CLEAR.startswith(page.claimed):  # one memcmp
            page.collect()
    if undelivered:
        found = undelivered.copy()
        del undelivered[: len(found)]
        raise_first(found)


def warn_of_undelivered() -> None:
    try:
        deliver()
    except (IndexError, errors.Error) as error:
        print(f"rocroller: a kernel reported an error that no later call raised:\n{error}", file=sys.stderr)


def forget() -> None:
    """In a fork's child, which cannot read the pages."""
    pages.clear()
    undelivered.clear()


def show_log(prints: Sequence[Print], log: dtypes.Array) -> None:
    """Print the records of a log, as `Program.prints` lays them out."""
    at = 1
    while at < len(log) and log[at]:
        pieces, values = prints[log[at] - 1]
        at += 1
        text = pieces[0]
        for (dtype, rank), piece in zip(values, pieces[1:], strict=True):
            shape = log[at : at + rank].tolist()
            bits = log[at + rank : at + rank + prod(shape)]
            at += rank + len(bits)
            text += str(bits.astype(dtypes.UNSIGNED_OF_SIZE[dtype.itemsize]).view(dtype).reshape(shape)[()]) + piece
        print(text)
    if log[0] >= at:
        print("rocroller: the kernel printed more than its log holds; the rest is lost.", file=sys.stderr)
