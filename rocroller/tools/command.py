"""The `rocroller` command."""

from __future__ import annotations

import argparse
import ast
import contextlib
import os
import re
import runpy
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from rocroller import __version__, emulator
from rocroller.compiler import cache, files
from rocroller.compiler.arguments import Arguments, Spec, spec
from rocroller.compiler.kernel import Kernel, kernel
from rocroller.frontend import trees
from rocroller.ir import dtypes
from rocroller.ir.errors import DeviceError, Error
from rocroller.runtime import devices
from rocroller.runtime.frameworks import asarray
from rocroller.runtime.gpu import Gpu
from rocroller.tools.profiling import profile
from rocroller.tools.sandbox import Sandbox, agree
from rocroller.tools.tuning import tune

_ARRAY, _SCALAR = re.compile(r"(\w+)\[(.*)\]"), re.compile(r"(\w+)\((.*)\)")
_WORD, _KEYWORD = re.compile(r"[^\W\d][\w-]*"), re.compile(r"([^\W\d]\w*)=(.*)")
_VIEWS_OF_A_PASS = ("ir", "dot", "yaml")
_VIEWS = ("explain", "assembly", *_VIEWS_OF_A_PASS, "c_header")
_ROWS_CHECKED, _TIMED_CALLS = 64, 20
_ARGUMENTS = "an array as float16[64,32]; a NumPy scalar as int32(7); anything else as a Python literal"


class _Failure(Exception):
    """What to tell the user before exiting."""


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return dtypes.BY_NAME.get(text, text)


def _argument(text: str) -> Any:
    if array := _ARRAY.fullmatch(text):
        if array[1] not in dtypes.BY_NAME:  # NumPy's short names count bytes, so its i8 would be an int64
            raise _Failure(f"{text} names no dtype.\nInstead, use one of {', '.join(sorted(dtypes.BY_NAME))}.")
        sizes = [size.strip() for size in array[2].split(",") if size.strip()]
        if not all(map(str.isdecimal, sizes)):
            raise _Failure(f"{text} has no valid shape.\nInstead, write {_ARGUMENTS}.")
        return spec(list(map(int, sizes)), dtypes.BY_NAME[array[1]])
    if (scalar := _SCALAR.fullmatch(text)) and scalar[1] in dtypes.BY_NAME:
        with contextlib.suppress(ArithmeticError, TypeError, ValueError):
            if not np.ndim(number := dtypes.BY_NAME[scalar[1]].type(_literal(scalar[2]))):
                return number
        raise _Failure(f"{text} is not one number of that type.\nInstead, write {_ARGUMENTS}.")
    if _literal(text) == text and not _WORD.fullmatch(text):
        raise _Failure(f"{text} is not an argument.\nInstead, write {_ARGUMENTS}.")
    return _literal(text)


def _with_data[Tree](tree: Tree) -> Tree:
    """Normal floats; and integers that are 0 or 1, which most kernels can use as indices."""
    rng = np.random.default_rng(0)

    def filled(shape: tuple[int, ...], dtype: dtypes.DType) -> Any:
        values = rng.standard_normal(shape, np.float32) if dtype in dtypes.FLOATS else rng.integers(0, 2, shape)
        return np.asarray(values).astype(dtype)

    return cast("Tree", trees.map_leaves(lambda x: filled(x.shape, x.dtype) if isinstance(x, Spec) else x, tree))


def _options(flags: argparse.Namespace) -> dict[str, Any]:
    return {name: _literal(value) for name, _, value in (option.partition("=") for option in flags.option)}


def _subject(flags: argparse.Namespace) -> tuple[Any, list[Any], dict[str, Any]]:
    """The kernel, on its grid if it has one; or a code object's bytes and kernel's name. Then its arguments."""
    path, colon, name = flags.kernel.rpartition(":")
    if not colon:
        raise _Failure(f"Name a kernel as FILE:NAME, not as {flags.kernel!r}.")
    args = [_argument(text) for text in flags.args if not _KEYWORD.fullmatch(text)]
    kwargs = {named[1]: _argument(named[2]) for named in map(_KEYWORD.fullmatch, flags.args) if named}
    if not path.endswith(".py"):
        if "workgroup" not in flags or flags.grid is None or flags.workgroup is None:
            needs = "A code object can be checked or profiled, and needs --grid and --workgroup."
            raise _Failure(f"{needs} {path} is taken for one, since its name does not end in .py.")
        if kwargs:
            raise _Failure("A code object takes its arguments by position only.")
        return (files.read(path), name), args, kwargs
    sys.path.insert(0, os.path.dirname(os.path.abspath(path)))
    found = runpy.run_path(path, run_name="rocroller_kernels").get(name)
    if not callable(found):
        raise _Failure(f"{path} defines no kernel {name!r}.")
    configured = (found if isinstance(found, Kernel) else kernel(found)).configure(**_options(flags))
    return configured if flags.grid is None else configured[flags.grid], args, kwargs


