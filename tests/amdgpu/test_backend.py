"""Scheduling and allocation never change what a lane program computes."""

from typing import get_args

import numpy as np
import pytest

from rocroller.amdgpu.code_object import read_code_object
from rocroller.amdgpu.targets import TARGETS
from rocroller.ir import dtypes, ops
from rocroller.ir.config import Config, Scheduler
from rocroller.ir.errors import ResourceError
from tests.amdgpu.lane_programs import Lanes, for_llvm, mnemonics
from tests.amdgpu.random_lanes import RandomLanes

I32, U32, F32 = dtypes.int32, dtypes.uint32, dtypes.float32
SCHEDULERS = get_args(Scheduler)
every_target = pytest.mark.parametrize("target", TARGETS)


def words(lanes, seed, count=4):
    return lanes.input(np.random.default_rng(seed).integers(0, 1 << 32, (lanes.count, count), U32))


@every_target
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_random_programs_agree_with_numpy(checked, target, scheduler):
    for n in range(2):
        seed = 10 * SCHEDULERS.index(scheduler) + 2 * list(TARGETS).index(target) + n
        checked(RandomLanes(target, seed, steps=50), config=Config(scheduler=scheduler, seed=seed))


@every_target
@pytest.mark.parametrize(
    ("most", "sign"), [((28, 256), "v_writelane"), ((94, 24), "scratch")], ids=["scalars", "vectors"]
)
def test_pressure_never_fails_a_kernel(checked, target, most, sign):
    code_object = checked(RandomLanes(target, 100 + list(TARGETS).index(target), live=1), most=most)
    kernel = read_code_object(code_object).kernel("lanes")
    assert kernel.scratch_bytes if sign == "scratch" else any(sign in name for name in mnemonics(code_object))


def test_each_scheduler_and_seed_gives_its_own_order_of_the_same_bits():
    lanes = RandomLanes("gfx942", 7, steps=40)
    configs = [Config(scheduler=name) for name in SCHEDULERS] + [Config(scheduler="random", seed=1)]
    assert len({lanes.check(config) for config in configs}) == len(configs)
    assert lanes.compile(configs[-1]) == lanes.compile(configs[-1])


@every_target
@pytest.mark.parametrize("trips", [0, 1, 5])
def test_carried_values_may_trade_places(checked, target, trips):
    lanes = Lanes(target)
    initial = [lanes.item, lanes.scalar(3, I32), lanes.scalar(4, I32), words(lanes, 0), words(lanes, 1)]

    def body(trip, a, b, c, x, y):
        return lanes.apply(ops.ADD, a, b), c, lanes.apply(ops.ADD, b, c), y, x

    for result in lanes.repeat(lanes.scalar(trips, I32), initial, body):
        lanes.output(result)
    checked(lanes)


def product_loop(target, rows, columns, trips=2):
    """A wave's share of an int8 product, with rows x columns accumulators."""
    lanes = Lanes(target, shared_bytes=16 * 64)
    count = 1 << list(TARGETS).index(target)
    address = lanes.apply(ops.MULTIPLY, lanes.item, 16)
    lanes.emit(ops.SHARED_STORE, (address, words(lanes, 0)), immediate=0)
    lanes.barrier()

    def body(trip, *sums):
        def factor(n):
            at = lanes.apply(ops.XOR, address, 16 * n)
            return lanes.emit(ops.SHARED_LOAD, (at,), U32, (count,) * (count > 1), immediate=0, instruction=None)

        a, b = [factor(n) for n in range(rows)], [factor(n + rows) for n in range(columns)]
        return [lanes.multiply(dtypes.int8, a[n // columns], b[n % columns], c) for n, c in enumerate(sums)]

    zeros = lanes.vector(*[lanes.zero] * 4)
    lanes.output(*lanes.repeat(lanes.scalar(trips, I32), [zeros] * (rows * columns), body))
    return lanes


@every_target
@pytest.mark.parametrize("side", [4, 8], ids=["in VGPRs", "in AGPRs"])
def test_accumulators_stay_in_place(checked, target, side):
    code_object = checked(product_loop(target, side, side))
    loop = mnemonics(code_object, in_loop=True)
    assert sum("mfma" in name for name in loop) == side * side
    assert not [name for name in loop if "mov" in name or "accvgpr" in name or "scratch" in name]


@pytest.mark.parametrize("trips", [0, 1, 3])
def test_a_trip_starts_with_products_that_the_one_before_left(checked, trips):
    assert "mfma" in mnemonics(checked(product_loop("gfx942", 8, 8, trips)), in_loop=True)[0]


def test_a_trip_waits_as_the_steady_state_does_although_the_first_loads_came_in_another_order(checked):
    lanes = Lanes("gfx942")
    sources = [lanes.array(np.arange(64, dtype=I32) * n) for n in (1, 2)]
    second, first = (lanes.read(source, I32) for source in reversed(sources))

    def body(trip, total, *loaded):
        reloaded = []
        for source, value in zip(sources, loaded, strict=True):
            total = lanes.apply(ops.MULTIPLY, total, value)
            reloaded.append(lanes.read(source, I32))
        return total, *reloaded

    lanes.output(lanes.repeat(lanes.scalar(3, I32), [lanes.item, first, second], body)[0])
    loop = for_llvm(checked(lanes, config=Config(scheduler="sequential")))[0].split(".L0_1:")[1].split("s_cbranch")[0]
    assert loop.count("vmcnt(1)") == loop.count("vmcnt") == 2


@every_target
def test_neighbouring_floats_share_an_instruction(checked, target):
    lanes = Lanes(target)
    x, y = (lanes.input(np.arange(256, dtype=F32).reshape(64, 4).view(U32)) for _ in range(2))
    scale = lanes.scalar(3, F32)
    sums = [lanes.apply(ops.FMA, lanes.extract(x, n, F32), scale, lanes.extract(y, n, F32)) for n in range(4)]
    half = lanes.constant(0.5, F32)
    lanes.output(lanes.vector(*[lanes.apply(ops.SUBTRACT, half, each) for each in sums]))
    arithmetic = [name for name in mnemonics(checked(lanes)) if "f32" in name or name.startswith("v_mov")]
    assert sorted(arithmetic) == ["v_pk_add_f32"] * 2 + ["v_pk_fma_f32"] * 2


def test_accumulators_beyond_both_files_go_to_scratch_memory(checked):
    code_object = checked(product_loop("gfx942", 12, 11))
    assert read_code_object(code_object).kernel("lanes").scratch_bytes


def test_a_tile_far_beyond_the_registers_is_refused():
    with pytest.raises(ResourceError, match="smaller tile"):
        product_loop("gfx942", 24, 24).compile()
