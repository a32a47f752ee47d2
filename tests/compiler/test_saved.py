"""Kernels that leave their process: in a file, or pickled."""

import multiprocessing
import pickle
import subprocess
import sys
from collections import namedtuple
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rocroller as rr
from rocroller.compiler import cache, files
from tests.runtime.kernels import floats, gather, increment

ROOT = Path(__file__).parents[2]


@rr.kernel
def scale(x, factor, dtype=None):
    return {"y": (x * factor).astype(dtype or x.dtype), "twice": 2 * x.shape[0]}


@pytest.fixture
def path(tmp_path):
    scale.compile(floats(5), 2.0, dtype=np.int32, target="gfx950").save(tmp_path / "scale.kernel")
    return tmp_path / "scale.kernel"


def test_a_saved_kernel_runs_in_a_process_without_the_function_or_the_compiler(path):
    source = f"""
import sys, numpy as np, rocroller as rr
print(rr.Compiled.load({str(path)!r})(np.arange(3, dtype="f"), factor=2.5, dtype=np.int32))
assert not {{"rocroller.passes.pipeline", "rocroller.amdgpu.backend"}} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", source], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "{'y': array([0, 2, 5], dtype=int32), 'twice': 6}\n", done.stderr
    assert done.returncode == 0, done.stderr


def test_a_saved_or_pickled_product_runs_on_its_device(device, tmp_path):
    a, b = floats(70, 128, dtype=np.float16), floats(128, 48, dtype=np.float16)
    compiled = rr.kernel(lambda a, b: a @ b).compile(a, b)
    compiled.save(tmp_path / "product")
    for copy in (rr.Compiled.load(tmp_path / "product"), pickle.loads(pickle.dumps(compiled))):
        assert_array_equal(copy(a, b), (a.astype(np.float32) @ b).astype(np.float16))


def test_a_loaded_kernel_shows_what_the_original_does_and_saves_the_same_bytes(path, monkeypatch):
    original, loaded = scale.compile(floats(5), 2.0, dtype=np.int32, target="gfx950"), rr.Compiled.load(path)
    for view in (lambda c: c.assembly, lambda c: c.kernels, rr.Compiled.explain, rr.Compiled.ir):
        assert view(loaded) == view(original)
    loaded.save(path.with_suffix(".again"))
    assert path.with_suffix(".again").read_bytes() == path.read_bytes()
    monkeypatch.setattr(cache, "compiler_digest", lambda: "another")
    assert loaded(floats(5), 2.0, np.int32)["twice"] == 10
    with pytest.raises(rr.FileError, match="another version"):
        loaded.ir()


def test_checks_and_grids_survive(tmp_path):
    launch = rr.kernel(lambda out, x, at: rr.store(out, rr.program_id(0), gather(x, at[rr.program_id(0)])))[2]
    out, x = np.zeros(3), np.arange(4.0)
    compiled = pickle.loads(pickle.dumps(launch.compile(out, x, np.arange(3), target="gfx90a")))
    compiled(out, x, np.array([3, 1, 9]))
    assert out.tolist() == [3, 1, 0]
    with pytest.raises(IndexError, match=r"kernels\.py"):
        compiled[3](out, x, np.array([3, 1, 9]))


DAMAGE = {
    "cannot be read: No such file": lambda path: path.unlink(),
    "truncated or damaged": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "is truncated": lambda path: path.write_bytes(path.read_bytes()[:9]),
    "or damaged": lambda path: path.write_bytes(path.read_bytes().replace(b"scale", b"scalf")),
    "not a saved kernel": lambda path: path.write_bytes(pickle.dumps([1] * 50)),
    "from a newer rocroller": lambda path: path.write_bytes(path.read_bytes()[:16] + b"\x09" + path.read_bytes()[17:]),
    "cannot read": lambda path: path.write_bytes(files.pack({"definitions": {}, "value": {"dict": {}}}, b"")),
}


@pytest.mark.parametrize("text", DAMAGE)
def test_a_bad_file_gets_a_clear_error(path, text):
    DAMAGE[text](path)
    with pytest.raises(rr.FileError, match=f"scale.kernel' .*{text}"):
        rr.Compiled.load(path)


def test_a_wrong_name_or_target_is_refused(path):
    assert rr.Compiled.load(path, "scale", "gfx950").target == "gfx950"
    with pytest.raises(rr.FileError, match="holds the kernel scale, not softmax"):
        rr.Compiled.load(path, name="softmax")
    with pytest.raises(rr.FileError, match="code for gfx950, not for gfx942"):
        rr.Compiled.load(path, target="gfx942")
    with rr.device("emulator:gfx90a"), pytest.raises(rr.DeviceError, match="gfx950, which emulator:gfx90a cannot"):
        rr.Compiled.load(path)(floats(5), 2.0, np.int32)


def test_what_cannot_be_saved_is_refused_and_the_old_file_stays(path):
    before, weights, pair = path.read_bytes(), floats(5), namedtuple("Pair", "a b")
    cases = {
        "captures the array": (lambda x: x + weights, ()),
        "argument function is an object": (lambda x, function: function(x), (increment,)),
        "returns a Pair": (lambda x: pair(x + 1, 2), ()),
    }
    for text, (function, rest) in cases.items():
        with pytest.raises(rr.FileError, match=text):
            rr.kernel(function).compile(floats(5), *rest, target="gfx942").save(path)
    with pytest.raises(rr.FileError, match="cannot be written"):
        rr.Compiled.load(path).save(path / "below")
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_kernel_pickles_by_name_and_keeps_its_options():
    assert pickle.loads(pickle.dumps(scale)) is scale
    for kernel in (scale.configure(workgroup=128), rr.kernel(increment, workgroup=128)):
        copy = pickle.loads(pickle.dumps(kernel))
        assert (copy.__name__, copy.config) == (kernel.__name__, kernel.config)
    assert pickle.loads(pickle.dumps(scale[3, 2])).grid == (3, 2)


def test_kernels_compile_in_other_processes():
    kernels, x = [scale.configure(workgroup=size) for size in (64, 128)], floats(300)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(kernel.compile, x, 2.0, target="gfx942") for kernel in kernels]
        for kernel, compiled in zip(kernels, [future.result() for future in futures], strict=True):
            assert compiled.code_object == kernel.compile(x, 2.0, target="gfx942").code_object
            assert_array_equal(compiled(x, 3.0)["y"], 3 * x)
