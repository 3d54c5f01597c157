"""DPO against its formula on plain transformers, and against TRL."""

import copy
import json
import math
import signal

import pytest
import torch
import transformers as tf
from datasets import Dataset
from peft import LoraConfig, get_peft_model

import hfrecipes
from hfrecipes.compute import head
from hfrecipes.evaluate.scores import with_reference
from hfrecipes.tasks.chat import prefer
from tests import tiny
from tests.api.test_faults import assert_same_run, at_step
from tests.tasks.helpers import batch_of, plan_for

PAIRS = tiny.sample_rows("preferences.jsonl")
# TRL also scores what follows the end token, so this template has nothing there.
TEMPLATE = tiny.CHAT_TEMPLATE.replace("<|done|>\n", "<|done|>")


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def as_turns(row):
    return {"prompt": [user(row["prompt"])], **{name: [assistant(row[name])] for name in ("chosen", "rejected")}}


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    def save(family, **changes):
        folder = tiny.save_model(family, tmp_path_factory.mktemp(family), **changes)
        tokenizer = tiny.tokenizer_for(family)
        tokenizer.chat_template = TEMPLATE
        tokenizer.save_pretrained(folder)
        return folder

    return save


def moved(model):
    """A copy that has left its reference behind."""
    model = copy.deepcopy(model)
    torch.manual_seed(1)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.02 * torch.randn_like(weight)
    return model.train()


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {
        name: weight.grad.to_dense().clone() for name, weight in model.named_parameters() if weight.grad is not None
    }


def naive_logprob(model, tokenizer, row, name):
    prompt = tokenizer.apply_chat_template([user(row["prompt"])], add_generation_prompt=True)["input_ids"]
    ids = torch.tensor([tokenizer.apply_chat_template([user(row["prompt"]), assistant(row[name])])["input_ids"]])
    return model(ids).logits[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None])[len(prompt) - 1 :].sum()


def naive_margins(model, base, tokenizer, rows):
    def ratio(row, name):
        return naive_logprob(model, tokenizer, row, name) - naive_logprob(base, tokenizer, row, name).detach()

    return 0.1 * torch.stack([ratio(row, "chosen") - ratio(row, "rejected") for row in rows])


def our_loss(plan, model, base, smoothing=0.0):
    batch, loss = batch_of(with_reference(base, plan.train)), plan.task.loss(model)
    return loss.sums(batch, smoothing).loss / loss.count(batch)


@pytest.mark.parametrize(("family", "lora"), [("gpt2", False), ("llama", False), ("gemma2", False), ("granite", True)])
def test_loss_and_gradients_equal_the_formulas(family, lora, chat_model, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 640 * 50)
    plan = plan_for("prefer", PAIRS[:5], **{"model.name": chat_model(family)})
    base = plan.task.load(torch.float32)
    model = moved(get_peft_model(copy.deepcopy(base), LoraConfig(target_modules="all-linear")) if lora else base)
    ours = our_loss(plan, model, base)
    found = gradients(model, ours)
    expected = -torch.nn.functional.logsigmoid(naive_margins(model, base, plan.spec.tokenizer, PAIRS[:5])).mean()
    assert ours.item() == pytest.approx(expected.item(), rel=1e-4) != pytest.approx(math.log(2), abs=1e-3)
    torch.testing.assert_close(found, gradients(model, expected), rtol=1e-3, atol=1e-4)


