"""Verse forms, and the scansion that checks a poem against one or finds the one that describes it."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from itertools import pairwise
from string import ascii_uppercase
from typing import NamedTuple

from hfrecipes.errors import UserError
from hfrecipes.language.lexicon import PRIMARY, Pronunciation, pronunciations, rhymes, words
from hfrecipes.limits import MAX_POEM_LINES, MAX_SYLLABLES

_LINE = re.compile(r"([0-9]{1,4})(?:[-–]([0-9]{1,4}))?([A-Za-z])?")

# A longer poem's shape would be a long prompt that nobody asks for again.
_LONGEST_WRITTEN_OUT = 24
# Further apart than in ABCABC or a limerick, a rhyme is more likely chance.
_RHYME_REACH = 4

_LONGEST_MEASURED = 100_000
"""Characters. A longer poem is free verse."""


class Beats(NamedTuple):
    """Where a line's stresses fall: on syllable `first`, counted from 0, and on every `period`th after it."""

    period: int
    first: int

    def at(self, position: int) -> bool:
        return position % self.period == self.first

    def after(self, syllables: int) -> "Beats":
        return Beats(self.period, (self.first - syllables) % self.period)


METRES = {
    "iambic": (Beats(2, 1),),
    "trochaic": (Beats(2, 0),),
    "anapaestic": (Beats(3, 2), Beats(3, 1)),  # The first foot may lack a syllable, as in most limericks.
    "dactylic": (Beats(3, 0),),
}


@dataclass(frozen=True)
class Line:
    """What a form asks of one line."""

    fewest: int
    most: int
    rhyme: str = ""  # lines with the same letter rhyme

    @property
    def length(self) -> str:
        return str(self.most) if self.fewest == self.most else f"{self.fewest}-{self.most}"

    def __str__(self) -> str:
        return self.length + self.rhyme


@dataclass(frozen=True)
class Form:
    """The shape of a poem. With no `lines` it is free verse, of `free_lines` lines if that is set."""

    lines: tuple[Line, ...] = ()
    metre: str = ""
    name: str = ""
    free_lines: int | None = None

    @property
    def is_free(self) -> bool:
        return not self.lines

    @property
    def line_count(self) -> int | None:
        return len(self.lines) or self.free_lines

    @property
    def rhyme_groups(self) -> list[list[int]]:
        """The indices of the lines that rhyme together, for each letter that is used more than once."""
        groups: dict[str, list[int]] = {}
        for index, line in enumerate(self.lines):
            groups.setdefault(line.rhyme, []).append(index)
        return [group for letter, group in groups.items() if letter and len(group) > 1]

    def __str__(self) -> str:
        if self.is_free:
            return f"free:{self.free_lines}" if self.free_lines else "free"
        return self.name or " ".join([*map(str, self.lines), self.metre]).strip()


def parse_form(text: str) -> Form:
    """Read a form's name, `free`, `free:12`, or a shape such as `8A 6B 8A 6B`, which may end in a metre."""
    name = text.strip().lower()
    if name in NAMED_FORMS:
        return NAMED_FORMS[name]
    if free := re.fullmatch(r"free(?::\s*([1-9][0-9]{0,3}))?", name):
        return Form(free_lines=int(free[1]) if free[1] else None)
    if name[:1].isdigit():
        return _written_out(text)
    nearest = get_close_matches(name, [*NAMED_FORMS, "free"], n=1)
    hint = f" Did you mean {nearest[0]}?" if nearest and not name.startswith("free") else ""
    raise UserError(
        f"Unknown form {text!r}.{hint} Use {', '.join(NAMED_FORMS)}, free, free:12, "
        'or the syllables and rhyme of each line, as in "8A 6B 8A 6B".'
    )


