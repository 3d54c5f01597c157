"""The rows that a run trains on, and those that judge it."""

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from hfrecipes.data.overlap import leaked_rows
from hfrecipes.data.spec import Row
from hfrecipes.tasks.dataset import Examples

ScoredOn = Literal["held_out", "eval_data", "test_data"]


@dataclass(frozen=True)
class Splits:
    train: Examples
    validation: Examples
    """Evaluated during training, and picks the best checkpoint."""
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

    @cached_property
    def leaked(self) -> NDArray[np.bool_]:
        """Which rows of the scored table are also training rows."""
        return leaked_rows(self.train.table, self.scored.table, self.train.recipe.data)
