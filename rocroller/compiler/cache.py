"""The disk cache. It takes no lock, and whatever goes wrong with it costs only a compile.

An entry is a file named for its request and its guards. The first digits of the name pick one of the cache's folders,
each of which is kept within its share of the limit, so nothing ever lists the whole cache."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import ml_dtypes
import numpy as np

from rocroller.compiler import encoding, files, lowering, targets
from rocroller.compiler.lowering import Lowering, Request, first_broken
from rocroller.ir.errors import describe

_DEFAULT_LIMIT = 1 << 30
_SHARDS = 256
_OUR_FILE = re.compile(rf"[0-9a-f]{{64}}-[0-9a-f]{{16}}(\.[0-9a-f]{{16}}{re.escape(files.PARTIAL)})?")


def folder() -> str | None:
    """None where the cache is turned off."""
    if (named := os.environ.get("ROCROLLER_CACHE_DIR")) is not None:
        return os.path.expanduser(named) or None
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rocroller")


def limit() -> int:
    named = os.environ.get("ROCROLLER_CACHE_BYTES") or str(_DEFAULT_LIMIT)
    if not named.isdecimal():
        raise ValueError(describe(f"ROCROLLER_CACHE_BYTES is a whole number of bytes, not {named!r}."))
    return int(named)


@functools.cache
def compiler_digest() -> str:
    """Of the compiler's own code, and the versions of what it computes constants with."""
    package = os.path.dirname(os.path.dirname(__file__))
    parts = [f"{np.__version__} {ml_dtypes.__version__}".encode()]
    for parent, folders, names in os.walk(package):
        folders[:] = sorted(set(folders) - {"__pycache__", "emulator", "tools"})
        for name in sorted(names):
            with open(os.path.join(parent, name), "rb", buffering=0) as file:
                parts.append(files.digest(file.read()))
    return files.digest(b"".join(parts)).hex()


def key_of(value: Any) -> str:
    """For something that `encoding` takes, and this compiler."""
    return files.digest(json.dumps([compiler_digest(), encoding.encode(value, {})]).encode()).hex()


def _files_in(shard: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(shard) as entries:
            return [entry for entry in entries if _OUR_FILE.fullmatch(entry.name) and entry.is_file()]
    except OSError:
        return []


def all_files() -> list[os.DirEntry[str]]:
    root = folder()
    shards = [os.path.join(root, f"{shard:02x}") for shard in range(_SHARDS)] if root else []
    return [entry for shard in shards for entry in _files_in(shard)]


def read(key: str) -> Iterator[tuple[str, Any, bytes]]:
    """The path, document and code object of each sound entry under the key."""
    root = folder()
    for entry in _files_in(os.path.join(root, key[:2])) if root else ():
        if entry.name.startswith(key) and not entry.name.endswith(files.PARTIAL):
            try:
                (owner, document), code_object = files.unpack(files.read(entry.path))
            except (OSError, *encoding.DECODING_ERRORS):
                continue
            if owner == key:
                yield entry.path, document, code_object


def write(key: str, variant: str, document: Any, code_object: bytes = b"") -> None:
    """An entry replaces that of the same key and variant."""
    if root := folder():
        shard = os.path.join(root, key[:2])
        name = f"{key}-{files.digest(variant.encode()).hex()[:16]}"
        with suppress(OSError):
            for each in (root, shard):
                os.makedirs(each, 0o700, exist_ok=True)
            files.write(os.path.join(shard, name), files.pack([key, document], code_object))
        _trim(shard, limit() // _SHARDS)


def _trim(shard: str, room: int) -> None:
    """Remove the files that were used least recently, until the others fit."""
    found = []
    for entry in _files_in(shard):
        with suppress(OSError):
            found.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    for _, size, path in sorted(found, reverse=True):
        room -= size
        if room < 0:
            with suppress(OSError):
                os.unlink(path)


def lower(request: Request) -> Lowering:
    """`lowering.lower`, unless some process has done that already."""
    if not folder():
        return lowering.lower(request)
    key = key_of((request.traced, request.assumed, request.config, targets.description(request.target)))
    for path, document, code_object in read(key):
        with suppress(*encoding.DECODING_ERRORS):
            found = Lowering.decoded(request, document, code_object)
            if not first_broken(found.guards, request.values):
                with suppress(OSError):
                    os.utime(path)
                return found
    made = lowering.lower(request)
    write(key, repr(sorted(guard.condition.key for guard in made.guards)), made.encoded(), made.code_object)
    return made
