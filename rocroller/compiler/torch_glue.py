"""Kernels in PyTorch's graphs: autograd's, and those that `torch.compile` and `torch.export` trace on fake tensors.

torch is looked up and never imported: whoever passes a tensor has imported it."""

from __future__ import annotations

import functools
import itertools
import re
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from rocroller.compiler import cache
from rocroller.compiler.arguments import NUMBER_TYPES, Arguments, Grid, spec
from rocroller.compiler.traces import Bound, Trace
from rocroller.frontend import trees
from rocroller.ir.errors import GuardError, TraceError, describe
from rocroller.ir.expr import evaluate, free_variables
from rocroller.ir.nodes import Buffer, Role
from rocroller.runtime.frameworks import framework_of, is_torch_recording, refuse_gradient

if TYPE_CHECKING:
    from rocroller.compiler.kernel import Kernel

_SCHEMA_TYPES = {"bool": "bool", "SymBool": "bool", "int": "SymInt", "SymInt": "SymInt"}
_SCHEMA_TYPES |= {"float": "float", "SymFloat": "float"}
_operators: dict[tuple[Trace, str], Any] = {}
_operator_numbers = itertools.count()


class TorchCall:
    """A kernel's call, of which `leaves` are the tensors, numbers and constants."""

    def __init__(self, kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Grid | None) -> None:
        self.kernel, self.torch = kernel, sys.modules["torch"]
        tree = (*kernel._parameters.normalised(args, kwargs), grid)
        self.leaves, self._form = trees.leaves_of(tree), trees.map_leaves(lambda leaf: None, tree)
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, self.torch.Tensor)]

    def detour(self) -> Callable[[], Any] | None:
        """What makes the call, if torch must know of it."""
        if self.kernel.backward and self.torch.is_grad_enabled() and any(x.requires_grad for x in self.tensors):
            return self._with_gradients
        is_recorded = self.tensors and is_torch_recording()
        is_fake = any(map(self.torch._subclasses.fake_tensor.is_fake, self.tensors))
        return self._as_operator if is_recorded or is_fake else None

    def _bound(self) -> Bound:
        """The trace, from an example of each symbolic size and number."""

        def example(leaf: Any) -> Any:
            if isinstance(leaf, self.torch.Tensor):
                return spec([example(size) for size in leaf.shape], leaf.dtype)
            if type(leaf).__name__ not in _SCHEMA_TYPES or not hasattr(leaf, "node"):
                return leaf
            if leaf.node.hint is None:
                raise TraceError.at(f"Kernel {self.kernel.__name__} is given a size that depends on a tensor's data.")
            return leaf.node.hint

        args, kwargs, grid = _filled(self._form, map(example, self.leaves))
        return self.kernel._traces.find(Arguments(self.kernel._parameters, args, kwargs, grid))

    def _with_gradients(self) -> Any:
        trace, operands, _ = self._bound()
        for buffer in trace.written:
            cause = f"Kernel {self.kernel.__name__} writes to {buffer.label}, which autograd cannot follow."
            raise ValueError(describe(cause, fix="return a new tensor"))
        for buffer, _ in trace.captures:
            operands[buffer].framework.admit(operands[buffer].array, operands[buffer].label)
        step = _Step(self.kernel, self._form, self.leaves, self.torch)
        made = _autograd_function(self.torch).apply(step, *self.tensors)
        return step.result_with(made)

    def _as_operator(self) -> Any:
        trace, operands, values = self._bound()
        for buffer, _ in trace.captures:
            if buffer in trace.written or isinstance(operands[buffer].array, self.torch.Tensor):
                cause = f"Kernel {self.kernel.__name__} captures {buffer.label}, which torch's graph would not know of."
                raise TraceError.at(cause, fix="pass it as an argument")
        operator = _Operator(self.kernel, trace, values, self._form, self.leaves, self.torch)
        inputs = [self.leaves[place] for place in operator.inputs]
        for symbol, value in zip(operator.inputs.values(), inputs, strict=True):
            if isinstance(symbol, Buffer):
                refuse_gradient(value, f"Argument {symbol.label}")
        symbolic = operator.values_for(inputs)
        for guard in trace.guards:
            bool(_evaluated(guard.condition, symbolic))  # which makes it one of torch's own
        key = trace, repr([leaf for place, leaf in enumerate(self.leaves) if place not in operator.inputs])
        if key not in _operators:
            _operators[key] = operator.define()
        made = _operators[key](*inputs)
        arrays = dict(zip(operator.results, [made] if len(operator.results) == 1 else made or (), strict=True))
        arrays.update(zip(operator.inputs.values(), inputs, strict=True))  # type: ignore[arg-type]
        return trees.map_leaves(lambda x: arrays[x] if isinstance(x, Buffer) else _evaluated(x, symbolic), trace.result)


