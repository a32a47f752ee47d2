"""The errors that users see, and the source positions that they point at."""

from __future__ import annotations

import os
import sys
from types import FrameType
from typing import NamedTuple

import numpy as np

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_NOT_USER_CODE = (
    _PACKAGE,
    os.path.dirname(np.__file__) + os.sep,
    os.path.join(os.path.dirname(os.__file__), "contextlib.py"),
    "<rocroller",  # functions that we generate
)


class Line(NamedTuple):
    """A line of the user's program."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"

    @property
    def text(self) -> str:
        """The source, or nothing where there is no file to read."""
        import linecache

        return linecache.getline(self.file, self.number).strip()


def user_frame() -> FrameType | None:
    """The innermost frame that is neither ours nor NumPy's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_NOT_USER_CODE):
        frame = frame.f_back
    return frame


def user_line() -> Line | None:
    frame = user_frame()
    return frame and Line(frame.f_code.co_filename, frame.f_lineno)


def describe(cause: str, at: Line | None = None, fix: str | None = None) -> str:
    """An error's text: the place and the cause, the source line, and what to write instead.

    The place defaults to the user's line that is running now."""
    at = at or user_line()
    lines = [f"{at}: {cause}" if at else cause]
    if at and at.text:
        lines.append(f"    {at.text}")
    if fix:
        lines.append(f"Instead, {fix}.")
    return "\n".join(lines)


class Error(Exception):
    """The base of this package's errors. `Error.at` makes one that names the user's line."""

    @classmethod
    def at(cls, cause: str, line: Line | None = None, fix: str | None = None) -> Error:
        return cls(describe(cause, line, fix))


class TraceError(Error):
    """The function does something that a kernel cannot."""


class KernelAssertionError(Error, AssertionError):
    """A condition given to `rr.check` was false on the device."""


class SpanError(Error, ValueError, IndexError):
    """A loop's spans run past the end of an axis that they index: shapes do not match, so an index is out of range."""


class ResourceError(Error):
    """A kernel needs more registers or shared memory than the chip has."""


class GuardError(Error):
    """A compiled kernel was given arguments that it was not compiled for."""


class TargetError(Error, ValueError):
    """No target has that name."""


class DeviceError(Error):
    """A device is absent, or its driver reported a failure."""


class CodeObjectError(Error):
    """A code object is malformed, or holds an instruction that we do not know."""


class FileError(Error):
    """A kernel cannot be saved, or what should be a saved one cannot be read."""


class KernelFault(Error):
    """The emulator caught a kernel doing what hardware would get wrong, or right by luck."""


class CompilerBug(Error):
    """A stage of the compiler broke its own rules."""
