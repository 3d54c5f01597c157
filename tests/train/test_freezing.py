"""`freeze`, `dropout` and `fewest_steps`, and the short runs that take them unasked."""

import pytest
import torch
from safetensors.torch import load_file

import hfrecipes
from hfrecipes import UserError
from hfrecipes.api import defaults, plan
from hfrecipes.api.request import gather_request
from hfrecipes.tasks.tag import task as tag
from hfrecipes.train.runner import load_for_training
from tests import tiny

ROWS = [{"text": row["text"]} for row in tiny.sample_rows("sentences.jsonl")[:40]]


def plan_of(recipe, rows, **settings):
    return plan.Planner(gather_request(recipe, settings, data=rows)).plan()


@pytest.mark.parametrize(
    ("settings", "batch"),
    [
        ({}, 1),
        ({"fewest_steps": 12}, 2),
        ({"fewest_steps": 12, "num_train_epochs": 1.5}, 4),
        ({"fewest_steps": 8, "gradient_accumulation_steps": 2}, 2),
        ({"fewest_steps": 2}, 4),
        ({"fewest_steps": "none"}, 4),
        ({"per_device_train_batch_size": 3}, 3),
        ({"max_steps": 2}, 4),
    ],
)
def test_the_batch_shrinks_until_the_run_has_its_fewest_steps(settings, batch, tiny_model):
    planned = plan_of("causal_lm", ROWS, **{"model.name": str(tiny_model("gpt2"))} | settings)
    assert len(planned.train) == 32
    assert planned.training["per_device_train_batch_size"] == batch
    assert planned.train.recipe.training["per_device_train_batch_size"] == batch


@pytest.mark.parametrize("settings", [{"fewest_steps": 0}, {"fewest_steps": 9, "max_steps": 4}])
def test_fewest_steps_is_refused_where_it_would_do_nothing(settings, tiny_model):
    with pytest.raises(UserError, match="fewest_steps"):
        plan_of("causal_lm", ROWS, **{"model.name": str(tiny_model("gpt2"))} | settings)


def test_only_the_upper_layers_change_and_a_vocabulary_that_has_to(tiny_model, tmp_path):
    """A random model has not learned its end token."""
    base, settings = tiny_model("llama"), {"max_steps": 2, "warmup_steps": 0, "objective.generation.max_new_tokens": 1}
    run = hfrecipes.run("causal_lm", ROWS, model=base, output=tmp_path / "run", freeze=0.5, **settings)
    before, after = (load_file(f"{folder}/model.safetensors") for folder in (base, run.path / "model"))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if not name.startswith("model.layers.0.")}


def test_half_of_an_encoder_decoder_is_its_encoder(tiny_model):
    settings = {"model.name": str(tiny_model("t5")), "freeze": 0.5, "dropout": False}
    model = load_for_training(plan_of("keywords2text", ROWS, **settings).train, torch.float32).train()
    trained = {name.rpartition(".block.")[0] or name for name, each in model.named_parameters() if each.requires_grad}
    assert trained == {"decoder", "decoder.final_layer_norm.weight"}
    ids = torch.tensor([[5, 6, 7]])
    assert model(input_ids=ids, labels=ids).loss == model(input_ids=ids, labels=ids).loss


@pytest.mark.parametrize(
    ("settings", "tokens", "expected"),
    [
        ({}, 10**6, {"freeze": 0, "dropout": False}),
        ({"dropout": True}, 10**6, {"freeze": 0}),
        ({}, 100, {}),
        ({"freeze": "none"}, 10**6, {}),
        ({"lora.r": 2}, 10**6, {}),
        ({"model.new_tokens": ["<new>"]}, 10**6, {}),
    ],
)
def test_a_short_run_takes_them_unless_it_needs_every_layer(settings, tokens, expected, tiny_model, monkeypatch):
    monkeypatch.setattr(defaults, "SMALL_MODEL", 0)
    monkeypatch.setattr(defaults, "SHORT_RUN_TOKENS", tokens)
    planned = plan_of("causal_lm", ROWS, **{"model.name": str(tiny_model("gpt2")), "fewest_steps": "none"} | settings)
    assert {key: value for key, value in planned.chosen.items() if "." not in key} == expected
    assert planned.training.items() >= expected.items()


@pytest.mark.parametrize(
    ("recipe", "family", "rows", "expected"),
    [
        ("table2text", "t5", 60, {"num_train_epochs": 12, "freeze": 0, "dropout": False}),
        ("table2text", "t5", 260, {"freeze": 0, "dropout": False}),
        ("table2text", "llama", 260, {}),
        ("text2text", "t5", 260, {}),
    ],
)
def test_a_t5_learns_a_table_with_no_dropout_and_few_rows_get_more_epochs(
    recipe, family, rows, expected, tiny_model, monkeypatch
):
    monkeypatch.setattr(defaults, "SMALL_MODEL", 0)
    data = tiny.sample_rows("catalogue.jsonl")[:rows]
    if recipe == "text2text":
        data = [{"source": row["name"], "target": row["text"]} for row in data]
    planned = plan_of(recipe, data, **{"model.name": str(tiny_model(family))})
    assert {key: value for key, value in planned.chosen.items() if "." not in key} == expected


@pytest.mark.parametrize(
    ("layers", "settings", "rate"), [(1, {}, 1e-4), (6, {}, 3e-4), (6, {"learning_rate": 2e-5}, 2e-5)]
)
def test_a_shallow_tagger_takes_a_higher_rate_unless_one_is_given(layers, settings, rate, tiny_model, monkeypatch):
    monkeypatch.setattr(defaults, "SMALL_MODEL", 0)
    monkeypatch.setattr(tag, "_SHALLOW_LAYERS", layers)
    planned = plan_of("tag", None, **{"model.name": str(tiny_model("bert"))} | settings)
    assert (planned.training["freeze"], planned.training["learning_rate"]) == (0.5, rate)


@pytest.mark.parametrize("settings", [{"freeze": 1}, {"freeze": 0.5, "lora.r": 2}])
def test_it_is_refused_where_it_cannot_work(settings, tiny_model):
    with pytest.raises(UserError, match="freeze is"):
        plan_of("causal_lm", ROWS, **{"model.name": str(tiny_model("gpt2"))} | settings)
