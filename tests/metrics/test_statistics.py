import numpy as np
import pytest
import torch
import transformers as tf
from scipy import stats
from sklearn import metrics

from hfrecipes.compute.encoders import Classifier
from hfrecipes.metrics.classification import auc, class_metrics, correlations
from tests import tiny


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.filterwarnings("ignore")
def test_metrics_equal_scikit_learns_and_scipys(seed):
    rng = np.random.default_rng(seed)
    size, classes = int(rng.integers(5, 60)), int(rng.integers(2, 7))
    labels = rng.integers(classes, size=size)
    predicted = np.where(rng.random(size) < 0.5, labels, rng.integers(classes, size=size)) * (seed % 5 > 0)
    expected = {
        "f1": metrics.f1_score(labels, predicted, average="binary" if classes == 2 else "macro"),
        "mcc": metrics.matthews_corrcoef(labels, predicted),
    }
    assert class_metrics(predicted.astype(float), labels.astype(float), classes) == pytest.approx(expected)
    scores = (labels + rng.normal(size=size)).round(seed % 3)  # Rounded, for ties.
    expected = {"pearson": stats.pearsonr(scores, labels)[0], "spearman": stats.spearmanr(scores, labels)[0]}
    assert correlations(scores, labels.astype(float)) == pytest.approx(expected)
    positive = labels > labels.min()
    assert auc(scores, positive) == pytest.approx(metrics.roc_auc_score(positive, scores))


@pytest.mark.parametrize("family", tiny.MASKED)
def test_a_packed_classifier_gives_each_rows_own_logits(family):
    torch.manual_seed(0)
    model = tf.AutoModelForSequenceClassification.from_config(tiny.config_for(family, num_labels=3)).eval()
    rows, widths = tiny.random_examples(family, [40, 3, 17, 5, 12, 8]), []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, output: widths.append(inputs[0].numel()))
    logits = Classifier(model).logits(tiny.collate(rows) | {"labels": torch.zeros(6)})
    assert widths[0] < 6 * 40 / 1.9
    alone = torch.cat([model(torch.tensor([row["input_ids"]])).logits for row in rows])
    torch.testing.assert_close(logits, alone, rtol=1e-4, atol=1e-5)
