"""The `rocroller` command."""

import sys

import numpy as np
import pytest

import rocroller as rr
from rocroller.tools import command
from tests.judges import llvm
from tests.runtime import kernels

FILE = kernels.__file__
LINEAR = f"{FILE}:linear", "float16[40,48]", "float16[24,48]", "float16[24]"
FILL = "kernel void fill(global int *out, int value) { out[__builtin_amdgcn_workitem_id_x()] = value; }"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    monkeypatch.setenv("ROCROLLER_DEVICE", "emulator:gfx942")

    def run(*words, status=0):
        assert command.main(words) == status, capsys.readouterr().err
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return run


def test_compile_shows_and_saves(run, tmp_path):
    assert "waves per SIMD" in run("compile", *LINEAR, "--output", "saved", "--code-object", "linear.hsaco")
    assert rr.Compiled.load("saved").code_object == (tmp_path / "linear.hsaco").read_bytes()
    assert "mma.sync" in run("compile", *LINEAR, "--target", "sm_80", "--show", "assembly")
    assert "of 128 workitems" in run("compile", *LINEAR, "--option", "workgroup=128", "--option", "tile=32,32,16")
    assert "dot(" in run("compile", *LINEAR, "--show", "ir", "--after", "trace")


def test_check_compares_with_the_reference(run, tmp_path):
    assert "match" in run("check", f"{FILE}:saxpby", *["float32[9]"] * 3, "2.0", "float32(3)")
    (tmp_path / "impure.py").write_text("import time\ndef f(x):\n    return x * 0 + time.perf_counter_ns()\n")
    assert "differ" in run("check", "impure.py:f", "int64[9]", status=1)


def test_an_argument_may_be_a_keyword(run, tmp_path):
    (tmp_path / "k.py").write_text("def f(x, *, y, mode):\n    return {'sum': x + y}[mode]\n")
    for name, text in {"compile": "GPU kernels", "check": "match", "profile": "model", "tune": "chosen"}.items():
        assert text in run(name, "k.py:f", "float32[9]", "y=float32[9]", "mode=sum")
    for slip in ("4x4", "float32[9,"):
        assert f"{slip} is not an argument" in run("check", "k.py:f", slip, status=1)


def test_anyones_code_object_is_checked_and_profiled(run, tmp_path):
    (tmp_path / "fill.hsaco").write_bytes(llvm.compile_opencl(FILL, "gfx942"))
    launch = "--grid", "1", "--workgroup", "64"
    assert "nothing wrong" in run("check", "fill.hsaco:fill", "int32[64]", "int32(7)", *launch)
    assert "argument 0" in run("check", "fill.hsaco:fill", "int32[32]", "int32(7)", *launch, status=1)
    assert "cycles" in run("profile", "fill.hsaco:fill", "int32[64]", "int32(7)", *launch, "--html", "fill.html")
    assert (tmp_path / "fill.html").exists()


def test_profile_and_tune_say_that_they_model(run):
    assert "modelled" in run("profile", *LINEAR, "--target", "gfx950").lower()
    fixed = "--option", "scheduler=priority", "--option", "stages=1", "--option", "tile=1024"
    assert "modelled cycles" in run("tune", f"{FILE}:increment", "float32[4096]", *fixed)


@pytest.mark.parametrize("flags", [("--layout", "TN", "--alpha", "2", "--beta", "-1"), ("--dtype", "int8")])
def test_gemm_validates_and_models(run, flags):
    printed = run("gemm", "-m", "70", "-n", "33", "-k", "48", *flags)
    assert "64 rows, spread over the product, match" in printed
    assert "TFLOP" not in printed


def test_profile_models_the_named_device(run):
    assert "on gfx90a" in run("profile", f"{FILE}:increment", "float32[64]", "--device", "emulator:gfx90a")


def test_gemm_and_info_on_a_gpu(run, gpu):
    assert "TFLOP/s" in run("gemm", "-m", "16", "-n", "16", "-k", "16", "--device", gpu)
    assert f"\n{gpu}: " in run("info")


@pytest.mark.parametrize("device", ["cuda:0"], indirect=True)
def test_gemm_and_check_on_real_hardware(run, device):
    printed = run("gemm", "-m", "512", "-n", "384", "-k", "256", "--device", device)
    assert "match" in printed and "TFLOP/s" in printed
    assert "match" in run("check", *LINEAR, "--device", device)


def test_cache_counts_and_clears(run, monkeypatch):
    monkeypatch.setenv("ROCROLLER_CACHE_DIR", "cache")
    rr.kernel(kernels.increment)(np.ones(2))
    assert "cache: 1 entries" in run("cache")
    assert "cache: 0 entries" in run("cache", "--clear")


@pytest.mark.parametrize(
    ("words", "text"),
    [
        (("compile", FILE), "Name a kernel as FILE:NAME"),
        (("compile", "missing.py:f"), "[Errno 2] No such file"),
        (("compile", f"{FILE}:missing"), f"{FILE} defines no kernel 'missing'"),
        (("compile", *LINEAR, "--target", "gfx1"), "No target is named 'gfx1'.\nInstead"),
        (("compile", *LINEAR, "--option", "size=1"), "A kernel has no option 'size'"),
        (("compile", *LINEAR[:-1], "float16[5]"), f"{FILE}:"),
        (("compile", *LINEAR[:-1], "i8[24]"), "i8[24] names no dtype"),
        (("compile", *LINEAR[:-1], "float16[4x6]"), "float16[4x6] has no valid shape"),
        (("compile", *LINEAR[:-1], "float16(4,6)"), "float16(4,6) is not one number"),
        (("compile", *LINEAR[:-1], "int8(300)"), "int8(300) is not one number"),
        (("compile", *LINEAR, "--after", "fuse"), "--after needs --show"),
        (("check", "x.hsaco:f"), "A code object can be checked or profiled, and needs"),
    ],
)
def test_a_mistake_gets_one_message_and_no_traceback(run, words, text):
    assert run(*words, status=1).startswith(f"rocroller: {text}")
