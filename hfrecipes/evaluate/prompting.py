"""What a writer's user could have with no fine-tuning: the nearest training row, or such rows in the base's prompt."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence

import numpy as np
from transformers import PreTrainedModel

from hfrecipes.data.spec import Row
from hfrecipes.evaluate.baselines import tfidf_vectors
from hfrecipes.evaluate.scores import Score, predict_all
from hfrecipes.generate.engine import Engine
from hfrecipes.modeling.prompts import Shot
from hfrecipes.tasks.dataset import Examples
from hfrecipes.tasks.writing import WritingMetric

SHOTS = 3
SEARCHED_ROWS = 50_000
SHOT_TOKENS = 768
_MARKUP_TOKENS = 16
"""About what a chat template adds to an exchange, and a little more."""
_COMPARED_CHARACTERS = 1000

_EXPLAINED = {
    "few_shot": f"few-shot is the base model with the {SHOTS} nearest training rows in its prompt",
    "nearest": "the nearest row is the answer of the training row whose input is most alike",
}


def with_writing_baselines(base: Score, model: PreTrainedModel, train: Iterable[Row], scored: Examples) -> Score:
    metric = scored.task.metric
    if not (isinstance(metric, WritingMetric) and base.tally()):
        return base
    cases = metric.cases(scored.mapped_rows())
    shots = list(itertools.islice((shot for row in train for shot in metric.shots(row)), SEARCHED_ROWS))
    nearest, outputs = nearest_shots([case.question for case in cases], shots), {}
    if not scored.spec.has_own_vocabulary:  # A model from scratch has not learned to follow examples.
        rows = [case.row | {"_shots": _fitting(own, scored)} for case, own in zip(cases, nearest, strict=True)]
        written = predict_all(Engine(model, scored.spec), scored, rows, "Few-shot, writing", free=False)
        outputs["few_shot"] = [each.output for each in written]
    outputs["nearest"] = [own[0].answer for own in nearest]
    metrics, tallies = dict(base.metrics), dict(base.tallies)
    for kind, texts in outputs.items():
        metrics |= metric.figures(cases, texts, f"{kind}_")
        if tally := metric.tally(scored.mapped_rows(), texts):
            tallies[kind] = dataclasses.asdict(tally)
    explained = "; ".join(filter(None, [base.method.get("baseline"), *map(_EXPLAINED.get, outputs)]))
    return dataclasses.replace(base, metrics=metrics, tallies=tallies, method=base.method | {"baseline": explained})


def nearest_shots(questions: Sequence[str], shots: Sequence[Shot]) -> list[list[Shot]]:
    """For each question the few that are most alike by TF-IDF, the nearest first."""
    texts = [*(shot.question for shot in shots), *questions]
    vectors = tfidf_vectors([{"text": text[-_COMPARED_CHARACTERS:]} for text in texts], len(shots))
    if vectors is None:
        return [list(shots[:SHOTS])] * len(questions)
    known = vectors[: len(shots)].T.tocsr()
    alike = ((vectors[at] @ known).toarray()[0] for at in range(len(shots), len(texts)))
    return [[shots[at] for at in np.argsort(-each, kind="stable")[:SHOTS]] for each in alike]


def _fitting(shots: Sequence[Shot], scored: Examples) -> list[Shot]:
    """Those that leave room for the input and its output, with the nearest last."""
    spec, kept = scored.spec, list[Shot]()
    own = scored.stats.longest + scored.stats.longest_label
    room = min(SHOT_TOKENS, spec.positions - own) if spec.positions else SHOT_TOKENS
    for shot in shots:
        size = len(spec.tokenize(f"{shot.question}\n{shot.answer}")) + _MARKUP_TOKENS
        if size <= room:
            kept, room = [shot, *kept], room - size
    return kept
