"""Fits a classifier's head on the frozen model: from the labels, then their names too, then the unlabelled rows."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial

import numpy as np
from scipy.special import softmax
from scipy.stats import entropy
from sklearn.metrics import cohen_kappa_score
from transformers import PreTrainedConfig, PreTrainedModel

from hfrecipes.data.records import counted
from hfrecipes.data.split import limit_rows
from hfrecipes.evaluate.bootstrap import compare_stats
from hfrecipes.evaluate.logits import (
    AllExamples,
    HeldOutLogits,
    LogitScorer,
    Numbers,
    as_others_choose,
    primary_stats,
)
from hfrecipes.limits import MAX_ROWS_TIMES_LABELS
from hfrecipes.metrics.stats import MetricStats
from hfrecipes.modeling.loading import bare_model
from hfrecipes.runs.folder import RunFolder
from hfrecipes.runs.writing import Json
from hfrecipes.stages.graph import MOST_TEXTS, Graph
from hfrecipes.stages.state import RunState, StageResult, seconds_since
from hfrecipes.tasks.dataset import Examples
from hfrecipes.tasks.encoding import Example
from hfrecipes.tasks.label_texts import input_examples, name_examples, round_number
from hfrecipes.tasks.linear import Linear, fit_texts
from hfrecipes.tasks.vectors import Matrix, TextVectors, head_inputs

logger = logging.getLogger("hfrecipes")

FitHead = Callable[[Numbers, bool], Linear]
"""From the numbers of the training examples to learn. A fold's head is only scored, and may learn fewer guesses."""

_ROWS_OUTWEIGH_NAME = 200
_NAME_WEIGHT, _ROWS_TO_FADE = 30, 100
"""A name that counted as one row would be outvoted by the accidents of the first few. Hundreds of rows know better."""
_GUESS_WEIGHT = 0.3
"""Of an unlabelled row whose label is sure, against a labelled one."""
_LEAST_KAPPA = 0.5
"""Guesses that agree less with the names have followed something else in the texts, such as a subject for a tone."""
_STEPS_WITH_GUESSES = 12
_QUICK_GUESSES = 3200
_EVEN, _UNEVEN = 1.0, 0.5
"""Each label's total is divided by this power of itself. Equal totals do harm where some labels are far commoner."""
_EVEN_SHARE = 0.7
"""Labels count as even where the perplexity of their shares is at least this share of their number."""


class Heads:
    """The vectors are those of the examples, of which the first `training` train, then of the names, then of the
    unlabelled rows."""

    def __init__(
        self,
        examples: Sequence[Example],
        training: int,
        names: Sequence[Example],
        vectors: TextVectors,
        config: PreTrainedConfig,
    ) -> None:
        self.vectors, self.config = vectors, config
        self.labels = np.array([example.label for example in (*examples, *names)])
        self.names = np.arange(len(examples), len(self.labels))
        self.weights = np.ones(len(self.labels))
        if self.labels.ndim == 1:
            self.weights[self.names] = max(1, _NAME_WEIGHT / (1 + training / _ROWS_TO_FADE) ** 2)
        self._fitted: dict[bytes, Linear] = {}

    def fit(self, known: Numbers) -> Linear:
        if known.tobytes() not in self._fitted:
            some = known[:: math.ceil(len(known) * self.config.num_labels / MAX_ROWS_TIMES_LABELS) or 1]
            vectors, labels, weights = self.vectors[some], self.labels[some], self.weights[some]
            stand_ins, weight = self._stand_ins(np.setdiff1d(some, self.names))
            if stand_ins:
                vectors = vectors.with_texts(np.stack(list(stand_ins.values())))
                labels, weights = np.r_[labels, list(stand_ins)], np.r_[weights, [weight] * len(stand_ins)]
            self._fitted[known.tobytes()] = fit_texts(vectors, labels, self.config, weights)
        return self._fitted[known.tobytes()]

    def _stand_ins(self, rows: Numbers) -> tuple[dict[int, Matrix], float]:
        """A vector for each label that has only a name, which alone would lose to the others' texts, and its weight.

        The other labels' mean vectors are regressed on their names'. The slope also says how far names can be trusted.
        """
        if self.labels.ndim == 2 or np.isin(self.labels[self.names], self.labels[rows]).all():
            return {}, 0
        names, means = self._means(self.names), self._means(rows)
        both = sorted(names.keys() & means.keys())
        if len(both) < 2:
            return {}, 0
        of_names, of_rows = (np.stack([each[label] for label in both]) for each in (names, means))
        centred = of_names - of_names.mean(0)
        slope = np.clip(np.sum(centred * of_rows) / (np.sum(centred**2) or 1), 0, 1)
        offset, weight = of_rows.mean(0) - slope * of_names.mean(0), slope * len(rows) / len(means)
        return {label: offset + slope * name for label, name in names.items() if label not in means}, weight

    def _means(self, numbers: Numbers) -> dict[int, Matrix]:
        vectors, labels = self.vectors[numbers].means(), self.labels[numbers]
        return {label: vectors[labels == label].mean(0) for label in np.unique(labels).tolist()}

    def from_labels(self, known: Numbers, quick: bool = False) -> Linear:
        """Only a label that has no row is learned from its name."""
        if self.labels.ndim == 2:
            has_row = (self.labels[self.names] * self.labels[known].any(0)).any(1)
        else:
            has_row = np.isin(self.labels[self.names], self.labels[known])
        return self.fit(np.r_[known, self.names[~has_row]])

    def with_names(self, known: Numbers, quick: bool = False) -> Linear:
        return self.fit(np.r_[known, self.names])

    def answers(self, head: Linear) -> Numbers:
        """For the unlabelled rows."""
        unlabelled = self.vectors[np.arange(len(self.labels), len(self.vectors.texts))]
        return np.asarray(head.of_texts(unlabelled, self.config).argmax(1))

    def logits(self, rows: AllExamples, fit: FitHead, wanted: Numbers) -> Matrix:
        def predict(known: Numbers, asked: Numbers) -> Matrix:
            return fit(known, len(known) < len(rows.train)).of_texts(self.vectors[asked], self.config)

        return rows.logits(predict, wanted, self.config.num_labels)


