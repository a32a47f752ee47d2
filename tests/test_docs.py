"""The Python blocks of the README and the docs run. Those of a page run in order, and share their names.

A block is skipped if it imports an optional package that is missing, or if it follows the line `<!-- needs a GPU -->`
and there is none."""

import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

import rocroller as rr
from rocroller.runtime import devices

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
OPTIONAL = {"cupy", "distributed", "jax", "torch"}
_BLOCK = re.compile(r"^(<!-- needs a GPU -->\n+)?```python\n(.*?)^```", re.S | re.M)


def blocks_of(page):
    """Each block's source, with its lines numbered as the page's are, and whether it needs a GPU."""
    text = page.read_text(encoding="utf-8")
    return [("\n" * text.count("\n", 0, found.start(2)) + found[2], bool(found[1])) for found in _BLOCK.finditer(text)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "page", module := ModuleType("page"))
    for source, needs_gpu in blocks_of(page):
        if not needs_gpu or not isinstance(devices.default(), devices.Emulator):
            try:
                exec(compile(source, str(page), "exec"), vars(module))
            except ModuleNotFoundError as error:
                if error.name not in OPTIONAL:
                    raise
    rr.synchronize()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.S)
    links = re.findall(r"\]\((?!\w+:|#)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []
