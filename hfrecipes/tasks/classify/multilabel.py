"""Give a text any number of labels, each by a threshold of its own."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import expit
from torch import Tensor
from transformers import PreTrainedConfig

from hfrecipes.data.records import listing
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.generate.engine import Engine
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.generate.predictor import Prediction, Predictor, Usage, refused
from hfrecipes.limits import MAX_ROWS_TIMES_LABELS
from hfrecipes.losses.classes import ClassLoss
from hfrecipes.metrics.classification import choose_thresholds
from hfrecipes.metrics.folds import folds
from hfrecipes.tasks import label_map
from hfrecipes.tasks.classify.inputs import NEEDS_PAIR, PAIR_IS_CUT, TextEncoder, labels_of
from hfrecipes.tasks.encoding import DataWarning, Encoded, Example
from hfrecipes.tasks.evaluator import Baseline, BaselineInputs, Case
from hfrecipes.tasks.linear import EXPLAINED, fit_texts, log_odds, mean_vectors, tfidf_vectors
from hfrecipes.tasks.matching import Item, Items, MatchEvaluator

logger = logging.getLogger("hfrecipes")

SEPARATOR = ", "
_USAGE = """\
from transformers import pipeline

classify = pipeline("text-classification", model=name, top_k=None)
least = classify.model.config.thresholds
print([each["label"] for each in classify([{given!r}])[0] if each["score"] >= least[each["label"]]])
"""


def thresholds_of(config: PreTrainedConfig) -> np.ndarray:
    chosen = getattr(config, "thresholds", {})
    return np.array([chosen.get(config.id2label[at], 0.5) for at in range(config.num_labels)])


def _joined(config: PreTrainedConfig, shares: np.ndarray, thresholds: np.ndarray) -> str:
    """The likeliest first."""
    return SEPARATOR.join(config.id2label[at] for at in np.argsort(-shares).tolist() if shares[at] >= thresholds[at])


class MultilabelLoss(ClassLoss):
    def metrics(self, totals: Mapping[str, float], details: Mapping[str, Tensor]) -> dict[str, float]:
        """With no accuracy: giving no label at all is right about nearly every one."""
        return {name: value for name, value in super().metrics(totals, details).items() if name != "accuracy"}


class MultilabelEncoder(TextEncoder):
    @cached_property
    def _ids(self) -> dict[str | float, int]:
        return label_map.label_ids(self.spec.config)

    def names(self, row: Row) -> list[str]:
        """The row's labels as the model spells them. One that it lacks stays, and will count as missed."""
        found = {label: label_map.find_label(label, self._ids) for label in labels_of(row)}
        return [label if at is None else self.spec.config.id2label[at] for label, at in found.items()]

    def flags(self, row: Row) -> tuple[float, ...]:
        own = {label_map.find_label(label, self._ids) for label in labels_of(row)}
        return tuple(float(at in own) for at in range(self.spec.config.num_labels))

    def encode(self, row: Row, *, scoring: bool) -> Encoded[Example]:
        unknown = [label for label in labels_of(row) if label_map.find_label(label, self._ids) is None]
        warnings = [DataWarning("a label is not among the model's", listing(unknown))] if unknown else []
        return replace(self.labelled(row, self.flags(row)), warnings=warnings)

    def describe(self, rows: Iterable[Row]) -> list[str]:
        sets = list(map(labels_of, rows))
        counts, sizes = Counter(itertools.chain(*sets)), Counter(min(len(each), 2) for each in sets)
        return [
            f"Labels: {listing((f'{label} {count:,}' for label, count in counts.most_common()), 20)}.",
            f"Rows with no label: {sizes[0]:,}. With one: {sizes[1]:,}. With more: {sizes[2]:,}.",
        ]

    def show(self, example: Example) -> str:
        given = _joined(self.spec.config, np.array(example.label), np.ones(self.spec.config.num_labels))
        return f"{self.spell(example)} → ⟦{given}⟧"


@dataclass(frozen=True)
class MultilabelPredictor(Predictor):
    encoder: MultilabelEncoder

    reads_windows = True

    def predict(self, engine: Engine, rows: Sequence[Row], options: GenerationOptions) -> list[list[Prediction]]:
        spec = self.encoder.spec
        options.refuse_search("A classifier with several labels", samples=False)
        results = [refused(NEEDS_PAIR, options)] * len(rows)
        for at, (logits, cut) in self.encoder.logits(engine, rows).items():
            # A scored row has the thresholds that the other folds chose.
            thresholds = np.array(rows[at].get("_thresholds") or thresholds_of(spec.config))
            shares = logits.sigmoid().numpy()
            given = [index for index in np.argsort(-shares).tolist() if shares[index] >= thresholds[index]]
            shown = ", ".join(f"{spec.config.id2label[index]} {shares[index]:.3f}" for index in given)
            closest = f"no label; the closest is {spec.config.id2label[int(shares.argmax())]} {shares.max():.3f}"
            note = "; ".join([shown or closest, *([PAIR_IS_CUT] if cut else [])])
            results[at] = [Prediction(_joined(spec.config, shares, thresholds), "unsure" if cut else "ok", note)]
        return results

    def usage(self, made_up_row: Callable[[Row], Row]) -> Usage:
        pairs = getattr(self.encoder.spec.config, "takes_pairs", False)
        given = {"text": "It rained.", "text_pair": "The street is wet."} if pairs else "It has not arrived."
        return Usage("text-classification", _USAGE.format(given=given))


