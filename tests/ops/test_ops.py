"""The ready-made kernels against torch's own operations and autograd, in float64."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rocroller as rr
from rocroller import ops
from rocroller.ops import attentions

torch = pytest.importorskip("torch")
F = torch.nn.functional
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def assert_same_function(ours, theirs, *inputs):
    """The results, and the gradients of a random weighting of them."""
    found, tolerance = [], TOLERANCES[inputs[0].dtype]
    for function, convert in ((ours, torch.clone), (theirs, torch.Tensor.double)):
        leaves = [convert(x).requires_grad_() for x in inputs]
        result = function(*leaves)
        weights = randn(*result.shape, dtype=inputs[0].dtype).to(result.dtype)
        found.append([result.detach(), *torch.autograd.grad(result, leaves, weights)])
    for actual, expected in zip(*found, strict=True):
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=tolerance * expected.abs().max().item())


def rotated(x, positions):
    half = x.shape[-1] // 2
    angles = positions[..., None, None] * 1e4 ** (torch.arange(half).double() / -half)
    turned = torch.complex(x[..., :half], x[..., half:]) * torch.exp(1j * angles)
    return torch.cat([turned.real, turned.imag], -1)


LABELS = torch.tensor([[3, -100, 74], [0, 9, 9]])
POSITIONS = torch.tensor([0, 17])
ROW_OPERATIONS = {
    "softmax": (ops.softmax, lambda x: x.softmax(-1), 0),
    "layer_norm": (ops.layer_norm, lambda x, *affine: F.layer_norm(x, x.shape[-1:], *affine), 2),
    "rms_norm": (ops.rms_norm, lambda x, weight: F.rms_norm(x, x.shape[-1:], weight, 1e-6), 1),
    "cross_entropy": (
        lambda x: ops.cross_entropy(x, LABELS),
        lambda x: F.cross_entropy(x.mT, LABELS, reduction="none"),
        0,
    ),
    "rotary_embedding": (lambda x: ops.rotary_embedding(x, POSITIONS), lambda x: rotated(x, POSITIONS), 0),
}


@pytest.mark.parametrize(("ours", "theirs", "parameters"), ROW_OPERATIONS.values(), ids=ROW_OPERATIONS)
def test_row_operations_and_their_gradients(device, ours, theirs, parameters):
    dtype = {"emulator:gfx90a": torch.float16, "emulator:gfx950": torch.bfloat16}.get(device, torch.float32)
    assert_same_function(ours, theirs, randn(2, 3, 76, dtype=dtype) + 1, *randn(2, 76, dtype=dtype)[:parameters])


def test_a_label_that_is_no_class_is_reported():
    with pytest.raises(rr.KernelAssertionError, match="each label"):
        ops.cross_entropy(np.zeros((2, 5), np.float32), np.array([1, 5]))


@pytest.mark.parametrize(
    ("queries", "keys", "causal", "lengths"),
    [(70, 70, True, None), (40, 33, True, [33, 20]), (5, 75, False, [0, 66])],
    ids=["causal", "more queries than keys", "variable lengths"],
)
def test_attention_and_its_gradients(device, queries, keys, causal, lengths):
    lengths = lengths and torch.tensor(lengths, dtype=torch.int32)
    visible = torch.ones(2, 1, queries, keys, dtype=torch.bool).tril(keys - queries if causal else keys)
    q, k, v = (randn(2, *shape, dtype=torch.float16) for shape in ((2, queries, 32), (1, keys, 32), (1, keys, 16)))
    unseen = torch.zeros(2, 1, keys, 1, dtype=torch.bool)
    if lengths is not None:
        unseen = torch.arange(keys)[:, None] >= lengths[:, None, None, None]

    def ours(q, k, v):
        return ops.attention(q, k.masked_fill(unseen, np.nan), v.masked_fill(unseen, np.nan), causal, lengths)

    def theirs(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, visible & ~unseen.mT, enable_gqa=True)

    assert_same_function(ours, theirs, q, k, v)


def test_the_gradient_of_attentions_log_total_is_kept():
    def theirs(q, k, v):
        return (0.5 * q @ k.mT).logsumexp(-1, keepdim=True) + (0.5 * q @ k.mT).softmax(-1) @ v

    def ours(q, k, v):
        return sum(ops.attention_forward(q, k, v, scale=0.5))

    assert_same_function(ours, theirs, *randn(3, 1, 1, 9, 16))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_attention_does_not_round_its_scores(device, dtype):
    """These are 65,536 and 65,537: past the greatest float16, and one bfloat16."""
    q, k, v = (torch.zeros(1, 1, length, 16, dtype=dtype) for length in (1, 2, 2))
    q[..., 0], q[..., 1], k[..., 0], k[..., 1, 1], v[..., 1, :] = 256, 1, 256, 1, 1
    pages = [x.transpose(1, 2) for x in (k, v)]
    paged = ops.paged_attention(q[0], *pages, torch.tensor([[0]]), torch.tensor([2]), scale=1.0)
    for result in (ops.attention(q, k, v, scale=1.0), paged):
        assert_allclose(result.float(), 1 / (1 + np.exp(-1)), rtol=1e-2)


def test_attention_in_16_bits_folds_its_scale_into_the_exponentials():
    arrays = [rr.spec((1, 64, 4096, 64), rr.float16)] * 3
    kernels = attentions._forward_in_16_bits, rr.kernel(lambda *x: ops.attention(*x))
    assert all("exp2(" in kernel.compile(*arrays, target="sm_90").ir(after="stream_sums") for kernel in kernels)


def test_paged_attention(device):
    q, keys, values = randn(3, 6, 32), randn(9, 16, 2, 32), randn(9, 16, 2, 16)
    tables, lengths = torch.tensor([[4, 0, 8], [1, 2, 3], [7, 6, 5]]), [37, 0, 16]
    result = ops.paged_attention(q.half(), keys.half(), values.half(), tables, torch.tensor(lengths))
    for out, query, table, length in zip(result, q, tables, lengths, strict=True):
        k, v = (cache.half()[table].flatten(0, 1)[:length].transpose(0, 1).double() for cache in (keys, values))
        scores = query.half().double().reshape(2, 3, 32) @ k.mT * 32**-0.5
        assert_allclose(out, (scores.softmax(-1) @ v).flatten(0, 1), atol=3e-3)


def test_products(device):
    x, weights = randn(150, 40).half().numpy(), randn(3, 40, 24).half().numpy()
    exact = x.astype(np.float64) @ weights.astype(np.float64)
    assert_allclose(ops.matmul(x, weights), exact, rtol=1e-3, atol=1e-4)
    expected = np.concatenate([np.zeros((2, 24)), exact[0, 2:9], exact[2, 9:140], np.zeros((10, 24))])
    assert_allclose(ops.grouped_matmul(x, weights, np.array([2, 9, 9, 140])), expected, rtol=1e-3, atol=1e-4)
    with pytest.raises(IndexError):
        ops.grouped_matmul(x, weights, np.array([2, 9, 9, 151]))


def test_quantised_products(device):
    a, b = randn(33, 70).numpy(), randn(21, 70).numpy() * 100
    a[4] = 0
    quantised = [ops.quantize(x) for x in (a, b)]
    restored = [ops.dequantize(*pair) for pair in quantised]
    assert_array_equal(np.abs(quantised[1][0]).max(1), np.full(21, 127, np.int8), strict=True)
    assert (np.abs(restored[0] - a) <= 0.5001 * np.abs(a).max(1, keepdims=True) / 127).all()
    expected = restored[0].astype(np.float64) @ restored[1].T
    assert_allclose(ops.scaled_matmul(*quantised[0], *quantised[1]), expected, atol=1e-6 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("shapes", "dtype", "error"),
    [
        ([(1, 3, 4, 8), (1, 2, 4, 8), (1, 2, 4, 8)], np.float16, ValueError),
        ([(1, 2, 4, 8), (1, 2, 4, 8), (1, 2, 5, 8)], np.float16, ValueError),
        ([(2, 4, 8)] * 3, np.float16, ValueError),
        ([(1, 2, 4, 8)] * 3, np.float64, TypeError),
    ],
)
def test_attention_refuses_what_it_would_get_wrong(shapes, dtype, error):
    with pytest.raises(error, match="attention"):
        ops.attention(*[np.ones(shape, dtype) for shape in shapes])
