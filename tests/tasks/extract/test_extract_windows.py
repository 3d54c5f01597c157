"""Extraction from texts that are longer than the window, its baseline, and llguidance's limits."""

import json
import random
from dataclasses import replace

import pytest
import torch
import transformers as tf
from llguidance import LLParserLimits

import hfrecipes
from hfrecipes.generate.json import GrammarConstraint, grammar_for
from hfrecipes.tasks.extract.writer import merged, window_targets, windows_of
from hfrecipes.tasks.objective import open_task
from tests import tiny
from tests.tasks.helpers import plan_for

FILLER = "the dog sits in the park. "
NAMES = ["Ann", "Bob", "Cy"]


def letter(name, before, after):
    return FILLER * before + (f"I am {name}. " if name else "") + FILLER * after


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    """Trained only on texts of several windows."""
    rng = random.Random(0)
    places = [(name, rng.randrange(9)) for name in [*NAMES, None] * 5]
    rows = [{"text": letter(name, at, 8 - at), "fields": {"name": name}} for name, at in places]
    settings = {"max_steps": 80, "learning_rate": 1e-2, "disable_tqdm": True, "objective.max_length": 56}
    folder = tmp_path_factory.mktemp("windows")
    return hfrecipes.run("extract", rows, eval_data=rows[:4], model=tiny_model("llama"), output=folder, **settings)


def test_a_field_is_found_wherever_it_stands_in_a_long_text(run):
    found = run.generate([letter("Bob", 0, 30), letter("Cy", 15, 15), letter("Ann", 30, 0), letter(None, 30, 0)])
    assert [each.fields.get("name") for each in found] == ["Bob", "Cy", "Ann", None]
    assert {(each.status, each.note) for each in found} == {("ok", "")}
    assert run.metrics["tuned"]["exact_match"] == 1


def test_parts_that_disagree_are_not_ok(run):
    (found,) = run.generate(letter("Bob", 0, 10) + letter("Ann", 10, 0))
    assert (found.fields, found.status, found.note) == ({"name": "Bob"}, "unsure", "parts of the text disagree on name")


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("filler", [3, 12])
def test_a_copy_that_the_model_did_not_want_is_not_ok(run, filler, beams):
    """It can only write the names that it was trained on."""
    text = letter("Annie", 0, filler)
    assert run.generate(text, free=True)[0].fields.get("name") != "Annie"
    (found,) = run.generate(text, beams=beams)
    assert found.fields["name"] in text
    assert (found.status, found.note) == ("unsure", "the model wanted words that are not in the text for name")


def test_the_empty_answer_is_a_baseline(run):
    assert run.metrics["base"]["empty_exact_match"] == 1 / 4
    (rival,) = (each for each in run.metrics["verdict"]["rivals"] if each["against"] == "empty")
    assert (rival["metric"], rival["difference"]) == ("exact_match", pytest.approx(3 / 4))


def test_a_run_that_loses_to_the_empty_answer_is_not_offered_for_shipping(run, cli, tmp_path):
    """The model finds a name in every text, and most of these rows have no field."""
    texts = ["we met at noon", "the boat is late", "please call again", "two cups broke", "snow fell here"]
    rows = [{"text": f"I am Ann. {text}", "fields": {} if at > 1 else {"name": "Ann"}} for at, text in enumerate(texts)]
    tiny.write_rows(tmp_path / "train.jsonl", [{"text": letter("Bob", 1, 0), "fields": {"name": "Bob"}}])
    tiny.write_rows(tmp_path / "test.jsonl", rows)
    settings = ["--model", run.path, "max_steps=1", "learning_rate=0"]
    said = cli("run", "extract", "--data", "train.jsonl", "--test-data", "test.jsonl", *settings).out
    assert "Do not ship" in said and "the empty answer" in said and " push " not in said


def test_a_windows_target_has_only_what_stands_in_it():
    windows = ["Ann wants 2 teas", "teas and jam", "thank you"]
    lines = [{"item": "teas", "count": 2}, {"item": "jam", "size": "small"}]
    fields = {"name": "Ann", "lines": lines, "kind": "order"}
    targets = window_targets(fields, "Ann wants 2 teas and jam thank you", windows)
    assert targets == [
        {"name": "Ann", "lines": [lines[0], None], "kind": "order"},
        {"name": None, "lines": [{"item": "teas", "count": None}, lines[1]], "kind": "order"},
        None,
    ]
    assert merged([each or {} for each in targets]) == (fields, [])


