import re
import shutil

import pytest

import hfrecipes
from tests import tiny
from tests.report.hostile import HOSTILE


@pytest.fixture(scope="session")
def hostile_run(tiny_model, tmp_path_factory):
    """A classifier whose texts, labels and name are all out to be obeyed."""
    labels = [HOSTILE, "=cmd|'/c calc'!A1", "好评"]
    rows = [{"text": f"{HOSTILE} 这家酒店很好 {at}", "label": labels[at % 3]} for at in range(40)]
    folder = tmp_path_factory.mktemp("runs")
    data = tiny.write_rows(folder / "<img src=x onerror=alert(1)>.jsonl", rows)
    output = folder / "=1+1 <img src=x onerror=alert(2)>\x1b[31m"
    return hfrecipes.run("classify", data, model=tiny_model("roberta"), output=output, **{"data.eval_size": 12})


@pytest.fixture(scope="session")
def keyword_run(tiny_model, tmp_path_factory):
    settings = {"max_steps": 6, "logging_steps": 1, "eval_steps": 3, "data.limit": 40, "data.eval_limit": 4}
    return hfrecipes.run("keywords2text", model=tiny_model("llama"), output=tmp_path_factory.mktemp("kw"), **settings)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])


@pytest.fixture
def page(browser):
    """A page that reaches nothing beyond loopback. The test fails if it tries to, opens a dialog or overflows."""
    page, events = browser.new_page(viewport={"width": 1280, "height": 800}), []

    def guard(route):
        events.append(route.request.url)
        route.abort()

    page.route(re.compile(r"^(?!file:|http://127\.0\.0\.1:)"), guard)
    page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
    yield page
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 800})
        page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")
    page.close()
    assert not events
