"""The profile's page, in Chromium. Without it or Playwright these skip, or fail if ROCROLLER_REQUIRE_BROWSER=1."""

import importlib.util
import os
import runpy
import shutil

import pytest

import rocroller as rr
from rocroller.emulator import Blank
from tests.emulator.snippets import build

MARKUP = "</code></script><img src=x onerror='window.injected=1'>&amp;"
SOURCE = f"""
import rocroller as rr

@rr.kernel
def matmul(a, b):
    out = rr.empty((a.shape[0], b.shape[0]), a.dtype)
    for m, n in rr.grid(out.shape, (128, 128)):
        acc = rr.zeros((m, n), rr.float32)
        for k in rr.tiles(a.shape[1], 64):
            acc += a[m, k] @ b[n, k].T  # {MARKUP}
        out[m, n] = acc
    return out
"""


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium or not importlib.util.find_spec("playwright"):
        missing = pytest.fail if os.environ.get("ROCROLLER_REQUIRE_BROWSER") == "1" else pytest.skip
        missing("chromium or playwright is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page from a file. It must raise no error and ask for nothing else."""
    page, path, complaints = browser.new_page(offline=True), tmp_path / "page.html", []
    page.on("pageerror", complaints.append)
    page.on("console", complaints.append)
    page.on("request", lambda request: request.url == path.as_uri() or complaints.append(request))

    def opened(write):
        write(path)
        page.goto(path.as_uri())
        return page

    yield opened
    page.close()
    assert not complaints


def profile_of_file(path):
    path.write_text(SOURCE)
    spec = rr.spec((4096, 1024), rr.float16)
    return rr.profile(runpy.run_path(str(path))["matmul"], spec, spec)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return profile_of_file(tmp_path_factory.mktemp("kernels") / "<b onclick=f()>&lt;.py")


def test_the_page_shows_the_figures_of_the_report(show, report):
    page = show(report.html)
    shown = dict(zip(page.locator("dt").all_inner_texts(), page.locator("dd").all_inner_texts(), strict=True))
    assert shown["Modelled cycles"] == f"{report.cycles:,}"
    assert shown["Bound"] == report.bound
    assert shown["Matrix utilisation"] == f"{report.matrix_utilization:.1%} of the hot loop"
    assert shown["Bank conflicts"] == f"{report.bank_conflicts:,} cycles"
    assert {"Occupancy", "Bytes moved"} < shown.keys()
    stall, share = max(report.stalls.items(), key=lambda item: item[1])
    bar = page.locator(".bars tr", has_text=stall)
    drawn = bar.locator("i").bounding_box()["width"] / bar.locator(".bar").bounding_box()["width"]
    assert drawn == pytest.approx(share, abs=0.02)


def test_python_stands_beside_its_assembly_and_a_click_finds_one_from_the_other(show, report):
    page = show(report.html)
    left, right = (pane.bounding_box() for pane in page.locator(".scroll").all())
    assert left["y"] == right["y"]
    assert left["x"] + left["width"] <= right["x"]
    assert page.locator(".assembly code").count() == len(report.launches[0].instructions)

    page.locator(".source tr", has_text="out[m, n] = acc").click()
    chosen = page.locator(".assembly .chosen")
    assert any("_store_" in text for text in chosen.all_inner_texts())
    assert not any("v_mfma" in text for text in chosen.all_inner_texts())
    pane = page.locator(".scroll").last.bounding_box()
    assert 0 < chosen.first.bounding_box()["y"] - pane["y"] < pane["height"]

    page.locator(".assembly .hot", has_text="v_mfma").first.click()
    assert "acc += a[m, k] @ b[n, k].T" in page.locator(".source .chosen").inner_text()


def test_each_wave_has_a_timeline_that_is_drawn_to_scale(show):
    """A wave spends 800 cycles in MFMAs and 400 in additions; the last adds 400 more while the rest wait for it."""
    mfmas, additions = "v_mfma_f32_16x16x16_f16 a[0:3], v[4:5], v[6:7], a[0:3];" * 50, "v_add_u32 v2, v0, v0;" * 100
    last_only = "v_readfirstlane_b32 s8, v0; s_cmp_lt_u32 s8, 192; s_cbranch_scc1 end"
    code_object = build(f"{mfmas} {additions} {last_only}; {additions} end:; s_barrier")
    report = rr.emulator.profile(code_object, "k", 1, 256, [Blank(4), Blank(4)])
    rows = show(report.html).locator(".timeline svg")

    def cycles(state):
        shares = """(rows, state) => rows.map(row => [...row.children]
            .filter(rect => rect.textContent === state)
            .reduce((sum, rect) => sum + rect.getBoundingClientRect().width / row.clientWidth, 0))"""
        return [share * report.cycles for share in rows.evaluate_all(shares, state)]

    assert cycles("MFMA") == pytest.approx([800] * 4, abs=20)
    assert cycles("vector") == pytest.approx([400, 400, 400, 800], abs=20)
    assert cycles("barrier") == pytest.approx([400, 400, 400, 0], abs=20)


def test_the_bank_map_shows_which_lanes_collide(show):
    code_object = build("v_lshlrev_b32 v2, 3, v0; ds_write_b32 v2, v0")
    page = show(rr.emulator.profile(code_object, "k", 1, 64, [Blank(4), Blank(4)]).html)
    assert "4 cycles, 2 lost" in page.locator(".map figcaption").inner_text()
    assert page.locator(".banks td").all_inner_texts() == ["2", ""] * 32
    assert page.locator(".banks td").nth(32 + 2).get_attribute("title") == "lanes 33, 49"
    assert page.locator(".source").count() == 0


def test_the_users_text_stays_text(show, report):
    page = show(report.html)
    assert MARKUP in page.locator(".source").inner_text()
    assert "<b onclick=f()>&lt;.py" in page.locator(".source").inner_text()
    assert page.locator("img, [onclick]").count() == 0
    assert page.evaluate("window.injected") is None


def test_a_file_that_is_not_python_is_not_quoted(tmp_path):
    text = profile_of_file(tmp_path / "notes.txt").html()
    assert "notes.txt" in text
    assert "rr.tiles" not in text


@pytest.mark.parametrize("width", [390, 1000, 1920])
def test_the_page_fits_the_window(show, report, width):
    page = show(report.html)
    page.set_viewport_size({"width": width, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_notebook_shows_the_working_page_and_keeps_its_own_styles(show, report):
    page = show(lambda path: path.write_text(f"<meta charset=utf-8><h1>Notebook</h1>{report._repr_html_()}", "utf-8"))
    frame = page.frame_locator("iframe")
    frame.locator(".source tr", has_text="acc +=").click()
    assert frame.locator(".assembly .chosen").count() > 0
    assert page.locator("h1").evaluate("heading => getComputedStyle(heading).fontSize") == "32px"
