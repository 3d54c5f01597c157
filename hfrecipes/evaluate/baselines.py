"""What a user could have with no fine-tuning: a linear model, the nearest row, a prompt, or token frequencies."""

import dataclasses
import itertools
import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
from scipy import sparse
from sklearn.preprocessing import normalize
from transformers import PreTrainedModel

from hfrecipes.evaluate.logits import AllExamples, LogitScorer, Numbers, as_others_choose
from hfrecipes.evaluate.scores import Score, Splits, measure, predict_all, with_baseline
from hfrecipes.generate.engine import TorchEngine
from hfrecipes.limits import MAX_ROWS_TIMES_LABELS
from hfrecipes.metrics.folds import folds
from hfrecipes.modeling.prompts import Shot
from hfrecipes.tasks.dataset import Examples
from hfrecipes.tasks.evaluator import Baseline, BaselineInputs, Case
from hfrecipes.tasks.label_texts import name_examples
from hfrecipes.tasks.linear import EXPLAINED, fit_texts, sparse_scores, tfidf_vectors
from hfrecipes.tasks.vectors import Matrix, mean_vectors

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
    return _explained(dataclasses.replace(base, metrics=metrics, tallies=tallies), baselines)


def _explained(base: Score, baselines: Sequence[Baseline]) -> Score:
    explained = "; ".join(filter(None, [base.method.get("baseline"), *(each.explanation for each in baselines)]))
    return dataclasses.replace(base, method=base.method | {"baseline": explained})


def _from_shots(
    model: PreTrainedModel, shots: Sequence[Shot], cases: Sequence[Case], scored: Examples
) -> Iterator[Baseline]:
    nearest = nearest_shots([case.question for case in cases], shots)
    # A tagger has no prompt, and a model from scratch has not learned to follow examples.
    if scored.task.prompter and not scored.spec.has_own_vocabulary:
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


def with_linear_baselines(base: Score, model: PreTrainedModel, splits: Splits) -> Score:
    """They learn from the run's training rows, and are scored as the run's model is."""
    task, scored, config = splits.train.task, splits.scored, splits.train.spec.config
    if not task.evaluator.has_labels:
        return base
    if len(splits.train) * config.num_labels > MAX_ROWS_TIMES_LABELS:
        logger.info(f"The linear baselines are left out: they take up to {MAX_ROWS_TIMES_LABELS:,} rows times labels.")
        return base
    rows, scorer, summed = AllExamples(splits), LogitScorer(model, task), task.evaluator.summed_metric
    fit, baselines = "ridge" if config.num_labels == 1 else "logistic", []
    for kind, logits in _linear_logits(model, splits, rows, scorer):
        its = scorer.of_scored(splits, rows, logits)
        baselines.append(Baseline(kind, EXPLAINED[kind].format(fit=fit), its.outputs))
        if rows.labels.ndim == 1:  # With several labels, only the outputs compare.
            metrics, sums = {f"{kind}_{summed}": its.metrics[summed]}, {f"{kind}_{summed}": its.sums[summed]}
            base = dataclasses.replace(base, metrics=base.metrics | metrics, sums=base.sums | sums)
    if not task.evaluator.needs_outputs:
        return _explained(base, baselines)
    if hasattr(config, "usual_label"):
        usual = f"{config.usual_label:.4f}" if config.num_labels == 1 else config.id2label[config.usual_label]
        baselines.append(Baseline("baseline", "", [usual] * len(scored)))
    return with_outputs(base, baselines, scored)


def _linear_logits(
    model: PreTrainedModel, splits: Splits, rows: AllExamples, scorer: LogitScorer
) -> Iterator[tuple[str, Matrix]]:
    train, config, labels = splits.train, splits.train.spec.config, rows.labels
    wanted = np.union1d(rows.validation, rows.scored)

    def tfidf(counts: sparse.csr_matrix, c: float, known: Numbers, asked: Numbers) -> np.ndarray:
        return sparse_scores(counts[known], labels[known], counts[asked], config, c)

    def frozen(known: Numbers, asked: Numbers) -> Matrix:
        return fit_texts(vectors[known], labels[known], config).of_texts(vectors[asked], config)

    if len(train) and len(rows.rows) == len(labels) and (counts := tfidf_vectors(rows.rows, len(train))) is not None:
        penalties = (10,) if labels.ndim == 1 else (1, 10)
        tried = [rows.logits(partial(tfidf, counts, c), wanted, config.num_labels) for c in penalties]
        best = scorer.chooser(splits.validation, [each[rows.validation] for each in tried])
        logits = tried[best(np.ones(len(rows.validation), bool))].copy()
        if splits.validation is splits.scored:
            parts = list(folds(splits.scored.documents()))
            logits[rows.scored] = as_others_choose([each[rows.scored] for each in tried], best, parts)
        yield "tfidf", logits
    names = name_examples(train.recipe, train.task) if train.task.fits_head and labels.ndim == 1 else []
    title = "" if train.recipe.training.get("disable_tqdm") else "Baselines"
    if (read := mean_vectors(model, [*rows.examples, *names], train.spec.pad_id, title)) is None:
        return
    vectors = read
    if len(train):
        yield "frozen", rows.logits(frozen, wanted, config.num_labels)
    if names:
        texts, of_names = np.split(normalize(vectors.means()), [len(labels)])
        nearest = np.full((len(labels), config.num_labels), -1, np.float32)
        np.maximum.at(nearest.T, np.array([name.label for name in names]), of_names @ texts.T)
        yield "zero_shot", nearest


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
