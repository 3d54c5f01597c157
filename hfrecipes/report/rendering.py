"""Fills the templates, and writes Markdown, so that users' text stays text."""

import re

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from hfrecipes.data.records import counted
from hfrecipes.metrics import terms
from hfrecipes.report import summary
from hfrecipes.runs.writing import to_json
from hfrecipes.terminal import plain

PLACEHOLDER = 'name = "model"  # The path of this folder, or its id on the Hub.'
"""The card's line that a push replaces with the repository's id."""
PRIVATE_DATA = "a private data set"
"""What the card says in place of a data file's name."""

_TEMPLATES = Environment(
    loader=PackageLoader("hfrecipes.report"),
    autoescape=select_autoescape(),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


def code_block(code: str, language: str = "python") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{plain(code.rstrip())}\n{fence}"


def escape(text: str) -> str:
    """Text that Markdown and HTML show as it is. An underscore inside a word is already safe."""
    text = plain(" ".join(text.split())).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*\[\]|#~$!{}]|(?<![^\W_])_|_(?![^\W_])", lambda match: "\\" + match[0], text)


def with_calls(text: str) -> str:
    """Each tool call as `name("argument": value)`."""
    return re.sub(r'<tool_call>{"name": "(.*?)", "arguments": {(.*?)}}</tool_call>', r"\1(\2)", text)


_TEMPLATES.filters |= {"number": "{:,}".format, "text": escape, "code": code_block, "percent": "{:.1%}".format}
_TEMPLATES.globals |= {"summary": summary, "terms": terms, "counted": counted, "to_json": to_json, "calls": with_calls}


def render(template: str, **values: object) -> str:
    return plain(_TEMPLATES.get_template(template).render(values))
