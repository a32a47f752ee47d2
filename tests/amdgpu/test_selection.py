"""Every operation of the lane program, on the emulator, against NumPy."""

import functools
import itertools

import ml_dtypes
import numpy as np
import pytest

from rocroller.amdgpu.targets import TARGETS
from rocroller.ir import dtypes, ops
from rocroller.ir.dtypes import PACKED_WIDTHS
from rocroller.ir.errors import CompilerBug
from rocroller.ir.nodes import Buffer, Role
from tests.amdgpu.lane_programs import Lanes, for_llvm, mnemonics

I32, U32, I64, F32, F64 = dtypes.int32, dtypes.uint32, dtypes.int64, dtypes.float32, dtypes.float64
NATIVE = (ops.NATIVE_EXP2, ops.NATIVE_LOG2, ops.NATIVE_RECIPROCAL, ops.NATIVE_RSQRT)
WORKGROUP = 256
every_target = pytest.mark.parametrize("target", TARGETS)


def awkward(dtype, seed, count=WORKGROUP):
    """Half are edge cases, and half any bits at all."""
    random = np.random.default_rng(seed)
    if dtype in dtypes.FLOATS:
        info = ml_dtypes.finfo(dtype)
        edges = [0, -0.0, 1, -1, 0.5, 2.5, -3.5, np.inf, -np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal]
    else:
        edges = [0, 1, 2, 64, 65, np.iinfo(dtype).max, np.iinfo(dtype).min, np.iinfo(dtype).max // 2 + 1]
    anything = random.integers(0, 1 << PACKED_WIDTHS.get(dtype, 8), count * dtype.itemsize, np.uint8).view(dtype)
    with np.errstate(invalid="ignore"):
        anything[anything != anything] = 3  # a signalling NaN is not worth agreeing on
    return np.where(random.random(count) < 0.5, random.choice(np.array(edges, dtype), count), anything)


def kinds_of(lanes, array, first):
    """As a value in each lane, as an argument, and as a constant."""
    yield lanes.input(array)
    if array.dtype.itemsize >= 4:
        yield lanes.scalar(array[first], array.dtype)
    yield lanes.constant(array[first + 1].item(), array.dtype)


def operands_for(op, dtype, seed):
    arrays = [awkward(dtype, seed + n) for n in range(op.arity)]
    if op in (ops.SHIFT_LEFT, ops.SHIFT_RIGHT):
        arrays[1] %= 8 * dtype.itemsize
    if op is ops.LEADING_ZEROS:
        arrays[0] |= 1
    if op is ops.FMA and dtype == F64:  # the evaluator rounds twice, which shows where a product lies on a tie
        arrays[:2] = [(array.view(I64) & -1 << 27).view(F64) for array in arrays[:2]]
    return arrays


@every_target
@pytest.mark.parametrize("dtype", [I32, U32, I64, dtypes.uint64, F32, F64], ids=str)
def test_primitives_take_any_mix_of_vector_scalar_and_constant_operands(checked, target, dtype):
    primitives = {op for op, each in TARGETS[target].primitives if each == dtype} - {ops.WHERE, ops.BITCAST, *NATIVE}
    lanes = Lanes(target, WORKGROUP)
    for seed, op in enumerate(sorted(primitives, key=repr)):
        choices = [list(kinds_of(lanes, array, seed)) for array in operands_for(op, dtype, seed)]
        lanes.output(*[lanes.apply(op, *args) for args in itertools.product(*choices)])
    checked(lanes)


@every_target
def test_trees_of_extremes_treat_nan_as_numpy_does(checked, target):
    lanes, random = Lanes(target, WORKGROUP), np.random.default_rng(0)
    data = random.normal(size=(3, WORKGROUP, 4)).astype(F32)
    for special in (np.nan, -np.nan, np.inf, -np.inf, 3e38):
        data[random.random(data.shape) < 0.02] = special
    words = [lanes.extract(vector, n, F32) for vector in map(lanes.input, data.view(U32)) for n in range(4)]
    operands = [*words[:4], *(lanes.apply(ops.ABSOLUTE, x) for x in words[4:7]), *words[7:], lanes.scalar(1, F32)]
    for op in (ops.MINIMUM, ops.MAXIMUM, ops.FMIN, ops.FMAX):
        lanes.output(*[functools.reduce(functools.partial(lanes.apply, op), operands[:n]) for n in range(2, 14)])
    names = mnemonics(checked(lanes))
    assert sum("max" in name for name in names) == 2 * sum(n // 2 for n in range(2, 14))


@every_target
def test_packed_arithmetic_repeats_either_half_of_a_pair_in_any_place(checked, target):
    lanes = Lanes(target)
    x, y = (lanes.input(np.random.default_rng(seed).normal(size=(64, 2)).astype(F32).view(U32)) for seed in range(2))
    pair = [lanes.extract(x, n, F32) for n in range(2)]
    repeated = [*(lanes.extract(y, n, F32) for n in range(2)), lanes.scalar(3, F32), lanes.scalar(5, F32)]
    for op in (ops.ADD, ops.SUBTRACT, ops.MULTIPLY, ops.FMA):
        for place, others in itertools.product(range(op.arity), itertools.product(repeated, repeat=op.arity - 1)):
            lanes.output(*[lanes.apply(op, *others[:place], half, *others[place:]) for half in pair])
    assert sum(name.startswith("v_pk_") for name in mnemonics(checked(lanes))) == 3 * 2 * 4 + 3 * 16


def test_gfx90a_shifts_by_a_vector_of_counts_in_halves(checked):
    """Its own 64-bit shifts fail if the count happens to be allocated the last VGPR."""
    lanes = Lanes("gfx90a")
    for dtype in (I64, dtypes.uint64):
        x, count = lanes.input(awkward(dtype, 0, 64)), lanes.input(np.arange(64, dtype=dtype))
        lanes.output(*[lanes.apply(op, x, count) for op in (ops.SHIFT_LEFT, ops.SHIFT_RIGHT)])
    assert not {"v_lshlrev_b64", "v_lshrrev_b64", "v_ashrrev_i64"} & set(mnemonics(checked(lanes)))


@every_target
def test_native_functions_are_as_accurate_as_promised(checked, target):
    lanes = Lanes(target, WORKGROUP)
    x = lanes.input(np.geomspace(1e-3, 100, WORKGROUP, dtype=F32))
    lanes.output(*[lanes.apply(op, x) for op in NATIVE])
    checked(lanes, rtol=2**-22, atol=2**-22)


@every_target
def test_casts_agree_with_numpy(checked, target):
    lanes = Lanes(target, WORKGROUP)
    for seed, (source, wanted) in enumerate(sorted(TARGETS[target].casts, key=str)):
        array = awkward(source, seed)
        if source in dtypes.FLOATS and wanted in dtypes.INTEGERS:
            array = np.random.default_rng(seed).uniform(np.iinfo(wanted).min / 2, 2**30, WORKGROUP).astype(source)
        if source != wanted:
            lanes.output(*[lanes.cast(x, wanted) for x in kinds_of(lanes, array, 0)])
    checked(lanes)


@every_target
@pytest.mark.parametrize("dtype", [dtypes.float16, dtypes.bfloat16], ids=str)
def test_halves_are_unpacked_converted_stored_and_packed(checked, target, dtype):
    lanes = Lanes(target, WORKGROUP)
    word = lanes.input(awkward(dtype, 0, 2 * WORKGROUP).view(U32))
    halves = [lanes.emit(ops.UNPACK, (word,), dtype, item=item) for item in range(2)]
    singles = [lanes.cast(half, F32) for half in halves]
    lanes.output(*halves)
    lanes.output(*singles, lanes.apply(ops.FMA, *singles, singles[0]))
    lanes.output(lanes.emit(ops.PACK, halves[::-1], U32), lanes.emit(ops.PACK, halves, U32))
    if (F32, dtype) in lanes.target.casts:
        rounded = [lanes.cast(lanes.input(awkward(F32, seed)), dtype) for seed in range(2)]
        lanes.write(lanes.array(np.zeros(2 * WORKGROUP, dtype)), lanes.emit(ops.PACK, rounded, U32))
    checked(lanes)


@every_target
@pytest.mark.parametrize("wide", [False, True], ids=["int32", "int64"])
def test_inactive_lanes_load_zero_and_store_nothing(checked, target, wide):
    lanes = Lanes(target, 100, 3)
    some = lanes.apply(ops.LESS, lanes.input(awkward(I32, 0, 300)), 2)
    whole = lanes.apply(ops.NOT_EQUAL, lanes.group, 1)
    for active in (some, whole, lanes.apply(ops.AND, some, whole), lanes.constant(False, dtypes.bool_)):
        for dtype, shape in ((dtypes.int8, ()), (dtypes.uint16, ()), (F32, ()), (I64, ()), (U32, (4,))):
            source, copy = (lanes.array(awkward(dtype, seed, 12000)) for seed in range(2))
            value = lanes.read(source, dtype, shape, active, 8208, wide)
            lanes.output(value)
            lanes.write(copy, value, active, 4096, wide)
    checked(lanes)


@every_target
@pytest.mark.parametrize("wide", [False, True], ids=["int32", "int64"])
def test_atomics_update_memory_and_give_the_old_value(checked, target, wide):
    lanes = Lanes(target)
    active = lanes.apply(ops.LESS, lanes.item, 50)
    for seed, (kind, dtype) in enumerate(sorted(TARGETS[target].atomics, key=str)):
        random = np.random.default_rng(seed)
        old, *operands = (random.integers(-2, 2, 64).astype(dtype) for _ in range(2 + (kind == "cas")))
        args = (*lanes.own_place(dtype.itemsize, wide), active, *map(lanes.input, operands))
        buffer = lanes.array(old)
        first, _ = (lanes.emit(ops.GLOBAL_ATOMIC, args, dtype, buffer=buffer, immediate=0, kind=kind) for _ in range(2))
        lanes.write(lanes.array(np.zeros(64, dtype)), first, active)
    names = [name for name in mnemonics(checked(lanes)) if "atomic" in name]
    assert 2 * sum(name.endswith("_rtn") for name in names) == len(names)


@every_target
def test_shuffles_reach_every_lane(checked, target):
    lanes = Lanes(target, 128)
    x = lanes.input(awkward(I32, 0, 128))
    lanes.output(*[lanes.emit(ops.SHUFFLE_XOR, (x,), I32, mask=mask) for mask in range(64)])
    partners = (lanes.emit(ops.SHUFFLE_XOR, (x,), I32, mask=mask) for mask in range(1, 64))
    lanes.output(*[lanes.apply(ops.MAXIMUM, x, partner) for partner in partners])
    y = lanes.input(awkward(F32, 0, 128))
    for op in (ops.ADD, ops.MINIMUM, ops.MAXIMUM, ops.FMAX):
        lanes.output(*[lanes.apply(op, y, lanes.emit(ops.SHUFFLE_XOR, (y,), F32, mask=1 << n)) for n in range(6)])
    sources = kinds_of(lanes, np.random.default_rng(0).integers(0, 64, 128, I32), 0)
    lanes.output(*[lanes.emit(ops.SHUFFLE, (x, lane), I32) for lane in sources])
    checked(lanes)


@every_target
def test_matrix_instructions_have_the_layouts_that_targets_state(checked, target):
    lanes, random = Lanes(target, 128), np.random.default_rng(0)

    def matrix(layout, dtype):
        items = random.integers(-4, 5, (128, layout.slot_count)).astype(dtype)
        if width := PACKED_WIDTHS.get(dtype):
            bits = np.unpackbits(items.view(np.uint8)[..., None], axis=2, count=width, bitorder="little")
            items = np.packbits(bits.reshape(128, -1), axis=1, bitorder="little")
        words = items.view(U32)
        if words.shape[1] > 4:
            return lanes.vector(*[lanes.input(column) for column in words.T])
        return lanes.input(words if words.shape[1] > 1 else words[:, 0])

    for each in lanes.target.matrix_instructions:
        a, b = matrix(each.a, each.operand), matrix(each.b, each.operands[1])
        c = matrix(each.d, dtypes.accumulator_of(each.operand))
        for sums in (c, lanes.vector(*[lanes.zero] * c.shape[0])):
            d = lanes.multiply(
                each.operand, a, b, lanes.multiply(each.operand, *((a, b) if each.second else (b, a)), sums, each), each
            )
            lanes.output(*[lanes.extract(d, word) for word in range(c.shape[0])])
    checked(lanes)


def test_the_transposing_read_moves_items_as_the_target_states(checked):
    lanes = Lanes("gfx950", 128, shared_bytes=100_000)
    (read,), address = lanes.target.shared_reads, lanes.apply(ops.MULTIPLY, lanes.item, 8)
    lanes.emit(ops.SHARED_STORE, (address, lanes.input(awkward(U32, 0).reshape(128, 2))), immediate=70_000)
    lanes.barrier()
    lanes.output(lanes.emit(ops.SHARED_LOAD, (address,), U32, (2,), immediate=70_000, instruction=read))
    checked(lanes)


@every_target
def test_narrow_shared_accesses_keep_their_sign(checked, target):
    lanes = Lanes(target, shared_bytes=128)
    for dtype in (dtypes.int8, dtypes.uint8, dtypes.int16, dtypes.uint16):
        address = lanes.apply(ops.MULTIPLY, lanes.item, dtype.itemsize)
        lanes.emit(ops.SHARED_STORE, (address, lanes.input(awkward(dtype, 0, 64))), immediate=0)
        lanes.barrier()
        for place in (address, lanes.constant(4, I32)):
            lanes.output(lanes.cast(lanes.emit(ops.SHARED_LOAD, (place,), dtype, immediate=0, instruction=None), I32))
        lanes.barrier()
    checked(lanes)


def test_a_status_word_is_written_through_to_the_host():
    lanes = Lanes("gfx942")
    lanes.arguments.append(Buffer.allocated("status", Role.STATUS, I32, (64,)))
    lanes.write(lanes.arguments[0], lanes.item)
    assert "sc0 sc1" in for_llvm(lanes.compile())[0]


def test_an_operation_that_the_target_lacks_is_reported_as_a_bug():
    lanes = Lanes("gfx942")
    lanes.output(lanes.apply(ops.ERF, lanes.scalar(1, F32)))
    with pytest.raises(CompilerBug, match="erf"):
        lanes.compile()
