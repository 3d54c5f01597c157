from pathlib import Path

import pytest
import torch
import transformers as tf
from torch.nn import functional

import hfrecipes
from hfrecipes import UserError
from hfrecipes.compute.encoders import Classifier
from hfrecipes.compute.probes import probe_batch
from hfrecipes.compute.shapes import CausalShape, EncoderDecoderShape, Shape
from hfrecipes.compute.tokens import TokenModel
from hfrecipes.losses.classes import ClassLoss
from hfrecipes.losses.distillation import STATES_WEIGHT, DistillationConfig
from hfrecipes.losses.likelihood import Likelihood
from tests import tiny

TICKETS = tiny.sample_rows("tickets.jsonl")[:40]
QUICK = {"max_steps": 100, "learning_rate": 3e-3, "disable_tqdm": True, "per_device_train_batch_size": 8}
WEIGHT, TEMPERATURE = 0.3, 2.5


def naive(logits, taught, labels):
    own, its = (functional.log_softmax(each / TEMPERATURE, -1) for each in (logits, taught.detach()))
    distance = (its.exp() * (its - own)).sum() * TEMPERATURE**2
    return (1 - WEIGHT) * functional.cross_entropy(logits, labels, reduction="sum") + WEIGHT * distance


def assert_same_loss_and_gradients(found, expected, model):
    weights = list(model.parameters())
    torch.testing.assert_close(found.sum(), expected, rtol=1e-4, atol=1e-4)
    gradients = [torch.autograd.grad(each, weights, materialize_grads=True) for each in (found.sum(), expected)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "granite", "bert", "t5", "bart"])
def test_the_loss_of_tokens_is_the_naive_one(family, monkeypatch):
    monkeypatch.setitem(hfrecipes.compute.head.CHUNK_LOGITS, "cpu", 640 * 5)
    student, teacher = tiny.model_for(family), tiny.model_for(family).requires_grad_(False)
    for weight in teacher.parameters():
        weight.add_(0.1 * torch.randn_like(weight))
    rows, expected = tiny.random_examples(family, [9, 17, 5]), 0
    for row in rows:
        batch = tiny.collate([row])
        logits, taught, labels = student(**batch).logits[0], teacher(**batch).logits[0], batch["labels"][0]
        if family in tiny.CAUSAL:
            logits, taught, labels = logits[:-1], taught[:-1], labels[1:]
        expected += naive(logits[labels >= 0], taught[labels >= 0], labels[labels >= 0])
    shape = CausalShape if family in tiny.CAUSAL else Shape if family in tiny.MASKED else EncoderDecoderShape
    own = Likelihood(TokenModel(student, shape))
    loss, batch = DistillationConfig(teacher, WEIGHT, TEMPERATURE).added_to(own), tiny.collate(rows)
    torch.testing.assert_close(loss.sums(batch).loss.sum(), own.sums(batch).loss.sum())  # Scores are the labels' alone.
    student.train()
    assert_same_loss_and_gradients(loss.sums(batch).loss, expected, student)


@pytest.mark.parametrize("layers", [(), (0, 2)])
def test_the_loss_of_classes_is_the_naive_one(layers):
    configs = (tiny.config_for("bert", num_labels=3, num_hidden_layers=depth) for depth in (2, 3))
    student, teacher = (tf.AutoModelForSequenceClassification.from_config(each).eval() for each in configs)
    rows, labels, expected = tiny.random_examples("bert", [9, 17, 5]), torch.tensor([2, 0, 1]), 0
    for row, label in zip(rows, labels, strict=True):
        own, its = (each(torch.tensor([row["input_ids"]]), output_hidden_states=True) for each in (student, teacher))
        expected += naive(own.logits, its.logits, label[None])
        for at, layer in enumerate(layers):
            state, wanted = own.hidden_states[at + 1], its.hidden_states[layer + 1].detach()
            error = ((state - wanted).square().sum(-1) / wanted.square().sum(-1)).mean()
            expected += WEIGHT * STATES_WEIGHT * error / len(layers)
    loss = DistillationConfig(teacher, WEIGHT, TEMPERATURE, layers).added_to(ClassLoss(student))
    student.train()
    assert_same_loss_and_gradients(loss.sums(tiny.collate(rows) | {"labels": labels}).loss, expected, student)


@pytest.fixture(scope="module")
def teacher(tiny_model, tmp_path_factory):
    settings = QUICK | {"output": tmp_path_factory.mktemp("teacher") / "run", "test_data": TICKETS, "bf16": False}
    return hfrecipes.run("classify", TICKETS, eval_data=TICKETS, model=tiny_model("bert"), **settings)


@pytest.mark.slow
def test_a_student_learns_from_its_teacher_what_its_labels_do_not_say(teacher, tiny_model, tmp_path):
    shifted = [row | {"label": other["label"]} for row, other in zip(TICKETS, TICKETS[1:] + TICKETS[:1], strict=True)]
    settings = QUICK | {"teacher": teacher.path, "teacher.weight": 1, "output": tmp_path / "run"}
    run = hfrecipes.run("classify", shifted, eval_data=TICKETS, model=tiny_model("distilbert"), **settings)
    assert run.metrics["base"]["teacher_accuracy"] == teacher.metrics["tuned"]["accuracy"] > 0.9
    right_labels = sum(row == other for row, other in zip(TICKETS, shifted, strict=True)) / len(TICKETS)
    assert run.metrics["tuned"]["accuracy"] > 2 * right_labels
    assert str(teacher.path.parent) not in (run.path / "model" / "README.md").read_text()


def test_a_language_model_is_set_beside_its_teacher(cli, tiny_model):
    tiny.write_rows(rows := Path("rows.jsonl"), TICKETS)
    words = ["causal_lm", "--data", rows, "--model", tiny_model("llama"), "--teacher", tiny_model("gemma2"), "--lora"]
    result = cli("run", *words, "max_steps=2")
    assert result.code == 0, result.err
    assert "the teacher" in result.out


def test_a_teacher_that_does_not_fit_is_refused(teacher, tiny_model, tmp_path):
    renamed = [row | {"label": row["label"] + "s"} for row in TICKETS]
    for recipe, rows, family, name, reason in [
        ("classify", TICKETS, "roberta", teacher.path, "another tokenizer"),
        ("classify", TICKETS, "bert", tiny_model("bert"), "not been trained to give these labels"),
        ("classify", renamed, "bert", teacher.path, "tuned on the same labels"),
        ("embed", tiny.sample_rows("help.jsonl"), "bert", teacher.path, "tokens or labels"),
    ]:
        with pytest.raises(UserError, match=reason):
            hfrecipes.run(recipe, rows, model=tiny_model(family), teacher=name, output=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_classifier_with_logits_near_zero_is_still_batched():
    model = tf.AutoModelForSequenceClassification.from_config(tiny.config_for("distilbert")).eval()
    with torch.no_grad():
        model.classifier.bias -= Classifier(model).logits(probe_batch(model))[1]
    assert Classifier(model).packs
