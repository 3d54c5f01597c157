"""Give a text any number of labels, each by a threshold of its own."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor
from transformers import PreTrainedModel

from hfrecipes.data.records import listing
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.generate.engine import Engine
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.generate.predictor import Prediction, Usage
from hfrecipes.losses.classes import ClassLoss
from hfrecipes.metrics.classification import choose_thresholds
from hfrecipes.modeling.loading import last_layer
from hfrecipes.tasks import label_map
from hfrecipes.tasks.classify.classifier import SEPARATOR, ClassifierTask, LabelEvaluator, labels_of
from hfrecipes.tasks.encoding import DataWarning, Encoded, Example
from hfrecipes.tasks.matching import Item, Items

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


class MultilabelTask(ClassifierTask):
    shown_as = "labels"

    def start(self, model: PreTrainedModel, examples: Iterable[Example]) -> None:
        """Of several labels most are rare, and a head at even odds would spend its first steps on learning that."""
        bias = last_layer(model).bias
        if self.spec.new_head and bias is not None:
            shares = torch.tensor([example.label for example in itertools.islice(examples, 10_000)]).mean(0)
            bias.data.copy_(shares.logit(1e-3))

    def encode(self, row: Row, *, scoring: bool) -> Encoded[Example]:
        found = [(label, label_map.find_label(label, self.label_ids)) for label in labels_of(row)]
        own, unknown = {at for _, at in found}, [label for label, at in found if at is None]
        warnings = [DataWarning("a label is not among the model's", listing(unknown))] if unknown else []
        flags = tuple(float(at in own) for at in range(self.spec.config.num_labels))
        return replace(self.labelled(row, flags), warnings=warnings)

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

    def predict(self, engine: Engine, rows: Sequence[Row], options: GenerationOptions) -> list[list[Prediction]]:
        options.refuse_search("A classifier with several labels", samples=False)
        return super().predict(engine, rows, options)

    def of_logits(self, logits: Tensor, entries: Mapping[str, Any], options: GenerationOptions) -> list[Prediction]:
        """The likeliest first."""
        names, thresholds = self.spec.config.id2label, entries.get("thresholds", {})
        shares = logits.sigmoid().numpy()
        ranked = [(names[at], shares[at]) for at in np.argsort(-shares).tolist()]
        given = [(name, share) for name, share in ranked if share >= thresholds.get(name, 0.5)]
        note = ", ".join(f"{name} {share:.3f}" for name, share in given)
        closest = "no label; the closest is {} {:.3f}".format(*ranked[0])
        return [Prediction(SEPARATOR.join(name for name, _ in given), note=note or closest)]

    def usage(self, made_up_row: Callable[[Row], Row]) -> Usage:
        return Usage("text-classification", _USAGE.format(given=self.usage_input))


@dataclass(frozen=True, kw_only=True)
class MultilabelEvaluator(LabelEvaluator):
    names: tuple[str, ...] = ("loss",)
    wanted: Sequence[str] = ("micro_f1", "macro_f1", "precision", "recall", "exact_match")

    def items(self, output: str) -> Items:
        return Counter({Item(label) for label in output.split(SEPARATOR) if label})

    def picks_checkpoint(self, examples: int) -> bool:
        return False  # There are no thresholds yet.

    def fit(self, logits: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
        chosen = choose_thresholds(expit(logits), labels)
        return {"thresholds": {self.config.id2label[at]: each for at, each in enumerate(chosen.tolist())}}


def check_names(labels: Iterable[str]) -> None:
    if bad := [label for label in labels if SEPARATOR in label]:
        raise UserError(f'The label "{listing(bad, 1)}" has a comma, which separates labels in the output. Rename it.')
