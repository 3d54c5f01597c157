"""The class that a new kind of task implements."""

import itertools
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch

from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.models.loading import load_model
from hfrecipes.models.spec import ModelSpec
from hfrecipes.objectives.options import GenerationOptions
from hfrecipes.scoring.infer import infer_scorer
from hfrecipes.scoring.sums import UNSCORED, Batch, Scorer

Example = dict[str, Any]
"""Lists of token ids and the like for one window of a row, by the name of the model's argument."""

# The window of a model that has no limit of its own, and the most that any gets unasked.
DEFAULT_WINDOW = 2048


@dataclass(frozen=True)
class Flaw:
    """Something in a row that the model will not learn as it is written."""

    what: str
    """Follows "In 3 of the 100 training rows,"."""
    instance: str = ""


@dataclass(frozen=True)
class Encoded:
    """What became of a row."""

    examples: list[Example]
    truncated: bool = False
    dropped: str | None = None
    """Why there are no examples."""
    flaw: Flaw | None = None


@dataclass(frozen=True)
class Prediction:
    output: str
    status: Literal["ok", "cut_off", "refused"] = "ok"
    note: str = ""
    """Why it was refused, or what to check in it."""


@dataclass(frozen=True)
class Evaluation:
    """What an objective's own metrics are computed from."""

    rows: Callable[[], Iterable[Row]]
    """The mapped rows that were scored."""
    totals: Mapping[str, float]
    """The sums over all examples."""
    predict: Callable[[Sequence[Row], bool], list[Prediction]]
    """Generates once for each row; with the constraint off if the second argument is true."""