def _info(flags: argparse.Namespace) -> None:
    print(f"rocroller {__version__}")
    for vendor in ("cuda", "hip"):
        for ordinal in range(sys.maxsize):
            try:
                gpu = devices.gpu(vendor, ordinal)
            except DeviceError as error:
                if not ordinal:
                    print(_cause_of(error))
                break
            print(f"{gpu.name}: {gpu.architecture}, {gpu.compute_units} compute units")
    print("emulators:", *[devices.Emulator(name).name for name in devices.AMD_ARCHITECTURES])
    print("default:", (devices.requested() or devices.default()).name)


def _compile(flags: argparse.Namespace) -> None:
    if flags.after and flags.show not in _VIEWS_OF_A_PASS:
        raise _Failure(f"--after needs --show with one of {', '.join(_VIEWS_OF_A_PASS)}.")
    subject, args, kwargs = _subject(flags)
    compiled = subject.compile(*args, target=flags.target, **kwargs)
    if flags.output:
        compiled.save(flags.output)
    if flags.code_object:
        Path(flags.code_object).write_bytes(compiled.code_object)
    view = getattr(compiled, flags.show)
    print(view if isinstance(view, str) else view(flags.after) if flags.after else view(), end="")


def _check(flags: argparse.Namespace) -> None:
    subject, args, kwargs = _subject(flags)
    args, kwargs = _with_data((args, kwargs))
    if isinstance(subject, tuple):
        emulator.run(subject[0], subject[1], flags.grid, flags.workgroup, args, flags.dynamic_lds)
        print("The emulator finds nothing wrong.")
        return
    device = devices.requested() or devices.default()
    named = subject if isinstance(subject, Kernel) else subject.kernel
    sandbox = Sandbox(Arguments(named._parameters, tuple(args), kwargs, None), device)
    if not agree(sandbox.outcome(subject.reference), sandbox.outcome(subject)):
        raise _Failure(f"The results on {device.name} differ from the reference's.")
    print(f"The results on {device.name} match the reference's.")


def _profile(flags: argparse.Namespace) -> None:
    subject, args, kwargs = _subject(flags)
    if isinstance(subject, tuple):
        blanks = [emulator.Blank(int(np.prod(x.shape)) * x.dtype.itemsize) if isinstance(x, Spec) else x for x in args]
        code_object, name = subject
        report = emulator.profile(code_object, name, flags.grid, flags.workgroup, blanks, flags.dynamic_lds)
    else:
        report = profile(subject, *args, target=flags.target, **kwargs)
    print(report)
    if flags.html:
        report.html(flags.html)


def _tune(flags: argparse.Namespace) -> None:
    subject, args, kwargs = _subject(flags)
    if isinstance(devices.requested() or devices.default(), Gpu):
        args, kwargs = _with_data((args, kwargs))
    print(tune(subject, *args, **kwargs).tuning)


def _cache(flags: argparse.Namespace) -> None:
    for entry in cache.all_files() if flags.clear else ():
        Path(entry.path).unlink(missing_ok=True)
    sizes = [entry.stat().st_size for entry in cache.all_files()]
    print(f"{cache.folder() or 'Turned off'}: {len(sizes)} entries, {sum(sizes):,} of {cache.limit():,} bytes")


def _gemm(flags: argparse.Namespace) -> None:
    def gemm(a: Any, b: Any, c: Any, alpha: float | None, beta: float | None) -> Any:
        product = a @ b if alpha is None else alpha * (a @ b)
        return product if beta is None else product + beta * c

    (m, n, k), device = (flags.m, flags.n, flags.k), devices.requested() or devices.default()
    shapes = [shape[:: -1 if flag == "T" else 1] for shape, flag in zip(((m, k), (k, n)), flags.layout, strict=True)]
    stored = _with_data([spec(shape, flags.dtype) for shape in (*shapes, (m, n))])

    def operands(convert: Callable[[Any], Any]) -> list[Any]:
        flagged = zip(map(convert, stored), flags.layout + "N", strict=True)
        arrays = [x.T if flag == "T" else x for x, flag in flagged]
        return [*arrays, flags.alpha, flags.beta]

    function, args = kernel(gemm, **_options(flags)), operands(asarray)
    print(function.compile(*args).explain())
    if not flags.no_check:
        result, rows = np.asarray(function(*args)), np.linspace(0, m - 1, min(m, _ROWS_CHECKED)).astype(int)
        a, b, c, *factors = operands(lambda x: x.astype(np.float64))
        if not agree([gemm(a[rows], b, c[rows], *factors).astype(result.dtype)], [result[rows]]):
            raise _Failure(f"The product on {device.name} differs from NumPy's.")
        print(f"{len(rows)} rows, spread over the product, match NumPy's on {device.name}.")
    if isinstance(device, Gpu):
        function(*args)
        seconds = device.seconds_of(lambda: [function(*args).shape for _ in range(_TIMED_CALLS)]) / _TIMED_CALLS
        print(f"{seconds * 1e6:.1f} microseconds, {2 * m * n * k / seconds / 1e12:.1f} TFLOP/s")
    else:
        print(profile(function, *args, target=device.architecture))


