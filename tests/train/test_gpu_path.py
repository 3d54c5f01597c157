"""The path that a GPU takes, on a CPU that stands in for one."""

import os
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import transformers as tf

import hfrecipes
from hfrecipes import RecipeTrainer, RunFailed
from hfrecipes.compute import attention
from hfrecipes.compute.gpu import compiled, fused_norms
from hfrecipes.losses.infer import infer_loss
from hfrecipes.modeling.hardware import standing_in_for_gpu
from hfrecipes.train import runner
from tests import tiny
from tests.train.device_reads import DeviceReads


class Watching(tf.TrainerCallback):
    """From the end of the first step, which has the probes, to the end of the last, which is logged."""

    def __init__(self):
        self.reads = DeviceReads()

    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == 1:
            self.reads.mark(list(model.state_dict().values()))
            self.reads.__enter__()
        elif state.global_step == state.max_steps:
            self.reads.close()


@pytest.mark.parametrize(
    ("recipe", "family", "lora"),
    [("causal_lm", "llama", False), ("chat", "qwen2", True), ("mlm", "bert", False), ("text2text", "t5", False)],
)
@pytest.mark.slow_except("causal_lm", "chat")
def test_no_device_value_is_read_between_log_steps(recipe, family, lora, tiny_model, tmp_path, monkeypatch):
    watching, train = Watching(), RecipeTrainer.train
    monkeypatch.setattr(
        RecipeTrainer, "train", lambda self, **given: self.add_callback(watching) or train(self, **given)
    )
    settings = {"max_steps": 4, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 3, "bf16": False}
    settings |= {"data.eval_limit": 2, "objective.metrics": [], "disable_tqdm": True}
    settings |= {} if recipe == "mlm" else {"objective.generation.max_new_tokens": 2}
    try:
        with standing_in_for_gpu():
            hfrecipes.run(recipe, model=tiny_model(family), lora=lora, output=tmp_path / "run", **settings)
    finally:
        watching.reads.close()
    assert watching.reads.places == []


def trainer_for(model, folder, kind=RecipeTrainer, **settings):
    settings = {"max_steps": 4, "per_device_train_batch_size": 3, "use_cpu": True, "save_strategy": "no", **settings}
    rows = tiny.random_examples(model.config.model_type, [9, 30, 4, 17, 12, 25] * 3)
    return kind(model, tf.TrainingArguments(str(folder), disable_tqdm=True, **settings), tiny.collate, rows)


def test_the_count_sees_the_reads_of_a_plain_trainer(tmp_path):
    trainer = trainer_for(tiny.model_for("llama"), tmp_path, tf.Trainer)
    trainer.add_callback(watching := Watching())
    trainer.train()
    assert len(watching.reads.places) >= 9  # In each step it checks the mask, and the loss twice.


@pytest.mark.parametrize(("family", "by_length"), [("llama", True), ("gpt2", True), ("qwen2", True), ("gemma2", False)])
@pytest.mark.parametrize("recomputes", [False, True])
def test_attention_without_a_mask_gives_the_models_own_loss_and_gradients(family, by_length, recomputes, monkeypatch):
    model, rows, calls = tiny.model_for(family).train(), tiny.random_examples(family, [9, 30, 4]), []
    sum(tiny.naive_sums(model, row)[0] for row in rows).backward()
    expected = [weight.grad for weight in model.parameters()]
    model.zero_grad()
    if recomputes:
        model.gradient_checkpointing_enable()
    attend = attention._attend
    monkeypatch.setattr(attention, "_attend", lambda *given, **more: calls.append(1) or attend(*given, **more))
    with standing_in_for_gpu():
        infer_loss(model)().sums(tiny.collate(rows)).loss.backward()
    torch.testing.assert_close([weight.grad for weight in model.parameters()], expected, atol=2e-4, rtol=1e-3)
    assert bool(calls) == by_length  # Gemma's window is shorter than the rows.


def test_it_trains_to_the_weights_and_the_log_of_the_cpus_path(tmp_path):
    found = []
    for path in (nullcontext, standing_in_for_gpu):
        trainer = trainer_for(tiny.model_for("llama"), tmp_path, optim="sgd", learning_rate=0.1, logging_steps=2)
        with path():
            trainer.train()
        found.append([trainer.model.state_dict(), [each["perplexity"] for each in trainer.state.log_history[:2]]])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


