"""Finds the header and the licence that Project Gutenberg puts around a book."""

import re
import sys

from hfrecipes.data.decoding import TextFile
from hfrecipes.data.records import Request
from hfrecipes.data.versions import Since

_START = re.compile(r"^\*\*\* ?START OF TH(E|IS) PROJECT GUTENBERG", re.MULTILINE)
_END = re.compile(r"\*\*\* ?END OF TH(E|IS) PROJECT GUTENBERG|End of (the )?Project Gutenberg")
_MOST_LINES = 500
"""A licence and the next book's header take about 400. A longer stretch has some of the user's own text, and stays."""


def boilerplate(text: TextFile, request: Request) -> list[range]:
    """The numbers of those lines, in a file of one book or of several."""
    is_current, spec = request.has(Since.BOOKS), request.spec
    is_cut_into_poems = spec.unit == "poem" and spec.cut_at != "lines" and (spec.cut_at or not text.file.in_folder)
    if not (is_current or is_cut_into_poems) or not _START.search(text.head(30_000)):
        return []
    spans, first, number = [], 1, 0
    for number, line in enumerate(text.lines(), 1):
        if first and _START.match(line):
            spans.append(range(first, number + 1))
            first = 0
        elif not first and _END.match(line):
            if not is_current:
                return [*spans, range(number, sys.maxsize)]
            first = number
    if first:
        spans.append(range(first, number + 1))
    if is_current and (spans := [span for span in spans if len(span) <= _MOST_LINES]):
        lines = ", ".join(f"{span[0]:,} to {span[-1]:,}" for span in spans)
        if text.file.in_folder:
            request.tell("Project Gutenberg's headers and licences are left out.")
        else:
            request.tell(f"{text.name}: Project Gutenberg's header and licence are left out (lines {lines}).")
    return spans
