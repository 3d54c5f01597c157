"""Follows one output as it is written: passes its text on, and ends it at a stop text or when nobody waits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass
class Listener:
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
