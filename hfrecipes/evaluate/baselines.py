"""What a user could have with no fine-tuning: a linear model, the nearest row, a prompt, or token frequencies."""

import dataclasses
import itertools
import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from transformers import PreTrainedConfig, PreTrainedModel

from hfrecipes.evaluate.scores import Score, Splits, measure, predict_all, with_baseline
from hfrecipes.generate.engine import TorchEngine
from hfrecipes.limits import MAX_ROWS_TIMES_LABELS
from hfrecipes.modeling.prompts import Shot
from hfrecipes.tasks.dataset import Examples
from hfrecipes.tasks.evaluator import Baseline, BaselineInputs, Case
from hfrecipes.tasks.linear import EXPLAINED, fit_texts, mean_vectors, row_weights, sparse_scores, tfidf_vectors

SHOTS = 3
SEARCHED_ROWS = 50_000
SHOT_TOKENS = 768
_MARKUP_TOKENS = 16
"""About what a chat template adds to an exchange, and a little more."""
_COMPARED_CHARACTERS = 1000

logger = logging.getLogger("hfrecipes")


def with_output_baselines(base: Score, model: PreTrainedModel, splits: Splits) -> Score:
    scored, evaluator = splits.scored, splits.scored.task.evaluator
    if not (base.stats() or evaluator.own):
        return base
    cases = evaluator.cases(scored.mapped_rows())
    baselines = evaluator.baselines(BaselineInputs(splits.own_rows, splits.validation.mapped_rows, model), cases)
    all_shots = (shot for row in splits.own_rows() for shot in evaluator.shots(row))
    if shots := list(itertools.islice(all_shots, SEARCHED_ROWS)):
        baselines += _from_shots(model, shots, cases, scored)
    return with_outputs(base, baselines, scored) if baselines or base.stats() else base


def with_outputs(base: Score, baselines: Sequence[Baseline], scored: Examples) -> Score:
    """The base's score, with these baselines' metrics beside its own."""
    evaluator = scored.task.evaluator
    cases, metrics, tallies = evaluator.cases(scored.mapped_rows()), dict(base.metrics), dict(base.tallies)
    primary = evaluator.primary_metric(cases)
    for each in baselines:
        of_outputs, stats = evaluator.score_outputs(cases, each.outputs, primary, f"{each.kind}_")
        metrics |= of_outputs
        if each.judged_by:
            stats = evaluator.stats(each.judged_by, cases, each.outputs)
        if stats:
            tallies[each.kind] = dataclasses.asdict(stats)
    explained = "; ".join(filter(None, [base.method.get("baseline"), *(each.explanation for each in baselines)]))
    return dataclasses.replace(base, metrics=metrics, tallies=tallies, method=base.method | {"baseline": explained})


def _from_shots(
    model: PreTrainedModel, shots: Sequence[Shot], cases: Sequence[Case], scored: Examples
) -> Iterator[Baseline]:
    nearest = nearest_shots([case.question for case in cases], shots)
    if not scored.spec.has_own_vocabulary:  # A model from scratch has not learned to follow examples.
        rows = [case.row | {"_shots": _fitting(own, scored)} for case, own in zip(cases, nearest, strict=True)]
        generated = predict_all(TorchEngine(model, scored.spec), scored, rows, "Few-shot, outputs")
        explanation = f"few-shot is the base model with the {SHOTS} nearest training rows in its prompt"
        yield Baseline("few_shot", explanation, [each.output for each in generated])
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


def with_linear_baselines(base: Score, model: PreTrainedModel, train: Examples, scored: Examples) -> Score:
    """Both learn from the run's training rows, and are scored on its scored rows."""
    if not train.task.evaluator.has_labels:
        return base
    config, classes = train.spec.config, train.spec.config.num_labels
    if len(train) * classes > MAX_ROWS_TIMES_LABELS:
        logger.info(f"The linear baselines are left out: they take up to {MAX_ROWS_TIMES_LABELS:,} rows times labels.")
        return base
    examples = [each[at] for each in (train, scored) for at in range(len(each))]
    labels, truth = np.split(np.array([example.label for example in examples]), [len(train)])
    scores: dict[str, np.ndarray] = {}
    rows = [*train.mapped_rows(), *scored.mapped_rows()]
    if len(rows) == len(examples) and (counts := tfidf_vectors(rows, len(train))) is not None:
        weights = row_weights(labels, config)
        scores["tfidf"] = sparse_scores(counts[: len(train)], labels, counts[len(train) :], classes, weights)
    title = "" if train.recipe.training.get("disable_tqdm") else "Baselines"
    if (vectors := mean_vectors(model, examples, train.spec.pad_id, title)) is not None:
        scores["frozen"] = fit_texts(vectors[: len(train)], labels, config).of_texts(vectors[len(train) :], config)
    if train.task.evaluator.needs_outputs and len(rows) == len(examples):
        base = with_outputs(base, _as_outputs(scores, config, len(scored)), scored)
    metric = "loss" if classes == 1 else "accuracy"
    sums = {
        f"{name}_{metric}": (each[:, 0] - truth) ** 2 if classes == 1 else each.argmax(1) == truth
        for name, each in scores.items()
    }
    explained = [EXPLAINED[name].format(fit="ridge" if classes == 1 else "logistic") for name in scores]
    return dataclasses.replace(
        base,
        metrics=base.metrics | {name: float(values.mean()) for name, values in sums.items()},
        sums=base.sums | {name: values.astype(float).tolist() for name, values in sums.items()},
        method=base.method | {"baseline": "; ".join(filter(None, [base.method.get("baseline"), *explained]))},
    )


def _as_outputs(scores: Mapping[str, np.ndarray], config: PreTrainedConfig, rows: int) -> list[Baseline]:
    """The answers as the model would write them, with the usual training label as the trivial baseline."""
    answers = {kind: each[:, 0] if config.num_labels == 1 else each.argmax(1) for kind, each in scores.items()}
    answers["baseline"] = np.full(rows, config.usual_label)
    spell = "{:.4f}".format if config.num_labels == 1 else config.id2label.__getitem__
    return [Baseline(kind, "", [spell(answer) for answer in each.tolist()]) for kind, each in answers.items()]


def with_teacher(base: Score, teacher: PreTrainedModel, scored: Examples) -> Score:
    """By its loss alone: a teacher is often too large to write the outputs in good time."""
    found = measure(teacher, scored, "Teacher")
    sums = {name: values.tolist() for name, values in found.sums.items()}
    return with_baseline(base, "teacher", Score(found.metrics, {}, sums, {}, [], []), scored.task)


def unigram_sums(
    training: Iterable[Sequence[int]], scored: Iterable[Sequence[int]], vocabulary: int
) -> dict[str, list[float]]:
    """Each scored example's summed `nll` and `accuracy`. Unseen tokens share a part by Witten and Bell's rule."""
    counts: Counter[int] = Counter()
    for tokens in training:
        counts.update(tokens)
    spare, commonest = len(counts) / vocabulary, counts.most_common(1)[0][0]
    total = counts.total() + len(counts)
    sums: dict[str, list[float]] = {"nll": [], "accuracy": []}
    for tokens in scored:
        sums["nll"].append(-sum(math.log((counts[token] + spare) / total) for token in tokens))
        sums["accuracy"].append(tokens.count(commonest))
    return sums
