"""The part of a task that turns mapped rows into outputs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Literal

from hfrecipes.data.records import TrainedColumns
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.generate.engine import Engine, by_budget, split_end, with_budget
from hfrecipes.generate.options import GenerationOptions

Span = tuple[int, int]


@dataclass
class Streamer:
    """It goes with an input, as the row's `_listener`. A predictor that cannot write piece by piece ignores it."""

    on_text: Callable[[str], None] | None = None
    stops: Sequence[str] = ()
    has_left: bool = False
    tokens: tuple[int, int] | None = None
    """In the prompt and in the output, where the predictor has told them."""
    _sent: str = ""

    def hear(self, read: Callable[[], str]) -> bool:
        """`read` gives the output so far. Returns whether that is enough."""
        if self.has_left or not (self.on_text or self.stops):
            return self.has_left
        text, stopped = self._until_stop(read())
        text = text.rstrip("\ufffd")  # The first bytes of a character.
        begun = (size for stop in self.stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
        self._send(text[: len(text) - max(begun, default=0)])
        return stopped

    def finish(self, output: str) -> tuple[str, bool]:
        """Passes on the rest. Returns the output up to any stop text, and whether it had one."""
        text, stopped = self._until_stop(output)
        self._send(text)
        return text, stopped

    def _until_stop(self, text: str) -> tuple[str, bool]:
        end = min((at for stop in self.stops if (at := text.find(stop)) >= 0), default=None)
        return text[:end], end is not None

    def _send(self, text: str) -> None:
        if self.on_text and len(text) > len(self._sent) and text.startswith(self._sent):
            self.on_text(text[len(self._sent) :])
            self._sent = text


@dataclass(frozen=True)
class Prediction:
    output: str
    status: Literal["ok", "cut_off", "refused", "unsure"] = "ok"
    note: str = ""
    """Why it was refused, or what to check in it."""
    marks: Sequence[Span] = field(default=(), compare=False, repr=False)
    """The stretches of the output that a report highlights, such as its keywords."""
    confidence: float | None = None
    """The chance that a classifier's answer is right."""
    fields: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The output's parts, where a table of results has a column for each."""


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
    is_general: ClassVar[bool] = False
    """Whether people also ask it things that its training rows do not cover, so that forgetting is a fault."""
    reads_windows: ClassVar[bool] = False
    """Whether it reads a long input a window at a time, so that its memory does not follow the input's length."""
    gives_vectors: ClassVar[bool] = False
    """Whether each output is a list of numbers, as JSON."""
    takes_turns: ClassVar[bool] = False
    """Whether its first input column may hold a whole conversation."""

    def predict(self, engine: Engine, rows: Sequence[Row], options: GenerationOptions) -> Iterable[list[Prediction]]:
        """`options.samples` predictions for each mapped row of one batch."""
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


def refused(reason: str, options: GenerationOptions) -> list[Prediction]:
    return [Prediction("", "refused", reason)] * options.samples


def continue_prompts(
    engine: Engine,
    prompts: Sequence[list[int]],
    options: GenerationOptions,
    read: Callable[[list[int], list[int]], Prediction],
    rows: Sequence[Row] = (),
    is_withheld: Callable[[list[int]], bool] = lambda ids: False,
) -> list[list[Prediction]]:
    """A causal model's free continuations of each prompt. `read` takes the tokens of a prompt and of a continuation.

    The listeners of the prompts' `rows` hear each as it grows, but for as long as it `is_withheld`.
    """
    config = options.resolve(engine.generation_config)
    budgets = {at: engine.room_for_output(ids, config.max_new_tokens) for at, ids in enumerate(prompts)}
    results: list[list[Prediction]] = [[] for _ in prompts]
    listeners: dict[int, Streamer] = {at: row["_listener"] for at, row in enumerate(rows) if "_listener" in row}

    def watch(at: int, ids: list[int]) -> bool:
        return listeners[at].hear(lambda: "" if is_withheld(ids) else read(prompts[at], ids).output)

    for budget, group in by_budget(budgets).items():
        if not budget:
            for at in group:
                results[at] = refused(engine.too_long(prompts[at]), options)
            continue
        watchers = [partial(watch, at) if at in listeners else None for at in group] if options.samples == 1 else []
        written = engine.generate([prompts[at] for at in group], with_budget(config, budget), watchers)
        for number, ids in enumerate(written):
            at = group[number // options.samples]
            if at in listeners:
                listeners[at].tokens = len(prompts[at]), len(ids)
            ids, ended = split_end(ids, config)
            results[at].append(replace(read(prompts[at], ids), status="ok" if ended else "cut_off"))
    return results
