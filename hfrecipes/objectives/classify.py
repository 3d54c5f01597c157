"""Give a text, or a pair of texts, a label or a number."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from transformers import AutoModelForSequenceClassification
from transformers.models.auto import modeling_auto as auto

from hfrecipes.data.records import listing
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.models.kinds import unfitting
from hfrecipes.models.spec import ModelSpec
from hfrecipes.objectives import label_map
from hfrecipes.objectives.base import Encoded, Example, Objective, Prediction, Usage, text_field
from hfrecipes.objectives.options import GenerationOptions
from hfrecipes.scoring.labels import LabelScorer
from hfrecipes.scoring.sums import Batch

logger = logging.getLogger("hfrecipes")

NO_LABEL = "-"
"""What SNLI and OCNLI give a pair that their annotators did not agree on."""

_USAGE = """\
from transformers import pipeline

classify = pipeline("text-classification", model=name{options})
print(classify([{given!r}])[0][{field!r}])
"""


@dataclass(frozen=True, kw_only=True)
class Classify(Objective):
    """Reads the fields `text` and `label`, and `text_pair` if it is there."""

    task: Literal["auto", "classification", "regression"] = "auto"
    """`auto` is regression where the labels are numbers and some are not whole."""

    def model_class(self, spec: ModelSpec) -> Any:
        kind = spec.config.model_type
        if kind not in auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES or kind == "reformer":
            raise unfitting(spec, "needs one that takes a classification head", "distilbert/distilbert-base-uncased")
        return AutoModelForSequenceClassification

    def remember(self, spec: ModelSpec, rows: Iterable[Row]) -> ModelSpec:
        labels: Counter[str] = Counter()
        pairs = False
        for row in rows:
            labels[_label(row)] += 1
            pairs |= bool(row.get("text_pair"))
        del labels[NO_LABEL]
        spec.config.takes_pairs = pairs
        return dataclasses.replace(spec, new_head=label_map.fit_labels(spec.config, labels, self.task))

    def load(self, spec: ModelSpec, dtype: torch.dtype, *, announce: bool = False) -> Any:
        model = super().load(spec, dtype, announce=announce)
        if spec.new_head and label_map.is_regression(spec.config):  # Start at the mean, which may be far from 0.
            bias = [module for module in model.modules() if isinstance(module, torch.nn.Linear)][-1].bias
            if bias is not None:
                bias.data.fill_(spec.config.usual_label)
        return model

    def configure(self, model: Any, spec: ModelSpec) -> None:
        # A causal model finds a row's last token by the padding after it.
        model.config.get_text_config().pad_token_id = spec.pad_id
        if spec.tokenizer.pad_token is None:
            spec.tokenizer.pad_token = spec.tokenizer.convert_ids_to_tokens(spec.pad_id)

    def _require_head(self, spec: ModelSpec) -> None:
        if not (spec.new_head or label_map.has_head(spec.config)):
            raise UserError(
                f"{spec.name} has no classification head yet. Train one with `hfrecipes run classify`, or name a "
                "classifier, as in --model distilbert/distilbert-base-uncased-finetuned-sst-2-english"
            )

    def _tokens(self, text: str, pair: str | None, spec: ModelSpec) -> tuple[Example, bool]:
        """The model's inputs, and whether they were cut."""
        tokenizer, window = spec.tokenizer_for(text, pair or ""), self.window(spec)
        whole = tokenizer(text, pair or None, verbose=False, return_attention_mask=False)
        if len(whole["input_ids"]) <= window:
            return dict(whole), False
        return dict(
            tokenizer(text, pair or None, truncation=True, max_length=window, return_attention_mask=False)
        ), True

    def encode(self, row: Row, spec: ModelSpec, *, scoring: bool) -> Encoded:
        self._require_head(spec)
        config, label = spec.config, _label(row)
        if label == NO_LABEL:
            return Encoded([], dropped=f'the label is "{NO_LABEL}"')
        if label_map.is_regression(config):
            target = label_map.as_number(label)
            reason = "the label is not a number"
        else:
            target = label_map.find_label(label, label_map.label_ids(config))
            known = listing(config.id2label.values(), 6)
            reason = f'the label "{listing([label])}" is not among those that the model is trained on ({known})'
        if target is None:
            return Encoded([], dropped=reason)
        example, cut = self._tokens(text_field(row, "text"), row.get("text_pair"), spec)
        return Encoded([example | {"labels": target}] if example["input_ids"] else [], cut, "no tokens")

    def describe(self, rows: Iterable[Row]) -> list[str]:
        labels = Counter(map(_label, rows))
        numbers = [number for label in labels if (number := label_map.as_number(label)) is not None]
        if len(numbers) == len(labels) > 12:
            return [f"Labels: {len(labels):,} different numbers, from {min(numbers):g} to {max(numbers):g}."]
        shares = (f"{label} {count:,} ({count / labels.total():.0%})" for label, count in labels.most_common())
        return [f"Labels: {listing(shares, 20)}."]

    def show(self, example: Example, spec: ModelSpec) -> str:
        label = example["labels"] if label_map.is_regression(spec.config) else spec.config.id2label[example["labels"]]
        return f"{spec.spell(example['input_ids'])} → ⟦{label}⟧"

    def collate(self, examples: Sequence[Example], spec: ModelSpec) -> Batch:
        tokens = [{name: ids for name, ids in example.items() if name != "labels"} for example in examples]
        return super().collate(tokens, spec) | {"labels": torch.tensor([example["labels"] for example in examples])}

    def watched(self, spec: ModelSpec) -> tuple[str, ...]:
        if label_map.is_regression(spec.config):
            return ("loss", "pearson", "spearman")
        return ("accuracy", "loss", "f1", "mcc")

    def method(self, spec: ModelSpec) -> dict[str, Any]:
        usual = "the mean training label" if label_map.is_regression(spec.config) else "the commonest training label"
        return super().method(spec) | {
            "unit": "labels",
            "baseline": usual if hasattr(spec.config, "usual_label") else None,
        }

    def predict(
        self, model: Any, spec: ModelSpec, rows: Sequence[Row], options: GenerationOptions
    ) -> list[list[Prediction]]:
        """The first sample is the likeliest label, the second the next, and so on."""
        self._require_head(spec)
        options.refuse_search("A classifier")
        if options.samples > spec.config.num_labels:
            raise UserError(f"--samples {options.samples} is more than the model's {spec.config.num_labels} outputs.")
        results = [[Prediction("", "refused", 'it takes two texts: type "first | second"')] * options.samples] * len(
            rows
        )
        encoded = {at: self._tokens(*texts, spec) for at, row in enumerate(rows) if (texts := _texts(row, spec))}
        if not encoded:
            return results
        batch = super().collate([example for example, _ in encoded.values()], spec)
        logits = LabelScorer(model).logits({name: values.to(model.device) for name, values in batch.items()})
        for (at, (_, cut)), scores in zip(encoded.items(), logits.cpu(), strict=True):
            remarks = [f"only its first {self.window(spec)} tokens were read"] * cut
            if label_map.is_regression(spec.config):
                results[at] = [Prediction(f"{float(scores):.4f}", note="".join(remarks))]
                continue
            best = scores.softmax(0).topk(options.samples)
            results[at] = [
                Prediction(spec.config.id2label[index], note="; ".join([f"probability {share:.3f}", *remarks]))
                for share, index in zip(best.values.tolist(), best.indices.tolist(), strict=True)
            ]
        return results

    def usage(self, spec: ModelSpec, row: Row) -> Usage:
        pairs = getattr(spec.config, "takes_pairs", False)
        given = {"text": "It rained.", "text_pair": "The street is wet."} if pairs else "It has not arrived."
        if label_map.is_regression(spec.config):
            code = _USAGE.format(options=', function_to_apply="none"', given=given, field="score")
        else:
            code = _USAGE.format(options="", given=given, field="label")
        return Usage("text-classification", code)


def _label(row: Row) -> str:
    """A mapper may return a number."""
    return str(row["label"]) if isinstance(row.get("label"), int | float) else text_field(row, "label")


def _texts(row: Row, spec: ModelSpec) -> tuple[str, str | None] | None:
    """None if the model was trained on pairs, and the row has one text."""
    text, pair = text_field(row, "text"), row.get("text_pair")
    if pair or not getattr(spec.config, "takes_pairs", False):
        return text, pair
    text, _, pair = text.partition(" | ")
    return (text, pair) if pair else None
