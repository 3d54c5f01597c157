"""What a poem is asked to be, laid out as lines with their rhymes, and the check of a finished poem against that."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import inf

from hfrecipes.data.records import counted
from hfrecipes.errors import UserError
from hfrecipes.generate.verse.line import (
    START,
    Ending,
    LineGraph,
    LineRequest,
    answer_costs,
    answering,
    opening,
    unrhymed,
)
from hfrecipes.generate.verse.spelling import VerseSpeller, diction
from hfrecipes.language.forms import METRES, Form, Line, faults, parse_form, readings
from hfrecipes.language.lexicon import WORD, pronunciations, words
from hfrecipes.limits import check_template

BLANK = "_"
_BLANK_INSIDE_WORD = re.compile(r"\S*(?:[^\W_]['’]?_|_['’]?[^\W_]|_['’]_)\S*")

_graph = lru_cache(maxsize=256)(LineGraph)


@dataclass(frozen=True)
class VerseRequest:
    """One poem to write. With both `start` and `template`, the template holds the lines after the start's."""

    form: str | Form | None = None  # None is free verse
    template: str | None = None  # each _ is one word left to the model, and the rest is kept
    start: str | None = None  # opening lines or words, which count toward the form


@dataclass(frozen=True)
class Outline:
    """A request, parsed. A line is its fixed texts, with one blank between each two of them."""

    form: Form
    lines: tuple[tuple[str, ...], ...]  # the lines that the start and the template give
    has_template: bool
    unfinished: bool  # the last of those lines is a start that the model may go on with

    @property
    def free_of_metre(self) -> int:
        """How many lines are kept even if they do not scan. A limerick's bounce is asked only of the model."""
        return len(self.lines) if self.form.name == "limerick" else 0

    @property
    def fixed_text(self) -> str:
        return "\n".join(BLANK.join(line) for line in self.lines)


def outline(request: str | Form | VerseRequest) -> Outline:
    """Parse a request, or the form that stands for one."""
    if not isinstance(request, VerseRequest):
        request = VerseRequest(request)
    form = parse_form(request.form) if isinstance(request.form, str) else request.form or Form()
    start, template = _tidy(request.start), _tidy(request.template)
    check_template(f"{start}\n{template}".strip())
    if joined := _BLANK_INSIDE_WORD.search(template):
        raise UserError(f"The template has {joined[0]!r}, but a _ stands for a whole word. Put a space beside it.")
    template = re.sub("(?<=_)(?=_)", " ", template)
    rows = [[row] for row in start.split("\n") if start] + [
        row.split(BLANK) for row in template.split("\n") if template
    ]
    lines = _join_wordless(rows)
    if rows and not lines:
        raise UserError("The start or template has neither a word nor a _.")
    if template and form.line_count not in (None, len(lines)):
        given = "The start and the template have" if start else "The template has"
        raise UserError(f"{given} {counted(len(lines), 'line')}, but the form has {form.line_count}.")
    if len(lines) > (form.line_count or len(lines)):
        raise UserError(f"The start has {len(lines)} lines, but the form has {form.line_count}.")
    unfinished = not template and bool(words((request.start or "").rpartition("\n")[2]))
    return Outline(form, lines, bool(template), unfinished)


def broken(poem: str, request: str | Form | VerseRequest) -> list[str]:
    """Every way in which a poem fails its form, template or start, judged from the text alone."""
    asked = outline(request)
    found = faults(poem, asked.form, asked.free_of_metre)
    generated = [line[0] for line in _join_wordless([[row] for row in _tidy(poem).split("\n")])]
    if asked.has_template and not asked.form.line_count and len(generated) != len(asked.lines):
        found.append(f"the template has {len(asked.lines)} lines and the poem {len(generated)}")
    generated += [""] * (len(asked.lines) - len(generated))
    for number, (verse, line) in enumerate(zip(generated, asked.lines, strict=False), 1):
        pattern = WORD.pattern.join(re.escape(part) for part in line)
        if not asked.has_template and number == len(asked.lines):
            verse = "\n".join(generated[number - 1 :])
            if asked.unfinished:
                pattern += r"(?![^\W_]).*" if line[-1][-1].isalnum() else ".*"
            else:
                pattern += r"(\n.*)?"
        if not re.fullmatch(pattern, verse, re.DOTALL):
            found.append(f"line {number} does not keep {BLANK.join(line).strip()!r}")
    return found


