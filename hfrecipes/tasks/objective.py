"""What a recipe names as its `objective`: the `objective.*` settings, and the task that they come to."""

import copy
import itertools
import math
import random
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, cast

from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS
from transformers import PreTrainedModel

from hfrecipes.compute.batch import Batch
from hfrecipes.data.clipping import clipped
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.generate.checker import Checker
from hfrecipes.generate.engine import Engine, TorchEngine
from hfrecipes.generate.options import GenerationOptions, check_generation_fields
from hfrecipes.generate.predictor import Prediction
from hfrecipes.losses.base import Loss, OwnLoss
from hfrecipes.losses.infer import infer_loss
from hfrecipes.metrics.terms import BUILT_IN, PREFIXES
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.recipe.settings import Settings
from hfrecipes.recipe.spec import ObjectiveSettings, Recipe, RejectionSampling
from hfrecipes.tasks.base import Task
from hfrecipes.tasks.encoding import Encoded, Example, TokenSequence, collate, show_sequence, text_field
from hfrecipes.tasks.evaluator import Evaluator

# The window of a model that has no limit of its own, and the most that any gets unasked.
DEFAULT_WINDOW = 2048
MOST_EPOCHS = 20
FEWEST_STOP_WORDS = 0.12
"""English sentences are about half made of them, and other languages have next to none."""
_TEXTS_READ = 2000

Features = Mapping[str, Any]
"""An example as users write it: lists of token ids and the like, by the name of the model's argument."""


@dataclass(frozen=True)
class Suggestion:
    settings: Settings
    reason: str
    most_mistakes: float | None = None
    """It then holds only if a head on the frozen model leaves at most this share of the commonest label's mistakes."""
    otherwise: "Suggestion | None" = None
    """What holds if that trial fails."""


def is_english(rows: Iterable[Row], name: str = "text") -> bool:
    texts = (str(row.get(name))[:500].lower() for row in itertools.islice(rows, _TEXTS_READ))
    words = [word for text in texts for word in re.findall(r"[^\W\d_]+", text)]
    return sum(word in ENGLISH_STOP_WORDS for word in words) >= FEWEST_STOP_WORDS * len(words)


def enough_epochs(recipe: Recipe, rows: int, steps: int) -> Suggestion | None:
    """More than the recipe's, where its own would make fewer steps than these."""
    batch, own = recipe.training.get("per_device_train_batch_size", 8), recipe.training.get("num_train_epochs", 3)
    epochs = min(MOST_EPOCHS, math.ceil(steps / math.ceil(rows / batch)))
    if epochs <= own or recipe.data.streaming or "max_steps" in recipe.training:
        return None
    return Suggestion({"num_train_epochs": epochs}, f"The rows are only {rows:,}")


