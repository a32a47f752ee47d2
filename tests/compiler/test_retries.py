"""A kernel that does not fit is compiled again only if that could help."""

import numpy as np
import pytest

import rocroller as rr
from rocroller.amdgpu import backend

X, ROWS = rr.spec((1 << 20,), rr.float32), rr.spec((4096, 2048), rr.float32)


@pytest.fixture
def compiles(monkeypatch):
    """The programs that reach the back end, where a lane has only 24 vector registers."""
    programs, compile_program, compile_kernel = [], backend.compile_program, backend.compile_kernel

    def counted(program, *args):
        programs.append(program)
        return compile_program(program, *args)

    monkeypatch.setattr(backend, "compile_program", counted)
    monkeypatch.setattr(backend, "compile_kernel", lambda *args: compile_kernel(*args, most=(94, 24)))
    return programs


def test_a_tile_of_ours_shrinks_until_nothing_spills(compiles):
    compiled = rr.kernel(lambda x: x / x.sum(1, keepdims=True), workgroup=64).compile(ROWS, target="gfx942")
    assert len(compiles) > 1
    assert not compiled.kernels[0].spills


def test_the_users_tile_that_spills_is_compiled_once(compiles):
    def normalised(x, y):
        for m in rr.grid(x.shape[0], 8192):
            x[m] /= x[m].sum()
        return -y  # another kernel, whose tile could shrink

    first, second = rr.kernel(normalised).compile(X, X, target="gfx942").kernels
    assert first.spills and not second.spills
    assert len(compiles) == 1


def test_the_users_tile_that_is_refused_is_compiled_once(compiles):
    def three_tiles(x, y, z, w):
        for m in rr.grid(x.shape[0], 64 * 512):
            a, b, c = x[m], y[m], z[m]
            x[m] = np.where(a.sum() < b.sum() + c.sum(), a, b + c)
        return -w

    wide = rr.spec((1 << 20,), rr.float64)
    with pytest.raises(rr.ResourceError, match="Each lane would keep"):
        rr.kernel(three_tiles, workgroup=64).compile(wide, wide, wide, X, target="gfx942")
    assert len(compiles) == 1
