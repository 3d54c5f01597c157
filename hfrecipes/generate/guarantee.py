"""What a recipe gives `TextToText` as its `constraint`: it reads each row's requirements, and has them met."""

import random
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import ClassVar

from transformers import GenerationConfig, PreTrainedTokenizerBase

from hfrecipes.data.spec import Row
from hfrecipes.generate.engine import TorchEngine
from hfrecipes.language.keywords import Restrictions


def restrictions_of(row: Row) -> Restrictions:
    """What `--avoid` and `--words` ask of an input."""
    return Restrictions(row.get("_avoid", ()), row.get("_words"))


class OutputConstraint(ABC):
    """Subclasses are frozen dataclasses."""

    needs_input: ClassVar[bool] = True
    search_cost: ClassVar[float] = 1
    """The time that `search` takes, in that of free decoding."""
    takes_restrictions: ClassVar[bool] = False
    """Whether it keeps `--avoid` and `--words`."""
    options: ClassVar[Mapping[str, str]] = {}
    """Those that `request` takes, each with a hint."""

    def request(self, form: str | None, template: str | None, start: str | None) -> Row | None:
        """The fields that these options add to every input, or None if they do not apply."""
        return None

    def unfit(self, tokenizer: PreTrainedTokenizerBase) -> str | None:
        """Why a model with this tokenizer can meet no request at all."""
        return None

    def complete(self, row: Row, rng: random.Random) -> Row | None:
        """The row with requirements drawn from its text, or None if it has its own."""
        return None

    def fit(self, usual_tokens: int) -> "OutputConstraint":
        """The constraint for outputs that are about this long."""
        return self

    def useless(self, row: Row) -> str | None:
        """Why a row cannot be trained on."""
        return None

    def review(self, rows: Sequence[Row]) -> str | None:
        """What the user should know about these mapped training rows."""
        return None

    def describe(self, rows: Iterable[Row]) -> list[str]:
        """What `check` says of them."""
        return []

    def marks(self, output: str, row: Row) -> list[tuple[int, int]]:
        """Where in the output the requirements are met."""
        return []

    def example(self) -> Row:
        """Fields for the made-up input on the card."""
        return {}

    def reference_key(self, row: Row) -> Hashable:
        """Rows with the same key are references for one another."""
        return str(row["source"])

    @abstractmethod
    def requirements(self, row: Row) -> list[str]:
        """What the metrics hold an output to."""

    @abstractmethod
    def budget(self, tokenizer: PreTrainedTokenizerBase, row: Row) -> int:
        """A number of new tokens that is comfortably enough."""

    @abstractmethod
    def refusal(self, tokenizer: PreTrainedTokenizerBase, row: Row, budget: int) -> str | None:
        """Why this request cannot be met."""

    @abstractmethod
    def search(
        self, engine: TorchEngine, prompts: Sequence[list[int]], rows: Sequence[Row], config: GenerationConfig
    ) -> list[list[int]]:
        """The new tokens of `config.num_return_sequences` outputs for each row."""

    @abstractmethod
    def faults(self, output: str, row: Row) -> list[str]:
        """How a finished text breaks the constraint, judged apart from the search."""

    def tries_free_first(self, config: GenerationConfig) -> bool:
        """Whether free decoding often meets it, so that `search` need only take the rows where that fails."""
        return False

    def note(self, output: str, row: Row) -> str:
        """What the user should check in an output."""
        return ""

    @abstractmethod
    def usage(self, tokenizer: PreTrainedTokenizerBase, row: Row) -> tuple[str, str]:
        """For the card: a sentence, and code that sets `processor` and `budget`."""
