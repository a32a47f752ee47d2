"""Runs a function through the front end alone: its traced program is verified, then evaluated with NumPy."""

from typing import Any, NamedTuple

import numpy as np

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


def eagerly(function, *args, grid=None, **options):
    grid = None if grid is None else tuple(np.ravel(grid).tolist())
    return frontend.reference(getattr(function, "function", function), args, {}, Config(**options), grid)
