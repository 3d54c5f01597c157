"""Give a text, or a pair of texts, a label, several labels or a number."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from torch import Tensor
from transformers import AutoModelForSequenceClassification, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto as auto

from hfrecipes.data.labels import stored_labels
from hfrecipes.data.records import listing
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.generate.engine import Engine
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.generate.predictor import Prediction, Usage, least_confidence
from hfrecipes.losses.base import Loss
from hfrecipes.losses.classes import ClassLoss
from hfrecipes.metrics.classification import Calibration, calibrate
from hfrecipes.modeling.kinds import unfitting
from hfrecipes.modeling.opening import open_model
from hfrecipes.modeling.pooling import takes_mean_pooling
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.recipe.spec import Pretrained, Recipe
from hfrecipes.tasks import label_map
from hfrecipes.tasks.base import Task
from hfrecipes.tasks.classify import multilabel
from hfrecipes.tasks.classify.classifier import (
    MEASURED_ROWS,
    ClassifierTask,
    LabelEvaluator,
    is_declared,
    set_piece_sizes,
)
from hfrecipes.tasks.classify.defaults import Survey, head_defaults, model_defaults, untuned_defaults
from hfrecipes.tasks.encoding import Encoded, Example, text_field
from hfrecipes.tasks.evaluator import Case, Evaluator
from hfrecipes.tasks.matching import Item, Items
from hfrecipes.tasks.objective import Objective, Suggestion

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
    pooling: Literal["own", "mean"] = "own"
    """What a new head reads: what the model's own does, or the tokens' mean, in a BERT, DistilBERT or RoBERTa."""
    head: Literal["auto", "random", "fitted"] = "auto"
    """How a new head starts. `fitted` is a logistic regression on what it reads, which `auto` takes for few rows."""
    tune: bool = True
    """Without it only a head is fitted, on the frozen model and every labelled row, and cross-validation scores it."""
    cross_validate: bool = False
    """Tune on every labelled row too, and score five models that each lack a fifth. It takes five times as long."""
    class_weights: Literal["balanced"] | Mapping[str, float] | None = None
    """How much each label's rows count in training. `balanced` makes every label count alike, however rare."""
    sentence_encoder: str | None = None
    """A BERT to start from in place of the recipe's model, where each label has few rows."""
    tone_encoder: str | None = None
    """One that also knows tone, for up to ten labels however many the rows are, and for few rows of numbers."""
    multilingual_encoder: str | None = None
    """The same where the texts are not English."""
    pair_encoder: str | None = None
    """A model to start from where the rows are pairs of English texts."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for label, weight in self.class_weights.items() if isinstance(self.class_weights, Mapping) else ():
            if not (isinstance(weight, int | float) and weight > 0):
                raise UserError(f'objective.class_weights gives "{label}" {weight}. Give a number above 0.')

    @property
    def without_lora(self) -> str | None:  # type: ignore[override]
        return "objective.pooling=mean adds a layer that an adapter cannot hold" if self.pooling == "mean" else None

    @property
    def tunes(self) -> bool:
        return self.tune

    @property
    def cross_validates(self) -> bool:
        return self.cross_validate or not self.tune

    def idle_settings(self, recipe: Recipe) -> dict[str, str]:
        others = ("tone_encoder", "multilingual_encoder", "pair_encoder")
        reason = "the model follows the rows only with objective.sentence_encoder"
        idle = {} if self.tune else {"cross_validate": "objective.tune=false always does"}
        return idle | ({} if self.sentence_encoder else dict.fromkeys(others, reason))

    def classes(self, rows: Iterable[Row]) -> list[str] | None:
        labels = [str(row.get("label")) for row in rows]
        if any(stored_labels(label) is not None for label in labels):
            return None
        return None if label_map.means_regression(Counter(labels), self.task) else labels

    def _for_tone(self, rows: Survey, recipe: Recipe) -> str | None:
        """With many rows, `prune` keeps its own model."""
        suits = self.sentence_encoder and rows.may_be_tone and (rows.few or not recipe.pruning)
        return self.tone_encoder if suits else None

    def untuned_defaults(
        self, recipe: Recipe, rows: Iterable[Row], named: ModelSpec | None, *, asked: bool
    ) -> Suggestion | None:
        needs_tuning = recipe.lora or recipe.pruning or recipe.teacher or recipe.data.streaming or self.loss
        if self.tune and (asked or needs_tuning or self.cross_validate):
            return None
        survey = Survey.of(rows, self.task)
        english = self._for_tone(survey, recipe) or self.sentence_encoder
        return untuned_defaults(survey, named, english, self.multilingual_encoder, is_set=not self.tune)

    def data_defaults(self, recipe: Recipe, rows: Iterable[Row], named: ModelSpec | None) -> Suggestion | None:
        if not isinstance(recipe.model, Pretrained):
            return None
        survey = Survey.of(rows, self.task)
        found = survey.fitted_head
        if self.sentence_encoder and named:
            found = head_defaults(survey, named, is_student=bool(recipe.teacher))
        elif self.sentence_encoder:
            tones = self._for_tone(survey, recipe)
            found = model_defaults(survey, self.sentence_encoder, self.multilingual_encoder, self.pair_encoder, tones)
        elif found and survey.keeps_head(named or open_model(recipe.model)):
            return None
        if not found:
            return None
        settings = dict(found.settings)
        if recipe.lora or recipe.pruning:  # An adapter cannot hold the layer that pools, and pruning could damage it.
            settings.pop("objective.pooling", None)
        if recipe.lora:  # Adapters have a rate of their own.
            settings.pop("learning_rate", None)
        if self.head != "auto":
            settings.pop("objective.head", None)
        return Suggestion(settings, found.reason)

    def model_class(self, spec: ModelSpec) -> Any:
        kind = spec.config.model_type
        if kind not in auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES or kind == "reformer":
            raise unfitting(spec, "needs one that takes a classification head", "distilbert/distilbert-base-uncased")
        if self.pooling == "mean" and not takes_mean_pooling(spec.config):
            kinds = "a BERT encoder, a DistilBERT or a RoBERTa"
            raise UserError(f"objective.pooling=mean takes {kinds}, and {spec.name} is {kind}. Leave it out.")
        return AutoModelForSequenceClassification

    def update_config(self, spec: ModelSpec, rows: Iterable[Row]) -> ModelSpec:
        labels: Counter[str] = Counter()
        pairs = lists = False
        task = self.task
        rows = iter(rows)
        first = list(itertools.islice(rows, MEASURED_ROWS))
        if not spec.cuts_texts:
            set_piece_sizes(spec, [row for row in first if "text" in row], self.window(spec))
        for row in itertools.chain(first, rows):
            listed = stored_labels(row.get("label"))
            if row.get("label", "") is not None:
                labels.update([_label(row)] if listed is None else listed)
            if is_declared(row) and task == "auto":
                task = "classification"
            pairs, lists = pairs or bool(row.get("text_pair")), lists or listed is not None
        del labels[NO_LABEL]
        spec.config.takes_pairs = pairs
        for fitted in ("calibration", "thresholds", "class_weights"):  # They belong to an earlier run.
            vars(spec.config).pop(fitted, None)
        if self.class_weights and (lists or label_map.means_regression(labels, task)):
            raise UserError("objective.class_weights is for rows that have one label each. Leave it out.")
        if not lists:
            new_head = label_map.fit_labels(spec.config, labels, task) or self.cross_validates
            if self.class_weights:
                spec.config.class_weights = _class_weights(self.class_weights, spec.config, labels)
            return dataclasses.replace(spec, new_head=new_head)
        if self.task == "regression":
            raise UserError("objective.task=regression takes one number for each row, and these have lists.")
        multilabel.check_names(labels)
        return dataclasses.replace(spec, new_head=label_map.fit_multilabel(spec.config, labels) or self.cross_validates)

    def build_loss(self, model: PreTrainedModel, *, sharded: bool = False) -> Loss:
        if label_map.is_multilabel(model.config):
            return multilabel.MultilabelLoss(model, sharded=sharded)
        return super().build_loss(model, sharded=sharded)

    def training_loss(self, model: PreTrainedModel, *, sharded: bool = False) -> Loss:
        loss = super().training_loss(model, sharded=sharded)
        if self.class_weights and isinstance(loss, ClassLoss):
            loss.class_weights = model.config.class_weights
        return loss

    def build_task(self, spec: ModelSpec) -> Task:
        config, labels = spec.config, list(spec.config.id2label.values())
        if label_map.is_multilabel(config):
            judge = multilabel.MultilabelEvaluator(config=config, kinds=labels, method={"unit": "labels"})
            return multilabel.MultilabelTask(self, spec, judge)
        usual = "the mean training label" if label_map.is_regression(config) else "the commonest training label"
        method = {"unit": "labels", "baseline": usual if hasattr(config, "usual_label") else None}
        if label_map.is_regression(config):
            evaluator = Evaluator[str](names=("loss", "pearson", "spearman"), method=method, has_labels=True)
            return _Labeller(self, spec, evaluator)
        return _Labeller(self, spec, _ClassEvaluator(config=config, kinds=labels, method=method))


def _class_weights(given: str | Mapping[str, float], config: PreTrainedConfig, rows: Counter[str]) -> list[float]:
    """For each of the model's labels. Their mean over the training rows is 1, so the learning rate keeps its sense."""
    ids, counts = label_map.label_ids(config), np.zeros(config.num_labels)
    for label, count in rows.items():
        counts[label_map.find_label(label, ids)] += count
    if isinstance(given, str):
        weights = 1 / np.maximum(counts, 1)
    else:
        weights = np.ones(config.num_labels)
        for label, weight in given.items():
            index = label_map.find_label(str(label), ids)
            if index is None:
                known = listing(config.id2label.values(), 20)
                raise UserError(f'objective.class_weights names "{label}", and the labels are: {known}.')
            weights[index] = weight
    return list((weights * counts.sum() / (weights @ counts)).tolist())


