"""The IR as plain data, for YAML, the disk cache and saved kernels. Decoding runs nothing that it reads.

A document has `definitions`, each before its first use, and a `value`. A string that starts with $ refers to a
definition, a list is a tuple, and a dict of one item is tagged with its type."""

from __future__ import annotations

import dataclasses
import enum
import functools
import importlib
import json
import keyword
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rocroller.ir import dtypes, host_functions, ops
from rocroller.ir.errors import Line
from rocroller.ir.expr import Call, Expr, Polynomial, Var
from rocroller.ir.layouts import Layout
from rocroller.ir.nodes import Buffer, Node
from rocroller.ir.ops import Op

DECODING_ERRORS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, ImportError, RecursionError)

_RECORD_PACKAGES = ("ir.", "passes.", "nvptx.")
_BY_IDENTITY = {Node: "value", Buffer: "buffer"}  # with the start of their definitions' names
_BY_VALUE = {Var: "e", Call: "e", Polynomial: "e", Layout: "layout", Line: "line"}
_NODE_DEFAULTS = {name: getattr(Node(ops.PARAMETER), name) for name in ("args", "shape", "attrs", "line")}
_NODE_DEFAULTS |= {"layout": None, "regions": (), "results": ()}


class Unencodable(TypeError):
    """Its argument is a value that has no plain form."""


def encode(value: Any, known: Mapping[str, Any]) -> dict[str, Any]:
    """The objects in `known` are referred to by their names there, and `decode` must be given the same."""
    encoder = _Encoder(known)
    encoded = encoder.encode(value)
    return {"definitions": encoder.definitions, "value": encoded}


def decode(document: Mapping[str, Any], known: Mapping[str, Any]) -> Any:
    """Raises one of DECODING_ERRORS where the document is malformed."""
    defined = {f"${name}": value for name, value in known.items()}

    def decoded(data: Any) -> Any:
        if type(data) is list:
            return tuple(map(decoded, data))
        if type(data) is not dict:
            return defined[data] if type(data) is str and data.startswith("$") else data
        ((tag, content),) = data.items()
        if type(content) is dict:
            fields = {name: decoded(field) for name, field in content.items()}
            return fields if tag == "dict" else _constructor(tag)(**fields)
        return _constructor(tag)(*map(decoded, content))

    for name, data in document["definitions"].items():
        defined[name] = decoded(data)
    return decoded(document["value"])


class _Encoder:
    def __init__(self, known: Mapping[str, Any]) -> None:
        self.definitions: dict[str, Any] = {}
        self._names: dict[Any, str] = {id(value): f"${name}" for name, value in known.items()}

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind is int or kind is bool or (kind is float and value == value):
            return value
        if kind is str and value.isprintable() and not value.startswith("$"):
            return value
        if kind is tuple:
            return [self.encode(item) for item in value]
        if id(value) in self._names:
            return self._names[id(value)]
        prefix = _BY_IDENTITY.get(kind) or _BY_VALUE.get(kind)
        if prefix is None:
            return self._tagged(value)
        # Expressions that differ only in their bounds are equal.
        key = id(value) if kind in _BY_IDENTITY else (value, value.lo, value.hi) if isinstance(value, Expr) else value
        if key not in self._names:
            definition = self._tagged(value)
            self._names[key] = name = f"${prefix}{len(self.definitions)}"
            self.definitions[name] = definition
        return self._names[key]

    def _tagged(self, value: Any) -> dict[str, Any]:
        tag, parts = _taken_apart(value)
        if isinstance(parts, dict):
            return {tag: {name: self.encode(part) for name, part in parts.items()}}
        return {tag: [self.encode(part) for part in parts]}


def _taken_apart(value: Any) -> tuple[str, Any]:
    """A tag, and its constructor's arguments: all positional, or all by keyword."""
    match value:
        case Node():
            given = {
                name: getattr(value, name) for name, usual in _NODE_DEFAULTS.items() if getattr(value, name) != usual
            }
            return "node", {"op": value.op.name, "dtype": _dtype_name(value.dtype), **given}
        case Var():
            return "variable", (value.key, value.lo, value.hi)
        case Call():
            return "call", (value.function, value.args, value.lo, value.hi)
        case Polynomial():
            return "sum", [(coefficient, *monomial) for monomial, coefficient in value.terms.items()]
        case np.dtype() if value in dtypes.SUPPORTED:
            return "dtype", [_dtype_name(value)]
        case np.generic() if value.dtype in dtypes.SUPPORTED:
            return "scalar", [value.dtype.name, value.tobytes().hex()]
        case Op():
            return "op", [value.name]
    kind: Any = type(value)
    if kind is dict and all(type(key) is str for key in value):
        return "dict", value
    if kind in _BUILTINS:
        return _BUILTINS[kind](value)
    if names := _record_names(kind):
        tag, fields = names
        return tag, [value.value] if isinstance(value, enum.Enum) else {name: getattr(value, name) for name in fields}
    raise Unencodable(value)


