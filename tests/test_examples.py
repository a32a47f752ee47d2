"""Each example checks itself against NumPy."""

import runpy
from pathlib import Path

import pytest

from rocroller.compiler import lowering

EXAMPLES = Path(__file__).parent.parent / "examples"


def _run(name):
    runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]()


@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.py") if path.stem != "demo"))
def test_example(name, device):
    _run(name)


def test_adam_compiles_once(device, monkeypatch):
    compiles, lower = [], lowering.lower
    monkeypatch.setattr(lowering, "lower", lambda *args: compiles.append(args) or lower(*args))
    _run("adam")
    assert len(compiles) == 1
