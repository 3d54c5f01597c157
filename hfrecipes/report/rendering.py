"""Fills the templates. In a page, all text is escaped. In the card, users' text goes through the filter `text`."""

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from hfrecipes.escaping import plain
from hfrecipes.metrics import terms
from hfrecipes.report import markdown, summary, wording

_TEMPLATES = Environment(
    loader=PackageLoader("hfrecipes.report"),
    autoescape=select_autoescape(),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters |= {"number": "{:,}".format, "text": markdown.escape, "code": markdown.code_block}


def render(template: str, **values: object) -> str:
    return plain(_TEMPLATES.get_template(template).render(summary=summary, terms=terms, wording=wording, **values))
