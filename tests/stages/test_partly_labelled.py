"""Rows that have yet to be labelled are never learned as having no answer, and `audit` loses no label."""

import csv
import json
from pathlib import Path

import pytest

import hfrecipes
from hfrecipes import UserError
from hfrecipes.api.request import resolve
from hfrecipes.api.sources import read_source
from hfrecipes.data.labels import stored_labels

NAMES = ["dog", "river", "morning"]
TEXTS = [f"{NAMES[at % 3]} and {NAMES[at % 2]} number {at}" for at in range(60)]
DONE = 24


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def labels_at(at, *, several=True):
    if at >= DONE:
        return None
    return sorted({NAMES[at % 3], NAMES[at % 2] if several else NAMES[at % 3]})


def write(name, rows):
    if name.endswith(".csv"):
        with Path(name).open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
    else:
        Path(name).write_text(json.dumps(rows) if name.endswith(".json") else "\n".join(map(json.dumps, rows)))
    return name


def studio(labels):
    return [{"result": [{"value": {"choices": labels}}]}] if labels else []


# A file's name, and a row's cells from its labels, which are None where it has yet to get them.
IN_DOUBT = {
    "joined": ("a.csv", lambda labels: {"labels": "; ".join(labels or ())}),
    "lists": ("a.jsonl", lambda labels: {"label": labels or []}),
    "marks": ("a.csv", lambda labels: {name: "x" * (name in (labels or ())) for name in NAMES}),
    "ones": ("a.csv", lambda labels: {name: int(name in labels) if labels else "" for name in NAMES}),
    "repeated": ("a.csv", lambda labels: dict(zip(("Labels", "labels"), [*(labels or ()), "", ""], strict=False))),
    "accept": ("a.jsonl", lambda labels: {"accept": labels or []}),
}
CLEAR = {
    "cats": ("a.jsonl", lambda labels: {"cats": labels and {name: int(name in labels) for name in NAMES}}),
    "positions": ("a.jsonl", lambda labels: {"label": labels and [int(name in labels) for name in NAMES]}),
    "studio": ("a.json", lambda labels: {"annotations": studio(labels)}),
}


def file_of(layout, *, several=True):
    name, cells = (IN_DOUBT | CLEAR)[layout]
    texts = [{"data": {"text": text}} if layout == "studio" else {"text": text} for text in TEXTS]
    return write(name, [text | cells(labels_at(at, several=several)) for at, text in enumerate(texts)])


def read(data, recipe="classify", **settings):
    return read_source(data, resolve(recipe, {key.replace("__", "."): value for key, value in settings.items()}))


def labels_of(source):
    """By text. An unlabelled row has None."""
    own = {row["text"]: stored_labels(row["label"]) for row in source.table}
    own |= {row["text"]: [row["label"]] for row in source.table if own[row["text"]] is None}
    return own | {row["text"]: None for row in source.unlabelled or ()}


def expected(*, several=True):
    return {text: labels_at(at, several=several) for at, text in enumerate(TEXTS)}


@pytest.mark.parametrize("layout", IN_DOUBT)
def test_blank_rows_at_the_end_are_refused_until_a_setting_says_what_they_are(layout):
    data = file_of(layout)
    with pytest.raises(UserError, match=r"line 2[56] and the 35 rows after it have nothing under[^$]*partly_labelled"):
        read(data)
    assert labels_of(read(data, data__partly_labelled=True)) == expected()
    assert labels_of(read(data, data__partly_labelled=False)) == {text: own or [] for text, own in expected().items()}


@pytest.mark.parametrize("layout", CLEAR)
def test_a_layout_that_marks_its_unlabelled_rows_needs_no_setting(layout):
    assert labels_of(read(file_of(layout), data__labels=NAMES)) == expected()


