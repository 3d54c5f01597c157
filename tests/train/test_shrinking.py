import itertools
import shutil

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

import hfrecipes
from hfrecipes import UserError
from hfrecipes.modeling.parts import Kept, Parts
from hfrecipes.train.pruning import MARGIN
from tests import tiny

TICKETS = tiny.sample_rows("tickets.jsonl")[:40]
QUICK = {"max_steps": 6, "learning_rate": 3e-3, "disable_tqdm": True, "per_device_train_batch_size": 4}
UNITS = {"distilbert": "hidden_dim", "gpt2": "n_inner", "bert": "intermediate_size"}
HALF = QUICK | {"pruning.speedup": 2}


pytestmark = pytest.mark.usefixtures("speed_follows_size")


def test_removing_units_and_heads_is_switching_them_off():
    model = tiny.model_for("llama", head_dim=8, num_attention_heads=4, num_key_value_heads=2)
    units = torch.stack([torch.arange(0, 64, 2), torch.arange(32)])
    smaller = Parts(model).keeping(Kept([0, 1], {"feed-forward units": units, "heads": torch.tensor([[1], [0]])}))
    with torch.no_grad():
        first, second = model.model.layers
        first.mlp.down_proj.weight[:, 1::2], second.mlp.down_proj.weight[:, 32:] = 0, 0
        first.self_attn.o_proj.weight[:, :16], second.self_attn.o_proj.weight[:, 16:] = 0, 0
    ids = torch.arange(10, 20)[None]
    assert (smaller.config.intermediate_size, smaller.config.num_attention_heads) == (32, 2)
    torch.testing.assert_close(smaller(ids).logits, model(ids).logits)


@pytest.mark.slow
def test_a_layer_that_does_nothing_goes_first(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("llama", num_hidden_layers=4), tmp_path / "base")
    model = tf.AutoModelForCausalLM.from_pretrained(folder)
    rows = [{"text": "The cat sat on the mat. " * 4}] * 8
    ids = tf.AutoTokenizer.from_pretrained(folder)(rows[0]["text"], return_tensors="pt").input_ids
    idle = [model.model.layers[2].mlp.down_proj.weight, model.model.layers[2].self_attn.o_proj.weight]
    for weight in idle:
        weight.requires_grad_(False).zero_()
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for _ in range(10):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    settings = QUICK | {"pruning.speedup": 2, "model": folder, "teacher": folder, "max_steps": 1, "learning_rate": 1e-9}
    run = hfrecipes.run("causal_lm", rows, eval_data=rows, output=tmp_path / "run", **settings)
    kept = tf.AutoModelForCausalLM.from_pretrained(run.path / "model").model.layers
    assert min(float(layer.self_attn.o_proj.weight.detach().abs().max()) for layer in kept) > 0.1


@pytest.mark.parametrize(("recipe", "family"), [("prune", "distilbert"), ("causal_lm", "gpt2"), ("mlm", "bert")])
@pytest.mark.slow_except("prune")
def test_the_export_is_a_plain_smaller_model_beside_the_dense_one(recipe, family, tiny_model, tmp_path):
    base = tiny_model(family, num_hidden_layers=3, **{UNITS[family]: 8})
    run = hfrecipes.run(recipe, TICKETS, model=base, output=tmp_path / "run", **HALF)
    auto = tf.AutoModelForSequenceClassification if recipe == "prune" else tiny.auto_class(family)
    model, found = auto.from_pretrained(run.path / "model", output_loading_info=True)
    dense = auto.from_pretrained(run.path / "dense" / "model")
    assert not any(found.values())
    assert dense.num_parameters(exclude_embeddings=True) >= 2 * model.num_parameters(exclude_embeddings=True)
    size = run.metrics["size"]
    assert (size["weights"], size["dense_weights"]) == (model.num_parameters(), dense.num_parameters())
    for page in ("model/README.md", "report.html"):
        assert "times as fast" in (run.path / page).read_text()
    if recipe == "prune":
        plain = hfrecipes.run(
            "prune", TICKETS, model=base, output=tmp_path / "plain", **QUICK, **{"pruning.sparsity": 0}
        )
        assert run.metrics["base"]["dense_accuracy"] == plain.metrics["base"]["dense_accuracy"]


@pytest.mark.slow
def test_no_more_is_removed_than_the_speed_needs(tiny_model, tmp_path):
    base = tiny_model("bert", num_hidden_layers=3, intermediate_size=96)
    run = hfrecipes.run("prune", TICKETS, model=base, output=tmp_path / "run", **HALF)
    config = tf.AutoConfig.from_pretrained(run.path / "model")
    config.intermediate_size += 96 // 24
    wider = tf.AutoModelForSequenceClassification.from_config(config).num_parameters(exclude_embeddings=True)
    dense = tf.AutoModelForSequenceClassification.from_pretrained(run.path / "dense" / "model")
    assert dense.num_parameters(exclude_embeddings=True) / wider < 2 * MARGIN <= run.metrics["size"]["speedup"]["alone"]


@pytest.mark.parametrize("stage", ["dense", "pruned"])
@pytest.mark.slow
def test_a_run_that_broke_in_either_stage_ends_with_the_same_weights(stage, tiny_model, tmp_path, monkeypatch):
    settings = HALF | {"model": tiny_model("bert", intermediate_size=8, num_hidden_layers=3), "save_steps": 2}
    whole = hfrecipes.run("prune", TICKETS, output=tmp_path / "whole", **settings)
    step, taken = hfrecipes.RecipeTrainer.training_step, itertools.count()

    def failing(*arguments):
        if next(taken) == (3 if stage == "dense" else 9):
            raise MemoryError
        return step(*arguments)

    with monkeypatch.context() as patch, pytest.raises(hfrecipes.RunFailed, match="Step 2 is saved"):
        patch.setattr(hfrecipes.RecipeTrainer, "training_step", failing)
        hfrecipes.run("prune", TICKETS, output=tmp_path / "broken", **settings)
    again = hfrecipes.run("prune", TICKETS, output=tmp_path / "broken", resume=True, **settings)
    weights = [load_file(run.path / "model" / "model.safetensors") for run in (whole, again)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("recipe", "family", "wanted", "reason"),
    [("prune", "bert", 50, "out of reach"), ("text2text", "t5", 2, "one stack")],
)
def test_what_cannot_be_had_is_refused_before_training(recipe, family, wanted, reason, tiny_model, tmp_path):
    with pytest.raises(UserError, match=reason):
        hfrecipes.run(recipe, model=tiny_model(family), output=tmp_path / "run", **{"pruning.speedup": wanted})
    assert not (tmp_path / "run" / "dense").exists()
