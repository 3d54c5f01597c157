"""The part of a task that turns mapped rows into outputs."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Literal

from torch import Tensor

from hfrecipes.data.records import TrainedColumns
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.generate.engine import Engine, batched, by_budget, split_end, with_budget
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.metrics.classification import Calibration

Span = tuple[int, int]


@dataclass(frozen=True)
class Prediction:
    output: str
    status: Literal["ok", "cut_off", "refused", "unsure"] = "ok"
    note: str = ""
    """Why it was refused, or what to check in it."""
    marks: Sequence[Span] = field(default=(), compare=False, repr=False)
    """The stretches of the output that a report highlights, such as its keywords."""
    confidence: float | None = None
    """The chance that the answer is right, all of it."""
    fields: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The output's parts, where a table of results has a column for each."""
    value: object = field(default=None, compare=False, repr=False)
    """What the metrics read, where the output only describes it."""
    free: "Prediction | None" = field(default=None, compare=False, repr=False)
    """What free decoding gave, where that was tried first."""

    def flagged(self, doubt: str) -> "Prediction":
        """With a reason to check it, if there is one."""
        if not doubt:
            return self
        status = "unsure" if self.status == "ok" else self.status
        return replace(self, status=status, note="; ".join(filter(None, [self.note, doubt])))


@dataclass(frozen=True)
class Usage:
    """How to use an export, for its card."""

    pipeline_tag: str
    code: str
    """Python that needs only `library`, with the model's name in the variable `name`."""
    notes: Mapping[str, str] = field(default_factory=dict)
    """Further code, each piece under the sentence that introduces it."""
    library: str = "transformers"


class Predictor:
    """Only `predict` has to be written."""

    writes_text: ClassVar[bool] = False
    """Whether its outputs are new text, which could be copied from the training text."""
    must_stop: ClassVar[bool] = False
    """Whether an output that reaches the limit of tokens has failed."""
    reads_windows: ClassVar[bool] = False
    """Whether it reads a long input a window at a time, so that its memory does not follow the input's length."""
    gives_vectors: ClassVar[bool] = False
    """Whether each output is a list of numbers, as JSON."""
    takes_turns: ClassVar[bool] = False
    """Whether its first input column may hold a whole conversation."""
    shown_as: ClassVar[Literal["text", "filled", "label", "labels", "spans", "passages"]] = "text"
    """How the demo shows an output that has no `output_fields`."""

    def predict(self, engine: Engine, rows: Sequence[Row], options: GenerationOptions) -> Iterable[list[Prediction]]:
        """`options.samples` predictions for each mapped row of one batch."""
        raise NotImplementedError

    def of_logits(self, logits: Tensor, entries: Mapping[str, Any], options: GenerationOptions) -> list[Prediction]:
        """A classifier's answers for one text. `entries` are those of its config that held-out rows fitted."""
        raise NotImplementedError

    @property
    def gives_confidence(self) -> bool:
        return False

    @property
    def output_fields(self) -> Sequence[str]:
        """The names that a prediction's `fields` may have."""
        return ()

    @property
    def trained_columns(self) -> TrainedColumns:
        return TrainedColumns()

    @property
    def takes_restrictions(self) -> bool:
        return False

    def turns(self, row: Row) -> list[dict[str, str]]:
        """The conversation that a mapped row asks it to answer, if it takes turns."""
        return []

    def sample_input(self, row: Row) -> Row:
        """A held-out row as something to try the model on."""
        return row

    def implied_inputs(self, options: GenerationOptions) -> list[Row]:
        """The rows to generate for when no input is given. There are none if it needs one."""
        return []

    @property
    def verse_options(self) -> Mapping[str, str]:
        """Those of `form`, `template` and `start` that the demo offers, each with a hint."""
        return {}

    def option_fields(self, options: GenerationOptions) -> Row:
        """The fields that `--form`, `--template` and `--start` add to every input, ahead of the mapper."""
        for name in ("form", "template", "start"):
            if getattr(options, name):
                raise UserError(f"--{name} is for verse, and does not apply to this recipe.")
        return {}

    def usage(self, made_up_row: Callable[[Row], Row]) -> Usage | None:
        """`made_up_row` gives a mapped input, with any fields that it is handed."""
        return None

    def export_files(self) -> Mapping[str, str]:
        """Text files by name, for an export whose outputs need decoding."""
        return {}


def least_confidence(options: GenerationOptions, calibration: Calibration | None, name: str) -> float:
    """Below it, an answer of the model `name` is unsure."""
    if options.precision is None:
        return options.min_confidence or 0.0
    if calibration is None:
        raise UserError(
            f"--precision needs a model that `hfrecipes run` calibrated on labelled rows, and {name} is none. "
            "Use --min-confidence."
        )
    if math.isinf(least := calibration.least_confidence(options.precision)):
        raise UserError(
            f"{name} has too few labelled rows, or too many mistakes, to know which answers reach --precision "
            f"{options.precision:g}. Label more, or ask for at most {calibration.precisions[-1][1]:g}."
        )
    return least


def refused(reason: str, options: GenerationOptions) -> list[Prediction]:
    return [Prediction("", "refused", reason)] * options.samples


def continue_prompts(
    engine: Engine,
    prompts: Mapping[int, list[int]],
    options: GenerationOptions,
    read: Callable[[int, list[int]], Prediction],
    is_withheld: Callable[[list[int]], bool] = lambda ids: False,
) -> dict[int, list[Prediction]]:
    """A causal model's free continuations of each prompt, by its row's number. `read` takes that and the new tokens.

    A row's streamer hears its continuation as it grows, but for as long as that `is_withheld`.
    """
    config, streamers = options.resolve(engine.generation_config), options.streamers
    budgets = {at: engine.room_for_output(ids, config.max_new_tokens) for at, ids in prompts.items()}
    results: dict[int, list[Prediction]] = {}

    def is_enough(at: int, ids: list[int]) -> bool:
        return streamers[at].hear(lambda: "" if is_withheld(ids) else read(at, ids).output)

    for budget, group in by_budget(budgets).items():
        if not budget:
            results |= {at: refused(engine.too_long(prompts[at]), options) for at in group}
            continue
        stops = [partial(is_enough, at) for at in group] if streamers and options.samples == 1 else []
        generated = engine.generate([prompts[at] for at in group], with_budget(config, budget), stops)
        for at, samples in zip(group, batched(generated, options.samples), strict=True):
            if streamers:
                streamers[at].tokens = len(prompts[at]), len(samples[-1])
            texts = [split_end(ids, config) for ids in samples]
            results[at] = [replace(read(at, ids), status="ok" if ended else "cut_off") for ids, ended in texts]
    return results
