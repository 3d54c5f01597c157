"""A classifier with few rows is tuned on all of them, scored by cross-validation, and given a new head at the end."""

import json
import random

import numpy as np
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression

import hfrecipes
from hfrecipes.api.plan import Planner
from hfrecipes.api.request import RunRequest, open_recipe
from hfrecipes.stages import tuning
from hfrecipes.tasks.classify import defaults
from tests.stages.test_few_labels import (
    LABELS,
    POOL,
    QUIET,
    TEST,
    kept,
    labelled,
    plain_accuracy,
    recipe,
    reordered,
    topic_rows,
)

__all__ = ["recipe"]

IN_FOLDS = {"objective.cross_validate": True, "learning_rate": 3e-3, "bf16": False, **QUIET}
ARBITRARY = [row | {"label": "abc"[at // 3 % 3]} for at, row in enumerate(POOL)]


def plan_for(recipe, rows, settings=None, eval_data=None):
    return Planner(RunRequest(open_recipe(recipe), settings or {}, rows, eval_data)).plan()


def way_of(plan):
    if not plan.recipe.objective.tune:
        return "frozen"
    return "folds" if plan.splits.scored_on == "cross_validation" else "held out"


@pytest.mark.parametrize(
    ("rows", "settings", "way"),
    [
        (POOL[:60], {}, "frozen"),
        (ARBITRARY[:60], {}, "folds"),
        (ARBITRARY[:45], {}, "frozen"),
        (labelled(60, ARBITRARY), {}, "folds"),
        (ARBITRARY[:60], {"objective.tune": False}, "frozen"),
        (ARBITRARY[:60], {"num_train_epochs": 2}, "held out"),
        (ARBITRARY[:60], {"minutes": 30}, "held out"),
        ([row | {"text": row["text"] + " and" * 300} for row in ARBITRARY[:60]], {}, "frozen"),
    ],
    ids=["subjects", "arbitrary", "too few", "among unlabelled", "not asked", "a setting", "minutes", "long texts"],
)
def test_a_small_file_is_tuned_where_the_frozen_encoder_fails_it(recipe, rows, settings, way):
    plan = plan_for(recipe, rows, settings)
    assert way_of(plan) == way
    assert (len(plan.train) == sum(bool(row["label"]) for row in rows)) == (way != "held out")


def test_rows_to_compare_on_make_folds_needless(recipe):
    plan = plan_for(recipe, ARBITRARY[:60], eval_data=ARBITRARY[60:90])
    assert (way_of(plan), len(plan.train), plan.recipe.objective.cross_validate) == ("held out", 60, False)


@pytest.mark.parametrize("count", [0, 1])
def test_folds_need_labelled_rows(recipe, count):
    with pytest.raises(hfrecipes.UserError, match="too few different labelled rows"):
        plan_for(recipe, labelled(count), {"objective.cross_validate": True, "data.labels": LABELS})


def test_rows_of_one_group_stay_frozen(recipe):
    rows = [row | {"shop": "one"} for row in ARBITRARY[:60]]
    assert way_of(plan_for(recipe, rows, {"data.group_by": "shop"})) == "frozen"


def test_many_labels_among_unlabelled_rows_are_tuned_on_too(recipe, monkeypatch):
    monkeypatch.setattr(defaults, "FEWEST_TO_HOLD_OUT", 20)
    assert way_of(plan_for(recipe, labelled(60, ARBITRARY))) == "held out"
    assert way_of(plan_for(recipe, labelled(25, ARBITRARY))) == "frozen"


def test_hard_rows_that_audit_chose_do_not_fail_the_trial(recipe):
    hard = [POOL[at] | {"label": POOL[at + 1]["label"], "label_reason": "chosen"} for at in range(100, 112)]
    easy = [row | {"label_reason": "random"} for row in POOL[:90]]
    sheet = [row | {"label_next": "", "label_round": 1} for row in hard + easy]
    assert way_of(plan_for(recipe, sheet)) == "frozen"
    assert way_of(plan_for(recipe, hard + easy)) == "folds"


def test_tuning_learns_what_the_frozen_encoder_cannot_see(recipe, tmp_path):
    """Whether two words agree is no linear function of their mean."""
    rng, rows = random.Random(0), []
    for at in range(200):
        words = [("dog", "river")[at % 2], ("morning", "night")[at // 2 % 2]] * 3
        filler = rng.choices(["the", "a", "and", "with", "of", "to"], k=6)
        rows.append({"text": " ".join(rng.sample(words + filler, 12)), "label": "abba"[at % 4]})
    run = hfrecipes.run(recipe, rows[:120], output=tmp_path, num_train_epochs=40, **IN_FOLDS)
    metrics, (low, high) = run.metrics, run.metrics["estimate"]["interval"]
    assert (metrics["data"]["train_rows"], metrics["data"]["eval_rows"], kept(run)[-1]) == (120, 120, "tuning")
    assert metrics["stages"][0]["score"] < 0.7 < low <= plain_accuracy(run, rows[120:]) <= high
    assert not list(tmp_path.glob("fold-*"))


def test_no_row_is_scored_by_a_model_that_has_learned_it(recipe, tmp_path, monkeypatch):
    learned, train_and_export = [], tuning.train_and_export

    def noting(job, folder, *more, **named):
        stats = train_and_export(job, folder, *more, **named)
        learned.append(plain_accuracy(folder, ARBITRARY[:60]))
        return stats

    monkeypatch.setattr(tuning, "train_and_export", noting)
    run = hfrecipes.run(recipe, ARBITRARY[:60], output=tmp_path, num_train_epochs=60, **IN_FOLDS)
    assert learned[0] > 0.9
    assert max(run.metrics["tuned"]["accuracy"], run.metrics["stages"][-1]["score"]) < 0.55
    log = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert all(entry.get("export") for entry in log if "eval_loss" in entry)


def test_a_run_that_is_stopped_in_a_fold_resumes_to_the_same_weights_and_score(recipe, tmp_path, monkeypatch):
    rows, calls, model_logits = reordered(60), [], tuning.model_logits

    def die_in_second(*given):
        calls.append(given)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return model_logits(*given)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tuning, "model_logits", die_in_second)
        hfrecipes.run(recipe, rows, output=tmp_path / "stopped", **IN_FOLDS)
    runs = [hfrecipes.run(recipe, rows, output=tmp_path / "stopped", resume=True)]
    runs.append(hfrecipes.run(recipe, rows, output=tmp_path / "whole", **IN_FOLDS))
    resumed, whole = (load_file(run.path / "model" / "model.safetensors") for run in runs)
    assert all(torch.equal(resumed[name], whole[name]) for name in whole)
    assert runs[0].metrics["tuned"] == runs[1].metrics["tuned"]


def test_a_label_with_only_a_name_outlasts_tuning_on_many_rows(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr("hfrecipes.stages.pipeline.keep_best", lambda state, *_: state)
    monkeypatch.setattr(tuning, "MOST_TO_REFIT", 0)
    rows = [row for row in POOL if row["label"] != "morning"]
    run = hfrecipes.run(recipe, rows, labels=LABELS, output=tmp_path, max_steps=30, bf16=False, **QUIET)
    assert plain_accuracy(run, [row for row in TEST if row["label"] == "morning"]) > 0.5


@pytest.mark.parametrize("more", [{}, {"lora": True}], ids=["whole", "lora"])
def test_the_head_is_the_logistic_regression_on_the_tuned_models_vectors(recipe, tmp_path, monkeypatch, more):
    monkeypatch.setattr("hfrecipes.stages.pipeline.keep_best", lambda state, *_: state)
    rows = [row | {"label": f"K{at % 4}"} for at, row in enumerate(topic_rows(80, 2))]
    settings = {"learning_rate": 3e-3, "max_steps": 10, "bf16": False, **QUIET, **more}
    folder = hfrecipes.run(recipe, rows, eval_data=rows[:8], output=tmp_path, **settings).path / "model"
    model = tf.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        vectors = model.bert(**tokenizer([row["text"] for row in rows], return_tensors="pt", padding=True))[1]
        shares = model.classifier(vectors).softmax(1).numpy()
    centred = (vectors - vectors.mean(0)).numpy()
    centred /= np.linalg.norm(centred, axis=1).mean()
    reference = LogisticRegression(C=30, tol=1e-8, max_iter=2000).fit(centred, [row["label"] for row in rows])
    assert shares == pytest.approx(reference.predict_proba(centred), abs=0.03)
