"""Swaps a module's `forward` for the length of one call, so that the model itself stays plain."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    previous = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        if previous is None:
            del vars(module)["forward"]
        else:
            vars(module)["forward"] = previous
