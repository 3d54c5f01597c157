"""A checker chooses among outputs, and rejection sampling teaches the model to pass it unaided."""

import random
import signal
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import hfrecipes
from hfrecipes import UserError
from hfrecipes.api.request import open_recipe
from hfrecipes.objectives import TextToText
from hfrecipes.runs.folder import RunFolder
from hfrecipes.stages import rejection
from hfrecipes.tasks.dataset import Examples
from hfrecipes.tasks.encoding import DataWarning
from hfrecipes.train.callbacks import Interruption
from hfrecipes.train.runner import RunTrainer
from tests import tiny

WORDS = sorted({word for row in tiny.sample_rows("sentences.jsonl") for word in row["text"].split() if word.isalpha()})
SOURCES = [" ".join(random.Random(at).sample(WORDS, 3)) for at in range(280)]
ROWS = [{"source": source, "target": "no" if at % 3 else "yes"} for at, source in enumerate(SOURCES[:200])]
QUICK = {"num_train_epochs": 3, "learning_rate": 5e-3, "disable_tqdm": True, "bf16": False}
DECLINING = {"objective.primary_metric": "perplexity", "test_data": [{"source": "a b", "target": "no"}]}
DECLINING["num_train_epochs"] = 8
DECLINING["eval_data"] = [{"source": source, "target": "no"} for source in SOURCES[260:]]


def agrees(output, row):
    return output == "yes"


def answers(output, row):
    return output in ("yes", "no")


def recipe():
    objective = TextToText(metrics=[answers], checker=agrees, generation={"max_new_tokens": 4})
    return replace(open_recipe("text2text").recipe, objective=objective)


@pytest.fixture
def train(tiny_model, tmp_path):
    inputs = tiny.write_rows(tmp_path / "inputs.jsonl", [{"source": source} for source in SOURCES[200:260]])

    def run(name, **more):
        given = {"model": tiny_model("gpt2"), "unlabelled": inputs, "rejection_sampling.rounds": 2, **QUICK, **more}
        return hfrecipes.run(recipe(), ROWS, output=tmp_path / name, **given)

    return run


