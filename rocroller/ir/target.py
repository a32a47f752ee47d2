"""What the passes know of a chip. Each back end fills these in; nothing above it asks which vendor it is."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from rocroller.ir import dtypes, ops
from rocroller.ir.dtypes import DType
from rocroller.ir.layouts import Layout
from rocroller.ir.loop_costs import Chip
from rocroller.ir.ops import Op

SCALE_BLOCK = 32  # elements that share a scale in a matrix instruction
UNIT_SCALE = 127  # in E8M0


class MatrixInstruction(NamedTuple):
    """d = a @ b + c across one wave. The layouts' slots are the operands' items, from the lowest bits up."""

    name: str
    operand: DType
    a: Layout  # (m, k)
    b: Layout  # (k, n)
    d: Layout  # (m, n), and c's
    second: DType | None = None  # b's type, if it is not a's
    scales: Layout | None = None  # (m, k // SCALE_BLOCK), if it can take them; b's are laid out as the transpose

    @property
    def operands(self) -> tuple[DType, DType]:
        return self.operand, self.operand if self.second is None else self.second

    def __repr__(self) -> str:
        return self.name


class GroupInstruction(NamedTuple):
    """d += a @ b across several waves, in the background, with b in shared memory and a there or in registers.

    Each wave holds the fragments of `fragment`, side by side for as many columns as there are."""

    name: str
    operand: DType
    threads: int
    rows: int
    most_columns: int
    depth: int
    fragment: MatrixInstruction

    @property
    def operands(self) -> tuple[DType, DType]:
        return self.fragment.operands

    def __repr__(self) -> str:
        return self.name


class Piece(NamedTuple):
    """The instructions of a GroupScheme that run as one batch."""

    repeats: range
    columns: range
    steps: range


class GroupScheme(NamedTuple):
    """How a workgroup multiplies two tiles with a group instruction."""

    instruction: GroupInstruction
    groups: tuple[int, int]  # along m, the fastest, and along n
    repeats: int  # instructions of one group along m
    columns: int  # of one group
    steps: int  # instructions along k
    a: Layout
    d: Layout

    @property
    def whole(self) -> Piece:
        return Piece(range(self.repeats), range(self.columns), range(self.steps))

    def slots(self, piece: Piece) -> slice:
        """Those of d that it sums into. A piece of several repeats has all the columns."""
        first, last = (m * self.columns + n for m, n in ((piece.repeats[at], piece.columns[at]) for at in (0, -1)))
        rows, threads = self.instruction.rows, self.instruction.threads
        return slice(first * rows // threads, (last + 1) * rows // threads)

    def __repr__(self) -> str:
        return f"{self.instruction}[{self.repeats}, {self.columns} columns, {self.steps}] in {list(self.groups)} groups"


class SharedRead(NamedTuple):
    """A read of shared memory in which lanes fetch for each other.

    Each lane points at `run` adjacent items. `source(lane, item)` gives, on ints or arrays, the lane whose run holds a
    lane's item, and its place in that run."""

    name: str
    itemsize: int
    items: int  # that each lane receives
    run: int
    source: Callable[[Any, Any], tuple[Any, Any]]

    def __repr__(self) -> str:
        return self.name


class BankPhases(NamedTuple):
    """How shared memory serves an access: each group of lanes takes as many cycles as its busiest 4-byte bank."""

    banks: int
    groups: tuple[tuple[int, ...], ...]


class Rates(NamedTuple):
    """What the chip can do in a cycle, for choosing tiles."""

    multiply_adds: int  # of 16-bit floats, on a compute unit
    load_bytes: int  # that reach a compute unit
    memory_bytes: int  # to or from memory, for the whole chip


