"""Perplexity windows and masks, against naive references."""

import json
import math
import random

import pytest
import torch
import transformers as tf

import hfrecipes
from hfrecipes import Pretrained
from hfrecipes.modeling.opening import open_model
from hfrecipes.objectives import CausalLM, MaskedLM
from hfrecipes.tasks.objective import as_example, as_features
from tests import tiny

TEXT = " ".join(row["text"] for row in tiny.sample_rows("keywords.jsonl")[:3]) + "\nCafé\n"


def drawn_by(objective, example, spec, seed):
    return as_features(objective.build_task(spec).sampler([])(as_example(example), random.Random(seed)))


def token_by_token(folder, text, window, stride):
    """Each token's log-likelihood from a forward pass of its own, given what the first window that holds it shows."""
    model, tokenizer = tf.AutoModelForCausalLM.from_pretrained(folder), tf.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(text, add_special_tokens=False)["input_ids"]
    start = tokenizer(text)["input_ids"][: -len(ids)]
    size, nll, count = window - len(start), 0.0, 0
    for at, token in enumerate(ids):
        begin = 0
        while begin + size <= at:
            begin += min(stride, size)
        if context := start + ids[begin:at]:
            with torch.no_grad():
                nll -= model(torch.tensor([context])).logits[0, -1].log_softmax(0)[token].item()
            count += 1
    return nll, count


@pytest.mark.parametrize("family", tiny.CAUSAL)
@pytest.mark.parametrize("stride", [5, 16])
def test_a_text_longer_than_the_window_equals_a_token_by_token_reference(family, stride, tiny_model, cli, tmp_path):
    (tmp_path / "long.txt").write_text(TEXT, encoding="utf-8")
    settings = ["objective.max_length=16", f"objective.stride={stride}", "--json"]
    found = json.loads(cli("eval", "wiki_ppl", "--model", tiny_model(family), "--data", "long.txt", *settings).out)
    nll, count = token_by_token(tiny_model(family), TEXT, 16, stride)
    assert found["perplexity"] == pytest.approx(math.exp(nll / count), rel=1e-4)
    assert found["bits_per_byte"] == pytest.approx(nll / math.log(2) / len(TEXT.encode()), rel=1e-5)
    assert found["word_perplexity"] == pytest.approx(math.exp(nll / len(TEXT.split())), rel=1e-3)
    start = "<s>" if family in ("llama", "gemma2") else None
    recorded = {name: found["scoring"][name] for name in ("window", "stride", "start_token", "precision", "scored")}
    assert recorded == {"window": 16, "stride": stride, "start_token": start, "precision": "fp32", "scored": count}


@pytest.mark.parametrize("scoring", [True, False])
def test_every_window_starts_with_the_start_token(scoring, tiny_model):
    spec = open_model(Pretrained(tiny_model("llama")))
    examples = CausalLM(max_length=16).encode({"text": "~" * 40}, spec, scoring=scoring).examples
    assert len(examples) > 2
    for example in examples:
        assert example["input_ids"][0] == spec.tokenizer.bos_token_id
        assert example["input_ids"].count(spec.tokenizer.bos_token_id) == 1
        assert len(example["input_ids"]) <= 16


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_training_labels_every_token_once_and_then_the_end(family, tiny_model):
    spec = open_model(Pretrained(tiny_model(family)))
    for length in range(1, 70):
        examples = CausalLM(max_length=16).encode({"text": "~" * length}, spec, scoring=False).examples
        labels = [label for example in examples for label in example["labels"][1:] if label != -100]
        assert labels == [*spec.tokenize("~" * length), spec.end_id][family == "gpt2" :]
        assert max(len(example["input_ids"]) for example in examples) <= 16


@pytest.mark.parametrize("family", tiny.MASKED)
def test_a_masked_model_scores_the_same_twice_in_any_batch_and_order(family, tiny_model, cli, tmp_path):
    rows = tiny.sample_rows("notes.jsonl")[:9]
    scores = []
    for size, order in ((16, rows), (16, rows), (1, rows[::-1])):
        data = tiny.write_rows(tmp_path / "notes.jsonl", order)
        words = ["--model", tiny_model(family), "--data", data, f"per_device_eval_batch_size={size}", "--json"]
        scores.append(json.loads(cli("eval", "mlm", *words).out))
    assert scores[0] == scores[1]
    assert scores[2]["loss"] == pytest.approx(scores[0]["loss"], rel=1e-5)
    assert scores[0]["top5_accuracy"] >= scores[0]["accuracy"]


def test_masks_follow_the_published_shares(tiny_model):
    spec, objective = open_model(Pretrained(tiny_model("bert"))), MaskedLM()
    (example,) = objective.encode({"text": TEXT}, spec, scoring=False).examples
    drawn = [drawn_by(objective, example, spec, seed) for seed in range(400)]
    ids, labels = (torch.tensor([each[name] for each in drawn]) for name in ("input_ids", "labels"))
    scored = labels != -100
    assert not scored[:, [0, -1]].any()
    assert scored[:, 1:-1].float().mean() == pytest.approx(0.15, abs=0.005)
    assert (ids[scored] == spec.tokenizer.mask_token_id).float().mean() == pytest.approx(0.8, abs=0.02)
    assert (ids[scored] == labels[scored]).float().mean() == pytest.approx(0.1, abs=0.02)
    assert (ids == torch.tensor(example["input_ids"]))[~scored].all()


def test_whole_word_masking_takes_all_of_a_word(tiny_model):
    spec, objective = open_model(Pretrained(tiny_model("bert"))), MaskedLM(whole_word=True)
    (example,) = objective.encode({"text": TEXT}, spec, scoring=False).examples
    tokens = spec.tokenizer.convert_ids_to_tokens(example["input_ids"])
    inside = [at for at, token in enumerate(tokens) if token.startswith("##")]
    masked = [[label != -100 for label in drawn_by(objective, example, spec, n)["labels"]] for n in range(20)]
    assert any(row[at] for row in masked for at in inside)
    assert all(row[at] == row[at - 1] for row in masked for at in inside)


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_generate_fills_each_mask_with_the_models_choice(family, tiny_model, cli):
    folder = tiny_model(family)
    words = ["The [MASK] Hive [MASK].", "no gap", "--model", folder, "--json"]
    filled, refused = (json.loads(line) for line in cli("generate", "mlm", *words).out.splitlines())
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(words[0].replace("[MASK]", tokenizer.mask_token), return_tensors="pt")
    logits = tf.AutoModelForMaskedLM.from_pretrained(folder)(**inputs).logits[
        inputs["input_ids"] == 4 - (family != "bert")
    ]
    first, second = (
        tokenizer.decode(token).strip().removeprefix("##") for token in logits[:, : len(tokenizer)].argmax(1)
    )
    assert filled["output"] == f"The {first} Hive {second}."
    assert (refused["status"], refused["note"]) == ("refused", "the text has no [MASK] to fill")


def test_a_sample_keeps_the_line_breaks_of_its_text(tiny_model, tmp_path, capsys):
    opening, rest = "IV\n\n  The sea is wide,\n  the sky is", " low;\n  I wait outside\n"
    settings = {"max_steps": 1, "objective.generation.max_new_tokens": 1, "output": tmp_path / "run"}
    scored = [{"text": f"\n{opening}{rest}"}]
    run = hfrecipes.run("causal_lm", [{"text": TEXT}], eval_data=scored, model=tiny_model("gpt2"), **settings)
    sample = json.loads((run.path / "samples.jsonl").read_text())
    assert (sample["input"], sample["reference"]) == (opening, rest)
    assert "run.generate(YOUR_START)" in capsys.readouterr().err
