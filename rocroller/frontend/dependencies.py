"""What a function reads from Python besides its arguments, so that stale code never runs.

A walk starts from the function and its constant arguments, and follows the globals, cells, attributes and keys that the
bytecode names. Where an object is used whole, it follows every item, and every attribute that any of that code names.
Generated code checks each value at the end of a path at every call. An array there is a hidden argument instead:
the function is traced as a copy that reaches a proxy by the same path."""

from __future__ import annotations

import copy
import functools
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterable
from types import BuiltinMethodType, CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from rocroller.frontend import bytecode, trees, values
from rocroller.frontend.bytecode import WHOLE, Key, Paths
from rocroller.frontend.python_values import MISSING, PLAIN, global_of, is_installed, is_lazy, is_same
from rocroller.frontend.state import current
from rocroller.frontend.tensor import Tensor

_DEEPEST = 12  # steps along one path; an object that answers to any attribute has no end
_MOST_ITEMS = 16  # of a container of plain values that are checked one by one
_EVERYTHING: Paths = {WHOLE: {}}
_CONTAINERS: tuple[type[Any], ...] = (list, tuple, *trees.DICTS, set, frozenset, deque)
_DEFAULTS = ("__defaults__", "__kwdefaults__")
_DESCRIPTORS: dict[type, str] = {
    property: "fget",
    functools.cached_property: "func",
    staticmethod: "__func__",
    classmethod: "__func__",
}


class _Place(NamedTuple):
    source: str  # an expression for what is there
    label: str  # the same in the user's words
    can_replace: bool  # whether a copy would reach the traced function
    depth: int = 0
    within: tuple[int, ...] = ()  # the ids of the containers on the way


class _Check(NamedTuple):
    source: str
    expected: Any
    test: str = "{value} is {expected} or is_same({value}, {expected})"


def _fingerprint(array: Any) -> Any:
    """What changes when an array's elements do."""
    if isinstance(array, np.ndarray):
        return array.dtype, array.shape, array.tobytes()
    return id(array), getattr(array, "_version", None)


def _same_items(items: Any, expected: list[Any]) -> bool:
    return len(items) == len(expected) and (
        all(map(operator.is_, items, expected)) or all(map(is_same, items, expected))
    )


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _class_attribute(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), MISSING)


