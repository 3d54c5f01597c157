import json

import pytest

from hfrecipes.recipe.catalog import bundled_names
from tests import tiny

FAMILIES = {"keywords2text": "t5", "table2text": "t5"} | dict.fromkeys(
    ["text2text", "chat", "prefer", "causal_lm", "wiki_ppl", "poetry", "extract"], "llama"
)
FAMILIES |= dict.fromkeys(["classify", "prune", "mlm", "coherence", "next_sentence", "tag", "embed"], "bert")


@pytest.mark.parametrize("recipe", bundled_names())
@pytest.mark.slow_except("keywords2text$", "chat", "prefer", "classify", "embed", "songnet")
def test_every_recipe_is_rehearsed_and_leaves_nothing(recipe, cli, tiny_model, tmp_path):
    model = ["--model", tiny_model(FAMILIES[recipe])] if recipe in FAMILIES else ["model.width=32", "model.depth=1"]
    result = cli("check", recipe, "--data", "sample", *model, "data.limit=8", "data.eval_limit=3", "max_steps=2")
    assert result.code == 0, result.err
    assert result.out.count("⟦") > 3
    assert "are its 2 steps" in result.out
    assert f"The model is {model[1] if recipe in FAMILIES else ''}" in result.out
    assert not list(tmp_path.iterdir())


def test_the_counts_are_those_of_the_run_and_examples_keep_the_files_order(cli, tiny_model, tmp_path):
    rows = [{"text": f"ticket {at % 15}", "label": "late" if at % 4 else "lost"} for at in range(20)]
    tiny.write_rows(
        tmp_path / "a.jsonl", [*rows, {"text": "", "label": "late"}, {"text": "word " * 40, "label": "late"}]
    )
    tiny.write_rows(tmp_path / "b.jsonl", [{"text": "TICKET  3", "label": "lost"}, {"text": "new", "label": "late"}])
    model = tiny_model("bert", intermediate_size=1024)  # The estimate is in whole megabytes.
    words = ["classify", "--model", model, "--data", "a.jsonl", "--eval-data", "b.jsonl", "--json"]
    words += ["objective.max_length=16", "per_device_train_batch_size=8"]
    found, metrics = (json.loads(cli(command, *words).out) for command in ("check", "run"))
    counts = {
        "rows": 22,
        "train_rows": 21,
        "eval_rows": 1,
        "dropped": {"text is empty": 1},
        "truncated": 0,
        "leaked": 1,
        "leaked_left_out": True,
    }
    assert found["data"] == metrics["data"] == counts
    assert (found["duplicates"], found["tokens"]["max_length"], found["examples"]) == (5, 16, rows[:5])
    assert found["remarks"] == ["Labels: late 16 (76%), lost 5 (24%)."]
    assert found["estimate"]["steps"] == metrics["train"]["steps"]
    used = sum(path.stat().st_size for path in (tmp_path / "runs").rglob("*") if path.is_file()) / 2**20
    assert used <= found["estimate"]["disk_mb"] < 3 * used


def test_scored_tokens_are_marked_and_missing_keywords_counted(cli, tiny_model, tmp_path):
    tiny.write_rows(tmp_path / "a.jsonl", [{"keywords": ["dog", "kite"], "text": "Two dogs run."}])
    words = ["--model", tiny_model("llama"), "--data", "a.jsonl", "--eval-data", "a.jsonl", "--json"]
    found = json.loads(cli("check", "keywords2text", *words).out)
    assert found["encoded"] == ["<s>Write a sentence with: dog, kite\n⟦Two dogs run.</s>⟧"]
    assert "1 of 2" in found["remarks"][0]
