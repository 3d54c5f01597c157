"""Takes inputs through the recipe's mapper and the predictor, a batch at a time and in order."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import torch

from hfrecipes.data.cells import is_facts, written_facts
from hfrecipes.data.clipping import characters
from hfrecipes.data.inputs import InputRow, parse_input, row_from_cells
from hfrecipes.data.spec import Data, Row
from hfrecipes.errors import UserError
from hfrecipes.generate.engine import TOO_LONG, Engine
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.generate.predictor import Prediction, Predictor, Streamer, refused
from hfrecipes.limits import MAX_INPUT_CHARACTERS
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.recipe.spec import Metric, Recipe, name_of

T = TypeVar("T")

_OUTGROWN = "the conversation has outgrown the model's window, so it no longer sees the start"


@dataclass(frozen=True)
class Generation:
    """One sample for one input."""

    input: str
    output: str
    status: str
    """`ok`, `cut_off`, `refused` or `unsure`."""
    note: str = ""
    """Why it was refused, or what to check in it."""
    columns: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """The input's row, as the user gave it."""
    confidence: float | None = None
    """The chance that a classifier's answer is right."""
    fields: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """What was extracted, as a dict."""


def describe_input(row: Row, data: Data) -> str:
    if data.prompt and row.get("prompt"):
        return str(row["prompt"])
    values = [row[name] for name in data.input_columns if row.get(name)]
    values = values or [row[name] for name in ("template",) if row.get(name)]
    return " | ".join(map(_as_typed, values))


def _as_typed(value: Any) -> str:
    """A list as its items, facts with their names, and a conversation as its last turn."""
    if is_facts(value):
        return written_facts(value)
    if not isinstance(value, list):
        return str(value)
    return str(value[-1]["content"]) if isinstance(value[-1], dict) else ", ".join(value)


def predict_batch(
    predictor: Predictor, engine: Engine, rows: Sequence[Row], options: GenerationOptions, first: int = 0
) -> list[list[Prediction]]:
    """A batch is seeded by the place of its first row, so that a resumed job samples what an unbroken one would."""
    seed = random.SystemRandom().getrandbits(32) if options.seed is None else options.seed
    device = engine.device
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), torch.no_grad():
        torch.manual_seed(random.Random(f"{seed}/{first}").getrandbits(63))
        return list(predictor.predict(engine, rows, options))