class Dependencies:
    """Trace `function` on `arguments`, which stand for those that were given. Then ask for the `checker`."""

    def __init__(self, function: Callable[..., Any], arguments: Any) -> None:
        self._given = function, arguments
        self._namespace: dict[str, Any] = {"MISSING": MISSING, "is_same": is_same, "same_items": _same_items}
        self._namespace |= {"fingerprint": _fingerprint, "contents": _contents}
        self._constants: dict[int, str] = {}
        self._names: set[str] = set()
        self._proxies: dict[str, Tensor | None] = {}
        self._home = getattr(getattr(function, "__code__", None), "co_filename", None)  # the user's, wherever it is
        self._is_tracing = True
        self.function, self.arguments = self._walk()

    def checker(self) -> Callable[[], bool] | None:
        """A function that says whether all that the traced function read is as it left it."""
        before = self._checks
        if self._may_be_incomplete or (before and not self._compile(before.values())()):
            self._is_tracing = False
            self._walk()
            for key, old in before.items():
                new = self._checks.get(key)
                if new and type(old.expected) is type(new.expected) is int and old.expected != new.expected:
                    del self._checks[key]  # the function counts its own traces
        return self._compile(self._checks.values()) if self._checks else None

    def _walk(self) -> tuple[Any, Any]:
        """Objects are searched for the names met so far, so the walk is repeated until it meets no more."""
        while True:
            self._checks: dict[tuple[str, str], _Check] = {}
            self._seen: dict[tuple[int, bool], Any] = {}
            self._names_searched: int | None = None
            self._may_be_incomplete = False
            function, arguments = self._given
            result = self._root(function), trees.map_leaves(self._root, arguments)
            if self._names_searched in (None, len(self._names)):
                return result

    def _root(self, value: Any) -> Any:
        if isinstance(value, (Tensor, *PLAIN)):
            return value
        return self._object(value, _Place("", "", can_replace=True))

    # Generated code

    def _constant(self, value: Any) -> str:
        name = self._constants.setdefault(id(value), f"constant{len(self._constants)}")
        self._namespace[name] = value
        return name

    def _check(self, *fields: Any) -> None:
        check = _Check(*fields)
        self._checks[check.source, check.test] = check

    def _compile(self, checks: Iterable[_Check]) -> Callable[[], bool]:
        tests = [f"({each.test.format(value=each.source, expected=self._constant(each.expected))})" for each in checks]
        source = f"def unchanged():\n try: return {' and '.join(tests)}\n except Exception: return False"
        if source not in self._namespace:
            exec(compile(source, "<rocroller dependencies>", "exec"), self._namespace)
            self._namespace[source] = self._namespace["unchanged"]
        unchanged: Callable[[], bool] = self._namespace[source]
        return unchanged

    # The walk. Each method gives the value, or a copy that holds proxies where the place allows one.

    def _follow(self, value: Any, place: _Place, paths: Paths = _EVERYTHING) -> Any:
        if is_lazy(value):  # its import fails, and so would any code that names it
            self._check(place.source, type(value), "type({value}) is {expected}")
            return value
        if values.is_array(value):
            return self._array(value, place)
        is_fixed = isinstance(value, PLAIN) or (isinstance(value, ModuleType) and is_installed(value))
        if is_fixed or place.depth > _DEEPEST:
            self._check(place.source, value)
            return value
        if all(_is_data(value, step) for step in paths):
            return self._parts(value, place._replace(can_replace=False) if isinstance(value, type) else place, paths)
        if isinstance(value, _CONTAINERS):
            return value if bytecode.only_grows(paths) else self._container(value, place)
        self._check(place.source, value)
        whole = self._object(value, place)
        if whole is value and is_installed(type(value)) and not isinstance(value, (type, ModuleType)):
            # Its code is not read, so its properties and subscripts are evaluated.
            named = {step: rest for step, rest in paths.items() if step is not WHOLE}
            self._parts(value, place._replace(can_replace=False), named)
        return whole

    def _array(self, array: Any, place: _Place) -> Any:
        source = place.source
        if source not in self._proxies and place.can_replace and self._is_tracing:
            fetch = eval(compile(f"lambda: {source}", "<rocroller capture>", "eval"), self._namespace)
            try:
                buffer = current().capture(fetch, place.label)
            except (TypeError, ValueError):  # of a type that no kernel can read, but that Python may
                buffer = None
            self._proxies[source] = values.from_buffer(buffer, current()) if buffer else None
        if place.can_replace and (proxy := self._proxies.get(source)) is not None:
            return proxy
        self._check(source, _fingerprint(array), "fingerprint({value}) == {expected}")
        return array

    def _container(self, items: Any, place: _Place) -> Any:
        if id(items) in place.within:
            self._check(place.source, items)
            return self._object(items, place._replace(can_replace=False))
        listed, place = list(items), place._replace(within=(*place.within, id(items)))
        self._check(place.source, type(items), "type({value}) is {expected}")
        keys: Iterable[Any] = listed if isinstance(items, trees.DICTS) else range(len(items))
        is_long = len(listed) > _MOST_ITEMS and all(isinstance(item, PLAIN) for item in listed)
        if isinstance(items, (*trees.DICTS, set, frozenset)) or is_long:
            self._check(place.source, listed, "same_items({value}, {expected})")
            keys = keys if isinstance(items, trees.DICTS) else ()
        else:
            self._check(f"len({place.source})", len(items))
        if not is_installed(type(items)):
            self._members(type(items), place)
        return self._parts(items, place, {Key(key): _EVERYTHING for key in keys})

    def _parts(self, holder: Any, place: _Place, paths: Paths) -> Any:
        changes: dict[Any, Any] = {}
        for step, rest in paths.items():
            if isinstance(step, Key):
                source, label = f"{place.source}[{self._constant(step.value)}]", f"{place.label}[{step.value!r}]"
            else:
                source, label = f"getattr({place.source}, {step!r}, MISSING)", f"{place.label}.{step}".lstrip(".")
            try:
                part: Any = holder[step.value] if isinstance(step, Key) else getattr(holder, step, MISSING)
            except Exception:  # the function will meet this itself, if it gets there
                continue
            if type(part) not in (MethodType, BuiltinMethodType) or part.__self__ is not holder:
                new = self._follow(part, place._replace(source=source, label=label, depth=place.depth + 1), rest)
                changes |= {} if new is part else {step: new}
        return _changed(holder, changes) if changes else holder

    def _object(self, value: Any, place: _Place) -> Any:
        """Anything that is used whole, and whose identity is settled."""
        key = id(value), place.can_replace
        if key not in self._seen:
            self._seen[key] = MISSING
            self._seen[key] = self._inside(value, place._replace(source=self._constant(value)))
        elif self._seen[key] is MISSING:  # a cycle, which leads back to the original rather than to its copy
            return self._object(value, place._replace(can_replace=False)) if place.can_replace else value
        return self._seen[key]

    def _inside(self, value: Any, place: _Place) -> Any:
        if isinstance(value, _CONTAINERS):
            return self._container(value, place._replace(within=()))
        if isinstance(value, FunctionType):
            return self._function(value, place)
        if isinstance(value, MethodType):
            old: Any = value.__func__, value.__self__
            new = [self._follow(part, place._replace(source=self._constant(part))) for part in old]
            return value if all(map(operator.is_, old, new)) else MethodType(*new)
        if isinstance(value, functools.partial):
            old = value.func, value.args, value.keywords
            new = [self._follow(part, place._replace(source=self._constant(part))) for part in old]
            return value if all(map(operator.is_, old, new)) else functools.partial(new[0], *new[1], **new[2])
        fixed = place._replace(can_replace=False)
        if type(value) in _DESCRIPTORS:
            self._object(getattr(value, _DESCRIPTORS[type(value)]), fixed)
            return value
        if isinstance(value, PLAIN) or (isinstance(value, (type, ModuleType)) and is_installed(value)):
            return value
        own = getattr(value, "__dict__", {})
        if "__wrapped__" in own and is_installed(type(value)):
            is_kernel = own.get("function") is own["__wrapped__"]  # inside a trace, a kernel is just its function
            inner = self._object(own["__wrapped__"], place if is_kernel else fixed)
            return value if inner is own["__wrapped__"] else inner
        self._members(value if isinstance(value, type) else type(value), place)
        if own:
            self._check(f"len({place.source}.__dict__)", len(own))
        names = [name for name in sorted(self._names) if _is_data(value, name) or _is_computed(value, name)]
        return self._parts(value, fixed if isinstance(value, type) else place, dict.fromkeys(names, _EVERYTHING))

    def _members(self, kind: type, place: _Place) -> None:
        """The methods and properties of a class that the code met so far could run."""
        self._names_searched = self._names_searched or len(self._names)
        self._may_be_incomplete = True
        for base in kind.__mro__:
            for name, member in () if is_installed(base) else list(vars(base).items()):
                if hasattr(type(member), "__get__") and (name in self._names or name.startswith("__")):
                    self._check(f"{self._constant(base)}.__dict__[{name!r}]", member)
                    if isinstance(member, (FunctionType, *_DESCRIPTORS)) or hasattr(member, "__wrapped__"):
                        self._object(member, place._replace(can_replace=False))

    def _function(self, function: FunctionType, place: _Place) -> Any:
        code = function.__code__
        if code.co_filename != self._home and is_installed(function):
            self._object(vars(function).get("__wrapped__"), place._replace(can_replace=False))
            return function
        reads, scope = bytecode.reads_of(code), function.__globals__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        self._names |= reads.names
        self._check(f"{place.source}.__code__", code, "{value} is {expected}")

        def replaced(wanted: Paths, find: Callable[[str], tuple[Any, str]]) -> dict[str, Any]:
            changes: dict[str, Any] = {}
            for name, paths in wanted.items():
                old, source = find(name)
                new = self._follow(old, _Place(source, name, place.can_replace), paths)
                changes |= {} if new is old else {name: new}
            return changes

        new_globals = replaced(
            reads.globals, lambda name: (global_of(scope, name), f"{self._constant(scope)}.get({name!r}, MISSING)")
        )
        new_cells = replaced(reads.cells, lambda name: _cell(cells[name], self._constant(cells[name])))
        attributes = [*(name for name in _DEFAULTS if getattr(function, name)), *(vars(function).keys() & self._names)]
        new_attributes = replaced(
            dict.fromkeys(attributes, _EVERYTHING),
            lambda name: (getattr(function, name), f"getattr({place.source}, {name!r})"),
        )
        for name in reads.modules:
            self._may_be_incomplete = True
            self._object(sys.modules.get(name), place._replace(can_replace=False))
        if not (new_globals or new_cells or new_attributes):
            return function
        cells |= {name: CellType(value) for name, value in new_cells.items()}
        result = FunctionType(code, scope | new_globals if new_globals else scope, closure=tuple(cells.values()))
        for name in (*_DEFAULTS, *vars(function)):
            setattr(result, name, new_attributes.get(name, getattr(function, name)))
        return result


