"""What a recipe names as its `objective`: the `objective.*` settings, and the task that they come to."""

import logging
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from transformers import PreTrainedModel

from hfrecipes.compute.batch import Batch
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.generate.engine import Engine
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.generate.predictor import Prediction, Predictor
from hfrecipes.losses.base import Loss
from hfrecipes.losses.infer import infer_loss
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.recipe.spec import ObjectiveSettings, Recipe
from hfrecipes.recipe.values import Settings
from hfrecipes.tasks.encoder import Encoder, show_sequence, text_field
from hfrecipes.tasks.example import Encoded, Example, TokenSequence, collate
from hfrecipes.tasks.task import Loader, Metric, Task

logger = logging.getLogger("hfrecipes")

# The window of a model that has no limit of its own, and the most that any gets unasked.
DEFAULT_WINDOW = 2048
MOST_EPOCHS = 20

Features = Mapping[str, Any]
"""An example as users write it: lists of token ids and the like, by the name of the model's argument."""


@dataclass(frozen=True)
class Suggestion:
    settings: Settings
    reason: str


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

    def __post_init__(self) -> None:
        if self.max_length is not None and self.max_length < 4:
            raise UserError(f"objective.max_length={self.max_length} is too short: it must be at least 4.")
        for name in self.metrics:
            if name not in self.known_metrics:
                known = ", ".join(self.known_metrics) or "none"
                raise UserError(f"objective.metrics: {type(self).__name__} has no metric '{name}'. It has: {known}.")

    @abstractmethod
    def model_class(self, spec: ModelSpec) -> Any:
        """The Auto class to load the model with. Raises `UserError` for a model of the wrong kind."""

    @abstractmethod
    def encode(self, row: Row, spec: ModelSpec, *, scoring: bool) -> Encoded[Features]:
        """A mapped row as examples, to train on or to score."""

    @abstractmethod
    def predict(
        self, model: PreTrainedModel, spec: ModelSpec, rows: Sequence[Row], options: GenerationOptions
    ) -> Iterable[list[Prediction]]:
        """`options.samples` predictions for each mapped row of one batch."""

    def window(self, spec: ModelSpec) -> int:
        return min(self.max_length or DEFAULT_WINDOW, spec.positions or self.max_length or DEFAULT_WINDOW)

    def collate(self, examples: Sequence[Features], spec: ModelSpec) -> Batch:
        """Pad on the right."""
        return collate([as_example(each) for each in examples], spec.pad_id)

    def build_task(self, spec: ModelSpec) -> Task:
        """The parts that the package supplies. `open_task` puts a subclass's own methods into them."""
        loader = Loader(spec, self.model_class(spec))
        encoder_class = _ClassesEncoder if "Classification" in loader.auto_class.__name__ else Encoder
        return Task(loader, encoder_class(spec, self.window(spec)), self.build_loss, Predictor(), Metric())

    def build_loss(self, model: PreTrainedModel, *, sharded: bool = False) -> Loss:
        # Adapters leave a mixture's router as it is, so only full tuning needs the loss that balances it.
        return infer_loss(model, sharded=sharded, router_loss=not hasattr(model, "peft_config"))()

    # What follows the training rows is settled before there is a task.

    def complete(self, row: Row, rng: random.Random) -> Row | None:
        """The row with any column that has to be drawn at random, or None if it needs none."""
        return None

    def corpus_text(self, row: Row) -> str:
        """A mapped row's text, to build a tokenizer from and to look for copies in."""
        return "\n".join(row[name] for name in ("source", "target") if row.get(name)) or text_field(row, "text")

    def classes(self, rows: Iterable[Row]) -> list[str] | None:
        """Each mapped row's class, where rows have one, so that rare classes can be split fairly."""
        return None

    def suggest(self, recipe: Recipe, rows: Iterable[Row], named: ModelSpec | None) -> Suggestion | None:
        """Defaults that follow the mapped training rows, and the model if the user named one."""
        return None

    def remember(self, spec: ModelSpec, rows: Iterable[Row]) -> ModelSpec:
        """The base model, with whatever its config must know of the mapped training rows, such as their labels."""
        return spec

    def fit(self, longest_label: int, usual_label: int) -> "Objective":
        """The objective with the defaults that follow the lengths of the training labels."""
        return self


class BundledObjective(Objective):
    """One that is written as a task's parts. Users' subclasses reach those through `super()`."""

    def encode(self, row: Row, spec: ModelSpec, *, scoring: bool) -> Encoded[Features]:
        return _converted(self.build_task(spec).encoder.encode(row, scoring=scoring), as_features)

    def predict(
        self, model: PreTrainedModel, spec: ModelSpec, rows: Sequence[Row], options: GenerationOptions
    ) -> Iterable[list[Prediction]]:
        return self.build_task(spec).predictor.predict(Engine(model, spec), rows, options)


def objective_of(recipe: Recipe) -> Objective:
    if not isinstance(recipe.objective, Objective):
        raise UserError("Recipe(objective=…) takes an objective such as CausalLM(), from hfrecipes.objectives.")
    return recipe.objective


def open_task(recipe: Recipe, spec: ModelSpec) -> Task:
    """The recipe's task for this model. Raises `UserError` for a model of the wrong kind."""
    objective = objective_of(recipe)
    task, own = objective.build_task(spec), type(objective)
    if own.encode is not BundledObjective.encode:
        vars(task.encoder)["cuts_rows"] = False
        vars(task.encoder)["encode"] = lambda row, scoring: _converted(
            objective.encode(row, spec, scoring=scoring), as_example
        )
    if own.collate is not Objective.collate:
        vars(task.encoder)["collate"] = lambda examples: objective.collate(list(map(as_features, examples)), spec)
    if own.predict is not BundledObjective.predict:
        vars(task.predictor)["predict"] = lambda engine, *given: objective.predict(engine.model, spec, *given)
    for name in ("load", "configure", "draw", "scorer", "watched", "measure"):
        if callable(getattr(own, name, None)):
            logger.warning(f"{own.__name__}.{name} is never called: only model_class, encode and predict are.")
    return task


def as_example(features: Features) -> Example:
    """`labels` is a list of tokens or classes, or one class or number, or a float for each of several labels."""
    if "sequences" in features:
        return Example(features["sequences"])
    values = {name: each.tolist() if hasattr(each, "tolist") else each for name, each in features.items()}
    label = values.pop("labels") if _is_of_whole(values.get("labels")) else None
    input_ids, labels = list(values.pop("input_ids")), values.pop("labels", None)
    return Example((TokenSequence(input_ids, None if labels is None else list(labels), values),), label)


def _is_of_whole(labels: Any) -> bool:
    return isinstance(labels, int | float) or (isinstance(labels, list | tuple) and float in map(type, labels))


def as_features(example: Example) -> Features:
    if len(example.sequences) > 1:
        return {"sequences": example.sequences}
    labels = example.sequences[0].labels if example.label is None else example.label
    return {"input_ids": example.input_ids, **({} if labels is None else {"labels": labels}), **example.features}


def _converted(encoded: Encoded[Any], convert: Callable[[Any], Any]) -> Encoded[Any]:
    return replace(encoded, examples=[convert(example) for example in encoded.examples])


class _ClassesEncoder(Encoder):
    """Its labels are classes, and no tokens."""

    def show(self, example: Example) -> str:
        if example.label is not None:
            return f"{self.spec.spell(example.input_ids)} → ⟦{example.label}⟧"
        return show_sequence(example.sequences[0], self.spec, lambda labels: " ".join(map(str, labels)))
