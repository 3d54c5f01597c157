"""Batch size and accumulation change no step and no score, under any objective."""

import pytest
import torch

from tests import tiny
from tests.tasks.helpers import SCRATCH, model_for, one_step, plan_for


def guides(sizes):
    rows = tiny.sample_rows("guides.jsonl")
    return [{"text": ". ".join(row["text"].split(". ")[:size])} for row, size in zip(rows, sizes, strict=False)]


def tickets(label):
    rows = tiny.sample_rows("tickets.jsonl")[:8]
    return [{"text": row["text"] * (1 + at % 4), "label": label(at, row)} for at, row in enumerate(rows)]


SIZES = [12, 5, 9, 6, 11, 5, 7, 8]
POEMS = [
    {"keywords": [row["lines"][0][0]], "text": "".join(row["lines"]) * (1 + at)}
    for at, row in enumerate(tiny.sample_rows("ci.jsonl")[:8])
]
CASES = {
    "chat": ("chat", "llama", tiny.sample_rows("dialogues.jsonl")[:8], {}),
    "prefer": ("prefer", "llama", tiny.sample_rows("preferences.jsonl")[:8], {}),
    "classes": ("classify", "bert", tickets(lambda at, row: row["label"]), {}),
    "classes, causal": ("classify", "gpt2", tickets(lambda at, row: row["label"]), {}),
    "regression": ("classify", "distilbert", tickets(lambda at, row: at / 3), {}),
    "electra": ("electra", None, guides([1, 2, 1, 3, 1, 1, 4, 2]), {"objective.max_length": 256}),
    "reformer": ("keywords2text_reformer", None, POEMS, {}),
    "coherence": ("coherence", "bert", guides(SIZES), {}),
    "coherence, trained encoder": ("coherence", "bert", guides(SIZES), {"objective.train_encoder": True}),
    "next_sentence": ("next_sentence", "bert", guides(SIZES), {"objective.candidates": 20}),
    "songnet": ("songnet", None, tiny.sample_rows("ci.jsonl")[:8], {}),
}


@pytest.mark.parametrize("case", CASES)
def test_steps_and_scores_do_not_depend_on_how_rows_are_batched(case, tiny_model, tmp_path):
    recipe, family, rows, settings = CASES[case]
    plan = plan_for(recipe, rows, **settings | ({"model.name": tiny_model(family)} if family else SCRATCH))
    assert len(plan.train) == 8
    results = [
        one_step(
            plan,
            tmp_path,
            per_device_train_batch_size=batch,
            gradient_accumulation_steps=8 // batch,
            per_device_eval_batch_size=scored,
        )
        for batch, scored in [(1, 1), (2, 3), (8, 16)]
    ]
    untrained = model_for(plan).state_dict()
    assert max(float((results[0][0][name] - weight).abs().max()) for name, weight in untrained.items()) > 1e-3
    for weights, metrics in results[1:]:
        torch.testing.assert_close(weights, results[0][0], rtol=1e-4, atol=2e-5)
        assert metrics == pytest.approx(results[0][1], rel=1e-4, abs=1e-5)
