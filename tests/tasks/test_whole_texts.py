"""Long texts in `classify` and `embed`, against plain transformers on each piece."""

import dataclasses
import json
import math
import random

import numpy as np
import pytest
import torch
import transformers as tf

import hfrecipes
from hfrecipes.compute.encoders import LEARNED_TOKENS
from hfrecipes.modeling.pooling import pool_logits
from hfrecipes.tasks.objective import open_task
from tests import tiny
from tests.serve.test_serve import serving
from tests.tasks.helpers import batch_of, model_for, one_step, plan_for

TOPICS = {"pets": ["dog", "cat"], "water": ["river", "sea"], "day": ["morning", "night"], "digits": ["1", "2"]}
SMALL_TALK = ["the", "a", "and", "with", "of", "to", "in", "on"]
FITTED = {"objective.pooling": "mean", "objective.head": "fitted", "objective.max_length": 48}
QUICK = {"max_steps": 2, "disable_tqdm": True, "bf16": False}


def sentence(words, rng):
    return " ".join(rng.choices(words, k=8)).capitalize() + "."


def rows_of(count, filler, seed, labels=tuple(TOPICS)):
    """One sentence tells the label. It stands anywhere among `filler` others, which hardly ever repeat."""
    rng, rows = random.Random(seed), []
    for at in range(count):
        label = labels[at % len(labels)]
        sentences = [sentence(SMALL_TALK, rng) for _ in range(filler)]
        sentences.insert(rng.randint(0, filler), sentence(TOPICS[label], rng))
        rows.append({"text": " ".join(sentences), "label": label})
    return rows


def pieces_of(text):
    return list(dict.fromkeys(f"{each.strip()}." for each in text.split(".")[:-1]))


@pytest.fixture(scope="module")
def padded(tiny_model, tmp_path_factory):
    train, test, folder = rows_of(40, 10, 0), rows_of(20, 10, 1), tmp_path_factory.mktemp("padded")
    return hfrecipes.run("classify", train, eval_data=test, model=tiny_model("bert"), output=folder, **FITTED, **QUICK)


def test_one_sentence_among_filler_is_learned_by_the_model_its_baselines_and_audit(padded):
    base, data = padded.metrics["base"], padded.metrics["data"]
    assert min(padded.metrics["tuned"]["accuracy"], base["frozen_accuracy"], base["tfidf_accuracy"]) >= 0.7  # Of 4.
    assert data["truncated"] == 0
    rows = rows_of(40, 10, 2)
    rows[7]["label"] = "pets"
    assert padded.audit(rows)[0].text == rows[7]["text"]


def test_generate_serve_and_scoring_pool_what_plain_transformers_gives_each_piece(padded):
    rows = [*rows_of(4, 30, 3), *rows_of(4, 0, 4)]
    tokenizer = tf.AutoTokenizer.from_pretrained(padded.path / "model")
    model = tf.AutoModelForSequenceClassification.from_pretrained(padded.path / "model")

    def peak(logits):
        return ((logits - logits.mean(1, keepdims=True)) ** 4).sum(1) ** 0.25

    expected = []
    for row in rows:
        inputs = tokenizer(["", *pieces_of(row["text"])], padding=True, return_tensors="pt")
        empty, pieces = np.split(model(**inputs).logits.detach().double().numpy(), [1])
        agreement = min(1, 2 * np.bincount(pieces.argmax(1)).max() / len(pieces))
        weights = peak(pieces - agreement * empty - (1 - agreement) * pieces.mean(0)) ** math.log(len(pieces))
        expected.append(weights @ pieces / weights.sum())
    logits, found = torch.tensor(np.array(expected)), padded.generate([row["text"] for row in rows])
    confidence = (logits / model.config.calibration["temperature"]).softmax(1).amax(1)
    assert [(each.output, each.status) for each in found] == [(row["label"], "ok") for row in rows]
    assert [each.confidence for each in found] == pytest.approx(confidence.tolist(), abs=1e-3)
    labels = torch.tensor([model.config.label2id[row["label"]] for row in rows])
    loss = torch.nn.functional.cross_entropy(logits, labels).item()
    assert padded.evaluate(rows)["loss"] == pytest.approx(loss, abs=1e-3)
    with serving(padded) as served:
        status, reply = served.post({"inputs": ["The a of to. " * 2000 + rows[5]["text"]]})
    assert (status, reply["outputs"][0]["output"]) == (200, rows[5]["label"])


