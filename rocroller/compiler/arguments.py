"""A call's arguments, sorted into arrays, numbers and constants."""

from __future__ import annotations

import enum
import inspect
import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import takewhile
from math import inf
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np

from rocroller.frontend import NumberArgument, trees
from rocroller.ir import dtypes, limits
from rocroller.ir.errors import describe
from rocroller.ir.expr import Var
from rocroller.ir.nodes import Buffer
from rocroller.runtime.call import Values, values_of
from rocroller.runtime.frameworks import NUMPY, Operand, framework_of, operand_of
from rocroller.runtime.views import View, contiguous_strides, unsupported_dtype

type Grid = tuple[int, ...]
type Key = Any  # hashable; None where there is none

NUMBER_TYPES = frozenset({bool, int, float, np.longlong, np.ulonglong, *(dtype.type for dtype in dtypes.SUPPORTED)})
_PLAIN = (type(None), type(...), str, bytes, type, np.dtype, np.ufunc, enum.Enum)  # equal only to their like
_LIKE_OUR_NAMES = re.compile(r"\d|(.*\d|status|log)$")
_UNPORTABLE = "\0"  # which no other repr in a key holds
_SPEC_SPACING = 1 << 60  # beyond any real address or array


@dataclass(frozen=True)
class Spec:
    shape: tuple[int, ...]
    dtype: dtypes.DType


def spec(shape: int | Iterable[int], dtype: Any) -> Spec:
    """Stands for an array when compiling: one that is C-contiguous, aligned, and overlaps no other."""
    sizes = _whole_numbers(shape, "A shape")
    try:
        element = np.dtype(str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype)
    except TypeError:
        raise unsupported_dtype("The spec", dtype) from None
    if element not in dtypes.SUPPORTED:
        raise unsupported_dtype("The spec", element)
    return Spec(sizes, element)


def _whole_numbers(sizes: Any, what: str) -> tuple[int, ...]:
    try:
        numbers = tuple(map(operator.index, sizes if isinstance(sizes, (tuple, list)) else [sizes]))
    except TypeError:
        raise TypeError(describe(f"{what} is an int or a tuple of ints, not {sizes!r}.")) from None
    if min(numbers, default=0) < 0:
        raise ValueError(describe(f"{what} cannot be negative, as {sizes!r} is."))
    return numbers


def grid_of(grid: Any) -> Grid:
    sizes = _whole_numbers(grid, "A grid")
    if not 1 <= len(sizes) <= 3:
        raise ValueError(describe(f"A grid has one to three dimensions, not {len(sizes)}."))
    return sizes


