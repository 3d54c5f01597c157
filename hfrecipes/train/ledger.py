"""What training steps add up between two lines of the log. It stays on the device until it is asked for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass
class Ledger:
    reduce: Callable[[Tensor], Tensor]
    """Sums a tensor over the processes."""
    sums: dict[str, Any] = field(default_factory=dict)
    """This process's metrics. They are replaced and never changed, so that a step can be taken back."""
    losses: list[tuple[int, Tensor]] = field(default_factory=list)
    """Those that have not been checked, each with its step."""

    def add(self, examples: Mapping[str, Tensor]) -> None:
        self.sums = self.sums | {name: self.sums.get(name, 0.0) + values.sum() for name, values in examples.items()}

    def own_sums(self) -> dict[str, float]:
        return {name: float(value) for name, value in self.sums.items()}

    def take_totals(self, device: torch.device) -> dict[str, float]:
        """Of all processes."""
        own, self.sums = self.own_sums(), {}
        return dict(zip(own, self.reduce(torch.tensor(list(own.values()), device=device)).tolist(), strict=True))

    def first_diverged(self) -> int | None:
        """The step of the first unchecked loss that is not finite, in any process."""
        checked, self.losses = self.losses, []
        finite = self.reduce(torch.stack([loss for _, loss in checked])).isfinite().tolist() if checked else []
        return next((step for (step, _), is_finite in zip(checked, finite, strict=True) if not is_finite), None)
