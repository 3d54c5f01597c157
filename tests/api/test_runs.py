"""Run folders, settings from Python, failures and resuming."""

import json
import re
import shutil

import pandas as pd
import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file

import hfrecipes
from hfrecipes import Data, Pretrained, Recipe, UserError
from hfrecipes.objectives import CausalLM
from hfrecipes.train.callbacks import ProgressBar
from tests import tiny

NOTES = tiny.sample_rows("notes.jsonl")[:24]
SPACES = re.compile(r"\s+")
PREFIX = "Note: "


def squeeze(text):
    return SPACES.sub(" ", text)


def prefixed(row):
    return {"text": PREFIX + squeeze(row["text"])}


def record(folder):
    return json.loads((folder / "run.json").read_text())


@pytest.fixture
def quick(tiny_model, tmp_path):
    """Options for a short run of a tiny GPT-2."""
    tiny.write_rows(tmp_path / "notes.jsonl", NOTES)
    return ["causal_lm", "--model", tiny_model("gpt2"), "--data", "notes.jsonl", "max_steps=2"]


def test_a_verbose_run_prints_its_table_verdict_samples_and_next_commands(cli, quick):
    result = cli("run", *quick, "data.eval_size=12", "max_steps=8", "learning_rate=3e-3", "--verbose")
    assert result.code == 0
    assert re.search(r"base +tuned +baseline\nloss +[\d.]+ +[\d.]+\nperplexity .*\naccuracy ", result.out)
    assert "It predicts 12 held-out rows" in result.out
    assert "generate runs/causal_lm " in result.out
    assert re.search(r"Training +100%.*8/8, 00:00 left", result.err)


