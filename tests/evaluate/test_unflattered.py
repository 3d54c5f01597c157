"""No reported figure comes from rows that chose anything, or that training has too."""

import json
import random

import numpy as np
import pytest
import transformers as tf
from sklearn.metrics import f1_score

import hfrecipes
from hfrecipes.api.plan import Planner
from hfrecipes.api.request import RunRequest, open_recipe
from hfrecipes.evaluate.bootstrap import ExampleScores, pick_best
from hfrecipes.metrics.classification import calibrate, calibration_error, choose_thresholds
from hfrecipes.metrics.folds import folds
from hfrecipes.report.summary import findings, is_fit_to_ship
from hfrecipes.runs.folder import RunFolder
from tests import tiny

TICKETS = tiny.sample_rows("tickets.jsonl")
QUICK = {"disable_tqdm": True, "bf16": False, "learning_rate": 1e-2}


@pytest.fixture
def plan(tiny_model):
    def make(data=TICKETS[:200], eval_data=None, test_data=None, **settings):
        file, settings = open_recipe("classify"), {"model.name": tiny_model("bert"), **settings}
        return Planner(RunRequest(file, settings, data, eval_data, test_data)).plan()

    return make


def texts(examples):
    return set(examples.table.rows["text"])


def logits_of(run, rows):
    tokenizer = tf.AutoTokenizer.from_pretrained(run.path / "model")
    model = tf.AutoModelForSequenceClassification.from_pretrained(run.path / "model")
    inputs = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
    return model(**inputs).logits.detach(), model.config


def held_out_folds(run):
    rows = RunFolder(run.path).read_lines("held_out.jsonl")
    groups = list(dict.fromkeys(row["_group"] for row in rows))
    return rows, list(folds([groups.index(row["_group"]) for row in rows]))


@pytest.mark.parametrize(("given", "train_rows"), [({}, 180), ({"eval_data": TICKETS[200:240]}, 200)])
def test_a_small_file_keeps_its_training_rows_and_its_last_checkpoint(plan, given, train_rows):
    found = plan(**given)
    assert (len(found.train), found.training["load_best_model_at_end"]) == (train_rows, False)


@pytest.mark.parametrize("given", [{}, {"eval_data": TICKETS[200:240]}, {"test_data": TICKETS[200:240]}])
@pytest.mark.parametrize("asked", [{"load_best_model_at_end": True}, {"early_stopping_patience": 1}, {}])
def test_other_rows_pick_the_checkpoint_where_asked_or_where_the_file_is_large(plan, monkeypatch, given, asked):
    if not asked:
        monkeypatch.setattr("hfrecipes.api.division.ROWS_TO_SPARE", 100)
    found = plan(**given, **asked)
    train, validation, scored = map(texts, (found.train, found.splits.validation, found.scored))
    assert found.training["load_best_model_at_end"]
    assert len(train | validation | scored) == len(train) + len(validation) + len(scored) == 200 + 40 * len(given)
    assert found.data_counts()["dropped"] == {"held out to pick the checkpoint": len(validation)}
    assert scored == texts(plan(**given).scored)


@pytest.mark.parametrize(("rows", "picks"), [(100, True), (5, False)])
def test_a_recipe_that_names_its_metric_picks_on_all_but_the_smallest_file(tiny_model, rows, picks):
    file, settings = open_recipe("next_sentence"), {"model.name": tiny_model("bert"), "data.limit": rows}
    found = Planner(RunRequest(file, settings)).plan()
    assert found.training["load_best_model_at_end"] == (found.splits.validation is not found.scored) == picks


def test_test_rows_that_validation_has_are_not_scored(plan):
    found = plan(eval_data=TICKETS[200:240], test_data=TICKETS[230:260])
    assert texts(found.scored) == {row["text"] for row in TICKETS[240:260]}


