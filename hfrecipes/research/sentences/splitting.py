"""Splits English or Chinese text into sentences."""

import re

from sentencex import segment

_HEADING = re.compile(r"^[ \t]*(=.*=|#+ .*)[ \t]*$", re.MULTILINE)  # MediaWiki's and Markdown's.
_PARAGRAPH_BREAK = re.compile(r"\n\s*\n")


def split_sentences(text: str) -> list[str]:
    """Headings are left out. A single line break ends no sentence, since text is often wrapped."""
    sentences = []
    for paragraph in _PARAGRAPH_BREAK.split(_HEADING.sub("", text)):
        pieces: list[str] = []
        for piece in segment("en", paragraph):  # Its English rules also end a sentence at Chinese marks.
            if pieces and pieces[-1].endswith(".") and not piece[:1].isspace():  # As in WikiText's "0 @.@ 7".
                pieces[-1] += piece
            else:
                pieces.append(piece)
        sentences += [" ".join(piece.split()) for piece in pieces if any(map(str.isalnum, piece))]
    return sentences