@dataclass(frozen=True, kw_only=True)
class Objective(ABC):
    """A value whose fields are the `objective.*` settings."""

    max_length: int | None = None
    """The most tokens in an example. By default the model's own limit, up to 2,048."""
    metrics: Sequence[str] = ()

    known_metrics: ClassVar[tuple[str, ...]] = ()
    symbols: ClassVar[tuple[str, ...]] = ()
    """Special tokens that a tokenizer built from the corpus must have."""

    writes_text: ClassVar[bool] = False
    """Whether its outputs are new text, which could be copied from the training text."""
    must_stop: ClassVar[bool] = False
    """Whether an output that reaches the limit of tokens has failed."""
    without_lora: ClassVar[str | None] = None
    """Why adapters make no sense for this task, if they do not."""

    def __post_init__(self) -> None:
        if self.max_length is not None and self.max_length < 4:
            raise UserError(f"objective.max_length={self.max_length} is too short: it must be at least 4.")
        for name in self.metrics:
            if name not in self.known_metrics:
                known = ", ".join(self.known_metrics) or "none"
                raise UserError(f"objective.metrics: {type(self).__name__} has no metric '{name}'. It has: {known}.")

    def window(self, spec: ModelSpec) -> int:
        return min(self.max_length or DEFAULT_WINDOW, spec.positions or self.max_length or DEFAULT_WINDOW)

    @abstractmethod
    def model_class(self, spec: ModelSpec) -> Any:
        """The Auto class to load the model with. Raises `UserError` for a model of the wrong kind."""

    def load(self, spec: ModelSpec, dtype: torch.dtype, *, announce: bool = False) -> Any:
        """The model on the CPU. With `announce`, say which of its weights start at random."""
        return load_model(self.model_class(spec), spec, dtype, announce=announce)

    def parts(self, model: Any) -> dict[str, Any]:
        """What to export, by the name of its folder in the run."""
        return {"model": model}

    def corpus_text(self, row: Row) -> str:
        """A mapped row's text, to build a tokenizer from."""
        return "\n".join(row[name] for name in ("source", "target") if row.get(name)) or text_field(row, "text")

    def learned_text(self, row: Row) -> str:
        """The part of a mapped row that the model learns to write."""
        return str(row.get("target") or self.corpus_text(row))

    def remember(self, spec: ModelSpec, rows: Iterable[Row]) -> ModelSpec:
        """The base model, with whatever its config must know of the mapped training rows, such as their labels."""
        return spec

    def complete(self, row: Row, rng: random.Random) -> Row | None:
        """The row with any column that has to be drawn at random, or None if it needs none."""
        return None

    @abstractmethod
    def encode(self, row: Row, spec: ModelSpec, *, scoring: bool) -> Encoded:
        """A mapped row as examples, to train on or to score."""

    def review(self, rows: Iterable[Row]) -> str | None:
        """What the user should know about the first mapped training rows, before any run."""
        return None

    def describe(self, rows: Iterable[Row]) -> list[str]:
        """What `check` says of the mapped training rows."""
        return []

    def show(self, example: Example, spec: ModelSpec) -> str:
        """A drawn example as text, with special tokens, and with what is scored between ⟦ and ⟧."""
        if spec.is_encoder_decoder:
            return f"{spec.spell(example['input_ids'])} → ⟦{spec.spell(example['labels'])}⟧"
        pieces = []
        tokens = zip(example["input_ids"], example["labels"], strict=True)
        # Nothing predicts a causal model's first token, and a masked model's is never a label.
        for scored, run in itertools.groupby(enumerate(tokens), lambda item: item[0] > 0 and item[1][1] != UNSCORED):
            ids, labels = zip(*(pair for _, pair in run), strict=True)
            hidden = f"→{self._spell_labels(labels, spec)}" if scored and ids != labels else ""
            pieces.append(f"⟦{spec.spell(ids)}{hidden}⟧" if scored else spec.spell(ids))
        return (" " if spec.spell(spec.tokenize("a")) + spec.spell(spec.tokenize(" b")) == "ab" else "").join(pieces)

    def _spell_labels(self, labels: Sequence[int], spec: ModelSpec) -> str:
        """Tokens as text, and classes as numbers."""
        is_classifier = "Classification" in self.model_class(spec).__name__
        return " ".join(map(str, labels)) if is_classifier else spec.spell(labels)

    def fit(self, longest_label: int, usual_label: int) -> "Objective":
        """The objective with the defaults that follow the training data filled in."""
        return self

    def draw(self, example: Example, spec: ModelSpec, rng: random.Random) -> Example:
        """The example with its random parts, such as masks. `rng` is its own, and never the global one."""
        return example

    def drawer(self, examples: Iterable[Example], spec: ModelSpec) -> Callable[[Example, random.Random], Example]:
        """`draw`, for one set of examples. Override this to draw from the others, as negatives are."""
        return lambda example, rng: self.draw(example, spec, rng)

    def predicted_tokens(self, example: Example, spec: ModelSpec) -> list[int]:
        """Those that are scored in a drawn example. Only a decoder that follows an encoder predicts its first."""
        return [label for label in example["labels"][not spec.is_encoder_decoder :] if label != UNSCORED]

    def collate(self, examples: Sequence[Example], spec: ModelSpec) -> Batch:
        """Pad on the right. The scorer takes the padding out again."""
        padding = {"input_ids": spec.pad_id, "labels": UNSCORED}
        batch = {name: pad([example[name] for example in examples], padding.get(name, 0)) for name in examples[0]}
        return batch | {"attention_mask": pad([[1] * len(example["input_ids"]) for example in examples], 0)}

    def scorer(self, model: Any, *, sharded: bool = False) -> Scorer:
        # Adapters leave a mixture's router as it is, so only full tuning needs the loss that balances it.
        return infer_scorer(model, sharded=sharded, router_loss=not hasattr(model, "peft_config"))()

    def watched(self, spec: ModelSpec) -> tuple[str, ...]:
        """The scorer's metrics. The first, a mean over examples, gives the verdict and picks the best checkpoint."""
        return ("loss", "nll", "perplexity", "accuracy")

    def configure(self, model: Any, spec: ModelSpec) -> None:  # noqa: B027
        """Set what a freshly loaded model needs for this task, which its export then keeps."""

    def method(self, spec: ModelSpec) -> dict[str, Any]:
        """What a score depends on, besides the model and the data.

        `unit` is what it counts, if not tokens, and `baseline` says what the metrics named `baseline_*` are.
        """
        return {"window": self.window(spec)}

    def measure(self, evaluation: Evaluation) -> dict[str, float]:
        """The values of `metrics`."""
        return {}

    def implied_inputs(self, options: GenerationOptions) -> list[Row]:
        """The rows to generate for when no input is given. None, if it needs one."""
        return []

    def request(self, options: GenerationOptions, spec: ModelSpec) -> Row:
        """The fields that `--form`, `--template` and `--start` add to every input, ahead of the mapper."""
        for name in ("form", "template", "start"):
            if getattr(options, name):
                raise UserError(f"--{name} is for verse, and does not apply to this recipe.")
        return {}

    @abstractmethod
    def predict(
        self, model: Any, spec: ModelSpec, rows: Sequence[Row], options: GenerationOptions
    ) -> Iterable[list[Prediction]]:
        """`options.samples` predictions for each mapped row of one batch."""

    def marks(self, output: str, row: Row) -> list[tuple[int, int]]:
        """The stretches of an output that a report highlights, such as its keywords."""
        return []

    def demo_options(self) -> dict[str, str]:
        """Those of `form`, `template` and `start` that apply, each with a hint."""
        return {}

    def sample_input(self, row: Row) -> Row:
        """A held-out row as something to try the model on."""
        return row

    def example_input(self) -> Row:
        """Fields for the card's made-up row, where a stock phrase will not do."""
        return {}

    def usage(self, spec: ModelSpec, row: Row) -> "Usage | None":
        """How to use the export on a made-up row, for its card."""
        return None


@dataclass(frozen=True)
class Usage:
    pipeline_tag: str
    code: str
    """Python that needs only transformers, with the model's name in the variable `name`."""
    notes: Mapping[str, str] = field(default_factory=dict)
    """Further code, each piece under the sentence that introduces it."""


def pad(sequences: Sequence[Sequence[int]], value: int, *, left: bool = False) -> torch.Tensor:
    width = max(map(len, sequences))
    filled = ([[value] * (width - len(ids)), list(ids)][:: 1 if left else -1] for ids in sequences)
    return torch.tensor([first + second for first, second in filled], dtype=torch.long)


def changed_by_tokenizer(text: str, decoded: str) -> Flaw | None:
    """For a text that the model is to write, and what its tokens decode to."""
    text, decoded = text.strip(), decoded.strip()
    if text == decoded:
        return None
    differences = (at for at, pair in enumerate(itertools.zip_longest(text, decoded)) if pair[0] != pair[1])
    start = max(0, next(differences) - 20)
    before, after = text[start : start + 50], decoded[start : start + 50]
    return Flaw("the tokenizer changes the text that the model is to write", f"{before!r} becomes {after!r}")


def text_field(row: Row, name: str) -> str:
    value = row.get(name)
    if not isinstance(value, str):
        found = "none" if value is None else f"a {type(value).__name__}"
        raise UserError(
            f"The objective reads the text field '{name}', and {row.get('_place', 'the input')} has {found}. "
            "Have the recipe's mapper return it."
        )
    return value
