"""What a run says of itself: its result beside the best other way, its samples, and what to do next."""

import json
import math
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
from rich.cells import cell_len

from hfrecipes.modeling.tool_calls import ToolCall, as_output
from hfrecipes.report.brief import run_summary
from hfrecipes.report.listing import find_runs, flat_rows
from hfrecipes.report.rendering import with_calls
from hfrecipes.report.summary import change_table, findings
from hfrecipes.runs.folder import RunFolder

STORED = Path(__file__).parents[1] / "fixtures" / "reading_4" / "classify"


def judged(metric, base, tuned, rivals=()):
    change = {"metric": metric, "difference": tuned[metric] - base[metric], "interval": [0.1, 0.2], "units": 50}
    others = [change | {"against": kind, "metric": name, "result": result} for kind, name, result in rivals]
    verdict = change | {"result": "better", "rivals": others, "warnings": [], "scored_on": "held_out"}
    return json.loads((STORED / "metrics.json").read_text()) | {"base": base, "tuned": tuned, "verdict": verdict}


def summary(metrics, tmp_path, samples=None):
    folder = RunFolder(shutil.copytree(STORED, tmp_path / "run"))
    folder.write_json("metrics.json", metrics)
    if samples:
        folder.write_lines("samples.jsonl", [{"status": "ok", "note": ""} | each for each in samples])
    with chdir(tmp_path):
        return run_summary(RunFolder(Path("run")), "hfrecipes", "classify", False)


def screen_lines(text):
    return sum(math.ceil(cell_len(line) / 80) or 1 for line in text.splitlines())


def good(**sections):
    rivals = [("tfidf", "accuracy", "better")]
    return judged("accuracy", {"accuracy": 0.7, "tfidf_accuracy": 0.6}, {"accuracy": 0.9}, rivals) | sections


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
            "Discriminator accuracy: 80.0% against 85.0%.",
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


def test_a_run_that_is_behind_a_rival_is_not_offered_though_that_may_be_luck(tmp_path):
    metrics = good(base={"accuracy": 0.1, "tfidf_accuracy": 0.95})
    metrics["verdict"]["rivals"][0] |= {"difference": -0.05, "interval": [-0.1, 0.1], "result": "unclear"}
    text = summary(metrics, tmp_path)
    assert "Unclear whether it beats that: -5.0 points" in text and "hfrecipes push" not in text


def test_a_run_that_is_never_right_is_not_offered_though_no_rival_is_either(tmp_path):
    metrics = judged("call_match", {"call_match": 0}, {"call_match": 0})
    metrics["verdict"]["result"] = "unclear"
    assert "hfrecipes push" not in summary(metrics, tmp_path)


def test_a_run_that_beats_them_is_offered(tmp_path):
    rivals = [("baseline", "accuracy", "better")]
    metrics = judged("accuracy", {"accuracy": 0.1, "baseline_accuracy": 0.6}, {"accuracy": 0.9}, rivals)
    assert findings(metrics)[2].startswith("It beats that")
    assert "hfrecipes push" in summary(metrics, tmp_path)


def test_an_untrained_head_is_not_the_way_to_beat_and_a_trained_one_is():
    metrics = good()
    assert findings(metrics)[1] == "The best without fine-tuning, the base model, gets 70.0%."
    metrics["verdict"]["untrained_base"] = True
    assert findings(metrics)[1] == "The best without fine-tuning, counting words (TF-IDF), gets 60.0%."
    assert findings(metrics)[2] == "It beats that: +20.0 points (95% interval +10.0 to +20.0)."


def test_a_discriminator_is_set_against_the_trivial_answer_and_not_its_untrained_self():
    base = {"discriminator_loss": 0.7, "discriminator_accuracy": 0.5, "baseline_discriminator_accuracy": 0.85}
    tuned = {"discriminator_loss": 0.3, "discriminator_accuracy": 0.9}
    metrics = judged("discriminator_loss", base, tuned, [("baseline", "discriminator_accuracy", "unclear")])
    metrics["verdict"]["untrained_base"] = True
    result, rival, verdict = findings(metrics)[:3]
    assert "accuracy of 90.0%" in result and rival.endswith("gets 85.0%.") and verdict.startswith("Unclear")


def test_the_tables_agree_with_a_summary_that_is_unclear_though_the_base_is_beaten(tmp_path):
    metrics = good(base={"accuracy": 0.1, "tfidf_accuracy": 0.88})
    metrics["verdict"]["rivals"][0] |= {"result": "unclear"}
    assert "Unclear whether it beats that" in summary(metrics, tmp_path)
    first = change_table(metrics)[1]
    assert (first[0], first[-1]) == ("accuracy against counting words (TF-IDF)", "unclear")
    (run,) = find_runs(tmp_path)
    assert (flat_rows([run], every_metric=False)[0]["verdict"], run["verdict"]["result"]) == ("unclear", "better")


