"""Collects an evaluation's sums from its passes and ranks, in the dataset's order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hfrecipes.scoring.sums import Scorer, Sums


@dataclass(frozen=True)
class Measured:
    metrics: dict[str, float]
    sums: dict[str, Tensor]
    """Each example's sums, in the dataset's order."""
    details: dict[str, Tensor]


class Gathering:
    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self._sums: dict[str, list[Tensor]] = {}
        self._details: dict[str, list[Tensor]] = {}

    def add(self, passes: Sequence[list[int]], parts: Sequence[Sums]) -> None:
        """One batch: the rows of each of its passes, and what they came to."""
        order = torch.tensor([row for rows in passes for row in rows]).argsort()
        for name in parts[0].examples:
            values = torch.cat([part.examples[name] for part in parts])[order]
            self._sums.setdefault(name, []).append(self._from_all_ranks(values))
        for name in parts[0].details:
            rows = [row for part in parts for row in part.details[name].detach().cpu().double()]
            values = self._from_all_ranks(nn.utils.rnn.pad_sequence(rows, True, math.nan)[order])
            self._details.setdefault(name, []).append(values[~values.isnan()])

    def _from_all_ranks(self, values: Tensor) -> Tensor:
        """Less the rows that accelerate repeats to fill the last batch."""
        accelerator = self._accelerator
        if accelerator.num_processes == 1:
            return values
        values = accelerator.pad_across_processes(values.to(accelerator.device), dim=1, pad_index=math.nan)
        return accelerator.gather_for_metrics(values).cpu()

    def measured(self, scorer: Scorer) -> Measured:
        sums, details = (
            {name: torch.cat(parts) for name, parts in each.items()} for each in (self._sums, self._details)
        )
        totals = {name: float(values.sum()) for name, values in sums.items()}
        return Measured(scorer.metrics(totals, details) if sums else {}, sums, details)
