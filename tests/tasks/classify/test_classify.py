import json

import pytest
import torch
import transformers as tf
from scipy import stats
from sklearn import metrics

import hfrecipes
from hfrecipes import UserError
from tests import tiny
from tests.tasks.helpers import plan_for

TICKETS = tiny.sample_rows("tickets.jsonl")[:40]
QUICK = {"max_steps": 6, "learning_rate": 3e-3, "disable_tqdm": True, "per_device_train_batch_size": 8}


def relabelled(labels):
    return [{"text": row["text"], "label": labels[at % len(labels)]} for at, row in enumerate(TICKETS)]


def plain_logits(folder, rows):
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    model = tf.AutoModelForSequenceClassification.from_pretrained(folder)
    inputs = [tokenizer(row["text"], row.get("text_pair"), return_tensors="pt") for row in rows]
    return model.config, torch.cat([model(**each).logits for each in inputs]).detach()


@pytest.fixture(scope="module")
def trained(tiny_model, tmp_path_factory):
    return hfrecipes.run("classify", TICKETS, model=tiny_model("bert"), output=tmp_path_factory.mktemp("run"), **QUICK)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    config = tiny.config_for("bert", id2label={0: "SAD", 1: "GLAD"})
    torch.manual_seed(1)
    tf.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tiny.tokenizer_for("bert").save_pretrained(folder)
    return folder


def test_one_label_map_holds_when_labels_come_in_another_order_or_are_missing(trained):
    rows = sorted((row for row in TICKETS if row["label"] != "account"), key=lambda row: row["label"], reverse=True)
    config, logits = plain_logits(trained.path / "model", rows)
    assert list(config.id2label.values()) == ["account", "billing", "delivery", "returns"]
    true, said = [row["label"] for row in rows], [config.id2label[int(at)] for at in logits.argmax(1)]
    scores = trained.evaluate([row | {"label": row["label"].upper()} for row in rows])
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(true, said))
    assert scores["f1"] == pytest.approx(metrics.f1_score(true, said, average="macro"))
    assert scores["mcc"] == pytest.approx(metrics.matthews_corrcoef(true, said))
    assert [each.output for each in trained.generate([row["text"] for row in rows])] == said


def test_a_label_unseen_in_training_is_named(trained, caplog):
    assert trained.evaluate([*TICKETS[:5], {"text": "hello", "label": "praise"}])["scoring"]["rows"] == 5
    assert '"praise" is not among' in caplog.text
    with pytest.raises(UserError, match='"1" is not among'):  # Our own order of labels is nobody else's.
        trained.evaluate(relabelled(["1"]))


def test_a_published_classifier_takes_its_labels_by_name_or_by_position(published, cli, tmp_path):
    said = plain_logits(published, TICKETS)[1].argmax(1)
    for labels in (["0", "1"], ["sad", "glad"], [0.0, 1.0]):
        file = tiny.write_rows(tmp_path / "dev.jsonl", relabelled(labels))
        scores = json.loads(cli("eval", "classify", "--model", published, "--data", file, "--json").out)
        assert scores["accuracy"] == pytest.approx(float((said == torch.arange(40) % 2).float().mean()))


@pytest.mark.parametrize(("labels", "kept"), [(["glad", "sad"], True), (["0", "1"], True), (["spam", "ham"], False)])
def test_a_head_is_kept_only_for_the_labels_that_it_was_trained_on(labels, kept, published, caplog):
    caplog.set_level("INFO")
    plan = plan_for("classify", relabelled(labels), **{"model.name": published})
    head = plan.task.load(torch.float32, announce=True).classifier.weight
    stored = tf.AutoModelForSequenceClassification.from_pretrained(published).classifier.weight
    assert torch.equal(head, stored) == kept
    assert ("takes objective.head=fitted" in caplog.text) != kept


