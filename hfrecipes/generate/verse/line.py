"""One line of a poem as a small graph, with the fewest tokens that lead from any point to the line's last word."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf

from hfrecipes.generate.verse.choice import Slot, slot
from hfrecipes.generate.verse.spelling import Spelling, VerseSpeller, WordTable
from hfrecipes.language.forms import Beats, Line
from hfrecipes.language.lexicon import pronunciations, words
from hfrecipes.language.scansion import keeps_beats

START, END = 0, -1
# The syllables that should follow a mark inside a line. A model that is short of a rhyme likes to close its sentence
# and tack one on.
_PAUSES = {",": 2, ";": 3, ":": 3, ".": 4, "!": 4, "?": 4}
_LINE_ENDS = ("\n", ",\n", ";\n", ":\n", ".\n", "!\n", "?\n")
_POEM_ENDS = ("", ".", "!", "?")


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
        found = {(position, "")}
        for word in edge.words:
            found = {
                (before + way.syllables, way.rhyme)
                for before, _ in found
                for way in pronunciations(word)
                if not self.request.beats or keeps_beats(way, before, self.request.beats)
            }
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
