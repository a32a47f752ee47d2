"""A compiled kernel as bytes, which hold all that running it needs."""

from __future__ import annotations

from typing import NamedTuple

from rocroller.compiler import cache, encoding, files, targets
from rocroller.compiler.arguments import Grid, Parameters, Part
from rocroller.compiler.lowering import Code, Lowering, Request
from rocroller.compiler.traces import Trace
from rocroller.ir.errors import FileError


class Contents(NamedTuple):
    parameters: Parameters
    trace: Trace
    lowering: Lowering
    grid: Grid | None
    compiler: str | None = None  # the digest of the one that made it, if it was saved


def dump(contents: Contents) -> bytes:
    parameters, trace, made, grid, compiler = contents
    refusal = f"Kernel {trace.program.name} cannot be saved"
    for buffer, _ in trace.captures:
        raise FileError.at(f"{refusal}: it captures the array {buffer.label}.", fix="pass that as an argument")
    signature = [part.portable() for part in trace.signature]
    for part, portable in zip(trace.signature, signature, strict=True):
        if portable is None:
            cause = f"{refusal}: its argument {part.label} is an object that another process could not recognise."
            raise FileError.at(cause, fix="compile a kernel that calls it with that argument")
    fields = {
        "parameters": tuple(parameters),
        "signature": tuple(tuple(part) for part in signature if part),
        "trace": (trace.config, trace.symbols, trace.program, trace.result, trace.written, trace.guards),
        "target": targets.description(made.target),
        "values": dict(made.request.values),
        "code": tuple(made.code),
        "grid": grid,
        "compiler": compiler or cache.compiler_digest(),
    }
    try:
        return files.pack(encoding.encode(fields, {}), made.code_object)
    except encoding.Unencodable as error:
        cause = f"{refusal}: it returns a {type(error.args[0]).__name__}."
        raise FileError.at(cause, fix="return arrays and numbers, in plain tuples, lists and dicts") from None


def parse(data: bytes, source: str) -> Contents:
    """`source` starts a sentence about the bytes."""
    try:
        document, code_object = files.unpack(data)
    except ValueError as error:
        raise FileError.at(f"{source} {error}.") from None
    try:
        fields = encoding.decode(document, {})
        trace = Trace(tuple(Part(*part) for part in fields["signature"]), *fields["trace"])
        target = targets.described(*fields["target"])
        request = Request(trace.program, trace.guards, target, trace.config, fields["values"])
        made = Lowering(request, Code(*fields["code"]), code_object)
        return Contents(Parameters(*fields["parameters"]), trace, made, fields["grid"], fields["compiler"])
    except encoding.DECODING_ERRORS as error:
        cause = f"{source} holds what this version of rocroller cannot read ({error})."
        raise FileError.at(cause, fix="compile and save the kernel again") from None
