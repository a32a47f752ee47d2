"""Three ways to run a function as a kernel, and comparisons with NumPy."""

from typing import Any, NamedTuple

import numpy as np
import pytest

import rocroller as rr
from rocroller import frontend
from rocroller.frontend import trees
from rocroller.ir import expr
from rocroller.ir.config import Config
from rocroller.ir.errors import KernelAssertionError, describe
from rocroller.ir.evaluate import evaluate, values_of
from rocroller.ir.expr import Var
from rocroller.ir.facts import Facts
from rocroller.ir.nodes import Buffer, Program
from rocroller.ir.verify import verify
from rocroller.runtime import devices


class Example(NamedTuple):
    program: Program
    facts: Facts
    arguments: dict[Buffer, np.ndarray]
    traced: frontend.Traced


def traced(function, *args, grid=None, **options) -> Example:
    values: dict[str, Any] = {}
    arguments: dict[Buffer, np.ndarray] = {}

    def symbol(leaf, label=""):
        name = f"arg{len(values)}_"
        if isinstance(leaf, np.ndarray):
            buffer = Buffer.argument(name, leaf.dtype, leaf.ndim, label or name)
            arguments[buffer] = leaf
            values.update(values_of(buffer, leaf))
            return buffer
        if isinstance(leaf, (int, float, np.generic)):
            values[name] = leaf
            return frontend.NumberArgument(Var(name, 0, 1) if type(leaf) is bool else Var(name), type(leaf))
        return leaf

    symbols, axes = trees.map_leaves(symbol, args), None
    if grid is not None:
        axes = [Var(f"grid_axis{axis}", 0) for axis in range(np.size(grid))]
        values.update(zip(map(repr, axes), np.ravel(grid).tolist(), strict=True))
    facts, function = Facts(values), getattr(function, "function", function)
    result = frontend.trace(
        function, symbols, {}, facts, Config(**options), axes, lambda get, name: symbol(get(), name)
    )
    verify(result.program, values)
    return Example(result.program, facts, arguments, result)


def evaluated(function, *args, grid=None, **options):
    program, facts, arguments, result = traced(function, *args, grid=grid, **options)
    arrays = evaluate(program, facts.values, arguments)
    for check, failed in zip(program.checks, arrays.get("status", ()), strict=True):
        if failed:
            raise (IndexError if check.error == "IndexError" else KernelAssertionError)(
                describe(check.message, check.line)
            )
    return trees.map_leaves(
        lambda leaf: arrays[leaf.name] if isinstance(leaf, Buffer) else expr.evaluate(leaf, facts.values), result.result
    )


def _launcher(function, grid, options):
    kernel = rr.kernel(getattr(function, "function", function), **options)
    return kernel if grid is None else kernel[grid]


def eagerly(function, *args, grid=None, **options):
    return _launcher(function, grid, options).reference(*args)


def emulated(function, *args, grid=None, **options):
    with rr.device("emulator:gfx942"):
        return _launcher(function, grid, options)(*args)


def on_cuda(function, *args, grid=None, **options):
    try:
        devices.named("cuda:0")
    except rr.DeviceError as error:
        pytest.skip(str(error))
    with rr.device("cuda:0"):
        return _launcher(function, grid, options)(*args)


everywhere = pytest.mark.parametrize("run", [evaluated, eagerly, emulated, on_cuda], ids=lambda way: way.__name__)


def sample(shape, dtype=np.float32, seed=0):
    """Normal floats, or small integers."""
    generator, dtype = np.random.default_rng([seed, *np.ravel(shape).astype(int)]), np.dtype(dtype)
    if dtype.kind in "iub":
        return np.asarray(
            generator.integers(-9 if dtype.kind == "i" else 0, 2 if dtype.kind == "b" else 10, shape), dtype
        )
    return np.asarray(generator.normal(size=shape), dtype)


def assert_matches(actual, expected):
    """The same tree, dtypes and shapes, and the same values up to the dtype's rounding."""
    actual, expected = trees.leaves_of(actual), trees.leaves_of(expected)
    assert len(actual) == len(expected)
    for ours, theirs in zip(map(np.asarray, actual), map(np.asarray, expected), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if theirs.dtype.kind in "iub":
            np.testing.assert_array_equal(ours, theirs)
        else:
            tolerance = {"float64": 1e-12, "float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}[theirs.dtype.name]
            np.testing.assert_allclose(ours.astype(float), theirs.astype(float), rtol=tolerance, atol=tolerance)


def assert_as_numpy(run, function, *args):
    """A function of NumPy alone returns the same as a kernel, and leaves the same in its arguments."""
    theirs = [np.copy(x) if isinstance(x, np.ndarray) else x for x in args]
    with np.errstate(all="ignore"):
        expected = function(*theirs)
    ours = [np.copy(x) if isinstance(x, np.ndarray) and x.flags.owndata else x for x in args]
    actual = run(function, *ours)
    assert_matches(ours, theirs)
    if expected is not None:
        assert_matches(actual, expected)
