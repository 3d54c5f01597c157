"""What the processes of a distributed launch do together. With one process, each of these does nothing."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

from torch import distributed

from hfrecipes.errors import RunFailed, UserError
from hfrecipes.models.hardware import world_size

T = TypeVar("T")


def rank() -> int:
    return int(os.environ.get("RANK", "0"))


def is_main() -> bool:
    return rank() == 0


def _joined() -> bool:
    return world_size() > 1 and distributed.is_available() and distributed.is_initialized()


def from_all(value: T) -> list[T]:
    """Each rank's value, in rank order."""
    if not _joined():
        return [value]
    values: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


def on_main(action: Callable[[], T]) -> T:
    """Only the first rank acts. All wait for it, and all get its result or its error."""
    if not _joined():
        return action()
    result: Any = None
    error: Exception | None = None
    if is_main():
        try:
            result = action()
        except (UserError, RunFailed) as raised:
            error = raised
    result, told = from_all((result, error))[0]
    if told:
        raise error or told
    return result


def wait_for_all() -> None:
    from_all(None)
