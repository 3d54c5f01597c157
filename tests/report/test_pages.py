"""The report and the demo, in Chromium."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

import hfrecipes
from hfrecipes.api.demo import launch
from hfrecipes.api.request import resolve
from hfrecipes.generate.batches import Conversation
from hfrecipes.language.keywords import covers
from hfrecipes.report.page import write_report
from hfrecipes.runs.folder import RunFolder
from tests import tiny
from tests.report.hostile import HOSTILE, SHOWN
from tests.shared_runs import QUIET, REPLIES
from tests.tasks.chat.test_tools import call, conversation

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=30_000)

FIXTURES = Path(__file__).parents[1] / "fixtures"
TOPICS = {"pets": ["dog", "cat"], "water": ["river", "sea"], "day": ["morning", "night"]}


def topic_rows(count, seed):
    rng, labels = random.Random(seed), [list(TOPICS)[at % 3] for at in range(count)]
    texts = (rng.choices(TOPICS[label], k=5) + rng.choices(["the", "a", "and", "of", "to"], k=3) for label in labels)
    return [
        {"text": " ".join(rng.sample(words, 8)), "label": label} for words, label in zip(texts, labels, strict=True)
    ]


UNCLEAR = [{"text": text, "label": "pets"} for text in ("dog river night", "sea cat morning", "it was so")]
MISLABELLED = [{"text": "river sea river sea sea", "label": "pets"}]
SCORED = [*topic_rows(45, 2)[::3], *topic_rows(45, 3)[1::3], topic_rows(3, 4)[2], *UNCLEAR, *MISLABELLED]


@pytest.fixture(scope="module")
def classifier(tiny_model, tmp_path_factory):
    """One scored row has the label `day`."""
    folder = tmp_path_factory.mktemp("pages")
    settings = {"objective.pooling": "mean", "objective.head": "fitted", "max_steps": 1, "learning_rate": 1e-6}
    rows = {"eval_data": topic_rows(60, 1), "test_data": SCORED}
    return hfrecipes.run(
        "classify", topic_rows(60, 0), model=tiny_model("bert"), output=folder / "topics", **rows, **settings
    )


def marked(text, **spans):
    places = [(text.index(words), words, label) for label, words in spans.items()]
    return {
        "text": text,
        "spans": [{"start": at, "end": at + len(words), "label": label} for at, words, label in places],
    }


@pytest.fixture(scope="module")
def tagger(tiny_model, tmp_path_factory):
    """It learns that a dog is a pet and the sea a place. One scored row says that the ball is a pet, and no dog."""
    texts = ["the dog and the sea", "a ball in the sea for a dog", "dog ball sea", "the sea has a dog and a ball"]
    rows = [marked(text, pet="dog", place="sea") for text in texts]
    scored = [marked("a dog and a ball in the sea", pet="ball", place="sea"), marked("sea", place="sea")]
    settings = {"max_steps": 40, "learning_rate": 1e-2, "eval_data": scored, **QUIET}
    return hfrecipes.run("tag", rows, model=tiny_model("bert"), output=tmp_path_factory.mktemp("tag"), **settings)


def open_report(page, run):
    page.goto((run.path / "report.html").as_uri())


def section(page, heading):
    return page.locator("section", has=page.get_by_role("heading", name=heading))


def answers(sample):
    """Each of a sample's answers, by whose it is."""
    return dict(zip(sample.locator("dt").all_inner_texts(), sample.locator("dd").all(), strict=True))


def table_of(place):
    return place.locator("tr").evaluate_all("rows => rows.map(row => [...row.cells].map(cell => cell.innerText))")


