"""What the processes of a distributed launch do together. With one process, none of it imports torch."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

from hfrecipes.errors import RunFailed, UserError

T = TypeVar("T")


def world_size() -> int:
    """How many processes `torchrun` or `accelerate launch` started."""
    return int(os.environ.get("WORLD_SIZE", "1"))


def rank() -> int:
    return int(os.environ.get("RANK", "0"))


def is_main() -> bool:
    return rank() == 0


def join(*, cpu: bool) -> None:
    """Connect to the other processes, as building `TrainingArguments` also does."""
    if world_size() > 1:
        from accelerate import PartialState

        PartialState(cpu=cpu)


def from_all(value: T) -> list[T]:
    """Each rank's value, in rank order."""
    if world_size() == 1:
        return [value]
    from torch import distributed

    if not distributed.is_initialized():
        return [value]
    values: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


def in_turns(items: range, work: Callable[[int], T]) -> list[T]:
    """`work` for each item, in order. The ranks take the items in turn, and all get every result."""
    mine = {item: work(item) for item in items[rank() :: world_size()]}
    results = {item: result for each in from_all(mine) for item, result in each.items()}
    return [results[item] for item in items]


def on_main(action: Callable[[], T]) -> T:
    """Only the first rank acts. All wait for it, and all get its result or its error."""
    result: Any = None
    error: Exception | None = None
    if is_main():
        try:
            result = action()
        except (UserError, RunFailed) as raised:
            error = raised
    result, main_error = from_all((result, error))[0]
    if main_error:
        raise error or main_error
    return result


def wait_for_all() -> None:
    from_all(None)
