"""Says when a run will end, and fits its schedule into a budget of minutes."""

import logging
import math
from collections import deque
from datetime import datetime, timedelta
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback

from hfrecipes import ranks
from hfrecipes.clock import run_clock
from hfrecipes.data.records import counted
from hfrecipes.modeling.hardware import takes_gpu_path

logger = logging.getLogger("hfrecipes")

FEWEST_STEPS = 5
_TIMED_STEPS = 50
_SECONDS_TO_TELL = 3.0
_BYTES_A_SECOND = 5e8
_CLOSING_SECONDS = 3.0
"""For loading the export, the verdict and the pages."""


def saving_seconds(size: float) -> float:
    return size / _BYTES_A_SECOND


def keeps_moments(schedule: str) -> bool:
    """Whether the last checkpoint has Adam's, as it does where the rate does not end at 0."""
    return schedule not in ("linear", "cosine")


def finishing_seconds(model: nn.Module, schedule: str) -> float:
    """All that follows the last step but scoring, from the last checkpoint and the export to the pages."""
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    numbers = 2 * sum(weight.numel() for weight in model.parameters()) + 2 * trained * keeps_moments(schedule)
    return saving_seconds(4 * numbers) + _CLOSING_SECONDS


class Pace(TrainerCallback):
    """Where the steps would not fit, the schedule is played faster, so that it still reaches its end.

    The last step is `state.max_steps`, which a checkpoint keeps. A resumed run goes on to it, whatever the clock says.
    """

    def __init__(self, minutes: float | None, resumed_last: int | None, later_training: float) -> None:
        """`later_training` is that of the stages to come, as a multiple of this one's."""
        self.minutes, self.resumed_last, self.later_training = minutes, resumed_last, later_training
        self.clock, self.step_ends = run_clock(), deque[float](maxlen=_TIMED_STEPS)

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        self.scheduled, self.began = state.max_steps, self.clock.spent
        # A GPU's first two load or compile its kernels. At their pace, the schedule would rush through its warm-up.
        self.untimed = 2 if takes_gpu_path(args.device) and not self.resumed_last else 0
        if self.minutes and self.resumed_last:
            state.max_steps = min(state.max_steps, self.resumed_last)
        self.afterwards = self.clock.judging + finishing_seconds(model, args.lr_scheduler_type)

    def on_step_end(self, args: Any, state: Any, control: Any, lr_scheduler: Any, **kwargs: Any) -> None:
        if self.untimed:
            self.untimed, self.began = self.untimed - 1, self.clock.spent
            return
        self.step_ends.append(now := self.clock.spent)
        # The first step is slow, and counts only until there is a second.
        a_step = (now - self.step_ends[0]) / (len(self.step_ends) - 1) if len(self.step_ends) > 1 else now - self.began
        step = state.global_step
        if self.minutes and not self.resumed_last and step < state.max_steps:
            fitting = ranks.from_all(math.floor((60 * self.minutes - now - self.afterwards) / max(a_step, 1e-6)))[0]
            state.max_steps = min(self.scheduled, max(FEWEST_STEPS, step + max(1, fitting)))
        if self.minutes and isinstance(lr_scheduler, LambdaLR):
            before = lr_scheduler.last_epoch - 1
            lr_scheduler.last_epoch = before + (self.scheduled - before) / (state.max_steps - step + 1) - 1
            lr_scheduler.step()
        is_told = self.clock.expected is not None
        if is_told or (len(self.step_ends) > 2 and now - self.began > _SECONDS_TO_TELL):
            left = a_step * (state.max_steps * (1 + self.later_training) - step) + self.afterwards
            self.clock.expected = now + left
            if not is_told:
                span = counted(round(left / 60), "minute") if left > 90 else counted(round(left), "second")
                logger.info(f"It will end in about {span}, at {datetime.now() + timedelta(seconds=left):%H:%M}.")

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.max_steps < self.scheduled:
            logger.info(f"To fit the minutes, the schedule took {state.max_steps:,} steps, and not {self.scheduled:,}.")