def test_a_classifiers_first_lines_say_whether_to_ship_in_plain_words(page, classifier):
    open_report(page, classifier)
    assert page.locator("h2").all_inner_texts() == ["Can I use it?", "Where it fails", "How training went"]
    right = [each.output == row["label"] for each, row in zip(classifier.generate(SCORED), SCORED, strict=True)]
    verdict, bars = page.locator(".verdict").inner_text(), page.locator(".bars").inner_text()
    is_behind = sum(right) / len(right) < classifier.metrics["base"]["frozen_accuracy"]
    assert verdict.startswith("No" if is_behind else ("Yes", "Perhaps"))
    assert page.locator(".verdict").bounding_box()["y"] < 250
    assert f"the right label to {sum(right) / len(right):.1%} of {len(right)}" in verdict
    assert not re.search(r"\bbase|frozen|untrained|(?<!words \()TF-IDF", verdict + bars)
    assert f"{classifier.metrics['base']['accuracy']:.1%}" not in verdict
    labels = section(page, "Each label")
    assert {row[0]: row[-1] for row in table_of(labels)[1:]} == {"pets": "19", "water": "15", "day *": "1"}
    assert "too few to judge" in labels.inner_text()


def test_the_confidence_section_gives_the_threshold_that_generate_applies(page, classifier):
    open_report(page, classifier)
    confidence = section(page, "Confidence")
    sentence = r"([\d.]+)% or more it answers (\d+) of (\d+), ([\d.]+%) rightly, and leaves (\d+).*--precision ([\d.]+)"
    least, answered, rows, rightly, left, asked = re.search(sentence, confidence.inner_text()).groups()
    for option in ({"precision": float(asked)}, {"min_confidence": float(least) / 100}):
        pairs = zip(classifier.generate(SCORED, **option), SCORED, strict=True)
        right = [each.output == row["label"] for each, row in pairs if each.status == "ok"]
        assert (int(answered), rightly) == (len(right), f"{sum(right) / len(right):.1%}")
    assert int(rows) - int(answered) == int(left) > 0
    assert [asked, f"{least}%"] in [row[:2] for row in table_of(confidence)]
    assert f"{least}%" in confidence.locator("svg text").all_text_contents()


def test_the_worst_rows_are_mistakes_with_both_answers_and_outputs_have_the_right_one(page, classifier):
    open_report(page, classifier)
    rows = {row["text"]: (row["label"], classifier.generate(row)[0].output) for row in SCORED}

    def shown(heading):
        samples = section(page, heading).locator(".sample").all()
        assert all(list(answers(each)) == ["Right answer", "Model"] for each in samples)
        cells = ([each.locator(".input"), *answers(each).values()] for each in samples)
        return {
            text.inner_text(): (true.inner_text(), re.match(r"\w+", said.inner_text())[0]) for text, true, said in cells
        }

    worst, outputs = shown("The worst rows"), shown("Outputs")
    assert worst == {text: pair for text, pair in rows.items() if pair[0] != pair[1]}
    assert next(iter(worst)) == MISLABELLED[0]["text"]
    assert outputs and outputs.items() <= rows.items()


def test_each_stage_has_its_gain_over_the_last_kept_and_its_cost(page, classifier, copy_of):
    run = copy_of(classifier)
    stages = [("labels", 4, 0.8, True), ("names", 1, 0.7, False), ("teacher", 9, 0.99, True), ("tuning", 75, 0.9, True)]
    folder = RunFolder(run.path)
    folder.update_metrics(
        stages=[dict(zip(("name", "seconds", "score", "kept"), each, strict=True)) for each in stages]
    )
    write_report(folder)
    open_report(page, run)
    assert [row[1:] for row in table_of(section(page, "Stages"))[1:]] == [
        ["80.0%", "", "4 s", "yes"],
        ["70.0%", "-10.0 points", "1 s", "no"],
        ["99.0%", "", "9 s", "yes"],
        ["90.0%", "+10.0 points", "1 min 15 s", "yes"],
    ]


