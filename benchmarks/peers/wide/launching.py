"""Launching Triton's AMD code on our emulator, or under our cycle model.

Every number that a kernel takes is a constant, so Triton is specialised on all sizes, as under torch.compile."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import rocroller as rr
from benchmarks.peers.triton_amd import Case, compile_case
from rocroller.amdgpu.targets import TARGETS

_POINTERS = {"float16": "*fp16", "float32": "*fp32", "int32": "*i32", "int64": "*i64", "uint64": "*u64"}
_compiled = {}


class Unsuitable(Exception):
    """A choice of tiles does not fit these sizes, or this chip."""


class Peer(NamedTuple):
    function: Callable  # takes a launcher, the arrays, and then the items of one choice
    choices: tuple[tuple, ...]


PEERS: dict[str, Peer] = {}


def tries(*choices):
    def register(function):
        PEERS[function.__name__] = Peer(function, choices)
        return function

    return register


def size_of(x):
    return math.prod(x.shape)


class Emulating:
    def __init__(self, target):
        self.target = target

    def empty(self, shape, dtype=np.float32):
        return np.full(shape, 99, dtype)  # not zeros, which would hide a sum that nobody cleared

    def __call__(self, function, grid, *args, waves=4, **options):
        """Arrays come before numbers."""
        arrays = [x for x in args if hasattr(x, "shape")]
        constants = dict(zip(function.arg_names[len(arrays) :], args[len(arrays) :], strict=True))
        case = Case(
            function, " ".join(_POINTERS[x.dtype.name] for x in arrays), constants, options | {"num_warps": waves}
        )
        if (key := repr((case, self.target))) not in _compiled:
            _compiled[key] = compile_case(case, self.target)
        code, about = _compiled[key].asm["hsaco"], _compiled[key].metadata
        if about.shared > TARGETS[self.target].shared_bytes:
            raise Unsuitable
        self.launch(code, about.name, grid, 64 * waves, [*arrays, None, None], about.shared)

    def launch(self, *launch):
        rr.emulator.run(*launch)


class Modelling(Emulating):
    cycles = 0

    def empty(self, shape, dtype=np.float32):
        return rr.spec(shape, dtype)

    def launch(self, code, name, grid, workgroup, args, shared):
        blanks = [
            x if x is None or isinstance(x, np.ndarray) else rr.emulator.Blank(size_of(x) * x.dtype.itemsize)
            for x in args
        ]
        self.cycles += rr.emulator.profile(code, name, grid, workgroup, blanks, shared).cycles


def modelled_cycles(name, target, args):
    """By each choice that suits."""
    function, choices = PEERS[name]
    cycles = {}
    for choice in choices:
        try:
            function(run := Modelling(target), *args, *choice)
        except Unsuitable:
            continue
        cycles[choice] = run.cycles
    return cycles