@dataclass(frozen=True, kw_only=True)
class MultilabelEvaluator(MatchEvaluator):
    encoder: MultilabelEncoder
    names: tuple[str, ...] = ("loss",)
    wanted: Sequence[str] = ("micro_f1", "macro_f1", "precision", "recall", "exact_match")

    f1 = "micro_f1"
    kind = "label"

    def cases(self, rows: Iterable[Row]) -> list[Case]:
        return [Case(row, row["text"], [SEPARATOR.join(self.encoder.names(row))]) for row in rows]

    def items(self, output: str) -> Items:
        return Counter({Item(label) for label in output.split(SEPARATOR) if label})

    def picks_checkpoint(self, examples: int) -> bool:
        return False  # There are no thresholds yet.

    def fit(self, logits: Callable[[], np.ndarray], examples: Iterable[Example]) -> dict[str, Any]:
        chosen = choose_thresholds(expit(logits()), np.array([example.label for example in examples]))
        return {"thresholds": {self.encoder.spec.config.id2label[at]: each for at, each in enumerate(chosen.tolist())}}

    def baselines(self, known: BaselineInputs, cases: Sequence[Case]) -> list[Baseline]:
        """Each gets its thresholds from the rows that the model's are chosen on."""
        spec, train, validation = self.encoder.spec, list(known.train()), list(known.validation())
        if len(train) * spec.config.num_labels > MAX_ROWS_TIMES_LABELS:
            logger.info(f"The baselines are left out: they take up to {MAX_ROWS_TIMES_LABELS:,} rows times labels.")
            return []
        rows, size = [*train, *validation, *(case.row for case in cases)], len(train)
        flags, truth = (np.array(list(map(self.encoder.flags, each)), bool) for each in (train, validation))
        logits: dict[str, list[np.ndarray]] = {}
        if (counts := tfidf_vectors(rows, size)) is not None:
            own, others = counts[:size], counts[size:]
            logits["tfidf"] = [np.column_stack([log_odds(own, has, others, c) for has in flags.T]) for c in (1, 10)]
        examples = [self.encoder.tokens(row["text"], row.get("text_pair"))[0] for row in rows]
        if (vectors := mean_vectors(known.base, examples, spec.pad_id, "")) is not None:
            logits["frozen"] = [fit_texts(vectors[:size], flags, spec.config).of_texts(vectors[size:], spec.config)]
        groups = [case.row["_group"] for case in cases]
        if groups == [row["_group"] for row in validation]:  # No row may choose what it is scored with.
            parts = [(~fold, fold) for fold in folds(groups)]
        else:
            parts = [(np.ones(len(validation), bool), np.ones(len(cases), bool))]
        return [
            Baseline(kind, EXPLAINED[kind].format(fit="logistic"), self._best_outputs(each, truth, parts))
            for kind, each in logits.items()
        ]

    def _best_outputs(
        self, candidates: Sequence[np.ndarray], truth: np.ndarray, parts: Sequence[tuple[np.ndarray, np.ndarray]]
    ) -> list[str]:
        """Each candidate has logits for the validation rows, then the scored ones. Each part has a mask for both."""
        shares, outputs = [np.split(expit(logits), [len(truth)]) for logits in candidates], dict[int, str]()
        for choosing, scored in parts:
            tried = []
            for validation, own in shares:
                thresholds = choose_thresholds(validation[choosing], truth[choosing])
                given = validation[choosing] >= thresholds
                f1 = (given & truth[choosing]).sum() / max(1, given.sum() + truth[choosing].sum())
                tried.append((f1, own, thresholds))
            _, own, thresholds = max(tried, key=lambda each: each[0])
            outputs |= {
                at: _joined(self.encoder.spec.config, own[at], thresholds) for at in np.flatnonzero(scored).tolist()
            }
        return [outputs[at] for at in sorted(outputs)]


def check_names(labels: Iterable[str]) -> None:
    if bad := [label for label in labels if SEPARATOR in label]:
        raise UserError(f'The label "{listing(bad, 1)}" has a comma, which separates labels in the output. Rename it.')
