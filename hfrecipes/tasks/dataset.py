"""Maps and encodes rows into examples, and serves them with their own randomness."""

import copy
import logging
import pickle
import random
import tempfile
import uuid
import zlib
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, MutableSequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from hfrecipes.compute.batch import UNSCORED, Batch, to_device
from hfrecipes.compute.encoders import LEARNED_TOKENS
from hfrecipes.data.clipping import clipped
from hfrecipes.data.conversations import is_stored_turns, with_weights
from hfrecipes.data.spec import Row
from hfrecipes.data.table import Table
from hfrecipes.errors import UserError, writing_to
from hfrecipes.recipe.spec import Recipe
from hfrecipes.tasks.base import Task
from hfrecipes.tasks.encoding import DataWarning, Encoded, Example
from hfrecipes.tasks.objective import Objective, objective_of

logger = logging.getLogger("hfrecipes")

MOST_UNKNOWN = 0.05
"""The share of unknown tokens above which a model is refused."""


def without_gaps(row: Row) -> Row:
    """A mapper finds no key for an empty cell, as for a column that the file lacks."""
    return {
        name: with_weights(value) if is_stored_turns(value) else value
        for name, value in row.items()
        if value is not None
    }


def preview_rows(table: Table, recipe: Recipe, seed: int) -> Iterator[Row]:
    """The mapped rows, for what must be known before they can be encoded: a vocabulary, or the labels."""
    for row in map(without_gaps, table):
        rng = random.Random(f"{seed}/0/row/{row['_group']}")
        yield recipe.map(objective_of(recipe).complete(row, rng) or row)


@dataclass
class EncodingStats:
    """What encoding did to the rows."""

    kept: MutableSequence[int] = field(default_factory=lambda: array("q"))
    lengths: MutableSequence[int] = field(default_factory=lambda: array("i"))
    """Each example's tokens."""
    dropped: dict[str, list[str]] = field(default_factory=dict)
    """The places of the rows dropped for each reason."""
    warned: Counter[str] = field(default_factory=Counter)
    first_warned: dict[str, str] = field(default_factory=dict)
    """For each kind of warning, the place of the first row with it and what it looks like there."""
    truncated: int = 0
    tokens: int = 0
    labels: int = 0
    unknown: int = 0
    longest: int = 0
    """The most tokens of one example that a pass holds."""
    longest_label: int = 0
    varies: bool = False
    """Whether rows get a column drawn afresh each epoch."""