@pytest.mark.slow
def test_an_export_is_scored_on_whole_texts(padded):
    assert padded.export("onnx").agreement == 1


def test_a_new_label_starts_from_a_fitted_head(padded, tmp_path):
    """The earlier run has never seen `place`, and two steps cannot train a random head."""
    train, test = (
        rows_of(count, 0, seed) + [{"text": f"house garden {'house ' * at}", "label": "place"} for at in numbers]
        for count, seed, numbers in ((24, 5, range(6)), (12, 6, range(6, 9)))
    )
    run = hfrecipes.run("classify", train, eval_data=test, model=padded.path, output=tmp_path / "next", **QUICK)
    assert run.metrics["tuned"]["accuracy"] == 1
    layers = [json.loads((each.path / "model/config.json").read_text())["num_hidden_layers"] for each in (padded, run)]
    assert layers == [3, 3]


@pytest.mark.parametrize(
    ("config", "empty", "pieces", "expected"),
    [
        ({"num_labels": 2}, [0, 0], [[0.3, -0.3]] * 500 + [[-3, 3]], 1),  # Many weak pieces lose to a strong one.
        ({"num_labels": 2}, [-0.5, 0.5], [[-3, 3]] * 7 + [[3.2, -3.2]] * 3, 1),  # Among strong ones, most win.
        ({"num_labels": 3}, [4, 0, 0], [[5, 0, 0]] * 50 + [[0, 0, 4]], 2),  # The label of no text at all is `other`.
    ],
)
def test_pieces_count_by_their_evidence(config, empty, pieces, expected):
    assert pool_logits(torch.tensor([empty, *pieces], dtype=torch.float), tf.BertConfig(**config)).argmax() == expected


def test_a_number_follows_the_piece_that_says_something_and_each_of_several_labels_its_own():
    number = tf.BertConfig(num_labels=1, usual_label=3.0)
    assert pool_logits(torch.tensor([[3.1]] + [[3.2]] * 50 + [[1.0]]), number).item() == pytest.approx(1, abs=0.05)
    several = tf.BertConfig(num_labels=2, problem_type="multi_label_classification")
    assert pool_logits(torch.tensor([[9.0, 9], [-4, 2], [-3, -5]]), several).tolist() == [-3, 2]


@pytest.mark.parametrize(
    ("family", "labels"), [("bert", ["a", "b"]), ("gpt2", [0.5, 2.5]), ("distilbert", [["a"], ["a", "b"], []])]
)
def test_a_step_on_long_texts_is_the_same_however_it_is_divided(family, labels, tiny_model, tmp_path):
    rows = [*rows_of(1, 150, 0), *rows_of(4, 8, 1), *rows_of(1, 0, 2)]
    rows = [row | {"label": labels[at % len(labels)]} for at, row in enumerate(rows)]
    plan = plan_for("classify", rows, **{"model.name": tiny_model(family), "objective.max_length": 48})
    model, batch = model_for(plan), batch_of(plan.train)
    loss = plan.task.loss(model)
    (learned,) = loss.whole_step([batch], 1000, 0)
    assert learned["attention_mask"][0].sum() <= LEARNED_TOKENS < batch["attention_mask"][0].sum()
    assert loss.sums(learned).loss.item() == pytest.approx(loss.sums(batch).loss.item(), rel=0.1)
    whole, _ = one_step(plan, tmp_path, per_device_train_batch_size=6)
    parts, _ = one_step(plan, tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=6)
    torch.testing.assert_close(parts, whole, atol=1e-4, rtol=1e-3)
    assert any(not torch.allclose(whole[name], weight) for name, weight in model.state_dict().items())


