"""Collects what the tests compile, for LLVM and ptxas to judge.

Where there is no NVIDIA GPU, a call that is compiled for an AMD target is compiled for its NVIDIA counterpart too."""

import functools
import importlib.util
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from rocroller.amdgpu.assembly import disassemble
from rocroller.compiler import targets
from rocroller.ir.errors import DeviceError, ResourceError
from rocroller.runtime import devices
from tests.judges import llvm

_COUNTERPARTS = {"gfx90a": "sm_80", "gfx942": "sm_90"}
_accepted = set()


def _judges_are_required():
    return os.environ.get("ROCROLLER_REQUIRE_LLVM") == "1"


@functools.cache
def _has_llvm():
    return _judges_are_required() or bool(shutil.which("llc" + llvm.LLVM_SUFFIX))


@functools.cache
def _ptxas():
    """The path of the ptxas from PyPI. None where it is missing, or where a GPU's driver judges the PTX."""
    with suppress(DeviceError):
        devices.named("cuda:0")
        return None
    package = importlib.util.find_spec("nvidia")
    folders = package.submodule_search_locations if package else ()
    found = next((path for folder in folders for path in Path(folder).glob("*/bin/ptxas")), None)
    if not found and _judges_are_required():
        pytest.fail("ptxas is not installed")
    return found


def assert_ptxas_accepts(ptx):
    target = next(line.split()[1] for line in ptx.splitlines() if line.startswith(".target")).rstrip(",")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in.ptx").write_text(ptx, encoding="utf-8")
        command = [_ptxas(), f"-arch={target}", "-O0", "in.ptx", "-o", "out.cubin"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:4000]


@contextmanager
def _blaming(test, target):
    try:
        yield
    except (Exception, pytest.fail.Exception) as error:
        error.add_note(f"The code is for {target}, from {test}.")
        raise


class Docket:
    """Its `lower` stands in for the compiler's."""

    def __init__(self, lower):
        self._lower = lower
        self._amd, self._nvidia, self._counterparts = {}, {}, []

    def lower(self, request):
        test, made = os.environ.get("PYTEST_CURRENT_TEST"), self._lower(request)
        self._file(test, made)
        if request.target.name in _COUNTERPARTS:
            self._counterparts.append((test, _COUNTERPARTS[request.target.name], request))
        return made

    def _file(self, test, made):
        if made.code.kernels:
            cases = self._amd if targets.is_amd(made.target) else self._nvidia
            cases.setdefault(made.code_object, (test, made.target))

    def judge(self):
        if self._amd and _has_llvm():
            self._judge_amd()
        if (self._nvidia or self._counterparts) and _ptxas():
            self._judge_nvidia()

    def _judge_amd(self):
        cases = {(disassemble(code), code, target.name): test for code, (test, target) in self._amd.items()}
        try:
            llvm.assert_llvm_agrees_on_all(cases)
        except (Exception, pytest.fail.Exception):
            for case, test in cases.items():
                with _blaming(test, case[2]):
                    llvm.assert_llvm_agrees(*case)
            raise

    def _judge_nvidia(self):
        for test, target, request in self._counterparts:
            with _blaming(test, target), suppress(ResourceError):  # the user's own tile may fit one vendor only
                self._file(test, self._lower(request._replace(target=targets.named(target))))
        for code, (test, target) in self._nvidia.items():
            if code not in _accepted:
                with _blaming(test, target):
                    assert_ptxas_accepts(code.decode())
                _accepted.add(code)
