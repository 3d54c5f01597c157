"""The one thread that uses the model. Inputs that wait with the same options go through it together."""

import logging
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Self

from hfrecipes.data.clipping import characters
from hfrecipes.data.inputs import InputRow
from hfrecipes.errors import UserError
from hfrecipes.generate.batches import Generation, Generator
from hfrecipes.generate.engine import TOO_LONG
from hfrecipes.generate.options import GenerationOptions, Streamer
from hfrecipes.limits import MAX_SERVED_INPUT_TOKENS, MAX_WAITING_INPUTS

logger = logging.getLogger("hfrecipes")

_BATCH_OUTPUTS = 64
_BATCH_CHARACTERS = 32_000
_GATHERING_SECONDS = 0.002
"""An idle worker waits for more inputs until none has come for this long, since clients often arrive together."""


class Busy(Exception):
    pass


@dataclass(eq=False)
class Ticket:
    """One input, from its arrival to its samples."""

    request: InputRow
    options: GenerationOptions
    streamer: Streamer = field(default_factory=Streamer)
    result: Future[list[Generation]] = field(default_factory=Future)


class Worker:
    def __init__(self, generator: Generator) -> None:
        self.generator = generator
        self._waiting: list[Ticket] = []
        self._changed, self._is_open = threading.Condition(), True
        self._thread = threading.Thread(target=self._work, daemon=True)

    def __enter__(self) -> Self:
        _ = self.generator.engine
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._is_open = False
            self._changed.notify()
        self._thread.join()

    def submit(self, tickets: Sequence[Ticket]) -> None:
        with self._changed:
            if len(self._waiting) + len(tickets) > MAX_WAITING_INPUTS:
                raise Busy
            self._waiting += tickets
            self._changed.notify()

    def withdraw(self, tickets: Sequence[Ticket]) -> None:
        """Those that wait lose their place, and those being written stop where the predictor can."""
        for ticket in tickets:
            ticket.streamer.has_left = True
        with self._changed:
            self._waiting = [each for each in self._waiting if not each.streamer.has_left]

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or not self._is_open)
                if not self._is_open:
                    return
            seen = 0
            while seen < len(self._waiting) < _BATCH_OUTPUTS:
                seen = len(self._waiting)
                time.sleep(_GATHERING_SECONDS)
            self._answer(self._take())

    def _take(self) -> list[Ticket]:
        """The oldest, and others like it. One with a seed goes alone, since a batch shares its random numbers."""
        with self._changed:
            batch, size = list[Ticket](), 0
            for ticket in (each for each in self._waiting if each.options == self._waiting[0].options):
                options, size = ticket.options, size + characters(list(ticket.request.row.values()))
                is_full = (len(batch) + 1) * max(options.samples, options.beams or 1) > _BATCH_OUTPUTS
                if batch and (is_full or size > _BATCH_CHARACTERS or options.seed is not None):
                    break
                batch.append(ticket)
            self._waiting = [each for each in self._waiting if each not in batch]
        return batch

    def _answer(self, batch: list[Ticket]) -> None:
        if not batch:
            return
        options = replace(batch[0].options, batch_size=len(batch), streamers=[each.streamer for each in batch])
        try:
            sizes = [self._input_tokens(each.request) for each in batch]
            generations = next(self.generator.batches([each.request for each in batch], options))
        except Exception as error:
            if len(batch) == 1:
                if not isinstance(error, UserError):
                    logger.exception(f"A request failed ({type(error).__name__}: {error}).")
                batch[0].result.set_exception(error)
            else:  # One client's fault must not be the others'.
                for ticket in batch:
                    self._answer([ticket])
            return
        for at, (ticket, size) in enumerate(zip(batch, sizes, strict=True)):
            own = generations[at * options.samples : (at + 1) * options.samples]
            ticket.streamer.tokens = ticket.streamer.tokens or (size, len(self.generator.spec.tokenize(own[0].output)))
            ticket.result.set_result(own)

    def _input_tokens(self, request: InputRow) -> int:
        count = sum(len(self.generator.spec.tokenize(text)) for text in _texts(request.row))
        if count > MAX_SERVED_INPUT_TOKENS and not self.generator.predictor.reads_windows:
            raise UserError(f"{TOO_LONG} {count:,} tokens, and the server's limit is {MAX_SERVED_INPUT_TOKENS:,}")
        return count


def _texts(value: object) -> list[str]:
    if isinstance(value, dict | list | tuple):
        return [text for each in (value.values() if isinstance(value, dict) else value) for text in _texts(each)]
    return [value] if isinstance(value, str) else []
