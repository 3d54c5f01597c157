"""Spans: how they are read, where they land, and how they are scored."""

import csv
import itertools
import json
import logging
import random

import numpy as np
import pytest
from seqeval.metrics import f1_score, precision_score
from seqeval.scheme import IOB2
from transformers import AutoModelForTokenClassification

import hfrecipes
from hfrecipes import UserError
from hfrecipes.api.plan import Planner
from hfrecipes.api.request import gather_request
from hfrecipes.data.table import read_table
from hfrecipes.generate.engine import Engine
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.recipe.catalog import find_recipe, load_recipe
from hfrecipes.tasks.tag.decoding import Word, best_spans
from hfrecipes.tasks.windows import overlapping_windows
from tests import tiny
from tests.tasks.helpers import plan_for

DATA = load_recipe(find_recipe("tag")).recipe.data
TEXT, TOKENS = "Ann Lee saw Rome", ["Ann", "Lee", "saw", "Rome"]
SPANS = [{"start": 0, "end": 7, "label": "who"}, {"start": 12, "end": 16, "label": "where"}]


def read(source):
    return [(row["text"], json.loads(row["spans"])) for row in read_table(source, DATA).rows]


@pytest.mark.parametrize(
    "row",
    [
        {"text": TEXT, "spans": SPANS},
        {"text": TEXT, "entities": [[12, 16, "where"], [0, 8, "who"]]},
        {"text": TEXT, "label": str(SPANS)},
        {"text": TEXT, "spans": {"start": [0, 12], "end": [7, 16], "label": ["who", "where"]}},
        {"text": TEXT, "annotations": {"entities": [[0, 7, "who"], [12, 16, "where"]]}},
        {"tokens": TOKENS, "ner_tags": ["B-who", "I-who", "O", "B-where"]},
        {"tokens": TOKENS, "tags": ["I-who", "I-who", "O", "I-where"]},
        {"tokens": TOKENS, "tags": ["B-who", "E-who", "O", "S-where"]},
        {"words": TEXT, "labels": "B_who L_who O U_where"},
        {"text": "other", "tokens": str(TOKENS), "labels": ["who", "who", "O", "where"]},
    ],
)
def test_each_layout_gives_the_same_spans(row):
    assert read([row]) == [(TEXT, SPANS)]


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_a_cell_keeps_its_own_line_breaks_and_spaces(end, tmp_path):
    text = f" Hi,{end}Ann "
    spans = [{"start": text.index("Ann"), "end": len(text) - 1, "label": "who"}]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["text", "spans"], [text, json.dumps(spans)]])
    assert read(tmp_path / "a.csv") == [(text, spans)]


@pytest.mark.parametrize("name", ["a.conll", "a.txt", "a.tsv"])
def test_conll_with_its_comments_and_further_columns(name, tmp_path):
    lines = ["-DOCSTART- -X- O", "", "# id = 1", "Ann NNP B-who", "Lee NNP I-who", "saw V O", "Rome NNP B-where", "\t"]
    lines += ["#\tO", "北\tB-where", "京\tI-where"]
    (tmp_path / name).write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert read(tmp_path / name) == [(TEXT, SPANS), ("# 北京", [{"start": 2, "end": 4, "label": "where"}])]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "😀 Ann x", "spans": [{"start": 3, "end": 6, "label": "who", "text": "Ann"}]}, "UTF-16"),
        ({"text": "Ann", "spans": [[0, 4, "who"]]}, "outside the text"),
        ({"text": "Ann", "spans": "Ann"}, "a span is not like"),
        ({"tokens": ["Ann"], "tags": [1]}, "tags are numbers"),
        ({"tokens": ["Ann", "Lee"], "tags": ["O"]}, "as many tags"),
    ],
)
def test_a_wrong_row_is_named(row, message):
    with pytest.raises(UserError, match=message):
        read([row])


class Oracle(Engine):
    """Answers each window with the labels that it is trained on, and with a wrong tag where it has none."""

    def __init__(self, examples, spec):
        self.spec, self.labels = spec, {tuple(each.input_ids): each.labels for each in examples}

    def class_logits(self, batch):
        logits = batch["input_ids"].new_zeros(*batch["input_ids"].shape, self.spec.config.num_labels).float()
        for row, ids, real in zip(logits, batch["input_ids"], batch["attention_mask"].bool(), strict=True):
            for at, label in enumerate(self.labels.get(tuple(ids[real].tolist()), ())):
                row[at, 1 if label == -100 else label] = 9
        return logits


@pytest.mark.parametrize("family", ["roberta", "bert"])
def test_offsets_are_exact_in_the_users_own_string_through_many_windows(family, tiny_model):
    rng, rows = random.Random(0), []
    words = [
        "Zoë",
        "Zoe\u0301",
        "北",
        "京",
        "👩‍👩‍👧",
        "🇵🇹",
        "[SEP]",
        "</s>",
        "O'Neil",
        "İz",
        "7",
        *["the", "dog", "ran"] * 25,
    ]
    for _ in range(12):
        text, spans = rng.choice(["", "  ", "\r\n"]), []
        for _ in range(rng.randint(1, 40)):
            part = " ".join(rng.choices(words, k=rng.randint(1, 3)))
            if rng.random() < 0.4:
                spans.append({"start": len(text), "end": len(text + part), "label": rng.choice("ab"), "text": part})
            text += part + rng.choice([" ", "  ", ", ", "\r\n", "\u00a0", "\t"])
        rows.append({"text": text, "spans": spans})
    task = plan_for("tag", rows, **{"model.name": tiny_model(family), "objective.max_length": 24}).task
    for row in rows:
        examples = task.encode(row, scoring=True).examples
        ((found,),) = task.predict(Oracle(examples, task.spec), [row], GenerationOptions())
        assert json.loads(found.output) == row["spans"]
    assert len(examples) > 1


