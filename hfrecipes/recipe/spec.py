"""The values that a recipe file is made of."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import date
from typing import Any, Literal, cast

from hfrecipes.data.spec import Data, Row
from hfrecipes.errors import UserError, users_function


@dataclass(frozen=True)
class Pretrained:
    """A model to start from: a Hub id, a model folder or a run folder."""

    name: str
    _: KW_ONLY
    tokenizer: str | None = None
    new_tokens: Sequence[str] = ()
    trust_remote_code: bool = False
    """Run the Python files that come with the model."""
    revision: str | None = None
    """A branch, tag or commit on the Hub. A run records the commit that it got."""
    template_options: Mapping[str, Any] = field(default_factory=dict)
    """Variables of the chat template, such as `enable_thinking`."""
    template_date: str | None = None
    """What a chat template prints for today's date, as in 2025-03-01. By default, the day that the run starts."""
    source_language: str | None = None
    target_language: str | None = None
    """For a tokenizer that marks each text with its language's code, as mBART's does."""

    def __post_init__(self) -> None:
        try:
            date.fromisoformat(self.template_date or "2025-03-01")
        except ValueError:
            raise UserError(f"model.template_date={self.template_date} is no date such as 2025-03-01.") from None


@dataclass(frozen=True)
class Scratch:
    """A model that starts from random weights, with a tokenizer built from the training text."""

    architecture: Literal["gpt2", "songnet", "reformer", "electra"] = "gpt2"
    _: KW_ONLY
    width: int = 256
    depth: int = 4
    heads: int = 4
    dropout: float = 0.1
    context: int = 512
    """The most tokens that it will take."""
    vocabulary: Literal["auto", "characters", "words", "bpe"] = "auto"
    """`auto` is characters for Chinese, and otherwise BPE."""
    vocab_size: int = 8000
    min_count: int = 1
    """A character or word that occurs less often is unknown."""

    def __post_init__(self) -> None:
        for name, least in {"width": 1, "depth": 1, "heads": 1, "context": 8, "vocab_size": 16, "min_count": 1}.items():
            if getattr(self, name) < least:
                raise UserError(f"model.{name} must be at least {least}.")
        if self.width % self.heads:
            raise UserError(f"model.width={self.width} must be a multiple of model.heads={self.heads}.")
        if not 0 <= self.dropout < 1:
            raise UserError("model.dropout must be from 0 to below 1.")


@dataclass(frozen=True, kw_only=True)
class Lora:
    """Train low-rank adapters and leave the model's own weights frozen."""

    r: int = 16
    alpha: float = 32.0
    dropout: float = 0.0
    targets: Sequence[str] = ()
    """Names of the layers to adapt. By default, all linear layers of the body."""
    quantized: bool = False
    """QLoRA: hold the frozen linear layers in four bits while training."""

    def __post_init__(self) -> None:
        if self.r < 1 or self.alpha <= 0 or not 0 <= self.dropout < 1:
            raise UserError("lora.r must be at least 1, lora.alpha above 0, and lora.dropout from 0 to below 1.")


@dataclass(frozen=True, kw_only=True)
class Pruning:
    """Zero the smallest weights of each linear layer of the body, a few more at a time, or remove whole parts."""

    sparsity: float = 0.7
    """The final share of zeros."""
    start: float = 0.1
    end: float = 0.7
    """The shares of the steps after which pruning starts, and after which the mask is fixed."""
    speedup: float | None = None
    """In place of zeros: remove layers, heads and feed-forward units until the model is this many times as fast."""
    from_dense: bool = True
    """Tune the dense model first, then prune that one, learn from it and compare with it."""

    def __post_init__(self) -> None:
        if self.speedup is not None and not self.speedup > 1:
            raise UserError(f"pruning.speedup must be above 1, such as 2, not {self.speedup}.")
        if self.speedup and not self.from_dense:
            raise UserError("pruning.speedup finds what to remove in the tuned dense model. Leave from_dense out.")
        if not 0 <= self.sparsity < 1:
            raise UserError(f"pruning.sparsity must be a share from 0 to below 1, such as 0.7, not {self.sparsity}.")
        if not 0 <= self.start <= self.end <= 1:
            raise UserError("pruning.start and pruning.end are shares of the steps: 0 ≤ start ≤ end ≤ 1.")


@dataclass(frozen=True)
class Teacher:
    """What answers the unlabelled rows: a Hub id, a model folder, a run folder, or a URL with OpenAI's API.

    With no such rows, its probabilities are learned beside the labels.
    """

    name: str = ""
    """Under pruning, by default the run's own dense model."""
    _: KW_ONLY
    weight: float = 0.5
    """Its share of the loss. The labels have the rest."""
    temperature: float = 2.0
    model: str | None = None
    """Which of the URL's models, if it has several."""
    max_rows: int | None = None

    @property
    def is_url(self) -> bool:
        return self.name.lower().startswith(("http://", "https://"))

    def __post_init__(self) -> None:
        if self.is_url and set(self.name) & set("@?#"):  # It is not repeated here, since it may hold a key.
            raise UserError("A run stores its teacher's URL, so that takes no password and no query. Leave them out.")
        if self.model and not self.is_url:
            raise UserError("teacher.model names one of the models at a URL. Give that URL with --teacher.")
        if self.max_rows is not None and self.max_rows < 1:
            raise UserError(f"teacher.max_rows must be 1 or more, not {self.max_rows}.")
        if not (0 <= self.weight <= 1 and self.temperature > 0):
            raise UserError("teacher.weight must be from 0 to 1, and teacher.temperature above 0.")


