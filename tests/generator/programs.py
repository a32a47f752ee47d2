"""A whole program with its arguments and options, and what NumPy makes of it."""

import itertools
import math
import re
import warnings
from typing import NamedTuple

import numpy as np

from tests.generator import arguments, oracle
from tests.generator.arguments import LAYOUTS, Argument
from tests.generator.expressions import (
    SIZES,
    Misfit,
)

REFUSALS = (oracle.Inexact, Misfit, ValueError, TypeError, IndexError, ArithmeticError)

_MOST_ELEMENTS = 1 << 20


class Program(NamedTuple):
    lines: tuple[str, ...]
    arguments: tuple[Argument, ...]
    numbers: dict  # the arguments that follow the arrays
    grid: tuple[int, ...] | None  # of an explicit launch
    options: dict
    seed: int  # of the arrays' elements
    tolerance: float = 0  # for a program that rounds

    @property
    def source(self):
        names = ", ".join([*(each.name for each in self.arguments), *self.numbers])
        return "\n    ".join([f"def program({names}):", *self.lines])

    def __str__(self):
        rest = {name: getattr(self, name) for name in ("numbers", "grid", "options", "seed", "tolerance")}
        return "\n".join([self.source, *(f"# {tuple(each)}" for each in self.arguments), f"# {rest}"])

    def function(self, language):
        namespace = {"np": np, "rr": language, "rough": oracle.rough}
        exec(compile(self.source, "<generated>", "exec"), namespace)
        return namespace["program"]

    def outcome(self, run):
        """By name, what a run returns and what it leaves in the arguments' buffers."""
        arrays, buffers = arguments.make(self.arguments, self.seed)
        returned = run(*arrays, *self.numbers.values()) or ()
        return {f"result {place}": result for place, result in enumerate(returned)} | buffers

    def expected(self, rehearses=False):
        """NumPy's outcome. All of it is `Exact`, but for rough results."""
        language = oracle.Language(rehearses)
        function = self.function(language)

        def run(*args):
            args, returned = [oracle.Exact(x) if isinstance(x, np.ndarray) else x for x in args], None
            for language.program in itertools.product(*(range(1 if rehearses else n) for n in self.grid or ())):
                returned = function(*args)
            return returned

        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"), oracle.rounding(bool(self.tolerance)):
            return {name: x if name[0] == "r" else oracle.Exact(x) for name, x in self.outcome(run).items()}

    def varied(self, random):
        """The same function, on arrays of other layouts, and perhaps sizes."""
        old = self.numbers[random.choice("MNK")]
        new = random.choice([old, old + 1, max(old - 1, 0), old // 2, 2 * old, random.choice(SIZES)])
        new = new if re.search(r"\b[MNK]\b", "".join(self.lines)) else old  # else its sizes may be constants
        counts = [math.prod(new if size == old else size for size in each.shape) for each in self.arguments]
        new = new if max(counts, default=0) <= _MOST_ELEMENTS else old  # several axes may have that size
        changed = [
            each._replace(
                shape=tuple(new if size == old else size for size in each.shape),
                layout=random.choice(LAYOUTS) if random.random() < 0.15 else each.layout,
            )
            for each in self.arguments
        ]
        numbers = {name: new if name in "MNK" and x == old else x for name, x in self.numbers.items()}
        return self._replace(arguments=tuple(changed), numbers=numbers, seed=self.seed + 1)