def test_a_taggers_report_marks_right_wrong_and_missed_spans_and_has_no_json(page, tagger):
    open_report(page, tagger)
    both = answers(section(page, "The worst rows").locator(".sample"))
    marks = "marks => marks.map(mark => [mark.className, mark.firstChild.textContent])"
    assert both["Model"].locator("mark").evaluate_all(marks) == [["wrong", "dog"], ["right", "sea"]]
    assert both["Right answer"].locator("mark").evaluate_all(marks) == [["missed", "ball"], ["right", "sea"]]
    assert re.sub(r"(pet|place) (✓|missed)", "", both["Right answer"].inner_text()) == "a dog and a ball in the sea"
    assert not re.search('"start"|Base model', page.inner_text("body"))


def test_a_writers_report_has_marked_outputs_curves_and_whole_figures_on_a_phone(page, keyword_run):
    page.set_viewport_size({"width": 390, "height": 800})
    open_report(page, keyword_run)
    lines = [each.get_attribute("d") for each in page.locator("path[clip-path][style*='stroke-width: 1.5']").all()]
    assert [len(re.findall("[ML]", line)) for line in lines] == [6, 3, 6]
    held_out = [json.loads(line) for line in (keyword_run.path / "held_out.jsonl").read_text().splitlines()]
    for heading, models in (("Outputs", ["Model", "Base model"]), ("The worst rows", ["Model"])):
        sample = section(page, heading).locator(".sample").first
        keywords, shown = sample.locator(".input").inner_text().split(", "), answers(sample)
        assert shown["Right answer"].inner_text() in [row["text"] for row in held_out if row["keywords"] == keywords]
        for name in models:
            assert all(covers(" ".join(shown[name].locator("mark").all_inner_texts()), word) for word in keywords)
    assert len(table_of(section(page, "Scores"))[0]) > 4
    assert not page.locator("td").evaluate_all("""cells => cells.filter(cell => {
        const range = document.createRange(); range.selectNodeContents(cell);
        const boxes = [...range.getClientRects()];
        return /^[\\d.,%]+$/.test(cell.innerText) && (boxes.length > 1 || boxes.some(box => box.right > innerWidth));
    })""")
    assert section(page, "To repeat it").locator("pre").inner_text().startswith("hfrecipes run keywords2text --model")


def test_users_text_stays_text_in_the_report(page, hostile_run):
    open_report(page, hostile_run)
    assert page.locator("script, img, a").count() == 0
    assert page.locator("h1").inner_text() == "=1+1 <img src=x onerror=alert(2)>\\u001b[31m"
    matrix = section(page, "Labels given")
    assert SHOWN in matrix.inner_text()
    assert sum(map(int, matrix.locator("td").all_inner_texts())) == 12
    assert "这家酒店很好" in section(page, "The worst rows").inner_text()


@pytest.mark.slow_except("tag")
@pytest.mark.parametrize("name", ["format_1", "reading_4/classify", "reading_4/tag", "reading_4/several_labels"])
def test_a_stored_runs_report_is_written_again(page, name, tmp_path):
    folder = RunFolder(shutil.copytree(FIXTURES / name, tmp_path / "run"))
    write_report(folder)
    open_report(page, folder)
    analysis = folder.read_optional("analysis.json")
    worst = (analysis["worst"] or analysis["errors"]["mistakes"])[0]["text"]
    assert all(text in page.text_content("body") for text in (folder.read_lines("samples.jsonl")[0]["input"], worst))


@pytest.mark.slow
def test_a_matrix_of_many_long_labels_fits_a_phone(page, classifier, copy_of):
    folder, labels = RunFolder(copy_of(classifier).path), [f"card_payment_not_recognised_{at}" for at in range(12)]
    confusion = {"labels": labels, "counts": [[1000 + at for at in range(12)]] * 12}
    folder.write_json("analysis.json", folder.read_optional("analysis.json") | {"confusion": confusion})
    write_report(folder)
    page.set_viewport_size({"width": 390, "height": 800})
    open_report(page, folder)
    assert page.locator(".matrix").bounding_box()["height"] < 1000
    assert page.locator(".matrix td").evaluate_all("cells => cells.every(cell => cell.scrollWidth <= cell.clientWidth)")


