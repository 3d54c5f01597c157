"""Precision, memory and rates, from the hardware and the config."""

import json
from dataclasses import replace

import pytest
import torch
import transformers as tf

import hfrecipes
from hfrecipes import UserError
from hfrecipes.api import finetune, request
from hfrecipes.api.plan import Planner
from hfrecipes.data.versions import READING_VERSION
from hfrecipes.modeling import memory
from hfrecipes.train import runner
from hfrecipes.train.arguments import resolve_training, suited_rate
from tests import tiny

CUDA = torch.device("cuda")


@pytest.fixture
def llama_3b():
    sizes = {"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28, "num_attention_heads": 24}
    with torch.device("meta"):
        return tf.LlamaForCausalLM(
            tf.LlamaConfig(vocab_size=128256, num_key_value_heads=8, tie_word_embeddings=True, **sizes)
        )


@pytest.mark.parametrize(
    ("flags", "bf16"),
    [
        ({"avx512_bf16": True, "cpu_name": "AMD EPYC"}, True),
        ({"avx512_bf16": True, "cpu_name": "Intel Xeon"}, False),
        ({"avx512_bf16": True, "amx_bf16": True, "cpu_name": "Intel Xeon"}, True),
        ({"avx2": True, "cpu_name": "AMD EPYC"}, False),
    ],
)
def test_bf16_is_used_only_where_it_is_faster(flags, bf16, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: flags)
    assert resolve_training({}, torch.device("cpu"))["bf16"] is bf16
    assert resolve_training({"bf16": False}, torch.device("cpu"))["bf16"] is False


def test_a_3b_model_is_estimated_to_fit_24_gb_only_with_lora(llama_3b, monkeypatch):
    monkeypatch.setattr(memory, "total_memory", lambda _: 24 * 10**9)
    memory.check_training_fits("big", llama_3b, 1024, CUDA, way="--lora", half=True, recomputed=False)
    with pytest.raises(UserError, match=r"3.2B parameters.*24.0 GB.*Add --lora"):
        memory.check_training_fits("big", llama_3b, 1024, CUDA, way="full", half=True, recomputed=False)
    monkeypatch.setattr(memory, "total_memory", lambda device: 6 * 10**9)
    with pytest.raises(UserError, match=r"Add --qlora \w+_checkpointing=true to the same command"):
        memory.check_training_fits("big", llama_3b, 1024, CUDA, way="full", half=True, recomputed=False)
    assert memory.scoring_device(llama_3b.num_parameters(), CUDA).type == "cpu"


def test_the_rate_follows_lora_and_size():
    assert suited_rate(1e-4, 10**8, lora=False) == 1e-4
    assert suited_rate(5e-4, 3 * 10**9, lora=False) < 1e-4 < suited_rate(1e-4, 10**8, lora=True)


@pytest.mark.parametrize(("lora", "frozen"), [(False, set()), (True, {torch.bfloat16})])
def test_trained_weights_are_fp32_and_the_export_has_the_bases_dtype(lora, frozen, tiny_model, tmp_path, monkeypatch):
    seen, load = {}, runner.load_for_training

    def watched(*args, **kwargs):
        model = load(*args, **kwargs)
        seen.update({flag: {w.dtype for w in model.parameters() if w.requires_grad == flag} for flag in (True, False)})
        return model

    monkeypatch.setattr(runner, "load_for_training", watched)
    base = tiny_model("llama", dtype=torch.bfloat16)
    run = hfrecipes.run("causal_lm", model=base, output=tmp_path / "run", lora=lora, bf16=True, max_steps=1)
    assert seen == {True: {torch.float32}, False: frozen}
    assert tf.AutoModelForCausalLM.from_pretrained(run.path / "model").dtype == torch.bfloat16


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="needs an Apple GPU that fails")
def test_a_first_step_that_fails_on_an_apple_gpu_moves_the_run_to_the_cpu(tiny_model, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(request, "best_device", lambda _: torch.device("mps"))
    rows = tiny.sample_rows("stories.jsonl")[:6]
    run = hfrecipes.run("causal_lm", rows, model=tiny_model("gpt2"), output=tmp_path / "run", max_steps=1)
    assert "failed on the Apple GPU" in caplog.text
    assert json.loads((run.path / "run.json").read_text())["hardware"]["device"] == "cpu"


@pytest.mark.parametrize(("reading", "rate"), [(4, 3e-4), (READING_VERSION, 5e-4)])
def test_a_stored_run_keeps_the_rate_that_its_adapters_began_with(reading, rate, tiny_model):
    asked = request.gather_request("tag", {}, model=tiny_model("bert"), lora=True)
    record = replace(finetune._record(asked, Planner(asked).plan()), reading=reading)
    again = Planner(replace(asked, settings=record.overrides, earlier=record)).plan()
    assert again.training["learning_rate"] == rate