def _written_out(text: str) -> Form:
    parts = text.replace(",", " ").split()
    metre = parts[-1].lower().replace("anapestic", "anapaestic")
    metre = metre if metre in METRES else ""
    lines = []
    if len(parts) > MAX_POEM_LINES:
        raise UserError(f"The form has {len(parts):,} lines, and the limit is {MAX_POEM_LINES:,}.")
    for part in parts[:-1] if metre else parts:
        match = _LINE.fullmatch(part)
        line = Line(int(match[1]), int(match[2] or match[1]), (match[3] or "").upper()) if match else None
        if line is None or not 1 <= line.fewest <= line.most <= MAX_SYLLABLES:
            raise UserError(
                f"Cannot read {part!r} in the form {text!r}. A line is 1 to {MAX_SYLLABLES} syllables "
                "and an optional rhyme letter, as in 8, 8A or 8-9A. "
                f"The last may be followed by one of {', '.join(METRES)}."
            )
        lines.append(line)
    return Form(tuple(lines), metre)


NAMED_FORMS = {
    name: replace(_written_out(shape), name=name)
    for name, shape in {
        "sonnet": "10A 10B 10A 10B 10C 10D 10C 10D 10E 10F 10E 10F 10G 10G iambic",
        "quatrain": "10A 10B 10A 10B iambic",
        "couplet": "10A 10A iambic",
        "limerick": "8-9A 8-9A 5-6B 5-6B 8-9A anapaestic",
        "haiku": "5 7 5",
    }.items()
}


@dataclass(frozen=True)
class Scan:
    """How a poem meets a form. A line that is missing fails everything asked of it."""

    syllables: tuple[bool, ...]  # one value for each line of the form
    metre: tuple[bool, ...]  # the same, and empty unless the form has a metre
    rhyme: dict[int, bool]  # for each line that has to rhyme with an earlier one


def verses(poem: str) -> list[str]:
    """The lines of a poem that hold a word, without their indents."""
    return [line.strip() for line in poem.split("\n") if words(line)]


def _keeps_beats(way: Pronunciation, position: int, beats: Beats) -> bool:
    """Whether a word that follows `position` syllables has its main stress on a beat. One syllable fits anywhere."""
    return way.syllables == 1 or all(beats.at(i) for i, level in enumerate(way.stress, position) if level == PRIMARY)


def readings(verse: str, metre: str = "") -> set[tuple[int, str]]:
    """The (syllables, rhyme) of every way to say a line, or only of the ways in a metre."""
    return {reading for beats in METRES.get(metre, [None]) for reading in readings_after(0, words(verse), beats)}


def readings_after(syllables: int, following: Sequence[str], beats: Beats | None) -> set[tuple[int, str]]:
    found = {(syllables, "")}
    for word in following:
        found = {
            (position + way.syllables, way.rhyme)
            for position, _ in found
            for way in pronunciations(word)
            if not beats or _keeps_beats(way, position, beats)
        }
    return found


def scan(poem: str, form: Form) -> Scan:
    """Compare each line of a poem with the form's line of the same number."""
    lines = verses(poem)
    lines += [""] * (len(form.lines) - len(lines))
    syllables, metre, sounds = [], [], []
    for verse, line in zip(lines, form.lines, strict=False):
        every = readings(verse)
        sized = {reading for reading in every if line.fewest <= reading[0] <= line.most}
        # One reading has to satisfy length, metre and rhyme together, but one fault should not count as three.
        metrical = (sized or every) & readings(verse, form.metre)
        syllables.append(bool(sized))
        metre.append(bool(verse and metrical))
        sounds.append({rhyme for _, rhyme in metrical or sized or every if rhyme})
    rhyme = {}
    for first, *others in form.rhyme_groups:
        shared, used = sounds[first], words(lines[first])[-1:]
        for index in others:
            ending = words(lines[index])[-1:]
            rhyme[index] = bool(shared & sounds[index]) and ending[0] not in used
            if rhyme[index]:
                shared, used = shared & sounds[index], used + ending
    return Scan(tuple(syllables), tuple(metre) if form.metre else (), rhyme)


