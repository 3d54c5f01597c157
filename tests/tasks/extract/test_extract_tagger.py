"""Extraction by a tagger: when it is chosen, what it learns, and that the guarantees hold."""

import json
import logging
import re
import runpy
import shutil
import sys

import jsonschema
import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForTokenClassification, AutoTokenizer

import hfrecipes
from hfrecipes import UserError
from hfrecipes.generate.engine import Engine
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.language.schemas import leaves
from hfrecipes.objectives import Extract
from hfrecipes.recipe.catalog import find_recipe, load_recipe
from hfrecipes.tasks.extract import tagger, task
from tests.tasks.helpers import plan_for

RECIPE = load_recipe(find_recipe("extract")).recipe
FILLER = "the dog sits in the park. "
NAMES = ["Ann", "Bob", "Zorblat"]
ROWS = [
    *({"text": f"I am {name}. It is urgent.", "fields": {"who": {"name": name}, "speed": "fast"}} for name in NAMES),
    *({"text": f"I am {name}. No hurry.", "fields": {"who": {"name": name}, "speed": "slow"}} for name in NAMES),
    *({"text": "13", "asked": asked, "fields": {asked: "13"}} for asked in ("time", "people")),
    {"text": "tea and jam, paid", "fields": {"items": ["tea", "jam"], "paid": True}},
    {"text": "just jam", "fields": {"items": ["jam"], "paid": False}},
    *({"text": FILLER * count, "fields": {}} for count in (1, 2, 3)),
]


def named(**fields):
    return [{"text": "I am Ann Lee, and it is for the two of us", "fields": {"name": "Ann Lee", **fields}}] * 3


@pytest.mark.parametrize(
    ("rows", "settings", "reason"),
    [
        (ROWS, {}, None),
        (named(people=2), {}, "people is neither a choice nor"),
        (named(lines=[{"item": "two"}]), {}, "lines is neither"),
        (named(first="Ann"), {}, "first repeat, or lie inside others"),
        (named(items=["the", "the"]), {}, "items repeat"),
        (named(handler="Zorblat"), {}, "handler may be names"),
        (named(food="Thai", price="under £20"), {}, None),
        ([{"text": FILLER * 80, "fields": {"mood": "calm"}}] * 3, {}, "long texts"),
        ([{"text": FILLER * 80, "fields": {"place": "park"}}] * 3, {}, None),
        (ROWS, {"generation": {"num_beams": 2}}, "are for a writer"),
    ],
)
def test_the_rows_choose_between_a_tagger_and_a_writer(rows, settings, reason, tiny_model, caplog):
    encoder = str(tiny_model("bert"))
    objective = Extract(encoder=encoder, multilingual_encoder=encoder, **settings)
    with caplog.at_level(logging.INFO, "hfrecipes"):
        chosen = objective.data_defaults(RECIPE, rows, None).settings
    assert chosen.get("model.name") == (None if reason else encoder)
    assert reason in caplog.text if reason else not caplog.text


@pytest.mark.parametrize(
    ("settings", "frozen"),
    [({}, 0), ({"freeze": "none"}, None), ({"pruning.sparsity": 0.5}, None), ({"lora.r": 4}, None)],
)
def test_many_rows_leave_the_embeddings_frozen_where_the_run_allows_it(settings, frozen, tiny_model, monkeypatch):
    monkeypatch.setattr(task, "MANY_ROWS", 5)
    encoders = dict.fromkeys(("objective.encoder", "objective.multilingual_encoder"), str(tiny_model("bert")))
    plan = plan_for("extract", ROWS, **encoders | settings)
    assert (plan.spec.config.model_type, plan.training.get("freeze")) == ("bert", frozen)


@pytest.mark.parametrize(("batch", "rate"), [(4, 1.9e-4), (64, 7.5e-4), (128, 7.5e-4)])
def test_a_rate_for_large_batches_falls_with_a_smaller_one_of_the_users(batch, rate, tiny_model, monkeypatch):
    monkeypatch.setattr(task, "MANY_ROWS", 5)
    encoders = dict.fromkeys(("objective.encoder", "objective.multilingual_encoder"), str(tiny_model("bert")))
    assert plan_for("extract", ROWS, per_device_train_batch_size=batch, **encoders).training["learning_rate"] == rate


