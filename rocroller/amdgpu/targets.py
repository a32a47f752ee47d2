"""The table of processors: all that differs between them. Importing this builds no instruction table."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from rocroller.amdgpu.features import Feature
from rocroller.ir import dtypes, ops
from rocroller.ir.dtypes import DType
from rocroller.ir.layouts import Digit, Layout
from rocroller.ir.target import (
    BASE_ATOMICS,
    BASE_CASTS,
    BASE_PRIMITIVES,
    SCALE_BLOCK,
    BankPhases,
    MatrixInstruction,
    Rates,
    SharedRead,
    Target,
    lanes_in_runs,
)

WAVE = 64
SIMDS = 4  # on a compute unit
TYPE_NAMES = {
    dtypes.float16: "f16",
    dtypes.bfloat16: "bf16",
    dtypes.int8: "i8",
    dtypes.int32: "i32",
    dtypes.uint32: "u32",
    dtypes.int64: "i64",
    dtypes.uint64: "u64",
    dtypes.float32: "f32",
    dtypes.float64: "f64",
    # The same opcodes mean FNUZ or OCP, by the processor.
    **dict(zip(dtypes.FNUZ_FLOAT8 + dtypes.OCP_FLOAT8, ("fp8", "bf8") * 2, strict=True)),
}

# By their numbers in an f8f6f4 instruction.
F8F6F4 = (*dtypes.OCP_FLOAT8, dtypes.float6_e2m3fn, dtypes.float6_e3m2fn, dtypes.float4_e2m1fn)


def _mfma(operand: DType, side: int, k: int) -> MatrixInstruction:
    """The side x side x k product. Each group of `side` lanes holds a share of k, and of the result's rows."""
    groups = WAVE // side
    items = k // groups
    a = Layout.of(2, [Digit(1, items, 1)], [Digit(0, side, 1), Digit(1, groups, items)])
    slot_rows, group_rows = (4, 1) if operand == dtypes.float64 else (1, 4)
    slots = [Digit(0, 4, slot_rows), Digit(0, side // (4 * groups), 4 * groups)]
    d = Layout.of(2, slots, [Digit(1, side, 1), Digit(0, groups, group_rows)])
    name = f"v_mfma_{TYPE_NAMES[dtypes.accumulator_of(operand)]}_{side}x{side}x{k}_{TYPE_NAMES[operand]}"
    return MatrixInstruction(name, operand, a, a.with_axes((1, 0)), d)


def _matrix_instructions(half_depth: int, byte_depth: int) -> tuple[MatrixInstruction, ...]:
    halves = (dtypes.float16, dtypes.bfloat16)
    depths = dict.fromkeys(halves, half_depth) | {dtypes.int8: byte_depth, dtypes.float32: 4, dtypes.float64: 4}
    small = [_mfma(operand, 16, k) for operand, k in depths.items()]
    return (*small, *(_mfma(operand, 32, half_depth // 2) for operand in halves))


def _float8_instructions(types: tuple[DType, ...]) -> tuple[MatrixInstruction, ...]:
    first = [_mfma(operand, 16, 32) for operand in types]
    return tuple(one._replace(name=f"{one.name}_{TYPE_NAMES[b]}", second=b) for one in first for b in types)


def _f8f6f4_instructions() -> tuple[MatrixInstruction, ...]:
    """A lane holds one block of a 6- or 4-bit operand, but halves of two blocks of an 8-bit one."""
    one, rows = _mfma(dtypes.float8_e5m2, 16, 4 * SCALE_BLOCK), Digit(0, 16, 1)
    halves = Layout.of(2, [Digit(1, 16, 1), Digit(1, 2, 64)], [rows, Digit(1, 4, 16)])
    a = {dtype: one.a if dtype in dtypes.PACKED_WIDTHS else halves for dtype in F8F6F4}
    b = {dtype: layout.with_axes((1, 0)) for dtype, layout in a.items()}
    name, scales = "v_mfma_f32_16x16x128_f8f6f4", Layout.of(2, (), [rows, Digit(1, 4, 1)])
    return tuple(MatrixInstruction(name, x, a[x], b[y], one.d, y, scales) for x, y in product(F8F6F4, repeat=2))


def _float8_casts(types: Iterable[DType]) -> frozenset[tuple[DType, DType]]:
    return frozenset(pair for each in types for pair in ((each, dtypes.float32), (dtypes.float32, each)))


def _transposed_halves(lane: Any, item: Any) -> tuple[Any, Any]:
    return lane // 16 * 16 + 4 * item + lane % 16 // 4, lane % 4


def _in_fours(*groups: Iterable[int]) -> tuple[tuple[int, ...], ...]:
    """Groups of lanes, given the first lane of each four. The upper half of the wave repeats the lower."""
    return tuple(tuple(half + first + n for first in group for n in range(4)) for half in (0, 32) for group in groups)


_IN_RUNS = {size: BankPhases(32, lanes_in_runs(WAVE, 128 // size)) for size in (4, 8, 16)}

# gfx90a and gfx942 read four dwords so, and every processor three.
PAIRED_FOURS = BankPhases(32, _in_fours((0, 20), (4, 16), (8, 28), (12, 24)))


class Chip(NamedTuple):
    """What the timing model knows of the product that stands for a processor. Sources are named as in `costs`.

    Bandwidths are peaks, in bytes per cycle at the peak clock."""

    name: str
    memory_bandwidth: float  # data sheets: of the whole chip
    l2_bandwidth: float  # assumed: a compute unit's part of 16 or 32 channels, each of 128 bytes
    line: int  # Gluon: the L1 takes as long over a part of a line as over all of it. assumed for gfx90a
    loads_in_flight: int  # Gluon: the bytes of the L1, and of a queue of twelve 1 KiB loads before it
    lds_unit: int  # guide: in which LDS is allocated
    lds_data_queue: int  # rocRoller: the addresses and dwords of data that may wait at a port
    transcendental_cycles: int  # LLVM: quarter rate; Gluon for gfx950
    mfma_holds_valu: int  # calculator: cycles; Gluon for gfx950


class Processor(NamedTuple):
    target: Target  # what the passes know
    machine: int  # its number in an ELF header
    lds_address_bits: int  # of M0, in a load to LDS
    features: frozenset[Feature]
    chip: Chip


_CDNA = partial(
    Target,
    wave=WAVE,
    lane_registers=512,
    unit_registers=512 * WAVE * SIMDS,
    most_workitems=(1 << 32) - 1,
    shared_reads=(),
    read_phases=_IN_RUNS | {16: PAIRED_FOURS},
    write_phases=_IN_RUNS,
    primitives=BASE_PRIMITIVES | {(ops.MINIMUM, dtypes.float32), (ops.MAXIMUM, dtypes.float32)},
    atomics=BASE_ATOMICS,
    scales_in_turns=True,
)
_SINCE_CDNA3 = frozenset(
    {Feature.FMA_LITERALS, Feature.WIDE_INTEGERS, Feature.FLOAT8}
    | {Feature.GLOBAL_LOADS_TO_LDS, Feature.MORE_FLOAT_ATOMICS, Feature.SCOPES, Feature.ARCHITECTED_SCRATCH}
    | {Feature.CDNA3_MFMA, Feature.FORWARDING_HAZARDS}
)

_TABLE = (
    Processor(
        _CDNA(
            name="gfx90a",
            compute_units=110,
            rates=Rates(512, 28, 941),
            shared_bytes=64 << 10,
            matrix_instructions=_matrix_instructions(16, 16),
            casts=BASE_CASTS,
            loses_fine_grained_atomics=True,
            flushes_halves=True,
        ),
        machine=0x3F,
        lds_address_bits=16,
        features=frozenset(
            {Feature.MAD_F32, Feature.CDNA2_MFMA, Feature.F32_ON_XDL, Feature.GLC, Feature.ATOMICS_FLUSH_F32}
            | {Feature.F64_MFMA_IS_NO_WAIT_STATE, Feature.MISREADS_SHIFT_COUNTS}
        ),
        chip=Chip("one die of an MI250X", 1.6e12 / 1.7e9, 32 * 128 / 110, 64, 28 << 10, 512, 16, 16, 4),
    ),
    Processor(
        _CDNA(
            name="gfx942",
            compute_units=304,
            chiplets=8,
            rates=Rates(1024, 44, 2524),
            shared_bytes=64 << 10,
            matrix_instructions=_matrix_instructions(16, 32) + _float8_instructions(dtypes.FNUZ_FLOAT8),
            casts=BASE_CASTS | _float8_casts(dtypes.FNUZ_FLOAT8),
        ),
        machine=0x4C,
        lds_address_bits=16,
        features=_SINCE_CDNA3 | {Feature.XF32_MFMA, Feature.FNUZ, Feature.WIDENS_FLOAT8_ONLY_BY_SDWA},
        chip=Chip("MI300X", 5.3e12 / 2.1e9, 16 * 128 / 38, 128, 44 << 10, 512, 10, 16, 4),
    ),
    Processor(
        _CDNA(
            name="gfx950",
            compute_units=256,
            chiplets=8,
            has_direct_copies=True,
            rates=Rates(2048, 44, 3333),
            shared_bytes=160 << 10,
            matrix_instructions=_matrix_instructions(32, 64)
            + _float8_instructions(dtypes.OCP_FLOAT8)
            + _f8f6f4_instructions(),
            shared_reads=(SharedRead("ds_read_b64_tr_b16", 2, 4, 4, _transposed_halves),),
            read_phases={
                4: _IN_RUNS[4],
                8: BankPhases(64, lanes_in_runs(WAVE, 32)),
                16: BankPhases(64, _in_fours((0, 12, 20, 24), (4, 8, 16, 28))),
            },
            casts=BASE_CASTS
            | _float8_casts(dtypes.OCP_FLOAT8)
            | {(dtypes.float32, dtypes.bfloat16)}
            | {(narrow, dtypes.float32) for narrow in (dtypes.float4_e2m1fn, dtypes.float8_e8m0fnu)},
        ),
        machine=0x4F,
        lds_address_bits=18,
        features=_SINCE_CDNA3
        | {Feature.BIT_OPERATIONS, Feature.MINIMUM3, Feature.LANE_SWAPS, Feature.HALF_CONVERSIONS, Feature.BF16_DOTS}
        | {Feature.MICROSCALING, Feature.TRANSPOSED_READS, Feature.WIDE_LOADS_TO_LDS, Feature.BF16_BUFFER_ATOMICS}
        | {Feature.DEEP_MFMA, Feature.HALF_RATE_F64_MFMA, Feature.PACKED_F32_EXCLUDES_MFMA, Feature.LATE_XDL_RESULTS}
        | {Feature.LOSES_HIGH_WORDS},
        chip=Chip("MI355X", 8.0e12 / 2.4e9, 16 * 128 / 32, 128, 44 << 10, 1280, 10, 8, 8),
    ),
)
PROCESSORS = {processor.target.name: processor for processor in _TABLE}
TARGETS = {name: processor.target for name, processor in PROCESSORS.items()}


def has(processor: str, feature: Feature) -> bool:
    return feature in PROCESSORS[processor].features