def test_random_labels_on_copies_score_about_chance(tiny_model, tmp_path):
    rng, forms = random.Random(0), ("{}", "Re: {}", "{}\nBest wishes,\nOle", "Any news?\n> {}")
    labelled = [(row["text"], rng.choice("abcd")) for row in TICKETS[:80]]
    rows = [{"text": form.format(text), "label": label} for text, label in labelled for form in forms]
    run = hfrecipes.run(
        "classify", rows, model=tiny_model("bert"), output=tmp_path / "run", **QUICK, **{"data.eval_size": 0.4}
    )
    assert max(run.metrics["tuned"]["accuracy"], run.metrics["base"]["tfidf_accuracy"]) < 0.5
    assert (run.metrics["data"]["eval_rows"], run.metrics["verdict"]["units"]) == (128, 32)

    # The confidence of each row is under the temperature that the other folds give.
    rows, masks = held_out_folds(run)
    logits, config = logits_of(run, rows)
    labels, confidence = np.array([config.label2id[row["label"]] for row in rows]), np.zeros(len(rows))
    for fold in masks:
        temperature = calibrate(logits.numpy()[~fold], labels[~fold]).temperature
        confidence[fold] = (logits[fold] / temperature).softmax(1).amax(1).numpy()
    expected = calibration_error(confidence, logits.argmax(1).numpy() == labels)
    assert run.metrics["confidence"]["calibration_error"] == pytest.approx(expected, abs=1e-3)


def test_each_row_is_scored_with_the_thresholds_of_the_other_folds(tiny_model, tmp_path):
    rng = random.Random(0)
    rows = [{"text": row["text"], "label": [row["label"], rng.choice("abcd")]} for row in TICKETS[:130]]
    run = hfrecipes.run(
        "classify",
        rows[:100],
        eval_data=rows[100:],
        model=tiny_model("bert"),
        output=tmp_path,
        **QUICK | {"learning_rate": 2e-3, "num_train_epochs": 12, "objective.head": "random"},
    )
    logits, config = logits_of(run, rows[100:])
    shares = logits.sigmoid().numpy()
    truth = np.array([[config.id2label[at] in row["label"] for at in range(config.num_labels)] for row in rows[100:]])
    given = np.zeros_like(truth)
    for fold in held_out_folds(run)[1]:
        given[fold] = shares[fold] >= choose_thresholds(shares[~fold], truth[~fold])
    honest = f1_score(truth, given, average="micro")
    flattered = f1_score(
        truth, shares >= [config.thresholds[name] for name in config.id2label.values()], average="micro"
    )
    assert run.metrics["tuned"]["micro_f1"] == pytest.approx(honest) == run.evaluate()["micro_f1"]
    assert honest < flattered


def test_scoring_only_training_rows_gives_no_verdict(tiny_model, tmp_path):
    replies = [row | {"text": f"Re: {row['text']}"} for row in TICKETS[:20]]
    run = hfrecipes.run("classify", TICKETS[:60], eval_data=replies, model=tiny_model("bert"), output=tmp_path, **QUICK)
    assert findings(run.metrics)[0].startswith("No verdict")
    assert not is_fit_to_ship(run.metrics)
    assert json.loads((tmp_path / "metrics.json").read_text())["verdict"]["result"] == "unclear"


def test_the_best_of_many_coins_is_worth_a_coin_and_a_true_winner_its_own_figure():
    def scores(right):
        rows = list(range(len(right)))
        return ExampleScores("accuracy", "same", rows, rows, right.astype(float).tolist(), [1.0] * len(right))

    draws = [[scores(each) for each in np.random.default_rng(seed).random((30, 100)) < 0.5] for seed in range(100)]
    assert np.mean([max(each.value for each in coins) for coins in draws]) > 0.58
    assert np.mean([pick_best(coins)[1] for coins in draws]) == pytest.approx(0.5, abs=0.02)
    assert pick_best([*draws[0], scores(np.arange(100) < 90)]) == (30, 0.9)
