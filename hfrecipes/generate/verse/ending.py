"""The words that may end a line, and what each commits the rest of the poem to."""

from collections.abc import Sequence
from functools import lru_cache
from math import inf

import numpy as np

from hfrecipes.generate.verse.choice import WordChoice
from hfrecipes.generate.verse.line import START, Exit, Gap, LineGraph
from hfrecipes.generate.verse.spelling import diction

# A rhyme with fewer spare words than this leaves the model no choice, and the forced word reads as filler.
_SPARE_RHYMES = 4
# English does not tell long from short i or u before r, so dictionaries disagree on which of these words rhyme.
_UNSETTLED = ("ɪ ɹ", "i ɹ", "ʊ ɹ", "u ɹ")
_EVERYDAY = 0.15  # only the 6,000 or so most frequent words count as spare


class Ending:
    """A line together with the words that may end it."""

    def __init__(self, graph: LineGraph, later_cost: np.ndarray, preferred: np.ndarray) -> None:
        """`later_cost[word]` is the tokens that later lines need if this one ends in the word; inf forbids it."""
        self.graph, self._preferred = graph, preferred
        self._exits: dict[Exit, tuple[np.ndarray, np.ndarray]] = {}
        self._cheapest: dict[Exit, float] = {None: 0}
        self._needs: dict[tuple[int, int], float] = {}
        self._choices: dict[tuple[Exit, float, bool], WordChoice] = {}
        allowed = np.isfinite(later_cost)
        for way_out in graph.routes(START, 0):
            if way_out is not None:
                slot = graph.slot(*way_out)
                kept = allowed[slot.words]
                cost = (slot.cost[kept] + later_cost[slot.words[kept]]).astype(np.float32)
                self._exits[way_out] = slot.entries[kept].astype(np.int32), cost
                self._cheapest[way_out] = float(cost.min(initial=inf))
        self._dearest = max((cost.max(initial=0) for _, cost in self._exits.values()), default=0)

    def need(self, node: int, position: int) -> float:
        """The tokens that are sure to finish the line from a point, and the later lines that its last word binds."""
        if (node, position) not in self._needs:
            routes = self.graph.routes(node, position).items()
            self._needs[node, position] = min((cost + self._cheapest[out] for out, cost in routes), default=inf)
        return self._needs[node, position]

    def last_words(self, gap: Gap, position: int, left: float, tasteful: bool) -> WordChoice | None:
        """The words that can end the line here with `left` tokens to spend."""
        way_out = gap, position
        limit = left - self.need(gap.target, position)
        if limit < self._cheapest[way_out]:
            return None
        key = way_out, min(limit, self._dearest), tasteful
        if key not in self._choices:
            entries, cost = self._exits[way_out]
            entries = entries[cost <= limit]
            if tasteful:
                entries = entries[self._preferred[gap.table.word[entries]]]
            self._choices[key] = WordChoice.among(gap.table, entries, tasteful)
        return self._choices[key]


@lru_cache(maxsize=128)
def unrhymed(graph: LineGraph) -> Ending:
    """For a line that rhymes with no other, or whose last word is fixed."""
    count = len(diction().texts)
    return Ending(graph, np.zeros(count), np.ones(count, dtype=bool))


@lru_cache(maxsize=128)
def opening(graph: LineGraph, answers: tuple[LineGraph, ...]) -> Ending:
    """For the first line of a rhyme: a word is allowed only if each later line can still answer it."""
    size, rhyme_class = len(answers) + 1, diction().rhyme_class
    by_class = np.sum([answer_costs(answer, size) for answer in answers], axis=0)
    common = graph.speller.common & (rhyme_class >= 0)
    everyday = common & (graph.speller.rarity < _EVERYDAY) & (diction().syllables == 1)
    short_words = np.bincount(rhyme_class[everyday], minlength=len(by_class))
    preferred = common & (short_words[rhyme_class] >= size + _SPARE_RHYMES)
    preferred &= np.array([not sound.startswith(_UNSETTLED) for sound in diction().rhyme_classes])[rhyme_class]
    return Ending(graph, np.where(rhyme_class >= 0, by_class[rhyme_class], inf), preferred)


@lru_cache(maxsize=512)
def answering(graph: LineGraph, rhyme_class: int, used: tuple[str, ...]) -> Ending:
    """For a line whose rhyme is settled: any word of that sound that has not been used."""
    cost = np.where(diction().rhyme_class == rhyme_class, 0.0, inf)
    cost[word_numbers(used)] = inf
    return Ending(graph, cost, graph.speller.common)


@lru_cache(maxsize=128)
def answer_costs(graph: LineGraph, rank: int, fixed: tuple[str, ...] = ()) -> np.ndarray:
    """For each rhyme class, the cost of the line with its `rank`th cheapest word, leaving out the `fixed` ones.

    When `rank` lines choose from a class, the others take at most `rank - 1` words, so this cost can always be met.
    """
    rhyme_class = diction().rhyme_class
    cost = np.full(len(rhyme_class), inf)
    for way_out, rest in graph.routes(START, 0).items():
        if way_out is not None:
            slot = graph.slot(*way_out)
            np.minimum.at(cost, slot.words, slot.cost + float(rest))
    cost[word_numbers(fixed)] = inf
    order = np.lexsort((cost, rhyme_class))
    bounds = np.searchsorted(rhyme_class[order], np.arange(len(diction().rhyme_classes) + 1))
    ranked = bounds[:-1] + rank - 1
    return np.where(ranked < bounds[1:], cost[order[np.minimum(ranked, len(order) - 1)]], inf)


def word_numbers(texts: Sequence[str]) -> np.ndarray:
    """The numbers of those words that are writable."""
    numbers = diction().numbers
    return np.array([numbers[text] for text in texts if text in numbers], dtype=int)
