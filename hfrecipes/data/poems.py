"""Reads poems from plain text: one a file, one a line, or many in a file cut at titles, rules or blank lines."""

import os
import re
import textwrap
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from pathlib import Path
from typing import Literal

from hfrecipes.data.decoding import TextFile
from hfrecipes.data.plain import joined, one_record, read_lines
from hfrecipes.data.records import File, Part, Record, Request, Unusable, counted, listing
from hfrecipes.data.spec import Data, Row
from hfrecipes.errors import UserError
from hfrecipes.limits import MAX_INPUT_CHARACTERS, check_template

_RECORD = re.compile(r"(.*?)<s1>(.*?)<s2>(.*)")
_VERSE_END = re.compile(r"</s>|<eos>")
_RULE = re.compile(r"([-*=_~#—•·] *){3,}|\[Illustration.*\]|%|<\|endoftext\|>")
_HEADING = re.compile(r"#{1,6} +(.+?)[ #]*|Title: *(.+)|\*\*([^*]+)\*\*|《(.+)》")
_NUMERAL = re.compile(r"((Sonnet|Poem|No\.) +)?([IVXLC]{1,9}|\d{1,4})\.?")
_NOT_A_POEM = re.compile(r"(original |table of )?(dedication|contents|preface|introduction|index)\.?", re.IGNORECASE)
_BOOK_CREDIT = re.compile(r"Produced by |E-text prepared by |Note: Project Gutenberg")
_SMALL_WORDS = {"a", "an", "and", "at", "by", "for", "from", "in", "of", "on", "the", "to", "with"}
# With fewer marks than one to this many stanzas, they head a book's parts and not its poems.
_MOST_STANZAS = 15


@dataclass(frozen=True)
class _Paragraph:
    """Lines with no blank line among them."""

    kind: Literal["verse", "title", "rule"]
    line: int
    text: str
    blank_lines_above: int


def has_records(text: TextFile) -> bool:
    return _RECORD.match(text.head(10_000).lstrip()) is not None


def read_poems(text: TextFile, request: Request) -> Part:
    if has_records(text):
        return _read_records(text, request)
    body = request.main_column
    title = next((name for name in ("title", "tune") if name in request.spec.columns), "title")
    first_line = text.head(10_000).lstrip().partition("\n")[0]
    if _VERSE_END.search(first_line) or request.spec.cut_at == "lines":
        return read_lines(text, request, _verses)
    if text.file.in_folder and request.spec.cut_at is None:
        stem = Path(text.file.path.name.removesuffix(".gz")).stem
        return one_record(text.name, {body: joined(text.chunks(), "", text.name), title: stem})

    cut = _choose_cut(text, request)
    headings = [block.text for block in _blocks(text) if block.kind == "title"]

    def records() -> Iterator[Record]:
        count, used = 0, set()
        for heading, stanzas in _poems(text, cut):
            place = f"{text.name}, line {stanzas[0].line}"
            poem = textwrap.dedent(joined((stanza.text for stanza in stanzas), "\n\n", place))
            unwanted = "not a poem" if _NOT_A_POEM.fullmatch(heading or "") else None
            count += not unwanted
            used.add(heading)
            yield Record({body: poem, title: heading}, place, unwanted=unwanted)
        other = "blank_lines" if cut == "titles and rules" else "lines" if count == 1 else "titles"
        request.tell(f"{text.name}: cut at {cut} into {counted(count, 'poem')}. If wrong, try data.cut_at={other}.")
        if unused := [heading for heading in headings if heading not in used]:
            request.tell(f"{text.name}: left out headings with no poem below them: {listing(unused, 3)}")

    return Part(text.name, [body, title] if headings else [body], records, plain=True)


def _verses(line: str) -> list[str]:
    return [verse.strip() for verse in _VERSE_END.split(line) if verse.strip()]


def _read_records(text: TextFile, request: Request) -> Part:
    def cells_of(line: str) -> Row | None:
        if match := _RECORD.match(line):
            return dict(zip(columns, (match[1], match[2], _verses(match[3])), strict=True))
        if line.strip():
            raise Unusable("it is not of the form author<s1>tune<s2>line</s>line")
        return None

    columns = ["author", "tune" if "tune" in request.spec.columns else "title", request.spec.required[0]]
    return Part(text.name, columns, lambda: text.records(cells_of), plain=True)


def _runs(text: TextFile) -> Iterator[_Paragraph]:
    """Blocks before any is known to be a title, unless it is marked as one."""
    lines: list[str] = []
    first = gap = 0
    for number, line in enumerate(map(str.rstrip, text.lines()), 1):
        bare = line.strip()
        heading = _HEADING.fullmatch(bare) if len(bare) < 200 else None
        rule = _RULE.fullmatch(bare)
        if bare and not heading and not rule:
            first = first if lines else number
            lines.append(line)
            continue
        if rule and len(lines) == 1 and set(bare) in ({"-"}, {"="}) and abs(len(bare) - len(lines[0])) < 40:
            yield _Paragraph("title", first, lines.pop().strip(), gap)  # An underlined title.
            gap = 0
            continue
        if lines:
            yield _Paragraph("verse", first, "\n".join(lines), gap)
            lines, gap = [], 0
        if rule:
            yield _Paragraph("rule", number, bare, gap)
        elif heading:
            yield _Paragraph("title", number, heading[heading.lastindex or 0], gap)
        gap = 0 if bare else gap + 1
    if lines:
        yield _Paragraph("verse", first, "\n".join(lines), gap)


