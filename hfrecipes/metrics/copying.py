"""How much of what a model writes stands in its training text."""

import re
from collections.abc import Iterable, Sequence

RUN = 8
"""Words, or Chinese characters, in a row."""
_UNIT = re.compile(r"[\u3400-\u9fff]|[^\W\u3400-\u9fff]+")


def _units(text: str) -> list[str]:
    return _UNIT.findall(text.casefold())


def _runs(units: Sequence[str]) -> list[tuple[str, ...]]:
    return list(zip(*(units[start:] for start in range(RUN)), strict=False))


def copied_share(outputs: Sequence[str], training: Iterable[str]) -> float:
    """The share of the outputs' words that lie in a run found in training. A shorter output must be a whole text."""
    written = [_units(output) for output in outputs]
    wanted = {run for units in written for run in _runs(units) or [tuple(units)]}
    found: set[tuple[str, ...]] = set()
    for units in map(_units, training):
        found |= wanted.intersection(_runs(units) or [tuple(units)])
    copied = 0
    for units in written:
        starts = (at for at, run in enumerate(_runs(units) or [tuple(units)]) if run in found)
        copied += len({place for at in starts for place in range(at, min(at + RUN, len(units)))})
    return copied / max(1, sum(map(len, written)))
