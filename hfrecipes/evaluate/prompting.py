"""Outputs with no fine-tuning: a task's own baselines, the nearest training row, or such rows in the base's prompt."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from transformers import PreTrainedModel

from hfrecipes.evaluate.scores import Score, predict_all
from hfrecipes.evaluate.splits import Splits
from hfrecipes.generate.engine import Engine
from hfrecipes.modeling.prompts import Shot
from hfrecipes.tasks.dataset import Examples
from hfrecipes.tasks.evaluator import Baseline, Case, Known
from hfrecipes.tasks.tfidf import tfidf_vectors

SHOTS = 3
SEARCHED_ROWS = 50_000
SHOT_TOKENS = 768
_MARKUP_TOKENS = 16
"""About what a chat template adds to an exchange, and a little more."""
_COMPARED_CHARACTERS = 1000


def with_output_baselines(base: Score, model: PreTrainedModel, splits: Splits) -> Score:
    scored, evaluator = splits.scored, splits.scored.task.evaluator
    if not base.tally():
        return base
    cases = evaluator.cases(scored.mapped_rows())
    baselines = evaluator.baselines(Known(splits.own_rows, splits.validation.mapped_rows, model), cases)
    all_shots = (shot for row in splits.own_rows() for shot in evaluator.shots(row))
    if shots := list(itertools.islice(all_shots, SEARCHED_ROWS)):
        baselines += _from_shots(model, shots, cases, scored)
    return with_outputs(base, baselines, scored)


def with_outputs(base: Score, baselines: Sequence[Baseline], scored: Examples) -> Score:
    """The base's score, with these baselines' metrics beside its own."""
    evaluator = scored.task.evaluator
    cases, metrics, tallies = evaluator.cases(scored.mapped_rows()), dict(base.metrics), dict(base.tallies)
    primary = evaluator.primary_metric(cases)
    for each in baselines:
        metrics |= evaluator.output_metrics(cases, each.outputs, f"{each.kind}_")
        if name := each.judged_by or primary:
            tallies[each.kind] = dataclasses.asdict(evaluator.stats(name, cases, each.outputs))
    explained = "; ".join(filter(None, [base.method.get("baseline"), *(each.explanation for each in baselines)]))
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