@pytest.mark.parametrize(("tokens", "size"), list(itertools.product([0, 1, 7, 8, 9, 50], [2, 3, 8])))
def test_each_token_belongs_to_one_window(tokens, size):
    found = overlapping_windows(tokens, size)
    assert [at for each in found for at in each.own] == list(range(tokens))
    assert all(set(each.own) <= set(each.read) and len(each.read) <= size for each in found)


@pytest.mark.parametrize("seed", range(20))
def test_decoding_gives_the_best_of_all_valid_sequences(seed):
    tags, scores = ["O", "B-a", "I-a", "B-b", "I-b"], np.random.default_rng(seed).normal(size=(4, 5))

    def is_valid(path):
        return all(
            not tags[now].startswith("I") or tags[now][2:] == tags[before][2:]
            for before, now in itertools.pairwise([0, *path])
        )

    best = max(filter(is_valid, itertools.product(range(5), repeat=4)), key=lambda path: scores[range(4), path].sum())
    found = ["O"] * 4
    spans, logprob = best_spans([Word(at, at + 1, at) for at in range(4)], scores, tags)
    assert logprob == pytest.approx(scores[range(4), best].sum())
    for start, end, label, _ in spans:
        found[start:end] = [f"B-{label}"] + [f"I-{label}"] * (end - start - 1)
    assert found == [tags[at] for at in best]


def test_overlapping_spans_and_those_that_cut_a_token_are_counted_and_named(tiny_model, caplog):
    odd = {"text": "the dog ran", "spans": [[0, 7, "a"], [4, 7, "b"], [9, 11, "b"]]}
    rows = [odd] + [{"text": "the dog", "spans": [[0, 3, "a"]]}] * 60
    with caplog.at_level(logging.WARNING, "hfrecipes"):
        plan_for("tag", rows, **{"model.name": tiny_model("bert")})
    assert "spans overlap, and only the longest is learned. First: " in caplog.text
    assert [each in caplog.text for each in ("In 1 of the 61", '"dog" (b)', '"an" (b)')] == [True] * 3


def test_labels_that_differ_in_case_take_the_first_spelling():
    tagged = [{"tokens": TOKENS, "tags": ["B-who", "I-Who", "O", "B-where"]}]
    offsets = [{"text": TEXT, "spans": SPANS}, {"text": TEXT + ".", "spans": [[0, 7, "WHO"], [12, 16, "Where"]]}]
    assert [spans for rows in (tagged, offsets) for _, spans in read(rows)] == [SPANS] * 3


def test_the_scores_are_seqevals_strict_ones(tiny_model, tmp_path):
    rows = []
    for row in tiny.sample_rows("diary.jsonl")[:24]:
        tokens, tags, at = row["text"].split(" "), [], 0
        for token in tokens:
            own = next((each for each in row["spans"] if each["start"] <= at < each["end"]), None)
            tags.append(f"{'B' if own['start'] == at else 'I'}-{own['label']}" if own else "O")
            at += len(token) + 1
        rows.append({"tokens": tokens, "tags": tags})
    capitals = [row | {"tags": list(map(str.upper, row["tags"]))} for row in rows]
    settings = {"max_steps": 50, "learning_rate": 1e-2, "eval_steps": 25, "disable_tqdm": True, "eval_data": capitals}
    run = hfrecipes.run("tag", rows, model=tiny_model("roberta"), output=tmp_path / "run", **settings)
    said = []
    for row, found in zip(rows, run.generate(rows), strict=True):
        starts = list(itertools.accumulate([0, *(len(token) + 1 for token in row["tokens"])]))
        said.append(["O"] * len(row["tokens"]))
        for span in json.loads(found.output):
            first, last = starts.index(span["start"]), starts.index(span["end"] + 1)
            said[-1][first:last] = [f"B-{span['label']}"] + [f"I-{span['label']}"] * (last - first - 1)
    true, tuned = [row["tags"] for row in rows], run.metrics["tuned"]
    assert 0.1 < tuned["f1"] == pytest.approx(f1_score(true, said, mode="strict", scheme=IOB2))
    assert tuned["precision"] == pytest.approx(precision_score(true, said, mode="strict", scheme=IOB2))
    assert run.metrics["base"]["dictionary_f1"] > 0.1
    assert [each.output for each in run.generate(["", " "])] == ["[]", "[]"]


@pytest.mark.parametrize("lora", [False, True])
def test_a_new_head_starts_at_each_tags_share(lora, tiny_model, tmp_path):
    rows = [{"text": f"{TEXT} {at} and so on", "spans": SPANS} for at in range(10, 50)]
    settings = {"max_steps": 1, "learning_rate": 1e-9, "bf16": False, "disable_tqdm": True}
    run = hfrecipes.run(
        "tag", rows, eval_data=rows[:2], model=tiny_model("bert"), lora=lora, output=tmp_path, **settings
    )
    model = AutoModelForTokenClassification.from_pretrained(run.path / "model")
    shares = dict(zip(model.config.id2label.values(), model.classifier.bias.softmax(0).tolist(), strict=True))
    assert shares == pytest.approx(
        {"O": 5 / 8, "B-who": 1 / 8, "I-who": 1 / 8, "B-where": 1 / 8, "I-where": 0}, abs=0.01
    )


def test_a_test_file_costs_no_training_row(tiny_model):
    rows = tiny.sample_rows("diary.jsonl")
    request = gather_request("tag", {}, model=tiny_model("bert"), data=rows[:100], test_data=rows[100:])
    assert len(Planner(request).plan().rows.train.rows) == 100