def test_a_later_run_gets_a_new_folder_and_nothing_is_overwritten(cli, quick, tmp_path):
    assert [cli("run", *quick).code for _ in range(2)] == [0, 0]
    assert sorted(path.name for path in (tmp_path / "runs").iterdir()) == ["causal_lm", "causal_lm-2"]
    refused = cli("run", *quick, "--output", "runs/causal_lm")
    assert (refused.code, "--resume" in refused.err) == (2, True)
    first, second = (
        load_file(tmp_path / "runs" / name / "model/model.safetensors") for name in ("causal_lm", "causal_lm-2")
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_the_command_line_overrules_yaml_which_overrules_the_recipe(cli, quick, tmp_path):
    (tmp_path / "c.yaml").write_text("learning_rate: 5e-5\nweight_decay: 0.1\nsave_strategy: no\ndata:\n  limit: 6\n")
    assert cli("run", *quick, "--config", "c.yaml", "weight_decay=0.2", "--output", "run").code == 0
    settings = record(tmp_path / "run")["settings"]
    wanted = {"learning_rate": 5e-5, "weight_decay": 0.2, "data.limit": 6, "per_device_train_batch_size": 4}
    assert {name: settings[name] for name in wanted} == wanted


def test_a_run_stands_alone_once_moved_and_its_recipe_and_data_are_gone(cli, quick, tmp_path):
    assert cli("copy", "causal_lm", "mine.py").code == 0
    assert cli("run", "mine.py", *quick[1:], "--output", "run").code == 0
    (tmp_path / "mine.py").write_text("broken(")
    (tmp_path / "notes.jsonl").unlink()
    shutil.move(tmp_path / "run", tmp_path / "moved")
    metrics = hfrecipes.load("moved").metrics
    assert json.loads(cli("eval", "moved", "--json").out)["loss"] == pytest.approx(metrics["tuned"]["loss"])
    assert json.loads(cli("eval", "moved", "--json", *quick[1:3]).out)["loss"] == pytest.approx(metrics["base"]["loss"])


@pytest.mark.parametrize("kind", [list, pd.DataFrame, Dataset.from_list])
@pytest.mark.slow_except("DataFrame")
def test_a_recipe_and_rows_built_in_python_give_a_run_that_opens_later(kind, tiny_model, tmp_path):
    recipe = Recipe(
        model=Pretrained(tiny_model("gpt2")), data=Data(columns={"text": str}), mapper=prefixed, objective=CausalLM()
    )
    run = hfrecipes.run(recipe, data=kind(NOTES), output=tmp_path / "run", max_steps=1)
    assert "PREFIX = 'Note: '" in (run.path / "recipe.py").read_text()
    assert run.metrics["data"]["rows"] == 24
    assert hfrecipes.load(run.path).evaluate()["loss"] == pytest.approx(run.metrics["tuned"]["loss"])


def test_an_edit_to_a_function_that_the_mapper_calls_is_used(cli, quick, tmp_path):
    source = (
        "from hfrecipes import *\nfrom hfrecipes.objectives import CausalLM\ndef cut(text): return text[:{}]\n"
        "RECIPE = Recipe(model=Pretrained('x'), data=Data(columns={{'text': str}}), objective=CausalLM(),"
        " mapper=lambda row: {{'text': cut(row['text'])}})"
    )
    scored = []
    for size in (10, 50):
        (tmp_path / "mine.py").write_text(source.format(size))
        scored.append(json.loads(cli("eval", "mine.py", *quick[1:5], "--json").out)["scoring"]["scored"])
    assert scored[1] > 3 * scored[0]


def test_a_corpus_shorter_than_one_block_trains(cli, tiny_model, tmp_path):
    (tmp_path / "short.txt").write_text("\n\n".join(row["text"] for row in NOTES[:3]))
    result = cli("run", "causal_lm", "--model", tiny_model("llama"), "--data", "short.txt", "--json")
    metrics = json.loads(result.out)
    assert metrics["train"]["steps"] == 1
    assert metrics["verdict"]["result"] == "unclear"


def test_no_learning_is_unclear_and_leaked_rows_are_counted(tiny_model, tmp_path):
    shouted = [{"text": row["text"].upper()} for row in NOTES[10:]]
    run = hfrecipes.run(
        "mlm", NOTES[:14], eval_data=shouted, model=tiny_model("bert"), output=tmp_path / "run", learning_rate=0
    )
    assert (run.metrics["verdict"]["result"], run.metrics["verdict"]["difference"]) == ("unclear", 0)
    assert run.metrics["data"]["leaked"] == 4


@pytest.mark.parametrize("family", ["gpt2", "bert", "t5"])
@pytest.mark.slow_except("gpt2")
def test_a_diverging_run_exits_1_exports_nothing_and_keeps_a_good_checkpoint(family, cli, tiny_model, tmp_path):
    recipe = {"gpt2": "causal_lm", "bert": "mlm", "t5": "keywords2text"}[family]
    words = ["learning_rate=1e30", "save_steps=1", "max_steps=20", "warmup_steps=0", "data.eval_limit=2", "bf16=false"]
    result = cli("run", recipe, "--model", tiny_model(family), "--output", "run", *words)
    assert (result.code, "not finite" in result.err, "Traceback" in result.err) == (1, True, False)
    assert record(tmp_path / "run")["status"] == "failed"
    assert not (tmp_path / "run" / "model").exists()
    for checkpoint in (tmp_path / "run" / "checkpoints").iterdir():
        assert all(weight.isfinite().all() for weight in load_file(checkpoint / "model.safetensors").values())
    assert (tmp_path / "run" / "checkpoints" / "checkpoint-1").exists() or family != "gpt2"


@pytest.mark.parametrize(("stop", "lora"), [(4, []), (5, []), (5, ["--lora"])])
@pytest.mark.slow_except("5-lora1")
def test_a_stopped_run_resumes_to_the_weights_of_an_unbroken_one(stop, lora, cli, tiny_model, tmp_path, monkeypatch):
    """An epoch is three steps, so the last checkpoint is at an epoch's end or in its middle."""
    tiny.write_rows(tmp_path / "notes.jsonl", NOTES)
    words = ["run", "mlm", "--model", tiny_model("bert", hidden_dropout_prob=0.1), "--data", "notes.jsonl", *lora]
    words += ["per_device_train_batch_size=8", "save_steps=1", "logging_steps=1"]
    assert cli(*words, "--output", "whole").code == 0

    def interrupt(self, args, state, control, **kwargs):
        if state.global_step == stop:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(ProgressBar, "on_step_end", interrupt)
        assert cli(*words, "--output", "broken").code == 130
    assert record(tmp_path / "broken")["status"] == "stopped"
    changed = cli(*words, "--output", "broken", "--resume", "learning_rate=1")
    assert (changed.code, "not learning_rate=1" in changed.err) == (2, True)
    assert f"Resuming from step {stop - 1}" in cli(*words, "--output", "broken", "--resume").err
    whole, broken = (load_file(tmp_path / name / "model/model.safetensors") for name in ("whole", "broken"))
    torch.testing.assert_close(broken, whole, rtol=0, atol=0)
    assert (tmp_path / "broken/log.jsonl").read_text() == (tmp_path / "whole/log.jsonl").read_text()


def test_resuming_a_finished_run_changes_nothing(cli, quick, tmp_path):
    cli("run", *quick)
    before = (tmp_path / "runs/causal_lm/run.json").read_bytes()
    assert "already finished" in cli("run", *quick, "--resume").err
    tiny.write_rows(tmp_path / "notes.jsonl", NOTES[1:])
    assert "the data differs" in cli("run", *quick, "--resume").err
    assert (tmp_path / "runs/causal_lm/run.json").read_bytes() == before


def test_keeping_the_best_model_needs_only_an_interval(tiny_model, tmp_path):
    settings = {"load_best_model_at_end": True, "eval_steps": 5, "max_steps": 40, "learning_rate": 3e-2}
    settings |= {"eval_data": NOTES[2:6], "test_data": NOTES[6:8]}
    run = hfrecipes.run("causal_lm", NOTES[:2], model=tiny_model("gpt2"), output=tmp_path / "run", **settings)
    log = [json.loads(line) for line in (run.path / "log.jsonl").read_text().splitlines()]
    losses = [entry["eval_loss"] for entry in log[:-1] if "eval_loss" in entry]
    assert run.evaluate(NOTES[2:6])["loss"] == pytest.approx(min(losses))
    assert min(losses) < losses[-1]


def test_a_run_of_a_newer_format_is_refused_by_name(tmp_path):
    (tmp_path / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="run format 99"):
        hfrecipes.load(tmp_path)