def _tidy(text: str | None) -> str:
    return "\n".join(row.rstrip() for row in (text or "").strip().splitlines())


def _join_wordless(rows: list[list[str]]) -> tuple[tuple[str, ...], ...]:
    """A stanza break or a rule is no line of verse, so it joins the next line's text, or else the last line's."""
    lines: list[list[str]] = []
    waiting: list[str] = []
    for first, *rest in rows:
        if rest or words(first):
            lines.append(["\n".join([*waiting, first]), *rest])
            waiting = []
        else:
            waiting.append(first)
    if lines:
        lines[-1][-1] = "\n".join([lines[-1][-1], *waiting])
    return tuple(map(tuple, lines))


class PoemPlan:
    """The lines of one poem. A rhyme group is known by the index of its first line."""

    def __init__(self, speller: VerseSpeller, asked: Outline, finish_start: bool = False) -> None:
        self._speller = speller
        self._requests = _line_requests(speller, asked, finish_start)
        for index, request in enumerate(self._requests):
            if unrhymed(_graph(speller, request)).need(START, 0) == inf:
                raise UserError(_why_not(index, request, asked.form.metre))
        self.fixed_endings = tuple(request.fixed_ending or "" for request in self._requests)
        self.groups = {index: group for group in asked.form.rhyme_groups for index in group}
        self.settled: dict[int, int] = {}  # group → rhyme class
        for group in asked.form.rhyme_groups:
            if any(self.fixed_endings[index] for index in group):
                self._settle(group)
        self.graphs = [_graph(speller, request) for request in self._requests]
        for group in asked.form.rhyme_groups:
            if group[0] not in self.settled and self.ending(group[0], {}, self.fixed_endings).need(START, 0) == inf:
                raise UserError(f"No rhyming words fit the blanks that end {_name(group)}. Change their number.")
        self.need = int(self.reserve(0, self.settled))

    def ending(self, line: int, rhymes: Mapping[int, int], endings: Sequence[str]) -> Ending:
        """How a line may end, given the rhyme classes and the last words that are known when it begins."""
        graph, group = self.graphs[line], self.groups.get(line)
        if group is None or self.fixed_endings[line]:
            return unrhymed(graph)
        if group[0] in rhymes:
            return answering(graph, rhymes[group[0]], tuple(endings[index] for index in group if endings[index]))
        return opening(graph, tuple(self.graphs[index] for index in group[1:]))

    def reserve(self, first: int, rhymes: Mapping[int, int]) -> float:
        """The tokens that are sure to write the lines from `first` on. An unopened rhyme counts at its first line."""
        total = 0.0
        for line in range(first, len(self.graphs)):
            group = self.groups.get(line)
            if group is None or self.fixed_endings[line] or (line == group[0] and line not in rhymes):
                total += self.ending(line, {}, self.fixed_endings).need(START, 0)
            elif group[0] in rhymes:
                total += self._answer_cost(line, rhymes[group[0]])
        return total

    def _answer_cost(self, line: int, rhyme_class: int) -> float:
        group = self.groups[line]
        fixed = tuple(self.fixed_endings[index] for index in group if self.fixed_endings[index])
        graph = _graph(self._speller, self._requests[line])
        return answer_costs(graph, len(group) - len(fixed), fixed)[rhyme_class] if rhyme_class >= 0 else inf

    def _settle(self, group: Sequence[int]) -> None:
        """Give a group with fixed last words the sound that they share and that its other lines can answer."""
        fixed = {index: self.fixed_endings[index] for index in group if self.fixed_endings[index]}
        listed = " and ".join(map(repr, fixed.values()))
        if len(set(fixed.values())) < len(fixed):
            raise UserError(f"A word does not rhyme with itself, but {_name(list(fixed))} end in {listed}.")

        def fixed_cost(sound: str) -> float:
            graphs = (_graph(self._speller, replace(self._requests[index], rhyme=sound)) for index in fixed)
            return sum(unrhymed(graph).need(START, 0) for graph in graphs)

        def answer_cost(sound: str) -> float:
            rhyme_class = diction().rhyme_classes.get(sound, -1)
            return sum(self._answer_cost(index, rhyme_class) for index in group if index not in fixed)

        ways = pronunciations(next(iter(fixed.values())))
        sounds = [way.rhyme for way in ways if way.rhyme and fixed_cost(way.rhyme) < inf]
        if not sounds and len(fixed) > 1:
            raise UserError(f"The form rhymes {_name(list(fixed))}, but {listed} do not rhyme. Change one of them.")
        sound = next((sound for sound in sounds if answer_cost(sound) < inf), None)
        if sound is None:
            others = _name([index for index in group if index not in fixed])
            raise UserError(f"Too few words rhyme with {listed} and fit {others}. End on another word.")
        self.settled[group[0]] = diction().rhyme_classes.get(sound, -1)
        for index in fixed:
            self._requests[index] = replace(self._requests[index], rhyme=sound)


