"""The sizes beyond which a program or a file is refused. `docs/language.md` lists them for users."""

from __future__ import annotations

import functools
from typing import Any

from rocroller.ir.errors import describe
from rocroller.ir.expr import Expr, operands_of

MOST_AXES = 32
MOST_OPERATIONS = 100_000
MOST_NESTED_LOOPS = 10  # each doubles the times that the innermost body is traced
MOST_NESTING = 48  # of loops and branches together, and of containers among the arguments
MOST_STAGES = 16
MOST_ELEMENTS_OF_A_LANE = 1024
MOST_ARGUMENT_BYTES = 4096  # of one launch: what every version of both drivers takes
MOST_HOST_TRIPS = 1_000_000  # of the loops around a launch
MOST_FILE_BYTES = 1 << 28

_DEEPEST_EXPRESSION = 32


def require_rank(rank: int) -> None:
    if rank > MOST_AXES:
        raise ValueError(describe(f"A kernel's arrays have at most {MOST_AXES} axes, and this one has {rank}."))


def is_deep(x: Any) -> bool:
    """Whether no more should be built on an expression, since all that walks one recurses."""
    return isinstance(x, Expr) and _depth(x) > _DEEPEST_EXPRESSION


@functools.lru_cache(maxsize=4096)
def _depth(x: Expr) -> int:
    return 1 + max(map(_depth, operands_of(x)), default=0)