def test_scattered_blanks_mean_none_unless_they_are_most_rows_of_declared_labels():
    cells = [["dog; river", "dog", "None"][at % 3] if at % 4 == 0 else "" for at in range(60)]
    data = write("a.csv", [{"text": text, "label": cell} for text, cell in zip(TEXTS, cells, strict=True)])
    assert labels_of(read(data))[TEXTS[1]] == []
    with pytest.raises(UserError, match="45 of 60 rows have nothing under label"):
        read(data, data__labels=[*NAMES, "None"])
    found = labels_of(read(data, data__labels=NAMES, data__partly_labelled=True))
    assert [found[TEXTS[at]] for at in (0, 1, 4, 8)] == [["dog", "river"], None, ["dog"], []]


@pytest.mark.parametrize(
    ("recipe", "cells", "settings"),
    [
        ("tag", lambda word: {"label": [[0, len(word), "what"]] if word else []}, {}),
        ("extract", lambda word: {"fields": {"what": word} if word else {}}, {}),
        ("extract", lambda word: {"What": word, "shop": "north"}, {"objective__fields": "what"}),
        ("extract", lambda word: {"what": word}, {"objective__schema": "schema.json"}),
    ],
)
def test_texts_after_the_last_span_or_field_are_left_out_and_blanks_before_it_are_learned(recipe, cells, settings):
    Path("schema.json").write_text(json.dumps({"properties": {"what": {"type": "string"}}}))
    words = [text.split()[0] if at < DONE and at % 4 else "" for at, text in enumerate(TEXTS)]
    rows = [{"text": text} | cells(word) for text, word in zip(TEXTS, words, strict=True)]
    with pytest.raises(UserError, match="line 25 and the 35 rows after it"):
        read(data := write("a.jsonl", rows), recipe, **settings)
    table = read(data, recipe, data__partly_labelled=True, **settings).table
    assert (list(table.column("text")), table.dropped) == (TEXTS[:DONE], {"it has yet to be labelled": 36})
    assert len(read(data, recipe, data__partly_labelled=False, **settings).table.rows) == 60
    mixed = [row for pair in zip(rows[:30], rows[30:], strict=True) for row in pair]
    assert len(read(write("b.jsonl", mixed), recipe, **settings).table.rows) == 60


@pytest.fixture(scope="module")
def runs(tiny_model, tmp_path_factory):
    settings = {"model": tiny_model("bert"), "labels": NAMES, "objective": {"tune": False}, "disable_tqdm": True}

    def run(several):
        rows = [{"text": text, "label": labels} for text, labels in expected(several=several).items()]
        more = {"data.partly_labelled": True} if several else {}
        return hfrecipes.run("classify", rows, output=tmp_path_factory.mktemp("run") / "run", **settings, **more)

    return {several: run(several) for several in (True, False)}


def after_audit(run, data):
    """The sheet's labels, once its first row has got one, and that row's text."""
    run.audit(data, next=5, output="sheet.csv")
    rows = list(csv.DictReader(Path("sheet.csv").read_text("utf-8-sig").splitlines()))
    rows[0][next(name for name in rows[0] if name.lower() in ("label", "labels"))] = "dog"
    return labels_of(read(write("filled.csv", rows), data__labels=NAMES)), rows[0]["text"]


@pytest.mark.parametrize(
    ("layout", "several"),
    [*((layout, True) for layout in IN_DOUBT | CLEAR), *((layout, False) for layout in ("lists", *CLEAR))],
)
def test_a_sheet_from_audit_has_the_labels_of_the_file(runs, layout, several):
    found, first = after_audit(runs[several], file_of(layout, several=several))
    assert found == expected(several=several) | {first: ["dog"]}


def test_a_row_that_has_no_label_keeps_that_in_the_sheet(tiny_model):
    own = {text: labels if at % 5 else [] for at, (text, labels) in enumerate(expected().items()) if labels}
    data = write("a.csv", [{"text": text, "label": ", ".join(labels)} for text, labels in own.items()])
    more = write("more.csv", [{"text": text} for text in TEXTS[DONE:]])
    run = hfrecipes.run("classify", data, unlabelled=more, model=tiny_model("bert"), objective={"tune": False})
    found, first = after_audit(run, data)
    assert found == expected() | own | {first: ["dog"]}