@lru_cache(maxsize=256)
def plan(speller: VerseSpeller, asked: Outline) -> PoemPlan:
    """Plan a poem. A start whose last line is long enough ends that line, unless only writing on can keep the form."""
    if asked.unfinished:
        length = asked.form.lines[len(asked.lines) - 1]
        counts = [count for count, _ in readings(asked.lines[-1][0])]
        if max(counts) >= length.fewest:
            try:
                return PoemPlan(speller, asked, finish_start=True)
            except UserError:
                if min(counts) >= length.most:
                    raise
    return PoemPlan(speller, asked)


def _line_requests(speller: VerseSpeller, asked: Outline, finish_start: bool) -> list[LineRequest]:
    form, requests = asked.form, []
    count = form.line_count or len(asked.lines)
    for index in range(count):
        # Without its letter, a line shares its graph and masks with every other of its length.
        length = replace(form.lines[index], rhyme="") if form.lines else None
        given = index < len(asked.lines)
        request = LineRequest(asked.lines[index] if given else ("",), length, None, index == count - 1)
        if not given:
            request = replace(request, more_words=True)
        elif asked.unfinished and index == len(asked.lines) - 1:
            more_marks = finish_start and request.parts[0][-1].isalnum()
            request = replace(request, more_words=not finish_start, more_marks=more_marks)
        requests.append(_in_metre(speller, request, form.metre, index < asked.free_of_metre))
    return requests


def _in_metre(speller: VerseSpeller, request: LineRequest, metre: str, may_do_without: bool) -> LineRequest:
    """The first way of placing the beats that the line's fixed text allows."""
    if not (metre and request.length):
        return request
    ways = [replace(request, beats=beats) for beats in METRES[metre]]
    if metre == "anapaestic":  # It leads up to a beat, so a line should end on one.
        counts = range(request.length.fewest, request.length.most + 1)
        rising = [(count, beats) for count in counts for beats in METRES[metre] if beats.at(count - 1)]
        ways = [replace(request, length=Line(count, count), beats=beats) for count, beats in rising] + ways
    if may_do_without:
        ways.append(request)
    return next((way for way in ways if _graph(speller, way).routes(START, 0)), ways[-1])


def _why_not(index: int, request: LineRequest, metre: str) -> str:
    length, text = request.length, BLANK.join(request.parts).strip()
    fixed = " ".join(request.parts)
    counts = sorted({count for count, _ in readings(fixed)})
    blanks = len(request.parts) - 1
    if length is None or not (words(fixed) or blanks):
        return f"The model's tokenizer cannot write enough English words for line {index + 1}."
    line = f"Line {index + 1}, {text!r},"
    if request.fixed_ending and not blanks and not any(length.fewest <= count <= length.most for count in counts):
        found = f"{' or '.join(map(str, counts))} syllable{'s' * (counts != [1])}"
        return f"{line} has {found}, but the form asks for {length.length}."
    if counts[0] + blanks > length.most:
        return f"{line} has at least {counts[0] + blanks} syllables, but the form asks for {length.length}."
    if not blanks:
        return f'{line} is not {metre}. Reword it, or write the form out without metre, as in "10A 10B 10A 10B".'
    return f"{line} cannot be filled to {f'{length.length} {metre}'.strip()} syllables. Add or move a _."


def _name(lines: Sequence[int]) -> str:
    return f"line{'s' * (len(lines) > 1)} {' and '.join(str(index + 1) for index in lines)}"
