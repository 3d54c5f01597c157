"""Maps and encodes rows into examples, and serves them with their own randomness."""

import logging
import random
import tempfile
import uuid
import zlib
from array import array
from collections import Counter
from collections.abc import Iterator, MutableSequence, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hfrecipes.data.spec import Row
from hfrecipes.data.table import Table
from hfrecipes.errors import UserError
from hfrecipes.models.spec import ModelSpec
from hfrecipes.objectives.base import Encoded, Example, Flaw
from hfrecipes.recipe.spec import Recipe
from hfrecipes.scoring.sums import UNSCORED, Batch

logger = logging.getLogger("hfrecipes")

MOST_UNKNOWN = 0.05
"""The share of unknown tokens above which a model is refused."""
_BYTES_A_BATCH = 500_000  # As Python lists, a text's tokens take some twenty times its size.


def without_gaps(row: Row) -> Row:
    """A mapper finds no key for an empty cell, as for a column that the file lacks."""
    return {name: value for name, value in row.items() if value is not None}


def _size(table: Table) -> int:
    """Its bytes, judged by a few rows."""
    few = table.rows.with_format("arrow")[:: max(1, len(table.rows) // 8)]
    return max(1, int(few.nbytes) * len(table.rows) // len(few))


def preview_rows(table: Table, recipe: Recipe, seed: int) -> Iterator[Row]:
    """The mapped rows, for what must be known before they can be encoded: a vocabulary, or the labels."""
    for row in map(without_gaps, table.rows):
        yield recipe.map(recipe.objective.complete(row, random.Random(f"{seed}/0/row/{row['_group']}")) or row)


@dataclass
class Tally:
    """What encoding did to the rows."""

    kept: MutableSequence[int] = field(default_factory=lambda: array("q"))
    lengths: MutableSequence[int] = field(default_factory=lambda: array("i"))
    """Each example's tokens."""
    dropped: dict[str, list[str]] = field(default_factory=dict)
    """The places of the rows dropped for each reason."""
    flawed: Counter[str] = field(default_factory=Counter)
    first_flawed: dict[str, str] = field(default_factory=dict)
    """For each kind of flaw, the place of the first row with it and what it looks like there."""
    truncated: int = 0
    tokens: int = 0
    labels: int = 0
    unknown: int = 0
    longest: int = 0
    longest_label: int = 0
    varies: bool = False
    """Whether rows get a column drawn afresh each epoch."""


class Examples(torch.utils.data.Dataset[Example]):
    """A table's rows as the model sees them, in an Arrow file that lasts as long as this object."""

    def __init__(self, table: Table, recipe: Recipe, spec: ModelSpec, *, seed: int, scoring: bool) -> None:
        self.table, self.recipe, self.spec, self.seed, self.scoring = table, recipe, spec, seed, scoring
        self.epoch = 0
        self.tally = Tally()
        self._folder = tempfile.TemporaryDirectory(prefix="hfrecipes-", ignore_cleanup_errors=True)
        # A fresh fingerprint and file: `datasets` would reuse a cache after a function that the mapper calls changed.
        self._encoded = table.rows.map(
            self._encode_batch,
            batched=True,
            batch_size=max(1, min(256, _BYTES_A_BATCH * len(table.rows) // _size(table))),
            with_indices=True,
            remove_columns=table.rows.column_names,
            new_fingerprint=uuid.uuid4().hex,
            cache_file_name=str(Path(self._folder.name) / "examples.arrow"),
        )
        self._report()
        self.draw = recipe.objective.drawer(self._encoded, spec)

    def _encode_batch(self, columns: dict[str, list[Any]], indices: list[int]) -> dict[str, list[Any]]:
        encoded: dict[str, list[Any]] = {}
        for at, index in enumerate(indices):
            row = {name: values[at] for name, values in columns.items()}
            result = self.recipe.objective.encode(self._mapped(row), self.spec, scoring=self.scoring)
            self._count(index, row, result)
            for example in result.examples:
                for name, value in {**example, "_row": index}.items():
                    encoded.setdefault(name, []).append(value)
        return encoded

    def _mapped(self, row: Row) -> Row:
        row = without_gaps(row)
        drawn = self.recipe.objective.complete(row, self._rng("row", row["_group"]))
        self.tally.varies |= drawn is not None
        return self.recipe.map(drawn or row)

    def _rng(self, purpose: str, identity: object) -> random.Random:
        return random.Random(f"{self.seed}/{self.epoch}/{purpose}/{identity}")

    def _count(self, index: int, row: Row, result: Encoded) -> None:
        tally = self.tally
        if not result.examples:
            tally.dropped.setdefault(result.dropped or "nothing to score", []).append(row["_place"])
            return
        tally.kept.append(index)
        tally.truncated += result.truncated
        for flaw in filter(None, (result.flaw, self._spelled_special(row))):
            tally.flawed[flaw.what] += 1
            tally.first_flawed.setdefault(flaw.what, f"{row['_place']}: {flaw.instance}".removesuffix(": "))
        unknown_id = self.spec.tokenizer.unk_token_id
        for example in result.examples:
            labels = example.get("labels")
            labels = [label for label in labels if label != UNSCORED] if isinstance(labels, list) else []
            ids = example["input_ids"] + (labels if self.spec.is_encoder_decoder else [])
            tally.tokens += len(ids)
            tally.labels += len(labels)
            tally.lengths.append(len(ids))
            if unknown_id not in (self.spec.tokenizer.eos_token_id, self.spec.tokenizer.bos_token_id):
                tally.unknown += ids.count(unknown_id)
            tally.longest, tally.longest_label = max(tally.longest, len(ids)), max(tally.longest_label, len(labels))

    def _spelled_special(self, row: Row) -> Flaw | None:
        texts = (value for name, value in row.items() if isinstance(value, str) and not name.startswith("_"))
        if found := next(filter(None, map(self.spec.special_token.search, texts)), None):
            return Flaw("a special token is spelled out, and stays text unless model.new_tokens names it", found[0])
        return None

    def _report(self) -> None:
        tally, rows = self.tally, len(self.table.rows)
        which = f"{'scored' if self.scoring else 'training'} rows of {self.table.name}"
        notices = [
            f"Dropped {len(places):,} of the {rows:,} {which}: {reason}. First: {'; '.join(places[:3])}."
            for reason, places in tally.dropped.items()
        ]
        if not tally.kept or len(tally.kept) < rows * (1 - self.recipe.data.max_dropped):
            raise UserError(" ".join([*notices, "That leaves too few."]))
        for notice in notices:
            logger.warning(notice)
        if not self.scoring:
            for what, count in tally.flawed.items():
                logger.warning(f"In {count:,} of the {rows:,} {which}, {what}. First: {tally.first_flawed[what]}.")
        if tally.truncated:
            window = self.recipe.objective.window(self.spec)
            logger.warning(f"Cut {tally.truncated:,} of the {which} to {window} tokens. Raise objective.max_length.")
        share = tally.unknown / tally.tokens
        unknown = f"{share:.2%} of the tokens in the {which} are unknown to the tokenizer of {self.spec.name}"
        # A vocabulary that was built from the training text is as good as that text and the settings allow.
        if share > MOST_UNKNOWN and not (self.spec.scratch_folder or (self.scoring and self.spec.has_own_vocabulary)):
            raise UserError(
                f"{unknown}, and the limit is {MOST_UNKNOWN:.0%}. Choose a --model that can read the text: "
                "Qwen/Qwen2.5-0.5B reads any script, and so does the encoder FacebookAI/xlm-roberta-base."
            )
        if share >= 1e-4:
            logger.warning(f"{unknown}.")

    @property
    def dropped(self) -> Counter[str]:
        return Counter({reason: len(places) for reason, places in self.tally.dropped.items()})

    def __len__(self) -> int:
        return len(self._encoded)

    def __getitem__(self, index: int) -> Example:
        example, objective = self._encoded[index], self.recipe.objective
        row = example.pop("_row")
        if self.tally.varies and self.epoch:
            again = objective.encode(self._mapped(self.table.rows[row]), self.spec, scoring=self.scoring).examples
            example = again[0] if len(again) == 1 else example
        # A scored example is known by its content, so that its masks do not depend on the rows around it.
        identity = zlib.crc32(repr(example["input_ids"]).encode()) if self.scoring else index
        return self.draw(example, self._rng("example", identity))

    def collate(self, examples: Sequence[Example]) -> Batch:
        return self.recipe.objective.collate(examples, self.spec)

    def row_numbers(self) -> list[int]:
        """The table row that each example came from."""
        return list(self._encoded["_row"])

    def documents(self) -> list[int]:
        """For each example, a number for the document, poem or keyword set that it came from."""
        numbers: dict[str, int] = {}
        groups = [numbers.setdefault(group, len(numbers)) for group in self.table.rows["_group"]]
        return [groups[row] for row in self.row_numbers()]

    def mapped_rows(self) -> Iterator[Row]:
        """The rows that gave examples, with the mapper's fields."""
        return (self._mapped(row) for row in self.table.rows.select(np.array(self.tally.kept)))
