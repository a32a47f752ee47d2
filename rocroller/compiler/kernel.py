"""`@rr.kernel`."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable
from types import MethodType
from typing import TYPE_CHECKING, Any, overload

from rocroller import frontend
from rocroller.compiler import targets
from rocroller.compiler.arguments import Arguments, Grid, Parameters, grid_of
from rocroller.compiler.compiled import Compiled
from rocroller.compiler.lowering import first_broken
from rocroller.compiler.reference import run_reference
from rocroller.compiler.traces import TraceCache
from rocroller.compiler.warm import WarmCalls
from rocroller.ir.config import Config
from rocroller.ir.errors import TraceError, describe
from rocroller.runtime.call import Call, device_for


def _configured(config: Config, options: dict[str, Any]) -> Config:
    known = [field.name for field in dataclasses.fields(Config)]
    for name in options.keys() - known:
        raise TypeError(describe(f"A kernel has no option {name!r}.", fix=f"use one of {', '.join(known)}"))
    return dataclasses.replace(config, **options)


class Kernel:
    """A function that runs on a GPU. It is traced and compiled when a call first needs that."""

    def __init__(self, function: Callable[..., Any], config: Config) -> None:
        if not callable(function):
            raise TypeError(describe(f"rr.kernel takes a function, and options by keyword, not {function!r}."))
        self.__name__ = "kernel"
        functools.update_wrapper(self, function, updated=())
        self.function, self.config = function, config
        self._parameters = Parameters(function)
        self._traces = TraceCache(function, self.__name__, config)
        self._plain, self._on_grid = WarmCalls(self._call), WarmCalls(self._call_on_grid)

    if TYPE_CHECKING:

        def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    else:
        __call__ = property(operator.attrgetter("_plain.entry"))  # a method would add a frame to every launch

    def __getitem__(self, grid: int | tuple[int, ...]) -> KernelOnGrid:
        """An explicit launch of this many programs, in up to three dimensions."""
        launch = KernelOnGrid(self._on_grid.entry, grid_of(grid))
        launch.kernel = self
        return launch

    __iter__ = None  # else Python would iterate by indexing, for ever

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<rocroller kernel {self.__name__}>"

    def configure(self, **options: Any) -> Kernel:
        """A new kernel with some options changed. They are the fields of `rr.Config`."""
        return Kernel(self.function, _configured(self.config, options))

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
        return Compiled(self._parameters, trace, trace.lowering(target, values), grid)

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        if frontend.is_tracing():
            return self.function(*args, **kwargs)
        return self._run(self._plain, args, kwargs, None)

    def _call_on_grid(self, grid: Grid, /, *args: Any, **kwargs: Any) -> Any:
        if frontend.is_tracing():
            cause = f"Kernel {self.__name__} is launched on a grid inside another kernel."
            raise TraceError.at(cause, fix="launch it from ordinary Python, or call it without a grid")
        return self._run(self._on_grid, args, kwargs, grid)

    def _run(self, warm: WarmCalls, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Grid | None) -> Any:
        arguments = Arguments(self._parameters, args, kwargs, grid)
        arguments.refuse_specs()
        trace, operands, values = self._traces.find(arguments)
        call = Call(operands, values, suits=lambda values: not first_broken(trace.guards, values))
        code = trace.lowering(targets.of_device(call.device), call.values)
        result = trace.run(code, call)
        warm.learn(arguments, trace, code, call, code.guards, trace.unchanged)
        return result


class KernelOnGrid(functools.partial[Any]):
    """`kernel[grid]`. Call it to launch."""

    __slots__ = ("kernel",)
    kernel: Kernel

    def reference(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.kernel._reference(args, kwargs, self.args[0])

    def compile(self, /, *args: Any, target: str | None = None, **kwargs: Any) -> Compiled:
        return self.kernel._compile(args, kwargs, self.args[0], target)


@overload
def kernel(function: Callable[..., Any], /, **options: Any) -> Kernel: ...
@overload
def kernel(**options: Any) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make a kernel of a function that is written in NumPy. The options are the fields of `rr.Config`."""
    config = _configured(Config(), options)
    return functools.partial(Kernel, config=config) if function is None else Kernel(function, config)