def test_pairs_with_real_labels_are_regression(tiny_model, tmp_path):
    rows = [{"text": row["text"], "text_pair": row["label"], "label": at % 7 / 2} for at, row in enumerate(TICKETS)]
    glue = [dict(zip(["sentence1", "sentence2", "score"], row.values(), strict=True)) for row in rows]
    run = hfrecipes.run("classify", glue, eval_data=glue, model=tiny_model("bert"), output=tmp_path / "run", **QUICK)
    predicted, true = plain_logits(run.path / "model", rows)[1][:, 0].numpy(), [row["label"] for row in rows]
    assert run.metrics["tuned"]["spearman"] == pytest.approx(stats.spearmanr(predicted, true)[0], abs=1e-3)
    assert run.metrics["tuned"]["loss"] == pytest.approx(metrics.mean_squared_error(true, predicted), rel=1e-4)
    pair, single = run.generate([f"{rows[0]['text']} | {rows[0]['text_pair']}", "one text"])
    assert (float(pair.output), single.status) == (pytest.approx(predicted[0], abs=1e-3), "refused")


def test_the_best_checkpoint_is_the_one_exported(tiny_model, tmp_path):
    settings = QUICK | {"max_steps": 25, "learning_rate": 1e-2, "metric_for_best_model": "loss"}
    settings |= {"eval_data": TICKETS[28:], "test_data": TICKETS[28:], "objective.head": "random"}
    run = hfrecipes.run("classify", TICKETS[:28], model=tiny_model("bert"), output=tmp_path / "run", **settings)
    log = [json.loads(line) for line in (run.path / "log.jsonl").read_text().splitlines()][:-1]
    losses = [entry["eval_loss"] for entry in log if "eval_loss" in entry]
    assert run.metrics["tuned"]["loss"] == pytest.approx(min(losses), rel=1e-4)
    assert min(losses) < losses[-1]


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (relabelled(["same"]), "at least two labels"),
        ([{"text": f"text {at}", "label": f"id{at}"} for at in range(80)], "data.columns.label"),
    ],
)
def test_labels_that_cannot_be_learned_are_refused(rows, words, tiny_model):
    with pytest.raises(UserError, match=words):
        plan_for("classify", rows, **{"model.name": tiny_model("bert")})


def test_a_word_among_real_labels_is_a_dropped_row(tiny_model):
    plan = plan_for("classify", relabelled(["0.5", "1", "2.5", "n/a"]), **{"model.name": tiny_model("bert")})
    assert plan.train.dropped == {"the label is not a number": 10}


def test_a_model_without_a_head_is_not_scored_in_silence(tiny_model, cli):
    result = cli("eval", "classify", "--model", tiny_model("bert"))
    assert (result.code, "no classification head" in result.err) == (2, True)


def test_lora_trains_the_head_too(tiny_model, tmp_path):
    settings = QUICK | {"lora": True, "bf16": True, "objective.head": "random"}
    run = hfrecipes.run("classify", TICKETS, model=tiny_model("bert"), output=tmp_path / "r", **settings)
    log = [json.loads(line) for line in (run.path / "log.jsonl").read_text().splitlines()]
    assert any(entry.get("eval_loss") == pytest.approx(run.metrics["tuned"]["loss"], rel=0.05) for entry in log[:-1])
    assert tf.AutoModelForSequenceClassification.from_pretrained(run.path / "model").classifier.bias.any()


def test_regression_scores_minus_100_and_counts_each_spelling_of_a_number(tiny_model, tmp_path):
    rows = relabelled(["-100", "1", "1.0", "2.5"])
    run = hfrecipes.run("classify", rows, eval_data=rows, model=tiny_model("bert"), output=tmp_path / "run", **QUICK)
    true, predicted = [float(row["label"]) for row in rows], plain_logits(run.path / "model", rows)[1][:, 0].numpy()
    assert run.metrics["tuned"]["loss"] == pytest.approx(metrics.mean_squared_error(true, predicted), rel=1e-4)
    assert run.metrics["base"]["baseline_loss"] == pytest.approx(torch.tensor(true).var(correction=0).item(), rel=1e-5)
