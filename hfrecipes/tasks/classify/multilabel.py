"""Give a text any number of labels, each by a threshold of its own."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import expit
from torch import Tensor

from hfrecipes.data.records import listing
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.generate.engine import Engine
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.generate.predictor import Prediction, Predictor, Usage
from hfrecipes.losses.classes import ClassLoss
from hfrecipes.metrics.classification import choose_thresholds
from hfrecipes.tasks import label_map
from hfrecipes.tasks.classify.inputs import TextEncoder, labels_of
from hfrecipes.tasks.encoding import DataWarning, Encoded, Example
from hfrecipes.tasks.evaluator import Case
from hfrecipes.tasks.matching import Item, Items, MatchEvaluator

SEPARATOR = ", "
_USAGE = """\
from transformers import pipeline

classify = pipeline("text-classification", model=name, top_k=None)
least = classify.model.config.thresholds
print([each["label"] for each in classify([{given!r}])[0] if each["score"] >= least[each["label"]]])
"""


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
        given = SEPARATOR.join(self.spec.config.id2label[at] for at in np.flatnonzero(np.array(example.label)).tolist())
        return f"{self.spell(example)} → ⟦{given}⟧"


@dataclass(frozen=True)
class MultilabelPredictor(Predictor):
    encoder: MultilabelEncoder

    reads_windows = True
    shown_as = "labels"

    def predict(self, engine: Engine, rows: Sequence[Row], options: GenerationOptions) -> list[list[Prediction]]:
        options.refuse_search("A classifier with several labels", samples=False)
        return self.encoder.answers(engine, rows, options, self.of_logits)

    def of_logits(self, logits: Tensor, entries: Mapping[str, Any], options: GenerationOptions) -> list[Prediction]:
        """The likeliest first."""
        names, thresholds = self.encoder.spec.config.id2label, entries.get("thresholds", {})
        shares = logits.sigmoid().numpy()
        ranked = [(names[at], shares[at]) for at in np.argsort(-shares).tolist()]
        given = [(name, share) for name, share in ranked if share >= thresholds.get(name, 0.5)]
        note = ", ".join(f"{name} {share:.3f}" for name, share in given)
        closest = "no label; the closest is {} {:.3f}".format(*ranked[0])
        return [Prediction(SEPARATOR.join(name for name, _ in given), note=note or closest)]

    def usage(self, made_up_row: Callable[[Row], Row]) -> Usage:
        pairs = getattr(self.encoder.spec.config, "takes_pairs", False)
        given = {"text": "It rained.", "text_pair": "The street is wet."} if pairs else "It has not arrived."
        return Usage("text-classification", _USAGE.format(given=given))


@dataclass(frozen=True, kw_only=True)
class MultilabelEvaluator(MatchEvaluator):
    encoder: MultilabelEncoder
    names: tuple[str, ...] = ("loss",)
    wanted: Sequence[str] = ("micro_f1", "macro_f1", "precision", "recall", "exact_match")
    has_labels: bool = True

    f1 = "micro_f1"
    kind = "label"

    def cases(self, rows: Iterable[Row]) -> list[Case]:
        return [Case(row, row["text"], [SEPARATOR.join(self.encoder.names(row))]) for row in rows]

    def items(self, output: str) -> Items:
        return Counter({Item(label) for label in output.split(SEPARATOR) if label})

    def picks_checkpoint(self, examples: int) -> bool:
        return False  # There are no thresholds yet.

    def fit(self, logits: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
        chosen = choose_thresholds(expit(logits), labels)
        return {"thresholds": {self.encoder.spec.config.id2label[at]: each for at, each in enumerate(chosen.tolist())}}


def check_names(labels: Iterable[str]) -> None:
    if bad := [label for label in labels if SEPARATOR in label]:
        raise UserError(f'The label "{listing(bad, 1)}" has a comma, which separates labels in the output. Rename it.')
