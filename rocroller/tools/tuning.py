"""`rr.tune`: a search of a kernel's options, by timing on a GPU or else by the cycle model."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from rocroller.compiler import cache, encoding, targets
from rocroller.compiler.arguments import Arguments, Grid, Spec
from rocroller.compiler.kernel import Kernel, KernelOnGrid
from rocroller.compiler.lowering import Lowering
from rocroller.ir.errors import KernelAssertionError, ResourceError, TraceError, describe
from rocroller.runtime import devices
from rocroller.runtime.call import device_for
from rocroller.runtime.frameworks import Operand
from rocroller.runtime.gpu import Gpu
from rocroller.tools import tuning_space
from rocroller.tools.profiling import profile
from rocroller.tools.sandbox import Sandbox, agree
from rocroller.tools.tuning_space import Options

if TYPE_CHECKING:
    from concurrent.futures import Executor

_LEAST_GAIN = 0.01  # anything less may be noise
_SECONDS_PER_TIMING, _MOST_CALLS, _TIMINGS = 0.005, 50, 3


class Trial(NamedTuple):
    options: Options  # those that differ from the given kernel's
    cost: float


class Tuning(NamedTuple):
    """What was tried: first the kernel as it was given."""

    unit: str  # "seconds", or "modelled cycles"
    trials: tuple[Trial, ...]
    best: Trial
    is_checked: bool  # whether results were compared, which takes arrays rather than specs

    def __str__(self) -> str:
        lines = [f"{self.unit:>16}  options"]
        for trial in sorted(self.trials, key=lambda trial: trial.cost):
            lines.append(f"{trial.cost:16.6g}  {trial.options or 'as given'}{'  (chosen)' * (trial == self.best)}")
        return "\n".join(lines)


def tune(kernel: Kernel | KernelOnGrid, /, *args: Any, executor: Executor | None = None, **kwargs: Any) -> Kernel:
    """The kernel with the best options found for these arguments, which are left untouched.

    Candidates are timed on a GPU, and modelled on an emulator, where specs may stand for arrays. They compile on the
    executor, if there is one. The result's `tuning` tells what was tried, and the disk cache keeps it."""
    if not isinstance(kernel, (Kernel, KernelOnGrid)):
        cause = f"rr.tune takes a kernel, not a {type(kernel).__name__}."
        raise TypeError(describe(cause, fix="decorate the function with @rr.kernel"))
    search = _Search(kernel, args, kwargs)
    tuning = search.remembered() or search.run(executor)
    tuned = search.kernel_with(tuning.best.options)
    tuned.tuning = tuning
    return tuned


