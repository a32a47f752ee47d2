"""Folding a softmax's factors must not make any input overflow."""

import numpy as np
import pytest

import rocroller as rr
from tests.kernels.catalogue import assert_matches, attention, sample, widened


def reference(q, k, v):
    s = widened(q) @ widened(k).transpose(0, 2, 1) * q.shape[2] ** -0.5
    s = np.where(np.tri(q.shape[1], dtype=bool), s, -np.inf)
    p = np.exp(s - s.max(2, keepdims=True))
    return p / p.sum(2, keepdims=True) @ widened(v)


def test_scores_of_any_magnitude(device):
    """Each head has its own magnitude. Small whole numbers keep the product exact, and make ties."""
    magnitudes = 2.0 ** np.array([-3, 4, 9, 11, 13, 20, 40, 55])[:, None, None]
    q, k = ((sample((8, 200, 32), np.int8, seed) // 32 * magnitudes).astype(rr.bfloat16) for seed in (0, 1))
    v = sample((8, 200, 32), rr.bfloat16)
    kernel = rr.kernel(attention)
    assert "exp2" in kernel.compile(q, k, v, target="gfx942").ir("fold_softmax_factors")
    assert_matches(kernel(q, k, v), reference(q, k, v))


@pytest.mark.parametrize("scale", [0.3, 5.0, -0.3, 0.0])
def test_a_scale_that_is_an_argument(device, scale):
    @rr.kernel
    def weights(q, k, scale):
        out = rr.empty((q.shape[0], 64), q.dtype)
        for m in rr.grid(q.shape[0], 64):
            s = (q[m, :] @ k[:64, :].T) * scale
            out[m, :] = np.exp(s - s.max(1, keepdims=True))
        return out

    q, k = sample((70, 32), np.float16), sample((64, 32), np.float16)
    s = widened(q) @ widened(k).T * scale
    assert_matches(weights(q, k, scale), np.exp(s - s.max(1, keepdims=True)))