def _filled(form: Any, leaves: Iterable[Any]) -> Any:
    remaining = iter(leaves)
    return trees.map_leaves(lambda _: next(remaining), form)


def _evaluated(x: Any, values: dict[str, Any]) -> Any:
    """Symbolic where torch's numbers allow that; else the graph is specialised on them."""
    try:
        return evaluate(x, values)
    except (TypeError, AttributeError):
        kinds = {"SymInt": int, "SymFloat": float, "SymBool": bool}
        needed = {variable.key: values[variable.key] for variable in free_variables([x])}
        return evaluate(x, {name: kinds.get(type(n).__name__, type(n))(n) for name, n in needed.items()})


class _Operator:
    """A trace as a custom operator. Its schema and its results' shapes come from the trace."""

    def __init__(
        self, kernel: Kernel, trace: Trace, values: dict[str, Any], form: Any, leaves: list[Any], torch: Any
    ) -> None:
        self._kernel, self._trace, self._values, self._form, self._torch = kernel, trace, values, form, torch
        kinds = ["Tensor" if isinstance(x, torch.Tensor) else _schema_type(x) for x in leaves]
        places = [n for n, x in enumerate(leaves) if kinds[n] or type(x) in NUMBER_TYPES or framework_of(x)]
        self.inputs = {place: symbol for place, symbol in zip(places, trace.symbols, strict=True) if kinds[place]}
        self._kinds = [kinds[place] for place in self.inputs]
        self._others = [None if kind else leaf for kind, leaf in zip(kinds, leaves, strict=True)]
        returned = trees.leaves_of(trace.result)
        self.results = {x: n for n, x in enumerate(returned) if isinstance(x, Buffer) and x.role is Role.RESULT}

    def values_for(self, inputs: Iterable[Any]) -> dict[str, Any]:
        values = dict(self._values)
        for symbol, value in zip(self.inputs.values(), inputs, strict=True):
            pairs = zip(symbol.shape, value.shape, strict=True) if isinstance(symbol, Buffer) else [(symbol, value)]
            values.update((repr(variable), number) for variable, number in pairs)
        return values

    def define(self) -> Any:
        trace = self._trace
        mutated = [f"x{n}" for n, symbol in enumerate(self.inputs.values()) if symbol in trace.written]
        parameters = [f"{kind}{f'(a{n}!)' * (f'x{n}' in mutated)} x{n}" for n, kind in enumerate(self._kinds)]
        schema = f"({', '.join(parameters)}) -> ({', '.join(['Tensor'] * len(self.results))})"
        # torch's own disk cache knows an operator by its name alone.
        digest = cache.key_of((trace.program, tuple(self.results), schema))[:16]
        name = (
            f"rocroller::kernel_{re.sub(r'[^0-9A-Za-z]', '_', trace.program.name)}_{digest}_{next(_operator_numbers)}"
        )
        operator = self._torch.library.custom_op(name, self._run, mutates_args=mutated, schema=schema)
        operator.register_fake(self._fake)
        if trace.program.prints or (trace.program.checks and not self.results and not mutated):
            operator.register_effect(self._torch.library.EffectType.ORDERED)
        return operator

    def _run(self, *inputs: Any) -> Any:
        given = dict(zip(self.inputs, inputs, strict=True))
        leaves = [given.get(place, other) for place, other in enumerate(self._others)]
        call, trace = _filled(self._form, leaves), self._trace
        if trace.captures or (trace.unchanged and not trace.unchanged()):
            self._require_same_outline(call, inputs)
        with self._torch.no_grad():
            returned = trees.leaves_of(self._kernel._dispatch(*call))
        return _packed([returned[place] for place in self.results.values()])

    def _require_same_outline(self, call: Any, inputs: Iterable[Any]) -> None:
        """torch does not guard what the function reads from Python, and the rest of its graph relies on the outline."""
        trace, _, values = self._kernel._traces.find(Arguments(self._kernel._parameters, *call))
        if _outline(trace, values) != _outline(self._trace, self.values_for(inputs)):
            changed = f"A global or closure cell of kernel {self._kernel.__name__} has changed"
            cause = f"{changed} what it returns or writes, since torch recorded its graph."
            raise GuardError.at(cause, fix="pass that value as an argument, or call `torch.compiler.reset()`")

    def _fake(self, *inputs: Any) -> Any:
        values, like = self.values_for(inputs), next(x for x in inputs if isinstance(x, self._torch.Tensor))
        shapes = {buffer: [_evaluated(size, values) for size in buffer.shape] for buffer in self.results}
        return _packed([like.new_empty(shapes[b], dtype=getattr(self._torch, b.dtype.name)) for b in self.results])


