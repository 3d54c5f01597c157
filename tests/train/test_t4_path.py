"""fp16 with loss scaling, as on a card with no bf16 and no flash kernel."""

import json
import logging

import pytest
import torch
import transformers as tf

import hfrecipes
from hfrecipes import RunFailed, UserError
from hfrecipes.compute import attention
from hfrecipes.losses.infer import infer_loss
from hfrecipes.modeling import memory
from hfrecipes.train import runner
from hfrecipes.train.arguments import resolve_training
from tests import tiny
from tests.train.t4 import as_on_a_t4
from tests.train.test_gpu_path import trainer_for

QUICK = {"max_steps": 3, "per_device_train_batch_size": 4, "data.limit": 16, "data.eval_limit": 4, "warmup_steps": 0}
WRITER = {"objective.generation.max_new_tokens": 2, "objective.metrics": []}


@pytest.mark.parametrize(
    ("recipe", "family", "settings"),
    [
        ("causal_lm", "llama", WRITER),
        ("prefer", "llama", WRITER | {"lora": True}),
        ("classify", "bert", {"lora": True, "data": "sample:reviews"}),
    ],
)
@pytest.mark.slow_except("causal", "classify")
def test_a_run_says_fp16_and_learns_what_fp32_does(recipe, family, settings, tiny_model, tmp_path, caplog, monkeypatch):
    settings = QUICK | settings | {"model": tiny_model(family), "optim": "sgd", "learning_rate": 0.05}
    monkeypatch.setattr(attention, "_attend", None)
    exact = hfrecipes.run(recipe, output=tmp_path / "fp32", bf16=False, **settings)
    with as_on_a_t4(), caplog.at_level(logging.INFO, "hfrecipes"):
        half = hfrecipes.run(recipe, output=tmp_path / "fp16", **settings)
    assert "in fp16." in caplog.text
    assert half.metrics["train"]["precision"] == "fp16"
    assert list(half.path.glob("checkpoints/*/scaler.pt"))
    gain = exact.metrics["base"]["loss"] - exact.metrics["tuned"]["loss"]
    assert half.metrics["tuned"]["loss"] == pytest.approx(exact.metrics["tuned"]["loss"], abs=0.1 * abs(gain) + 1e-3)


def test_its_checkpoint_resumes_in_another_precision_and_its_frozen_weights_are_fp16(tiny_model, tmp_path, monkeypatch):
    frozen, load = [], runner.load_for_training

    def watched(*args, **kwargs):
        model = load(*args, **kwargs)
        frozen.append({weight.dtype for weight in model.parameters() if not weight.requires_grad})
        return model

    monkeypatch.setattr(runner, "load_for_training", watched)
    settings = QUICK | WRITER | {"model": tiny_model("llama"), "lora": True, "output": tmp_path / "run"}
    with as_on_a_t4():
        hfrecipes.run("causal_lm", **settings)
    resumed = hfrecipes.run("causal_lm", resume=True, **settings | {"max_steps": 5})
    assert frozen[0] == {torch.float16}
    assert resumed.metrics["train"]["steps"] == 5
    assert resumed.metrics["train"]["precision"] != "fp16"


def test_a_model_that_overflows_trains_in_fp32_whatever_its_family(tmp_path, caplog):
    model = tiny.model_for("llama")
    model.model.layers[0].mlp.down_proj.weight.data *= 1e5
    model.save_pretrained(tmp_path / "loud")
    tiny.tokenizer_for("llama").save_pretrained(tmp_path / "loud")
    settings = QUICK | WRITER | {"model": tmp_path / "loud", "output": tmp_path / "run"}
    with as_on_a_t4(), caplog.at_level(logging.INFO, "hfrecipes"):
        with pytest.raises(UserError, match=r"overflows in fp16. Leave fp16=true out"):
            hfrecipes.run("causal_lm", fp16=True, **settings)
        assert hfrecipes.run("causal_lm", **settings).metrics["train"]["precision"] == "fp32"
    assert "so it trains in fp32" in caplog.text


def test_the_chunked_head_is_finite_and_right_wherever_plain_autocast_is():
    model = tiny.model_for("llama").train()
    model.model.norm.weight.data *= 30
    model.lm_head.weight.data /= 30
    batch = tiny.collate([{"input_ids": [7] * 9, "attention_mask": [1] * 9, "labels": [9] * 9}] * 384)
    with as_on_a_t4(), torch.autocast("cpu", torch.float16):
        loss = infer_loss(model)()
        ours, plain = loss.sums(batch).loss / loss.count(batch), model(**batch).loss
    assert loss.tokens.head
    found, expected = (torch.autograd.grad(64 * each, list(model.parameters())) for each in (ours, plain))
    found, expected = (torch.nn.utils.parameters_to_vector(each) for each in (found, expected))
    assert (found - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_step_that_overflows_is_taken_again_and_not_skipped(accumulation, tmp_path):
    settings = {"optim": "sgd", "learning_rate": 0.1, "max_steps": 2, "gradient_accumulation_steps": accumulation}
    exact = trainer_for(tiny.model_for("llama"), tmp_path, **settings)
    exact.train()
    with as_on_a_t4(first_scale=2.0**24):
        half = trainer_for(tiny.model_for("llama"), tmp_path, fp16=True, **settings)
        half.train()
    assert half.accelerator.scaler.get_scale() < 2.0**20
    torch.testing.assert_close(half.model.state_dict(), exact.model.state_dict(), atol=3e-4, rtol=0)


def test_a_gradient_that_is_never_finite_fails_the_run_with_advice_that_a_t4_can_follow(tmp_path):
    model = tiny.model_for("llama")
    model.model.norm.weight.register_hook(lambda gradient: gradient * torch.inf)
    with as_on_a_t4(first_scale=4.0), pytest.raises(RunFailed, match=r"not finite at step 1.*fp16=false"):
        trainer_for(model, tmp_path, fp16=True).train()
    with as_on_a_t4():
        training = resolve_training({"fp16": False}, torch.device("cpu"))
    assert not training["fp16"]
    assert not training["bf16"]


def test_a_3b_model_fits_its_memory_under_lora(monkeypatch):
    monkeypatch.setattr(memory, "total_memory", lambda device: 15_360 * 2**20)
    sizes = {"hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36, "num_attention_heads": 16}
    with torch.device("meta"):
        model = tf.Qwen2ForCausalLM(tf.Qwen2Config(**sizes, num_key_value_heads=2, tie_word_embeddings=True))
    memory.check_training_fits("3B", model, 512, torch.device("cuda"), way="--lora", half=True, recomputed=False)
    with pytest.raises(UserError, match="--qlora"):
        memory.check_training_fits("3B", model, 512, torch.device("cuda"), way="--lora", half=False, recomputed=False)


@pytest.mark.parametrize("given_by", ["setting", "launcher"])
def test_deepspeeds_stage_3_is_refused_before_training(given_by, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    (tmp_path / "zero.json").write_text(json.dumps({"zero_optimization": {"stage": 3}}))
    if given_by == "launcher":
        monkeypatch.setenv("ACCELERATE_DEEPSPEED_ZERO_STAGE", "3")
    given = {"deepspeed": str(tmp_path / "zero.json")} if given_by == "setting" else {}
    with pytest.raises(UserError, match=r"stage 3.*fsdp=true"):
        resolve_training(given, torch.device("cuda"))