def test_the_free_pass_rate_rises_and_a_stopped_run_resumes_to_the_same_weights(train, monkeypatch):
    run = train("whole")
    section, folder = run.metrics["rejection_sampling"], RunFolder(run.path)
    assert section["pass_rate"] < 0.5 < 0.9 < run.metrics["tuned"]["free_agrees"]
    assert [(each["name"], each["kept"]) for each in run.metrics["stages"]] == [
        ("tuning", True),
        ("rejection_sampling", True),
    ]
    (first, *_) = sorted(folder.rounds.iterdir())
    learned = RunFolder(first).read_lines("rows.jsonl")
    assert {row["target"] for row in learned} == {"yes"} and {row["source"] for row in learned} < set(SOURCES[200:])
    assert [path.name for path in first.iterdir() if path.is_dir()] == []

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(rejection, "_adopt", Mock(side_effect=KeyboardInterrupt))
        train("parts")
    monkeypatch.setattr(rejection, "_train", training := Mock(wraps=rejection._train))
    resumed = train("parts", resume=True)
    assert training.call_count == len(section["rounds"]) - 1  # The first round's model is found.
    weights = [load_file(each.path / "model" / "model.safetensors") for each in (run, resumed)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_round_that_lowers_the_primary_metric_is_dropped(train):
    run = train("run", **DECLINING)
    (only,) = run.metrics["rejection_sampling"]["rounds"]
    assert only["pass_rate"] > run.metrics["rejection_sampling"]["pass_rate"] and not only["kept"]


def test_a_checker_chooses_an_output_that_passes_and_flags_one_that_does_not(tiny_model, tmp_path):
    run = hfrecipes.run(recipe(), ROWS, model=tiny_model("gpt2"), output=tmp_path / "run", **QUICK)
    assert run.metrics["tuned"]["free_agrees"] < run.metrics["tuned"]["agrees"]
    free, chosen = (run.generate(SOURCES[200:220], free=free, seed=0) for free in (True, False))
    assert sum(each.output == "yes" for each in free) + 5 < sum(each.output == "yes" for each in chosen)
    for each in (*free, *chosen):
        assert (each.status, each.note) == (("ok", "") if each.output == "yes" else ("unsure", "it fails agrees"))


@pytest.mark.slow
def test_under_lora_the_adapter_is_that_of_the_kept_round(train, tiny_model):
    run = train("run", lora=True, model=train("start", **DECLINING).path / "model")
    assert run.metrics["stages"][-1]["kept"]
    base = AutoModelForCausalLM.from_pretrained(run.path.parent / "start" / "model")
    merged = PeftModel.from_pretrained(base, run.path / "adapter").merge_and_unload()
    exported = AutoModelForCausalLM.from_pretrained(run.path / "model")
    torch.testing.assert_close(merged.state_dict(), exported.state_dict())


@pytest.mark.slow_except("keywords2text")
@pytest.mark.parametrize("name", ["keywords2text", "table2text", "poetry", "extract"])
def test_a_recipes_own_search_gives_the_rows(name, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(rejection, "INPUTS_A_ROUND", 4)
    monkeypatch.setattr(rejection, "MANY_ROWS", 100)
    end = tiny.tokenizer_for("gpt2").eos_token_id  # An untrained model would never stop.
    settings = {"max_steps": 4, "data.eval_limit": 2, "objective.generation.sequence_bias": [[[end], 9.0]]}
    settings |= {"objective.generation.num_beams": 1, "objective.generation.do_sample": True}
    settings |= {"objective.constraint.usual_tokens": 4} if name == "keywords2text" else {}
    settings |= {"objective.candidates": 1} if name == "table2text" else {}
    settings |= {"rejection_sampling.rounds": 1, "learning_rate": 5e-3, "disable_tqdm": True, "bf16": False}
    run = hfrecipes.run(name, model=tiny_model("gpt2"), output=tmp_path / "run", **settings)
    assert run.metrics["rejection_sampling"]["pass_rate"] < 1
    (rows,) = (RunFolder(path).read_lines("rows.jsonl") for path in (run.path / "rounds").iterdir())
    if name == "keywords2text":
        assert rows and all(word[:3].lower() in row["text"].lower() for row in rows for word in row["keywords"])
        (logged,) = (RunFolder(path).read_lines("log.jsonl") for path in (run.path / "rounds").iterdir())
        assert [entry["learning_rate"] for entry in logged] == pytest.approx([5e-4])


@pytest.mark.parametrize("name", ["text2text", "classify"])
def test_it_is_refused_where_no_output_can_fail(name, tiny_model, tmp_path):
    model = tiny_model("gpt2" if name == "text2text" else "bert")
    with pytest.raises(UserError, match="under a constraint or a checker"):
        hfrecipes.run(name, model=model, output=tmp_path / "run", max_steps=1, **{"rejection_sampling.rounds": 1})


def test_a_round_that_is_stopped_goes_on_from_its_checkpoint(train, monkeypatch):
    whole, steps, note_step = train("whole"), [], Interruption.on_step_end

    def stop_in_a_round(self, args, state, control, **kwargs):
        if "rounds" in args.output_dir:
            steps.append(state.global_step)
            self.received = signal.SIGINT if steps == [1, 2] else None
        note_step(self, args, state, control, **kwargs)

    monkeypatch.setattr(Interruption, "on_step_end", stop_in_a_round)
    with pytest.raises(KeyboardInterrupt):
        train("parts")
    resumed = train("parts", resume=True)
    assert steps[:4] == [1, 2, 3, 4]
    weights = [load_file(each.path / "model" / "model.safetensors") for each in (whole, resumed)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_round_takes_as_many_epochs_as_max_steps_gave_the_tuning(train):
    run = train("run", max_steps=69, **{"rejection_sampling.rounds": 1})
    (first,) = (RunFolder(path).read_lines("log.jsonl")[-1] for path in (run.path / "rounds").iterdir())
    tuning = [entry for entry in RunFolder(run.path).read_lines("log.jsonl") if "loss" in entry][-1]
    assert first["epoch"] == pytest.approx(tuning["epoch"], rel=0.1) and first["step"] < tuning["step"] == 69


def test_a_round_writes_no_checkpoint_of_its_end_and_repeats_no_warning(train, monkeypatch, caplog):
    saved, write = [], RunTrainer.write_checkpoint

    def note(self, model, trial):
        saved.append(Path(self.args.output_dir).parent.name)
        write(self, model, trial)

    monkeypatch.setattr(RunTrainer, "write_checkpoint", note)
    monkeypatch.setattr(Examples, "_spelled_special", lambda self, row: [DataWarning("something is odd")])
    assert train("run").metrics["rejection_sampling"]["rounds"]
    assert saved == ["run"] and caplog.text.count("something is odd") == 1
