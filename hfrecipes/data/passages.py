"""Cuts a document at natural breaks without losing a byte. It works on UTF-8 bytes, so a mapped file stays on disk."""

import re

PASSAGE_BYTES = 2000
"""About 500 tokens. Where a single document is the data, a limit counts passages of this size."""

_BREAKS = (
    re.compile(rb"\n(?:[ \t]*\n)+"),
    re.compile(rb"\n"),
    re.compile(r"""[.!?]["')]* +|。|！|？""".encode()),
    re.compile(rb"[ \t]+"),
)
_FURTHEST = 50_000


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
