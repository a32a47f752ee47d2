"""Telling whether a Python value has changed, and whether it is the user's to change."""

from __future__ import annotations

import enum
import functools
import os
import sys
import types
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np


class _Missing:
    """What a variable, an attribute or an item holds when it is not there."""


MISSING = _Missing()

_NUMBERS = (int, float, complex, np.generic)
PLAIN = (*_NUMBERS, str, bytes, type(None), type(...), range, slice, np.dtype, np.ufunc, enum.Enum, _Missing)

_HEAP_TYPE = 1 << 9  # the flag of a class that a `class` statement made
_OUR_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def is_same(a: Any, b: Any) -> bool:
    """Whether the two would trace alike. 1, 1.0 and True differ, as do 0.0 and -0.0."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, (float, complex, np.generic, slice)):
        return repr(a) == repr(b)
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(is_same, a, b))
    return isinstance(a, (*PLAIN, MethodType, BuiltinFunctionType)) and bool(a == b)


def is_lazy(value: Any) -> bool:
    return type(value) is getattr(types, "LazyImportType", None)


def global_of(scope: dict[str, Any], name: str) -> Any:
    """A lazy import is carried out, as reading it would: what it holds must be known before the trace."""
    if is_lazy(scope.get(name)):
        with suppress(Exception):  # the function will meet this itself, if it gets there
            eval(name, scope)
    return scope.get(name, MISSING)


@functools.cache
def _is_installed_file(path: str) -> bool:
    folders = set(path.split(os.sep))
    return path.startswith((_OUR_PACKAGE, _STANDARD_LIBRARY, "<frozen ")) or bool(
        folders & {"site-packages", "dist-packages"}
    )


def is_installed(thing: FunctionType | type | ModuleType) -> bool:
    """Whether it belongs to Python or to an installed package, which count as fixed."""
    if isinstance(thing, FunctionType):
        return _is_installed_file(thing.__code__.co_filename)
    module = thing if isinstance(thing, ModuleType) else sys.modules.get(thing.__module__)
    if isinstance(thing, type) and getattr(module, thing.__name__, None) is not thing and thing.__flags__ & _HEAP_TYPE:
        module = None if thing.__module__ == "builtins" else module  # as `exec` leaves a class
    if module is None:
        return False
    path = vars(module).get("__file__")
    return (
        _is_installed_file(path)
        if path
        else module.__name__ in sys.builtin_module_names and module.__name__ != "__main__"
    )