@dataclass(frozen=True, kw_only=True)
class RejectionSampling:
    """After tuning, train on the model's own outputs that pass the recipe's constraint or checker."""

    rounds: int = 3
    """At most. They end once no more outputs pass, or the primary metric falls."""
    samples: int = 8
    """How many a checker chooses among, where the first output fails it."""

    def __post_init__(self) -> None:
        if self.rounds < 1 or not 1 <= self.samples <= 64:
            raise UserError(
                "rejection_sampling.rounds must be at least 1, and rejection_sampling.samples from 1 to 64."
            )


@dataclass(frozen=True)
class Metric:
    """A metric of your own that is no mean, or where lower is better. For any other, a plain function will do."""

    name: str
    per_row: Callable[[str, Row], float | Sequence[float]]
    """From an output and its row, a number, or several for `aggregate`."""
    _: KW_ONLY
    aggregate: Callable[[Any], float] | None = None
    """The metric, from a NumPy array of what `per_row` gave for any resample of the rows. By default their mean."""
    greater_is_better: bool = True

    def of_row(self, output: str, row: Row) -> list[float]:
        place, columns = row.get("_place", "an input"), {key: row[key] for key in row if not key.startswith("_")}
        with users_function(f"function {name_of(self.per_row)}", f"on {place}"):
            given = self.per_row(output, columns)
            values = (
                [float(each) for each in given]
                if self.aggregate and isinstance(given, Iterable)
                else [float(cast(float, given))]
            )
        if not all(map(math.isfinite, values)):
            raise UserError(
                f"The recipe's function {name_of(self.per_row)} gave {given} for {place}. Return a finite number."
            )
        return values

    def value(self, values: Any) -> float:
        if not self.aggregate:
            return float(values.mean())
        with users_function(f"function {name_of(self.aggregate)}", f"on the values of {self.name}"):
            return float(self.aggregate(values))


def name_of(own: Metric | Callable[..., Any]) -> str:
    return own.name if isinstance(own, Metric) else getattr(own, "__name__", type(own).__name__)


@dataclass(frozen=True, kw_only=True)
class ObjectiveSettings:
    """The settings that every objective has."""

    max_length: int | None = None
    """The most tokens in an example. By default the model's own limit, up to 2,048."""
    metrics: Sequence[str | Metric | Callable[[str, Row], float]] = ()
    """Built-in ones by name, and your own. If the first is your own, it is the primary metric."""
    primary_metric: str | None = None
    """The metric of the verdict, the best checkpoint and the exports."""
    checker: Callable[[str, Row], bool] | None = None
    """Whether an output is acceptable. The share that passes is a metric, and a writer chooses one that does."""
    loss: Callable[[Any, Any], Any] | None = None
    """What training lowers: from the logits and the labels of the scored places, one value for each label."""

    @property
    def answer_columns(self) -> Sequence[str]:
        """The user's columns that the settings make part of a row's answer."""
        return ()

    @property
    def metric_names(self) -> list[str]:
        """The built-in ones."""
        return [each for each in self.metrics if isinstance(each, str)]

    @property
    def own_metrics(self) -> list[Metric]:
        own = [each for each in (*self.metrics, self.checker) if each and not isinstance(each, str)]
        return [each if isinstance(each, Metric) else Metric(name_of(each), each) for each in own]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What to train: a mapper over rows and a preset of `TrainingArguments` fields."""

    model: Pretrained | Scratch
    data: Data
    objective: ObjectiveSettings
    mapper: Callable[[Row], Row] | None = None
    """Returns the text fields that the objective reads, which are added to the row."""
    training: Mapping[str, Any] = field(default_factory=dict)
    lora: Lora | None = None
    pruning: Pruning | None = None
    teacher: Teacher | None = None
    rejection_sampling: RejectionSampling | None = None

    @property
    def is_quantized(self) -> bool:
        return bool(self.lora and self.lora.quantized)

    def map(self, row: Row) -> Row:
        """The row with the mapper's fields. A `data.prompt` takes the place of the mapper's `source`."""
        place = row.get("_place", "an input")
        if self.data.facts and self.data.facts in row:
            row = row | {self.data.facts: dict(row[self.data.facts])}
        row = row | {name: json.loads(row[name]) for name in self.data.annotations if isinstance(row.get(name), str)}
        with users_function("mapper", f"on {place}"):
            fields = self.mapper(row) if self.mapper else {}
        if not isinstance(fields, Mapping):
            raise UserError(f"The recipe's mapper returned {type(fields).__name__} for {place}. Return a dict.")
        return {**row, **fields, **({"source": row["prompt"]} if self.data.prompt and "prompt" in row else {})}