def _outline(trace: Trace, values: dict[str, Any]) -> Any:
    """All that a graph knows of a call. It is text, in which a NaN equals itself."""

    def known(leaf: Any) -> Any:
        if not isinstance(leaf, Buffer):
            return evaluate(leaf, values)
        return (leaf.dtype, [evaluate(size, values) for size in leaf.shape]) if leaf.role is Role.RESULT else leaf.name

    return repr(trees.map_leaves(known, trace.result)), {buffer.name for buffer in trace.written}


def _schema_type(number: Any) -> str | None:
    is_numpy = hasattr(number, "dtype")  # whose bool has the name of Python's
    return None if is_numpy else _SCHEMA_TYPES.get(type(number).__name__)


def _packed(results: list[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results) or None


class _Step:
    """A call as autograd remembers it. The tensors are autograd's to keep, so here they are holes."""

    def __init__(self, kernel: Kernel, form: Any, leaves: list[Any], torch: Any) -> None:
        self._kernel, self._torch = kernel, torch
        self._arguments, _ = self._hollowed(_filled(form, leaves))
        self._result: Any = None

    def _hollowed(self, tree: Any) -> tuple[Any, list[Any]]:
        tensors = [leaf for leaf in trees.leaves_of(tree) if isinstance(leaf, self._torch.Tensor)]
        return trees.map_leaves(lambda leaf: _Step if isinstance(leaf, self._torch.Tensor) else leaf, tree), tensors

    @staticmethod
    def _with(hollow: Any, tensors: Iterable[Any]) -> Any:
        remaining = iter(tensors)
        return trees.map_leaves(lambda leaf: next(remaining) if leaf is _Step else leaf, hollow)

    def result_with(self, tensors: Iterable[Any]) -> Any:
        return self._with(self._result, tensors)

    def forward(self, tensors: tuple[Any, ...]) -> tuple[Any, ...]:
        self._result, made = self._hollowed(self._kernel._dispatch(*self._with(self._arguments, tensors)))
        return tuple(made)

    def backward(self, gradients: tuple[Any, ...], saved: tuple[Any, ...], needed: tuple[bool, ...]) -> list[Any]:
        tensors, made = saved[: len(needed)], saved[len(needed) :]
        args, kwargs, _ = self._with(self._arguments, tensors)
        assert self._kernel.backward is not None
        given = self._kernel.backward(self.result_with(gradients), self.result_with(made), *args, **kwargs)
        found, floats = trees.leaves_of(given), [n for n, x in enumerate(tensors) if x.is_floating_point()]
        whose = f"The backward function of kernel {self._kernel.__name__}"
        if len(found) != len(floats):
            cause = f"{whose} gives {len(found)} gradients, for {len(floats)} floating-point tensors."
            raise ValueError(describe(cause, fix="return one for each, in the order of the arguments"))
        by_place = dict(zip(floats, found, strict=True))
        for number, place in enumerate(floats):
            if needed[place] and by_place[place] is None:
                raise ValueError(describe(f"{whose} gives None for gradient {number}, which is needed."))
        return [by_place.get(place) for place in range(len(tensors))]


@functools.cache
def _autograd_function(torch: Any) -> Any:
    def forward(context: Any, step: _Step, *tensors: Any) -> tuple[Any, ...]:
        context.step, made = step, step.forward(tensors)
        context.save_for_backward(*tensors, *made)
        return made

    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        return None, *context.step.backward(gradients, context.saved_tensors, context.needs_input_grad[1:])

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("RocrollerKernel", (torch.autograd.Function,), methods)
