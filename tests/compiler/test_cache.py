"""The disk cache. A new kernel of a function knows nothing, so it stands for a new process."""

import errno
import multiprocessing
import os
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rocroller as rr
from rocroller.compiler import cache, files, lowering
from tests.runtime.kernels import floats, gather, increment, linear

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCROLLER_CACHE_DIR", str(tmp_path / "cache"))
    with rr.device("emulator:gfx942"):
        yield tmp_path / "cache"


@pytest.fixture
def compiles(monkeypatch):
    requests, lower = [], lowering.lower
    monkeypatch.setattr(lowering, "lower", lambda request: requests.append(request) or lower(request))
    return requests


def entries():
    return [Path(entry.path) for entry in cache.all_files()]


def add_one():
    assert rr.kernel(increment)(np.arange(5)).tolist() == [1, 2, 3, 4, 5]


def test_a_cached_kernel_is_all_that_a_compiled_one_is(compiles):
    args = floats(40, 48, dtype=np.float16), floats(24, 48, dtype=np.float16), floats(24, dtype=np.float16)
    first, second = (rr.kernel(linear).compile(*args) for _ in range(2))
    assert len(compiles) == 1
    for view in (lambda c: c.code_object, lambda c: c.kernels, rr.Compiled.explain, rr.Compiled.ir):
        assert view(first) == view(second)
    assert_array_equal(second(*args), linear(*args))


def test_an_entry_serves_only_arguments_that_meet_its_guards(compiles):
    x = floats(64)
    for view in (x, x[::2], x[::-1]) * 2:
        assert_array_equal(rr.kernel(gather)(view, np.array([3, -1])), view[[3, -1]])
    assert len(compiles) == len(entries()) == 3
    with pytest.raises(IndexError):
        rr.kernel(gather)(x, np.array([64, 0]))


def test_the_key_holds_the_program_the_options_the_target_and_the_compiler(compiles, monkeypatch):
    def scaled(factor, **options):
        return rr.kernel(lambda x: x / factor, **options)

    for factor in (2.0, 5.0, 0.0, -0.0):
        with np.errstate(divide="ignore"):
            assert_array_equal(scaled(factor)(np.ones(3)), np.ones(3) / factor)
    scaled(2.0, workgroup=128)(np.ones(3))
    scaled(2.0).compile(np.ones(3), target="gfx90a")
    monkeypatch.setattr(cache, "compiler_digest", lambda: "edited")
    scaled(2.0)(np.ones(3))
    assert len(compiles) == 7


def test_another_process_finds_the_entry_and_imports_no_pass():
    source = """
import sys, rocroller as rr
from tests.runtime.kernels import *
rr.kernel(linear).compile(floats(40, 48), floats(24, 48), floats(24), target="gfx942")
print("rocroller.passes.pipeline" in sys.modules)
"""
    command, root = [sys.executable, "-c", source], Path(__file__).parents[2]
    said = [subprocess.check_output(command, cwd=root, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12"]
    assert said == [b"True\n", b"False\n"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-900] + bytes([data[-900] ^ 1]) + data[-899:],
        lambda data: files.pack([files.unpack(data)[0][0], {"value": 1}], b""),
        lambda data: files.pack(["another key", files.unpack(data)[0][1]], b""),
    ],
    ids=["empty", "truncated", "one bit", "malformed", "misfiled"],
)
def test_a_damaged_entry_is_rebuilt(compiles, damage):
    add_one()
    (entry,) = entries()
    sound = entry.read_bytes()
    entry.write_bytes(damage(sound))
    add_one()
    assert len(compiles) == 2
    assert entry.read_bytes() == sound


def _in_children(count, work):
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(count)
    children = [context.Process(target=lambda: (barrier.wait(), random.seed(0), work())) for _ in range(count)]
    for child in children:
        child.start()
    for child in children:
        child.join(120)
    return [child.exitcode for child in children]


def test_processes_and_threads_that_start_together_all_succeed():
    def in_threads():
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda _: rr.device("emulator:gfx942")(add_one)(), range(2)))

    assert _in_children(8, in_threads) == [0] * 8
    assert len(entries()) == 1


def test_a_writer_that_is_killed_leaves_nothing_that_is_read(compiles):
    def die_before_renaming():
        os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        add_one()

    assert _in_children(1, die_before_renaming) == [-signal.SIGKILL]
    assert [entry.suffix for entry in entries()] == [files.PARTIAL]
    add_one()
    assert len(compiles) == 1


def test_a_folder_that_cannot_be_made_costs_only_compiles(folder):
    folder.write_text("a file is in the way")
    add_one()
    add_one()


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_write_that_fails_leaves_nothing(monkeypatch, code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "replace", fail)
    add_one()
    assert not entries()


def test_the_oldest_entries_go_when_the_limit_is_reached_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setenv("ROCROLLER_CACHE_BYTES", str(256 * 3500))
    (folder / "ab").mkdir(parents=True)
    (folder / "ab" / "notes.txt").write_text("mine" * 2000)
    for age in range(6):
        cache.write(key := f"ab{age:062}", "", None, bytes(1000))
        os.utime(next(cache.read(key))[0], (age, age))
    assert sorted(entry.name[63] for entry in entries()) == ["3", "4", "5"]
    assert (folder / "ab" / "notes.txt").exists()


def test_a_named_folder_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("ROCROLLER_CACHE_DIR", "~/kernels")  # as from a file of settings, which no shell expands
    assert cache.folder() == str(tmp_path / "kernels")


def test_the_default_folder_is_private_and_an_empty_name_turns_the_cache_off(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("ROCROLLER_CACHE_DIR", "")
    add_one()
    assert not list(tmp_path.iterdir())
    monkeypatch.delenv("ROCROLLER_CACHE_DIR")
    add_one()
    assert (tmp_path / "rocroller").stat().st_mode & 0o777 == 0o700
