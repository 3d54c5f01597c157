"""The rows that a run trains on, and those that judge it."""

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from hfrecipes.data.spec import Row
from hfrecipes.tasks.dataset import Examples

ScoredOn = Literal["held_out", "eval_data", "test_data"]


@dataclass(frozen=True)
class Splits:
    train: Examples
    validation: Examples
    """Evaluated during training. It picks the best checkpoint only where it is not `scored` as well."""
    scored: Examples
    """Compares the tuned model with its base."""
    scored_on: ScoredOn
    mixed: int = 0
    """How many of the training table's last rows come from `data.mix`."""

    @property
    def own_count(self) -> int:
        return bisect.bisect_left(self.train.stats.kept, len(self.train.table.rows) - self.mixed)

    def own_rows(self) -> Iterator[Row]:
        """The mapped training rows, less those that were mixed in."""
        return itertools.islice(self.train.mapped_rows(), self.own_count)
