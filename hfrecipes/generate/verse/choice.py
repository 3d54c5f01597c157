"""The words that fit a place in a line, narrowed token by token as one of them is spelled."""

from collections.abc import Mapping
from functools import cached_property, lru_cache

import numpy as np

from hfrecipes.generate.verse.spelling import WordTable, diction, on_the_beats
from hfrecipes.language.forms import Beats


class WordChoice:
    """Entries of a table whose first `depth` tokens have been written."""

    def __init__(self, table: WordTable, entries: np.ndarray, depth: int = 0) -> None:
        self._table, self._entries, self._depth = table, entries, depth
        self._next = table.tokens[depth, entries]  # sorted, as the table is
        self._tokens = self._next[np.diff(self._next, prepend=-1) > 0]

    @classmethod
    def among(cls, table: WordTable, entries: np.ndarray, tasteful: bool) -> "WordChoice":
        """With `tasteful`, " the" is not offered for the sake of " the|saurus" where "the" itself does not fit."""
        if tasteful:
            entries = entries[np.isin(table.head[entries], entries, kind="table")]
        return cls(table, entries)

    def tokens(self, avoided: np.ndarray) -> np.ndarray:
        """The tokens that go on with one of the words. Only a first token can be ruled out for an avoided word."""
        if self._depth or not len(avoided):
            return self._tokens
        wanted = np.ones(self._table.vocabulary_size + 1, dtype=bool)  # the spare place takes the -1s
        wanted[self._table.whole_tokens[avoided]] = False
        return self._tokens[wanted[self._tokens]]

    def after(self, token: int, avoided: np.ndarray) -> "tuple[int | None, WordChoice | None]":
        """The word that a token completes, and the longer words that it goes on with."""
        entries = self._entries[slice(*self._next.searchsorted([token, token + 1]))]
        if len(avoided) and len(entries) > 1:
            wanted = ~np.isin(self._table.word[entries], avoided)
            entries = entries[wanted] if wanted.any() else entries
        word = None
        if len(entries) and self._table.cost[entries[0]] == self._depth + 1:
            word, entries = int(self._table.word[entries[0]]), entries[1:]
        return word, WordChoice(self._table, entries, self._depth + 1) if len(entries) else None


class Slot:
    """The entries of a table that fit one kind of place. Every line with such a place shares them and their masks."""

    def __init__(self, table: WordTable, beats: Beats | None, counted: bool, last: tuple[int, int] | None) -> None:
        """`beats` count from this place. `last` is the fewest and most syllables of a word that ends the line."""
        self.table, syllables = table, diction().syllables * counted
        fits = np.ones(len(syllables), dtype=bool) if beats is None else on_the_beats(beats)
        if last:
            fits = fits & diction().ends_lines & (last[0] <= syllables) & (syllables <= last[1])
        self.entries = np.flatnonzero(fits[table.word])
        self.words, self.cost = table.word[self.entries], table.cost[self.entries]
        self.syllables = syllables[self.words]

    @cached_property
    def cheapest(self) -> dict[int, int]:
        """The cost of the cheapest word of each length."""
        return {int(count): int(self.cost[self.syllables == count].min()) for count in np.unique(self.syllables)}

    def within(self, limits: Mapping[int, float], tasteful: bool) -> WordChoice:
        """The words, given the most tokens that one of each length may take."""
        # Clipped, so that every roomy budget finds the same choice in the cache.
        lengths = range(max(limits, default=0) + 1)
        return _within(self, tuple(int(min(max(limits.get(n, 0), 0), self.table.longest)) for n in lengths), tasteful)


slot = lru_cache(maxsize=256)(Slot)


@lru_cache(maxsize=256)
def _within(place: Slot, limits: tuple[int, ...], tasteful: bool) -> WordChoice:
    return WordChoice.among(place.table, place.entries[place.cost <= np.array(limits)[place.syllables]], tasteful)
