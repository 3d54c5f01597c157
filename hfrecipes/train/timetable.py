"""Decides when to evaluate, save and stop, and seeds each step, so that a resumed run is the same run."""

import logging
import random
import time
from typing import Any

import torch
from transformers import TrainerCallback

from hfrecipes import ranks

logger = logging.getLogger("hfrecipes")

SAVE_EVERY_SECONDS = 300


class StepSeeds(TrainerCallback):
    """Dropout depends on the seed, the step and the rank alone, and so not on what ran before a resume."""

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        _seed(args.seed, "epoch", int(state.epoch or 0))  # Length grouping shuffles with the global generator.

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        _seed(args.seed, state.global_step, args.process_index)


def _seed(*parts: object) -> None:
    torch.manual_seed(random.Random("/".join(map(str, parts))).getrandbits(63))


class Timetable(TrainerCallback):
    """Everything happens at a step's end, so that a checkpoint never falls between a step and its evaluation.

    The Trainer would do an epoch's evaluation afterwards, and also when a signal ends the epoch early.
    """

    def __init__(self, *, recovery: bool, for_curve: bool, patience: int | None) -> None:
        self.recovery, self.for_curve, self.patience = recovery, for_curve, patience

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.saved = time.monotonic()
        control.should_training_stop = state.global_step >= state.max_steps or self._out_of_patience(state)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        last = state.global_step >= state.max_steps
        epoch_ends = last or state.epoch % 1 == 0
        control.should_log |= epoch_ends if args.logging_strategy == "epoch" else last and args.logging_strategy != "no"
        control.should_evaluate |= epoch_ends and args.eval_strategy == "epoch" and args.eval_delay <= state.epoch
        control.should_save |= epoch_ends and args.save_strategy == "epoch"
        if self.for_curve and epoch_ends and not last and args.eval_delay <= state.epoch:
            # For the curve. The last point is the export's own score.
            control.should_evaluate |= state.epoch % -(-state.num_train_epochs // 5) == 0
        if self.recovery:
            control.should_save |= last or any(ranks.from_all(time.monotonic() - self.saved > SAVE_EVERY_SECONDS))

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, float], **kwargs: Any) -> None:
        """A new best is saved whatever the interval, and so is any step at which patience may run out."""
        if args.load_best_model_at_end and state.global_step:
            value, best = metrics[f"eval_{args.metric_for_best_model}"], state.best_metric
            is_best = best is None or (value > best if args.greater_is_better else value < best)
            control.should_save |= is_best or bool(self.patience)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_log = control.should_evaluate = control.should_save = False

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.saved = time.monotonic()
        if state.global_step < state.max_steps and self._out_of_patience(state):
            logger.info(f"Stopping early at step {state.global_step:,}. The best was {state.best_global_step:,}.")
            control.should_training_stop = True

    def _out_of_patience(self, state: Any) -> bool:
        if not self.patience or not state.best_global_step:
            return False
        since = [each for each in state.log_history if "eval_loss" in each and each["step"] > state.best_global_step]
        return len(since) >= self.patience
