"""A classifier from label names, unlabelled rows and the labels that `audit` asks for."""

import csv
import json
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import openpyxl
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file
from scipy.stats import binomtest

import hfrecipes
from hfrecipes import UserError
from hfrecipes.api import finetune
from hfrecipes.api.plan import Planner
from hfrecipes.api.request import RunRequest, open_recipe
from hfrecipes.evaluate.logits import as_others_choose
from hfrecipes.evaluate.scores import score
from hfrecipes.metrics.classification import calibrate, wilson_interval
from hfrecipes.report.summary import findings
from hfrecipes.stages import probe
from hfrecipes.stages.graph import Graph
from hfrecipes.tasks import vectors
from hfrecipes.tasks.classify import defaults
from hfrecipes.tasks.label_texts import as_words
from hfrecipes.tasks.vectors import TextVectors

# To a random model, texts are alike where they share words. So each label is named by one of its own.
TOPICS = {"dog": ["dog", "cat"], "river": ["river", "sea"], "morning": ["morning", "night"]}
LABELS = ",".join(TOPICS)
QUIET = {"disable_tqdm": True}


def topic_rows(count, seed, topics=TOPICS):
    rng, rows = random.Random(seed), {}
    while len(rows) < count:
        label = list(topics)[len(rows) % len(topics)]
        words = rng.choices(topics[label], k=7) + rng.choices(["the", "a", "and", "with", "of", "to"], k=3)
        text = " ".join(rng.sample(words, len(words)))
        rows[text] = {"id": f"T{len(rows)}", "text": text, "label": label}
    return list(rows.values())


POOL, TEST = topic_rows(240, 0), topic_rows(60, 1)
TRUTH = {row["id"]: row["label"] for row in POOL}


def write_csv(path, rows):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def labelled(count, rows=POOL):
    return [row if at < count else row | {"label": ""} for at, row in enumerate(rows)]


def plain_accuracy(run, rows=TEST):
    answers = tf.pipeline("text-classification", model=str(run.path / "model"))([row["text"] for row in rows])
    return np.mean([answer["label"] == row["label"] for answer, row in zip(answers, rows, strict=True)])


def kept(run):
    return [stage["name"] for stage in run.metrics["stages"] if stage["kept"]]


@pytest.fixture(scope="module")
def recipe(tiny_model, tmp_path_factory):
    source, path = open_recipe("classify").source, tmp_path_factory.mktemp("recipe") / "mine.py"
    source = source.replace("intfloat/e5-small-v2", tiny_model("bert", initializer_range=0.02))
    path.write_text(source.replace("distilbert/distilbert-base-uncased", "no/such-model"))
    return path


