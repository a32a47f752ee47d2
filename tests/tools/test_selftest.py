"""`rocroller selftest`, on the stand-in for an AMD GPU."""

import numpy as np
import pytest

from rocroller.tools import command, selftest
from tests.runtime.standins.amd import AmdBoard


@pytest.fixture
def amd(plug_in, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(selftest, "_TIMED_CALLS", 1)
    return plug_in(AmdBoard)


def test_a_sound_gpu_passes_and_is_timed_beside_the_model(amd, tmp_path, monkeypatch):
    some = {name: path for name, path in selftest.examples().items() if name in ("adam", "vector_add", "histogram")}
    monkeypatch.setattr(selftest, "examples", lambda: some)
    monkeypatch.setattr(selftest, "_SIDE", 64)
    assert command.main(["selftest"]) == 0
    report = (tmp_path / "rocroller-selftest.txt").read_text()
    assert "gfx942, 80 compute units, HIP 70000000" in report
    assert "update matches the emulator bit for bit" in report
    assert (report.count("NumPy\n"), report.count("\n0 of ")) == (6, 1)
    assert report.count("the model says") == report.count("matches the emulator") + 3


def test_a_gpu_that_computes_otherwise_is_reported_and_the_test_goes_on(amd, tmp_path, monkeypatch, capsys):
    download = amd.download

    def with_a_wrong_sign(destination, address, size, stream):
        amd.enqueue(stream, np.invert, *[amd.span(address, size)[3:4]] * 2)
        download(destination, address, size, stream)

    monkeypatch.setattr(amd, "download", with_a_wrong_sign)
    assert command.main(["selftest", "softmax", "histogram", "--report", "out.txt"]) == 1
    report = (tmp_path / "out.txt").read_text()
    assert (report.count("FAILED against NumPy"), report.count("FAILED softmax against the emulator")) == (2, 1)
    assert "send us out.txt" in capsys.readouterr().err


@pytest.mark.parametrize(
    "words, complaint",
    [(["--device", "hip:5"], "not available"), (["--device", "emulator"], "of an AMD GPU"), (["sofmax"], "softmax")],
)
def test_a_mistake_is_named_and_no_report_is_written(amd, words, complaint, tmp_path, capsys):
    assert command.main(["selftest", *words]) == 1
    assert complaint in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
