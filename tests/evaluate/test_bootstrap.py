import numpy as np
import pytest
from sacrebleu import corpus_bleu

from hfrecipes.evaluate.bootstrap import compare, compare_stats
from hfrecipes.metrics.stats import MetricStats
from hfrecipes.metrics.text import Output, text_counts
from tests import tiny


def verdict(shift, documents, windows=1):
    rng = np.random.default_rng(0)
    counts = rng.integers(50, 150, documents * windows)
    noise = rng.normal(0, 0.1, len(counts))
    tuned = counts * (3 + shift + noise - np.average(noise, weights=counts))
    return compare("loss", counts * 3.0, tuned, counts, np.arange(len(counts)) // windows, seed=0)


def test_the_result_follows_the_interval():
    assert [verdict(shift, 100).result for shift in (-0.1, 0.005, 0.1)] == ["better", "unclear", "worse"]


def test_the_interval_is_about_two_standard_errors():
    low, high = verdict(0, 100).interval
    assert 0.016 < (high - low) / 2 < 0.024


def test_few_documents_are_resampled_in_blocks_and_too_few_units_are_unclear():
    assert (verdict(-1, 1, windows=200).units, verdict(-1, 1, windows=200).result) == (40, "better")
    assert (verdict(-1, 9).interval, verdict(-1, 9).result) == (None, "unclear")


@pytest.mark.slow
def test_the_interval_covers_the_true_difference_95_times_in_100():
    """200 documents of skewed lengths, each with an effect of its own and three windows that share it."""
    rng, covered, trials = np.random.default_rng(1), 0, 1000
    for trial in range(trials):
        counts = np.ceil(rng.lognormal(4, 0.6, 200).repeat(3))
        base = counts * rng.normal(3, 0.5, 600)
        tuned = base + counts * rng.normal(-0.1, 0.2, 200).repeat(3) + np.sqrt(counts) * rng.normal(size=600)
        low, high = compare("loss", base, tuned, counts, np.arange(600) // 3, trial).interval
        covered += low <= -0.1 <= high
    assert 0.93 <= covered / trials <= 0.97


def test_bleus_interval_is_that_of_resampling_the_sentences_themselves():
    rng = np.random.default_rng(0)
    references = [row["text"] for row in tiny.sample_rows("keywords.jsonl")[:40]]
    base, tuned = ([" ".join(w for w in text.split() if rng.random() < p) for text in references] for p in (0.7, 0.85))
    tallies = (
        MetricStats("bleu", text_counts("bleu", list(map(Output, each, zip(references)))), list(range(40)))
        for each in (base, tuned)
    )
    found = compare_stats(*tallies, seed=0)

    def gain(picks):
        scores = [corpus_bleu([each[at] for at in picks], [[references[at] for at in picks]], lowercase=True)
                  for each in (base, tuned)]  # fmt: skip
        return scores[1].score - scores[0].score

    assert found.difference == pytest.approx(gain(range(40)))
    naive = np.percentile([gain(rng.integers(40, size=40)) for _ in range(200)], [2.5, 97.5])
    assert found.interval == pytest.approx(naive, abs=2.5)