@dataclass(frozen=True, kw_only=True)
class _ClassEvaluator(LabelEvaluator):
    names: tuple[str, ...] = ("accuracy", "loss", "f1", "mcc")
    has_classes: bool = True

    def items(self, output: str) -> Items:
        return Counter([Item(output)] if output else [])

    def errors(self, cases: Sequence[Case], outputs: Sequence[str]) -> None:
        """The report has each class's figures and their confusions."""

    def fit(self, logits: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
        return calibrate(logits, labels).entries() if np.isfinite(logits).all() else {}


class _Labeller(ClassifierTask):
    shown_as = "label"

    def encode(self, row: Row, *, scoring: bool) -> Encoded[Example]:
        _require_head(self.spec)
        if stored_labels(row.get("label")) is not None:
            return Encoded([], dropped="it has a list of labels, and every training row has one")
        config, label = self.spec.config, _label(row)
        if label == NO_LABEL:
            return Encoded([], dropped=f'the label is "{NO_LABEL}"')
        if label_map.is_regression(config):
            if (target := label_map.as_quantity(label)) is None:
                return Encoded([], dropped="the label is not a number")
        elif (target := label_map.find_label(label, self.label_ids)) is None:
            known = listing(config.id2label.values(), 6)
            reason = f'the label "{listing([label])}" is not among those that the model is trained on ({known})'
            return Encoded([], dropped=reason)
        return self.labelled(row, target)

    def describe(self, rows: Iterable[Row]) -> list[str]:
        labels = Counter(map(_label, rows))
        numbers = [number for label in labels if (number := label_map.as_number(label)) is not None]
        if len(numbers) == len(labels) > 12:
            return [f"Labels: {len(labels):,} different numbers, from {min(numbers):g} to {max(numbers):g}."]
        shares = (f"{label} {count:,} ({count / labels.total():.0%})" for label, count in labels.most_common())
        return [f"Labels: {listing(shares, 20)}."]

    def show(self, example: Example) -> str:
        config = self.spec.config
        label = example.label if label_map.is_regression(config) else config.id2label[example.label]
        return f"{self.spell(example)} → ⟦{label}⟧"

    @property
    def gives_confidence(self) -> bool:
        return not label_map.is_regression(self.spec.config)

    def predict(self, engine: Engine, rows: Sequence[Row], options: GenerationOptions) -> list[list[Prediction]]:
        """The first sample is the likeliest label, the second the next, and so on."""
        spec = self.spec
        _require_head(spec)
        options.refuse_search("A classifier")
        if options.samples > spec.config.num_labels:
            raise UserError(f"--samples {options.samples} is more than the model's {spec.config.num_labels} outputs.")
        least_confidence(options, Calibration.of(vars(spec.config)), spec.name)  # It may be refused.
        return super().predict(engine, rows, options)

    def of_logits(self, logits: Tensor, entries: Mapping[str, Any], options: GenerationOptions) -> list[Prediction]:
        spec = self.spec
        if label_map.is_regression(spec.config):
            return [Prediction(f"{float(logits):.4f}")]
        calibration = Calibration.of(entries)
        least = least_confidence(options, calibration, spec.name)
        best = (logits / (calibration.temperature if calibration else 1)).softmax(0).topk(options.samples)
        return [
            Prediction(spec.config.id2label[at], "ok" if share >= least else "unsure", confidence=round(share, 4))
            for share, at in zip(best.values.tolist(), best.indices.tolist(), strict=True)
        ]

    def usage(self, made_up_row: Callable[[Row], Row]) -> Usage:
        if label_map.is_regression(self.spec.config):
            code = _USAGE.format(options=', function_to_apply="none"', given=self.usage_input, field="score")
        else:
            code = _USAGE.format(options="", given=self.usage_input, field="label")
        return Usage("text-classification", code)


def _require_head(spec: ModelSpec) -> None:
    if not (spec.new_head or label_map.has_head(spec.config)):
        raise UserError(
            f"{spec.name} has no classification head yet. Train one with `hfrecipes run classify`, or name a "
            "classifier, as in --model distilbert/distilbert-base-uncased-finetuned-sst-2-english"
        )


def _label(row: Row) -> str:
    """A mapper may return a number."""
    return str(row["label"]) if isinstance(row.get("label"), int | float) else text_field(row, "label")
