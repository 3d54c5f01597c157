"""Several labels a text, against scikit-learn and plain transformers."""

import json

import numpy as np
import pytest
import transformers as tf
from sklearn.metrics import f1_score
from sklearn.preprocessing import MultiLabelBinarizer

import hfrecipes
from hfrecipes.metrics.classification import choose_thresholds
from tests import tiny

ROWS = tiny.sample_rows("reviews.jsonl")
TEST = ROWS[:30]


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    settings = {"max_steps": 40, "learning_rate": 5e-3, "disable_tqdm": True, "eval_data": ROWS[30:70]}
    folder = tmp_path_factory.mktemp("several")
    return hfrecipes.run("classify", ROWS[:130], test_data=TEST, model=tiny_model("bert"), output=folder, **settings)


def test_plain_transformers_with_the_stored_thresholds_gives_the_outputs_and_scikit_learn_the_scores(run):
    classify = tf.pipeline("text-classification", model=str(run.path / "model"), top_k=None)
    least = classify.model.config.thresholds
    assert set(least.values()) != {0.5}
    texts = [row["text"] for row in TEST]
    plain = [[each["label"] for each in row if each["score"] >= least[each["label"]]] for row in classify(texts)]
    assert [each.output for each in hfrecipes.load(run.path).generate(texts)] == list(map(", ".join, plain))
    binary = MultiLabelBinarizer(classes=list(least))
    true, said = (binary.fit_transform(each) for each in ([row["labels"] for row in TEST], plain))
    for average in ("micro", "macro"):
        assert run.metrics["tuned"][f"{average}_f1"] == pytest.approx(f1_score(true, said, average=average))
    assert run.metrics["tuned"]["micro_f1"] > 0.3


def test_rows_with_no_label_are_kept_and_the_verdict_has_tf_idf(run):
    assert any(not row["labels"] for row in ROWS[:130])
    assert run.metrics["data"]["train_rows"] == 130
    verdict = run.metrics["verdict"]
    assert (verdict["metric"], [each["against"] for each in verdict["rivals"]]) == ("micro_f1", ["tfidf", "frozen"])
    assert run.metrics["base"]["tfidf_micro_f1"] > 0.9  # The scored rows are training rows too.
    errors = json.loads((run.path / "analysis.json").read_text())["errors"]
    assert sum(int(row[-1]) for row in errors["table"][1:]) == sum(len(row["labels"]) for row in TEST)


def test_thresholds_come_near_the_best_for_chances_that_are_true():
    rng = np.random.default_rng(0)
    shares = rng.beta(0.3, 2, (40_000, 3))
    truth = rng.random(shares.shape) < shares
    chosen = choose_thresholds(shares, truth)
    # For true chances, the best threshold is half of the best F1 (Lipton, Elkan and Naryanaswamy 2014).
    assert chosen == pytest.approx([f1_score(truth, shares >= chosen, average="micro") / 2] * 3, abs=0.05)
