"""Properties of layouts and arrangements, at sizes of any radix."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from rocroller.amdgpu.targets import TARGETS as AMD
from rocroller.ir import dtypes, expr
from rocroller.nvptx.targets import TARGETS as NVIDIA
from rocroller.passes.layouts.moves import choose_arrangement, register_move
from rocroller.passes.layouts.schemes import Operands, blocked, product_scheme

quick = settings(max_examples=100, derandomize=True, deadline=None, database=None)
SIZES = st.integers(1, 130)
THREADS = st.sampled_from([1, 32, 48, 64, 96, 128, 256])
TARGETS = st.sampled_from([*AMD, *NVIDIA]).map(lambda name: (AMD | NVIDIA)[name])
BLOCKINGS = st.tuples(st.permutations([0, 1]), st.dictionaries(st.integers(0, 1), st.sampled_from([2, 4, 8])))
WHOLE = expr.positions(2)


def holders(layout):
    """How many times each element is held."""
    counts = np.zeros(layout.shape, int)
    np.add.at(counts, layout.table, 1)
    return counts


@quick
@given(st.tuples(SIZES, SIZES), THREADS, BLOCKINGS)
def test_a_blocked_layout_holds_every_element_equally_often(sizes, threads, blocking):
    layout = blocked(sizes, threads, *blocking)
    assert layout.thread_count == threads
    assert np.all(np.array(layout.shape) >= sizes)
    assert holders(layout).min() == holders(layout).max()


@quick
@given(
    st.tuples(SIZES, SIZES, SIZES),
    THREADS,
    st.sampled_from([dtypes.float16, dtypes.int8, dtypes.float64]),
    st.tuples(st.booleans(), st.tuples(st.booleans(), st.booleans())),
    TARGETS,
)
def test_a_schemes_layouts_fit_together(sizes, threads, operand, wishes, target):
    scheme = product_scheme(sizes, Operands((operand, operand)), threads, *wishes, target)
    (m, k), (depth, n) = scheme.a.shape, scheme.b.shape
    assert (k, (m, n)) == (depth, scheme.d.shape)
    assert np.all(np.array([m, n, k]) >= sizes)
    assert (holders(scheme.d) == 1).all()
    assert holders(scheme.a).min() > 0 and holders(scheme.b).min() > 0


@quick
@given(st.tuples(SIZES, SIZES), THREADS, BLOCKINGS, BLOCKINGS, TARGETS)
def test_a_conversion_delivers_every_element(sizes, threads, first, second, target):
    source, result = blocked(sizes, threads, *first), blocked(sizes, threads, *second)
    if move := register_move(source, result, WHOLE, sizes, target.wave):
        is_real = (result.table[0] < sizes[0]) & (result.table[1] < sizes[1])
        for held, wanted in zip(source.table, result.table, strict=True):
            assert (held[np.arange(threads) ^ move.lane_mask][:, move.slots] == wanted)[is_real].all()
    else:
        arrangement = choose_arrangement(source, result, WHOLE, 2, target)
        offsets = arrangement.offset(list(np.indices(arrangement.shape)))
        assert sorted(offsets.ravel()) == list(range(arrangement.size))