def _selftest(flags: argparse.Namespace) -> None:
    from rocroller.tools.selftest import selftest

    if not selftest(flags.device or "hip:0", Path(flags.report), flags.examples, __version__):
        raise _Failure(f"Some checks failed. Please send us {flags.report}.")
    print(f"Every check passed. Please send us {flags.report} all the same: its timings correct the model.")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rocroller", description="Compile, check, profile and tune GPU kernels.")
    parser.add_argument("--version", action="version", version=f"rocroller {__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")

    def command(run: Callable[[argparse.Namespace], None], summary: str, takes: str = "") -> Any:
        sub = commands.add_parser(run.__name__.strip("_"), help=summary, description=summary)
        sub.set_defaults(run=run, device=None)
        if takes:
            sub.add_argument("--device", help="such as emulator:gfx950, hip:0 or cuda:0")
            sub.add_argument("--option", action="append", default=[], metavar="NAME=VALUE", help="of rr.Config")
        if "kernel" in takes:
            sub.add_argument("kernel", metavar="FILE:NAME", help=takes)
            sub.add_argument("args", nargs="*", help=f"{_ARGUMENTS}; NAME= before any makes it a keyword")
            sub.add_argument("--grid", type=_literal, help="of an explicit launch, such as 4 or 4,2")
        if "code object" in takes:
            sub.add_argument("--workgroup", type=_literal, help="of a code object's launch")
            sub.add_argument("--dynamic-lds", type=int, default=0, metavar="BYTES")
        return sub.add_argument

    python, either = "a kernel in a .py file", "a kernel in a .py file, or in anyone's AMD code object"
    command(_info, "List the devices.")
    add = command(_compile, "Compile a kernel, and show or save it.", python)
    add("--target", help="by default, the device's")
    add("--show", choices=_VIEWS, default=_VIEWS[0])
    add("--after", metavar="PASS", help="for ir, dot and yaml")
    add("--output", metavar="FILE", help="for rr.Compiled.load")
    add("--code-object", metavar="FILE")
    command(_check, "Run on random arrays: beside the reference, or under the emulator's checks.", either)
    add = command(_profile, "Model the cycles on an AMD GPU.", either)
    add("--target", help="by default, the named AMD device's, or else gfx942")
    add("--html", metavar="FILE")
    command(_tune, "Search the options.", python)
    command(_cache, "Show the disk cache.")("--clear", action="store_true")
    add = command(_selftest, "Compare an AMD GPU with NumPy, the emulator and the cycle model, and write a report.")
    add("examples", nargs="*", help="by default all of them, and three large kernels for timing")
    add("--device", help="by default hip:0")
    add("--report", metavar="FILE", default="rocroller-selftest.txt")
    add = command(_gemm, "Compile, validate and time alpha * a @ b + beta * c.", "flags")
    for size in "mnk":
        add(f"-{size}", type=_positive, default=512)
    add("--dtype", choices=sorted(dtypes.BY_NAME), default="float16")
    add("--layout", choices=("NN", "NT", "TN", "TT"), default="NT", help="T marks an operand stored transposed")
    add("--alpha", type=float)
    add("--beta", type=float)
    add("--no-check", action="store_true", help="skip the run, which is slow on an emulator")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _cause_of(error: BaseException) -> str:
    """An error's text, without its place where that is only the script that started us."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code is not main.__code__:
        frame = frame.f_back
    caller = frame.f_back or frame
    place = f"{caller.f_code.co_filename}:{caller.f_lineno}: "
    text = str(error)
    return re.sub(r"\n    .*", "", text.removeprefix(place), count=1) if text.startswith(place) else text


def main(argv: Sequence[str] | None = None) -> int:
    flags = _parser().parse_args(argv)
    try:
        with devices.device(flags.device) if flags.device else contextlib.nullcontext():
            flags.run(flags)
    except (_Failure, Error, OSError, ValueError, TypeError, IndexError) as error:
        print(f"rocroller: {_cause_of(error)}", file=sys.stderr)
        return 1
    return 0
