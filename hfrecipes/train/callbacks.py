"""What a run adds to the Trainer: a progress bar, a log file, and the epoch for its examples."""

from typing import Any

from transformers import TrainerCallback

from hfrecipes.progress import progress_bar
from hfrecipes.ranks import is_main
from hfrecipes.runs.folder import RunFolder
from hfrecipes.tasks.dataset import Examples

_TIMINGS = ("_runtime", "_per_second", "_time")


class ProgressBar(TrainerCallback):
    def __init__(self, hidden: bool) -> None:
        self.hidden = hidden
        self.bar = progress_bar("", None, hidden=True)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar = progress_bar("Training", state.max_steps, hidden=self.hidden, done=state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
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


class EpochSetter(TrainerCallback):
    """Tells the examples which epoch to draw for, which the data loader does not do after a resume."""

    def __init__(self, examples: Examples) -> None:
        self.examples = examples

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.examples.epoch = int(state.epoch or 0)
