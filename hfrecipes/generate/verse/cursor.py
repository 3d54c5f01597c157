"""Follows a poem through its plan token by token, and says which tokens keep it possible to finish.

An option is offered only if the tokens left after it cover a known way to the end, so there is no dead end. Matters of
taste (no repeats, common rhymes) narrow the options further, and give way whenever they would leave none.
"""

import codecs
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from math import inf

import numpy as np

from hfrecipes.errors import UserError
from hfrecipes.generate.constraint import MOST_OWED, Vocabulary, bytes_owed
from hfrecipes.generate.verse.line import END, START, Ending, Gap, Text, WordChoice, word_numbers
from hfrecipes.generate.verse.plan import Outline, PoemPlan
from hfrecipes.generate.verse.spelling import Spelling, VerseSpeller, diction
from hfrecipes.language.lexicon import FUNCTION_WORDS, words

_NOTHING = np.zeros(0, dtype=int)
# Any word of one syllable may take a beat, but a reader does not hear an iamb when one of these does.
_NEVER_STRESSED = ("the", "a", "an", "my", "thy", "your", "his", "its", "their")
_ECHO = 16  # words, about two lines, within which a content word is not used again

_LETTER = re.compile(r"[^\W_]")
# Control characters, and what some programs take for a line break, would make the line count a matter of opinion.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f\x85\u2028\u2029]")
_WIND_DOWN = 3  # words' worth of tokens in which a line that has run out of room may finish its last word


@dataclass(frozen=True)
class _PartialLine:
    """A poem up to the end of a word or of a fixed text."""

    line: int
    ending: Ending
    rhymes: Mapping[int, int]  # group → rhyme class
    endings: tuple[str, ...]  # each line's last word, where it is known
    reserve: float  # the tokens set aside for later lines
    words: tuple[str, ...] = ()
    node: int = START
    position: int = 0

    @property
    def syllables_left(self) -> float:
        """Until the line is long enough."""
        length = self.ending.graph.request.length
        return length.fewest - self.position if length else inf


@dataclass(frozen=True)
class _InText:
    draft: _PartialLine
    edge: Text
    position: int  # after the text
    generated: int = 0


@dataclass(frozen=True)
class _InWord:
    draft: _PartialLine
    edge: Gap
    choice: WordChoice
    avoided: np.ndarray
    tokens: np.ndarray


# The same tokens can have several readings: " sun" may be a word, a line's last word, or half of " sun|lit".
# A bare draft is a finished poem.
_Reading = _InText | _InWord | _PartialLine


