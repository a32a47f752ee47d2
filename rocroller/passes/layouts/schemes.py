"""Layouts for tiles that stream through memory, and for the operands and results of products."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import gcd, isqrt
from typing import NamedTuple

from rocroller.ir import dtypes
from rocroller.ir.dtypes import DType
from rocroller.ir.layouts import Digit, Layout
from rocroller.ir.nodes import Node
from rocroller.ir.packing import group_of
from rocroller.ir.target import SCALE_BLOCK, GroupScheme, MatrixInstruction, Target
from rocroller.passes.accesses import VECTOR_BYTES

_SEGMENT = 32  # adjacent elements that neighbouring lanes should cover, for whole memory transactions
_LINE_VECTORS = 8
_RESULT_RUN = 8  # adjacent results that a lane should hold, for one wide store
_SCALES_IN_WORD = 4


def _cdiv(a: int, b: int) -> int:
    return -(-a // b)


def _divisors(n: int) -> list[int]:
    small = [d for d in range(1, isqrt(n) + 1) if n % d == 0]
    return sorted({*small, *(n // d for d in small)})


def replicated(rank: int, threads: int) -> Layout:
    """One element, in every thread."""
    return Layout.of(rank, (), [Digit(None, threads)])


def blocked(
    sizes: Sequence[int],
    threads: int,
    order: Sequence[int],
    runs: Mapping[int, int],
    wave: int | None = None,
    segment: int = _SEGMENT,
) -> Layout:
    """Each thread holds `runs` adjacent elements, threads go along the axes in `order`, and the block repeats.

    Given a `wave`, no more threads than that go along the first axis, unless that saves registers. To save
    them, as few may go along it as cover a `segment` of elements."""

    def spread(first: int) -> Layout:
        slots = [Digit(axis, runs.get(axis, 1), 1) for axis in order]
        across, left = [], threads
        for axis in order:
            run = runs.get(axis, 1)
            count = next((d for d in _divisors(left) if d * run >= sizes[axis]), left)
            count = first if axis == order[0] else count
            across.append(Digit(axis, count, run))
            slots.append(Digit(axis, _cdiv(sizes[axis], run * count), run * count))
            left //= count
        return Layout.of(len(sizes), slots, [*across, Digit(None, left)])

    def cost(layout: Layout) -> tuple[int, bool]:
        return layout.slot_count, wave is not None and any(d.axis == order[0] and d.size > wave for d in layout.threads)

    if not sizes:
        return replicated(0, threads)
    size, run = sizes[order[0]], runs.get(order[0], 1)
    most = next((d for d in _divisors(threads) if d * run >= size), threads)
    counts = [d for d in _divisors(most) if d == most or d * run >= segment]
    return min(map(spread, reversed(counts)), key=cost)


def in_pairs(layout: Layout) -> Layout:
    """A blocked layout whose lanes step along its second axis after each cache line of the first. Where each writes
    half a vector to shared memory, transposed, two then fill a vector, and no bank is idle."""
    if len(layout.threads) < 2:
        return layout
    first, second, *others = layout.threads
    if first.size % _LINE_VECTORS or second.size % 2:
        return layout
    lines = first._replace(size=first.size // _LINE_VECTORS, stride=first.stride * _LINE_VECTORS)
    pairs = second._replace(size=second.size // 2, stride=second.stride * 2)
    threads = first._replace(size=_LINE_VECTORS), second._replace(size=2), lines, pairs, *others
    return Layout.of(layout.rank, layout.slots, threads)


def by_rows(sizes: Sequence[int], threads: int, along: int, across: int, together: int, banks: int) -> Layout:
    """As few threads to a row as can be, so that reducing it takes few shuffles. Up to `together` adjacent rows share
    their threads.

    Narrow rows of odd length may all start in nearly one bank. If the lanes along them are as many elements apart as
    there are rows among `banks` lanes, no more than two lanes meet in a bank."""
    rows = gcd(sizes[across], threads)
    each, run = threads // rows, gcd(sizes[across] // rows, together)
    down = Digit(across, run, 1), Digit(across, sizes[across] // rows // run, rows * run)
    pads_little = -sizes[along] % banks <= sizes[along] // 4
    apart = banks // each if together > 1 and 2 < each < banks and banks % each == 0 and pads_little else 1
    slots = Digit(along, apart, 1), Digit(along, _cdiv(sizes[along], each * apart), each * apart), *down
    return Layout.of(len(sizes), slots, (Digit(along, each, apart), Digit(across, rows, run)))


class Scheme(NamedTuple):
    """How a workgroup multiplies two tiles: each wave repeats one instruction along k, n and m.

    In every layout the slots of one instruction's operand are adjacent. A's groups of slots are numbered by (m, k), B's
    by (n, k) and D's by (m, n), the last fastest."""

    instruction: MatrixInstruction | None  # None: each lane multiplies and adds scalars
    swapped: bool  # the instruction computes the transpose, B.T @ A.T, which gives each lane a run along n
    repeats: tuple[int, int, int]  # m, n, k
    together: int  # steps along k whose operands one access moves
    a: Layout
    b: Layout
    d: Layout
    scales: tuple[Layout, ...] = ()  # a's and b's, with a slot for each of their groups

    def __repr__(self) -> str:
        return f"{self.instruction or 'fma'}{list(self.repeats)}{' swapped' if self.swapped else ''}"