_BUILTINS: dict[type, Callable[[Any], tuple[str, Any]]] = {
    list: lambda items: ("list", items),
    dict: lambda items: ("pairs", list(items.items())),
    frozenset: lambda items: ("set", sorted(items, key=repr)),
    range: lambda span: ("range", (span.start, span.stop, span.step)),
    str: lambda text: ("text", [json.dumps(text)]),
    float: lambda nan: ("nan", [np.float64(nan).tobytes().hex()]),
}


@functools.cache
def _dtype_name(dtype: dtypes.DType) -> str:
    return dtype.name  # NumPy works it out anew each time


@functools.cache
def _record_names(kind: type) -> tuple[str, tuple[str, ...]] | None:
    """The tag and the fields of one of the IR's dataclasses, named tuples or enumerations."""
    tag = f"{kind.__module__}.{kind.__name__}".removeprefix("rocroller.")
    if not kind.__module__.startswith("rocroller.") or not tag.startswith(_RECORD_PACKAGES):
        return None
    if dataclasses.is_dataclass(kind):
        return tag, tuple(field.name for field in dataclasses.fields(kind) if field.init)
    return (tag, getattr(kind, "_fields", ())) if issubclass(kind, (tuple, enum.Enum)) else None


# Names and expressions are written into a warm call's source, so these let nothing else pass for one.


def _identifier(name: str) -> str:
    if not name.isidentifier() or keyword.iskeyword(name):
        raise ValueError(f"{name!r} is not a name")
    return name


def _bounds(lo: float, hi: float) -> tuple[float, float]:
    if not isinstance(lo, (int, float)) or not isinstance(hi, (int, float)):
        raise ValueError("an expression's bounds are numbers")
    return lo, hi


def _call(function: str, args: tuple[Any, ...], lo: float, hi: float) -> Call:
    host_functions.function_named(function)
    if not all(isinstance(arg, (Expr, int, float, np.generic)) for arg in args):
        raise ValueError(f"{function} takes numbers")
    return Call(function, args, *_bounds(lo, hi))


def _sum(*terms: tuple[Any, ...]) -> Polynomial:
    if not all(type(term[0]) is int and all(isinstance(atom, Expr) for atom in term[1:]) for term in terms):
        raise ValueError("a term is a whole number times expressions")
    return Polynomial({term[1:]: term[0] for term in terms})


_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "node": lambda op, dtype, **fields: Node(ops.TABLE[op], dtype=dtypes.BY_NAME[dtype], **fields),
    "variable": lambda name, lo, hi: Var(_identifier(name), *_bounds(lo, hi)),
    "call": _call,
    "sum": _sum,
    "dtype": dtypes.BY_NAME.__getitem__,
    "scalar": lambda dtype, bits: np.frombuffer(bytes.fromhex(bits), dtypes.BY_NAME[dtype])[0],
    "op": ops.TABLE.__getitem__,
    "list": lambda *items: list(items),
    "pairs": lambda *items: dict(items),
    "set": lambda *items: frozenset(items),
    "range": range,
    "text": lambda quoted: str(json.loads(quoted)),
    "nan": lambda bits: np.frombuffer(bytes.fromhex(bits)).item(),
    "ir.nodes.Buffer": lambda name, **fields: Buffer(_identifier(name), **fields),
}


@functools.cache
def _constructor(tag: str) -> Callable[..., Any]:
    if tag in _CONSTRUCTORS:
        return _CONSTRUCTORS[tag]
    module, _, name = tag.rpartition(".")
    kind = getattr(importlib.import_module(f"rocroller.{module}"), name) if tag.startswith(_RECORD_PACKAGES) else None
    if not isinstance(kind, type) or not _record_names(kind):
        raise ValueError(f"no type is tagged {tag!r}")
    return kind
