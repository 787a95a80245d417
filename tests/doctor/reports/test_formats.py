"""All formats, from a run in which the library's message is hostile."""

import json
import os
import shutil
from xml.etree import ElementTree

import pytest

MARKUP = "</script><img src=x onerror=\"document.title='run'\"> [bold]|`x` ]]> @you"
TOKEN = "hf_" + "a" * 30
CELL = "onnxruntime/cpu/float16/softmax"


@pytest.fixture
def reports(doctor, on_softmax, tmp_path):
    message = f"{MARKUP} \x07\x1b]0;title {TOKEN} {os.path.expanduser('~')}/model"
    env = on_softmax(f"if model.endswith(b'\\x10\\x11') and b'\\x08\\x0a\\x12' in model: raise ValueError({message!a})")
    names = [f"report.{extension}" for extension in ("json", "md", "xml", "html")]
    result = doctor(
        *("matrix", "--backend", "onnxruntime", "--device", "cpu", "--op", "softmax,add,nhwc_conv"),
        *("--dtype", "float32,float16", "--require", "*/softmax", *(f"--report={name}" for name in names)),
        env=env,
        cwd=tmp_path,
    )
    assert result.code == 1
    return {"terminal": result.out, **{name[7:]: (tmp_path / name).read_text(encoding="utf-8") for name in names}}


def test_hostile_text_stays_text(reports):
    for text in reports.values():
        assert not any(part in text for part in ("\x1b", "\x07", TOKEN, f"{os.path.expanduser('~')}/model"))
        assert "onerror" in text
    assert "[bold]" in reports["terminal"]
    cell = next(cell for cell in json.loads(reports["json"])["cells"] if cell["id"] == CELL)
    assert MARKUP in cell["message"]
    assert cell["message"].endswith("<secret> ~/model")

    assert "<img" not in reports["md"]
    assert "@you" not in reports["md"]
    (row,) = (line for line in reports["md"].splitlines() if line.startswith(f"| {CELL}"))
    assert row.replace("\\|", "").count("|") == 5

    suite = ElementTree.fromstring(reports["xml"]).find("testsuite")
    results = {case.get("name"): [part.tag for part in case] for case in suite}
    assert results["onnxruntime/cpu/float32/add"] == []
    assert results["onnxruntime/cpu/float32/nhwc_conv"] == ["skipped"]
    assert results[CELL] == ["failure"]
    assert MARKUP in suite.find(f"testcase[@name='{CELL}']/failure").text
    assert (suite.get("tests"), suite.get("failures"), suite.get("skipped")) == ("7", "2", "2")


def test_the_page_in_a_browser(reports, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if chromium is None:
        pytest.skip("there is no chromium on PATH")
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium).new_page()
        errors, requests = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        cells = page.locator("#grid button")
        assert cells.count() == 6

        page.click(f"button[title='{CELL}: unsupported']")
        assert MARKUP in page.inner_text("#detail")
        assert "Fallback: run it in float32 (checked)" in page.inner_text("#detail")
        page.keyboard.press("Escape")
        assert page.is_hidden("#detail")

        page.select_option("#status", "unsupported")
        assert cells.count() == 3
        page.fill("#op", "NHWC")
        assert cells.count() == 2
        page.select_option("#dtype", "float32")
        assert page.inner_text("#shown") == "1 of 6 cells"

        assert (page.title(), page.locator("img").count()) == ("optdoctor report", 0)
        assert (errors, len(requests)) == ([], 1)