class Examples(torch.utils.data.Dataset[Example]):
    """A table's rows as the model sees them, in an Arrow file that lasts as long as this object."""

    def __init__(
        self, table: Table, recipe: Recipe, task: Task, *, seed: int, scoring: bool, quiet: bool = False
    ) -> None:
        """`quiet` is for rows whose faults the user has been told already."""
        self.table, self.recipe, self.task, self.seed, self.scoring = table, recipe, task, seed, scoring
        self.spec, self.epoch, self.stats = task.spec, 0, EncodingStats()
        self._reference: NDArray[np.float64] | None = None
        self._folder = tempfile.TemporaryDirectory(prefix="hfrecipes-", ignore_cleanup_errors=True)
        # A fresh fingerprint and file: `datasets` would reuse a cache after a function that the mapper calls changed.
        with writing_to(self._folder.name):
            self._encoded = table.rows.map(
                self._encode_batch,
                batched=True,
                batch_size=table.rows_a_batch,
                with_indices=True,
                remove_columns=table.rows.column_names,
                new_fingerprint=uuid.uuid4().hex,
                cache_file_name=str(Path(self._folder.name) / "examples.arrow"),
            )
        if len(table.rows) and not quiet:
            self._report()
        self.draw = task.sampler(map(self._stored, range(len(self))))

    def _encode_batch(self, columns: Mapping[str, list[Any]], indices: list[int]) -> dict[str, list[Any]]:
        examples, rows = [], []
        for at, index in enumerate(indices):
            row = {name: values[at] for name, values in columns.items()}
            result = self.task.encode(self._mapped(row), scoring=self.scoring)
            self._count(index, row, result)
            examples += [pickle.dumps(example) for example in result.examples]
            rows += [index] * len(result.examples)
        return {"example": examples, "row": rows} if rows else {}

    def _mapped(self, row: Row) -> Row:
        return self.map_row(row, self._rng("row", row["_group"]))

    def map_row(self, row: Row, rng: random.Random) -> Row:
        row = without_gaps(row)
        drawn = objective_of(self.recipe).complete(row, rng)
        self.stats.varies |= drawn is not None
        mapped = self.recipe.map(drawn or row)
        return clipped(mapped, self.task.window) if self.task.cuts_rows else mapped

    def _rng(self, purpose: str, identity: object) -> random.Random:
        return random.Random(f"{self.seed}/{self.epoch}/{purpose}/{identity}")

    def _count(self, index: int, row: Row, result: Encoded[Example]) -> None:
        stats = self.stats
        if not result.examples:
            stats.dropped.setdefault(result.dropped or "nothing to score", []).append(row["_place"])
            return
        stats.kept.append(index)
        stats.truncated += result.truncated
        for warning in (*result.warnings, *self._spelled_special(row)):
            stats.warned[warning.what] += 1
            stats.first_warned.setdefault(warning.what, f"{row['_place']}: {warning.instance}".removesuffix(": "))
        unknown_id = self.spec.tokenizer.unk_token_id
        for example in result.examples:
            targets = [[label for label in each.labels or () if label != UNSCORED] for each in example.sequences]
            ids = example.input_ids + (targets[0] if self.spec.is_encoder_decoder else [])
            stats.tokens += len(ids)
            stats.labels += sum(map(len, targets))
            stats.lengths.append(len(ids))
            if unknown_id not in (self.spec.tokenizer.eos_token_id, self.spec.tokenizer.bos_token_id):
                stats.unknown += ids.count(unknown_id)
            # Of a text in pieces, a step learns from only some.
            held = len(ids) if example.label is None else min(len(ids), max(self.task.window, LEARNED_TOKENS))
            stats.longest = max(stats.longest, held)
            stats.longest_label = max(stats.longest_label, *map(len, targets))

    def _spelled_special(self, row: Row) -> list[DataWarning]:
        texts = (value for name, value in row.items() if isinstance(value, str) and not name.startswith("_"))
        found = next(filter(None, map(self.spec.special_token.search, texts)), None)
        what = "a special token is spelled out, and stays text unless model.new_tokens names it"
        return [DataWarning(what, found[0])] if found else []

    def _report(self) -> None:
        stats, rows = self.stats, len(self.table.rows)
        which = f"{'scored' if self.scoring else 'training'} rows of {self.table.name}"
        notices = [
            f"Dropped {len(places):,} of the {rows:,} {which}: {reason}. First: {'; '.join(places[:3])}."
            for reason, places in stats.dropped.items()
        ]
        if not stats.kept or len(stats.kept) < rows * (1 - self.recipe.data.max_dropped):
            raise UserError(" ".join([*notices, "That leaves too few."]))
        for notice in notices:
            logger.warning(notice)
        if not self.scoring:
            for what, count in stats.warned.items():
                logger.warning(f"In {count:,} of the {rows:,} {which}, {what}. First: {stats.first_warned[what]}.")
        if stats.truncated:
            window = self.task.window
            logger.warning(f"Cut {stats.truncated:,} of the {which} to {window} tokens. Raise objective.max_length.")
        share = stats.unknown / stats.tokens
        unknown = f"{share:.2%} of the tokens in the {which} are unknown to the tokenizer of {self.spec.name}"
        # A vocabulary that was built from the training text is as good as that text and the settings allow.
        if share > MOST_UNKNOWN and not (self.spec.scratch_folder or (self.scoring and self.spec.has_own_vocabulary)):
            raise UserError(
                f"{unknown}, and the limit is {MOST_UNKNOWN:.0%}. Choose a --model that can read the text: "
                "Qwen/Qwen2.5-0.5B reads any script, and so does the encoder FacebookAI/xlm-roberta-base."
            )
        if share >= 1e-4:
            logger.warning(f"{unknown}.")

    def fitted_objective(self) -> Objective:
        return objective_of(self.recipe).fit(self.stats.longest_label, round(self.stats.labels / (len(self) or 1)))

    @property
    def dropped(self) -> Counter[str]:
        return Counter({reason: len(places) for reason, places in self.stats.dropped.items()})

    def __len__(self) -> int:
        return len(self._encoded)

    def __iter__(self) -> Iterator[Example]:
        return (self[at] for at in range(len(self)))

    def shuffled(self) -> Iterator[Example]:
        """So that the first few stand for all, even of a sorted file."""
        return (self[at] for at in np.random.default_rng(0).permutation(len(self)).tolist())

    def _stored(self, index: int) -> Any:
        return pickle.loads(self._encoded.data["example"][index].as_py())

    def __getitem__(self, index: int) -> Example:
        example = self._stored(index)
        if self.stats.varies and self.epoch:
            row = self._mapped(self.table.rows[self._encoded[index]["row"]])
            again = self.task.encode(row, scoring=self.scoring).examples
            example = again[0] if len(again) == 1 else example
        # A scored example is known by its content, so that its masks do not depend on the rows around it.
        identity = zlib.crc32(repr(example.input_ids).encode()) if self.scoring else index
        example = self.draw(example, self._rng("example", identity))
        if self._reference is None:
            return example
        return replace(example, reference=tuple(self._reference[index].tolist()))

    def batch(self, numbers: Iterable[int], device: torch.device) -> Batch:
        return to_device(self.task.collate([self[at] for at in numbers]), device)

    def with_reference(self, values: ArrayLike) -> "Examples":
        """The same examples, each with its share of a loss's `reference` detail."""
        examples = copy.copy(self)
        examples._reference = np.reshape(values, (len(self), -1))
        return examples

    def under(self, recipe: Recipe, task: Task) -> "Examples":
        """The same examples, for a model with the same tokenizer and labels."""
        examples = copy.copy(self)
        examples.recipe, examples.task, examples.spec = recipe, task, task.spec
        return examples

    def spread(self, count: int) -> list[int]:
        """The numbers of that many examples, from all over."""
        return list(np.linspace(0, len(self) - 1, count).round().astype(int).tolist())

    def predicted_tokens(self, index: int) -> list[int]:
        labels = self[index].labels
        if not self.spec.is_encoder_decoder:  # Only a decoder that follows an encoder predicts its first token.
            labels = labels[1:]
        return [label for label in labels if label != UNSCORED]

    def row_numbers(self) -> list[int]:
        """The table row that each example came from."""
        return self._encoded.data["row"].to_pylist() if len(self) else []

    def documents(self) -> list[int]:
        """For each example, a number for the document, poem or keyword set that it came from."""
        numbers: dict[str, int] = {}
        groups = [numbers.setdefault(group, len(numbers)) for group in self.table.column("_group")]
        return [groups[row] for row in self.row_numbers()]

    def mapped_rows(self) -> Iterator[Row]:
        """The rows that gave examples, with the mapper's fields."""
        kept = set(self.stats.kept)
        return (self._mapped(row) for number, row in enumerate(self.table) if number in kept)
