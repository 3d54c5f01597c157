"""Outputs with no fine-tuning: a task's own baselines, the nearest training row, or such rows in the base's prompt."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from transformers import PreTrainedModel

from hfrecipes.evaluate.scores import Score, predict_all
from hfrecipes.evaluate.splits import Splits
from hfrecipes.generate.engine import Engine
from hfrecipes.metrics.tally import Tally
from hfrecipes.modeling.prompts import Shot
from hfrecipes.tasks.dataset import Examples
from hfrecipes.tasks.outputs import Baseline, Case, Known, OutputMetric, documents_of
from hfrecipes.tasks.tfidf import tfidf_vectors

SHOTS = 3
SEARCHED_ROWS = 50_000
SHOT_TOKENS = 768
_MARKUP_TOKENS = 16
"""About what a chat template adds to an exchange, and a little more."""
_COMPARED_CHARACTERS = 1000


def with_output_baselines(base: Score, model: PreTrainedModel, splits: Splits) -> Score:
    scored, metric = splits.scored, splits.scored.task.metric
    if not (isinstance(metric, OutputMetric) and base.tally()):
        return base
    cases = metric.cases(scored.mapped_rows())
    found = metric.baselines(Known(splits.own_rows, splits.validation.mapped_rows, model), cases)
    if shots := list(
        itertools.islice((shot for row in splits.own_rows() for shot in metric.shots(row)), SEARCHED_ROWS)
    ):
        found += _from_shots(model, shots, cases, scored)
    metrics, tallies = dict(base.metrics), dict(base.tallies)
    for each in found:
        metrics |= metric.figures(cases, each.outputs, f"{each.kind}_")
        if each.kind == "empty":  # Its F1 is always 0, and yet it may be wholly right more often than the model.
            counts = metric.counts("exact_match", cases, each.outputs)
            tallies[each.kind] = dataclasses.asdict(Tally("exact_match", counts, documents_of(cases)))
        elif tally := metric.tally(scored.mapped_rows(), each.outputs):
            tallies[each.kind] = dataclasses.asdict(tally)
    explained = "; ".join(filter(None, [base.method.get("baseline"), *(each.explanation for each in found)]))
    return dataclasses.replace(base, metrics=metrics, tallies=tallies, method=base.method | {"baseline": explained})


def _from_shots(
    model: PreTrainedModel, shots: Sequence[Shot], cases: Sequence[Case], scored: Examples
) -> Iterator[Baseline]:
    nearest = nearest_shots([case.question for case in cases], shots)
    if not scored.spec.has_own_vocabulary:  # A model from scratch has not learned to follow examples.
        rows = [case.row | {"_shots": _fitting(own, scored)} for case, own in zip(cases, nearest, strict=True)]
        written = predict_all(Engine(model, scored.spec), scored, rows, "Few-shot, outputs", free=False)
        explanation = f"few-shot is the base model with the {SHOTS} nearest training rows in its prompt"
        yield Baseline("few_shot", explanation, [each.output for each in written])
    explanation = "the nearest row is the answer of the training row whose input is most alike"
    yield Baseline("nearest", explanation, [own[0].answer for own in nearest])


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