@dataclass(frozen=True)
class FormCursor:
    """The cursor of a poem with a form or a template."""

    plan: PoemPlan
    left: int  # tokens, not counting the end token
    readings: tuple[_Reading, ...] = ()

    @classmethod
    def begin(cls, plan: PoemPlan, left: int) -> "FormCursor":
        ending = plan.ending(0, plan.settled, plan.fixed_endings)
        draft = _PartialLine(0, ending, plan.settled, plan.fixed_endings, plan.reserve(1, plan.settled))
        return cls(plan, left, tuple(cls(plan, left)._options(draft)))

    @cached_property
    def _drafts(self) -> list[_PartialLine]:
        return [reading if isinstance(reading, _PartialLine) else reading.draft for reading in self.readings]

    @cached_property
    def line(self) -> int:
        """The index of the line being written. The last line goes on until the end token."""
        return max((draft.line for draft in self._drafts), default=0)

    @cached_property
    def near_end(self) -> bool:
        """Whether the line lacks at most one syllable."""
        return any(draft.syllables_left <= 1 for draft in self._drafts)

    @property
    def words(self) -> tuple[str, ...]:
        return max((draft.words for draft in self._drafts), key=len, default=())

    @property
    def between_far_beats(self) -> bool:
        """Whether the last syllable was one of the two light ones of an anapaest or a dactyl."""
        draft = max(self._drafts, key=lambda draft: len(draft.words))
        beats = draft.ending.graph.request.beats
        return bool(beats and beats.period == 3 and draft.position and not beats.at(draft.position - 1))

    @property
    def may_end(self) -> bool:
        return any(isinstance(reading, _PartialLine) for reading in self.readings)

    def allowed(self) -> list[np.ndarray]:
        fixed = [reading.edge.spelling[reading.generated] for reading in self.readings if isinstance(reading, _InText)]
        return [np.array(fixed, dtype=int), *(one.tokens for one in self.readings if isinstance(one, _InWord))]

    def after(self, token: int) -> "FormCursor":
        later = FormCursor(self.plan, self.left - 1)
        readings = [reading for earlier in self.readings for reading in later._read(earlier, token)]
        return FormCursor(self.plan, later.left, tuple(readings))

    def _read(self, reading: _Reading, token: int) -> Iterator[_Reading]:
        if isinstance(reading, _InText) and token == reading.edge.spelling[reading.generated]:
            if reading.generated + 1 < len(reading.edge.spelling):
                yield replace(reading, generated=reading.generated + 1)
            else:
                yield from self._after_text(reading)
        elif isinstance(reading, _InWord) and _holds(reading.tokens, token):
            word, longer = reading.choice.after(token, reading.avoided)
            if word is not None:
                yield from self._options(self._after_word(reading.draft, reading.edge, word))
            if longer is not None:
                yield _InWord(reading.draft, reading.edge, longer, reading.avoided, longer.tokens(_NOTHING))

    def _after_text(self, text: _InText) -> list[_Reading]:
        words = text.draft.words + text.edge.words
        return self._options(replace(text.draft, node=text.edge.target, position=text.position, words=words))

    def _after_word(self, draft: _PartialLine, gap: Gap, word: int) -> _PartialLine:
        text, line = diction().texts[word].lower(), draft.line
        position = draft.position + (int(diction().syllables[word]) if draft.ending.graph.request.length else 0)
        draft = replace(draft, node=gap.target, position=position, words=(*draft.words, text))
        if gap.last:
            draft = replace(draft, endings=(*draft.endings[:line], text, *draft.endings[line + 1 :]))
            if self._opens_rhyme(draft):
                rhymes = {**draft.rhymes, line: int(diction().rhyme_class[word])}
                draft = replace(draft, rhymes=rhymes, reserve=self.plan.reserve(line + 1, rhymes))
        return draft

    def _opens_rhyme(self, draft: _PartialLine) -> bool:
        return draft.line in self.plan.groups and self.plan.groups[draft.line][0] not in draft.rhymes

    def _options(self, draft: _PartialLine) -> list[_Reading]:
        if draft.node == END:
            line = draft.line + 1
            if line == len(self.plan.graphs):
                return [draft]
            ending = self.plan.ending(line, draft.rhymes, draft.endings)
            reserve = self.plan.reserve(line + 1, draft.rhymes)
            draft = _PartialLine(line, ending, draft.rhymes, draft.endings, reserve, draft.words)
        return list(self._edges(draft, tasteful=True)) or list(self._edges(draft, tasteful=False))

    def _edges(self, draft: _PartialLine, tasteful: bool) -> Iterator[_Reading]:
        ending, graph, left = draft.ending, draft.ending.graph, self.left - draft.reserve
        repeats = _repeats(draft.words) if tasteful else _NOTHING
        beats = graph.request.beats
        on_beat = beats if tasteful and beats and beats.at(draft.position) else None
        for edge in graph.edges[draft.node]:
            if isinstance(edge, Text):
                if tasteful and edge.pause and draft.syllables_left < edge.pause:
                    continue
                for position in graph.positions_after(edge, draft.position):
                    if len(edge.spelling) + ending.need(edge.target, position) <= left:
                        text = _InText(draft, edge, position)
                        yield from [text] if edge.spelling else self._after_text(text)
                continue
            if edge.last:
                choice = ending.last_words(edge, draft.position, left, tasteful)
            else:
                slot = graph.slot(edge, draft.position)
                limits = {count: left - ending.need(edge.target, draft.position + count) for count in slot.cheapest}
                choice = slot.within(limits, tasteful)
            if choice is not None:
                avoided = self._stale_endings(draft, repeats) if edge.last and tasteful else repeats
                avoided = np.concatenate([avoided, _too_light(on_beat.period)]) if on_beat else avoided
                if len(tokens := choice.tokens(avoided)):
                    yield _InWord(draft, edge, choice, avoided, tokens)

    def _stale_endings(self, draft: _PartialLine, repeats: np.ndarray) -> np.ndarray:
        """No word ends two lines, which also rules out a repeated line, and a new rhyme takes a new sound."""
        taken = draft.rhymes.values() if self._opens_rhyme(draft) else ()
        return np.concatenate([repeats, word_numbers(draft.endings), *map(_members, taken)])


def _repeats(words: tuple[str, ...]) -> np.ndarray:
    """The last word, recent content words, and any word that would repeat a run of three."""
    recent = [word for word in words[-_ECHO:] if word not in FUNCTION_WORDS]
    runs = [words[i + 2] for i in range(len(words) - 2) if words[i + 1] == words[-1] and words[i] == words[-2]]
    return word_numbers([*words[-1:], *recent, *runs])


@cache
def _too_light(period: int) -> np.ndarray:
    """Between beats that are three syllables apart, a reader finds the next only if it is a word of weight."""
    light = word_numbers(_NEVER_STRESSED if period == 2 else sorted(FUNCTION_WORDS))
    return light[diction().syllables[light] == 1]


@cache
def _members(rhyme_class: int) -> np.ndarray:
    return np.flatnonzero(diction().rhyme_class == rhyme_class) if rhyme_class >= 0 else _NOTHING


def _holds(tokens: np.ndarray, token: int) -> bool:
    index = tokens.searchsorted(token)
    return bool(index < len(tokens) and tokens[index] == token)


