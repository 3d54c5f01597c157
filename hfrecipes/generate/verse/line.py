"""One line of a poem as a small graph, with the words that fit each place in it and those that may end it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import inf

import numpy as np

from hfrecipes.generate.verse.spelling import Spelling, VerseSpeller, WordTable, diction, on_the_beats
from hfrecipes.language.forms import Beats, Line, readings_after
from hfrecipes.language.lexicon import words

START, END = 0, -1
# The syllables that should follow a mark inside a line. A model that is short of a rhyme likes to close its sentence
# and tack one on.
_PAUSES = {",": 2, ";": 3, ":": 3, ".": 4, "!": 4, "?": 4}
_LINE_ENDS = ("\n", ",\n", ";\n", ":\n", ".\n", "!\n", "?\n")
_POEM_ENDS = ("", ".", "!", "?")

# A rhyme with fewer spare words than this leaves the model no choice, and the forced word reads as filler.
_SPARE_RHYMES = 4
# English does not tell long from short i or u before r, so dictionaries disagree on which of these words rhyme.
_UNSETTLED = ("ɪ ɹ", "i ɹ", "ʊ ɹ", "u ɹ")
_EVERYDAY = 0.15  # only the 6,000 or so most frequent words count as spare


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


@dataclass(frozen=True)
class Text:
    """An edge that writes fixed text."""

    target: int
    spelling: Spelling
    words: tuple[str, ...]
    last: bool  # holds the line's last word
    pause: int = 0  # for a mark of the model's choice, the syllables that should follow it


@dataclass(frozen=True)
class Gap:
    """An edge that writes one word of the model's choice."""

    target: int
    table: WordTable
    last: bool


# Where the model may choose a line's last word: the gap, and the syllables before it. None is past the last word.
Exit = tuple[Gap, int] | None


@dataclass(frozen=True)
class LineRequest:
    """What one line has to be. Lines that ask the same share a graph."""

    parts: tuple[str, ...]  # fixed texts, with one blank between each two
    length: Line | None  # None counts no syllables
    beats: Beats | None
    final: bool  # the poem's last line
    more_words: bool = False  # the model writes on after the parts
    more_marks: bool = False  # the model may punctuate after the parts
    rhyme: str = ""  # the sound that a fixed last word must have

    @property
    def fixed_ending(self) -> str | None:
        ending = words(self.parts[-1])
        return ending[-1] if ending and not self.more_words else None


class LineGraph:
    """A point in a line is a node and a position, which is the number of syllables so far."""

    def __init__(self, speller: VerseSpeller, request: LineRequest) -> None:
        self.speller, self.request = speller, request
        self.edges: dict[int, list[Text | Gap]] = {END: []}
        self._routes: dict[tuple[int, int], dict[Exit, float]] = {}
        if request.more_words:
            self._build_open(request.parts[0])
        else:
            self._build_fixed(request.parts)

    def _build_open(self, opening: str) -> None:
        after_word, after_mark, after_last = 1, 2, 3

        def gaps(table: WordTable) -> list[Text | Gap]:
            return [Gap(after_word, table, last=False), Gap(after_last, table, last=True)]

        marks = filter(self.speller.can_spell, _PAUSES)
        pauses = [Text(after_mark, self.speller.spell(mark), (), False, _PAUSES[mark]) for mark in marks]
        self.edges[START] = gaps(self.speller.unspaced)
        if opening:
            self.edges[START] = [self._text(after_word if opening[-1].isalnum() else after_mark, opening)]
        self.edges[after_word] = gaps(self.speller.spaced) + pauses
        self.edges[after_mark] = gaps(self.speller.spaced)
        self.edges[after_last] = self._closings()

    def _build_fixed(self, parts: tuple[str, ...]) -> None:
        for index, part in enumerate(parts[:-1]):
            # A word's token carries the space before it, except after an indent.
            spaced = part.endswith(" ") and (index > 0 or not part.rpartition("\n")[2].isspace())
            table = self.speller.spaced if spaced else self.speller.unspaced
            last = index == len(parts) - 2 and not self.request.fixed_ending
            self.edges[2 * index] = [self._text(2 * index + 1, part[:-1] if spaced else part)]
            self.edges[2 * index + 1] = [Gap(2 * index + 2, table, last)]
        node, last = 2 * (len(parts) - 1), bool(self.request.fixed_ending)
        if self.request.more_marks:
            self.edges[node] = [self._text(node + 1, parts[-1], last)]
            self.edges[node + 1] = self._closings()
        else:
            self.edges[node] = [self._text(END, parts[-1] if self.request.final else parts[-1] + "\n", last)]

    def _closings(self) -> list[Text | Gap]:
        bare, *marks = _POEM_ENDS if self.request.final else _LINE_ENDS
        return [self._text(END, mark) for mark in [bare, *filter(self.speller.can_spell, marks)]]

    def _text(self, target: int, text: str, last: bool = False) -> Text:
        return Text(target, self.speller.spell(text), tuple(words(text)), last)

    def positions_after(self, edge: Text, position: int) -> list[int]:
        """Where fixed text can leave the line: more than one place if a word has pronunciations of two lengths."""
        length, rhyme = self.request.length, self.request.rhyme
        if length is None or not edge.words:
            return [position]
        found = readings_after(position, edge.words, self.request.beats)
        if edge.last:
            found = {(end, sound) for end, sound in found if end >= length.fewest and rhyme in ("", sound)}
        return sorted({end for end, _ in found if end <= length.most})

    def slot(self, gap: Gap, position: int) -> Slot:
        """The words that keep the metre in a gap and, if it is the last, end the line."""
        length, beats = self.request.length, self.request.beats and self.request.beats.after(position)
        if not gap.last:
            return slot(gap.table, beats, counted=length is not None, last=None)
        room = (length.fewest - position, length.most - position) if length else (0, 0)
        return slot(gap.table, beats, counted=length is not None, last=room)

    def routes(self, node: int, position: int) -> dict[Exit, float]:
        """The fewest tokens from a point to the line's end through each exit, not counting the exit's own word."""
        if (node, position) not in self._routes:
            found: dict[Exit, float] = {None: 0} if node == END else {}
            for way_out, cost in self._ways_out(node, position):
                found[way_out] = min(cost, found.get(way_out, inf))
            self._routes[node, position] = found
        return self._routes[node, position]

    def _ways_out(self, node: int, position: int) -> Iterator[tuple[Exit, float]]:
        if self.request.length and position > self.request.length.most:
            return
        for edge in self.edges[node]:
            if isinstance(edge, Text):
                steps = [(end, len(edge.spelling)) for end in self.positions_after(edge, position)]
            elif edge.last:
                yield (edge, position), self.routes(edge.target, position)[None]
                continue
            else:
                steps = [(position + count, cost) for count, cost in self.slot(edge, position).cheapest.items()]
            for end, cost in steps:
                for way_out, rest in self.routes(edge.target, end).items():
                    yield way_out, cost + rest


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