class _Search:
    def __init__(self, given: Kernel | KernelOnGrid, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._given: Kernel = given if isinstance(given, Kernel) else given.kernel
        self._grid: Grid | None = None if isinstance(given, Kernel) else given.grid
        self._arguments = arguments = Arguments(self._given._parameters, args, kwargs, self._grid)
        self._kernels: dict[str, Kernel] = {}
        self._values: dict[str, Any]
        trace, operands, self._values = self._given._traces.find(arguments)
        self._device = device_for(operands.values())
        self._request = trace.request(targets.of_device(self._device), self._values)
        self._has_specs = any(isinstance(x, Operand) and isinstance(x.array, Spec) for x in arguments.leaves)
        if isinstance(self._device, Gpu):
            arguments.refuse_specs()
        for buffer in {buffer for buffer, _ in trace.captures}.intersection(trace.written):
            cause = f"Kernel {trace.program.name} writes to the captured {buffer.label}, which tuning would disturb."
            raise ValueError(describe(cause, fix="pass it as an argument"))
        addresses = {repr(buffer.address) for buffer in operands}
        sizes = {name: n % 16 if name in addresses else n for name, n in self._values.items() if type(n) is int}
        where = type(self._device).__name__, targets.description(self._request.target), self._has_specs
        self._key = cache.key_of(("tuning", trace.program, trace.config, where, sizes))

    def kernel_with(self, options: Options) -> Kernel:
        name = repr(sorted(options.items()))
        if name not in self._kernels:
            self._kernels[name] = self._given.configure(**options)
        return self._kernels[name]

    def _callable(self, options: Options) -> Kernel | KernelOnGrid:
        return self.kernel_with(options) if self._grid is None else self.kernel_with(options)[self._grid]

    def remembered(self) -> Tuning | None:
        for _, document, _ in cache.read(self._key):
            with suppress(*encoding.DECODING_ERRORS):
                unit, trials, best, is_checked = encoding.decode(document, {})
                return Tuning(unit, tuple(Trial(*trial) for trial in trials), Trial(*best), is_checked)
        return None

    def run(self, executor: Executor | None) -> Tuning:
        unit = "seconds" if isinstance(self._device, Gpu) else "modelled cycles"
        rounds = list(tuning_space.rounds(self._request))
        devices.synchronize()  # what earlier calls report is not the candidates' doing
        with devices.device(self._device.name), _progress(f"Tuning {self._given.__name__} by {unit}") as show:
            seen = {self._compiling({}, None)().code_object}
            expected = None if self._has_specs else self._sandbox.outcome(self._callable({}))
            trials = [best := Trial({}, self._cost({}))]
            for number, round_ in enumerate(rounds):
                waiting, first = [], len(trials)
                for options in [best.options | change for change in round_(best.options)]:
                    with suppress(ValueError, TraceError):  # the kernel's own shapes may follow the workgroup's
                        waiting.append((options, self._compiling(options, executor)))
                for place, (options, wait) in enumerate(waiting):
                    show((number + place / len(waiting)) / len(rounds))
                    with suppress(ResourceError):
                        if (code := wait().code_object) not in seen:
                            seen.add(code)
                            trials.append(Trial(options, self._cost(options)))
                better = [trial for trial in trials[first:] if trial.cost < best.cost * (1 - _LEAST_GAIN)]
                better.sort(key=lambda trial: trial.cost)
                best = next((trial for trial in better if self._is_right(trial.options, expected)), best)
        document = encoding.encode((unit, tuple(map(tuple, trials)), tuple(best), not self._has_specs), {})
        cache.write(self._key, "", document)
        return Tuning(unit, tuple(trials), best, not self._has_specs)

    def _compiling(self, options: Options, executor: Executor | None) -> Callable[[], Lowering]:
        """Gives the function that waits for the code. Options can change a trace, so each candidate has its own."""
        from rocroller.compiler import remote

        trace, _, values = self.kernel_with(options)._traces.find(self._arguments)
        if executor is None:
            return lambda: trace.lowering(self._request.target, values)
        wait = remote.submit(executor, trace.request(self._request.target, values))
        return lambda: trace.adopt(wait())

    @functools.cached_property
    def _sandbox(self) -> Sandbox:
        return Sandbox(self._arguments, self._device)

    def _cost(self, options: Options) -> float:
        call, gpu = self._callable(options), self._device
        if not isinstance(gpu, Gpu):
            return profile(call, *self._arguments.args, target=gpu.architecture, **self._arguments.kwargs).cycles
        args, kwargs = self._sandbox.fresh()

        def repeat(count: int) -> None:
            for _ in range(count):
                with suppress(IndexError, KernelAssertionError):  # a kernel that works in place meets its own results
                    call(*args, **kwargs)

        repeat(2)
        count = min(int(_SECONDS_PER_TIMING / max(gpu.seconds_of(lambda: repeat(1)), 1e-6)) + 1, _MOST_CALLS)
        seconds = min(gpu.seconds_of(lambda: repeat(count)) for _ in range(_TIMINGS)) / count
        with suppress(IndexError, KernelAssertionError):
            devices.synchronize()
        return seconds

    def _is_right(self, options: Options, expected: list[Any] | None) -> bool:
        if expected is None or agree(expected, self._sandbox.outcome(self._callable(options))):
            return True
        text = f"With {options}, kernel {self._given.__name__} gives other results, so tuning passes that over."
        warnings.warn(describe(text), stacklevel=2)
        return False


@contextmanager
def _progress(title: str) -> Iterator[Callable[[float], None]]:
    """A bar, on a terminal or in a notebook."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not (console.is_terminal or console.is_jupyter)) as bar:
        task = bar.add_task(title.replace("[", "\\["), total=1)
        yield lambda part: bar.update(task, completed=part)
