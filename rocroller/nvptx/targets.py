"""What the passes know of sm_80 and sm_90. The fragments are those of the PTX ISA's `mma` and `ldmatrix`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from rocroller.ir import dtypes, ops
from rocroller.ir.dtypes import DType
from rocroller.ir.layouts import Digit, Layout
from rocroller.ir.target import (
    BASE_ATOMICS,
    BASE_CASTS,
    BASE_PRIMITIVES,
    BankPhases,
    GroupInstruction,
    MatrixInstruction,
    Rates,
    SharedRead,
    Target,
    lanes_in_runs,
)

WAVE = 32
TYPE_NAMES = {
    **{dtype: f"s{8 * dtype.itemsize}" for dtype in dtypes.SIGNED},
    **{dtype: f"u{8 * dtype.itemsize}" for dtype in dtypes.UNSIGNED},
    **{dtype: f"f{8 * dtype.itemsize}" for dtype in dtypes.FLOATS},
    **dict.fromkeys(dtypes.MINIFLOATS | dtypes.NIBBLES, "b8"),
    dtypes.float8_e4m3fn: "e4m3",
    dtypes.float8_e5m2: "e5m2",
    dtypes.bfloat16: "bf16",
    dtypes.bool_: "pred",
}


def _mma(operand: DType, m: int, k: int) -> MatrixInstruction:
    """The m x 8 x k product. Four lanes share a row, each with one register's worth of k at a time."""
    run = max(4 // operand.itemsize, 1)
    along_k, rows = Digit(1, k // (4 * run), 4 * run), Digit(0, m // 8, 8)
    lanes = [Digit(1, 4, run), Digit(0, 8, 1)]
    a = Layout.of(2, [Digit(1, run, 1), rows, along_k], lanes)
    b = Layout.of(2, [Digit(1, run, 1), along_k], lanes).with_axes((1, 0))
    d = Layout.of(2, [Digit(1, 2, 1), rows], [Digit(1, 4, 2), Digit(0, 8, 1)])
    total, item = TYPE_NAMES[dtypes.accumulator_of(operand)], TYPE_NAMES[operand]
    return MatrixInstruction(f"mma.sync.aligned.m{m}n8k{k}.row.col.{total}.{item}.{item}.{total}", operand, a, b, d)


def _wgmma(a: DType, b: DType) -> GroupInstruction:
    depth = 32 // a.itemsize
    fragment = _mma(a, 16, depth)._replace(second=b)
    return GroupInstruction("wgmma.mma_async.sync.aligned", a, 4 * WAVE, 64, 256, depth, fragment)


def _ldmatrix(count: int, itemsize: int, transposes: bool) -> SharedRead:
    """Each eight lanes point at the 16-byte rows of a matrix, of which every lane gets one word."""
    each = 4 // itemsize

    def source(lane: Any, item: Any) -> tuple[Any, Any]:
        row, column = lane // 4, lane % 4 * each + item % each
        return (item // each * 8 + column, row) if transposes else (item // each * 8 + row, column)

    name = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposes}.shared.b16"
    return SharedRead(name, itemsize, count * each, 16 // itemsize, source)


_PHASES = {size: BankPhases(32, lanes_in_runs(WAVE, 128 // size)) for size in (4, 8, 16)}
_WIDE = (dtypes.int64, dtypes.uint64)

_SM_80 = Target(
    name="sm_80",
    wave=WAVE,
    compute_units=108,
    has_direct_copies=True,
    rates=Rates(1024, 32, 1400),
    shared_bytes=99 << 10,  # what every GPU that runs this code has
    lane_registers=255,
    unit_registers=64 << 10,
    most_workitems=(2**31 - 1) * 1024,
    matrix_instructions=(
        _mma(dtypes.float16, 16, 16),
        _mma(dtypes.bfloat16, 16, 16),
        _mma(dtypes.int8, 16, 32),
        _mma(dtypes.float64, 8, 4),
    ),
    shared_reads=tuple(_ldmatrix(count, *kind) for count in (4, 2) for kind in ((2, False), (2, True), (1, False))),
    read_phases=_PHASES,
    write_phases=_PHASES,
    primitives=BASE_PRIMITIVES | {(op, t) for op in (ops.MINIMUM, ops.MAXIMUM) for t in (dtypes.float32, *_WIDE)},
    casts=BASE_CASTS
    | {(dtypes.float32, dtypes.bfloat16)}
    | {pair for a in _WIDE for b in (dtypes.float32, dtypes.float64) for pair in ((a, b), (b, a))},
    atomics=BASE_ATOMICS,
)
_SM_90 = replace(
    _SM_80,
    name="sm_90",
    compute_units=132,
    rates=Rates(2048, 52, 2000),
    shared_bytes=227 << 10,
    group_instructions=(
        *(_wgmma(operand, operand) for operand in (dtypes.float16, dtypes.bfloat16)),
        *(_wgmma(a, b) for a in dtypes.OCP_FLOAT8 for b in dtypes.OCP_FLOAT8),
    ),
    casts=_SM_80.casts | {(dtypes.float8_e4m3fn, dtypes.float32)},  # the reverse saturates, as `astype` does not
    largest_cluster=16,
    starts_early=True,
    has_copy_engine=True,
)

TARGETS: dict[str, Target] = {target.name: target for target in (_SM_80, _SM_90)}
