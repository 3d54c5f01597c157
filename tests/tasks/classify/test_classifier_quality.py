import csv
import dataclasses
import json
import random
import re
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers as tf
from scipy.special import expit, softmax
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

import hfrecipes
from hfrecipes import UserError
from hfrecipes.api.request import open_recipe
from hfrecipes.metrics.classification import calibrate, calibration_error
from hfrecipes.modeling.pooling import add_mean_pooling
from hfrecipes.tasks.classify.defaults import Survey, model_defaults
from hfrecipes.tasks.linear import fit_linear
from tests import tiny

TOPICS = {"pets": ["dog", "cat"], "water": ["river", "sea"], "day": ["morning", "night"]}
QUICK = {"disable_tqdm": True, "bf16": False}


def topic_rows(count, seed):
    rng, rows = random.Random(seed), []
    for at in range(count):
        label = list(TOPICS)[at % 3]
        words = rng.choices(TOPICS[label], k=5) + rng.choices(["the", "a", "and", "with", "of", "to"], k=3)
        rng.shuffle(words)
        rows.append({"id": f"T{at}", "text": " ".join(words), "label": label})
    return rows


TRAIN, TEST = topic_rows(150, 0), topic_rows(60, 1)
NOISY = [row | {"label": "pets"} if at % 15 == 1 else row for at, row in enumerate(TEST)]


def plain_logits(folder, rows):
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    model = tf.AutoModelForSequenceClassification.from_pretrained(folder)
    inputs = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
    return model.config, model(**inputs).logits.detach()


@pytest.fixture(scope="module")
def recipe_file(tiny_model, tmp_path_factory):
    """The bundled recipe, with a tiny model for the encoder that few labels get."""
    source, path = open_recipe("classify").source, tmp_path_factory.mktemp("recipe") / "mine.py"
    source = source.replace("intfloat/e5-small-v2", tiny_model("bert"))
    path.write_text(source.replace("distilbert/distilbert-base-uncased", "no/such-model"))
    return path