class Operands(NamedTuple):
    """What a product multiplies."""

    types: tuple[DType, DType]
    has_scales: bool = False


def matrix_instruction(
    operands: Operands, depth: int, threads: int, rows: int, target: Target
) -> MatrixInstruction | None:
    """The smallest; or a deeper one that the tile fills; or a taller one, if each wave has its own among `rows`."""
    found = [
        row
        for row in target.matrix_instructions
        if row.operands == operands.types and (row.scales or not operands.has_scales) and threads % target.wave == 0
    ]

    def fits(row: MatrixInstruction) -> bool:
        if row.d == found[0].d:
            return row.a.shape[1] < 2 * depth
        return rows % (row.d.shape[0] * threads // target.wave) == 0 < rows

    return [found[0], *filter(fits, found[1:])][-1] if found else None


def _outer_product(lanes: int) -> tuple[Layout, Layout, Layout]:
    """Scalar multiply-adds across some lanes, described as a matrix instruction one element deep."""
    columns = min((d for d in _divisors(lanes) if d * d >= lanes), default=lanes)
    along_n, along_m = Digit(1, columns, 1), Digit(0, lanes // columns, 1)
    a, b = [Digit(None, along_n.size), along_m], [along_n, Digit(None, along_m.size)]
    return Layout.of(2, (), a), Layout.of(2, (), b), Layout.of(2, (), [along_n, along_m])


def _opened(digits: Sequence[Digit], axis: int, at: int, factor: int) -> list[Digit]:
    """The digits with a gap in the axis, for a new digit of size `factor` and stride `at`."""
    opened = []
    for digit in digits:
        if digit.axis != axis or digit.stride * digit.size <= at:
            opened.append(digit)
        else:
            below = max(at // digit.stride, 1)
            opened += Digit(axis, below, digit.stride), Digit(axis, digit.size // below, digit.stride * below * factor)
    return opened


def product_scheme(
    sizes: tuple[int, int, int],
    operands: Operands,
    threads: int,
    whole_rows: bool,
    across: tuple[bool, bool],
    target: Target,
) -> Scheme:
    """The scheme for tiles of at most (m, n, k). `whole_rows` keeps each row of the result within one wave if it can.
    `across` says of each operand that its elements are adjacent in memory across k, and not along it."""
    operand = operands.types[0]
    transposes = any(read.itemsize == operand.itemsize for read in target.shared_reads)
    # Fewer and larger instructions leave more time for a chained product's vector work, or for short transposing reads.
    is_busy = whole_rows or (transposes and any(across) and sizes[0] == sizes[1])
    wanted = sizes[2], threads, sizes[0] * is_busy, target
    instruction = matrix_instruction(operands, *wanted)
    if swapped := instruction is not None and instruction.d.run(0) > instruction.d.run(1):
        instruction = matrix_instruction(operands._replace(types=operands.types[::-1]), *wanted)
    a, b, d = instruction[2:5] if instruction else _outer_product(gcd(threads, target.wave))
    if swapped:
        a, b, d = (layout.with_axes((1, 0)) for layout in (b, a, d))
    unit = (*d.shape, a.shape[1])
    need_m, need_n, repeats_k = (_cdiv(size, one) for size, one in zip(sizes, unit, strict=True))
    waves = threads // d.thread_count

    def cost(waves_n: int) -> tuple[int, ...]:
        rows, columns = _cdiv(need_m, waves // waves_n), _cdiv(need_n, waves_n)
        return rows * columns, waves_n if whole_rows else rows * unit[0] + columns * unit[1], waves_n

    waves_n = min(_divisors(waves), key=cost)
    waves_m = waves // waves_n
    repeats_m, repeats_n = _cdiv(need_m, waves_m), _cdiv(need_n, waves_n)

    # Neither the order of the sum nor that of the columns matters, so a lane can take adjacent elements for several
    # instructions, and move them in one access. Reads that fetch whole vectors for other lanes do as well without.
    cooperative = any(
        r.itemsize == operand.itemsize and r.run * r.itemsize == VECTOR_BYTES for r in target.shared_reads
    )
    run_k, run_n = a.run(1), d.run(1)
    result_run = _RESULT_RUN if operand.itemsize < 4 else VECTOR_BYTES // dtypes.accumulator_of(operand).itemsize
    cooperative &= instruction is not None
    widen_k = 1 if cooperative else gcd(repeats_k, max(VECTOR_BYTES // operand.itemsize // run_k, 1))
    transposing = across[1] and transposes
    widen_n = 1 if cooperative or transposing else gcd(repeats_n, max(result_run // run_n, 1))
    widen_m = 1
    if operands.has_scales:  # blocks stay whole, and a lane takes adjacent rows, whose scales then share a word
        widen_k, run_n, widen_m, widen_n = 1, 1, gcd(repeats_m, _SCALES_IN_WORD), gcd(repeats_n, _SCALES_IN_WORD)

    def tiled(one: Layout, roles: str) -> Layout:
        slots, lanes = list(one.slots), list(one.threads)
        repeated: dict[str, list[Digit]] = {}
        for axis, role in enumerate(roles):
            at, factor, count, size = {
                "m": (1, widen_m, repeats_m, unit[0]),
                "n": (run_n, widen_n, repeats_n, unit[1]),
                "k": (run_k, widen_k, repeats_k, unit[2]),
                "s": (1, 1, repeats_k, unit[2] // SCALE_BLOCK),
            }[role]
            slots, lanes = _opened(slots, axis, at, factor), _opened(lanes, axis, at, factor)
            repeated[role] = [Digit(axis, factor, at), Digit(axis, count // factor, size * factor)]
        for role, count, stride in (("n", waves_n, unit[1] * repeats_n), ("m", waves_m, unit[0] * repeats_m)):
            lanes.append(Digit(roles.index(role), count, stride) if role in roles else Digit(None, count))
        return Layout.of(2, slots + [digit for role in "sknm" for digit in repeated.get(role, ())], lanes)

    repeats = repeats_m, repeats_n, repeats_k
    one = instruction.scales if instruction and operands.has_scales else None
    scales = (tiled(one, "ms"), tiled(one.with_axes((1, 0)), "sn")) if one else ()
    return Scheme(instruction, swapped, repeats, widen_k, tiled(a, "mk"), tiled(b, "kn"), tiled(d, "mn"), scales)


def operand_layouts(product: Node, scheme: Scheme) -> list[Layout]:
    """Those of a product's a and b as they are given, which may be packed; and of any scales."""
    layouts = [scheme.a, scheme.b, *scheme.scales]
    for side, dtype in enumerate(product.attrs.get("formats", ())):
        if dtype != product.args[side].dtype:
            packed = layouts[side].rescaled(1 - side, *group_of(dtype)[::-1])
            assert packed is not None
            layouts[side] = packed
    return layouts


def group_scheme(sizes: tuple[int, int, int], operands: Operands, threads: int, target: Target) -> GroupScheme | None:
    """The scheme with a group instruction, if the target has one and the tiles are tall enough for it."""
    instruction = next((row for row in target.group_instructions if row.operands == operands.types), None)
    if instruction is None or threads % instruction.threads or 2 * sizes[0] <= instruction.rows:
        return None
    groups, parts, one = threads // instruction.threads, _cdiv(sizes[0], instruction.rows), instruction.fragment
    along_m = gcd(groups, parts)
    along_n, repeats, steps = groups // along_m, parts // along_m, _cdiv(sizes[2], instruction.depth)
    columns = _cdiv(sizes[1], along_n * instruction.depth) * instruction.depth
    if columns > instruction.most_columns:
        return None
    rows, unit = one.d.shape
    waves = Digit(0, instruction.rows // rows, rows), Digit(0, along_m, instruction.rows * repeats)
    down = Digit(0, repeats, instruction.rows)
    a_slots = *one.a.slots, Digit(1, steps, instruction.depth), down
    a = Layout.of(2, a_slots, (*one.a.threads, *waves, Digit(None, along_n)))
    d_slots = *one.d.slots, Digit(1, columns // unit, unit), down
    d = Layout.of(2, d_slots, (*one.d.threads, *waves, Digit(1, along_n, columns)))
    return GroupScheme(instruction, (along_m, along_n), repeats, columns, steps, a, d)
