"""Serves a stream's examples without end, shuffled a block at a time, and knows its place in them."""

import itertools
import logging
import random
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace

import torch

from hfrecipes.data.spec import Row
from hfrecipes.data.stream import RowStream
from hfrecipes.errors import UserError
from hfrecipes.runs.writing import Json
from hfrecipes.tasks.dataset import Examples
from hfrecipes.tasks.encoding import Example

logger = logging.getLogger("hfrecipes")


@dataclass(frozen=True)
class Mark:
    """The start of a block."""

    examples: int = 0
    """How many came before it."""
    lap: int = 0
    block: int = 0
    counts: dict[str, int] = field(default_factory=dict)
    """What encoding did to the rows before it, on the first lap."""


class StreamedExamples(torch.utils.data.IterableDataset[Example]):
    """Every rank iterates over the same examples, of which accelerate hands each its share."""

    def __init__(self, stream: RowStream, head: Examples, held_out: set[str]) -> None:
        self.stream, self.head, self.held_out = stream, head, held_out
        self._marks, self._skip = deque([Mark()], maxlen=64), 0
        self._counts: Counter[str] = Counter()
        self._read, self._unread = 0, Counter[str]()

    def place(self, examples: int) -> Json:
        """Where the stream is once this many examples have been trained on. The loader may have read further."""
        mark = next(mark for mark in reversed(self._marks) if mark.examples <= examples)
        return {"mark": asdict(mark), "offset": examples - mark.examples, "read": self._read, "unread": self._unread}

    def go_to(self, place: Json) -> None:
        self._marks, self._skip = deque([Mark(**place["mark"])], maxlen=64), place["offset"]
        self._read, self._unread = place["read"], Counter(place["unread"])
        self._counts = Counter(self._marks[0].counts)

    def data_counts(self) -> Json:
        """Of the blocks that training has reached."""
        dropped = self._unread + Counter({key[1:]: count for key, count in self._counts.items() if key[0] == "-"})
        rows = {"rows": self._read, "train_rows": self._counts["kept"], "truncated": self._counts["truncated"]}
        return rows | {"dropped": dict(dropped)} if self._counts else {}

    def __iter__(self) -> Iterator[Example]:
        start, skip, encoder = self._marks[-1], self._skip, self.head.task
        served = start.examples
        for lap in itertools.count(start.lap):
            before, first = served, start.block if lap == start.lap else 0
            # Blocks before the first are parsed to find it, and are neither mapped nor tokenized.
            for number, block in itertools.islice(
                enumerate(self.stream.blocks(f"{self.head.seed}/{lap}")), first, None
            ):
                self._marks.append(replace(start, examples=served, lap=lap, block=number, counts=dict(self._counts)))
                rng = random.Random(f"{self.head.seed}/{lap}/{number}")
                examples = self._encoded(block.rows, rng, self._counts if lap == 0 else Counter())
                if lap == 0:
                    self._read, self._unread = block.read, block.dropped
                rng.shuffle(examples)
                draw = encoder.sampler(examples) if len(examples) > 1 else self.head.draw
                for at in range(skip, len(examples)):
                    yield draw(examples[at], random.Random(f"{self.head.seed}/{served + at}"))
                served, skip = served + len(examples), max(0, skip - len(examples))
                del examples, draw, block
            if served == before and not first:
                raise UserError(f"{self.head.table.name} has no rows to train on besides those held out.")

    def _encoded(self, rows: list[Row], rng: random.Random, counts: Counter[str]) -> list[Example]:
        examples = []
        for row in (row for row in rows if row["_group"] not in self.held_out):
            result = self.head.task.encode(self.head.map_row(row, rng), scoring=False)
            examples += result.examples
            if not result.examples and not counts[f"-{result.dropped}"]:
                logger.warning(f"Dropping rows such as {row['_place']}: {result.dropped}.")
            counts["kept" if result.examples else f"-{result.dropped}"] += 1
            counts["truncated"] += result.truncated
        return examples
