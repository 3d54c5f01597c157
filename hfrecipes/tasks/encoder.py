"""The part of a task that turns a mapped row into examples."""

import itertools
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from hfrecipes.compute.batch import UNSCORED, Batch
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.tasks.example import Encoded, Example, Flaw, TokenSequence, collate

Draw = Callable[[Example, random.Random], Example]


@dataclass(frozen=True)
class Encoder:
    """Only `encode` has to be written."""

    spec: ModelSpec
    window: int
    """The most tokens in a sequence."""

    cuts_rows: ClassVar[bool] = False
    """Whether it keeps only what fits the window, so that a huge text can be clipped before it is tokenized."""

    def encode(self, row: Row, *, scoring: bool) -> Encoded[Example]:
        """A mapped row as examples, to train on or to score."""
        raise NotImplementedError

    def sampler(self, examples: Iterable[Example]) -> Draw:
        """What gives one of these examples its random parts, such as masks, from a generator of its own."""
        return lambda example, rng: example

    def collate(self, examples: Sequence[Example]) -> Batch:
        return collate(examples, self.spec.pad_id)

    def review(self, rows: Iterable[Row]) -> str | None:
        """What the user should know about the first mapped training rows, before any run."""
        return None

    def describe(self, rows: Iterable[Row]) -> list[str]:
        """What `check` says of the mapped training rows."""
        return []

    def show(self, example: Example) -> str:
        """A drawn example as text, with special tokens, and with what is scored between ⟦ and ⟧."""
        return "\n".join(show_sequence(each, self.spec, self.spec.spell) for each in example.sequences)


def show_sequence(sequence: TokenSequence, spec: ModelSpec, spell_labels: Callable[[Sequence[int]], str]) -> str:
    if spec.is_encoder_decoder or sequence.labels is None:
        return f"{spec.spell(sequence.input_ids)} → ⟦{spell_labels(sequence.labels or [])}⟧"
    pieces = []
    # Nothing predicts a causal model's first token, and a masked model's is never a label.
    tokens = zip(sequence.input_ids, [UNSCORED, *sequence.labels[1:]], strict=True)
    for scored, run in itertools.groupby(tokens, lambda pair: pair[1] != UNSCORED):
        ids, labels = zip(*run, strict=True)
        hidden = f"→{spell_labels(labels)}" if scored and ids != labels else ""
        pieces.append(f"⟦{spec.spell(ids)}{hidden}⟧" if scored else spec.spell(ids))
    drops_spaces = spec.spell(spec.tokenize("a")) + spec.spell(spec.tokenize(" b")) == "ab"
    return (" " if drops_spaces else "").join(pieces)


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