@pytest.fixture
def demo(page):
    """Opens a run's demo in the page."""
    pytest.importorskip("gradio")
    served = []

    def open_demo(run):
        served.append(launch(resolve(run.path, {}), RunFolder(run.path), None))
        page.goto(served[-1].local_url)

    yield open_demo
    for each in served:
        each.close(verbose=False)


def ask(page, box, text, button):
    page.get_by_label(box, exact=True).fill(text)
    page.get_by_role("button", name=button, exact=True).click()


def remark(page):
    return page.locator("p[role=status]").first


def test_a_classifiers_demo_gives_the_label_or_unsure_below_the_pages_threshold(page, demo, classifier):
    demo(classifier)
    expect(page.get_by_role("heading", level=1)).to_have_text("topics")
    ask(page, "text", " ", "Classify")
    expect(remark(page)).to_have_text("No answer: type something first, or click an example.")
    page.get_by_role("button", name=SCORED[0]["text"]).click()
    expect(page.get_by_test_id("label-output-value")).to_have_text(SCORED[0]["label"])
    expect(remark(page)).to_have_text(f"Confidence {classifier.generate(SCORED[0])[0].confidence:.1%}.")
    mixed = classifier.generate([*UNCLEAR, "dog river", "sea night", "cat morning"])
    doubtful = min(mixed, key=lambda each: each.confidence)
    ask(page, "text", doubtful.input, "Classify")
    expect(remark(page)).to_contain_text("Unsure.")
    page.get_by_role("spinbutton").fill("0.1")
    page.get_by_role("button", name="Classify").click()
    expect(remark(page)).to_have_text(f"Confidence {doubtful.confidence:.1%}.")
    assert not re.search("Base|[Tt]rain", page.inner_text("body"))


@pytest.mark.slow
def test_a_taggers_demo_marks_the_text(page, demo, tagger):
    demo(tagger)
    ask(page, "text", "the dog and the sea", "Tag")
    expect(page.locator(".token.highlighted")).to_have_text([re.compile(r"dog\s*pet"), re.compile(r"sea\s*place")])


@pytest.fixture
def held_reply(monkeypatch):
    """A reply sets `begun`, and waits for `go`."""
    begun, go, say = threading.Event(), threading.Event(), Conversation.say

    def held(self, text):
        begun.set()
        assert go.wait(60)
        return say(self, text)

    monkeypatch.setattr(Conversation, "say", held)
    yield begun, go
    go.set()


@pytest.mark.slow
def test_the_chat_demo_keeps_what_is_typed_and_stays_cleared(page, demo, chat_run, held_reply):
    demo(chat_run)
    (begun, go), box = held_reply, page.get_by_label("message", exact=True)
    tuned = page.get_by_role("log").first.locator("[data-testid=user], [data-testid=bot]")
    ask(page, "message", "Who are you?", "Send")
    expect(tuned).to_have_text(["Who are you?"])
    box.fill("typed meanwhile")
    go.set()
    expect(tuned).to_have_text(["Who are you?", REPLIES["Who are you?"]])
    expect(page.locator("p[role=status]").last).to_have_text("Cut off: it reached its limit of tokens.")  # The base's.
    expect(box).to_have_value("typed meanwhile")

    ask(page, "message", too_much := "dog " * 2000, "Send")
    expect(remark(page)).to_contain_text("No answer:")
    expect(box).to_have_value(too_much)
    expect(tuned).to_have_count(2)

    begun.clear(), go.clear()
    ask(page, "message", HOSTILE + " <img src=x>", "Send")
    expect(tuned.last).to_contain_text("<script>alert(0)</script> {{7*7}} {name} [x](javascript:y)")
    assert begun.wait(60) and not page.get_by_role("log").locator("img, a").count()
    page.get_by_role("button", name="New conversation").click()
    expect(tuned).to_have_count(0)
    go.set()
    ask(page, "message", "Good night", "Send")
    expect(tuned).to_have_text(["Good night", REPLIES["Good night"]])


