"""Users' own objectives, and their subclasses of ours."""

import json
import shutil
from pathlib import Path

import pytest

import hfrecipes
from hfrecipes.modeling.opening import open_model
from hfrecipes.objectives import Objective
from hfrecipes.recipe.catalog import find_recipe
from hfrecipes.runs.exports import weights_of
from hfrecipes.runs.folder import RunFolder
from tests import tiny

SUBCLASS = """
from dataclasses import dataclass, replace

from hfrecipes import Data, Pretrained, Recipe
from hfrecipes.objectives import CausalLM, Prediction


@dataclass(frozen=True, kw_only=True)
class Openings(CausalLM):
    tokens: int = 4

    def encode(self, row, spec, *, scoring):
        encoded = super().encode(row, spec, scoring=scoring)
        return replace(encoded, examples=[{name: ids[: self.tokens] for name, ids in encoded.examples[0].items()}])

    def predict(self, model, spec, rows, options):
        for samples in super().predict(model, spec, rows, options):
            yield [Prediction(f"<{each.output}>") for each in samples]


RECIPE = Recipe(model=Pretrained("x"), data=Data(columns={"text": str}), objective=Openings(metrics=["bits_per_byte"]))
"""

WEIGHED = """
import torch
from transformers import AutoModelForSequenceClassification

from hfrecipes import Data, Pretrained, Recipe
from hfrecipes.objectives import Encoded, Objective, Prediction


class Letters(Objective):
    def model_class(self, spec):
        return AutoModelForSequenceClassification

    def encode(self, row, spec, *, scoring):
        return Encoded([{"input_ids": spec.tokenizer(row["text"])["input_ids"], "labels": [1, 0]}])

    def collate(self, examples, spec):
        batch = super().collate(examples, spec)
        return batch | {"labels": batch["labels"].float()}

    def predict(self, model, spec, rows, options):
        for row in rows:
            logits = model(torch.tensor([spec.tokenizer(row["text"])["input_ids"]], device=model.device)).logits[0]
            yield [Prediction(str((logits > 0).tolist()))]


RECIPE = Recipe(model=Pretrained("x"), data=Data(columns={"text": str}), objective=Letters())
"""


OWN_BATCHES = """
from dataclasses import replace

from hfrecipes.objectives import Prefer


class Mine(Prefer):
    def collate(self, examples, spec):
        batch = super().collate(examples, spec)
        return {name: batch[name] for name in ("input_ids", "attention_mask", "labels")}


RECIPE = replace(RECIPE, objective=Mine(**vars(RECIPE.objective)))
"""


def test_prefer_keeps_its_reference_under_a_collate_that_knows_of_none(tiny_model, tmp_path):
    (tmp_path / "mine.py").write_text(find_recipe("prefer").read_text() + OWN_BATCHES)
    rows = sorted(tiny.sample_rows("preferences.jsonl"), key=lambda row: len(str(row)))[:2]
    settings = {"eval_data": rows, "model": tiny_model("llama"), "max_steps": 3, "learning_rate": 1e-2}
    plain = hfrecipes.run("prefer", rows, output=tmp_path / "plain", **settings)
    mine = hfrecipes.run(tmp_path / "mine.py", rows, output=tmp_path / "mine", **settings)
    assert weights_of(RunFolder(mine.path)) == weights_of(RunFolder(plain.path))


def test_a_format_1_run_with_an_objective_of_its_own_resumes_scores_and_generates(cli, tmp_path):
    """`unbroken.json` is what the release that stopped this run made of it unstopped."""
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format_1_objective", tmp_path, dirs_exist_ok=True)
    assert "Resuming from step 4." in cli("run", "run/recipe.py", "--output", "run", "--resume").err
    run, unbroken = hfrecipes.load("run"), json.loads(Path("unbroken.json").read_text())
    assert run.metrics["tuned"] == pytest.approx(unbroken["tuned"], rel=1e-3)
    assert run.evaluate(model="./base")["loss"] == pytest.approx(unbroken["base"]["loss"], rel=1e-4)
    assert run.generate("the dog ran to the park")[0].output == unbroken["output"]
    assert "→1 0" in cli("check", "run/recipe.py", "--model", "./base", "--data", "rows.jsonl", "max_steps=1").out
    made = run.export("onnx")
    assert (made.agreement, made.metrics) == (1, {"accuracy": pytest.approx(run.metrics["tuned"]["accuracy"])})
    assert made.method.endswith("by the export's logits and without Capitals.predict")


def test_a_subclass_of_a_bundled_objective_keeps_the_rest_of_it(cli, tiny_model):
    Path("mine.py").write_text(SUBCLASS)
    tiny.write_rows(Path("notes.jsonl"), tiny.sample_rows("notes.jsonl")[:20])
    cli("run", "mine.py", "--model", tiny_model("gpt2"), "--data", "notes.jsonl", "objective.tokens=6", "max_steps=1")
    run = hfrecipes.load("runs/mine")
    assert run.metrics["scoring"]["scored"] == 5 * run.metrics["data"]["eval_rows"]
    assert "bits_per_byte" in run.metrics["tuned"] and "copying" in run.metrics
    assert run.generate("The", max_new_tokens=2)[0].output[:1] == "<"


def test_an_objectives_own_collate_makes_its_batches(tiny_model, tmp_path):
    (tmp_path / "mine.py").write_text(WEIGHED)
    rows, settings = [{"text": "a dog"}, {"text": "the cat sat"}], {"max_steps": 10, "learning_rate": 1e-2}
    run = hfrecipes.run(
        tmp_path / "mine.py", rows, eval_data=rows, model=tiny_model("bert"), output=tmp_path / "run", **settings
    )
    assert (run.metrics["scoring"]["scored"], run.generate("a dog")[0].output) == (4, "[True, False]")


def test_an_objective_that_lacks_a_method_is_told_which(tiny_model):
    class Half(Objective):
        model_class = encode = print

    with pytest.raises(hfrecipes.UserError, match="Half has no method `predict`"):
        Half().build_task(open_model(hfrecipes.Pretrained(tiny_model("bert"))))
