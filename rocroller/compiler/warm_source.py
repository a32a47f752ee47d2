"""The source of a warm call, for one lowering.

    def prepare(key):           # once for each set of sizes and strides
        check the guards that need nothing else, and compute all that follows from them
        def run(x, alpha):      # at each call
            check the guards on addresses and numbers; allocate; pack; launch
        return run

`prepare` gives None, and `run` gives DECLINED before it has changed anything, where the call is not theirs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rocroller.compiler.traces import Trace
from rocroller.frontend import trees
from rocroller.ir import host_functions
from rocroller.ir.errors import CompilerBug
from rocroller.ir.expr import Call as HostCall
from rocroller.ir.expr import (
    Expr,
    Index,
    Polynomial,
    SourceWriter,
    Var,
    at_most,
    free_variables,
    partition,
    spell_call,
    terms_of,
    zero,
)
from rocroller.ir.facts import Guard
from rocroller.ir.limits import MOST_HOST_TRIPS
from rocroller.ir.nodes import Buffer, Role
from rocroller.ir.plan import Launch, Repeat, Scalar, Step, TensorMap
from rocroller.runtime import reports
from rocroller.runtime.call import REPORTING, Call, values_of
from rocroller.runtime.executable import Executable
from rocroller.runtime.frameworks import WarmSource
from rocroller.runtime.gpu import Gpu
from rocroller.runtime.launcher import PACKING_ERRORS
from rocroller.runtime.views import View

type Prepare = Callable[[tuple[Any, ...]], Callable[..., Any] | None]

DECLINED = object()
_ALIGNMENTS = 2, 4, 8, 16
_COMPARISONS = {"negative": "<", "zero": "=="}


def indented(lines: Iterable[str]) -> list[str]:
    return ["    " + line for line in lines]


def _tuple(items: Iterable[Any]) -> str:
    return "(" + "".join(f"{item}, " for item in items) + ")"


def layout_source(framework: WarmSource, array: str) -> str:
    return f"{framework.shape}, {framework.strides}".format(x=array)


class Source:
    """Lines of Python, and the globals that they use."""

    def __init__(self, names: Mapping[str, Any]) -> None:
        self.names = dict(names)
        self.lines: list[str] = []

    def constant(self, value: Any) -> str:
        name = f"constant{len(self.names)}"
        self.names[name] = value
        return name

    def function(self, header: str, body: Iterable[str]) -> Any:
        exec(compile("\n".join([f"def {header}:", *indented(body)]), "<rocroller warm call>", "exec"), self.names)
        return self.names[header.partition("(")[0]]


class _HoistingWriter(SourceWriter):
    """Leaves to another writer all that depends on the `fixed` variables alone."""

    def __init__(self, prefix: str, outer: SourceWriter, fixed: frozenset[Var]) -> None:
        super().__init__(prefix)
        self._outer, self._fixed = outer, fixed

    def name(self, x: Any) -> str:
        if not isinstance(x, (Expr, int, float, np.generic)):  # it may come from a file, and is about to be source
            raise CompilerBug(f"A {type(x).__name__} stands where a number should.")
        if not isinstance(x, Expr) or x.free <= self._fixed:
            return self._outer.name(x)
        if type(x) is Polynomial:
            fixed, moving = partition(x, lambda monomial: free_variables(monomial) <= self._fixed)
            if isinstance(fixed, Expr) and type(fixed) is not Var:
                x = moving + Var(self._outer.name(fixed))
        return super().name(x)

    def test(self, x: Expr) -> str:
        """A condition as one expression, in which a difference from zero is a comparison of its two sides."""
        if type(x) is not HostCall or x.free <= self._fixed:
            return self.name(x)
        if x.function in ("not", "and"):
            return spell_call(x.function, [self.test(arg) for arg in x.args])
        if x.function not in _COMPARISONS:
            return self.name(x)
        terms = terms_of(x.args[0])
        left, right = partition(x.args[0], lambda atoms: terms[atoms] > 0 and not free_variables(atoms) <= self._fixed)
        return f"({self.name(left)} {_COMPARISONS[x.function]} {self.name(-right)})"


class Specialisation(Source):
    """`symbols` stand for the arguments of `run`, in order. `lines` are those that follow the last check."""

    def __init__(
        self,
        trace: Trace,
        executable: Executable,
        call: Call,
        gpu: Gpu,
        framework: WarmSource,
        symbols: Sequence[Buffer | Var],
    ) -> None:
        super().__init__(host_functions.NAMESPACE | framework.names)
        self.names.update(DECLINED=DECLINED, PACKING_ERRORS=PACKING_ERRORS, View=View)
        self.names.update(pages=reports.pages, undelivered=reports.undelivered, deliver=reports.deliver)
        self._trace, self._executable, self._call, self._gpu = trace, executable, call, gpu
        self._framework, self._symbols, self._loaded = framework, symbols, gpu.load(executable)
        self._fixed = free_variables(each for buffer in call.operands for each in (*buffer.shape, *buffer.strides))
        self._once = SourceWriter("once")
        self._each = _HoistingWriter("each", self._once, self._fixed)
        self._loops = 0

    def compile(
        self, kinds: tuple[Hashable, ...], guards: Sequence[Guard], unchanged: Callable[[], bool] | None
    ) -> Prepare:
        self._read_key(kinds)
        if unchanged:
            self._each.lines.append(f"if not {self.constant(unchanged)}(): return DECLINED")
        self._read_arrays()
        for condition in self._require_alignment([guard.condition for guard in guards]):
            self._require(condition)
        self._require_distinct_elements()
        self.lines += ["if pages or undelivered: deliver()", f"stream = {self._framework.stream}"]
        self._allocate()
        for buffer in self._executable.device_only:
            self.lines.append(f"if {self.constant(self._gpu.is_fine_grained)}({_address(buffer)}): return DECLINED")
        self.lines += self._steps(self._executable.steps, self._each)
        if self._trace.written and self._framework.wrote:
            self.lines.append(self._framework.wrote.format(x=_tuple(map(_array, self._trace.written))))
        self.lines.append(f"return {self._returned(self._trace.result)}")

        parameters = [_array(symbol) if isinstance(symbol, Buffer) else symbol.key for symbol in self._symbols]
        run = [*_declining(self._each.lines, "DECLINED"), *self.lines]
        body = [*_declining(self._once.lines, "None"), f"def run({', '.join(parameters)}):", *indented(run)]
        prepare: Prepare = self.function("prepare(key)", [*body, "return run"])
        return prepare

    def _spelled(self, numbers: Iterable[Any]) -> str:
        return _tuple(map(self._each.name, numbers))

    # Checks

    def _read_key(self, kinds: tuple[Hashable, ...]) -> None:
        """The key holds each array's sizes and strides, then the kinds. A wrong rank fails to unpack."""
        buffers = [symbol for symbol in self._symbols if isinstance(symbol, Buffer)]
        layouts = [self._spelled(part) for buffer in buffers for part in (buffer.shape, buffer.strides)]
        self._once.lines.append(f"if key[{len(layouts)}:] != {self.constant(kinds)}: return None")
        self._once.lines.append(f"{_tuple(layouts)} = key[:{len(layouts)}]")

    def _read_arrays(self) -> None:
        """A captured array is not in the key, so it must be just as it was."""
        framework, lines = self._framework, self._each.lines
        for buffer, fetch in self._trace.captures:
            operand, array = self._call.operands[buffer], _array(buffer)
            self.names.update(values_of(buffer, operand.view))
            layout = _tuple([layout_source(framework, array), *framework.kind]).format(x=array)
            changes = [f"type({array}) is not {self.constant(type(operand.array))}"]
            changes.append(f"{layout} != {self.constant(eval(layout, self.names, {array: operand.array}))}")
            changes += [framework.unfit.format(x=array)] if framework.unfit else []
            lines += [f"{array} = {self.constant(fetch)}()", f"if {' or '.join(changes)}: return DECLINED"]
        for buffer in self._call.operands:
            lines.append(f"{_address(buffer)} = {framework.address.format(x=_array(buffer))}")

    def _require(self, condition: Index) -> None:
        if not isinstance(condition, Expr):
            return
        writer, refusal = (self._once, "None") if condition.free <= self._fixed else (self._each, "DECLINED")
        test = self._each.test(condition)
        writer.lines.append(f"if not {test}: return {refusal}")

    def _require_alignment(self, conditions: Sequence[Index]) -> list[Index]:
        """One test for all the arrays of an alignment, which is at least an element's. Gives the other conditions."""
        rest, by_size = dict.fromkeys(conditions, True), defaultdict(list)
        for buffer in self._call.operands:
            assert buffer.address is not None
            asked = [size for size in _ALIGNMENTS if rest.pop(zero(buffer.address % size), False)]
            by_size[max([*asked, buffer.dtype.itemsize])].append(_address(buffer))
        tests = [f"({' | '.join(addresses)}) & {size - 1}" for size, addresses in by_size.items() if size > 1]
        self._each.lines += [f"if {test}: return DECLINED" for test in tests]
        return list(rest)

    def _require_distinct_elements(self) -> None:
        """As the general path does of what is written. No guard covers it."""
        for buffer in self._trace.written:
            layout = f"{self._spelled(buffer.shape)}, {self._spelled(buffer.strides)}"
            view = f"View(0, {layout}, {self.constant(buffer.dtype)})"
            self._once.lines.append(f"if {view}.overlaps_itself(): return None")

    # Actions

    def _allocate(self) -> None:
        for buffer in self._executable.allocated:
            if buffer.role in REPORTING:
                self.names[_address(buffer)] = self._loaded.status if buffer.role is Role.STATUS else self._loaded.log
                continue
            for size in buffer.shape:
                self._require(at_most(0, size))
            layout = {"shape": self._spelled(buffer.shape), "strides": self._spelled(buffer.strides)}
            dtype = self.constant(self._call.framework.own_dtype(buffer.dtype))
            self.lines.append(f"{_array(buffer)} = {self._framework.empty.format(**layout, dtype=dtype)}")
            self.lines.append(f"{_address(buffer)} = {self._framework.address.format(x=_array(buffer))}")

    def _steps(self, steps: Sequence[Step], writer: _HoistingWriter) -> list[str]:
        lines = []
        for step in steps:
            if isinstance(step, Repeat):
                self._loops += 1
                if writer is self._each:
                    self._require(at_most(step.stop, MOST_HOST_TRIPS * step.step))
                inner = _HoistingWriter(f"loop{self._loops}_", self._once, self._fixed)
                body = self._steps(step.steps, inner)
                variable, stop, stride = map(writer.name, (step.variable, step.stop, step.step))
                lines.append(f"for {variable} in range(0, {stop}, {stride}):")
                lines += indented([*inner.lines, *body] or ["pass"])
            else:
                if writer is self._each:
                    self._require(at_most(step.workgroups, self._executable.most_workgroups(step)))
                lines += self._launch(step, writer)
        return lines

    def _launch(self, launch: Launch, writer: _HoistingWriter) -> list[str]:
        """`Launcher.launch` without its precautions. On any trouble it does the job itself, or raises."""
        launcher, workgroups = self._loaded.launchers[launch.kernel], writer.name(launch.workgroups)
        arguments = ", ".join(self._argument(slot, writer) for slot in launch.arguments)
        attempt = launcher.source(self.constant, workgroups, arguments)
        return [
            f"if {workgroups} > 0:",
            "    try:",
            *indented(indented(attempt)),
            "    except PACKING_ERRORS:",
            "        failed = True",
            f"    if failed: {self.constant(launcher.launch)}({workgroups}, stream, {arguments})",
        ]

    def _argument(self, slot: TensorMap | Buffer | Scalar, writer: _HoistingWriter) -> str:
        if not isinstance(slot, TensorMap):
            return writer.name(slot.value) if isinstance(slot, Scalar) else _address(slot)
        address = f"{_address(slot.buffer)} + {writer.name(slot.offset)}"
        layout = ", ".join(_tuple(map(writer.name, part)) for part in (slot.extents, slot.strides, slot.box))
        return f"{self.constant(self._gpu.tensor_map)}({slot.buffer.dtype.itemsize}, {address}, {layout})"

    def _returned(self, tree: Any) -> str:
        if (branches := trees.branches_of(tree)) is not None:
            children = _tuple(self._returned(child) for _, child in branches)
            return (
                children if type(tree) is tuple else f"{self.constant(trees.like)}({self.constant(tree)}, {children})"
            )
        if isinstance(tree, Buffer):
            return _array(tree)
        return self._each.name(tree) if isinstance(tree, Expr) else self.constant(tree)


def _array(buffer: Buffer) -> str:
    return f"{buffer.name}_array"


def _address(buffer: Buffer) -> str:
    return f"{buffer.name}_address"


def _declining(lines: Sequence[str], refusal: str) -> list[str]:
    """The general path will raise the same exception, or a clearer one, if the call deserves it."""
    return ["try:", *indented(lines or ["pass"]), "except Exception:", f"    return {refusal}"]
