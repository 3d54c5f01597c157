"""The report and the demo, in Chromium."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

import hfrecipes
from hfrecipes.language.keywords import covers
from hfrecipes.report.summary import findings
from tests.report.hostile import HOSTILE, SHOWN


def test_the_report_has_the_verdict_first_then_curves_and_marked_outputs(page, keyword_run):
    page.goto((keyword_run.path / "report.html").as_uri())
    assert page.locator(".verdict").bounding_box()["y"] < 250
    assert page.locator(".verdict").inner_text().startswith(findings(keyword_run.metrics)[0])
    lines = [each.get_attribute("d") for each in page.locator("path[clip-path][style*='stroke-width: 1.5']").all()]
    assert [len(re.findall("[ML]", line)) for line in lines] == [6, 3, 6]
    sample = page.locator(".sample").first
    keywords = sample.locator("p").inner_text().split(", ")
    for output in sample.locator(".output").all():
        assert all(covers(" ".join(output.locator("mark").all_inner_texts()), word) for word in keywords)
    assert page.locator("section pre").inner_text().startswith("hfrecipes run keywords2text --model")


def test_users_text_stays_text_in_the_report(page, hostile_run):
    page.goto((hostile_run.path / "report.html").as_uri())
    assert page.locator("script, img, a").count() == 0
    assert page.locator("h1").inner_text() == "=1+1 <img src=x onerror=alert(2)>\\u001b[31m"
    matrix = page.locator("section", has_text="Labels given")
    assert SHOWN in matrix.inner_text()
    assert sum(map(int, matrix.locator("td").all_inner_texts())) == 12
    assert "这家酒店很好" in page.locator("section", has_text="The worst rows").inner_text()


@contextmanager
def serving(run):
    pytest.importorskip("gradio")
    command = [sys.executable, "-m", "hfrecipes", "demo", run.path]
    environment = os.environ | {"GRADIO_SERVER_NAME": "127.0.0.2"}  # Which it must not obey.
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            address = next(found[0] for line in process.stderr if (found := re.search(r"http://\S+", line)))
            assert {each.laddr.ip for each in psutil.net_connections() if each.pid == process.pid} == {"127.0.0.1"}
            yield address
        finally:
            process.kill()


@pytest.fixture(scope="module")
def demos(keyword_run, hostile_run):
    with serving(keyword_run) as first, serving(hostile_run) as second:
        yield first, second


def answer(page, address, field, text):
    page.goto(address)
    page.get_by_label(field, exact=True).fill(text)
    page.get_by_role("button", name="Generate").click()
    page.wait_for_function("box => box.value", arg=page.get_by_label("Tuned").element_handle())
    return page.get_by_label("Tuned").input_value()


@pytest.mark.slow
def test_the_demo_shows_base_beside_tuned_and_text_as_text(page, demos):
    assert covers(answer(page, demos[0], "keywords", "dog, 春天"), "春天")
    assert covers(page.get_by_label("Base").input_value(), "dog")
    assert answer(page, demos[1], "text", HOSTILE).split("\n")[0] in (HOSTILE, "=cmd|'/c calc'!A1", "好评")
    assert "<img src=x" in page.get_by_label("Run", exact=True).input_value()


@pytest.fixture(scope="module")
def chat_demo(tiny_model, tmp_path_factory):
    settings = {"max_steps": 1, "data.eval_limit": 2, "objective.generation.max_new_tokens": 4}
    run = hfrecipes.run("chat", model=tiny_model("llama", chat=True), output=tmp_path_factory.mktemp("c"), **settings)
    with serving(run) as address:
        yield run, address


@pytest.mark.slow
def test_the_demo_of_a_chat_keeps_its_history_until_a_new_one_is_asked_for(page, chat_demo):
    run, address = chat_demo
    page.goto(address)
    conversation, shown, box = run.chat(), [], page.get_by_label("Tuned")
    for text in ("Who are you?", "<b>And then?</b>"):
        page.get_by_label("message").fill(text)
        page.get_by_role("button", name="Generate").click()
        page.wait_for_function("([box, text]) => box.value.includes(text)", arg=[box.element_handle(), text])
        shown += [f"User: {text}", f"Assistant: {conversation.say(text).output}"]
    assert box.input_value().startswith("\n\n".join(shown).replace("\r", "\n"))
    page.get_by_role("button", name="New conversation").click()
    page.wait_for_function("box => !box.value", arg=box.element_handle())
