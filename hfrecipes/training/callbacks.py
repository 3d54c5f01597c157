"""What a run adds to the Trainer: a progress bar, a log file, and the epoch for its examples."""

import sys
from typing import Any

from tqdm.auto import tqdm
from transformers import TrainerCallback

from hfrecipes.runfolder import RunFolder
from hfrecipes.training.examples import Examples
from hfrecipes.training.ranks import is_main

_TIMINGS = ("_runtime", "_per_second", "_time")
_BAR = "{desc:<22}{percentage:3.0f}%|{bar:24}| {n_fmt}/{total_fmt}, {remaining} left{postfix}"


def progress_bar(label: str, total: int | None, *, hidden: bool = False, done: int = 0) -> tqdm:
    """A bar on standard error. In a log file it is redrawn only twice a minute."""
    watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    interval = 0.2 if watched else 30
    shape = _BAR if total else "{desc:<22}{n_fmt} rows in {elapsed}"
    timing = {"mininterval": interval, "maxinterval": max(10, interval), "smoothing": 0.05}
    return tqdm(
        desc=label,
        total=total,
        initial=done,
        disable=hidden or not is_main(),
        leave=not watched,
        bar_format=shape,
        **timing,
    )


class Progress(TrainerCallback):
    """One bar for training, or for scoring outside training."""

    def __init__(self, label: str, hidden: bool) -> None:
        self.label, self.hidden = label, hidden
        self.bar: tqdm | None = None
        self.training = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.training = True
        self.bar = progress_bar(self.label, state.max_steps, hidden=self.hidden, done=state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.bar is not None:
            self.bar.update()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if self.bar is not None and "loss" in logs:
            self.bar.set_postfix_str(f"loss {logs['loss']:.3f}", refresh=False)

    def on_prediction_step(self, args: Any, state: Any, control: Any, eval_dataloader: Any, **kwargs: Any) -> None:
        if not self.training:
            if self.bar is None:
                self.bar = progress_bar(self.label, len(eval_dataloader), hidden=self.hidden)
            self.bar.update()

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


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


class EpochSetter(TrainerCallback):
    """Tells the examples which epoch to draw for, which the data loader does not do after a resume."""

    def __init__(self, examples: Examples) -> None:
        self.examples = examples

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.examples.epoch = int(state.epoch or 0)