def test_merging_keeps_repeats_within_a_window_and_prefers_the_fullest():
    answers = [{"day": "Monday", "tags": ["a", "a"]}, {"day": "Friday", "tags": ["a", "b"], "name": "Ann"}]
    assert merged(answers) == ({"day": "Friday", "tags": ["a", "a", "b"], "name": "Ann"}, ["day"])


def test_a_long_row_whose_values_have_no_place_is_not_trained_on(tiny_model):
    rows = [{"text": letter("Ann", 0, count), "fields": {"mood": "calm"}} for count in (0, 1, 30)]
    plan = plan_for("extract", rows, **{"model.name": tiny_model("llama"), "objective.max_length": 56})
    assert (list(plan.train.stats.kept), list(plan.scored.stats.kept)) == ([0, 1], [0, 1, 2])


@pytest.mark.parametrize(("empty_rows", "is_divided"), [(0, False), (1, True)])
def test_a_model_that_knows_empty_texts_reads_windows_like_its_training_texts(empty_rows, is_divided, tiny_model):
    rows = [{"text": "I am Ann.", "fields": {"name": "Ann"}}] + [{"text": FILLER, "fields": {}}] * empty_rows
    predictor = plan_for("extract", rows, **{"model.name": tiny_model("llama")}).task
    windows = windows_of({"text": letter("Bob", 20, 0)}, predictor.extraction, predictor.prompter, 400)
    assert (len(windows) > 1) == is_divided


def test_a_stored_run_resumes_on_rows_that_are_cut_as_they_were(tiny_model):
    rows = [{"text": letter("Ann", 0, 30), "fields": {"name": "Ann"}}]
    plan = plan_for("extract", rows, **{"model.name": tiny_model("t5"), "objective.max_length": 56})
    cut = open_task(plan.recipe, replace(plan.spec, reading=4)).encode(rows[0], scoring=False)
    assert (len(cut.examples), cut.truncated) == (1, True)
    assert (len(plan.train) > 5, plan.train.stats.truncated) == (True, 0)


def test_a_model_without_braces_is_given_them(tmp_path):
    tiny.save_model("t5", tmp_path / "base", vocab_size=600)
    path = tmp_path / "base" / "tokenizer.json"
    path.write_text(path.read_text("utf-8").replace('"{":', '"<a>":').replace('"}":', '"<b>":'), "utf-8")
    rows = [{"text": "I am Ann", "fields": {"name": "Ann"}}]
    settings = {"max_steps": 1, "lora": True, "objective.generation.max_new_tokens": 4}
    run = hfrecipes.run("extract", rows, eval_data=rows, model=tmp_path / "base", output=tmp_path / "run", **settings)
    assert tf.AutoTokenizer.from_pretrained(run.path / "model").encode("{}", add_special_tokens=False) == [600, 601]
    assert "601" in (run.path / "adapter" / "adapter_config.json").read_text()
    assert run.generate("I am Bob")[0].output.startswith("{")


@pytest.mark.parametrize("field", [{"type": "string"}, {"type": "string", "maxLength": 12}])
def test_a_copy_from_thousands_of_words_is_within_llguidances_limits(field):
    text = " ".join(row["text"] for row in tiny.sample_rows("guides.jsonl") + tiny.sample_rows("notes.jsonl"))
    text, tokenizer = text[: 6000 if "maxLength" in field else 60_000] + " Zoe", tiny.tokenizer_for("llama")
    constraint = GrammarConstraint(tokenizer, [grammar_for({"properties": {"x": field}}, ["x"], text)], [2])
    state = constraint.starts[0]
    for token in tokenizer.encode(json.dumps({"x": "Zoe"}), add_special_tokens=False):
        assert constraint.restrict([0], [state], torch.zeros(1, len(tokenizer)))[0, token] == 0
        state = constraint.advance(0, state, token)
    assert state.matcher.is_accepting() and not constraint.errors


def test_llguidances_error_refuses_the_row(run, monkeypatch):
    monkeypatch.setattr("hfrecipes.generate.json._LIMITS", LLParserLimits(step_lexer_fuel=1))
    (found,) = run.generate("I am Bob.")
    assert (found.status, found.output) == ("refused", "")
    assert "lexer error" in found.note