def test_a_named_encoder_is_refused_where_a_field_needs_a_writer(tiny_model):
    with pytest.raises(UserError, match="can only tag, and the field people"):
        plan_for("extract", named(people=2), **{"model.name": tiny_model("bert")})


class Dice(Engine):
    def class_logits(self, batch):
        return 3 * torch.randn(*batch["input_ids"].shape, self.spec.config.num_labels) + self.bias


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_any_logits_give_a_valid_answer_that_invents_nothing(family, tiny_model, tmp_path):
    text = {"type": "string"}
    schema = {
        "properties": {
            "name": text,
            "note": {"type": ["string", "null"]},
            "items": {"type": "array", "items": text},
            "kind": {"enum": ["Zorblat", 3]},
            "paid": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
            "home": {"type": "object", "properties": {"city": text}},
        },
        "required": ["name", "note", "items", "kind", "paid"],
    }
    fields = {"name": "Ann", "note": "hi", "items": ["tea"], "kind": 3, "paid": None, "home": {"city": "Rome"}}
    (tmp_path / "schema.json").write_text(json.dumps(schema))
    settings = {"model.name": tiny_model(family), "objective.schema": str(tmp_path / "schema.json")}
    task = plan_for("extract", [{"text": "hi Ann, tea in Rome", "fields": fields}], **settings).task
    texts = ["", " \n", "the dog " * 400, "我要订两个蛋糕，周五 😀", 'a "quote" \\ {\x01}\t</s> [SEP] XY-7'] * 3
    engine = Dice()
    engine.spec = task.spec
    torch.manual_seed(0)
    for of_nothing in (0, 50):
        engine.bias = of_nothing * torch.eye(task.spec.config.num_labels)[0]
        answers = task.predict(engine, [{"text": text} for text in texts], GenerationOptions())
        for text, (answer,) in zip(texts, answers, strict=True):
            jsonschema.validate(json.loads(answer.output), schema)
            assert all(value in text for name, value in leaves(answer.fields) if name not in ("kind", "paid"))
            assert bool(answer.fields["name"]) == bool(text.strip())


class Oracle(Engine):
    """Answers each window with whatever tags any of the rows would train it on."""

    def __init__(self, task, rows):
        self.spec = task.spec
        self.examples = [each for row in rows for each in task.encode(row, scoring=False).examples]

    def class_logits(self, batch):
        logits = torch.zeros(*batch["input_ids"].shape, self.spec.config.num_labels)
        logits[..., 0] = 20
        for window, ids, real in zip(logits, batch["input_ids"], batch["attention_mask"].bool(), strict=True):
            for example in (each for each in self.examples if each.input_ids == ids[real].tolist()):
                for at, label in enumerate(example.labels):
                    window[at, max(label, 0)] = 40 if label > 0 else 20
        return logits


def test_a_long_text_counts_whole_and_its_parts_may_disagree(tiny_model):
    task = plan_for("extract", ROWS, **{"model.name": tiny_model("roberta")}).task
    text = "I am Ann. " + FILLER * 40 + "I am Bob."
    ann, bob = ({"who": {"name": name}, "speed": speed} for name, speed in (("Ann", "slow"), ("Bob", "fast")))

    def answer(*taught):
        oracle = Oracle(task, [{"text": text, "fields": fields} for fields in taught])
        assert len(oracle.examples) > 2 * len(taught)
        return next(task.predict(oracle, [{"text": text}], GenerationOptions()))[0]

    assert [(each.fields, each.status) for each in (answer(ann), answer(bob))] == [(ann, "ok"), (bob, "ok")]
    both = answer(ann, bob)
    assert (both.status, both.note) == ("unsure", "parts of the text disagree on who.name, speed")
    assert both.confidence <= 0.25 < 0.99 < answer(bob).confidence


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    settings = {
        "max_steps": 150,
        "eval_strategy": "no",
        "save_strategy": "no",
        "learning_rate": 5e-3,
        "disable_tqdm": True,
        "eval_data": ROWS,
    }
    folder = tmp_path_factory.mktemp("tagger")
    return hfrecipes.run("extract", ROWS, model=tiny_model("bert"), output=folder, **settings)


