"""Lowering in another process or on another machine. It is sent the traced program, so it needs no user's code."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Executor

from rocroller.compiler import cache, encoding, files, targets
from rocroller.compiler.lowering import Lowering, Request
from rocroller.ir.errors import Error


def submit(executor: Executor, request: Request) -> Callable[[], Lowering]:
    """Gives the function that waits for the answer."""
    fields = request._asdict() | {"target": targets.description(request.target), "values": dict(request.values)}
    future = executor.submit(_serve, cache.compiler_digest(), files.pack(encoding.encode(fields, {}), b""))
    return lambda: Lowering.decoded(request, *files.unpack(future.result()))


def _serve(compiler: str, data: bytes) -> bytes:
    if compiler != cache.compiler_digest():
        raise Error("A worker has another version of rocroller, NumPy or ml_dtypes than its client.")
    fields = encoding.decode(files.unpack(data)[0], {})
    made = cache.lower(Request(**fields | {"target": targets.described(*fields["target"])}))
    return files.pack(made.encoded(), made.code_object)