class Guesses:
    """Labels for the unlabelled rows, from the head's doubts and the known labels as they spread over the graph."""

    def __init__(self, heads: Heads, rows: AllExamples) -> None:
        self.heads, self.rows = heads, rows
        # A copy of a labelled or a held-out text is left out, as is a second copy of any.
        first: dict[tuple[int, ...], int] = {}
        for at, sequences in enumerate(heads.vectors.texts):
            first.setdefault(tuple(sequences), at)
        self.pool = np.array([at for at in first.values() if at >= len(heads.labels)], int)
        self.nodes = heads.vectors[np.r_[rows.train, self.pool]]
        self.graph = Graph(self.nodes.means())
        self._spread: dict[bytes, Matrix] = {}

    def spread(self, known: Numbers) -> Matrix:
        if known.tobytes() not in self._spread:
            config = self.heads.config
            head = self.heads.with_names(known)
            seeds = softmax(head.of_texts(self.nodes, config), axis=1) ** 2
            seeds[known] = np.eye(config.num_labels)[self.heads.labels[known].astype(int)]
            self._spread[known.tobytes()] = self.graph.spread(seeds, share=0.95, steps=25) + 1e-12
        return self._spread[known.tobytes()]

    def shares(self, known: Numbers, power: float) -> Matrix:
        balanced = self.spread(known) / self.spread(known).sum(0) ** power
        return np.asarray(balanced / balanced.sum(1, keepdims=True))

    def _power(self, known: Numbers) -> float:
        """The one that is right about more of the known rows when they are held out. The totals break a tie."""
        rows, labels = self.rows, self.heads.labels
        is_even = math.exp(entropy(self.spread(known).sum(0))) >= _EVEN_SHARE * self.heads.config.num_labels
        lead = 1.5 if is_even else -1.5
        for fold in rows.folds:
            held = np.intersect1d(rows.train[fold], known)
            spread = self.spread(rows.train[~fold])
            totals = spread.sum(0)
            even, uneven = ((spread[held] / totals**power).argmax(1) for power in (_EVEN, _UNEVEN))
            lead += np.sum(even == labels[held]) - np.sum(uneven == labels[held])
        return _EVEN if lead > 0 else _UNEVEN

    def fit(self, known: Numbers, quick: bool) -> Linear:
        step = len(self.pool) // _QUICK_GUESSES + 1 if quick else 1
        heads, given = self.heads, np.r_[known, self.heads.names]
        shares = self.shares(known, self._power(known))[len(self.rows.train) :: step]
        labels = np.r_[heads.labels[given], shares.argmax(1)].astype(int)
        weights = np.r_[np.ones(len(given)), step * _GUESS_WEIGHT * shares.max(1)]
        texts = heads.vectors[np.r_[given, self.pool[::step]]]
        return fit_texts(texts, labels, heads.config, weights, _STEPS_WITH_GUESSES)


