"""The file that the disk cache and `Compiled.save` write: a header, a JSON document, then the code object."""

from __future__ import annotations

import errno
import hashlib
import json
import os
import stat
import struct
from contextlib import suppress
from typing import Any

from rocroller.ir.limits import MOST_FILE_BYTES

VERSION = 1
_MAGIC = b"rocroller kernel"
_HEADER = struct.Struct("<16sI32s")  # the magic, the version, and the digest of all that follows
PARTIAL = ".partial"  # ends the name of a file that is being written


def digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def pack(document: Any, code_object: bytes) -> bytes:
    content = json.dumps(document, separators=(",", ":")).encode() + b"\n" + code_object
    return _HEADER.pack(_MAGIC, VERSION, digest(content)) + content


def unpack(data: bytes) -> tuple[Any, bytes]:
    """Raises ValueError with the end of a sentence about the file."""
    if not _MAGIC.startswith(data[: len(_MAGIC)]):
        raise ValueError("is not a saved kernel")
    _, version, expected = _HEADER.unpack(data[: _HEADER.size].ljust(_HEADER.size, b"\0"))
    content = data[_HEADER.size :]
    if version > VERSION:
        raise ValueError(f"has format {version}, from a newer rocroller; this one reads format {VERSION}")
    if digest(content) != expected:
        raise ValueError("is truncated or damaged")
    document, _, code_object = content.partition(b"\n")
    try:
        return json.loads(document), code_object
    except (ValueError, RecursionError):
        raise ValueError("holds a document that cannot be read") from None


def read(path: str | os.PathLike[str]) -> bytes:
    """Raises OSError."""
    with open(path, "rb") as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):  # a pipe or a device, which may have no end
            if len(data := file.read(MOST_FILE_BYTES + 1)) <= MOST_FILE_BYTES:
                return data
        elif os.fstat(file.fileno()).st_size <= MOST_FILE_BYTES:
            return file.read()
    raise OSError(errno.EFBIG, f"a kernel's file has at most {MOST_FILE_BYTES >> 20} MiB", os.fspath(path))


def write(path: str, data: bytes) -> None:
    """Readers find the old file or the whole new one, whatever other writers do and whenever this one dies."""
    partial = f"{path}.{os.urandom(8).hex()}{PARTIAL}"
    try:
        with open(partial, "xb") as file:
            file.write(data)
        os.replace(partial, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(partial)
        raise