def test_loss_and_gradients_equal_trls(chat_model, tmp_path):
    trl = pytest.importorskip("trl")
    plan = plan_for("prefer", PAIRS[:6], **{"model.name": chat_model("llama")})
    base = plan.task.load(torch.float32)
    model = moved(base)
    ours = our_loss(plan, model, base)
    found = gradients(model, ours)
    arguments = trl.DPOConfig(str(tmp_path), use_cpu=True, bf16=False, beta=0.1, **{tiny.CHECKPOINTING: False})
    rows = Dataset.from_list(list(map(as_turns, PAIRS[:6])))
    trainer = trl.DPOTrainer(model, base, args=arguments, train_dataset=rows, processing_class=plan.spec.tokenizer)
    theirs = trainer.compute_loss(model.train(), trainer.data_collator(list(trainer.train_dataset)))
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-4)
    torch.testing.assert_close(found, gradients(model, theirs), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("lora", [[], ["--lora"]])
@pytest.mark.slow_except("lora0")
def test_a_run_starts_at_ln_2_resumes_exactly_and_is_scored_against_its_base(lora, cli, chat_model, monkeypatch):
    base = chat_model("gpt2", resid_pdrop=0.3, attn_pdrop=0.3)
    words = ["run", "prefer", "--model", base, "bf16=false", "logging_steps=1", "learning_rate=3e-3", *lora]
    words += ["data.limit=32", "data.eval_limit=12", "objective.generation.max_new_tokens=4"]
    assert cli(*words, "--output", "whole").code == 0
    with monkeypatch.context() as patch:
        at_step(patch, 3, lambda: signal.raise_signal(signal.SIGTERM))
        assert cli(*words, "--output", "broken").code == 143
    assert cli(*words, "--output", "broken", "--resume").code == 0
    assert_same_run("whole", "broken")

    run = hfrecipes.load("broken")
    log, held_out = (
        [json.loads(line) for line in (run.path / name).open()] for name in ("log.jsonl", "held_out.jsonl")
    )
    assert log[0]["loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert (run.metrics["base"]["loss"], run.metrics["base"]["reward_accuracy"]) == pytest.approx((math.log(2), 0.5))
    rows = [{name: row[name][0]["content"] for name in ("prompt", "chosen", "rejected")} for row in held_out]
    models = (tf.AutoModelForCausalLM.from_pretrained(folder) for folder in (run.path / "model", base))
    margins = naive_margins(*models, tf.AutoTokenizer.from_pretrained(base), rows).detach()
    expected = {"reward_accuracy": (margins > 0).float().mean().item(), "reward_margin": margins.mean().item()}
    for found in (run.metrics["tuned"], run.evaluate(), run.evaluate(rows)):
        assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert run.metrics["verdict"]["metric"] == "reward_accuracy"
    other = cli("eval", "broken", "--model", tiny.save_model("bert", "bert", is_decoder=True))
    assert (other.code, "another vocabulary" in other.err) == (2, True)


@pytest.mark.parametrize("more", [{"num_train_epochs": 2}, {"max_steps": 6}, {"eval_strategy": "epoch"}])
def test_the_curve_is_measured_against_the_base(more, chat_model, tmp_path):
    settings = {"data.limit": 32, "data.eval_limit": 12, "objective.generation.max_new_tokens": 4, "bf16": False}
    run = hfrecipes.run("prefer", model=chat_model("gpt2"), output=tmp_path, learning_rate=3e-3, **settings, **more)
    first = next(entry for entry in map(json.loads, (run.path / "log.jsonl").open()) if "eval_loss" in entry)
    assert "export" not in first and abs(first["eval_reward_margin"]) > 1e-3


def test_text_turns_and_whole_conversations_are_the_same_pair(chat_model):
    row = PAIRS[0]
    whole = {**row, **{name: [user(row["prompt"]), assistant(row[name])] for name in ("chosen", "rejected")}}
    in_cells = {name: json.dumps(turns) for name, turns in as_turns(row).items()}
    plan = plan_for("prefer", [row, as_turns(row), whole, in_cells], **{"model.name": chat_model("llama")})
    assert [plan.train[at] for at in range(4)] == [plan.train[0]] * 4
    assert plan.task.show(plan.train[0]).endswith(f"⟦{row['chosen']}<|done|>⟧\nand not ⟦{row['rejected']}<|done|>⟧")


def test_pairs_that_teach_nothing_are_dropped_by_reason(chat_model):
    faulty = [
        {"prompt": "Which?", "chosen": "This one.", "rejected": "This one."},
        {"prompt": "Which?", "chosen": "~" * 300 + "a", "rejected": "~" * 300 + "b"},
        {"prompt": "Which?", "chosen": [user("Which?")], "rejected": "That one."},
        {"prompt": "Which?", "chosen": [assistant("Eh?"), user("Which?"), assistant("A")], "rejected": "B"},
    ]
    json_replies = {"prompt": "As JSON", "chosen": '[{"name": "Ada"}]', "rejected": "Ada"}
    settings = {"model.name": chat_model("llama"), "objective.max_length": 256}
    plan = plan_for("prefer", [*PAIRS[:4], json_replies, *faulty], **settings)
    assert (len(plan.train), list(plan.train.dropped.values())) == (5, [1] * 4)
    assert '[{"name": "Ada"}]' in plan.spec.spell(plan.train[4].input_ids)


def test_no_prompt_is_on_both_sides_also_where_a_template_makes_it(cli, chat_model, tmp_path):
    rows = [
        {"topic": row["prompt"], "chosen": f"{row['chosen']} {at}", "rejected": row["rejected"]}
        for row in PAIRS[:8]
        for at in range(3)
    ]
    tiny.write_rows(tmp_path / "pairs.jsonl", rows)
    words = [
        "--data",
        "pairs.jsonl",
        "data.prompt=Say: {topic}",
        "max_steps=1",
        "objective.generation.max_new_tokens=2",
    ]
    assert cli("run", "prefer", "--model", chat_model("llama"), *words).code == 0
    prompts = [json.loads(line)["prompt"] for line in (tmp_path / "runs/prefer/held_out.jsonl").open()]
    assert [prompts.count(prompt) for prompt in set(prompts)] == [3, 3]
    assert json.loads(cli("generate", "runs/prefer", "Why?", "--json").out)["input"] == "Say: Why?"
    assert (
        "data.limit in place of"
        in cli("run", "prefer", "--model", chat_model("llama"), "data.streaming=true", "max_steps=1").err
    )


def test_short_training_replies_do_not_limit_its_own(monkeypatch):
    monkeypatch.setattr(prefer.Prefer, "least_reply_tokens", 512)
    limits = [prefer.Prefer().fit(longest, 10).generation["max_new_tokens"] for longest in (40, 800)]
    assert limits[0] == 512 and limits[1] > 800
    assert prefer.Prefer(generation={"max_new_tokens": 9}).fit(40, 10).generation == {"max_new_tokens": 9}
