"""`@rr.kernel`."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import sys
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from types import FunctionType, MethodType
from typing import Any, overload

from rocroller import frontend
from rocroller.compiler import targets
from rocroller.compiler.arguments import Arguments, Grid, Parameters, grid_of
from rocroller.compiler.compiled import Compiled
from rocroller.compiler.lowering import first_broken
from rocroller.compiler.reference import run_reference
from rocroller.compiler.saved import Contents
from rocroller.compiler.traces import TraceCache
from rocroller.compiler.warm import WarmCalls
from rocroller.ir.config import Config
from rocroller.ir.errors import TraceError, describe
from rocroller.runtime.call import Call, device_for

type Backward = Callable[..., Any]

BY_TICKET: weakref.WeakValueDictionary[str, Kernel] = weakref.WeakValueDictionary()  # torch's graphs can hold a string
_ticket_numbers = itertools.count()
_modules = sys.modules

# Told of each call that is not warm, just before it runs.
observer: ContextVar[Callable[[Compiled, Arguments], None] | None] = ContextVar("rocroller_observer", default=None)


def _configured(config: Config, options: dict[str, Any]) -> Config:
    known = [field.name for field in dataclasses.fields(Config)]
    for name in options.keys() - known:
        raise TypeError(describe(f"A kernel has no option {name!r}.", fix=f"use one of {', '.join(known)}"))
    return Config(**dataclasses.asdict(config) | options)


class Kernel:
    """A function that runs on a GPU. It is traced and compiled when a call first needs that."""

    tuning: Any = None  # what `rr.tune` tried, if it made this kernel

    def __init__(self, function: Callable[..., Any], config: Config, backward: Backward | None = None) -> None:
        if not callable(function):
            raise TypeError(describe(f"rr.kernel takes a function, and options by keyword, not {function!r}."))
        self.__name__ = "kernel"
        functools.update_wrapper(self, function, updated=())
        self.function, self.config, self.backward = function, config, backward
        self._parameters = Parameters.of(function)
        self._traces = TraceCache(function, self.__name__, config)
        self._plain, self._on_grid = WarmCalls(self._call), WarmCalls(self._call_on_grid)
        self._ticket = f"{self.__name__} {next(_ticket_numbers)}"
        BY_TICKET[self._ticket] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if "torch._dynamo" in _modules and _modules["torch"].compiler.is_dynamo_compiling():
            return self._in_torch_graph(args, kwargs, None)
        return self._plain.entry(args, kwargs)

    def __getitem__(self, grid: int | tuple[int, ...]) -> KernelOnGrid:
        """An explicit launch of this many programs, in up to three dimensions."""
        if type(grid) is int and grid >= 0:
            return KernelOnGrid(self, (grid,))
        if "torch._dynamo" in _modules and _modules["torch"].compiler.is_dynamo_compiling():  # sizes may be symbols
            return KernelOnGrid(self, tuple(grid) if isinstance(grid, (tuple, list)) else (grid,))
        return KernelOnGrid(self, grid_of(grid))

    __iter__ = None  # else Python would iterate by indexing, for ever

    def __set_name__(self, owner: type, name: str) -> None:
        setattr(owner, name, _Method(self))

    def __repr__(self) -> str:
        return f"<rocroller kernel {self.__name__}>"

    def configure(self, **options: Any) -> Kernel:
        """A new kernel with some options changed. They are the fields of `rr.Config`."""
        return Kernel(self.function, _configured(self.config, options), self.backward)

    def with_backward(self, backward: Backward) -> Kernel:
        """A new kernel that PyTorch's autograd can differentiate.

        `backward(gradient, result, *args, **kwargs)` gives a gradient for each floating-point tensor among the
        arguments, in order. `gradient` has the form of `result`."""
        if not callable(backward):
            raise TypeError(describe(f"with_backward takes a kernel or a function, not {backward!r}."))
        return Kernel(self.function, self.config, backward)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name where another process can import it; else by its function, which cloudpickle takes by value."""
        owner = _found_by_name(self.function)
        if owner is self and self.__module__ != "__main__":
            return str(self.function.__qualname__)
        is_hidden = isinstance(owner, Kernel) and owner.function is self.function
        function = owner._nameable if is_hidden else self.function
        return Kernel, (function, self.config, self.backward), self.tuning and {"tuning": self.tuning}

    @functools.cached_property
    def _nameable(self) -> Callable[..., Any]:
        """A copy of the function under a name by which pickle finds it. Its own name is this kernel's."""
        old: Any = self.function
        new = FunctionType(old.__code__, old.__globals__, old.__name__, old.__defaults__, old.__closure__)
        new.__kwdefaults__, new.__qualname__ = old.__kwdefaults__, f"{old.__qualname__}._nameable"
        new.__module__ = old.__module__
        return new

    def reference(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the function eagerly with NumPy, under the language's rules, so that `print` and `pdb` work."""
        return self._reference(args, kwargs, None)

    def compile(self, /, *args: Any, target: str | None = None, **kwargs: Any) -> Compiled:
        """Compile for arguments like these, of which any array may be an `rr.spec`. No GPU is needed.

        The target defaults to that of the device where a call would run."""
        return self._compile(args, kwargs, None, target)

    def _reference(self, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Grid | None) -> Any:
        return run_reference(self.function, Arguments(self._parameters, args, kwargs, grid), self.config)

    def _compile(self, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Grid | None, name: str | None) -> Compiled:
        target = None if name is None else targets.named(name)
        trace, operands, values = self._traces.find(Arguments(self._parameters, args, kwargs, grid))
        target = target or targets.of_device(device_for(operands.values()))
        return Compiled(Contents(self._parameters, trace, trace.lowering(target, values), grid))

    def _in_torch_graph(self, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Grid | None) -> Any:
        from rocroller.compiler.dynamo import call_kernel

        return call_kernel(self._ticket, args, kwargs, grid)

    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Grid | None) -> Any:
        return self._plain.entry(args, kwargs) if grid is None else self._on_grid.entry((grid, *args), kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if frontend.is_tracing():
            return self.function(*args, **kwargs)
        return self._run(self._plain, args, kwargs, None)

    def _call_on_grid(self, grid_and_args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if frontend.is_tracing():
            cause = f"Kernel {self.__name__} is launched on a grid inside another kernel."
            raise TraceError.at(cause, fix="launch it from ordinary Python, or call it without a grid")
        return self._run(self._on_grid, grid_and_args[1:], kwargs, grid_and_args[0])

    def _run(self, warm: WarmCalls, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Grid | None) -> Any:
        if "torch" in _modules:
            from rocroller.compiler.torch_glue import TorchCall

            if detour := TorchCall(self, args, kwargs, grid).detour():
                return detour()
        arguments = Arguments(self._parameters, args, kwargs, grid)
        arguments.refuse_specs()
        trace, operands, values = self._traces.find(arguments)
        call = Call(operands, values, suits=lambda values: not first_broken(trace.guards, values))
        code = trace.lowering(targets.of_device(call.device), call.values)
        if observe := observer.get():
            observe(Compiled(Contents(self._parameters, trace, code, grid)), arguments)
        result = trace.run(code, call)
        warm.learn(arguments, trace, code, call, code.guards, trace.unchanged)
        return result


class _Method:
    """A kernel in a class's body. Given a `__get__` of its own, torch 2.11 would bind an instance's kernels too."""

    def __init__(self, kernel: Kernel) -> None:
        self.__wrapped__ = kernel

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self.__wrapped__ if instance is None else MethodType(self.__wrapped__, instance)


def _found_by_name(function: Callable[..., Any]) -> Any:
    found = _modules.get(getattr(function, "__module__", ""))
    for name in getattr(function, "__qualname__", "<none>").split("."):
        found = getattr(found, name, None)
    return found


class KernelOnGrid:
    """`kernel[grid]`. Call it to launch."""

    __slots__ = ("grid", "kernel")

    def __init__(self, kernel: Kernel, grid: Grid) -> None:
        self.kernel, self.grid = kernel, grid

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if "torch._dynamo" in _modules and _modules["torch"].compiler.is_dynamo_compiling():
            return self.kernel._in_torch_graph(args, kwargs, self.grid)
        return self.kernel._on_grid.entry((self.grid, *args), kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel.__getitem__, (self.kernel, self.grid)

    def reference(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.kernel._reference(args, kwargs, self.grid)

    def compile(self, /, *args: Any, target: str | None = None, **kwargs: Any) -> Compiled:
        compiled: Compiled = self.kernel._compile(args, kwargs, self.grid, target)
        return compiled


@overload
def kernel(function: Callable[..., Any], /, **options: Any) -> Kernel: ...
@overload
def kernel(**options: Any) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make a kernel of a function that is written in NumPy. The options are the fields of `rr.Config`."""
    config = _configured(Config(), options)
    return functools.partial(Kernel, config=config) if function is None else Kernel(function, config)