@pytest.fixture(scope="module")
def fitted(recipe_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitted")
    tiny.write_rows(folder / "train.jsonl", TRAIN)
    return hfrecipes.run(
        recipe_file, folder / "train.jsonl", test_data=NOISY, output=folder / "run", num_train_epochs=1, **QUICK
    )


def test_few_rows_choose_the_sentence_encoder_and_the_users_settings_hold(fitted, tiny_model):
    settings = json.loads((fitted.path / "run.json").read_text())["settings"]
    assert (settings["model.name"], settings["objective.head"]) == (tiny_model("bert"), "fitted")
    assert (settings["num_train_epochs"], settings["learning_rate"]) == (1, 1e-4)
    assert (settings["metric_for_best_model"], settings["greater_is_better"]) == ("loss", False)
    assert fitted.metrics["tuned"]["accuracy"] > 0.85  # After five steps, which teach a random head nothing.


def test_a_run_with_chosen_defaults_resumes(fitted, recipe_file, tmp_path):
    shutil.copytree(fitted.path, tmp_path / "run")
    longer = hfrecipes.run(recipe_file, test_data=NOISY, output=tmp_path / "run", resume=True, num_train_epochs=2)
    assert longer.metrics["train"]["steps"] == 2 * fitted.metrics["train"]["steps"]
    assert longer.metrics["base"] == fitted.metrics["base"]
    assert longer.metrics["tuned"]["accuracy"] > 0.85


@pytest.mark.parametrize(
    ("text", "rows", "more", "model", "head"),
    [
        ("where is my card", 60, {}, "english", "fitted"),
        ("where is my card", 320, {}, "english", "fitted"),
        ("where is my card", 900, {}, None, "fitted"),
        ("where is my card", 1000, {}, None, None),
        ("where is my card", 60, {"text_pair": "it is lost"}, "pairs", "fitted"),
        ("where is my card", 1000, {"text_pair": "it is lost"}, "pairs", None),
        ("where is my card", 60, {"label": "0.5"}, "english", "fitted"),
        ("where is my card", 400, {"label": "0.5"}, None, None),
        ("Wo ist meine Karte geblieben", 400, {}, "any", "fitted"),
        ("我的卡在哪里", 100, {"text_pair": "丢了"}, "any", "fitted"),
    ],
)
def test_the_start_follows_the_rows(text, rows, more, model, head):
    survey = Survey.of([{"text": text, "label": "ab"[at % 2], **more} for at in range(rows)], "auto")
    found = model_defaults(survey, "english", "any", "pairs", None)
    settings = found.settings if found else {}
    assert (settings.get("model.name"), settings.get("objective.head")) == (model, head)


@pytest.mark.parametrize(
    ("recipe", "rows", "labels", "model"),
    [
        ("classify", 40, list("ab"), "intfloat/e5-small-v2"),
        ("classify", 5000, list("abcdefghij"), "intfloat/e5-small-v2"),
        ("classify", 40, [at / 20 for at in range(20)], "intfloat/e5-small-v2"),
        ("classify", 5000, [at / 20 for at in range(20)], None),
        ("classify", 40, list("abcdefghijk"), "sentence-transformers/all-MiniLM-L12-v2"),
        ("classify", 5000, list("abcdefghijk"), None),
        ("prune", 300, list("ab"), "intfloat/e5-small-v2"),
        ("prune", 5000, list("ab"), None),
    ],
)
def test_few_labels_or_numbers_get_an_encoder_that_knows_tone(recipe, rows, labels, model):
    recipe = open_recipe(recipe).recipe
    rows = [{"text": "it is not for me", "label": str(labels[at % len(labels)])} for at in range(rows)]
    found = recipe.objective.data_defaults(recipe, rows, None)
    assert (found and found.settings["model.name"]) == model
    if len(rows) < 100 and isinstance(labels[0], str):
        assert recipe.objective.untuned_defaults(recipe, rows, None, asked=False).settings["model.name"] == model


@pytest.mark.parametrize(("labels", "expected"), [("abc", True), ("abcd", False)])
def test_long_texts_are_taken_for_a_tone_only_with_up_to_three_labels(labels, expected):
    assert Survey.of([{"text": "it is so. " * 300, "label": label} for label in labels], "auto").may_be_tone is expected


def test_the_users_sentence_encoder_holds_for_few_labels_too(tiny_model, tmp_path):
    given = {"objective.sentence_encoder": tiny_model("bert"), "max_steps": 1, **QUICK}
    hfrecipes.run("classify", TRAIN, output=tmp_path, **given)
    run = hfrecipes.run("classify", TRAIN, output=tmp_path, resume=True, **given | {"max_steps": 2})
    assert json.loads((run.path / "run.json").read_text())["settings"]["model.name"] == tiny_model("bert")


@pytest.mark.parametrize(
    ("labels", "declared", "factor"),
    [
        (list("abc"), None, 0.2),
        ([["a"], ["a", "b"], ["c"]], None, 0.2),
        (list("abc"), "a,b,c,weather", 0.2),
        ([0.5, 1.5, 2.5], None, 1),
    ],
)
def test_tuning_starts_from_a_softened_head_unless_it_gives_a_number(recipe_file, tmp_path, labels, declared, factor):
    rows = [row | {"label": labels[list(TOPICS).index(row["label"])]} for row in TRAIN]
    heads = []

    class Start(tf.TrainerCallback):
        def on_train_begin(self, args, state, control, model, **kwargs):
            heads.append(model.classifier.weight.detach().clone())

    given = {"eval_data": rows[:30], "labels": declared}
    hfrecipes.run(recipe_file, rows, output=tmp_path / "tuned", max_steps=1, callbacks=[Start()], **given)
    frozen = hfrecipes.run(recipe_file, rows, output=tmp_path / "frozen", objective={"tune": False}, **given)
    fitted = tf.AutoModelForSequenceClassification.from_pretrained(frozen.path / "model").classifier.weight
    assert torch.allclose(heads[0], factor * fitted, atol=1e-4)


@pytest.mark.parametrize(("own", "chosen"), [("auto", "fitted"), ("random", None)])
def test_a_recipe_files_own_head_holds(own, chosen):
    recipe = open_recipe("classify").recipe
    settings = dataclasses.replace(recipe.objective, head=own).data_defaults(recipe, TRAIN[:60], None).settings
    assert (settings.get("objective.head"), settings["objective.pooling"]) == (chosen, "mean")


@pytest.mark.parametrize(("more", "rate"), [({"lora": True}, 5e-4), ({"pruning.sparsity": 0.01}, 1e-4)])
def test_adapters_and_pruning_take_the_rows_model_with_its_own_pooling(more, rate, recipe_file, tiny_model, tmp_path):
    run = hfrecipes.run(recipe_file, TRAIN[:90], test_data=TEST, output=tmp_path, max_steps=2, **QUICK, **more)
    settings = json.loads((run.path / "run.json").read_text())["settings"]
    assert [settings[key] for key in ("model.name", "objective.pooling", "learning_rate")] == [
        tiny_model("bert"),
        "own",
        rate,
    ]
    config, logits = plain_logits(run.path / "model", TEST)
    right = np.mean([config.id2label[int(at)] == row["label"] for at, row in zip(logits.argmax(1), TEST, strict=True)])
    assert run.metrics["tuned"]["accuracy"] == pytest.approx(right) and right > 0.6


def test_a_streams_first_block_chooses_the_model_and_fits_its_head(recipe_file, tmp_path):
    tiny.write_rows(tmp_path / "rows.jsonl", TRAIN)
    settings = {"data.streaming": True, "max_steps": 1, **QUICK}
    run = hfrecipes.run(recipe_file, tmp_path / "rows.jsonl", test_data=TEST, output=tmp_path / "run", **settings)
    assert run.metrics["tuned"]["accuracy"] > 0.85
    longer = hfrecipes.run(recipe_file, test_data=TEST, output=tmp_path / "run", resume=True, max_steps=3)
    assert longer.metrics["train"]["steps"] == 3 and longer.metrics["tuned"]["accuracy"] > 0.85


def test_a_named_sentence_encoder_gets_a_fitted_head_too(tiny_model, tmp_path):
    encoder = shutil.copytree(tiny_model("bert"), tmp_path / "encoder")
    (encoder / "modules.json").write_text("[]")
    numbers = [row | {"label": list(TOPICS).index(row["label"]) + 0.5} for row in TRAIN]
    for name, rows, metric in (("classes", TRAIN, "accuracy"), ("numbers", numbers, "pearson")):
        run = hfrecipes.run("classify", rows, model=encoder, output=tmp_path / name, max_steps=1, **QUICK)
        assert run.metrics["tuned"][metric] > 0.85


@pytest.mark.parametrize(
    ("recipe", "family", "more"),
    [
        ("classify", "distilbert", {}),
        ("classify", "roberta", {}),
        ("classify", "llama", {}),
        ("classify", "bert", {"lora": True}),
        ("prune", "bert", {"pruning.sparsity": 0.01}),
    ],
)
def test_a_new_head_for_few_rows_starts_fitted(tiny_model, tmp_path, recipe, family, more):
    """One step teaches a random head nothing. A Llama's head has no bias."""
    settings = QUICK | more | {"max_steps": 1, "learning_rate": 1e-9}
    run = hfrecipes.run(recipe, TRAIN, test_data=TEST, model=tiny_model(family), output=tmp_path, **settings)
    classify = tf.pipeline("text-classification", model=str(run.path / "model"), device="cpu")
    right = sum(classify(row["text"])[0]["label"] == row["label"] for row in TEST) / len(TEST)
    assert run.metrics["tuned"]["accuracy"] == pytest.approx(right) and right > 0.6
    layers = tf.AutoConfig.from_pretrained(tiny_model(family)).num_hidden_layers
    assert classify.model.config.num_hidden_layers == layers + (family in ("distilbert", "roberta"))
    if "lora" in more:
        plain = tf.AutoModelForSequenceClassification.from_pretrained(tiny_model(family), config=classify.model.config)
        adapted = peft.PeftModel.from_pretrained(plain, run.path / "adapter").eval()
        inputs = classify.tokenizer(TEST[0]["text"], return_tensors="pt")
        assert torch.allclose(adapted(**inputs).logits, classify.model(**inputs).logits, atol=1e-3)


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta"])
def test_mean_pooling_gives_the_first_token_the_mean_of_the_real_ones(tiny_model, family):
    model = tf.AutoModelForSequenceClassification.from_pretrained(tiny_model(family)).eval()
    tokenizer = tf.AutoTokenizer.from_pretrained(tiny_model(family))
    inputs = tokenizer(["a dog", "the river and the sea in the morning"], padding=True, return_tensors="pt")
    mask = inputs["attention_mask"][..., None]
    mean = (model.base_model(**inputs)[0] * mask).sum(1) / mask.sum(1)
    add_mean_pooling(model)
    assert torch.cosine_similarity(model.base_model(**inputs)[0][:, 0], mean).min() > 0.995


def test_mean_pooling_is_refused_where_it_cannot_be_built(tiny_model, tmp_path):
    with pytest.raises(UserError, match="takes a BERT encoder"):
        hfrecipes.run("classify", TRAIN, model=tiny_model("llama"), output=tmp_path, objective={"pooling": "mean"})
    with pytest.raises(UserError, match="an adapter cannot hold"):
        hfrecipes.run(
            "classify", TRAIN, model=tiny_model("bert"), output=tmp_path, lora=True, objective={"pooling": "mean"}
        )


def test_plain_transformers_gives_the_same_answers_and_the_config_has_their_confidence(fitted):
    config, logits = plain_logits(fitted.path / "model", NOISY)
    answers = fitted.generate([row["text"] for row in NOISY])
    assert [each.output for each in answers] == [config.id2label[int(at)] for at in logits.argmax(1)]
    expected = (logits / config.calibration["temperature"]).softmax(1).amax(1)
    assert [each.confidence for each in answers] == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize("present", [[0, 1, 2, 3], [1, 3]])
def test_a_linear_fit_equals_scikit_learns_on_the_raw_vectors(present):
    rng = np.random.default_rng(0)
    labels = rng.choice(present, 200)
    vectors = (rng.normal(size=(200, 6)) + np.eye(6)[labels] + 5).astype(np.float32)
    spread = np.linalg.norm(vectors - vectors.mean(0), axis=1).mean()
    expected = LogisticRegression(C=30 / spread**2, tol=1e-8, max_iter=5000).fit(vectors.astype(float), labels)
    found = softmax(fit_linear(vectors, labels, 4)(vectors), axis=1)
    assert found[:, present] == pytest.approx(expected.predict_proba(vectors), abs=0.01)


def test_a_linear_fit_of_several_labels_equals_scikit_learns_of_each():
    rng = np.random.default_rng(0)
    labels = (rng.random((300, 5)) < [0.5, 0.02, 0, 1, 0.2]).astype(float)
    vectors = (rng.normal(size=(300, 5)) + labels).astype(np.float32)
    spread = np.linalg.norm(vectors - vectors.mean(0), axis=1).mean()
    for column, found in zip(labels.T, expit(fit_linear(vectors, labels, 5)(vectors)).T, strict=True):
        if np.ptp(column):
            expected = LogisticRegression(C=30 / spread**2, tol=1e-8, max_iter=5000).fit(vectors.astype(float), column)
            column = expected.predict_proba(vectors)[:, 1]
        assert found == pytest.approx(column, abs=0.02)


def test_a_crippled_run_says_first_that_it_loses_to_tfidf(cli, tiny_model, tmp_path):
    tiny.write_rows(tmp_path / "train.jsonl", TRAIN)
    tiny.write_rows(tmp_path / "test.jsonl", TEST)
    files = ["--data", "train.jsonl", "--test-data", "test.jsonl", "--output", "run"]
    crippled = ["objective.head=random", "max_steps=1", "learning_rate=1e-9"]
    result = cli("run", "classify", *files, "--model", tiny_model("bert"), *crippled)
    for said in (result.out, (tmp_path / "run/model/README.md").read_text()):
        assert re.search(r"Do not ship.*\s+.*\s+.*\(TF-IDF\), gets 100.0%.\s+It loses to that", said)
    assert 'class="verdict worse"' in (tmp_path / "run/report.html").read_text()


def test_a_healthy_run_loses_to_nothing(fitted):
    assert "loses" not in (fitted.path / "model/README.md").read_text()
    assert fitted.metrics["base"]["tfidf_accuracy"] == pytest.approx(56 / 60)


def test_regression_has_linear_baselines_too(tiny_model, tmp_path):
    rows = [row | {"label": list(TOPICS).index(row["label"]) + 0.5} for row in TRAIN]
    base = hfrecipes.run("classify", rows, model=tiny_model("bert"), output=tmp_path, max_steps=1, **QUICK).metrics[
        "base"
    ]
    assert max(base["tfidf_loss"], base["frozen_loss"]) < base["baseline_loss"] / 2


def test_calibration_finds_a_known_temperature_and_its_precision_holds_on_new_rows():
    rng = np.random.default_rng(0)
    logits = 3 * rng.normal(size=(8000, 5))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    found = calibrate(2.5 * logits[:4000], labels[:4000])
    assert found.temperature == pytest.approx(2.5, rel=0.05)
    confidence, right = (
        softmax(2.5 * logits / found.temperature, axis=1).max(1)[4000:],
        (logits.argmax(1) == labels)[4000:],
    )
    assert calibration_error(confidence, right) < 0.03
    assert right[confidence >= found.least_confidence(0.95)].mean() == pytest.approx(0.95, abs=0.015)


def test_a_few_right_answers_give_no_certainty():
    logits = np.array([[2.0, 0.0]] * 8)
    assert softmax(logits[0] / calibrate(logits, np.zeros(8, int)).temperature)[0] == pytest.approx(0.9, abs=0.01)


def test_calibration_error_by_hand():
    found = calibration_error(np.array([0.95, 0.95, 0.55, 0.55]), np.array([True, True, False, False]))
    assert found == pytest.approx((2 * 0.05 + 2 * 0.55) / 4)


def test_unsure_answers_keep_their_label_in_every_output(fitted, cli, tmp_path):
    tiny.write_rows(tmp_path / "in.jsonl", [*TEST[:9], {"id": "x", "text": "dog river night", "label": "?"}])
    plain = [json.loads(line) for line in cli("generate", fitted.path, "--data", "in.jsonl", "--json").out.splitlines()]
    least = sorted(each["confidence"] for each in plain)[0] + 1e-4
    cli("generate", fitted.path, "--data", "in.jsonl", "--min-confidence", str(least), "--output", "out.csv")
    with (tmp_path / "out.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["status"] for row in rows] == ["ok" if each["confidence"] > least else "unsure" for each in plain]
    assert {row["status"] for row in rows} == {"ok", "unsure"}
    assert [(row["output"], float(row["confidence"])) for row in rows] == [
        (e["output"], e["confidence"]) for e in plain
    ]


def test_the_reports_precision_is_what_generate_does(fitted):
    figures = fitted.metrics["confidence"]["precisions"][0]
    answers = fitted.generate([row["text"] for row in NOISY], precision=figures["asked"])
    right = [each.output == row["label"] for each, row in zip(answers, NOISY, strict=True) if each.status == "ok"]
    assert (len(right) / len(NOISY), np.mean(right)) == pytest.approx((figures["answered"], figures["right"]))
    with pytest.raises(UserError, match="ask for at most"):
        fitted.generate("dog", precision=1)


def test_confidence_options_are_refused_where_they_mean_nothing(cli, tiny_model):
    assert "among labels" in cli("generate", "causal_lm", "a", "--model", tiny_model("llama"), "--precision", "0.9").err
    assert "from 0 to 1" in cli("generate", "classify", "a", "--precision", "95").err


def test_each_class_has_scikit_learns_figures_and_mistakes_have_examples(fitted):
    analysis = json.loads((fitted.path / "analysis.json").read_text())
    true, said = [row["label"] for row in NOISY], [each.output for each in fitted.generate(NOISY)]
    expected = metrics.classification_report(true, said, output_dict=True)
    assert len(analysis["classes"]) == 3
    for each in analysis["classes"]:
        assert [each["precision"], each["recall"], each["rows"]] == pytest.approx(
            [expected[each["label"]][name] for name in ("precision", "recall", "support")]
        )
    first = analysis["confused"][0]
    assert (first["label"], first["given"], first["rows"]) == ("pets", "water", 4)
    assert first["examples"] == [NOISY[1]["text"], NOISY[16]["text"]]


def test_audit_puts_flipped_labels_first_and_its_sheet_keeps_every_row_and_trains(fitted, cli, tiny_model, tmp_path):
    flipped = {"T4", "T40", "T100"}
    rows = [row | {"label": "day"} if row["id"] in flipped else row for row in TRAIN]
    tiny.write_rows(tmp_path / "rows.jsonl", [{"id": "blank", "text": "=1+1", "label": ""}, *rows])
    assert cli("audit", fitted.path, "--data", "rows.jsonl", "--output", "sheet.csv").code == 0
    with (tmp_path / "sheet.csv").open(encoding="utf-8-sig") as file:
        sheet = list(csv.DictReader(file))
    assert list(sheet[0])[:3] == ["id", "text", "label"]
    assert {(row["id"], row["suggested"]) for row in sheet[1:4]} == {(name, "water") for name in flipped}
    assert (len(sheet), sheet[0]["id"], sheet[0]["suspicion"], sheet[0]["label_next"]) == (151, "blank", "", "1")
    assert cli("run", "classify", "--data", "sheet.csv", "--model", tiny_model("bert"), "max_steps=1").code == 0
    assert "takes a new" in cli("audit", fitted.path, "--output", "sheet.csv").err


def test_audit_reads_the_runs_own_data_by_default_and_adds_two_columns_once(fitted, tmp_path):
    rows = fitted.audit(output=tmp_path / "one.csv")
    assert sorted(each.columns["id"] for each in rows) == sorted(row["id"] for row in TRAIN)
    fitted.audit(tmp_path / "one.csv", output=tmp_path / "two.csv")
    assert (tmp_path / "two.csv").read_text("utf-8-sig").startswith("id,text,label,suggested,suspicion\n")