def _cell(cell: CellType, name: str) -> tuple[Any, str]:
    """Its value, and the source of that."""
    value = _contents(cell)
    return value, f"contents({name})" if value is MISSING else f"{name}.cell_contents"


def _is_data(holder: Any, step: Any) -> bool:
    """Whether the step finds something that is stored, without running any of the user's code."""
    if isinstance(step, Key):
        if type(holder) in (list, tuple):
            return isinstance(step.value, int) and -len(holder) <= step.value < len(holder)
        return type(holder) in trees.DICTS and step.value in holder
    if step is WHOLE or isinstance(holder, FunctionType):
        return False
    found = _class_attribute(holder if isinstance(holder, type) else type(holder), step)
    if isinstance(holder, type):
        return found is not MISSING and not hasattr(type(found), "__get__")
    if isinstance(found, MemberDescriptorType) or step in getattr(type(holder), "_fields", ()):
        return True
    if step in getattr(holder, "__dict__", ()):
        return not hasattr(type(found), "__set__")
    return found is not MISSING and not hasattr(type(found), "__get__")


def _is_computed(holder: Any, name: str) -> bool:
    """Whether `__getattr__` answers to the name, as it does for a torch module's parameters."""
    if not hasattr(type(holder), "__getattr__") or _class_attribute(type(holder), name) is not MISSING:
        return False
    try:
        return hasattr(holder, name)
    except Exception:  # as from a dict that serves its items as attributes
        return False


def _changed(holder: Any, changes: dict[Any, Any]) -> Any:
    """A shallow copy with some items or attributes replaced."""
    result: Any
    if isinstance(holder, tuple):
        result, fields = list(holder), getattr(holder, "_fields", ())
        for step, value in changes.items():
            result[step.value if isinstance(step, Key) else fields.index(step)] = value
        return getattr(holder, "_make", tuple)(result)
    if isinstance(holder, trees.DICTS) and not isinstance(holder, dict):
        return type(holder)({**holder, **{step.value: value for step, value in changes.items()}})
    if isinstance(holder, ModuleType):
        result = ModuleType(holder.__name__)
        vars(result).update(vars(holder))
    else:
        result = copy.copy(holder)
    for step, value in changes.items():
        if isinstance(step, Key):
            result[step.value] = value
        else:
            object.__setattr__(result, step, value)
    return result
