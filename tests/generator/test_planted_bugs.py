"""Bugs planted in the compiler, which the generator must find and place."""

import functools
from random import Random

import pytest

from rocroller.ir import expr, ops
from rocroller.passes import barriers, loops, products, simplify, softmax, steady_state
from rocroller.passes.fusion.partition import Partition
from rocroller.passes.lanes.combining import Combiner
from rocroller.passes.pipelining.base import Pipeline
from rocroller.passes.stream_k.shares import Shares
from tests.generator.judging import Fault, Trial, shrunk
from tests.generator.writing import generate

_KINDS = {
    "fuse": "arrays",
    "unbatch_products": "arrays",
    "fold_softmax_factors": "attention",
    "stream_sums": "product loop",
    "peel_masks": "attention",
}
_FIRST_SEEDS = {"unbatch_products": 35, "peel_masks": 48}  # searches from 0 find them too, but slowly


@pytest.fixture(scope="module")
def _judged():
    """In place of the usual one: LLVM need not see code that is meant to be wrong."""


def _stores_leave_loads_fresh(patch):
    def loaded(self, load):
        return self.in_memory.get(simplify._key(ops.LOAD, load, load.args, load.dtype), (None,))[0]

    patch(simplify._Simplifier, "loaded", loaded)


def _loads_move_past_stores(patch):
    patch(Partition, "can_load_late", lambda self, kernel, term: True)


def _a_batch_repeats_its_first_product(patch):
    view = products._Unbatcher.view

    def of_first(self, x, shape, index, when=1):
        return view(self, x, shape, (0, *index[1:]) if len(shape) < len(x.shape) else index, when)

    patch(products._Unbatcher, "view", of_first)


def _loop_indices_count_as_invariant(patch):
    patch(loops, "variables_of", lambda node: frozenset())


def _a_prefetch_is_one_trip_late(patch):
    of_trip = Pipeline.of_trip
    patch(Pipeline, "of_trip", lambda self, load, at: of_trip(self, load, expr.maximum(at - self.step, 0)))


def _stream_k_adds_only_two_parts(patch):
    owners = Shares.owners

    def too_few(self, tile):
        first, count = owners(self, tile)
        return first, expr.minimum(count, 2)

    patch(Shares, "owners", too_few)


def _a_softmax_has_the_wrong_base(patch):
    patch(softmax, "_LOG2E", 1.4)


def _a_causal_mask_begins_late(patch):
    masks = steady_state._masks
    patch(
        steady_state,
        "_masks",
        lambda loop: {x: (value, at + 16 * (value == 1)) for x, (value, at) in masks(loop).items()},
    )


def _reductions_take_in_padding(patch):
    only_where = Combiner.only_where
    patch(
        Combiner, "only_where", lambda self, *args: args[1] if self.node.op is ops.REDUCE else only_where(self, *args)
    )


def _shared_memory_needs_no_barrier(patch):
    patch(barriers._Shared, "meets", lambda self, other: False)


@pytest.mark.parametrize(
    "plant, stage, word",  # to save time, programs without the word are passed over
    [
        (_stores_leave_loads_fresh, "simplify", "rr.range"),
        (_loads_move_past_stores, "fuse", "::-1] "),
        (_a_batch_repeats_its_first_product, "unbatch_products", " @ "),
        (_loop_indices_count_as_invariant, "hoist_invariants", "rr.tiles"),
        (_a_prefetch_is_one_trip_late, "pipeline_loops", " @ "),
        (_a_softmax_has_the_wrong_base, "fold_softmax_factors", "np.exp(x - shift)"),
        (_stream_k_adds_only_two_parts, "stream_sums", "'standard'"),
        (_a_causal_mask_begins_late, "peel_masks", "x, -np.inf"),
        (_reductions_take_in_padding, "lower_to_lanes", ".max("),
        (
            _shared_memory_needs_no_barrier,
            "back end",
            ".T",
        ),  # the evaluator's lanes move in step; the emulator's do not
    ],
)
def test_a_planted_bug_is_found_and_its_stage_is_named(plant, stage, word, monkeypatch):
    plant(monkeypatch.setattr)
    with pytest.raises(Fault) as caught:
        for seed in range(_FIRST_SEEDS.get(stage, 0), 2000):
            program, expected = generate(Random(seed), _KINDS.get(stage))
            if word in str(program):
                Trial(program, expected).on_device("emulator:gfx942")
    assert caught.value.stage == stage


def test_a_failing_program_shrinks(monkeypatch):
    _reductions_take_in_padding(monkeypatch.setattr)
    program, _ = generate(Random(0))
    lines = ("v0 = a0 + 1", "for i1 in rr.range(s):", "    v0 += 1", "v2 = (a1 * 0 + 1).sum()", "return [v0, v2]")
    arguments = [each._replace(shape=(5,), dtype="int32", layout="gaps") for each in program.arguments[:2]]
    program = program._replace(lines=lines, arguments=tuple(arguments), grid=None, options={"stages": 2})
    examine = functools.partial(Trial.on_device, name="emulator:gfx942")
    with pytest.raises(Fault) as caught:
        examine(Trial(program, program.expected()))
    small = shrunk(program, examine, caught.value)
    assert (small.lines, small.options) == (("v2 = (a1 * 0 + 1).sum()", "return [v2]"), {})
    assert [(each.name, each.layout) for each in small.arguments] == [("a1", "C")]
