"""Adapters on a base in four bits."""

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit
from bitsandbytes.nn import Linear4bit
from peft import PeftModel

import hfrecipes
from hfrecipes.train.runner import load_for_training
from tests import tiny
from tests.api.test_faults import weights
from tests.tasks.helpers import batch_of, plan_for

ROWS = [{"source": ", ".join(row["keywords"]), "target": row["text"]} for row in tiny.sample_rows("keywords.jsonl")[:8]]


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
def test_the_loss_is_that_of_the_plain_model_with_its_weights_rounded(family, tiny_model):
    plan = plan_for("text2text", ROWS, **{"model.name": tiny_model(family), "lora.quantized": True})
    model, plain = (
        load_for_training(plan.train, torch.float32),
        tiny.auto_class(family).from_pretrained(tiny_model(family)),
    )
    layers = {path: layer for path, layer in model.get_base_model().named_modules() if type(layer) is Linear4bit}
    assert len(layers) >= 8
    for path, layer in layers.items():
        rounded = dequantize_4bit(layer.weight.data, layer.weight.quant_state)
        plain.get_submodule(path.removesuffix(".base_layer")).weight.data = rounded.T if family == "gpt2" else rounded
    batch = batch_of(plan.train)
    sums = plan.task.loss(model).sums(batch)
    assert (sums.loss / sums.examples["count"].sum()).item() == pytest.approx(plain(**batch).loss.item(), rel=1e-4)
    sums.loss.backward()
    assert all(weight.grad.any() for name, weight in model.named_parameters() if "lora_B" in name)


def test_it_resumes_exactly_and_exports_the_adapter_merged_into_the_whole_base(tiny_model, tmp_path):
    settings = {"model": tiny_model("llama"), "qlora": True, "lr_scheduler_type": "constant", "warmup_steps": 0}
    settings |= {
        "eval_data": ROWS[:2],
        "eval_steps": 2,
        "objective.metrics": [],
        "learning_rate": 1e-2,
        "disable_tqdm": True,
    }
    whole = hfrecipes.run("text2text", ROWS, output=tmp_path / "whole", max_steps=4, **settings)
    hfrecipes.run("text2text", ROWS, output=tmp_path / "parts", max_steps=2, **settings)
    hfrecipes.run("text2text", ROWS, output=tmp_path / "parts", max_steps=4, resume=True, **settings)
    torch.testing.assert_close(weights(tmp_path / "parts"), weights(whole.path), rtol=0, atol=0)
    auto, ids = tiny.auto_class("llama"), torch.tensor([[7, 8, 9]])
    adapted = PeftModel.from_pretrained(auto.from_pretrained(tiny_model("llama")), whole.path / "adapter")
    torch.testing.assert_close(
        auto.from_pretrained(whole.path / "model")(ids).logits, adapted(ids).logits, atol=1e-4, rtol=1e-4
    )
    assert whole.evaluate()["loss"] == pytest.approx(whole.metrics["tuned"]["loss"])
    assert whole.metrics["tuned"]["loss"] < whole.metrics["base"]["loss"]
