"""What a poem is asked to be, as lines of fixed text and gaps, and a check of a finished poem against that."""

import re
from dataclasses import dataclass

from hfrecipes.data.records import counted
from hfrecipes.errors import UserError
from hfrecipes.language.forms import Form, parse_form
from hfrecipes.language.lexicon import WORD, words
from hfrecipes.language.scansion import faults
from hfrecipes.limits import check_template

BLANK = "_"
_BLANK_INSIDE_WORD = re.compile(r"\S*(?:[^\W_]['’]?_|_['’]?[^\W_]|_['’]_)\S*")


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
    written = [line[0] for line in _join_wordless([[row] for row in _tidy(poem).split("\n")])]
    if asked.has_template and not asked.form.line_count and len(written) != len(asked.lines):
        found.append(f"the template has {len(asked.lines)} lines and the poem {len(written)}")
    written += [""] * (len(asked.lines) - len(written))
    for number, (verse, line) in enumerate(zip(written, asked.lines, strict=False), 1):
        pattern = WORD.pattern.join(re.escape(part) for part in line)
        if not asked.has_template and number == len(asked.lines):
            verse = "\n".join(written[number - 1 :])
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