def lanes_in_runs(wave: int, run: int) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(range(first, first + run)) for first in range(0, wave, run))


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    wave: int  # lanes
    compute_units: int
    rates: Rates
    shared_bytes: int  # that a workgroup may use
    lane_registers: int  # 32-bit registers that one lane may use
    unit_registers: int  # those of all the lanes on a compute unit
    most_workitems: int  # in one launch
    matrix_instructions: tuple[MatrixInstruction, ...]  # of each operand type, the smallest first
    shared_reads: tuple[SharedRead, ...]  # the widest first
    read_phases: Mapping[int, BankPhases]  # by bytes per lane: 4 (and fewer), 8 and 16
    write_phases: Mapping[int, BankPhases]
    primitives: frozenset[tuple[Op, DType]]  # elementwise operations, by the type of their last operand
    casts: frozenset[tuple[DType, DType]]  # from, to
    atomics: frozenset[tuple[str, DType]]
    group_instructions: tuple[GroupInstruction, ...] = ()
    chiplets: int = 1  # each has its own L2 cache, and workgroups are dealt to them in turn
    largest_cluster: int = 1  # of workgroups that run together and can read each other's shared memory
    has_direct_copies: bool = False  # of a vector from global to shared memory, in the background
    loses_fine_grained_atomics: bool = False  # in managed or host memory, all that PCIe does not carry
    flushes_halves: bool = False  # its products of 16-bit floats take subnormal numbers for zero
    scales_in_turns: bool = False  # the back end scales each product's result as it comes, in the order of the code
    starts_early: bool = False  # a launch may begin before the stream's last one ends, and its code waits for that
    has_copy_engine: bool = False  # that fetches a box of a TensorMap into shared memory

    def chip(self, uses_engine: bool) -> Chip:
        sizes = self.shared_bytes, 4 * self.unit_registers
        return Chip(self.compute_units, *self.rates, *sizes, int(self.has_direct_copies), int(uses_engine))

    def producers(self, workgroup: int) -> int:
        """The workitems that can join a lone workgroup to drive the copy engine.

        One wave where registers are to spare. Where they have just run out, a group, which can give up its own."""
        spare = self.unit_registers // (self.lane_registers + 1) - workgroup
        if spare < 0 or not self.has_copy_engine:
            return 0
        return self.wave if spare else self.group_instructions[0].threads

    def __repr__(self) -> str:
        return self.name


_WORDS = (dtypes.int32, dtypes.uint32, dtypes.int64, dtypes.uint64)
_REALS = (dtypes.float32, dtypes.float64)
_ARITHMETIC = (ops.ADD, ops.SUBTRACT, ops.MULTIPLY, ops.NEGATIVE, *ops.COMPARISONS)
_LOGIC = (ops.AND, ops.OR, ops.XOR, ops.INVERT)
_ROUNDINGS = (ops.FLOOR, ops.CEIL, ops.TRUNC, ops.RINT)
_NATIVE = (ops.NATIVE_EXP2, ops.NATIVE_LOG2, ops.NATIVE_RECIPROCAL, ops.NATIVE_RSQRT)

# What every back end selects. Passes expand all else into these, unless a target lists it too.
# DIVIDE and SQRT round correctly. Scalars narrower than 32 bits are only chosen, cast, packed and moved.
BASE_PRIMITIVES = frozenset(
    [(op, t) for op in (*_ARITHMETIC, *_LOGIC, ops.SHIFT_LEFT, ops.SHIFT_RIGHT) for t in _WORDS]
    + [(op, t) for op in (ops.MINIMUM, ops.MAXIMUM) for t in _WORDS[:2]]
    + [(op, dtypes.uint32) for op in (ops.MULTIPLY_HIGH, ops.LEADING_ZEROS)]
    + [(op, t) for op in (*_ARITHMETIC, *_ROUNDINGS, ops.FMA, ops.ABSOLUTE) for t in _REALS]
    + [(op, t) for op in (ops.DIVIDE, ops.SQRT, ops.FMIN, ops.FMAX) for t in _REALS]
    + [(op, dtypes.float32) for op in _NATIVE]
    + [(op, dtypes.bool_) for op in _LOGIC]
    + [(op, t) for op in (ops.WHERE, ops.BITCAST) for t in dtypes.SUPPORTED - {dtypes.bool_}]
)
# A float becomes an integer by truncation, saturating, with NaN giving anything.
BASE_CASTS = frozenset(
    [(a, b) for a in _WORDS for b in _WORDS]
    + [pair for a in dtypes.INTEGERS if a.itemsize < 4 for b in _WORDS[:2] for pair in ((a, b), (b, a))]
    + [pair for a in _WORDS[:2] for b in _REALS for pair in ((a, b), (b, a))]
    + [pair for a in (dtypes.float16, dtypes.float64) for pair in ((a, dtypes.float32), (dtypes.float32, a))]
    + [(dtypes.bfloat16, dtypes.float32)]
)
BASE_ATOMICS = frozenset(
    [(kind, t) for kind in ops.ATOMIC_KINDS for t in _WORDS]
    + [(kind, t) for kind in ("add", "exchange") for t in _REALS]
)