@pytest.mark.slow
def test_tool_calls_are_shown_as_calls_and_the_demo_offers_the_tools(page, demo, tiny_model, tmp_path):
    rows, settings = [conversation([call(city="Rome")])], {"max_steps": 100, "learning_rate": 1e-2, **QUIET}
    run = hfrecipes.run("chat", rows, eval_data=rows, model=tiny_model("llama", chat=True), output=tmp_path, **settings)
    open_report(page, run)
    assert 'ask("city": "Rome")' in page.inner_text("body") and "<tool_call>" not in page.inner_text("body")
    demo(run)
    page.get_by_role("button", name="Weather?").click()
    expect(page.get_by_label("message", exact=True)).to_have_value("Weather?")
    page.get_by_role("button", name="Send").click()
    expect(page.locator("[data-testid=user], [data-testid=bot]")).to_have_text(["Weather?", 'ask("city": "Rome")'])


@pytest.mark.slow
def test_a_writers_demo_shows_base_beside_tuned(page, demo, keyword_run):
    demo(keyword_run)
    ask(page, "keywords", "dog, 春天", "Write")
    for name in ("Tuned", "Base"):
        expect(page.get_by_label(name)).not_to_have_value("")
        assert all(covers(page.get_by_label(name).input_value(), word) for word in ("dog", "春天"))


@pytest.mark.slow
def test_an_extractor_has_a_table_of_fields_and_a_box_for_each_context_column(page, demo, tiny_model, tmp_path):
    rows = [
        {"text": f"{pet} at the sea", "asked": ask, "fields": {"pet": pet}} for pet in ("dog", "cat") for ask in "ab"
    ]
    scored = [{"text": "dog in the sea", "asked": "a", "fields": {"pet": "sea"}}, rows[0] | {"text": "dog at a sea"}]
    settings = {"max_steps": 30, "learning_rate": 1e-2, "eval_data": scored, **QUIET}
    run = hfrecipes.run("extract", rows, model=tiny_model("bert"), output=tmp_path / "run", **settings)
    open_report(page, run)
    assert table_of(section(page, "The worst rows"))[1:] == [["pet", "sea", "dog", "✗ wrong"]]
    demo(run)
    page.get_by_text("dog at a sea").click()
    expect(page.get_by_label("asked")).to_have_value("a")
    expect(page.locator(".json-holder")).to_contain_text(re.compile(r'"pet"\s*:\s*"dog"'))


@pytest.mark.slow
def test_an_embedder_ranks_passages(page, demo, tiny_model, tmp_path):
    run = hfrecipes.run("embed", model=tiny_model("bert"), output=tmp_path / "run", max_steps=1, **QUIET)
    open_report(page, run)
    sample, passages = page.locator(".sample").first, {r["query"]: r["passage"] for r in tiny.sample_rows("help.jsonl")}
    assert passages[sample.locator(".input").inner_text()] in sample.locator("li:has(b)").inner_text()
    demo(run)
    page.get_by_label("passages").fill("the sea\nmy dog\na ball")
    ask(page, "query", "my dog", "Search")
    expect(page.locator(".confidence-set").first).to_have_text(re.compile(r"my dog\s*100%"))


@pytest.mark.slow
def test_the_command_serves_on_loopback_alone_and_text_stays_text(page, hostile_run):
    pytest.importorskip("gradio")
    command = [sys.executable, "-m", "hfrecipes", "demo", hostile_run.path]
    environment = os.environ | {"GRADIO_SERVER_NAME": "127.0.0.2"}  # Which it must not obey.
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            address = next(found[0] for line in process.stderr if (found := re.search(r"http://\S+", line)))
            assert {each.laddr.ip for each in psutil.net_connections() if each.pid == process.pid} == {"127.0.0.1"}
            page.goto(address)
            ask(page, "text", HOSTILE, "Classify")
            expect(page.locator(".confidence-set", has_text="<script>alert(0)</script> {{7*7}}")).to_have_count(1)
            expect(page.locator("h1")).to_contain_text("<img src=x onerror=alert(2)>")
        finally:
            process.kill()
