"""Installed outside the checkout, with only its declared dependencies, the package runs the README's example."""

import os
import shutil
import subprocess
import sys
import venv

import pytest

from tests.test_docs import ROOT, blocks_of

REPORT = "\nimport rocroller, os; print(os.path.dirname(rocroller.__file__))"


def _run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    venv.create(folder / "venv", symlinks=True)
    return folder


def _install_and_run(folder, requirement):
    python = folder / "venv/bin/python"
    pip = sys.executable, "-m", "pip", "--python", python
    _run(*pip, "uninstall", "--yes", "rocroller", cwd=folder)
    _run(*pip, "install", "--no-compile", requirement, cwd=folder)
    (folder / "example.py").write_text(blocks_of(ROOT / "README.md")[0][0] + REPORT, encoding="utf-8")
    package = _run(python, "example.py", cwd=folder).splitlines()[-1]
    assert package.startswith(str(folder.resolve() / "venv"))
    for data in ("py.typed", "emulator/profiling/page.html"):
        assert os.path.exists(os.path.join(package, data))
    examples = "from rocroller.tools.selftest import examples; print(*examples())"
    assert "softmax" in _run(python, "-c", examples, cwd=folder)
    assert "emulator:gfx942" in _run(folder / "venv/bin/rocroller", "info", cwd=folder)


def test_from_a_built_wheel(folder):
    _run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", ROOT, cwd=folder)
    (wheel,) = folder.glob("dist/*.whl")
    _install_and_run(folder, wheel)


@pytest.mark.skipif(not (shutil.which("git") and (ROOT / ".git").exists()), reason="this is no git repository")
def test_from_a_git_url(folder):
    _install_and_run(folder, f"git+{ROOT.as_uri()}")
