"""What a function reads from Python besides its arguments, so that stale code never runs.

A walk starts from the function and its constant arguments, and follows the globals, cells, attributes and keys that the
bytecode names. Where an object is used whole, it follows every item, and every attribute that any of that code names.
Each value at the end of a path is checked at every call, by generated code. An array there is a hidden argument instead:
the function is traced as a copy that reaches a proxy by the same path."""

from __future__ import annotations

import copy
import functools
import operator
import sys
from collections.abc import Callable, Iterable
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from rocroller.frontend import bytecode, trees, values
from rocroller.frontend.bytecode import WHOLE, Key, Paths
from rocroller.frontend.python_values import MISSING, PLAIN, is_installed, is_same
from rocroller.frontend.state import current
from rocroller.frontend.tensor import Tensor

_DEEPEST = 12  # steps along one path; an object that answers to any attribute has no end
_MOST_ITEMS = 16  # of a container of plain values that are checked one by one
_EVERYTHING: Paths = {WHOLE: {}}


class _Check(NamedTuple):
    source: str  # an expression for the value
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
            result = self._object(function, True, 0), self._constant_arguments(arguments)
            if self._names_searched in (None, len(self._names)):
                return result

    def _constant_arguments(self, tree: Any) -> Any:
        return trees.map_leaves(lambda x: x if isinstance(x, (Tensor, *PLAIN)) else self._object(x, True, 0), tree)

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

    # The walk. Each method gives the value, or a copy that holds proxies where `can_replace` allows one.

    def _follow(self, value: Any, source: str, label: str, paths: Paths, can_replace: bool, depth: int) -> Any:
        if values.is_array(value):
            return self._array(value, source, label, can_replace)
        if isinstance(value, PLAIN) or depth > _DEEPEST or (isinstance(value, ModuleType) and is_installed(value)):
            self._check(source, value)
            return value
        if isinstance(value, (list, tuple, dict, set, frozenset)) and not (
            paths.keys() & getattr(value, "_fields", ())
        ):
            if bytecode.only_grows(paths):
                return value
            if is_installed(type(value)) or not all(type(step) is str for step in paths):
                return self._container(value, source, label, paths, can_replace, depth)
        if WHOLE in paths or not all(self._is_plain_attribute(value, step) for step in paths):
            self._check(source, value, "{value} is {expected} or is_same({value}, {expected})")
            whole = self._object(value, can_replace, depth)
            paths = {step: rest for step, rest in paths.items() if step is not WHOLE and is_installed(type(value))}
            self._attributes(value, source, label, paths, False, depth) if whole is value else None
            return whole
        return self._attributes(value, source, label, paths, can_replace, depth)

    def _array(self, array: Any, source: str, label: str, can_replace: bool) -> Any:
        if source not in self._proxies and can_replace and self._is_tracing:
            trace = current()
            try:
                buffer = trace.capture(
                    eval(compile(f"lambda: {source}", "<rocroller capture>", "eval"), self._namespace), label
                )
            except (TypeError, ValueError):  # of a type that no kernel can read, but that Python may
                buffer = None
            self._proxies[source] = buffer and values.from_buffer(buffer, trace)
        if can_replace and (proxy := self._proxies.get(source)) is not None:
            return proxy
        self._check(source, _fingerprint(array), "fingerprint({value}) == {expected}")
        return array

    def _container(self, items: Any, source: str, label: str, paths: Paths, can_replace: bool, depth: int) -> Any:
        is_dict = isinstance(items, dict)
        if all(isinstance(step, Key) for step in paths):
            wanted = {step.value: rest for step, rest in paths.items()}
        else:
            listed = list(items)
            self._check(source, type(items), "type({value}) is {expected}")
            is_long = len(listed) > _MOST_ITEMS and all(isinstance(item, PLAIN) for item in listed)
            if is_long or not isinstance(items, (list, tuple)):
                self._check(source, listed, "same_items({value}, {expected})")
                wanted = dict.fromkeys(listed if is_dict else (), _EVERYTHING)
            else:
                self._check(f"len({source})", len(items))
                wanted = dict.fromkeys(range(len(items)), _EVERYTHING)
            if not is_installed(type(items)):
                self._object(items, False, depth)
        changes = {}
        for key, rest in wanted.items():
            if not (key in items if is_dict else isinstance(key, int) and -len(items) <= key < len(items)):
                self._check(
                    f"({self._constant(key)} in {source})" if is_dict else f"len({source})", not is_dict and len(items)
                )
                continue
            item = items[key]
            new = self._follow(
                item, f"{source}[{self._constant(key)}]", f"{label}[{key!r}]", rest, can_replace, depth + 1
            )
            if new is not item:
                changes[key] = new
        if not changes:
            return items
        result = list(items) if isinstance(items, tuple) else copy.copy(items)
        for key, new in changes.items():
            result[key] = new
        return getattr(items, "_make", tuple)(result) if isinstance(items, tuple) else result

    def _is_plain_attribute(self, holder: Any, step: Any) -> bool:
        """Whether reading it runs none of the user's code, and gives nothing that holds on to its holder."""
        if not isinstance(step, str) or isinstance(holder, type):
            return False
        found = _class_attribute(type(holder), step)
        if found is MISSING:
            return step in getattr(holder, "__dict__", ())
        return isinstance(found, MemberDescriptorType) or not hasattr(found, "__get__") or isinstance(holder, tuple)

    def _attributes(self, holder: Any, source: str, label: str, paths: Paths, can_replace: bool, depth: int) -> Any:
        changes = {}
        for name, rest in paths.items():
            if isinstance(name, Key):
                fetch, read = f"{source}[{self._constant(name.value)}]", lambda: holder[name.value]  # noqa: B023
            else:
                fetch, read = f"getattr({source}, {name!r}, MISSING)", lambda: getattr(holder, name, MISSING)  # noqa: B023
            try:
                item = read()
            except Exception:  # the function will meet this itself, if it gets there
                continue
            if getattr(item, "__self__", None) is not holder:
                new = self._follow(item, fetch, f"{label}.{name}".lstrip("."), rest, can_replace, depth + 1)
                changes |= {} if new is item else {name: new}
        return _with_attributes(holder, changes) if changes else holder

    def _object(self, value: Any, can_replace: bool, depth: int) -> Any:
        """Anything that is used whole, and whose identity is settled."""
        key = id(value), can_replace
        if key not in self._seen:
            self._seen[key] = value
            self._constant(value)  # so that its id stays its own
            self._seen[key] = self._inside(value, can_replace, depth)
        return self._seen[key]

    def _inside(self, value: Any, can_replace: bool, depth: int) -> Any:
        source = self._constant(value)
        if isinstance(value, FunctionType):
            return self._function(value, can_replace)
        if isinstance(value, MethodType):
            parts = [self._object(part, can_replace, depth) for part in (value.__func__, value.__self__)]
            return value if parts[0] is value.__func__ and parts[1] is value.__self__ else MethodType(*parts)
        if isinstance(value, functools.partial):
            old = value.func, value.args, value.keywords
            function, args, keywords = new = [
                self._follow(part, self._constant(part), "", _EVERYTHING, can_replace, depth + 1) for part in old
            ]
            return value if all(map(operator.is_, old, new)) else functools.partial(function, *args, **keywords)
        if isinstance(value, (property, staticmethod, classmethod, functools.cached_property)):
            self._object(getattr(value, "fget", None) or getattr(value, "func", None) or value.__func__, False, depth)  # type: ignore[union-attr]
            return value
        if isinstance(value, (type, ModuleType)) and is_installed(value):
            return value
        own = getattr(value, "__dict__", {})
        if "__wrapped__" in own and is_installed(type(value)):
            is_kernel = own.get("function") is own["__wrapped__"]  # inside a trace, a kernel is just its function
            inner = self._object(own["__wrapped__"], can_replace and is_kernel, depth)
            return value if inner is own["__wrapped__"] else inner
        self._names_searched = self._names_searched or len(self._names)
        self._may_be_incomplete = True
        for kind in (value if isinstance(value, type) else type(value)).__mro__:
            for name, member in () if is_installed(kind) else vars(kind).items():
                if hasattr(member, "__get__") and (name in self._names or name.startswith("__")):
                    self._check(f"{self._constant(kind)}.__dict__[{name!r}]", member, "{value} is {expected}")
                    self._object(member, False, depth + 1)
        answers_any = not isinstance(value, type) and hasattr(type(value), "__getattr__")
        names = [
            name
            for name in sorted(self._names)
            if (
                self._is_data_of_class(value, name)
                if isinstance(value, type)
                else self._is_plain_attribute(value, name)
            )
            or (answers_any and _class_attribute(type(value), name) is MISSING and _answers(value, name))
        ]
        can_replace &= not isinstance(value, type)
        return self._attributes(value, source, "", dict.fromkeys(names, _EVERYTHING), can_replace, depth)

    def _is_data_of_class(self, kind: type, name: str) -> bool:
        found = _class_attribute(kind, name)
        return found is not MISSING and not hasattr(found, "__get__")

    def _function(self, function: FunctionType, can_replace: bool) -> Any:
        code, source = function.__code__, self._constant(function)
        if code.co_filename != self._home and is_installed(function):
            if wrapped := getattr(function, "__wrapped__", None):
                self._object(wrapped, False, 0)
            return function
        reads, scope = bytecode.reads_of(code), function.__globals__
        self._names |= reads.names
        self._check(f"{source}.__code__", code, "{value} is {expected}")
        new_globals, cells = {}, dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for name, paths in reads.globals.items():
            old = scope.get(name, MISSING)
            fetch = f"{self._constant(scope)}{f'.get({name!r}, MISSING)' if old is MISSING else f'[{name!r}]'}"
            if (new := self._follow(old, fetch, name, paths, can_replace, 0)) is not old:
                new_globals[name] = new
        new_cells = {}
        for name, paths in reads.cells.items():
            old, cell = _contents(cells[name]), self._constant(cells[name])
            fetch = f"contents({cell})" if old is MISSING else f"{cell}.cell_contents"
            if (new := self._follow(old, fetch, name, paths, can_replace, 0)) is not old:
                new_cells[name] = CellType(new)
        for name in reads.modules:
            self._may_be_incomplete = True
            if name in sys.modules:
                self._object(sys.modules[name], False, 0)
        defaults = {name: old for name in ("__defaults__", "__kwdefaults__") if (old := getattr(function, name))}
        new_defaults = {
            name: self._follow(old, f"{source}.{name}", "default", _EVERYTHING, can_replace, 0)
            for name, old in defaults.items()
        }
        if not new_globals and not new_cells and all(map(operator.is_, defaults.values(), new_defaults.values())):
            return function
        result = FunctionType(
            code, scope | new_globals if new_globals else scope, closure=tuple((cells | new_cells).values())
        )
        for name, value in (new_defaults | vars(function)).items():
            setattr(result, name, value)
        return result


def _answers(holder: Any, name: str) -> bool:
    try:
        return hasattr(holder, name)
    except Exception:  # as from a dict that serves its items as attributes
        return False


def _with_attributes(holder: Any, changes: dict[str, Any]) -> Any:
    if isinstance(holder, tuple):
        return holder._replace(**changes)  # type: ignore[attr-defined]
    if isinstance(holder, ModuleType):
        result: Any = ModuleType(holder.__name__)
        vars(result).update(vars(holder))
    else:
        result = copy.copy(holder)
    for name, value in changes.items():
        object.__setattr__(result, name, value)
    return result