@dataclass(frozen=True, kw_only=True)
class Objective(ObjectiveSettings, ABC):
    """Subclass it with `model_class`, `encode` and `predict`. Its fields are the `objective.*` settings."""

    known_metrics: ClassVar[tuple[str, ...]] = ()
    symbols: ClassVar[tuple[str, ...]] = ()
    """Special tokens that a tokenizer built from the corpus must have."""
    without_lora: ClassVar[str | None] = None
    """Why adapters make no sense for this task, if they do not."""
    _task: ClassVar[Task | None] = None
    """What a subclass reaches through `super()`. `open_task` builds it once, and sets it on a copy of the objective."""

    def __post_init__(self) -> None:
        if self.max_length is not None and self.max_length < 4:
            raise UserError(f"objective.max_length={self.max_length} is too short: it must be at least 4.")
        own = [metric.name for metric in self.own_metrics]
        for name in own:
            if not name.isidentifier() or name in BUILT_IN or name.startswith(PREFIXES) or own.count(name) > 1:
                raise UserError(f"A metric of your own needs a name of its own, and not {name}. Rename the function.")
        for name in self.metric_names:
            if name not in self.known_metrics:
                known = ", ".join(self.known_metrics) or "none"
                raise UserError(f"objective.metrics: {type(self).__name__} has no metric '{name}'. It has: {known}.")

    @abstractmethod
    def model_class(self, spec: ModelSpec) -> Any:
        """The Auto class to load the model with. Raises `UserError` for a model of the wrong kind."""

    def encode(self, row: Row, spec: ModelSpec, *, scoring: bool) -> Encoded[Features]:
        """A mapped row as examples, to train on or to score."""
        task = self._bundled_task(spec)
        row = clipped(row, task.window) if task.cuts_rows else row
        return _converted(task.encode(row, scoring=scoring), as_features)

    def predict(
        self, model: PreTrainedModel, spec: ModelSpec, rows: Sequence[Row], options: GenerationOptions
    ) -> Iterable[list[Prediction]]:
        """`options.samples` predictions for each mapped row of one batch."""
        engine = model.engine if isinstance(model, _ExportedModel) else TorchEngine(model, spec)
        return self._bundled_task(spec).predict(engine, rows, options)

    def overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Objective, method)

    def _bundled_task(self, spec: ModelSpec) -> Task:
        return self._task if self._task and self._task.spec is spec else self.build_task(spec)

    def window(self, spec: ModelSpec) -> int:
        return min(self.max_length or DEFAULT_WINDOW, spec.positions or self.max_length or DEFAULT_WINDOW)

    def collate(self, examples: Sequence[Features], spec: ModelSpec) -> Batch:
        """Pad on the right."""
        return collate([as_example(each) for each in examples], spec.pad_id)

    def build_task(self, spec: ModelSpec) -> Task:
        """What the package supplies. `open_task` wraps a subclass's own methods around it."""
        for method in ("encode", "predict"):
            if not self.overrides(method):
                raise UserError(f"The objective {type(self).__name__} has no method `{method}`. Write one.")
        has_classes = "Classification" in self.model_class(spec).__name__
        return (_ClassesTask if has_classes else Task)(self, spec, Evaluator())

    def build_loss(self, model: PreTrainedModel, *, sharded: bool = False) -> Loss:
        # Adapters leave a mixture's router as it is, so only full tuning needs the loss that balances it.
        return infer_loss(model, sharded=sharded, router_loss=not hasattr(model, "peft_config"))()

    def training_loss(self, model: PreTrainedModel, *, sharded: bool = False) -> Loss:
        """With the user's `loss`. Scores never depend on it."""
        loss = self.build_loss(model, sharded=sharded)
        if self.loss:
            loss.train_with(OwnLoss(self.loss))
        return loss

    def idle_settings(self, recipe: Recipe) -> dict[str, str]:
        """Its fields that have no effect in this recipe, each with the reason."""
        return {}

    # What follows the training rows is settled before there is a task.

    def complete(self, row: Row, rng: random.Random) -> Row | None:
        """The row with any column that has to be drawn at random, or None if it needs none."""
        return None

    def corpus_text(self, row: Row) -> str:
        """A mapped row's text, to build a tokenizer from and to look for copies in."""
        return "\n".join(row[name] for name in ("source", "target") if row.get(name)) or text_field(row, "text")

    def output_faults(self, output: str, row: Row, spec: ModelSpec | None) -> list[str]:
        """How a text that another model wrote breaks what this task guarantees. `spec` has what training learned."""
        return []

    @property
    def checks_outputs(self) -> bool:
        """Whether a written output can fail, which rejection sampling needs."""
        return bool(self.checker)

    def classes(self, rows: Iterable[Row]) -> list[str] | None:
        """Each mapped row's class, where rows have one, so that rare classes can be split fairly."""
        return None

    @property
    def tunes(self) -> bool:
        """If not, only a head is fitted."""
        return True

    @property
    def cross_validates(self) -> bool:
        """Whether it learns from every row, and holds none out."""
        return False

    def untuned_defaults(
        self, recipe: Recipe, rows: Iterable[Row], named: ModelSpec | None, *, asked: bool
    ) -> Suggestion | None:
        """Defaults for a run that does without tuning, from all its rows. The user may have `asked` for tuning."""
        return None

    def data_defaults(self, recipe: Recipe, rows: Iterable[Row], named: ModelSpec | None) -> Suggestion | None:
        """Defaults that follow the mapped training rows, and the model if the user named one."""
        return None

    def short_run_defaults(self, spec: ModelSpec, rate: float) -> Settings:
        """Those that learn as much from little text in less time. `rate` is the one that the run would take."""
        return {}

    def update_config(self, spec: ModelSpec, rows: Iterable[Row]) -> ModelSpec:
        """The base model, with whatever its config must know of the mapped training rows, such as their labels."""
        return spec

    def fit(self, longest_label: int, usual_label: int) -> "Objective":
        """The objective with the defaults that follow the lengths of the training labels."""
        return self


