"""Writes Markdown in which users' text stays text."""

import re

from hfrecipes.escaping import plain

PLACEHOLDER = 'name = "model"  # The path of this folder, or its id on the Hub.'
"""The card's line that a push replaces with the repository's id."""
PRIVATE_DATA = "a private data set"
"""What the card says in place of a data file's name."""


def code_block(code: str, language: str = "python") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{plain(code.rstrip())}\n{fence}"


def escape(text: str) -> str:
    """Text that Markdown and HTML show as it is. An underscore inside a word is already safe."""
    text = plain(" ".join(text.split())).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*\[\]|#~$!{}]|(?<![^\W_])_|_(?![^\W_])", lambda match: "\\" + match[0], text)
