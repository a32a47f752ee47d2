"""Each NumPy function that kernels support gives NumPy's values, dtype and shape, on tensors and on tiles."""

import numpy as np
import pytest

import rocroller as rr
from tests.frontend.tracing import assert_as_numpy, assert_matches, sample

# Expressions of x (5 by 6), y (the same), v (6), c (3 by 4 by 6) and i (integers, 5 by 6) that keep x's rows apart.
ROW_WISE = """
x + y * v - 2 / x
np.where(x > 0, x, 0.1 * y)
np.clip(x, -0.5, y)
np.clip(i, None, 3)
x.astype(np.int8) + i.astype(np.uint16)
x.view(np.uint32) >> 3
i.view(np.uint8)
i.view(np.int64)
np.round(x * 100, -1)
np.round(i * 7, -1)
np.clip(i.astype(np.int8), -1000, 1000)
np.multiply(i, 3, dtype=np.float32)
x.astype(np.float16) > 0.1
(x > 0).view(np.uint8) + (i & 1).astype(np.uint8).view(bool)
x[:, 4:0:-3] * [v[0], 2]
divmod(i, 4)
np.modf(x * 3)
np.frexp(x)
x**2 + abs(x) ** 0.5 + 2**x + abs(x) ** y
i**3
x.sum(1)
i.sum(-1, keepdims=True)
(x > 0).sum(1)
i.astype(np.uint8).sum(1)
i.sum(1, dtype=np.int8)
x.sum(1, where=y > 0)
x.prod(1)
x.max(1)
i.min(1)
x.max(1, initial=1)
x.min(1, initial=9, where=y > 0)
(x > 0).max(1)
x.mean(1)
i.mean(1)
x.var(1)
x.std(1, ddof=1, keepdims=True)
(x > 1).any(1)
i.all(1)
x.argmax(1)
i.argmin(1, keepdims=True)
(x > 0).argmax(1)
x.cumsum(1)
i.cumprod(1)
np.maximum.accumulate(x, 1)
np.bitwise_xor.reduce(i, 1)
np.bitwise_and.reduce(i.astype(np.uint8), 1)
np.logaddexp.reduce(x, 1)
np.sort(x)
np.argsort(i, stable=True)
x @ v
x @ c[0].T
i @ (v * 4).astype(np.int32)
np.dot(x, v)
np.einsum("ij,kj->ik", x, c[1])
np.einsum("ij,ij->i", x, y)
x[:, ::-2]
x[:, 1:4] * x[:, -1, None]
x[..., None, 2]
x[:, [0, 5, -2]]
np.flip(x, 1)
np.roll(x, 2, 1)
np.roll(x, -8, -1)
np.concatenate([x, i, y[:, :1]], 1)
np.stack([x, y, x + y], -1)
np.split(x, 3, 1)
np.split(x, [1, 5], 1)
np.array_split(x, 4, 1)
np.repeat(x, 3, 1)
np.repeat(x, [1, 0, 2, 1, 1, 3], 1)
np.pad(x, ((0, 0), (2, 1)), constant_values=7)
np.pad(x, ((0, 0), (9, 8)), "reflect")
np.pad(x, ((0, 0), (9, 8)), "symmetric")
np.pad(x, ((0, 0), (7, 1)), "wrap")
np.pad(x, ((0, 0), (2, 3)), "edge")
np.take(x, [4, 1], 1)
np.take(v, i, mode="wrap")
np.take(v, i, mode="clip")
np.take_along_axis(x, i % 6 - 3, 1)
v[i % 6]
np.searchsorted(np.sort(v), x)
np.expand_dims(x, (1, 3))
x.reshape(x.shape[0], 2, 3)
x.reshape(-1, 3, 2).swapaxes(1, 2).reshape(-1, 6)
np.zeros_like(i) + np.ones_like(x) + np.full_like(x, 3, dtype=np.int8)
x + np.arange(6) * np.array([1, 4, 2, 8, 5, 7], np.float32)
"""