@pytest.fixture(scope="module")
def from_names(recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("names")
    data = write_csv(folder / "pool.csv", [{"id": row["id"], "text": row["text"]} for row in POOL])
    return hfrecipes.run(recipe, data, labels=LABELS, output=folder / "run", **QUIET)


def test_names_alone_give_a_plain_classifier_whose_accuracy_is_said_to_be_unknown(from_names, cli):
    assert plain_accuracy(from_names) > 0.8
    metrics = from_names.metrics
    assert (metrics["verdict"]["result"], metrics["tuned"], metrics["data"]["unlabelled_rows"]) == ("unclear", {}, 240)
    assert kept(from_names) == ["names", "unlabelled"]
    for page in ("report.html", "model/README.md"):
        assert "accuracy is unknown" in (from_names.path / page).read_text()
    assert "labelled rows" in cli("generate", from_names.path, "a dog", "--precision", "0.9").err
    assert "Give other rows" in cli("eval", from_names.path).err
    assert cli("runs", from_names.path.parent).code == 0
    assert from_names.evaluate(TEST)["accuracy"] == plain_accuracy(from_names)


def test_an_export_with_no_row_to_score_is_compared_with_the_model(from_names, tmp_path):
    run = hfrecipes.load(shutil.copytree(from_names.path, tmp_path / "run"))
    assert run.export("onnx").metrics == {"agreement": 1.0}


def test_eval_repeats_a_cross_validated_score_and_scores_no_other_model_on_learned_rows(recipe, from_names, cli):
    rows = [row | {"label": POOL[at + 1]["label"]} if at % 5 == 0 else row for at, row in enumerate(POOL[:45])]
    run = hfrecipes.run(recipe, rows, **QUIET)
    assert run.evaluate()["accuracy"] == run.metrics["estimate"]["value"] < run.evaluate(rows)["accuracy"]
    assert "of the training data, by cross-validation" in " ".join(cli("eval", run.path).out.split())
    for more in (["--model", from_names.path / "model"], ["data.eval_limit=5"], ["--output", "rows.csv"]):
        assert "Give other rows" in cli("eval", run.path, *more).err


def fill_in(path, rows=None, truth=TRUTH):
    """As a user would: label the first rows, sort by another column, and save."""
    book = openpyxl.load_workbook(path)
    sheet = book.active
    header, *cells = [list(row) for row in sheet.values]
    records = [dict(zip(header, row, strict=True)) for row in cells]
    for record in records[:rows]:
        if record["label_next"]:
            record["label"] = truth[record["id"]]
    for number, record in enumerate(sorted(records, key=lambda record: record["text"]), 2):
        for column, value in enumerate(record.values(), 1):
            sheet.cell(number, column).value = value
    book.save(path)
    return header, records


def test_the_loop_works_on_a_workbook_that_is_sorted_and_saved_again(from_names, recipe, cli):
    assert "Fill in the labels of the first 50" in cli("audit", from_names.path, "--output", "one.xlsx").out
    [choices] = openpyxl.load_workbook("one.xlsx").active.data_validations.dataValidation
    assert str(choices.sqref).startswith("C2")
    header, first = fill_in("one.xlsx")
    assert header[:4] == ["id", "text", "label", "label_next"]
    assert sorted((row["id"], row["text"]) for row in first) == sorted((row["id"], row["text"]) for row in POOL)
    assert [row["label_next"] for row in first[:51]] == [*range(1, 51), None]
    assert all(row["label"] is None and row["suggested"] and 0 < row["confidence"] <= 1 for row in first[50:])

    assert cli("run", recipe, "--data", "one.xlsx", "--labels", LABELS, "--output", "one").code == 0
    data = hfrecipes.load("one").metrics["data"]
    assert (data["train_rows"], data["eval_rows"], data["unlabelled_rows"], data["dropped"]) == (50, 10, 190, {})
    scored = {json.loads(line)["text"] for line in Path("one/held_out.jsonl").read_text().splitlines()}
    assert scored == {row["text"] for row in first if row["label_reason"] == "random"}

    cli("audit", "one", "--output", "two.xlsx", "--next", "20")
    again, second = fill_in("two.xlsx", 12)
    assert again == header
    assert not {row["id"] for row in second[:20]} & {row["id"] for row in first[:50]}
    result = cli("run", recipe, "--data", "two.xlsx", "--labels", LABELS, "--output", "two")
    assert "The last 12 labels" in result.out and "On new rows, expect" in result.out
    # The rows that the user did not reach are as if never asked for.
    rows = {row.columns["id"]: row for row in hfrecipes.load("two").audit(next=0)}
    assert {rows[row["id"]].label_reason for row in second[12:20]} == {""}


def test_guessed_labels_never_score_the_model(recipe, tmp_path):
    """The labels are drawn at random, while the texts fall into three clean groups that the guesses follow."""
    rng = random.Random(0)
    rows = [row | {"label": rng.choice("xyz")} for row in POOL]
    run = hfrecipes.run(recipe, labelled(90, rows), output=tmp_path / "run", **QUIET)
    low, high = run.metrics["estimate"]["interval"]
    assert low < 1 / 3 < high and run.metrics["estimate"]["rows"] == 90
    assert run.metrics["verdict"]["result"] == "unclear"


def test_names_that_mislead_are_dropped(recipe, tmp_path):
    other = {"dog": "river", "river": "morning", "morning": "dog"}
    rows, test = ([row | {"label": other[row["label"]]} for row in each] for each in (POOL[:18], TEST))
    run = hfrecipes.run(recipe, rows, output=tmp_path / "run", **QUIET)
    assert kept(run) == ["labels"]
    assert plain_accuracy(run, test) > 0.9


def test_a_name_outweighs_a_few_stray_rows():
    config = tf.BertConfig(num_labels=2)
    vectors = np.array([[1, 0], [0, 1], [1, 0.1], [0.1, 1], [0.1, 1], [1, 0.1]], np.float32)
    rows = [SimpleNamespace(label=label) for label in (1, 0, 1, 0)]
    names = [SimpleNamespace(label=label) for label in (1, 0)]
    heads = probe.Heads(rows, 4, names, TextVectors(vectors, [[at] for at in range(6)]), config)
    assert heads.with_names(np.arange(4))(vectors[4:]).argmax(1).tolist() == [1, 0]
    assert heads.from_labels(np.arange(4), False)(vectors[4:]).argmax(1).tolist() == [0, 1]


def test_a_label_with_only_a_name_is_given_where_the_other_names_tell_of_their_texts():
    rng, config = np.random.default_rng(0), tf.BertConfig(num_labels=6)
    centres, labels = rng.normal(size=(6, 32)), np.repeat(np.arange(6), 40)
    texts = centres[labels] + rng.normal(size=(240, 32))
    examples = [SimpleNamespace(label=label) for label in (*labels[:200], *range(6))]

    def answers(names):
        """Names are alike in being no sentences."""
        read = TextVectors(np.r_[texts[:200], 2 * names + 3].astype(np.float32), [[at] for at in range(206)])
        heads = probe.Heads(examples[:200], 200, examples[200:], read, config)
        return heads.with_names(np.arange(200))(texts).argmax(1)

    assert np.mean(answers(centres)[200:] == 5) > 0.8
    for names in (centres, rng.normal(size=(6, 32))):
        assert np.mean(answers(names)[:200] == labels[:200]) > 0.98


def test_with_no_label_guesses_that_stray_from_the_names_are_dropped(recipe, tmp_path, monkeypatch):
    spread = Graph.spread
    monkeypatch.setattr(Graph, "spread", lambda *given, **more: np.roll(spread(*given, **more), 1, axis=1))
    run = hfrecipes.run(recipe, labelled(0), labels=LABELS, output=tmp_path / "run", **QUIET)
    assert kept(run) == ["names"]
    assert plain_accuracy(run) > 0.7


def test_a_description_teaches_a_label_that_is_a_code_and_has_no_row(recipe, tmp_path):
    codes = dict(zip(TOPICS, ["K1", "K2", "K3"], strict=True))
    rows, test = ([row | {"label": codes[row["label"]]} for row in each] for each in (POOL[:12], TEST))
    labels = {"K1": "", "K2": "", "K3": "the night and a morning of night to morning"}
    run = hfrecipes.run(recipe, [row for row in rows if row["label"] != "K3"], labels=labels, output=tmp_path / "r")
    assert plain_accuracy(run, [row for row in test if row["label"] == "K3"]) > 0.8
    assert "night" not in "".join(path.read_text() for path in (run.path / "model").glob("[cR]*"))


def test_the_rows_of_a_missing_label_are_shown_as_a_group(recipe, tmp_path):
    data = write_csv(tmp_path / "pool.csv", labelled(0))
    run = hfrecipes.run(recipe, data, labels="dog,river", output=tmp_path / "run", **QUIET)
    run.audit(output=tmp_path / "next.xlsx")
    fill_in(tmp_path / "next.xlsx", truth={key: None if label == "morning" else label for key, label in TRUTH.items()})
    rows = run.audit(tmp_path / "next.xlsx")
    assert {TRUTH[row.columns["id"]] for row in rows if row.label_group == 1} == {"morning"}
    skipped = [row for row in rows if row.label_reason == "skipped"]
    assert skipped and not any(row.label_next for row in skipped)


def test_several_labels_get_names_and_chosen_rows(recipe, tmp_path):
    pairs = zip(topic_rows(120, 2), topic_rows(121, 3)[1:], strict=True)
    both = [
        {"id": f"B{a['id']}", "text": f"{a['text']} {b['text']}", "label": f"{a['label']}, {b['label']}"}
        for a, b in pairs
    ]
    rows = both + POOL[:120]
    data = write_csv(tmp_path / "pool.csv", labelled(0, rows))
    hfrecipes.run(recipe, data, labels=LABELS, output=tmp_path / "0", **QUIET).audit(output=tmp_path / "next.xlsx")
    fill_in(tmp_path / "next.xlsx", truth={row["id"]: row["label"] for row in rows})
    run = hfrecipes.run(recipe, tmp_path / "next.xlsx", labels=LABELS, output=tmp_path / "1", **QUIET)
    assert (run.metrics["data"]["train_rows"], run.metrics["estimate"]["metric"]) == (50, "micro_f1")
    assert run.evaluate(rows)["micro_f1"] > 0.85
    assert sum(bool(row.label_next) for row in run.audit(next=10)) == 10


def test_a_second_file_of_unlabelled_rows_joins_the_sheet_once(recipe, tmp_path):
    (tmp_path / "more").mkdir()
    data = write_csv(tmp_path / "rows.csv", [{"message": row["text"], "label": row["label"]} for row in POOL[:12]])
    more = write_csv(tmp_path / "more" / "rows.csv", [{"text": row["text"], "id": row["id"]} for row in POOL[12:]])
    run = hfrecipes.run(recipe, data, unlabelled=more, output=tmp_path / "run", **QUIET)
    assert run.metrics["data"]["unlabelled_rows"] == 228
    rows = run.audit(output=tmp_path / "next.csv")
    assert sorted(row.columns["message"] for row in rows) == sorted(row["text"] for row in POOL)
    assert {row.label_reason for row in rows if row.label} == {"given"}
    assert len(run.audit(tmp_path / "next.csv")) == len(POOL)


def reordered(count):
    """Every text has the same words but for their order, of which a random encoder's mean knows nothing."""
    rng, words = random.Random(0), ["the", "a", "and", "with", "of", "to", "in", "sea", "cat"]
    rows = []
    for at in range(count):
        rest, pair = rng.sample(words, len(words)), ("dog river", "river dog")[at % 2]
        rest.insert(rng.randrange(len(rest)), pair)
        rows.append({"text": " ".join(rest), "label": "ab"[at % 2]})
    return rows


@pytest.mark.parametrize(
    ("rows", "settings", "tunes"),
    [
        (POOL[:75], {}, False),
        (POOL[:75], {"objective.tune": True}, True),
        (POOL[:120], {}, True),
        (reordered(50), {}, True),
        ([row | {"label": "abc"[at // 3 % 3]} for at, row in enumerate(POOL[:75])], {}, True),
    ],
    ids=["subjects", "asked", "more rows a label", "word order", "arbitrary labels"],
)
def test_few_rows_a_label_are_not_tuned_on_if_the_frozen_encoder_tells_them_apart(
    rows, settings, tunes, recipe, monkeypatch
):
    monkeypatch.setattr(defaults, "FEWEST_TO_HOLD_OUT", 20)
    wrong = [row | {"label": rows[0]["label"]} for row in TEST]
    for test_data in (None, wrong):
        plan = Planner(RunRequest(open_recipe(recipe), settings, rows, None, test_data)).plan()
        assert plan.recipe.objective.tune == tunes
    assert tunes or len(plan.train) == len(rows)


def test_a_run_that_only_fits_a_head_is_not_said_to_be_like_one(recipe, tmp_path):
    metrics = hfrecipes.run(recipe, POOL[:60], output=tmp_path / "run", **QUIET).metrics
    for rival in metrics["verdict"]["rivals"]:
        rival["result"] = "unclear" if rival["against"] == "frozen" else "better"
    assert "fitted head" not in " ".join(findings(metrics))
    metrics["train"]["steps"] = 1
    assert "fitted head" in " ".join(findings(metrics))


def test_a_frozen_encoder_fails_its_trial_where_words_do_better(recipe, monkeypatch):
    monkeypatch.setattr(defaults, "MISTAKES_AMONG_FEW", 10)
    assert Planner(RunRequest(open_recipe(recipe), {}, reordered(50))).plan().recipe.objective.tune


def test_tuning_that_does_harm_is_not_what_ships(recipe, tmp_path):
    run = hfrecipes.run(recipe, POOL[:150], output=tmp_path / "run", learning_rate=3, max_steps=4, bf16=False, **QUIET)
    tuning = run.metrics["stages"][-1]
    assert (tuning["name"], tuning["kept"]) == ("tuning", False)
    assert tuning["score"] < 0.7 < 0.9 < run.metrics["tuned"]["accuracy"] == run.evaluate()["accuracy"]
    assert plain_accuracy(run) > 0.9


@pytest.mark.parametrize(
    ("dies_in", "settings"),
    [
        ("tasks.vectors._save", {}),
        ("stages.probe.Graph", {}),
        ("stages.pipeline.export", {}),
        ("api.finetune.write_card", {}),
        ("stages.pipeline.model_logits", {"max_steps": 2, "bf16": False}),
    ],
)
def test_a_run_that_is_stopped_in_any_stage_resumes_to_the_same_weights(
    recipe, tmp_path, monkeypatch, dies_in, settings
):
    data = write_csv(tmp_path / "rows.csv", labelled(40, topic_rows(90, dies_in)))

    def die(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(f"hfrecipes.{dies_in}", die)
        hfrecipes.run(recipe, data, labels=LABELS, output=tmp_path / "stopped", **settings, **QUIET)
    runs = [hfrecipes.run(recipe, output=tmp_path / "stopped", resume=True)]
    runs.append(hfrecipes.run(recipe, data, labels=LABELS, output=tmp_path / "whole", **settings, **QUIET))
    resumed, whole = (load_file(run.path / "model" / "model.safetensors") for run in runs)
    assert all(torch.equal(resumed[name], whole[name]) for name in whole)
    assert runs[0].metrics["tuned"] == runs[1].metrics["tuned"]


def test_a_later_run_reads_only_the_new_texts(from_names, recipe, tmp_path, monkeypatch):
    read, save = [], vectors._save
    monkeypatch.setattr(vectors, "_save", lambda cache, keys, new: (read.extend(keys), save(cache, keys, new)))
    hfrecipes.run(recipe, labelled(0, POOL + topic_rows(7, "new")), labels=LABELS, output=tmp_path / "run", **QUIET)
    assert len(read) == 7


def test_codes_with_no_label_still_give_rows_to_label(recipe, tmp_path, caplog):
    data = write_csv(tmp_path / "pool.csv", labelled(0))
    run = hfrecipes.run(recipe, data, labels="K1,K2,K3", output=tmp_path / "run", **QUIET)
    assert "names are no words" in caplog.text
    assert {TRUTH[row.columns["id"]] for row in run.audit(next=6)[:6]} == set(TOPICS)


def test_numbers_can_do_without_tuning_too(recipe, tmp_path):
    rows = [row | {"label": list(TOPICS).index(row["label"]) + 0.5} for row in POOL[:60]]
    estimate = hfrecipes.run(recipe, rows, output=tmp_path / "run", objective={"tune": False}).metrics["estimate"]
    assert estimate["interval"][0] < estimate["value"] < estimate["interval"][1] < np.var([0, 1, 2]) / 4


def test_the_estimate_allows_for_the_tenth_of_the_labels_that_a_fold_lacks(recipe, tmp_path):
    rows = [row | {"label": "other"} if at % 5 == 0 else row for at, row in enumerate(POOL[:60])]
    run = hfrecipes.run(recipe, rows, output=tmp_path / "run", objective={"tune": False}, **QUIET)
    estimate, units = run.metrics["estimate"], run.metrics["verdict"]["units"] / 2
    low, high = wilson_interval(estimate["value"] * units, units)
    assert estimate["interval"] == pytest.approx([low, 1 - 0.9 * (1 - high)])


def test_the_base_scores_the_same_by_its_vectors_as_by_a_pass(recipe, tmp_path, monkeypatch):
    def base_of(name):
        return hfrecipes.run(recipe, POOL[:30], output=tmp_path / name, objective={"tune": False}).metrics["base"]

    by_vectors = base_of("vectors")
    monkeypatch.setattr(finetune, "score_by_vectors", lambda model, rows: score(model, rows, "", samples=True))
    assert by_vectors == pytest.approx(base_of("pass"), abs=1e-5)


def test_a_sweep_passes_the_labels_on(from_names, recipe, cli, monkeypatch):
    monkeypatch.setattr("hfrecipes.api.sweep._run", lambda words: cli("run", *words).code)
    result = cli("sweep", recipe, "--data", from_names.path.parent / "pool.csv", "--labels", LABELS, "seed=1,2")
    assert (result.code, result.out.count("done")) == (0, 2)


def test_check_rehearses_a_run_with_no_label(from_names, recipe, cli):
    result = cli("check", recipe, "--data", from_names.path.parent / "pool.csv", "--labels", LABELS)
    assert "Unlabelled: 240" in result.out and "should take about" in result.out


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "--labels"),
        ({"labels": LABELS, "max_steps": 3}, "no row of .* has a label to tune on"),
        ({"labels": LABELS, "objective.tune": False, "learning_rate": 1e-4}, "learning_rate has no effect"),
    ],
)
def test_what_cannot_work_without_labels_is_refused(recipe, tmp_path, given, message):
    with pytest.raises(UserError, match=f"(?i){message}"):
        hfrecipes.run(recipe, labelled(0), output=tmp_path / "run", **given)


@pytest.mark.parametrize(
    ("name", "words"),
    [("card_arrival", "card arrival"), ("TopUp", "Top Up"), ("退款", "退款"), ("LABEL_3", ""), ("7", ""), ("yes", "")],
)
def test_names_as_words(name, words):
    assert as_words(name) == words


def test_spreading_reaches_the_closed_form():
    rng = np.random.default_rng(0)
    graph, seeds = Graph(rng.normal(size=(40, 5)).astype(np.float32)), rng.random((40, 3), np.float32)
    exact = 0.2 * np.linalg.solve(np.eye(40) - 0.8 * graph.links.toarray(), seeds)
    assert graph.spread(seeds, share=0.8, steps=80) == pytest.approx(exact, abs=1e-4)


def test_no_row_is_scored_by_a_choice_that_it_made():
    """Of many candidates that guess, the best looks good on the rows that picked it, and on no others."""
    parts, crossed, best = [np.arange(100) % 10 == at for at in range(10)], [], []
    for right in np.random.default_rng(0).random((30, 200, 100)) < 0.5:
        crossed.append(as_others_choose(list(right), lambda among, own=right: own[:, among].sum(1).argmax(), parts))
        best.append(right.mean(1).max())
    assert np.mean(crossed) == pytest.approx(0.5, abs=0.04) and np.mean(best) > 0.6


def test_the_interval_is_scipys():
    expected = binomtest(27, 31).proportion_ci(method="wilson")
    assert wilson_interval(27, 31) == pytest.approx(tuple(expected), abs=1e-3)


@pytest.mark.parametrize("rows", [30, 80, 300])
def test_a_precision_is_delivered_or_refused(rows):
    rng, short = np.random.default_rng(rows), 0

    def sample(count):
        logits = 5 * rng.normal(size=(count, 8))
        return logits, (logits + rng.gumbel(size=logits.shape)).argmax(1)

    logits, labels = sample(5000)
    for _ in range(40):
        fitted = calibrate(*sample(rows))
        sure = torch.tensor(logits / fitted.temperature).softmax(1).amax(1).numpy() >= fitted.least_confidence(0.95)
        short += sure.any() and np.mean(logits.argmax(1)[sure] == labels[sure]) < 0.93
    assert short <= 3
