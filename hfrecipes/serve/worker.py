"""The one thread that uses the model. Inputs that wait with the same options go through it together."""

import logging
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Self

from hfrecipes.data.clipping import characters
from hfrecipes.data.inputs import InputRow
from hfrecipes.errors import UserError
from hfrecipes.generate.batches import Generation, Generator
from hfrecipes.generate.engine import TOO_LONG, batched
from hfrecipes.generate.options import GenerationOptions, Streamer
from hfrecipes.limits import MAX_SERVED_INPUT_TOKENS, MAX_WAITING_INPUTS

logger = logging.getLogger("hfrecipes")

_BATCH_OUTPUTS = 64
_BATCH_CHARACTERS = 32_000
_GATHERING_SECONDS = 0.002
"""An idle worker waits for more inputs until none has come for this long, since clients often arrive together."""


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
        self._lock, self._thread = threading.Lock(), ThreadPoolExecutor(1)

    def __enter__(self) -> Self:
        _ = self.generator.engine
        return self

    def __exit__(self, *_: object) -> None:
        self.withdraw(self._waiting)
        self._thread.shutdown()

    def submit(self, tickets: Sequence[Ticket]) -> bool:
        """Whether there was room for them."""
        with self._lock:
            if len(self._waiting) + len(tickets) > MAX_WAITING_INPUTS:
                return False
            self._waiting += tickets
        self._thread.submit(self._work, set(tickets))
        return True

    def withdraw(self, tickets: Sequence[Ticket]) -> None:
        """Those that wait lose their place, and those being written stop where the predictor can."""
        for ticket in tickets:
            ticket.streamer.has_left = True
        with self._lock:
            self._waiting = [each for each in self._waiting if not each.streamer.has_left]

    def _work(self, tickets: set[Ticket]) -> None:
        """Until these have had their turn, which may have come with others'."""
        while not tickets.isdisjoint(self._waiting):
            seen = 0
            while seen < len(self._waiting) < _BATCH_OUTPUTS:
                seen = len(self._waiting)
                time.sleep(_GATHERING_SECONDS)
            if batch := self._take():
                self._answer(batch)

    def _take(self) -> list[Ticket]:
        """The oldest, and others like it. One with a seed goes alone, since a batch shares its random numbers."""
        with self._lock:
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
        for ticket, size, own in zip(batch, sizes, batched(generations, options.samples), strict=True):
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
