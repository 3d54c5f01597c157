"""A run that loses to a baseline says so first, and is not offered for shipping."""

import json
import shutil
from pathlib import Path

import pytest

from hfrecipes.cli.display import run_summary
from hfrecipes.report.summary import findings
from hfrecipes.runs.folder import RunFolder

STORED = Path(__file__).parents[1] / "fixtures" / "reading_4" / "classify"


def judged(metric, base, tuned, rivals=()):
    change = {"metric": metric, "difference": tuned[metric] - base[metric], "interval": [0.1, 0.2], "units": 50}
    others = [change | {"against": kind, "metric": name, "result": result} for kind, name, result in rivals]
    verdict = change | {"result": "better", "rivals": others, "warnings": [], "scored_on": "held_out"}
    return json.loads((STORED / "metrics.json").read_text()) | {"base": base, "tuned": tuned, "verdict": verdict}


def summary(metrics, tmp_path):
    shutil.copytree(STORED, tmp_path / "run")
    (tmp_path / "run" / "metrics.json").write_text(json.dumps(metrics))
    return run_summary(RunFolder(tmp_path / "run"), "hfrecipes", "classify", False)


@pytest.mark.parametrize(
    ("metric", "base", "tuned", "rivals", "opening"),
    [
        (
            "accuracy",
            {"accuracy": 0.1, "baseline_accuracy": 0.6},
            {"accuracy": 0.6},
            [("baseline", "accuracy", "unclear")],
            "the commonest training label, gets 60.0%. It does no better than that",
        ),
        (
            "perplexity",
            {"perplexity": 900, "baseline_perplexity": 300},
            {"perplexity": 500},
            [("baseline", "perplexity", "worse")],
            "gets 300.00. It loses to that",
        ),
        ("mrr", {"mrr": 0.1, "chance_mrr": 0.3}, {"mrr": 0.2}, [("chance", "mrr", "worse")], "gets 0.300. It loses"),
        ("bleu", {"bleu": 5, "baseline_bleu": 60}, {"bleu": 40}, [], "gets 60.00. It does no better than that."),
        (
            "field_f1",
            {"field_f1": 0, "exact_match": 0.1, "empty_field_f1": 0, "empty_exact_match": 0.4},
            {"field_f1": 0.3, "exact_match": 0.3},
            [("empty", "exact_match", "unclear")],
            "It is no better than the empty answer. Exact match: 30.0% against 40.0%.",
        ),
        (
            "discriminator_loss",
            {"discriminator_loss": 0.7, "discriminator_accuracy": 0.5, "baseline_discriminator_accuracy": 0.85},
            {"discriminator_loss": 0.6, "discriminator_accuracy": 0.8},
            [],
            "Discriminator accuracy: 0.800 against 0.850.",
        ),
    ],
)
def test_a_run_that_does_not_beat_a_trivial_baseline_is_not_offered(tmp_path, metric, base, tuned, rivals, opening):
    metrics = judged(metric, base, tuned, rivals)
    assert opening in " ".join(findings(metrics))
    assert findings(metrics)[0] == "Do not ship it as it is."
    assert not any(f"hfrecipes {command}" in summary(metrics, tmp_path / command) for command in ("push", "export"))


def test_a_lead_that_may_be_luck_is_not_called_better(tmp_path):
    rivals = [("baseline", "accuracy", "unclear")]
    metrics = judged("accuracy", {"accuracy": 0.1, "baseline_accuracy": 0.3}, {"accuracy": 0.35}, rivals)
    assert findings(metrics)[2].startswith("Unclear whether it beats that")
    assert "hfrecipes push" not in summary(metrics, tmp_path)


def test_a_run_that_beats_them_is_offered(tmp_path):
    rivals = [("baseline", "accuracy", "better")]
    metrics = judged("accuracy", {"accuracy": 0.1, "baseline_accuracy": 0.6}, {"accuracy": 0.9}, rivals)
    assert findings(metrics)[2].startswith("It beats that")
    assert "hfrecipes push" in summary(metrics, tmp_path)