def _blocks(text: TextFile) -> Iterator[_Paragraph]:
    # Where most blocks are one line long, as with double spacing or a poem a line, standing alone marks no title.
    lengths = Counter("\n" in block.text for block in _runs(text) if block.kind == "verse")
    lone_lines_are_titles = lengths[False] <= 3 * lengths[True]
    # One line in title case may be verse. Many, each at the head of a block, are titles.
    headed = sum(_starts_with_title(block) for block in _runs(text) if block.kind == "verse")
    first_lines_are_titles = headed > 1 and headed * 4 >= lengths[True]
    previous = None
    for block, following in pairwise(chain(_runs(text), [None])):
        assert block is not None
        first, _, rest = block.text.partition("\n")
        first = first.strip()
        if block.kind == "verse" and _BOOK_CREDIT.match(first):
            continue
        if block.kind == "verse" and len(first) <= 60 and not first.endswith((",", ";", "，", "。", "；")):
            marked = _NUMERAL.fullmatch(first) or (first.isupper() and not rest.isupper())
            marked = marked or (first_lines_are_titles and _starts_with_title(block))
            heads_verse = following is not None and following.kind == "verse" and "\n" in following.text
            ends_poem = previous == "verse" and block.blank_lines_above == 1 and not heads_verse
            if not rest and (marked or (lone_lines_are_titles and not ends_poem)) and _reads_as_title(first):
                block = replace(block, kind="title", text=first)
            elif rest and marked and previous != "title":
                yield replace(block, kind="title", text=first)
                block = _Paragraph("verse", block.line + 1, rest, 0)
        previous = block.kind
        yield block


def _starts_with_title(block: _Paragraph) -> bool:
    first, *rest = (line.strip() for line in block.text.split("\n"))
    if len(rest) < 2 or not first[-1].isalnum():
        return False
    if all(line.endswith(tuple("，。？！；")) for line in rest):
        return True

    def is_title_case(line: str) -> bool:
        return line[0].isupper() and all(word[0].isupper() for word in line.split() if word not in _SMALL_WORDS)

    return is_title_case(first) and not any(map(is_title_case, rest))


def _reads_as_title(line: str) -> bool:
    """A line that stands alone may be a refrain, which ends as a sentence and is not capitalised as a title."""
    return not line.endswith((".", "!", "?", ":", "—")) or line.isupper() or line.istitle() or line[0].isdigit()


def _choose_cut(text: TextFile, request: Request) -> str:
    if request.spec.cut_at:
        return "titles and rules" if request.spec.cut_at == "titles" else "blank lines"
    stanzas = marks = wide_gaps = 0
    marked = False
    for block in _blocks(text):
        if block.kind == "verse":
            if stanzas:
                marks += marked
                wide_gaps += block.blank_lines_above > 1
            stanzas += 1
        marked = block.kind != "verse"
    if marks and (marks + 1) * _MOST_STANZAS >= stanzas:
        return "titles and rules"
    if 0 < wide_gaps < stanzas - 1 and (wide_gaps + 1) * _MOST_STANZAS >= stanzas and wide_gaps > 1:
        return "double blank lines"
    return "blank lines"


def _poems(text: TextFile, cut: str) -> Iterator[tuple[str | None, list[_Paragraph]]]:
    title: str | None = None
    stanzas: list[_Paragraph] = []
    for block in _blocks(text):
        at_gap = cut == "blank lines" or (cut == "double blank lines" and block.blank_lines_above > 1)
        if stanzas and (block.kind != "verse" or at_gap):
            yield title, stanzas
            title, stanzas = None, []
        if block.kind == "verse":
            stanzas.append(block)
        elif block.kind == "title" and not (title and block.text.startswith(("by ", "By "))):
            title = block.text
        elif block.kind == "rule" and block.blank_lines_above > 2:
            title = None  # It headed the book, not the poem after this rule.
    if stanzas:
        yield title, stanzas


def read_template(given: str | os.PathLike[str] | None) -> str | None:
    """It is its own text, or the name of a file."""
    if not given:
        return None
    text = os.fspath(given)
    if os.path.isfile(text):  # noqa: PTH113 - Path.is_file raises on a text too long for a file name.
        file = TextFile(File(Path(text), Path(text).name), Request(Data(columns={"text": str})))
        text = file.head(MAX_INPUT_CHARACTERS + 1)
    elif re.fullmatch(r"\S+\.(txt|md)", text):
        raise UserError(f"There is no template file {text}. Check the path after --template.")
    if "<s2>" not in text:  # A file of ci records is as many templates.
        check_template(text)
    return text
