"""`rocroller selftest`: an AMD GPU beside NumPy, the emulator and the cycle model."""

from __future__ import annotations

import functools
import importlib.util
import platform
import runpy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from rocroller.compiler.arguments import Arguments
from rocroller.compiler.compiled import Compiled
from rocroller.compiler.kernel import kernel, observer
from rocroller.ir.errors import DeviceError, describe
from rocroller.runtime import devices
from rocroller.runtime.frameworks import asarray
from rocroller.runtime.gpu import Gpu
from rocroller.tools.profiling import profile
from rocroller.tools.sandbox import Sandbox, agree

_SIDE = 4096  # of the large kernels' arrays: the examples are so small that launching is most of their time
_TIMED_CALLS, _ROWS_CHECKED, _LINES_OF_AN_ERROR = 20, 8, 12


def large_product(a: Any, b: Any) -> Any:
    return a @ b.T


def large_stream(a: Any, b: Any) -> Any:
    return a * 2 + b[0]


def large_reduction(a: Any, b: Any) -> Any:
    return a - a.max(1, keepdims=True)


def examples() -> dict[str, Path]:
    """Those of a checkout, or the copies that a wheel installs."""
    folder = Path(__file__).parents[2] / "examples"
    if not (folder.parent / "pyproject.toml").exists() and (package := importlib.util.find_spec("rocroller_examples")):
        folder = Path(next(iter(package.submodule_search_locations or ())))
    return {path.stem: path for path in sorted(folder.glob("*.py")) if path.stem != "demo"}


def selftest(device: str, report: Path, names: Sequence[str], version: str) -> bool:
    """Whether every check passed."""
    gpu, known = devices.named(device), examples()
    if not isinstance(gpu, Gpu) or gpu.vendor != "hip":
        raise DeviceError.at(f"The self-test is of an AMD GPU, not of {gpu.name}.")
    for name in set(names) - known.keys():
        raise ValueError(describe(f"No example is named {name!r}.", fix=f"name some of {', '.join(known)}"))
    # Line by line, since a fault on the GPU ends the process.
    with report.open("w", encoding="utf-8", buffering=1) as file, devices.device(device):

        def say(line: str) -> None:
            print(line, flush=True)
            print(line, file=file)

        say(f"rocroller {version}, Python {platform.python_version()}, NumPy {np.__version__}")
        say(f"{gpu.architecture}, {gpu.compute_units} compute units, HIP {gpu.ask('hipRuntimeGetVersion')}")
        test = _Test(gpu, say)
        for name in names or known:
            test.example(name, known[name])
        for function in () if names else (large_product, large_stream, large_reduction):
            test.large(function)
        say(f"\n{test.failures} of {test.checks} checks failed.")
    return not test.failures


class _Test:
    def __init__(self, gpu: Gpu, say: Callable[[str], None]) -> None:
        self.gpu, self.say = gpu, say
        self.checks = self.failures = 0

    @contextmanager
    def checking(self, what: str) -> Iterator[None]:
        """Whatever goes wrong belongs in the report, and the other checks go on."""
        self.checks += 1
        try:
            yield
        except Exception as error:
            self.failures += 1
            lines = f"{type(error).__name__}: {error}".replace(str(Path.home()), "~").splitlines()
            self.say("\n    ".join([f"  FAILED {what}", *filter(None, lines[:_LINES_OF_AN_ERROR])]))

    def example(self, name: str, path: Path) -> None:
        self.say(f"\n{name}")
        calls: dict[bytes, tuple[Compiled, Sandbox]] = {}

        def note(compiled: Compiled, arguments: Arguments) -> None:
            if compiled.code_object not in calls:
                calls[compiled.code_object] = compiled, Sandbox(arguments, self.gpu)

        token = observer.set(note)
        try:
            with self.checking("against NumPy"):
                runpy.run_path(str(path))["main"]()
                devices.synchronize()
                self.say("  matches NumPy")
        finally:
            observer.reset(token)
        for compiled, sandbox in calls.values():
            with self.checking(f"{compiled.name} against the emulator"):
                self.compare(compiled, sandbox)
            with self.checking(f"timing {compiled.name}"):
                self.time(compiled, *sandbox.fresh())

    def compare(self, compiled: Compiled, sandbox: Sandbox) -> None:
        """The same code, on the same bytes."""
        found = sandbox.outcome(compiled)
        sandbox.device = devices.Emulator(self.gpu.architecture)
        try:
            with devices.device(sandbox.device.name):
                expected = sandbox.outcome(compiled)
        finally:
            sandbox.device = self.gpu
        if not agree(expected, found):
            raise AssertionError("The results differ by more than rounding.")
        is_exact = all(ours.tobytes() == theirs.tobytes() for ours, theirs in zip(expected, found, strict=True))
        self.say(f"  {compiled.name} matches the emulator {'bit for bit' if is_exact else 'within rounding'}")

    def time(self, compiled: Compiled, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        call = functools.partial(compiled, *args, **kwargs)
        cycles = profile(compiled, *args, **kwargs).cycles
        call()
        seconds = self.gpu.seconds_of(lambda: sum(call() is None for _ in range(_TIMED_CALLS))) / _TIMED_CALLS
        devices.synchronize()
        implied = f", which would mean {cycles / seconds / 1e9:.2f} GHz" if seconds else ""
        self.say(f"  {compiled.name} takes {seconds * 1e6:.1f} microseconds; the model says {cycles:,} cycles{implied}")

    def large(self, function: Callable[[Any, Any], Any]) -> None:
        self.say(f"\n{function.__name__}")
        with self.checking(function.__name__):
            a, b = np.random.default_rng(0).integers(-2, 3, (2, _SIDE, _SIDE), np.int8).astype(np.float16)
            args = asarray(a), asarray(b)
            compiled, rows = kernel(function).compile(*args), np.linspace(0, _SIDE - 1, _ROWS_CHECKED).astype(int)
            expected = function(a[rows].astype(np.float32), b.astype(np.float32)).astype(np.float16)
            np.testing.assert_array_equal(np.asarray(compiled(*args))[rows], expected)
            self.say(f"  {_ROWS_CHECKED} rows match NumPy")
            self.time(compiled, args, {})
