"""What a run adds to the Trainer: progress, the log, seeds, when to evaluate, and checkpoints that resume exactly."""

import logging
import random
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import TrainerCallback

from hfrecipes import ranks
from hfrecipes.ranks import is_main, world_size
from hfrecipes.runs.folder import RunFolder
from hfrecipes.tasks.dataset import Examples
from hfrecipes.terminal import progress_bar

_TIMINGS = ("_runtime", "_per_second", "_time")

logger = logging.getLogger("hfrecipes")

SAVE_EVERY_SECONDS = 300


class ProgressBar(TrainerCallback):
    def __init__(self, hidden: bool) -> None:
        self.hidden = hidden
        self.bar = progress_bar("", None, hidden=True)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar = progress_bar("Training", state.max_steps, hidden=self.hidden, done=state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar.total = state.max_steps
        self.bar.update()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if "loss" in logs:
            self.bar.set_postfix_str(f"loss {logs['loss']:.3f}", refresh=False)


class LogFile(TrainerCallback):
    def __init__(self, folder: RunFolder, epoch_size: int | None, batch: int) -> None:
        self.folder, self.epoch_size, self.batch = folder, epoch_size, batch

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if "train_runtime" not in logs and is_main():
            examples = (
                round((state.epoch or 0) * self.epoch_size) if self.epoch_size else state.global_step * self.batch
            )
            timeless = {name: value for name, value in logs.items() if not name.endswith(_TIMINGS)}
            if not self.epoch_size:  # The Trainer's count means nothing in a stream.
                timeless.pop("epoch", None)
            self.folder.append_log({"step": state.global_step, "examples": examples, **timeless})


class StepSeeds(TrainerCallback):
    """All that is random depends on the seed, the step and the rank alone, and so not on what ran before a resume."""

    def __init__(self, examples: Examples) -> None:
        self.examples = examples

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.examples.epoch = int(state.epoch or 0)  # The data loader does not tell them after a resume.
        _seed(args.seed, "epoch", self.examples.epoch)  # Length grouping shuffles with the global generator.

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        _seed(args.seed, state.global_step, args.process_index)


def _seed(*parts: object) -> None:
    torch.manual_seed(random.Random("/".join(map(str, parts))).getrandbits(63))


class EvalSaveCallback(TrainerCallback):
    """Everything happens at a step's end, so that a checkpoint never falls between a step and its evaluation.

    The Trainer would do an epoch's evaluation afterwards, and also when a signal ends the epoch early.
    """

    def __init__(self, *, recovery: bool, saves_last: bool, for_curve: bool, patience: int | None) -> None:
        self.recovery, self.saves_last, self.for_curve, self.patience = recovery, saves_last, for_curve, patience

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
            is_due = any(ranks.from_all(time.monotonic() - self.saved > SAVE_EVERY_SECONDS))
            control.should_save |= self.saves_last if last else is_due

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


class Interruption(TrainerCallback):
    """A signal lets the step end and be saved. A second one leaves at once."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.agreed: int | None = None
        self.when = 0.0

    @contextmanager
    def listening(self) -> Iterator[None]:
        in_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
        previous: dict[int, Callable[..., Any] | int | None] = {
            each: signal.signal(each, self._note) for each in numbers
        }
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self.received:
            self._leave(self.received)

    def _note(self, number: int, frame: Any) -> None:
        # A launcher passes on the Ctrl-C that its workers have already had from the terminal.
        if self.received and time.monotonic() - self.when > (2 if world_size() > 1 else 0):
            self._leave(number)
        self.received, self.when = number, time.monotonic()
        logger.warning("Finishing the step and saving it. Press Ctrl-C again to leave at once.")

    def _leave(self, number: int) -> None:
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.agreed = next(filter(None, ranks.from_all(self.received)), None)
        control.should_save |= bool(self.agreed)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.agreed:
            self._leave(self.agreed)
