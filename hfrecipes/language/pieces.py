"""Cuts a text where a span or a copied value may start and end."""

import regex

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
# A run of letters with their accents, a run of digits, or else one character as a reader sees it, such as an emoji.
_PIECE = regex.compile(rf"(?:(?![{_UNSPACED}])\p{{L}}\p{{M}}*)+|\p{{N}}+|\X")


def piece_places(text: str) -> list[tuple[int, int]]:
    """Of all pieces, spaces too, so that they make up the text."""
    return [found.span() for found in _PIECE.finditer(text)]


def pieces_of(text: str) -> list[str]:
    return list(_PIECE.findall(text))
