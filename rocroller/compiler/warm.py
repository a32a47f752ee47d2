"""Warm calls: generated Python that repeats a call on a GPU's arrays in a few microseconds.

A front function reads arguments of one form, and makes a key of all but their addresses and numbers. The key finds
functions in which everything that follows from it is already computed; see `warm_source`. Arrays like those of the last
call need no key. Whatever is declined goes to the general path, which alone raises errors about arguments, and which
teaches us each call that it completes."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from rocroller import frontend
from rocroller.compiler.arguments import NUMBER_TYPES, Arguments, constant_key
from rocroller.compiler.lowering import Lowering
from rocroller.compiler.traces import Trace
from rocroller.compiler.warm_source import DECLINED, Prepare, Source, Specialisation, indented, layout_source
from rocroller.frontend import trees
from rocroller.ir.facts import Guard
from rocroller.runtime import devices
from rocroller.runtime.call import Call
from rocroller.runtime.frameworks import WarmSource, framework_of
from rocroller.runtime.gpu import Gpu

_MOST_KEYS, _MOST_SPECIALISATIONS, _MOST_FORMS = 1024, 256, 16  # of one kernel


class _Reader(Source):
    """The source that takes apart arguments of the same form as an example's."""

    def __init__(self, framework: WarmSource, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__(framework.names)
        self.names.update(selection=devices.selection.get, is_tracing=frontend.is_tracing, constant_key=constant_key)
        self._framework = framework
        self.types: list[type] = []
        self.leaves: list[str] = []
        self.arrays: list[str] = []
        # The example's values, by their source: what tells its arrays apart, and all else that the key holds.
        self.kinds: dict[str, Hashable] = {}
        self.modes = {source: eval(source, self.names) for source in ("selection()", "is_tracing()", *framework.modes)}
        self.places = self._unpack(args, "args"), self._unpack(kwargs, "kwargs")

    def _decline_if(self, condition: str) -> None:
        self.lines.append(f"if {condition}: return otherwise(args, kwargs)")

    def _note(self, notes: dict[str, Hashable], source: str, local: str, value: Any) -> None:
        notes[source] = eval(source, self.names, {local: value})

    def _unpack(self, tree: Any, local: str) -> Any:
        branches = trees.branches_of(tree) or []
        children = [f"{local}_{place}" for place in range(len(branches))]
        self._decline_if(f"len({local}) != {len(branches)}" if branches else local)
        if branches:
            self.lines.append(f"{', '.join(children)}, = {local}{'.values()' * isinstance(tree, trees.DICTS)}")
        if branches and isinstance(tree, trees.DICTS):
            only_text = all(type(key) is str for key in tree)
            keys = f"tuple({local})" if only_text else f"tuple(map(constant_key, {local}))"
            self._note(self.modes, keys, local, tree)
        return trees.like(tree, [self._read(value, name) for (_, value), name in zip(branches, children, strict=True)])

    def _read(self, value: Any, local: str) -> Any:
        """The same tree, with each array's or number's place among the leaves, and None for each constant."""
        self.types.append(type(value))
        self._decline_if(f"type({local}) is not {self.constant(type(value))}")
        if trees.branches_of(value) is not None:
            return self._unpack(value, local)
        if framework_of(value):
            self.arrays.append(local)
            for source in self._framework.kind:
                self._note(self.kinds, source.format(x=local), local, value)
        elif type(value) not in NUMBER_TYPES:
            if value is not None:
                self._note(self.modes, local if type(value) is str else f"constant_key({local})", local, value)
            return None
        self.leaves.append(local)
        return len(self.leaves) - 1

    def body(self) -> list[str]:
        framework, arrays = self._framework, ", ".join(self.arrays)
        key = [*(layout_source(framework, array) for array in self.arrays), *self.kinds, "modes"]
        unfit = [framework.unfit.format(x=array) for array in self.arrays if framework.unfit]
        unfit += [framework.watched] if framework.watched else []
        look_up = [
            "try:",
            f"    key = {', '.join(key)},",
            f"    found = NOTHING if {' or '.join(unfit) or False} else memo[key]",
            "except KeyError:",
            f"    found = form.prepare(key, {arrays})",
            "except RuntimeError:",  # a tensor that has no sizes or strides
            "    found = NOTHING",
            "_, _, runs = form.recent = found",
        ]
        if framework.recogniser and self.arrays:
            is_new = f"modes != recent_modes or not recognises({arrays})"
            look_up = ["recent_modes, recognises, runs = form.recent", f"if {is_new}:", *indented(look_up)]
        return [
            *self.lines,
            f"modes = {', '.join(self.modes)},",
            *look_up,
            "for run in runs:",
            f"    result = run({', '.join(self.leaves)})",
            "    if result is not DECLINED: return result",
            "return general(args, kwargs)",
        ]


# A key's modes, the test for arrays that have that key, and the functions that may serve them.
type _Found = tuple[Hashable, Callable[..., bool] | None, Sequence[Callable[..., Any]]]
_NOTHING: _Found = None, None, ()


class _Form:
    """The specialisations for one form of arguments, and what each key has found among them."""

    def __init__(self, framework: WarmSource) -> None:
        self._recogniser = framework.recogniser
        self.specialisations: dict[Hashable, Prepare] = {}
        self.memo: dict[Hashable, _Found] = {}
        self.recent = _NOTHING

    def prepare(self, key: tuple[Any, ...], *arrays: Any) -> _Found:
        if len(self.memo) >= _MOST_KEYS:
            self.memo.clear()
        candidates = reversed(list(self.specialisations.values()))
        runs = [run for prepare in candidates if (run := prepare(key))]
        found = self.memo[key] = (key[-1], self._recogniser and self._recogniser(*arrays), runs) if runs else _NOTHING
        return found

    def start_afresh(self) -> None:
        self.memo.clear()
        self.recent = _NOTHING


class WarmCalls:
    """Call `entry` in place of the general path. It takes a tuple and a dict, which are slow to spread again."""

    def __init__(self, general: Callable[[tuple[Any, ...], dict[str, Any]], Any]) -> None:
        self.entry = self._general = general
        self._forms: dict[Hashable, _Form] = {}
        self._lock = threading.Lock()

    def forget(self) -> None:
        for form in self._forms.values():
            form.specialisations.clear()
            form.start_afresh()
        self.entry, self._forms = self._general, {}

    def learn(
        self,
        arguments: Arguments,
        trace: Trace,
        code: Lowering,
        call: Call,
        guards: Sequence[Guard],
        unchanged: Callable[[], bool] | None,
    ) -> None:
        """Make calls like this completed one warm, while the guards hold and `unchanged` says so."""
        gpu, operands = call.device, call.operands.values()
        if not isinstance(gpu, Gpu) or any(o.framework is not call.framework or not o.view.gpu for o in operands):
            return
        if not (framework := call.framework.warm_source(gpu)):
            return
        reader = _Reader(framework, *arguments.as_passed)
        args, kwargs = reader.places
        grid, args = (args[0], args[1:]) if arguments.grid else ((), args)
        places = [p for p in trees.leaves_of((arguments.parameters.normalised(args, kwargs), grid)) if p is not None]
        symbols = [symbol for _, symbol in sorted(zip(places, trace.symbols, strict=True), key=lambda pair: pair[0])]
        kinds = *reader.kinds.values(), tuple(reader.modes.values())
        captured = [call.operands[buffer] for buffer, _ in trace.captures]
        identity = code, kinds, *[(type(operand.array), operand.view[1:-1]) for operand in captured]
        with self._lock:
            form = self._form(reader, framework)
            if identity not in form.specialisations:
                if len(form.specialisations) >= _MOST_SPECIALISATIONS:
                    form.specialisations.clear()
                source = Specialisation(trace, code.executable, call, gpu, framework, symbols)
                form.specialisations[identity] = source.compile(kinds, guards, unchanged)
            form.start_afresh()

    def _form(self, reader: _Reader, framework: WarmSource) -> _Form:
        body = reader.body()
        identity = *body, *reader.types
        if identity not in self._forms:
            if len(self._forms) >= _MOST_FORMS:
                self.forget()
            form = self._forms[identity] = _Form(framework)
            reader.names.update(form=form, memo=form.memo, otherwise=self.entry, general=self._general)
            reader.names.update(DECLINED=DECLINED, NOTHING=_NOTHING)
            self.entry = reader.function("front(args, kwargs)", body)
            _in_use.add(self)
        return self._forms[identity]


_in_use: weakref.WeakSet[WarmCalls] = weakref.WeakSet()


def _after_fork() -> None:
    """The general path explains why a child cannot use its parent's GPU."""
    for calls in _in_use:
        calls.forget()


os.register_at_fork(after_in_child=_after_fork)