def test_a_doubt_about_a_long_output_is_not_cut_off(tmp_path):
    samples = [{"input": "mug", "output": "A mug. " * 90, "status": "unsure", "note": "it lacks the price"}]
    assert "  model:  [unsure: it lacks the price] A mug." in summary(good(), tmp_path, samples)


def test_an_extractors_summary_has_no_perplexity_even_where_that_is_its_fault(tmp_path):
    base = {"field_f1": 0.1, "perplexity": 900, "baseline_perplexity": 300}
    metrics = judged("field_f1", base, {"field_f1": 0.3, "perplexity": 500}, [("baseline", "perplexity", "worse")])
    text = summary(metrics, tmp_path)
    assert "\nIt is no better than guessing by token frequency.\n" in text and "erplexity" not in text


SPANS = [{"start": 0, "end": 3, "label": "who", "text": "Ann"}, {"start": 7, "end": 11, "label": "at", "text": "Oslo"}]


@pytest.mark.parametrize(
    ("given", "output", "reference", "shown"),
    [
        ("Late", "delivery", "delivery", "  model, right: delivery"),
        ("Ann in Oslo", json.dumps(SPANS[:1]), json.dumps(SPANS), "  model:  who: Ann\n  wanted: at: Oslo; who: Ann"),
        ("Two mugs", '{"n": 2, "of": "mug"}', '{"of": "mug", "n": 2}', "  model, right: n: 2; of: mug"),
        ("Two mugs", "", '{"n": 2}', "  model:  (nothing)\n  wanted: n: 2"),
        ("Rain?", "No.", as_output("", [ToolCall("sky", {"day": 2})]), '  model:  No.\n  wanted: sky("day": 2)'),
        ("The [MASK] hive", "The old hive", "bee", "  model:  old\n  wanted: bee"),
        ("Refund?", "rank 2 of 9; first: Pay.", "Ask.", "  model:  Pay.\n  wanted: (rank 2 of 9) Ask."),
        ("Rain", "It falls\n\non \x1b[2Jroofs", "Wet", "  model:  It falls / on \\u001b[2Jroofs\n  wanted: Wet"),
    ],
)
def test_a_sample_is_shown_in_its_tasks_own_form(tmp_path, given, output, reference, shown):
    samples = [{"input": given, "output": output, "reference": reference}]
    assert f"\n{given}\n{shown}\n" in summary(good(), tmp_path, samples)


@pytest.mark.parametrize("word", ["long ", "春风"])
def test_a_troubled_run_fits_the_screen_and_keeps_its_cautions(tmp_path, word):
    advice = [
        {"kind": "x", "text": f"Advice {at}.", "settings": {"seed": at}, "command": f"run x seed={at}"}
        for at in range(3)
    ]
    metrics = good(advice=advice)
    metrics["data"] |= {"leaked": 3, "leaked_left_out": True, "dropped": {"the text is empty": 7}, "truncated": 2}
    metrics["verdict"] |= {"result": "unclear", "warnings": ["The scored rows also picked the checkpoint."]}
    text = summary(metrics, tmp_path, [{"input": word * 90, "output": word * 80, "reference": word * 70}] * 6)
    assert screen_lines(text) <= 24 and text.count("  wanted:") == 3
    cautions = (
        "Unclear",
        "95% interval",
        "Not scored: 3 rows",
        "left out: 7 (the text is empty)",
        "window: 2",
        "picked",
    )
    assert all(each in " ".join(text.split()) for each in cautions)
    assert "Advice 1: seed=1" in text and "Advice 2" not in text
    assert text.endswith("hfrecipes run x seed=0")


def test_a_model_that_is_the_base_the_dense_model_and_the_teacher_is_compared_once():
    base = {"accuracy": 0.7, "dense_accuracy": 0.7, "teacher_accuracy": 0.7}
    rivals = [("dense", "accuracy", "better"), ("teacher", "accuracy", "better")]
    assert " ".join(findings(judged("accuracy", base, {"accuracy": 0.9}, rivals))).count("70.0%") == 1
    apart = " ".join(findings(judged("accuracy", base | {"teacher_accuracy": 0.8}, {"accuracy": 0.9}, rivals)))
    assert "better than the teacher. Accuracy: 90.0% against 80.0%" in apart and "dense" not in apart


def test_two_tool_calls_on_a_line_stay_two():
    calls = [ToolCall("book", {"room": {"beds": 2}}), ToolCall("pay", {"sum": 5})]
    line = "".join(as_output("", [call]) for call in calls)
    assert with_calls(line) == 'book("room": {"beds": 2})pay("sum": 5)'