class Generator:
    """Loads its model when the first batch needs it, after everything that could be refused."""

    def __init__(self, recipe: Recipe, spec: ModelSpec, predictor: Predictor, load: Callable[[], Engine]) -> None:
        self.recipe, self.spec, self.predictor, self._load = recipe, spec, predictor, load

    @cached_property
    def engine(self) -> Engine:
        return self._load()

    def requests(self, inputs: Sequence[str | Mapping[str, Any]], options: GenerationOptions) -> list[InputRow]:
        """Inputs that were typed, or passed from Python. A bad one is refused as a row, unless all are bad."""
        data = self.recipe.data
        if not inputs:
            if not (implied := self.predictor.implied_inputs(options)):
                raise UserError(f"Give the {data.input_columns[0]} to generate from, in quotes, or a file with --data.")
            return [InputRow({}, row, "the input", None) for row in implied]
        requests = [self._request(given, f"input {number}") for number, given in enumerate(inputs, 1)]
        if all(request.problem for request in requests):
            raise UserError(requests[0].problem)
        return requests

    def _request(self, given: str | Mapping[str, Any], place: str) -> InputRow:
        data, trained = self.recipe.data, self.predictor.trained_columns
        cells = dict(given) if isinstance(given, Mapping) else {data.input_columns[0]: given}
        try:
            row = parse_input(given, data, trained) if isinstance(given, str) else row_from_cells(cells, data, trained)
        except UserError as error:
            return InputRow(cells, cells if isinstance(given, str) else {}, place, str(error))
        return InputRow(cells, row, place, None)

    def check(self, options: GenerationOptions) -> None:
        if options.restrictions and not self.predictor.takes_restrictions:
            raise UserError("--avoid and --words are for a recipe whose keywords or facts are guaranteed.")
        if (options.min_confidence, options.precision) != (None, None) and not self.predictor.gives_confidence:
            raise UserError(
                "--min-confidence and --precision are for a model that chooses among labels. Leave them out."
            )

    def batches(
        self, requests: Iterable[InputRow], options: GenerationOptions, first: int = 0
    ) -> Iterator[list[Generation]]:
        asked = self.predictor.option_fields(options)
        self.check(options)
        if options.restrictions:
            asked = asked | {"_restrictions": options.restrictions}
        for batch in _batched(requests, options.batch_size):
            problems = {at: request.problem for at, request in enumerate(batch) if request.problem}
            for at, request in enumerate(batch):
                if self._size(request.row) > MAX_INPUT_CHARACTERS:
                    problems[at] = f"the input is longer than {MAX_INPUT_CHARACTERS:,} characters, the limit"
            rows = {}
            for at, request in enumerate(batch):
                try:
                    if at not in problems:
                        # As in training, a mapper finds no key for an empty cell.
                        filled = {name: value for name, value in request.row.items() if value is not None}
                        rows[at] = self.recipe.map({**filled, **asked, "_place": request.place})
                except UserError as error:
                    problems[at] = str(error)
            results = {at: refused(problem, options) for at, problem in problems.items()}
            if rows:
                predicted = predict_batch(self.predictor, self.engine, list(rows.values()), options, first)
                for (at, row), samples in zip(rows.items(), predicted, strict=True):
                    results[at] = [self._checked(sample, row) for sample in samples]
            yield [
                Generation(
                    describe_input(request.row, self.recipe.data),
                    each.output,
                    each.status,
                    each.note,
                    request.cells,
                    each.confidence,
                    each.fields,
                )
                for at, request in enumerate(batch)
                for each in results[at]
            ]
            first += len(batch)

    def _checked(self, prediction: Prediction, row: Row) -> Prediction:
        checker = self.recipe.objective.checker
        if not checker or prediction.status == "refused":
            return prediction
        try:
            if Metric(name_of(checker), checker).of_row(prediction.output, row)[0]:
                return prediction
            fault = f"it fails {name_of(checker)}"
        except UserError as error:  # The other rows go on.
            fault = str(error)
        status = "unsure" if prediction.status == "ok" else prediction.status
        return replace(prediction, status=status, note="; ".join(filter(None, [prediction.note, fault])))

    def _size(self, row: Row) -> int:
        return characters([row.get(name) for name in (*self.recipe.data.input_columns, "prompt")])


def _batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(itertools.islice(iterator, size)):
        yield batch


class Conversation:
    """`turns` is the history, with a role and a content for each. It may be edited."""

    def __init__(self, generator: Generator, options: GenerationOptions, system: str | None = None) -> None:
        if not generator.predictor.takes_turns:
            raise UserError("This run's model holds no conversation. Use `hfrecipes generate`, or train `chat`.")
        self._generator, self._options = generator, replace(options, samples=1)
        self.turns = [{"role": "system", "content": system}] if system else []

    def say(self, text: str, on_text: Callable[[str], None] | None = None) -> Generation:
        """The reply, which `on_text` gets piece by piece. The oldest turns are left out where it would not fit."""
        system = [turn for turn in self.turns[:1] if turn["role"] == "system"]
        turns = [*self.turns[len(system) :], {"role": "user", "content": text}]
        for first in (at for at, turn in enumerate(turns) if turn["role"] == "user"):
            reply = self._reply(system + turns[first:], on_text)
            if not (reply.status == "refused" and reply.note.startswith(TOO_LONG)):
                break
        if reply.status != "refused":
            if first:
                note = "; ".join(filter(None, [_OUTGROWN, reply.note]))
                reply = replace(reply, status="unsure" if reply.status == "ok" else reply.status, note=note)
            self.turns += [turns[-1], {"role": "assistant", "content": reply.output}]
        return reply

    def _reply(self, turns: list[dict[str, str]], on_text: Callable[[str], None] | None) -> Generation:
        generator, listener = self._generator, Streamer(on_text)
        (request,) = generator.requests([{generator.recipe.data.input_columns[0]: turns}], self._options)
        (reply,) = next(generator.batches([replace(request, row=request.row | {"_listener": listener})], self._options))
        listener.finish(reply.output)
        return reply
