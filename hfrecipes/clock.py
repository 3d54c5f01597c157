"""How long a run has taken, and when it is expected to end."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass
class RunClock:
    began: float = field(default_factory=lambda: time.monotonic())
    expected: float | None = None
    """The seconds of the whole run, once training has shown its speed."""
    judging: float = 0.0
    """The seconds that scoring the tuned model will take."""

    @property
    def spent(self) -> float:
        return time.monotonic() - self.began


_running: ContextVar[RunClock | None] = ContextVar("running", default=None)


def run_clock() -> RunClock:
    """Outside a run, a clock that starts now."""
    return _running.get() or RunClock()


@contextmanager
def timed_run() -> Iterator[None]:
    """Inside another, it goes on with that one's clock."""
    token = _running.set(run_clock())
    try:
        yield
    finally:
        _running.reset(token)


@contextmanager
def downloads_aside() -> Iterator[None]:
    """The time that this thread spends waiting is no part of the run's."""
    clock = run_clock()
    spent, worked = clock.spent, time.thread_time()
    try:
        yield
    finally:
        clock.began += max(0.0, clock.spent - spent - (time.thread_time() - worked))
