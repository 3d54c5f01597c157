"""Turns a mapped row into examples of one or more token sequences, and examples into a batch."""

import itertools
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch
from torch.nn.utils.rnn import pad_sequence

from hfrecipes.compute.batch import UNSCORED, Batch, pad
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.modeling.spec import ModelSpec

T = TypeVar("T")


@dataclass(frozen=True)
class TokenSequence:
    input_ids: list[int]
    labels: list[int] | None = None
    """One for each token, or else a decoder's target."""
    features: Mapping[str, list[int]] = field(default_factory=dict)
    """The model's other inputs, such as `token_type_ids`."""


@dataclass(frozen=True)
class Example:
    sequences: tuple[TokenSequence, ...]
    label: float | tuple[float, ...] | None = None
    """A class, a number, or 1 or 0 for each of several labels, for the example as a whole."""
    reference: tuple[float, ...] = ()
    """What the loss noted of this example under the model that the run started from."""

    @classmethod
    def of(cls, input_ids: list[int], labels: list[int] | None = None, **features: list[int]) -> "Example":
        return cls((TokenSequence(input_ids, labels, features),))

    @property
    def input_ids(self) -> list[int]:
        """Of all its sequences, end to end. So are `labels`."""
        return [token for sequence in self.sequences for token in sequence.input_ids]

    @property
    def labels(self) -> list[int]:
        return [label for sequence in self.sequences for label in sequence.labels or ()]

    @property
    def features(self) -> Mapping[str, list[int]]:
        return self.sequences[0].features


@dataclass(frozen=True)
class DataWarning:
    """Something in a row that the model will not learn as it is written."""

    what: str
    """Follows "In 3 of the 100 training rows,"."""
    instance: str = ""


@dataclass(frozen=True)
class Encoded(Generic[T]):
    """What became of a row."""

    examples: list[T]
    truncated: bool = False
    dropped: str | None = None
    """Why there are no examples."""
    warnings: Sequence[DataWarning] = ()


def collate(examples: Sequence[Example], pad_id: int) -> Batch:
    """(examples, tokens), padded on the right. With several sequences in an example, (examples, sequences, tokens)."""
    sequences = [sequence for example in examples for sequence in example.sequences]
    columns = {"input_ids": [each.input_ids for each in sequences]}
    if sequences[0].labels is not None:
        columns["labels"] = [each.labels or [] for each in sequences]
    columns |= {name: [each.features[name] for each in sequences] for name in sequences[0].features}
    columns["attention_mask"] = [[1] * len(each.input_ids) for each in sequences]
    padding = {"input_ids": pad_id, "labels": UNSCORED}
    batch = {name: pad(values, padding.get(name, 0)) for name, values in columns.items()}
    if len(sequences) > len(examples):
        sizes = [len(example.sequences) for example in examples]
        batch = {
            name: pad_sequence(list(rows.split(sizes)), True, padding.get(name, 0)) for name, rows in batch.items()
        }
    if examples[0].label is not None:
        batch["labels"] = torch.tensor([example.label for example in examples])
    if examples[0].reference:
        batch["reference"] = torch.tensor([example.reference for example in examples])
    return batch


Draw = Callable[[Example, random.Random], Example]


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


def changed_by_tokenizer(text: str, decoded: str) -> list[DataWarning]:
    """For a text that the model is to write, and what its tokens decode to."""
    text, decoded = text.strip(), decoded.strip()
    if text == decoded:
        return []
    differences = (at for at, pair in enumerate(itertools.zip_longest(text, decoded)) if pair[0] != pair[1])
    start = max(0, next(differences) - 20)
    before, after = text[start : start + 50], decoded[start : start + 50]
    return [DataWarning("the tokenizer changes the text that the model is to write", f"{before!r} becomes {after!r}")]


def text_field(row: Row, name: str) -> str:
    value = row.get(name)
    if not isinstance(value, str):
        found = "none" if value is None else f"a {type(value).__name__}"
        raise UserError(
            f"The objective reads the text field '{name}', and {row.get('_place', 'the input')} has {found}. "
            "Have the recipe's mapper return it."
        )
    return value
