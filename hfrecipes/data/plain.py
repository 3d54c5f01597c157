"""Reads plain text as documents, or as one text for each line or paragraph."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice, pairwise

from hfrecipes.data.decoding import TextFile
from hfrecipes.data.records import Part, Record, Request
from hfrecipes.data.spec import Row
from hfrecipes.data.versions import Since
from hfrecipes.errors import UserError
from hfrecipes.limits import MAX_ROW_CHARACTERS

LONG_TEXT_CHARACTERS = 4_000_000
_SENTENCE_END = re.compile(r"""[.!?。！？…]["'”’)」]*\s*$""")
WIDE = re.compile("[\u2e80-\u9fff\uff00-\uffef]")

PASSAGE_BYTES = 2000
"""About 500 tokens. Where a single document is the data, a limit counts passages of this size."""

_BREAKS = (
    re.compile(rb"\n(?:[ \t]*\n)+"),
    re.compile(rb"\n"),
    re.compile(r"""[.!?]["')]* +|。|！|？""".encode()),
    re.compile(rb"[ \t]+"),
)
_FURTHEST = 50_000


@dataclass(frozen=True)
class LongText:
    """A document that goes from its file to the Arrow file in chunks, and is never held in memory."""

    file: TextFile


def read_document(text: TextFile, request: Request) -> Part:
    cut_at = request.spec.cut_at if request.has(Since.CUT_DOCUMENTS) else None
    if cut_at in ("lines", "blank_lines"):
        return read_texts(text, request)
    if not text.file.in_folder and _is_a_text_a_line(text):
        if cut_at == "auto":
            request.tell(f"{text.name}: each line is one text. For one document, set data.cut_at=none.")
            return read_lines(text, request)
        request.tell(f"{text.name} is read as one document. For a text a line, set data.cut_at=lines.")
    is_long = len(text.head(LONG_TEXT_CHARACTERS + 1)) > LONG_TEXT_CHARACTERS
    if is_long and request.spec.is_running_text and not request.spec.prompt:
        return one_record(text.name, {request.main_column: LongText(text)})
    return one_record(text.name, {request.main_column: joined(text.chunks(), "", text.name)})


def one_record(name: str, cells: Row, *, plain: bool = True) -> Part:
    return Part(name, list(cells), lambda: iter([Record(cells, name)]), plain)


def read_lines(text: TextFile, request: Request, read: Callable[[str], object] = str) -> Part:
    def cells_of(line: str) -> Row | None:
        return {request.main_column: read(line.removesuffix("\n"))} if line.strip() else None

    return Part(text.name, [request.main_column], lambda: text.records(cells_of), plain=True)


def read_texts(text: TextFile, request: Request) -> Part:
    """One text a line, or one a paragraph where the lines are hard-wrapped."""
    cut_at = request.spec.cut_at
    if cut_at == "lines" or (cut_at is None and not _is_hard_wrapped(text)):
        request.tell(f"{text.name}: each line is one text. For paragraphs, set data.cut_at=blank_lines.")
        return read_lines(text, request)
    request.tell(f"{text.name}: each paragraph is one text. For lines, set data.cut_at=lines.")

    def records() -> Iterator[Record]:
        for is_blank, numbered in groupby(enumerate(text.lines(), 1), lambda pair: not pair[1].strip()):
            if not is_blank:
                number, first = next(numbered)
                place = f"{text.name}, line {number}"
                rest = joined((line.strip() for _, line in numbered), "\n", place)
                yield Record({request.main_column: _unwrap(f"{first.strip()}\n{rest}".strip())}, place)

    return Part(text.name, [request.main_column], records, plain=True)


def joined(pieces: Iterator[str], separator: str, place: str) -> str:
    """Joins the pieces of one row, stopping at the limit on its size."""
    kept, size = [], 0
    for piece in pieces:
        kept.append(piece)
        size += len(piece) + len(separator)
        if size > MAX_ROW_CHARACTERS:
            raise UserError(f"{place} is longer than {MAX_ROW_CHARACTERS:,} characters, the limit for a row. Split it.")
    return separator.join(kept)


def _unwrap(paragraph: str) -> str:
    return re.sub(f"(?<={WIDE.pattern})\n(?={WIDE.pattern})", "", paragraph).replace("\n", " ")


def _first_lines(text: TextFile) -> list[str]:
    return [line.rstrip() for line in islice(text.head(500_000).strip().split("\n"), 5000)]


def _is_a_text_a_line(text: TextFile) -> bool:
    lines = _first_lines(text)
    return len(lines) >= 10 and sum(not line for line in lines) * 50 < len(lines) and not _stop_at_a_margin(lines[:-1])


def _is_hard_wrapped(text: TextFile) -> bool:
    """Wrapped text has paragraphs, in which lines stop near one margin and mostly in mid-sentence."""
    lines = _first_lines(text)
    continued = [line for line, following in pairwise(lines) if line and following]
    return bool(continued) and sum(not line for line in lines) * 50 >= len(lines) and _stop_at_a_margin(continued)


def _stop_at_a_margin(continued: list[str]) -> bool:
    widths = sorted(len(line) + len(WIDE.findall(line)) for line in continued)
    margin = widths[len(widths) * 9 // 10]
    at_margin = sum(width >= margin * 0.75 for width in widths)
    in_mid_sentence = sum(not _SENTENCE_END.search(line) for line in continued)
    return margin >= 30 and min(at_margin, in_mid_sentence) > len(continued) / 2


def nearest_break(text: memoryview, target: int, reach: int) -> int:
    """The best kind of break within `reach` bytes of `target`: a paragraph's end, a line's, a sentence's, a word's."""
    reach = min(reach, _FURTHEST)
    start = max(0, target - reach)
    window = bytes(text[start : target + reach])
    for pattern in _BREAKS:
        ends = [start + match.end() for match in pattern.finditer(window) if start + match.end() < len(text)]
        if ends:
            return min(ends, key=lambda end: abs(end - target))
    while 0 < target < len(text) and text[target] & 0xC0 == 0x80:  # Inside a character.
        target -= 1
    return target


def cut(text: memoryview, size: int) -> list[tuple[int, int]]:
    """The bounds of contiguous pieces of about `size` bytes that cover the text."""
    bounds, start = [], 0
    while len(text) - start > size * 3 // 2:
        end = nearest_break(text, start + size, size // 2)
        bounds.append((start, end))
        start = end
    return [*bounds, (start, len(text))]


def has_text(text: memoryview) -> bool:
    return re.search(rb"\S", text) is not None