class _LineTokens:
    """The vocabulary by what a token does to the line count. One that both writes and breaks a line is never used."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        texts = [piece.decode(errors="replace") if piece else "\0" for piece in vocabulary.pieces]
        usable = np.array([not _CONTROL.search(text) and "\ufffd" not in text for text in texts])
        self._fragments = {token: vocabulary.piece(token) for token, text in enumerate(texts) if "\ufffd" in text}
        self._fitting: dict[bytes, np.ndarray] = {}
        letter = np.array([bool(_LETTER.search(text)) for text in texts])
        newline = np.array([("\n" in text) for text in texts])
        spaced = np.array([text[0].isspace() for text in texts])
        apart = np.array([not (text[0].isalnum() or text[0] in "'’") for text in texts])
        # Keyed by whether the token must not join the word before it.
        self.inline = {False: np.flatnonzero(usable & ~newline), True: np.flatnonzero(usable & ~newline & apart)}
        self.words = np.flatnonzero(usable & ~newline & letter)
        self.unspaced = np.flatnonzero(usable & ~newline & ~spaced)
        self.breaks = np.flatnonzero(usable & newline & ~letter & apart)
        self.wind_down = _WIND_DOWN * (1 if (usable & letter & spaced).any() else 4)

    def fragments(self, pending: bytes) -> np.ndarray:
        """Tokens that validly begin or continue a character. Some decoders lose a newline beside a bad byte."""
        if pending not in self._fitting:
            found = []
            for token, piece in self._fragments.items():
                text, overruns = (pending + piece).decode(errors="ignore"), pending and max(piece) >= 0xC0
                if bytes_owed(pending + piece) <= MOST_OWED and not (overruns or "\n" in text or _CONTROL.search(text)):
                    found.append(token)
            self._fitting[pending] = np.array(found, dtype=int)
        return self._fitting[pending]


_kinds = lru_cache(maxsize=4)(_LineTokens)


@dataclass(frozen=True)
class FreeCursor:
    """Paces a counted poem so that every line has room. An uncounted one runs until the model ends it."""

    vocabulary: Vocabulary
    count: int | None
    forced: Spelling  # what remains of the start
    left: int  # tokens, not counting the end token
    line: int = 0
    text: bytes = b""  # since the last line with a word was finished
    spent: int = 0  # tokens in that text
    just_forced: bool = False

    @classmethod
    def begin(cls, speller: VerseSpeller, asked: Outline, left: int) -> "FreeCursor":
        count = asked.form.line_count
        if count != 1:
            speller.spell("\n")
        if not len(_kinds(speller.vocabulary).words):
            raise UserError("The model's tokenizer cannot write words. Use another model.")
        closed = bool(asked.lines) and not asked.unfinished
        start = speller.spell(asked.fixed_text + "\n" if closed else asked.fixed_text)
        return cls(speller.vocabulary, count, start, left)

    @property
    def need(self) -> int:
        """The start, then a word for each line and a break between lines."""
        cursor = self
        for token in self.forced:
            cursor = cursor.after(token)
        return len(self.forced) + (not cursor._has_word) + 2 * cursor._later_lines

    @property
    def _has_word(self) -> bool:
        return bool(words(self.text.decode(errors="replace")))

    @property
    def _pending(self) -> bytes:
        """The bytes of a character that is not complete yet."""
        return self.text[codecs.utf_8_decode(self.text, "replace", False)[1] :]

    @property
    def _later_lines(self) -> int:
        return self.count - self.line - 1 if self.count else 0

    @property
    def may_end(self) -> bool:
        if self.forced or self._pending:
            return False
        return self._has_word and not self._later_lines if self.count else self._has_word or self.line > 0

    def allowed(self) -> list[np.ndarray]:
        kinds = _kinds(self.vocabulary)
        if self.forced:
            return [np.array(self.forced[:1])]
        if self._pending:
            return [kinds.fragments(self._pending)]
        apart = self.just_forced and self.text.decode(errors="replace")[-1:].isalnum()
        spare = self.left - 2 * self._later_lines
        # A character can take four tokens.
        inline = [kinds.inline[apart], *([kinds.fragments(b"")] if spare > 4 and not apart else [])]
        if not self.count:
            return [*inline, kinds.breaks]
        if not self._has_word:
            if spare <= kinds.wind_down or len(self.text) > 8:  # more than a stanza break and an indent
                return [kinds.words]
            return [*inline, *([] if self.text else [kinds.breaks])]
        breaks = [kinds.breaks] if self._later_lines else []
        if spare <= 0:
            return breaks
        # A line may run on until it is twice as long as the later ones could be.
        crowded = self.spent * self._later_lines > 2 * self.left
        if (crowded or spare <= kinds.wind_down) and not apart:
            return [kinds.unspaced, *breaks]
        return [*inline, *breaks]

    def after(self, token: int) -> "FreeCursor":
        line, text = self.line, self.text
        for part in self.vocabulary.piece(token).splitlines(keepends=True):
            text += part
            if part.endswith(b"\n") and words(text.decode(errors="replace")):
                line, text = line + 1, b""
        spent = self.spent + 1 if line == self.line else 0
        forced, left = self.forced, self.left - 1
        return FreeCursor(self.vocabulary, self.count, forced[1:], left, line, text, spent, bool(forced))


Cursor = FormCursor | FreeCursor
"""A poem so far, which beams can share. It says which tokens are `allowed`, and whether the poem `may_end`."""
