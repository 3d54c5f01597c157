"""Turns Ctrl-C and SIGTERM into a saved step."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from transformers import TrainerCallback

from hfrecipes import ranks
from hfrecipes.ranks import world_size

logger = logging.getLogger("hfrecipes")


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