def faults(poem: str, form: Form, free_of_metre: int = 0) -> list[str]:
    """Every way in which a poem breaks a form, as short sentences. The first few lines may be `free_of_metre`."""
    lines, result = verses(poem), scan(poem, form)
    if not lines:
        return ["the poem has no lines"]
    found = []
    if form.line_count not in (None, len(lines)):
        found.append(f"the poem has {len(lines)} line{'s' * (len(lines) != 1)}, not {form.line_count}")
    for index, (verse, line) in enumerate(zip(lines, form.lines, strict=False)):
        if not result.syllables[index]:
            counts = " or ".join(map(str, _lengths(verse)))
            found.append(f"line {index + 1} has {counts} syllables, not {line.length}")
        if form.metre and index >= free_of_metre and not result.metre[index]:
            found.append(f"line {index + 1} is not {form.metre}")
        if not result.rhyme.get(index, True):
            earlier = [i for i in range(index) if form.lines[i].rhyme == line.rhyme]
            partners = " and ".join(f"{words(lines[i])[-1]!r} (line {i + 1})" for i in earlier)
            found.append(f"line {index + 1} ends in {words(verse)[-1]!r}, which does not rhyme with {partners}")
    return found


def measure(poem: str) -> Form:
    """The form to label a training poem with: a named one, else its shape written out, else free verse.

    Poets elide syllables, add feminine endings and rhyme by an older ear. So a poem with the right number of lines
    takes a name when three quarters of its lines are within one syllable, more than half of its rhymes agree in sound
    or in their last two letters, and (if the form has a metre) a third of its lines scan.
    """
    if len(poem) > _LONGEST_MEASURED:
        return Form()
    lines = verses(poem)
    for form in NAMED_FORMS.values():
        if _resembles(lines, form):
            return form
    return _shape(lines) or Form(free_lines=len(lines) or None)


def _lengths(verse: str) -> list[int]:
    return sorted({syllables for syllables, _ in readings(verse)})


def _resembles(lines: Sequence[str], form: Form) -> bool:
    if len(lines) != form.line_count:
        return False
    close = sum(
        any(line.fewest - 1 <= length <= line.most + 1 for length in _lengths(verse))
        for verse, line in zip(lines, form.lines, strict=True)
    )
    ends = [words(verse)[-1] for verse in lines]
    pairs = [(ends[i], ends[j]) for group in form.rhyme_groups for i, j in pairwise(group)]
    rhymed = sum(rhymes(first, second) or first[-2:] == second[-2:] for first, second in pairs)
    metrical = sum(bool(readings(verse, form.metre)) for verse in lines)
    return 4 * close >= 3 * len(lines) and (not pairs or 2 * rhymed > len(pairs)) and 3 * metrical >= len(lines)


def _shape(lines: Sequence[str]) -> Form | None:
    """The exact shape of a regular poem: half its lines rhyme and keep to two lengths, or all have one length."""
    if not 2 <= len(lines) <= _LONGEST_WRITTEN_OUT:
        return None
    options = [_lengths(verse) for verse in lines]
    votes = Counter(length for lengths in options for length in lengths)
    lengths = [max(option, key=votes.__getitem__) for option in options]
    letters = _rhyme_letters([words(verse)[-1] for verse in lines])
    two_lengths = any(
        all(min(abs(length - short), abs(length - long)) <= 1 for length in lengths)
        for short in set(lengths)
        for long in set(lengths)
    )
    rhymed = 2 * sum(map(bool, letters)) >= len(lines) and two_lengths
    blank = len(lines) >= 4 and len(set(lengths)) == 1
    if max(lengths) > MAX_SYLLABLES or len(lengths) >= MAX_POEM_LINES or not (rhymed or blank):
        return None
    return Form(tuple(Line(length, length, letter) for length, letter in zip(lengths, letters, strict=True)))


def _rhyme_letters(ends: Sequence[str]) -> list[str]:
    groups: list[list[int]] = []
    for index, word in enumerate(ends):
        for group in groups:
            if index - group[-1] <= _RHYME_REACH and all(rhymes(word, ends[other]) for other in group):
                group.append(index)
                break
        else:
            groups.append([index])
    rhyming = [group for group in groups if len(group) > 1]
    letters = {index: letter for letter, group in zip(ascii_uppercase, rhyming, strict=False) for index in group}
    return [letters.get(index, "") for index in range(len(ends))]