class _Identity:
    """Compares an object by identity, and keeps it alive so that the identity stays its own."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __repr__(self) -> str:
        return _UNPORTABLE

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def _value_key(value: Any) -> Key:
    """For an immutable value, a key that tells 1 from 1.0 and True, and 0.0 from -0.0."""
    if isinstance(value, _PLAIN):
        return type(value), value
    if type(value) in NUMBER_TYPES:
        return type(value), value.tobytes() if isinstance(value, np.generic) else repr(value)
    if type(value) in (slice, range):
        return _values_key(type(value), (value.start, value.stop, value.step))
    return _values_key(tuple, value) if type(value) is tuple else None


def _values_key(tag: Key, values: Iterable[Any]) -> Key:
    keys = [_value_key(value) for value in values]
    return None if None in keys else (tag, *keys)


def constant_key(value: Any) -> Key:
    """Equal for constants that trace alike. A lambda made anew at each call is one constant, where it can be."""
    if type(value) is MethodType:
        return constant_key(value.__func__), _Identity(value.__self__)
    if type(value) is FunctionType and not value.__dict__ and not value.__kwdefaults__:
        try:
            held = [value.__defaults__, *[cell.cell_contents for cell in value.__closure__ or ()]]
        except ValueError:  # an empty cell
            return _Identity(value)
        return _values_key((_Identity(value.__code__), id(value.__globals__)), held) or _Identity(value)
    return _value_key(value) or _Identity(value)


class Parameters(NamedTuple):
    """A function's parameters, which name its arguments and let keywords stand for positions."""

    positional: tuple[str, ...]
    keywords: tuple[str, ...]  # all that may be passed by name

    @staticmethod
    def of(function: Callable[..., Any]) -> Parameters:
        try:
            declared = list(inspect.signature(function, follow_wrapped=False).parameters.values())
        except ValueError:
            declared = []
        return Parameters(
            tuple(each.name for each in declared if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)),
            tuple(each.name for each in declared if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)),
        )

    def name(self, position: int) -> str:
        named = len(self.positional)
        return self.positional[position] if position < named else f"args[{position - named}]"

    def normalised(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The same call, with as much as possible by position, and the rest in the order of the parameters."""
        if not kwargs:
            return args, kwargs
        rest = {name: kwargs[name] for name in self.keywords if name in kwargs} | kwargs
        following = takewhile(lambda name: name in rest and name in self.keywords, self.positional[len(args) :])
        return (*args, *[rest.pop(name) for name in following]), rest


class Part(NamedTuple):
    """A node of the arguments' tree. A trace serves only calls whose parts are all equal to its own."""

    label: str
    kind: Key  # a container's type and keys, an array's dtype and rank, a number's type; or that in words
    constant: Key = None

    def kind_in_words(self) -> str:
        match self.kind:
            case (type() as container, keys):
                return f"a {container.__name__} of {keys if isinstance(keys, int) else f'these {len(keys)} keys'}"
            case (dtype, rank):
                return f"a {rank}-d {dtype} array"
            case type() as kind:
                return "of type " + f"{kind.__module__}.{kind.__name__}".removeprefix("builtins.")
        return str(self.kind)

    def portable(self) -> Part | None:
        """The same as text, for another process. None if it holds an object that only this one can recognise."""
        if isinstance(self.kind, str):
            return self
        text = repr((self.kind, self.constant))
        return None if _UNPORTABLE in text else Part(self.label, self.kind_in_words(), text)


class Arguments:
    """`leaves` holds the arrays, as Operands, and the numbers, in the order of the tree, with the grid's sizes last."""

    def __init__(
        self, parameters: Parameters, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Grid | None
    ) -> None:
        self.args, self.kwargs = parameters.normalised(args, kwargs)
        self.parameters, self.grid = parameters, grid
        self.as_passed = args if grid is None else (grid, *args), kwargs
        self.leaves: list[Any] = []
        self._labels: list[str] = []  # of the leaves
        self._parts: list[Part] = []
        for position, value in enumerate(self.args):
            self._visit(value, parameters.name(position))
        for name, value in self.kwargs.items():
            self._visit(value, name)
        if grid is not None:
            self._visit(grid, "the grid")
        self.signature = tuple(self._parts)

    def _visit(self, value: Any, label: str, depth: int = 0) -> None:
        trees.require_depth(depth)
        if type(value) in NUMBER_TYPES:
            self._leaf(Part(label, type(value)), value)
        elif (branches := trees.branches_of(value)) is not None:
            keys = tuple(map(constant_key, value)) if isinstance(value, trees.DICTS) else len(value)
            self._parts.append(Part(label, (type(value), keys)))
            for key, child in branches:
                self._visit(child, f"{label}[{key!r}]", depth + 1)
        elif operand := self._operand(value, label):
            self._leaf(Part(label, (operand.view.dtype, len(operand.view.shape))), operand)
        elif isinstance(value, (complex, np.generic)) and not isinstance(value, _PLAIN):
            raise unsupported_dtype(f"Argument {label}", np.asarray(value).dtype)
        else:
            self._parts.append(Part(label, type(value), constant_key(value)))

    def _leaf(self, part: Part, leaf: Any) -> None:
        self._parts.append(part)
        self._labels.append(part.label)
        self.leaves.append(leaf)

    def _operand(self, value: Any, label: str) -> Operand | None:
        if not isinstance(value, Spec):
            return operand_of(value, f"Argument {label}")
        address = _SPEC_SPACING * (len(self.leaves) + 1)
        view = View(address, value.shape, contiguous_strides(value.shape), value.dtype)
        return Operand(f"Argument {label}", value, NUMPY, view)

    def refuse_specs(self) -> None:
        for leaf in self.leaves:
            if isinstance(leaf, Operand) and isinstance(leaf.array, Spec):
                raise TypeError(describe(f"{leaf.label} is an rr.spec, which has no elements.", fix="pass an array"))

    def symbols(self, names: Names) -> list[Buffer | Var]:
        """What stands for each leaf in a program."""
        symbols: list[Buffer | Var] = []
        first_of_grid = len(self.leaves) - len(self.grid or ())
        for place, (leaf, label) in enumerate(zip(self.leaves, self._labels, strict=True)):
            if isinstance(leaf, Operand):
                symbols.append(names.buffer(leaf, label))
            elif place >= first_of_grid:
                symbols.append(Var(f"grid_axis{place - first_of_grid}", 0))
            else:
                symbols.append(Var(f"{names.fresh(label)}_value", *((0, 1) if type(leaf) is bool else (-inf, inf))))
        return symbols

    def symbolic(self, symbols: Iterable[Buffer | Var]) -> tuple[tuple[Any, ...], dict[str, Any], tuple[Any, ...]]:
        """The arguments, keywords and grid, with the symbols in place of the leaves."""
        remaining = iter(symbols)

        def stand_in(value: Any) -> Any:
            if type(value) in NUMBER_TYPES:
                return NumberArgument(next(remaining), type(value))  # type: ignore[arg-type]
            return next(remaining) if isinstance(value, Spec) or framework_of(value) else value

        args, kwargs = trees.map_leaves(stand_in, (self.args, self.kwargs))
        return args, kwargs, tuple(remaining)


def bind(symbols: Iterable[Buffer | Var], leaves: Iterable[Any]) -> tuple[dict[Buffer, Operand], Values]:
    operands: dict[Buffer, Operand] = {}
    values: Values = {}
    for symbol, leaf in zip(symbols, leaves, strict=True):
        if isinstance(symbol, Buffer):
            operands[symbol] = leaf
            values.update(values_of(symbol, leaf.view))
        else:
            values[symbol.key] = leaf
    return operands, values


class Names:
    """Identifiers that read like the user's own names, and clash with no other in the program."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def fresh(self, label: str) -> str:
        name = re.sub(r"[^0-9A-Za-z]+", "_", label).strip("_")
        if not name or _LIKE_OUR_NAMES.match(name):
            name = f"arg_{name}_"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def buffer(self, operand: Operand, label: str) -> Buffer:
        limits.require_rank(len(operand.view.shape))
        return Buffer.argument(self.fresh(label), operand.view.dtype, len(operand.view.shape), label)
