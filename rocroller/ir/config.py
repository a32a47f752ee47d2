"""The options of a kernel."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import Any, Literal, get_args

import numpy as np

from rocroller.ir.errors import describe
from rocroller.ir.limits import MOST_STAGES

Scheduler = Literal["sequential", "round_robin", "random", "cooperative", "priority"]
Route = Literal["shared", "registers"]
StreamK = Literal["off", "standard", "two_tile", "two_tile_dp_first"]
Accuracy = Literal["exact", "fast"]
LARGEST_WORKGROUP = 1024
MOST_SHARERS = 1 << 16
_CHOICES = {"stream_k": get_args(StreamK), "scheduler": get_args(Scheduler), "math": get_args(Accuracy)}


@dataclass(frozen=True, kw_only=True)
class Config:
    """How to compile a kernel. None leaves the choice to the compiler. No option changes results beyond rounding."""

    tile: int | tuple[int, ...] | None = None  # the array level's tile; (m, n, k) for a product
    workgroup: int | tuple[int, ...] | None = None  # workitems, in up to three dimensions
    stages: int | None = None  # how many trips' loads a loop has in flight, the current one included
    operands: tuple[Route, Route] | None = None  # how a product's operands reach the waves
    stream_k: StreamK | None = None
    workgroups: int | None = None  # that share Stream-K's work
    scheduler: Scheduler | None = None
    seed: int = 0  # of the "random" scheduler
    math: Accuracy | None = None

    def __post_init__(self) -> None:
        for name in ("tile", "workgroup"):
            value = getattr(self, name)
            if isinstance(value, (tuple, list)) and value:
                object.__setattr__(self, name, tuple(_count(name, size) for size in value))
            elif value is not None:
                object.__setattr__(self, name, _count(name, value))
        for name in ("stages", "workgroups"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, _count(name, getattr(self, name)))
        if (self.workgroups or 0) > MOST_SHARERS:
            raise ValueError(describe(f"The option workgroups is at most {MOST_SHARERS}, not {self.workgroups}."))
        if (self.stages or 0) > MOST_STAGES:
            raise ValueError(describe(f"The option stages is at most {MOST_STAGES}, not {self.stages}."))
        object.__setattr__(self, "seed", _count("seed", self.seed, least=0))
        if len(self.workgroup_shape) > 3 or prod(self.workgroup_shape) > LARGEST_WORKGROUP:
            limit = f"at most 3 dimensions and {LARGEST_WORKGROUP} workitems"
            raise ValueError(describe(f"A workgroup has {limit}, not {self.workgroup}."))
        if self.operands is not None:
            routes = tuple(self.operands) if isinstance(self.operands, (tuple, list)) else ()
            if len(routes) != 2 or not all(route in get_args(Route) for route in routes):
                cause = f"The option operands is a pair, each 'shared' or 'registers', not {self.operands!r}."
                raise ValueError(describe(cause))
            object.__setattr__(self, "operands", routes)
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in (None, *choices):
                listed = ", ".join(map(repr, choices))
                raise ValueError(describe(f"The option {name} is one of {listed}, not {getattr(self, name)!r}."))

    @property
    def tile_shape(self) -> tuple[int, ...]:
        return _as_tuple(self.tile)

    @property
    def workgroup_shape(self) -> tuple[int, ...]:
        return _as_tuple(self.workgroup)


# So that an error about an option names the user's line, and not this generated function's.
Config.__init__.__code__ = Config.__init__.__code__.replace(co_filename="<rocroller options>")


def _as_tuple(value: int | tuple[int, ...] | None) -> tuple[int, ...]:
    return () if value is None else value if isinstance(value, tuple) else (value,)


def _count(option: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)) or value < least:
        raise ValueError(describe(f"The option {option} takes whole numbers of {least} or more, not {value!r}."))
    return int(value)