def test_a_loss_that_is_not_finite_is_named_by_its_step_though_it_is_read_later(tmp_path):
    class Spoiling(tf.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            if state.global_step == 2:
                model.lm_head.weight.data.fill_(torch.nan)

    trainer = trainer_for(tiny.model_for("llama"), tmp_path, max_steps=5)
    trainer.add_callback(Spoiling())
    with standing_in_for_gpu(), pytest.raises(RunFailed, match="not finite at step 3"):
        trainer.train()


def test_layers_that_compile_wrongly_are_given_up(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda forward, **_: lambda *given, **more: forward(*given, **more).flip(1))
    model, ids = tiny.model_for("llama").train(), torch.tensor([[7, 8, 9]])
    expected = model(ids).logits
    with compiled(model) as remarks:
        assert "runs as it is" in remarks[0]
        assert torch.equal(model(ids).logits, expected)


def loss_and_gradients(model, rows):
    model.zero_grad()
    with standing_in_for_gpu():
        loss = infer_loss(model)().sums(tiny.collate(rows), 0.1).loss
        loss.backward()
    return loss.detach(), [weight.grad for weight in model.parameters()]


@pytest.mark.parametrize("family", ["gemma2", "bert", "t5"])
@pytest.mark.slow_except("gemma2")
def test_compiled_layers_and_loss_learn_the_same_and_only_in_training(family, monkeypatch):
    calls, own_compile = [], torch.compile

    def counting(graph, inputs):
        return lambda *given: calls.append(1) or graph(*given)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(own_compile, backend=counting))
    model, rows = tiny.model_for(family).train(), tiny.random_examples(family, [9, 30, 4])
    expected = loss_and_gradients(model, rows)
    with compiled(model) as remarks:
        calls.clear()
        torch.testing.assert_close(loss_and_gradients(model, rows), expected, atol=1e-5, rtol=1e-4)
        assert (remarks, len(calls) > model.config.num_hidden_layers) == ([], True)
        calls.clear()
        with torch.no_grad():
            infer_loss(model.eval())().sums(tiny.collate(rows))
    assert not calls
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize(("family", "is_fused"), [("llama", True), ("t5", True), ("gemma2", False), ("gpt2", False)])
def test_fused_norms_give_the_models_own_loss_and_gradients(family, is_fused):
    model, rows = tiny.model_for(family).train(), tiny.random_examples(family, [9, 30, 4])
    for name, weight in model.named_parameters():
        if "norm" in name:
            torch.nn.init.normal_(weight, 1.0, 0.3)
    expected = loss_and_gradients(model, rows)
    with fused_norms(model):
        assert any("forward" in vars(module) for module in model.modules()) == is_fused
        torch.testing.assert_close(loss_and_gradients(model, rows), expected, atol=2e-4, rtol=1e-3)


def test_cudnn_plans_no_attention_in_a_run_and_is_left_as_it_was(tiny_model, tmp_path, monkeypatch):
    enabled, own = set(), tf.models.llama.modeling_llama.LlamaAttention.forward

    def forward(self, hidden_states, *given, **more):
        if hidden_states.shape[:2].numel() > 30:  # Probes have a few tokens, in a few shapes.
            enabled.add(torch.backends.cuda.cudnn_sdp_enabled())
        return own(self, hidden_states, *given, **more)

    monkeypatch.setattr(tf.models.llama.modeling_llama.LlamaAttention, "forward", forward)
    settings = {"max_steps": 2, "eval_steps": 1, "data.limit": 8, "data.eval_limit": 4}
    settings |= {"objective.generation.max_new_tokens": 2}
    hfrecipes.run("prefer", model=tiny_model("llama"), output=tmp_path / "run", **settings)
    assert enabled == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_full_determinism_holds_for_the_reference_too(tiny_model, tmp_path, monkeypatch):
    seen, with_reference = [], runner.with_reference
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    monkeypatch.setattr(
        runner,
        "with_reference",
        lambda *given: seen.append(torch.are_deterministic_algorithms_enabled()) or with_reference(*given),
    )
    settings = {"max_steps": 1, "data.limit": 8, "data.eval_limit": 2, "objective.generation.max_new_tokens": 2}
    try:
        hfrecipes.run("prefer", model=tiny_model("llama"), output=tmp_path / "run", full_determinism=True, **settings)
    finally:
        torch.use_deterministic_algorithms(False)
    assert set(seen) == {True}