def test_texts_like_the_training_ones_stay_whole_unless_those_are_mostly_boilerplate(tiny_model):
    def sequences(rows, text):
        encoder = plan_for("classify", rows, **{"model.name": tiny_model("bert")}).task
        return len(encoder.tokens(text, None)[0].sequences)

    documents, short = rows_of(8, 12, 0), rows_of(8, 0, 0)
    signed = [row | {"text": f"{row['text']} {documents[0]['text']}"} for row in short]
    assert [sequences(rows, documents[1]["text"]) for rows in (documents, short, signed)] == [1, 14, 14]


def test_a_pair_has_each_piece_of_its_longer_text_and_is_unsure_if_both_are_long(tiny_model, tmp_path):
    long, rows = rows_of(1, 10, 0)[0]["text"], [row | {"text_pair": "the dog"} for row in rows_of(8, 0, 0)]
    settings = {"model.name": tiny_model("bert"), "objective.max_length": 48}
    encoder = plan_for("classify", rows, **settings).task
    expected = [encoder.spec.tokenizer(["the sea"], [piece]) for piece in ["", *pieces_of(long)]]
    found = encoder.tokens("the sea", long)[0].sequences
    assert [each.input_ids for each in found] == [each["input_ids"][0] for each in expected]
    run = hfrecipes.run("classify", rows, eval_data=rows, output=tmp_path / "run", **settings, **QUICK)
    answers = run.generate([f"{long} | the sea", f"{long} | {long}", "dog " * 300_000 + " | the sea"])
    assert [each.status for each in answers] == ["ok", "unsure", "refused"]


@pytest.mark.parametrize("recipe", ["classify", "embed"])
def test_a_run_that_was_started_on_cut_texts_keeps_them(recipe, tiny_model):
    rows = [row | {"query": row["text"], "passage": row["text"]} for row in rows_of(4, 10, 0)]
    plan = plan_for(recipe, rows, **{"model.name": tiny_model("bert"), "objective.max_length": 48})
    encoder = open_task(plan.recipe, dataclasses.replace(plan.spec, reading=4))
    encoded = encoder.encode(rows[0], scoring=False)
    expected = plan.spec.tokenizer(rows[0]["text"], truncation=True, max_length=48)["input_ids"]
    assert encoded.truncated
    assert {tuple(each.input_ids) for each in encoded.examples[0].sequences} == {tuple(expected)}


def test_a_long_texts_vector_joins_its_sentences_in_training_as_in_generate(tiny_model, tmp_path):
    texts = [row["text"] for row in [*rows_of(1, 150, 0), *rows_of(2, 8, 1), *rows_of(1, 0, 2)]]
    rows = [{"query": " ".join(words), "passage": text} for words, text in zip(TOPICS.values(), texts, strict=True)]
    settings = {"model.name": tiny_model("bert"), "objective.max_length": 48}
    tokenizer, model = tiny.tokenizer_for("bert"), tf.AutoModel.from_pretrained(tiny_model("bert"))

    def vector(text):
        states = [model(**tokenizer(each, return_tensors="pt"))[0][0] for each in pieces_of(text) or [text]]
        units = torch.nn.functional.normalize(torch.stack([each.mean(0) for each in states])).detach().double()
        weights = torch.linalg.solve(units @ units.T + 0.3 * torch.eye(len(units)), torch.ones(len(units)).double())
        return torch.nn.functional.normalize(weights @ units, dim=0)

    queries, passages = (torch.stack([vector(row[name]) for row in rows]) for name in ("query", "passage"))
    plan = plan_for("embed", rows, **settings)
    loss = plan.task.loss(plan.task.load(torch.float32)).sums(batch_of(plan.train)).loss
    expected = torch.nn.functional.cross_entropy(20 * queries @ passages.T, torch.arange(4))
    assert loss.item() / 4 == pytest.approx(expected.item(), rel=1e-3)
    whole, _ = one_step(plan, tmp_path, per_device_train_batch_size=4)
    parts, _ = one_step(plan, tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=4)
    torch.testing.assert_close(parts, whole, atol=1e-4, rtol=1e-3)
    run = hfrecipes.run("embed", rows, eval_data=rows, output=tmp_path / "run", learning_rate=0.0, **settings, **QUICK)
    np.testing.assert_allclose([json.loads(each.output) for each in run.generate(texts)], passages, atol=1e-3)
