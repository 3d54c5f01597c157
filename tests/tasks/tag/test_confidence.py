"""A tagger's confidence: what it means, which rows fit it, and the flags that use it."""

import json
import re
import runpy
import sys

import numpy as np
import pytest
from scipy.special import expit

import hfrecipes
from hfrecipes import UserError
from hfrecipes.evaluate import classes
from hfrecipes.metrics.classification import calibrate_odds
from tests import tiny

ROWS = tiny.sample_rows("diary.jsonl")


def test_overconfident_odds_are_calibrated_and_keep_their_precision_on_other_rows():
    rng = np.random.default_rng(0)
    true_odds = rng.normal(1.5, 2, (2, 4000))
    right = rng.random(true_odds.shape) < expit(true_odds)
    calibration = calibrate_odds(3 * true_odds[0], right[0])
    assert calibration.temperature == pytest.approx(3, rel=0.1)
    kept = expit(3 * true_odds[1] / calibration.temperature) >= calibration.least_confidence(0.9)
    assert right[1][kept].mean() == pytest.approx(0.9, abs=0.02)


@pytest.fixture(scope="module")
def run_and_fits(tiny_model, tmp_path_factory):
    """With how many rows each calibration was fitted on."""
    fits, rows = [], ROWS[:30]

    def counted(log_odds, right):
        fits.append(len(right))
        return calibrate_odds(log_odds, right)

    settings = {"max_steps": 60, "learning_rate": 1e-2, "disable_tqdm": True, "eval_data": rows}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(classes, "calibrate_odds", counted)
        run = hfrecipes.run("tag", rows, model=tiny_model("bert"), output=tmp_path_factory.mktemp("tag"), **settings)
    return run, fits


def test_no_scored_row_fits_the_threshold_that_it_is_reported_under(run_and_fits):
    run, (shipped, *of_folds) = run_and_fits
    assert shipped == 30 == sum(30 - rows for rows in of_folds)
    assert [each["asked"] for each in run.metrics["confidence"]["precisions"]] == list(classes.PRECISIONS)


def test_less_confident_answers_are_unsure_and_stay_as_they_are(run_and_fits):
    run, texts = run_and_fits[0], [row["text"] for row in ROWS[20:40]]
    plain = run.generate(texts)
    precisions = json.loads((run.path / "model" / "config.json").read_text())["calibration"]["precisions"]
    middle = sorted(each.confidence for each in plain)[10]
    for options, least in (({"min_confidence": middle}, middle), ({"precision": precisions[-1][1]}, precisions[-1][0])):
        marked = run.generate(texts, **options)
        assert [each.output for each in marked] == [each.output for each in plain]
        assert [each.status for each in marked] == ["ok" if each.confidence >= least else "unsure" for each in plain]
    with pytest.raises(UserError, match="too few labelled rows"):
        run.generate(texts, precision=0.999)


@pytest.mark.slow
def test_the_onnx_snippet_gives_our_spans(run_and_fits, monkeypatch, tmp_path):
    run = run_and_fits[0]
    texts = ["", "[SEP] Zoë 北京", ROWS[0]["text"], " ".join(row["text"] for row in ROWS[:30])]
    ours, export = run.generate(texts), run.export("onnx")
    code = re.search(r"```python\n(.*?)```", (export.path / "README.md").read_text(), re.DOTALL)[1]
    (tmp_path / "snippet.py").write_text(code)
    monkeypatch.chdir(export.path)
    monkeypatch.syspath_prepend(export.path)
    answer = runpy.run_path(str(tmp_path / "snippet.py"))["answer"]
    del sys.modules["decode"]
    assert [answer(text, {}).value for text in texts] == [json.loads(each.output) for each in ours]