@dataclass(frozen=True, kw_only=True)
class GenerativeObjective(Objective):
    generation: Mapping[str, Any] = field(default_factory=dict)
    """`GenerationConfig` fields that become the model's defaults. `max_new_tokens` follows any training targets."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_generation_fields(self.generation, "objective.generation.")


def objective_of(recipe: Recipe) -> Objective:
    if not isinstance(recipe.objective, Objective):
        raise UserError("Recipe(objective=…) takes an objective such as CausalLM(), from hfrecipes.objectives.")
    return recipe.objective


def open_task(recipe: Recipe, spec: ModelSpec) -> Task:
    """The recipe's task for this model. Raises `UserError` for a model of the wrong kind."""
    objective = copy.copy(objective_of(recipe))
    task = objective.build_task(spec)
    object.__setattr__(objective, "_task", task)
    primary = objective.primary_metric
    if not primary and objective.metrics and not isinstance(objective.metrics[0], str):
        primary = objective.own_metrics[0].name
    if objective.checker and task.writes_text:
        task.evaluator = replace(task.evaluator, has_free=True)
    task.evaluator = task.evaluator.with_own(objective.own_metrics, primary, task.sample_input)
    for method, wrapper in (("encode", _OwnEncode), ("collate", _OwnCollate), ("predict", _OwnPredict)):
        if objective.overrides(method):
            task = cast(Task, wrapper(task, task.evaluator))
    if objective.checker:
        checker = Checker(objective.checker, (recipe.rejection_sampling or RejectionSampling()).samples)
        task = cast(Task, _Checked(task, task.evaluator, checker))
    return task


@dataclass(frozen=True)
class _Override:
    """A task, with one method taken from a user's objective."""

    wrapped: Task
    evaluator: Evaluator

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Unpickling asks for these before `wrapped` is set.
            raise AttributeError(name)
        return getattr(self.wrapped, name)


class _OwnEncode(_Override):
    cuts_rows = False

    def encode(self, row: Row, *, scoring: bool) -> Encoded[Example]:
        return _converted(self.settings.encode(row, self.spec, scoring=scoring), as_example)


class _OwnCollate(_Override):
    def collate(self, examples: Sequence[Example]) -> Batch:
        batch = self.settings.collate([as_features(each) for each in examples], self.spec)
        if examples[0].reference:  # A `collate` that is written from scratch does not know of it.
            return {"reference": self.wrapped.collate(examples)["reference"], **batch}
        return batch


class _OwnPredict(_Override):
    def predict(self, engine: Engine, rows: Sequence[Row], options: GenerationOptions) -> Iterable[list[Prediction]]:
        model = engine.in_torch().model if engine.steers else _ExportedModel(engine)
        # It may change the outputs, so they are not streamed before it has seen them.
        predicted = self.settings.predict(model, self.spec, rows, replace(options, streamers=()))
        return [[replace(each, free=None) for each in samples] for samples in predicted]


@dataclass(frozen=True)
class _Checked(_Override):
    checker: Checker

    def predict(self, engine: Engine, rows: Sequence[Row], options: GenerationOptions) -> Iterable[list[Prediction]]:
        return self.checker.predict(self.wrapped, engine, rows, options)


@dataclass(frozen=True)
class _ExportedModel:
    """An export, as `model` in a user's `predict`. `super().predict` runs it. Any other use needs torch's model."""

    engine: Engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self.engine.in_torch().model, name)

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        return self.engine.in_torch().model(*inputs, **named)


_OF_WHOLE = [each for each in fields(Example) if each.name != "sequences"]


def as_example(features: Features) -> Example:
    """`labels` is a list of tokens or classes, or one class or number, or a float for each of several labels."""
    values = {name: each.tolist() if hasattr(each, "tolist") else each for name, each in features.items()}
    whole = {each.name: values.pop(each.name) for each in _OF_WHOLE if each.name in values}
    if _is_of_whole(values.get("labels")):
        whole["label"] = values.pop("labels")
    if "sequences" in values:
        return Example(values["sequences"], **whole)
    input_ids, labels = list(values.pop("input_ids")), values.pop("labels", None)
    return Example((TokenSequence(input_ids, None if labels is None else list(labels), values),), **whole)


def _is_of_whole(labels: Any) -> bool:
    return isinstance(labels, int | float) or (isinstance(labels, list | tuple) and float in map(type, labels))


def as_features(example: Example) -> Features:
    """With every field of the example that is set, so that `as_example` gives it back."""
    features = {each.name: value for each in _OF_WHOLE if (value := getattr(example, each.name)) != each.default}
    first = example.sequences[0]
    if len(example.sequences) == 1 and first.labels is not None:
        features["labels"] = first.labels
    elif "label" in features:
        features["labels"] = features.pop("label")
    if len(example.sequences) > 1:
        return {"sequences": example.sequences, **features}
    return {"input_ids": first.input_ids, **features, **first.features}


def _converted(encoded: Encoded[Any], convert: Callable[[Any], Any]) -> Encoded[Any]:
    return replace(encoded, examples=[convert(example) for example in encoded.examples])


class _ClassesTask(Task):
    """Its labels are classes, and no tokens."""

    def show(self, example: Example) -> str:
        if example.label is not None:
            return f"{self.spec.spell(example.input_ids)} → ⟦{example.label}⟧"
        return show_sequence(example.sequences[0], self.spec, lambda labels: " ".join(map(str, labels)))
