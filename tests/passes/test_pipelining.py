"""Loops give the same results at any depth of pipeline, however few trips they make."""

from dataclasses import replace

import numpy as np
import pytest

import rocroller as rr
from rocroller.ir.config import Config
from rocroller.ir.evaluate import evaluate
from rocroller.nvptx.targets import TARGETS
from rocroller.passes.context import Context
from rocroller.passes.pipeline import lower
from tests.frontend.tracing import traced
from tests.kernels.catalogue import assert_matches, sample, widened

PRODUCTS = {"a@b": lambda a, b: a @ b, "a.T@b.T": lambda a, b: a.T @ b.T}


@pytest.mark.parametrize("stages", [2, 3, 4])
@pytest.mark.parametrize("name", PRODUCTS)
def test_any_depth_and_any_number_of_trips(device, name, stages):
    kernel = rr.kernel(PRODUCTS[name], tile=(64, 48, 32), stages=stages, stream_k="off")
    for k in (8, 40, 96, 136, 232):
        shapes = ((k, 72), (56, k)) if "T" in name else ((72, k), (k, 56))
        a, b = (sample(shape, np.float16) for shape in shapes)
        assert_matches(kernel(a, b), PRODUCTS[name](widened(a), widened(b)))


@pytest.mark.parametrize("stages", [3, 4])
def test_a_lone_workgroup_refills_one_stage_while_it_reads_another(device, stages):
    kernel = rr.kernel(lambda a, b: np.abs(a) @ b.T, tile=(64, 64, 32), stages=stages, stream_k="off")
    for k in (264, 296, 328):
        a, b = sample((70, k), np.float16), sample((60, k), np.float16)
        assert_matches(kernel(a, b), np.abs(widened(a)) @ widened(b).T)
    assert "stages=2" in kernel.compile(a, b, target="gfx942").ir(after="pipeline_loops")


def test_two_stages_that_fill_shared_memory(device):
    a, b = sample((136, 712), np.float16), sample((72, 712), np.float16)
    kernel = rr.kernel(lambda a, b: a @ b.T, tile=(128, 64, 128), stages=2, stream_k="off")
    assert_matches(kernel(a, b), widened(a) @ widened(b).T)


@pytest.mark.parametrize(
    ("target", "copy", "load"), [("gfx950", " lds", "ds_write"), ("sm_80", "cp.async", "ld.global")]
)
def test_plain_operands_pass_through_no_register(target, copy, load):
    square = rr.spec((8192, 8192), rr.float16)
    assembly = rr.kernel(lambda a, b: a @ b.T, tile=(128, 128, 64)).compile(square, square, target=target).assembly
    assert copy in assembly
    assert load not in assembly


def test_what_the_kernel_has_just_stored_is_not_copied_in_the_background(device):
    @rr.kernel
    def doubled_first(a, b):
        out = rr.empty((a.shape[0], b.shape[0]), rr.float32)
        for m in rr.grid(a.shape[0], 64):
            for k in rr.tiles(a.shape[1], 64):
                a[m, k] *= 2
            acc = rr.zeros((m, 64), rr.float32)
            for k in rr.tiles(a.shape[1], 64):
                acc += a[m, k] @ b[:64, k].T
            out[m, :64] = acc
        return out

    a, b = sample((64, 256), np.float16), sample((64, 256), np.float16, seed=1)
    assert "through registers" in doubled_first.compile(a, b, target="sm_90").explain()
    expected = 2 * widened(a) @ widened(b).T
    assert_matches(doubled_first(a, b), expected)


@pytest.mark.parametrize(("m", "k"), [(700, 320), (650, 1096)])
def test_workgroups_stay_for_tile_after_tile(m, k):
    """On a chip of three compute units, by the evaluator of lane programs."""
    a, b, bias = sample((m, k), np.float16), sample((k, 504), np.float16), sample(504, np.float16)
    program, facts, arguments, trace = traced(lambda a, b, bias: a @ b + bias, a, b, bias)
    context = Context(replace(TARGETS["sm_90"], compute_units=3), Config(tile=(128, 256, 64), stream_k="off"), facts)
    lowered = lower(program, context, verify=True)
    assert "tile after tile" in " ".join(context.notes)
    assert "bulk_store" in {node.op.name for node in lowered.body.walk()}
    assert_matches(evaluate(lowered, facts.values, arguments)[trace.result.name], widened(a) @ widened(b) + bias)


@pytest.mark.parametrize(("m", "n", "k"), [(4000, 2504, 328), (4096, 4096, 256), (3000, 3000, 1000)])
def test_many_tiles_on_cuda(m, n, k):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("torch sees no GPU")
    a, b = (torch.randint(-2, 3, shape, device="cuda").half() for shape in ((m, k), (k, n)))
    room = torch.full((m + 8, n + 8), 7.0, device="cuda").half()

    def product(out, a, b):
        out[...] = a @ b

    rr.kernel(product, tile=(128, 256, 64))(room[:m, :n], a, b)
    assert torch.equal(room[:m, :n], (a.float() @ b.float()).half())
    assert (room[m:] == 7).all()
    assert (room[:, n:] == 7).all()


def test_the_largest_tile_is_not_given_up_for_loads_further_ahead():
    def product(a, b, scales):
        return (a @ rr.block_scale(rr.packed(b, rr.float4_e2m1fn), scales).T).astype(rr.bfloat16)

    columns = {8192: rr.float16, 4096: rr.uint8, 256: rr.float8_e8m0fnu}
    compiled = rr.kernel(product).compile(*(rr.spec((8192, n), t) for n, t in columns.items()), target="gfx950")
    assert "smaller than the first choice" not in compiled.explain()