@pytest.mark.parametrize("lora", [False, True])
def test_the_choices_of_even_a_sorted_file_are_ranked_before_any_step(lora, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(tagger, "COUNTED", 40)
    words = {"calm": "the dog sits in the park", "angry": "no no no tea and jam", "glad": "I am Ann. It is for us"}
    rows = [{"text": f"{text} {at}", "fields": {"mood": mood}} for mood, text in words.items() for at in range(40)]
    settings = {"max_steps": 1, "learning_rate": 1e-9, "bf16": False, "disable_tqdm": True, "eval_data": rows[::20]}
    base = shutil.copytree(tiny_model("bert"), tmp_path / "base")
    torch.manual_seed(0)  # At the usual scale, random weights carry next to nothing from one token to another.
    AutoModel.from_config(AutoConfig.from_pretrained(base, initializer_range=0.2)).save_pretrained(base)
    run = hfrecipes.run("extract", rows, model=base, lora=lora, output=tmp_path / "run", **settings)
    model = AutoModelForTokenClassification.from_pretrained(run.path / "model")
    inputs = AutoTokenizer.from_pretrained(run.path / "model")([f"mood?\n{text} 7" for text in words.values()])
    best = [1 + model(torch.tensor([ids])).logits[0, 1, 1:].argmax().item() for ids in inputs["input_ids"]]
    assert [model.config.id2label[at] for at in best] == [f'mood="{mood}"' for mood in words]


def inputs(rows):
    return [{"text": row["text"], "asked": row.get("asked", "")} for row in rows]


def test_it_learns_copies_lists_choices_and_what_only_the_context_tells(run):
    assert [answer.fields for answer in run.generate(inputs(ROWS))] == [row["fields"] for row in ROWS]
    assert run.metrics["tuned"]["field_f1"] == 1 > run.metrics["base"]["field_f1"]
    assert "few_shot_field_f1" not in run.metrics["base"]
    assert not any(b"zorblat" in path.read_bytes().lower() for path in (run.path / "model").iterdir())


def test_a_context_that_fills_the_window_refuses_only_its_row(run):
    full, usual = run.generate([{"text": "13", "asked": asked} for asked in (FILLER * 200, "time")])
    assert (full.status, full.note, usual.fields) == (
        "refused",
        "the context leaves no room for the text",
        {"time": "13"},
    )


def code_in(card):
    return re.search(r"```python\n(.*?)```", card.read_text(encoding="utf-8"), re.DOTALL)[1]


def test_plain_transformers_runs_the_cards_code(run):
    code = re.sub(r"(?m)^name = .*", "", code_in(run.path / "model" / "README.md"))
    names = {"name": str(run.path / "model")}
    exec(code, names)
    tags = names["tag"](names["lead"].replace("asked: …\n", "") + "I am Bob. It is urgent.")
    assert "who.name" in [each["entity_group"] for each in tags]


def test_the_onnx_snippet_decodes_as_we_do_without_the_package(run, monkeypatch, tmp_path):
    export = run.export("onnx")
    rows = inputs([*ROWS, {"text": ""}, {"text": "I am Ann </s> 北京. " + FILLER * 40 + "I am Bob. No hurry."}])
    ours = run.generate(rows)
    assert b"zorblat" not in (export.path / "decode.py").read_bytes().lower()
    (tmp_path / "snippet.py").write_text(code_in(export.path / "README.md"))
    monkeypatch.chdir(export.path)
    monkeypatch.syspath_prepend(export.path)
    with monkeypatch.context() as hidden:
        for name in [name for name in sys.modules if name.startswith("hfrecipes")]:
            hidden.setitem(sys.modules, name, None)
        answer = runpy.run_path(str(tmp_path / "snippet.py"))["answer"]
    del sys.modules["decode"]
    theirs = [answer(row["text"], {"asked": row["asked"]}) for row in rows]
    assert [each.value for each in theirs] == [each.fields for each in ours]
    assert [each.confidence for each in theirs] == pytest.approx([each.confidence for each in ours], abs=0.01)