def fit_heads(state: RunState, folder: RunFolder) -> RunState:
    """Cross-validation on the training rows chooses among the heads."""
    began, splits, config = time.perf_counter(), state.splits, state.spec.config
    model = state.load(state.task)
    rows, scorer = AllExamples(splits), LogitScorer(model, state.task)
    names, pool = name_examples(state.recipe, state.task), _pool(state)
    title = "" if state.training.get("disable_tqdm") else "Reading"
    vectors = head_inputs(model, [*rows.examples, *names, *pool], state.spec.pad_id, title)
    heads = Heads(rows.examples, len(rows.train), names, vectors, config)
    fits: dict[str, FitHead] = {}
    most_rows = MAX_ROWS_TIMES_LABELS // config.num_labels
    if not (names or len(rows.train)):
        logger.warning("The labels' names are no words, so the answers mean nothing until some rows have a label.")
    if len(rows.train) or not names:
        fits["labels"] = heads.from_labels
    if names and len(rows.train) < min(_ROWS_OUTWEIGH_NAME * config.num_labels, most_rows):
        fits["names"] = heads.with_names
    if pool and (names or len(rows.train)):
        fits["unlabelled"] = Guesses(heads, rows).fit

    held_out = np.union1d(rows.validation, rows.scored)
    wanted = held_out if len(fits) == 1 else np.union1d(rows.train[rows.in_folds], held_out)
    logits, stages = [], []
    for name, fit in fits.items():
        logits.append(heads.logits(rows, fit, wanted))
        score = _scored_stats(state, scorer, rows, logits[-1]).value if len(rows.scored) else None
        stages.append(StageResult(name, seconds_since(began), score))
        began = time.perf_counter()
    of_train = [each[: len(rows.train)] for each in logits]
    best = scorer.chooser(state.train, of_train, rows.in_folds)
    chosen = best(np.ones(len(rows.train), bool))
    fit = list(fits.values())[chosen]
    head = fit(rows.train, False)
    if pool and names and not len(rows.train):  # No label can choose, so the names have to vouch for the guesses.
        named = heads.with_names(rows.train)
        kappa = cohen_kappa_score(heads.answers(named), heads.answers(head))
        if math.isnan(kappa) or kappa < _LEAST_KAPPA:
            chosen, fit, head = list(fits).index("names"), fits["names"], named
    is_cross_validated = splits.scored_on == "cross_validation"
    scored = as_others_choose(of_train, best, rows.folds)[rows.scored] if is_cross_validated else None
    return replace(
        state,
        head=head,
        logits=HeldOutLogits(logits[chosen][rows.validation], scored),
        stages=tuple(replace(stage, kept=at <= chosen) for at, stage in enumerate(stages)),
        sections=_last_round(state, scorer, rows, heads, fit, head, logits[chosen]),
    )


def fit_head(model: PreTrainedModel, train: Examples, *, with_names: bool) -> Linear:
    """On what this model, which may be a tuned one, makes of these rows."""
    examples, names = list(train), name_examples(train.recipe, train.task)
    vectors = head_inputs(bare_model(model).eval(), [*examples, *names], train.spec.pad_id, "")
    heads = Heads(examples, len(examples), names, vectors, train.spec.config)
    return (heads.with_names if with_names else heads.from_labels)(np.arange(len(examples)))


def _pool(state: RunState) -> list[Example]:
    if not (state.unlabelled and state.task.evaluator.has_classes):
        return []
    most = min(MOST_TEXTS, MAX_ROWS_TIMES_LABELS // state.spec.config.num_labels - len(state.train))
    if most < 1:
        return []
    if len(state.unlabelled.rows) > most:
        logger.info(f"It learns from {counted(most, 'unlabelled row')} of the {len(state.unlabelled.rows):,}.")
    table = limit_rows(state.unlabelled, most, state.train.seed, whole_groups=False)
    return list(input_examples(table, state.recipe, state.task, state.train.seed).values())


def _scored_stats(state: RunState, scorer: LogitScorer, rows: AllExamples, logits: Matrix) -> MetricStats:
    """The primary metric on the scored rows."""
    return primary_stats(scorer.of_scored(state.splits, rows, logits), state.scored)


def _last_round(
    state: RunState, scorer: LogitScorer, rows: AllExamples, heads: Heads, fit: FitHead, head: Linear, logits: Matrix
) -> Json:
    """What the labels that `audit` last asked for have changed, against the same head without them."""
    rounds = np.array([round_number(row.get("_label_round")) for row in rows.rows[: len(rows.train)]])
    if not (rounds.any() and len(rows.scored)):
        return {}
    fit_before = partial(_without, fit, rows.train[rounds == rounds.max()])
    before = heads.logits(rows, fit_before, np.union1d(rows.validation, rows.scored))
    without, with_them = [_scored_stats(state, scorer, rows, each) for each in (before, logits)]
    section = {
        "labels": int(np.sum(rounds == rounds.max())),
        **asdict(compare_stats(without, with_them, state.train.seed)),
    }
    if len(heads.vectors.texts) > len(heads.labels):
        section["changed"] = float(np.mean(heads.answers(fit_before(rows.train, False)) != heads.answers(head)))
    return {"last_round": section}


def _without(fit: FitHead, left_out: Numbers, known: Numbers, quick: bool) -> Linear:
    return fit(np.setdiff1d(known, left_out), quick)