OTHERS = """
x.sum()
x.sum(0)
c.sum((0, 2))
c.max((1, 2), keepdims=True)
x.var()
x.argmax()
c.argmin(1)
c.cumsum(1)
x.cumsum()
np.sort(x, 0)
np.sort(x, None)
np.argsort(c, 1)
x.T @ y
v @ x.T
v @ v
c @ x.T
c @ c.mT
c[:, None] @ c.mT
i @ i.T
(x > 0) @ (y > 0).T
np.dot(c, c.mT)
np.dot(x, 2)
np.outer(v, x)
np.einsum("ij->ji", x)
np.einsum("ij->", x)
np.einsum("ii", x[:, :5])
np.einsum("ii->i", x[:, :5])
np.einsum("i,j", v, v)
np.einsum("bij,bkj->bki", c, c)
np.einsum("...j,kj->...k", c, x)
np.einsum("aij,bij->ab", c, c)
np.einsum("abj,cdj->cadb", c, c)
np.einsum("ij,kl,jk->il", x, y.T, y.T @ x)
np.einsum("ij,kj", i, x.astype(np.float64))
np.einsum("ij,ij->ij", x, y[:1])
c.transpose(2, 0, 1)
np.moveaxis(c, 0, -1)
x.reshape(3, 10)
x.T.reshape(-1)
c.reshape(12, 2, 3)
c[:, ::2].reshape(6, 6)
c[:1, :, :1].squeeze()
c.flatten()
np.broadcast_to(v, (2, 3, 6))
np.flip(c)
np.roll(x, 7)
np.roll(x, (1, 2), (0, 1))
np.concatenate([x, y[:0], v[None]])
np.concatenate([x, c], None)
np.concatenate([x * k for k in range(10)], 1)
np.stack([x.sum(), y.max()])
np.repeat(x, 2)
np.pad(x, 2)
np.pad(x, (1, 2), constant_values=((3, 4), (5, 6)))
np.tril(x)
np.triu(c, 1)
np.tril(v, -2)
x[3, -2]
x[i[:, 0] % 5]
c[i[0] % 3, :, i[1] % 6]
c[:, i[:2] % 4, 2]
np.take(x, i)
np.bincount(abs(i[0]), minlength=10)
np.bincount(abs(i[0]), v, minlength=10)
np.searchsorted(np.sort(i[0]), i, "right")
"""


def _arguments(rows=5):
    return sample((rows, 6)), sample((rows, 6), seed=1), sample(6), sample((3, 4, 6)), sample((rows, 6), np.int32)


def _function(source):
    return eval(f"lambda x, y, v, c, i: {source}")


def _as_list(result):
    return list(result) if isinstance(result, (tuple, list)) else [result]


@pytest.mark.parametrize("source", (ROW_WISE + OTHERS[1:]).strip().splitlines())
def test_on_tensors(run, source):
    assert_as_numpy(run, _function(source), *_arguments())


@pytest.mark.parametrize("source", ROW_WISE.strip().splitlines())
def test_on_ragged_tiles(run, source):
    function, arguments = _function(source), _arguments(rows=11)
    expected = _as_list(function(*arguments))

    def in_tiles(x, y, v, c, i, outputs):
        for m in rr.grid(x.shape[0], 4):
            for out, result in zip(outputs, _as_list(function(x[m], y[m], v, c, i[m])), strict=True):
                assert result.dtype == out.dtype
                out[m] = result

    outputs = [np.zeros_like(each) for each in expected]
    run(in_tiles, *arguments, outputs)
    assert_matches(outputs, expected)


@pytest.mark.parametrize("source", OTHERS.strip().splitlines())
def test_on_whole_tiles(run, source):
    function, arguments = _function(source), _arguments()
    expected = np.asarray(function(*arguments))

    def in_a_tile(out, *tensors):
        result = function(*[x[...] for x in tensors])
        assert result.dtype == out.dtype
        out[...] = result

    out = np.zeros_like(expected)
    run(in_a_tile, out, *arguments, grid=1)
    assert_matches(out, expected)


STATEMENTS = """
x += y
x[1:] = x[:-1]
x[:] = x + x[::-1]
x[:, 2] = v[:5]; x[0] *= 2
x[x < 0] = 0
x[[0, 3]] = v
x.T[::2] -= 1
x.reshape(-1)[::7] = 5
x.reshape(5, 2, 3)[:, 1] += 1
z = x + 1; w = z.T; z[0] = 3; z *= 2; y[...] = w.T
z = x.copy(); x[...] = y; y[...] = z
z = x.T.reshape(-1); z += 1; v[:] = z[:6]
np.add(x, y, out=x)
np.exp(v, out=v); np.copyto(y, x, where=x > 0)
np.add.at(v, i % 6, 1.5)
np.maximum.at(i, (abs(i[0]).copy() % 5, 0), 4)
np.subtract.at(i, (0, [1, 1]), 3)
x.fill(2); i.sort(0)
a, b = np.split(x, 2, 1); a += b
"""


@pytest.mark.parametrize("source", STATEMENTS.strip().splitlines())
def test_statements_in_place(run, source):
    namespace = {"np": np}
    exec(f"def statements(x, y, v, c, i):\n    {source}", namespace)
    assert_as_numpy(run, namespace["statements"], *_arguments())
