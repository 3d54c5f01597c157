"""Takes inputs through the recipe's mapper and the predictor, a batch at a time and in order."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from hfrecipes.compute.gpu import without_cudnn_attention
from hfrecipes.data.cells import is_facts, written_facts
from hfrecipes.data.clipping import characters
from hfrecipes.data.inputs import InputRow, parse_input, row_from_cells
from hfrecipes.data.spec import Data, Row
from hfrecipes.errors import UserError
from hfrecipes.generate.engine import TOO_LONG, Engine, batched
from hfrecipes.generate.options import GenerationOptions, Streamer
from hfrecipes.generate.predictor import Prediction, Predictor, refused
from hfrecipes.limits import MAX_INPUT_CHARACTERS
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.recipe.spec import Recipe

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


@without_cudnn_attention()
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

    def answers(self, inputs: Sequence[str | Mapping[str, Any]], options: GenerationOptions) -> list[Generation]:
        """Each sample for each input, in order. An input is text, as it is typed, or a dict of columns."""
        return [each for batch in self.batches(self.requests(inputs, options), options) for each in batch]

    def batches(
        self, requests: Iterable[InputRow], options: GenerationOptions, first: int = 0
    ) -> Iterator[list[Generation]]:
        """`first` is the number of inputs that a resumed job has done."""
        asked = self.predictor.option_fields(options)
        self.check(options)
        if options.restrictions:
            asked = asked | {"_avoid": options.restrictions.avoid, "_words": options.words}
        for batch in batched(enumerate(requests), options.batch_size):
            rows, results = {}, {}
            for at, request in batch:
                try:
                    rows[at] = self._mapped(request, asked)
                except UserError as error:
                    results[at] = refused(str(error), options)
            if rows:
                of_rows = replace(options, streamers=[options.streamers[at] for at in rows if options.streamers])
                predicted = predict_batch(self.predictor, self.engine, list(rows.values()), of_rows, first)
                results |= zip(rows, predicted, strict=True)
            yield [self._generation(request, sample) for at, request in batch for sample in results[at]]
            first += len(batch)

    def _mapped(self, request: InputRow, asked: Row) -> Row:
        inputs = [request.row.get(name) for name in (*self.recipe.data.input_columns, "prompt")]
        if characters(inputs) > MAX_INPUT_CHARACTERS:
            raise UserError(f"the input is longer than {MAX_INPUT_CHARACTERS:,} characters, the limit")
        if request.problem:
            raise UserError(request.problem)
        # As in training, a mapper finds no key for an empty cell.
        filled = {name: value for name, value in request.row.items() if value is not None}
        return self.recipe.map({**filled, **asked, "_place": request.place})

    def _generation(self, request: InputRow, said: Prediction) -> Generation:
        given = describe_input(request.row, self.recipe.data)
        return Generation(given, said.output, said.status, said.note, request.cells, said.confidence, said.fields)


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
        streamer, column = Streamer(on_text), self._generator.recipe.data.input_columns[0]
        (reply,) = self._generator.answers([{column: turns}], replace(self._options, streamers=[streamer]))
        streamer.finish(reply.output)
        return reply
