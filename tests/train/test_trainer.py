"""RecipeTrainer in someone's own script."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as tf
from datasets import Dataset
from peft import LoraConfig, get_peft_model

from hfrecipes import RecipeTrainer, RunFailed, UserError
from tests import tiny

LENGTHS = [40, 3, 17, 5, 29, 8, 4, 11]


def build(model, rows, folder, kind=RecipeTrainer, extra=None, **settings):
    """Plain SGD at rate 1, so that a step's change in the weights is its gradient."""
    defaults = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1, "logging_steps": 1}
    defaults |= {"lr_scheduler_type": "constant", "save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
    arguments = tf.TrainingArguments(str(folder), **defaults | settings)
    data = Dataset.from_list(rows)
    return kind(
        model, arguments, **{"data_collator": tiny.collate, **(extra or {})}, train_dataset=data, eval_dataset=data
    )


def naive_step(family, rows):
    model = tiny.model_for(family)
    losses, hits, counts = zip(*(tiny.naive_sums(model, row) for row in rows), strict=True)
    loss = sum(losses) / sum(counts)
    loss.backward()
    torch.optim.SGD(model.parameters(), 1.0).step()
    return model.state_dict(), loss.item(), sum(hits) / sum(counts)


@pytest.mark.parametrize("family", tiny.ALL)
@pytest.mark.parametrize(("batch", "accumulation"), [(8, 1), (2, 4), (3, 3)])
def test_a_step_is_the_same_however_it_is_accumulated(family, batch, accumulation, tmp_path):
    rows, model = tiny.random_examples(family, LENGTHS), tiny.model_for(family)
    trainer = build(model, rows, tmp_path, per_device_train_batch_size=batch, gradient_accumulation_steps=accumulation)
    trainer.train()
    weights, loss, accuracy = naive_step(family, rows)
    torch.testing.assert_close(model.state_dict(), weights, rtol=1e-4, atol=2e-5)
    logged = trainer.state.log_history[0]
    assert (logged["loss"], logged["perplexity"]) == pytest.approx((loss, math.exp(loss)), rel=1e-4)
    assert logged["accuracy"] == pytest.approx(accuracy)


@pytest.mark.parametrize("family", ["gpt2", "bert", "t5", "bart"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_step_split_by_the_token_budget_is_the_same_step(family, checkpointing, tmp_path, monkeypatch):
    monkeypatch.setattr("hfrecipes.train.trainer.token_budget", lambda *_, half: 30)
    rows, model = tiny.random_examples(family, LENGTHS), tiny.model_for(family)
    build(model, rows, tmp_path, **{tiny.CHECKPOINTING: checkpointing}).train()
    torch.testing.assert_close(model.state_dict(), naive_step(family, rows)[0], rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("family", tiny.ALL)
def test_metrics_do_not_depend_on_the_batch_size_or_on_training_in_bf16(family, tmp_path):
    rows = tiny.random_examples(family, LENGTHS * 2 + [6])
    _, loss, accuracy = naive_step(family, rows)
    for size in (1, 3, 16):
        metrics = build(
            tiny.model_for(family), rows, tmp_path, per_device_eval_batch_size=size, bf16=size == 3
        ).evaluate()
        assert (metrics["eval_loss"], metrics["eval_perplexity"]) == pytest.approx((loss, math.exp(loss)), rel=1e-5)
        assert metrics["eval_accuracy"] == pytest.approx(accuracy)


def test_training_in_bf16_really_is_autocast(tmp_path):
    model, seen = tiny.model_for("llama"), set()
    layer = model.model.layers[0].mlp.up_proj
    layer.register_forward_hook(lambda module, _, output: seen.add((module.training, output.dtype)))
    build(model, tiny.random_examples("llama", LENGTHS), tmp_path, bf16=True, eval_strategy="steps").train()
    assert seen == {(True, torch.bfloat16), (False, torch.float32)}


def test_example_sums_keep_the_order_under_length_grouping(tmp_path):
    rows, model = tiny.random_examples("bart", [300, 3, 170, 5]), tiny.model_for("bart")
    trainer = build(model, rows, tmp_path, train_sampling_strategy="group_by_length")
    expected = [tiny.naive_sums(model, row)[0].item() for row in rows]
    trainer.evaluate()
    assert torch.cat([each.examples["loss"] for each in trainer._evaluated]).tolist() == pytest.approx(
        expected, rel=1e-5
    )


@pytest.mark.parametrize("family", tiny.ALL)
@pytest.mark.slow_except("gpt2", "t5")
def test_evaluation_memory_stays_flat_with_ten_times_the_rows(family, tmp_path):
    def peak(copies):
        trainer = build(tiny.model_for(family), tiny.random_examples(family, LENGTHS) * copies, tmp_path)
        with torch.profiler.profile(profile_memory=True) as profile:
            trainer.evaluate()
        events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
        return int(
            torch.tensor([event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]).cumsum(0).max()
        )

    assert 100_000 < peak(10) < 1.1 * peak(1)


def test_a_documentation_script_needs_only_its_import_changed(tmp_path):
    def script(kind):
        tokenizer, model = tiny.tokenizer_for("llama"), tiny.model_for("llama")
        data = Dataset.from_list(tiny.sample_rows("keywords.jsonl")[:24]).map(lambda row: tokenizer(row["text"]))
        trainer = kind(
            model=model,
            args=tf.TrainingArguments(str(tmp_path), learning_rate=1e-3, eval_strategy="epoch", use_cpu=True),
            train_dataset=data,
            eval_dataset=data,
            processing_class=tokenizer,
            data_collator=tf.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        )
        return trainer.train().metrics, trainer.evaluate(), model

    stock_train, _, stock_model = script(tf.Trainer)
    train, evaluation, model = script(RecipeTrainer)
    assert train["train_loss"] == pytest.approx(stock_train["train_loss"], rel=1e-4)
    torch.testing.assert_close(model.state_dict(), stock_model.state_dict(), rtol=1e-2, atol=2e-4)
    assert evaluation["eval_perplexity"] == pytest.approx(math.exp(evaluation["eval_loss"]))
    assert 0 < evaluation["eval_accuracy"] < 1
    assert json.loads((tmp_path / "checkpoint-9" / "config.json").read_text())["use_cache"] is True


def test_compute_metrics_and_predict_still_get_logits(tmp_path):
    rows = tiny.random_examples("llama", LENGTHS)
    extra = {"compute_metrics": lambda found: {"width": found.predictions.shape[-1], "accuracy": 2.0}}
    trainer = build(tiny.model_for("llama"), rows, tmp_path, extra=extra)
    metrics = trainer.evaluate()
    assert (metrics["eval_width"], metrics["eval_accuracy"]) == (640, 2.0)
    assert metrics["eval_loss"] == pytest.approx(naive_step("llama", rows)[1], rel=1e-5)
    assert trainer.predict(trainer.eval_dataset).predictions.shape == (8, 40, 640)


@pytest.mark.parametrize(
    ("kind", "classes", "label"),
    [
        (tf.AutoModelForSequenceClassification, 3, lambda length: length % 3),
        (tf.AutoModelForSequenceClassification, 1, lambda length: length / 10),
        (tf.AutoModelForSequenceClassification, 2, lambda length: [float(length % 2), 1.0]),
        (tf.AutoModelForTokenClassification, 3, lambda length: [-100] + [length % 3] * (length - 1)),
    ],
)
def test_classifiers_train_as_under_the_stock_trainer(kind, classes, label, tmp_path):
    rows = [row | {"labels": label(len(row["input_ids"]))} for row in tiny.random_examples("bert", LENGTHS)]
    collators = {tf.AutoModelForTokenClassification: tf.DataCollatorForTokenClassification}
    extra = {"data_collator": collators.get(kind, tf.DataCollatorWithPadding)(tiny.tokenizer_for("bert"))}
    results = []
    for trainer_class in (tf.Trainer, RecipeTrainer):
        torch.manual_seed(0)
        model = kind.from_config(tiny.config_for("bert", num_labels=classes))
        trainer = build(model, rows, tmp_path, trainer_class, extra, learning_rate=0.01)
        trainer.train()
        results.append((model.state_dict(), trainer.evaluate()))
    torch.testing.assert_close(results[1][0], results[0][0], rtol=1e-4, atol=1e-6)
    assert results[1][1]["eval_loss"] == pytest.approx(results[0][1]["eval_loss"], rel=1e-4)
    assert ("eval_accuracy" in results[1][1]) == (classes > 1)


def test_a_peft_model_and_model_init_both_train(tmp_path):
    rows = tiny.random_examples("llama", LENGTHS)
    adapted = get_peft_model(tiny.model_for("llama"), LoraConfig(task_type="CAUSAL_LM"))
    for model, extra in ((adapted, None), (None, {"model_init": lambda: tiny.model_for("llama")})):
        trainer = build(model, rows, tmp_path, extra=extra, learning_rate=0.1, max_steps=3)
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        assert trainer.evaluate()["eval_loss"] < before


def test_what_it_cannot_honour_is_refused_when_it_is_built(tmp_path):
    rows = tiny.random_examples("bert", LENGTHS)

    class OwnLoss(RecipeTrainer):
        def compute_loss(self, *args, **kwargs):
            return 0

    with pytest.raises(UserError, match=r"overridden compute_loss.*compute_loss_func"):
        build(tiny.model_for("bert"), rows, tmp_path, OwnLoss)
    with pytest.raises(UserError, match="BertForQuestionAnswering"):
        build(tf.AutoModelForQuestionAnswering.from_config(tiny.config_for("bert")), rows, tmp_path)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_compute_loss_func_trains_and_evaluates_as_in_the_stock_trainer(accumulation, tmp_path):
    def focal(outputs, labels, num_items_in_batch=None):
        losses = torch.nn.functional.cross_entropy(outputs.logits.transpose(1, 2), labels, reduction="none")
        return ((1 - (-losses).exp()) ** 2 * losses).sum() / (num_items_in_batch or (labels != -100).sum()) / 3

    rows, results = tiny.random_examples("bert", LENGTHS), []
    settings = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": accumulation}
    for kind in (RecipeTrainer, tf.Trainer):
        trainer = build(tiny.model_for("bert"), rows, tmp_path, kind, {"compute_loss_func": focal}, **settings)
        trainer.train()
        results.append((trainer.model.state_dict(), trainer.state.log_history[0]["loss"], trainer.evaluate()))
    (weights, logged, metrics), (stock_weights, stock_logged, stock_metrics) = results
    torch.testing.assert_close(weights, stock_weights)
    assert (logged, metrics["eval_loss"]) == pytest.approx((stock_logged, stock_metrics["eval_loss"]), rel=1e-4)
    assert math.log(metrics["eval_perplexity"]) > 2 * metrics["eval_loss"]


def test_a_loss_that_is_not_finite_stops_training(tmp_path):
    model = tiny.model_for("gpt2")
    model.transformer.ln_f.weight.data[0] = math.nan
    with pytest.raises(RunFailed, match="not finite at step 1"):
        build(model, tiny.random_examples("gpt2", LENGTHS), tmp_path).train()


@pytest.mark.slow
def test_two_processes_equal_one_when_the_rows_do_not_divide_evenly(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    command += ["--local-addr=127.0.0.1", "-m", "tests.train.two_processes", str(tmp_path)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    for family in ("gpt2", "bert", "t5"):
        weights, loss, _ = naive_step(family, tiny.random_examples(family, LENGTHS[:7]))
        found = torch.load(tmp_path / f"{family}.pt")
        torch.testing.assert_close(found["weights"], weights, rtol=1e-4, atol=2e-5)
        assert (found["eval_loss"], found["loss"]) == pytest.approx((loss, loss), rel=1e-5)
