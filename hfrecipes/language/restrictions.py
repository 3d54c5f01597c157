"""What a text must not say, and how long it may be."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from hfrecipes.errors import UserError
from hfrecipes.language.keywords import UNSPACED, forms, invented_numbers, tidy
from hfrecipes.limits import MAX_KEYWORDS, MAX_WORDS

_PART = re.compile(rf"[{UNSPACED}]|[^\W_{UNSPACED}]+")
_WORD = re.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+")
_PLAIN_WORD = re.compile(r"[^\W_]")


class Phrases:
    """Finds any of many phrases as whole words, whatever marks stand between their words."""

    def __init__(self, phrases: Iterable[str], *, any_case: bool) -> None:
        self._any_case = any_case
        self._named = {parts: phrase for phrase in phrases if (parts := self._parts(phrase))}
        self._lengths: dict[str, set[int]] = {}
        for parts in self._named:
            self._lengths.setdefault(parts[0], set()).add(len(parts))

    def _parts(self, text: str) -> tuple[str, ...]:
        return tuple(_PART.findall(tidy(text.lower() if self._any_case else text)))

    def __bool__(self) -> bool:
        return bool(self._named)

    def found_in(self, text: str) -> list[str]:
        parts = self._parts(text) if self._named else ()
        runs = (parts[at : at + size] for at, part in enumerate(parts) for size in sorted(self._lengths.get(part, ())))
        return list(dict.fromkeys(self._named[run] for run in runs if run in self._named))


def count_words(text: str) -> tuple[int, int]:
    """Without and with the marks that stand alone. In a script with no spaces, each character is a word."""
    words = _WORD.findall(text)
    return sum(_PLAIN_WORD.search(word) is not None for word in words), sum(not _is_wide_mark(word) for word in words)


def _is_wide_mark(word: str) -> bool:
    return word in "，。、；：？！"


def _parse_length(given: str | int | tuple[int, int]) -> tuple[int, int]:
    """The fewest and the most words, from `12`, `8-12` or a pair."""
    text = "-".join(map(str, given)) if isinstance(given, tuple | list) else str(given)
    match = re.fullmatch(r"\s*([0-9]{1,6})(?:\s*[-–]\s*([0-9]{1,6}))?\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]):
        raise UserError(f"--words takes a count such as 12, or a range such as 8-12, and not {text!r}.")
    return int(match[1]), int(match[2] or match[1])


@dataclass(frozen=True)
class Restrictions:
    """Words and phrases to avoid, in any case and inflection, and a length in words: a count, `"8-12"` or a pair."""

    avoid: Sequence[str] = ()
    words: str | int | tuple[int, int] | None = None
    names: Phrases | None = field(default=None, compare=False)
    """Banned as they are, but for those in `own_names`."""
    own_names: frozenset[str] = frozenset()
    numbers_of: str | None = None
    """A text that has every number that may be written."""

    def __post_init__(self) -> None:
        if isinstance(self.avoid, str):
            raise UserError(f"The words to avoid must be a list, not one string. Write [{self.avoid!r}].")
        if len(self.avoid) > MAX_KEYWORDS:
            raise UserError(f"There are {len(self.avoid):,} words to avoid, and the limit is {MAX_KEYWORDS}.")
        if self.length[0] > MAX_WORDS:
            raise UserError(f"--words asks for {self.length[0]:,} or more, and the limit is {MAX_WORDS:,}.")

    @cached_property
    def length(self) -> tuple[int, float]:
        """The fewest and the most words."""
        return (0, math.inf) if self.words is None else _parse_length(self.words)

    def __bool__(self) -> bool:
        return bool(self.avoid or self.words or self.names or self.numbers_of is not None)

    @cached_property
    def _avoided(self) -> Phrases:
        return Phrases((form for word in self.avoid for form in forms(word.lower())), any_case=True)

    def banned_in(self, text: str) -> list[str]:
        names = [name for name in self.names.found_in(text) if name not in self.own_names] if self.names else []
        numbers = [] if self.numbers_of is None else invented_numbers(text, self.numbers_of)
        return self._avoided.found_in(text) + names + numbers

    def faults(self, text: str) -> list[str]:
        found = [f"'{word}' is banned" for word in self.banned_in(text)]
        if self.words:
            fewest, most = count_words(text)
            found += [f"it has {fewest} words, and needs {self.length[0]}"] * (fewest < self.length[0])
            found += [f"it has {most} words, and may have {self.length[1]}"] * (most > self.length[1])
        return found
